//! The matrix multiplication (GEMM) of all dense convolutions: voxels × packed weights.

use std::ops::Range;

use pulp::Simd;

use super::{
    prefetch::Prefetcher,
    simd::{Isa, SimdVector, outlined, prefetch_l1},
};

/// The number of rows in a register tile.
pub const TILE_ROWS: usize = 6;
/// The maximum number of weights used in one pass over the rows: half of an L1 cache.
const CHUNK_LEN: usize = 4096;

/// The offset of one row of the left matrix, and the offset of its result.
#[derive(Clone, Copy)]
pub struct RowOffsets {
    pub input: usize,
    pub output: usize,
}

/// Pointers to packed right matrices.
#[derive(Clone, Copy)]
pub struct PackedWeights {
    pub current: *const f32,
    /// The matrix of the next multiplication. It is only prefetched, so it does not have to be valid.
    pub next: *const f32,
}

/// A matrix multiplication in which each row of the left matrix is gathered from memory ranges.
pub struct Gemm {
    /// The ranges that form a row, relative to its start. They are grouped into chunks whose
    /// weights, for one panel, fit in [`CHUNK_LEN`].
    chunks: Vec<Vec<Range<usize>>>,
    /// The inner dimension: the total length of the ranges.
    depth: usize,
    /// The number of columns of the right matrix, padded to full vectors.
    columns: usize,
    panel_width: usize,
}

impl Gemm {
    pub fn new(
        input_ranges: impl IntoIterator<Item = Range<usize>>,
        columns: usize,
        isa: Isa,
    ) -> Gemm {
        let columns = isa.pad_to_lanes(columns);
        let max_chunk_depth = CHUNK_LEN / isa.panel_width().min(columns);
        let mut chunks: Vec<Vec<Range<usize>>> = vec![];
        let mut chunk: Vec<Range<usize>> = vec![];
        let mut remaining = max_chunk_depth;
        let mut depth = 0;
        for mut range in input_ranges {
            depth += range.len();
            while !range.is_empty() {
                if remaining == 0 {
                    chunks.push(std::mem::take(&mut chunk));
                    remaining = max_chunk_depth;
                }
                let segment = range.start..range.end.min(range.start + remaining);
                range.start = segment.end;
                remaining -= segment.len();
                match chunk.last_mut() {
                    Some(last) if last.end == segment.start => last.end = segment.end,
                    _ => chunk.push(segment),
                }
            }
        }
        chunks.push(chunk);
        Gemm { chunks, depth, columns, panel_width: isa.panel_width() }
    }

    /// Returns the number of values in the packed right matrix.
    pub fn weights_len(&self) -> usize {
        self.depth * self.columns
    }

    /// Packs the right matrix panel by panel, in the order in which [`Self::multiply`] reads it.
    ///
    /// `weight(k, column)` is called for the first `columns` columns. The padding columns are not
    /// written, so `packed` must be zero-initialized.
    pub fn pack_weights<T>(
        &self,
        packed: &mut [T],
        columns: usize,
        weight: impl Fn(usize, usize) -> T,
    ) {
        for first in (0..columns).step_by(self.panel_width) {
            let width = self.panel_width.min(self.columns - first);
            for (k, row) in
                packed[first * self.depth..].chunks_mut(width).take(self.depth).enumerate()
            {
                row.iter_mut().zip(first..columns).for_each(|(to, column)| *to = weight(k, column));
            }
        }
    }

    /// Multiplies `rows` by the current weights. Meanwhile it prefetches the `next` weights and
    /// advances `prefetcher`.
    ///
    /// # Safety
    /// For every row, `input` is readable at all ranges, and `output` is writable for all columns
    /// in full vectors. The current weights are a packed matrix. `self` was created for `simd`.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        rows: &[RowOffsets],
        input: *const f32,
        output: *mut f32,
        PackedWeights { current: weights, next }: PackedWeights,
        prefetcher: &mut Prefetcher,
    ) {
        outlined!(simd, {
            let end = weights.wrapping_add(self.weights_len());
            let mut pass = PanelPass {
                input,
                weights,
                output,
                prefetch_ptr: weights,
                prefetch_step: 0,
                prefetcher,
                input_ranges: &[],
                depth: 0,
                accumulate: false,
            };
            for first in (0..self.columns).step_by(self.panel_width) {
                let width = self.panel_width.min(self.columns - first);
                pass.output = output.wrapping_add(first);
                pass.prefetch_step = width.div_ceil(rows.len().div_ceil(TILE_ROWS));
                for (index, chunk) in self.chunks.iter().enumerate() {
                    pass.depth = chunk.iter().map(|range| range.len()).sum();
                    let len = width * pass.depth;
                    pass.input_ranges = chunk;
                    pass.accumulate = index > 0;
                    pass.prefetch_ptr = pass.weights.wrapping_add(len.max(CHUNK_LEN / 4));
                    if pass.prefetch_ptr >= end {
                        pass.prefetch_ptr =
                            next.wrapping_byte_add(pass.prefetch_ptr.addr() - end.addr());
                    }
                    // SAFETY: guaranteed by the caller; a pass covers one panel and one chunk.
                    unsafe {
                        match width / S::F32_LANES {
                            1 => pass.multiply_rows::<S, 1>(simd, rows),
                            2 => pass.multiply_rows::<S, 2>(simd, rows),
                            3 => pass.multiply_rows::<S, 3>(simd, rows),
                            _ => pass.multiply_rows::<S, 4>(simd, rows),
                        }
                    }
                    pass.weights = pass.weights.wrapping_add(len);
                }
            }
        });
    }
}

