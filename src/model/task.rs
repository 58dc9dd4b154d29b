//! Defines the input of one inference call.

use std::path::Path;

use crate::{image::Source, io::ImageMetadata, system::memory::ScratchLimit};

/// An image to segment, with its memory limits and spill directories.
#[derive(Clone, Copy)]
pub struct InferenceTask<'a> {
    pub metadata: &'a ImageMetadata,
    pub image: &'a dyn Source,
    /// The directory for a temporary file that stores the labels. `None` keeps them in memory.
    pub label_spill_directory: Option<&'a Path>,
    /// The directory for a temporary file that stores the probabilities. `None` means that no
    /// probabilities are computed.
    pub probability_spill_directory: Option<&'a Path>,
    /// The maximum size of the slab that accumulates the windows.
    pub slab_limit_bytes: usize,
    pub scratch_limit: ScratchLimit,
}
