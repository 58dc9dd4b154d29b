//! Direct convolution with any stride, dilation and group count, its transpose, and max pooling.

use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

use super::{
    depthwise::{self, DepthwiseConv},
    gemm::{Gemm, PackedWeights, RowOffsets},
    kernel::{CpuKernel, split_output_channels},
    memory::{RowPtr, TensorPtr},
    prefetch::Prefetcher,
    reader::OperandReader,
    simd::Isa,
    stencil::{Stencil, StencilBlock, StencilPhase},
    writer::OutputWriter,
};
use crate::{
    error::Result,
    graph::{Conv, ConvGeometry, TensorShape},
    system::aligned_buffer::AlignedBuffer,
};

/// The GEMM for one phase of one channel group.
struct PhaseGemm {
    gemm: Gemm,
    /// The offsets of the group's first channel in the patch and in the result.
    offsets: RowOffsets,
    weights_offset: usize,
}

/// A range of output channels, with its GEMMs and their packed weights.
struct DirectChannelSlice {
    channels: Range<usize>,
    gemms: Vec<PhaseGemm>,
    weights: AlignedBuffer,
}

enum DirectMethod {
    /// One GEMM for each group and phase.
    Dense(Vec<DirectChannelSlice>),
    Depthwise(DepthwiseConv),
    MaxPool(Vec<StencilPhase>),
}

pub struct DirectConv {
    stencil: Stencil,
    method: DirectMethod,
    /// Whether each site reads only the voxel at its own position, so that an untransformed input
    /// tensor can be used instead of a patch.
    reads_in_place: bool,
    /// Whether each site produces all channels of one voxel, so that the output tensor can be used
    /// instead of a result buffer.
    writes_in_place: bool,
}

impl DirectConv {
    /// `is_untransformed` is true if the input is a single tensor without a fused prologue.
    pub fn for_conv(
        conv: &Conv,
        input: TensorShape,
        is_untransformed: bool,
        output: TensorShape,
        isa: Isa,
    ) -> Result<DirectConv> {
        let Conv { geometry, groups, .. } = conv;
        let taps = geometry.tap_count();
        let weights: Vec<f32> = conv.weight.flatten_all()?.to_vec1()?;
        if *groups > 1 && *groups == input.channels && *groups == output.channels {
            let (stencil, method) =
                DepthwiseConv::new(geometry, &weights, output, is_untransformed, isa);
            return Ok(DirectConv {
                stencil,
                method: DirectMethod::Depthwise(method),
                reads_in_place: false,
                writes_in_place: false,
            });
        }
        let group_inputs = input.channels / groups;
        let group_outputs = output.channels / groups;
        // The last vector of a group overruns into the next group, which is computed later. The
        // voxel stride includes padding for the overrun of the last group.
        let voxel_stride =
            isa.pad_to_lanes(output.channels - group_outputs + isa.pad_to_lanes(group_outputs));
        let stencil = Stencil::new(geometry, input.channels, output.size, voxel_stride, None);
        let phases = stencil.compute_phases(geometry.kernel);
        let slice = |channels: Range<usize>| {
            let columns = channels.len() / groups;
            let group_phases: Vec<_> =
                (0..*groups).flat_map(|g| phases.iter().map(move |phase| (g, phase))).collect();
            let mut gemms = vec![];
            let mut len = 0;
            for &(group, phase) in &group_phases {
                let input_ranges =
                    phase.taps.iter().map(|tap| tap.patch_offset..tap.patch_offset + group_inputs);
                let gemm = Gemm::new(input_ranges, columns, isa);
                let offsets = RowOffsets {
                    input: group * group_inputs,
                    output: phase.output_offset + group * group_outputs,
                };
                len += gemm.weights_len();
                gemms.push(PhaseGemm { weights_offset: len - gemm.weights_len(), gemm, offsets });
            }
            let mut packed = AlignedBuffer::zeroed(len)?;
            for (phase_gemm, (group, phase)) in gemms.iter().zip(group_phases) {
                let group_weights =
                    &weights[(channels.start + group * group_outputs) * group_inputs * taps..];
                let weight_offsets: Vec<_> = phase
                    .taps
                    .iter()
                    .flat_map(|tap| (0..group_inputs).map(move |c| c * taps + tap.kernel_index))
                    .collect();
                phase_gemm.gemm.pack_weights(
                    &mut packed[phase_gemm.weights_offset..],
                    columns,
                    |k, column| group_weights[column * group_inputs * taps + weight_offsets[k]],
                );
            }
            Ok(DirectChannelSlice { channels, gemms, weights: packed })
        };
        let min_slice_channels = if *groups == 1 { 32 } else { output.channels };
        let ranges =
            split_output_channels(output.channels, stencil.block_count(), min_slice_channels, isa);
        let slices: Vec<DirectChannelSlice> =
            ranges.into_par_iter().map(slice).collect::<Result<_>>()?;
        let writes_in_place = *groups == 1 && slices.len() == 1 && !geometry.transposed;
        let reads_in_place = conv.is_1x1() && input.size == output.size;
        Ok(DirectConv {
            stencil,
            method: DirectMethod::Dense(slices),
            reads_in_place,
            writes_in_place,
        })
    }

    pub fn for_max_pool(geometry: &ConvGeometry, output: TensorShape, isa: Isa) -> DirectConv {
        let stencil = Stencil::new(
            geometry,
            output.channels,
            output.size,
            isa.pad_to_lanes(output.channels),
            None,
        );
        DirectConv {
            method: DirectMethod::MaxPool(stencil.compute_phases(geometry.kernel)),
            stencil,
            reads_in_place: false,
            writes_in_place: false,
        }
    }

