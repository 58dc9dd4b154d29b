//! Reads and writes the record of the runs into an output directory.
//!
//! Each run appends JSON lines to a separate file, so concurrent runs on many machines need no lock.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    entry::{ConfigFingerprints, RecordEntry, RunHeader},
    migration::migrate_from_version_1,
};
use crate::{
    batch::naming::{strip_auxiliary_suffix, to_slash_path},
    error::{PathContext, Result, ensure, error},
    system::filesystem::{sync_directory, sync_file, write_atomically},
};

const RECORD_FILE_PREFIX: &str = ".slabwise-record-";
const RECORD_FORMAT: &str = "slabwise-record";
const RECORD_VERSION: u32 = 2;

/// The first line of a record file.
#[derive(Serialize, Deserialize)]
struct VersionedHeader<T> {
    format: String,
    version: u32,
    run: T,
}

fn serialize_lines(lines: &[impl Serialize], writer: &mut impl Write) -> io::Result<()> {
    lines.iter().try_for_each(|line| {
        serde_json::to_writer(&mut *writer, line)?;
        writer.write_all(b"\n")
    })
}

/// The contents of one run's file, in the current version.
struct RecordFile {
    stored_version: u32,
    run: RunHeader,
    entries: Vec<RecordEntry>,
}

impl RecordFile {
    /// Skips lines that cannot be parsed, such as one that a kill or a full disk has truncated.
    /// Returns `None` if that applies to the header.
    fn parse(file: File) -> Result<Option<RecordFile>> {
        let mut lines = BufReader::new(file).split(b'\n');
        let first_line = lines.next().transpose()?.unwrap_or_default();
        let Ok(VersionedHeader::<&RawValue> { version, run, .. }) =
            serde_json::from_slice(&first_line)
        else {
            return Ok(None);
        };
        ensure!(
            version <= RECORD_VERSION,
            Unsupported,
            "the run record has format version {version}, but this release reads versions up to \
             {RECORD_VERSION}; upgrade slabwise to continue the run"
        );
        let Ok(mut run) = serde_json::from_str(run.get()) else { return Ok(None) };
        let mut entries = vec![];
        for line in lines {
            entries.extend(serde_json::from_slice(&line?).ok());
        }
        if version == 1 {
            migrate_from_version_1(&mut run, &mut entries);
        }
        Ok(Some(RecordFile { stored_version: version, run, entries }))
    }

    /// Replaces the file at `path` with its migration to the current version.
    fn upgrade(path: &Path) -> Result<()> {
        let Some(RecordFile { run, entries, .. }) = RecordFile::parse(File::open(path)?)? else {
            return Ok(());
        };
        write_atomically(path, |file| {
            serialize_lines(
                &[VersionedHeader { format: RECORD_FORMAT.into(), version: RECORD_VERSION, run }],
                file,
            )?;
            Ok(serialize_lines(&entries, file)?)
        })
    }
}

/// The merged contents of all record files in an output directory, in chronological order.
#[derive(Default)]
pub struct RunRecord {
    pub runs: Vec<RunHeader>,
    /// The record files that this user has no permission to read.
    pub unreadable_files: Vec<PathBuf>,
    /// The case keys of each run that was allowed to overwrite outputs, by the run's `list_hash`.
    overwritten_lists: HashMap<String, HashSet<String>>,
    /// The record files that have an earlier format version.
    outdated_files: Vec<PathBuf>,
    entries: Vec<RecordEntry>,
    /// The indices into `entries`, by case key and by output name.
    indices_by_case: HashMap<String, Vec<usize>>,
    indices_by_output: HashMap<String, Vec<usize>>,
}

