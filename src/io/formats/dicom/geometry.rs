//! Sorts the slices of a DICOM image and computes their grid.

use std::{array, path::Path};

use dicom_dictionary_std::tags::*;

use super::elements::DicomHeader;
use crate::{
    error::{Result, ensure, error},
    geometry::{Grid, LPS_SIGNS, LengthUnit, Spacing, Vector, cross, dot, length},
    io::ImageMetadata,
};

/// The maximum deviation of a slice from its expected position, as a fraction of the slice spacing.
const SLICE_POSITION_TOLERANCE: f64 = 0.1;

/// One frame of one file.
#[derive(Clone, Copy)]
pub struct DicomSlice<'a> {
    pub file_index: usize,
    pub frame_index: usize,
    pub dicom: &'a DicomHeader,
}

/// A slice and the position of its first pixel, in LPS millimeters.
#[derive(Clone, Copy)]
pub struct PositionedSlice<'a> {
    pub position: Vector,
    pub slice: DicomSlice<'a>,
}

impl DicomSlice<'_> {
    pub fn direction_cosines(&self) -> Option<[f64; 6]> {
        self.dicom.parse_numbers(IMAGE_ORIENTATION_PATIENT, self.frame_index)
    }

    /// Returns the unit vectors along a row, along a column and normal to the slice.
    pub fn compute_axes(&self) -> Option<[Vector; 3]> {
        let [a, b, c, d, e, f] = self.direction_cosines()?;
        let axes = [[a, b, c], [d, e, f], cross([a, b, c], [d, e, f])];
        Some(axes.map(|axis| axis.map(|part| part / length(axis))))
            .filter(|axes| axes[2][0].is_finite())
    }

    pub fn get_length(&self, tag: dicom_core::Tag) -> Option<f64> {
        self.dicom
            .parse_numbers(tag, self.frame_index)
            .map(|[value]| value)
            .filter(|value| *value != 0.0)
    }

    /// Returns the distances between adjacent rows and between adjacent columns.
    pub fn pixel_spacing(&self) -> Option<[f64; 2]> {
        let read_spacing = |tag| {
            self.dicom
                .parse_numbers(tag, self.frame_index)
                .filter(|spacing: &[f64; 2]| spacing[0] > 0.0 && spacing[1] > 0.0)
        };
        read_spacing(PIXEL_SPACING).or_else(|| read_spacing(IMAGER_PIXEL_SPACING))
    }

    /// Returns the position of the first pixel. A non-enhanced multi-frame file stores only the
    /// position of its first frame; the others follow from `offsets` or SpacingBetweenSlices.
    pub fn compute_position(&self, offsets: Option<&[f64]>) -> Option<Vector> {
        let position = self.dicom.parse_numbers(IMAGE_POSITION_PATIENT, self.frame_index)?;
        if self.dicom.is_enhanced() || self.frame_index == 0 {
            return Some(position);
        }
        let listed_offset =
            offsets.and_then(|offsets| Some(offsets.get(self.frame_index)? - offsets[0]));
        let offset = listed_offset
            .or_else(|| Some(self.get_length(SPACING_BETWEEN_SLICES)? * self.frame_index as f64))?;
        self.compute_axes()
            .map(|[_, _, normal]| array::from_fn(|n| position[n] + offset * normal[n]))
    }

    fn display_name(&self) -> String {
        match self.dicom.frame_count() {
            1 => self.dicom.path.file_name().unwrap_or_default().to_string_lossy().into(),
            _ => format!("frame {}", self.frame_index + 1),
        }
    }
}

/// Whether two sets of direction cosines are equal up to rounding.
pub fn are_parallel(a: [f64; 6], b: [f64; 6]) -> bool {
    a.into_iter().zip(b).all(|(a, b)| (a - b).abs() < 2e-3)
}

/// `slices` must be sorted along their normal.
pub fn is_evenly_spaced(slices: &[PositionedSlice]) -> bool {
    slices.len() > 1 && compute_slice_step(slices).is_ok()
}

fn compute_displacement(from: Vector, to: Vector) -> Vector {
    array::from_fn(|axis| to[axis] - from[axis])
}

