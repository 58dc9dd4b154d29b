//! Reads PNG, JPEG and BMP images, and writes BMP label maps.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{BufRead, BufReader, Cursor, Seek},
    path::{Path, PathBuf},
};

use bytemuck::Pod;
use image::{
    ExtendedColorType, ImageDecoder, ImageFormat, ImageReader,
    codecs::bmp::{BmpDecoder, BmpEncoder},
    metadata::Orientation,
};
use ndarray::{Array4, ArrayView1, Axis};

use super::{LazyImage, ReadMode, VoxelReader};
use crate::{
    error::{Error, Result, ensure, error},
    geometry::AxisOrder,
    image::{
        SampleType,
        voxel_buffer::{INTERLEAVED, Shape, TypedArray, VoxelBuffer, try_allocate_zeros},
    },
    io::{
        Color, ImageMetadata, chunks::ChunkReader, color_conversion::ColorModel,
        output_image::OutputImage,
    },
    system::filesystem::write_atomically,
};

/// The maximum pixel count of a PNG, JPEG, BMP or GIF image: 65,536².
const MAX_PIXELS: u64 = 1 << 32;

pub fn decode_error(error: impl Display) -> Error {
    error!(
        CorruptFile,
        "the file is not a complete PNG, JPEG or BMP image ({}); copy or save it again",
        error.to_string().trim()
    )
}

/// Rejects a size that exceeds [`MAX_PIXELS`], or that the file is too small to contain.
pub fn check_size(path: &Path, width: u32, height: u32, max_pixels_per_byte: u64) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        pixels <= MAX_PIXELS,
        LimitExceeded,
        "the image size {width}×{height} exceeds the limit of {MAX_PIXELS} pixels for its \
         format; save it as tiled TIFF or OME-Zarr"
    );
    match pixels <= path.metadata()?.len().saturating_mul(max_pixels_per_byte) {
        true => Ok(()),
        false => Err(decode_error(format!(
            "the file is too small for the {width}×{height} pixels that its header declares"
        ))),
    }
}

/// The maximum deflate ratio, at one bit per pixel.
pub const MAX_PNG_PIXELS_PER_BYTE: u64 = 8 * 1032;
/// A JPEG needs at least one bit per 8×8 block, and a BMP at least two bytes per run.
const MAX_JPEG_BMP_PIXELS_PER_BYTE: u64 = 1024;

struct RasterDecoder<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    format: Option<ImageFormat>,
    /// The palette of a BMP whose indices are read instead of its colors.
    palette: Option<Vec<Color>>,
}

fn create_decoder<'a>(
    file: impl BufRead + Seek + 'a,
    reads_indices: bool,
) -> Result<RasterDecoder<'a>> {
    let mut reader = ImageReader::new(file).with_guessed_format()?;
    let format = reader.format();
    if format == Some(ImageFormat::Bmp) && reads_indices {
        let mut file = reader.into_inner();
        // The decoder can return indices only for uncompressed 8-bit data.
        let is_uncompressed_8_bit = file.fill_buf()?.get(28..34) == Some(&[8, 0, 0, 0, 0, 0]);
        let mut decoder = BmpDecoder::new(file).map_err(decode_error)?;
        let palette = decoder.get_palette().map(<[Color]>::to_vec);
        decoder.set_indexed_color(is_uncompressed_8_bit && palette.is_some());
        return Ok(RasterDecoder { decoder: Box::new(decoder), format, palette });
    }
    // `check_size` enforces a limit before the pixels are allocated.
    reader.no_limits();
    let decoder = Box::new(reader.into_decoder().map_err(decode_error)?);
    Ok(RasterDecoder { decoder, format, palette: None })
}

