//! The trait that receives a sweep's rows once they are fully blended.

use super::{
    slab::{RowRange, Slab},
    slab_row::Finalizer,
};
use crate::error::Result;

/// Receives the slab rows that no later window overlaps.
pub trait RowConsumer {
    /// Returns what to do with a voxel of `channel_count` values when its last window is blended.
    fn create_finalizer(&mut self, channel_count: usize) -> Result<Finalizer<'_>>;

    /// Reads the rows in `row_range`, all of whose voxels are finalized.
    fn consume(&mut self, slab: &Slab, row_range: RowRange) -> Result<()>;
}