/// The state for multiplying all rows by one chunk of one panel.
struct PanelPass<'a> {
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
    /// The next weights to prefetch. Advancing by `prefetch_step` covers one chunk per pass.
    prefetch_ptr: *const f32,
    prefetch_step: usize,
    prefetcher: &'a mut Prefetcher,
    input_ranges: &'a [Range<usize>],
    /// The total length of `input_ranges`.
    depth: usize,
    /// Whether to add to the output, which contains the partial sums of earlier chunks.
    accumulate: bool,
}

impl PanelPass<'_> {
    /// # Safety
    /// Same as [`Gemm::multiply`], and the panel is `V` vectors wide.
    #[inline(always)]
    unsafe fn multiply_rows<S: Simd, const V: usize>(&mut self, simd: S, mut rows: &[RowOffsets]) {
        // SAFETY: guaranteed by the caller. The height of each tile is at most `rows.len()`.
        unsafe {
            while !rows.is_empty() {
                // For 8 rows, two tiles of 4 saturate the FMA units, but tiles of 6 and 2 do not.
                rows = match rows.len() {
                    1 => self.multiply_tile::<S, 1, V>(simd, rows),
                    2 | 3 => self.multiply_tile::<S, 2, V>(simd, rows),
                    4 | 5 | 8 => self.multiply_tile::<S, 4, V>(simd, rows),
                    _ => self.multiply_tile::<S, TILE_ROWS, V>(simd, rows),
                };
            }
        }
    }

    /// Computes the first `R` rows in registers, and returns the remaining rows.
    ///
    /// # Safety
    /// Same as [`Self::multiply_rows`].
    #[inline(always)]
    unsafe fn multiply_tile<'r, S: Simd, const R: usize, const V: usize>(
        &mut self,
        simd: S,
        rows: &'r [RowOffsets],
    ) -> &'r [RowOffsets] {
        let (rows, rest) = rows.split_at(R);
        self.prefetcher.advance(R * V * self.depth);
        let zero = SimdVector::splat(simd, 0.0);
        let [mut sums, mut odd_sums] = [[[zero; V]; R]; 2];
        let mut weights = self.weights;
        let mut prefetch_ptr = self.prefetch_ptr;
        let prefetch_step = self.prefetch_step;
        // SAFETY: guaranteed by the caller.
        unsafe {
            let mut inputs = [self.input; R];
            for r in 0..R {
                inputs[r] = self.input.add(rows[r].input);
            }
            for range in self.input_ranges {
                let mut k = range.start;
                // A panel of one vector has too few accumulators to hide the FMA latency, so every
                // second term is added to a second set.
                while V == 1 && k + 1 < range.end {
                    prefetch_l1(prefetch_ptr);
                    prefetch_ptr = prefetch_ptr.wrapping_add(2 * prefetch_step);
                    add_outer_product(simd, &mut sums, &inputs, k, &mut weights);
                    add_outer_product(simd, &mut odd_sums, &inputs, k + 1, &mut weights);
                    k += 2;
                }
                for k in k..range.end {
                    prefetch_l1(prefetch_ptr);
                    prefetch_ptr = prefetch_ptr.wrapping_add(prefetch_step);
                    add_outer_product(simd, &mut sums, &inputs, k, &mut weights);
                }
            }
            for r in 0..R {
                for v in 0..V {
                    let sum = if V == 1 { sums[r][v] + odd_sums[r][v] } else { sums[r][v] };
                    let to = self.output.add(rows[r].output + v * S::F32_LANES);
                    (if self.accumulate { sum + SimdVector::load(simd, to) } else { sum })
                        .store(to);
                }
            }
        }
        self.prefetch_ptr = prefetch_ptr;
        rest
    }
}

/// Adds the outer product of column `k` of `inputs` and the next `V` vectors of `weights` to `sums`,
/// and advances `weights`.
///
/// # Safety
/// Element `k` of each input row and `V` vectors at `weights` are readable.
#[inline(always)]
unsafe fn add_outer_product<S: Simd, const R: usize, const V: usize>(
    simd: S,
    sums: &mut [[SimdVector<S>; V]; R],
    inputs: &[*const f32; R],
    k: usize,
    weights: &mut *const f32,
) {
    let mut weight = [SimdVector::splat(simd, 0.0); V];
    // SAFETY: guaranteed by the caller.
    unsafe {
        for v in 0..V {
            weight[v] = SimdVector::load(simd, weights.add(v * S::F32_LANES));
        }
        *weights = weights.add(V * S::F32_LANES);
        for r in 0..R {
            let x = SimdVector::splat(simd, *inputs[r].add(k));
            for v in 0..V {
                sums[r][v] = x.mul_add(weight[v], sums[r][v]);
            }
        }
    }
}
