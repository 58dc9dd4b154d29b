//! The `Tiling` options: window size, overlap, blending, padding and flips.

use std::array;

use super::windows::{Blend, Preset};
use crate::{
    error::{Result, ensure},
    geometry::{AxisOrder, Padding, checked_product, pad_to_3d, unravel_index},
};

/// The maximum number of voxels in a window: 1,024³.
pub(crate) const MAX_WINDOW_VOXELS: usize = 1 << 30;

/// How an image is split into windows, and how their logits are blended. The results match MONAI's
/// sliding-window inference unless another [`Preset`] is set.
#[derive(Clone, Debug, PartialEq)]
pub struct Tiling {
    pub(crate) window: [usize; 3],
    pub(crate) overlap: f64,
    /// The stride along each axis, in voxels. If set, it overrides `overlap`.
    pub(crate) stride: Option<[usize; 3]>,
    pub(crate) blend: Blend,
    pub(crate) preset: Preset,
    pub(crate) padding: Padding,
    /// Whether test-time augmentation flips each axis.
    pub(crate) mirror: [bool; 3],
}

impl Tiling {
    /// Creates a tiling with a `window` of (height, width) or (depth, height, width), an overlap of
    /// 0.25 and Gaussian blending.
    pub fn new(window: &[usize]) -> Result<Tiling> {
        let voxel_count = checked_product(window.iter().copied(), MAX_WINDOW_VOXELS);
        ensure!(
            matches!(window.len(), 2 | 3) && voxel_count.is_some_and(|count| count > 0),
            Invalid,
            "the window size is invalid: expected two or three sizes above 0 and at most \
             {MAX_WINDOW_VOXELS} voxels, got {window:?}"
        );
        Ok(Tiling {
            window: pad_to_3d(window, 1),
            overlap: 0.25,
            blend: Blend::Gaussian,
            stride: None,
            preset: Preset::Monai,
            padding: Padding::Zero,
            mirror: [false; 3],
        })
    }

    /// Sets the fraction of a window that overlaps the next one: at least 0 and less than 1.
    pub fn overlap(self, overlap: f64) -> Result<Tiling> {
        ensure!(
            (0.0..1.0).contains(&overlap),
            Invalid,
            "the overlap must be a fraction of the window, at least 0 and less than 1; got {overlap}"
        );
        Ok(Tiling { overlap, ..self })
    }

    /// Sets how overlapping windows are weighted.
    pub fn blend(self, blend: Blend) -> Tiling {
        Tiling { blend, ..self }
    }

    /// Sets whether each window is also predicted flipped along every subset of its axes.
    pub fn mirror(self, mirror: bool) -> Tiling {
        Tiling { mirror: [mirror; 3], ..self }
    }

    /// Sets the framework whose window positions and Gaussian to use.
    /// `overlap` and `blend` are unchanged.
    pub fn preset(self, preset: Preset) -> Tiling {
        Tiling { preset, ..self }
    }

    /// Sets how the image is padded where it is smaller than the window.
    pub fn padding(self, padding: Padding) -> Tiling {
        Tiling { padding, ..self }
    }

    pub(crate) fn is_mirrored(&self) -> bool {
        self.mirror.contains(&true)
    }

    /// Returns this tiling with its per-axis options permuted by `order`.
    pub(crate) fn permuted(&self, order: AxisOrder) -> Tiling {
        Tiling {
            window: order.permute(self.window),
            stride: self.stride.map(|stride| order.permute(stride)),
            mirror: order.permute(self.mirror),
            ..*self
        }
    }

    /// Returns the maximum distance between consecutive windows along each axis, in voxels.
    pub(crate) fn compute_strides(&self) -> [f64; 3] {
        match self.stride {
            Some(strides) => strides.map(|stride| stride as f64),
            None => self.window.map(|size| self.preset.compute_stride(size, self.overlap)),
        }
    }

    /// Lists the axis orders in which each window is predicted: `order`, which is the network's
    /// view of the image, combined with every subset of the test-time augmentation flips.
    pub(crate) fn list_views(&self, order: AxisOrder) -> Vec<AxisOrder> {
        let may_flip = |axis: usize| self.mirror[axis] && self.window[axis] > 1;
        let flip_subsets = (0..8).map(|flips| unravel_index(flips, [2; 3]));
        let to_view = |flips: [usize; 3]| AxisOrder {
            flipped: array::from_fn(|axis| order.flipped[axis] != (flips[axis] == 1)),
            ..order
        };
        flip_subsets
            .filter(|flips| (0..3).all(|axis| flips[axis] == 0 || may_flip(axis)))
            .map(to_view)
            .collect()
    }
}
