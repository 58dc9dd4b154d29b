//! The kernel for ops that produce one output row per task: copy, resampling and per-voxel ops.

use std::slice;

use pulp::Simd;

use super::{
    activations,
    kernel::CpuKernel,
    memory::{RowPtr, padded_row_stride},
    reader::OperandReader,
    simd::{Isa, SimdVector, vector_offsets},
    writer::OutputWriter,
};
use crate::{
    geometry::Tap,
    graph::{ChannelOp, GlobalPool, TensorShape},
};

pub enum RowwiseOp {
    Copy,
    Channel(ChannelOp),
    GlobalPool(GlobalPool),
    /// Adds a constant tensor, which is stored channels-last.
    AddConstant(Vec<f32>),
    Resample([Vec<Tap>; 3]),
}

pub struct RowwiseKernel {
    op: RowwiseOp,
    output_shape: TensorShape,
    /// The strides of the scratch buffer. A row is long enough for the input and for the output.
    voxel_stride: usize,
    row_stride: usize,
}

impl RowwiseKernel {
    pub fn new(op: RowwiseOp, input: TensorShape, output: TensorShape, isa: Isa) -> RowwiseKernel {
        let voxel_stride = isa.pad_to_lanes(output.channels);
        RowwiseKernel {
            op,
            output_shape: output,
            voxel_stride,
            row_stride: padded_row_stride(voxel_stride * input.size[2].max(output.size[2])),
        }
    }

    /// Interpolates up to four input rows along z and y, then along x into the start of `scratch`.
    ///
    /// # Safety
    /// `scratch` is valid for two rows, and `input` has the kernel's input shape.
    #[inline(always)]
    unsafe fn resample_row<S: Simd>(
        &self,
        simd: S,
        z: Tap,
        y: Tap,
        x_taps: &[Tap],
        input: &OperandReader,
        scratch: *mut f32,
    ) {
        let voxel_stride = self.voxel_stride;
        let len = input.size[2] * voxel_stride;
        // SAFETY: guaranteed by the caller, and all taps are inside the input.
        unsafe {
            let blended = scratch.add(self.row_stride);
            blended.write_bytes(0, len);
            for (i, j) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let weight = z.weight[i] * y.weight[j];
                if weight != 0.0 {
                    let start = [z.index[i] as isize, y.index[j] as isize, 0];
                    input.read_row(
                        simd,
                        start,
                        input.size[2],
                        RowPtr::new(scratch, voxel_stride),
                        0.0,
                    );
                    let weight = SimdVector::splat(simd, weight);
                    for offset in vector_offsets::<S>(len) {
                        let sum = SimdVector::load(simd, blended.add(offset));
                        SimdVector::load(simd, scratch.add(offset))
                            .mul_add(weight, sum)
                            .store(blended.add(offset));
                    }
                }
            }
            for (x, Tap { index, weight }) in x_taps.iter().enumerate() {
                for c in vector_offsets::<S>(voxel_stride) {
                    let low = SimdVector::load(simd, blended.add(index[0] * voxel_stride + c))
                        * SimdVector::splat(simd, weight[0]);
                    let high = SimdVector::load(simd, blended.add(index[1] * voxel_stride + c));
                    high.mul_add(SimdVector::splat(simd, weight[1]), low)
                        .store(scratch.add(x * voxel_stride + c));
                }
            }
        }
    }
}

impl CpuKernel for RowwiseKernel {
    fn task_count(&self) -> usize {
        self.output_shape.size[0] * self.output_shape.size[1]
    }

    fn scratch_len(&self) -> usize {
        2 * self.row_stride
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
        let input = &inputs[0];
        let TensorShape { channels, size: [_, height, width] } = self.output_shape;
        let (z, y) = (task / height, task % height);
        // SAFETY: `scratch` is valid for two rows, and each task writes a different output row.
        unsafe {
            match &self.op {
                RowwiseOp::Resample(taps) => {
                    self.resample_row(simd, taps[0][z], taps[1][y], &taps[2], input, scratch)
                }
                RowwiseOp::GlobalPool(pool) => (0..channels)
                    .for_each(|c| *scratch.add(c) = input.moments.global_pool(*pool, c)),
                _ => input.read_row(
                    simd,
                    [z as isize, y as isize, 0],
                    width,
                    RowPtr::new(scratch, self.voxel_stride),
                    0.0,
                ),
            }
            let values = slice::from_raw_parts_mut(scratch, width * self.voxel_stride);
            match &self.op {
                RowwiseOp::Channel(op) => {
                    for voxel in values.chunks_exact_mut(self.voxel_stride) {
                        activations::apply_channel_op(simd, *op, voxel, channels);
                    }
                }
                RowwiseOp::AddConstant(constant) => {
                    let addends = constant[task * width * channels..].chunks_exact(channels);
                    for (voxel, addends) in values.chunks_exact_mut(self.voxel_stride).zip(addends)
                    {
                        voxel.iter_mut().zip(addends).for_each(|(value, addend)| *value += addend);
                    }
                }
                _ => {}
            }
            output.write_row(
                simd,
                [z, y, 0],
                width,
                &(0..channels),
                RowPtr::new(scratch, self.voxel_stride),
            );
        }
    }
}
