//! Reads the rows of an operand, and applies concatenation, normalization, activation and padding.

use std::ops::Range;

use pulp::Simd;

use super::{
    memory::{RowPtr, TensorPtr},
    moments::{ChannelMoments, GroupStatistics},
    simd::{CACHE_LINE_LEN, SimdVector, outlined, prefetch_l1, vector_offsets},
};
use crate::graph::fusion::{ChannelAffine, Operand, OperandPart};

/// Computes `leaky_relu(x × scale + shift, slope)` with per-channel parameters, which are padded to
/// a multiple of the cache line length.
pub struct AffineLeakyRelu {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
    pub slope: Vec<f32>,
}

impl AffineLeakyRelu {
    pub fn identity(channels: usize) -> AffineLeakyRelu {
        let filled = |value| vec![value; channels.next_multiple_of(CACHE_LINE_LEN)];
        AffineLeakyRelu { scale: filled(1.0), shift: filled(0.0), slope: filled(1.0) }
    }

    pub fn set_affine(&mut self, scale: &[f32], shift: &[f32]) {
        self.scale[..scale.len()].copy_from_slice(scale);
        self.shift[..shift.len()].copy_from_slice(shift);
    }

    pub fn set_slope(&mut self, slope: &[f32]) {
        self.slope[..slope.len()].copy_from_slice(slope);
    }

    fn from_part(
        part: &OperandPart,
        channels: usize,
        moments: &ChannelMoments,
        tensors: &[TensorPtr],
    ) -> AffineLeakyRelu {
        let mut transform = AffineLeakyRelu::identity(channels);
        if let Some(ChannelAffine { scale, shift }) = &part.affine {
            transform.set_affine(scale, shift);
        }
        if let Some(slope) = &part.slope {
            transform.set_slope(slope);
        }
        if let Some(norm) = part.norm {
            for (channel, GroupStatistics { mean, std_dev }) in
                moments.group_statistics(norm, channels).enumerate()
            {
                transform.scale[channel] = (f64::from(transform.scale[channel]) / std_dev) as f32;
                transform.shift[channel] -= (mean * f64::from(transform.scale[channel])) as f32;
            }
        }
        if let Some(gate) = part.gate {
            // SAFETY: the gate is the output of an earlier op: one voxel with `channels` values.
            let factors = unsafe { std::slice::from_raw_parts(tensors[gate].data, channels) };
            for row in [&mut transform.scale, &mut transform.shift] {
                row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            }
        }
        transform
    }

    /// Transforms `count` voxels of `from` into `to`, for `channels` channels from `first_channel`.
    ///
    /// # Safety
    /// `from` and `to` are valid for those values, with `channels` rounded up to full vectors.
    #[inline(always)]
    pub unsafe fn apply<S: Simd>(
        &self,
        simd: S,
        first_channel: usize,
        channels: usize,
        count: usize,
        from: RowPtr,
        to: RowPtr,
    ) {
        for voxel in 0..count {
            for c in vector_offsets::<S>(channels) {
                // SAFETY: guaranteed by the caller.
                unsafe {
                    let value = SimdVector::load(simd, from.data.add(voxel * from.stride + c));
                    affine_leaky_relu(value, self.load_parameters(simd, first_channel + c))
                        .store(to.data.add(voxel * to.stride + c));
                }
            }
        }
    }

    /// Like [`Self::apply`], in place. Voxels must be padded to full vectors, which allows the
    /// channel loop to be outermost and the parameters to stay in registers.
    ///
    /// # Safety
    /// Same as [`Self::apply`].
    #[inline(always)]
    pub unsafe fn apply_in_place<S: Simd>(
        &self,
        simd: S,
        first_channel: usize,
        channels: usize,
        count: usize,
        RowPtr { data, stride }: RowPtr,
    ) {
        for c in vector_offsets::<S>(channels) {
            // SAFETY: guaranteed by the caller.
            unsafe {
                let parameters = self.load_parameters(simd, first_channel + c);
                for voxel in 0..count {
                    let address = data.add(voxel * stride + c);
                    affine_leaky_relu(SimdVector::load(simd, address), parameters).store(address);
                }
            }
        }
    }

