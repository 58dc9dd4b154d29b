//! The grid of windows over an image, and its split into strips when the slab exceeds the budget.
//!
//! A strip is a range of y and x over the full depth. Each strip is swept separately, with every
//! window that overlaps it. Windows on strip boundaries are therefore predicted more than once, and
//! each voxel receives the same terms in the same order as without strips.

use std::{array, ops::Range};

use super::{
    Tiling,
    windows::{AxisTiling, WindowSpan},
};
use crate::geometry::{AxisOrder, unravel_index};

/// A strip's extent along the height or the width.
#[derive(Clone, Debug)]
pub struct StripExtent {
    /// The image positions that this strip labels.
    pub owned_range: Range<usize>,
    /// The indices, along this axis, of the windows that overlap the strip.
    window_range: Range<usize>,
}

impl StripExtent {
    /// Returns the image positions that the strip blends: `owned_range` and the preceding voxel,
    /// which interpolation reads.
    pub fn blended_range(&self) -> Range<usize> {
        self.owned_range.start.saturating_sub(1)..self.owned_range.end
    }
}

/// A strip's extents along y and x.
pub type Strip = [StripExtent; 2];

/// The memory limit of a slab, and its memory cost per voxel.
#[derive(Clone, Copy)]
pub struct SlabBudget {
    pub limit_bytes: usize,
    pub bytes_per_slab_voxel: usize,
    /// The additional bytes per finalized voxel while its labels are being written.
    pub bytes_per_finalized_voxel: f64,
}

impl SlabBudget {
    pub const UNLIMITED: SlabBudget = SlabBudget {
        limit_bytes: usize::MAX,
        bytes_per_slab_voxel: 0,
        bytes_per_finalized_voxel: 0.0,
    };
}

/// A split into strips: the Cartesian product of the extents along y and along x.
pub struct StripPlan {
    extents: [Vec<StripExtent>; 2],
    pub slab_bytes: usize,
    /// The number of windows to predict, including repeats on strip boundaries.
    pub window_count: usize,
}

impl StripPlan {
    pub fn strip_count(&self) -> usize {
        self.extents[0].len() * self.extents[1].len()
    }

    pub fn strips(&self) -> impl Iterator<Item = Strip> {
        self.extents[0].iter().flat_map(|y| self.extents[1].iter().map(|x| [y.clone(), x.clone()]))
    }

    pub fn max_width(&self) -> usize {
        max_blended_length(&self.extents[1])
    }
}

fn max_blended_length(extents: &[StripExtent]) -> usize {
    extents.iter().map(|extent| extent.blended_range().len()).max().unwrap_or(0)
}

/// The slab's depth in z planes, within the current row of windows and in the rest of the strip.
struct SlabDepths {
    /// The overlap between layers of windows, which is kept across the strip's full height.
    overlap: usize,
    /// The depth within the current row of windows.
    window_row: usize,
}

/// The positions of all windows over an image, in the source's axis order.
#[derive(Clone)]
pub struct WindowGrid {
    pub axis_tilings: [AxisTiling; 3],
    spans: [Vec<WindowSpan>; 3],
    size: [usize; 3],
}

impl WindowGrid {
    /// `order` is the network's view of an image of `size`. `tiling` is expressed in the axes of
    /// that view.
    pub fn new(tiling: &Tiling, size: [usize; 3], order: AxisOrder) -> WindowGrid {
        let to_source = order.inverse();
        let axis_tilings: [AxisTiling; 3] = array::from_fn(|axis| AxisTiling {
            preset: tiling.preset,
            window: to_source.permute(tiling.window)[axis],
            stride: to_source.permute(tiling.compute_strides())[axis],
            flipped: to_source.flipped[axis],
        });
        WindowGrid {
            axis_tilings,
            spans: array::from_fn(|axis| axis_tilings[axis].compute_spans(size[axis])),
            size,
        }
    }

    /// The last layer of windows along z is shifted back to end at the image edge, so it can
    /// overlap the previous layer much more than other layers do. In that case the two layers are
    /// interleaved row by row, so that their overlap is never in memory across the full height.
    /// Returns the index of the first of these two layers.
    fn find_interleaved_layer(&self) -> Option<usize> {
        let first = self.spans[0].len().checked_sub(2)?;
        let stride = |layer: usize| self.spans[0][layer].finalized_range.len();
        let regular_stride = first.checked_sub(1).map_or(self.axis_tilings[0].window, stride);
        let saved_rows = regular_stride.saturating_sub(stride(first)) * self.size[1];
        (saved_rows > stride(first) * self.axis_tilings[1].window).then_some(first)
    }

