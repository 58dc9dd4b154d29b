//! Writes OME-Zarr one row of chunks at a time: version 0.5 if the input uses Zarr 3, and otherwise
//! the more widely supported 0.4.

use std::{array, fs, io::Write, path::Path};

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::{
    error::{Result, join_display},
    geometry::{LengthUnit, Spacing, unravel_index},
    image::SampleType,
    io::{
        ImageMetadata,
        formats::format_metadata::{FormatMetadata, OmeAxis, ZarrMetadata},
        label_color,
        output_image::OutputImage,
    },
    system::{
        filesystem::{sync_file, write_directory_atomically},
        thread_pool::check_cancelled,
    },
};

const CHUNK_SIZE_3D: [usize; 3] = [64, 256, 256];
const CHUNK_SIZE_2D: [usize; 3] = [1, 1024, 1024];
/// Downsampled levels are added for viewers until no axis exceeds this many voxels.
const MAX_COARSEST_LEVEL_SIZE: usize = 1024;
const ZSTD_LEVEL: i32 = 1;

fn derive_zarr_metadata(metadata: &ImageMetadata) -> ZarrMetadata {
    if let FormatMetadata::Zarr(zarr_metadata) = &metadata.format_metadata {
        return zarr_metadata.clone();
    }
    let grid = metadata.grid().filter(|_| metadata.has_spacing);
    let lengths = grid.map(|grid| (grid.spacing(), grid.get_unit()));
    let (spacing, unit) = lengths
        .or(metadata.pixel_size.map(|Spacing { lengths: [y, x], unit }| ([1.0, y, x], unit)))
        .unzip();
    let unit = unit.map(|unit| match unit {
        LengthUnit::Meter => "meter",
        LengthUnit::Millimeter => "millimeter",
        LengthUnit::Centimeter => "centimeter",
        LengthUnit::Micrometer => "micrometer",
        LengthUnit::Nanometer => "nanometer",
    });
    let axis = |scale| OmeAxis { unit: unit.map(String::from), scale, translation: 0.0 };
    ZarrMetadata { is_v3: false, axes: spacing.unwrap_or([1.0; 3]).map(axis) }
}

/// One level of the resolution pyramid.
struct PyramidLevel<'a> {
    image: OutputImage<'a>,
    /// The subsampling factor of each axis, relative to full resolution.
    stride: [usize; 3],
}

impl PyramidLevel<'_> {
    fn size(&self) -> [usize; 3] {
        array::from_fn(|axis| self.image.metadata.size[axis].div_ceil(self.stride[axis]))
    }

    fn chunk_size(&self) -> [usize; 3] {
        let max_size = if self.image.metadata.size[0] == 1 { CHUNK_SIZE_2D } else { CHUNK_SIZE_3D };
        array::from_fn(|axis| max_size[axis].min(self.size()[axis]))
    }

    /// Returns one value per array axis. A 2D image has no depth axis, and a label map no class
    /// axis.
    fn collect_per_axis<T>(&self, class: T, spatial: [T; 3]) -> Vec<T> {
        let OutputImage { metadata, content, .. } = self.image;
        let spatial = spatial.into_iter().skip(usize::from(metadata.is_2d()));
        content.class_count().map(|_| class).into_iter().chain(spatial).collect()
    }

    fn create_array_metadata(&self, is_v3: bool) -> Value {
        let content = self.image.content;
        let shape = self.collect_per_axis(content.class_count().unwrap_or(1), self.size());
        let chunk = self.collect_per_axis(1, self.chunk_size());
        match is_v3 {
            true => json!({
                "zarr_format": 3, "node_type": "array", "shape": shape, "fill_value": 0,
                "data_type": content.sample_type().numpy_name(),
                "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": chunk } },
                "chunk_key_encoding": { "name": "default", "configuration": { "separator": "/" } },
                "codecs": [
                    { "name": "bytes", "configuration": { "endian": "little" } },
                    { "name": "zstd", "configuration": { "level": ZSTD_LEVEL, "checksum": false } },
                ],
                "dimension_names": self.collect_per_axis("c", ["z", "y", "x"]),
            }),
            false => json!({
                "zarr_format": 2, "shape": shape, "chunks": chunk, "fill_value": 0, "order": "C",
                "dtype": content.sample_type().numpy_descriptor(), "filters": null, "dimension_separator": "/",
                "compressor": { "id": "zstd", "level": ZSTD_LEVEL },
            }),
        }
    }

    /// All-zero chunks are omitted, because a missing chunk reads as the fill value.
    fn write_chunks(&self, directory: &Path) -> Result<()> {
        let size = self.size();
        let chunk = self.chunk_size();
        let counts = [
            self.image.content.class_count().unwrap_or(1),
            size[0].div_ceil(chunk[0]),
            size[1].div_ceil(chunk[1]),
        ];
        (0..counts.iter().product()).into_par_iter().try_for_each(|index| {
            check_cancelled()?;
            let [class, z, y] = unravel_index(index, counts);
            let row = self.image.read_chunk_row(
                [class, z * chunk[0], y * chunk[1]],
                chunk,
                self.stride,
            )?;
            for (x, bytes) in row.iter().enumerate() {
                if !is_all_zero(bytes) {
                    let key = join_display(self.collect_per_axis(class, [z, y, x]), "/");
                    write_file(&directory.join(key), &zstd::bulk::compress(bytes, ZSTD_LEVEL)?)?;
                }
            }
            Ok(())
        })
    }
}

