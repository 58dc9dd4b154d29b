//! A label map in memory.

use std::borrow::Cow;

use ndarray::{Array3, ArrayView3, Axis, Zip, s};
use rayon::prelude::*;

use super::{
    MAX_IN_MEMORY_VALUES, Sink, Source, value_count_within_limit, voxel_buffer::try_allocate_zeros,
};
use crate::{
    error::{Result, error},
    geometry::AxisOrder,
};

/// A label for every voxel, with the axes (depth, height, width).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LabelMap {
    /// One byte per label, which is used when no label exceeds 255.
    U8(Array3<u8>),
    /// Two bytes per label.
    U16(Array3<u16>),
}

/// Evaluates `$body` with `$array` bound to the array of a [`LabelMap`].
macro_rules! with_labels {
    ($map:expr, $array:ident => $body:expr) => {
        match $map {
            $crate::LabelMap::U8($array) => $body,
            $crate::LabelMap::U16($array) => $body,
        }
    };
}
pub(crate) use with_labels;

impl LabelMap {
    /// Creates a map in which every voxel is background.
    pub fn zeros(size: [usize; 3]) -> LabelMap {
        LabelMap::U8(Array3::zeros(size))
    }

    /// Like [`LabelMap::zeros`], but fails if `size` exceeds the limit or the allocation fails.
    pub(crate) fn try_zeros(size: [usize; 3]) -> Result<LabelMap> {
        let labels = Array3::from_shape_vec(
            size,
            try_allocate_zeros(value_count_within_limit(MAX_IN_MEMORY_VALUES, 1, size)?)?,
        );
        Ok(LabelMap::U8(labels.expect("there is a zero for each voxel")))
    }

    /// Returns the depth, height and width.
    pub fn size(&self) -> [usize; 3] {
        with_labels!(self, array => array.dim().into())
    }

    /// Copies the labels into a `u16` array.
    pub fn to_u16(&self) -> Array3<u16> {
        match self {
            LabelMap::U8(array) => array.mapv(u16::from),
            LabelMap::U16(array) => array.clone(),
        }
    }

    /// Replaces each value with its entry in `lookup`. Values without an entry are unchanged.
    pub(crate) fn remap(&mut self, lookup: &[u16]) {
        let is_identity =
            lookup.iter().enumerate().all(|(value, label)| value == usize::from(*label));
        if is_identity {
            return;
        }
        if matches!(self, LabelMap::U8(_)) && lookup.iter().take(256).any(|label| *label > 255) {
            *self = LabelMap::U16(self.to_u16());
        }
        with_labels!(self, array => array.par_mapv_inplace(|value| {
            lookup.get(usize::from(value)).map_or(value, |label| *label as _)
        }));
    }

    /// Converts to one byte per label if no label exceeds 255.
    pub(crate) fn narrow_to_u8(&mut self) {
        if let LabelMap::U16(array) = self
            && array.iter().all(|label| *label < 256)
        {
            *self = LabelMap::U8(array.mapv(|label| label as u8));
        }
    }

    /// Returns the labels in row-major order, copying them only if necessary.
    pub(crate) fn to_contiguous(&self) -> Cow<'_, LabelMap> {
        fn copy_in_blocks<T: Copy + Send + Sync>(array: &Array3<T>) -> Array3<T> {
            let mut copy = Array3::from_elem(array.dim(), array[[0; 3]]);
            // Copy in blocks, so that a transposition reads and writes complete cache lines.
            let slabs = copy.axis_chunks_iter_mut(Axis(0), 32).into_par_iter();
            slabs.zip(array.axis_chunks_iter(Axis(0), 32)).for_each(|(mut target, source)| {
                let blocks = target.axis_chunks_iter_mut(Axis(1), 32);
                blocks
                    .zip(source.axis_chunks_iter(Axis(1), 32))
                    .for_each(|(mut target, source)| target.assign(&source));
            });
            copy
        }
        match self {
            _ if with_labels!(self, array => array.is_standard_layout()) => Cow::Borrowed(self),
            LabelMap::U8(array) => Cow::Owned(LabelMap::U8(copy_in_blocks(array))),
            LabelMap::U16(array) => Cow::Owned(LabelMap::U16(copy_in_blocks(array))),
        }
    }

    /// Converts the labels to an image with one channel.
    pub(crate) fn into_source(self) -> Box<dyn Source + Send> {
        with_labels!(self, array => Box::new(array.insert_axis(Axis(0))))
    }

    /// Permutes and flips the axes by `order`, without copying.
    pub(crate) fn reorder_axes(self, order: AxisOrder) -> LabelMap {
        fn reorder<T>(array: Array3<T>, order: AxisOrder) -> Array3<T> {
            order.view(array.insert_axis(Axis(0))).remove_axis(Axis(0))
        }
        match self {
            LabelMap::U8(array) => LabelMap::U8(reorder(array, order)),
            LabelMap::U16(array) => LabelMap::U16(reorder(array, order)),
        }
    }
}

