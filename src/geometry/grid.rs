//! The position of a volume's voxels in world coordinates.

use std::{array, fmt};

use super::{Affine, AxisOrder, LengthUnit, Orientation, Vector, dot, length};
use crate::error::{Result, ensure, join_display};

/// The size of a volume and the position of its voxels in RAS world coordinates.
#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    size: [usize; 3],
    /// The world displacement per voxel along each stored axis. They are linearly independent.
    steps: [Vector; 3],
    origin: Vector,
    /// The unit of `steps` and `origin`, if the file states one. The default is the millimeter.
    pub unit: Option<LengthUnit>,
}

/// The position of a grid in a world coordinate system that may differ from RAS.
pub struct GridAxes {
    /// The world displacement per voxel along each stored axis.
    pub steps: [Vector; 3],
    pub origin: Vector,
}

/// The signs that convert between LPS coordinates (DICOM, ITK) and RAS coordinates.
pub const LPS_SIGNS: Vector = [-1.0, -1.0, 1.0];

fn scale_components(factors: Vector, vector: Vector) -> Vector {
    array::from_fn(|axis| factors[axis] * vector[axis] + 0.0)
}

fn round_for_display(vector: Vector) -> Vector {
    vector.map(|x| (x * 1e4).round() / 1e4 + 0.0)
}

impl Grid {
    pub fn new(size: [usize; 3], steps: [Vector; 3], origin: Vector) -> Result<Grid> {
        let rows = steps.map(|step| step.map(|x| x / length(step)));
        let volume = Affine { rows, offset: origin }.determinant();
        ensure!(
            volume.abs() > 1e-6 && length(origin).is_finite(),
            CorruptFile,
            "the voxel-to-world matrix is singular or not finite; save the image again with valid \
             geometry"
        );
        Ok(Grid { size, steps, origin, unit: None })
    }

    /// Creates a grid from `steps` and `origin` in coordinates that `signs` convert to RAS.
    pub fn from_signed_axes(
        signs: Vector,
        size: [usize; 3],
        steps: [Vector; 3],
        origin: Vector,
    ) -> Result<Grid> {
        Grid::new(
            size,
            steps.map(|step| scale_components(signs, step)),
            scale_components(signs, origin),
        )
    }

    /// Returns the steps and the origin, converted from RAS by multiplying with `signs`.
    pub fn to_signed_axes(&self, signs: Vector) -> GridAxes {
        GridAxes {
            steps: self.steps.map(|step| scale_components(signs, step)),
            origin: scale_components(signs, self.origin),
        }
    }

    /// Creates a grid at the world origin whose axes are parallel to the world axes. The
    /// orientation lists the fastest axis first.
    pub fn axis_aligned(
        size: [usize; 3],
        spacing: Vector,
        Orientation(order): Orientation,
    ) -> Result<Grid> {
        let step = |axis: usize| {
            let size = if order.flipped[2 - axis] { -spacing[axis] } else { spacing[axis] };
            array::from_fn(|world| if world == order.axes[2 - axis] { size } else { 0.0 })
        };
        Grid::new(size, array::from_fn(step), [0.0; 3])
    }

    pub fn to_millimeters(&self) -> Grid {
        let GridAxes { steps, origin } = self.to_signed_axes([self.unit_in_mm(); 3]);
        Grid { size: self.size, steps, origin, unit: Some(LengthUnit::Millimeter) }
    }

    pub fn with_unit(self, unit: Option<LengthUnit>) -> Grid {
        Grid { unit, ..self }
    }

    pub fn get_unit(&self) -> LengthUnit {
        self.unit.unwrap_or(LengthUnit::Millimeter)
    }

    /// Returns a grid with the same directions and origin, and the given `spacing`.
    pub fn with_spacing(&self, spacing: Vector) -> Grid {
        let rescale = |axis: usize| {
            self.steps[axis].map(|part| part * (spacing[axis] / length(self.steps[axis])))
        };
        Grid { steps: array::from_fn(rescale), ..self.clone() }
    }

    /// Whether the absolute cosine between any two axes is at most `tolerance`.
    pub fn is_orthogonal(&self, tolerance: f64) -> bool {
        let directions = self.with_spacing([1.0; 3]).steps;
        (0..3).all(|axis| dot(directions[axis], directions[(axis + 1) % 3]).abs() <= tolerance)
    }

