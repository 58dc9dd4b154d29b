//! The lines of a record file. Their keys are a stored format, which `docs/runs.md` describes.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    batch::{
        Case,
        naming::{to_relative_path, to_slash_path},
    },
    io::dicom::SeriesInfo,
    model::ModelFingerprints,
    system::fingerprint::{FINGERPRINT_VERSION, Fingerprint},
};

/// Returns the current time in seconds since 1970.
pub fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |duration| duration.as_secs_f64())
}

/// The fingerprints of the configuration that determines the results of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigFingerprints {
    /// Fingerprints of different versions cannot be compared.
    #[serde(default = "get_first_version")]
    pub version: u32,
    pub model: String,
    pub recipe: String,
    /// `None` if the run does not score its cases.
    pub scoring: Option<String>,
}

fn get_first_version() -> u32 {
    1
}

impl ConfigFingerprints {
    pub fn new(model: ModelFingerprints, scoring: Option<String>) -> ConfigFingerprints {
        let ModelFingerprints { network, recipe } = model;
        ConfigFingerprints { version: FINGERPRINT_VERSION, model: network, recipe, scoring }
    }

    /// Whether both the model and the recipe are the same.
    pub fn has_same_model(&self, other: &ConfigFingerprints) -> bool {
        (self.version, &self.model, &self.recipe) == (other.version, &other.model, &other.recipe)
    }

    /// Whether a run with the `requested` configuration can reuse results of this configuration.
    pub fn satisfies(&self, requested: &ConfigFingerprints) -> bool {
        self.has_same_model(requested)
            && (requested.scoring.is_none() || self.scoring == requested.scoring)
    }
}

/// The description of a run, in the first line of its record file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunHeader {
    #[serde(rename = "started")]
    pub start_time: f64,
    /// The hash of the absolute path of each input.
    #[serde(rename = "inputs")]
    pub input_hashes: Vec<String>,
    /// The key of the run's `CaseQuery` in the user's cache directory.
    #[serde(rename = "query")]
    pub query_key: Option<String>,
    /// Whether the run was allowed to replace the outputs of another model.
    #[serde(default)]
    pub overwrite: bool,
    pub shard: String,
    /// The hash of the case list whose order assigned the cases to the shards.
    #[serde(rename = "partition")]
    pub base_list_hash: Option<String>,
    #[serde(rename = "setup")]
    pub config: ConfigFingerprints,
    /// The hash of the list of case keys of all shards.
    #[serde(rename = "list")]
    pub list_hash: String,
    /// The list that `list_hash` identifies, or `None` if an earlier run has stored it.
    #[serde(rename = "cases")]
    pub case_keys: Option<Vec<String>>,
    /// The messages of `CaseList::input_errors`, without absolute paths.
    #[serde(rename = "unpaired")]
    pub input_errors: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaseStatus {
    /// The entry is written before the outputs are renamed to their final paths, so it is valid
    /// only while the files at those paths match its fingerprints.
    #[default]
    Done,
    Failed,
}

/// The result of one case, or the reports of a run. Every line after the first is an entry.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecordEntry {
    /// The key of the case, or `None` for the reports of the run.
    pub case: Option<String>,
    /// For a case, the hashes of its absolute input path and of its DICOM series. For reports, the
    /// run's `input_hashes`.
    #[serde(rename = "source")]
    pub source_hashes: Vec<String>,
    #[serde(rename = "outcome")]
    pub status: CaseStatus,
    #[serde(rename = "cause")]
    pub error_message: Option<String>,
    #[serde(rename = "finished")]
    pub finish_time: f64,
    #[serde(rename = "seconds")]
    pub stage_seconds: BTreeMap<String, f64>,
    #[serde(rename = "setup")]
    pub config: ConfigFingerprints,
    pub input: Option<Fingerprint>,
    #[serde(rename = "truth")]
    pub ground_truth: Option<Fingerprint>,
    /// The fingerprint of each output, by its path relative to the output directory.
    pub outputs: BTreeMap<String, Fingerprint>,
    /// The keys of `outputs` that only describe another output, such as world files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sidecars: Vec<String>,
    /// A `scores.json` document with only this case, and without file paths.
    pub scores: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub series: Option<SeriesSource>,
}

impl RecordEntry {
    /// Whether all outputs of this entry exist unmodified in `directory`.
    pub fn is_intact(&self, directory: &Path) -> bool {
        self.outputs
            .iter()
            .all(|(name, fingerprint)| fingerprint.matches_files(&[directory.join(name)]))
    }
}

/// The series and source files of a DICOM case, from which `manifest.csv` is written.
#[derive(Clone, Serialize, Deserialize)]
pub struct SeriesSource {
    #[serde(flatten)]
    pub info: SeriesInfo,
    /// The label map's path relative to the output directory. It is empty if none was written.
    pub output: String,
    /// The paths of the slices, relative to the input directory.
    pub files: Vec<String>,
}

impl SeriesSource {
    /// Returns `None` unless `case` is DICOM.
    pub fn new(case: &Case, output_directory: &Path) -> Option<SeriesSource> {
        let stack = case.dicom_stack.as_ref()?;
        Some(SeriesSource {
            info: stack.info.clone(),
            output: case
                .output
                .as_ref()
                .map_or_default(|path| to_slash_path(&to_relative_path(path, output_directory))),
            files: stack
                .files
                .iter()
                .map(|file| to_slash_path(&to_relative_path(file, &case.root)))
                .collect(),
        })
    }
}
