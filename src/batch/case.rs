//! One unit of work: an input image with its ground truth and output paths.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::naming::to_slash_path;
use crate::{
    error::{PathContext, Result, error},
    io::{FileFormat, FormatKind, ImageHeader, ImagePath, ReadMode, dicom::DicomStack},
};

/// The paths of one case. [`CaseList`](super::CaseList) documents the order in which they are set.
#[derive(Clone)]
pub struct Case {
    /// The path of the input relative to `root`, without its extension.
    pub(super) stem: PathBuf,
    pub(super) format: FileFormat,
    /// The image or its first channel. For `score`, the predicted label map.
    pub input: PathBuf,
    /// The input directory that contains the case.
    pub(super) root: PathBuf,
    /// The slices of a DICOM case.
    pub(super) dicom_stack: Option<Arc<DicomStack>>,
    /// The files of the channels after the first.
    pub(super) channel_files: Vec<PathBuf>,
    /// The label map from the previous stage of a cascade.
    pub(super) previous_stage: Option<PathBuf>,
    pub(super) ground_truth: Option<PathBuf>,
    /// For `score`, the image that the report shows behind the labels.
    pub(super) background_image: Option<ImagePath>,
    /// The common prefix of the output paths: the label map's path without its extension.
    pub(super) output_stem: Option<PathBuf>,
    /// The path of the label map, if one is written.
    pub output: Option<PathBuf>,
    pub(super) auxiliary_outputs: AuxiliaryOutputs,
}

/// The paths of the optional outputs that accompany a label map.
#[derive(Clone, Default)]
pub struct AuxiliaryOutputs {
    pub probabilities: Option<PathBuf>,
    /// The file with one binary channel per class.
    pub masks: Option<PathBuf>,
    pub preview: Option<PathBuf>,
}

/// The files that the fingerprints of a case cover, including detached data files and DICOM slices.
#[derive(Clone)]
pub struct CaseFiles {
    /// The files of all channels, and of the previous stage's label map.
    pub image: Vec<PathBuf>,
    /// Empty if the case is not scored.
    pub ground_truth: Vec<PathBuf>,
}

impl Case {
    /// Creates a case that has one input, and no ground truth or outputs.
    pub(super) fn new(image: ImagePath, format: FileFormat, root: PathBuf, stem: PathBuf) -> Case {
        Case {
            stem,
            format,
            input: image.path,
            root,
            dicom_stack: image.dicom_stack,
            channel_files: vec![],
            previous_stage: None,
            ground_truth: None,
            background_image: None,
            output_stem: None,
            output: None,
            auxiliary_outputs: AuxiliaryOutputs::default(),
        }
    }

    /// Returns `input`, followed by the files of the other channels.
    pub fn list_inputs(&self) -> Vec<ImagePath> {
        let first = ImagePath { path: self.input.clone(), dicom_stack: self.dicom_stack.clone() };
        [first]
            .into_iter()
            .chain(self.channel_files.iter().map(|path| ImagePath::from(&**path)))
            .collect()
    }

    /// The name that reports and progress output show. It is unique within a run that is scored.
    pub fn name(&self) -> String {
        to_slash_path(&self.stem)
    }

    /// The identifier in the run record: the name and the extension. It is unique within any run.
    pub fn key(&self) -> String {
        self.name() + if self.format.kind == FormatKind::Dicom { "" } else { self.format.extension }
    }

    /// Panics if no ground truth is attached.
    pub(super) fn ground_truth_path(&self) -> &Path {
        self.ground_truth.as_deref().expect("only cases with a ground truth are scored")
    }

    /// Yields the output paths, including the data file of a detached header and the `.pkl` file of
    /// an `.npz` archive.
    pub fn iter_outputs(&self) -> impl Iterator<Item = PathBuf> {
        let AuxiliaryOutputs { probabilities, masks, preview } = &self.auxiliary_outputs;
        let paths = self.output.iter().chain(probabilities).chain(masks).chain(preview);
        paths.flat_map(|path| {
            let properties_path = path
                .extension()
                .filter(|extension| *extension == "npz")
                .map(|_| path.with_extension("pkl"));
            [path.clone()]
                .into_iter()
                .chain(FileFormat::detached_data_path(path))
                .chain(properties_path)
        })
    }

    pub fn clone_without_outputs(&self) -> Case {
        Case { output: None, auxiliary_outputs: AuxiliaryOutputs::default(), ..self.clone() }
    }

    /// Reads the headers to list [`CaseFiles::image`].
    pub(super) fn list_image_files(&self) -> Result<Vec<PathBuf>> {
        let images = self
            .list_inputs()
            .into_iter()
            .map(|input| Ok(ImageHeader::read(&input, ReadMode::Inspect)?.metadata.source_paths()));
        Ok(images
            .chain([list_label_files(self.previous_stage.as_deref())])
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    #[cfg(feature = "cli")]
    pub(super) fn list_files(&self) -> Result<CaseFiles> {
        Ok(CaseFiles {
            image: self.list_image_files()?,
            ground_truth: list_label_files(self.ground_truth.as_deref())?,
        })
    }
}

fn list_label_files(path: Option<&Path>) -> Result<Vec<PathBuf>> {
    path.map_or(Ok(vec![]), |path| {
        Ok(ImageHeader::read(&path.into(), ReadMode::for_labels(None))?.metadata.source_paths())
    })
}

/// Runs `operation` and converts a panic to an error, so that a bug fails only `case`. An error
/// without a path gets the path of the case's input.
pub fn catch_case_panic<T>(case: &Case, operation: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation))
        .unwrap_or_else(|_| {
            Err(error!(
                Internal,
                "slabwise panicked while processing this case; please report this bug with the \
                 panic message printed above"
            ))
        })
        .with_path(&case.input)
}
