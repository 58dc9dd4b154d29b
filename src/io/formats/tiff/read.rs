//! Opens TIFF images and stacks, including their OME, ImageJ and GeoTIFF metadata.

use std::{
    fs,
    path::{Path, PathBuf},
};

use image::metadata::Orientation;
use tiff::{
    decoder::ifd::Value,
    tags::{ByteOrder, Tag, Type, ValueBuffer},
};

use super::{
    page::{PageDecoder, PageFormat, TiffFile, TiffPage, convert_tiff_error},
    pixels,
    stack::PageStack,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    geometry::{AxisOrder, LengthUnit, Spacing},
    io::{
        ImageMetadata,
        chunks::ChunkReader,
        color_conversion::ColorModel,
        formats::{
            FileFormat, FormatMetadata, Georeference, LazyImage, ReadMode, VoxelReader,
            format_metadata::TiffMetadata, georeference::GeoTiffTags, raster::exif_axis_order,
        },
    },
    system::{filesystem::append_suffix, python_json},
};

/// The tags copied to a label map: the resolution, GeoTIFF's scale, tie points, matrix and keys,
/// and the rational polynomial coefficients of satellite images.
const COPIED_TAGS: [u16; 10] = [282, 283, 296, 33550, 33922, 34264, 34735, 34736, 34737, 50844];

fn read_tag_buffer(decoder: &mut PageDecoder, tag: Tag) -> Result<Option<ValueBuffer>> {
    let mut buffer = ValueBuffer::empty(Type::BYTE);
    let mut directory = decoder.image_ifd();
    let is_within_limit = directory.find_entry(tag).is_some_and(|entry| entry.count() <= 64 << 20);
    if !is_within_limit
        || directory.find_tag_buf(tag, &mut buffer).map_err(convert_tiff_error)?.is_none()
    {
        return Ok(None);
    }
    buffer.set_byte_order(ByteOrder::native());
    Ok(Some(buffer))
}

/// Returns the spacing in nnU-Net's JSON sidecar of the stack at `path`, and the sidecar's path.
fn read_sidecar_spacing(path: &Path) -> Result<Option<([f64; 3], PathBuf)>> {
    let stem = FileFormat::split_extension(path).map_or_default(|(_, stem)| stem);
    let name = stem.file_name().unwrap_or_default().to_string_lossy();
    let is_channel = |suffix: &str| suffix.len() == 4 && suffix.parse::<u16>().is_ok();
    let case = name
        .rsplit_once('_')
        .filter(|(_, suffix)| is_channel(suffix))
        .map_or(&*name, |(case, _)| case);
    let file = stem.with_file_name(format!("{case}.json"));
    let text = fs::read_to_string(&file).unwrap_or_default();
    let document: serde_json::Value = match python_json::parse(&text) {
        Err(error) if text.contains("spacing") => {
            return Err(error!(
                CorruptFile,
                source = error,
                "the file is not valid JSON ({error}); correct it"
            ))
            .with_path(&file);
        }
        result => result.unwrap_or_default(),
    };
    let read = |spacing| {
        serde::Deserialize::deserialize(spacing).map_err(|_| {
            error!(
                CorruptFile,
                "the spacing is invalid: expected three numbers, for z, y and x; correct the file"
            )
        })
    };
    Ok(document.get("spacing").map(read).transpose().with_path(&file)?.zip(Some(file)))
}

