//! Runs a command on a thread pool, and collects its summary.

use std::{fmt::Display, sync::Arc};

use super::{RunObserver, RunOptions, RunSummary};
use crate::{
    batch::{Case, CaseList, StageTimings},
    error::{Error, Result, pluralize},
    io::SkippedFile,
    model::Model,
    system::thread_pool::CancellablePool,
};

/// A command that processes cases. Each options struct, such as `PredictOptions`, implements it, and
/// the command line passes it directly to [`run_command`].
pub(crate) trait Command: Sync {
    fn get_run_options(&self) -> &RunOptions;

    /// A command that needs a model uses `loaded_model`, and first loads it if it is `None`.
    fn execute(&self, context: &mut RunContext, loaded_model: &mut Option<Model>) -> Result<()>;
}

/// Runs `command` on a new thread pool that its cancellation token controls.
pub(crate) fn run_command(
    command: &dyn Command,
    observer: &mut dyn RunObserver,
) -> Result<RunSummary> {
    let options = command.get_run_options();
    let cancel_flag = Arc::clone(&options.cancellation.0);
    let workers = CancellablePool::with_cancel_flag(cancel_flag, options.get_thread_count())?;
    workers.pool.install(|| run_in_current_pool(command, observer, &mut None))
}

pub(crate) fn run_in_current_pool(
    command: &dyn Command,
    observer: &mut dyn RunObserver,
    loaded_model: &mut Option<Model>,
) -> Result<RunSummary> {
    let mut context =
        RunContext { observer, summary: RunSummary::default(), timings: StageTimings::default() };
    command.execute(&mut context, loaded_model)?;
    Ok(RunSummary {
        thread_count: rayon::current_num_threads(),
        stage_times: context.timings.iter().collect(),
        ..context.summary
    })
}

/// The state of a running command. Its methods update the summary and notify the observer.
pub(crate) struct RunContext<'a> {
    pub observer: &'a mut dyn RunObserver,
    pub summary: RunSummary,
    pub timings: StageTimings,
}

impl RunContext<'_> {
    pub fn report_info(&mut self, message: impl Display) {
        self.observer.on_info(&message.to_string());
    }

    pub fn report_warning(&mut self, message: impl Display) {
        self.observer.on_warning(&message.to_string());
    }

    /// Records a failure that does not stop the run.
    pub fn record_error(&mut self, error: &Error) {
        self.observer.on_error(error);
        self.summary.failures.push(error.to_string());
    }

    pub fn record_if_error(&mut self, result: Result<()>) {
        result.unwrap_or_else(|error| self.record_error(&error));
    }

    pub fn record_case(&mut self, case: &Case, error: Option<&Error>) {
        self.observer.on_case_finished(&case.name(), error);
        match error {
            Some(error) => self.summary.failures.push(error.to_string()),
            None => self.summary.completed_count += 1,
        }
    }

    /// Reports the inputs that did not become cases, and that `case_count` cases will be processed.
    pub fn report_start(&mut self, cases: &CaseList, case_count: usize) {
        if let Some(first) = cases.ignored_files.first() {
            self.report_info(format_args!(
                "ignoring {} without an image extension or a header file, such as {}",
                pluralize(cases.ignored_files.len(), "file"),
                first.display()
            ));
        }
        report_skipped_inputs(cases, self.observer);
        cases.input_errors.iter().for_each(|error| self.record_error(error));
        self.observer.on_start(case_count);
    }
}

pub fn report_skipped_inputs(cases: &CaseList, observer: &mut dyn RunObserver) {
    for SkippedFile { path, reason } in &cases.skipped {
        observer.on_info(&format!("skipping {}, which {reason}", path.display()));
    }
}
