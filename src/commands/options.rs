//! The options of each command. The doc comment of a field is also the help text of its flag.

use std::{num::NonZeroU16, path::PathBuf};

use documented::DocumentedFieldsOpt;

use super::{CancellationToken, DeviceOptions};
use crate::{batch::Shard, metrics::Scoring, model::Settings};

/// The options of [`predict`](super::predict).
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct PredictOptions {
    /// The output directory, which mirrors the input tree. For one input file, it may be the path of the label map
    pub output: PathBuf,
    /// Also write the class probabilities, as NAME_probabilities in the format of the labels (TIFF if that is PNG)
    pub probabilities: bool,
    /// Also write one binary channel per class, as NAME_masks in the same format. Overlapping classes stay complete
    pub masks: bool,
    /// Also draw the labels over the image, as NAME_preview.png
    pub preview: bool,
    /// The inputs, the model and how it runs.
    pub inference: InferenceOptions,
}

impl PredictOptions {
    /// Returns the default options for these paths.
    pub fn new(
        inputs: impl IntoIterator<Item: Into<PathBuf>>,
        model: impl Into<PathBuf>,
        output: impl Into<PathBuf>,
    ) -> PredictOptions {
        let inference = InferenceOptions::new(inputs, model);
        PredictOptions { output: output.into(), inference, ..PredictOptions::default() }
    }
}

/// The options of [`validate`](super::validate).
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct ValidateOptions {
    /// The ground truth: a label map, or a directory of label maps with the same names as the images
    pub labels: PathBuf,
    /// The directory for scores.csv, scores.json and report.html
    pub output: Option<PathBuf>,
    /// Also write the predicted label maps to the output directory
    pub save_labels: bool,
    /// Also draw each case's labels over its image, as NAME_preview.png in the output directory
    pub preview: bool,
    /// The inputs, the model and how it runs.
    pub inference: InferenceOptions,
    /// The metrics and how ground truth is read.
    pub evaluation: EvaluationOptions,
}

impl ValidateOptions {
    /// Returns the default options for these paths. No file is written unless `output` is set.
    pub fn new(
        inputs: impl IntoIterator<Item: Into<PathBuf>>,
        model: impl Into<PathBuf>,
        labels: impl Into<PathBuf>,
    ) -> ValidateOptions {
        let inference = InferenceOptions::new(inputs, model);
        ValidateOptions { labels: labels.into(), inference, ..ValidateOptions::default() }
    }
}

/// The options of [`score`](super::score).
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct ScoreOptions {
    /// A predicted label map, or a directory of them
    pub predicted: PathBuf,
    /// The ground truth: a label map, or a directory of label maps with the same names as the predictions
    pub reference: PathBuf,
    /// A .csv, .json or .html file, or a directory for all three
    pub output: Option<PathBuf>,
    /// Read the classes and regions from this model, or from nnU-Net's dataset.json
    pub model: Option<PathBuf>,
    /// The class names from label 0, or the class count including the background (default: the labels that occur)
    pub classes: Vec<String>,
    /// The image, or a directory of images, for the figures in the HTML report
    pub images: Option<PathBuf>,
    /// The x, y and z spacing in millimeters for volumes whose files state none, as in 0.8,0.8,2.5
    pub assume_spacing: Option<Vec<f64>>,
    /// The metrics and how ground truth is read.
    pub evaluation: EvaluationOptions,
    /// Threads, memory and cancellation.
    pub run: RunOptions,
}

impl ScoreOptions {
    /// Returns the default options for these paths. No file is written unless `output` is set.
    pub fn new(predicted: impl Into<PathBuf>, reference: impl Into<PathBuf>) -> ScoreOptions {
        ScoreOptions {
            predicted: predicted.into(),
            reference: reference.into(),
            ..ScoreOptions::default()
        }
    }
}

/// The options that `validate` and `score` share.
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct EvaluationOptions {
    /// The metrics, the convention and the label mappings.
    pub scoring: Scoring,
    /// The color table of RGB masks: a CSV file with the columns label,name,r,g,b
    pub colours: Option<PathBuf>,
}

/// The options that `predict` and `validate` share.
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct InferenceOptions {
    /// Images (NIfTI, NRRD, MetaImage, NumPy, DICOM, PNG, JPEG, BMP, GIF, TIFF, OME-Zarr), or directories of images
    pub inputs: Vec<PathBuf>,
    /// An .onnx file, an nnU-Net model directory, a MONAI bundle, or the name of a built-in model
    pub model: Option<PathBuf>,
    /// For an nnU-Net cascade: the label map from the previous stage, or a directory of them
    pub previous: Option<PathBuf>,
    /// Process only the DICOM series that match one of these modalities, series numbers or description substrings, as in CT or 2,3
    pub series: Vec<String>,
    /// Accept a DICOM series that has fewer slices than its headers state
    pub partial_series: bool,
    /// Overrides of the model's recipe.
    pub settings: Settings,
    /// Where the network runs.
    pub device: DeviceOptions,
    /// Threads, memory and cancellation.
    pub run: RunOptions,
    /// Process shard I of N, counting from 0. The value slurm reads both numbers from the job array
    pub shard: Option<Shard>,
    /// Estimate the windows, peak memory and time of each case, and write nothing
    pub dry_run: bool,
    /// Also report each layer's time for one window, and its fraction of the device's measured peak FLOPS
    pub profile: bool,
    /// Whether a case whose outputs exist counts as complete regardless of the run record.
    pub(crate) skip_existing: bool,
}

impl InferenceOptions {
    pub(crate) fn new(
        inputs: impl IntoIterator<Item: Into<PathBuf>>,
        model: impl Into<PathBuf>,
    ) -> InferenceOptions {
        let inputs = inputs.into_iter().map(Into::into).collect();
        InferenceOptions { inputs, model: Some(model.into()), ..InferenceOptions::default() }
    }
}

/// The options that all commands share.
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct RunOptions {
    /// The number of worker threads (default: one per available core)
    pub threads: Option<NonZeroU16>,
    /// The host memory budget of the process, as in 4G (default: the available memory of the machine or its cgroup)
    ///
    /// In Rust, this is a number of bytes.
    pub max_memory: Option<usize>,
    /// Process every case again, and replace existing outputs. Inputs are never replaced
    pub overwrite: bool,
    /// Keep a clone of this token to cancel the run.
    pub cancellation: CancellationToken,
}

impl RunOptions {
    /// Returns 0 for one thread per available core.
    pub(crate) fn get_thread_count(&self) -> usize {
        self.threads.map_or(0, |count| count.get().into())
    }
}
