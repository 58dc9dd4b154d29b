//! Classifies the cases of a run as completed, rejected or planned, before any work starts.

use rayon::prelude::*;

use super::{
    memory_plan::{CasePlan, CaseRequirements, MemoryBudget},
    schedule::PipelineSchedule,
};
use crate::{
    batch::{
        Case, Evaluator, StagingDirectory, catch_case_panic,
        evaluator::identify_scores,
        record::{
            entry::{CaseStatus, RecordEntry, unix_time},
            output_tracker::{Completion, OutputClaim, OutputSource},
        },
        runner::{CaseRunner, PlannedCase},
    },
    error::{Error, PathContext, Result},
    metrics::{CaseScores, Scores},
    model::Model,
    system::{memory, thread_pool::check_cancelled},
};

/// The memory for the scores of one class in one case, across the record, the results and the reports.
const SCORE_BYTES_PER_CLASS: usize = 768;

pub struct RunPlan<'a> {
    pub completed: Vec<CompletedCase<'a>>,
    pub rejected: Vec<RejectedCase<'a>>,
    /// The cases to run. The ranges in `schedule` are indices into this list.
    pub planned: Vec<PlannedCase<'a>>,
    pub schedule: PipelineSchedule,
    pub budget: MemoryBudget,
    pub warnings: Vec<String>,
}

/// A case that is skipped because its outputs exist.
pub struct CompletedCase<'a> {
    pub case: &'a Case,
    /// The entry of the run that wrote the outputs, if the record has one.
    pub entry: Option<&'a RecordEntry>,
}

/// A case that cannot run, because of its headers, its output paths or the memory budget.
pub struct RejectedCase<'a> {
    pub case: &'a Case,
    pub error: Error,
}

/// A case that has to run, and has no memory plan yet.
struct PendingCase<'a> {
    case: &'a Case,
    requirements: CaseRequirements,
}

impl<'a> CaseRunner<'a> {
    fn read_requirements(self, case: &Case) -> Result<CaseRequirements> {
        check_cancelled()?;
        catch_case_panic(case, || CaseRequirements::from_headers(case, self.model, self.evaluator))
    }

    /// Plans `cases` within `limit_bytes`, or else within the available memory, and reduces the
    /// batch size of `model` if that helps. `total_case_count` includes the cases of other shards,
    /// whose scores this run may load.
    pub fn plan_run(
        self,
        model: &mut Model,
        cases: &[&'a Case],
        total_case_count: usize,
        limit_bytes: Option<usize>,
    ) -> Result<RunPlan<'a>> {
        let inspect_case = |&case: &&'a Case| {
            let requirements = self.read_requirements(case)?;
            let completion = self.tracker.find_completion(case, &requirements.files);
            Ok((requirements, completion))
        };
        let mut completed = vec![];
        let mut rejected = vec![];
        let mut pending = vec![];
        // The requirements are cloned on this thread after each chunk. If they stayed where a worker
        // allocated them, they would fragment the memory that its decompressor has freed, and the
        // next decompressor would have to allocate new memory.
        for chunk in cases.chunks(32 * rayon::current_num_threads()) {
            let results: Vec<Result<(CaseRequirements, _)>> =
                chunk.par_iter().map(inspect_case).collect();
            for (&case, result) in chunk.iter().zip(results) {
                match result {
                    Ok((_, Completion::Recorded(entry))) => {
                        completed.push(CompletedCase { case, entry: Some(entry) })
                    }
                    Ok((_, Completion::Unrecorded)) => {
                        completed.push(CompletedCase { case, entry: None })
                    }
                    Ok((requirements, Completion::Pending)) => {
                        pending.push(PendingCase { case, requirements: requirements.clone() })
                    }
                    Err(error) => rejected.push(RejectedCase { case, error }),
                }
            }
        }
        check_cancelled()?;
        let claims: Vec<_> = pending
            .iter()
            .map(|PendingCase { case, requirements }| OutputClaim {
                outputs: case.iter_outputs().collect(),
                source: Some(OutputSource { case, image_files: &requirements.files.image }),
            })
            .collect();
        let mut results = self.tracker.check_claims(&claims).into_iter();
        pending.retain(|PendingCase { case, .. }| {
            let result = results.next().expect("each claim has a result");
            result.map_err(|error| rejected.push(RejectedCase { case, error })).is_ok()
        });
        let warnings =
            pending.iter().filter_map(|case| case.requirements.warning.clone()).collect();

