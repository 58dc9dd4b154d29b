//! Reads and writes NumPy arrays, indexed as (x, y, z) like nibabel or, in 2D, as (row, column).

use std::{
    array,
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use super::{
    FormatMetadata, LazyImage, ReadMode, compression, compression::CompressionKind,
    corruption::ensure_intact, raw::RawVoxelData,
};
use crate::{
    error::{Result, ensure, error, join_display},
    image::{SampleType, voxel_buffer::corrupt_file_error},
    io::{ImageMetadata, output_image::OutputImage},
    system::filesystem::write_atomically,
};

const MAGIC: &[u8] = b"\x93NUMPY";
const NON_NUMERIC_MESSAGE: &str =
    "the file is not an array of real numbers; save it as integers or floats";

#[derive(serde::Deserialize)]
struct NpyHeader {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Returns the header and the byte offset of the first value.
fn read_header(path: &Path) -> Result<(NpyHeader, u64)> {
    let mut file = BufReader::new(File::open(path)?);
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(corrupt_file_error)?;
    ensure!(
        prefix.starts_with(MAGIC),
        CorruptFile,
        "the file is not a valid NumPy array: the magic string is missing; check that the \
         extension matches the format"
    );
    let length_field_size = if prefix[6] == 1 { 2 } else { 4 };
    let mut len = [0; 4];
    file.read_exact(&mut len[..length_field_size]).map_err(corrupt_file_error)?;
    let len = u32::from_le_bytes(len).into();
    let mut text = String::new();
    // Only structured arrays have a longer header.
    ensure!(len < 1 << 16, Unsupported, "{NON_NUMERIC_MESSAGE}");
    file.take(len).read_to_string(&mut text).map_err(corrupt_file_error)?;
    ensure_intact(text.len() as u64 == len, "the file ends within its header")?;
    // With square brackets instead of parentheses, the Python dictionary is valid YAML.
    let header = serde_saphyr::from_str(&text.replace('(', "[").replace(')', "]"));
    Ok((
        header.map_err(|_| error!(Unsupported, "{NON_NUMERIC_MESSAGE}"))?,
        8 + length_field_size as u64 + len,
    ))
}

/// Maps each array axis to an image axis (0 channel, 1 depth, 2 height, 3 width). The channel axis
/// is the first or the last one. A 2D image has no depth axis.
fn infer_axes(shape: &[usize], mode: ReadMode) -> Result<Vec<usize>> {
    let expected_channels = mode.get_channel_count();
    Ok(match (shape, mode) {
        ([_, _], _) => vec![2, 3],
        (&[first, _, _], ReadMode::ModelInput { channels, rank: 2, .. }) if first == channels => {
            vec![0, 2, 3]
        }
        (&[_, _, last], ReadMode::ModelInput { channels, rank: 2, .. }) if last == channels => {
            vec![2, 3, 0]
        }
        (&[first, _, last], ReadMode::Labels { rank: Some(2) }) => {
            if first <= last {
                vec![0, 2, 3]
            } else {
                vec![2, 3, 0]
            }
        }
        ([_, _, _], _) => vec![3, 2, 1],
        (&[first, _, _, last], _)
            if expected_channels != Some(first)
                && (expected_channels == Some(last) || last < first) =>
        {
            vec![3, 2, 1, 0]
        }
        ([_, _, _, _], _) => vec![0, 3, 2, 1],
        _ => {
            return Err(error!(
                Unsupported,
                "the array shape {shape:?} is not supported; save an array with 2, 3 or 4 axes"
            ));
        }
    })
}

pub fn open(path: &Path, mode: ReadMode) -> Result<LazyImage> {
    let (NpyHeader { descr, fortran_order, shape: sizes }, data_offset) = read_header(path)?;
    let mut code = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    let sample_type = code
        .next()
        .zip(code.as_str().parse().ok())
        .and_then(|(kind, byte_size)| SampleType::from_kind_and_size(kind, byte_size));
    let sample_type = sample_type.ok_or_else(|| error!(Unsupported, "{NON_NUMERIC_MESSAGE}"))?;
    let mut axes = infer_axes(&sizes, mode)?;
    let is_2d = !axes.contains(&1);
    let get_axis_size =
        |axis| axes.iter().position(|candidate| *candidate == axis).map_or(1, |index| sizes[index]);
    let shape @ [_, size @ ..]: [usize; 4] = array::from_fn(get_axis_size);
    if fortran_order {
        axes.reverse();
    }
    let layout: Vec<usize> =
        (0..4).filter(|axis| !axes.contains(axis)).chain(axes.clone()).collect();
    let raw = RawVoxelData {
        big_endian: descr.starts_with('>'),
        layout: array::from_fn(|index| layout[index]),
        ..RawVoxelData::new(path, data_offset, sample_type, shape)
    };
    let mut metadata = if is_2d {
        ImageMetadata::new_2d(path, size)
    } else {
        ImageMetadata::new_stack(path, size, None)?
    };
    metadata.format_metadata = FormatMetadata::Npy;
    LazyImage::from_raw(metadata, raw)
}

/// Encodes a version 1.0 `.npy` header.
pub fn encode_header(sample_type: SampleType, shape: &[usize], fortran_order: bool) -> Vec<u8> {
    let code = sample_type.numpy_descriptor();
    let order = if fortran_order { "True" } else { "False" };
    let text = format!(
        "{{'descr': '{code}', 'fortran_order': {order}, 'shape': ({})}}",
        join_display(shape, ", ")
    );
    // The 10-byte prefix and the 118-byte text total 128 bytes, a multiple of 64 as NumPy requires.
    [MAGIC, &[1, 0, 118, 0], format!("{text:117}\n").as_bytes()].concat()
}

/// The class axis is the first axis of a 2D image and, as in NIfTI, the last axis of a volume.
pub fn write(output: OutputImage, path: &Path) -> Result<()> {
    let OutputImage { metadata, content, .. } = output;
    let spatial = &metadata.size[usize::from(metadata.is_2d())..];
    let mut shape: Vec<usize> =
        content.class_count().into_iter().chain(spatial.iter().copied()).collect();
    if !metadata.is_2d() {
        shape.reverse();
    }
    let header = encode_header(content.sample_type(), &shape, !metadata.is_2d());
    write_atomically(path, |file| {
        compression::write_voxels(&header, output, CompressionKind::Uncompressed, file)
    })
}
