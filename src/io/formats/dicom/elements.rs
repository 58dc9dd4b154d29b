//! Parses a DICOM header, retaining only the attributes that describe the pixel format, the
//! geometry and the series.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use dicom_core::{DataElementHeader, Tag, VR, dictionary::UidDictionary};
use dicom_dictionary_std::{StandardSopClassDictionary, tags::*, uids};
use dicom_encoding::decode::{
    Decode, explicit_be::ExplicitVRBigEndianDecoder, explicit_le::ExplicitVRLittleEndianDecoder,
    implicit_le::StandardImplicitVRLittleEndianDecoder,
};
use flate2::bufread::DeflateDecoder;

use super::detect::MAGIC_END_OFFSET;
use crate::{
    error::{Result, ensure, error},
    image::{SampleType, voxel_buffer::corrupt_file_error},
    io::formats::corruption::ensure_intact,
};

/// The maximum number of bytes before the pixel data.
const MAX_HEADER_BYTES: u64 = 1 << 28;
const MAX_VALUE_BYTES: u32 = 1 << 20;
pub const MAX_FRAMES: usize = 1 << 20;

const ITEM: Tag = Tag(0xfffe, 0xe000);
const DELIMITER_TAGS: [Tag; 2] = [Tag(0xfffe, 0xe00d), Tag(0xfffe, 0xe0dd)];
pub const PALETTE_TAGS: [Tag; 3] = [
    RED_PALETTE_COLOR_LOOKUP_TABLE_DATA,
    GREEN_PALETTE_COLOR_LOOKUP_TABLE_DATA,
    BLUE_PALETTE_COLOR_LOOKUP_TABLE_DATA,
];

#[rustfmt::skip]
const RETAINED_TAGS: &[Tag] = &[
    SOP_CLASS_UID, STUDY_INSTANCE_UID, PATIENT_ID, PATIENT_NAME, MODALITY, SERIES_DESCRIPTION,
    ACQUISITION_NUMBER,
    IMAGES_IN_ACQUISITION, NUMBER_OF_SERIES_RELATED_INSTANCES, NUMBER_OF_SLICES,
    COMPLEX_IMAGE_COMPONENT, EFFECTIVE_ECHO_TIME, STACK_ID, FRAME_TYPE, TEMPORAL_POSITION_INDEX,
    DIFFUSION_B_VALUE, TRIGGER_TIME, FRAME_REFERENCE_TIME, SEGMENTATION_TYPE, SEGMENT_NUMBER,
    SEGMENT_LABEL, REFERENCED_SEGMENT_NUMBER, MAXIMUM_FRACTIONAL_VALUE,
    MEDIA_STORAGE_SOP_CLASS_UID, TRANSFER_SYNTAX_UID, IMAGE_TYPE, SERIES_INSTANCE_UID, SERIES_NUMBER,
    ECHO_NUMBERS, TEMPORAL_POSITION_IDENTIFIER, SLICE_THICKNESS, SPACING_BETWEEN_SLICES,
    IMAGER_PIXEL_SPACING, PIXEL_SPACING, IMAGE_POSITION_PATIENT, IMAGE_ORIENTATION_PATIENT,
    SAMPLES_PER_PIXEL, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, NUMBER_OF_FRAMES, ROWS,
    COLUMNS, BITS_ALLOCATED, BITS_STORED, PIXEL_REPRESENTATION, RESCALE_INTERCEPT, RESCALE_SLOPE,
    RED_PALETTE_COLOR_LOOKUP_TABLE_DESCRIPTOR, TOTAL_PIXEL_MATRIX_COLUMNS, GRID_FRAME_OFFSET_VECTOR,
];

/// The sequences of an enhanced file that contain the shared and the per-frame attributes.
const FUNCTIONAL_GROUPS: [Tag; 2] =
    [SHARED_FUNCTIONAL_GROUPS_SEQUENCE, PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE];
