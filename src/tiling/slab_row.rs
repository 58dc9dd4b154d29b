//! One row of the slab: blends a window's logits into it, and finalizes its finished voxels.
//!
//! Blending is limited by memory bandwidth, so the first window of a voxel overwrites its sums
//! instead of adding to zeros, and the voxel is labeled right after its last, while it is in the cache.

use std::ops::Range;

use super::accumulate::{Logit, RowWeights};
use crate::error::{Error, Result};

/// Writes the label of each voxel, given the values of all with axes (x, channel).
pub type LabelFn<'a> = dyn Fn(&[f32], &mut [u16]) + Sync + 'a;

/// What happens to a voxel's weighted sums when its last window has been blended.
pub struct Finalizer<'a> {
    /// Whether the sums are divided by the weights. An argmax does not depend on that.
    pub normalizes: bool,
    /// Whether the consumer reads the values. If not, they are never written back to the slab.
    pub keeps_values: bool,
    pub write_labels: Box<LabelFn<'a>>,
}

/// A finalized row.
#[derive(Clone, Copy)]
pub struct SlabRow<'a> {
    /// The blended values, with axes (x, channel). Valid only with [`Finalizer::keeps_values`].
    pub values: &'a [f32],
    pub labels: &'a [u16],
}

/// The memory of a row: the sums, then the weights, then the labels.
#[derive(Clone, Copy, Default)]
pub struct RowLayout {
    pub channel_count: usize,
    /// The number of voxels that there is memory for.
    pub capacity: usize,
}

impl RowLayout {
    /// Returns the size of a row, in f32 values.
    pub fn len(self) -> usize {
        self.capacity * (self.channel_count + 1) + self.capacity.div_ceil(2)
    }

    #[inline(always)]
    pub fn view(self, memory: &[f32], width: usize) -> SlabRow<'_> {
        let labels = bytemuck::cast_slice(&memory[self.capacity * (self.channel_count + 1)..]);
        SlabRow { values: &memory[..width * self.channel_count], labels: &labels[..width] }
    }
}

/// The part of a window that is the same for all of its rows.
pub struct RowBlender<'a> {
    pub layout: RowLayout,
    pub weights: RowWeights<'a>,
    /// The positions in the row that the window covers.
    pub columns: Range<usize>,
    pub finalizer: &'a Finalizer<'a>,
}

/// The part of a window that differs between its rows.
pub struct RowTask<'a> {
    pub memory: &'a mut [f32],
    /// The number of leading voxels of the row that earlier windows have covered.
    pub covered_count: usize,
    /// The number of leading voxels of the window that no later window covers.
    pub final_count: usize,
    /// The product of the row's z and y weights.
    pub factor: f32,
}

impl RowBlender<'_> {
    /// `logits` has the axes (x, channel).
    #[inline(always)]
    pub fn blend<T: Logit>(
        &self,
        task: RowTask,
        logits: &[T],
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        let RowTask { memory, covered_count, final_count, factor } = task;
        let RowLayout { channel_count, capacity } = self.layout;
        let Finalizer { normalizes, keeps_values, ref write_labels } = *self.finalizer;
        let (sums, rest) = memory.split_at_mut(capacity * channel_count);
        let (weights, labels) = rest.split_at_mut(capacity);
        let Range { start, end } = self.columns;
        let len = end - start;
        let covered_count = covered_count.saturating_sub(start).min(len);
        let weights = &mut weights[start..end];
        if normalizes {
            weights[covered_count..].fill(0.0);
            self.weights.add_weights(factor, weights);
        }

        let sums = &mut sums[start * channel_count..end * channel_count];
        let (final_len, covered_len) = (final_count * channel_count, covered_count * channel_count);
        let terms_from = |start| self.weights.weigh_logits(factor, logits, start);
        // The values before `scratch_len` go to `scratch`, and the others are updated in place.
        let scratch_len = if keeps_values { 0 } else { final_len };
        scratch.resize(scratch_len, 0.0);
        let (covered, uncovered) = scratch.split_at_mut(covered_len.min(scratch_len));
        for ((value, sum), term) in covered.iter_mut().zip(&*sums).zip(terms_from(0)) {
            *value = sum + term;
        }
        for (value, term) in uncovered.iter_mut().zip(terms_from(covered.len())) {
            *value = term;
        }
        let (covered, uncovered) =
            sums[scratch_len..].split_at_mut(covered_len.saturating_sub(scratch_len));
        for (sum, term) in covered.iter_mut().zip(terms_from(scratch_len)) {
            *sum += term;
        }
        for (sum, term) in uncovered.iter_mut().zip(terms_from(scratch_len + covered.len())) {
            *sum = term;
        }
        if final_count == 0 {
            return Ok(());
        }

        let values = if keeps_values { &mut sums[..final_len] } else { scratch };
        if normalizes {
            for (voxel, weight) in values.chunks_exact_mut(channel_count).zip(&*weights) {
                let scale = 1.0 / weight;
                voxel.iter_mut().for_each(|value| *value *= scale);
            }
        }
        if !values.iter().fold(true, |is_finite, value| is_finite & value.is_finite()) {
            return Err(Error::NonFinite);
        }
        write_labels(values, &mut bytemuck::cast_slice_mut(labels)[start..][..final_count]);
        Ok(())
    }
}
