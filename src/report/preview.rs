//! Writes a PNG preview of a prediction, for a visual check.

use std::path::Path;

use image::codecs::png::PngEncoder;

use super::overlay::{SliceView, ViewPlane, concat_horizontal, count_differences, draw_labels};
use crate::{
    error::{PathContext, Result},
    image::{LabelMap, Source},
    io::{ImageMetadata, label_color},
    system::filesystem::write_atomically,
};

/// The number of pixels along the longest side of a volume.
const VOLUME_PIXELS: f64 = 640.0;
/// A 2D image is rescaled only if its longer side is outside this range.
const IMAGE_2D_PIXEL_RANGE: [f64; 2] = [256.0, 2048.0];

/// Writes one panel per plane, at a common scale, showing the slice with the most foreground
/// voxels.
pub fn write_preview(
    metadata: &ImageMetadata,
    image: &dyn Source,
    labels: &LabelMap,
    path: &Path,
) -> Result<()> {
    let planes = ViewPlane::list_planes(metadata);
    let counts = count_differences(labels, None);
    let max_length = planes
        .iter()
        .flat_map(|plane| plane.physical_size(&plane.full_region()))
        .fold(0.0, f64::max);
    let max_pixels = if metadata.grid().is_some() {
        VOLUME_PIXELS
    } else {
        max_length.clamp(IMAGE_2D_PIXEL_RANGE[0], IMAGE_2D_PIXEL_RANGE[1])
    };
    let render_panel = |plane: &ViewPlane| {
        let view = SliceView::new(
            *plane,
            plane.find_max_count_slice(&counts).in_view,
            plane.full_region(),
            max_pixels / max_length,
        );
        let labels = view.sample_labels(labels);
        Ok(draw_labels(&view.render_background(Some(image), &labels)?, &labels, 0.35, label_color))
    };
    let preview = concat_horizontal(&planes.iter().map(render_panel).collect::<Result<Vec<_>>>()?);
    write_atomically(path, |file| {
        Ok(preview.write_with_encoder(PngEncoder::new(file)).map_err(std::io::Error::other)?)
    })
    .with_path(path)
}
