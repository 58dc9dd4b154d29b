//! Defines the result of opening an image file: its metadata and a decoder for its voxels.

use super::raw::RawVoxelData;
use crate::{
    error::Result,
    geometry::AxisOrder,
    image::SampleType,
    io::{ImageMetadata, chunks::ChunkReader, color_conversion::ColorModel},
};

/// Decodes the voxels of a file on demand.
pub enum VoxelReader {
    Raw(RawVoxelData),
    Chunked(ChunkReader),
}

impl VoxelReader {
    pub fn get_channel_count(&self) -> usize {
        match self {
            VoxelReader::Raw(raw) => raw.shape[0],
            VoxelReader::Chunked(chunks) => chunks.shape[0],
        }
    }

    pub fn get_sample_type(&self) -> SampleType {
        match self {
            VoxelReader::Raw(raw) => raw.sample_type,
            VoxelReader::Chunked(chunks) => chunks.sample_type,
        }
    }

    pub fn into_chunk_reader(self) -> Result<ChunkReader> {
        match self {
            VoxelReader::Raw(raw) => raw.into_chunk_reader(),
            VoxelReader::Chunked(chunks) => Ok(chunks),
        }
    }
}

/// An image whose header is parsed but whose voxels are not yet decoded.
pub struct LazyImage {
    /// Describes the voxels after `display_order` is applied.
    pub metadata: ImageMetadata,
    pub voxels: VoxelReader,
    pub color_model: ColorModel,
    pub display_order: AxisOrder,
    /// One channel that is 0 where the image has no data.
    pub validity_mask: Option<ChunkReader>,
}

impl LazyImage {
    pub(super) fn new(metadata: ImageMetadata, voxels: VoxelReader) -> LazyImage {
        LazyImage {
            metadata,
            voxels,
            color_model: ColorModel::Raw,
            display_order: AxisOrder::IDENTITY,
            validity_mask: None,
        }
    }

    pub(super) fn from_raw(mut metadata: ImageMetadata, raw: RawVoxelData) -> Result<LazyImage> {
        raw.check_file_size()?;
        metadata.sidecar_files.push(raw.path.clone());
        Ok(LazyImage::new(metadata, VoxelReader::Raw(raw)))
    }
}
