//! The transforms of a recipe, with the output size and memory estimate of each.

use std::ops::Range;

use super::{
    crop::Crop,
    intensity::IntensityOp,
    limits::check_resampled_size,
    memory_usage::MemoryUsage,
    nnunet_resample::{NnunetResample, SpacedSize},
    spacing::compute_spacing_grid,
};
use crate::{
    error::Result,
    geometry::{Affine, AxisOrder, Resampling, Vector},
};

/// One preprocessing step. A recipe crops at most once and resamples at most once.
#[derive(Clone, Debug, PartialEq)]
pub enum Transform {
    /// Makes the later transforms use the network's axis order. No voxels are moved.
    Orient,
    /// Resamples a volume to an orthogonal grid with this spacing in millimeters, as MONAI's
    /// `Spacing` does. `None` keeps the spacing of an axis.
    Spacing([Option<f64>; 3]),
    /// Resizes the rows and columns of a 2D image by this factor, with the outer edges aligned.
    Scale(f64),
    /// Resamples as nnU-Net does.
    Resize(NnunetResample),
    Crop(Crop),
    /// Applies an intensity operation to a range of channels.
    Intensity(Range<usize>, IntensityOp),
}

/// The geometry of the input image, in its stored axis order.
#[derive(Clone, Copy)]
pub struct InputGeometry {
    /// The voxel-to-world matrix of a volume, or `None` for a 2D image.
    pub to_world: Option<Affine>,
    /// The spacing as nnU-Net reads it.
    pub spacing: Vector,
    /// The axis order that transforms use before [`Transform::Orient`].
    pub initial_view: AxisOrder,
    /// The axis order after [`Transform::Orient`], in which the network sees the image.
    pub network_view: AxisOrder,
}

/// The properties of a transform's input that do not depend on its voxel values.
#[derive(Clone, Copy)]
pub struct TransformInput {
    pub channels: usize,
    /// The size in stored axis order.
    pub size: [usize; 3],
    /// The axis order that the transform's parameters refer to.
    pub view: AxisOrder,
}

/// A transform whose geometry is resolved for one input. Both the estimate and the actual
/// preprocessing use it, so they compute the same sizes.
pub enum TransformPlan<'a> {
    /// Selects this axis order for the later transforms.
    SetView(AxisOrder),
    Intensity(&'a Range<usize>, IntensityOp),
    Crop(&'a Crop),
    /// Trilinear resampling, which is computed lazily.
    Resample(Resampling),
    NnunetResample {
        resample: &'a NnunetResample,
        input: SpacedSize,
        output: SpacedSize,
    },
    /// The transform does not apply to this kind of image. Applying it fails with this message.
    Inapplicable(&'static str),
}

impl Transform {
    /// Resolves the transform for `input`. Fails if a resampled size is implausible.
    pub(super) fn plan(
        &self,
        input: TransformInput,
        geometry: &InputGeometry,
    ) -> Result<TransformPlan<'_>> {
        let TransformInput { channels, size, view } = input;
        let plan_resampling = |resampling: Resampling| {
            check_resampled_size(channels, size, resampling.size)
                .map(|()| TransformPlan::Resample(resampling))
        };
        match (self, geometry.to_world) {
            (Transform::Orient, _) => Ok(TransformPlan::SetView(geometry.network_view)),
            (Transform::Intensity(channels, op), _) => Ok(TransformPlan::Intensity(channels, *op)),
            (Transform::Crop(crop), _) => Ok(TransformPlan::Crop(crop)),
            (Transform::Resize(resample), _) => {
                let input = SpacedSize { size, spacing: geometry.spacing };
                let output = input.resample_to(view.inverse().permute(resample.target_spacing));
                check_resampled_size(channels, size, output.size)?;
                Ok(TransformPlan::NnunetResample { resample, input, output })
            }
            (Transform::Scale(scale), None) => plan_resampling(compute_scale_grid(size, *scale)),
            (Transform::Scale(_), Some(_)) => Ok(TransformPlan::Inapplicable(
                "the image is a volume, but `scale=` applies only to 2D images; use `spacing=`",
            )),
            (Transform::Spacing(targets), Some(to_world)) => {
                plan_resampling(compute_spacing_grid(size, &to_world, *targets, view))
            }
            (Transform::Spacing(_), None) => Ok(TransformPlan::Inapplicable(
                "the image is 2D and has no spacing, so `spacing=` does not apply; use `scale=`",
            )),
        }
    }
}

impl TransformPlan<'_> {
    /// Returns the output size. For a crop, which depends on the voxel values, it is an upper bound.
    pub fn max_output_size(&self, input: TransformInput) -> Result<[usize; 3]> {
        match self {
            TransformPlan::SetView(_)
            | TransformPlan::Intensity(..)
            | TransformPlan::Inapplicable(_) => Ok(input.size),
            TransformPlan::Crop(crop) => {
                crop.max_output_size(input.channels, input.size, input.view)
            }
            TransformPlan::Resample(resampling) => Ok(resampling.size),
            TransformPlan::NnunetResample { output, .. } => Ok(output.size),
        }
    }

    pub fn estimate_memory(&self, channels: usize, output_size: [usize; 3]) -> MemoryUsage {
        match self {
            TransformPlan::SetView(_)
            | TransformPlan::Intensity(..)
            | TransformPlan::Resample(_)
            | TransformPlan::Inapplicable(_) => MemoryUsage::default(),
            TransformPlan::Crop(crop) => {
                // The mask has one byte per voxel. Assembling it from blocks needs temporary copies.
                let mask_bytes =
                    usize::from(crop.needs_filled_mask) * output_size.iter().product::<usize>();
                MemoryUsage { retained_bytes: mask_bytes, peak_bytes: 3 * mask_bytes }
            }
            TransformPlan::NnunetResample { resample, input, output } => {
                resample.estimate_memory(channels, *input, *output)
            }
        }
    }
}

fn compute_scale_grid(source_size @ [depth, height, width]: [usize; 3], scale: f64) -> Resampling {
    let [height, width] = [height, width].map(|size| ((size as f64 * scale) as usize).max(1));
    let size = [depth, height, width];
    let steps = [0, 1, 2].map(|axis| source_size[axis] as f64 / size[axis] as f64);
    let to_source = Affine::diagonal(steps, steps.map(|step| (step - 1.0) / 2.0));
    Resampling { size, source_size, to_source }
}
