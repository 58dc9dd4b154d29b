//! Reads OME-Zarr images and bare arrays in Zarr versions 2 and 3.

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};
use zarrs::{
    array::{
        Array, ArrayBytes, ArrayShardedExt, ArrayShardedReadableExt, ArrayShardedReadableExtCache,
        ArraySubset, CodecOptions,
    },
    convert::array_metadata_v2_to_v3,
    filesystem::FilesystemStore,
};

use super::{bounded, node::ZarrNode, ome};
use crate::{
    error::{Result, ensure, error},
    geometry::{checked_product, convert_lengths},
    image::{
        SampleType,
        voxel_buffer::{Shape, VoxelBuffer, corrupt_file_error},
    },
    io::{
        ImageMetadata,
        chunks::ChunkReader,
        formats::{
            LazyImage, VoxelReader,
            format_metadata::{FormatMetadata, OmeAxis, ZarrMetadata},
        },
    },
    system::filesystem::resolve_sibling_path,
};

/// The maximum decoded size of a chunk, including the part outside the image.
const MAX_CHUNK_BYTES: usize = 1 << 31;
const MAX_CHUNKS_PER_SHARD: usize = 1 << 22;

fn open_array(
    directory: &Path,
    ZarrNode { is_v3, array, .. }: ZarrNode,
) -> Result<Array<FilesystemStore>> {
    let unsupported_error = |detail: &dyn std::fmt::Display| {
        error!(
            Unsupported,
            "this kind of Zarr array is not supported ({detail}); save it with zstd, gzip or Blosc"
        )
    };
    let mut metadata =
        array.ok_or_else(|| corrupt_file_error("the first dataset is not an array"))?;
    if !is_v3 {
        if metadata["fill_value"].is_null() && metadata.is_object() {
            metadata["fill_value"] =
                if metadata["dtype"] == "|b1" { false.into() } else { 0.into() };
        }
        let metadata_v2 = serde_json::from_value(metadata).map_err(corrupt_file_error)?;
        let metadata_v3 =
            array_metadata_v2_to_v3(&metadata_v2).map_err(|error| unsupported_error(&error))?;
        metadata = serde_json::to_value(metadata_v3).map_err(corrupt_file_error)?;
    }
    bounded::wrap_codecs(&mut metadata);
    if metadata["chunk_grid"]["name"] != "regular" {
        return Err(unsupported_error(&"the chunks differ in size"));
    }
    let store = Arc::new(FilesystemStore::new(directory).map_err(corrupt_file_error)?);
    let metadata = serde_json::from_value(metadata).map_err(corrupt_file_error)?;
    Array::new_with_metadata(store, "/", metadata).map_err(|error| unsupported_error(&error))
}

/// Maps each array axis to an image axis (0 channel, 1 depth, 2 height, 3 width). Unnamed axes are
/// assumed to be the trailing axes of (t, c, z, y, x).
fn read_axis_mapping(multiscale: &Value, rank: usize) -> Result<Vec<usize>> {
    let map_axis = |index: usize| {
        let axis = &multiscale["axes"][index];
        let name = axis.as_str().or(axis["name"].as_str()).map(str::to_lowercase);
        match (name.as_deref(), axis["type"].as_str()) {
            (Some("z"), _) => 1,
            (Some("y"), _) => 2,
            (Some("x"), _) => 3,
            (Some("c" | "t" | "channel" | "channels" | "band" | "time"), _) => 0,
            (_, None | Some("space")) => (index + 4).saturating_sub(rank),
            _ => 0,
        }
    };
    let axis_mapping: Vec<usize> = (0..rank).map(map_axis).collect();
    let count = |image_axis| axis_mapping.iter().filter(|axis| **axis == image_axis).count();
    let first_channel_axis = axis_mapping.iter().position(|axis| *axis == 0).unwrap_or(0);
    ensure!(
        rank <= 5
            && count(1) <= 1
            && (count(2), count(3)) == (1, 1)
            && axis_mapping[first_channel_axis..][..count(0)].iter().all(|axis| *axis == 0),
        Unsupported,
        "the {rank} axes of the array are not those of an image; save it with the axes t, c, z, \
         y, x or a subset of them"
    );
    Ok(axis_mapping)
}

