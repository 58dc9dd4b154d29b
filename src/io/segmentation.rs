//! A model's result for one image, in which classes may overlap and voxels may have no data.

use std::borrow::Cow;

use super::{LabelStorage, RemappedRows, remapped::NodataMapping};
use crate::{
    error::Result,
    image::{LabelMap, RowSource, ValueTable, build_label_lookup, get_nodata_label},
};

pub struct Segmentation {
    /// The stored values: labels, or codes in `values.class_sets`.
    pub labels: LabelStorage,
    pub size: [usize; 3],
    pub values: ValueTable,
    /// The label of each stored value.
    lookup: Vec<u16>,
}

impl Segmentation {
    /// `label_count` includes the background. Where classes overlap, the last one in `paint_order`
    /// determines the label. The default order is by descending voxel count, so that no region
    /// erases a region that it contains.
    pub fn new(
        labels: LabelStorage,
        size: [usize; 3],
        values: ValueTable,
        label_count: usize,
        paint_order: Option<&[u16]>,
    ) -> Result<Segmentation> {
        let lookup = match &values.class_sets {
            None => (0..label_count).map(|label| label as u16).collect(),
            Some(class_sets) => build_label_lookup(
                labels.as_row_source(),
                size,
                class_sets,
                label_count,
                paint_order,
            )?,
        };
        Ok(Segmentation { labels, size, values, lookup })
    }

    /// Marks the voxels that are NaN in `image` as nodata.
    #[cfg(feature = "python")]
    pub fn mark_nodata(&mut self, image: &dyn crate::image::Source) -> Result<()> {
        let value = get_nodata_label(self.lookup.len() - 1);
        self.values.nodata =
            crate::image::write_nodata(image, self.labels.as_sink(), value, |_| Ok(()))?;
        Ok(())
    }

    /// The largest label that the model can predict.
    #[cfg(feature = "python")]
    pub fn get_max_label(&self) -> u16 {
        self.values.channel_count.unwrap_or(self.lookup.len() - 1) as u16
    }

    /// The label of nodata voxels in the label map, if there are any.
    pub fn get_nodata_label(&self) -> Option<u16> {
        let max_label = self.lookup.iter().copied().max().unwrap_or(0);
        self.values.nodata.map(|_| get_nodata_label(max_label.into()))
    }

    /// Calls `write` with the label map.
    pub fn with_label_content<T>(&self, write: impl FnOnce(&dyn RowSource) -> T) -> T {
        if self.values.class_sets.is_none() && self.values.nodata.is_none() {
            return write(self.labels.as_row_source());
        }
        let nodata = self
            .values
            .nodata
            .zip(self.get_nodata_label())
            .map(|(input, output)| NodataMapping { input, output });
        let lookups = vec![self.lookup.clone()];
        write(&RemappedRows {
            content: self.labels.as_row_source(),
            size: self.size,
            lookups,
            has_channels: false,
            nodata,
        })
    }

    /// One binary channel per item of `regions`, each of which is a union of classes.
    pub fn to_masks<'a>(&self, regions: impl Iterator<Item = &'a [u16]>) -> RemappedRows<'_> {
        let to_lookup = |region: &[u16]| {
            let is_inside = |value: u16| match &self.values.class_sets {
                Some(class_sets) => {
                    class_sets.get_classes(value).iter().any(|class| region.contains(class))
                }
                None => region.contains(&value),
            };
            (0..self.lookup.len()).map(|value| is_inside(value as u16).into()).collect()
        };
        RemappedRows {
            content: self.labels.as_row_source(),
            size: self.size,
            lookups: regions.map(to_lookup).collect(),
            has_channels: true,
            nodata: self.values.nodata.map(|input| NodataMapping { input, output: 255 }),
        }
    }

    /// Returns the lookup table from stored values to labels, with `nodata_label` for nodata.
    fn extend_lookup(&self, nodata_label: u16) -> Vec<u16> {
        let mut lookup = self.lookup.clone();
        if let Some(value) = self.values.nodata {
            lookup.resize(value.into(), 0);
            lookup.push(nodata_label);
        }
        lookup
    }

    /// Returns the label map with nodata replaced by background, or `None` if it is on disk.
    pub fn get_visible_labels(&self) -> Option<Cow<'_, LabelMap>> {
        let LabelStorage::InMemory(map) = &self.labels else { return None };
        let mut map = Cow::Borrowed(map);
        if self.values.class_sets.is_some() || self.values.nodata.is_some() {
            map.to_mut().remap(&self.extend_lookup(0));
        }
        Some(map)
    }

    /// Returns the map to score and the meaning of its values: class sets if `keeps_channels`, and
    /// otherwise one label per voxel. Returns `None` if the map is spilled to disk.
    pub fn into_scored_map(self, keeps_channels: bool) -> Option<(LabelMap, ValueTable)> {
        if keeps_channels {
            return Some((self.labels.into_in_memory()?, self.values));
        }
        let values = ValueTable { nodata: self.get_nodata_label(), ..ValueTable::default() };
        Some((self.into_label_map()?, values))
    }

    /// Returns the label map, or `None` if it is spilled to disk.
    pub fn into_label_map(self) -> Option<LabelMap> {
        let lookup = self.extend_lookup(self.get_nodata_label().unwrap_or(0));
        let needs_remapping = self.values.class_sets.is_some();
        let mut map = self.labels.into_in_memory()?;
        if needs_remapping {
            map.remap(&lookup);
            map.narrow_to_u8();
        }
        Some(map)
    }
}
