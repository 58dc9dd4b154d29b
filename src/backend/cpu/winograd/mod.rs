//! Winograd convolution, which needs as few as one eighth of the multiplications of the direct method.
//!
//! Each task processes one block of tiles within the CPU caches: the input transform, one GEMM for
//! each position of the transformed tile, and the output transform.

pub mod tile;
pub mod transform;

use std::ops::Range;

use ndarray::{Array2, ArrayViewMut2, Axis, linalg::general_mat_mul};
use pulp::Simd;
use rayon::prelude::*;

use self::{tile::WinogradTile, transform::StridedRows};
use super::{
    gemm::{Gemm, PackedWeights, RowOffsets, TILE_ROWS},
    kernel::{CpuKernel, balanced_chunk_size, split_output_channels},
    memory::{RowPtr, TensorLayout, padded_row_stride},
    prefetch::Prefetcher,
    reader::OperandReader,
    simd::Isa,
    writer::OutputWriter,
};
use crate::{
    error::Result,
    geometry::unravel_index,
    graph::{Conv, ConvGeometry, TensorShape},
    system::aligned_buffer::AlignedBuffer,
};

/// With fewer tiles per block, loading the weights takes longer than multiplying by them.
const MIN_BLOCK_TILES: usize = 12;
/// The target number of transformed values in a block, which fits the L2 of any recent CPU. Halving
/// or doubling this constant or the next one has little effect on speed.
const TARGET_BLOCK_LEN: usize = 96 << 10;
/// The target number of values in one input row of a [`TileRun`].
const TARGET_RUN_ROW_LEN: usize = 2048;

/// A range of output channels, with one packed matrix for each transformed weight.
struct WinogradChannelSlice {
    channels: Range<usize>,
    gemm: Gemm,
    weights: AlignedBuffer,
}

/// Adjacent tiles along the x axis.
#[derive(Clone, Copy)]
struct TileRun {
    /// The index of the first tile within the block.
    first_tile: usize,
    /// The position of the first output voxel.
    output_start: [usize; 3],
    tile_count: usize,
}

pub struct WinogradConv {
    tile: WinogradTile,
    geometry: ConvGeometry,
    output_shape: TensorShape,
    tile_counts: [usize; 3],
    tiles_per_block: usize,
    max_run_tiles: usize,
    /// The layout of the buffer for the inputs of one run.
    patch_layout: TensorLayout,
    /// The distance between tiles of the same position, in the GEMM's input and output.
    tile_strides: RowOffsets,
    /// The length of a *slot*: the scratch range that stores one position for all tiles of a block.
    position_stride: usize,
    tile_offsets: Vec<RowOffsets>,
    /// The index of the weight matrix of each position.
    weight_indices: Vec<usize>,
    slices: Vec<WinogradChannelSlice>,
}

impl WinogradConv {
    pub fn new(
        conv: &Conv,
        tile: WinogradTile,
        input: TensorShape,
        output: TensorShape,
        isa: Isa,
    ) -> Result<WinogradConv> {
        let channels = input.channels;
        let tile_counts = tile.tile_counts(output);
        let weight_indices = tile.weight_indices();
        let tile_count: usize = tile_counts.iter().product();
        let gemm_depth = tile.summed_planes * isa.pad_to_lanes(channels);
        // A block should fit in L2, but needs enough tiles to amortize streaming the weights.
        let tiles_in_cache = TARGET_BLOCK_LEN
            / (weight_indices.len() * gemm_depth.max(isa.pad_to_lanes(output.channels)));
        let has_large_weights = weight_indices.len() * gemm_depth * output.channels > 1 << 20;
        let min_tiles = if has_large_weights { 3 * MIN_BLOCK_TILES } else { MIN_BLOCK_TILES };
        let tiles_per_block = balanced_chunk_size(
            tile_count,
            tiles_in_cache.clamp(min_tiles, 96) / TILE_ROWS * TILE_ROWS,
            2,
        );
        let max_channels = isa.pad_to_lanes(channels.max(output.channels));
        let max_run_tiles = (TARGET_RUN_ROW_LEN / (tile.width.input_step() * max_channels))
            .clamp(1, tile_counts[2]);
        let ranges =
            split_output_channels(output.channels, tile_count.div_ceil(tiles_per_block), 96, isa);
        let tile_strides =
            RowOffsets { input: gemm_depth, output: isa.pad_to_lanes(ranges[0].len()) };
        let weights = conv.weight.flatten_all()?.to_vec1()?;
        let filter_transform = tile.filter_transform();
        let slice = |range| {
            WinogradChannelSlice::new(
                &weights,
                &filter_transform,
                tile.summed_planes,
                channels,
                range,
                isa,
            )
        };
        let [planes, height, width] = tile.position_counts();
        let size = [
            planes * tile.summed_planes,
            height,
            width + (max_run_tiles - 1) * tile.width.input_step(),
        ];
        Ok(WinogradConv {
            tile,
            geometry: conv.geometry,
            output_shape: output,
            tile_counts,
            tiles_per_block,
            max_run_tiles,
            patch_layout: TensorLayout::new(TensorShape { channels, size }, channels),
            tile_strides,
            position_stride: padded_row_stride(
                tiles_per_block * tile_strides.input.max(tile_strides.output),
            ),
            tile_offsets: (0..tiles_per_block)
                .map(|t| RowOffsets {
                    input: t * tile_strides.input,
                    output: t * tile_strides.output,
                })
                .collect(),
            weight_indices,
            slices: ranges.into_iter().map(slice).collect::<Result<_>>()?,
        })
    }

