//! Translates the values of a label map through lookup tables while it is written.

use std::{borrow::Cow, ops::Range};

use crate::{
    error::Result,
    image::{RowSource, SampleType},
};

/// The value of nodata voxels before and after remapping.
#[derive(Clone, Copy)]
pub struct NodataMapping {
    pub input: u16,
    pub output: u16,
}

pub struct RemappedRows<'a> {
    pub content: &'a dyn RowSource,
    pub size: [usize; 3],
    /// For each output channel, the output value of each input value. Values without an entry give 0.
    pub lookups: Vec<Vec<u16>>,
    /// Whether the output has a channel axis, even if there is only one lookup table.
    pub has_channels: bool,
    pub nodata: Option<NodataMapping>,
}

impl RowSource for RemappedRows<'_> {
    fn sample_type(&self) -> SampleType {
        let values = self.lookups.iter().flatten().copied().chain(self.get_nodata());
        if values.max() > Some(255) { SampleType::U16 } else { SampleType::U8 }
    }

    fn class_count(&self) -> Option<usize> {
        self.has_channels.then_some(self.lookups.len())
    }

    fn get_nodata(&self) -> Option<u16> {
        self.nodata.map(|nodata| nodata.output)
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let channel_rows = self.size[0] * self.size[1];
        let input_sample_bytes = self.content.sample_type().byte_size();
        let is_u16 = self.sample_type() == SampleType::U16;
        let mut output = vec![];
        let mut row = rows.start;
        while row < rows.end {
            let lookup = &self.lookups[row / channel_rows];
            let first_row = row % channel_rows;
            let row_count = (rows.end - row).min(channel_rows - first_row);
            for bytes in self
                .content
                .read_rows(first_row..first_row + row_count)?
                .chunks_exact(input_sample_bytes)
            {
                let value = u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
                let [low, high] = match self.nodata {
                    Some(NodataMapping { input, output }) if value == input => output,
                    _ => lookup.get(usize::from(value)).copied().unwrap_or(0),
                }
                .to_le_bytes();
                output.push(low);
                output.extend(is_u16.then_some(high));
            }
            row += row_count;
        }
        Ok(output.into())
    }
}
