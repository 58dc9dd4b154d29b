//! Lists directories, and classifies their files as images, DICOM series or other files.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use walkdir::{DirEntry, WalkDir};

use crate::{
    batch::naming::{STALE_EXTENSION, to_relative_path},
    error::{Error, PathContext, Result, error},
    io::{FileFormat, FormatKind, ImagePath, SkippedFile, dicom},
    system::filesystem::{canonicalize_lenient, is_hidden},
};

pub struct ImageEntry {
    /// The path relative to `root`, without its extension.
    pub stem: PathBuf,
    pub format: FileFormat,
    pub input: ImagePath,
    /// The input directory that contains the image.
    pub root: PathBuf,
}

/// The files in one input directory, or files of one directory that the user passed individually.
#[derive(Default)]
pub struct FileGroup {
    pub root: PathBuf,
    pub files: Vec<PathBuf>,
    /// Raw data files that lack their header.
    pub headerless_files: Vec<PathBuf>,
    /// An error for each subdirectory that cannot be listed.
    pub errors: Vec<Error>,
}

#[derive(Default)]
pub struct DiscoveredFiles {
    /// The images, sorted by path.
    pub images: Vec<ImageEntry>,
    /// The files that have no supported image format.
    pub ignored_files: Vec<PathBuf>,
    /// Each DICOM file that is not segmented, with the reason.
    pub skipped: Vec<SkippedFile>,
    pub errors: Vec<Error>,
    /// Whether any file of this group belongs to a DICOM stack, which another group may list.
    pub shares_stack: bool,
}

/// Returns the images of each group. A DICOM series may have files in several groups. A DICOM SEG
/// counts as an image only if `are_labels` is true.
pub fn classify_files(groups: Vec<FileGroup>, are_labels: bool) -> Vec<DiscoveredFiles> {
    let mut results = vec![];
    let mut roots = vec![];
    let mut dicom_files = vec![];
    let mut group_indices = HashMap::new();
    for (index, FileGroup { root, files, headerless_files, errors }) in
        groups.into_iter().enumerate()
    {
        let mut discovered = DiscoveredFiles { errors, ..DiscoveredFiles::default() };
        for path in files {
            match FileFormat::detect(&path) {
                Some((FileFormat { kind: FormatKind::Dicom, .. }, _)) => {
                    group_indices.insert(path.clone(), index);
                    dicom_files.push(path);
                }
                Some((format, stem)) => {
                    let input = ImagePath::from(&*path);
                    discovered.images.push(ImageEntry {
                        stem: to_relative_path(&stem, &root),
                        format,
                        input,
                        root: root.clone(),
                    });
                }
                None => discovered.ignored_files.push(path),
            }
        }
        discovered.ignored_files.extend(headerless_files);
        results.push(discovered);
        roots.push(root);
    }
    let unknown_files = results
        .iter()
        .filter(|_| !dicom_files.is_empty())
        .flat_map(|discovered| &discovered.ignored_files);
    let fragments: Vec<PathBuf> =
        unknown_files.filter(|path| dicom::is_fragment(path)).cloned().collect();
    let dicom::SeriesList { stacks, skipped, .. } =
        dicom::group_into_series(&dicom_files, &fragments, are_labels);
    for stack in stacks {
        let indices = || stack.files.iter().filter_map(|file| group_indices.get(file).copied());
        indices().for_each(|index| results[index].shares_stack = true);
        let index = indices().next().expect("a stack has a DICOM file");
        let is_in_root = stack.files.iter().all(|file| file.starts_with(&roots[index]));
        let root = if is_in_root { roots[index].clone() } else { stack.location.clone() };
        let stem = to_relative_path(&stack.stem, &root);
        let input = ImagePath { path: stack.location.clone(), dicom_stack: Some(Arc::new(stack)) };
        results[index].images.push(ImageEntry { stem, format: FileFormat::DICOM, input, root });
    }
    for file in skipped {
        results[group_indices[&file.path]].skipped.push(file);
    }
    for discovered in &mut results {
        discovered.images.sort_by(|a, b| (&a.input.path, &a.stem).cmp(&(&b.input.path, &b.stem)));
    }
    results
}

/// Lists `directory` recursively, except hidden entries, stale outputs and the `excluded` paths.
pub fn list_directory(directory: &Path, excluded: &[&Path]) -> Result<FileGroup> {
    let excluded: Vec<PathBuf> = excluded.iter().map(|path| canonicalize_lenient(path)).collect();
    let is_included = |entry: &DirEntry| {
        let is_named = excluded.iter().any(|path| path.file_name() == Some(entry.file_name()));
        let is_excluded = || {
            (entry.file_type().is_dir() || is_named)
                && excluded.contains(&canonicalize_lenient(entry.path()))
        };
        let is_stale = entry.file_name().as_encoded_bytes().ends_with(STALE_EXTENSION.as_bytes());
        entry.depth() == 0 || !(is_hidden(entry.path()) || is_stale || is_excluded())
    };
    let mut entries = WalkDir::new(directory)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_included);
    let mut group = FileGroup { root: directory.into(), ..FileGroup::default() };
    while let Some(entry) = entries.next() {
        let path = match entry {
            Ok(entry) if !entry.file_type().is_dir() => entry.into_path(),
            Ok(entry) if FileFormat::is_non_image_directory(entry.path()) => continue,
            Ok(image) => {
                entries.skip_current_dir();
                image.into_path()
            }
            Err(error) => match error.path() {
                Some(path) if error.loop_ancestor().is_some() || is_hidden(path) => continue,
                // A broken symbolic link is kept, so that its case fails with an error message.
                Some(path) if path.is_symlink() && !path.exists() => path.to_owned(),
                Some(path) if error.depth() > 0 => {
                    let error = create_listing_error(
                        &error,
                        "; make it readable, or move it out of the input directory",
                    );
                    group.errors.push(error.with_path(path));
                    continue;
                }
                _ => {
                    return Err(create_listing_error(&error, "")).with_path(directory);
                }
            },
        };
        match FileFormat::has_detached_header(&path) {
            None => group.files.push(path),
            Some(false) => group.headerless_files.push(path),
            Some(true) => {}
        }
    }
    Ok(group)
}

fn create_listing_error(error: &walkdir::Error, remedy: &str) -> Error {
    let kind = error.io_error().map_or(ErrorKind::Other, io::Error::kind);
    let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
    error!(Io, source = kind, "the directory cannot be searched ({cause}){remedy}")
}

/// Lists `directory` recursively and classifies its files.
pub fn find_images(
    directory: &Path,
    excluded: &[&Path],
    are_labels: bool,
) -> Result<DiscoveredFiles> {
    Ok(classify_files(vec![list_directory(directory, excluded)?], are_labels).remove(0))
}