    pub fn size(&self) -> [usize; 3] {
        self.size
    }

    /// Describes the size and spacing, fastest axis first, as NIfTI tools display them.
    pub fn describe_size(&self) -> String {
        let display_order = AxisOrder::FASTEST_FIRST;
        let spacing = join_display(round_for_display(display_order.permute(self.spacing())), "×");
        format!(
            "{} voxels of {spacing} {}",
            join_display(display_order.permute(self.size), "×"),
            self.get_unit()
        )
    }

    pub fn to_world(&self) -> Affine {
        let rows = array::from_fn(|world| self.steps.map(|step| step[world]));
        Affine { rows, offset: self.origin }
    }

    pub fn unit_in_mm(&self) -> f64 {
        self.get_unit().to_millimeters()
    }

    /// The length of each step, in the grid's unit.
    pub fn spacing(&self) -> [f64; 3] {
        self.steps.map(length)
    }

    /// Returns the closest orientation, fastest axis first.
    pub fn orientation(&self) -> Orientation {
        Orientation(self.closest_ras_order().inverse().permuted(AxisOrder::FASTEST_FIRST.axes))
    }

    /// Returns the axis order whose axes are closest to `orientation`.
    pub fn closest_order(&self, orientation: Orientation) -> AxisOrder {
        let mut order = self.closest_ras_order().permuted(orientation.0.axes);
        order.flipped = array::from_fn(|n| order.flipped[n] != orientation.0.flipped[n]);
        order
    }

    /// Returns the axis order that is closest to RAS, by greedily pairing the best-aligned axes.
    fn closest_ras_order(&self) -> AxisOrder {
        let cosine = |&(axis, world): &(usize, usize)| {
            self.steps[axis][world].abs() / length(self.steps[axis])
        };
        // `max_by` returns the last of tied pairs. As in nibabel, that is the pair with the
        // fastest stored axis and the first world axis.
        let mut pairs: Vec<_> = (0..9).map(|pair| (pair / 3, 2 - pair % 3)).collect();
        let mut order = AxisOrder::IDENTITY;
        while let Some(&(axis, world)) = pairs.iter().max_by(|a, b| cosine(a).total_cmp(&cosine(b)))
        {
            order.axes[world] = axis;
            order.flipped[world] = self.steps[axis][world] < 0.0;
            pairs.retain(|pair| pair.0 != axis && pair.1 != world);
        }
        order
    }

    /// Whether the sizes, the spacings and the order of the axes are the same.
    pub fn has_same_layout(&self, other: &Grid) -> bool {
        let is_close = |(a, b): (f64, f64)| (a / b - 1.0).abs() < 1e-3;
        (self.size, self.closest_ras_order()) == (other.size, other.closest_ras_order())
            && self.spacing().into_iter().zip(other.spacing()).all(is_close)
    }

    /// Returns the axis order that aligns this grid's voxels with those of `other`, if one exists.
    pub fn find_matching_order(&self, other: &Grid) -> Option<AxisOrder> {
        let order = self.closest_order(Orientation(other.closest_ras_order().inverse()));
        // Headers store f32, and tools round those values further, so allow 0.05 voxels.
        let tolerance = 0.05 * other.spacing().into_iter().fold(f64::INFINITY, f64::min);
        let corner_agrees = |corner: usize| {
            let is_at_end: [bool; 3] = array::from_fn(|n| corner >> n & 1 == 1);
            let is_at_stored_end =
                order.inverse().permute(array::from_fn(|n| is_at_end[n] != order.flipped[n]));
            let (a, b) = (self.corner_position(is_at_stored_end), other.corner_position(is_at_end));
            length(array::from_fn(|world| a[world] - b[world])) <= tolerance
        };
        (order.permute(self.size) == other.size && (0..8).all(corner_agrees)).then_some(order)
    }

    fn corner_position(&self, is_at_end: [bool; 3]) -> Vector {
        self.to_world().apply(array::from_fn(|axis| {
            if is_at_end[axis] { (self.size[axis] - 1) as f64 } else { 0.0 }
        }))
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = join_display(round_for_display(self.origin), ", ");
        write!(f, "{}, {}, origin ({origin}) in RAS", self.describe_size(), self.orientation())
    }
}
