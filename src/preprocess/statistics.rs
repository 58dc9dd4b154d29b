//! Parallel passes over a complete source, for transforms that depend on all of its values.

use std::ops::Range;

use ndarray::{Array3, Array4, ArrayView4, Axis, Zip, s};
use rayon::prelude::*;

use crate::{error::Result, image::Source};

/// The number of values in a block, chosen so that it stays in the L2 cache.
const BLOCK_VALUES: usize = 1 << 16;

/// Calls `visit` in parallel with the start and the values of each block of rows of `source`.
///
/// The results are in block order, and the block size does not depend on the thread count, so a
/// sum over them is reproducible.
pub fn map_blocks<T: Send>(
    source: &dyn Source,
    visit: impl Fn([usize; 3], ArrayView4<f32>) -> T + Sync,
) -> Result<Vec<T>> {
    let [depth, height, width] = source.size();
    let channels = source.channels();
    let rows = (BLOCK_VALUES / (channels * width)).clamp(1, height);
    let bands = height.div_ceil(rows);
    let create_buffer = || Array4::zeros((channels, 1, rows, width));
    let visit_block = |buffer: &mut Array4<f32>, index: usize| {
        let start = [index / bands, index % bands * rows, 0];
        let mut values = buffer.slice_mut(s![.., .., ..rows.min(height - start[1]), ..]);
        source.read(start, values.view_mut()).map(|()| visit(start, values.view()))
    };
    (0..depth * bands).into_par_iter().map_init(create_buffer, visit_block).collect()
}

/// Returns for each voxel of a block whether `predicate` is true in any of the first `channels`.
fn any_channel_matches(
    values: ArrayView4<f32>,
    channels: usize,
    predicate: impl Fn(f32) -> bool,
) -> Array3<bool> {
    let mut matches = values.index_axis(Axis(0), 0).mapv(&predicate);
    for channel in values.outer_iter().take(channels).skip(1) {
        Zip::from(&mut matches)
            .and(channel)
            .for_each(|matches, &value| *matches |= predicate(value));
    }
    matches
}

/// Returns the bounding box of the voxels for which `predicate` is true in any of the first
/// `channels`, or `None` if there is no such voxel.
pub fn find_bounding_box(
    source: &dyn Source,
    channels: usize,
    predicate: impl Fn(f32) -> bool + Sync,
) -> Result<Option<[Range<usize>; 3]>> {
    let merge_boxes = |a: [Range<usize>; 3], b: [Range<usize>; 3]| {
        [0, 1, 2].map(|axis| a[axis].start.min(b[axis].start)..a[axis].end.max(b[axis].end))
    };
    let boxes = map_blocks(source, |[z, y, _], values| {
        let matches = any_channel_matches(values, channels, &predicate);
        let rows = (y..).zip(matches.rows()).filter_map(|(y, row)| {
            let row = row.to_slice()?;
            let (first, last) = (row.iter().position(|&x| x)?, row.iter().rposition(|&x| x)?);
            Some([z..z + 1, y..y + 1, first..last + 1])
        });
        rows.reduce(merge_boxes)
    })?;
    Ok(boxes.into_iter().flatten().reduce(merge_boxes))
}

/// Returns for each voxel whether any of the first `channels` is nonzero.
pub fn compute_nonzero_mask(source: &dyn Source, channels: usize) -> Result<Array3<bool>> {
    collect_voxels(source, |values| any_channel_matches(values, channels, |value| value != 0.0))
}

/// Collects one value per voxel by applying `map_block` to each block.
pub fn collect_voxels<T: Send>(
    source: &dyn Source,
    map_block: impl Fn(ArrayView4<f32>) -> Array3<T> + Sync,
) -> Result<Array3<T>> {
    let voxels = map_blocks(source, |_, values| map_block(values))?.into_iter().flatten().collect();
    Ok(Array3::from_shape_vec(source.size(), voxels).expect("the blocks cover the source"))
}

#[derive(Clone, Copy)]
pub struct IntensityStatistics {
    count: f64,
    sum: f64,
    sum_of_squares: f64,
    pub min: f32,
    pub max: f32,
}

impl Default for IntensityStatistics {
    fn default() -> IntensityStatistics {
        IntensityStatistics {
            count: 0.0,
            sum: 0.0,
            sum_of_squares: 0.0,
            min: f32::MAX,
            max: f32::MIN,
        }
    }
}

impl IntensityStatistics {
    pub fn from_value(value: f32) -> IntensityStatistics {
        let value_f64 = f64::from(value);
        IntensityStatistics {
            count: 1.0,
            sum: value_f64,
            sum_of_squares: value_f64 * value_f64,
            min: value,
            max: value,
        }
    }

    #[inline(always)]
    pub fn merge(self, other: IntensityStatistics) -> IntensityStatistics {
        IntensityStatistics {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            sum_of_squares: self.sum_of_squares + other.sum_of_squares,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        }
    }

    pub fn mean(&self) -> f32 {
        (self.sum / self.count.max(1.0)) as f32
    }

    /// Returns the population standard deviation.
    pub fn std_dev(&self) -> f32 {
        let variance = self.sum_of_squares / self.count - (self.sum / self.count).powi(2);
        if self.min < self.max { variance.max(0.0).sqrt() as f32 } else { 0.0 }
    }
}
