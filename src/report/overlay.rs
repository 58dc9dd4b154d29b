//! Draws labels over a slice of an image.

use std::{array, ops::Range};

use image::{Rgb, RgbImage, imageops};
use ndarray::{Array2, Array3, Array4, ArrayView3, Axis};
use rayon::prelude::*;

use crate::{
    error::Result,
    geometry::AxisOrder,
    image::{LabelMap, Source, with_labels},
    io::{Color, ImageMetadata},
};

/// A slicing direction through an image.
#[derive(Clone, Copy)]
pub struct ViewPlane {
    /// The anatomical name of the plane, or empty if the image has no anatomical planes.
    pub name: &'static str,
    /// The axis order that gives (slice, row from the top, column from the left).
    order: AxisOrder,
    /// The image size in that axis order.
    pub size: [usize; 3],
    spacing: [f64; 3],
}

/// The index of one slice, in the plane's axis order and in the file's.
#[derive(Clone, Copy)]
pub struct SliceIndex {
    pub in_view: usize,
    pub in_file: usize,
}

impl ViewPlane {
    /// Returns a volume's three anatomical planes in radiological orientation, or the single plane
    /// of a 2D image or a one-slice volume.
    pub fn list_planes(metadata: &ImageMetadata) -> Vec<ViewPlane> {
        let spacing = metadata.spacing_mm().unwrap_or([1.0; 3]);
        let create_plane = |name, order: AxisOrder| ViewPlane {
            name,
            order,
            size: order.permute(metadata.size),
            spacing: order.permute(spacing),
        };
        let create_anatomical_plane = |(name, axes): (_, &str)| {
            Some(create_plane(name, metadata.grid()?.closest_order(axes.parse().ok()?)))
        };
        let anatomical_planes = [("axial", "SPL"), ("coronal", "AIL"), ("sagittal", "RIP")]
            .into_iter()
            .filter_map(create_anatomical_plane);
        let planes: Vec<_> =
            anatomical_planes.filter(|plane| plane.size[1] > 1 && plane.size[2] > 1).collect();
        if planes.is_empty() { vec![create_plane("", AxisOrder::IDENTITY)] } else { planes }
    }

    pub fn full_region(&self) -> [Range<usize>; 2] {
        [0..self.size[1], 0..self.size[2]]
    }

    /// Returns the height and width of `region`, in millimeters or pixels.
    pub fn physical_size(&self, region: &[Range<usize>; 2]) -> [f64; 2] {
        array::from_fn(|n| region[n].len() as f64 * self.spacing[n + 1])
    }

    /// Converts a (slice, row, column) position in this plane's axis order to the file's order.
    fn to_file_index(self, position: [usize; 3]) -> [usize; 3] {
        let unflipped = array::from_fn(|n| {
            if self.order.flipped[n] { self.size[n] - 1 - position[n] } else { position[n] }
        });
        self.order.inverse().permute(unflipped)
    }

    /// Returns the slice with the highest count, or the middle one of those that tie. `counts` has
    /// one count per index along each of the file's axes.
    pub fn find_max_count_slice(&self, counts: &[Vec<u64>; 3]) -> SliceIndex {
        let counts = &counts[self.order.axes[0]];
        let max_count = counts.iter().max();
        let ties: Vec<usize> =
            (0..counts.len()).filter(|&index| counts.get(index) == max_count).collect();
        let in_file = ties[ties.len() / 2];
        let in_view = if self.order.flipped[0] { counts.len() - 1 - in_file } else { in_file };
        SliceIndex { in_view, in_file }
    }

    pub fn view<'a, T>(&self, array: ArrayView3<'a, T>) -> ArrayView3<'a, T> {
        self.order.view(array.insert_axis(Axis(0))).remove_axis(Axis(0))
    }
}

