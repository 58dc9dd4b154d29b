//! Maps the voxels of an input file to positions in the preprocessed image.

use std::{array, ops::Range};

use super::{Interpolation, Resampling, Tap};

/// The range that a crop keeps of each axis. It may extend beyond the image.
pub type CropBox = [Range<isize>; 3];

/// How the taps are computed. Along each axis of the file, their indices are monotonic.
pub enum MappingKind {
    /// Each axis has independent, precomputed taps.
    Separable([Vec<Tap>; 3]),
    /// A shear makes the axes depend on each other, so the taps are computed per voxel.
    Sheared { resampling: Resampling, interpolations: [Interpolation; 3], crop_box: CropBox },
}

pub struct InverseMapping {
    /// The first voxel of the box of the file that the network saw. All else is background.
    pub start: [usize; 3],
    pub kind: MappingKind,
}

/// Converts `tap` to indices relative to `crop_range`. Positions outside the range get weight 0.
#[inline(always)]
fn crop_tap(mut tap: Tap, crop_range: &Range<isize>) -> Tap {
    for side in 0..2 {
        let index = tap.index[side] as isize;
        tap.index[side] =
            (index.clamp(crop_range.start, crop_range.end - 1) - crop_range.start) as usize;
        tap.weight[side] *= f32::from(crop_range.contains(&index));
    }
    tap
}

impl InverseMapping {
    /// `resampling` maps the box at `start` to the resampled grid, of which the network saw
    /// `crop_box`, or everything if that is `None`.
    pub fn new(
        mut start: [usize; 3],
        resampling: Resampling,
        interpolations: [Interpolation; 3],
        crop_box: Option<CropBox>,
    ) -> InverseMapping {
        let crop_box = crop_box.unwrap_or(resampling.source_size.map(|size| 0..size as isize));
        let Some(mut axis_taps) = resampling.separable_taps(interpolations) else {
            return InverseMapping {
                start,
                kind: MappingKind::Sheared { resampling, interpolations, crop_box },
            };
        };
        for (axis, taps) in axis_taps.iter_mut().enumerate() {
            taps.iter_mut().for_each(|tap| *tap = crop_tap(*tap, &crop_box[axis]));
            start[axis] += taps.iter().position(|tap| !tap.is_zero()).unwrap_or(0);
            taps.retain(|tap| !tap.is_zero());
        }
        InverseMapping { start, kind: MappingKind::Separable(axis_taps) }
    }

    /// Returns the size of the box of the file that the network saw.
    pub fn size(&self) -> [usize; 3] {
        match &self.kind {
            MappingKind::Separable(taps) => taps.each_ref().map(Vec::len),
            MappingKind::Sheared { resampling, .. } => resampling.size,
        }
    }

    /// Returns the tap into the preprocessed image along each axis, for a `position` in the box.
    #[inline(always)]
    pub fn taps_at(&self, position: [usize; 3]) -> [Tap; 3] {
        match &self.kind {
            MappingKind::Separable(taps) => array::from_fn(|axis| taps[axis][position[axis]]),
            MappingKind::Sheared { resampling, interpolations, crop_box } => {
                let taps = resampling.taps_at(position, *interpolations);
                array::from_fn(|axis| crop_tap(taps[axis], &crop_box[axis]))
            }
        }
    }
}

impl From<[Vec<Tap>; 3]> for InverseMapping {
    fn from(taps: [Vec<Tap>; 3]) -> InverseMapping {
        InverseMapping { start: [0; 3], kind: MappingKind::Separable(taps) }
    }
}
