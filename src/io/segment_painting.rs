//! Paints the segments of a segmentation file onto the grid of its image.

use std::collections::HashMap;

use ndarray::{Array3, Array4};

use super::ImageMetadata;
use crate::{
    error::{Result, ensure, error},
    geometry::{Affine, Grid, box_corners, length},
    image::{ClassSets, LabelMap, Source, voxel_buffer::try_allocate_zeros},
};

/// The maximum distance, in voxels, between a segment's voxel and the reference grid.
const GRID_TOLERANCE: f64 = 0.05;

/// Returns the mapping from the voxel indices of `grid` to those of `reference`, if all voxels of
/// `grid` are on the lattice of `reference`. Only `checked_axes` must have the same spacing.
fn find_index_mapping(grid: &Grid, reference: &Grid, checked_axes: &[usize]) -> Option<Affine> {
    let mapping =
        reference.to_millimeters().to_world().inverse().compose(grid.to_millimeters().to_world());
    let has_unit_step = |&axis: &usize| (length(mapping.column(axis)) - 1.0).abs() < GRID_TOLERANCE;
    let is_on_lattice = |corner: [usize; 3]| {
        let position = mapping.apply(corner.map(|index| index as f64));
        position.iter().all(|index| (index - index.round()).abs() <= GRID_TOLERANCE)
    };
    let is_axis_aligned =
        |&axis: &usize| mapping.column(axis).iter().any(|step| step.abs() > 0.999);
    let is_aligned = checked_axes.iter().all(|axis| has_unit_step(axis) && is_axis_aligned(axis));
    (is_aligned && box_corners([0; 3], grid.size()).into_iter().all(is_on_lattice))
        .then_some(mapping)
}

/// Paints the segments of `source`, which `metadata` describes, onto the grid of `reference`.
/// `labels` is the result of [`match_classes`](super::segments::SegmentTable::match_classes).
pub fn paint_segments(
    source: &dyn Source,
    metadata: &ImageMetadata,
    reference: &ImageMetadata,
    labels: &HashMap<(usize, u16), u16>,
) -> Result<(LabelMap, ClassSets)> {
    let table = metadata.segments.as_ref().expect("the file has segments");
    let mismatch_error = || metadata.grid_mismatch_error(reference, "labels");
    let reference_grid =
        reference.grid().filter(|_| reference.has_orientation).ok_or_else(mismatch_error)?;
    let values = try_allocate_zeros::<u16>(reference.size.iter().product())?;
    let mut codes =
        Array3::from_shape_vec(reference.size, values).expect("there is a value per voxel");
    let mut class_sets = ClassSets::new(labels.values().max().map_or(0, |&label| label.into()));
    let [depth, height, width] = source.size();
    let mut slice = Array4::zeros((source.channels(), 1, height, width));
    for z in 0..depth {
        let plane = table.planes.get(z);
        let grid = plane.map(|plane| &plane.grid).or(metadata.grid()).ok_or_else(mismatch_error)?;
        let checks_depth = if plane.is_some() { table.has_plane_spacing } else { depth > 1 };
        let mapping =
            find_index_mapping(grid, reference_grid, &[0, 1, 2][usize::from(!checks_depth)..]);
        let mapping = mapping.ok_or_else(mismatch_error)?;
        source.read([z, 0, 0], slice.view_mut())?;
        for ((layer, _, y, x), &stored) in slice.indexed_iter().filter(|(_, value)| **value != 0.0)
        {
            let value = plane.and_then(|plane| plane.segment).unwrap_or(stored as u16);
            ensure!(
                plane.is_none_or(|plane| plane.segment.is_none()) || stored == 1.0,
                Unsupported,
                "the file is a fractional SEG with values between 0 and 1; save it as a binary SEG"
            );
            let position = [if plane.is_some() { 0 } else { z }, y, x].map(|index| index as f64);
            let target = mapping.apply(position).map(|index| index.round() as isize as usize);
            let code = codes.get_mut(target).ok_or_else(|| {
                error!(
                    Invalid,
                    "the file has labeled voxels outside the grid of {}; resample it to that grid",
                    reference.path.display()
                )
            })?;
            *code = class_sets
                .add_class(*code, labels.get(&(layer, value)).copied().unwrap_or(value))?;
        }
    }
    Ok((LabelMap::U16(codes), class_sets))
}
