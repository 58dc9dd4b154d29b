//! Measures the peak floating-point throughput of the CPU.

use std::hint::black_box;

use pulp::{Simd, WithSimd};

use super::simd::{Isa, SimdVector};
use crate::{backend::profile::measure_min_seconds, error::Result};

/// Enough independent accumulators to hide the FMA latency, and few enough for AVX2's registers.
const ACCUMULATOR_COUNT: usize = 12;
const ITERATION_COUNT: usize = 1 << 22;

struct FmaLoop;

impl WithSimd for FmaLoop {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let half = SimdVector::splat(simd, black_box(0.5));
        let mut sums = black_box([half; ACCUMULATOR_COUNT]);
        for _ in 0..ITERATION_COUNT {
            for sum in &mut sums {
                *sum = sum.mul_add(half, half);
            }
        }
        black_box(sums);
    }
}

/// Returns the peak FLOP/s of all threads together.
pub fn measure_peak_flops(isa: Isa) -> Result<f64> {
    let seconds = measure_min_seconds(|| {
        rayon::broadcast(|_| isa.dispatch(FmaLoop));
        Ok(())
    })?;
    Ok((2
        * ACCUMULATOR_COUNT
        * ITERATION_COUNT
        * isa.pad_to_lanes(1)
        * rayon::current_num_threads()) as f64
        / seconds)
}
