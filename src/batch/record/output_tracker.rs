//! Decides which cases are up to date and which files may be replaced, and commits new outputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use rayon::prelude::*;

use super::{
    entry::{CaseStatus, ConfigFingerprints, RecordEntry, RunHeader, SeriesSource, unix_time},
    manifest::{MANIFEST_FILE, write_manifest},
    migration::PathRedactor,
    run_record::{RecordWriter, RecordedOutput, RunRecord},
    staging::StagingDirectory,
};
use crate::{
    batch::{
        Case, CaseList, ShardPartition,
        case::CaseFiles,
        naming::{STALE_EXTENSION, to_slash_path},
    },
    error::{Error, PathContext, Result, error},
    system::{
        filesystem::{
            append_suffix, canonicalize_lenient, resolve_sibling_path, sync_directory,
            write_atomically,
        },
        fingerprint::{Fingerprint, hash_bytes},
    },
};

/// How a run treats existing files at its output paths.
#[derive(Clone, Copy, PartialEq)]
pub enum OverwritePolicy {
    /// Keeps recorded outputs that are up to date, and replaces outdated ones. Any other existing
    /// file is an error.
    Resume,
    /// Recomputes every case, and replaces any existing file.
    Overwrite,
    /// Skips a case if all its outputs exist, regardless of which program wrote them.
    SkipExisting,
}

/// Fails if `output` exists, unless `overwrite` is true.
pub fn check_can_write(output: &Path, overwrite: bool) -> Result<()> {
    match output.symlink_metadata() {
        Ok(_) if !overwrite => Err(error!(
            OutputExists,
            "the file already exists; pass `overwrite=True` to replace it"
        ))
        .with_path(output),
        _ => Ok(()),
    }
}

/// Appends [`STALE_EXTENSION`] to the file name, and returns a warning for the user.
fn rename_to_stale(path: &Path) -> String {
    let target = append_suffix(path, STALE_EXTENSION);
    match std::fs::rename(path, &target) {
        Ok(()) => {
            format!("{} is out of date, and was renamed to {}", path.display(), target.display())
        }
        Err(error) => format!("{} is out of date, and cannot be renamed ({error})", path.display()),
    }
}

fn hash_absolute_path(path: &Path) -> String {
    hash_bytes(&*canonicalize_lenient(path).to_string_lossy())
}

/// Copies the error of a disk operation that several cases share, since [`Error`] is not `Clone`.
fn copy_io_result(result: &Result<()>) -> Result<()> {
    result.as_ref().map(drop).map_err(|error| {
        let kind = match error.without_path() {
            Error::Io(cause) => cause.kind(),
            _ => ErrorKind::Other,
        };
        error!(Io, source = kind, "{error}")
    })
}

/// A set of output paths that a run intends to write.
pub struct OutputClaim<'a> {
    pub outputs: Vec<PathBuf>,
    /// `None` if the outputs are reports of the run.
    pub source: Option<OutputSource<'a>>,
}

/// The case from which outputs are computed.
#[derive(Clone, Copy)]
pub struct OutputSource<'a> {
    pub case: &'a Case,
    pub image_files: &'a [PathBuf],
}

/// Whether a case has to run.
pub enum Completion<'a> {
    /// The case has to run.
    Pending,
    /// The outputs and scores in this entry are up to date.
    Recorded(&'a RecordEntry),
    /// The outputs have no up-to-date entry, but [`OverwritePolicy::SkipExisting`] accepts them.
    Unrecorded,
}

/// A record entry that is ready to commit, with the outputs that it describes.
pub struct PendingCommit {
    pub entry: RecordEntry,
    /// `None` for a case that writes no files.
    pub staging: Option<StagingDirectory>,
}

/// Compares the files in an output directory with its run record, and adds this run to the record.
pub struct OutputTracker {
    /// `None` if the run has no output directory, and therefore no record.
    output_directory: Option<PathBuf>,
    input_hashes: Vec<String>,
    pub record: RunRecord,
    pub config: ConfigFingerprints,
    overwrite_policy: OverwritePolicy,
    record_writer: Option<RecordWriter>,
    redactor: PathRedactor,
}