    /// Loads one vector each of scale, shift and slope.
    ///
    /// # Safety
    /// `channel` is a multiple of the lane count, and less than the channel count.
    #[inline(always)]
    unsafe fn load_parameters<S: Simd>(&self, simd: S, channel: usize) -> [SimdVector<S>; 3] {
        // SAFETY: the caller guarantees `channel`, and the parameters are padded to full vectors.
        unsafe {
            [
                SimdVector::load(simd, self.scale.as_ptr().add(channel)),
                SimdVector::load(simd, self.shift.as_ptr().add(channel)),
                SimdVector::load(simd, self.slope.as_ptr().add(channel)),
            ]
        }
    }
}

#[inline(always)]
fn affine_leaky_relu<S: Simd>(
    value: SimdVector<S>,
    [scale, shift, slope]: [SimdVector<S>; 3],
) -> SimdVector<S> {
    value.mul_add(scale, shift).leaky_relu(slope)
}

/// Copies `channels` values of each of `count` voxels.
///
/// # Safety
/// Same as [`AffineLeakyRelu::apply`].
#[inline(always)]
pub unsafe fn copy_voxels<S: Simd>(
    simd: S,
    channels: usize,
    count: usize,
    from: RowPtr,
    to: RowPtr,
) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if from.stride == channels && to.stride == channels {
            return from.data.copy_to_nonoverlapping(to.data, count * channels);
        }
        for voxel in 0..count {
            let (from, to) = (from.data.add(voxel * from.stride), to.data.add(voxel * to.stride));
            for c in vector_offsets::<S>(channels) {
                SimdVector::load(simd, from.add(c)).store(to.add(c));
            }
        }
    }
}

/// One of the concatenated tensors of an operand, with the transform to apply when reading it.
struct BoundPart {
    tensor: TensorPtr,
    transform: Option<AffineLeakyRelu>,
}

/// The part of a requested row that is inside the tensor. The default value is empty.
#[derive(Default)]
struct ClippedRow {
    /// The position of the first voxel in the tensor.
    position: [usize; 3],
    /// The range of indices within the requested row.
    first: usize,
    end: usize,
}

/// An operand, bound to the arena and the normalization statistics of the current window.
pub struct OperandReader<'a> {
    parts: Vec<BoundPart>,
    /// The moments of the first part before its transform. Empty unless they were accumulated.
    pub moments: &'a ChannelMoments,
    pub channels: usize,
    pub size: [usize; 3],
}

