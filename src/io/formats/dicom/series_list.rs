//! Defines the result of grouping DICOM files into stacks, independently of the DICOM parser.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, error},
    io::formats::{FileFormat, SkippedFile},
};

/// The attributes that identify a series to a user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SeriesInfo {
    pub modality: String,
    pub number: Option<i64>,
    pub description: String,
}

/// The file counts of a series that has fewer files than its headers declare.
#[derive(Clone, Copy, Debug)]
pub struct IncompleteSeries {
    pub actual_count: usize,
    pub declared_count: usize,
}

/// The slices of one series that form one image.
#[derive(Clone, Debug, Default)]
pub struct DicomStack {
    /// The only file, or the deepest directory that contains all files.
    pub location: PathBuf,
    /// The path from which output names derive, without an extension. It includes no patient
    /// attribute.
    pub stem: PathBuf,
    /// The files in path order, followed by any unreadable files that may belong to the stack.
    pub files: Vec<PathBuf>,
    /// The frame indices, if the only file contains several stacks.
    #[cfg_attr(not(feature = "dicom"), expect(dead_code))]
    pub frames: Option<Vec<usize>>,
    pub info: SeriesInfo,
    /// The hash of the series identifiers, if the stack has several files.
    pub series_hash: Option<String>,
    pub incomplete_series: Option<IncompleteSeries>,
}

impl DicomStack {
    /// Fails if the series has fewer files than its headers declare.
    #[cfg_attr(not(feature = "dicom"), expect(dead_code))]
    pub fn check_complete(&self) -> Result<()> {
        let Some(IncompleteSeries { actual_count, declared_count }) = self.incomplete_series else {
            return Ok(());
        };
        Err(error!(
            Invalid,
            "the series has {actual_count} of the {declared_count} slices that its headers \
             declare; add the missing files, or pass `partial_series=True` if they were omitted \
             intentionally"
        ))
    }
}

pub struct SeriesList {
    pub stacks: Vec<DicomStack>,
    /// The files that are in no stack.
    pub skipped: Vec<SkippedFile>,
}

/// Converts a modality name from a model's metadata to its DICOM code.
pub fn parse_modality(name: &str) -> Option<&'static str> {
    match name.trim().to_uppercase().as_str() {
        "CT" => Some("CT"),
        "MR" | "MRI" => Some("MR"),
        "PT" | "PET" => Some("PT"),
        _ => None,
    }
}

/// Creates a stack that consists of all frames of one file.
pub fn create_file_stack(path: &Path, info: SeriesInfo) -> DicomStack {
    let stem = FileFormat::detect(path).map_or_default(|(_, stem)| stem);
    DicomStack {
        location: path.into(),
        stem,
        files: vec![path.into()],
        info,
        ..DicomStack::default()
    }
}
