//! The one-dimensional Winograd transforms.
//!
//! The filter and a sequence of inputs are treated as polynomials. Their product is evaluated at a
//! few points, with one multiplication per point, and the outputs are interpolated from the results.

use pulp::Simd;

use crate::backend::cpu::simd::{SimdVector, outlined, vector_offsets};

/// The magnitudes of the interpolation points, indexed by the number of ± pairs.
///
/// The points are 0, these pairs and infinity; an odd point count omits 0. The pairs ±2/3 and ±3/2
/// have less rounding error than the conventional ±1 and ±2.
const POINT_PAIRS: [&[f64]; 4] = [&[], &[1.0], &[2.0 / 3.0, 1.5], &[0.5, 1.0, 2.0]];

/// The Winograd algorithm F(`output_count`, taps) along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WinogradTransform {
    point_count: usize,
    pub output_count: usize,
    /// The convolution stride. With stride 2, the outer two of three taps are transformed and
    /// applied to every second input. The middle tap multiplies the other inputs untransformed.
    pub stride: usize,
}

/// A batch of items, each of which has one row of values for each position along the axis.
#[derive(Clone, Copy)]
pub struct StridedRows {
    pub data: *mut f32,
    pub row_stride: usize,
    pub item_stride: usize,
}

/// Defines the supported (points, outputs, stride) combinations, and the dispatch to their kernels.
macro_rules! define_transforms {
    ($(($points:literal, $outputs:literal, $stride:literal)),+) => {
        const SUPPORTED_TRANSFORMS: &[WinogradTransform] = &[$(WinogradTransform { point_count: $points, output_count: $outputs, stride: $stride }),+];

        impl WinogradTransform {
            /// Applies the input transform to `count` items. `from` and `to` may be equal.
            ///
            /// # Safety
            /// `from` and `to` have one row per position, valid for `len` values in full vectors.
            #[inline(always)]
            pub unsafe fn transform_input<S: Simd>(self, simd: S, count: usize, len: usize, from: StridedRows, to: StridedRows) {
                // SAFETY: guaranteed by the caller.
                outlined!(simd, { unsafe { match (self.point_count, self.output_count) {
                    $(($points, $outputs) => transform_input_impl::<S, $points, $stride>(simd, count, len, from, to),)+
                    _ => unreachable!("the Winograd transform is not in SUPPORTED_TRANSFORMS"),
                }}});
            }

            /// Applies the output transform to `count` items. `from` and `to` may be equal.
            ///
            /// # Safety
            /// Same as [`Self::transform_input`], except that `to` has one row per output.
            #[inline(always)]
            pub unsafe fn transform_output<S: Simd>(self, simd: S, count: usize, len: usize, from: StridedRows, to: StridedRows) {
                // SAFETY: guaranteed by the caller.
                outlined!(simd, { unsafe { match (self.point_count, self.output_count) {
                    $(($points, $outputs) => transform_output_impl::<S, $points, $outputs, $stride>(simd, count, len, from, to),)+
                    _ => unreachable!("the Winograd transform is not in SUPPORTED_TRANSFORMS"),
                }}});
            }
        }
    };
}
define_transforms!((4, 2, 1), (6, 4, 1), (8, 6, 1), (6, 2, 1), (8, 4, 1), (5, 4, 2));

impl WinogradTransform {
    pub fn candidates(
        taps: usize,
        stride: usize,
    ) -> impl Iterator<Item = WinogradTransform> + Clone {
        SUPPORTED_TRANSFORMS
            .iter()
            .copied()
            .filter(move |transform| (transform.tap_count(), transform.stride) == (taps, stride))
    }

    pub fn tap_count(self) -> usize {
        (self.point_count - self.output_count) * self.stride + 1
    }

    /// Returns the number of inputs of a tile, which equals its number of products.
    pub fn position_count(self) -> usize {
        (self.point_count - 1) * self.stride + 1
    }

    /// Returns the distance between the first inputs of adjacent tiles.
    pub fn input_step(self) -> usize {
        self.output_count * self.stride
    }

    /// Returns the number of distinct transformed weights. Untransformed positions share one.
    pub fn weight_count(self) -> usize {
        self.point_count + self.stride - 1
    }

