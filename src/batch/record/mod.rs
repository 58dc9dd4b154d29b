//! The run record, and the output files that it tracks.

pub mod entry;
mod manifest;
mod migration;
pub mod output_tracker;
pub mod run_record;
pub mod staging;
#[cfg(feature = "cli")]
pub mod status;
