//! Prepares the launches of the `Convolution` kernel in kernels/convolution.cuh.
//!
//! [`problem`] expresses any convolution as one matrix product, [`tile`] lists the ways to split it
//! into blocks, and [`constants`] packs the weights and tables for the selected tile.

mod constants;
mod problem;
mod tile;

use self::problem::ConvProblem;
pub use self::tile::{ConvTile, TileOptions, TileSelection, WARPGROUP_THREADS};
use super::launch::{
    DeviceMoments, DeviceOperand, Epilogue, KernelArg, KernelLaunch, integer_args,
};
use crate::{
    backend::{Precision, profile::LayerProfile},
    error::Result,
    graph::{Conv, TensorShape},
};

/// The maximum number of concatenated input tensors.
pub const MAX_SOURCES: usize = 4;
const MAX_TILE_PATCHES: usize = 8;

/// The tensors that a convolution reads and writes, with the operations that are fused into it.
pub struct ConvOperands {
    pub sources: Vec<DeviceOperand>,
    /// Its transform, which includes the bias, is applied before `epilogue`.
    pub output: DeviceOperand,
    pub epilogue: Epilogue,
    pub moments: Option<DeviceMoments>,
}

pub struct ConvLayer {
    conv: Conv,
    problem: ConvProblem,
    operands: ConvOperands,
    precision: Precision,
    /// The tiles that are worth timing, in ascending order of estimated time. Never empty.
    pub candidates: Vec<ConvTile>,
}

impl ConvLayer {
    pub fn new(conv: &Conv, operands: ConvOperands, options: &TileOptions) -> ConvLayer {
        let source_shapes: Vec<_> =
            operands.sources.iter().map(|source| source.tensor.shape).collect();
        let problem = ConvProblem::new(conv, &source_shapes, operands.output.tensor.shape);
        let candidates = tile::list_candidates(&problem, options);
        ConvLayer {
            conv: conv.clone(),
            problem,
            operands,
            precision: options.precision,
            candidates,
        }
    }

    /// Identifies everything that determines the fastest candidate.
    pub fn get_cache_key(&self) -> String {
        let ConvOperands { sources, epilogue, moments, .. } = &self.operands;
        let fused_operations = [
            sources.iter().any(DeviceOperand::is_transformed),
            epilogue.binary.is_some(),
            moments.is_some(),
        ];
        format!("{} {:?} {fused_operations:?} {:?}", self.precision, self.problem, self.candidates)
    }

    /// Returns the size of the constants of the candidate that has the most.
    pub fn max_constant_bytes(&self) -> usize {
        let get_size =
            |tile| constants::ConstantLayout::new(&self.problem, tile, self.precision).end;
        self.candidates.iter().map(get_size).max().unwrap_or(0)
    }

    /// Returns the start of the constants for `tile`: the tables, which determine addresses.
    pub fn encode_tables(&self, tile: &ConvTile) -> Vec<u8> {
        constants::encode_tables(&self.problem, tile, self.precision)
    }

    /// Writes the tables and the weights for `tile` to the start of `output`.
    pub fn write_constants(&self, tile: &ConvTile, output: &mut [u8]) -> Result<()> {
        constants::write_constants(&self.conv, &self.problem, tile, self.precision, output)
    }

    /// Creates the launch for `tile`, whose constants are at the device address `constants`.
    pub fn create_launch(&self, tile: &ConvTile, constants: u64) -> KernelLaunch {
        let ConvLayer { conv, problem, operands, precision, .. } = self;
        let ConvOperands { sources, output, epilogue, moments } = operands;
        let layout = constants::ConstantLayout::new(problem, tile, *precision);
        let staging = tile.compute_staging(problem);
        let tile_counts = tile.count_tiles(problem);
        let column_block_count = tile.count_column_blocks(problem);

        let mut args: Vec<_> = sources.iter().flat_map(|operand| operand.to_args()).collect();
        args.resize(args.len() / sources.len() * MAX_SOURCES, KernelArg::Null);
        args.extend(output.to_args());
        args.extend(epilogue.to_args(output));
        args.extend(DeviceMoments::to_args(*moments));
        args.extend(
            [layout.weights, 0, layout.first_planes]
                .map(|offset| KernelArg::Bits(constants + offset as u64)),
        );
        let per_axis_fields = [
            problem.input_size,
            problem.output_size,
            problem.stride,
            problem.pad.map(isize::cast_unsigned),
            problem.upscale,
            tile.size(),
            tile_counts,
        ];
        args.extend(per_axis_fields.into_iter().flat_map(integer_args));
        args.extend(integer_args([column_block_count]));
        args.extend(integer_args(tile.count_tap_boxes(problem)));
        args.extend(integer_args::<3>(std::array::from_fn(|axis| {
            tile.tap_box[axis] * problem.dilation[axis]
        })));
        args.extend(integer_args([
            tile.stages_per_box,
            tile.plane_count.ilog2() as usize,
            staging.voxel_count(),
            staging.plane_stride,
            tile.buffer_count,
        ]));
        args.extend(integer_args(tile.row_step()));
        let patches_end = args.len() + 4 * MAX_TILE_PATCHES;
        for position @ [z, y, x] in tile.iter_patch_positions() {
            args.extend(integer_args([z, y, x, staging.offset_of(position)]));
        }
        args.resize(patches_end, KernelArg::Null);
        let offsets: Vec<_> = staging.list_units().iter().map(|unit| unit.offset).collect();
        args.extend(encode_product_layout(staging.offset_of(tile.row_step()), &offsets));

        let input = TensorShape {
            channels: problem.source_channels.iter().sum(),
            ..sources[0].tensor.shape
        };
        let tensors = sources.iter().chain([output]).chain(epilogue.other());
        let profile = LayerProfile {
            bytes: tensors.map(|operand| operand.tensor.byte_count).sum::<usize>()
                + conv.weight.elem_count() * precision.element_bytes(),
            ..LayerProfile::for_conv(&conv.geometry, conv.groups, input, output.tensor.shape)
        };
        KernelLaunch {
            kernel: format!("Convolution{}x{}", tile.shape.columns, tile.shape.patches),
            profile,
            block: [tile.warpgroup_count * WARPGROUP_THREADS, 1],
            grid: [tile_counts.iter().product::<usize>() * column_block_count, 1],
            shared_bytes: tile.count_shared_bytes(staging.plane_stride, *precision),
            args,
        }
    }

    /// Returns the arguments that refer to the layer's buffers.
    pub fn list_buffer_args(&self) -> Vec<KernelArg> {
        let ConvOperands { sources, output, epilogue, moments } = &self.operands;
        let operands = sources.iter().chain([output]).chain(epilogue.other());
        operands
            .flat_map(|operand| operand.to_args())
            .chain(DeviceMoments::to_args(*moments))
            .collect()
    }
}

/// Returns the fields of `ProductLayout` in kernels/product.cuh. `offsets` locate the packs of a
/// voxel in ascending order. If their count is odd, the last step reads its pack twice.
pub fn encode_product_layout(row_pitch: usize, offsets: &[usize]) -> Vec<KernelArg> {
    let steps = offsets.chunks(2).map(|pair| pair[0] | (pair[pair.len() - 1] - pair[0]) << 16);
    let mut args = integer_args([row_pitch, steps.len()]).to_vec();
    args.extend(steps.map(|step| KernelArg::Bits(step as u64)));
    args.resize(2 + tile::MAX_STEPS, KernelArg::Null);
    args
}
