//! The ways to split a convolution into blocks, their shared-memory layout and their estimated time.
//!
//! A *patch* is 8 rows of 8 output positions. A *plane* is one pack of input channels. A *stage* is
//! what a block holds in shared memory at a time: some planes of the input voxels that a box of
//! kernel taps reads, and the weights for them.

use std::array;

use super::problem::ConvProblem;
use crate::{
    backend::{
        Precision,
        cuda::{driver::DeviceLimits, launch::PACK_SIZE},
    },
    geometry::unravel_index,
};

pub const WARPGROUP_THREADS: usize = 128;
pub const MAX_STEPS: usize = 64;
const PATCH_SIDE: usize = 8;
/// A thread records which of its staged voxels lie inside the input in a 64-bit mask.
const MAX_VOXELS_PER_THREAD: usize = 64;
/// At 128 registers per thread, this many threads fit on a multiprocessor.
const RESIDENT_THREADS: usize = 512;
/// The number of tiles to time for each kernel shape and warpgroup count.
const CANDIDATES_PER_KERNEL: usize = 3;
/// A tile whose estimated time exceeds the best estimate by this factor is not timed.
const MAX_COST_RATIO: f64 = 2.0;

/// The template arguments of a `Convolution` kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelShape {
    pub columns: usize,
    /// The number of patches of each warpgroup.
    pub patches: usize,
}

