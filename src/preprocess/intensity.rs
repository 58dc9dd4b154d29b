//! Intensity transforms: clipping, normalization and rescaling.

use std::{fmt, ops::Range, sync::Arc};

use ndarray::{Array3, ArrayViewMut4, Zip, s};

use super::statistics::{IntensityStatistics, map_blocks};
use crate::{
    error::{Result, ensure},
    image::Source,
};

/// The values that a standardization computes its statistics from, and is applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VoxelSelection {
    All,
    NonZero,
    /// The voxels that are nonzero in any input channel, with holes filled, as in nnU-Net.
    FilledMask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IntensityOp {
    /// Clamps the values to the range from `low` to `high`.
    Clip { low: f32, high: f32 },
    /// Subtracts a fixed mean and divides by a fixed standard deviation.
    Normalize { mean: f32, std_dev: f32 },
    /// Like `Normalize`, with the mean and standard deviation of the image.
    Standardize(VoxelSelection),
    /// Maps the minimum and maximum of the image linearly to `low` and `high`.
    Rescale { low: f32, high: f32 },
    /// Divides by 255. Rejects an image with values outside 0 to 255.
    ScaleU8,
}

impl fmt::Display for IntensityOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            IntensityOp::Clip { low, high } => write!(f, "clip {low},{high}"),
            IntensityOp::Normalize { mean, std_dev } => write!(f, "mean {mean}; std {std_dev}"),
            IntensityOp::Standardize(VoxelSelection::All) => f.write_str("standardise all"),
            IntensityOp::Standardize(VoxelSelection::NonZero) => f.write_str("standardise nonzero"),
            IntensityOp::Standardize(VoxelSelection::FilledMask) => {
                f.write_str("standardise in the mask")
            }
            IntensityOp::Rescale { low, high } => write!(f, "rescale {low},{high}"),
            IntensityOp::ScaleU8 => f.write_str("std 255"),
        }
    }
}

/// Computes `(clip(x) − mean) / divisor + offset` for the selected values of `channels`.
struct IntensitySource<'a> {
    source: Box<dyn Source + 'a>,
    channels: Range<usize>,
    clip: [f32; 2],
    mean: f32,
    divisor: f32,
    offset: f32,
    skip_zeros: bool,
    mask: Option<Arc<Array3<bool>>>,
}

/// Applies `op` to `channels`, with statistics over all of those channels together. `mask` is used
/// for [`VoxelSelection::FilledMask`].
pub fn apply_intensity_op<'a>(
    source: Box<dyn Source + 'a>,
    channels: Range<usize>,
    op: IntensityOp,
    mask: Option<&Arc<Array3<bool>>>,
) -> Result<Box<dyn Source + 'a>> {
    let mut output = IntensitySource {
        source,
        channels,
        clip: [f32::NEG_INFINITY, f32::INFINITY],
        mean: 0.0,
        divisor: 1.0,
        offset: 0.0,
        skip_zeros: op == IntensityOp::Standardize(VoxelSelection::NonZero),
        mask: mask.filter(|_| op == IntensityOp::Standardize(VoxelSelection::FilledMask)).cloned(),
    };
    // Avoids a division by zero: all values of a constant image become `offset`.
    let positive_or_one = |spread: f32| if spread > 0.0 { spread } else { 1.0 };
    match op {
        IntensityOp::Clip { low, high } => output.clip = [low, high],
        IntensityOp::Normalize { mean, std_dev } => (output.mean, output.divisor) = (mean, std_dev),
        IntensityOp::Standardize(_) => {
            let statistics = output.compute_statistics()?;
            (output.mean, output.divisor) =
                (statistics.mean(), positive_or_one(statistics.std_dev()));
        }
        IntensityOp::Rescale { low, high } => {
            let IntensityStatistics { min, max, .. } = output.compute_statistics()?;
            (output.mean, output.divisor, output.offset) =
                (min, positive_or_one(max - min) / (high - low), low);
        }
        IntensityOp::ScaleU8 => {
            let IntensityStatistics { min, max, .. } = output.compute_statistics()?;
            ensure!(
                min >= 0.0 && max <= 255.0,
                Invalid,
                "the image has values from {min} to {max}, but the model expects 0 to 255; save it \
                 with 8 bits per channel"
            );
            output.divisor = 255.0;
        }
    }
    Ok(Box::new(output))
}

impl IntensitySource<'_> {
    fn compute_statistics(&self) -> Result<IntensityStatistics> {
        let block_statistics = map_blocks(&*self.source, |[z, y, _], values| {
            let mut statistics = IntensityStatistics::default();
            for channel in values.slice(s![self.channels.clone(), 0, .., ..]).outer_iter() {
                for (y, row) in (y..).zip(channel.rows()) {
                    let mask = self.mask.as_ref().map(|mask| mask.slice(s![z, y, ..]));
                    for (x, &value) in row.iter().enumerate() {
                        let is_excluded = value.is_nan() || self.skip_zeros && value == 0.0;
                        if !is_excluded && mask.is_none_or(|mask| mask[x]) {
                            statistics = statistics.merge(IntensityStatistics::from_value(value));
                        }
                    }
                }
            }
            statistics
        })?;
        Ok(block_statistics
            .into_iter()
            .fold(IntensityStatistics::default(), IntensityStatistics::merge))
    }
}

impl Source for IntensitySource<'_> {
    fn channels(&self) -> usize {
        self.source.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.source.size()
    }

    fn read(
        &self,
        start @ [z, y, x]: [usize; 3],
        mut region: ArrayViewMut4<'_, f32>,
    ) -> Result<()> {
        self.source.read(start, region.view_mut())?;
        let IntensitySource { clip: [low, high], mean, divisor, offset, skip_zeros, .. } = *self;
        let transform = |value: f32| match skip_zeros && value == 0.0 {
            true => value,
            false => (value.clamp(low, high) - mean) / divisor + offset,
        };
        for mut values in region.slice_mut(s![self.channels.clone(), .., .., ..]).outer_iter_mut() {
            let (depth, height, width) = values.dim();
            match &self.mask {
                None => values.mapv_inplace(transform),
                Some(mask) => Zip::from(values)
                    .and(mask.slice(s![z..z + depth, y..y + height, x..x + width]))
                    .for_each(|value, &is_selected| {
                        *value = if is_selected { transform(*value) } else { *value }
                    }),
            }
        }
        Ok(())
    }
}
