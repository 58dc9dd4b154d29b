//! Adds one row of a window's logits to the weighted sums: the inner loop of blending.

use half::f16;
use ndarray::{ArrayView2, Axis};

/// Runs an `#[inline(always)]` closure, compiled for the CPU's widest SIMD instruction set. The
/// `FnOnce` bound is required: a closure passed directly to pulp is called through a shim that is
/// compiled without those instructions.
#[inline(always)]
pub fn dispatch_simd<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

/// An element type of logits.
pub trait Logit: Copy + Sync {
    fn to_f32(self) -> f32;
}

impl Logit for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

impl Logit for f16 {
    /// Unlike `f32::from` and the inherent `f16::to_f32`, this conversion auto-vectorizes.
    #[inline(always)]
    fn to_f32(self) -> f32 {
        /// 2¹¹², the ratio of the two types' exponent biases.
        const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
        let bits = u32::from(self.to_bits());
        let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
        f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | not_finite) * REBIAS
    }
}

/// The bits of a bf16, which are the upper half of an f32.
impl Logit for u16 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
}

/// The blend weights along the x axis of a window.
pub struct RowWeights<'a> {
    voxel_factors: &'a [f32],
    /// `voxel_factors` with each value repeated per channel, so that a row is one flat loop.
    value_factors: Vec<f32>,
    view_count: f32,
    min_weight: f32,
}

impl<'a> RowWeights<'a> {
    /// Each weight is clamped to at least `min_weight`, then multiplied by `view_count`.
    pub fn new(
        voxel_factors: &'a [f32],
        channel_count: usize,
        min_weight: f32,
        view_count: f32,
    ) -> Self {
        let value_factors =
            voxel_factors.iter().flat_map(|&factor| std::iter::repeat_n(factor, channel_count));
        RowWeights { voxel_factors, value_factors: value_factors.collect(), view_count, min_weight }
    }

    #[inline(always)]
    fn compute_weight(&self, product: f32) -> f32 {
        self.view_count * product.max(self.min_weight)
    }

    /// Adds a row's weights to `sums`. `factor` is the product of the row's z and y weights.
    #[inline(always)]
    pub fn add_weights(&self, factor: f32, sums: &mut [f32]) {
        for (sum, x) in sums.iter_mut().zip(self.voxel_factors) {
            *sum += self.compute_weight(factor * x);
        }
    }

    /// Returns the weighted `logits` of a row from value `start` on. The axes are (x, channel).
    #[inline(always)]
    pub fn weigh_logits<T: Logit>(
        &self,
        factor: f32,
        logits: &[T],
        start: usize,
    ) -> impl Iterator<Item = f32> {
        logits[start..].iter().zip(&self.value_factors[start..]).map(
            #[inline(always)]
            move |(logit, x)| self.compute_weight(factor * x) * logit.to_f32(),
        )
    }
}

/// Converts `logits`, with axes (channel, x) and any strides, to f32 with axes (x, channel).
#[inline(always)]
pub fn pack_channels_last<T: Logit>(logits: ArrayView2<T>, output: &mut [f32]) {
    let (channel_count, length) = logits.dim();
    if channel_count >= 4 && length > 1 && logits.stride_of(Axis(1)) == 1 {
        // Channels first, as in PyTorch. Transposes four channels at a time; the last group may
        // overlap the previous one.
        for first in (0..channel_count).step_by(4).map(|first| first.min(channel_count - 4)) {
            let [a, b, c, d] = [0, 1, 2, 3]
                .map(|n| logits.row(first + n).to_slice().expect("the voxels are adjacent"));
            for ((((output, a), b), c), d) in
                output.chunks_exact_mut(channel_count).zip(a).zip(b).zip(c).zip(d)
            {
                output[first..first + 4].copy_from_slice(&[*a, *b, *c, *d].map(T::to_f32));
            }
        }
        return;
    }
    if channel_count < 4 || logits.stride_of(Axis(0)) != 1 {
        for (channel, logits) in logits.outer_iter().enumerate() {
            (0..length).for_each(|x| output[x * channel_count + channel] = logits[x].to_f32());
        }
        return;
    }
    for (x, output) in output.chunks_exact_mut(channel_count).enumerate() {
        let logits = logits.column(x).to_slice().expect("the channels are adjacent");
        match channel_count {
            ..8 => convert_chunks::<T, 4>(logits, output),
            8..16 => convert_chunks::<T, 8>(logits, output),
            _ => convert_chunks::<T, 16>(logits, output),
        }
    }
}

/// Converts at least `N` values in vectors of `N`. The last vector may overlap the previous one.
#[inline(always)]
fn convert_chunks<T: Logit, const N: usize>(input: &[T], output: &mut [f32]) {
    for (output, input) in output.as_chunks_mut::<N>().0.iter_mut().zip(input.as_chunks::<N>().0) {
        *output = input.map(T::to_f32);
    }
    if let (Some(output), Some(input)) = (output.last_chunk_mut::<N>(), input.last_chunk::<N>()) {
        *output = input.map(T::to_f32);
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, s};

    use super::*;

    #[test]
    fn f16_conversion_matches_the_half_crate() {
        for value in (0..=u16::MAX).map(f16::from_bits) {
            // `value.to_f32()` would call the half crate's inherent method.
            let actual = Logit::to_f32(value);
            let expected = f32::from(value);
            assert!(actual.to_bits() == expected.to_bits() || actual.is_nan() && value.is_nan());
        }
    }

    #[test]
    fn sums_are_independent_of_the_logit_layout() {
        for channel_count in 1..40 {
            let value = |x: usize, channel: usize| (100 * x + channel) as f32;
            let padded = Array2::from_shape_fn((3, 48), |(x, channel)| value(x, channel));
            let planar =
                Array2::from_shape_fn((channel_count, 3), |(channel, x)| value(x, channel));
            let packed = planar.t().as_standard_layout().into_owned();
            let expected: Vec<f32> = packed.iter().map(|logit| 1.0 + 0.25 * logit).collect();
            for logits in
                [padded.slice(s![.., ..channel_count]).reversed_axes(), planar.view(), packed.t()]
            {
                let mut values = vec![0.0; logits.len()];
                pack_channels_last(logits, &mut values);
                let weights = RowWeights::new(&[0.25; 3], channel_count, 0.0, 2.0);
                let sums: Vec<_> =
                    weights.weigh_logits(0.5, &values, 0).map(|term| 1.0 + term).collect();
                assert_eq!(sums, expected, "{channel_count} channels");
            }
        }
    }
}