    /// Returns the floating-point operations of the GEMMs, excluding the transforms.
    pub fn flops(&self) -> f64 {
        let matrix =
            self.tile.summed_planes * self.patch_layout.shape.channels * self.output_shape.channels;
        2.0 * (self.weight_indices.len() * matrix) as f64
            * self.tile_counts.iter().product::<usize>() as f64
    }

    /// Splits block `block` into runs. Returns no runs if `block` is beyond the last block.
    fn split_block(&self, block: usize) -> Vec<TileRun> {
        let first = block * self.tiles_per_block;
        let end = (first + self.tiles_per_block).min(self.tile_counts.iter().product());
        let mut runs = vec![];
        let mut next = first;
        while next < end {
            let tile = unravel_index(next, self.tile_counts);
            let tile_count = balanced_chunk_size(
                (end - next).min(self.tile_counts[2] - tile[2]),
                self.max_run_tiles,
                1,
            );
            let output_start = [0, 1, 2].map(|axis| tile[axis] * self.tile.output_size()[axis]);
            runs.push(TileRun { first_tile: next - first, output_start, tile_count });
            next += tile_count;
        }
        runs
    }

    /// Returns the position of the first input voxel of `run`, and the length of its input rows.
    fn input_region(&self, run: TileRun) -> ([isize; 3], usize) {
        let ConvGeometry { stride, pad, .. } = self.geometry;
        let x_transform = self.tile.width;
        let start =
            |axis: usize| (run.output_start[axis] * stride[axis]) as isize - pad[axis] as isize;
        (
            [0, 1, 2].map(start),
            x_transform.position_count() + (run.tile_count - 1) * x_transform.input_step(),
        )
    }

    /// Returns the output size of `run`, clipped to the bounds of the output tensor.
    fn clipped_output_size(&self, run: TileRun) -> [usize; 3] {
        let unclipped = |axis: usize| self.tile.output_size()[axis] * [1, 1, run.tile_count][axis];
        [0, 1, 2]
            .map(|axis| unclipped(axis).min(self.output_shape.size[axis] - run.output_start[axis]))
    }

    /// Applies the input transform to `run`. Adjacent tiles share input columns, so z and y are
    /// transformed once for the entire run, and x is transformed last.
    ///
    /// # Safety
    /// `patch` is valid for `patch_layout`, and `to` for the tiles of `run` at every position.
    #[inline(always)]
    unsafe fn transform_inputs<S: Simd>(
        &self,
        simd: S,
        input: &OperandReader,
        run: TileRun,
        patch: *mut f32,
        to: *mut f32,
    ) {
        let WinogradTile {
            depth: z_transform,
            height: y_transform,
            width: x_transform,
            summed_planes,
        } = self.tile;
        let [plane_stride, row_stride, voxel_stride] = self.patch_layout.strides;
        let [planes, height, _] = self.patch_layout.shape.size;
        let ([z0, y0, x0], width) = self.input_region(run);
        let target_row_stride = x_transform.position_count() * self.position_stride;
        let target_plane_stride = if z_transform.is_some() {
            height * target_row_stride
        } else {
            self.tile_strides.input / summed_planes
        };
        // SAFETY: guaranteed by the caller. Each row of the patch has one vector of padding.
        unsafe {
            for y in 0..height {
                for z in 0..planes {
                    let start = [z0 + z as isize, y0 + y as isize, x0];
                    let next = if z + 1 < planes {
                        [start[0] + 1, start[1], x0]
                    } else {
                        [z0, start[1] + 1, x0]
                    };
                    input.prefetch_row(next, width);
                    input.read_row(
                        simd,
                        start,
                        width,
                        RowPtr::new(patch.add(z * plane_stride + y * row_stride), voxel_stride),
                        0.0,
                    );
                }
                if let Some(z_transform) = z_transform {
                    let rows = StridedRows {
                        data: patch.add(y * row_stride),
                        row_stride: plane_stride,
                        item_stride: 0,
                    };
                    z_transform.transform_input(simd, 1, width * voxel_stride, rows, rows);
                }
            }
            for z in 0..planes {
                let rows =
                    StridedRows { data: patch.add(z * plane_stride), row_stride, item_stride: 0 };
                y_transform.transform_input(simd, 1, width * voxel_stride, rows, rows);
                for y in 0..height {
                    let from = StridedRows {
                        data: rows.data.add(y * row_stride),
                        row_stride: voxel_stride,
                        item_stride: x_transform.input_step() * voxel_stride,
                    };
                    let to = StridedRows {
                        data: to.add(z * target_plane_stride + y * target_row_stride),
                        row_stride: self.position_stride,
                        item_stride: self.tile_strides.input,
                    };
                    x_transform.transform_input(simd, run.tile_count, voxel_stride, from, to);
                }
            }
        }
    }