fn read_color_model(
    decoder: &mut PageDecoder,
    page_format: PageFormat,
    palette_is_display_only: bool,
) -> Result<ColorModel> {
    let mut read_u16_values =
        |tag| decoder.find_tag_unsigned_vec::<u16>(tag).map_err(convert_tiff_error);
    let has_alpha = matches!(read_u16_values(Tag::ExtraSamples)?.as_deref(), Some([1 | 2]));
    Ok(match (page_format.photometric, page_format.samples_per_pixel) {
        (3, 1) if !palette_is_display_only => {
            let color_map = read_u16_values(Tag::ColorMap)?.unwrap_or_default();
            // Some programs store 8-bit values in the 16-bit color map.
            let len = color_map.len() / 3;
            let shift = if color_map.iter().all(|value| *value < 256) { 0 } else { 8 };
            ColorModel::Indexed(
                (0..len)
                    .map(|n| [0, 1, 2].map(|c| (color_map[c * len + n] >> shift) as u8))
                    .collect(),
            )
        }
        (0 | 1 | 3, 1) | (2 | 6, 3) => ColorModel::GrayOrRgb,
        (0 | 1, 2) | (2, 4) if has_alpha => ColorModel::GrayOrRgb,
        (0..=3, _) => ColorModel::Raw,
        (other, _) => {
            return Err(error!(
                Unsupported,
                "the TIFF color space {other} (such as CMYK or Lab) is not supported; save the \
                 image as RGB or grayscale"
            ));
        }
    })
}

fn read_georeference(decoder: &mut PageDecoder) -> Option<Georeference> {
    let mut read_doubles = |tag| decoder.get_tag_f64_vec(tag).unwrap_or_default();
    Georeference::from_geotiff(&GeoTiffTags {
        pixel_scale: read_doubles(Tag::ModelPixelScaleTag),
        tie_points: read_doubles(Tag::ModelTiepointTag),
        transformation: read_doubles(Tag::ModelTransformationTag),
        key_directory: decoder.get_tag_u16_vec(Tag::GeoKeyDirectoryTag).unwrap_or_default(),
    })
}

/// Opens GDAL's validity mask of a 2D image: a page of the file, or the first page of its `.msk`
/// sidecar.
fn open_mask(pages: &[TiffPage], metadata: &mut ImageMetadata) -> Result<Option<ChunkReader>> {
    let has_size = |page: &&TiffPage| {
        [1, page.format.height, page.format.width] == metadata.size
            && page.format.samples_per_pixel == 1
    };
    if let Some(page) = pages.iter().filter(has_size).find(|page| page.is_mask) {
        return pixels::create_chunk_reader(
            TiffFile::open(&metadata.path)?,
            vec![vec![*page]],
            0.0,
        )
        .map(Some);
    }
    let path = append_suffix(&metadata.path, ".msk");
    if !path.is_file() {
        return Ok(None);
    }
    let open_sidecar = || {
        let tiff = TiffFile::open(&path)?;
        let page = tiff.read_pages()?.first().filter(has_size).copied();
        let page = page.ok_or_else(|| {
            error!(
                CorruptFile,
                "the file is not a single-channel mask of the image's size; correct or remove it"
            )
        })?;
        pixels::create_chunk_reader(tiff, vec![vec![page]], 0.0)
    };
    let mask = open_sidecar().with_path(&path)?;
    metadata.sidecar_files.push(path);
    Ok(Some(mask))
}

