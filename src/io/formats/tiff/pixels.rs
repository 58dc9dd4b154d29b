//! Decodes TIFF pixels one tile or one band of rows at a time.

use std::{collections::VecDeque, sync::Mutex};

use positioned_io::Cursor;
use tiff::decoder::ChunkType;

use super::page::{
    ChunkLayout, PageDecoder, PageFormat, TiffFile, TiffPage, convert_tiff_error, read_chunk_table,
};
use crate::{
    error::{Result, ensure, error},
    geometry::checked_product,
    image::{
        SampleType, rows_per_band,
        sample_type::{convert_byte_order, unpack_bits},
        voxel_buffer::{INTERLEAVED, PLANAR, Shape, VoxelBuffer, try_allocate_zeros},
    },
    io::{chunks::ChunkReader, color_conversion::ycbcr_to_rgb},
    system::thread_pool::lock_ignoring_poison,
};

const YCBCR: u16 = 6;
/// The maximum decoded size of a tile, including the part outside the image.
const MAX_TILE_BYTES: usize = 1 << 31;
/// Decoders are cached because opening a page with many tiles is slow.
const MAX_CACHED_DECODERS: usize = 256;

struct PixelReader {
    tiff: TiffFile,
    /// The pages, indexed by channel and then by depth.
    planes: Vec<Vec<TiffPage>>,
    sample_type: SampleType,
    /// The bytes of one sample of an omitted (sparse) tile.
    fill_bytes: Vec<u8>,
    decoder_cache: Mutex<VecDeque<CachedDecoder>>,
}

struct CachedDecoder {
    /// The channel and depth indices into [`PixelReader::planes`].
    plane: [usize; 2],
    decoder: PageDecoder,
    /// The stored size of each tile or strip.
    byte_counts: Vec<u64>,
}

/// `nodata` is the fill value of omitted tiles, because GDAL omits tiles that contain only nodata.
pub fn create_chunk_reader(
    tiff: TiffFile,
    planes: Vec<Vec<TiffPage>>,
    nodata: f64,
) -> Result<ChunkReader> {
    let TiffPage {
        format:
            PageFormat {
                height,
                width,
                samples_per_pixel: samples,
                bits_per_sample: bits,
                sample_format,
                ..
            },
        chunk_layout,
        ..
    } = planes[0][0];
    let kind =
        ['u', 'i', 'f'].get(sample_format.wrapping_sub(1)).filter(|_| bits.is_power_of_two());
    let sample_type = kind.and_then(|kind| SampleType::from_kind_and_size(*kind, bits.div_ceil(8)));
    let sample_type = sample_type.ok_or_else(|| {
        error!(
            Unsupported,
            "samples of {bits} bits in sample format {sample_format} are not supported; save the \
             image as integers or floats of 8, 16 or 32 bits"
        )
    })?;
    let are_contiguous = planes.iter().flatten().all(|page| page.contiguous_offset.is_some());
    let rows = rows_per_band(width * samples * sample_type.byte_size());
    let has_same_layout = |page: &TiffPage| page.chunk_layout == chunk_layout;
    ensure!(
        are_contiguous || planes.iter().flatten().all(has_same_layout),
        Unsupported,
        "the pages have different tile or strip layouts; save all pages with the same layout"
    );
    let [chunk_height, chunk_width] = match chunk_layout.chunk_size {
        _ if are_contiguous => [rows, width],
        [chunk_height, chunk_width] if chunk_width == width => {
            [rows.next_multiple_of(chunk_height), width]
        }
        tile @ [chunk_height, chunk_width] => {
            let bytes = checked_product(
                [chunk_height, chunk_width, samples, sample_type.byte_size()],
                MAX_TILE_BYTES,
            );
            ensure!(
                bytes.is_some(),
                LimitExceeded,
                "the tiles exceed the limit of 2 GiB; save the image with smaller tiles"
            );
            tile
        }
    };
    let shape = [planes.len() * samples, planes[0].len(), height, width];
    let mut fill_bytes = sample_type.encode(nodata);
    convert_byte_order(&mut fill_bytes, sample_type.byte_size(), false);
    let pixels =
        PixelReader { tiff, planes, sample_type, fill_bytes, decoder_cache: Mutex::default() };
    ChunkReader::new(
        sample_type,
        shape,
        [samples, 1, chunk_height, chunk_width],
        move |start, shape| {
            let plane = [start[0] / samples, start[1]];
            let page = &pixels.planes[plane[0]][plane[1]];
            let mut buffer = match page.contiguous_offset.filter(|_| are_contiguous) {
                Some(data_offset) => {
                    let offset =
                        data_offset + (start[2] * width * samples * sample_type.byte_size()) as u64;
                    VoxelBuffer::read_from(
                        &mut Cursor::new_pos(&*pixels.tiff.file, offset),
                        sample_type,
                        pixels.tiff.big_endian,
                        shape,
                        INTERLEAVED,
                    )?
                }
                None => pixels.decode_region(plane, [start[2], start[3]], shape)?,
            };
            if page.format.photometric == YCBCR {
                ycbcr_to_rgb(&mut buffer);
            }
            Ok(buffer)
        },
    )
}

