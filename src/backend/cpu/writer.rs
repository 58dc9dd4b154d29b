//! Applies the fused elementwise ops (the epilogue) to a kernel's rows while they are in L1, and
//! stores them in the output tensor.

use std::ops::Range;

use pulp::Simd;

use super::{
    activations,
    memory::{RowPtr, TensorPtr},
    moments::ChannelMoments,
    prefetch::Prefetcher,
    reader::{AffineLeakyRelu, OperandReader, copy_voxels},
    simd::{CACHE_LINE_LEN, SimdVector, outlined, vector_offsets},
};
use crate::graph::{BinaryOp, Pointwise, UnaryOp, fusion};

/// The maximum number of voxels that pass through the epilogue at a time.
const MAX_CHUNK_VOXELS: usize = 64;

enum BoundEpilogueOp<'a> {
    AffineLeakyRelu(AffineLeakyRelu),
    Unary(UnaryOp),
    Binary(BinaryOp, OperandReader<'a>),
}

/// The epilogue of a fused op and its output tensor, bound to the arena.
pub struct Epilogue<'a> {
    ops: Vec<BoundEpilogueOp<'a>>,
    pub output: TensorPtr,
}

impl<'a> Epilogue<'a> {
    pub fn new(
        ops: &[fusion::EpilogueOp],
        output: TensorPtr,
        bind: impl Fn(&fusion::Operand) -> OperandReader<'a>,
    ) -> Self {
        let mut bound_ops = vec![];
        let mut ops = ops.iter().peekable();
        while let Some(op) = ops.next() {
            let mut transform = AffineLeakyRelu::identity(output.layout.shape.channels);
            bound_ops.push(match op {
                fusion::EpilogueOp::Binary(binary, operand) => {
                    BoundEpilogueOp::Binary(*binary, bind(operand))
                }
                fusion::EpilogueOp::Pointwise(Pointwise::Unary(unary)) => {
                    BoundEpilogueOp::Unary(*unary)
                }
                fusion::EpilogueOp::Pointwise(Pointwise::LeakyRelu(slope)) => {
                    transform.set_slope(slope);
                    BoundEpilogueOp::AffineLeakyRelu(transform)
                }
                fusion::EpilogueOp::Pointwise(Pointwise::Affine { scale, shift }) => {
                    transform.set_affine(scale, shift);
                    if let Some(fusion::EpilogueOp::Pointwise(Pointwise::LeakyRelu(slope))) =
                        ops.peek()
                    {
                        transform.set_slope(slope);
                        ops.next();
                    }
                    BoundEpilogueOp::AffineLeakyRelu(transform)
                }
            });
        }
        Epilogue { ops: bound_ops, output }
    }

    /// Queues for prefetching the output and the binary operands of the box at `[z, y, x]`.
    pub fn queue_prefetch(
        &self,
        [z, y, x]: [usize; 3],
        [depth, height, width]: [usize; 3],
        prefetcher: &mut Prefetcher,
    ) {
        for row in 0..depth * height {
            let start = [z + row / height, y + row % height, x];
            prefetcher
                .queue_span(self.output.voxel_ptr(start), width * self.output.layout.strides[2]);
            for op in &self.ops {
                if let BoundEpilogueOp::Binary(_, operand) = op {
                    operand.for_each_span(start.map(|p| p as isize), width, |from, len| {
                        prefetcher.queue_span(from, len)
                    });
                }
            }
        }
    }
}

/// The state with which one task writes through an [`Epilogue`].
pub struct OutputWriter<'a> {
    pub epilogue: &'a Epilogue<'a>,
    /// A buffer of [`Self::scratch_len`] values, for one chunk of a binary op's second operand.
    pub scratch: &'a mut [f32],
    pub moments: Option<ChannelMoments>,
}