    /// Returns the number of windows in a strip along each axis.
    pub fn window_counts(&self, [y, x]: &Strip) -> [usize; 3] {
        [self.spans[0].len(), y.window_range.len(), x.window_range.len()]
    }

    /// Returns the span along each axis of window `index` of `strip`, in sweep order.
    pub fn window_spans(&self, strip: &Strip, index: usize) -> [&WindowSpan; 3] {
        let counts @ [_, rows, columns] = self.window_counts(strip);
        let [mut z, mut y, x] = unravel_index(index, counts);
        if let Some(first) = self.find_interleaved_layer().filter(|&first| z >= first) {
            [y, z, _] = unravel_index(index - first * rows * columns, [rows, 2, columns]);
            z += first;
        }
        let position = [z, strip[0].window_range.start + y, strip[1].window_range.start + x];
        array::from_fn(|axis| &self.spans[axis][position[axis]])
    }

    /// Lists the partitions of `axis` into extents, from a single extent to one per window.
    fn list_partitions(&self, axis: usize) -> impl Iterator<Item = Vec<StripExtent>> {
        let spans = &self.spans[axis];
        let mut group_sizes: Vec<usize> =
            (1..=spans.len()).map(|extent_count| spans.len().div_ceil(extent_count)).collect();
        group_sizes.dedup();
        group_sizes.into_iter().map(move |group_size| {
            let create_extent = |first: usize| {
                let end = spans.len().min(first + group_size);
                let owned_range =
                    spans[first].finalized_range.start..spans[end - 1].finalized_range.end;
                StripExtent {
                    window_range: spans
                        .partition_point(|span| span.image_range.end < owned_range.start)
                        ..end,
                    owned_range,
                }
            };
            (0..spans.len()).step_by(group_size).map(create_extent).collect()
        })
    }

    fn count_slab_planes(&self) -> SlabDepths {
        let layers = &self.spans[0];
        let interleaved = self.find_interleaved_layer();
        let sequential_layers = &layers[..interleaved.unwrap_or(layers.len() - 1)];
        let overlap = sequential_layers
            .iter()
            .map(|span| span.image_range.end - span.finalized_range.end + 1)
            .max();
        let max_depth = interleaved.map_or(layers[0].image_range.len(), |first| {
            self.size[0] - layers[first].image_range.start
        });
        SlabDepths { overlap: overlap.unwrap_or(0), window_row: self.size[0].min(max_depth + 1) }
    }

    /// Returns the plan with the fewest windows among those within `budget`. If none is within the
    /// budget, returns the plan with the smallest slab.
    pub fn plan_strips(&self, budget: SlabBudget) -> StripPlan {
        let depths = self.count_slab_planes();
        let estimate_bytes = |[y, x]: [&[StripExtent]; 2]| {
            let height = max_blended_length(y);
            let width = max_blended_length(x);
            let row_height = height.min(self.axis_tilings[1].window + 1);
            let slab_voxels =
                (depths.overlap * (height - row_height) + depths.window_row * row_height) * width;
            let finalized_voxels = (self.spans[0][0].image_range.len() * row_height * width) as f64;
            slab_voxels
                .saturating_mul(budget.bytes_per_slab_voxel)
                .saturating_add((finalized_voxels * budget.bytes_per_finalized_voxel) as usize)
        };
        let count_windows = |partitions: [&[StripExtent]; 2]| {
            let [y_count, x_count] = partitions.map(|extents| {
                extents.iter().map(|extent| extent.window_range.len()).sum::<usize>()
            });
            self.spans[0].len() * y_count * x_count
        };
        let max_partitions = if budget.limit_bytes == usize::MAX { 1 } else { usize::MAX };
        let [y_partitions, x_partitions] =
            [1, 2].map(|axis| self.list_partitions(axis).take(max_partitions).collect::<Vec<_>>());
        let candidates =
            y_partitions.iter().flat_map(|y| x_partitions.iter().map(move |x| [&y[..], &x[..]]));
        let best = candidates
            .min_by_key(|&candidate| {
                let excess_bytes = estimate_bytes(candidate).saturating_sub(budget.limit_bytes);
                (excess_bytes, count_windows(candidate))
            })
            .expect("each axis has at least one partition");
        StripPlan {
            extents: best.map(<[StripExtent]>::to_vec),
            slab_bytes: estimate_bytes(best),
            window_count: count_windows(best),
        }
    }
}
