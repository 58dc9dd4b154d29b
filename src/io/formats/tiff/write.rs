//! Writes labels and probabilities as Deflate-compressed TIFF, with one page per class and slice.

use std::{
    io::{self, Write},
    ops::Range,
    path::Path,
};

use flate2::write::ZlibEncoder;
use tiff::{
    TiffResult,
    encoder::{DirectoryEncoder, TiffEncoder, TiffKind, TiffKindBig, TiffKindStandard},
    tags::Tag,
};

use super::stack::MASKS_NAME;
use crate::{
    error::Result,
    geometry::convert_lengths,
    image::{SampleType, sample_type::convert_byte_order},
    io::{
        formats::{
            FileFormat,
            compression::{DEFLATE_LEVEL, par_map_ordered},
            format_metadata::{FormatMetadata, TiffMetadata},
        },
        output_image::OutputImage,
    },
    system::filesystem::{FileWriter, append_suffix, write_atomically},
};

/// A page is tiled if its height or width exceeds this many pixels.
const MAX_UNTILED_SIZE: usize = 1024;
const TILE_SIZE: usize = 512;

fn get_tiff_metadata<'a>(output: OutputImage<'a>) -> Option<&'a TiffMetadata> {
    if let FormatMetadata::Tiff(tiff_metadata) = &output.metadata.format_metadata {
        Some(tiff_metadata)
    } else {
        None
    }
}

