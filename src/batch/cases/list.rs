//! The list of cases of a run, and the pairing of each case with its other input files.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    iter::repeat,
    path::{Path, PathBuf},
};

use super::{
    discovery::{FileGroup, ImageEntry, classify_files, find_images, list_directory},
    pairing::{FileMatcher, UnmatchedFile},
    query::CaseQuery,
};
use crate::{
    batch::{
        Case, catch_case_panic, naming::strip_auxiliary_suffix, record::run_record::RunRecord,
    },
    error::{Error, PathContext, Result, ensure, error},
    io::{FileFormat, FormatKind, ImageHeader, ImagePath, ReadMode, SkippedFile},
    system::filesystem::{append_suffix, canonicalize_lenient},
};

const AUXILIARY_FILE_REASON: &str =
    "is named like the probabilities, masks or preview of another case";

/// The cases of a run, and the files that did not become cases.
///
/// The paths of every [`Case`] are set before any work starts, by these calls in this order. Only
/// the first step is required.
///
/// 1. `find` or `find_predictions` creates a case for each image.
/// 2. `prefer_extension`, `exclude_recorded_outputs` and `filter_series` remove cases.
/// 3. `group_channel_files` merges cases and changes their names, which the later steps use.
/// 4. `attach_previous_stage`, `attach_ground_truth` and `attach_images` add the other inputs.
/// 5. `assign_output_path` or `assign_output_directory` sets the label map paths, and checks them
///    against all inputs.
/// 6. `add_probabilities`, `add_masks` and `add_previews` derive their paths from those of step 5.
#[derive(Default)]
pub struct CaseList {
    pub cases: Vec<Case>,
    /// The files in the input directories that have no supported image format.
    pub ignored_files: Vec<PathBuf>,
    /// The images that are not used.
    pub skipped: Vec<SkippedFile>,
    /// An error for each file that cannot be paired, and each directory that cannot be listed.
    pub input_errors: Vec<Error>,
    pub(super) input_directories: Vec<PathBuf>,
    pub(super) ground_truth_directory: Option<PathBuf>,
    /// `None` if the output is a single file, or if the cases have no outputs.
    pub output_directory: Option<PathBuf>,
    /// The canonical paths of the images and label maps that are read. No output may replace them.
    pub(super) protected_paths: BTreeSet<PathBuf>,
    /// The arguments of steps 1 to 4, from which `status` rebuilds this list.
    pub(in crate::batch) query: CaseQuery,
}

impl CaseList {
    /// Finds the images among `inputs`, searching directories recursively except the `excluded` paths.
    pub fn find(inputs: &[PathBuf], excluded: &[&Path]) -> Result<CaseList> {
        CaseList::discover_cases(inputs, excluded, false)
    }

    /// Finds the label maps at `path`, except files that the run record lists as probabilities,
    /// masks or previews.
    pub fn find_predictions(path: &Path, excluded: &[&Path]) -> Result<CaseList> {
        let mut list = CaseList::discover_cases(&[path.into()], excluded, true)?;
        if !list.input_directories.is_empty() {
            let record = RunRecord::read(path)?;
            list.cases.retain(|case| !record.has_auxiliary_output(path, &case.input, &case.name()));
        }
        Ok(list)
    }

    fn discover_cases(
        inputs: &[PathBuf],
        excluded: &[&Path],
        are_labels: bool,
    ) -> Result<CaseList> {
        let query = CaseQuery {
            inputs: inputs.into(),
            excluded: excluded.iter().map(PathBuf::from).collect(),
            ..CaseQuery::default()
        };
        let mut list = CaseList { query, ..CaseList::default() };
        let is_slice = |path: &PathBuf| {
            FileFormat::detect(path).is_some_and(|(format, _)| format.kind == FormatKind::Dicom)
        };
        // Consecutive DICOM files of one directory, as from a shell glob, count as one argument.
        let arguments: Vec<&[PathBuf]> = inputs
            .chunk_by(|a, b| a.parent() == b.parent() && is_slice(a) && is_slice(b))
            .collect();
        let mut groups = vec![];
        for &paths in &arguments {
            let input = &paths[0];
            paths.iter().try_for_each(|path| path.metadata().map(drop).with_path(path))?;
            groups.push(if FileFormat::is_non_image_directory(input) {
                list.input_directories.push(input.clone());
                list_directory(input, excluded)?
            } else {
                FileFormat::from_input_path(input).with_path(input)?;
                let root = input.parent().unwrap_or(input).into();
                FileGroup { root, files: paths.into(), ..FileGroup::default() }
            });
        }
        for (paths, mut files) in arguments.into_iter().zip(classify_files(groups, are_labels)) {
            let input = &paths[0];
            // A DICOM file that the user names individually is never skipped, even if it is a scout.
            if let ([_], [_], false) =
                (&files.skipped[..], paths, input.is_dir() || files.shares_stack)
            {
                files.skipped.clear();
                let stem = FileFormat::detect(input)
                    .and_then(|(_, stem)| stem.file_name().map(PathBuf::from));
                files.images.push(ImageEntry {
                    stem: stem.unwrap_or_default(),
                    format: FileFormat::DICOM,
                    input: ImagePath::from(&**input),
                    root: input.parent().unwrap_or(input).into(),
                });
            }
            if files.images.is_empty()
                && !files.shares_stack
                && (inputs.len() == 1 || files.skipped.is_empty())
            {
                let detail =
                    files.skipped.first().map_or_default(|SkippedFile { path, reason }| {
                        format!(" ({} {reason})", path.display())
                    });
                let error = error!(
                    Invalid,
                    "the input contains no {} image{detail}",
                    FileFormat::SUPPORTED_NAMES
                );
                return Err(files.errors.pop().unwrap_or(error)).with_path(input);
            }
            let to_case =
                |ImageEntry { stem, format, input, root }| Case::new(input, format, root, stem);
            list.cases.extend(files.images.into_iter().map(to_case));
            list.ignored_files.append(&mut files.ignored_files);
            list.skipped.append(&mut files.skipped);
            list.input_errors.append(&mut files.errors);
        }
        list.protected_paths =
            list.cases.iter().map(|case| canonicalize_lenient(&case.input)).collect();
        Ok(list)
    }

