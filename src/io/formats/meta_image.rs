//! Reads and writes ITK's MetaImage format: `.mha`, or `.mhd` with a detached data file.

use std::{
    array,
    fs::File,
    io::{BufReader, Seek, SeekFrom, Write},
    path::Path,
};

use super::{
    LazyImage, compression,
    compression::CompressionKind,
    raw::RawVoxelData,
    text_header::{
        HeaderFields, HeaderLineReader, format_numbers, pad_to_vector, resolve_data_file,
    },
};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{Grid, GridAxes, LPS_SIGNS, length, pad_to_3d},
    image::{SampleType, voxel_buffer::INTERLEAVED},
    io::{ImageMetadata, output_image::OutputImage},
    system::filesystem::write_atomically,
};

const DATA_TYPES: [(&str, SampleType); 12] = [
    ("MET_CHAR", SampleType::I8),
    ("MET_UCHAR", SampleType::U8),
    ("MET_SHORT", SampleType::I16),
    ("MET_USHORT", SampleType::U16),
    ("MET_INT", SampleType::I32),
    ("MET_UINT", SampleType::U32),
    ("MET_LONG", SampleType::I32),
    ("MET_ULONG", SampleType::U32),
    ("MET_LONG_LONG", SampleType::I64),
    ("MET_ULONG_LONG", SampleType::U64),
    ("MET_FLOAT", SampleType::F32),
    ("MET_DOUBLE", SampleType::F64),
];

/// The last field of every header.
const DATA_FILE_KEY: &str = "ElementDataFile";
const SPACING_KEYS: &str = "ElementSpacing|ElementSize";
const MATRIX_KEYS: &str = "TransformMatrix|Rotation|Orientation";
/// A field specific to slabwise. Other readers preserve it as metadata.
const NODATA_KEY: &str = "NoData";

fn read_header(lines: &mut HeaderLineReader) -> Result<HeaderFields> {
    let mut fields = HeaderFields::default();
    while fields.get_text(DATA_FILE_KEY).is_none() {
        let line = lines.read_line()?.filter(|line| !line.contains('\0')).ok_or_else(|| {
            error!(
                CorruptFile,
                "the file has no complete MetaImage header: the ElementDataFile field is \
                 missing; check that the extension matches the format"
            )
        })?;
        line.split_once('=').into_iter().for_each(|(name, value)| fields.insert(name, value));
    }
    Ok(fields)
}

fn read_grid(fields: &HeaderFields, rank: usize, size: [usize; 3]) -> Result<Grid> {
    let spacing = fields.parse_numbers::<f64>(SPACING_KEYS, rank)?;
    let matrix = fields.parse_numbers::<f64>(MATRIX_KEYS, rank * rank)?;
    let step = |axis: usize| {
        let scale = spacing.as_ref().filter(|_| axis < rank).map_or(1.0, |values| values[axis]);
        let direction = match matrix.as_ref().filter(|_| axis < rank) {
            Some(values) => pad_to_vector(&values[axis * rank..][..rank]),
            None => array::from_fn(|world| f64::from(world == axis)),
        };
        direction.map(|part| part * scale)
    };
    let origin = fields
        .parse_numbers("Offset|Origin|Position", rank)?
        .map(|values| pad_to_vector(&values[..rank]));
    Grid::from_signed_axes(LPS_SIGNS, size, [2, 1, 0].map(step), origin.unwrap_or_default())
}

