//! Reads and writes NIfTI-1, NIfTI-2 and Analyze images, as single files or header/data pairs.

use std::{
    fs::File,
    io::{BufReader, Read, Write},
    path::{Path, PathBuf},
};

use super::{
    FileFormat, FormatMetadata, LazyImage, ReadMode, compression,
    compression::CompressionKind,
    nifti_header,
    nifti_header::{NiftiDataType, NiftiHeader},
    raw::RawVoxelData,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    image::voxel_buffer::{INTERLEAVED, corrupt_file_error},
    io::{ImageMetadata, ImageReaderKind, output_image::OutputImage},
    system::filesystem::{append_suffix, write_atomically},
};

/// Finds the other file of a header/data pair, which has `extension` with or without `.gz`.
fn find_paired_file(path: &Path, extension: &str) -> Result<PathBuf> {
    let stem = FileFormat::split_extension(path).map_or_default(|(_, stem)| stem);
    let mut extensions = [extension.to_owned(), format!("{extension}.gz")];
    if path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("gz")) {
        extensions.reverse();
    }
    let names = extensions.into_iter().flat_map(|suffix| [suffix.clone(), suffix.to_uppercase()]);
    names.map(|suffix| append_suffix(&stem, &suffix)).find(|path| path.exists()).ok_or_else(|| {
        error!(
            Io,
            source = std::io::ErrorKind::NotFound,
            "the other file of this header/data pair is missing; put {} in the same directory",
            append_suffix(&stem, extension).display()
        )
    })
}

/// Detects the compression from the content, because browsers and archive tools decompress files
/// without renaming them.
fn open_decompressed(path: &Path) -> Result<(CompressionKind, Box<dyn Read>)> {
    let mut file = BufReader::new(File::open(path).with_path(path)?);
    let compression = CompressionKind::detect_gzip_or(CompressionKind::Uncompressed, &mut file)
        .with_path(path)?;
    Ok((compression, compression.create_decoder(file)?))
}

pub fn open(path: &Path, format: FileFormat, mode: ReadMode) -> Result<LazyImage> {
    let is_pair = !format.extension.starts_with(".nii");
    let header_path = if format.extension.starts_with(".img") {
        find_paired_file(path, ".hdr")?
    } else {
        path.into()
    };
    let mut bytes = vec![];
    open_decompressed(&header_path)?
        .1
        .take(nifti_header::MAX_HEADER_BYTES)
        .read_to_end(&mut bytes)
        .map_err(corrupt_file_error)?;
    let header = NiftiHeader::parse(&bytes, is_pair)?;
    let data_path = if format.extension.starts_with(".hdr") {
        find_paired_file(path, ".img")?
    } else {
        path.into()
    };

    let NiftiDataType { sample_type, samples_per_voxel, .. } = header.get_voxel_type()?;
    let [depth, height, width] = header.get_size();
    ensure!(
        samples_per_voxel == 1 || header.get_channel_count() == 1,
        Unsupported,
        "the file is a series of color images, which is not supported; save each image as a \
         separate file"
    );
    let mut raw = RawVoxelData {
        compression: open_decompressed(&data_path)?.0,
        skip_bytes: Some(header.voxel_offset),
        allows_trailing_bytes: true,
        big_endian: header.big_endian,
        scaling: header.get_scaling().filter(|_| samples_per_voxel == 1),
        ..RawVoxelData::new(
            data_path,
            0,
            sample_type,
            [samples_per_voxel * header.get_channel_count(), depth, height, width],
        )
    };
    if samples_per_voxel > 1 {
        raw.layout = INTERLEAVED;
    }
    let mut metadata = ImageMetadata::new_volume(path, header.compute_grid()?, header.is_2d());
    metadata.nodata = header.nodata.map(f64::from);
    // A framework's reader assumes a default geometry if the header has none.
    if mode.get_reader() == ImageReaderKind::Native {
        metadata.has_spacing = header.has_spacing();
        metadata.has_orientation = metadata.has_spacing || header.has_matrix();
    }
    metadata.format_metadata = FormatMetadata::Nifti(Box::new(header));
    metadata.sidecar_files = vec![header_path];
    LazyImage::from_raw(metadata, raw)
}

pub fn write(output: OutputImage, path: &Path, format: FileFormat) -> Result<()> {
    let OutputImage { metadata, content, .. } = output;
    let mut header = match &metadata.format_metadata {
        FormatMetadata::Nifti(header) if header.has_spacing() || !metadata.has_spacing => {
            (**header).clone()
        }
        _ if metadata.grid().is_some() && !metadata.has_spacing && !metadata.has_orientation => {
            NiftiHeader::without_geometry(metadata.size, metadata.is_2d())
        }
        _ => NiftiHeader::from_grid(&metadata.grid_or_default()?, metadata.is_2d()),
    };
    header.nodata = content.get_nodata();
    let compression = if format.extension.ends_with(".gz") {
        CompressionKind::Gzip
    } else {
        CompressionKind::Uncompressed
    };
    let is_pair = compression::write_detached_data(path, output, compression)?.is_some();
    let header_bytes =
        header.encode_for_output(content.sample_type(), content.class_count(), is_pair);
    write_atomically(path, |file| match compression {
        _ if !is_pair => compression::write_voxels(&header_bytes, output, compression, file),
        CompressionKind::Uncompressed => Ok(file.write_all(&header_bytes)?),
        _ => {
            let mut encoder = flate2::write::GzEncoder::new(file, compression::DEFLATE_LEVEL);
            Ok(encoder.write_all(&header_bytes).and_then(|()| encoder.try_finish())?)
        }
    })
}
