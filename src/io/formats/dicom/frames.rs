//! Decodes the pixels of a DICOM file one frame at a time.

use std::{fs::File, io::Read, ops::Range, sync::Mutex};

use dicom_dictionary_std::tags::*;
use positioned_io::ReadAt;

use super::{
    codecs::{DicomCodec, PixelFormat},
    elements::{DicomHeader, MAX_FRAMES, PALETTE_TAGS, PixelData},
};
use crate::{
    error::{Result, ensure, error},
    image::{
        SampleType,
        voxel_buffer::{INTERLEAVED, PLANAR, Scaling, TypedArray, VoxelBuffer, corrupt_file_error},
    },
    io::{Color, color_conversion::ycbcr_to_rgb, formats::corruption::ensure_intact},
    system::thread_pool::lock_ignoring_poison,
};

const MAX_FRAME_PIXELS: usize = 1 << 27;

enum PixelStorage {
    Native(PixelData),
    /// The codec, and the byte ranges of the fragments of each frame.
    Encapsulated(DicomCodec, Vec<Vec<Range<u64>>>),
}

pub struct FrameReader {
    pub dicom: DicomHeader,
    pub pixel_format: PixelFormat,
    pub sample_type: SampleType,
    /// Whether each horizontal pair of pixels shares its chroma samples (4:2:2).
    is_chroma_subsampled: bool,
    /// Whether stored values are inverted before they are rescaled, as ITK does for MONOCHROME1.
    pub inverts_values: bool,
    storage: PixelStorage,
    /// The cached pixel data of a deflated multi-frame file, which has no random access.
    inflated: Mutex<Vec<u8>>,
}

/// One item of encapsulated pixel data.
struct Fragment {
    range: Range<u64>,
    is_frame_start: bool,
}

/// Returns the byte ranges of the fragments of each frame. The items start at `offset`, and the
/// first one, the basic offset table, is skipped.
fn read_fragment_ranges(
    dicom: &DicomHeader,
    mut offset: u64,
    codec: DicomCodec,
) -> Result<Vec<Vec<Range<u64>>>> {
    let file = File::open(&dicom.path)?;
    let file_size = file.metadata()?.len();
    let mut fragments = vec![];
    loop {
        let mut item = [0; 16];
        let bytes_read = file.read_at(offset, &mut item)?;
        let tag = &item[..4];
        let range = offset + 8..offset + 8 + SampleType::U32.decode(&item[4..], false) as u64;
        match tag {
            [0xfe, 0xff, 0xdd, 0xe0] => break,
            [0xfe, 0xff, 0x00, 0xe0]
                if bytes_read >= 8
                    && range.end <= file_size
                    && fragments.len() <= 4 * MAX_FRAMES =>
            {
                offset = range.end
            }
            _ => return Err(corrupt_file_error("the file ends before its last pixel")),
        }
        let is_frame_start = codec.is_frame_start(&std::array::from_fn(|index| item[8 + index]));
        fragments.push(Fragment { range, is_frame_start });
    }
    let fragments = fragments.get(1..).unwrap_or_default();
    let count = dicom.frame_count();
    let frames = fragments
        .chunk_by(|_, next| count == 1 || (fragments.len() > count && !next.is_frame_start));
    let frames: Vec<Vec<_>> =
        frames.map(|frame| frame.iter().map(|fragment| fragment.range.clone()).collect()).collect();
    ensure_intact(
        frames.len() >= count,
        format_args!("the file has {} of its {count} frames", frames.len()),
    )?;
    Ok(frames)
}

