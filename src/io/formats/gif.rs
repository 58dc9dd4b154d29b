//! Reads GIF images and masks.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use super::{LazyImage, ReadMode, VoxelReader, raster::check_size};
use crate::{
    error::{Result, ensure},
    image::{
        SampleType,
        voxel_buffer::{INTERLEAVED, VoxelBuffer, corrupt_file_error, try_allocate_zeros},
    },
    io::{Color, ImageMetadata, chunks::ChunkReader, color_conversion::ColorModel},
};

/// A 12-bit LZW code expands to at most 4,096 pixels.
const MAX_PIXELS_PER_BYTE: u64 = 4096;

/// Returns a decoder positioned at the pixels of the first frame, and the palette of that frame.
fn open_decoder(path: &Path) -> Result<(gif::Decoder<BufReader<File>>, Vec<Color>)> {
    let mut options = gif::DecodeOptions::new();
    options.set_memory_limit(gif::MemoryLimit::Unlimited);
    let mut decoder =
        options.read_info(BufReader::new(File::open(path)?)).map_err(corrupt_file_error)?;
    let screen_size = [decoder.width(), decoder.height()];
    let frame = decoder
        .next_frame_info()
        .map_err(corrupt_file_error)?
        .ok_or_else(|| corrupt_file_error("the GIF has no frame"))?;
    ensure!(
        [frame.width, frame.height] == screen_size,
        Unsupported,
        "the first GIF frame does not cover the entire image; save the image as PNG"
    );
    let palette = decoder.palette().map_err(corrupt_file_error)?.as_chunks().0.into();
    Ok((decoder, palette))
}

pub fn open(path: &Path, mode: ReadMode) -> Result<LazyImage> {
    let (decoder, palette) = open_decoder(path)?;
    check_size(path, decoder.width().into(), decoder.height().into(), MAX_PIXELS_PER_BYTE)?;
    let shape @ [_, size @ ..] = [1, 1, decoder.height().into(), decoder.width().into()];
    // GIF has no grayscale mode, and writers reorder a gray palette, so the labels are the gray
    // values rather than the indices.
    let is_gray = palette.iter().all(|[red, green, blue]| red == green && green == blue);
    let gray_values: Option<Vec<u8>> =
        (is_gray && mode.is_labels()).then(|| palette.iter().map(|color| color[0]).collect());
    let color_model =
        if gray_values.is_some() { ColorModel::GrayOrRgb } else { ColorModel::Indexed(palette) };
    let owned_path = PathBuf::from(path);
    let chunks = ChunkReader::from_single_chunk(SampleType::U8, shape, move || {
        let (mut decoder, _) = open_decoder(&owned_path)?;
        let mut pixels = try_allocate_zeros::<u8>(shape.iter().product())?;
        decoder.read_into_buffer(&mut pixels).map_err(corrupt_file_error)?;
        ensure!(
            decoder.next_frame_info().map_err(corrupt_file_error)?.is_none(),
            Unsupported,
            "the GIF is an animation, but a single frame is expected; save one frame of it"
        );
        if let Some(gray_values) = &gray_values {
            pixels.iter_mut().for_each(|pixel| {
                *pixel = gray_values.get(usize::from(*pixel)).copied().unwrap_or(0)
            });
        }
        VoxelBuffer::from_vec(pixels, shape, INTERLEAVED)
    })?;
    Ok(LazyImage {
        color_model,
        ..LazyImage::new(ImageMetadata::new_2d(path, size), VoxelReader::Chunked(chunks))
    })
}