impl RunRecord {
    /// Returns an empty record if `directory` has no record files or does not exist.
    pub fn read(directory: &Path) -> Result<RunRecord> {
        let mut record = RunRecord::default();
        let entries = match fs::read_dir(directory.join(".")) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(record);
            }
            Err(error) => {
                let error = error!(
                    Io,
                    source = error,
                    "the directory cannot be listed to find the record of earlier runs ({error}); \
                     check its permissions and its file system"
                );
                return Err(error.with_path(directory));
            }
            Ok(entries) => entries,
        };
        for entry in entries {
            let path = entry.with_path(directory)?.path();
            if path.file_name().is_some_and(|name| {
                name.as_encoded_bytes().starts_with(RECORD_FILE_PREFIX.as_bytes())
            }) {
                record.load_file(&path).with_path(&path)?;
            }
        }
        record.runs.sort_by(|a, b| a.start_time.total_cmp(&b.start_time));
        record.entries.sort_by(|a, b| a.finish_time.total_cmp(&b.finish_time));
        let list_hashes: HashSet<&String> =
            record.runs.iter().filter(|run| run.overwrite).map(|run| &run.list_hash).collect();
        let to_entry = |list_hash: &String| {
            Some((list_hash.clone(), record.get_case_keys(list_hash)?.iter().cloned().collect()))
        };
        record.overwritten_lists = list_hashes.into_iter().filter_map(to_entry).collect();
        for (index, RecordEntry { case, outputs, .. }) in record.entries.iter().enumerate() {
            case.iter()
                .for_each(|key| record.indices_by_case.entry(key.clone()).or_default().push(index));
            outputs.keys().for_each(|name| {
                record.indices_by_output.entry(name.clone()).or_default().push(index)
            });
        }
        Ok(record)
    }

    fn load_file(&mut self, path: &Path) -> Result<()> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                self.unreadable_files.push(path.into());
                return Ok(());
            }
            result => result?,
        };
        if let Some(RecordFile { stored_version, run, mut entries }) = RecordFile::parse(file)? {
            self.outdated_files.extend((stored_version < RECORD_VERSION).then(|| path.into()));
            self.runs.push(run);
            self.entries.append(&mut entries);
        }
        Ok(())
    }

    /// Rewrites the files of an earlier version, which removes their paths and images. Errors are
    /// ignored: a file that cannot be replaced, such as another user's, can still be read.
    pub fn upgrade_files(&self) {
        self.outdated_files.iter().for_each(|path| _ = RecordFile::upgrade(path));
    }

    /// Whether a later run with the model and recipe of `config` was allowed to replace the outputs
    /// of `entry`. Such a run can resume without `overwrite`.
    pub fn is_superseded(&self, entry: &RecordEntry, config: &ConfigFingerprints) -> bool {
        let includes_entry = |run: &RunHeader| match &entry.case {
            Some(case) => {
                self.overwritten_lists.get(&run.list_hash).is_some_and(|cases| cases.contains(case))
            }
            None => run.input_hashes == entry.source_hashes && run.config.scoring.is_some(),
        };
        let mut later_runs =
            self.runs.iter().rev().take_while(|run| run.start_time > entry.finish_time);
        later_runs
            .any(|run| run.overwrite && run.config.has_same_model(config) && includes_entry(run))
    }

    /// Counts the entries of cases, excluding those of reports.
    pub fn count_case_entries(&self) -> usize {
        self.indices_by_case.values().map(Vec::len).sum()
    }

    /// Returns, by case key, the latest entry that passes `is_selected` and whose outputs in
    /// `directory` are intact. An entry with outputs is preferred to one without.
    pub fn list_completed(
        &self,
        directory: &Path,
        is_selected: impl Fn(&RecordEntry) -> bool,
    ) -> BTreeMap<&str, &RecordEntry> {
        let find_latest = |indices| {
            let intact = self
                .iter_latest_first(Some(indices))
                .filter(|entry| is_selected(entry) && entry.is_intact(directory));
            intact.min_by_key(|entry| entry.outputs.is_empty())
        };
        self.indices_by_case
            .iter()
            .filter_map(|(case, indices)| Some((case.as_str(), find_latest(indices)?)))
            .collect()
    }

    /// Yields the entries that list the output `name`, latest first.
    pub fn get_output_entries(&self, name: &str) -> impl Iterator<Item = &RecordEntry> + use<'_> {
        self.iter_latest_first(self.indices_by_output.get(name))
    }

    /// Whether the record lists `path` as the probabilities, masks or preview of another case.
    /// `name` is the case name that `path` would have.
    pub fn has_auxiliary_output(&self, directory: &Path, path: &Path, name: &str) -> bool {
        let is_other_case =
            |entry: &RecordEntry| entry.case.as_ref().is_some_and(|key| !key.starts_with(name));
        strip_auxiliary_suffix(name).is_some()
            && self
                .iter_output_writers(directory, path)
                .any(|output| output.is_intact && is_other_case(output.entry))
    }

    fn iter_latest_first(
        &self,
        indices: Option<&Vec<usize>>,
    ) -> impl Iterator<Item = &RecordEntry> + use<'_> {
        indices.cloned().unwrap_or_default().into_iter().rev().map(|index| &self.entries[index])
    }

    /// Yields the entries of the case with the key `case` that satisfy `config`, latest first.
    pub fn iter_case_entries<'a>(
        &'a self,
        case: &str,
        config: &'a ConfigFingerprints,
    ) -> impl Iterator<Item = &'a RecordEntry> + use<'a> {
        self.iter_latest_first(self.indices_by_case.get(case))
            .filter(|entry| entry.config.satisfies(config))
    }

    /// Yields the entries that list `path` as an output, latest first. `directory` is the output
    /// directory that this record was read from.
    pub fn iter_output_writers<'a>(
        &'a self,
        directory: &Path,
        path: &'a Path,
    ) -> impl Iterator<Item = RecordedOutput<'a>> + use<'a> {
        let name = path.strip_prefix(directory).map_or_default(to_slash_path);
        self.iter_latest_first(self.indices_by_output.get(&name)).map(move |entry| RecordedOutput {
            entry,
            is_intact: entry.outputs[&name].matches_files(&[path]),
        })
    }

    /// Whether `path` is an unmodified output of a run into `directory`.
    pub fn has_output(&self, directory: &Path, path: &Path) -> bool {
        self.iter_output_writers(directory, path).any(|output| output.is_intact)
    }

    /// Returns the keys of the case list with the hash `list_hash`, which covers all shards.
    pub fn get_case_keys(&self, list_hash: &str) -> Option<&[String]> {
        self.runs
            .iter()
            .filter(|run| run.list_hash == list_hash)
            .find_map(|run| run.case_keys.as_deref())
    }
}

