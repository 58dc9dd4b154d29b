//! Assigns the output paths of each case, and checks that none would replace an input.

use std::path::{Path, PathBuf};

use crate::{
    batch::{Case, CaseList, catch_case_panic, record::run_record::RunRecord},
    error::{PathContext, Result, ensure, error},
    io::{FileFormat, FormatKind, ImageHeader, ReadMode},
    system::filesystem::{append_suffix, canonicalize_lenient, is_same_file},
};

/// Rejects the name of a new output directory if its extension shows that a file was intended.
pub fn check_directory_name(directory: &Path) -> Result<()> {
    const FILE_EXTENSIONS: &str =
        "csv gz h5 hdf5 html json mat npz obj pdf ply stl txt vtk xlsx zip";
    let extension = directory.extension().unwrap_or_default();
    ensure!(
        FileFormat::is_non_image_directory(directory)
            || !(FileFormat::split_extension(directory).is_some()
                || FILE_EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known))),
        Invalid,
        "{} has a file extension that slabwise cannot write here; pass a directory as `output=`. A \
         file is accepted only for a single label map (such as .nii.gz or .png), or for the scores \
         of the score command (.csv, .json or .html)",
        directory.display()
    );
    Ok(())
}

/// Returns the path of a file with one channel per class, in the directory of the case's label map.
fn get_multichannel_path(case: &Case, suffix: &str) -> Option<PathBuf> {
    let (format, stem) = FileFormat::split_extension(case.output.as_deref()?)?;
    Some(append_suffix(&stem, &format!("{suffix}{}", format.get_multichannel_extension())))
}

impl CaseList {
    /// Uses `output` as the label map of a single case if it has an image extension, and otherwise
    /// as the output directory.
    pub fn assign_output_path(&mut self, output: &Path, read_mode: ReadMode) -> Result<()> {
        let is_directory =
            output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator);
        if FileFormat::split_extension(output)
            .is_none_or(|(format, _)| format.kind != FormatKind::Zarr && is_directory)
        {
            // Suffixes such as `.v2` and `.5` are common in directory names, so they do not count.
            let extension = output.extension().unwrap_or_default().as_encoded_bytes();
            let is_file_extension = extension.len() <= 7
                && extension.iter().filter(|byte| byte.is_ascii_alphabetic()).count() > 1;
            ensure!(
                is_directory || !is_file_extension || self.get_single_case().is_none(),
                Invalid,
                "{} has a file extension that slabwise cannot write; use a label map extension such \
                 as .nii.gz, .nrrd, .png or .tif, or end the name with / for a directory",
                output.display()
            );
            return self.assign_output_directory(output, true);
        }
        let create_error = || {
            error!(
                Invalid,
                "the output is a single file, but the input is a directory or has several images; \
                 pass a directory as `output=`"
            )
        };
        let case = self.get_single_case().ok_or_else(create_error).with_path(output)?;
        if matches!(
            FileFormat::from_output_path(output).with_path(output)?.kind,
            FormatKind::Png | FormatKind::Bmp
        ) {
            // An unreadable input is ignored here. Its case fails when the run is planned.
            let header =
                catch_case_panic(case, || ImageHeader::read(&case.list_inputs()[0], read_mode));
            header.iter().try_for_each(|header| header.metadata.check_output(output))?;
        }
        case.output = Some(output.into());
        case.output_stem = FileFormat::split_extension(output).map(|(_, stem)| stem);
        self.check_outputs()
    }

    /// Mirrors the input tree in `directory`. If `with_labels` is false, the cases get no label
    /// maps, but auxiliary outputs can still be added.
    pub fn assign_output_directory(&mut self, directory: &Path, with_labels: bool) -> Result<()> {
        check_directory_name(directory)?;
        ensure!(
            !self.input_directories.iter().any(|input| is_same_file(input, directory)),
            Invalid,
            "{} is an input directory, where label maps would be mistaken for images; choose \
             another `output=`",
            directory.display()
        );
        self.output_directory = Some(directory.into());
        for case in &mut self.cases {
            let stem = case.output_stem.insert(directory.join(&case.stem));
            case.output =
                with_labels.then(|| append_suffix(stem, case.format.get_label_extension()));
        }
        self.check_outputs()
    }

    /// Writes BMP label maps for BMP images, because nnU-Net's tools expect the images' extension.
    pub fn keep_bmp_extension(&mut self) -> Result<()> {
        for case in self.cases.iter_mut().filter(|case| case.format.kind == FormatKind::Bmp) {
            case.output =
                case.output_stem.as_ref().map(|stem| append_suffix(stem, case.format.extension));
        }
        self.check_outputs()
    }

    /// Adds a probability file to each case. `is_npz` selects nnU-Net's `.npz` format.
    pub fn add_probabilities(&mut self, is_npz: bool) -> Result<()> {
        for case in &mut self.cases {
            case.auxiliary_outputs.probabilities = match is_npz {
                true => case.output_stem.as_ref().map(|stem| append_suffix(stem, ".npz")),
                false => get_multichannel_path(case, "_probabilities"),
            };
        }
        self.check_outputs()
    }

    pub fn add_masks(&mut self) -> Result<()> {
        for case in &mut self.cases {
            case.auxiliary_outputs.masks = get_multichannel_path(case, "_masks");
        }
        self.check_outputs()
    }

    pub fn add_previews(&mut self) -> Result<()> {
        for case in &mut self.cases {
            case.auxiliary_outputs.preview =
                case.output_stem.as_ref().map(|stem| append_suffix(stem, "_preview.png"));
        }
        self.check_outputs()
    }

    fn check_outputs(&self) -> Result<()> {
        let input_directories: Vec<_> = self
            .input_directories
            .iter()
            .chain(&self.ground_truth_directory)
            .map(|directory| canonicalize_lenient(directory))
            .collect();
        let output_directory = self.output_directory.as_deref().unwrap_or("".as_ref());
        let mut record = RunRecord::default();
        // On a miss, read the record again, because another shard may have just written the file.
        let mut is_recorded = |path: &Path| {
            if !record.has_output(output_directory, path) && self.output_directory.is_some() {
                record = RunRecord::read(output_directory).unwrap_or_default();
            }
            record.has_output(output_directory, path)
        };
        for output in self.cases.iter().flat_map(Case::iter_outputs) {
            let canonical_output = canonicalize_lenient(&output);
            ensure!(
                self.protected_paths
                    .range(canonical_output.clone()..)
                    .next()
                    .is_none_or(|protected_path| !protected_path.starts_with(&canonical_output)),
                OutputExists,
                "{} is an input or contains one, and inputs are never overwritten; choose another `output=`",
                output.display()
            );
            // The output directory was not searched, so it may contain images that are not protected.
            ensure!(
                !(canonical_output.exists()
                    && input_directories
                        .iter()
                        .any(|directory| canonical_output.starts_with(directory)))
                    || is_recorded(&output),
                OutputExists,
                "{} is in an input directory, where existing files are never overwritten; remove \
                 it, or choose another `output=`",
                output.display()
            );
        }
        self.check_distinct("would both be written to", |case| case.iter_outputs().collect())
    }
}
