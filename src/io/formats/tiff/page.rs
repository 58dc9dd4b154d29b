//! Parses the pages of a TIFF file, and creates decoders that return their stored samples.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use positioned_io::{Cursor, ReadAt};
use tiff::{
    TiffError,
    decoder::{Decoder, Limits},
    tags::Tag,
};

use crate::{
    error::{Error, Result, ensure, error},
    image::{SampleType, voxel_buffer::corrupt_file_error},
    io::formats::corruption::ensure_intact,
};

/// The maximum number of tiles or strips in all pages together.
const MAX_CHUNKS: usize = 1 << 24;
const MAX_PAGES: usize = 1 << 20;

pub fn convert_tiff_error(error: TiffError) -> Error {
    match error {
        TiffError::UnsupportedError(detail) => {
            error!(
                Unsupported,
                source = TiffError::UnsupportedError(detail),
                "this kind of TIFF is not supported ({detail}); save it with Deflate or LZW"
            )
        }
        other => corrupt_file_error(other),
    }
}

/// Patches a TIFF file as it is read, so that one page appears to be the first and to be grayscale.
/// The `tiff` crate then returns the stored samples unchanged. Otherwise it would reject palettes,
/// invert white-is-zero data and drop extra samples.
pub struct PatchedHeaderReader {
    file: Arc<File>,
    position: u64,
    /// The file offset and the replacement bytes of each patch.
    patches: Vec<(u64, Vec<u8>)>,
}

