//! The slab: the weighted logit sums of the image rows that are currently being blended.
//!
//! A row is in memory from the first window that overlaps it until it is labeled. The slab is
//! therefore one row of windows, plus the overlap in depth across the current strip.

use std::ops::Range;

use ndarray::{ArrayView4, Axis};
use rayon::prelude::*;

use super::{
    Logits,
    accumulate::{Logit, RowWeights, dispatch_simd, pack_channels_last},
    slab_row::{Finalizer, RowBlender, RowLayout, RowTask, SlabRow},
    strips::Strip,
};
use crate::{error::Result, system::aligned_buffer::AlignedBuffer};

/// A range of z and a range of y. The rows span the full width of the strip.
pub type RowRange = [Range<usize>; 2];

/// The location of a row's memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct RowSlot {
    block: usize,
    offset: usize,
}

#[derive(Clone, Copy, Default)]
struct RowState {
    slot: RowSlot,
    /// The number of leading voxels that windows have covered. If it is 0, the row has no slot.
    covered_count: usize,
}

/// The position and the weights of a window's logits.
pub struct WindowPlacement<'a> {
    /// The image position of the first logit.
    pub start: [usize; 3],
    /// The size of the box at `start` that no later window or view overlaps.
    pub final_size: [usize; 3],
    /// A voxel's weight is the product of its factors along the three axes, clamped to at least
    /// `min_weight`, times `view_count`.
    pub factors: [&'a [f32]; 3],
    pub min_weight: f32,
    pub view_count: f32,
}

pub struct Slab {
    size: [usize; 3],
    /// The y and x ranges that the current strip blends.
    blended_range: [Range<usize>; 2],
    /// The part of `blended_range` that the current strip labels.
    owned_range: [Range<usize>; 2],
    /// Its capacity is the maximum row width over all strips.
    layout: RowLayout,
    /// The memory of the rows. Large blocks get huge pages, which avoids most page faults.
    blocks: Vec<AlignedBuffer>,
    /// The rows, indexed by z and y. A plane is empty before its first use and after its release.
    planes: Vec<Vec<RowState>>,
    free_slots: Vec<RowSlot>,
}

impl Slab {
    pub fn new(size: [usize; 3]) -> Slab {
        let full_range = [0..size[1], 0..size[2]];
        let planes = (0..size[0]).map(|_| vec![]).collect();
        Slab {
            size,
            blended_range: full_range.clone(),
            owned_range: full_range,
            layout: RowLayout::default(),
            blocks: vec![],
            planes,
            free_slots: vec![],
        }
    }

    /// Switches to `strip`. All rows of the previous strip must have been released, and every strip
    /// must have the same `layout`.
    pub fn begin_strip(&mut self, strip: Strip, layout: RowLayout) {
        self.blended_range = strip.each_ref().map(|extent| extent.blended_range());
        self.owned_range = strip.map(|extent| extent.owned_range);
        self.layout = layout;
    }

    /// Returns the image x coordinate of the first voxel in a row.
    pub fn first_column(&self) -> usize {
        self.blended_range[1].start
    }

    /// Returns the z, y and x ranges of the finalized rows that the current strip must label.
    pub fn owned_region(&self, [depths, heights]: RowRange) -> [Range<usize>; 3] {
        let heights = heights.start.max(self.owned_range[0].start)..heights.end;
        [depths, heights, self.owned_range[1].clone()]
    }