const FUNCTIONAL_GROUP_MACROS: &[Tag] = &[
    FRAME_CONTENT_SEQUENCE,
    MR_IMAGE_FRAME_TYPE_SEQUENCE,
    CT_IMAGE_FRAME_TYPE_SEQUENCE,
    MR_ECHO_SEQUENCE,
    MR_DIFFUSION_SEQUENCE,
    SEGMENT_IDENTIFICATION_SEQUENCE,
    PLANE_POSITION_SEQUENCE,
    PLANE_ORIENTATION_SEQUENCE,
    PIXEL_MEASURES_SEQUENCE,
    PIXEL_VALUE_TRANSFORMATION_SEQUENCE,
];

#[derive(Clone, Copy, PartialEq)]
enum VrEncoding {
    Implicit,
    ExplicitLittleEndian,
    ExplicitBigEndian,
}

/// The location of the pixel data in the stream that [`DicomHeader::open_stream`] returns.
#[derive(Clone, Copy)]
pub struct PixelData {
    pub tag: Tag,
    pub offset: u64,
    /// The length in bytes, or `None` for encapsulated (compressed) data.
    pub len: Option<u32>,
    /// Whether the value representation (VR) is OW, which stores even 8-bit samples in 16-bit
    /// words.
    pub has_word_vr: bool,
}

type Attributes = Vec<(Tag, Vec<u8>)>;

#[derive(Clone, Default)]
pub struct DicomHeader {
    pub path: PathBuf,
    pub transfer_syntax: String,
    shared_attributes: Attributes,
    frame_attributes: Vec<Attributes>,
    /// The items of a SEG's SegmentSequence.
    segment_attributes: Vec<Attributes>,
    /// The file offset of the deflate stream, if the transfer syntax is deflated.
    pub deflate_offset: Option<u64>,
    pub pixel_data: Option<PixelData>,
}

impl DicomHeader {
    /// Parses the file up to its pixel data.
    pub fn read(path: &Path) -> Result<DicomHeader> {
        let (dicom, result) = DicomHeader::read_partially(path);
        result.map(|()| dicom)
    }

    /// Like [`Self::read`], but also returns the attributes that were parsed before an error.
    pub fn read_partially(path: &Path) -> (DicomHeader, Result<()>) {
        let mut dicom = DicomHeader { path: path.into(), ..DicomHeader::default() };
        let result = DicomHeader::parse_into(&mut dicom);
        (dicom, result)
    }

    fn parse_into(dicom: &mut DicomHeader) -> Result<()> {
        let mut file = BufReader::new(File::open(&dicom.path)?);
        // Old files have no preamble, and no meta group.
        let mut offset =
            if file.fill_buf()?.get(MAGIC_END_OFFSET - 4..MAGIC_END_OFFSET) == Some(b"DICM") {
                MAGIC_END_OFFSET as u64
            } else {
                0
            };
        file.consume(offset as usize);
        let mut next = [0; 6];
        loop {
            file.read_exact(&mut next)
                .and_then(|()| file.seek_relative(-6))
                .map_err(corrupt_file_error)?;
            if next[..2] != [2, 0] {
                break;
            }
            let mut parser =
                ElementParser { stream: &mut file, offset, dicom, parent_tags: vec![] };
            parser.parse_elements(VrEncoding::ExplicitLittleEndian, Some(1))?;
            offset = parser.offset;
        }
        dicom.transfer_syntax = dicom.get_text(TRANSFER_SYNTAX_UID, 0);
        ensure!(
            !dicom.transfer_syntax.is_empty() || next[..2] == [8, 0],
            CorruptFile,
            "the file is not a valid DICOM file; check that the extension matches the format"
        );
        let mut stream: Box<dyn Read> = Box::new(file);
        let encoding = match &*dicom.transfer_syntax {
            uids::DEFLATED_EXPLICIT_VR_LITTLE_ENDIAN => {
                dicom.deflate_offset = Some(offset);
                (stream, offset) = (dicom.open_stream(0)?, 0);
                VrEncoding::ExplicitLittleEndian
            }
            _ if dicom.is_big_endian() => VrEncoding::ExplicitBigEndian,
            // Some programs declare one VR encoding and use the other, so detect it from the data.
            _ if next[4..].iter().all(u8::is_ascii_uppercase) => VrEncoding::ExplicitLittleEndian,
            _ => VrEncoding::Implicit,
        };
        let stream = &mut BufReader::new(stream);
        ElementParser { stream, offset, dicom, parent_tags: vec![] }.parse_elements(encoding, None)
    }