    pub fn weight_index(self, position: usize) -> usize {
        if position.is_multiple_of(self.stride) { position / self.stride } else { self.point_count }
    }

    /// Returns the coefficient of filter tap `tap` in transformed weight `weight`. The filter is
    /// evaluated at that weight's point, and divided by the point's differences from the others.
    pub fn filter_coefficient(self, weight: usize, tap: usize) -> f64 {
        if weight == self.point_count || !tap.is_multiple_of(self.stride) {
            return f64::from(weight == self.point_count && tap == 1);
        }
        let pairs =
            POINT_PAIRS[(self.point_count - 1) / 2].iter().flat_map(|&point| [point, -point]);
        let points: Vec<f64> =
            self.point_count.is_multiple_of(2).then_some(0.0).into_iter().chain(pairs).collect();
        match points.get(weight) {
            Some(point) => {
                let others = points.iter().filter(|other| *other != point);
                point.powi((tap / self.stride) as i32)
                    / others.map(|other| point - other).product::<f64>()
            }
            None => f64::from(tap + 1 == self.tap_count()),
        }
    }
}

/// Returns, for each pair, the polynomial in x² whose roots are the other pairs, followed by the
/// polynomial whose roots are all pairs. Coefficients are in order of increasing power.
const fn compute_polynomials(pairs: &[f64]) -> [[f32; 4]; 4] {
    let mut polynomials = [[0.0; 4]; 4];
    let mut excluded_pair = 0;
    while excluded_pair <= pairs.len() {
        let mut coefficients = [1.0, 0.0, 0.0, 0.0];
        let mut root = 0;
        while root < pairs.len() {
            let [a, b, c, d] = coefficients;
            let square = pairs[root] * pairs[root];
            if root != excluded_pair {
                coefficients = [-square * a, a - square * b, b - square * c, c - square * d];
            }
            root += 1;
        }
        polynomials[excluded_pair] = [
            coefficients[0] as f32,
            coefficients[1] as f32,
            coefficients[2] as f32,
            coefficients[3] as f32,
        ];
        excluded_pair += 1;
    }
    polynomials
}

/// Returns `factor × value + sum`. `factor` is a compile-time constant, so the match is free.
#[inline(always)]
fn mul_add_constant<S: Simd>(
    simd: S,
    factor: f32,
    value: SimdVector<S>,
    sum: SimdVector<S>,
) -> SimdVector<S> {
    match factor {
        1.0 => sum + value,
        -1.0 => sum - value,
        _ => SimdVector::splat(simd, factor).mul_add(value, sum),
    }
}

/// Returns the dot product of a monic polynomial's coefficients with every second value.
#[inline(always)]
fn apply_polynomial<S: Simd>(
    simd: S,
    coefficients: [f32; 4],
    degree: usize,
    values: &[SimdVector<S>],
) -> SimdVector<S> {
    let mut sum = values[2 * degree];
    for power in 0..degree {
        sum = mul_add_constant(simd, coefficients[power], values[2 * power], sum);
    }
    sum
}

/// # Safety
/// `N` vectors must be readable at `from`, at intervals of `stride`.
#[inline(always)]
unsafe fn load_strided<S: Simd, const N: usize>(
    simd: S,
    from: *const f32,
    stride: usize,
) -> [SimdVector<S>; N] {
    let mut vectors = [SimdVector::splat(simd, 0.0); N];
    for n in 0..N {
        // SAFETY: guaranteed by the caller.
        vectors[n] = unsafe { SimdVector::load(simd, from.add(n * stride)) };
    }
    vectors
}