fn read_axis(multiscale: &Value, index: Option<usize>) -> OmeAxis {
    let mut axis = OmeAxis { unit: None, scale: 1.0, translation: 0.0 };
    let Some(index) = index else { return axis };
    axis.unit = multiscale["axes"][index]["unit"].as_str().map(String::from);
    for transformation in multiscale["coordinateTransformations"].as_array().into_iter().flatten() {
        let scale = transformation["scale"][index].as_f64().unwrap_or(1.0);
        axis.translation =
            axis.translation * scale + transformation["translation"][index].as_f64().unwrap_or(0.0);
        axis.scale *= scale;
    }
    axis
}

fn create_chunk_reader(
    array: Array<FilesystemStore>,
    axis_mapping: Vec<usize>,
) -> Result<ChunkReader> {
    let name = array.data_type().name_v3().unwrap_or_default().into_owned();
    let kind = name.chars().next().filter(|_| !name.starts_with("bf"));
    let sample_type = kind
        .zip(array.data_type().fixed_size())
        .and_then(|(kind, bytes)| SampleType::from_kind_and_size(kind, bytes));
    let sample_type =
        sample_type.filter(|sample_type| name == "bool" || name == sample_type.numpy_name());
    let sample_type = sample_type.ok_or_else(|| {
        error!(
            Unsupported,
            "Zarr data type {name} is not supported; save the image as integers or floats"
        )
    })?;
    let sizes: Vec<usize> = array.shape().iter().map(|size| *size as usize).collect();
    ensure!(
        !sizes.contains(&0),
        CorruptFile,
        "the array contains no voxels: its shape is {sizes:?}; save the image again"
    );
    let shard_shape = array.chunk_shape(&vec![0; sizes.len()]).map_err(corrupt_file_error)?;
    let chunk_shape = array.effective_subchunk_shape().unwrap_or(shard_shape.clone());
    let [shard_shape, chunk_shape] = [shard_shape, chunk_shape]
        .map(|shape| shape.iter().map(|size| size.get() as usize).collect::<Vec<_>>());
    ensure!(
        checked_product(
            chunk_shape.iter().copied().chain([sample_type.byte_size()]),
            MAX_CHUNK_BYTES
        )
        .is_some()
            && checked_product(
                shard_shape.iter().zip(&chunk_shape).map(|(a, b)| a / b),
                MAX_CHUNKS_PER_SHARD
            )
            .is_some(),
        LimitExceeded,
        "the chunks exceed the limit of 2 GiB, or the shards exceed the limit of \
         {MAX_CHUNKS_PER_SHARD} chunks; save the image with smaller ones"
    );
    let select_sizes = |sizes: &[usize], image_axis| -> Vec<usize> {
        let selected = sizes.iter().zip(&axis_mapping).filter(|(_, axis)| **axis == image_axis);
        selected.map(|(size, _)| *size).collect()
    };
    let to_image_shape = |sizes: &[usize]| {
        [0, 1, 2, 3].map(|image_axis| {
            select_sizes(sizes, image_axis).into_iter().fold(1, usize::saturating_mul)
        })
    };
    let shape = to_image_shape(&sizes);
    let mut chunk = to_image_shape(&chunk_shape);
    // If several channel axes (such as t and c) are larger than 1, read one channel at a time.
    let channel_sizes = select_sizes(&sizes, 0);
    let non_singleton_axes: Vec<_> = channel_sizes
        .iter()
        .zip(select_sizes(&chunk_shape, 0))
        .filter(|(size, _)| **size > 1)
        .collect();
    chunk[0] = if let [(_, chunk_size)] = non_singleton_axes[..] { chunk_size } else { 1 };
    let mut layout: Vec<usize> = (0..4)
        .filter(|image_axis| !axis_mapping.contains(image_axis))
        .chain(axis_mapping.clone())
        .collect();
    layout.dedup();

    // A concurrency of 1 prevents zarrs from using the thread pool.
    let options = CodecOptions::default().with_concurrent_target(1);
    let shard_index_cache = ArrayShardedReadableExtCache::new(&array);
    ChunkReader::new(sample_type, shape, chunk, move |mut start: Shape, region_shape: Shape| {
        let mut ranges = vec![0..0; sizes.len()];
        for ((range, &image_axis), &size) in ranges.iter_mut().zip(&axis_mapping).zip(&sizes).rev()
        {
            let first = start[image_axis] % size;
            start[image_axis] /= size;
            *range = first as u64..size.min(first + region_shape[image_axis]) as u64;
        }
        let subset = ArraySubset::new_with_ranges(&ranges);
        let bytes: ArrayBytes = array
            .retrieve_array_subset_sharded_opt(&shard_index_cache, &subset, &options)
            .map_err(corrupt_file_error)?;
        let bytes = bytes.into_fixed().map_err(corrupt_file_error)?;
        let layout = std::array::from_fn(|index| layout[index]);
        VoxelBuffer::read_from(
            &mut &bytes[..],
            sample_type,
            cfg!(target_endian = "big"),
            region_shape,
            layout,
        )
    })
}