impl FrameReader {
    pub fn new(dicom: DicomHeader) -> Result<FrameReader> {
        let pixels = dicom.pixel_data.ok_or_else(|| match dicom.is_image() {
            true => corrupt_file_error("the file ends before its pixel data"),
            false => error!(Invalid, "the DICOM file has no pixel data; pass an image"),
        })?;
        let require_u16 = |tag| {
            dicom
                .get_u16(tag)
                .filter(|value| *value > 0)
                .ok_or_else(|| corrupt_file_error(format!("the required element {tag} is missing")))
        };
        let bits_allocated = require_u16(BITS_ALLOCATED)?;
        let photometric = dicom.get_text(PHOTOMETRIC_INTERPRETATION, 0);
        let pixel_format = PixelFormat {
            height: require_u16(ROWS)?,
            width: require_u16(COLUMNS)?,
            samples_per_pixel: dicom.get_u16(SAMPLES_PER_PIXEL).unwrap_or(1),
            bits_allocated,
            bits_stored: require_u16(BITS_STORED).unwrap_or(bits_allocated).min(bits_allocated),
            is_ycbcr: photometric.starts_with("YBR_FULL"),
        };
        let kind = match dicom.get_u16(PIXEL_REPRESENTATION) {
            _ if pixels.tag != PIXEL_DATA => 'f',
            Some(1) if bits_allocated > 1 => 'i',
            _ => 'u',
        };
        let sample_type = SampleType::from_kind_and_size(kind, bits_allocated.div_ceil(8))
            .filter(|_| bits_allocated == 1 || bits_allocated % 8 == 0);
        let is_supported = matches!(pixel_format.samples_per_pixel, 1 | 3)
            && !photometric.starts_with("YBR_PARTIAL");
        let sample_type = sample_type
            .filter(|_| is_supported && (bits_allocated == 8 || !pixel_format.is_ycbcr))
            .ok_or_else(|| {
                error!(
                    Unsupported,
                    "{photometric:.20} pixels of {}×{bits_allocated} bits are not supported; \
                     save the image as grayscale or RGB",
                    pixel_format.samples_per_pixel
                )
            })?;
        ensure!(
            dicom.get_bytes(TOTAL_PIXEL_MATRIX_COLUMNS, 0).is_empty()
                && !dicom.get_text(IMAGE_TYPE, 0).contains("MOSAIC"),
            Unsupported,
            "the file is a whole-slide image or a mosaic, whose frames are not slices; convert \
             it to OME-Zarr or NIfTI"
        );
        ensure!(
            pixel_format.height * pixel_format.width <= MAX_FRAME_PIXELS
                && dicom.frame_count() <= MAX_FRAMES,
            LimitExceeded,
            "the file exceeds the limit of {MAX_FRAMES} frames or {MAX_FRAME_PIXELS} pixels per \
             frame; split it into several files"
        );
        let storage = match pixels.len {
            Some(_) => PixelStorage::Native(pixels),
            None => DicomCodec::from_transfer_syntax(&dicom.transfer_syntax).and_then(|codec| {
                Ok(PixelStorage::Encapsulated(
                    codec,
                    read_fragment_ranges(&dicom, pixels.offset, codec)?,
                ))
            })?,
        };
        // Some decompression tools keep YBR_FULL_422 after upsampling the chroma, so check the
        // length too.
        let full_size = [dicom.frame_count(), pixel_format.height, pixel_format.width, 3]
            .into_iter()
            .product::<usize>();
        let is_chroma_subsampled = photometric == "YBR_FULL_422"
            && pixel_format.samples_per_pixel == 3
            && pixels.len.is_some_and(|len| (len as usize) < full_size);
        let reader = FrameReader {
            dicom,
            pixel_format,
            sample_type,
            is_chroma_subsampled,
            inverts_values: false,
            storage,
            inflated: Mutex::default(),
        };
        if let Some(len) = pixels.len {
            let ratio = reader.dicom.deflate_offset.map_or(1, |_| 1032);
            let max_bytes =
                (reader.dicom.path.metadata()?.len() * ratio).saturating_sub(pixels.offset);
            ensure!(
                reader.frame_byte_offset(reader.dicom.frame_count()) <= max_bytes.min(len.into()),
                CorruptFile,
                "the file is truncated: it is too small for the pixels that its header declares; \
                 copy or save it again"
            );
        }
        Ok(reader)
    }

    pub fn is_monochrome1(&self) -> bool {
        self.dicom.get_text(PHOTOMETRIC_INTERPRETATION, 0) == "MONOCHROME1"
    }