/// Counts, for each index along each of the file's axes, the voxels in which two maps of the same
/// size differ. Without `second`, counts the foreground voxels of `first`.
pub fn count_differences(first: &LabelMap, second: Option<&LabelMap>) -> [Vec<u64>; 3] {
    fn count<A, B>(first: &Array3<A>, second: Option<&Array3<B>>) -> [Vec<u64>; 3]
    where
        A: Copy + Into<u16> + Sync,
        B: Copy + Into<u16> + Default + Sync,
    {
        let (depth, height, width) = first.dim();
        let first = first.as_slice().unwrap_or_default();
        let second = second.and_then(|array| array.as_slice());
        let zeros = || [depth, height, width].map(|length| vec![0; length]);
        let background = vec![B::default(); width];
        let add_row = |[mut planes, mut rows, mut columns]: [Vec<u64>; 3],
                       (index, row): (usize, &[A])| {
            let other_row = second.map_or(&background[..], |labels| &labels[index * width..]);
            let differences = || row.iter().zip(other_row).map(|(&a, &b)| a.into() != b.into());
            if differences().fold(false, |any, differs| any | differs) {
                let mut sum = 0;
                for (count, differs) in columns.iter_mut().zip(differences()) {
                    *count += u64::from(differs);
                    sum += u64::from(differs);
                }
                planes[index / height] += sum;
                rows[index % height] += sum;
            }
            [planes, rows, columns]
        };
        let partial_counts =
            first.par_chunks(width).enumerate().with_min_len(1024).fold(zeros, add_row);
        partial_counts.reduce(zeros, |a, b| {
            array::from_fn(|n| a[n].iter().zip(&b[n]).map(|(a, b)| a + b).collect())
        })
    }
    with_labels!(&*first.to_contiguous(), a => match second.map(LabelMap::to_contiguous) {
        Some(second) => with_labels!(&*second, b => count(a, Some(b))),
        None => count::<_, u8>(a, None),
    })
}

/// A region of one slice, resampled to square pixels by nearest neighbor.
pub struct SliceView {
    plane: ViewPlane,
    slice_index: usize,
    /// The slice row of each pixel row, and the slice column of each pixel column.
    source_indices: [Vec<usize>; 2],
}

/// Returns the quantiles of the finite `values` at `fraction` and at 1 − `fraction`.
fn compute_quantile_range(mut values: Vec<f32>, fraction: f64) -> Option<[f32; 2]> {
    values.retain(|value| value.is_finite());
    let last = values.len().checked_sub(1)?;
    let skipped = (fraction * last as f64) as usize;
    Some(
        [skipped, last - skipped]
            .map(|rank| *values.select_nth_unstable_by(rank, f32::total_cmp).1),
    )
}

impl SliceView {
    /// `scale` is the number of pixels per millimeter, or per source pixel if there is no spacing.
    pub fn new(
        plane: ViewPlane,
        slice_index: usize,
        region: [Range<usize>; 2],
        scale: f64,
    ) -> SliceView {
        let source_indices = array::from_fn(|axis| {
            let pixel_count =
                (plane.physical_size(&region)[axis] * scale).round().max(1.0) as usize;
            let range = &region[axis];
            (0..pixel_count)
                .map(|pixel| range.start + (2 * pixel + 1) * range.len() / (2 * pixel_count))
                .collect()
        });
        SliceView { plane, slice_index, source_indices }
    }

    pub fn sample_labels(&self, map: &LabelMap) -> Array2<u16> {
        let [rows, columns] = &self.source_indices;
        with_labels!(map, array => {
            let slice = self.plane.view(array.view()).index_axis_move(Axis(0), self.slice_index);
            Array2::from_shape_fn((rows.len(), columns.len()), |(y, x)| usize::from(slice[(rows[y], columns[x])]) as u16)
        })
    }

    /// Returns the image values at the pixels, with axes (channel, row, column).
    fn sample_image(&self, image: &dyn Source) -> Result<Array3<f32>> {
        let [rows, columns] = &self.source_indices;
        let ViewPlane { order, size, .. } = self.plane;
        let [depth, height, width] = order.inverse().permute([1, 1, size[2]]);
        let mut line = Array4::zeros((image.channels(), depth, height, width));
        let mut values = Array3::zeros((image.channels(), rows.len(), columns.len()));
        for (y, &row) in rows.iter().enumerate() {
            let first_column = if order.flipped[2] { size[2] - 1 } else { 0 };
            image.read(
                self.plane.to_file_index([self.slice_index, row, first_column]),
                line.view_mut(),
            )?;
            let line = order.view(line.view());
            for ((channel, x), value) in values.index_axis_mut(Axis(1), y).indexed_iter_mut() {
                *value = line[(channel, 0, 0, columns[x])];
            }
        }
        Ok(values)
    }

