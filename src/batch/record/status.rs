//! Derives the status of each case from the record of an output directory.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use rayon::prelude::*;

use super::{
    entry::{ConfigFingerprints, RecordEntry},
    run_record::RunRecord,
};
use crate::{
    batch::{Case, CaseList, case::CaseFiles, cases::query::CaseQuery},
    error::{PathContext, Result, error},
};

#[derive(Default)]
pub struct RunStatus {
    pub completed_count: usize,
    /// The sum of the stage times of the completed cases.
    pub total_seconds: f64,
    /// The error message of each failed case, and of each input that could not be paired.
    pub failures: Vec<String>,
    /// The keys of the cases that have no record entry with intact outputs.
    pub not_started: Vec<String>,
    /// The keys of the completed cases whose input or ground truth has since changed or is missing.
    pub outdated: Vec<String>,
    /// A message for each record file or set of inputs that could not be checked.
    pub notes: Vec<String>,
}

/// The result of searching for the input of a recorded case again.
enum CurrentInput {
    Found(Box<Case>),
    Missing,
    Unchecked,
}

/// A case of some run, with the configuration of that run.
struct ExpectedCase<'a> {
    config: &'a ConfigFingerprints,
    input: CurrentInput,
}

/// The state of one case, according to the record.
enum CaseProgress<'a> {
    /// The case is done or has failed, as the entry says.
    Recorded(&'a RecordEntry),
    Outdated,
    NotStarted,
}

/// Returns the cases that the command with the arguments in `query` would find now.
fn resolve_query(query: &CaseQuery) -> Result<CaseList> {
    let excluded: Vec<&Path> = query.excluded.iter().map(PathBuf::as_path).collect();
    let mut cases = CaseList::find(&query.inputs, &excluded)?;
    query.extension.iter().for_each(|extension| cases.prefer_extension(extension));
    cases.exclude_recorded_outputs()?;
    cases.filter_series(query.series_filter.clone())?;
    query.channel_count.into_iter().for_each(|count| cases.group_channel_files(count));
    query.previous.iter().try_for_each(|previous| cases.attach_previous_stage(previous))?;
    query
        .ground_truth
        .iter()
        .try_for_each(|path| cases.attach_ground_truth(path, &excluded, false))?;
    Ok(cases)
}

fn find_progress<'a>(
    record: &'a RunRecord,
    directory: &Path,
    key: &str,
    expected: &ExpectedCase<'a>,
) -> CaseProgress<'a> {
    let mut intact_entries = record
        .iter_case_entries(key, expected.config)
        .filter(|entry| entry.is_intact(directory))
        .peekable();
    let has_entry = intact_entries.peek().is_some();
    // A failure counts only if nothing was recorded after it.
    let latest_failure = intact_entries.next_if(|entry| entry.error_message.is_some());
    let is_current = |entry: &&RecordEntry| {
        entry.error_message.is_none()
            && match &expected.input {
                CurrentInput::Found(case) => has_same_files(entry, case),
                CurrentInput::Missing => false,
                CurrentInput::Unchecked => true,
            }
    };
    match latest_failure.or_else(|| intact_entries.find(is_current)) {
        Some(entry) => CaseProgress::Recorded(entry),
        None if has_entry => CaseProgress::Outdated,
        None => CaseProgress::NotStarted,
    }
}

/// Whether the fingerprints in `entry` match the current files of `case`.
fn has_same_files(entry: &RecordEntry, case: &Case) -> bool {
    case.list_files().is_ok_and(
        |CaseFiles { image: image_files, ground_truth: ground_truth_files }| {
            entry.input.as_ref().is_none_or(|fingerprint| fingerprint.matches_files(&image_files))
                && (ground_truth_files.is_empty()
                    || entry
                        .ground_truth
                        .as_ref()
                        .is_none_or(|fingerprint| fingerprint.matches_files(&ground_truth_files)))
        },
    )
}

impl RunStatus {
    /// Reports on the cases of the latest run on each set of inputs. A case whose outputs are
    /// missing or modified counts as not started.
    pub fn read(directory: &Path) -> Result<RunStatus> {
        directory.metadata().with_path(directory)?;
        let record = RunRecord::read(directory)?;
        let describe_unreadable = |path: &PathBuf| {
            format!("the run record {} cannot be read, so its run is not counted", path.display())
        };
        let notes = record.unreadable_files.iter().map(describe_unreadable).collect();
        if record.runs.is_empty() && record.unreadable_files.is_empty() {
            return Err(error!(
                Invalid,
                "the directory contains no run record; pass the output directory of predict or validate"
            ))
            .with_path(directory);
        }
        let mut status = RunStatus { notes, ..RunStatus::default() };

        let mut cases = BTreeMap::<String, ExpectedCase>::new();
        let mut seen_inputs = HashSet::new();
        for run in record.runs.iter().rev().filter(|run| seen_inputs.insert(&run.input_hashes)) {
            let query = run.query_key.as_deref().and_then(CaseQuery::load);
            let query = query.ok_or_else(|| {
                error!(
                    Invalid,
                    "the input paths are known only to the user and machine that ran the command"
                )
            });
            let is_resolved = match query.and_then(|query| resolve_query(&query)) {
                Ok(list) => {
                    status.failures.extend(list.input_errors.iter().map(ToString::to_string));
                    for case in list.cases {
                        cases.entry(case.key()).or_insert(ExpectedCase {
                            config: &run.config,
                            input: CurrentInput::Found(Box::new(case)),
                        });
                    }
                    true
                }
                Err(error) => {
                    status.failures.extend(run.input_errors.iter().cloned());
                    status.notes.push(format!("the inputs were not checked for changes: {error}"));
                    false
                }
            };
            for key in record.get_case_keys(&run.list_hash).unwrap_or_default() {
                let input =
                    if is_resolved { CurrentInput::Missing } else { CurrentInput::Unchecked };
                cases.entry(key.clone()).or_insert(ExpectedCase { config: &run.config, input });
            }
        }
        let progress_by_case: Vec<_> = cases
            .par_iter()
            .map(|(key, expected)| find_progress(&record, directory, key, expected))
            .collect();
        for (key, progress) in cases.into_keys().zip(progress_by_case) {
            match progress {
                CaseProgress::Outdated => status.outdated.push(key),
                CaseProgress::NotStarted => status.not_started.push(key),
                CaseProgress::Recorded(RecordEntry { error_message: Some(message), .. }) => {
                    status.failures.push(format!("{key}: {message}"))
                }
                CaseProgress::Recorded(entry) => {
                    status.completed_count += 1;
                    status.total_seconds += entry.stage_seconds.values().sum::<f64>();
                }
            }
        }
        Ok(status)
    }
}
