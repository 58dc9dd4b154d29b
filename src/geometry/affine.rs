//! Affine maps between voxel grids, and the resampling that they define.

use std::array;

use super::{AxisOrder, Interpolation, Tap};

pub type Vector = [f64; 3];

pub fn dot(a: Vector, b: Vector) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

pub fn length(vector: Vector) -> f64 {
    dot(vector, vector).sqrt()
}

pub fn cross(a: Vector, b: Vector) -> Vector {
    array::from_fn(|i| a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3])
}

/// The affine map `x ↦ rows · x + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub rows: [Vector; 3],
    pub offset: Vector,
}

impl Affine {
    pub fn diagonal(steps: Vector, offset: Vector) -> Affine {
        let rows = array::from_fn(|i| array::from_fn(|j| if i == j { steps[i] } else { 0.0 }));
        Affine { rows, offset }
    }

    pub fn identity() -> Affine {
        Affine::diagonal([1.0; 3], [0.0; 3])
    }

    /// Returns the map from positions in a `view` of an array of `size` to positions in the array.
    pub fn from_axis_order(view: AxisOrder, size: [usize; 3]) -> Affine {
        let mut affine = Affine::diagonal([0.0; 3], [0.0; 3]);
        for (viewed, stored) in view.axes.into_iter().enumerate() {
            let flipped = view.flipped[viewed];
            affine.rows[stored][viewed] = if flipped { -1.0 } else { 1.0 };
            affine.offset[stored] = if flipped { size[stored] as f64 - 1.0 } else { 0.0 };
        }
        affine
    }

    pub fn column(&self, axis: usize) -> Vector {
        self.rows.map(|row| row[axis])
    }

    #[inline(always)]
    pub fn apply(&self, point: Vector) -> Vector {
        array::from_fn(|i| dot(self.rows[i], point) + self.offset[i])
    }

    /// Returns the map that applies `first` and then `self`.
    pub fn compose(&self, first: Affine) -> Affine {
        let rows = self.rows.map(|row| array::from_fn(|j| dot(row, first.column(j))));
        Affine { rows, offset: self.apply(first.offset) }
    }

    pub fn determinant(&self) -> f64 {
        dot(self.rows[0], cross(self.rows[1], self.rows[2]))
    }

    pub fn inverse(&self) -> Affine {
        let row = |i: usize| cross(self.column((i + 1) % 3), self.column((i + 2) % 3));
        let mut rows: [Vector; 3] = array::from_fn(row);
        // Computing the determinant per row keeps the factor of an unchanged axis exactly 1.
        for (i, row) in rows.iter_mut().enumerate() {
            let determinant = dot(*row, self.column(i));
            *row = row.map(|value| value / determinant);
        }
        Affine { rows, offset: rows.map(|row| -dot(row, self.offset)) }
    }
}

/// Returns the positions of the eight corner voxels of a box.
pub fn box_corners(start: [usize; 3], size: [usize; 3]) -> [[usize; 3]; 8] {
    array::from_fn(|n| array::from_fn(|axis| start[axis] + (n >> axis & 1) * (size[axis] - 1)))
}

/// An output grid of `size`, and the map from its positions to those of the source grid.
#[derive(Clone, Copy, Debug)]
pub struct Resampling {
    pub size: [usize; 3],
    pub source_size: [usize; 3],
    pub to_source: Affine,
}

impl Resampling {
    /// A shear that moves no corner by more than this many voxels is treated as header rounding.
    const SHEAR_TOLERANCE: f64 = 2e-3;

    pub fn identity(size: [usize; 3]) -> Resampling {
        Resampling { size, source_size: size, to_source: Affine::identity() }
    }

    /// Returns the resampling that applies `self` and then resamples the result with `next`.
    pub fn then(&self, next: &Resampling) -> Resampling {
        Resampling {
            size: next.size,
            source_size: self.source_size,
            to_source: self.to_source.compose(next.to_source),
        }
    }

    pub fn inverse(&self) -> Resampling {
        Resampling {
            size: self.source_size,
            source_size: self.size,
            to_source: self.to_source.inverse(),
        }
    }

    /// Returns the source tap along each axis for the output voxel at `position`.
    #[inline(always)]
    pub fn taps_at(&self, position: [usize; 3], interpolations: [Interpolation; 3]) -> [Tap; 3] {
        let source_position = self.to_source.apply(position.map(|p| p as f64));
        array::from_fn(|axis| {
            interpolations[axis].tap(source_position[axis], self.source_size[axis])
        })
    }

    /// Returns the taps of each axis, or `None` if a shear makes the axes depend on each other.
    pub fn separable_taps(&self, interpolations: [Interpolation; 3]) -> Option<[Vec<Tap>; 3]> {
        let Affine { rows, offset } = self.to_source;
        let drift = |i: usize, j: usize| rows[i][j].abs() * (self.size[j] - 1) as f64;
        let is_sheared =
            (0..3).any(|i| drift(i, (i + 1) % 3) + drift(i, (i + 2) % 3) > Self::SHEAR_TOLERANCE);
        (!is_sheared).then(|| {
            array::from_fn(|axis| {
                let tap = |index: usize| {
                    interpolations[axis]
                        .tap(offset[axis] + index as f64 * rows[axis][axis], self.source_size[axis])
                };
                (0..self.size[axis]).map(tap).collect()
            })
        })
    }
}

#[test]
fn composition_with_the_inverse_is_the_identity() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..100 {
        let mut vector = || [0; 3].map(|_| 4.0 * random.f64() - 2.0);
        let affine = Affine { rows: [vector(), vector(), vector()], offset: vector() };
        let point = vector();
        let moved = affine.compose(affine.inverse()).apply(point);
        assert!((0..3).all(|axis| (moved[axis] - point[axis]).abs() < 1e-9), "{affine:?}");
    }
}