impl OutputWriter<'_> {
    pub fn scratch_len(channels: usize) -> usize {
        MAX_CHUNK_VOXELS * channels.next_multiple_of(CACHE_LINE_LEN) + CACHE_LINE_LEN
    }

    /// Applies the epilogue to `channels` of `count` voxels in `data`, and stores them at
    /// `[z, y, x]`. `data` is overwritten. If `channels` are all channels, `data` may already point
    /// to the destination in the output tensor.
    ///
    /// # Safety
    /// The voxels are inside the output tensor, and no other task writes these channels of them.
    /// `channels` starts at a multiple of the lane count, and `data` is valid in full vectors.
    #[inline(always)]
    pub unsafe fn write_row<S: Simd>(
        &mut self,
        simd: S,
        [z, y, x]: [usize; 3],
        count: usize,
        channels: &Range<usize>,
        RowPtr { data, stride }: RowPtr,
    ) {
        let first_channel = channels.start;
        let padded_channels = channels.len().next_multiple_of(S::F32_LANES);
        outlined!(simd, {
            for written in (0..count).step_by(MAX_CHUNK_VOXELS) {
                // SAFETY: guaranteed by the caller; a chunk is a part of the row.
                unsafe {
                    let row = RowPtr::new(data.add(written * stride), stride);
                    self.write_chunk(
                        simd,
                        [z, y, x + written],
                        MAX_CHUNK_VOXELS.min(count - written),
                        first_channel,
                        padded_channels,
                        row,
                    );
                }
            }
        });
    }

    /// # Safety
    /// Same as [`Self::write_row`], and `count` is at most [`MAX_CHUNK_VOXELS`].
    #[inline(always)]
    unsafe fn write_chunk<S: Simd>(
        &mut self,
        simd: S,
        start: [usize; 3],
        count: usize,
        first_channel: usize,
        padded_channels: usize,
        row: RowPtr,
    ) {
        let Epilogue { ops, output } = self.epilogue;
        // SAFETY: the caller guarantees `row` and the output. An operand has the output's size or
        // one voxel, and the output's channel count or one channel. `scratch` fits one chunk of it.
        unsafe {
            for op in ops {
                let values = std::slice::from_raw_parts_mut(
                    row.data,
                    (count - 1) * row.stride + padded_channels,
                );
                match op {
                    BoundEpilogueOp::AffineLeakyRelu(transform) => {
                        transform.apply_in_place(simd, first_channel, padded_channels, count, row)
                    }
                    // With one channel most lanes would be unused, so pack the voxels densely.
                    BoundEpilogueOp::Unary(unary) if output.layout.shape.channels == 1 => {
                        let packed = &mut self.scratch[..count.next_multiple_of(S::F32_LANES)];
                        (0..count).for_each(|voxel| packed[voxel] = values[voxel * row.stride]);
                        activations::apply_unary_op(simd, *unary, packed);
                        (0..count).for_each(|voxel| values[voxel * row.stride] = packed[voxel]);
                    }
                    BoundEpilogueOp::Unary(unary) => {
                        activations::apply_unary_op(simd, *unary, values)
                    }
                    BoundEpilogueOp::Binary(binary, operand) => {
                        let scratch_stride =
                            output.layout.shape.channels.next_multiple_of(S::F32_LANES);
                        let mut other = RowPtr::new(self.scratch.as_mut_ptr(), scratch_stride);
                        let is_broadcast = operand.size == [1; 3];
                        let (start, len) = if is_broadcast { ([0; 3], 1) } else { (start, count) };
                        match operand.as_tensor() {
                            Some(tensor) => {
                                other =
                                    RowPtr::new(tensor.voxel_ptr(start), tensor.layout.strides[2])
                            }
                            None => {
                                operand.read_row(simd, start.map(|p| p as isize), len, other, 0.0)
                            }
                        }
                        other.stride *= usize::from(!is_broadcast);
                        for voxel in 0..count {
                            let target = row.data.add(voxel * row.stride);
                            let other = other.data.add(voxel * other.stride);
                            for c in vector_offsets::<S>(padded_channels) {
                                let a = SimdVector::load(simd, target.add(c));
                                let b = match operand.channels {
                                    1 => SimdVector::splat(simd, *other),
                                    _ => SimdVector::load(simd, other.add(first_channel + c)),
                                };
                                (if *binary == BinaryOp::Add { a + b } else { a * b })
                                    .store(target.add(c));
                            }
                        }
                    }
                }
            }
            let to =
                RowPtr::new(output.voxel_ptr(start).add(first_channel), output.layout.strides[2]);
            let stored_channels = padded_channels.min(to.stride - first_channel);
            if stored_channels < padded_channels {
                // The output has no channel padding, so a vector store overruns into later voxels.
                // That is allowed only if this chunk writes those voxels afterwards.
                let vector_copy_count = if first_channel == 0 {
                    count.saturating_sub((padded_channels - 1) / stored_channels)
                } else {
                    0
                };
                copy_voxels(simd, padded_channels, vector_copy_count, row, to);
                for channel in 0..stored_channels {
                    (vector_copy_count..count).for_each(|n| {
                        *to.data.add(n * to.stride + channel) =
                            *row.data.add(n * row.stride + channel)
                    });
                }
            } else if to.data != row.data {
                copy_voxels(simd, padded_channels, count, row, to);
            }
            if let Some(moments) = &mut self.moments {
                moments.accumulate(simd, first_channel, padded_channels, count, row);
            }
        }
    }
}
