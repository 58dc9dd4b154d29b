//! Scores segmentations whose classes overlap.
//!
//! Both maps are recoded so that each value represents one set of classes. Each class is then
//! scored as a region: the union of the values whose set contains it.

use std::{borrow::Cow, path::Path};

use super::{CaseGeometry, CaseScores, Confusion, LabelMapping, Scorer};
use crate::{
    error::{PathContext, Result, ensure, error},
    image::{Class, ClassSets, Classes, LabelMap, ValueTable},
};

/// The class set of voxels that are not scored. No class has this ID.
const IGNORED_CLASS_SET: [u16; 1] = [u16::MAX];

#[derive(Clone, Copy, PartialEq)]
enum MapRole {
    Prediction,
    GroundTruth,
}

/// A value that occurs in a label map.
struct DecodedValue {
    value: u16,
    /// The scored classes that it represents, or `None` if its voxels are not scored.
    classes: Option<Vec<u16>>,
}

impl Scorer {
    /// Returns the number of scored foreground classes or regions, if they are declared.
    pub fn get_foreground_count(&self) -> Option<usize> {
        Some(self.classes.declared_classes().len() - 1).filter(|count| *count > 0)
    }

    /// Whether the regions have these `names`, in this order.
    pub fn has_regions_named(&self, names: &[String]) -> bool {
        let regions = self.classes.regions.iter().map(|region| region.name.to_lowercase());
        regions.eq(names.iter().map(|name| name.to_lowercase()))
    }

    /// Whether the channels of `table` are the regions, rather than the labels that make them up.
    fn are_channels_regions(&self, table: &ValueTable) -> bool {
        table.channel_count == Some(self.classes.regions.len())
    }

    /// Decodes each distinct value of `map`, in ascending order.
    fn decode_values(
        &self,
        map: &LabelMap,
        table: &ValueTable,
        role: MapRole,
    ) -> Result<Vec<DecodedValue>> {
        let (mapping, description) = match role {
            MapRole::Prediction => (&self.label_mapping.predicted, "prediction"),
            MapRole::GroundTruth => (&self.label_mapping.ground_truth, "label map"),
        };
        let decode = |value: u16| {
            let labels = table
                .class_sets
                .as_ref()
                .map_or(vec![value], |sets| sets.get_classes(value).into());
            if table.nodata == Some(value)
                || role == MapRole::GroundTruth
                    && labels.iter().any(|label| self.label_mapping.ignored.contains(label))
            {
                return Ok(DecodedValue { value, classes: None });
            }
            if self.are_channels_regions(table) {
                return Ok(DecodedValue { value, classes: Some(labels) });
            }
            let mut classes = vec![];
            for label in labels.iter().map(|label| *mapping.get(label).unwrap_or(label)) {
                ensure!(
                    self.classes.allows_label(label),
                    Invalid,
                    "the {description} contains the label or channel {label}, but {}",
                    self.classes.describe_labels()
                );
                classes.extend(
                    self.classes.classes_of_label(label).into_iter().filter(|class| *class > 0),
                );
            }
            classes.sort_unstable();
            classes.dedup();
            Ok(DecodedValue { value, classes: Some(classes) })
        };
        Confusion::count_contiguous(map, map).0.keys().map(|&(value, _)| decode(value)).collect()
    }

    /// Like [`Scorer::score_label_maps`], for maps whose values may be class sets or nodata.
    /// `tables` describes the values of the prediction and of the ground truth.
    pub fn score_segmentations(
        &self,
        maps: &mut [Cow<LabelMap>; 2],
        tables: [&ValueTable; 2],
        geometry: CaseGeometry,
        ground_truth_path: &Path,
    ) -> Result<CaseScores> {
        if tables.iter().all(|table| table.class_sets.is_none()) {
            let mut scorer = Cow::Borrowed(self);
            if tables.iter().any(|table| table.nodata.is_some()) {
                scorer.to_mut().label_mapping.predicted_nodata = tables[0].nodata;
                scorer.to_mut().label_mapping.ignored.extend(tables[1].nodata);
            }
            return scorer.score_label_maps(maps, geometry, ground_truth_path);
        }
        let has_overlapping_channels = tables[1].channel_count.is_some()
            && tables[1].class_sets.as_ref().is_some_and(ClassSets::has_overlap);
        if has_overlapping_channels
            && tables[0].class_sets.is_none()
            && self.classes.regions.is_empty()
        {
            return Err(error!(
                Invalid,
                "the ground truth has overlapping channels, but the prediction has one label per \
                 voxel; score the masks that `masks=True` produces instead, or list the labels of \
                 each channel, as in `regions=\"core=1+3,whole=1+2+3,enhancing=3\"`"
            ))
            .with_path(ground_truth_path);
        }
        if let (Some(expected), Some(actual)) =
            (self.get_foreground_count(), tables[1].channel_count)
            && ![expected, self.classes.labels.len().saturating_sub(1)].contains(&actual)
        {
            return Err(error!(
                Invalid,
                "the ground truth has {actual} channels, but {expected} classes are scored; \
                 expected one channel per class, preceded by a background channel only if no \
                 channels overlap"
            ))
            .with_path(ground_truth_path);
        }
        let decoded = [
            self.decode_values(&maps[0], tables[0], MapRole::Prediction)?,
            self.decode_values(&maps[1], tables[1], MapRole::GroundTruth)
                .with_path(ground_truth_path)?,
        ];
        let max_class = decoded
            .iter()
            .flatten()
            .filter_map(|entry| entry.classes.as_ref()?.last())
            .max()
            .copied()
            .unwrap_or(1);
        let mut sets = ClassSets::new(max_class.into());
        let ignored_code = sets.intern(&IGNORED_CLASS_SET)?;
        for (map, values) in maps.iter_mut().zip(&decoded) {
            let mut lookup = vec![0; values.last().map_or(0, |entry| usize::from(entry.value) + 1)];
            for DecodedValue { value, classes } in values {
                lookup[usize::from(*value)] =
                    sets.intern(classes.as_deref().unwrap_or(&IGNORED_CLASS_SET))?;
            }
            map.to_mut().remap(&lookup);
        }
        let mut regions = vec![Class::new("", []); max_class.into()];
        for (code, classes) in (0..).zip(sets.as_slice()).filter(|(code, _)| *code != ignored_code)
        {
            classes.iter().for_each(|class| regions[usize::from(*class) - 1].labels.push(code));
        }
        let scorer = Scorer {
            classes: Classes { regions, ..Classes::default() },
            label_mapping: LabelMapping {
                ignored: vec![ignored_code],
                predicted_nodata: Some(ignored_code),
                ..LabelMapping::default()
            },
            ..self.clone()
        };
        scorer.score_label_maps(maps, geometry, ground_truth_path)
    }
}
