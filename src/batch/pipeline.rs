//! Executes a schedule: while the network runs on one group of cases, other threads read the next
//! group and finish the previous one.

use super::{
    Case, RunPlan,
    planning::schedule::PipelineStep,
    runner::{CaseRunner, CaseState},
};
use crate::{
    error::Result,
    metrics::CaseScores,
    model::Model,
    system::{
        memory::ScratchLimit,
        thread_pool::{CancellablePool, check_cancelled},
    },
};

/// Receives the progress and the results of a schedule, on the thread that executes it.
pub trait CaseObserver {
    /// Reports that `completed` of `total` forward passes are done, for the group of cases
    /// that starts with `first_case`.
    fn on_progress(&mut self, first_case: &Case, completed: usize, total: usize);

    /// Reports that a case has completed or failed.
    fn on_case_finished(&mut self, state: CaseState<Option<CaseScores>>);
}

impl CaseRunner<'_> {
    /// Runs the planned cases. A failed case is reported to `observer` and does not stop the run.
    pub fn execute_schedule(
        self,
        model: &mut Model,
        RunPlan { schedule, planned: cases, budget, .. }: &RunPlan,
        observer: &mut dyn CaseObserver,
    ) -> Result<()> {
        let steps = &schedule.steps;
        // Reading and finishing get a separate thread pool, because the network synchronizes all
        // threads of its pool, and file I/O can block a thread for seconds.
        let has_overlapping_stages = steps
            .iter()
            .any(|step| step.predict.is_some() && (step.read.is_some() || step.finish.is_some()));
        let io_pool = has_overlapping_stages.then(CancellablePool::new_io_pool).transpose()?;
        let mut loaded = vec![];
        let mut predicted = vec![];
        for PipelineStep { read, predict, finish, used_bytes } in steps {
            let stage_count = predict.iter().chain(finish).count().max(1);
            let scratch_limit = ScratchLimit {
                available_bytes: budget.available_bytes().saturating_sub(*used_bytes) / stage_count,
                budget_bytes: budget.limit_bytes,
            };
            let to_predict =
                predict.as_ref().map(|group| (&cases[group.start], std::mem::take(&mut loaded)));
            let to_finish = finish.as_ref().map(|_| std::mem::take(&mut predicted));
            let mut finished = vec![];
            let mut read =
                || read.iter().for_each(|group| loaded = self.read_group(&cases[group.clone()]));
            let finish = || {
                to_finish
                    .into_iter()
                    .for_each(|group| finished = self.finish_group(group, scratch_limit))
            };
            let predict = || {
                if let Some((first, group)) = to_predict {
                    predicted =
                        self.predict_group(model, group, scratch_limit, &mut |completed, total| {
                            observer.on_progress(first.case, completed, total)
                        });
                }
            };
            match &io_pool {
                Some(CancellablePool { pool, .. }) => pool.in_place_scope(|scope| {
                    scope.spawn(|_| read());
                    scope.spawn(|_| finish());
                    predict();
                }),
                None => {
                    read();
                    predict();
                    finish();
                }
            }
            // After cancellation, report only the completed cases: the others have not really failed.
            finished.retain(|state| state.result.is_ok() || check_cancelled().is_ok());
            finished.into_iter().for_each(|state| observer.on_case_finished(state));
            check_cancelled()?;
        }
        Ok(())
    }
}