/// Opens the first dataset, which has the highest resolution.
pub fn open(path: &Path) -> Result<LazyImage> {
    let read_node = |directory: &Path| {
        ZarrNode::read(directory)?
            .ok_or_else(|| corrupt_file_error(format!("{} is missing", directory.display())))
    };
    ensure!(
        path.is_dir(),
        Unsupported,
        "the path is a file, but a Zarr image is a directory; extract the archive"
    );
    let mut directory = path.to_owned();
    let mut node = read_node(path)?;
    if node.is_single_image_wrapper(path) && node.attributes.get("multiscales").is_none() {
        directory.push("0");
        node = read_node(&directory)?;
    }
    let mut multiscale = ome::read_multiscale(&node.attributes)?;
    let is_v3 = node.is_v3;
    let nodata = node.attributes["nodata"].as_f64();
    if node.array.is_none() {
        let name = multiscale["path"].as_str().unwrap_or("0");
        directory =
            resolve_sibling_path(&directory.join("metadata"), name.as_ref()).ok_or_else(|| {
                error!(
                    Unsupported,
                    "the dataset path '{name}' is outside the image's directory; save the image \
                     again"
                )
            })?;
        node = read_node(&directory)?;
    }
    if multiscale.is_null() {
        let names = node.array.as_ref().and_then(|array| array.get("dimension_names"));
        multiscale = json!({ "axes": names.unwrap_or(&node.attributes["_ARRAY_DIMENSIONS"]) });
    }
    let array = open_array(&directory, node)?;
    let axis_mapping = read_axis_mapping(&multiscale, array.shape().len())?;
    let axes = [1, 2, 3].map(|image_axis| {
        read_axis(&multiscale, axis_mapping.iter().position(|axis| *axis == image_axis))
    });
    let chunks = create_chunk_reader(array, axis_mapping)?;
    let [_, size @ ..] = chunks.shape;
    // Writers store a scale of 1 if the spacing is unknown.
    let has_spacing = match axes.iter().filter(|axis| axis.unit.is_some()).count() {
        0 => axes.iter().any(|axis| axis.scale != 1.0),
        with_units => with_units == 3,
    };
    let steps = axes.each_ref().map(|axis| (axis.scale, axis.unit.as_deref().unwrap_or("mm")));
    let mut metadata = match size[0] {
        1 => ImageMetadata::new_2d(path, size),
        _ => ImageMetadata::new_stack(path, size, convert_lengths(steps).filter(|_| has_spacing))?,
    };
    if size[0] == 1 && axes[1..].iter().all(|axis| axis.unit.is_some()) {
        metadata.pixel_size = convert_lengths([steps[1], steps[2]]);
    }
    metadata.nodata = nodata;
    metadata.format_metadata = FormatMetadata::Zarr(ZarrMetadata { is_v3, axes });
    metadata.sidecar_files = vec![directory];
    Ok(LazyImage::new(metadata, VoxelReader::Chunked(chunks)))
}
