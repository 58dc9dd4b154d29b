//! Recognizes DICOM files by their content.

use std::{fs::File, io::Read, path::Path};

/// The size of the 128-byte preamble and the `DICM` magic string.
pub const MAGIC_END_OFFSET: usize = 132;

/// Whether `path` is a file with the DICOM magic string, regardless of its extension.
pub fn has_dicm_magic(path: &Path) -> bool {
    let mut start = [0; MAGIC_END_OFFSET];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.ends_with(b"DICM")
}

/// Whether `path` is a file that is too short for [`has_dicm_magic`], as after an interrupted copy.
pub fn is_fragment(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.len() < MAGIC_END_OFFSET as u64)
}