    fn slice_count(&self) -> usize {
        match &self.method {
            DirectMethod::Dense(slices) => slices.len(),
            DirectMethod::Depthwise(depthwise) => depthwise.slices.len(),
            DirectMethod::MaxPool(_) => 1,
        }
    }

    /// Returns the block index and slice index of `task`. Consecutive tasks share their weights in
    /// a dense convolution, and their input otherwise.
    fn split_task_index(&self, task: usize) -> (usize, usize) {
        match self.method {
            DirectMethod::Dense(_) => {
                (task % self.stencil.block_count(), task / self.stencil.block_count())
            }
            _ => (task / self.slice_count(), task % self.slice_count()),
        }
    }

    /// Returns the patch and the result of `block`, each in `scratch` or in the tensor itself.
    fn select_buffers(
        &self,
        block: &StencilBlock,
        input: &OperandReader,
        output: &TensorPtr,
        scratch: *mut f32,
    ) -> [TensorPtr; 2] {
        let Stencil { patch_layout: patch, result_layout: result, .. } = self.stencil;
        let source = input.as_tensor().filter(|_| self.reads_in_place);
        let target = Some(output)
            .filter(|tensor| self.writes_in_place && tensor.layout.strides[2] == result.strides[2]);
        let select_buffer = |tensor: Option<&TensorPtr>, data, layout| {
            tensor.map_or(TensorPtr { data, layout }, |&tensor| TensorPtr {
                data: tensor.voxel_ptr(block.output_start),
                ..tensor
            })
        };
        [
            select_buffer(source, scratch, patch),
            select_buffer(target, scratch.wrapping_add(patch.len()), result),
        ]
    }

    /// Queues the inputs and outputs of block `block` for prefetching.
    fn create_prefetcher(
        &self,
        block: usize,
        input: &OperandReader,
        output: &OutputWriter,
    ) -> Prefetcher {
        let mut prefetcher = Prefetcher::default();
        // Channels are sliced only for small feature maps, which need no prefetching.
        if self.slice_count() == 1 && block < self.stencil.block_count() {
            let block = self.stencil.block_at(block);
            self.stencil.for_each_input_row(&block, |start, len, _| {
                input.for_each_span(start, len, |from, len| prefetcher.queue_span(from, len))
            });
            output.epilogue.queue_prefetch(block.output_start, block.output_size, &mut prefetcher);
        }
        prefetcher
    }
}

impl CpuKernel for DirectConv {
    fn task_count(&self) -> usize {
        self.stencil.block_count() * self.slice_count()
    }

    fn scratch_len(&self) -> usize {
        self.stencil.patch_layout.len() + self.stencil.result_layout.len()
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
        let stencil = &self.stencil;
        let (index, slice) = self.split_task_index(task);
        let block = stencil.block_at(index);
        let channels = match &self.method {
            DirectMethod::Dense(slices) => &slices[slice].channels,
            DirectMethod::Depthwise(depthwise) => &depthwise.slices[slice].channels,
            DirectMethod::MaxPool(_) => &(0..inputs[0].channels),
        };
        let is_sliced = matches!(self.method, DirectMethod::Depthwise(_)) && self.slice_count() > 1;
        let sliced_input = is_sliced.then(|| inputs[0].slice_channels(channels));
        let input = sliced_input.as_ref().unwrap_or(&inputs[0]);
        let [patch, result] = self.select_buffers(&block, input, &output.epilogue.output, scratch);
        let rows = stencil.site_offsets(&block, &patch.layout, &result.layout);
        let voxel_stride = result.layout.strides[2];
        let padding_value =
            if let DirectMethod::MaxPool(_) = self.method { f32::NEG_INFINITY } else { 0.0 };
        // SAFETY: `scratch` is valid for a patch and a result. The stencil's sites, taps and phases
        // are inside those, or inside the block of a tensor that is used in place. Any two tasks
        // differ in their block or their channels.
        unsafe {
            if patch.data == scratch {
                stencil.fill_patch(simd, &block, input, scratch, padding_value);
            }
            match &self.method {
                DirectMethod::Dense(slices) => {
                    let mut prefetcher = self.create_prefetcher(index + 1, input, output);
                    for PhaseGemm { gemm, offsets, weights_offset } in &slices[slice].gemms {
                        let weights = slices[slice].weights.as_ptr().add(*weights_offset);
                        gemm.multiply(
                            simd,
                            &rows,
                            patch.data.add(offsets.input),
                            result.data.add(offsets.output),
                            PackedWeights {
                                current: weights,
                                next: weights.add(gemm.weights_len()),
                            },
                            &mut prefetcher,
                        );
                    }
                }
                DirectMethod::Depthwise(depthwise) => {
                    depthwise.convolve_block(simd, slice, &rows, patch.data, result.data)
                }
                DirectMethod::MaxPool(phases) => depthwise::reduce_taps(
                    simd,
                    &phases[0],
                    None,
                    &rows,
                    voxel_stride,
                    patch.data,
                    result.data,
                ),
            }
            let [z0, y0, x0] = block.output_start;
            for z in 0..block.output_size[0] {
                for y in 0..block.output_size[1] {
                    let row = RowPtr::new(result.voxel_ptr([z, y, 0]), voxel_stride);
                    output.write_row(
                        simd,
                        [z0 + z, y0 + y, x0],
                        block.output_size[2],
                        channels,
                        row,
                    );
                }
            }
        }
    }
}