impl OutputTracker {
    pub fn open(
        output_directory: Option<&Path>,
        cases: &CaseList,
        config: ConfigFingerprints,
        overwrite_policy: OverwritePolicy,
    ) -> Result<OutputTracker> {
        let roots = cases.query.iter_paths().map(PathBuf::as_path).chain(output_directory);
        let mut tracker = OutputTracker {
            input_hashes: cases.query.inputs.iter().map(|path| hash_absolute_path(path)).collect(),
            output_directory: output_directory.map(Path::to_owned),
            record: RunRecord::default(),
            config,
            overwrite_policy,
            record_writer: None,
            redactor: PathRedactor::new(roots),
        };
        tracker.reload_record().map(|()| tracker)
    }

    /// Reads the record again, to include what this run and concurrent runs have appended.
    pub fn reload_record(&mut self) -> Result<()> {
        // Drop the old record first, so that both are never in memory together.
        self.record = RunRecord::default();
        self.record =
            self.output_directory.as_deref().map(RunRecord::read).transpose()?.unwrap_or_default();
        Ok(())
    }

    /// Creates this run's record file and writes its header.
    pub fn begin_run(&mut self, cases: &CaseList, partition: &ShardPartition) -> Result<()> {
        let Some(directory) = &self.output_directory else { return Ok(()) };
        self.record.upgrade_files();
        let run = RunHeader {
            start_time: unix_time(),
            input_hashes: self.input_hashes.clone(),
            query_key: cases.query.save(),
            overwrite: self.overwrite_policy != OverwritePolicy::Resume,
            shard: partition.shard.to_string(),
            base_list_hash: partition.base_list_hash.clone(),
            config: self.config.clone(),
            list_hash: partition.list_hash.clone(),
            case_keys: self
                .record
                .get_case_keys(&partition.list_hash)
                .is_none()
                .then(|| partition.case_keys.clone()),
            input_errors: cases
                .input_errors
                .iter()
                .map(|error| self.redactor.redact(&error.to_string()))
                .collect(),
        };
        self.record_writer = Some(RecordWriter::create(directory, run)?);
        Ok(())
    }

    pub fn is_recording(&self) -> bool {
        self.record_writer.is_some()
    }

    fn get_output_name(&self, output: &Path) -> String {
        to_slash_path(
            self.output_directory
                .as_ref()
                .and_then(|directory| output.strip_prefix(directory).ok())
                .unwrap_or(output),
        )
    }

    fn get_output_path(&self, name: &str) -> PathBuf {
        self.output_directory.as_deref().unwrap_or("".as_ref()).join(name)
    }

    /// Returns the latest entry of `case` that satisfies this run's configuration.
    pub fn find_latest_entry(&self, case: &Case) -> Option<&RecordEntry> {
        self.record.iter_case_entries(&case.key(), &self.config).next()
    }

    /// Returns the latest successful entry whose fingerprints match the outputs and `files` of `case`.
    pub fn find_current_entry(&self, case: &Case, files: &CaseFiles) -> Option<&RecordEntry> {
        let matches_files = |fingerprint: Option<&Fingerprint>, paths: &[PathBuf]| {
            fingerprint.is_some_and(|fingerprint| fingerprint.matches_files(paths))
        };
        self.record.iter_case_entries(&case.key(), &self.config).find(|entry| {
            entry.status == CaseStatus::Done
                && case.iter_outputs().all(|path| {
                    matches_files(entry.outputs.get(&self.get_output_name(&path)), &[path])
                })
                && entry.sidecars.iter().all(|name| {
                    matches_files(entry.outputs.get(name), &[self.get_output_path(name)])
                })
                && (files.ground_truth.is_empty()
                    || matches_files(entry.ground_truth.as_ref(), &files.ground_truth))
                && matches_files(entry.input.as_ref(), &files.image)
        })
    }

