//! The `score` command.

use std::path::{Path, PathBuf};

use super::{
    RunObserver, RunOptions, RunSummary, ScoreOptions,
    batch_run::create_output_directories,
    context::{Command, RunContext, run_command},
    reports::{check_report_paths, create_evaluator, finalize_scores},
};
use crate::{
    batch::{CaseList, FileScorer, MemoryBudget, check_can_write, check_directory_name},
    error::{Result, ensure},
    image::Classes,
    metrics::Scores,
    model::{Model, load_classes, parse_assumed_spacing},
    report::ReportFiles,
};

/// Scores existing label maps against their ground truth.
pub fn score(options: &ScoreOptions, observer: &mut dyn RunObserver) -> Result<RunSummary> {
    run_command(options, observer)
}

impl Command for ScoreOptions {
    fn get_run_options(&self) -> &RunOptions {
        &self.run
    }

    fn execute(&self, context: &mut RunContext, _: &mut Option<Model>) -> Result<()> {
        ensure!(
            self.images.is_none() || self.output.is_some(),
            Invalid,
            "`images=` is used only in the HTML report; pass `output=` too"
        );
        ensure!(
            self.model.is_none() || self.classes.is_empty(),
            Invalid,
            "`model=` and `classes=` both define the classes; remove one of them"
        );
        let reports = list_reports(self)?;
        let excluded_paths: Vec<&Path> =
            [&self.reference].into_iter().chain(&self.images).map(PathBuf::as_path).collect();
        let mut cases = CaseList::find_predictions(&self.predicted, &excluded_paths)?;
        cases.attach_ground_truth(&self.reference, &excluded_paths, true)?;
        self.images.iter().try_for_each(|images| cases.attach_images(images, &excluded_paths))?;
        let evaluator = create_evaluator(&self.evaluation, resolve_classes(self)?, &reports)?;
        let other_inputs = [&self.evaluation.colours, &self.model];
        check_report_paths(&reports, other_inputs, |path| {
            check_can_write(path, self.run.overwrite)
        })?;
        create_output_directories(reports.paths().take(1))?;

        let scorer = FileScorer {
            evaluator: &evaluator,
            assumed_spacing: self
                .assume_spacing
                .as_deref()
                .map(parse_assumed_spacing)
                .transpose()?,
            budget: MemoryBudget::measure(self.run.max_memory),
        };
        context.summary.device = "cpu".into();
        context.report_start(&cases, cases.cases.len());
        let mut case_scores = vec![];
        let mut remaining = &cases.cases[..];
        while !remaining.is_empty() {
            let results =
                context.timings.measure("score", || scorer.score_next_group(remaining))?;
            let (group, rest) = remaining.split_at(results.len());
            for (case, result) in group.iter().zip(results) {
                context.record_case(case, result.as_ref().err());
                case_scores.extend(result);
            }
            remaining = rest;
        }
        let scores = Scores {
            scorer: evaluator.scorer.clone(),
            cases: case_scores,
            unscored_errors: context.summary.failures.clone(),
            model: None,
        };
        finalize_scores(scores, &evaluator, context, |scores, worst_cases| {
            reports.write(scores, worst_cases)
        });
        Ok(())
    }
}

fn list_reports(options: &ScoreOptions) -> Result<ReportFiles> {
    let Some(path) = &options.output else { return Ok(ReportFiles::default()) };
    let convention = options.evaluation.scoring.convention;
    match ReportFiles::for_file(path, convention) {
        Some(reports) => Ok(reports),
        None => check_directory_name(path).map(|()| ReportFiles::for_directory(path, convention)),
    }
}

/// Returns `None` if neither `model` nor `classes` is set.
fn resolve_classes(options: &ScoreOptions) -> Result<Option<Classes>> {
    Ok(match (&options.model, &options.classes[..]) {
        (Some(model), _) => Some(load_classes(model)?),
        (None, []) => None,
        (None, [count]) if let Ok(count) = count.parse() => Some(Classes::numbered(count)?),
        (None, names) => Some(Classes::named(names)?),
    })
}