    pub fn is_big_endian(&self) -> bool {
        self.transfer_syntax == "1.2.840.10008.1.2.2"
    }

    /// Opens the file at `offset`. In a deflated file, `offset` refers to the inflated stream.
    pub fn open_stream(&self, offset: u64) -> Result<Box<dyn Read>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.deflate_offset.unwrap_or(offset)))?;
        if self.deflate_offset.is_none() {
            return Ok(Box::new(file));
        }
        let mut stream = DeflateDecoder::new(BufReader::new(file));
        io::copy(&mut stream.by_ref().take(offset), &mut io::sink()).map_err(corrupt_file_error)?;
        Ok(Box::new(stream))
    }

    /// Returns the per-frame value, or else the shared value, or else an empty slice.
    pub fn get_bytes(&self, tag: Tag, frame_index: usize) -> &[u8] {
        let per_frame = self.frame_attributes.get(frame_index).into_iter().flatten();
        per_frame
            .chain(self.shared_attributes.iter().rev())
            .find(|(key, _)| *key == tag)
            .map_or(&[], |(_, value)| value)
    }

    pub fn get_text(&self, tag: Tag, frame_index: usize) -> String {
        String::from_utf8_lossy(self.get_bytes(tag, frame_index)).trim_matches([' ', '\0']).into()
    }

    /// The value of an attribute that distinguishes stacks, whether it is stored as text or not.
    pub fn get_value_text(&self, tag: Tag, frame_index: usize) -> String {
        let bytes = self.get_bytes(tag, frame_index);
        let sample_type = match (tag, bytes.len()) {
            (TEMPORAL_POSITION_INDEX, 4) => SampleType::U32,
            (EFFECTIVE_ECHO_TIME | DIFFUSION_B_VALUE, 8) => SampleType::F64,
            _ => return self.get_text(tag, frame_index),
        };
        sample_type.decode(bytes, self.is_big_endian()).to_string()
    }

    fn decode_u16(&self, bytes: &[u8]) -> Option<u16> {
        bytes.get(..2).map(|bytes| SampleType::U16.decode(bytes, self.is_big_endian()) as u16)
    }

    pub fn get_frame_u16(&self, tag: Tag, frame_index: usize) -> Option<u16> {
        self.decode_u16(self.get_bytes(tag, frame_index))
    }

    /// The number and the label of each segment of a SEG.
    pub fn list_segments(&self) -> impl Iterator<Item = (u16, String)> {
        self.segment_attributes.iter().filter_map(|attributes| {
            let get_bytes = |tag| {
                attributes.iter().find(|(key, _)| *key == tag).map_or(&[][..], |(_, value)| value)
            };
            let label = String::from_utf8_lossy(get_bytes(SEGMENT_LABEL));
            Some((
                self.decode_u16(get_bytes(SEGMENT_NUMBER))?,
                label.trim_matches([' ', '\0']).into(),
            ))
        })
    }

    /// Whether the SOP class is `uid`, or a variant whose UID extends `uid`.
    fn has_sop_class(&self, uid: &str) -> bool {
        let classes = [SOP_CLASS_UID, MEDIA_STORAGE_SOP_CLASS_UID].map(|tag| self.get_text(tag, 0));
        classes
            .iter()
            .filter_map(|class| class.strip_prefix(uid))
            .any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub fn is_segmentation(&self) -> bool {
        self.get_text(MODALITY, 0) == "SEG" || self.has_sop_class(uids::SEGMENTATION_STORAGE)
    }

    pub fn is_secondary_capture(&self) -> bool {
        self.has_sop_class(uids::SECONDARY_CAPTURE_IMAGE_STORAGE)
    }

    /// Parses a decimal string (DS) attribute. Some scanners write decimal commas.
    pub fn parse_decimals(&self, tag: Tag, frame_index: usize) -> Option<Vec<f64>> {
        let parse_decimal = |text: &str| {
            text.trim().replace(',', ".").parse().ok().filter(|value: &f64| value.is_finite())
        };
        self.get_text(tag, frame_index).split('\\').map(parse_decimal).collect()
    }

    pub fn parse_numbers<const N: usize>(&self, tag: Tag, frame_index: usize) -> Option<[f64; N]> {
        self.parse_decimals(tag, frame_index)?.first_chunk().copied()
    }

    pub fn iter_u16(&self, tag: Tag) -> impl Iterator<Item = usize> {
        let decode = |bytes: &[u8; 2]| SampleType::U16.decode(bytes, self.is_big_endian()) as usize;
        self.get_bytes(tag, 0).as_chunks().0.iter().map(decode)
    }

    pub fn get_u16(&self, tag: Tag) -> Option<usize> {
        self.iter_u16(tag).next()
    }

    pub fn frame_count(&self) -> usize {
        self.parse_numbers(NUMBER_OF_FRAMES, 0).map_or(1, |[count]| (count as usize).max(1))
    }

    /// Whether the file has pixel data, or should have it according to its SOP class.
    pub fn is_image(&self) -> bool {
        let class =
            StandardSopClassDictionary.by_uid(&self.get_text(MEDIA_STORAGE_SOP_CLASS_UID, 0));
        self.pixel_data.is_some()
            || self.get_u16(ROWS).is_some() && class.is_none()
            || class.is_some_and(|class| class.name.contains("Image"))
    }

    /// Whether the file has per-frame attributes.
    pub fn is_enhanced(&self) -> bool {
        !self.frame_attributes.is_empty()
    }
}