/// The minimum number of rows for which a parallel task is worth its overhead.
const MIN_ROWS_PER_TASK: usize = 256;

impl Sink for LabelMap {
    fn write(&mut self, [z, y, x]: [usize; 3], labels: ArrayView3<'_, u16>) -> Result<()> {
        let rows = || Zip::from(labels.rows()).into_par_iter().with_min_len(MIN_ROWS_PER_TASK);
        let needs_u16 = || rows().any(|(row,)| row.fold(0, |bits, label| bits | label) > 255);
        if matches!(self, LabelMap::U8(_)) && needs_u16() {
            *self = LabelMap::U16(self.to_u16());
        }
        let (depth, height, width) = labels.dim();
        let region = s![z..z + depth, y..y + height, x..x + width];
        with_labels!(self, array => {
            let mut region = array.slice_mut(region);
            let rows = Zip::from(region.rows_mut()).and(labels.rows()).into_par_iter();
            rows.with_min_len(MIN_ROWS_PER_TASK)
                .for_each(|(mut target, source)| target.zip_mut_with(&source, |target, &source| *target = source as _))
        });
        Ok(())
    }
}

/// The values of a file that are accepted although they are not labels.
#[derive(Clone, Copy, Default)]
pub(crate) struct LabelRules<'a> {
    /// The labels that scoring ignores. A negative value is accepted if its 16-bit two's
    /// complement is among them, and is stored as that.
    pub ignored: &'a [u16],
    /// The nodata value that the file declares.
    pub nodata: Option<f32>,
    /// Whether NaN marks nodata even if the file does not declare that.
    pub is_nan_nodata: bool,
}

impl LabelRules<'_> {
    /// Returns the label of nodata voxels in a map that was read with these rules. A nodata value
    /// of 0 is treated as the background, as is conventional in label rasters.
    pub fn get_nodata_label(&self) -> Option<u16> {
        match self.nodata {
            Some(value) if value > 0.0 && f32::from(value as u16) == value => Some(value as u16),
            Some(0.0) | None if !self.is_nan_nodata => None,
            _ => Some(u16::MAX),
        }
    }

    /// Maps nodata and ignored negative values to their labels. Other values are unchanged.
    fn translate(&self, value: f32) -> f32 {
        let is_nodata = match value.is_nan() {
            true => self.is_nan_nodata || self.nodata.is_some_and(f32::is_nan),
            false => value != 0.0 && Some(value) == self.nodata,
        };
        let wrapped = (value as i16).cast_unsigned();
        match self.get_nodata_label() {
            Some(label) if is_nodata => label.into(),
            _ if value < 0.0
                && f32::from(value as i16) == value
                && self.ignored.contains(&wrapped) =>
            {
                wrapped.into()
            }
            _ => value,
        }
    }
}

/// Builds a label map from the values of a file, in storage order.
pub(crate) struct LabelMapBuilder<'a> {
    rules: LabelRules<'a>,
    u8_labels: Vec<u8>,
    /// Replaces `u8_labels` once a label exceeds 255.
    u16_labels: Option<Vec<u16>>,
}