/// A record entry that lists a given output path.
pub struct RecordedOutput<'a> {
    pub entry: &'a RecordEntry,
    /// Whether the file at that path still matches the entry's fingerprint.
    pub is_intact: bool,
}

/// Appends to the record file of the current run.
pub struct RecordWriter {
    path: PathBuf,
    file: File,
}

impl RecordWriter {
    pub fn create(directory: &Path, run: RunHeader) -> Result<RecordWriter> {
        // The seed of std's hashers is random in each process.
        let random_id =
            std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
        let path = directory
            .join(format!("{RECORD_FILE_PREFIX}{}-{random_id:016x}.jsonl", run.start_time as u64));
        let file = File::options().append(true).create_new(true).open(&path).with_path(&path)?;
        let writer = RecordWriter { path, file };
        writer.write_lines(
            "",
            &[VersionedHeader { format: RECORD_FORMAT.into(), version: RECORD_VERSION, run }],
        )?;
        sync_directory(directory).map(|()| writer)
    }

    /// Appends `entries`, and syncs the file to disk.
    pub fn append(&self, entries: &[&RecordEntry]) -> Result<()> {
        // The leading newline terminates a line that an earlier failed write may have truncated.
        if entries.is_empty() { Ok(()) } else { self.write_lines("\n", entries) }
    }

    fn write_lines(&self, prefix: &str, lines: &[impl Serialize]) -> Result<()> {
        let mut bytes = Vec::from(prefix);
        serialize_lines(lines, &mut bytes)?;
        let result = (&self.file).write_all(&bytes).and_then(|()| sync_file(&self.file));
        result
            .map_err(|error| {
                error!(
                    Io,
                    source = error,
                    "the run record cannot be written ({error}); free some disk space, and run \
                     the command again"
                )
            })
            .with_path(&self.path)
    }
}
