//! An input file that is not used, and the reason.

use std::path::PathBuf;

pub struct SkippedFile {
    pub path: PathBuf,
    /// The text that completes the sentence "skipping PATH, which ...".
    pub reason: String,
}