pub fn open(path: &Path, mode: ReadMode) -> Result<LazyImage> {
    let tiff = TiffFile::open(path)?;
    let pages = tiff.read_pages()?;
    let description = read_tag_buffer(&mut tiff.create_decoder(&pages[0])?, Tag::ImageDescription)?;
    let description =
        String::from_utf8_lossy(description.as_ref().map_or(&[], ValueBuffer::as_bytes));
    let mut decoder = tiff.create_decoder(&pages[0])?;
    let resolution = [Tag::YResolution, Tag::XResolution].map(|tag| match decoder.find_tag(tag) {
        Ok(Some(Value::Rational(numerator, denominator))) => {
            f64::from(numerator) / f64::from(denominator)
        }
        _ => 1.0,
    });
    let mut stack =
        PageStack::new(&pages, description.trim_end_matches('\0'), resolution, tiff.file_size)?;
    let pixel_size = stack.pixel_size;
    // tifffile stores an array of three or four slices as the planar samples of one RGB page.
    let has_sample_slices = mode.get_rank() == Some(3)
        && mode.get_channel_count().is_none_or(|count| count == 1)
        && stack.is_planar_array();
    let page_format = stack.first_page().format;
    let spacing = stack.spacing;
    let imagej_unit = stack.imagej_unit.take();
    decoder = tiff.create_decoder(stack.first_page())?;
    let mut color_model =
        read_color_model(&mut decoder, page_format, stack.palette_is_display_only)?;
    let mut read_u16 = |tag| decoder.find_tag_unsigned::<u16>(tag).ok().flatten();
    let orientation = read_u16(Tag::Orientation);
    let is_jpeg = read_u16(Tag::Compression) == Some(7);
    ensure!(
        !is_jpeg || !mode.is_labels(),
        Unsupported,
        "the mask is compressed as JPEG, which changes its values; save it with Deflate or LZW"
    );
    let subsampling = decoder.find_tag_unsigned_vec::<u16>(Tag::ChromaSubsampling).ok().flatten();
    ensure!(
        page_format.photometric != 6
            || (page_format.bits_per_sample == 8 && (is_jpeg || subsampling == Some(vec![1, 1]))),
        Unsupported,
        "subsampled or 16-bit YCbCr pixels are not supported; save the image as RGB"
    );
    ensure!(
        decoder.find_tag_unsigned::<u16>(Tag::FillOrder).ok().flatten() != Some(2),
        Unsupported,
        "reverse bit order (FillOrder 2, as in faxes) is not supported; save the image with \
         Deflate or LZW"
    );
    let nodata = decoder
        .get_tag_ascii_string(Tag::GdalNodata)
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let mut tags = vec![];
    for tag in COPIED_TAGS.map(Tag::from_u16_exhaustive) {
        tags.extend(read_tag_buffer(&mut decoder, tag)?.map(|value| (tag, value)));
    }

    let georeference = read_georeference(&mut decoder);

    let planes = stack.into_channel_planes(mode);
    let size = [
        if has_sample_slices { page_format.samples_per_pixel } else { planes[0].len() },
        page_format.height,
        page_format.width,
    ];
    let mut display_order = AxisOrder::IDENTITY;
    let mut has_sidecar = false;
    let mut metadata = if size[0] == 1 {
        // A georeference refers to the stored pixel order, so it disables the orientation tag.
        let is_georeferenced = tags.iter().any(|(tag, _)| tag.to_u16() > 33000);
        let exif = orientation
            .filter(|_| !is_georeferenced)
            .and_then(|code| Orientation::from_exif(code as u8));
        display_order = exif.map_or(display_order, exif_axis_order);
        let mut metadata = ImageMetadata::new_2d(path, display_order.permute(size));
        metadata.pixel_size = pixel_size.filter(|_| display_order.axes == AxisOrder::IDENTITY.axes);
        metadata.georeference = georeference;
        metadata
    } else {
        let (sidecar_spacing, file) = read_sidecar_spacing(path)?.unzip();
        has_sidecar = sidecar_spacing.is_some();
        let mut metadata = ImageMetadata::new_stack(
            path,
            size,
            sidecar_spacing
                .map(|lengths| Spacing { lengths, unit: LengthUnit::Millimeter })
                .or(spacing),
        )?;
        metadata.sidecar_files.extend(file);
        metadata
    };
    let is_single_image = planes.len() == 1
        && (size[0] == 1 || page_format.samples_per_pixel > 1)
        && !has_sample_slices;
    match color_model {
        ColorModel::Indexed(_) if planes.len() == 1 => {}
        _ if !is_single_image => color_model = ColorModel::Raw,
        _ => {}
    }
    let imagej_unit = imagej_unit.filter(|_| !has_sidecar);
    metadata.format_metadata =
        FormatMetadata::Tiff(Box::new(TiffMetadata { tags, imagej_unit, has_sidecar }));
    metadata.nodata = nodata;
    let mask = if (mode.marks_nodata() || mode.is_labels()) && display_order == AxisOrder::IDENTITY
    {
        open_mask(&pages, &mut metadata)?
    } else {
        None
    };
    let mut chunks = pixels::create_chunk_reader(tiff, planes, nodata.unwrap_or(0.0))?;
    if has_sample_slices {
        chunks = chunks.into_slices();
    }
    Ok(LazyImage {
        metadata,
        voxels: VoxelReader::Chunked(chunks),
        color_model,
        display_order,
        validity_mask: mask,
    })
}
