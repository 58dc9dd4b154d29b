//! Reads and writes PNG label maps, whose labels are the stored indices or gray values.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
};

use image::metadata::Orientation;

use super::{
    LazyImage, ReadMode, VoxelReader,
    compression::{CompressionKind, write_blocks},
    raster,
    raster::{MAX_PNG_PIXELS_PER_BYTE, check_size, decode_error, exif_axis_order},
};
use crate::{
    error::{Result, ensure, error},
    geometry::AxisOrder,
    image::{
        SampleType,
        sample_type::unpack_bits,
        voxel_buffer::{INTERLEAVED, VoxelBuffer, try_allocate_zeros},
    },
    io::{
        ImageMetadata, chunks::ChunkReader, color_conversion::ColorModel,
        color_table::default_palette, output_image::OutputImage,
    },
    system::filesystem::write_atomically,
};

fn open_reader(path: &Path) -> Result<png::Reader<BufReader<File>>> {
    png::Decoder::new(BufReader::new(File::open(path)?)).read_info().map_err(|error| {
        error!(
            CorruptFile,
            source = error,
            "the file is not a complete PNG ({error}); save masks as PNG, because JPEG changes \
             their values"
        )
    })
}

pub fn open(path: &Path) -> Result<LazyImage> {
    let header = open_reader(path)?;
    let info = header.info();
    check_size(path, info.width, info.height, MAX_PNG_PIXELS_PER_BYTE)?;
    let bits = info.bit_depth as usize;
    let owned_path = PathBuf::from(path);
    let shape @ [_, size @ ..] =
        [info.color_type.samples(), 1, info.height as usize, info.width as usize];
    let chunks = ChunkReader::from_single_chunk(
        if bits == 16 { SampleType::U16 } else { SampleType::U8 },
        shape,
        move || {
            let mut reader = open_reader(&owned_path)?;
            let mut bytes = try_allocate_zeros(reader.output_buffer_size().unwrap_or(0))?;
            reader.next_frame(&mut bytes).map_err(decode_error)?;
            match bits {
                16 => VoxelBuffer::read_from(
                    &mut &bytes[..],
                    SampleType::U16,
                    true,
                    shape,
                    INTERLEAVED,
                ),
                8 => VoxelBuffer::from_vec(bytes, shape, INTERLEAVED),
                _ => VoxelBuffer::from_vec(unpack_bits(&bytes, shape[3], bits), shape, INTERLEAVED),
            }
        },
    )?;
    let exif = info.exif_metadata.as_deref().and_then(Orientation::from_exif_chunk);
    let display_order = exif.map_or(AxisOrder::IDENTITY, exif_axis_order);
    let palette = info.palette.as_deref().filter(|_| info.color_type == png::ColorType::Indexed);
    let color_model = palette
        .map_or(ColorModel::GrayOrRgb, |bytes| ColorModel::Indexed(bytes.as_chunks().0.into()));
    let mut metadata = ImageMetadata::new_2d(path, display_order.permute(size));
    let is_transparent = |nodata: &u16| match (info.color_type, info.trns.as_deref()) {
        (png::ColorType::Indexed, Some(alphas)) => {
            *nodata == 255 && alphas == create_nodata_alphas()
        }
        (png::ColorType::Grayscale, Some(bytes)) => *nodata == u16::MAX && bytes == [255; 2],
        _ => false,
    };
    metadata.nodata = [255, u16::MAX].into_iter().find(is_transparent).map(f64::from);
    Ok(LazyImage {
        color_model,
        display_order,
        ..LazyImage::new(metadata, VoxelReader::Chunked(chunks))
    })
}

/// The opacity of each palette entry in a label map whose label 255 is nodata.
fn create_nodata_alphas() -> Vec<u8> {
    [vec![255; 255], vec![0]].concat()
}

/// Opens an image with the values that Pillow returns: 0 and 1 for a 1-bit image and, for MONAI,
/// palette indices.
pub fn open_as_pillow(path: &Path, mode: ReadMode) -> Result<LazyImage> {
    let Ok(header) = open_reader(path) else { return raster::open(path, mode) };
    let png::Info { color_type, bit_depth, .. } = *header.info();
    ensure!(
        bit_depth != png::BitDepth::Sixteen || color_type == png::ColorType::Grayscale,
        Unsupported,
        "the image has 16-bit colors, which the model's reader would truncate to 8 bits; save it \
         with 8 bits per sample"
    );
    let has_stored_values = match color_type {
        png::ColorType::Indexed => mode.uses_palette_indices(),
        _ => bit_depth == png::BitDepth::One,
    };
    if !has_stored_values {
        return raster::open(path, mode);
    }
    let mut image = open(path)?;
    image.color_model = ColorModel::GrayOrRgb;
    image.metadata.nodata = None;
    Ok(image)
}

/// Writes a palette PNG, or a 16-bit grayscale PNG if a label exceeds 255. Output for nnU-Net is
/// always grayscale, because its reader would expand palette indices to colors.
pub fn write(labels: OutputImage, path: &Path) -> Result<()> {
    let [_, height, width] = labels.metadata.size;
    let is_16_bit = labels.content.sample_type() != SampleType::U8;
    write_atomically(path, |file| {
        let mut encoder = png::Encoder::new(file, width as u32, height as u32);
        if is_16_bit {
            encoder.set_depth(png::BitDepth::Sixteen);
        } else if !labels.is_for_nnunet {
            encoder.set_color(png::ColorType::Indexed);
            encoder.set_palette(default_palette().concat());
        }
        if let Some(nodata) = labels.content.get_nodata() {
            encoder.set_trns(if is_16_bit {
                nodata.to_be_bytes().into()
            } else {
                create_nodata_alphas()
            });
        }
        let mut writer = IdatWriter(encoder.write_header().map_err(io::Error::from)?);
        let encode_band = |index| {
            let mut band = labels.read_band(index)?;
            if is_16_bit {
                band.to_mut().chunks_mut(2).for_each(<[u8]>::reverse);
            }
            // Each row starts with its filter type, where 0 means no filter.
            let rows = band.chunks(labels.row_bytes()).flat_map(|row| [&[0], row]);
            Ok(rows.collect::<Vec<_>>().concat().into())
        };
        write_blocks(labels.band_count(), encode_band, CompressionKind::Zlib, &mut writer)?;
        Ok(writer.0.finish().map_err(io::Error::from)?)
    })
}

/// Emits each write as one IDAT chunk. The `png` crate's writer is not used because it compresses
/// on a single thread.
struct IdatWriter<W: Write>(png::Writer<W>);

impl<W: Write> Write for IdatWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_chunk(png::chunk::IDAT, bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