/// Parses the data elements of `stream` into `dicom`.
struct ElementParser<'a> {
    stream: &'a mut dyn BufRead,
    offset: u64,
    dicom: &'a mut DicomHeader,
    /// The tags of the enclosing sequences and items, outermost first.
    parent_tags: Vec<Tag>,
}

impl ElementParser<'_> {
    fn read_element_header(&mut self, encoding: VrEncoding) -> Result<DataElementHeader> {
        let stream = &mut self.stream;
        let (header, len) = match encoding {
            VrEncoding::Implicit => {
                StandardImplicitVRLittleEndianDecoder::default().decode_header(stream)
            }
            VrEncoding::ExplicitLittleEndian => {
                ExplicitVRLittleEndianDecoder::default().decode_header(stream)
            }
            VrEncoding::ExplicitBigEndian => {
                ExplicitVRBigEndianDecoder::default().decode_header(stream)
            }
        }
        .map_err(|_| corrupt_file_error("the file ends within its header"))?;
        self.advance(len as u32).map(|()| header)
    }

    fn advance(&mut self, len: u32) -> Result<()> {
        self.offset += u64::from(len);
        ensure!(
            self.offset <= MAX_HEADER_BYTES,
            LimitExceeded,
            "the DICOM header is corrupt, or exceeds the limit of 256 MiB; copy or save the file \
             again"
        );
        Ok(())
    }

    fn copy_value(&mut self, len: u32, destination: &mut dyn io::Write) -> Result<()> {
        self.advance(len)?;
        let copied =
            io::copy(&mut self.stream.take(len.into()), destination).map_err(corrupt_file_error)?;
        ensure_intact(copied == u64::from(len), "the file ends within its header")?;
        Ok(())
    }

    fn get_parent_sequences(&self) -> Vec<Tag> {
        self.parent_tags.iter().copied().filter(|tag| *tag != ITEM).collect()
    }

    /// Whether the nested `sequences` can contain attributes of the image.
    fn is_relevant(sequences: &[Tag]) -> bool {
        match sequences {
            [] => true,
            // Nuclear medicine files store the slice geometry in the detector sequence.
            [DETECTOR_INFORMATION_SEQUENCE | SEGMENT_SEQUENCE] => true,
            [group] => FUNCTIONAL_GROUPS.contains(group),
            [group, inner] => {
                FUNCTIONAL_GROUPS.contains(group) && FUNCTIONAL_GROUP_MACROS.contains(inner)
            }
            _ => false,
        }
    }

    /// Parses `len` bytes, or up to the end of the enclosing sequence or item. Stops at the pixel
    /// data.
    fn parse_elements(&mut self, encoding: VrEncoding, len: Option<u32>) -> Result<()> {
        let end = len.map_or(u64::MAX, |len| self.offset + u64::from(len));
        while self.offset < end && self.dicom.pixel_data.is_none() {
            if self.parent_tags.is_empty()
                && self.stream.fill_buf().map_err(corrupt_file_error)?.is_empty()
            {
                break;
            }
            let header @ DataElementHeader { tag, vr, len } = self.read_element_header(encoding)?;
            ensure_intact(
                self.parent_tags.len() < 32,
                "sequences are nested 32 or more levels deep",
            )?;
            match (tag, len.get()) {
                _ if DELIMITER_TAGS.contains(&tag) && !self.parent_tags.is_empty() => break,
                (PIXEL_DATA | FLOAT_PIXEL_DATA | DOUBLE_FLOAT_PIXEL_DATA, len)
                    if self.parent_tags.is_empty() =>
                {
                    self.dicom.pixel_data = Some(PixelData {
                        tag,
                        offset: self.offset,
                        len,
                        has_word_vr: vr == VR::OW,
                    });
                }
                (_, Some(len)) if RETAINED_TAGS.contains(&tag) || PALETTE_TAGS.contains(&tag) => {
                    self.retain_value(tag, len)?
                }
                _ => self.enter_or_skip(encoding, header)?,
            }
        }
        Ok(())
    }

    fn retain_value(&mut self, tag: Tag, len: u32) -> Result<()> {
        let mut value = vec![];
        ensure_intact(
            len <= MAX_VALUE_BYTES,
            format_args!("element {tag} is too long: {len} bytes"),
        )?;
        self.copy_value(len, &mut value)?;
        let attributes = match (
            &self.get_parent_sequences()[..],
            self.dicom.frame_attributes.last_mut(),
        ) {
            // As in GDCM, only the first detector is used.
            ([DETECTOR_INFORMATION_SEQUENCE], _)
                if self.dicom.shared_attributes.iter().any(|(key, _)| *key == tag) =>
            {
                return Ok(());
            }
            ([SEGMENT_SEQUENCE], _)
                if let Some(segment_attributes) = self.dicom.segment_attributes.last_mut() =>
            {
                segment_attributes
            }
            (sequences, _)
                if !ElementParser::is_relevant(sequences)
                    || matches!(sequences, [sequence] if FUNCTIONAL_GROUPS.contains(sequence)) =>
            {
                return Ok(());
            }
            ([PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE, _], Some(frame_attributes)) => frame_attributes,
            _ => &mut self.dicom.shared_attributes,
        };
        attributes.retain(|(key, _)| *key != tag);
        attributes.push((tag, value));
        Ok(())
    }

    /// Skips an element, or descends into it if it is relevant or has an undefined length.
    fn enter_or_skip(
        &mut self,
        encoding: VrEncoding,
        DataElementHeader { tag, vr, len }: DataElementHeader,
    ) -> Result<()> {
        if (&self.parent_tags[..], tag) == (&[PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE], ITEM) {
            self.dicom.frame_attributes.push(vec![]);
            if self.dicom.frame_attributes.len() > MAX_FRAMES {
                return Err(error!(
                    LimitExceeded,
                    "the file exceeds the limit of {MAX_FRAMES} frames; split it into several files"
                ));
            }
        }
        if (&self.parent_tags[..], tag) == (&[SEGMENT_SEQUENCE], ITEM) {
            self.dicom.segment_attributes.push(vec![]);
            ensure_intact(
                self.dicom.segment_attributes.len() <= u16::MAX.into(),
                "the file has more than 65,535 segments",
            )?;
        }
        self.parent_tags.push(tag);
        match len.get() {
            Some(len) if !ElementParser::is_relevant(&self.get_parent_sequences()) => {
                self.copy_value(len, &mut io::sink())?
            }
            // The content of a sequence with VR UN (unknown) always uses implicit VR.
            len => self.parse_elements(
                if vr == VR::UN && tag != ITEM { VrEncoding::Implicit } else { encoding },
                len,
            )?,
        }
        self.parent_tags.pop();
        Ok(())
    }
}
