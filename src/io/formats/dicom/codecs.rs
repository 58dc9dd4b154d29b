//! Decodes compressed DICOM frames to interleaved samples, with the bit patterns of an uncompressed
//! file.

use dicom_encoding::TransferSyntaxIndex;
use dicom_transfer_syntax_registry::TransferSyntaxRegistry;
use hayro_jpeg2000::{DecodeSettings, DecoderContext};
use libjpeg_turbo_rs::{ColorSpace, Decoder, api::precision};

use crate::{
    error::{Result, ensure, error},
    image::voxel_buffer::corrupt_file_error,
    io::formats::corruption::ensure_intact,
};

const JPEG2000_CODESTREAM_MAGIC: [u8; 4] = [0xff, 0x4f, 0xff, 0x51];

#[derive(Clone, Copy, PartialEq)]
pub enum DicomCodec {
    Rle,
    Jpeg,
    JpegLs,
    Jpeg2000,
}

/// The pixel format that the header declares for each frame.
#[derive(Clone, Copy, PartialEq)]
pub struct PixelFormat {
    pub height: usize,
    pub width: usize,
    pub samples_per_pixel: usize,
    pub bits_allocated: usize,
    /// The number of significant low bits of a sample.
    pub bits_stored: usize,
    /// Whether the color samples are luma and chroma instead of RGB.
    pub is_ycbcr: bool,
}

impl PixelFormat {
    fn check_frame_shape(&self, actual: [usize; 3]) -> Result<()> {
        let [width, height, samples] = actual;
        ensure_intact(
            actual == [self.width, self.height, self.samples_per_pixel],
            format_args!(
                "a frame has {width}×{height}×{samples} samples, which contradicts the header"
            ),
        )?;
        Ok(())
    }
}

impl DicomCodec {
    pub fn from_transfer_syntax(syntax: &str) -> Result<DicomCodec> {
        match syntax.strip_prefix("1.2.840.10008.1.2.") {
            Some("5") => Ok(DicomCodec::Rle),
            Some("4.50" | "4.51" | "4.55" | "4.57" | "4.70") => Ok(DicomCodec::Jpeg),
            Some("4.80" | "4.81") => Ok(DicomCodec::JpegLs),
            Some("4.90" | "4.91") => Ok(DicomCodec::Jpeg2000),
            _ => {
                let name = TransferSyntaxRegistry.get(syntax).map_or(syntax, |entry| entry.name());
                Err(error!(
                    Unsupported,
                    "the compression {name:.80} is not supported; decompress the file, for \
                     example with gdcmconv --raw"
                ))
            }
        }
    }

    /// Whether a frame starts with these bytes.
    pub fn is_frame_start(self, bytes: &[u8; 8]) -> bool {
        match self {
            DicomCodec::Rle => true,
            DicomCodec::Jpeg | DicomCodec::JpegLs => bytes.starts_with(&[0xff, 0xd8, 0xff]),
            DicomCodec::Jpeg2000 => {
                bytes.starts_with(&JPEG2000_CODESTREAM_MAGIC) || bytes.ends_with(b"jP  ")
            }
        }
    }

    /// Decodes one frame, and updates `format` to describe the decoded samples.
    pub fn decode(self, compressed: &[u8], format: &mut PixelFormat) -> Result<Vec<u16>> {
        ensure!(
            matches!(format.bits_allocated, 8 | 16),
            Unsupported,
            "compressed samples of {} bits are not supported: expected 8 or 16; decompress the \
             file, for example with gdcmconv --raw",
            format.bits_allocated
        );
        match self {
            DicomCodec::Rle => decode_rle(compressed, format),
            DicomCodec::Jpeg => decode_jpeg(compressed, format),
            DicomCodec::JpegLs => {
                ensure!(
                    format.samples_per_pixel == 1,
                    Unsupported,
                    "JPEG-LS in color is not supported; decompress the file, for example with \
                     gdcmconv --raw"
                );
                Ok(jpegls::decode(compressed, format.width as u32, format.height as u32)
                    .map_err(corrupt_file_error)?
                    .0)
            }
            DicomCodec::Jpeg2000 => decode_jpeg_2000(compressed, format),
        }
    }
}

/// Each byte of each sample has a separate RLE segment, most significant byte first.
fn decode_rle(compressed: &[u8], format: &PixelFormat) -> Result<Vec<u16>> {
    let truncated_error = || corrupt_file_error("a run-length segment is too short");
    let sample_bytes = format.bits_allocated / 8;
    let pixels = format.height * format.width;
    let starts = compressed
        .get(4..64)
        .filter(|_| pixels * format.samples_per_pixel * sample_bytes <= 64 * compressed.len());
    let starts = starts
        .ok_or_else(truncated_error)?
        .as_chunks()
        .0
        .iter()
        .take(format.samples_per_pixel * sample_bytes);
    let mut samples = vec![0u16; pixels * format.samples_per_pixel];
    let mut plane = Vec::with_capacity(pixels + 128);
    for (segment, start) in starts.enumerate() {
        let mut rest =
            compressed.get(u32::from_le_bytes(*start) as usize..).ok_or_else(truncated_error)?;
        plane.clear();
        while plane.len() < pixels {
            rest = match rest {
                [128, rest @ ..] => rest,
                &[count @ 129..=255, value, ref rest @ ..] => {
                    plane.resize(plane.len() + 257 - usize::from(count), value);
                    rest
                }
                &[count @ 0..128, ref rest @ ..] if rest.len() > usize::from(count) => {
                    plane.extend(&rest[..=usize::from(count)]);
                    &rest[usize::from(count) + 1..]
                }
                _ => return Err(truncated_error()),
            };
        }
        let pixels = samples.chunks_exact_mut(format.samples_per_pixel).zip(&plane);
        pixels.for_each(|(pixel, byte)| {
            pixel[segment / sample_bytes] = pixel[segment / sample_bytes] << 8 | u16::from(*byte)
        });
    }
    Ok(samples)
}