impl Read for PatchedHeaderReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(self.position, buffer)?;
        for (offset, byte) in self.patches.iter().flat_map(|(start, bytes)| (*start..).zip(bytes)) {
            if let Some(index) =
                offset.checked_sub(self.position).filter(|index| *index < len as u64)
            {
                buffer[index as usize] = *byte;
            }
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for PatchedHeaderReader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        self.position = match target {
            SeekFrom::Start(offset) => offset,
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
            SeekFrom::End(delta) => self.file.metadata()?.len().saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

pub type PageDecoder = Decoder<BufReader<PatchedHeaderReader>>;

/// The properties that all pages of one image share.
#[derive(Clone, Copy, PartialEq)]
pub struct PageFormat {
    pub height: usize,
    pub width: usize,
    pub samples_per_pixel: usize,
    pub bits_per_sample: usize,
    /// 1 for unsigned, 2 for signed, 3 for floats.
    pub sample_format: usize,
    pub photometric: u16,
}

/// The division of a page into tiles or strips.
#[derive(Clone, Copy, PartialEq)]
pub struct ChunkLayout {
    /// The height and width of a tile or strip.
    pub chunk_size: [usize; 2],
    /// Whether each sample is stored in separate chunks.
    pub is_planar: bool,
}

#[derive(Clone, Copy)]
pub struct TiffPage {
    ifd_offset: u64,
    /// The file offset of the PhotometricInterpretation entry.
    photometric_offset: u64,
    pub format: PageFormat,
    pub chunk_layout: ChunkLayout,
    /// Whether it is a thumbnail or a mask.
    pub is_auxiliary: bool,
    /// Whether it is the validity mask of a full-resolution image.
    pub is_mask: bool,
    /// The file offset of the pixels, if they are uncompressed and contiguous.
    pub contiguous_offset: Option<u64>,
}

impl TiffPage {
    /// Returns a page of the same format whose pixels start at `start`, for a plane without an IFD.
    pub fn with_contiguous_offset(self, start: u64) -> TiffPage {
        TiffPage { contiguous_offset: Some(start), ..self }
    }
}

/// The values of an image file directory (IFD) that are needed before a decoder can be created.
struct IfdSummary {
    /// The file offset of the PhotometricInterpretation entry.
    photometric_offset: u64,
    photometric: u16,
    /// The offset of the next IFD, or 0 after the last one.
    next_ifd_offset: u64,
}

pub struct TiffFile {
    pub file: Arc<File>,
    pub file_size: u64,
    pub big_endian: bool,
    /// The integer type of file offsets: `U32`, or `U64` in a BigTIFF.
    offset_type: SampleType,
}

impl TiffFile {
    pub fn open(path: &Path) -> Result<TiffFile> {
        let file = File::open(path)?;
        let mut magic = [0; 4];
        file.read_exact_at(0, &mut magic).map_err(corrupt_file_error)?;
        let offset_type = match &magic {
            b"II*\0" | b"MM\0*" => SampleType::U32,
            b"II+\0" | b"MM\0+" => SampleType::U64,
            _ => {
                return Err(error!(
                    CorruptFile,
                    "the file is not a valid TIFF image: the magic number is missing; check that \
                     the extension matches the format"
                ));
            }
        };
        Ok(TiffFile {
            file_size: file.metadata()?.len(),
            file: file.into(),
            big_endian: magic[0] == b'M',
            offset_type,
        })
    }

    fn encode_integer(&self, sample_type: SampleType, value: u64) -> Vec<u8> {
        let mut bytes = sample_type.encode(value as f64);
        if self.big_endian {
            bytes.reverse();
        }
        bytes
    }

    pub fn create_decoder(&self, page: &TiffPage) -> Result<PageDecoder> {
        self.create_decoder_at(page.ifd_offset, page.photometric_offset)
    }

    fn create_decoder_at(&self, ifd_offset: u64, photometric_offset: u64) -> Result<PageDecoder> {
        let grayscale_entry = [(SampleType::U16, 3), (self.offset_type, 1), (SampleType::U16, 1)];
        let patches = vec![
            (
                self.offset_type.byte_size() as u64,
                self.encode_integer(self.offset_type, ifd_offset),
            ),
            (
                photometric_offset + 2,
                grayscale_entry
                    .map(|(sample_type, value)| self.encode_integer(sample_type, value))
                    .concat(),
            ),
        ];
        let file = BufReader::new(PatchedHeaderReader {
            file: Arc::clone(&self.file),
            position: 0,
            patches,
        });
        let mut limits = Limits::default();
        limits.intermediate_buffer_size = usize::MAX;
        limits.ifd_value_size = 64 << 20;
        Ok(Decoder::new(file).map_err(convert_tiff_error)?.with_limits(limits))
    }

    fn scan_ifd(&self, ifd_offset: u64) -> Result<IfdSummary> {
        let mut file = BufReader::with_capacity(1024, Cursor::new_pos(&*self.file, ifd_offset));
        let mut read_bytes = |len: usize| {
            let mut bytes = [0; 20];
            file.read_exact(&mut bytes[..len]).map(|()| bytes).map_err(corrupt_file_error)
        };
        let big_endian = self.big_endian;
        let offset_size = self.offset_type.byte_size();
        let count_type = if offset_size == 8 { SampleType::U64 } else { SampleType::U16 };
        let entry_count = count_type.decode(&read_bytes(count_type.byte_size())?, big_endian);
        let entry_size = 4 + 2 * offset_size;
        let mut photometric_entry = None;
        for index in 0..(entry_count as usize).min(1 << 16) {
            let entry = read_bytes(entry_size)?;
            if SampleType::U16.decode(&entry, big_endian)
                == f64::from(Tag::PhotometricInterpretation.to_u16())
            {
                let value_type = if SampleType::U16.decode(&entry[2..], big_endian) == 3.0 {
                    SampleType::U16
                } else {
                    SampleType::U32
                };
                let offset = ifd_offset + (count_type.byte_size() + index * entry_size) as u64;
                photometric_entry =
                    Some((offset, value_type.decode(&entry[4 + offset_size..], big_endian) as u16));
            }
        }
        let (photometric_offset, photometric) = photometric_entry
            .ok_or_else(|| corrupt_file_error("a page has no PhotometricInterpretation tag"))?;
        let next_ifd_offset = self.offset_type.decode(&read_bytes(offset_size)?, big_endian) as u64;
        Ok(IfdSummary { photometric_offset, photometric, next_ifd_offset })
    }

    pub fn read_pages(&self) -> Result<Vec<TiffPage>> {
        let offset_size = self.offset_type.byte_size();
        let mut first = [0; 8];
        self.file
            .read_exact_at(offset_size as u64, &mut first[..offset_size])
            .map_err(corrupt_file_error)?;
        let mut ifd_offset = self.offset_type.decode(&first, self.big_endian) as u64;
        let mut pages = vec![];
        let mut seen = HashSet::new();
        let mut chunk_count = 0;
        while ifd_offset != 0 && seen.insert(ifd_offset) {
            ensure_intact(
                ifd_offset < self.file_size,
                "a page offset is beyond the end of the file",
            )?;
            let ifd = self.scan_ifd(ifd_offset)?;
            let (page, count) =
                self.read_page(ifd_offset, ifd.photometric_offset, ifd.photometric)?;
            ifd_offset = ifd.next_ifd_offset;
            chunk_count += count;
            pages.push(page);
            ensure!(
                pages.len() <= MAX_PAGES && chunk_count <= MAX_CHUNKS,
                LimitExceeded,
                "the file exceeds the limit of {MAX_PAGES} pages or {MAX_CHUNKS} tiles or \
                 strips; save it with larger tiles"
            );
        }
        ensure!(!pages.is_empty(), CorruptFile, "the TIFF file contains no image; save it again");
        Ok(pages)
    }

    /// Returns the page and its number of tiles or strips.
    fn read_page(
        &self,
        ifd_offset: u64,
        photometric_offset: u64,
        photometric: u16,
    ) -> Result<(TiffPage, usize)> {
        let mut decoder = self.create_decoder_at(ifd_offset, photometric_offset)?;
        let ChunkTable { offsets, byte_counts } = read_chunk_table(&mut decoder)?;
        let (width, height) = decoder.dimensions().map_err(convert_tiff_error)?;
        let (chunk_width, chunk_height) = decoder.chunk_dimensions();
        let mut read_first = |tag, default| {
            let values = decoder.find_tag_unsigned_vec::<usize>(tag).map_err(convert_tiff_error)?;
            Ok::<_, Error>(values.and_then(|values| values.first().copied()).unwrap_or(default))
        };
        let page_format = PageFormat {
            height: height as usize,
            width: width as usize,
            samples_per_pixel: read_first(Tag::SamplesPerPixel, 1)?,
            bits_per_sample: read_first(Tag::BitsPerSample, 1)?,
            sample_format: read_first(Tag::SampleFormat, 1)?,
            photometric,
        };
        let chunk_size = [chunk_height.min(height) as usize, chunk_width as usize];
        let chunk_layout = ChunkLayout {
            chunk_size,
            is_planar: read_first(Tag::PlanarConfiguration, 1)? == 2
                && page_format.samples_per_pixel > 1,
        };
        let ends =
            || offsets.iter().zip(&byte_counts).map(|(offset, len)| offset.saturating_add(*len));
        ensure_intact(
            ends().all(|end| end <= self.file_size),
            "the file ends before its last pixel",
        )?;
        let bytes = [
            page_format.height,
            page_format.width,
            page_format.samples_per_pixel,
            page_format.bits_per_sample / 8,
        ];
        let is_contiguous = (read_first(Tag::Compression, 1)?, read_first(Tag::Predictor, 1)?)
            == (1, 1)
            && read_first(Tag::TileWidth, 0)? == 0
            && !chunk_layout.is_planar
            && page_format.bits_per_sample.is_multiple_of(8)
            && ends().zip(&offsets[1..]).all(|(end, next)| end == *next)
            && byte_counts.iter().sum::<u64>()
                == bytes.into_iter().fold(1, usize::saturating_mul) as u64;
        // Bit 0 marks a reduced resolution, and bit 2 a mask.
        let subfile_type = read_first(Tag::NewSubfileType, 0)? & 5;
        Ok((
            TiffPage {
                ifd_offset,
                photometric_offset,
                format: page_format,
                chunk_layout,
                is_auxiliary: subfile_type != 0,
                is_mask: subfile_type == 4,
                contiguous_offset: is_contiguous.then(|| offsets[0]),
            },
            byte_counts.len(),
        ))
    }
}

/// The file offset and the stored size of each tile or strip of a page.
pub struct ChunkTable {
    offsets: Vec<u64>,
    pub byte_counts: Vec<u64>,
}

pub fn read_chunk_table(decoder: &mut PageDecoder) -> Result<ChunkTable> {
    let [offsets, byte_counts] = match decoder.get_chunk_type() {
        tiff::decoder::ChunkType::Tile => [Tag::TileOffsets, Tag::TileByteCounts],
        tiff::decoder::ChunkType::Strip => [Tag::StripOffsets, Tag::StripByteCounts],
    }
    .map(|tag| decoder.get_tag_u64_vec(tag).map_err(convert_tiff_error));
    Ok(ChunkTable { offsets: offsets?, byte_counts: byte_counts? })
}
