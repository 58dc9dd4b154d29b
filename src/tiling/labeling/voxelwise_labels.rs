//! Labels finalized rows one output voxel at a time, which is needed when the output grid is
//! sheared relative to the slab or when probabilities are written.

use std::array;

use ndarray::aview1;
use rayon::prelude::*;

use super::labeler::{BoundaryScratch, Labeler};
use crate::{
    error::Result,
    geometry::{InverseMapping, Tap, box_corners},
    image::{ProbabilityRun, ProbabilitySink, Sink},
    tiling::{
        RowConsumer,
        accumulate::dispatch_simd,
        slab::{RowRange, Slab},
        slab_row::Finalizer,
    },
};

pub struct VoxelwiseLabelWriter<'a> {
    pub labeler: Labeler<'a>,
    pub inverse_mapping: InverseMapping,
    pub sink: &'a mut dyn Sink,
    pub probabilities: Option<&'a mut dyn ProbabilitySink>,
}

/// The results for consecutive voxels of one output row.
struct RowSegment {
    start: [usize; 3],
    labels: Vec<u16>,
    /// The axes are (voxel, class).
    probabilities: Vec<f32>,
}

impl RowConsumer for VoxelwiseLabelWriter<'_> {
    fn create_finalizer(&mut self, channel_count: usize) -> Result<Finalizer<'_>> {
        self.labeler.create_finalizer(channel_count, true)
    }

    /// An output voxel can be labeled once the upper corner of its cell is finalized. That corner
    /// is monotonic along each output axis. The corners of a plane or row therefore show whether it
    /// can contain such voxels, and those voxels are consecutive within a row.
    fn consume(&mut self, slab: &Slab, row_range: RowRange) -> Result<()> {
        let labeler = self.labeler;
        let inverse_mapping = &self.inverse_mapping;
        let writes_probabilities = self.probabilities.is_some();
        let [depth, height, width] = inverse_mapping.size();
        let region = slab.owned_region(row_range);
        let first_column = slab.first_column();
        let intersects_region = |start, size| {
            let corner_taps =
                box_corners(start, size).map(|corner| inverse_mapping.taps_at(corner));
            (0..3).all(|axis| {
                let upper_indices = || corner_taps.iter().map(|taps| taps[axis].index[1]);
                upper_indices().any(|index| index >= region[axis].start)
                    && upper_indices().any(|index| index < region[axis].end)
            })
        };
        let is_ready =
            |taps: &[Tap; 3]| (0..3).all(|axis| region[axis].contains(&taps[axis].index[1]));
        let label_row = |scratch: &mut BoundaryScratch, [z, y]: [usize; 2]| {
            let voxels = (0..width).map(|x| (x, inverse_mapping.taps_at([z, y, x])));
            let mut ready_voxels = voxels.filter(|(_, taps)| is_ready(taps)).peekable();
            let mut segment = RowSegment {
                start: [z, y, ready_voxels.peek()?.0],
                labels: vec![],
                probabilities: vec![],
            };
            dispatch_simd(
                #[inline(always)]
                || {
                    for (_, mut taps @ [z, y, _]) in ready_voxels {
                        taps[2].index = taps[2].index.map(|column| column - first_column);
                        let rows = slab.corner_rows(z.index, y.index);
                        segment.labels.push(labeler.label_at(&rows, taps, scratch));
                        if writes_probabilities {
                            segment
                                .probabilities
                                .extend(labeler.probabilities_at(&rows, taps, scratch));
                        }
                    }
                },
            );
            Some(segment)
        };
        for z in (0..depth)
            .filter(|&z| width > 0 && intersects_region([z, 0, 0], [1, height.max(1), width]))
        {
            let rows = (0..height)
                .into_par_iter()
                .filter(|&y| intersects_region([z, y, 0], [1, 1, width]));
            let segments: Vec<RowSegment> = rows
                .map(|y| [z, y])
                .map_init(BoundaryScratch::default, label_row)
                .flatten()
                .collect();
            for RowSegment { start, labels, .. } in &segments {
                let row = aview1(labels).into_shape_with_order((1, 1, labels.len()));
                let start = array::from_fn(|axis| inverse_mapping.start[axis] + start[axis]);
                self.sink.write(start, row.expect("the shape has the length of the labels"))?;
            }
            if let Some(probabilities) = &mut self.probabilities {
                let runs: Vec<_> = segments
                    .iter()
                    .map(|segment| ProbabilityRun {
                        start: segment.start,
                        values: &segment.probabilities,
                    })
                    .collect();
                probabilities.write_probabilities(&runs)?;
            }
        }
        Ok(())
    }
}
