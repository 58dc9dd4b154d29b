//! Reads a label map from a file.

use std::path::Path;

use ndarray::{Array3, Array4, Axis};

use super::{
    Color, ColorTable, ImageMetadata,
    chunks::{ChunkReader, DEFAULT_CACHE_BYTES},
    color_conversion::{ColorModel, convert_channels},
    color_table::default_palette,
    formats::{self, ImagePath, LazyImage, ReadMode, VoxelReader},
    segment_painting::paint_segments,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    geometry::AxisOrder,
    image::{
        ClassSets, LabelMap, LabelMapBuilder, LabelRules, MappedSource, SampleType, Source,
        ValueTable, encode_channels, rows_per_band,
        voxel_buffer::{TypedArray, VoxelBuffer},
        with_labels, write_nodata,
    },
};

/// The context that is needed to interpret the values of a label file.
#[derive(Clone, Copy, Default)]
pub struct LabelReadOptions<'a> {
    /// The labels of the colors of a 2D image.
    pub color_table: Option<&'a ColorTable>,
    /// The image, or the other label map, whose grid the labels must have.
    pub reference: Option<&'a ImageMetadata>,
    /// The label and name of each class, for files that name their segments.
    pub class_names: &'a [(u16, String)],
    /// The number of classes or regions that are scored, for files with a channel for each.
    pub foreground_count: Option<usize>,
    /// The labels that scoring ignores.
    pub ignored: &'a [u16],
    /// In a ground truth, NaN marks nodata. In a prediction it is an error.
    pub is_ground_truth: bool,
}

pub struct LabelImage {
    pub metadata: ImageMetadata,
    pub labels: LabelMap,
    pub values: ValueTable,
}

impl LabelImage {
    pub fn read(path: &Path, options: &LabelReadOptions) -> Result<LabelImage> {
        let image = formats::open(&ImagePath::from(path), ReadMode::for_labels(options.reference));
        image.and_then(|image| LabelImage::decode(image, options)).with_path(path)
    }

    fn decode(image: LazyImage, options: &LabelReadOptions) -> Result<LabelImage> {
        let LazyImage { metadata, voxels, color_model, display_order, validity_mask } = image;
        let nodata = metadata.nodata.map(|value| value as f32);
        let is_float = voxels.get_sample_type().kind() == 'f';
        let rules = LabelRules {
            ignored: options.ignored,
            nodata,
            is_nan_nodata: options.is_ground_truth && is_float,
        };
        let mut values = ValueTable { nodata: rules.get_nodata_label(), ..ValueTable::default() };
        let has_channels = matches!(color_model, ColorModel::Raw) && voxels.get_channel_count() > 1;
        let mut lookup: Vec<u16> = vec![];
        if let Some(table) = &metadata.segments {
            let segment_labels = table.match_classes(options.class_names)?;
            let reference = options.reference.unwrap_or(&metadata);
            if has_channels
                || metadata.needs_reference_grid()
                || metadata.may_be_cropped() && metadata.find_matching_order(reference).is_none()
            {
                ensure!(
                    !reference.needs_reference_grid(),
                    Unsupported,
                    "the file is a DICOM SEG, which does not define a voxel grid; compare it with a \
                     file in another format"
                );
                let source =
                    voxels.into_chunk_reader()?.into_source(&metadata.path, DEFAULT_CACHE_BYTES)?;
                let (labels, class_sets) =
                    paint_segments(&*source, &metadata, reference, &segment_labels)?;
                let grid = reference.grid().expect("paint_segments checked the grid").clone();
                let metadata = ImageMetadata::new_volume(&metadata.path, grid, reference.is_2d());
                return Ok(LabelImage {
                    metadata,
                    labels,
                    values: ValueTable { class_sets: Some(class_sets), ..ValueTable::default() },
                }
                .simplify());
            }
            let max_value = segment_labels.keys().map(|(_, value)| *value).max().unwrap_or(0);
            lookup = (0..=max_value)
                .map(|value| segment_labels.get(&(0, value)).copied().unwrap_or(value))
                .collect();
        }
        let mut labels = if has_channels {
            let source =
                voxels.into_chunk_reader()?.into_source(&metadata.path, DEFAULT_CACHE_BYTES)?;
            let labels;
            (labels, values) = encode_channels(&*source, options.foreground_count, nodata)?;
            labels
        } else {
            decode_labels(voxels, color_model, options.color_table, &metadata.path, rules)?
        };
        labels.remap(&lookup);
        if let Some(validity_mask) = validity_mask {
            let validity = validity_mask.into_source(&metadata.path, DEFAULT_CACHE_BYTES)?;
            let validity = MappedSource(
                validity,
                |_, weight: f32| if weight == 0.0 { f32::NAN } else { weight },
            );
            let label = values.nodata.unwrap_or(u16::MAX);
            values.nodata =
                write_nodata(&validity, &mut labels, label, |_| Ok(()))?.or(values.nodata);
        }
        Ok(LabelImage { metadata, labels: labels.reorder_axes(display_order), values })
    }

    /// Converts class sets to ordinary labels if no classes overlap.
    fn simplify(mut self) -> LabelImage {
        if let Some(class_sets) =
            self.values.class_sets.take_if(|sets| !ClassSets::has_overlap(sets))
        {
            let lookup: Vec<u16> = class_sets
                .as_slice()
                .iter()
                .map(|classes| classes.first().copied().unwrap_or(0))
                .collect();
            self.labels.remap(&lookup);
        }
        self
    }

    /// Returns the axis order that aligns the labels with `reference`. Fails if the grids differ.
    pub fn find_axis_order(&self, reference: &ImageMetadata) -> Result<AxisOrder> {
        self.metadata
            .find_matching_order(reference)
            .ok_or_else(|| self.metadata.grid_mismatch_error(reference, "labels"))
    }
}

