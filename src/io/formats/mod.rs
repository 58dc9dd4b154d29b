//! Dispatches reads and writes to the module of each file format.
//!
//! A reader parses the header and returns a [`LazyImage`]. A writer takes an [`OutputImage`].

mod compression;
mod corruption;
pub mod dicom;
mod format;
mod format_metadata;
mod georeference;
mod gif;
mod image_path;
mod lazy_image;
mod meta_image;
mod nifti;
mod nifti_header;
pub mod npy;
mod nrrd;
mod png_mask;
mod raster;
mod raw;
mod read_mode;
mod skipped_file;
mod text_header;
mod tiff;
mod zarr;

use std::path::{Path, PathBuf};

pub use self::{
    format::{FileFormat, FormatKind},
    format_metadata::{FormatMetadata, NrrdMetadata},
    georeference::Georeference,
    image_path::ImagePath,
    lazy_image::{LazyImage, VoxelReader},
    read_mode::ReadMode,
    skipped_file::SkippedFile,
};
use super::{ImageMetadata, output_image::OutputImage};
use crate::{
    error::{Result, ensure},
    geometry::AxisOrder,
    system::filesystem::canonicalize_lenient,
};

/// Parses the header of the image at `input`.
pub fn open(input: &ImagePath, mode: ReadMode) -> Result<LazyImage> {
    let path = &*input.path;
    let file_type = path.metadata()?.file_type();
    ensure!(
        file_type.is_file() || file_type.is_dir(),
        Unsupported,
        "the path is a pipe or a device, but an image must be seekable; save the image as a file"
    );
    let format = FileFormat::from_input_path(path)?;
    let mut image = match format.kind {
        FormatKind::Nifti => nifti::open(path, format, mode),
        FormatKind::Nrrd => nrrd::open(path),
        FormatKind::MetaImage => meta_image::open(path),
        FormatKind::Npy => npy::open(path, mode),
        FormatKind::Dicom => dicom::open(input, mode),
        FormatKind::Png | FormatKind::Jpeg if mode.is_labels() => png_mask::open(path),
        FormatKind::Png if mode.get_reader().uses_pillow() => png_mask::open_as_pillow(path, mode),
        FormatKind::Png | FormatKind::Jpeg | FormatKind::Bmp => raster::open(path, mode),
        FormatKind::Gif => gif::open(path, mode),
        FormatKind::Tiff => tiff::open(path, mode),
        FormatKind::Zarr => zarr::open(path),
    }?;
    let metadata = &mut image.metadata;
    metadata.display_order = image.display_order;
    let is_raster = matches!(
        format.kind,
        FormatKind::Png | FormatKind::Jpeg | FormatKind::Bmp | FormatKind::Gif | FormatKind::Tiff
    );
    // A georeference refers to the stored pixel order, so it does not apply to a reoriented image.
    if is_raster
        && metadata.is_2d()
        && metadata.georeference.is_none()
        && image.display_order == AxisOrder::IDENTITY
    {
        metadata.georeference = Georeference::from_sidecars(path, &mut metadata.sidecar_files)?;
    }
    Ok(image)
}

/// Checks that outputs for the image `metadata` can be written to `path`, and returns its format.
pub fn check_output_path(metadata: &ImageMetadata, path: &Path) -> Result<FileFormat> {
    let format = FileFormat::from_output_path(path)?;
    ensure!(
        !matches!(format.kind, FormatKind::Png | FormatKind::Bmp) || metadata.size[0] == 1,
        Invalid,
        "a 2D format (PNG or BMP) cannot store the labels of a volume; use the extension .nii.gz"
    );
    ensure!(
        !path.is_dir() || format.kind == FormatKind::Zarr && zarr::is_replaceable(path),
        OutputExists,
        "the output path is a directory that contains more than a Zarr image, and is never \
         replaced; choose another output path"
    );
    let input_files = || {
        metadata.sidecar_files.iter().chain([&metadata.path]).map(|file| canonicalize_lenient(file))
    };
    for output_path in
        FileFormat::detached_data_path(path).iter().map(PathBuf::as_path).chain([path])
    {
        let output_path = canonicalize_lenient(output_path);
        ensure!(
            !output_path.exists() || !input_files().any(|file| file.starts_with(&output_path)),
            OutputExists,
            "the output path is the input image itself, or contains part of it; choose another \
             output path"
        );
    }
    Ok(format)
}

/// Writes `output` in the format of `path`. Each file is written atomically, and a detached header
/// is written after its voxel data.
pub fn write(output: OutputImage, path: &Path) -> Result<()> {
    let format = check_output_path(output.metadata, path)?;
    let needs_sidecars = |georeference: &&Georeference| match format.kind {
        FormatKind::Tiff => !georeference.is_embedded,
        other => matches!(other, FormatKind::Png | FormatKind::Bmp),
    };
    if let Some(georeference) = output.metadata.georeference.as_ref().filter(needs_sidecars) {
        georeference.write_sidecars(path)?;
    }
    match format.kind {
        FormatKind::Nrrd => nrrd::write(output, path),
        FormatKind::MetaImage => meta_image::write(output, path),
        FormatKind::Npy => npy::write(output, path),
        FormatKind::Bmp => raster::write_bmp(output, path),
        FormatKind::Png | FormatKind::Jpeg | FormatKind::Gif => png_mask::write(output, path),
        FormatKind::Tiff => tiff::write(output, path, format),
        FormatKind::Zarr => zarr::write(output, path),
        FormatKind::Nifti | FormatKind::Dicom => nifti::write(output, path, format),
    }
}