/// Returns the shapes that kernels/kernels.cu instantiates.
fn list_kernel_shapes(precision: Precision) -> Vec<KernelShape> {
    let shapes = [[16, 4], [32, 1], [32, 4], [64, 2], [32, 2], [64, 1], [128, 1]];
    let count = if precision == Precision::F32 { 4 } else { shapes.len() };
    shapes[..count].iter().map(|&[columns, patches]| KernelShape { columns, patches }).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvTile {
    pub shape: KernelShape,
    pub warpgroup_count: usize,
    /// The axis along which the rows of a patch follow each other. A row always runs along x.
    row_axis: usize,
    /// The number of patches along each axis of the tile.
    patch_counts: [usize; 3],
    /// The number of taps of a stage along each axis, which divides the kernel size.
    pub tap_box: [usize; 3],
    /// The number of planes of a stage, which is a power of two.
    pub plane_count: usize,
    pub stages_per_box: usize,
    pub buffer_count: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum TileSelection {
    /// Lists the tiles with the lowest estimated times.
    Fastest,
    /// Lists one random tile. Consecutive seeds cycle through the kernel shapes.
    Seeded(usize),
}

#[derive(Clone, Copy)]
pub struct TileOptions {
    pub precision: Precision,
    pub limits: DeviceLimits,
    /// The number of samples of a launch, if there is enough memory.
    pub sample_count: usize,
    pub selection: TileSelection,
}

/// The input positions that a stage holds along one axis. They are ordered so that each tap reads
/// consecutive indices for consecutive output positions, whatever the stride and dilation.
struct StagedAxis {
    /// The index that each tap reads for the tile's first position.
    tap_starts: Vec<usize>,
    len: usize,
}

impl StagedAxis {
    fn new(tile_len: usize, tap_count: usize, stride: usize, dilation: usize) -> StagedAxis {
        let mut taps: Vec<_> = (0..tap_count).collect();
        taps.sort_by_key(|tap| tap * dilation % stride);
        let mut tap_starts = vec![0; tap_count];
        for &[previous, tap] in taps.array_windows() {
            // Taps whose distance is a multiple of the stride share some of their positions.
            let distance = tap.abs_diff(previous) * dilation;
            let shift = if distance.is_multiple_of(stride) { distance / stride } else { tile_len };
            tap_starts[tap] = tap_starts[previous] + shift.min(tile_len);
        }
        StagedAxis { len: tap_starts[taps[tap_count - 1]] + tile_len, tap_starts }
    }
}

/// The layout of a stage's input voxels in shared memory. All offsets count packs.
pub struct Staging {
    axes: [StagedAxis; 3],
    plane_count: usize,
    pub plane_stride: usize,
}

/// One pack of the inner dimension of a stage's product.
pub struct Unit {
    pub plane: usize,
    pub tap: [usize; 3],
    pub offset: usize,
}

/// Returns a stride with which eight consecutive threads write to different banks.
fn pad_plane(voxel_count: usize, plane_count: usize) -> usize {
    let remainder = (8 / plane_count).max(1) % 8;
    voxel_count + (8 + remainder - voxel_count % 8) % 8
}

impl Staging {
    fn size(&self) -> [usize; 3] {
        self.axes.each_ref().map(|axis| axis.len)
    }

    pub fn voxel_count(&self) -> usize {
        self.size().iter().product()
    }

    pub fn offset_of(&self, [z, y, x]: [usize; 3]) -> usize {
        (z * self.axes[1].len + y) * self.axes[2].len + x
    }

    /// Returns the units in ascending order of offset.
    pub fn list_units(&self) -> Vec<Unit> {
        let tap_box = self.axes.each_ref().map(|axis| axis.tap_starts.len());
        let create_unit = |index: usize| {
            let plane = index % self.plane_count;
            let tap = unravel_index(index / self.plane_count, tap_box);
            let start = array::from_fn(|axis| self.axes[axis].tap_starts[tap[axis]]);
            Unit { plane, tap, offset: plane * self.plane_stride + self.offset_of(start) }
        };
        let unit_count = self.plane_count * tap_box.iter().product::<usize>();
        let mut units: Vec<_> = (0..unit_count).map(create_unit).collect();
        units.sort_by_key(|unit| unit.offset);
        units
    }
}

impl ConvTile {
    pub fn row_step(&self) -> [usize; 3] {
        let mut step = [0; 3];
        step[self.row_axis] = if self.row_axis == 2 { PATCH_SIDE } else { 1 };
        step
    }

    fn patch_size(&self) -> [usize; 3] {
        let mut size = [1, 1, PATCH_SIDE];
        size[self.row_axis] *= PATCH_SIDE;
        size
    }

    pub fn size(&self) -> [usize; 3] {
        array::from_fn(|axis| self.patch_counts[axis] * self.patch_size()[axis])
    }

    fn patch_count(&self) -> usize {
        self.shape.patches * self.warpgroup_count
    }

    pub fn iter_patch_positions(&self) -> impl Iterator<Item = [usize; 3]> {
        (0..self.patch_count()).map(|index| {
            let patch = unravel_index(index, self.patch_counts);
            array::from_fn(|axis| patch[axis] * self.patch_size()[axis])
        })
    }

    pub fn count_tiles(&self, problem: &ConvProblem) -> [usize; 3] {
        array::from_fn(|axis| problem.grid_size()[axis].div_ceil(self.size()[axis]))
    }

    pub fn count_column_blocks(&self, problem: &ConvProblem) -> usize {
        problem.column_count().div_ceil(self.shape.columns)
    }

    pub fn count_tap_boxes(&self, problem: &ConvProblem) -> [usize; 3] {
        array::from_fn(|axis| problem.kernel[axis] / self.tap_box[axis])
    }

    pub fn count_stages(&self, problem: &ConvProblem) -> usize {
        self.count_tap_boxes(problem).iter().product::<usize>() * self.stages_per_box
    }

    fn step_count(&self) -> usize {
        (self.tap_box.iter().product::<usize>() * self.plane_count).div_ceil(2)
    }

    /// Returns the number of packs of weights in a stage.
    pub fn stage_weight_count(&self) -> usize {
        2 * self.step_count() * self.shape.columns
    }

    pub fn compute_staging(&self, problem: &ConvProblem) -> Staging {
        let ConvProblem { stride, dilation, .. } = problem;
        let axes = array::from_fn(|axis| {
            StagedAxis::new(self.size()[axis], self.tap_box[axis], stride[axis], dilation[axis])
        });
        let voxel_count = axes.iter().map(|axis| axis.len).product();
        let plane_count = self.plane_count;
        Staging { axes, plane_count, plane_stride: pad_plane(voxel_count, plane_count) }
    }

    /// Returns the input position of each staged voxel, relative to the tile's first tap.
    pub fn list_staged_positions(&self, problem: &ConvProblem) -> Vec<[usize; 3]> {
        let staging = self.compute_staging(problem);
        let positions: [_; 3] = array::from_fn(|axis| {
            let mut positions = vec![0; staging.axes[axis].len];
            for (tap, &start) in staging.axes[axis].tap_starts.iter().enumerate() {
                for index in 0..self.size()[axis] {
                    positions[start + index] =
                        index * problem.stride[axis] + tap * problem.dilation[axis];
                }
            }
            positions
        });
        let indices = (0..staging.voxel_count()).map(|index| unravel_index(index, staging.size()));
        indices.map(|index| array::from_fn(|axis| positions[axis][index[axis]])).collect()
    }

    pub fn count_shared_bytes(&self, plane_stride: usize, precision: Precision) -> usize {
        let voxel_packs = (self.plane_count * plane_stride).next_multiple_of(8);
        self.buffer_count
            * (self.stage_weight_count() + voxel_packs)
            * PACK_SIZE
            * precision.element_bytes()
    }

    /// Estimates the clock cycles of a launch, or returns `None` if the tile exceeds a limit. The
    /// constants describe an H200; they only have to keep the fastest tile among the candidates.
    fn estimate_cycles(
        &self,
        problem: &ConvProblem,
        staged_voxel_count: usize,
        options: &TileOptions,
    ) -> Option<f64> {
        const COPIED_BYTES_PER_CYCLE: f64 = 40.0;
        const MEMORY_LATENCY: f64 = 1500.0;
        /// The cycles in which a thread stages one pack, and in which it stores one.
        const PACK_CYCLES: f64 = 150.0;
        let TileOptions { precision, limits, sample_count, .. } = *options;
        let thread_count = self.warpgroup_count * WARPGROUP_THREADS;
        let voxel_packs = staged_voxel_count * self.plane_count;
        let shared_bytes =
            self.count_shared_bytes(pad_plane(staged_voxel_count, self.plane_count), precision);
        if self.step_count() > MAX_STEPS
            || voxel_packs > MAX_VOXELS_PER_THREAD * thread_count
            || shared_bytes > limits.block_shared_bytes
        {
            return None;
        }
        let columns = self.shape.columns;
        let patch_step_cycles = match precision {
            Precision::F32 => 12 * columns,
            _ => (columns / 2).max(16 + columns / 4),
        };
        let product = (self.step_count() * self.patch_count() * patch_step_cycles) as f64;
        // Memory is read in sectors of 32 bytes.
        let pack_bytes = PACK_SIZE * precision.element_bytes();
        let copied_bytes = staged_voxel_count * (self.plane_count * pack_bytes).max(32)
            + self.stage_weight_count() * pack_bytes;
        let copy = copied_bytes as f64 / COPIED_BYTES_PER_CYCLE;
        let staging = PACK_CYCLES * voxel_packs.div_ceil(thread_count) as f64;
        let stage_latency = match self.buffer_count {
            1 => staging + product + copy + MEMORY_LATENCY,
            _ => staging + product.max(copy + MEMORY_LATENCY),
        };
        let stage_count = self.count_stages(problem) as f64;
        let epilogue = MEMORY_LATENCY + PACK_CYCLES * (self.shape.patches * columns / 16) as f64;
        let block_count = self.count_tiles(problem).iter().product::<usize>()
            * self.count_column_blocks(problem)
            * sample_count;
        let blocks_per_multiprocessor = block_count.div_ceil(limits.multiprocessor_count);
        let resident_count = (limits.multiprocessor_shared_bytes / (shared_bytes + 1024))
            .clamp(1, (RESIDENT_THREADS / thread_count).min(blocks_per_multiprocessor));
        // Resident blocks hide each other's latency, but only in part.
        let latency = (stage_count * stage_latency + epilogue) / resident_count as f64;
        let busy = stage_count * product.max(copy);
        Some(blocks_per_multiprocessor as f64 * latency.hypot(busy))
    }
}

/// Lists boxes that span the kernel's last axes and part of the axis before them.
fn list_tap_boxes(kernel: [usize; 3]) -> Vec<[usize; 3]> {
    let mut boxes = vec![[1; 3]];
    for axis in (0..3).rev() {
        let previous = boxes[boxes.len() - 1];
        for len in (2..=kernel[axis]).filter(|&len| kernel[axis].is_multiple_of(len)) {
            boxes.push(array::from_fn(|other| if other == axis { len } else { previous[other] }));
        }
    }
    boxes.retain(|tap_box| tap_box.iter().product::<usize>() <= 2 * MAX_STEPS);
    boxes
}

/// Returns the arrangement of the patches of `tile` that stages and computes the fewest voxels.
fn arrange_patches(tile: ConvTile, problem: &ConvProblem) -> ConvTile {
    let exponent = tile.patch_count().ilog2();
    let exponents =
        (0..=exponent).flat_map(|z| (0..=exponent - z).map(move |y| [z, y, exponent - z - y]));
    let arrangements = exponents.flat_map(|exponents| {
        [2, 1, 0].map(|row_axis| ConvTile {
            row_axis,
            patch_counts: exponents.map(|n| 1 << n),
            ..tile
        })
    });
    let count_voxels = |tile: &ConvTile| {
        let tile_voxels = tile.size().iter().product::<usize>();
        tile.count_tiles(problem).iter().product::<usize>()
            * (tile.compute_staging(problem).voxel_count() + 2 * tile_voxels)
    };
    arrangements.min_by_key(count_voxels).expect("every patch count has an arrangement")
}

struct RatedTile {
    tile: ConvTile,
    cycles: f64,
}

/// Lists the tiles of one kernel and block size that fit the device, fastest first.
fn rate_tiles(
    problem: &ConvProblem,
    shape: KernelShape,
    warpgroup_count: usize,
    options: &TileOptions,
) -> Vec<RatedTile> {
    let total_planes =
        problem.iter_plane_ranges(shape.columns).map(|planes| planes.len()).max().unwrap_or(1);
    let mut tiles = vec![];
    for tap_box in list_tap_boxes(problem.kernel) {
        let tile = ConvTile {
            shape,
            warpgroup_count,
            row_axis: 2,
            patch_counts: [1; 3],
            tap_box,
            plane_count: 1,
            stages_per_box: total_planes,
            buffer_count: 1,
        };
        let tile = arrange_patches(tile, problem);
        let staged_voxel_count = tile.compute_staging(problem).voxel_count();
        for plane_count in [1, 2, 4, 8, 16].into_iter().filter(|&count| count < 2 * total_planes) {
            let tile = ConvTile {
                plane_count,
                stages_per_box: total_planes.div_ceil(plane_count),
                ..tile
            };
            for buffer_count in 1..=tile.count_stages(problem).min(2) {
                let tile = ConvTile { buffer_count, ..tile };
                let cycles = tile.estimate_cycles(problem, staged_voxel_count, options);
                tiles.extend(cycles.map(|cycles| RatedTile { tile, cycles }));
            }
        }
    }
    tiles.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
    tiles
}

/// Returns at least one tile, because a stage of one tap and one plane fits every device.
pub fn list_candidates(problem: &ConvProblem, options: &TileOptions) -> Vec<ConvTile> {
    let shapes = list_kernel_shapes(options.precision);
    if let TileSelection::Seeded(seed) = options.selection {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let tiles = rate_tiles(problem, shapes[seed % shapes.len()], rng.usize(1..=2), options);
        return vec![tiles[rng.usize(..tiles.len())].tile];
    }
    let kernels = shapes.into_iter().flat_map(|shape| [1, 2].map(|count| (shape, count)));
    let mut tiles: Vec<_> = kernels
        .flat_map(|(shape, warpgroup_count)| {
            rate_tiles(problem, shape, warpgroup_count, options)
                .into_iter()
                .take(CANDIDATES_PER_KERNEL)
        })
        .collect();
    tiles.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
    let max_cycles = MAX_COST_RATIO * tiles[0].cycles;
    tiles.iter().take_while(|rated| rated.cycles <= max_cycles).map(|rated| rated.tile).collect()
}

#[test]
fn staged_axis_holds_each_input_position_once() {
    // (tile length, taps, stride, dilation) and the number of distinct input positions.
    for ([tile_len, tap_count, stride, dilation], expected) in [
        ([8, 3, 1, 1], 10),
        ([8, 3, 2, 1], 17),
        ([8, 3, 1, 2], 12),
        ([8, 3, 1, 36], 24),
        ([8, 1, 2, 1], 8),
        ([2, 4, 4, 1], 8),
    ] {
        assert_eq!(StagedAxis::new(tile_len, tap_count, stride, dilation).len, expected);
    }
}
