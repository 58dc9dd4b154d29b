//! Finds and reads the TOML recipe of an ONNX file.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{
    error::{PathContext, Result, error, join_display},
    model::Settings,
    system::filesystem::canonicalize_lenient,
};

/// Lists the files named `x.toml` or `x.onnx.toml`, in any letter case, next to the model `x.onnx`.
fn list_candidates(model: &Path) -> Vec<PathBuf> {
    let names = [model.with_extension("toml"), model.with_added_extension("toml")];
    // A directory may allow opening its files without allowing a listing.
    let Ok(entries) = fs::read_dir(model.with_file_name(".")) else {
        return names.into_iter().filter(|path| path.exists()).collect();
    };
    let is_recipe = |name: &std::ffi::OsString| {
        names
            .iter()
            .filter_map(|path| path.file_name())
            .any(|expected| name.eq_ignore_ascii_case(expected))
    };
    let matches = entries.flatten().map(|entry| entry.file_name()).filter(is_recipe);
    matches.map(|name| model.with_file_name(name)).collect()
}

/// Finds the recipe next to `model` or, if that is a symbolic link without one, next to its target.
pub fn find_recipe(model: &Path) -> Result<Option<PathBuf>> {
    let mut candidates = list_candidates(model);
    if candidates.is_empty() && model.is_symlink() {
        candidates = list_candidates(&canonicalize_lenient(model));
    }
    // On a case-sensitive file system, `a.onnx` and `A.onnx` can have separate recipes.
    let stem = model.file_stem().unwrap_or_default().as_encoded_bytes();
    let has_same_case = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(stem))
    };
    if candidates.iter().any(has_same_case) {
        candidates.retain(has_same_case);
    }
    candidates.sort();
    match &candidates[..] {
        [] | [_] => Ok(candidates.pop()),
        _ => Err(error!(
            Invalid,
            "the model has several recipes, {}; remove all but one",
            join_display(candidates.iter().map(|path| path.display()), " and ")
        )),
    }
}

pub fn read_recipe(path: &Path) -> Result<Settings> {
    let text = fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => error!(
            CorruptFile,
            source = error,
            "the recipe cannot be read ({error}); expected a TOML file in UTF-8"
        ),
        kind => error!(Io, source = kind, "the recipe cannot be read ({error})"),
    });
    text.and_then(|text| Settings::parse(&text)).with_path(path)
}