    /// An output `directory` inside an input directory is not searched. Adds the images in it that
    /// slabwise did not write to `skipped`, so that they are reported.
    pub fn skip_images_in_output(&mut self, directory: &Path) -> Result<()> {
        let is_in_input = self
            .input_directories
            .iter()
            .any(|input| canonicalize_lenient(directory).starts_with(canonicalize_lenient(input)));
        if is_in_input && FileFormat::is_non_image_directory(directory) {
            let record = RunRecord::read(directory)?;
            let paths = find_images(directory, &[], false)?
                .images
                .into_iter()
                .map(|image| image.input.path);
            let reason = "is in the output directory; move it elsewhere to segment it";
            self.skipped.extend(
                paths
                    .filter(|path| !record.has_output(directory, path))
                    .map(|path| SkippedFile { path, reason: reason.into() }),
            );
        }
        Ok(())
    }

    pub fn has_dicom(&self) -> bool {
        self.cases.iter().any(|case| case.dicom_stack.is_some())
    }

    /// Returns the case if there is exactly one, and it is a DICOM series or was passed as a file.
    pub(super) fn get_single_case(&mut self) -> Option<&mut Case> {
        match &mut self.cases[..] {
            [case]
                if self.input_directories.is_empty() || case.format.kind == FormatKind::Dicom =>
            {
                Some(case)
            }
            _ => None,
        }
    }

    /// Removes the cases whose inputs are outputs of earlier runs, unless no case would remain.
    pub fn exclude_recorded_outputs(&mut self) -> Result<()> {
        let is_searched = |path: &&Path| {
            self.input_directories.iter().any(|directory| path.starts_with(directory))
        };
        let iter_ancestors = |path| Path::ancestors(path).skip(1).take_while(is_searched);
        let directories: HashSet<&Path> =
            self.cases.iter().flat_map(|case| iter_ancestors(&case.input)).collect();
        let records = directories
            .into_iter()
            .map(|directory| Ok((directory, RunRecord::read(directory)?)))
            .collect::<Result<HashMap<_, _>>>()?;
        let is_output = |path| {
            iter_ancestors(path).any(|directory| records[directory].has_output(directory, path))
        };
        let output_flags: Vec<bool> =
            self.cases.iter().map(|case| is_output(&case.input)).collect();
        if output_flags.contains(&false) {
            let mut output_flags = output_flags.into_iter();
            self.cases.retain(|_| output_flags.next() == Some(false));
        }
        Ok(())
    }

    /// Returns the case to pair with the file at `path`, or `None` if `path` is a directory.
    fn get_case_for_single_file(&mut self, path: &Path) -> Result<Option<&mut Case>> {
        path.metadata().with_path(path)?;
        if FileFormat::is_non_image_directory(path) {
            return Ok(None);
        }
        self.protected_paths.insert(canonicalize_lenient(path));
        let create_error = || {
            error!(
                Invalid,
                "a single file cannot be paired with a directory or with more than one case; \
                 pass a directory instead"
            )
            .with_path(path)
        };
        self.get_single_case().ok_or_else(create_error).map(Some)
    }

    /// Indexes the files in `directory`, except the input directories and the `excluded` paths.
    fn create_file_matcher(
        &self,
        directory: &Path,
        are_labels: bool,
        excluded: &[&Path],
    ) -> Result<FileMatcher> {
        let inputs = self.input_directories.iter().map(PathBuf::as_path);
        FileMatcher::from_directory(
            directory,
            are_labels,
            &inputs.chain(excluded.iter().copied()).collect::<Vec<_>>(),
        )
    }

