//! Stores the class probabilities of an image in a temporary file until they are written.

use std::{borrow::Cow, fs::File, ops::Range, path::Path};

use ndarray::ArrayView4;
use positioned_io::{ReadAt, WriteAt};

use crate::{
    error::Result,
    geometry::{AxisOrder, InverseMapping, unravel_index},
    image::{ProbabilityRun, ProbabilitySink, RowSource, SampleType},
};

pub struct ProbabilitySpill {
    /// f32 values with the axes (class, z, y, x), for the box of the image that the network saw.
    file: File,
    pub class_count: usize,
    /// Whether class 0 is the background, whose probability outside the box is 1.
    has_background: bool,
    image_size: [usize; 3],
    box_start: [usize; 3],
    box_size: [usize; 3],
}

impl ProbabilitySpill {
    /// Creates the temporary file in `directory`, because /tmp is often backed by memory.
    pub fn new(
        directory: &Path,
        class_count: usize,
        has_background: bool,
        image_size: [usize; 3],
        inverse_mapping: &InverseMapping,
    ) -> Result<ProbabilitySpill> {
        Ok(ProbabilitySpill {
            file: tempfile::tempfile_in(directory)?,
            class_count,
            has_background,
            image_size,
            box_start: inverse_mapping.start,
            box_size: inverse_mapping.size(),
        })
    }

    fn byte_offset(&self, class: usize, [z, y, x]: [usize; 3]) -> u64 {
        let [depth, height, width] = self.box_size;
        ((((class * depth + z) * height + y) * width + x) * size_of::<f32>()) as u64
    }

    /// Writes runs of voxels, each a start in the box and values with the axes (voxel, class).
    fn write_runs<'a>(
        &mut self,
        runs: impl Iterator<Item = ([usize; 3], &'a [f32])> + Clone,
    ) -> Result<()> {
        let mut values: Vec<f32> = vec![];
        for class in 0..self.class_count {
            let mut runs = runs.clone().peekable();
            while let Some(&(start, _)) = runs.peek() {
                let start_offset = self.byte_offset(class, start);
                values.clear();
                while let end_offset = start_offset + size_of_val(&values[..]) as u64
                    && let Some((_, run)) =
                        runs.next_if(|run| self.byte_offset(class, run.0) == end_offset)
                {
                    values.extend(run.iter().skip(class).step_by(self.class_count));
                }
                self.file.write_all_at(start_offset, bytemuck::cast_slice(&values))?;
            }
        }
        Ok(())
    }

    /// Writes NaN for `len` voxels of a row from the image position `start`, clipped to the box.
    pub fn write_nan(&mut self, start: [usize; 3], len: usize) -> Result<()> {
        let [z, y] = [0, 1].map(|axis| start[axis].wrapping_sub(self.box_start[axis]));
        let [first, end] = [start[2], start[2] + len]
            .map(|x| x.saturating_sub(self.box_start[2]).min(self.box_size[2]));
        if z >= self.box_size[0] || y >= self.box_size[1] {
            return Ok(());
        }
        let values = vec![f32::NAN; (end - first) * self.class_count];
        self.write_probabilities(&[ProbabilityRun { start: [z, y, first], values: &values }])
    }

    /// Returns each class's probabilities as little-endian f32 bytes, in the axis order `view`.
    pub fn iter_class_bytes(&self, view: AxisOrder) -> impl Iterator<Item = Result<Vec<u8>>> {
        let [depth, height, width] = self.image_size;
        (0..self.class_count).map(move |class| {
            let bytes = self.read_rows(class * depth * height..(class + 1) * depth * height)?;
            let values =
                ArrayView4::from_shape((1, depth, height, width), bytes.as_chunks::<4>().0);
            Ok(view
                .view(values.expect("the rows of one class have this shape"))
                .iter()
                .flatten()
                .copied()
                .collect())
        })
    }
}

impl ProbabilitySink for ProbabilitySpill {
    fn write_probabilities(&mut self, runs: &[ProbabilityRun<'_>]) -> Result<()> {
        self.write_runs(runs.iter().map(|run| (run.start, run.values)))
    }
}

impl RowSource for ProbabilitySpill {
    fn sample_type(&self) -> SampleType {
        SampleType::F32
    }

    fn class_count(&self) -> Option<usize> {
        Some(self.class_count)
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let ([depth, height, width], [z0, y0, x0]) = (self.image_size, self.box_start);
        let mut values = vec![0f32; rows.len() * width];
        for (index, row) in rows.zip(values.chunks_mut(width)) {
            let [class, z, y] = unravel_index(index, [self.class_count, depth, height]);
            row.fill(f32::from(class == 0 && self.has_background));
            let [z, y] = [z.wrapping_sub(z0), y.wrapping_sub(y0)];
            if z < self.box_size[0] && y < self.box_size[1] {
                let inside = bytemuck::cast_slice_mut(&mut row[x0..][..self.box_size[2]]);
                self.file.read_exact_at(self.byte_offset(class, [z, y, 0]), inside)?;
            }
        }
        Ok(values.into_iter().flat_map(f32::to_le_bytes).collect())
    }
}
