//! The rules that derive case names and output names from paths.

use std::path::{Path, PathBuf};

use crate::{error::join_display, system::filesystem::canonicalize_lenient};

/// The extension that is appended to the outdated outputs of a failed case.
pub const STALE_EXTENSION: &str = ".stale";

/// Joins the components of a relative `path` with `/` on every operating system.
pub fn to_slash_path(path: &Path) -> String {
    join_display(path.iter().map(|component| component.to_string_lossy()), "/")
}

/// Returns `path` relative to `root`, or its file name if it is `root` itself or outside `root`.
pub fn to_relative_path(path: &Path, root: &Path) -> PathBuf {
    let get_file_name = |path: &Path| path.file_name().map(PathBuf::from);
    match path.strip_prefix(root) {
        Ok(relative) if relative.file_name().is_some() => {
            relative.components().filter(|component| component.as_os_str() != ".").collect()
        }
        _ => get_file_name(path)
            .or_else(|| get_file_name(&canonicalize_lenient(path)))
            .unwrap_or("image".into()),
    }
}

/// Returns the name of the case whose probabilities, masks or preview would be called `name`.
pub fn strip_auxiliary_suffix(name: &str) -> Option<&str> {
    ["_probabilities", "_masks", "_preview"]
        .into_iter()
        .find_map(|suffix| name.strip_suffix(suffix))
}