/// # Safety
/// Same as [`WinogradTransform::transform_input`].
#[inline(always)]
unsafe fn transform_input_impl<S: Simd, const POINTS: usize, const STRIDE: usize>(
    simd: S,
    count: usize,
    len: usize,
    from: StridedRows,
    to: StridedRows,
) {
    let pairs = const { POINT_PAIRS[(POINTS - 1) / 2] };
    let coefficients = const { compute_polynomials(POINT_PAIRS[(POINTS - 1) / 2]) };
    let degree = (POINTS - 1) / 2;
    // The index of the first ± pair: 1 if point 0 precedes it, otherwise 0.
    let first_pair = 1 - POINTS % 2;
    let point_stride = STRIDE * to.row_stride;
    for item in 0..count {
        for offset in vector_offsets::<S>(len) {
            // SAFETY: guaranteed by the caller.
            unsafe {
                let source = from.data.add(item * from.item_stride + offset);
                let target = to.data.add(item * to.item_stride + offset);
                let values = load_strided::<S, POINTS>(simd, source, STRIDE * from.row_stride);
                if first_pair == 1 {
                    apply_polynomial(simd, coefficients[degree], degree, &values).store(target);
                }
                for pair in 0..degree {
                    let low = apply_polynomial(
                        simd,
                        coefficients[pair],
                        degree - 1,
                        &values[first_pair..],
                    );
                    let high = apply_polynomial(
                        simd,
                        coefficients[pair],
                        degree - 1,
                        &values[first_pair + 1..],
                    );
                    let point = pairs[pair] as f32;
                    let pair_target = target.add((first_pair + 2 * pair) * point_stride);
                    mul_add_constant(simd, point, low, high).store(pair_target);
                    mul_add_constant(simd, -point, low, high).store(pair_target.add(point_stride));
                }
                apply_polynomial(simd, coefficients[degree], degree, &values[first_pair..])
                    .store(target.add((POINTS - 1) * point_stride));
                if STRIDE == 2 && from.data != to.data {
                    for gap in 0..POINTS - 1 {
                        SimdVector::load(simd, source.add((2 * gap + 1) * from.row_stride))
                            .store(target.add(gap * point_stride + to.row_stride));
                    }
                }
            }
        }
    }
}

/// Returns the powers 0 to 5 of the positive point of each pair.
const fn compute_powers(pairs: &[f64]) -> [[f32; 6]; 3] {
    let mut powers = [[0.0; 6]; 3];
    let mut index = 0;
    let mut power = 1.0;
    while index < 6 * pairs.len() {
        power = if index % 6 == 0 { 1.0 } else { power * pairs[index / 6] };
        powers[index / 6][index % 6] = power as f32;
        index += 1;
    }
    powers
}

/// # Safety
/// Same as [`WinogradTransform::transform_output`].
#[inline(always)]
unsafe fn transform_output_impl<
    S: Simd,
    const POINTS: usize,
    const OUTPUTS: usize,
    const STRIDE: usize,
>(
    simd: S,
    count: usize,
    len: usize,
    from: StridedRows,
    to: StridedRows,
) {
    let powers = const { compute_powers(POINT_PAIRS[(POINTS - 1) / 2]) };
    let first_pair = 1 - POINTS % 2;
    for item in 0..count {
        for offset in vector_offsets::<S>(len) {
            // SAFETY: guaranteed by the caller.
            unsafe {
                let source = from.data.add(item * from.item_stride + offset);
                let target = to.data.add(item * to.item_stride + offset);
                let products = load_strided::<S, POINTS>(simd, source, STRIDE * from.row_stride);
                // −0.0 is the additive identity, so the compiler removes the first addition.
                let mut sums = [SimdVector::splat(simd, -0.0); OUTPUTS];
                if STRIDE == 2 {
                    sums = load_strided(simd, source.add(from.row_stride), 2 * from.row_stride);
                }
                if first_pair == 1 {
                    sums[0] = sums[0] + products[0];
                }
                sums[OUTPUTS - 1] = sums[OUTPUTS - 1] + products[POINTS - 1];
                for pair in 0..(POINTS - 1) / 2 {
                    let (plus, minus) =
                        (products[first_pair + 2 * pair], products[first_pair + 2 * pair + 1]);
                    let parity_sums = [plus + minus, plus - minus];
                    for n in 0..OUTPUTS {
                        sums[n] =
                            mul_add_constant(simd, powers[pair][n], parity_sums[n % 2], sums[n]);
                    }
                }
                for n in 0..OUTPUTS {
                    sums[n].store(target.add(n * to.row_stride));
                }
            }
        }
    }
}
