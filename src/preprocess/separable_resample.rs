//! Trilinear resampling of a source with independent taps per axis, one region at a time.

use ndarray::{Array4, ArrayViewMut4, Axis, s};

use crate::{error::Result, geometry::Tap, image::Source};

struct SeparableResampleSource<'a> {
    source: Box<dyn Source + 'a>,
    taps: [Vec<Tap>; 3],
}

pub fn resample_separable<'a>(
    source: Box<dyn Source + 'a>,
    taps: [Vec<Tap>; 3],
) -> Box<dyn Source + 'a> {
    let is_identity = taps == source.size().map(Tap::identity);
    if is_identity { source } else { Box::new(SeparableResampleSource { source, taps }) }
}

impl Source for SeparableResampleSource<'_> {
    fn channels(&self) -> usize {
        self.source.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.taps.each_ref().map(Vec::len)
    }

    /// Reads only the source rows that are adjacent to an output row, so that neither time nor
    /// memory grows with the downsampling factor along z and y.
    fn read(&self, [z, y, x]: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let (channels, _, _, width) = region.dim();
        let column_taps = &self.taps[2][x..x + width];
        let span = Tap::span(column_taps);
        let mut corners = Array4::zeros((channels, 2, 2, span.len()));
        let mut blended_row = vec![0.0; span.len()];
        for (mut plane, z) in region.axis_iter_mut(Axis(1)).zip(&self.taps[0][z..]) {
            for (mut rows, y) in plane.axis_iter_mut(Axis(1)).zip(&self.taps[1][y..]) {
                let [z_offset, y_offset] = [z, y].map(|tap| tap.index[1] - tap.index[0]);
                self.source.read(
                    [z.index[0], y.index[0], span.start],
                    corners.slice_mut(s![.., ..=z_offset, ..=y_offset, ..]),
                )?;
                let corners = corners.as_slice().expect("a new array is contiguous");
                for (mut row, corners) in rows.outer_iter_mut().zip(corners.chunks(4 * span.len()))
                {
                    let corner =
                        |z: usize, y: usize| &corners[(2 * z + y) * span.len()..][..span.len()];
                    let (a, b, c, d) = (
                        corner(0, 0),
                        corner(0, y_offset),
                        corner(z_offset, 0),
                        corner(z_offset, y_offset),
                    );
                    for (i, value) in blended_row[..span.len()].iter_mut().enumerate() {
                        *value = z.lerp(y.lerp(a[i], b[i]), y.lerp(c[i], d[i]));
                    }
                    for (value, x) in row.iter_mut().zip(column_taps) {
                        *value = x.lerp(
                            blended_row[x.index[0] - span.start],
                            blended_row[x.index[1] - span.start],
                        );
                    }
                }
            }
        }
        Ok(())
    }
}
