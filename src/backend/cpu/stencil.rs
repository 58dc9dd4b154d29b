//! The blocking that direct convolution and pooling share: output blocks and their input patches.
//!
//! A *site* is one application of the kernel. It produces one output voxel or, for a transposed
//! convolution, a box of `stride` voxels. Each voxel of that box is a *phase*, and uses its own
//! subset of the taps.

use std::array;

use pulp::Simd;

use super::{
    gemm::RowOffsets,
    kernel::balanced_chunk_size,
    memory::{RowPtr, TensorLayout},
    reader::OperandReader,
};
use crate::{
    geometry::unravel_index,
    graph::{ConvGeometry, TensorShape},
};

/// A contiguous range of input positions along one axis that is copied into the patch.
struct InputSpan {
    /// The start, relative to the input position of the block's first site.
    input_offset: isize,
    /// The start within the patch.
    patch_index: usize,
    len: usize,
}

/// A kernel tap and the location of its input.
#[derive(Clone, Copy)]
pub struct StencilTap {
    /// The index of the tap in the kernel.
    pub kernel_index: usize,
    /// The offset of the tap's input in the patch, relative to the site.
    pub patch_offset: usize,
}

/// One axis of the patch. Taps whose distance exceeds the block length get separate spans, so that
/// a large dilation does not enlarge the patch.
struct PatchAxis {
    spans: Vec<InputSpan>,
    /// The taps of each phase. Indices and offsets count positions along this axis.
    phase_taps: Vec<Vec<StencilTap>>,
}

impl PatchAxis {
    fn new(geometry: &ConvGeometry, axis: usize, phase_count: usize, span_len: usize) -> PatchAxis {
        let taps = |phase| {
            (0..geometry.kernel[axis])
                .filter_map(move |tap| Some((tap, geometry.input_position(axis, phase, tap)?)))
        };
        let mut input_offsets: Vec<isize> =
            (0..phase_count).flat_map(taps).map(|(_, input_offset)| input_offset).collect();
        input_offsets.sort_unstable();
        let mut spans: Vec<InputSpan> = vec![];
        for input_offset in input_offsets {
            match spans.last_mut() {
                Some(span) if input_offset <= span.input_offset + span.len as isize => {
                    span.len = (input_offset - span.input_offset) as usize + span_len;
                }
                last => {
                    let patch_index = last.map_or(0, |span| span.patch_index + span.len);
                    spans.push(InputSpan { input_offset, patch_index, len: span_len });
                }
            }
        }
        let to_patch_index = |input_offset: isize| {
            let span = &spans[spans.partition_point(|span| span.input_offset <= input_offset) - 1];
            span.patch_index + (input_offset - span.input_offset) as usize
        };
        let to_tap = |(kernel_index, input_offset)| StencilTap {
            kernel_index,
            patch_offset: to_patch_index(input_offset),
        };
        let phase_taps = (0..phase_count).map(|phase| taps(phase).map(to_tap).collect()).collect();
        PatchAxis { spans, phase_taps }
    }

    fn len(&self) -> usize {
        self.spans.iter().map(|span| span.len).sum()
    }

    /// Returns each patch index with its input offset.
    fn iter_positions(&self) -> impl Iterator<Item = (usize, isize)> {
        self.spans.iter().flat_map(|span| {
            (0..span.len).map(|i| (span.patch_index + i, span.input_offset + i as isize))
        })
    }
}

pub struct StencilPhase {
    /// The offset in the result buffer, relative to the first output of the site.
    pub output_offset: usize,
    /// The taps of this phase, sorted by `patch_offset`.
    pub taps: Vec<StencilTap>,
}

pub struct Stencil {
    axes: [PatchAxis; 3],
    /// The distance between adjacent sites, in input positions and in output positions.
    input_step: [usize; 3],
    output_step: [usize; 3],
    output_size: [usize; 3],
    width_multiple: usize,
    /// The number of sites along each axis of a full block.
    block_size: [usize; 3],
    block_counts: [usize; 3],
    pub patch_layout: TensorLayout,
    /// The layout of the buffer for the outputs of one block.
    pub result_layout: TensorLayout,
}

