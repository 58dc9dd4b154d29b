//! Trilinear resampling of a source with a sheared grid, one region at a time.

use std::array;

use ndarray::{Array4, ArrayViewMut4, Axis};

use crate::{
    error::Result,
    geometry::{LINEAR, Resampling, Tap, box_corners},
    image::Source,
};

pub struct AffineResampleSource<'a> {
    pub source: Box<dyn Source + 'a>,
    pub resampling: Resampling,
}

impl Source for AffineResampleSource<'_> {
    fn channels(&self) -> usize {
        self.source.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.resampling.size
    }

    /// Reads one row at a time, because the bounding box of a sheared region can be much larger
    /// than the region.
    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let (channels, _, _, width) = region.dim();
        for (z, mut plane) in (start[0]..).zip(region.axis_iter_mut(Axis(1))) {
            for (y, mut row) in (start[1]..).zip(plane.axis_iter_mut(Axis(1))) {
                let ends = box_corners([z, y, start[2]], [1, 1, width])
                    .map(|end| self.resampling.taps_at(end, LINEAR));
                let spans: [_; 3] = array::from_fn(|axis| Tap::span(&ends.map(|taps| taps[axis])));
                let source_start = spans.each_ref().map(|span| span.start);
                let mut neighborhood =
                    Array4::zeros([channels, spans[0].len(), spans[1].len(), spans[2].len()]);
                self.source.read(source_start, neighborhood.view_mut())?;
                for (x, mut voxel) in (start[2]..).zip(row.columns_mut()) {
                    let taps = self.resampling.taps_at([z, y, x], LINEAR);
                    let get_offset =
                        |axis: usize, side: usize| taps[axis].index[side & 1] - source_start[axis];
                    for (c, value) in voxel.iter_mut().enumerate() {
                        let corner = |n: usize| {
                            neighborhood[[
                                c,
                                get_offset(0, n >> 2),
                                get_offset(1, n >> 1),
                                get_offset(2, n),
                            ]]
                        };
                        *value = Tap::trilinear(taps, &array::from_fn(corner));
                    }
                }
            }
        }
        Ok(())
    }
}
