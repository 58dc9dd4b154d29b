//! Identifies an input image by its path and, for DICOM, its stack.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::dicom::DicomStack;

/// The location of an input image.
#[derive(Clone, Debug, Default)]
pub struct ImagePath {
    pub path: PathBuf,
    /// The DICOM stack, if the files are already grouped. `path` is then its file or directory.
    pub dicom_stack: Option<Arc<DicomStack>>,
}

impl From<&Path> for ImagePath {
    fn from(path: &Path) -> ImagePath {
        ImagePath { path: path.into(), dicom_stack: None }
    }
}
