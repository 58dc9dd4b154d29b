//! Selects the Winograd tile of a convolution, with a cost model that depends only on shapes.

use ndarray::Array2;

use super::transform::WinogradTransform;
use crate::{
    backend::cpu::simd::Isa,
    geometry::unravel_index,
    graph::{Conv, TensorShape},
};

/// The maximum positions per tile. Larger tiles have too much rounding error and exceed L2.
const MAX_POSITIONS: usize = 216;
/// The cost of transforming one value, in multiplications.
const TRANSFORM_COST: usize = 11;
/// The cost of storing and loading one weight, in multiplications.
const WEIGHT_COST: usize = 48;

/// The transform along each axis. A *position* is one element of the transformed tile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WinogradTile {
    /// `None` if depth is not transformed. A tile is then one output plane.
    pub depth: Option<WinogradTransform>,
    pub height: WinogradTransform,
    pub width: WinogradTransform,
    /// The number of kernel planes that the GEMM sums: the kernel depth if `depth` is `None`, or 1.
    pub summed_planes: usize,
}

impl WinogradTile {
    /// Returns every tile that can compute `conv`.
    pub fn candidates(conv: &Conv) -> Vec<WinogradTile> {
        let geometry = conv.geometry;
        let mut tiles = vec![];
        if geometry.transposed || geometry.dilation != [1; 3] || conv.groups > 1 {
            return tiles;
        }
        let axis_transforms = |axis: usize| {
            WinogradTransform::candidates(geometry.kernel[axis], geometry.stride[axis])
        };
        for depth in axis_transforms(0).map(Some).chain([None]) {
            let summed_planes = if depth.is_some() { 1 } else { geometry.kernel[0] };
            for height in axis_transforms(1) {
                tiles.extend(axis_transforms(2).map(|width| WinogradTile {
                    depth,
                    height,
                    width,
                    summed_planes,
                }));
            }
        }
        tiles.retain(|tile| tile.position_counts().iter().product::<usize>() <= MAX_POSITIONS);
        tiles
    }

    /// Returns the cheapest tile, or `None` unless it costs less than 85% of direct convolution.
    pub fn select_fastest(
        conv: &Conv,
        input: TensorShape,
        output: TensorShape,
        isa: Isa,
    ) -> Option<WinogradTile> {
        let [in_channels, out_channels] =
            [input, output].map(|shape| isa.pad_to_lanes(shape.channels));
        let matrix_len = input.channels * out_channels;
        let cost = |tile: &WinogradTile| {
            let [tiles, positions, weights] =
                [tile.tile_counts(output), tile.position_counts(), tile.weight_counts()]
                    .map(|counts| counts.iter().product::<usize>());
            let transform_cost = TRANSFORM_COST * (tile.summed_planes * in_channels + out_channels);
            tiles * positions * (tile.summed_planes * matrix_len + transform_cost)
                + WEIGHT_COST * weights * tile.summed_planes * matrix_len
        };
        let direct_cost =
            (output.voxel_count() + WEIGHT_COST) * conv.geometry.tap_count() * matrix_len;
        WinogradTile::candidates(conv)
            .into_iter()
            .min_by_key(cost)
            .filter(|tile| 20 * cost(tile) < 17 * direct_cost)
    }

    fn map_axes(&self, property: fn(WinogradTransform) -> usize) -> [usize; 3] {
        [self.depth.map_or(1, property), property(self.height), property(self.width)]
    }

    pub fn output_size(&self) -> [usize; 3] {
        self.map_axes(|transform| transform.output_count)
    }

    pub fn position_counts(&self) -> [usize; 3] {
        self.map_axes(WinogradTransform::position_count)
    }

    fn weight_counts(&self) -> [usize; 3] {
        self.map_axes(WinogradTransform::weight_count)
    }

    /// Returns the number of tiles along each axis that cover `output`.
    pub fn tile_counts(&self, output: TensorShape) -> [usize; 3] {
        [0, 1, 2].map(|axis| output.size[axis].div_ceil(self.output_size()[axis]))
    }

    /// Returns the row of [`Self::filter_transform`] for each position.
    pub fn weight_indices(&self) -> Vec<usize> {
        let positions = self.position_counts();
        let [_, height, width] = self.weight_counts();
        let weight_index = |position| {
            let [z, y, x] = unravel_index(position, positions);
            let plane = self.depth.map_or(0, |depth| depth.weight_index(z));
            (plane * height + self.height.weight_index(y)) * width + self.width.weight_index(x)
        };
        (0..positions.iter().product()).map(weight_index).collect()
    }

    /// Returns the filter transform matrix: one row per transformed weight, and one column per tap
    /// of the transformed axes.
    pub fn filter_transform(&self) -> Array2<f32> {
        let weights = self.weight_counts();
        let taps = self.map_axes(WinogradTransform::tap_count);
        let transforms = [self.depth, Some(self.height), Some(self.width)];
        Array2::from_shape_fn(
            [weights, taps].map(|counts| counts.iter().product()),
            |(weight, tap)| {
                let (weight, tap) = (unravel_index(weight, weights), unravel_index(tap, taps));
                let coefficient = |axis: usize| {
                    transforms[axis].map_or(1.0, |transform| {
                        transform.filter_coefficient(weight[axis], tap[axis])
                    })
                };
                (coefficient(0) * coefficient(1) * coefficient(2)) as f32
            },
        )
    }
}
