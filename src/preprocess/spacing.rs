//! The grid that MONAI's `Spacing` resamples a volume to.

use std::array;

use crate::geometry::{Affine, AxisOrder, Resampling, Vector, box_corners, dot, length};

/// MONAI treats two spacings (in mm) or affine matrices as equal if they differ by at most this.
const AFFINE_TOLERANCE: f64 = 1e-3;
/// The tolerance for positions, in voxels. It is smaller than the rounding error of an oblique
/// header, so that rounding selects between the two rules for the origin, as it does in MONAI.
const POSITION_TOLERANCE: f64 = 1e-8;

/// Returns the upper Cholesky factor of the Gram matrix of the columns of `to_world`. It expresses
/// those columns in an orthonormal basis whose first vector is parallel to the first column.
fn cholesky_factor(to_world: &Affine) -> [Vector; 3] {
    let mut upper = [[0.0; 3]; 3];
    for i in 0..3 {
        for j in i..3 {
            let partial_sum: f64 = (0..i).map(|k| upper[k][i] * upper[k][j]).sum();
            let remainder = dot(to_world.column(i), to_world.column(j)) - partial_sum;
            upper[i][j] = if i == j { remainder.sqrt() } else { remainder / upper[i][i] };
        }
    }
    upper
}

/// Computes the resampling to the spacing `targets`, as MONAI's `Spacing` does.
///
/// `to_world` and the result are in stored axis order, and `targets` are in the axis order `order`.
/// An axis without a target is the slice axis of a 2D model; its slices are not interpolated.
pub fn compute_spacing_grid(
    size: [usize; 3],
    to_world: &Affine,
    targets: [Option<f64>; 3],
    order: AxisOrder,
) -> Resampling {
    let view = Affine::from_axis_order(order, size);
    let view_size = order.permute(size);
    let to_world = to_world.compose(view);
    let spacing: Vector = array::from_fn(|axis| length(to_world.column(axis)));
    let upper = match targets.contains(&None) {
        true => Affine::diagonal(spacing, [0.0; 3]).rows,
        false => cholesky_factor(&to_world),
    };
    // The size is often a rounding tie. Only this order of operations breaks it as MONAI does.
    let row = |axis: usize| match targets[axis]
        .filter(|target| (target - spacing[axis]).abs() > AFFINE_TOLERANCE)
    {
        Some(target) => upper[axis].map(|mm| mm * (1.0 / target)),
        None => upper[axis].map(|mm| mm / spacing[axis]),
    };
    let mut to_output = Affine { rows: array::from_fn(row), offset: [0.0; 3] };

    let corners =
        box_corners([0; 3], view_size).map(|corner| to_output.apply(corner.map(|p| p as f64)));
    let reduce_corners = |select: fn(f64, f64) -> f64| {
        corners.iter().fold(corners[0], |a, b| array::from_fn(|i| select(a[i], b[i])))
    };
    let (low, high) = (reduce_corners(f64::min), reduce_corners(f64::max));
    let output_size: Vector =
        array::from_fn(|axis| (high[axis] - low[axis] + 1.0).round_ties_even());
    // If a corner of the input grid is minimal on all axes, the output grid starts there.
    // Otherwise the two grids have the same center.
    let min_corner = corners
        .iter()
        .find(|corner| (0..3).all(|axis| corner[axis] - low[axis] <= POSITION_TOLERANCE));
    let center = to_output.apply(view_size.map(|size| size as f64 / 2.0));
    to_output.offset = array::from_fn(|axis| {
        min_corner.map_or(output_size[axis] / 2.0 - center[axis], |corner| -corner[axis])
    });

    let to_source = to_output.inverse();
    let identity = Affine::identity();
    let get_coefficients =
        |affine: Affine| affine.rows.into_iter().chain([affine.offset]).flatten();
    let output_size = order.inverse().permute(output_size.map(|size| size as usize));
    if output_size == size
        && get_coefficients(to_source)
            .zip(get_coefficients(identity))
            .all(|(a, b)| (a - b).abs() <= AFFINE_TOLERANCE)
    {
        return Resampling::identity(size);
    }
    Resampling {
        size: output_size,
        source_size: size,
        to_source: view
            .compose(to_source)
            .compose(Affine::from_axis_order(order, output_size).inverse()),
    }
}

#[test]
fn size_rounding_ties_match_monai() {
    // From monai.data.utils.compute_shape_offset.
    for (size, spacing, target, expected) in
        [(512, 0.75, 1.5, 256), (100, 2.5, 3.0, 83), (109, 0.625, 3.0, 23)]
    {
        let to_world = Affine::diagonal([spacing; 3], [0.0; 3]);
        assert_eq!(
            compute_spacing_grid([size; 3], &to_world, [Some(target); 3], AxisOrder::IDENTITY).size,
            [expected; 3]
        );
    }
}