impl PixelReader {
    fn decode_region(
        &self,
        plane: [usize; 2],
        [y, x]: [usize; 2],
        shape: Shape,
    ) -> Result<VoxelBuffer> {
        let lock_cache = || lock_ignoring_poison(&self.decoder_cache);
        let page @ TiffPage {
            format,
            chunk_layout: ChunkLayout { chunk_size: [chunk_height, chunk_width], is_planar },
            ..
        } = &self.planes[plane[0]][plane[1]];
        let cached = {
            let mut cache = lock_cache();
            cache
                .iter()
                .rposition(|entry| entry.plane == plane)
                .and_then(|index| cache.remove(index))
        };
        let (mut decoder, byte_counts) = match cached {
            Some(CachedDecoder { decoder, byte_counts, .. }) => (decoder, byte_counts),
            None => {
                let mut decoder = self.tiff.create_decoder(page)?;
                let byte_counts = read_chunk_table(&mut decoder)?.byte_counts;
                (decoder, byte_counts)
            }
        };

        let [samples, _, height, width] = shape;
        let (layers, samples_per_layer) = if *is_planar { (samples, 1) } else { (1, samples) };
        let row_bytes = (width * samples_per_layer * format.bits_per_sample).div_ceil(8);
        // For planar layers after the first, the `tiff` crate also writes the rows of the bottom
        // tiles that are outside the image.
        let padding_rows = if decoder.get_chunk_type() == ChunkType::Tile {
            decoder.chunk_dimensions().1 as usize
        } else {
            *chunk_height
        };
        let mut bytes =
            try_allocate_zeros::<u8>((layers * height + padding_rows).saturating_mul(row_bytes))?;
        let (rows, columns) =
            (format.height.div_ceil(*chunk_height), format.width.div_ceil(*chunk_width));
        for (layer, row) in (0..layers)
            .flat_map(|layer| (0..height).step_by(*chunk_height).map(move |row| (layer, row)))
        {
            let index = (layer * rows + (y + row) / chunk_height) * columns + x / chunk_width;
            let destination = &mut bytes[(layer * height + row) * row_bytes..];
            match byte_counts.get(index) {
                Some(0) => destination[..chunk_height * row_bytes]
                    .iter_mut()
                    .zip(self.fill_bytes.iter().cycle())
                    .for_each(|(destination, source)| *destination = *source),
                _ => decoder
                    .read_chunk_bytes(index as u32, destination)
                    .map_err(convert_tiff_error)?,
            }
        }
        let mut cache = lock_cache();
        cache.push_back(CachedDecoder { plane, decoder, byte_counts });
        if cache.len() > MAX_CACHED_DECODERS {
            cache.pop_front();
        }
        drop(cache);

        bytes.truncate(layers * height * row_bytes);
        if format.bits_per_sample < 8 {
            bytes = unpack_bits(&bytes, width * samples_per_layer, format.bits_per_sample);
        }
        let layout = if *is_planar { PLANAR } else { INTERLEAVED };
        match self.sample_type {
            SampleType::U8 => VoxelBuffer::from_vec(bytes, shape, layout),
            other => VoxelBuffer::read_from(
                &mut &bytes[..],
                other,
                cfg!(target_endian = "big"),
                shape,
                layout,
            ),
        }
    }
}
