//! Instruction set dispatch, and the portable vector type in which all kernels are written.

use std::ops::{Add, Mul, Sub};

use pulp::{Simd, WithSimd};

/// The number of f32 values in a cache line, which is also the maximum lane count.
pub const CACHE_LINE_LEN: usize = 16;

/// An instruction set. A value of this type proves that the CPU supports it.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Scalar,
    /// Emulates the lane count and blocking of AVX-512 in scalar code, for tests on any machine.
    #[cfg(test)]
    Emulated16,
    /// Emulates NEON in the same way.
    #[cfg(test)]
    Emulated4,
}

struct IsaProperties {
    name: &'static str,
    /// The number of f32 lanes in a vector.
    lanes: usize,
    /// The number of vectors in one row of the GEMM register tile.
    tile_vectors: usize,
}

impl Isa {
    /// Returns the instruction sets that this CPU supports, fastest first.
    pub fn available() -> Vec<Isa> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Isa::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Isa::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Isa::Neon),
            Some(Isa::Scalar),
        ];
        candidates.into_iter().flatten().collect()
    }

    /// Returns the fastest instruction set. Skips AVX-512 if `SLABWISE_NO_AVX512` is set.
    pub fn best() -> Isa {
        let is_disabled = |isa: &Isa| {
            isa.properties().name == "AVX-512" && std::env::var_os("SLABWISE_NO_AVX512").is_some()
        };
        Isa::available().into_iter().find(|isa| !is_disabled(isa)).unwrap_or(Isa::Scalar)
    }

    fn properties(self) -> IsaProperties {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => IsaProperties { name: "AVX-512", lanes: 16, tile_vectors: 4 },
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => IsaProperties { name: "AVX2", lanes: 8, tile_vectors: 2 },
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => IsaProperties { name: "NEON", lanes: 4, tile_vectors: 4 },
            Isa::Scalar => IsaProperties { name: "scalar", lanes: 1, tile_vectors: 2 },
            #[cfg(test)]
            Isa::Emulated16 => {
                IsaProperties { name: "emulated, 16 lanes", lanes: 16, tile_vectors: 4 }
            }
            #[cfg(test)]
            Isa::Emulated4 => {
                IsaProperties { name: "emulated, 4 lanes", lanes: 4, tile_vectors: 4 }
            }
        }
    }

    /// Rounds `channels` up to a multiple of the lane count.
    pub fn pad_to_lanes(self, channels: usize) -> usize {
        channels.next_multiple_of(self.properties().lanes)
    }

    /// Returns the number of output channels that a GEMM computes in one pass.
    pub fn panel_width(self) -> usize {
        self.properties().lanes * self.properties().tile_vectors
    }

    /// Runs `operation` with this instruction set enabled. Every function that it calls must be
    /// inlined, or that function is compiled without the instruction set.
    pub fn dispatch<W: WithSimd>(self, operation: W) -> W::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => Simd::vectorize(simd, operation),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => Simd::vectorize(simd, operation),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => Simd::vectorize(simd, operation),
            Isa::Scalar => pulp::Scalar.vectorize(operation),
            #[cfg(test)]
            Isa::Emulated16 => pulp::Scalar512b.vectorize(operation),
            #[cfg(test)]
            Isa::Emulated4 => pulp::Scalar128b.vectorize(operation),
        }
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cpu ({})", self.properties().name)
    }
}

/// Runs `$body` in a separate, non-inlined function compiled for the instruction set of `$simd`.
/// A hot loop then gets its own register allocation, and is compiled once for all its callers.
macro_rules! outlined {
    ($simd:expr, $body:block) => {
        $crate::backend::cpu::simd::call_outlined(
            $simd,
            #[inline(always)]
            move || $body,
        )
    };
}
pub(super) use outlined;

#[inline(never)]
pub fn call_outlined<S: Simd>(simd: S, body: impl FnOnce()) {
    simd.vectorize(body);
}

/// One register of f32 lanes.
#[derive(Clone, Copy)]
pub struct SimdVector<S: Simd>(S, S::f32s);

impl<S: Simd> SimdVector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        SimdVector(simd, simd.splat_f32s(value))
    }

    /// # Safety
    /// A full vector must be readable at `source`.
    #[inline(always)]
    pub unsafe fn load(simd: S, source: *const f32) -> Self {
        // SAFETY: the caller guarantees the address, and every bit pattern is a valid f32.
        SimdVector(simd, unsafe { source.cast::<S::f32s>().read_unaligned() })
    }

    /// # Safety
    /// A full vector must be writable at `target`.
    #[inline(always)]
    pub unsafe fn store(self, target: *mut f32) {
        // SAFETY: guaranteed by the caller.
        unsafe { target.cast::<S::f32s>().write_unaligned(self.1) }
    }

    #[inline(always)]
    pub fn lanes(&self) -> &[f32] {
        bytemuck::cast_slice(std::slice::from_ref(&self.1))
    }

    /// Returns the sum of the lanes.
    #[inline(always)]
    pub fn reduce_sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// Returns the lane-wise maximum. If one operand is NaN, the result may be either operand.
    #[inline(always)]
    pub fn max_fast(self, other: Self) -> Self {
        SimdVector(self.0, self.0.max_f32s(self.1, other.1))
    }

    /// Returns the largest lane. As with [`Self::max_fast`], NaN may be ignored.
    #[inline(always)]
    pub fn reduce_max(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// Returns `self × factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        SimdVector(self.0, self.0.mul_add_e_f32s(self.1, factor.1, addend.1))
    }

    /// Multiplies the negative lanes by `slope`, and propagates NaN.
    #[inline(always)]
    pub fn leaky_relu(self, slope: Self) -> Self {
        let positive = self.0.greater_than_f32s(self.1, self.0.splat_f32s(0.0));
        SimdVector(self.0, self.0.select_f32s(positive, self.1, (self * slope).1))
    }

    /// Returns the lane-wise maximum and propagates NaN, which the hardware instruction does not.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        let simd = self.0;
        let larger = simd.select_f32s(simd.greater_than_f32s(self.1, other.1), self.1, other.1);
        SimdVector(simd, simd.select_f32s(simd.equal_f32s(self.1, self.1), larger, self.1))
    }
}

macro_rules! impl_operator {
    ($trait:ident, $method:ident, $lanewise:ident) => {
        impl<S: Simd> $trait for SimdVector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                SimdVector(self.0, self.0.$lanewise(self.1, other.1))
            }
        }
    };
}
impl_operator!(Add, add, add_f32s);
impl_operator!(Sub, sub, sub_f32s);
impl_operator!(Mul, mul, mul_f32s);

/// Returns the offsets of the vectors that cover `len` values. Unlike `step_by`, this compiles to
/// a simple counter.
#[inline(always)]
pub fn vector_offsets<S: Simd>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(S::F32_LANES)).map(|vector| vector * S::F32_LANES)
}

/// Prefetches the cache line at `address` into L1. The address does not have to be valid.
#[inline(always)]
pub fn prefetch_l1(address: *const f32) {
    prefetch_with_hint::<3>(address);
}

/// Prefetches the cache line at `address` into L2. The address does not have to be valid.
#[inline(always)]
pub fn prefetch_l2(address: *const f32) {
    prefetch_with_hint::<2>(address);
}

#[inline(always)]
fn prefetch_with_hint<const HINT: i32>(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<HINT>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
