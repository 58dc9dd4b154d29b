//! Distances between the surfaces of two label maps.

mod areas;
mod distance_transform;
mod kd_tree;
mod points;
#[cfg(test)]
mod tests;

use std::{array, sync::atomic::AtomicUsize};

use rayon::prelude::*;

use self::points::{BYTES_PER_POINT, MAX_IMAGE_SIZE, PointChunks, SurfacePoint};
pub use self::points::{SurfaceElement, SurfaceExtractor};
use crate::{
    error::{Result, ensure, join_display},
    image::{LabelMap, with_labels},
};

/// The surface metrics of one class. Distances are infinite if the class is in only one map, and
/// NaN if it is in neither.
#[derive(Clone, Copy, Debug)]
pub struct SurfaceDistances {
    pub hausdorff: f64,
    pub hausdorff_95: f64,
    pub mean: f64,
    /// The fraction of both surfaces that is within the tolerance of the other.
    pub surface_dice: f64,
}

impl SurfaceDistances {
    pub const UNDEFINED: SurfaceDistances = SurfaceDistances {
        hausdorff: f64::NAN,
        hausdorff_95: f64::NAN,
        mean: f64::NAN,
        surface_dice: f64::NAN,
    };
    const INFINITE: SurfaceDistances = SurfaceDistances {
        hausdorff: f64::INFINITY,
        hausdorff_95: f64::INFINITY,
        mean: f64::INFINITY,
        surface_dice: 0.0,
    };
}

/// Returns the squared distance from each point of `from` to the nearest point of `to`, using the
/// algorithm with the lower estimated cost. Both algorithms are exact.
fn compute_squared_distances(
    from: &[SurfacePoint],
    to: &[SurfacePoint],
    spacing: [f64; 3],
) -> Result<Vec<f64>> {
    let count_groups = |axis_count: usize| {
        from.chunk_by(|a, b| a.coordinates()[..axis_count] == b.coordinates()[..axis_count]).count()
    };
    let [low, high] = kd_tree::compute_bounding_box(to.iter().map(|point| point.coordinates()));
    let [_, height, width] = array::from_fn(|n| (high[n] - low[n] + 1) as usize);
    // Costs are in lower-envelope steps. The k-d tree's factors were measured on organs and on
    // scattered voxels.
    let transform_cost =
        count_groups(1) * to.len().min(height * width) + count_groups(2) * to.len().min(width);
    match transform_cost < 10 * to.len() + 50 * from.len() {
        true => distance_transform::compute_squared_distances(from, to, spacing),
        false => kd_tree::compute_squared_distances(from, to, spacing),
    }
}

/// Statistics of the distances from one surface to the other.
struct DirectedDistances {
    max: f64,
    percentile_95: f64,
    /// The surface area or, for voxel elements, the number of voxels.
    area: f64,
    area_within_tolerance: f64,
    /// The sum of the distances, each weighted by its element's area.
    weighted_sum: f64,
}

impl DirectedDistances {
    /// Computes in f32 and interpolates the percentile linearly, as MONAI does.
    fn from_voxels(squared: Vec<f64>, tolerance: f64) -> DirectedDistances {
        let mut distances: Vec<f32> =
            squared.into_iter().map(|squared| squared.sqrt() as f32).collect();
        let area = distances.len() as f64;
        let weighted_sum = distances.iter().copied().map(f64::from).sum();
        let area_within_tolerance =
            distances.iter().filter(|&&distance| distance <= tolerance as f32).count() as f64;
        let rank = 0.95 * (distances.len() - 1) as f32;
        let (_, &mut below, above) =
            distances.select_nth_unstable_by(rank as usize, f32::total_cmp);
        let next = above.iter().copied().reduce(f32::min).unwrap_or(below);
        let percentile_95 = f64::from(below + rank.fract() * (next - below));
        let max = above.iter().copied().fold(below, f32::max).into();
        DirectedDistances { max, percentile_95, area, area_within_tolerance, weighted_sum }
    }