impl<'a> LabelMapBuilder<'a> {
    pub fn new(size: [usize; 3], rules: LabelRules<'a>) -> Result<LabelMapBuilder<'a>> {
        let len = value_count_within_limit(MAX_IN_MEMORY_VALUES, 1, size)?;
        let mut u8_labels = vec![];
        u8_labels.try_reserve_exact(len).map_err(|error| {
            error!(
                OutOfMemory,
                source = error,
                "the {len} voxels of the label map do not fit in memory"
            )
        })?;
        Ok(LabelMapBuilder { rules, u8_labels, u16_labels: None })
    }

    /// Appends `values` as labels. Values within 0.1 of an integer are rounded, because some tools
    /// save labels as scaled or resampled floats.
    pub fn extend(&mut self, values: impl Iterator<Item = f32> + Clone) -> Result<()> {
        // An f32 of at least 2²³ has no fraction, so the low bits of the sum are the rounded value.
        let round_to_label = |value: f32| (value + 8_388_608.0).to_bits() as u16;
        let is_label = |value: f32| (value - f32::from(round_to_label(value))).abs() <= 0.1;
        let (are_labels, bits) = (values.clone()).fold((true, 0), |(are_labels, bits), value| {
            (are_labels & is_label(value), bits | round_to_label(value))
        });
        if !are_labels {
            let translated: Vec<f32> = values.map(|value| self.rules.translate(value)).collect();
            let Some(value) = translated.iter().find(|&&value| !is_label(value)) else {
                return self.extend_with_translated(&translated);
            };
            return Err(match *value < 0.0 && value.fract() == 0.0 {
                true => error!(
                    Invalid,
                    "the label map contains {value}, but labels must not be negative; pass \
                     `ignore={value}` if it marks voxels that must not be scored"
                ),
                false => error!(
                    Invalid,
                    "the label map contains {value}, but labels must be integers from 0 to 65535; \
                     take the argmax of probabilities, renumber other labels, and resample labels \
                     only with nearest-neighbor interpolation"
                ),
            });
        }
        if bits > 255 && self.u16_labels.is_none() {
            let mut u16_labels = Vec::with_capacity(self.u8_labels.capacity());
            u16_labels.extend(std::mem::take(&mut self.u8_labels).into_iter().map(u16::from));
            self.u16_labels = Some(u16_labels);
        }
        match &mut self.u16_labels {
            Some(u16_labels) => u16_labels.extend(values.map(round_to_label)),
            None => self.u8_labels.extend(values.map(|value| round_to_label(value) as u8)),
        }
        Ok(())
    }

    /// Not generic, so that the recursion of [`LabelMapBuilder::extend`] has finitely many instances.
    fn extend_with_translated(&mut self, labels: &[f32]) -> Result<()> {
        self.extend(labels.iter().copied())
    }

    /// Appends `u8` labels, the common case, which need no validation.
    pub fn extend_with_bytes(&mut self, labels: &[u8]) {
        match &mut self.u16_labels {
            Some(u16_labels) => u16_labels.extend(labels.iter().copied().map(u16::from)),
            None => self.u8_labels.extend_from_slice(labels),
        }
    }

    /// Finishes the map. Panics unless one label was appended for every voxel of `size`.
    pub fn into_map(self, size: [usize; 3]) -> LabelMap {
        let map = match self.u16_labels {
            Some(u16_labels) => Array3::from_shape_vec(size, u16_labels).map(LabelMap::U16),
            None => Array3::from_shape_vec(size, self.u8_labels).map(LabelMap::U8),
        };
        map.expect("a label was appended for every voxel")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_labels(values: &[f32]) -> Result<Vec<u16>> {
        let mut labels = LabelMapBuilder::new([1, 1, values.len()], LabelRules::default())?;
        values.chunks(2).try_for_each(|chunk| labels.extend(chunk.iter().copied()))?;
        Ok(labels.into_map([1, 1, values.len()]).to_u16().into_iter().collect())
    }

    #[test]
    fn floats_near_integers_are_rounded_to_labels() {
        assert_eq!(build_labels(&[0.0, 0.9882, 2.0235, 300.0, -0.01]).unwrap(), [0, 1, 2, 300, 0]);
        for invalid_value in [0.5, f32::NAN, -1.0, 65536.0, 70000.0, f32::INFINITY] {
            assert!(
                build_labels(&[0.0, invalid_value])
                    .unwrap_err()
                    .to_string()
                    .contains(&invalid_value.to_string())
            );
        }
    }
}
