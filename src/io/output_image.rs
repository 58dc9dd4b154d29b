//! The labels or probabilities that a format writer reads, one band of rows at a time, so that
//! they need not be in memory.

use std::borrow::Cow;

use super::ImageMetadata;
use crate::{
    error::Result,
    image::{RowSource, rows_per_band},
};

#[derive(Clone, Copy)]
pub struct OutputImage<'a> {
    /// The metadata of the input image, whose geometry the output gets.
    pub metadata: &'a ImageMetadata,
    pub content: &'a dyn RowSource,
    /// The names of the labels from 0. It may be shorter than the number of labels.
    pub class_names: &'a [String],
    /// Whether nnU-Net's readers must be able to read the file.
    pub is_for_nnunet: bool,
}

impl OutputImage<'_> {
    pub fn row_bytes(&self) -> usize {
        self.metadata.size[2] * self.content.sample_type().byte_size()
    }

    fn row_count(&self) -> usize {
        self.content.class_count().unwrap_or(1) * self.metadata.size[0] * self.metadata.size[1]
    }

    pub fn total_bytes(&self) -> usize {
        self.row_count() * self.row_bytes()
    }

    /// The number of bands. It does not depend on the thread count, so output is reproducible.
    pub fn band_count(&self) -> usize {
        self.row_count().div_ceil(rows_per_band(self.row_bytes()))
    }

    pub fn read_band(&self, index: usize) -> Result<Cow<'_, [u8]>> {
        let rows = rows_per_band(self.row_bytes());
        self.content.read_rows(index * rows..self.row_count().min((index + 1) * rows))
    }

    /// Returns one row of zero-padded chunks of `shape`, from the image subsampled by `step` along
    /// each axis. `z` and `y` are the start of the row in the subsampled image.
    pub fn read_chunk_row(
        &self,
        [class, z, y]: [usize; 3],
        shape: [usize; 3],
        step: [usize; 3],
    ) -> Result<Vec<Vec<u8>>> {
        let [depth, height, width] = self.metadata.size;
        let sample_bytes = self.content.sample_type().byte_size();
        let chunk_row_bytes = shape[2] * sample_bytes;
        let mut chunks = vec![
            vec![0; shape[0] * shape[1] * chunk_row_bytes];
            width.div_ceil(step[2] * shape[2])
        ];
        for (k, z) in (z * step[0]..depth).step_by(step[0]).take(shape[0]).enumerate() {
            for (j, y) in (y * step[1]..height).step_by(step[1]).take(shape[1]).enumerate() {
                let index = (class * depth + z) * height + y;
                let mut row = self.content.read_rows(index..index + 1)?;
                if step[2] > 1 {
                    row = row.chunks(sample_bytes).step_by(step[2]).flatten().copied().collect();
                }
                for (chunk, part) in chunks.iter_mut().zip(row.chunks(chunk_row_bytes)) {
                    chunk[(k * shape[1] + j) * chunk_row_bytes..][..part.len()]
                        .copy_from_slice(part);
                }
            }
        }
        Ok(chunks)
    }
}
