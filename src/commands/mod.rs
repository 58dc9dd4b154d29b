//! Runs over files and directories, as the command line and the Python package do them.
//!
//! Each command takes its options and a [`RunObserver`] for progress, and returns a [`RunSummary`].
//! A failed case does not stop the run: its message is in [`RunSummary::failures`]. An `Err` means
//! that the run could not start or was cancelled.
//!
//! ```
//! use slabwise::commands::{Device, PredictOptions, predict};
//!
//! # let directory = tempfile::tempdir()?;
//! # let output = directory.path().join("labels");
//! let mut options = PredictOptions::new(["samples/phantom.nii.gz"], "ct-tissue", &output);
//! options.inference.device.device = Device::Cpu;
//! options.inference.run.max_memory = Some(2 << 30);
//! let summary = predict(&options, &mut ())?;
//! assert!(summary.failures.is_empty());
//! assert_eq!(summary.label_paths, [output.join("phantom.nii.gz")]);
//! # Ok::<(), slabwise::Error>(())
//! ```
// Some of the items exist only for the command line and the Python bindings.
#![cfg_attr(not(feature = "cli"), allow(dead_code))]

mod batch_run;
pub(crate) mod console;
mod context;
mod device;
pub(crate) mod doctor;
mod dry_run;
pub(crate) mod inspect;
pub(crate) mod nnunet_predict;
mod observer;
pub(crate) mod option_field;
pub(crate) mod option_tables;
mod options;
mod predict;
mod reports;
mod score;
mod summary;
mod validate;

#[cfg(feature = "python")]
pub(crate) use self::context::run_in_current_pool;
#[cfg(feature = "cli")]
pub(crate) use self::context::{Command, run_command};
pub use self::{
    device::{BackendKind, Device, DeviceOptions},
    dry_run::{CaseEstimate, RunEstimate},
    observer::{CancellationToken, RunObserver},
    options::{
        EvaluationOptions, InferenceOptions, PredictOptions, RunOptions, ScoreOptions,
        ValidateOptions,
    },
    predict::predict,
    score::score,
    summary::RunSummary,
    validate::validate,
};
pub use crate::batch::Shard;