/// Formats the ImageDescription tag: as ImageJ metadata if the input has that, and otherwise as
/// OME-XML. A 2D image needs none unless it has a pixel size, contains masks or has an `.ome`
/// extension.
fn format_description(output: OutputImage, format: FileFormat) -> Option<String> {
    let OutputImage { metadata, content, .. } = output;
    let [depth, height, width] = metadata.size;
    let is_ome = format.extension.starts_with(".ome");
    let grid = metadata.grid().filter(|_| metadata.has_spacing);
    let imagej_unit =
        get_tiff_metadata(output).and_then(|tiff_metadata| tiff_metadata.imagej_unit.as_ref());
    if let (Some(unit), None, false) = (imagej_unit, content.class_count(), is_ome) {
        let unit = if unit.is_ascii() { unit } else { "micron" };
        let scale =
            grid.map(|grid| format!("spacing={}\n", grid.spacing()[0] / get_unit_scale(unit)));
        let unit = if unit.is_empty() { String::new() } else { format!("unit={unit}\n") };
        return Some(format!(
            "ImageJ=1.11a\nimages={depth}\nslices={depth}\n{unit}{}",
            scale.unwrap_or_default()
        ));
    }
    let lengths = grid.map(|grid| (grid.spacing().to_vec(), grid.get_unit()));
    let lengths = lengths.or(metadata.pixel_size.map(|size| (size.lengths.to_vec(), size.unit)));
    let physical_sizes = lengths.map(|(lengths, unit)| {
        let unit = unit.to_string().replace('µ', "&#181;");
        let format_length = |(name, length)| {
            format!(r#" PhysicalSize{name}="{length}" PhysicalSize{name}Unit="{unit}""#)
        };
        ['Z', 'Y', 'X'][3 - lengths.len()..]
            .iter()
            .zip(lengths)
            .map(format_length)
            .collect::<String>()
    });
    let are_masks = content.class_count().is_some() && content.sample_type() != SampleType::F32;
    let image_name = if are_masks { format!(r#" Name="{MASKS_NAME}""#) } else { String::new() };
    let class_count = content.class_count().unwrap_or(1);
    let sample_type = content.sample_type();
    let name =
        if sample_type == SampleType::F32 { "float".into() } else { sample_type.numpy_name() };
    let channel = |index| format!(r#"<Channel ID="Channel:0:{index}" SamplesPerPixel="1"/>"#);
    (is_ome || depth > 1 || physical_sizes.is_some() || are_masks).then(|| {
        format!(
            r#"<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0"{image_name}><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="{name}" SizeX="{width}" SizeY="{height}" SizeZ="{depth}" SizeC="{class_count}" SizeT="1"{}>{}<TiffData IFD="0" PlaneCount="{}"/></Pixels></Image></OME>"#,
            physical_sizes.unwrap_or_default(),
            (0..class_count).map(channel).collect::<String>(),
            class_count * depth,
        )
    })
}

/// Returns the factor that converts a length in `unit` to the unit of the grid.
fn get_unit_scale(unit: &str) -> f64 {
    convert_lengths([(1.0, unit)]).map_or(1.0, |converted| converted.lengths[0])
}

pub fn write(output: OutputImage, path: &Path, format: FileFormat) -> Result<()> {
    let description = format_description(output, format);
    // nnU-Net's Tiff3DIO keeps a stack's spacing in a sidecar, and assumes 1 without one.
    if output.is_for_nnunet && !output.metadata.is_2d() {
        let spacing = if output.metadata.has_spacing_sidecar() {
            output.metadata.nnunet_spacing()
        } else {
            [1.0; 3]
        };
        let sidecar = append_suffix(&path.with_extension(""), ".json");
        write_atomically(&sidecar, |file| {
            Ok(writeln!(file, "{}", serde_json::json!({"spacing": spacing}))?)
        })?;
    }
    write_atomically(path, |file| {
        match output.total_bytes() < 1 << 31 && !format.extension.ends_with(".btf") {
            true => write_pages::<TiffKindStandard>(output, description, file),
            false => write_pages::<TiffKindBig>(output, description, file),
        }
    })
}

fn write_pages<K: TiffKind>(
    output: OutputImage,
    mut description: Option<String>,
    file: &mut FileWriter,
) -> Result<()> {
    let [depth, height, width] = output.metadata.size;
    let sample_type = output.content.sample_type();
    let is_tiled = height.max(width) > MAX_UNTILED_SIZE;
    let chunk_size = if is_tiled { [1, TILE_SIZE, TILE_SIZE] } else { [1, height, width] };
    let rows = height.div_ceil(chunk_size[1]);
    let compress = |mut bytes: Vec<u8>| {
        // The encoder writes the file in native byte order.
        convert_byte_order(&mut bytes, sample_type.byte_size(), false);
        let mut encoder = ZlibEncoder::new(vec![], DEFLATE_LEVEL);
        encoder.write_all(&bytes).and_then(|()| encoder.finish())
    };
    let compress_row = |index: usize| {
        let start = [index / rows / depth, index / rows % depth, index % rows * chunk_size[1]];
        let chunks = output.read_chunk_row(start, chunk_size, [1; 3])?.into_iter().map(compress);
        Ok(chunks.collect::<io::Result<Vec<_>>>()?)
    };
    let mut encoder = TiffEncoder::<_, K>::new_generic(file).map_err(io::Error::other)?;
    let page_count = output.content.class_count().unwrap_or(1) * depth;
    let mut write_page = |fill: &mut dyn FnMut(&mut ChunkRowSink) -> Result<()>| {
        let mut page = encoder.image_directory().map_err(io::Error::other)?;
        let mut chunk_ranges = vec![];
        fill(&mut |row| {
            for mut chunk in row {
                let len = chunk.len() as u64;
                // Pad the chunk so that the next item is aligned to 4 bytes.
                chunk.resize(chunk.len().next_multiple_of(4), 0);
                let offset = page.write_data(&chunk[..]).map_err(io::Error::other)?;
                chunk_ranges.push(offset..offset + len);
            }
            Ok(())
        })?;
        Ok(write_page_tags(page, output, &chunk_ranges, is_tiled, description.take())
            .map_err(io::Error::other)?)
    };
    // Parallelize over the tile rows of a tiled page, and otherwise over the pages.
    match is_tiled {
        true => (0..page_count).try_for_each(|page| {
            write_page(&mut |sink| {
                par_map_ordered(rows, |row| compress_row(page * rows + row), sink)
            })
        }),
        false => par_map_ordered(page_count, compress_row, |mut row| {
            write_page(&mut |sink| sink(std::mem::take(&mut row)))
        }),
    }
}

/// Receives one row of compressed tiles, or one strip.
type ChunkRowSink<'a> = dyn FnMut(Vec<Vec<u8>>) -> Result<()> + 'a;

/// `chunk_ranges` has the byte range of each tile or strip in the file.
fn write_page_tags<K: TiffKind>(
    mut page: DirectoryEncoder<&mut FileWriter, K>,
    output: OutputImage,
    chunk_ranges: &[Range<u64>],
    is_tiled: bool,
    description: Option<String>,
) -> TiffResult<()> {
    let [_, height, width] = output.metadata.size;
    let sample_type = output.content.sample_type();
    let convert = |get_value: fn(&Range<u64>) -> u64| {
        chunk_ranges.iter().map(get_value).map(K::convert_offset).collect::<TiffResult<Vec<_>>>()
    };
    let offsets = convert(|range| range.start)?;
    let byte_counts = convert(|range| range.end - range.start)?;
    let (sizes, [offsets_tag, byte_counts_tag]): (&[_], _) = match is_tiled {
        true => (
            &[(Tag::TileWidth, TILE_SIZE), (Tag::TileLength, TILE_SIZE)],
            [Tag::TileOffsets, Tag::TileByteCounts],
        ),
        false => (&[(Tag::RowsPerStrip, height)], [Tag::StripOffsets, Tag::StripByteCounts]),
    };
    for (tag, size) in [(Tag::ImageWidth, width), (Tag::ImageLength, height)].iter().chain(sizes) {
        page.write_tag(*tag, u32::try_from(*size)?)?;
    }
    for (tag, value) in [
        (Tag::BitsPerSample, 8 * sample_type.byte_size() as u16),
        (Tag::Compression, 8),
        (Tag::PhotometricInterpretation, 1),
        (Tag::SamplesPerPixel, 1),
        (Tag::SampleFormat, if sample_type == SampleType::F32 { 3 } else { 1 }),
    ] {
        page.write_tag(tag, value)?;
    }
    page.write_tag(offsets_tag, K::convert_slice(&offsets))?;
    page.write_tag(byte_counts_tag, K::convert_slice(&byte_counts))?;
    for (tag, value) in get_tiff_metadata(output).iter().flat_map(|metadata| &metadata.tags) {
        page.write_tag_buf(*tag, value)?;
    }
    if let Some(nodata) = output.content.get_nodata() {
        page.write_tag(Tag::GdalNodata, &*nodata.to_string())?;
    }
    description.iter().try_for_each(|text| page.write_tag(Tag::ImageDescription, &text[..]))?;
    page.finish()
}
