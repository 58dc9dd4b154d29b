//! End-to-end tests of the `slabwise` binary and the public library, on real files.
//!
//! Expected values are computed by hand, or by reference implementations such as MONAI and nnU-Net
//! through the scripts in `tests/data`.

mod architecture;
mod budgets;
mod bundles;
mod conventions;
mod dicom;
mod directories;
mod formats;
#[cfg(target_os = "linux")]
mod gpu;
mod library;
mod limits;
mod metrics;
mod models;
mod networks;
mod nifti;
mod nifti_fixture;
mod nnunet;
mod parity;
mod probabilities;
mod public_files;
mod raster;
mod report;
mod resume;
mod run_safety;
mod scores;
mod shards;
mod support;
