//! Plans a run: which cases to process, in what order and with how much memory.

pub mod memory_plan;
pub mod partition;
pub mod run_plan;
pub mod schedule;