    /// The percentile is the smallest distance at which the cumulative area reaches 95%, as in
    /// DeepMind's surface-distance.
    fn from_corners(
        squared: Vec<f64>,
        areas: impl Iterator<Item = f64>,
        tolerance: f64,
    ) -> DirectedDistances {
        let mut elements: Vec<(f64, f64)> = squared.into_iter().map(f64::sqrt).zip(areas).collect();
        let integrate = |term: &dyn Fn(f64) -> f64| {
            elements.iter().map(|&(distance, area)| term(distance) * area).sum()
        };
        let total_area = integrate(&|_| 1.0);
        let weighted_sum = integrate(&|distance| distance);
        let area_within_tolerance = integrate(&|distance| f64::from(distance <= tolerance));
        elements.par_sort_unstable_by_key(|(distance, area)| (distance.to_bits(), area.to_bits()));
        let max = elements[elements.len() - 1].0;
        let mut cumulative_area = 0.0;
        let percentile_element = elements.iter().find(|(_, area)| {
            cumulative_area += area;
            cumulative_area / total_area >= 0.95
        });
        DirectedDistances {
            max,
            percentile_95: percentile_element.map_or(max, |&(distance, _)| distance),
            area: total_area,
            area_within_tolerance,
            weighted_sum,
        }
    }
}

/// Returns the surface metrics of each class of `extractor`, given one NSD tolerance per class.
/// Both maps must have the same size, and be contiguous when permuted by `axes`. `spacing` is in
/// that permuted order.
pub fn compute_surface_distances(
    maps: [&LabelMap; 2],
    axes: [usize; 3],
    extractor: &SurfaceExtractor,
    spacing: [f64; 3],
    tolerances: &[f64],
) -> Result<Vec<SurfaceDistances>> {
    let size = axes.map(|axis| maps[0].size()[axis]);
    ensure!(
        size.iter().zip(MAX_IMAGE_SIZE).all(|(length, max_length)| *length <= max_length),
        LimitExceeded,
        "the image size {} exceeds the limit of {} for surface distances; remove hd, hd95, assd \
         and nsd from `metrics=`",
        join_display(size.iter().rev(), "×"),
        join_display(MAX_IMAGE_SIZE.iter().rev(), "×")
    );
    let point_count = AtomicUsize::new(0);
    let extract = |map: &LabelMap| with_labels!(map, array => extractor.extract(array.view().permuted_axes(axes), &point_count));
    let (predicted, ground_truth) = rayon::join(|| extract(maps[0]), || extract(maps[1]));
    extractor
        .scratch_limit
        .check(point_count.into_inner() * BYTES_PER_POINT, "surface distances")?;
    let areas =
        (extractor.element == SurfaceElement::Corner).then(|| areas::compute_area_table(spacing));

    let measure_class =
        |((predicted, ground_truth), &tolerance): ((PointChunks, PointChunks), &f64)| {
            let [predicted, ground_truth] = [predicted, ground_truth].map(|chunks| chunks.concat());
            match (predicted.is_empty(), ground_truth.is_empty()) {
                (true, true) => return Ok(SurfaceDistances::UNDEFINED),
                (false, false) => {}
                _ => return Ok(SurfaceDistances::INFINITE),
            }
            let measure_directed = |from: &[SurfacePoint], to| {
                compute_squared_distances(from, to, spacing).map(|squared| match &areas {
                    None => DirectedDistances::from_voxels(squared, tolerance),
                    Some(areas) => {
                        let point_areas =
                            from.iter().map(|point| areas[usize::from(point.neighbor_mask())]);
                        DirectedDistances::from_corners(squared, point_areas, tolerance)
                    }
                })
            };
            let (a, b) = rayon::join(
                || measure_directed(&predicted, &ground_truth),
                || measure_directed(&ground_truth, &predicted),
            );
            let (a, b) = (a?, b?);
            Ok(SurfaceDistances {
                hausdorff: a.max.max(b.max),
                hausdorff_95: a.percentile_95.max(b.percentile_95),
                mean: match extractor.element {
                    SurfaceElement::Voxel => (a.weighted_sum + b.weighted_sum) / (a.area + b.area),
                    SurfaceElement::Corner => {
                        (a.weighted_sum / a.area + b.weighted_sum / b.area) / 2.0
                    }
                },
                surface_dice: (a.area_within_tolerance + b.area_within_tolerance)
                    / (a.area + b.area),
            })
        };
    predicted.into_par_iter().zip(ground_truth).zip(tolerances).map(measure_class).collect()
}