/// Opens the image with its EXIF orientation applied.
pub fn open(path: &Path, mode: ReadMode) -> Result<LazyImage> {
    let reads_indices = mode.is_labels() || mode.uses_palette_indices();
    let RasterDecoder { decoder: mut header, format, palette } =
        create_decoder(BufReader::new(File::open(path)?), reads_indices)?;
    let (width, height) = header.dimensions();
    let color_type = header.color_type();
    let max_pixels_per_byte = if format == Some(ImageFormat::Png) {
        MAX_PNG_PIXELS_PER_BYTE
    } else {
        MAX_JPEG_BMP_PIXELS_PER_BYTE
    };
    check_size(path, width, height, max_pixels_per_byte)?;
    let shape @ [_, size @ ..] =
        [color_type.channel_count().into(), 1, height as usize, width as usize];
    let is_16_bit = color_type.bytes_per_pixel() != color_type.channel_count();
    let display_order = exif_axis_order(header.orientation().map_err(decode_error)?);
    let owned_path = PathBuf::from(path);
    let mut chunks = ChunkReader::from_single_chunk(
        if is_16_bit { SampleType::U16 } else { SampleType::U8 },
        shape,
        move || {
            let bytes = fs::read(&owned_path)?;
            if format == Some(ImageFormat::Jpeg) && !has_jpeg_end_marker(&bytes) {
                return Err(decode_error("the file is truncated"));
            }
            let decoder = create_decoder(Cursor::new(&bytes), reads_indices)?.decoder;
            if is_16_bit {
                decode_pixels::<u16>(decoder, shape)
            } else {
                decode_pixels::<u8>(decoder, shape)
            }
        },
    )?;
    // Decoding needs the file contents and, for a progressive JPEG, two more bytes per sample.
    let file_size = path.metadata()?.len() as usize;
    chunks = chunks.with_scratch_bytes(|bytes| {
        file_size + if format == Some(ImageFormat::Jpeg) { 2 * bytes } else { 0 }
    });
    if let Some(palette) = palette.clone().filter(|_| shape[0] > 1) {
        chunks = chunks.map_chunks(1, move |buffer| Ok(map_colors_to_indices(buffer, &palette)));
    }
    let color_model =
        palette.filter(|_| mode.is_labels()).map_or(ColorModel::GrayOrRgb, ColorModel::Indexed);
    let metadata = ImageMetadata::new_2d(path, display_order.permute(size));
    Ok(LazyImage {
        color_model,
        display_order,
        ..LazyImage::new(metadata, VoxelReader::Chunked(chunks))
    })
}

/// Writes labels as the gray values of an 8-bit BMP.
pub fn write_bmp(labels: OutputImage, path: &Path) -> Result<()> {
    let [_, height, width] = labels.metadata.size;
    ensure!(
        labels.content.sample_type() == SampleType::U8,
        Invalid,
        "BMP cannot store labels above 255; use the extension .png"
    );
    let pixels = labels.content.read_rows(0..height)?;
    write_atomically(path, |file| {
        let result = BmpEncoder::new(file).encode(
            &pixels,
            width as u32,
            height as u32,
            ExtendedColorType::L8,
        );
        Ok(result.map_err(std::io::Error::other)?)
    })
}

fn map_colors_to_indices(buffer: VoxelBuffer, palette: &[Color]) -> VoxelBuffer {
    let TypedArray::U8(pixels) = &buffer.values else { return buffer };
    let find_index = |pixel: ArrayView1<u8>| {
        palette.iter().position(|color| pixel.iter().take(3).eq(color)).unwrap_or(0) as u8
    };
    pixels.map_axis(Axis(0), find_index).insert_axis(Axis(0)).into()
}

fn decode_pixels<T: Pod>(decoder: Box<dyn ImageDecoder + '_>, shape: Shape) -> Result<VoxelBuffer>
where
    VoxelBuffer: From<Array4<T>>,
{
    let mut samples = try_allocate_zeros::<T>(shape.iter().product())?;
    if decoder.total_bytes() != size_of_val(&samples[..]) as u64 {
        return Err(decode_error("the file changed while it was being read"));
    }
    decoder.read_image_boxed(bytemuck::cast_slice_mut(&mut samples)).map_err(decode_error)?;
    VoxelBuffer::from_vec(samples, shape, INTERLEAVED)
}

/// Whether a JPEG has its end-of-image marker. The decoder would silently fill missing data with
/// gray.
fn has_jpeg_end_marker(mut jpeg: &[u8]) -> bool {
    loop {
        jpeg = match jpeg {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            // Skip segments by their length, because one may contain a thumbnail with an end
            // marker.
            &[0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
        }
    }
}

/// Returns the transposition and flips that apply an EXIF `orientation` to the stored pixels.
pub fn exif_axis_order(orientation: Orientation) -> AxisOrder {
    let exif = orientation.to_exif();
    AxisOrder {
        axes: if exif >= 5 { [0, 2, 1] } else { [0, 1, 2] },
        flipped: [false, matches!(exif, 3 | 4 | 7 | 8), matches!(exif, 2 | 3 | 6 | 7)],
    }
}
