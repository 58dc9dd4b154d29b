//! Describes why an image is read, so that readers can resolve ambiguous files.

use crate::io::{ImageMetadata, ImageReaderKind};

/// The purpose of a read, which determines how ambiguous axes and palettes are interpreted.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadMode {
    Inspect,
    /// The image is the input of a network with `channels` channels and `rank` spatial axes.
    ModelInput {
        channels: usize,
        rank: usize,
        reader: ImageReaderKind,
    },
    /// The file is the label map of an image with `rank` spatial axes, if that is known.
    Labels {
        rank: Option<usize>,
    },
}

impl ReadMode {
    /// Returns the mode for reading a label map of the image `reference`.
    pub fn for_labels(reference: Option<&ImageMetadata>) -> ReadMode {
        ReadMode::Labels {
            rank: reference.map(|metadata| 2 + usize::from(metadata.grid().is_some())),
        }
    }

    pub fn get_channel_count(self) -> Option<usize> {
        if let ReadMode::ModelInput { channels, .. } = self { Some(channels) } else { None }
    }

    pub fn get_rank(self) -> Option<usize> {
        match self {
            ReadMode::Inspect => None,
            ReadMode::ModelInput { rank, .. } => Some(rank),
            ReadMode::Labels { rank } => rank,
        }
    }

    pub fn get_reader(self) -> ImageReaderKind {
        if let ReadMode::ModelInput { reader, .. } = self {
            reader
        } else {
            ImageReaderKind::Native
        }
    }

    /// Whether to read palette indices instead of colors. MONAI's reader returns indices, which are
    /// usable only by a single-channel model.
    pub(super) fn uses_palette_indices(self) -> bool {
        matches!(self, ReadMode::ModelInput { channels: 1, reader: ImageReaderKind::Monai, .. })
    }

    pub fn is_labels(self) -> bool {
        matches!(self, ReadMode::Labels { .. })
    }

    /// Whether nodata voxels get no class. nnU-Net's readers treat them as ordinary data.
    pub fn marks_nodata(self) -> bool {
        matches!(self, ReadMode::ModelInput { reader, .. } if !reader.is_nnunet())
    }
}
