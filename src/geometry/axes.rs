//! Permutations and flips of the three axes.

use std::{array, fmt, str::FromStr};

use ndarray::{ArrayBase, Axis, Ix4, RawData};

use crate::error::{Error, Result, error};

/// A view of a stored array: the view's axis `n` is the stored axis `axes[n]`, reversed if
/// `flipped[n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisOrder {
    pub axes: [usize; 3],
    pub flipped: [bool; 3],
}

impl AxisOrder {
    pub const IDENTITY: AxisOrder = AxisOrder { axes: [0, 1, 2], flipped: [false; 3] };
    pub const FASTEST_FIRST: AxisOrder = AxisOrder { axes: [2, 1, 0], flipped: [false; 3] };

    /// The view that undoes this one.
    pub fn inverse(self) -> AxisOrder {
        let mut inverse = self;
        for (viewed, stored) in self.axes.into_iter().enumerate() {
            inverse.axes[stored] = viewed;
            inverse.flipped[stored] = self.flipped[viewed];
        }
        inverse
    }

    /// Returns this view with its axes further permuted by `axes`.
    pub fn permuted(self, axes: [usize; 3]) -> AxisOrder {
        AxisOrder { axes: axes.map(|n| self.axes[n]), flipped: axes.map(|n| self.flipped[n]) }
    }

    /// Reorders one value per stored axis into the view's axis order.
    pub fn permute<T: Copy>(self, stored: [T; 3]) -> [T; 3] {
        self.axes.map(|axis| stored[axis])
    }

    /// Applies the view to the spatial axes of a channel-first array, without copying.
    pub fn view<S: RawData>(self, array: ArrayBase<S, Ix4>) -> ArrayBase<S, Ix4> {
        let [a, b, c] = self.axes.map(|axis| axis + 1);
        let mut array = array.permuted_axes([0, a, b, c]);
        for axis in (0..3).filter(|&axis| self.flipped[axis]) {
            array.invert_axis(Axis(axis + 1));
        }
        array
    }
}

/// The anatomical direction in which the index of each of three axes increases, as in `RAS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Orientation(
    /// The axes as a view of the world axes (right, anterior, superior).
    pub(crate) AxisOrder,
);

impl Orientation {
    /// ITK's default for an image without an orientation.
    pub(crate) const LPS: Orientation =
        Orientation(AxisOrder { axes: [0, 1, 2], flipped: [true, true, false] });
}

const AXIS_CODES: [[char; 2]; 3] = [['R', 'L'], ['A', 'P'], ['S', 'I']];

impl FromStr for Orientation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let letters: Vec<char> = text.trim().to_uppercase().chars().collect();
        let parse_error = || {
            error!(
                Invalid,
                "'{text}' is not a valid orientation; expected one letter each of R or L, A or P, \
                 and S or I, as in RAS"
            )
        };
        let mut world_order = AxisOrder::IDENTITY;
        for (world, pair) in AXIS_CODES.iter().enumerate() {
            let axis = letters.iter().position(|letter| pair.contains(letter));
            let axis = axis.filter(|_| letters.len() == 3).ok_or_else(parse_error)?;
            world_order.axes[world] = axis;
            world_order.flipped[world] = letters[axis] == pair[1];
        }
        Ok(Orientation(world_order.inverse()))
    }
}

impl TryFrom<String> for Orientation {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Orientation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c] =
            array::from_fn(|n| AXIS_CODES[self.0.axes[n]][usize::from(self.0.flipped[n])]);
        write!(f, "{a}{b}{c}")
    }
}

#[cfg(test)]
impl AxisOrder {
    /// All 48 orders.
    pub fn all() -> Vec<AxisOrder> {
        let permutations = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let order = |index: usize| AxisOrder {
            axes: permutations[index / 8],
            flipped: array::from_fn(|axis| index >> axis & 1 == 1),
        };
        (0..48).map(order).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inverse_undoes_every_axis_order() {
        let array = ndarray::Array::from_iter(0..48).into_shape_with_order((2, 2, 3, 4)).unwrap();
        for order in AxisOrder::all() {
            assert_eq!(order.inverse().view(order.view(array.view())), array);
        }
    }

    #[test]
    fn orientations_round_trip_through_text() {
        for orientation in AxisOrder::all().into_iter().map(Orientation) {
            let text = orientation.to_string().to_lowercase();
            assert_eq!(text.parse::<Orientation>().unwrap(), orientation);
        }
        for text in ["", "RA", "RLS", "RASS", "XYZ"] {
            assert!(text.parse::<Orientation>().is_err(), "{text}");
        }
    }
}
