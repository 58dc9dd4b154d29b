//! The attention kernel: two matrix products with a softmax between them.
//!
//! Queries are processed in small chunks, so that the scores stay in L1.

use std::{ops::Range, slice};

use pulp::Simd;

use super::{
    activations::exp_minus_max,
    gemm::{Gemm, PackedWeights, RowOffsets, TILE_ROWS},
    kernel::{CpuKernel, balanced_chunk_size},
    memory::{RowPtr, TensorPtr, padded_row_stride},
    prefetch::Prefetcher,
    reader::OperandReader,
    simd::{CACHE_LINE_LEN, Isa},
    writer::OutputWriter,
};
use crate::graph::{Attention, TensorShape};

/// The number of queries whose scores are in memory at the same time.
const QUERY_CHUNK_LEN: usize = 2 * TILE_ROWS;

/// The scratch buffers of one task.
struct AttentionBuffers<'a> {
    /// The keys of one head, packed as GEMM weights.
    keys: &'a mut [f32],
    /// The values of one head, packed as GEMM weights.
    values: &'a mut [f32],
    scores: &'a mut [f32],
    results: &'a mut [f32],
}

pub struct AttentionKernel {
    attention: Attention,
    /// The number of channels per head in the queries and keys.
    key_dim: usize,
    value_dim: usize,
    /// Computes queries × keys.
    score_gemm: Gemm,
    /// Computes scores × values.
    value_gemm: Gemm,
    /// Each task packs its own copy of the keys and values of its token group.
    queries_per_task: usize,
    /// The row strides of the scores (`input`) and of the results (`output`).
    strides: RowOffsets,
}

impl AttentionKernel {
    pub fn new(
        attention: Attention,
        queries: TensorShape,
        output: TensorShape,
        isa: Isa,
    ) -> AttentionKernel {
        let key_dim = queries.channels / attention.head_count;
        let value_dim = output.channels / attention.head_count;
        let query_count = attention.queries.offsets.len();
        let key_count = attention.keys.offsets.len();
        let max_queries = (queries.voxel_count() / 8).clamp(48, 512);
        AttentionKernel {
            score_gemm: Gemm::new(Some(0..key_dim), key_count, isa),
            value_gemm: Gemm::new(Some(0..key_count), value_dim, isa),
            queries_per_task: balanced_chunk_size(query_count, max_queries, TILE_ROWS),
            // The last vector of a head overruns into the next head, which is computed later.
            strides: RowOffsets {
                input: padded_row_stride(key_count),
                output: isa.pad_to_lanes(output.channels) + CACHE_LINE_LEN,
            },
            attention,
            key_dim,
            value_dim,
        }
    }

    fn tasks_per_group(&self) -> usize {
        self.attention.queries.offsets.len().div_ceil(self.queries_per_task)
    }

    /// Returns the lengths of the [`AttentionBuffers`], in field order.
    fn buffer_lens(&self) -> [usize; 4] {
        [
            self.score_gemm.weights_len(),
            self.value_gemm.weights_len(),
            QUERY_CHUNK_LEN * self.strides.input,
            self.queries_per_task * self.strides.output,
        ]
        .map(padded_row_stride)
    }