    #[inline(always)]
    pub fn row(&self, z: usize, y: usize) -> SlabRow<'_> {
        let RowSlot { block, offset } = self.planes[z][y].slot;
        self.layout.view(&self.blocks[block][offset..], self.blended_range[1].len())
    }

    /// Returns the four rows at the given pairs of `z` and `y`, with `y` varying fastest.
    #[inline(always)]
    pub fn corner_rows(&self, z: [usize; 2], y: [usize; 2]) -> [SlabRow<'_>; 4] {
        [0, 1, 2, 3].map(|corner| self.row(z[corner / 2], y[corner % 2]))
    }

    /// Adds the `logits` of a window, and finalizes the voxels that it completes.
    pub fn add_window(
        &mut self,
        logits: Logits,
        placement: &WindowPlacement,
        finalizer: &Finalizer,
    ) -> Result<()> {
        match logits {
            Logits::F32(logits) => self.add_typed_window(logits, placement, finalizer),
            Logits::F16(logits) => self.add_typed_window(logits, placement, finalizer),
            Logits::Bf16(logits) => self.add_typed_window(logits, placement, finalizer),
        }
    }

    /// Marks the rows in `row_range` as covered up to `end_column`, and gives each a slot. Returns
    /// their previous state and their z and y within `row_range`, in the order of their slots.
    fn cover_rows(
        &mut self,
        [depths, heights]: RowRange,
        end_column: usize,
    ) -> Result<Vec<(RowState, [usize; 2])>> {
        let planes = &mut self.planes[depths];
        planes.iter_mut().for_each(|plane| plane.resize_with(self.size[1], RowState::default));
        let new_rows = planes
            .iter()
            .flat_map(|plane| &plane[heights.clone()])
            .filter(|row| row.covered_count == 0);
        let missing_count = new_rows.count().saturating_sub(self.free_slots.len());
        if missing_count > 0 {
            let (block, row_len) = (self.blocks.len(), self.layout.len());
            self.blocks.push(AlignedBuffer::zeroed(missing_count * row_len)?);
            self.free_slots.extend(
                (0..missing_count).rev().map(|index| RowSlot { block, offset: index * row_len }),
            );
        }
        let mut rows = Vec::with_capacity(planes.len() * heights.len());
        for (z, plane) in planes.iter_mut().enumerate() {
            for (y, row) in plane[heights.clone()].iter_mut().enumerate() {
                if row.covered_count == 0 {
                    row.slot = self.free_slots.pop().expect("the missing slots were allocated");
                }
                rows.push((*row, [z, y]));
                row.covered_count = row.covered_count.max(end_column);
            }
        }
        rows.sort_by_key(|(row, _)| row.slot);
        Ok(rows)
    }

    fn add_typed_window<T: Logit>(
        &mut self,
        logits: ArrayView4<T>,
        placement: &WindowPlacement,
        finalizer: &Finalizer,
    ) -> Result<()> {
        let WindowPlacement { start, final_size, factors, min_weight, view_count } = *placement;
        let (channel_count, depth, height, width) = logits.dim();
        if logits.is_empty() {
            return Ok(());
        }
        let x = start[2] - self.first_column();
        let rows =
            self.cover_rows([start[0]..start[0] + depth, start[1]..start[1] + height], x + width)?;
        let row_len = self.layout.len();
        // The unclaimed end of each block, and its offset.
        let mut remainders: Vec<_> =
            self.blocks.iter_mut().map(|block| (&mut block[..], 0)).collect();
        let create_task = |(RowState { slot, covered_count }, [z, y]): (RowState, [usize; 2])| {
            let (remainder, offset) = &mut remainders[slot.block];
            let gap = slot.offset - std::mem::replace(offset, slot.offset + row_len);
            let memory =
                &mut remainder.split_off_mut(..gap + row_len).expect("the slots ascend")[gap..];
            let final_count =
                if z < final_size[0] && y < final_size[1] { final_size[2] } else { 0 };
            (
                [z, y],
                RowTask {
                    memory,
                    covered_count,
                    final_count,
                    factor: factors[0][z] * factors[1][y],
                },
            )
        };
        let mut tasks: Vec<_> = rows.into_iter().map(create_task).collect();
        // Sorts so that rows whose logits share cache lines or pages go to the same thread.
        if logits.stride_of(Axis(1)).abs() < logits.stride_of(Axis(2)).abs() && depth > 1 {
            tasks.sort_by_key(|&([z, y], _)| [y, z]);
        }
        let blender = RowBlender {
            layout: self.layout,
            weights: RowWeights::new(factors[2], channel_count, min_weight, view_count),
            columns: x..x + width,
            finalizer,
        };
        tasks.into_par_iter().try_for_each_init(
            <[Vec<f32>; 2]>::default,
            |[packed, scratch], ([z, y], task)| {
                let row = logits.index_axis_move(Axis(1), z).index_axis_move(Axis(1), y);
                dispatch_simd(
                    #[inline(always)]
                    || match row.reversed_axes().to_slice() {
                        Some(contiguous) => blender.blend(task, contiguous, scratch),
                        None => {
                            packed.resize(row.len(), 0.0);
                            pack_channels_last(row, packed);
                            blender.blend(task, packed, scratch)
                        }
                    },
                )
            },
        )
    }

    /// Releases rows after `row_range` has been consumed. Its last plane and last row are kept
    /// until the next range has been consumed, because interpolation reads the preceding voxel.
    pub fn release_rows(&mut self, row_range: RowRange) {
        let blended_ranges = [0..self.size[0], self.blended_range[0].clone()];
        let [depths, heights] = [0, 1].map(|axis| {
            let Range { start, end } = row_range[axis];
            start.saturating_sub(1).max(blended_ranges[axis].start)
                ..end - usize::from(end < blended_ranges[axis].end)
        });
        // In reverse, so that the slots are reused in ascending order.
        for plane in self.planes[depths].iter_mut().rev() {
            for row in plane[heights.clone()].iter_mut().rev() {
                let RowState { slot, covered_count } = std::mem::take(row);
                self.free_slots.extend((covered_count > 0).then_some(slot));
            }
            if heights.end == blended_ranges[1].end {
                *plane = vec![];
            }
        }
    }

    /// Returns the number of rows in use or free. Rows are reused, so this is also the peak.
    #[cfg(test)]
    pub fn allocated_row_count(&self) -> usize {
        self.blocks.iter().map(|block| block.len() / self.layout.len()).sum()
    }
}