fn decode_labels(
    voxels: VoxelReader,
    color_model: ColorModel,
    table: Option<&ColorTable>,
    path: &Path,
    rules: LabelRules,
) -> Result<LabelMap> {
    const COLOR_MASK_MESSAGE: &str = "the mask is a color image; pass a color table with \
        `colours=`, or save the mask with the labels as its gray values or palette indices";
    let chunks = match voxels {
        VoxelReader::Raw(raw) if raw.is_contiguous_single_channel() => {
            return raw.into_labels(rules);
        }
        other => other.into_chunk_reader()?,
    };
    match (color_model, table) {
        (ColorModel::Indexed(palette), Some(table)) if palette != default_palette() => {
            map_palette_to_labels(read_numeric_labels(chunks, path, rules)?, &palette, table)
        }
        (ColorModel::Indexed(_), _) => read_numeric_labels(chunks, path, rules),
        (ColorModel::GrayOrRgb, Some(table)) if chunks.shape[0] >= 3 => map_colors_to_labels(
            convert_channels(chunks, ColorModel::GrayOrRgb, Some(3), COLOR_MASK_MESSAGE),
            table,
            path,
        ),
        (color_model, _) => read_numeric_labels(
            convert_channels(chunks, color_model, Some(1), COLOR_MASK_MESSAGE),
            path,
            rules,
        ),
    }
}

/// Builds a label map by calling `append_band` for each band of rows of `source`, in order. Its
/// first argument is the y index of the band's first row.
fn collect_labels(
    source: &dyn Source,
    rules: LabelRules,
    mut append_band: impl FnMut(usize, &Array4<f32>, &mut LabelMapBuilder) -> Result<()>,
) -> Result<LabelMap> {
    let size @ [depth, height, width] = source.size();
    let mut labels = LabelMapBuilder::new(size, rules)?;
    let band_rows = rows_per_band(16 * width);
    for (z, y) in (0..depth).flat_map(|z| (0..height).step_by(band_rows).map(move |y| (z, y))) {
        let mut band = Array4::zeros((source.channels(), 1, band_rows.min(height - y), width));
        source.read([z, y, 0], band.view_mut())?;
        append_band(y, &band, &mut labels)?;
    }
    Ok(labels.into_map(size))
}

/// Reads a file whose stored values are the labels.
fn read_numeric_labels(chunks: ChunkReader, path: &Path, rules: LabelRules) -> Result<LabelMap> {
    let channel_count = chunks.shape[0];
    ensure!(channel_count == 1, Invalid, "the label map has {channel_count} channels; expected 1");
    let source = match chunks.decode_single_chunk().transpose()? {
        Some(VoxelBuffer { values: TypedArray::U8(bytes), scaling: None }) => {
            return Ok(LabelMap::U8(bytes.remove_axis(Axis(0))));
        }
        Some(block) => Box::new(block),
        None => chunks.into_source(path, DEFAULT_CACHE_BYTES)?,
    };
    collect_labels(&*source, rules, |_, band, labels| {
        labels.extend(band.as_slice().expect("a new array is contiguous").iter().copied())
    })
}

fn map_colors_to_labels(chunks: ChunkReader, table: &ColorTable, path: &Path) -> Result<LabelMap> {
    let shift = if chunks.sample_type == SampleType::U16 { 8 } else { 0 };
    let mut last_match = None;
    collect_labels(
        &*chunks.into_source(path, DEFAULT_CACHE_BYTES)?,
        LabelRules::default(),
        |first_row, band, labels| {
            let mut band_labels = Array3::zeros(band.index_axis(Axis(0), 0).dim());
            for ((_, y, x), label) in band_labels.indexed_iter_mut() {
                let color: Color =
                    [0, 1, 2].map(|channel| (band[[channel, 0, y, x]] as u16 >> shift) as u8);
                if last_match.is_none_or(|(last_color, _)| last_color != color) {
                    let color_label = table.find_label(color).ok_or_else(|| {
                        error!(
                            Invalid,
                            "the color {color:?} at column {x}, row {} is not in the color table; \
                             add it to the table, or save the mask without anti-aliasing",
                            first_row + y
                        )
                    })?;
                    last_match = Some((color, color_label));
                }
                *label = last_match.map_or(0.0, |(_, label)| f32::from(label));
            }
            labels.extend(band_labels.iter().copied())
        },
    )
}

/// Looks up the colors of an indexed image in `table`, because PNG optimizers renumber palettes.
///
/// If the used colors and the table have nothing but black in common, the palette is unrelated to
/// the table, and the indices are the labels.
fn map_palette_to_labels(
    indices: LabelMap,
    palette: &[Color],
    table: &ColorTable,
) -> Result<LabelMap> {
    let mut is_used = vec![false; 1 << 16];
    with_labels!(&indices, array => array.for_each(|&index| is_used[usize::from(index)] = true));
    let used_colors =
        || palette.iter().zip(&is_used).filter(|(_, is_used)| **is_used).map(|(color, _)| *color);
    if let Some(unknown_color) = used_colors().find(|color| table.find_label(*color).is_none()) {
        ensure!(
            used_colors().all(|color| color == [0; 3] || table.find_label(color).is_none()),
            Invalid,
            "the palette color {unknown_color:?} is not in the color table; add it to the table"
        );
        return Ok(indices);
    }
    let labels: Vec<u16> =
        palette.iter().map(|color| table.find_label(*color).unwrap_or(0)).collect();
    let label = |index: usize| labels.get(index).copied().unwrap_or(0);
    Ok(LabelMap::U16(with_labels!(&indices, array => array.mapv(|index| label(index.into())))))
}
