//! Image files: reading, caching, color conversion and writing.

mod background_decoder;
mod chunks;
mod color_conversion;
mod color_table;
mod formats;
mod image;
mod label_image;
mod label_storage;
mod metadata;
mod output_image;
mod probability_spill;
mod reader_kind;
mod remapped;
mod segment_painting;
mod segmentation;
mod segments;

pub use self::image::Image;
pub(crate) use self::{
    background_decoder::BackgroundDecoder,
    chunks::{DEFAULT_CACHE_BYTES, ReadMemory},
    color_table::{Color, ColorTable, label_color},
    formats::{FileFormat, FormatKind, Georeference, ImagePath, ReadMode, SkippedFile, dicom, npy},
    image::ImageHeader,
    label_image::{LabelImage, LabelReadOptions},
    label_storage::LabelStorage,
    metadata::ImageMetadata,
    probability_spill::ProbabilitySpill,
    reader_kind::ImageReaderKind,
    remapped::RemappedRows,
    segmentation::Segmentation,
};