/// One block of a [`Stencil`].
pub struct StencilBlock {
    first_site: [usize; 3],
    site_counts: [usize; 3],
    /// The first output voxel of the block.
    pub output_start: [usize; 3],
    pub output_size: [usize; 3],
}

impl Stencil {
    /// `voxel_stride` is the distance between output voxels in the result buffer.
    ///
    /// `width_multiple` is set for depthwise convolution. The number of sites in each row of a
    /// block is then rounded up to a multiple of it, even beyond the edge of the output.
    pub fn new(
        geometry: &ConvGeometry,
        channels: usize,
        output_size: [usize; 3],
        voxel_stride: usize,
        width_multiple: Option<usize>,
    ) -> Stencil {
        let (input_step, output_step) =
            if geometry.transposed { ([1; 3], geometry.stride) } else { (geometry.stride, [1; 3]) };
        let site_counts: [usize; 3] =
            array::from_fn(|axis| output_size[axis].div_ceil(output_step[axis]));
        // The result should fit in L1, but a block needs enough sites to amortize loading weights.
        let values_per_site = voxel_stride * output_step.iter().product::<usize>();
        let target_sites = (6144 / values_per_site).max(if channels < 64 { 48 } else { 96 });
        let width = balanced_chunk_size(site_counts[2], 48, 1);
        let height = balanced_chunk_size(
            site_counts[1],
            (target_sites / width).min(8.max(target_sites / width / site_counts[0])),
            1,
        );
        let mut block_size = [
            balanced_chunk_size(site_counts[0], target_sites / (width * height), 1),
            height,
            width,
        ];
        if let Some(width_multiple) = width_multiple {
            // Depthwise convolution does little work per value, so copying the halo dominates.
            let max_block_size = if geometry.kernel[0] > 1 { [4, 8, 16] } else { [1, 16, 32] };
            let divisors = [1, (voxel_stride / 64).clamp(1, 4), 1];
            let max_block_size: [usize; 3] = array::from_fn(|axis| {
                max_block_size[axis] / divisors[axis] / geometry.stride[axis].min(2)
            });
            block_size = array::from_fn(|axis| {
                balanced_chunk_size(
                    site_counts[axis],
                    max_block_size[axis],
                    [1, 1, width_multiple][axis],
                )
            });
        }
        let axes: [PatchAxis; 3] = array::from_fn(|axis| {
            PatchAxis::new(
                geometry,
                axis,
                output_step[axis],
                (block_size[axis] - 1) * input_step[axis] + 1,
            )
        });
        let result_size = array::from_fn(|axis| block_size[axis] * output_step[axis]);
        Stencil {
            patch_layout: TensorLayout::new(
                TensorShape { channels, size: axes.each_ref().map(PatchAxis::len) },
                channels,
            ),
            result_layout: TensorLayout::new(
                TensorShape { channels: voxel_stride, size: result_size },
                voxel_stride,
            ),
            block_counts: array::from_fn(|axis| site_counts[axis].div_ceil(block_size[axis])),
            axes,
            input_step,
            output_step,
            output_size,
            width_multiple: width_multiple.unwrap_or(1),
            block_size,
        }
    }

    pub fn block_count(&self) -> usize {
        self.block_counts.iter().product()
    }