impl<'a> OperandReader<'a> {
    pub fn new(
        operand: &Operand,
        tensors: &[TensorPtr],
        moments: &'a [ChannelMoments],
    ) -> OperandReader<'a> {
        let channels = |part: &OperandPart| tensors[part.producer].layout.shape.channels;
        let create_transform = |part| {
            AffineLeakyRelu::from_part(part, channels(part), &moments[part.producer], tensors)
        };
        OperandReader {
            parts: operand
                .iter()
                .map(|part| BoundPart {
                    tensor: tensors[part.producer],
                    transform: (!part.is_untransformed()).then(|| create_transform(part)),
                })
                .collect(),
            moments: &moments[operand[0].producer],
            channels: operand.iter().map(channels).sum(),
            size: tensors[operand[0].producer].layout.shape.size,
        }
    }

    /// Returns the tensor if the operand is a single, untransformed tensor.
    pub fn as_tensor(&self) -> Option<&TensorPtr> {
        match &self.parts[..] {
            [BoundPart { tensor, transform: None }] => Some(tensor),
            _ => None,
        }
    }

    /// Returns a reader for the range `channels`. The operand must be one untransformed tensor.
    pub fn slice_channels(&self, channels: &Range<usize>) -> OperandReader<'a> {
        let mut tensor = *self.as_tensor().expect("only an untransformed tensor is sliced");
        tensor.data = tensor.data.wrapping_add(channels.start);
        tensor.layout.shape.channels = channels.len();
        OperandReader {
            parts: vec![BoundPart { tensor, transform: None }],
            channels: channels.len(),
            ..*self
        }
    }

    /// Clips the row of `count` voxels at `[z, y, x]` to the tensor's bounds.
    #[inline(always)]
    fn clip_row(&self, [z, y, x]: [isize; 3], count: usize) -> Option<ClippedRow> {
        let (first, end) = (x.max(0), (x + count as isize).min(self.size[2] as isize));
        let in_row = (z as usize) < self.size[0] && (y as usize) < self.size[1] && first < end;
        in_row.then(|| ClippedRow {
            position: [z, y, first].map(|p| p as usize),
            first: (first - x) as usize,
            end: (end - x) as usize,
        })
    }

    /// Calls `visit(address, len)` for each memory range that [`Self::read_row`] would read.
    #[inline(always)]
    pub fn for_each_span(
        &self,
        start: [isize; 3],
        count: usize,
        mut visit: impl FnMut(*const f32, usize),
    ) {
        let Some(ClippedRow { position, first, end }) = self.clip_row(start, count) else { return };
        for BoundPart { tensor, .. } in &self.parts {
            let channels = tensor.layout.shape.channels;
            let stride = tensor.layout.strides[2];
            // A channel slice has gaps between its voxels.
            let (span_count, len) = match stride >= channels + CACHE_LINE_LEN {
                true => (end - first, channels),
                false => (1, (end - first) * stride),
            };
            (0..span_count).for_each(|span| {
                visit(tensor.voxel_ptr(position).wrapping_add(span * stride), len)
            });
        }
    }

    /// Prefetches the memory that [`Self::read_row`] would read.
    #[inline(always)]
    pub fn prefetch_row(&self, start: [isize; 3], count: usize) {
        self.for_each_span(start, count, |from, len| {
            (0..len.div_ceil(CACHE_LINE_LEN))
                .for_each(|line| prefetch_l1(from.wrapping_add(line * CACHE_LINE_LEN)));
        });
    }

    /// Copies the row of `count` voxels at `start` to `to`. Voxels outside the tensor are filled
    /// with `padding_value`.
    ///
    /// # Safety
    /// `stride` is at least the channel count, and `to` is valid for `count × stride` values
    /// plus one vector, which may be overwritten.
    #[inline(always)]
    pub unsafe fn read_row<S: Simd>(
        &self,
        simd: S,
        start: [isize; 3],
        count: usize,
        RowPtr { data: to, stride }: RowPtr,
        padding_value: f32,
    ) {
        outlined!(simd, {
            let ClippedRow { position, first, end } =
                self.clip_row(start, count).unwrap_or_default();
            // SAFETY: the caller guarantees `to`. `clip_row` keeps the reads within one row of the
            // tensor, and each row has one vector of padding.
            unsafe {
                std::slice::from_raw_parts_mut(to, first * stride).fill(padding_value);
                self.read_voxels(
                    simd,
                    position,
                    end - first,
                    RowPtr::new(to.add(first * stride), stride),
                );
                std::slice::from_raw_parts_mut(to.add(end * stride), (count - end) * stride)
                    .fill(padding_value);
            }
        });
    }

    /// # Safety
    /// Same as [`Self::read_row`], and all `count` voxels are inside the tensor.
    #[inline(always)]
    unsafe fn read_voxels<S: Simd>(&self, simd: S, start: [usize; 3], count: usize, to: RowPtr) {
        // The last vector of a part may overrun into the next voxel. In that case all parts are
        // copied one voxel at a time, so that later writes replace the overrun.
        let last_channels = self.parts[self.parts.len() - 1].tensor.layout.shape.channels;
        let overruns = self.parts.len() > 1
            && (self.channels - last_channels + last_channels.next_multiple_of(S::F32_LANES)
                > to.stride
                || last_channels < S::F32_LANES);
        let (pass_count, voxels_per_pass) = if overruns { (count, 1) } else { (1, count) };
        for pass in 0..pass_count {
            let mut target = to.data.wrapping_add(pass * to.stride);
            for BoundPart { tensor, transform } in &self.parts {
                let channels = tensor.layout.shape.channels;
                let stride = tensor.layout.strides[2];
                let from = RowPtr::new(tensor.voxel_ptr(start).wrapping_add(pass * stride), stride);
                let to = RowPtr::new(target, to.stride);
                // SAFETY: guaranteed by the caller.
                unsafe {
                    match transform {
                        Some(transform) => {
                            transform.apply(simd, 0, channels, voxels_per_pass, from, to)
                        }
                        None => copy_voxels(simd, channels, voxels_per_pass, from, to),
                    }
                }
                target = target.wrapping_add(channels);
            }
        }
    }
}
