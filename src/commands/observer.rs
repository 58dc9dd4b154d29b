//! The two ways to interact with a running command: observing it and cancelling it.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::error::{Error, Result};

/// Receives the progress of a run. Every method does nothing by default, and `()` is an observer
/// that ignores everything. The calls come from a worker thread, one at a time.
#[expect(unused_variables, reason = "the default methods ignore their parameters")]
pub trait RunObserver: Send {
    /// The model is loaded on `device`. `rejected_gpus` has the error of each GPU that automatic
    /// selection tried first, and `recipe_path` is the model's recipe file, if it has one.
    fn on_model_loaded(
        &mut self,
        device: &str,
        rejected_gpus: &[Error],
        recipe_path: Option<&Path>,
    ) {
    }

    /// The run is planned. `case_count` excludes cases that earlier runs completed, and those of
    /// other shards.
    fn on_start(&mut self, case_count: usize) {}

    /// The network has processed `completed` of `total` windows. Small cases are processed in
    /// groups; `case_name` is the first of the group.
    fn on_progress(&mut self, case_name: &str, completed: usize, total: usize) {}

    /// A case is complete, or has failed with `error`.
    fn on_case_finished(&mut self, case_name: &str, error: Option<&Error>) {}

    /// A failure that belongs to no single case, such as a report that cannot be written.
    fn on_error(&mut self, error: &Error) {}

    /// Something that the user should check, although the run continues.
    fn on_warning(&mut self, message: &str) {}

    /// An informational message, such as the name of a skipped file.
    fn on_info(&mut self, message: &str) {}

    /// The table of per-layer times that `InferenceOptions::profile` requests.
    /// An error stops the run.
    fn on_profile(&mut self, table: &str) -> Result<()> {
        Ok(())
    }

    /// Rewrites the error message of a failed case before it is stored in the reports. The command
    /// line uses this to replace option names such as `` `max_memory=` `` by its flags.
    fn format_message(&self, message: &str) -> String {
        message.into()
    }
}

impl RunObserver for () {}

/// Cancels a run from any thread. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct CancellationToken(pub(crate) Arc<AtomicBool>);

impl CancellationToken {
    /// Makes the run return [`Error::Stopped`] after the current layer or block. Completed cases
    /// stay recorded, so the same command with a new token resumes.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
