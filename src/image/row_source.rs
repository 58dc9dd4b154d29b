//! The trait through which labels and probabilities are read in bands of rows.

use std::{borrow::Cow, ops::Range};

use super::{LabelMap, SampleType};
use crate::error::Result;

/// Provides the voxels of an output file.
pub trait RowSource: Sync {
    fn sample_type(&self) -> SampleType;

    /// The length of the channel axis, if the output has one channel per class.
    fn class_count(&self) -> Option<usize> {
        None
    }

    /// The value of voxels without data, if there are any.
    fn get_nodata(&self) -> Option<u16> {
        None
    }

    /// Returns complete rows as little-endian bytes. Row indices are row-major over
    /// (class, depth, height).
    fn read_rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>>;
}

/// The map must be in row-major order; see [`LabelMap::to_contiguous`].
impl RowSource for LabelMap {
    fn sample_type(&self) -> SampleType {
        if matches!(self, LabelMap::U8(_)) { SampleType::U8 } else { SampleType::U16 }
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let span = rows.start * self.size()[2]..rows.end * self.size()[2];
        const IS_CONTIGUOUS: &str = "the layout is standard";
        Ok(match self {
            LabelMap::U8(array) => array.as_slice().expect(IS_CONTIGUOUS)[span].into(),
            LabelMap::U16(array) => array.as_slice().expect(IS_CONTIGUOUS)[span]
                .iter()
                .flat_map(|label| label.to_le_bytes())
                .collect(),
        })
    }
}