    /// Applies the output transform to `run`, and writes the voxels that are inside the output.
    ///
    /// # Safety
    /// `from` is valid for the tiles of `run` at every position, and `row_buffer` for one row of
    /// their outputs. No other task writes these tiles and channels.
    #[inline(always)]
    unsafe fn transform_outputs<S: Simd>(
        &self,
        simd: S,
        from: *mut f32,
        run: TileRun,
        row_buffer: *mut f32,
        output: &mut OutputWriter,
        channels: &Range<usize>,
    ) {
        let WinogradTile { depth: z_transform, height: y_transform, width: x_transform, .. } =
            self.tile;
        let slot_len = self.position_stride;
        let voxel_stride = self.tile_strides.output;
        let [_, height, width] = self.tile.position_counts();
        let size = self.clipped_output_size(run);
        let [z0, y0, x0] = run.output_start;
        // SAFETY: guaranteed by the caller.
        unsafe {
            if let Some(z_transform) = z_transform {
                let rows = StridedRows {
                    data: from,
                    row_stride: height * width * slot_len,
                    item_stride: slot_len,
                };
                z_transform.transform_output(
                    simd,
                    height * width,
                    run.tile_count * voxel_stride,
                    rows,
                    rows,
                );
            }
            for z in 0..size[0] {
                let rows = StridedRows {
                    data: from.add(z * height * width * slot_len),
                    row_stride: width * slot_len,
                    item_stride: slot_len,
                };
                y_transform.transform_output(
                    simd,
                    width,
                    run.tile_count * voxel_stride,
                    rows,
                    rows,
                );
                for y in 0..size[1] {
                    let to = StridedRows {
                        data: row_buffer,
                        row_stride: voxel_stride,
                        item_stride: x_transform.output_count * voxel_stride,
                    };
                    x_transform.transform_output(
                        simd,
                        run.tile_count,
                        voxel_stride,
                        StridedRows {
                            data: rows.data.add(y * rows.row_stride),
                            row_stride: slot_len,
                            item_stride: voxel_stride,
                        },
                        to,
                    );
                    output.write_row(
                        simd,
                        [z0 + z, y0 + y, x0],
                        size[2],
                        channels,
                        RowPtr::new(row_buffer, voxel_stride),
                    );
                }
            }
        }
    }

    /// Queues the outputs of `runs` and the inputs of the block after `block` for prefetching.
    fn create_prefetcher(
        &self,
        runs: &[TileRun],
        block: usize,
        input: &OperandReader,
        output: &OutputWriter,
    ) -> Prefetcher {
        let mut prefetcher = Prefetcher::default();
        let [planes, height, _] = self.patch_layout.shape.size;
        // Channels are sliced only for small feature maps, which need no prefetching.
        if self.slices.len() == 1 {
            for &run in runs {
                output.epilogue.queue_prefetch(
                    run.output_start,
                    self.clipped_output_size(run),
                    &mut prefetcher,
                );
            }
            for run in self.split_block(block + 1) {
                let ([z, y, x], width) = self.input_region(run);
                for row in 0..planes * height {
                    let start = [z + (row % planes) as isize, y + (row / planes) as isize, x];
                    input.for_each_span(start, width, |from, len| prefetcher.queue_span(from, len));
                }
            }
        }
        prefetcher
    }
}