    pub fn compute_phases(&self, kernel: [usize; 3]) -> Vec<StencilPhase> {
        let phase = |index| {
            let phase = unravel_index(index, self.output_step);
            let axis_taps: [_; 3] = array::from_fn(|axis| &self.axes[axis].phase_taps[phase[axis]]);
            let counts = axis_taps.map(Vec::len);
            let tap = |index| {
                let index = unravel_index(index, counts);
                let [z, y, x] = array::from_fn(|axis| axis_taps[axis][index[axis]]);
                StencilTap {
                    kernel_index: (z.kernel_index * kernel[1] + y.kernel_index) * kernel[2]
                        + x.kernel_index,
                    patch_offset: self.patch_layout.offset([
                        z.patch_offset,
                        y.patch_offset,
                        x.patch_offset,
                    ]),
                }
            };
            let mut taps: Vec<_> = (0..counts.iter().product()).map(tap).collect();
            taps.sort_by_key(|tap| tap.patch_offset);
            StencilPhase { output_offset: self.result_layout.offset(phase), taps }
        };
        (0..self.output_step.iter().product()).map(phase).collect()
    }

    pub fn block_at(&self, index: usize) -> StencilBlock {
        let index = unravel_index(index, self.block_counts);
        let first_site: [usize; 3] = array::from_fn(|axis| index[axis] * self.block_size[axis]);
        let start: [usize; 3] = array::from_fn(|axis| first_site[axis] * self.output_step[axis]);
        let size: [usize; 3] = array::from_fn(|axis| {
            self.result_layout.shape.size[axis].min(self.output_size[axis] - start[axis])
        });
        StencilBlock {
            first_site,
            site_counts: array::from_fn(|axis| size[axis].div_ceil(self.output_step[axis])),
            output_start: start,
            output_size: size,
        }
    }

    /// Returns the offsets of each site of `block` in the `patch` and `result` layouts, relative to
    /// the block's first site.
    pub fn site_offsets(
        &self,
        block: &StencilBlock,
        patch: &TensorLayout,
        result: &TensorLayout,
    ) -> Vec<RowOffsets> {
        let step = |axis: usize| RowOffsets {
            input: self.input_step[axis] * patch.strides[axis],
            output: self.output_step[axis] * result.strides[axis],
        };
        let [dz, dy, dx] = [0, 1, 2].map(step);
        let mut rows = Vec::with_capacity(block.site_counts.iter().product());
        for z in 0..block.site_counts[0] {
            for y in 0..block.site_counts[1] {
                rows.extend((0..block.site_counts[2].next_multiple_of(self.width_multiple)).map(
                    |x| RowOffsets {
                        input: z * dz.input + y * dy.input + x * dx.input,
                        output: z * dz.output + y * dy.output + x * dx.output,
                    },
                ));
            }
        }
        rows
    }

    /// Calls `visit(start, len, patch_offset)` for each input row that `block` reads.
    #[inline(always)]
    pub fn for_each_input_row(
        &self,
        block: &StencilBlock,
        mut visit: impl FnMut([isize; 3], usize, usize),
    ) {
        let [z0, y0, x0] =
            [0, 1, 2].map(|axis| (block.first_site[axis] * self.input_step[axis]) as isize);
        for (z, dz) in self.axes[0].iter_positions() {
            for (y, dy) in self.axes[1].iter_positions() {
                for span in &self.axes[2].spans {
                    let start = [z0 + dz, y0 + dy, x0 + span.input_offset];
                    visit(start, span.len, self.patch_layout.offset([z, y, span.patch_index]));
                }
            }
        }
    }

    /// Copies the input rows of `block` into `patch`. Padding is filled with `padding_value`.
    ///
    /// # Safety
    /// `patch` is valid for `patch_layout`, and `input` has the channel count of that layout.
    #[inline(always)]
    pub unsafe fn fill_patch<S: Simd>(
        &self,
        simd: S,
        block: &StencilBlock,
        input: &OperandReader,
        patch: *mut f32,
        padding_value: f32,
    ) {
        self.for_each_input_row(block, |start @ [z, y, x], len, patch_offset| {
            input.prefetch_row([z, y + 1, x], len);
            // SAFETY: guaranteed by the caller. The overrun of one span is overwritten by the next
            // span, and each row has one vector of padding.
            unsafe {
                input.read_row(
                    simd,
                    start,
                    len,
                    RowPtr::new(patch.add(patch_offset), self.patch_layout.strides[2]),
                    padding_value,
                )
            };
        });
    }
}
