//! Sliding-window inference for segmentation, without a classes × image array.
//!
//! Windows stream from a [`Source`] through a [`Predictor`], are blended in a rolling slab, and
//! are written as labels. A [`Model`] is a network with its recipe, and works on [`Image`] files:
//!
//! ```
//! use slabwise::{Backend, Confusion, Image, Model, Settings};
//!
//! let mut model = Model::open("ct-tissue", &Settings::default(), &Backend::Cpu)?;
//! let image = Image::open("samples/phantom.nii.gz")?;
//! let labels = model.segment(&image)?;
//!
//! let ground_truth = image.read_labels("samples/phantom_labels.nii.gz")?;
//! let confusion = Confusion::count(&labels, &ground_truth, model.classes().len())?;
//! assert!(confusion.dice(1) > Some(0.9));
//! # Ok::<(), slabwise::Error>(())
//! ```
//!
//! A [`Tiling`] runs any predictor, such as a candle module in a [`ModulePredictor`], over an
//! ndarray or a custom [`Source`]. The [`commands`] module runs whole directories, with resuming,
//! memory budgets, device selection and cancellation.
#![deny(unsafe_code)]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod backend;
mod batch;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod commands;
mod error;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
mod geometry;
mod graph;
mod image;
mod import;
mod io;
mod metrics;
mod model;
mod preprocess;
#[cfg(feature = "python")]
mod python;
mod report;
mod system;
mod tiling;

#[cfg(feature = "cuda")]
pub use crate::backend::Cuda;
/// For `benches/blend.rs`.
#[doc(hidden)]
pub use crate::tiling::Logits;
#[doc(hidden)]
pub use crate::tiling::WindowStream;
pub use crate::{
    backend::{Backend, ModulePredictor, Precision},
    error::{Error, ErrorDetail, Result},
    geometry::{LengthUnit, Orientation, Padding},
    image::{Class, Classes, LabelMap, Sink, Source},
    io::Image,
    metrics::{Confusion, Convention, Metric, Pooled, Scores, Scoring, Tolerance},
    model::{Decide, Largest, Model, Resample, Settings, Stage, Standardise},
    preprocess::Foreground,
    tiling::{Blend, Decision, Predictor, Preset, Tiling},
};