impl CpuKernel for WinogradConv {
    fn task_count(&self) -> usize {
        self.tile_counts.iter().product::<usize>().div_ceil(self.tiles_per_block)
            * self.slices.len()
    }

    fn scratch_len(&self) -> usize {
        let row_buffer_len =
            self.tile.width.output_count * self.max_run_tiles * self.tile_strides.output;
        (self.weight_indices.len() + 1) * self.position_stride
            + self.patch_layout.len().max(row_buffer_len)
    }

    #[inline(always)]
    unsafe fn run_task<S: Simd>(
        &self,
        simd: S,
        task: usize,
        inputs: &[OperandReader],
        output: &mut OutputWriter,
        scratch: *mut f32,
    ) {
        let input = &inputs[0];
        let block = task / self.slices.len();
        let WinogradChannelSlice { channels, gemm, weights } =
            &self.slices[task % self.slices.len()];
        let runs = self.split_block(block);
        let rows = &self.tile_offsets[..runs.iter().map(|run| run.tile_count).sum()];
        let mut prefetcher = self.create_prefetcher(&runs, block, input, output);
        let matrix = |position: usize| {
            weights
                .as_ptr()
                .wrapping_add(self.weight_indices.get(position).unwrap_or(&0) * gemm.weights_len())
        };
        // SAFETY: `scratch` contains one slot per position and one extra slot, followed by a buffer
        // for a patch or an output row. A slot is long enough for a block at either tile stride.
        unsafe {
            // Each GEMM writes to the slot before its input. The previous GEMM has just consumed
            // that slot, so it is still in the cache.
            let products = scratch;
            let inputs = scratch.add(self.position_stride);
            let buffer = inputs.add(self.weight_indices.len() * self.position_stride);
            for &run in &runs {
                self.transform_inputs(
                    simd,
                    input,
                    run,
                    buffer,
                    inputs.add(run.first_tile * self.tile_strides.input),
                );
            }
            for position in 0..self.weight_indices.len() {
                let offset = position * self.position_stride;
                let weights =
                    PackedWeights { current: matrix(position), next: matrix(position + 1) };
                gemm.multiply(
                    simd,
                    rows,
                    inputs.add(offset),
                    products.add(offset),
                    weights,
                    &mut prefetcher,
                );
            }
            for &run in &runs {
                let from = products.add(run.first_tile * self.tile_strides.output);
                self.transform_outputs(simd, from, run, buffer, output, channels);
            }
        }
    }
}

impl WinogradChannelSlice {
    /// Transforms and packs the `weights` of the output channels `channels`. `filter_transform` is
    /// the result of [`WinogradTile::filter_transform`].
    fn new(
        weights: &[f32],
        filter_transform: &Array2<f32>,
        summed_planes: usize,
        in_channels: usize,
        channels: Range<usize>,
        isa: Isa,
    ) -> Result<WinogradChannelSlice> {
        let starts = (0..summed_planes).map(|plane| plane * isa.pad_to_lanes(in_channels));
        let gemm = Gemm::new(starts.map(|start| start..start + in_channels), channels.len(), isa);
        let (matrix_count, taps) = filter_transform.dim();
        let len = gemm.weights_len();
        let mut kernels = vec![None; len];
        gemm.pack_weights(&mut kernels, channels.len(), |k, column| {
            Some(
                &weights[(((channels.start + column) * in_channels + k % in_channels)
                    * summed_planes
                    + k / in_channels)
                    * taps..][..taps],
            )
        });
        let mut weights = AlignedBuffer::zeroed(matrix_count * len)?;
        let mut by_matrix = ArrayViewMut2::from_shape((matrix_count, len), &mut weights)
            .expect("the buffer was allocated for this shape");
        let columns = by_matrix.axis_chunks_iter_mut(Axis(1), 1024).into_par_iter();
        columns.zip(kernels.par_chunks(1024)).for_each(|(mut to, kernels)| {
            let mut from = Array2::zeros((kernels.len(), taps));
            let rows =
                from.as_slice_mut().expect("a new array is contiguous").chunks_exact_mut(taps);
            for (row, kernel) in rows.zip(kernels) {
                if let Some(kernel) = kernel {
                    row.copy_from_slice(kernel);
                }
            }
            general_mat_mul(1.0, filter_transform, &from.t(), 0.0, &mut to);
        });
        Ok(WinogradChannelSlice { channels, gemm, weights })
    }
}
