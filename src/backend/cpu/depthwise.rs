//! Per-channel kernels: depthwise convolution, and the inner loop of max pooling.

use std::ops::Range;

use pulp::Simd;

use super::{
    gemm::RowOffsets,
    kernel::balanced_chunks,
    simd::{CACHE_LINE_LEN, Isa, SimdVector, outlined, vector_offsets},
    stencil::{Stencil, StencilPhase, StencilTap},
};
use crate::graph::{ConvGeometry, TensorShape};

/// A range of channels that one task computes.
pub struct DepthwiseChannelSlice {
    pub channels: Range<usize>,
    /// One row of `padded_channels` weights for each tap.
    weights: Vec<f32>,
}

pub struct DepthwiseConv {
    phases: Vec<StencilPhase>,
    /// Slicing the channels keeps the patch within L2 even if its halo is wide.
    pub slices: Vec<DepthwiseChannelSlice>,
    /// The channels of a slice, padded to full vectors. This is also the result's voxel stride.
    padded_channels: usize,
    /// The kernel width, if [`convolve_sliding`] supports this convolution.
    sliding_width: Option<usize>,
}

impl DepthwiseConv {
    /// `weights` has the shape (channels, taps). The channels are sliced only if the input
    /// `is_untransformed`.
    pub fn new(
        geometry: &ConvGeometry,
        weights: &[f32],
        output: TensorShape,
        is_untransformed: bool,
        isa: Isa,
    ) -> (Stencil, DepthwiseConv) {
        let max_slice_channels =
            if geometry.kernel[0] > 1 { 2 * CACHE_LINE_LEN } else { 4 * CACHE_LINE_LEN };
        // Reading complete voxels is faster, so slicing pays off only with a wide halo.
        let has_wide_halo = (geometry.kernel[2] - 1) * geometry.dilation[2] >= 4;
        let ranges: Vec<_> = balanced_chunks(
            output.channels,
            if is_untransformed && has_wide_halo { max_slice_channels } else { usize::MAX },
            CACHE_LINE_LEN,
        )
        .collect();
        let channels = ranges[0].len();
        let taps = geometry.tap_count();
        let padded_channels = isa.pad_to_lanes(channels);
        let width = geometry.kernel[2];
        let is_adjacent = [geometry.stride[2], geometry.dilation[2]] == [1; 2];
        let sliding_width =
            (!geometry.transposed && is_adjacent && SLIDING_WIDTHS.contains(&width))
                .then_some(width);
        let width_multiple = if sliding_width.is_some() { SLIDING_OUTPUT_COUNT } else { 1 };
        let stencil =
            Stencil::new(geometry, channels, output.size, padded_channels, Some(width_multiple));
        let slice = |range: Range<usize>| {
            let weight = |index: usize| {
                weights
                    .get((range.start + index % padded_channels) * taps + index / padded_channels)
            };
            let weights =
                (0..taps * padded_channels).map(|index| *weight(index).unwrap_or(&0.0)).collect();
            DepthwiseChannelSlice { channels: range, weights }
        };
        let phases = stencil.compute_phases(geometry.kernel);
        let slices = ranges.into_iter().map(slice).collect();
        (stencil, DepthwiseConv { phases, slices, padded_channels, sliding_width })
    }

    /// # Safety
    /// `patch` and `result` are valid for the stencil's layouts, and `rows` are the site offsets of
    /// one of its blocks.
    #[inline(always)]
    pub unsafe fn convolve_block<S: Simd>(
        &self,
        simd: S,
        slice: usize,
        rows: &[RowOffsets],
        patch: *const f32,
        result: *mut f32,
    ) {
        let weights = &self.slices[slice].weights[..];
        let padded_channels = self.padded_channels;
        for phase in &self.phases {
            // SAFETY: guaranteed by the caller.
            unsafe {
                match self.sliding_width {
                    Some(width) => convolve_sliding(
                        simd,
                        phase,
                        weights,
                        width,
                        rows,
                        padded_channels,
                        patch,
                        result,
                    ),
                    None => reduce_taps(
                        simd,
                        phase,
                        Some(weights),
                        rows,
                        padded_channels,
                        patch,
                        result,
                    ),
                }
            }
        }
    }
}

