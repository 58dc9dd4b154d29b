//! Runs a model over many files, within a memory budget and with support for resuming.
//!
//! A run has three steps:
//!
//! 1. [`CaseList`] finds the inputs, and gives each [`Case`] its ground truth and output paths.
//! 2. [`CaseRunner::plan_run`] reads the file headers, skips the cases that [`OutputTracker`] knows
//!    to be up to date, and fits the others into the [`MemoryBudget`].
//! 3. [`CaseRunner::execute_schedule`] reads, predicts, writes and scores the cases.

mod case;
mod cases;
mod evaluator;
mod file_scoring;
mod naming;
mod npz;
mod pipeline;
mod planning;
mod record;
mod runner;
mod shard;
mod timings;

#[cfg(feature = "cli")]
pub use self::record::status::RunStatus;
pub use self::{
    case::{Case, catch_case_panic},
    cases::{list::CaseList, outputs::check_directory_name, series_filter::SeriesFilter},
    evaluator::Evaluator,
    file_scoring::FileScorer,
    pipeline::CaseObserver,
    planning::{
        memory_plan::MemoryBudget,
        partition::ShardPartition,
        run_plan::{CompletedCase, RejectedCase, RunPlan},
    },
    record::{
        entry::ConfigFingerprints,
        output_tracker::{OutputTracker, OverwritePolicy, check_can_write},
        staging::StagingDirectory,
    },
    runner::{CaseRunner, CaseState, PlannedCase},
    shard::Shard,
    timings::StageTimings,
};
