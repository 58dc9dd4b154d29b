//! The result of a run.

use std::{path::PathBuf, time::Duration};

use super::dry_run::RunEstimate;
use crate::metrics::Scores;

/// What a run did.
#[derive(Default)]
#[non_exhaustive]
pub struct RunSummary {
    /// The device and backend that ran the network, or `cpu` for [`score`](super::score).
    pub device: String,
    /// The number of worker threads.
    pub thread_count: usize,
    /// The number of cases that this run completed.
    pub completed_count: usize,
    /// The number of cases that were skipped because an earlier run completed them.
    pub resumed_count: usize,
    /// The error message of each failed case, and of each report that could not be written.
    pub failures: Vec<String>,
    /// The paths of the label maps that are up to date, including those of resumed cases.
    pub label_paths: Vec<PathBuf>,
    /// The scores from `validate` or `score`, if at least one case was scored.
    pub scores: Option<Scores>,
    /// The estimate of a dry run.
    pub estimate: Option<RunEstimate>,
    /// The name and total time of each stage. Stages overlap, so their sum can exceed the wall time.
    pub stage_times: Vec<(&'static str, Duration)>,
}