/// Zeroes the AC table selectors in the scan header of a lossless JPEG. They are unused, and
/// some encoders leave values there that the decoder rejects.
fn clear_unused_table_selectors(jpeg: &mut [u8]) {
    let mut offset = 2;
    let mut is_lossless = false;
    while let Some(&[0xff, marker, high, low, component_count]) = jpeg.get(offset..offset + 5) {
        is_lossless |= marker == 0xc3;
        if marker == 0xda {
            let selectors =
                jpeg.iter_mut().skip(offset + 6).step_by(2).take(component_count.into());
            return selectors.filter(|_| is_lossless).for_each(|selector| *selector &= 0xf0);
        }
        offset += 2 + usize::from(u16::from_be_bytes([high, low]));
    }
}

fn decode_jpeg(compressed: &[u8], format: &mut PixelFormat) -> Result<Vec<u16>> {
    let mut compressed = compressed.to_vec();
    clear_unused_table_selectors(&mut compressed);
    let compressed = &compressed[..];
    let mut decoder = Decoder::new(compressed).map_err(corrupt_file_error)?;
    let header = decoder.header().clone();
    format.check_frame_shape([
        header.width.into(),
        header.height.into(),
        header.components.len(),
    ])?;
    // Each block needs at least one bit, which bounds the pixel count.
    let is_complete = format.height * format.width <= 1024 * compressed.len()
        && compressed.windows(2).rev().any(|pair| pair == [0xff, 0xd9]);
    ensure_intact(is_complete, "a frame has no end marker")?;
    if header.is_lossless {
        return Ok(precision::decompress_lossless_arbitrary(compressed)
            .map_err(corrupt_file_error)?
            .data);
    }
    if header.precision > 8 {
        let samples = precision::decompress_12bit(compressed).map_err(corrupt_file_error)?.data;
        return Ok(samples.into_iter().map(i16::cast_unsigned).collect());
    }
    // Without a JFIF marker, the DICOM header overrides the color space that the decoder infers.
    if !format.is_ycbcr
        && decoder.jpeg_color_space() == ColorSpace::YCbCr
        && !compressed.get(6..).is_some_and(|bytes| bytes.starts_with(b"JFIF"))
    {
        decoder.set_output_colorspace(ColorSpace::YCbCr);
    }
    format.is_ycbcr = false;
    Ok(decoder
        .decode_image()
        .map_err(corrupt_file_error)?
        .data
        .into_iter()
        .map(u16::from)
        .collect())
}

fn decode_jpeg_2000(compressed: &[u8], format: &mut PixelFormat) -> Result<Vec<u16>> {
    let start = compressed.windows(4).position(|bytes| bytes == JPEG2000_CODESTREAM_MAGIC);
    let stream =
        &compressed[start.ok_or_else(|| corrupt_file_error("a frame is not valid JPEG 2000"))?..];
    ensure_intact(
        stream.len() > 42 && stream.windows(2).rev().take(16).any(|pair| pair == [0xff, 0xd9]),
        "a frame has no end marker",
    )?;
    let image = hayro_jpeg2000::Image::new(stream, &DecodeSettings::default())
        .map_err(corrupt_file_error)?;
    let components = u16::from_be_bytes([stream[40], stream[41]]);
    let bits = image.original_bit_depth();
    format.check_frame_shape([
        image.width() as usize,
        image.height() as usize,
        components.into(),
    ])?;
    ensure_intact(bits <= 16, "a frame has more bits per sample than the header declares")?;
    // The decoder applies the unsigned level shift to signed samples too, so it is subtracted
    // below.
    let shift = u16::from(stream[42] >> 7) << (bits - 1);
    let max_value = ((1u32 << bits) - 1) as f32;
    let mut context = DecoderContext::default();
    let decoded = image.decode(&mut context).map_err(corrupt_file_error)?;
    let mut samples = vec![0; format.height * format.width * format.samples_per_pixel];
    for (index, component) in decoded.components().iter().take(format.samples_per_pixel).enumerate()
    {
        for (pixel, value) in
            samples.chunks_exact_mut(format.samples_per_pixel).zip(component.samples())
        {
            pixel[index] = ((value.clamp(0.0, max_value) + 0.5) as u16).wrapping_sub(shift);
        }
    }
    format.bits_stored = usize::from(bits).min(format.bits_allocated);
    Ok(samples)
}