    /// Sets the ground truth of each case to the file `reference`, or to the file with the case's
    /// name if `reference` is a directory. Cases without one are moved to `input_errors`.
    /// `are_predictions` is true if the inputs are label maps instead of images.
    pub fn attach_ground_truth(
        &mut self,
        reference: &Path,
        excluded: &[&Path],
        are_predictions: bool,
    ) -> Result<()> {
        self.check_distinct("would both have the case name", |case| vec![case.stem.clone()])?;
        self.query.ground_truth = Some(reference.into());
        if let Some(case) = self.get_case_for_single_file(reference)? {
            case.ground_truth = Some(reference.into());
            return Ok(());
        }
        self.ground_truth_directory = Some(reference.into());
        let mut matcher = self.create_file_matcher(reference, true, excluded)?;
        self.input_errors.append(&mut matcher.errors);
        self.protected_paths.extend(matcher.iter_paths().map(|path| canonicalize_lenient(path)));
        let names: HashSet<String> = self.cases.iter().map(Case::name).collect();
        self.cases.retain_mut(|case| {
            let has_auxiliary_name =
                || strip_auxiliary_suffix(&case.name()).is_some_and(|name| names.contains(name));
            let has_one_channel = || {
                let header = catch_case_panic(case, || {
                    ImageHeader::read(&case.list_inputs()[0], ReadMode::for_labels(None))
                });
                header.is_ok_and(|header| header.channels == 1)
            };
            if are_predictions
                && has_auxiliary_name()
                && !(matcher.has_name(&case.name()) && has_one_channel())
            {
                self.skipped.push(SkippedFile {
                    path: case.input.clone(),
                    reason: AUXILIARY_FILE_REASON.into(),
                });
                return false;
            }
            let result = matcher
                .match_case(case, are_predictions)
                .map(|input| case.ground_truth = Some(input.path));
            result.map_err(|error| self.input_errors.push(error)).is_ok()
        });
        // A user who passes individual files has selected a subset, so unmatched files are expected.
        for UnmatchedFile { path, is_auxiliary } in
            matcher.iter_unmatched().filter(|_| !self.input_directories.is_empty())
        {
            let input_kind = if are_predictions { "prediction" } else { "image" };
            match is_auxiliary {
                true => self
                    .skipped
                    .push(SkippedFile { path: path.into(), reason: AUXILIARY_FILE_REASON.into() }),
                false => self.input_errors.push(
                    error!(
                        Invalid,
                        "this ground truth file has no {input_kind} with the same name"
                    )
                    .with_path(path),
                ),
            }
        }
        Ok(())
    }

    /// Sets the background image of each prediction to `images`, or to the image with the case's
    /// name if `images` is a directory of images. Fails if any case has none.
    pub fn attach_images(&mut self, images: &Path, excluded: &[&Path]) -> Result<()> {
        let is_series = || ImageHeader::read(&ImagePath::from(images), ReadMode::Inspect).is_ok();
        if let Some(case) = self.get_single_case().filter(|_| is_series()) {
            case.background_image = Some(images.into());
            return Ok(());
        }
        if let Some(case) = self.get_case_for_single_file(images)? {
            case.background_image = Some(images.into());
            return Ok(());
        }
        let mut matcher = self.create_file_matcher(images, false, excluded)?;
        self.cases.iter_mut().try_for_each(|case| {
            matcher.match_case(case, false).map(|path| case.background_image = Some(path))
        })
    }

    /// Sets the previous stage's label map of each case to the file `previous`, or to the file with
    /// the case's name if `previous` is a directory.
    pub fn attach_previous_stage(&mut self, previous: &Path) -> Result<()> {
        previous.metadata().with_path(previous)?;
        self.query.previous = Some(previous.into());
        let is_directory = FileFormat::is_non_image_directory(previous);
        ensure!(
            is_directory || self.cases.len() == 1,
            Invalid,
            "{} is a single label map, but there are {} cases; pass a directory as `previous=`",
            previous.display(),
            self.cases.len()
        );
        for case in &mut self.cases {
            let stem = previous.join(&case.stem);
            let candidates = [case.format.get_label_extension(), ".nii.gz", ".nii"]
                .map(|extension| append_suffix(&stem, extension));
            let candidate = candidates.iter().find(|path| path.exists()).unwrap_or(&candidates[0]);
            let path = if is_directory { candidate } else { previous };
            self.protected_paths.insert(canonicalize_lenient(path));
            case.previous_stage = Some(path.into());
        }
        Ok(())
    }

    /// Fails if `list_keys` returns the same path twice. `conflict` is the error message's predicate.
    pub(super) fn check_distinct(
        &self,
        conflict: &str,
        list_keys: impl Fn(&Case) -> Vec<PathBuf>,
    ) -> Result<()> {
        let mut inputs_by_key = HashMap::new();
        for (case, key) in self.cases.iter().flat_map(|case| repeat(case).zip(list_keys(case))) {
            if let Some(first) = inputs_by_key.insert(key.clone(), &case.input) {
                return Err(error!(
                    Invalid,
                    "{} and {} {conflict} {}; rename one, or process them in separate runs",
                    first.display(),
                    case.input.display(),
                    key.display()
                ));
            }
        }
        Ok(())
    }
}