    /// Decides from the overwrite policy and the record whether `case` can be skipped.
    pub fn find_completion(&self, case: &Case, files: &CaseFiles) -> Completion<'_> {
        let without_entry = match self.overwrite_policy {
            OverwritePolicy::Resume => Completion::Pending,
            OverwritePolicy::SkipExisting if case.iter_outputs().all(|path| path.exists()) => {
                Completion::Unrecorded
            }
            OverwritePolicy::SkipExisting | OverwritePolicy::Overwrite => {
                return Completion::Pending;
            }
        };
        self.find_current_entry(case, files).map_or(without_entry, Completion::Recorded)
    }

    /// Fails if `output` is the unmodified result of another model or recipe, unless a later run
    /// with this run's model and recipe was allowed to replace it.
    fn check_same_model(&self, record: &RunRecord, output: &Path) -> Result<()> {
        let name = self.get_output_name(output);
        let is_intact = |entry: &&RecordEntry| entry.outputs[&name].matches_files(&[output]);
        let is_conflict = |entry: &RecordEntry| {
            entry.config.version == self.config.version
                && !entry.config.has_same_model(&self.config)
                && !record.is_superseded(entry, &self.config)
        };
        let iter_entries = || record.get_output_entries(&name);
        if self.overwrite_policy != OverwritePolicy::Resume || !iter_entries().any(is_conflict) {
            return Ok(());
        }
        let Some(entry) = iter_entries().find(is_intact).filter(|entry| is_conflict(entry)) else {
            return Ok(());
        };
        let difference = if entry.config.model == self.config.model { "recipe" } else { "model" };
        let error = error!(
            OutputExists,
            "the file was written with another {difference}; choose another `output=`, or pass \
             `overwrite=True` to replace it"
        );
        Err(error.with_path(output))
    }

    /// Stops the run before any work if it would replace the results of another model or recipe.
    pub fn check_model(&self, cases: &CaseList) -> Result<()> {
        let mut outputs = cases.cases.iter().flat_map(Case::iter_outputs);
        outputs.try_for_each(|output| self.check_same_model(&self.record, &output))
    }

    /// Without `overwrite`, an existing file may be replaced only if it is an unmodified output of
    /// this model, computed from an input with the same path or the same content as `source`.
    fn check_replaceable(
        &self,
        record: &RunRecord,
        output: &Path,
        source: Option<OutputSource>,
    ) -> Result<()> {
        let Err(mut error) =
            check_can_write(output, self.overwrite_policy != OverwritePolicy::Resume)
        else {
            return Ok(());
        };
        self.check_same_model(record, output)?;
        let source_hashes = self.hash_source(source.map(|source| source.case));
        const REMEDY: &str = "move it elsewhere, or pass `overwrite=True` to replace it";
        let mut has_intact_entry = false;
        for RecordedOutput { entry, is_intact } in self
            .output_directory
            .iter()
            .flat_map(|directory| record.iter_output_writers(directory, output))
        {
            let has_same_input = || {
                entry.input.as_ref().zip(source).is_some_and(|(fingerprint, source)| {
                    fingerprint.matches_files(source.image_files)
                })
            };
            if is_intact && (entry.source_hashes == source_hashes || has_same_input()) {
                return Ok(());
            } else if is_intact {
                error = error!(OutputExists, "the file is the result of another input; {REMEDY}");
            } else if !has_intact_entry {
                error =
                    error!(OutputExists, "the file has changed since slabwise wrote it; {REMEDY}");
            }
            has_intact_entry |= is_intact;
        }
        Err(error.with_path(output))
    }

    /// Checks that the outputs of each claim may be written. Failed claims are checked again with a
    /// freshly read record, because a concurrent run may have written their outputs.
    pub fn check_claims(&self, claims: &[OutputClaim]) -> Vec<Result<()>> {
        let check = |record: &RunRecord, claim: &OutputClaim| {
            claim
                .outputs
                .iter()
                .try_for_each(|output| self.check_replaceable(record, output, claim.source))
        };
        let mut results: Vec<_> =
            claims.par_iter().map(|claim| check(&self.record, claim)).collect();
        let directory =
            self.output_directory.as_deref().filter(|_| results.iter().any(Result::is_err));
        if let Some(Ok(record)) = directory.map(RunRecord::read) {
            for (result, claim) in
                results.iter_mut().zip(claims).filter(|(result, _)| result.is_err())
            {
                *result = check(&record, claim);
            }
        }
        results
    }

    pub fn check_report(&self, path: &Path) -> Result<()> {
        self.check_claims(&[OutputClaim { outputs: vec![path.into()], source: None }]).remove(0)
    }

    /// Fails if a concurrent run of another model has written one of these reports.
    pub fn check_concurrent_reports(&self, paths: &[PathBuf]) -> Result<()> {
        let Some(directory) =
            self.output_directory.as_ref().filter(|_| paths.iter().any(|path| path.exists()))
        else {
            return Ok(());
        };
        let record = RunRecord::read(directory)?;
        paths.iter().try_for_each(|path| self.check_same_model(&record, path))
    }

    /// Marks the reports of an earlier run as stale, for a run that has no scores to replace them.
    /// Returns a warning for each report.
    pub fn mark_stale_reports<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Vec<String> {
        let is_recorded = |path: &&Path| {
            self.output_directory
                .as_ref()
                .is_some_and(|directory| self.record.has_output(directory, path))
        };
        paths.filter(is_recorded).map(rename_to_stale).collect()
    }

    /// Whether the report at `path` is unmodified, and was written with this run's configuration.
    pub fn has_current_report(&self, path: &Path) -> bool {
        let mut outputs = self
            .output_directory
            .iter()
            .flat_map(|directory| self.record.iter_output_writers(directory, path));
        outputs.any(|output| output.is_intact && output.entry.config.satisfies(&self.config))
    }

    /// Fails if the manifest's path contains a file that no run has written.
    pub fn check_manifest(&self) -> Result<()> {
        let Some(directory) = &self.output_directory else { return Ok(()) };
        let path = directory.join(MANIFEST_FILE);
        check_can_write(
            &path,
            self.overwrite_policy != OverwritePolicy::Resume
                || self.record.has_output(directory, &path),
        )
        .or_else(|error| {
            if RunRecord::read(directory)?.has_output(directory, &path) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    /// Writes the manifest for all runs in the record. If the record has grown meanwhile, because
    /// another shard was still running, writes it again, up to three times in total.
    pub fn commit_manifest(&mut self, owner: &str) -> Result<()> {
        let Some(directory) = self.output_directory.clone() else { return Ok(()) };
        let path = directory.join(MANIFEST_FILE);
        StagingDirectory::remove_abandoned([path.clone()].into_iter(), owner);
        self.reload_record()?;
        if !path.exists()
            && self.record.list_completed(&directory, |entry| entry.series.is_some()).is_empty()
        {
            return Ok(());
        }
        for _ in 0..3 {
            let entry_count = self.record.count_case_entries();
            self.check_manifest()?;
            let staging = StagingDirectory::create(vec![path.clone()], owner)?;
            staging.with_staged_path(&path, |staged| {
                write_atomically(staged, |file| write_manifest(&self.record, &directory, file))
            })?;
            self.commit_reports(staging)?;
            self.reload_record()?;
            if self.record.count_case_entries() == entry_count {
                break;
            }
        }
        Ok(())
    }

    /// Marks the outputs of a failed `case` as stale if an earlier run computed them from different
    /// contents of the same input, or with another model. Returns a warning for each output.
    pub fn mark_stale_outputs(&self, case: &Case) -> Vec<String> {
        let Some(directory) = &self.output_directory else {
            let existing = case.iter_outputs().filter(|path| {
                self.overwrite_policy == OverwritePolicy::Overwrite && path.exists()
            });
            return existing
                .map(|path| {
                    format!("{} is from an earlier run, and was not replaced", path.display())
                })
                .collect();
        };
        let source_hashes = self.hash_source(Some(case));
        let is_current = |entry: &RecordEntry| {
            let has_same_input = |input: &Fingerprint| {
                case.list_image_files().is_ok_and(|files| input.matches_files(&files))
            };
            entry.config.has_same_model(&self.config)
                && entry.input.as_ref().is_some_and(has_same_input)
        };
        let mut stale_outputs = BTreeSet::new();
        for output in case.iter_outputs() {
            let mut recorded_outputs = self.record.iter_output_writers(directory, &output);
            let intact_entry =
                recorded_outputs.find_map(|output| output.is_intact.then_some(output.entry));
            if let Some(entry) = intact_entry
                .filter(|entry| entry.source_hashes == source_hashes && !is_current(entry))
            {
                stale_outputs.extend(
                    self.iter_outputs(entry)
                        .filter(|(path, fingerprint)| fingerprint.matches_files(&[path]))
                        .map(|(path, _)| path),
                );
            }
        }
        stale_outputs.iter().map(|path| rename_to_stale(path)).collect()
    }

    /// Yields the outputs of `entry`, except those whose paths lead outside the output directory.
    fn iter_outputs<'a>(
        &self,
        entry: &'a RecordEntry,
    ) -> impl Iterator<Item = (PathBuf, &'a Fingerprint)> {
        let sibling = self.get_output_path("record");
        entry.outputs.iter().filter_map(move |(name, fingerprint)| {
            Some((resolve_sibling_path(&sibling, name.as_ref())?, fingerprint))
        })
    }

    /// Returns [`RecordEntry::source_hashes`] for `case`, or for the reports if it is `None`.
    fn hash_source(&self, case: Option<&Case>) -> Vec<String> {
        let Some(case) = case else { return self.input_hashes.clone() };
        // The path alone is not enough: the directory may now contain another patient's series.
        let series = case.dicom_stack.iter().filter_map(|stack| stack.series_hash.clone());
        [hash_absolute_path(&case.input)].into_iter().chain(series).collect()
    }

    /// Creates the entry of a completed case, and checks that the outputs in `staging` may still
    /// be published.
    pub fn create_completed_entry(
        &self,
        case: &Case,
        staging: Option<&mut StagingDirectory>,
        image_files: &[PathBuf],
    ) -> Result<RecordEntry> {
        let series = self
            .output_directory
            .as_deref()
            .and_then(|directory| SeriesSource::new(case, directory));
        let mut entry = RecordEntry { series, ..self.create_base_entry(Some(case)) };
        let Some(staging) = staging else { return Ok(entry) };
        entry.sidecars = staging
            .add_sidecars(image_files)?
            .iter()
            .map(|path| self.get_output_name(path))
            .collect();
        if let Some(output) =
            case.output.as_deref().filter(|_| self.overwrite_policy == OverwritePolicy::Overwrite)
        {
            staging.discard_old_georeference(output, image_files);
        }
        entry.outputs = self.fingerprint_staged_outputs(staging)?;
        // Files may have appeared since the run began. One with the same content as the staged
        // output comes from a concurrent identical run, and may be replaced.
        let differs = |output: &&PathBuf| {
            !entry
                .outputs
                .get(&self.get_output_name(output))
                .is_some_and(|staged| staged.matches_files(&[output]))
        };
        let outputs = staging
            .outputs
            .iter()
            .filter(|output| output.symlink_metadata().is_ok())
            .filter(differs)
            .cloned()
            .collect();
        let source = Some(OutputSource { case, image_files });
        self.check_claims(&[OutputClaim { outputs, source }]).remove(0)?;
        Ok(entry)
    }

    /// Creates a successful entry without fingerprints, for `case` or else for the reports.
    pub fn create_base_entry(&self, case: Option<&Case>) -> RecordEntry {
        RecordEntry {
            case: case.map(Case::key),
            source_hashes: self.hash_source(case),
            finish_time: unix_time(),
            config: self.config.clone(),
            ..RecordEntry::default()
        }
    }

    pub fn create_failure_entry(&self, case: &Case, error: &Error) -> RecordEntry {
        RecordEntry {
            status: CaseStatus::Failed,
            error_message: Some(self.redactor.redact(&error.to_string())),
            ..self.create_base_entry(Some(case))
        }
    }

    pub fn append_entries<'a>(
        &self,
        entries: impl IntoIterator<Item = &'a RecordEntry>,
    ) -> Result<()> {
        self.record_writer
            .as_ref()
            .map_or(Ok(()), |writer| writer.append(&entries.into_iter().collect::<Vec<_>>()))
    }

    /// Returns the fingerprints by output name, or an empty map if the run has no record.
    fn fingerprint_staged_outputs(
        &self,
        staging: &StagingDirectory,
    ) -> Result<BTreeMap<String, Fingerprint>> {
        let fingerprint_output = |output: &PathBuf| {
            Ok((
                self.get_output_name(output),
                staging.with_staged_path(output, Fingerprint::compute_for_output)?,
            ))
        };
        staging.outputs.iter().filter(|_| self.is_recording()).map(fingerprint_output).collect()
    }

    /// Records and publishes the reports in `staging`. Shards that finish at the same time write the
    /// same reports, so existing reports are replaced without a check.
    pub fn commit_reports(&self, staging: StagingDirectory) -> Result<()> {
        let entry = RecordEntry {
            outputs: self.fingerprint_staged_outputs(&staging)?,
            ..self.create_base_entry(None)
        };
        self.commit_outputs(vec![PendingCommit { entry, staging: Some(staging) }])
            .into_iter()
            .collect()
    }

    /// Lists the files to remove when `entry` is committed: the `.stale` copies of earlier outputs,
    /// and the other outputs of an outdated entry, such as probabilities that would contradict the
    /// new labels.
    fn find_stale_outputs(&self, entry: &RecordEntry) -> Vec<PathBuf> {
        let Some(directory) = &self.output_directory else { return vec![] };
        let is_current = |old: &RecordEntry| {
            old.config.has_same_model(&self.config)
                && old
                    .input
                    .as_ref()
                    .zip(entry.input.as_ref())
                    .is_none_or(|(old, new)| old.has_same_content(new))
        };
        let mut stale_paths = vec![];
        for name in entry.outputs.keys() {
            for old in self.record.get_output_entries(name) {
                let is_replaced =
                    !is_current(old) && old.outputs[name].matches_files(&[directory.join(name)]);
                for (path, fingerprint) in self.iter_outputs(old) {
                    let is_left_over =
                        is_replaced && !entry.outputs.contains_key(&self.get_output_name(&path));
                    let candidates =
                        [Some(append_suffix(&path, STALE_EXTENSION)), is_left_over.then_some(path)];
                    stale_paths.extend(
                        candidates
                            .into_iter()
                            .flatten()
                            .filter(|path| fingerprint.matches_files(&[path])),
                    );
                }
            }
        }
        stale_paths
    }

    /// Appends the entries to the record, and then renames their outputs to the final paths. After
    /// a kill, every file at a final path is therefore complete and recorded. The record and the
    /// directories are synced to disk before this returns one result per commit.
    pub fn commit_outputs(&self, commits: Vec<PendingCommit>) -> Vec<Result<()>> {
        let parents =
            commits.iter().filter_map(|commit| commit.staging.as_ref()?.outputs[0].parent());
        let is_in_output = |path: &Path| {
            self.output_directory.as_ref().is_some_and(|directory| path.starts_with(directory))
        };
        let directories = parents.flat_map(|parent| {
            parent
                .ancestors()
                .enumerate()
                .take_while(|(level, path)| *level == 0 || is_in_output(path))
        });
        let directories: BTreeSet<PathBuf> = directories.map(|(_, path)| path.into()).collect();

        let append_result = self.append_entries(commits.iter().map(|commit| &commit.entry));
        let publish = |PendingCommit { entry, staging }| {
            copy_io_result(&append_result).and_then(|()| {
                staging.map_or(Ok(()), |staging| staging.publish(&self.find_stale_outputs(&entry)))
            })
        };
        let results: Vec<_> = commits.into_par_iter().map(publish).collect();
        let sync_result = directories
            .iter()
            .try_for_each(|directory| sync_directory(directory).with_path(directory));
        results.into_iter().map(|result| result.and(copy_io_result(&sync_result))).collect()
    }
}
