//! Voxel geometry: grids in world coordinates, axis orders, and interpolation along an axis.
//!
//! Every `[_; 3]` in this crate lists the slowest axis first. A 2D image has depth 1.

mod affine;
mod axes;
mod grid;
mod interpolation;
mod inverse_mapping;
mod length_unit;

pub use self::{
    affine::{Affine, Resampling, Vector, box_corners, cross, dot, length},
    axes::{AxisOrder, Orientation},
    grid::{Grid, GridAxes, LPS_SIGNS},
    interpolation::{Interpolation, LINEAR, Padding, Tap, half_pixel_source_position},
    inverse_mapping::{CropBox, InverseMapping, MappingKind},
    length_unit::{LengthUnit, Spacing, convert_lengths},
};

/// The product of `sizes`, or `None` if it is above `limit`.
pub fn checked_product(sizes: impl IntoIterator<Item = usize>, limit: usize) -> Option<usize> {
    sizes.into_iter().try_fold(1usize, usize::checked_mul).filter(|&product| product <= limit)
}

/// Extends the values of one to three axes to three, with `filler` for the missing, slower axes.
pub fn pad_to_3d<T: Copy>(values: &[T], filler: T) -> [T; 3] {
    let mut padded = [filler; 3];
    padded[3 - values.len()..].copy_from_slice(values);
    padded
}

/// The position of the `index`-th element of a row-major box.
#[inline(always)]
pub fn unravel_index(index: usize, size: [usize; 3]) -> [usize; 3] {
    [index / (size[1] * size[2]), index / size[2] % size[1], index % size[2]]
}