    /// Computes head `head` for the queries `task_queries` of token group `group`.
    ///
    /// # Safety
    /// `tensors` are the queries, keys and values, with the shapes that the kernel was created for.
    /// The buffers have the lengths of [`Self::buffer_lens`].
    #[inline(always)]
    unsafe fn compute_head<S: Simd>(
        &self,
        simd: S,
        group: usize,
        head: usize,
        task_queries: Range<usize>,
        tensors: [&TensorPtr; 3],
        AttentionBuffers { keys, values, scores, results }: &mut AttentionBuffers,
    ) {
        let AttentionKernel {
            attention, key_dim, value_dim, score_gemm, value_gemm, strides, ..
        } = self;
        let key_count = attention.keys.offsets.len();
        let collect_tokens = |tensor: &TensorPtr, dim: usize| -> Vec<&[f32]> {
            let start = |key| {
                tensor.voxel_ptr(attention.keys.token_position(group, key)).wrapping_add(head * dim)
            };
            // SAFETY: each token is inside its tensor, and the channels of a head are in one voxel.
            (0..key_count).map(|key| unsafe { slice::from_raw_parts(start(key), dim) }).collect()
        };
        let key_rows = collect_tokens(tensors[1], *key_dim);
        let value_rows = collect_tokens(tensors[2], *value_dim);
        score_gemm
            .pack_weights(keys, key_count, |channel, key| key_rows[key][channel] * attention.scale);
        value_gemm.pack_weights(values, *value_dim, |key, channel| value_rows[key][channel]);
        let bias = attention.bias_indices.get(group * attention.head_count + head);

        for first in task_queries.clone().step_by(QUERY_CHUNK_LEN) {
            let queries = first..task_queries.end.min(first + QUERY_CHUNK_LEN);
            let [mut score_rows, mut result_rows] =
                [[RowOffsets { input: 0, output: 0 }; QUERY_CHUNK_LEN]; 2];
            for (n, query) in queries.clone().enumerate() {
                let query_offset =
                    tensors[0].layout.offset(attention.queries.token_position(group, query));
                score_rows[n] =
                    RowOffsets { input: query_offset + head * key_dim, output: n * strides.input };
                let result = (query - task_queries.start) * strides.output + head * value_dim;
                result_rows[n] = RowOffsets { input: n * strides.input, output: result };
            }
            let (score_rows, result_rows) =
                (&score_rows[..queries.len()], &result_rows[..queries.len()]);
            // SAFETY: guaranteed by the caller, and each row is inside its buffer.
            unsafe {
                score_gemm.multiply(
                    simd,
                    score_rows,
                    tensors[0].data,
                    scores.as_mut_ptr(),
                    PackedWeights { current: keys.as_ptr(), next: keys.as_ptr() },
                    &mut Prefetcher::default(),
                )
            };
            let mut exp_sums = [0.0; QUERY_CHUNK_LEN];
            for (n, query) in queries.enumerate() {
                let row =
                    &mut scores[n * strides.input..][..key_count.next_multiple_of(S::F32_LANES)];
                if let Some(&bias) = bias {
                    let biases = &attention.biases[bias][query * key_count..][..key_count];
                    row.iter_mut().zip(biases).for_each(|(score, addend)| *score += addend);
                }
                exp_sums[n] = exp_minus_max(simd, row, key_count);
            }
            // SAFETY: guaranteed by the caller, and each row is inside its buffer.
            unsafe {
                value_gemm.multiply(
                    simd,
                    result_rows,
                    scores.as_ptr(),
                    results.as_mut_ptr(),
                    PackedWeights { current: values.as_ptr(), next: values.as_ptr() },
                    &mut Prefetcher::default(),
                )
            };
            for (row, exp_sum) in result_rows.iter().zip(exp_sums) {
                let scale = 1.0 / exp_sum;
                results[row.output..][..*value_dim].iter_mut().for_each(|value| *value *= scale);
            }
        }
    }
}

impl CpuKernel for AttentionKernel {
    fn task_count(&self) -> usize {
        self.attention.queries.origins.len() * self.tasks_per_group()
    }

    fn scratch_len(&self) -> usize {
        self.buffer_lens().iter().sum()
    }

    #[inline(always)]
    unsafe fn run_task<S: Simd>(
        &self,
        simd: S,
        task: usize,
        inputs: &[OperandReader],
        output: &mut OutputWriter,
        scratch: *mut f32,
    ) {
        let Attention { queries, head_count, .. } = &self.attention;
        let group = task / self.tasks_per_group();
        let first = task % self.tasks_per_group() * self.queries_per_task;
        let task_queries = first..queries.offsets.len().min(first + self.queries_per_task);
        let tensors = [0, 1, 2].map(|input| {
            inputs[input].as_tensor().expect("fusion leaves attention inputs untransformed")
        });
        // SAFETY: `scratch` is long enough for all buffers. The queries of different groups are
        // distinct voxels.
        unsafe {
            let mut rest = slice::from_raw_parts_mut(scratch, self.scratch_len());
            let [keys, values, scores, results] = self.buffer_lens().map(|len| {
                rest.split_off_mut(..len).expect("scratch_len is the sum of buffer_lens")
            });
            // Stale values in the padding columns could be subnormal, which slows multiplication.
            keys.fill(0.0);
            values.fill(0.0);
            let mut buffers = AttentionBuffers { keys, values, scores, results };
            for head in 0..*head_count {
                self.compute_head(simd, group, head, task_queries.clone(), tensors, &mut buffers);
            }
            let mut written = 0;
            let stride = self.strides.output;
            let are_adjacent = |a: &[usize; 3], b: &[usize; 3]| *b == [a[0], a[1], a[2] + 1];
            for run in queries.offsets[task_queries].chunk_by(are_adjacent) {
                let start = queries.token_position(group, first + written);
                let row = RowPtr::new(buffers.results[written * stride..].as_mut_ptr(), stride);
                let channels = 0..head_count * self.value_dim;
                output.write_row(simd, start, run.len(), &channels, row);
                written += run.len();
            }
        }
    }
}
