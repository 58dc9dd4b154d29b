//! Builds the mock GPU for the unit tests and the product tests.

use std::{path::PathBuf, process::Command};

/// Rebuilds the mock GPU if its sources changed, and returns the directory of its driver.
///
/// Panics if `tests/cuda/prepare` has never been run, so that a test never starts its download.
pub fn build_driver() -> PathBuf {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    assert!(
        root.join("target/cuda/wheels").is_dir(),
        "the mock GPU is not installed; run tests/cuda/prepare once"
    );
    assert!(Command::new(root.join("tests/cuda/prepare")).status().unwrap().success());
    root.join("target/cuda/mock-gpu")
}
