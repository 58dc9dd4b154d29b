//! Migrates a record from version 1 to version 2, which stores no absolute paths and no images.

use std::path::{MAIN_SEPARATOR, Path};

use serde_json::value::RawValue;

use super::entry::{RecordEntry, RunHeader};
use crate::{metrics::Scores, system::fingerprint::hash_bytes};

/// Shortens the absolute paths in error messages.
pub struct PathRedactor {
    /// Absolute directories with a trailing separator, the longest first.
    prefixes: Vec<String>,
}

impl PathRedactor {
    /// A path inside one of `roots` will be shortened to start with the name of that root.
    pub fn new(roots: impl Iterator<Item = impl AsRef<Path>>) -> PathRedactor {
        let to_prefix = |root: &Path| {
            let root = std::path::absolute(root).ok()?;
            let parent = root.parent().filter(|parent| parent.parent().is_some())?;
            Some(format!("{}{MAIN_SEPARATOR}", parent.display()))
        };
        let mut prefixes: Vec<String> = roots.filter_map(|root| to_prefix(root.as_ref())).collect();
        prefixes.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        prefixes.dedup();
        PathRedactor { prefixes }
    }

    /// Shortens the paths in `message`. An absolute path outside the roots keeps only its file name.
    pub fn redact(&self, message: &str) -> String {
        let shortened =
            self.prefixes.iter().fold(message.to_owned(), |text, prefix| text.replace(prefix, ""));
        let shorten_word = |word: &str| {
            let path = Path::new(word.trim_start_matches(['"', '\'', '(']));
            match path.file_name().filter(|_| path.is_absolute()) {
                Some(name) => {
                    format!("{}{}", &word[..word.len() - path.as_os_str().len()], name.display())
                }
                None => word.into(),
            }
        };
        shortened.split(' ').map(shorten_word).collect::<Vec<_>>().join(" ")
    }
}

/// Hashes or removes the stored paths. The images (the `exhibit` key) are dropped during parsing.
pub fn migrate_from_version_1(run: &mut RunHeader, entries: &mut [RecordEntry]) {
    let redactor = PathRedactor::new(run.input_hashes.iter());
    run.input_hashes.iter_mut().for_each(|path| *path = hash_bytes(&*path));
    run.input_errors.iter_mut().for_each(|message| *message = redactor.redact(message));
    let remove_paths = |stored: Box<RawValue>| {
        let mut scores = Scores::from_json(stored.get()).ok()?;
        for case in &mut scores.cases {
            case.prediction_path = None;
            case.ground_truth_path = None;
        }
        RawValue::from_string(scores.to_json().ok()?).ok()
    };
    for entry in entries {
        entry.source_hashes.iter_mut().for_each(|path| *path = hash_bytes(&*path));
        entry.error_message =
            entry.error_message.as_deref().map(|message| redactor.redact(message));
        entry.scores = entry.scores.take().and_then(remove_paths);
    }
}

#[cfg(unix)]
#[test]
fn absolute_paths_are_shortened() {
    let redactor = PathRedactor::new(["/data/Jane Doe/in", "relative/in"].iter());
    assert_eq!(
        redactor
            .redact("/data/Jane Doe/in/a.nii: the grid differs from (/other/labels/a.nii); 1 / 2"),
        "in/a.nii: the grid differs from (a.nii); 1 / 2"
    );
}
