//! Activation functions, softmax and layer norm, written so that the compiler can vectorize them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use pulp::Simd;

use super::simd::{SimdVector, outlined};
use crate::graph::{ChannelOp, UnaryOp};

/// Adding this constant to an f32 leaves its nearest integer in the low bits of the mantissa.
const ROUNDING_BIAS: f32 = 1.5 * (1 << 23) as f32;

/// Returns `a × b + c`. It is fused on the vector instruction sets, all of which have FMA.
#[inline(always)]
fn fma<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::F32_LANES > 1 { a.mul_add(b, c) } else { a * b + c }
}

/// Evaluates a polynomial at `x`. `coefficients` are in order of decreasing power.
#[inline(always)]
fn horner<S: Simd, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for n in 1..N {
        sum = fma::<S>(sum, x, coefficients[n]);
    }
    sum
}

/// Returns eˣ with an error of about 1 ULP.
#[inline(always)]
fn exp<S: Simd>(x: f32) -> f32 {
    // ln 2 is split into two terms. The first has few significant bits, so its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const SERIES: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = x.clamp(-87.0, 88.0);
    let rounded = fma::<S>(x, LOG2_E, ROUNDING_BIAS);
    let exponent = rounded - ROUNDING_BIAS;
    let remainder = fma::<S>(exponent, -LN_2[1], fma::<S>(exponent, -LN_2[0], x));
    horner::<S, 8>(remainder, SERIES) * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

/// Returns 1 − erf |x| within 4e-7, using formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erfc_abs<S: Simd>(x: f32) -> f32 {
    const SERIES: [f32; 6] =
        [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6, 0.0];
    horner::<S, 6>(1.0 / fma::<S>(x.abs(), 0.327_591_1, 1.0), SERIES) * exp::<S>(-x * x)
}

/// Returns GELU as `max(x, 0) − |x| Φ(−|x|)`, within 2e-7.
///
/// Both polynomials are least-squares fits: one to log₂ Φ(−a) for a in 0..6, weighted by its effect
/// on the result, and one to 2ʳ for r in −½..½.
#[inline(always)]
fn gelu<S: Simd>(x: f32) -> f32 {
    const LOG2_CDF_COEFFICIENTS: [f32; 8] = [
        3.3459544e-6,
        -2.618548e-6,
        -6.194275e-4,
        7.7648307e-3,
        -5.30568e-2,
        -4.5897877e-1,
        -1.1511455,
        -9.9999815e-1,
    ];
    const EXP2_COEFFICIENTS: [f32; 6] =
        [1.3260781e-3, 9.670278e-3, 5.5507135e-2, 2.4022223e-1, std::f32::consts::LN_2, 1.0];
    let magnitude = if x.abs() < 6.0 { x.abs() } else { 6.0 };
    let exponent = horner::<S, 8>(magnitude, LOG2_CDF_COEFFICIENTS);
    let rounded = exponent + ROUNDING_BIAS;
    let fraction = horner::<S, 6>(exponent - (rounded - ROUNDING_BIAS), EXP2_COEFFICIENTS);
    let tail = f32::from_bits(fraction.to_bits().wrapping_add(rounded.to_bits() << 23));
    fma::<S>(-magnitude, tail, if x < 0.0 { 0.0 } else { x })
}

#[inline(always)]
fn sigmoid<S: Simd>(x: f32) -> f32 {
    1.0 / (1.0 + exp::<S>(-x))
}

#[inline(always)]
pub fn apply_unary_op<S: Simd>(simd: S, op: UnaryOp, values: &mut [f32]) {
    macro_rules! map_values {
        ($x:ident => $result:expr) => {
            for value in values {
                let $x = *value;
                *value = $result;
            }
        };
    }
    outlined!(simd, {
        match op {
            UnaryOp::Elu(alpha) => {
                map_values!(x => if x > 0.0 { x } else { alpha * (exp::<S>(x) - 1.0) })
            }
            UnaryOp::Sigmoid => map_values!(x => sigmoid::<S>(x)),
            UnaryOp::Tanh => map_values!(x => match x.abs() < 0.125 {
                // Near 0, use the Taylor series, because the sigmoid form suffers cancellation.
                true => x * horner::<S, 4>(x * x, [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]),
                false => 2.0 * sigmoid::<S>(2.0 * x) - 1.0,
            }),
            UnaryOp::Erf => map_values!(x => (1.0 - erfc_abs::<S>(x)).copysign(x)),
            UnaryOp::Gelu => map_values!(x => gelu::<S>(x)),
            UnaryOp::GeluTanh => map_values!(x => {
                let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                x * sigmoid::<S>(slope * x * fma::<S>(0.044_715 * x, x, 1.0))
            }),
            UnaryOp::HardSwish => map_values!(x => x * fma::<S>(x, 1.0 / 6.0, 0.5).clamp(0.0, 1.0)),
            UnaryOp::Clip(low, high) => map_values!(x => {
                let clamped_below = if x < low { low } else { x };
                if clamped_below > high { high } else { clamped_below }
            }),
            UnaryOp::Sqrt => map_values!(x => x.sqrt()),
            UnaryOp::Reciprocal => map_values!(x => 1.0 / x),
            UnaryOp::Exp => map_values!(x => if x > 88.0 { f32::INFINITY } else { exp::<S>(x) }),
        }
    });
}