    fn bits_per_frame(&self) -> usize {
        let PixelFormat { height, width, samples_per_pixel: samples, bits_allocated, .. } =
            self.pixel_format;
        height * width * bits_allocated * if self.is_chroma_subsampled { 2 } else { samples }
    }

    fn frame_byte_offset(&self, frame_index: usize) -> u64 {
        (frame_index * self.bits_per_frame()).div_ceil(8) as u64
    }

    /// Returns the color of each stored value, if the values are palette indices.
    pub fn read_palette(&self) -> Result<Option<Vec<Color>>> {
        let dicom = &self.dicom;
        if dicom.get_text(PHOTOMETRIC_INTERPRETATION, 0) != "PALETTE COLOR"
            || self.pixel_format.samples_per_pixel > 1
        {
            return Ok(None);
        }
        let descriptor: Vec<usize> =
            dicom.iter_u16(RED_PALETTE_COLOR_LOOKUP_TABLE_DESCRIPTOR).collect();
        let unsupported_error = || {
            error!(
                Unsupported,
                "the palette is segmented or missing, which is not supported; save the image as RGB"
            )
        };
        let [len, first, bits] = descriptor.try_into().map_err(|_| unsupported_error())?;
        let len = if len == 0 { 1 << 16 } else { len };
        let [red, green, blue] = PALETTE_TAGS.map(|tag| match dicom.get_bytes(tag, 0) {
            bytes if bytes.len() < 2 * len => bytes.to_vec(),
            _ => {
                dicom.iter_u16(tag).map(|entry| (entry >> (bits.clamp(8, 16) - 8)) as u8).collect()
            }
        });
        let colors: Vec<Color> =
            red.into_iter().zip(green).zip(blue).map(|((r, g), b)| [r, g, b]).collect();
        let padding = vec![*colors.first().ok_or_else(unsupported_error)?; first];
        Ok(Some([padding, colors].concat()))
    }

    /// Reads the bytes of one uncompressed frame.
    fn read_native_frame(&self, pixels: PixelData, frame_index: usize) -> Result<Vec<u8>> {
        // In a big-endian file, each pair of 8-bit samples in an OW word is swapped.
        let word_size = if self.dicom.is_big_endian()
            && pixels.has_word_vr
            && self.sample_type.byte_size() == 1
        {
            2
        } else {
            1
        };
        let range = (frame_index * self.bits_per_frame() / 8) as u64
            ..self.frame_byte_offset(frame_index + 1);
        let aligned_range =
            range.start / word_size * word_size..range.end.next_multiple_of(word_size);
        let read = |range: &Range<u64>| -> Result<Vec<u8>> {
            let mut bytes = Vec::with_capacity((range.end - range.start).min(1 << 26) as usize);
            let mut stream =
                self.dicom.open_stream(pixels.offset + range.start)?.take(range.end - range.start);
            stream.read_to_end(&mut bytes).map_err(corrupt_file_error)?;
            ensure_intact(stream.limit() == 0, "the file ends before its last pixel")?;
            Ok(bytes)
        };
        let mut bytes = if self.dicom.deflate_offset.is_some() && self.dicom.frame_count() > 1 {
            let mut inflated = lock_ignoring_poison(&self.inflated);
            if inflated.is_empty() {
                *inflated = read(&(0..self.frame_byte_offset(self.dicom.frame_count())))?;
            }
            inflated[aligned_range.start as usize..aligned_range.end as usize].to_vec()
        } else {
            read(&aligned_range)?
        };
        if word_size == 2 {
            bytes.chunks_mut(2).for_each(<[u8]>::reverse);
            bytes.drain(..(range.start - aligned_range.start) as usize);
        }
        Ok(bytes)
    }

