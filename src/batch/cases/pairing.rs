//! Matches each case by name with a file in another directory, such as its ground truth.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use super::discovery::{ImageEntry, find_images};
use crate::{
    batch::{
        Case,
        naming::{strip_auxiliary_suffix, to_slash_path},
        record::run_record::RunRecord,
    },
    error::{Error, PathContext, Result, error},
    io::{FileFormat, ImagePath},
    system::filesystem::is_same_file,
};

/// An index of the images in a directory.
pub struct FileMatcher {
    directory: PathBuf,
    /// The noun for these files in error messages.
    file_kind: &'static str,
    /// The key is the path relative to `directory`, in lowercase and without its extension.
    files_by_name: BTreeMap<String, Vec<ImagePath>>,
    /// An error for each subdirectory that cannot be listed.
    pub errors: Vec<Error>,
    /// The files that were a candidate for some case, or are the input of a case.
    referenced_paths: HashSet<PathBuf>,
    /// The files that are assigned to a case.
    matched_paths: HashSet<PathBuf>,
}

/// A file that was not a candidate for any case.
pub struct UnmatchedFile<'a> {
    pub path: &'a Path,
    /// Whether it is named like the probabilities, masks or preview of another file.
    pub is_auxiliary: bool,
}

impl FileMatcher {
    pub fn from_directory(
        directory: &Path,
        are_labels: bool,
        excluded: &[&Path],
    ) -> Result<FileMatcher> {
        let mut files_by_name = BTreeMap::<_, Vec<_>>::new();
        let discovered = find_images(directory, excluded, are_labels)?;
        let record = RunRecord::read(directory)?;
        for ImageEntry { stem, input, .. } in discovered.images {
            let name = to_slash_path(&stem);
            if !record.has_auxiliary_output(directory, &input.path, &name) {
                files_by_name.entry(name.to_lowercase()).or_default().push(input);
            }
        }
        Ok(FileMatcher {
            directory: directory.into(),
            file_kind: if are_labels { "ground truth" } else { "image" },
            errors: discovered.errors,
            files_by_name,
            referenced_paths: HashSet::new(),
            matched_paths: HashSet::new(),
        })
    }

    pub fn iter_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files_by_name.values().flatten().map(|input| &input.path)
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.files_by_name.contains_key(&name.to_lowercase())
    }

    /// Returns the file with the name of `case`, with or without the suffix `_0000`. A file is
    /// matched at most once, and with the case's input itself only if `allows_input` is true.
    pub fn match_case(&mut self, case: &Case, allows_input: bool) -> Result<ImagePath> {
        let case_name = case.name().to_lowercase();
        let alternative_name = case_name
            .strip_suffix("_0000")
            .map_or_else(|| format!("{case_name}_0000"), String::from);
        let mut candidates: Vec<&ImagePath> = vec![];
        for name in [case_name, alternative_name] {
            let inputs = self.files_by_name.get(&name).filter(|_| candidates.is_empty());
            for input in inputs.into_iter().flatten() {
                if allows_input || !is_same_file(&input.path, &case.input) {
                    candidates.push(input);
                } else {
                    self.referenced_paths.insert(input.path.clone());
                }
            }
        }
        let has_same_letter_case = |input: &&ImagePath| {
            FileFormat::split_extension(&input.path)
                .is_some_and(|(_, stem)| stem.ends_with(&case.stem))
        };
        if candidates.iter().any(has_same_letter_case) {
            candidates.retain(has_same_letter_case);
        }
        self.referenced_paths.extend(candidates.iter().map(|input| input.path.clone()));
        // Several DICOM series may have one directory as their path.
        let get_key = |input: &ImagePath| {
            input.dicom_stack.as_ref().map_or(&input.path, |stack| &stack.stem).clone()
        };
        let file_kind = self.file_kind;
        let result = match candidates[..] {
            [] => Err(error!(
                Invalid,
                "the case has no {file_kind} file with the same name in {}",
                self.directory.display()
            )),
            [input] if self.matched_paths.insert(get_key(input)) => Ok(input.clone()),
            [input] => Err(error!(
                Invalid,
                "the {file_kind} file {} also matches another case; rename one of the cases",
                input.path.display()
            )),
            [first, second, ..] => Err(error!(
                Invalid,
                "the case matches two {file_kind} files, {} and {}; remove one",
                first.path.display(),
                second.path.display()
            )),
        };
        result.with_path(&case.input)
    }

    pub fn iter_unmatched(&self) -> impl Iterator<Item = UnmatchedFile<'_>> {
        let files = self.files_by_name.iter().flat_map(|(name, inputs)| {
            let is_auxiliary = strip_auxiliary_suffix(name)
                .is_some_and(|case| self.files_by_name.contains_key(case));
            inputs.iter().map(move |input| UnmatchedFile { path: &input.path, is_auxiliary })
        });
        files.filter(|file| !self.referenced_paths.contains(file.path))
    }
}
