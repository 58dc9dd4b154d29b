//! Packs a convolution's tables and weights in the order in which its kernel reads them.

use std::array;

use rayon::prelude::*;

use super::{problem::ConvProblem, tile::ConvTile};
use crate::{
    backend::{
        Precision,
        cuda::launch::{BUFFER_ALIGNMENT, PACK_SIZE},
    },
    error::Result,
    geometry::unravel_index,
    graph::Conv,
};

/// The byte offsets of a layer's constants. The staged positions are at offset 0.
pub struct ConstantLayout {
    pub first_planes: usize,
    pub weights: usize,
    pub end: usize,
}

impl ConstantLayout {
    pub fn new(problem: &ConvProblem, tile: &ConvTile, precision: Precision) -> ConstantLayout {
        let block_count = tile.count_column_blocks(problem);
        let first_planes = tile.compute_staging(problem).voxel_count() * size_of::<[u32; 4]>();
        let weights =
            (first_planes + block_count * size_of::<u32>()).next_multiple_of(BUFFER_ALIGNMENT);
        let weight_count = block_count * tile.count_stages(problem) * tile.stage_weight_count();
        let end = weights + weight_count * PACK_SIZE * precision.element_bytes();
        ConstantLayout { first_planes, weights, end }
    }
}

/// Returns the constants up to the weights.
pub fn encode_tables(problem: &ConvProblem, tile: &ConvTile, precision: Precision) -> Vec<u8> {
    let positions =
        tile.list_staged_positions(problem).into_iter().flat_map(|[z, y, x]| [z, y, x, 0]);
    let first_planes = problem.iter_plane_ranges(tile.shape.columns).map(|planes| planes.start);
    let mut bytes: Vec<u8> =
        positions.chain(first_planes).flat_map(|value| (value as u32).to_le_bytes()).collect();
    bytes.resize(ConstantLayout::new(problem, tile, precision).weights, 0);
    bytes
}

/// Returns the column that the product computes at `index`. In a tile of 8 columns, a lane holds
/// two; the permutation makes all those of a lane consecutive, up to a pack.
fn permute_column(index: usize, block_columns: usize) -> usize {
    let lane_columns = (block_columns / 4).min(PACK_SIZE);
    let within = index % (4 * lane_columns);
    index - within + within % 8 / 2 * lane_columns + within / 8 * 2 + within % 2
}

pub fn write_constants(
    conv: &Conv,
    problem: &ConvProblem,
    tile: &ConvTile,
    precision: Precision,
    output: &mut [u8],
) -> Result<()> {
    let layout = ConstantLayout::new(problem, tile, precision);
    output[..layout.weights].copy_from_slice(&encode_tables(problem, tile, precision));
    let weights = conv.weight.flatten_all()?.to_vec1::<f32>()?;
    let (_, group_inputs, tap_count) = conv.weight.dims3()?;
    let units = tile.compute_staging(problem).list_units();
    let block_columns = tile.shape.columns;
    let first_planes: Vec<_> =
        problem.iter_plane_ranges(block_columns).map(|planes| planes.start).collect();
    let stage_count = tile.count_stages(problem);
    let stage_len = tile.stage_weight_count() * PACK_SIZE;

    let stages =
        output[layout.weights..layout.end].par_chunks_mut(stage_len * precision.element_bytes());
    stages.enumerate().for_each(|(index, output)| {
        let (block, stage) = (index / stage_count, index % stage_count);
        let tap_box = unravel_index(stage / tile.stages_per_box, tile.count_tap_boxes(problem));
        let first_plane = first_planes[block] + stage % tile.stages_per_box * tile.plane_count;
        let unit_channels: Vec<_> =
            units.iter().map(|unit| problem.get_plane_channels(first_plane + unit.plane)).collect();
        let mut values = vec![0.0; stage_len];
        // The original tap of each unit, for `previous_phase`.
        let mut previous_phase = None;
        let mut taps = vec![];
        for position in 0..block_columns {
            let column_index = block * block_columns + permute_column(position, block_columns);
            let Some(column) = problem.get_column(column_index) else { continue };
            if previous_phase.replace(column.phase) != Some(column.phase) {
                let get_tap = |tap: [usize; 3]| {
                    array::from_fn(|axis| tap_box[axis] * tile.tap_box[axis] + tap[axis])
                };
                taps = units
                    .iter()
                    .map(|unit| problem.find_original_tap(column.phase, get_tap(unit.tap)))
                    .collect();
            }
            let group = problem.get_group_channels(column.channel);
            let row = &weights[column.channel * group_inputs * tap_count..];
            for (unit_index, (tap, channels)) in taps.iter().zip(&unit_channels).enumerate() {
                let Some(tap) = tap else { continue };
                let pack = &mut values[(unit_index * block_columns + position) * PACK_SIZE..];
                for channel in channels.start.max(group.start)..channels.end.min(group.end) {
                    pack[channel - channels.start] = row[(channel - group.start) * tap_count + tap];
                }
            }
        }
        precision.encode(&values, output);
    });
    Ok(())
}