        let (budget, plans) = loop {
            let mut budget = MemoryBudget::measure(limit_bytes);
            // A reduced window needs a second compiled copy of the network.
            if pending.iter().any(|case| case.requirements.memory_estimate.may_reduce_window) {
                budget.baseline_bytes +=
                    memory::read_resident_bytes().unwrap_or(0) + model.pending_host_bytes();
            }
            budget.baseline_bytes += model.pending_host_bytes()
                + self.evaluator.map_or(0, |_| {
                    total_case_count * (self.model.classes().len() + 8) * SCORE_BYTES_PER_CLASS
                });
            let plans: Vec<_> = pending
                .par_iter()
                .map(|PendingCase { case, requirements }| {
                    requirements.create_plan(budget).with_path(&case.input)
                })
                .collect();
            // A smaller batch helps a case that needs strips or does not fit, unless that case
            // exceeds the entire budget.
            let needs_smaller_batch = |(plan, case): (&Result<CasePlan>, &PendingCase)| match plan {
                Ok(plan) => plan.strip_count > 1,
                Err(_) => case.requirements.min_bytes() < budget.limit_bytes,
            };
            if !plans.iter().zip(&pending).any(needs_smaller_batch) || !model.reduce_batch_size()? {
                break (budget, plans);
            }
        };
        let mut planned = vec![];
        for (PendingCase { case, requirements }, plan) in pending.into_iter().zip(plans) {
            match plan {
                Ok(plan) => planned.push(PlannedCase { case, files: requirements.files, plan }),
                Err(error) => rejected.push(RejectedCase { case, error }),
            }
        }
        let plans: Vec<_> = planned.iter().map(|case| &case.plan).collect();
        // The memory for connected components and surface metrics depends on the labels. To leave
        // enough for them, overlapping stages may then use only a quarter of the budget.
        let has_variable_memory = self.model.needs_in_memory_labels()
            || self.evaluator.is_some_and(Evaluator::has_surface_metrics);
        let overlap_bytes = if has_variable_memory {
            budget.available_bytes() / 4
        } else {
            budget.available_bytes()
        };
        let schedule = PipelineSchedule::new(&plans, self.model.flops, overlap_bytes);
        Ok(RunPlan { completed, rejected, planned, schedule, budget, warnings })
    }

    /// Records the rejected cases, and the completed cases whose latest entry is missing or is a
    /// failure. Also removes the staging directories that killed runs have left for these cases.
    pub fn record_plan(self, RunPlan { completed, rejected, planned, .. }: &RunPlan) -> Result<()> {
        let cases = completed.iter().map(|completed| completed.case);
        let cases = cases.chain(rejected.iter().map(|rejected| rejected.case));
        let cases = cases.chain(planned.iter().map(|planned| planned.case));
        StagingDirectory::remove_abandoned(cases.filter_map(|case| case.iter_outputs().next()), "");
        let mut entries: Vec<RecordEntry> = rejected
            .iter()
            .map(|RejectedCase { case, error }| self.tracker.create_failure_entry(case, error))
            .collect();
        for &CompletedCase { case, entry } in completed {
            let is_latest_failed = self
                .tracker
                .find_latest_entry(case)
                .is_some_and(|entry| entry.status == CaseStatus::Failed);
            entries.extend(entry.is_none().then(|| self.tracker.create_base_entry(Some(case))));
            entries.extend(
                entry
                    .filter(|_| is_latest_failed)
                    .map(|entry| RecordEntry { finish_time: unix_time(), ..entry.clone() }),
            );
        }
        self.tracker.append_entries(&entries)
    }

    /// Returns the scores in `entry`, or `None` if it has none or this run does not score.
    pub fn load_recorded_scores(
        self,
        case: &Case,
        entry: &RecordEntry,
    ) -> Result<Option<CaseScores>> {
        let Some(stored) = self.evaluator.and(entry.scores.as_ref()) else { return Ok(None) };
        Ok(Scores::from_json(stored.get())?.cases.pop().map(|scores| identify_scores(case, scores)))
    }

    /// Returns the scores or the error message of each of `cases`, which belong to other shards.
    /// Returns `None` if any of them has no current result in the record.
    pub fn load_other_shard_results(
        self,
        cases: &[&Case],
    ) -> Option<Vec<Result<CaseScores, String>>> {
        let latest_entries: Vec<&RecordEntry> =
            cases.iter().map(|case| self.tracker.find_latest_entry(case)).collect::<Option<_>>()?;
        let find_result = |(case, latest_entry): (&&Case, &RecordEntry)| match self
            .read_requirements(case)
            .ok()
            .and_then(|requirements| self.tracker.find_current_entry(case, &requirements.files))
        {
            Some(entry) => Some(Ok(entry)),
            None => latest_entry.error_message.clone().map(Err),
        };
        let results: Vec<_> =
            cases.par_iter().zip(latest_entries).map(find_result).collect::<Option<_>>()?;
        results
            .into_iter()
            .zip(cases)
            .map(|(result, case)| {
                result.map_or_else(
                    |message| Some(Err(message)),
                    |entry| self.load_recorded_scores(case, entry).ok()?.map(Ok),
                )
            })
            .collect()
    }
}