pub fn open(path: &Path) -> Result<LazyImage> {
    let mut lines = HeaderLineReader::open(path)?;
    let fields = read_header(&mut lines)?;
    let sizes = fields.parse_sizes("NDims", "DimSize")?;
    let (spatial, extra_sizes) = sizes.split_at(sizes.len().min(3));
    let size @ [depth, height, width] =
        pad_to_3d(&spatial.iter().rev().copied().collect::<Vec<_>>(), 1);
    let samples = fields.parse_number("ElementNumberOfChannels")?.unwrap_or(1);
    let channels = extra_sizes.iter().copied().fold(samples, usize::saturating_mul);
    ensure!(
        samples == 1 || samples == channels,
        Unsupported,
        "the file is a series of vector images, which is not supported; save each image as a \
         separate file"
    );

    let type_name = fields.require("ElementType")?.trim_end_matches("_ARRAY");
    let &(_, sample_type) = DATA_TYPES.iter().find(|(name, _)| *name == type_name).ok_or_else(|| {
        error!(Unsupported,
            "MetaImage data type '{type_name:.80}' is not supported; save the image as integers \
             or floats")
    })?;
    let get_flag = |names| fields.get_text(names).map(|text| text.starts_with(['T', 't', '1']));
    let (data_path, data_offset) = match fields.require(DATA_FILE_KEY)? {
        name if name.eq_ignore_ascii_case("local") => (path.into(), lines.position()),
        name => (resolve_data_file(path, name)?, 0),
    };
    let header_size = fields.parse_number::<i64>("HeaderSize")?.unwrap_or(0);
    let mut raw = RawVoxelData {
        is_text: get_flag("BinaryData") == Some(false),
        skip_bytes: (header_size >= 0).then_some(0),
        big_endian: get_flag("BinaryDataByteOrderMSB|ElementByteOrderMSB") == Some(true),
        ..RawVoxelData::new(
            data_path,
            data_offset.max(header_size.max(0) as u64),
            sample_type,
            [channels, depth, height, width],
        )
    };
    if samples > 1 {
        raw.layout = INTERLEAVED;
    }
    if get_flag("CompressedData") == Some(true) {
        let mut compressed = BufReader::new(File::open(&raw.path)?);
        compressed.seek(SeekFrom::Start(raw.stream_offset))?;
        raw.compression = CompressionKind::detect_gzip_or(CompressionKind::Zlib, &mut compressed)?;
        raw.is_text = false;
    }
    let mut metadata =
        ImageMetadata::new_volume(path, read_grid(&fields, sizes.len(), size)?, sizes.len() < 3);
    metadata.has_spacing = fields.get_text(SPACING_KEYS).is_some();
    metadata.has_orientation = metadata.has_spacing || fields.get_text(MATRIX_KEYS).is_some();
    metadata.nodata = fields.parse_number(NODATA_KEY)?;
    LazyImage::from_raw(metadata, raw)
}

pub fn write(output: OutputImage, path: &Path) -> Result<()> {
    let OutputImage { metadata, content, .. } = output;
    let GridAxes { steps, origin } =
        metadata.grid_or_default()?.to_millimeters().to_signed_axes(LPS_SIGNS);
    let rank = match content.class_count() {
        Some(_) => 4,
        None => 3 - usize::from(metadata.has_planar_geometry()?),
    };
    let [z, y, x] = steps.map(|[a, b, c]| [a, b, c, 0.0].map(|part| part / length([a, b, c])));
    let matrix =
        [x, y, z, [0.0, 0.0, 0.0, 1.0]].map(|direction| format_numbers(&direction[..rank], " "));
    let [depth, height, width] = metadata.size;
    let [dz, dy, dx] = steps.map(length);
    let format_header = |data_file: &str, byte_count: u64| {
        let fields = [
            ("ObjectType", "Image".into()),
            ("NDims", rank.to_string()),
            ("BinaryData", "True".into()),
            ("BinaryDataByteOrderMSB", "False".into()),
            ("CompressedData", "True".into()),
            // The size is known only after the voxels are written, so the field has a fixed width.
            ("CompressedDataSize", format!("{byte_count:<14}")),
            ("TransformMatrix", matrix[..rank].join(" ")),
            ("Offset", format_numbers(&[origin[0], origin[1], origin[2], 0.0][..rank], " ")),
            ("ElementSpacing", format_numbers(&[dx, dy, dz, 1.0][..rank], " ")),
            (
                "DimSize",
                join_display(
                    &[width, height, depth, content.class_count().unwrap_or(1)][..rank],
                    " ",
                ),
            ),
            (
                "ElementType",
                DATA_TYPES
                    .iter()
                    .find(|(_, sample_type)| *sample_type == content.sample_type())
                    .map_or("", |(name, _)| name)
                    .into(),
            ),
            (NODATA_KEY, content.get_nodata().map_or_default(|value| value.to_string())),
            (DATA_FILE_KEY, data_file.to_owned()),
        ];
        let is_included = |(name, value): &(&str, String)| match *name {
            "ElementSpacing" => metadata.has_spacing,
            "TransformMatrix" => metadata.has_orientation || metadata.has_spacing,
            _ => !value.is_empty(),
        };
        join_display(
            fields
                .into_iter()
                .filter(is_included)
                .map(|(name, value)| format!("{name} = {value}\n")),
            "",
        )
    };
    let detached = compression::write_detached_data(path, output, CompressionKind::Zlib)?;
    write_atomically(path, |file| {
        if let Some(data) = detached {
            return Ok(file.write_all(format_header(&data.file_name, data.byte_count).as_bytes())?);
        }
        let start = file.seek(SeekFrom::Start(format_header("LOCAL", 0).len() as u64))?;
        compression::write_voxels(&[], output, CompressionKind::Zlib, file)?;
        let byte_count = file.stream_position()? - start;
        Ok(file
            .rewind()
            .and_then(|()| file.write_all(format_header("LOCAL", byte_count).as_bytes()))?)
    })
}
