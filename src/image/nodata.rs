//! Voxels without a measurement (nodata), which a [`Source`] represents as NaN.

use std::sync::atomic::{AtomicBool, Ordering};

use ndarray::{Array4, ArrayView2, ArrayViewMut4, Axis, Zip, s};
use rayon::prelude::*;

use super::{Sink, Source, rows_per_band};
use crate::error::Result;

/// Replaces the voxels that a file marks as nodata with NaN.
pub(crate) struct NodataSource {
    pub source: Box<dyn Source + Send>,
    /// Whether the last channel of `source` is alpha, which is 0 for nodata and is not passed on.
    pub has_alpha: bool,
    /// A voxel is nodata if all its channels have this value.
    pub value: Option<f32>,
    /// One channel that is 0 for nodata.
    pub mask: Option<Box<dyn Source + Send>>,
}

fn apply_mask(region: &mut ArrayViewMut4<f32>, mask: &Array4<f32>) {
    let mask = mask.slice(s![-1.., .., .., ..]);
    if mask.iter().any(|weight| *weight == 0.0) {
        region.zip_mut_with(&mask, |value, weight| {
            *value = if *weight == 0.0 { f32::NAN } else { *value }
        });
    }
}

impl Source for NodataSource {
    fn channels(&self) -> usize {
        self.source.channels() - usize::from(self.has_alpha)
    }

    fn size(&self) -> [usize; 3] {
        self.source.size()
    }

    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let (_, depth, height, width) = region.dim();
        let read_all = |source: &dyn Source| {
            let mut values = Array4::zeros((source.channels(), depth, height, width));
            source.read(start, values.view_mut()).map(|()| values)
        };
        if self.has_alpha {
            let values = read_all(&*self.source)?;
            region.assign(&values.slice(s![..-1, .., .., ..]));
            apply_mask(&mut region, &values);
        } else {
            self.source.read(start, region.view_mut())?;
        }
        if let Some(nodata) = self.value {
            Zip::from(region.lanes_mut(Axis(0))).for_each(|mut voxel| {
                if voxel.iter().all(|value| *value == nodata) {
                    voxel.fill(f32::NAN);
                }
            });
        }
        if let Some(mask) = &self.mask {
            apply_mask(&mut region, &read_all(&**mask)?);
        }
        Ok(())
    }
}

/// Records whether any region that was read contained NaN, so that an image without NaN needs no
/// separate search for nodata.
pub struct NanDetector<'a> {
    source: &'a dyn Source,
    has_read_nan: AtomicBool,
}

impl<'a> NanDetector<'a> {
    pub fn new(source: &'a dyn Source) -> NanDetector<'a> {
        NanDetector { source, has_read_nan: AtomicBool::new(false) }
    }

    pub fn has_read_nan(&self) -> bool {
        self.has_read_nan.load(Ordering::Relaxed)
    }
}

impl Source for NanDetector<'_> {
    fn channels(&self) -> usize {
        self.source.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.source.size()
    }

    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        self.source.read(start, region.view_mut())?;
        if !self.has_read_nan() && region.fold(false, |has_nan, value| has_nan | value.is_nan()) {
            self.has_read_nan.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// The label of nodata voxels in a map whose other values are at most `max_value`.
pub fn get_nodata_label(max_value: usize) -> u16 {
    if max_value < 255 { 255 } else { u16::MAX }
}

/// Consecutive voxels of a row that are NaN in some channel.
pub struct NodataRun {
    pub start: [usize; 3],
    pub len: usize,
}

/// Appends the runs of a row, which has the axes (channel, column).
fn append_runs(row: ArrayView2<f32>, [z, y]: [usize; 2], runs: &mut Vec<NodataRun>) {
    let flags: Vec<bool> =
        row.columns().into_iter().map(|voxel| voxel.iter().any(|value| value.is_nan())).collect();
    let mut x = 0;
    for group in flags.chunk_by(PartialEq::eq) {
        runs.extend(group[0].then_some(NodataRun { start: [z, y, x], len: group.len() }));
        x += group.len();
    }
}

/// Writes `label` to `sink` where `image` is NaN, and calls `visit` for each run of such voxels.
/// Returns `label` if there are any.
pub fn write_nodata(
    image: &dyn Source,
    sink: &mut dyn Sink,
    label: u16,
    mut visit: impl FnMut(NodataRun) -> Result<()>,
) -> Result<Option<u16>> {
    let mut has_nodata = false;
    for_each_nodata_run(image, |run| {
        has_nodata = true;
        sink.write(run.start, ndarray::Array3::from_elem([1, 1, run.len], label).view())?;
        visit(run)
    })?;
    Ok(has_nodata.then_some(label))
}

/// Replaces NaN with 0, the value that a network gets for nodata. For use in a
/// [`MappedSource`](super::MappedSource).
pub fn replace_nan(_channel: usize, value: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value }
}

/// Calls `visit` for each run of nodata in `source`, in order.
fn for_each_nodata_run(
    source: &dyn Source,
    mut visit: impl FnMut(NodataRun) -> Result<()>,
) -> Result<()> {
    let [depth, height, width] = source.size();
    let band_rows = rows_per_band(16 * source.channels() * width);
    let bands: Vec<[usize; 2]> =
        (0..depth).flat_map(|z| (0..height).step_by(band_rows).map(move |y| [z, y])).collect();
    let find_runs = |&[z, y]: &[usize; 2]| {
        let mut band = Array4::zeros((source.channels(), 1, band_rows.min(height - y), width));
        source.read([z, y, 0], band.view_mut())?;
        let mut runs = vec![];
        if band.fold(false, |has_nan, value| has_nan | value.is_nan()) {
            for (y, row) in (y..).zip(band.index_axis(Axis(1), 0).axis_iter(Axis(1))) {
                append_runs(row, [z, y], &mut runs);
            }
        }
        Ok(runs)
    };
    bands.chunks(4 * rayon::current_num_threads()).try_for_each(|group| {
        let runs = group.par_iter().map(find_runs).collect::<Result<Vec<_>>>()?;
        runs.into_iter().flatten().try_for_each(&mut visit)
    })
}