/// Returns the vector between adjacent slices. With gantry tilt, it differs from their normal.
fn compute_slice_step(slices: &[PositionedSlice]) -> Result<Vector> {
    let gap =
        |pair: &[PositionedSlice]| length(compute_displacement(pair[0].position, pair[1].position));
    if let Some(pair) = slices.windows(2).find(|pair| gap(pair) < 1e-3) {
        return Err(error!(
            Invalid,
            "{} and {} are at the same position, and no attribute distinguishes their stacks; \
             remove one, or put each stack in a separate directory",
            pair[0].slice.display_name(),
            pair[1].slice.display_name()
        ));
    }
    let first = slices[0].position;
    let last_index = slices.len() - 1;
    let step = compute_displacement(first, slices[last_index].position)
        .map(|part| part / last_index as f64);
    let is_on_grid = |(index, slice): (usize, &PositionedSlice)| {
        let expected = array::from_fn(|axis| first[axis] + index as f64 * step[axis]);
        length(compute_displacement(expected, slice.position))
            <= SLICE_POSITION_TOLERANCE * length(step)
    };
    if slices.iter().enumerate().all(is_on_grid) {
        return Ok(step);
    }
    let mut pairs: Vec<_> = slices.windows(2).collect();
    pairs.sort_by(|a, b| gap(a).total_cmp(&gap(b)));
    let (closest, farthest) = (pairs[0], pairs[last_index - 1]);
    let median_gap = gap(pairs[(last_index - 1) / 2]);
    let outlier =
        if gap(farthest) - median_gap >= median_gap - gap(closest) { farthest } else { closest };
    let [actual, expected] = [gap(outlier), median_gap].map(|mm| (mm * 1e3).round() / 1e3);
    Err(error!(
        Invalid,
        "the slices are unevenly spaced: there is a gap of {actual} mm between {} and {}, but \
         the median gap is {expected} mm; add any missing slices, or resample the series",
        outlier[0].slice.display_name(),
        outlier[1].slice.display_name()
    ))
}

/// Sorts `slices` along their normal and returns their geometry. Frames without a position keep
/// their stored order.
pub fn sort_slices_and_build_grid(
    path: &Path,
    slices: &mut Vec<DicomSlice>,
    [height, width]: [usize; 2],
) -> Result<ImageMetadata> {
    let first = slices[0];
    let pixel_spacing = first.pixel_spacing();
    let offsets = first.dicom.parse_decimals(GRID_FRAME_OFFSET_VECTOR, 0);
    let slice_spacing = first.get_length(SPACING_BETWEEN_SLICES).map(f64::abs);
    let positioned: Option<Vec<_>> = slices
        .iter()
        .map(|&slice| {
            Some(PositionedSlice { position: slice.compute_position(offsets.as_deref())?, slice })
        })
        .collect();
    let (Some(mut positioned), Some([x, y, normal]), Some([dy, dx])) =
        (positioned, first.compute_axes(), pixel_spacing)
    else {
        ensure!(
            slices.iter().all(|slice| slice.file_index == first.file_index),
            Unsupported,
            "the slices have no position, orientation or pixel spacing; convert the series to NIfTI"
        );
        let thickness = slice_spacing.or(first.get_length(SLICE_THICKNESS).map(f64::abs));
        let spacing = pixel_spacing.zip(thickness.or((slices.len() == 1).then_some(1.0)));
        return ImageMetadata::new_stack(
            path,
            [slices.len(), height, width],
            spacing.map(|([dy, dx], dz)| Spacing {
                lengths: [dz, dy, dx],
                unit: LengthUnit::Millimeter,
            }),
        );
    };
    let matches_first = |slice: &&DicomSlice| {
        slice
            .direction_cosines()
            .zip(first.direction_cosines())
            .is_some_and(|(a, b)| are_parallel(a, b))
            && slice
                .pixel_spacing()
                .is_some_and(|[a, b]| (a / dy - 1.0).abs() + (b / dx - 1.0).abs() < 1e-3)
    };
    if let Some(mismatched) = slices.iter().find(|slice| !matches_first(slice)) {
        let (a, b) = (first.display_name(), mismatched.display_name());
        return Err(error!(
            Invalid,
            "{a} and {b} differ in orientation or pixel spacing; save each stack as a separate \
             series or file"
        ));
    }
    positioned.sort_by(|a, b| dot(a.position, normal).total_cmp(&dot(b.position, normal)));
    let step = if positioned.len() > 1 {
        compute_slice_step(&positioned)?
    } else {
        normal.map(|part| part * slice_spacing.unwrap_or(1.0))
    };
    let steps = [step, y.map(|part| part * dy), x.map(|part| part * dx)];
    let grid = Grid::from_signed_axes(
        LPS_SIGNS,
        [positioned.len(), height, width],
        steps,
        positioned[0].position,
    )?;
    *slices = positioned.into_iter().map(|entry| entry.slice).collect();
    Ok(ImageMetadata::new_volume(path, grid, false))
}