    /// Renders a 2D color image as RGB, and any other image's first channel as grayscale. The
    /// grayscale range is fitted to the labeled pixels, so that soft tissue stays visible next to
    /// air and bone. Without an image, returns a uniform dark gray.
    pub fn render_background(
        &self,
        image: Option<&dyn Source>,
        labels: &Array2<u16>,
    ) -> Result<RgbImage> {
        let (height, width) = (labels.nrows() as u32, labels.ncols() as u32);
        let Some(image) = image else {
            return Ok(RgbImage::from_pixel(width, height, Rgb([24; 3])));
        };
        let values = self.sample_image(image)?;
        let is_color = self.plane.name.is_empty() && image.channels() >= 3;
        let channels = if is_color { [0, 1, 2] } else { [0; 3] };
        let displayed_values = values.slice_axis(Axis(0), (..=channels[2]).into());
        let [mut low, mut high] =
            compute_quantile_range(displayed_values.iter().copied().collect(), 0.002)
                .unwrap_or([0.0, 1.0]);
        let labeled_values = displayed_values
            .iter()
            .zip(labels)
            .filter(|(_, label)| **label > 0)
            .map(|(value, _)| *value);
        if is_color {
            low = low.min(0.0);
        } else if let Some([labeled_low, labeled_high]) =
            compute_quantile_range(labeled_values.collect(), 0.05)
        {
            let margin = ((labeled_high - labeled_low) / 2.0).max((high - low) / 8.0);
            (low, high) = (low.max(labeled_low - margin), high.min(labeled_high + margin));
        }
        let level = |channel, x, y| {
            ((values[(channel, y as usize, x as usize)] - low) / (high - low) * 255.0) as u8
        };
        Ok(RgbImage::from_fn(width, height, |x, y| {
            Rgb(channels.map(|channel| level(channel, x, y)))
        }))
    }
}

/// Returns `background` with each labeled region filled at `opacity` and outlined opaquely.
pub fn draw_labels(
    background: &RgbImage,
    labels: &Array2<u16>,
    opacity: f32,
    get_color: impl Fn(u16) -> Color,
) -> RgbImage {
    let mut output = background.clone();
    let mut color_label = 0;
    let mut color = [0; 3];
    for ((y, x), &label) in labels.indexed_iter().filter(|(_, label)| **label > 0) {
        if color_label != label {
            color_label = label;
            color = get_color(label);
        }
        let neighbors = [(y.wrapping_sub(1), x), (y + 1, x), (y, x.wrapping_sub(1)), (y, x + 1)];
        let is_edge = (neighbors.into_iter())
            .any(|position| labels.get(position).is_some_and(|neighbor| *neighbor != label));
        let alpha = if is_edge { 1.0 } else { opacity };
        for (level, color_level) in output.get_pixel_mut(x as u32, y as u32).0.iter_mut().zip(color)
        {
            *level = (f32::from(*level) * (1.0 - alpha) + f32::from(color_level) * alpha) as u8;
        }
    }
    output
}

/// Places `panels` from left to right, vertically centered on a black background.
pub fn concat_horizontal(panels: &[RgbImage]) -> RgbImage {
    const GAP_PIXELS: u32 = 4;
    let height = panels.iter().map(RgbImage::height).max().unwrap_or(1);
    let width = panels.iter().map(|panel| panel.width() + GAP_PIXELS).sum::<u32>() - GAP_PIXELS;
    let mut output = RgbImage::new(width, height);
    let mut left = 0;
    for panel in panels {
        imageops::replace(&mut output, panel, left.into(), ((height - panel.height()) / 2).into());
        left += panel.width() + GAP_PIXELS;
    }
    output
}