fn is_all_zero(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|part| part.iter().fold(0, |bits, byte| bits | byte) == 0)
}

fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().into_iter().try_for_each(fs::create_dir_all)?;
    let mut file = fs::File::create_new(path)?;
    Ok(file.write_all(bytes).and_then(|()| sync_file(&file))?)
}

fn create_group_attributes(
    levels: &[PyramidLevel],
    ZarrMetadata { is_v3, axes }: &ZarrMetadata,
) -> Value {
    let spatial_axes = array::from_fn(|index| {
        let mut axis = json!({ "name": (["z", "y", "x"][index]), "type": "space" });
        axes[index].unit.iter().for_each(|unit| axis["unit"] = unit.as_str().into());
        axis
    });
    let dataset = |(index, level): (usize, &PyramidLevel)| {
        let scale =
            level.collect_per_axis(1.0, array::from_fn(|n| axes[n].scale * level.stride[n] as f64));
        let translation = level.collect_per_axis(0.0, axes.each_ref().map(|axis| axis.translation));
        json!({ "path": index.to_string(), "coordinateTransformations": [
            { "type": "scale", "scale": scale }, { "type": "translation", "translation": translation },
        ] })
    };
    let OutputImage { content, class_names, .. } = levels[0].image;
    let mut attributes = json!({ "multiscales": [{
        "name": match (content.class_count(), content.sample_type()) {
            (None, _) => "labels",
            (_, SampleType::F32) => "probabilities",
            _ => "masks",
        },
        "axes": levels[0].collect_per_axis(json!({ "name": "c", "type": "channel" }), spatial_axes),
        "datasets": levels.iter().enumerate().map(dataset).collect::<Vec<_>>(),
    }] });
    if let Some(nodata) = content.get_nodata() {
        attributes["nodata"] = nodata.into();
    }
    if class_names.len() > 1 {
        let classes = || (0u16..=u16::MAX).zip(class_names).skip(1);
        let color_entry = |(label, _)| {
            let [r, g, b] = label_color(label);
            json!({ "label-value": label, "rgba": [r, g, b, 255] })
        };
        let name = |(label, name)| json!({ "label-value": label, "name": name });
        let [colors, properties] =
            [classes().map(color_entry).collect::<Value>(), classes().map(name).collect()];
        attributes["image-label"] = json!({ "colors": colors, "properties": properties });
    }
    if *is_v3 {
        attributes["version"] = "0.5".into();
        return json!({ "zarr_format": 3, "node_type": "group", "attributes": { "ome": attributes } });
    }
    attributes["multiscales"][0]["version"] = "0.4".into();
    attributes
        .get_mut("image-label")
        .into_iter()
        .for_each(|image_label| image_label["version"] = "0.4".into());
    attributes
}

pub fn write(output: OutputImage, path: &Path) -> Result<()> {
    let zarr_metadata = derive_zarr_metadata(output.metadata);
    let mut levels = vec![PyramidLevel { image: output, stride: [1; 3] }];
    while let Some(last) =
        levels.last().filter(|level| level.size().iter().any(|len| *len > MAX_COARSEST_LEVEL_SIZE))
    {
        let stride = array::from_fn(|n| {
            last.stride[n] * if last.size()[n] > CHUNK_SIZE_3D[0] { 2 } else { 1 }
        });
        levels.push(PyramidLevel { image: output, stride });
    }
    let write_json =
        |path: &Path, value: Value| write_file(path, format!("{value:#}\n").as_bytes());
    write_directory_atomically(path, |directory| {
        let [group_file, array_file] =
            if zarr_metadata.is_v3 { ["zarr.json"; 2] } else { [".zattrs", ".zarray"] };
        for (index, level) in levels.iter().enumerate() {
            let array = directory.join(index.to_string());
            write_json(&array.join(array_file), level.create_array_metadata(zarr_metadata.is_v3))?;
            level.write_chunks(&if zarr_metadata.is_v3 { array.join("c") } else { array })?;
        }
        if !zarr_metadata.is_v3 {
            write_json(&directory.join(".zgroup"), json!({ "zarr_format": 2 }))?;
        }
        write_json(&directory.join(group_file), create_group_attributes(&levels, &zarr_metadata))
    })
}
