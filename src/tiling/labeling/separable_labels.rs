//! Labels finalized rows on an output grid whose axes are parallel to the slab's.

use std::ops::Range;

use ndarray::{Array3, ArrayViewMut3, Axis};
use rayon::prelude::*;

use super::labeler::{BoundaryScratch, Labeler};
use crate::{
    error::Result,
    geometry::Tap,
    image::Sink,
    tiling::{
        RowConsumer,
        accumulate::dispatch_simd,
        slab::{RowRange, Slab},
        slab_row::Finalizer,
    },
};

/// Consecutive output positions along one axis that lie between the same two slab positions.
struct InterpolationCell {
    corners: [usize; 2],
    positions: Range<usize>,
    /// Whether the cell is on the edge of a crop, where interpolation weights sum to less than 1.
    is_partial: bool,
}

fn group_into_cells(taps: &[Tap]) -> Vec<InterpolationCell> {
    let mut end = 0;
    let cell = |taps: &[Tap]| {
        end += taps.len();
        InterpolationCell {
            corners: taps[0].index,
            positions: end - taps.len()..end,
            is_partial: taps.iter().any(Tap::is_partial),
        }
    };
    taps.chunk_by(|a, b| a.index == b.index).map(cell).collect()
}

/// The labeler, and the mapping of each output axis to slab positions.
struct CellGrid<'a> {
    labeler: Labeler<'a>,
    taps: [Vec<Tap>; 3],
    cells: [Vec<InterpolationCell>; 3],
    needs_resampling: bool,
}

pub struct SeparableLabelWriter<'a> {
    grid: CellGrid<'a>,
    start: [usize; 3],
    sink: &'a mut dyn Sink,
}

impl<'a> SeparableLabelWriter<'a> {
    /// `taps` has the slab position of each output position from `start`, in ascending order.
    pub fn new(
        labeler: Labeler<'a>,
        start: [usize; 3],
        taps: [Vec<Tap>; 3],
        sink: &'a mut dyn Sink,
    ) -> Self {
        let cells = taps.each_ref().map(|taps| group_into_cells(taps));
        let needs_resampling = !taps.iter().all(|taps| Tap::is_identity(taps));
        SeparableLabelWriter {
            grid: CellGrid { labeler, taps, cells, needs_resampling },
            start,
            sink,
        }
    }
}

impl RowConsumer for SeparableLabelWriter<'_> {
    fn create_finalizer(&mut self, channel_count: usize) -> Result<Finalizer<'_>> {
        self.grid.labeler.create_finalizer(channel_count, self.grid.needs_resampling)
    }

    fn consume(&mut self, slab: &Slab, row_range: RowRange) -> Result<()> {
        let grid = &self.grid;
        // A cell can be labeled once its upper corner is finalized.
        let region = slab.owned_region(row_range);
        let [depths, heights, widths] = [0, 1, 2].map(|axis| {
            let count_before =
                |end: usize| grid.cells[axis].partition_point(|cell| cell.corners[1] < end);
            &grid.cells[axis][count_before(region[axis].start)..count_before(region[axis].end)]
        });
        let [Some(z), Some(y), Some(x)] =
            [depths, heights, widths].map(<[InterpolationCell]>::first)
        else {
            return Ok(());
        };
        let total_length =
            |cells: &[InterpolationCell]| cells.iter().map(|cell| cell.positions.len()).sum();
        let mut labels =
            Array3::zeros((total_length(depths), total_length(heights), total_length(widths)));
        let mut tasks = vec![];
        for (z, planes) in split_by_cells(labels.view_mut(), 0, depths) {
            tasks.extend(split_by_cells(planes, 1, heights).map(|(y, rows)| (z, y, rows)));
        }
        tasks.into_par_iter().for_each_init(BoundaryScratch::default, |scratch, (z, y, labels)| {
            dispatch_simd(
                #[inline(always)]
                || grid.label_cells(slab, [z, y], widths, scratch, labels),
            );
        });
        let start = std::array::from_fn(|axis| self.start[axis] + [z, y, x][axis].positions.start);
        self.sink.write(start, labels.view())
    }
}

/// Splits `labels` along `axis` into one view per cell.
fn split_by_cells<'a, 'b>(
    labels: ArrayViewMut3<'a, u16>,
    axis: usize,
    cells: &'b [InterpolationCell],
) -> impl Iterator<Item = (&'b InterpolationCell, ArrayViewMut3<'a, u16>)> {
    let mut remaining = Some(labels);
    cells.iter().map_while(move |cell| {
        let (head, tail) = remaining.take()?.split_at(Axis(axis), cell.positions.len());
        remaining = Some(tail);
        Some((cell, head))
    })
}

impl CellGrid<'_> {
    /// Labels the row of cells `columns` at the given z and y cells.
    #[inline(always)]
    fn label_cells(
        &self,
        slab: &Slab,
        [z, y]: [&InterpolationCell; 2],
        columns: &[InterpolationCell],
        scratch: &mut BoundaryScratch,
        mut labels: ArrayViewMut3<u16>,
    ) {
        let rows = slab.corner_rows(z.corners, y.corners);
        let first = columns[0].positions.start;
        let first_column = slab.first_column();
        let taps = &self.taps[2][first..][..labels.dim().2];
        if !self.needs_resampling {
            return labels
                .assign(&ndarray::aview1(&rows[0].labels[first - first_column..][..taps.len()]));
        }
        // Starts with the label of each cell's first corner, which is final for uniform cells.
        let corner_labels: Vec<u16> =
            taps.iter().map(|x| rows[0].labels[x.index[0] - first_column]).collect();
        labels.assign(&ndarray::aview1(&corner_labels));
        for x in columns {
            let corners = x.corners.map(|column| column - first_column);
            if self
                .labeler
                .try_uniform_label(
                    &rows,
                    corners,
                    z.is_partial | y.is_partial | x.is_partial,
                    scratch,
                )
                .is_some()
            {
                continue;
            }
            for (k, &tap_z) in self.taps[0][z.positions.clone()].iter().enumerate() {
                for (j, &tap_y) in self.taps[1][y.positions.clone()].iter().enumerate() {
                    for i in x.positions.clone() {
                        labels[[k, j, i - first]] = self
                            .labeler
                            .interpolate_label(scratch, [tap_z, tap_y, self.taps[2][i]]);
                    }
                }
            }
        }
    }
}
