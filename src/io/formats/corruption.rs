//! Reports violated file format invariants as corrupt-file errors.

use std::fmt::Display;

use crate::{error::Result, image::voxel_buffer::corrupt_file_error};

/// Returns a corrupt-file error that includes `detail`, unless `is_intact` is true.
pub fn ensure_intact(is_intact: bool, detail: impl Display) -> Result<()> {
    if is_intact { Ok(()) } else { Err(corrupt_file_error(detail)) }
}
