//! Crops a source to the bounding box of its foreground.

use std::array;

use ndarray::{ArrayViewMut4, s};

use super::{limits::check_output_size, statistics::find_bounding_box};
use crate::{
    error::Result,
    geometry::{AxisOrder, CropBox},
    image::Source,
};

/// The voxels whose bounding box a crop keeps.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Foreground {
    /// Every voxel, so the image is not cropped
    All,
    /// Voxels that are greater than 0 in any channel, as in MONAI
    Positive,
    /// Voxels that are not 0 in any channel, as in nnU-Net
    Nonzero,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Crop {
    pub foreground: Foreground,
    /// The number of leading channels that determine the foreground.
    pub channels: usize,
    /// The voxels that are added on each side, in the axis order of the current view.
    pub margin: [usize; 3],
    /// Whether the margin is clipped at the border of the image.
    pub clamp_to_image: bool,
    /// The size is padded to a multiple of this, in the axis order of the current view.
    pub size_multiple: [usize; 3],
    /// Whether a later transform uses [`FilledMask`](super::VoxelSelection::FilledMask).
    pub needs_filled_mask: bool,
}

impl Crop {
    /// Returns the largest possible output size, which an image without background has.
    pub fn max_output_size(
        &self,
        channels: usize,
        input_size: [usize; 3],
        view: AxisOrder,
    ) -> Result<[usize; 3]> {
        let to_stored = view.inverse();
        let margin = if self.clamp_to_image { [0; 3] } else { to_stored.permute(self.margin) };
        let size_with_margin: [usize; 3] =
            array::from_fn(|axis| input_size[axis].saturating_add(margin[axis].saturating_mul(2)));
        // This check prevents an overflow when the size is rounded up.
        check_output_size(channels, input_size, size_with_margin)?;
        let size_multiple = to_stored.permute(self.size_multiple);
        let size =
            array::from_fn(|axis| size_with_margin[axis].next_multiple_of(size_multiple[axis]));
        check_output_size(channels, input_size, size)?;
        Ok(size)
    }

    /// Returns the box to keep, in stored axis order. An image without foreground is not cropped.
    pub fn find_box(&self, source: &dyn Source, view: AxisOrder) -> Result<CropBox> {
        let foreground_box = match self.foreground {
            Foreground::All => None,
            Foreground::Positive => find_bounding_box(source, self.channels, |value| value > 0.0)?,
            Foreground::Nonzero => {
                find_bounding_box(source, self.channels, |value| value.abs() > 0.0)?
            }
        };
        let size = source.size();
        let to_stored = view.inverse();
        let bounding_box = foreground_box.unwrap_or(size.map(|size| 0..size));
        Ok(array::from_fn(|axis| {
            let margin = to_stored.permute(self.margin)[axis] as isize;
            let mut range = bounding_box[axis].start as isize - margin
                ..bounding_box[axis].end as isize + margin;
            if self.clamp_to_image {
                range = range.start.max(0)..range.end.min(size[axis] as isize);
            }
            let len = range.len().next_multiple_of(to_stored.permute(self.size_multiple)[axis]);
            let leading_padding = (len - range.len() + usize::from(to_stored.flipped[axis])) / 2;
            range.start - leading_padding as isize..range.start + (len - leading_padding) as isize
        }))
    }
}

/// The `crop_box` of a source. Voxels outside the source are 0.
pub struct CroppedSource<'a> {
    pub source: Box<dyn Source + 'a>,
    pub crop_box: CropBox,
}

impl Source for CroppedSource<'_> {
    fn channels(&self) -> usize {
        self.source.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.crop_box.each_ref().map(ExactSizeIterator::len)
    }

    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let source_start: [isize; 3] =
            array::from_fn(|axis| self.crop_box[axis].start + start[axis] as isize);
        let [z, y, x] = array::from_fn(|axis| {
            let clamp_to_region = |position: isize| {
                (position - source_start[axis]).clamp(0, region.shape()[axis + 1] as isize)
            };
            clamp_to_region(0)..clamp_to_region(self.source.size()[axis] as isize)
        });
        let overlap_size = [z.len(), y.len(), x.len()];
        if overlap_size != region.shape()[1..] {
            region.fill(0.0);
        }
        if overlap_size.contains(&0) {
            return Ok(());
        }
        self.source.read(
            source_start.map(|position| position.max(0) as usize),
            region.slice_mut(s![.., z, y, x]),
        )
    }
}
