//! The steps that `validate` and `score` share: configure the evaluation and write the reports.

use std::path::{Path, PathBuf};

use super::{EvaluationOptions, context::RunContext};
use crate::{
    batch::Evaluator,
    error::{Result, ensure, error},
    image::Classes,
    io::ColorTable,
    metrics::{Scorer, Scores},
    report::{ReportFiles, WorstCases},
    system::filesystem::is_same_file,
};

/// If `classes` is `None`, the classes are those of the color table, or else the labels that occur.
pub fn create_evaluator(
    EvaluationOptions { scoring, colours }: &EvaluationOptions,
    classes: Option<Classes>,
    reports: &ReportFiles,
) -> Result<Evaluator> {
    let color_table = colours.as_deref().map(ColorTable::read).transpose()?;
    let is_map_target = |label: &u16| scoring.map.iter().any(|(_, to)| to == label);
    let remapped_labels =
        scoring.map.iter().map(|(from, _)| *from).filter(|from| !is_map_target(from));
    let void_label = scoring.convention.is_pooled().then_some(255);
    let excluded_labels: Vec<u16> =
        scoring.ignore.iter().copied().chain(remapped_labels).chain(void_label).collect();
    let classes = classes
        .or_else(|| Some(color_table.as_ref()?.to_classes(&excluded_labels)))
        .unwrap_or_default();
    let worst_cases = reports.get_html_path().map(|_| WorstCases::default());
    Ok(Evaluator { scorer: Scorer::new(classes, scoring)?, color_table, worst_cases })
}

/// Checks before the work that each report can be written and would not replace one of `inputs`.
pub fn check_report_paths(
    reports: &ReportFiles,
    inputs: [&Option<PathBuf>; 2],
    check_writable: impl Fn(&Path) -> Result<()>,
) -> Result<()> {
    for path in reports.paths() {
        let is_report_path = |input: &PathBuf| {
            is_same_file(input, path) || is_same_file(&input.join("dataset.json"), path)
        };
        ensure!(
            !inputs.into_iter().flatten().any(is_report_path),
            OutputExists,
            "{} is an input, and inputs are never overwritten; choose another `output=`",
            path.display()
        );
        check_writable(path)?;
    }
    Ok(())
}

/// Calls `write_reports` and stores `scores` in the summary, unless they are empty or ambiguous.
pub fn finalize_scores(
    mut scores: Scores,
    evaluator: &Evaluator,
    context: &mut RunContext,
    write_reports: impl FnOnce(&Scores, &WorstCases) -> Result<()>,
) {
    if let Err(error) = scores.check_ambiguous_void_label() {
        return context.record_error(&error);
    }
    if scores.cases.is_empty() {
        return;
    }
    for message in &mut scores.unscored_errors {
        *message = context.observer.format_message(message);
    }
    let no_figures = WorstCases::default();
    let worst_cases = evaluator.worst_cases.as_ref().unwrap_or(&no_figures);
    for message in worst_cases.lock_cases().iter().filter_map(|case| case.image_error.as_ref()) {
        context.record_error(&error!(Invalid, "{message}"));
    }
    let result = context.timings.measure("report", || write_reports(&scores, worst_cases));
    context.record_if_error(result);
    context.summary.scores = Some(scores);
}
