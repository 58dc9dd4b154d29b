//! The `validate` command.

use std::path::{Path, PathBuf};

use super::{
    RunObserver, RunOptions, RunSummary, ValidateOptions,
    batch_run::{BatchRun, CaseResults, load_model},
    context::{Command, RunContext, run_command},
    reports::{check_report_paths, create_evaluator, finalize_scores},
};
use crate::{
    batch::{CaseList, Evaluator, StagingDirectory, check_directory_name},
    error::{Error, Result, ensure},
    metrics::Scores,
    model::Model,
    report::{ReportFiles, WorstCases},
};

/// Predicts each input image and scores it against its ground truth, in one pass.
pub fn validate(options: &ValidateOptions, observer: &mut dyn RunObserver) -> Result<RunSummary> {
    run_command(options, observer)
}

impl Command for ValidateOptions {
    fn get_run_options(&self) -> &RunOptions {
        &self.inference.run
    }

    fn execute(&self, context: &mut RunContext, loaded_model: &mut Option<Model>) -> Result<()> {
        let ValidateOptions { labels, output, inference, evaluation, .. } = self;
        let writes_case_outputs = self.save_labels || self.preview;
        ensure!(
            output.is_some() || !writes_case_outputs,
            Invalid,
            "`save_labels=True` and `preview=True` require an output directory; pass `output=`"
        );
        output.iter().try_for_each(|directory| check_directory_name(directory))?;
        let excluded_paths: Vec<&Path> = output
            .iter()
            .chain([labels])
            .chain(&inference.previous)
            .map(PathBuf::as_path)
            .collect();
        let mut cases = CaseList::find(&inference.inputs, &excluded_paths)?;
        let model = load_model(inference, &mut cases, context, loaded_model)?;
        cases.attach_ground_truth(labels, &excluded_paths, false)?;
        let mut reports = ReportFiles::default();
        if let Some(directory) = output {
            if writes_case_outputs {
                cases.assign_output_directory(directory, self.save_labels)?;
            }
            cases.skip_images_in_output(directory)?;
            reports = ReportFiles::for_directory(directory, evaluation.scoring.convention);
        }
        if self.preview {
            cases.add_previews()?;
        }
        let evaluator = create_evaluator(evaluation, Some(model.scored_classes()), &reports)?;
        let mut run = BatchRun::new(inference, &cases, output.as_deref(), model, Some(&evaluator))?;
        let other_inputs = [&evaluation.colours, &inference.model];
        check_report_paths(&reports, other_inputs, |path| run.tracker.check_report(path))?;

        let Some(mut results) = run.execute(model, context)? else { return Ok(()) };
        let has_all_shards = run.merge_other_shards(&mut results)?;
        if !has_all_shards {
            if output.is_some() {
                context.report_info(
                    "these scores cover this shard alone; the last shard to finish writes the \
                     reports for all shards",
                );
            }
            let scores = collect_scores(&cases, &results, &evaluator, model);
            finalize_scores(scores, &evaluator, context, |_, _| Ok(()));
            return Ok(());
        }
        loop {
            let scores = collect_scores(&cases, &results, &evaluator, model);
            if scores.cases.is_empty() {
                for warning in run.tracker.mark_stale_reports(reports.paths()) {
                    context.report_warning(warning);
                }
            }
            if let Some(html_path) = reports.get_html_path() {
                run.complete_worst_cases(model, &scores.cases, html_path, context)?;
            }
            finalize_scores(scores, &evaluator, context, |scores, worst_cases| {
                commit_reports(&run, &reports, scores, worst_cases)
            });
            // Meanwhile another shard may have completed a failed case and written newer reports,
            // which this run has just replaced. If so, write them again with that case.
            let failure_count = count_failures(&results);
            if failure_count == 0
                || !run.merge_other_shards(&mut results)?
                || count_failures(&results) >= failure_count
            {
                return Ok(());
            }
        }
    }
}

fn count_failures(results: &CaseResults) -> usize {
    results.values().filter(|result| result.is_err()).count()
}

/// Gathers `results` in the order of the case list.
fn collect_scores(
    cases: &CaseList,
    results: &CaseResults,
    evaluator: &Evaluator,
    model: &Model,
) -> Scores {
    let mut scores = Scores {
        scorer: evaluator.scorer.clone(),
        cases: vec![],
        unscored_errors: cases.input_errors.iter().map(Error::to_string).collect(),
        model: Some(model.spec().describe()),
    };
    for result in cases.cases.iter().filter_map(|case| results.get(&case.key()).cloned()) {
        match result {
            Ok(case_scores) => scores.cases.push(case_scores),
            Err(message) => scores.unscored_errors.push(message),
        }
    }
    scores
}

/// Writes the reports and adds them to the run record, so that the next run may replace them.
fn commit_reports(
    run: &BatchRun,
    reports: &ReportFiles,
    scores: &Scores,
    worst_cases: &WorstCases,
) -> Result<()> {
    let paths: Vec<PathBuf> = reports.paths().map(Path::to_owned).collect();
    if paths.is_empty() {
        return Ok(());
    }
    let owner = run.partition.shard.to_string();
    StagingDirectory::remove_abandoned(paths.iter().take(1).cloned(), &owner);
    let staging = StagingDirectory::create(paths, &owner)?;
    reports.write_redirected(|path| staging.staged_path(path), scores, worst_cases)?;
    run.tracker.check_concurrent_reports(&staging.outputs)?;
    run.tracker.commit_reports(staging)
}
