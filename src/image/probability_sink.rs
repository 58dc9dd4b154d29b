//! The trait that receives class probabilities from the tiling engine.

use crate::error::Result;

/// The class probabilities of consecutive voxels of one row.
#[derive(Clone, Copy)]
pub struct ProbabilityRun<'a> {
    /// The position of the first voxel, relative to `InverseMapping::start`.
    pub start: [usize; 3],
    /// The probabilities, with the axes (voxel, class).
    pub values: &'a [f32],
}

/// Receives class probabilities, a few rows at a time.
pub trait ProbabilitySink {
    /// Stores `runs`. Runs in ascending order of position may be merged into fewer writes.
    fn write_probabilities(&mut self, runs: &[ProbabilityRun<'_>]) -> Result<()>;
}