/// Reduces the taps of each channel to their weighted sum, or to their maximum without `weights`.
///
/// # Safety
/// `patch` and `result` are valid for the stencil's layouts, and `rows` are within those layouts.
/// Each voxel of `result` has `padded_channels` values.
#[inline(always)]
pub unsafe fn reduce_taps<S: Simd>(
    simd: S,
    phase: &StencilPhase,
    weights: Option<&[f32]>,
    rows: &[RowOffsets],
    padded_channels: usize,
    patch: *const f32,
    result: *mut f32,
) {
    /// The number of independent accumulators, which is enough to hide the FMA latency.
    const SITE_COUNT: usize = 8;
    let initial = SimdVector::splat(simd, if weights.is_some() { 0.0 } else { f32::NEG_INFINITY });
    for rows in rows.chunks(SITE_COUNT) {
        // A partial last group repeats its last site.
        let rows: [RowOffsets; SITE_COUNT] =
            std::array::from_fn(|site| rows[site.min(rows.len() - 1)]);
        for c in vector_offsets::<S>(padded_channels) {
            let mut sums = [initial; SITE_COUNT];
            // SAFETY: guaranteed by the caller. `weights` has one padded row for each tap.
            unsafe {
                for &StencilTap { kernel_index: tap, patch_offset } in &phase.taps {
                    let from = patch.add(patch_offset + c);
                    if let Some(weights) = weights {
                        let weight =
                            SimdVector::load(simd, weights.as_ptr().add(tap * padded_channels + c));
                        for (sum, row) in sums.iter_mut().zip(&rows) {
                            *sum =
                                SimdVector::load(simd, from.add(row.input)).mul_add(weight, *sum);
                        }
                    } else {
                        for (max, row) in sums.iter_mut().zip(&rows) {
                            *max = SimdVector::load(simd, from.add(row.input)).max(*max);
                        }
                    }
                }
                for (sum, row) in sums.iter().zip(&rows) {
                    sum.store(result.add(row.output + phase.output_offset + c));
                }
            }
        }
    }
}

/// The kernel widths that [`convolve_sliding`] supports.
const SLIDING_WIDTHS: [usize; 3] = [3, 5, 7];
/// The outputs kept in registers. With one row of weights, they fit AVX2's 16 registers.
const SLIDING_OUTPUT_COUNT: usize = 8;

/// A faster [`reduce_taps`] for kernel rows of `width` taps with stride 1 and dilation 1. Each input
/// value is loaded once for all outputs to which one row of taps contributes it.
///
/// # Safety
/// Same as [`reduce_taps`], and `rows` consists of groups of [`SLIDING_OUTPUT_COUNT`] adjacent sites.
#[inline(always)]
#[expect(clippy::too_many_arguments)]
unsafe fn convolve_sliding<S: Simd>(
    simd: S,
    phase: &StencilPhase,
    weights: &[f32],
    width: usize,
    rows: &[RowOffsets],
    padded_channels: usize,
    patch: *const f32,
    result: *mut f32,
) {
    outlined!(simd, {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match width {
                3 => convolve_sliding_impl::<S, 3>(
                    simd,
                    phase,
                    weights,
                    rows,
                    padded_channels,
                    patch,
                    result,
                ),
                5 => convolve_sliding_impl::<S, 5>(
                    simd,
                    phase,
                    weights,
                    rows,
                    padded_channels,
                    patch,
                    result,
                ),
                _ => convolve_sliding_impl::<S, 7>(
                    simd,
                    phase,
                    weights,
                    rows,
                    padded_channels,
                    patch,
                    result,
                ),
            }
        }
    });
}

/// # Safety
/// Same as [`convolve_sliding`].
#[inline(always)]
unsafe fn convolve_sliding_impl<S: Simd, const WIDTH: usize>(
    simd: S,
    phase: &StencilPhase,
    weights: &[f32],
    rows: &[RowOffsets],
    padded_channels: usize,
    patch: *const f32,
    result: *mut f32,
) {
    let zero = SimdVector::splat(simd, 0.0);
    let voxel_stride = phase.taps[1].patch_offset - phase.taps[0].patch_offset;
    for c in vector_offsets::<S>(padded_channels) {
        for [first, ..] in rows.as_chunks::<SLIDING_OUTPUT_COUNT>().0 {
            let mut sums = [zero; SLIDING_OUTPUT_COUNT];
            let mut row_weights = [zero; WIDTH];
            // SAFETY: guaranteed by the caller. `weights` has one padded row for each tap.
            unsafe {
                for taps in phase.taps.as_chunks::<WIDTH>().0 {
                    let StencilTap { kernel_index: tap, patch_offset: offset } = taps[0];
                    for k in 0..WIDTH {
                        row_weights[k] = SimdVector::load(
                            simd,
                            weights.as_ptr().add((tap + k) * padded_channels + c),
                        );
                    }
                    let from = patch.add(first.input + offset + c);
                    for k in 0..WIDTH {
                        for site in 0..SLIDING_OUTPUT_COUNT {
                            let value = SimdVector::load(simd, from.add((site + k) * voxel_stride));
                            sums[site] = value.mul_add(row_weights[k], sums[site]);
                        }
                    }
                }
                for site in 0..SLIDING_OUTPUT_COUNT {
                    sums[site].store(result.add(first.output + site * padded_channels + c));
                }
            }
        }
    }
}