    /// Decodes one frame, and attaches its rescale slope and intercept.
    pub fn read_frame(&self, frame_index: usize) -> Result<VoxelBuffer> {
        let mut pixel_format @ PixelFormat {
            height,
            width,
            samples_per_pixel: samples,
            bits_allocated,
            ..
        } = self.pixel_format;
        let shape = [samples, 1, height, width];
        let sample_count = samples * height * width;
        let mut buffer = match &self.storage {
            PixelStorage::Native(pixels) => {
                let mut bytes = self.read_native_frame(*pixels, frame_index)?;
                let mut is_planar = self.dicom.get_u16(PLANAR_CONFIGURATION) == Some(1);
                if bits_allocated == 1 {
                    bytes = (frame_index * sample_count % 8..)
                        .take(sample_count)
                        .map(|bit| bytes[bit / 8] >> (bit % 8) & 1)
                        .collect();
                } else if self.is_chroma_subsampled {
                    bytes = bytes
                        .as_chunks()
                        .0
                        .iter()
                        .flat_map(|&[a, b, cb, cr]| [a, cb, cr, b, cb, cr])
                        .collect();
                    is_planar = false;
                }
                VoxelBuffer::read_from(
                    &mut &bytes[..],
                    self.sample_type,
                    self.dicom.is_big_endian(),
                    shape,
                    if is_planar { PLANAR } else { INTERLEAVED },
                )?
            }
            PixelStorage::Encapsulated(codec, frames) => {
                let file = File::open(&self.dicom.path)?;
                let mut compressed = vec![];
                for range in &frames[frame_index] {
                    positioned_io::Cursor::new_pos(&file, range.start)
                        .take(range.end - range.start)
                        .read_to_end(&mut compressed)?;
                }
                let words = codec.decode(&compressed, &mut pixel_format)?;
                match self.sample_type {
                    SampleType::U16 => VoxelBuffer::from_vec(words, shape, INTERLEAVED),
                    SampleType::I16 => {
                        VoxelBuffer::from_vec::<i16>(bytemuck::cast_vec(words), shape, INTERLEAVED)
                    }
                    SampleType::I8 => VoxelBuffer::from_vec(
                        words.into_iter().map(|value| value as i8).collect(),
                        shape,
                        INTERLEAVED,
                    ),
                    _ => VoxelBuffer::from_vec(
                        words.into_iter().map(|value| value as u8).collect(),
                        shape,
                        INTERLEAVED,
                    ),
                }?
            }
        };
        // The unused high bits may contain arbitrary data, so clear or sign-extend them.
        match (&mut buffer.values, pixel_format.bits_allocated - pixel_format.bits_stored) {
            (_, 0) | (TypedArray::F32(_), _) => {}
            (TypedArray::U8(values), unused_bits) => {
                values.mapv_inplace(|value| value << unused_bits >> unused_bits)
            }
            (TypedArray::I8(values), unused_bits) => {
                values.mapv_inplace(|value| value << unused_bits >> unused_bits)
            }
            (TypedArray::U16(values), unused_bits) => {
                values.mapv_inplace(|value| value << unused_bits >> unused_bits)
            }
            (TypedArray::I16(values), unused_bits) => {
                values.mapv_inplace(|value| value << unused_bits >> unused_bits)
            }
        }
        if self.inverts_values {
            let unused_bits = self.pixel_format.bits_allocated - self.pixel_format.bits_stored;
            match &mut buffer.values {
                TypedArray::U8(values) => values.mapv_inplace(|value| !value),
                TypedArray::I8(values) => values.mapv_inplace(|value| !value),
                TypedArray::U16(values) => {
                    values.mapv_inplace(|value| !value << unused_bits >> unused_bits)
                }
                TypedArray::I16(values) => values.mapv_inplace(|value| !value),
                TypedArray::F32(_) => {
                    return Err(error!(
                        Unsupported,
                        "MONOCHROME1 with more than 16 bits is not supported; convert the image \
                         to NIfTI"
                    ));
                }
            }
        }
        if pixel_format.is_ycbcr {
            ycbcr_to_rgb(&mut buffer);
        }
        let [slope, intercept] = [RESCALE_SLOPE, RESCALE_INTERCEPT]
            .map(|tag| self.dicom.parse_numbers(tag, frame_index).map(|[value]| value));
        let scaling = Scaling {
            slope: slope.filter(|value| *value != 0.0).unwrap_or(1.0),
            intercept: intercept.unwrap_or(0.0),
        };
        Ok(VoxelBuffer {
            scaling: (scaling != Scaling::IDENTITY && samples == 1).then_some(scaling),
            ..buffer
        })
    }
}
