//! Replaces the DICOM reader in builds without the `dicom` cargo feature.

use std::path::PathBuf;

use super::series_list::{SeriesInfo, SeriesList, create_file_stack};
use crate::{
    error::{Result, error},
    io::formats::{ImagePath, LazyImage, ReadMode},
};

/// Makes each file a separate stack, so that [`open`] reports an error for it.
pub fn group_into_series(
    files: &[PathBuf],
    _fragments: &[PathBuf],
    _among_labels: bool,
) -> SeriesList {
    let stacks = files.iter().map(|path| create_file_stack(path, SeriesInfo::default())).collect();
    SeriesList { stacks, skipped: vec![] }
}

pub fn open(_: &ImagePath, _: ReadMode) -> Result<LazyImage> {
    Err(error!(
        Unsupported,
        "this build of slabwise cannot read DICOM; rebuild it with the cargo feature `dicom`"
    ))
}