/// Iterates over the full vectors of `values`.
#[inline(always)]
fn iter_vectors<S: Simd>(simd: S, values: &[f32]) -> impl Iterator<Item = SimdVector<S>> {
    // SAFETY: each chunk has the length of one vector.
    values
        .chunks_exact(S::F32_LANES)
        .map(move |chunk| unsafe { SimdVector::load(simd, chunk.as_ptr()) })
}

#[inline(always)]
fn sum_values<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = SimdVector::splat(simd, 0.0);
    for vector in iter_vectors(simd, values) {
        sum = sum + vector;
    }
    sum.reduce_sum()
}

/// Replaces each value `x` by `exp(x − max)`, where `max` is the maximum of the first `len` values,
/// and returns the sum. `values` is padded to full vectors; the padding adds a negligible amount.
#[inline(always)]
pub fn exp_minus_max<S: Simd>(simd: S, values: &mut [f32], len: usize) -> f32 {
    values[len..].fill(f32::NEG_INFINITY);
    let mut max = SimdVector::splat(simd, f32::NEG_INFINITY);
    for vector in iter_vectors(simd, values) {
        max = max.max_fast(vector);
    }
    let max = max.reduce_max();
    for value in values.iter_mut() {
        // The lower bound keeps later products from becoming subnormal, which is slow.
        let shifted = *value - max;
        *value = exp::<S>(if shifted < -60.0 { -60.0 } else { shifted });
    }
    sum_values(simd, values)
}

/// Applies `op` to the first `channels` values of `voxel`, which is padded to full vectors.
#[inline(always)]
pub fn apply_channel_op<S: Simd>(simd: S, op: ChannelOp, voxel: &mut [f32], channels: usize) {
    let (shift, scale) = match op {
        ChannelOp::Softmax => (0.0, 1.0 / exp_minus_max(simd, voxel, channels)),
        ChannelOp::LogSoftmax => {
            let max = voxel[..channels].iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let exp_sum: f32 = voxel[..channels].iter().map(|x| exp::<S>(x - max)).sum();
            (max + exp_sum.ln(), 1.0)
        }
        ChannelOp::LayerNorm(epsilon) => {
            voxel[channels..].fill(0.0);
            let mean = sum_values(simd, voxel) / channels as f32;
            voxel[channels..].fill(mean);
            let center = SimdVector::splat(simd, mean);
            let mut squares = SimdVector::splat(simd, 0.0);
            for vector in iter_vectors(simd, voxel) {
                squares = (vector - center).mul_add(vector - center, squares);
            }
            (mean, 1.0 / (squares.reduce_sum() / channels as f32 + epsilon).sqrt())
        }
    };
    for value in voxel {
        *value = (*value - shift) * scale;
    }
}

#[test]
fn exp_matches_the_standard_library() {
    for exp in [exp::<pulp::Scalar>, exp::<pulp::Scalar512b>] {
        for x in (-8600..8800).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}

#[test]
fn gelu_matches_erf_in_f64() {
    for x in (-9000..9000).map(|step| step as f32 / 1000.0) {
        let x_f64 = f64::from(x);
        let expected = 0.5 * x_f64 * (1.0 + candle_core::cpu::erf::erf_f64(x_f64 / 2f64.sqrt()));
        assert!(
            (f64::from(gelu::<pulp::Scalar>(x)) - expected).abs() < 2e-7 * x_f64.max(1.0),
            "{x}"
        );
    }
    assert!(gelu::<pulp::Scalar>(f32::NAN).is_nan());
}
