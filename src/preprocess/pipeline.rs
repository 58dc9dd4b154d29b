//! Applies transforms to an image, and derives the inverse mapping for its labels.

use std::{array, sync::Arc};

use ndarray::Array3;

use super::{
    affine_resample::AffineResampleSource,
    crop::{Crop, CroppedSource},
    intensity::apply_intensity_op,
    limits::check_output_size,
    separable_resample::resample_separable,
    statistics::compute_nonzero_mask,
    transform::{InputGeometry, Transform, TransformInput, TransformPlan},
};
use crate::{
    error::{Result, error},
    geometry::{
        Affine, AxisOrder, CropBox, Interpolation, InverseMapping, LINEAR, MappingKind, Resampling,
        Tap,
    },
    image::{MappedSource, Source, fill_holes},
    system::memory::ScratchLimit,
};

/// The input of the network, still in the file's axis order.
pub struct PreprocessedImage<'a> {
    pub source: Box<dyn Source + 'a>,
    pub inverse_mapping: InverseMapping,
}

/// Applies `transforms` in order. If `inverts_with_nearest`, the inverse mapping of `Spacing` and
/// `Scale` uses nearest-neighbor interpolation instead of linear interpolation.
pub fn preprocess<'a>(
    transforms: &[Transform],
    image: &'a dyn Source,
    geometry: InputGeometry,
    inverts_with_nearest: bool,
    scratch_limit: ScratchLimit,
) -> Result<PreprocessedImage<'a>> {
    let mut source: Box<dyn Source + 'a> = Box::new(MappedSource(image, |_, value| value));
    let mut state = TransformState {
        geometry,
        view: geometry.initial_view,
        crop_before_resampling: image.size().map(|size| 0..size as isize),
        crop_after_resampling: None,
        resampling: None,
        inverse_resize_taps: None,
        filled_mask: None,
        scratch_limit,
    };
    for transform in transforms {
        source = state.apply(transform, source)?;
    }
    let inverse_mapping = state.into_inverse_mapping(image.size(), inverts_with_nearest);
    Ok(PreprocessedImage { source, inverse_mapping })
}

struct AppliedResampling {
    resampling: Resampling,
    /// The axis order that was current when the resampling was applied.
    view: AxisOrder,
}

/// The effects of the transforms so far that later transforms or the inverse mapping depend on.
struct TransformState {
    geometry: InputGeometry,
    view: AxisOrder,
    crop_before_resampling: CropBox,
    crop_after_resampling: Option<CropBox>,
    resampling: Option<AppliedResampling>,
    /// The inverse of a [`Transform::Resize`].
    inverse_resize_taps: Option<[Vec<Tap>; 3]>,
    filled_mask: Option<Arc<Array3<bool>>>,
    scratch_limit: ScratchLimit,
}

impl TransformState {
    fn apply<'a>(
        &mut self,
        transform: &Transform,
        source: Box<dyn Source + 'a>,
    ) -> Result<Box<dyn Source + 'a>> {
        let input =
            TransformInput { channels: source.channels(), size: source.size(), view: self.view };
        match transform.plan(input, &self.geometry)? {
            TransformPlan::SetView(view) => {
                self.view = view;
                Ok(source)
            }
            TransformPlan::Intensity(channels, op) => {
                apply_intensity_op(source, channels.clone(), op, self.filled_mask.as_ref())
            }
            TransformPlan::Crop(crop) => self.apply_crop(crop, source),
            TransformPlan::Resample(resampling) => {
                self.resampling = Some(AppliedResampling { resampling, view: self.view });
                Ok(match resampling.separable_taps(LINEAR) {
                    Some(taps) => resample_separable(source, taps),
                    None => Box::new(AffineResampleSource { source, resampling }),
                })
            }
            TransformPlan::NnunetResample { resample, input, output } => {
                let flipped = self.view.inverse().flipped;
                self.inverse_resize_taps = Some(resample.inverse_taps(input, output, flipped));
                resample.apply(source, input, output, flipped, self.filled_mask.as_deref())
            }
            TransformPlan::Inapplicable(message) => Err(error!(Invalid, "{message}")),
        }
    }

    fn apply_crop<'a>(
        &mut self,
        crop: &Crop,
        source: Box<dyn Source + 'a>,
    ) -> Result<Box<dyn Source + 'a>> {
        let crop_box = crop.find_box(&*source, self.view)?;
        let cropped_size = crop_box.each_ref().map(ExactSizeIterator::len);
        check_output_size(source.channels(), source.size(), cropped_size)?;
        match self.resampling {
            None => self.crop_before_resampling = crop_box.clone(),
            Some(_) => self.crop_after_resampling = Some(crop_box.clone()),
        }
        let cropped = CroppedSource { source, crop_box };
        if crop.needs_filled_mask {
            let mut mask = compute_nonzero_mask(&cropped, crop.channels)?;
            fill_holes(&mut mask, self.scratch_limit)?;
            if cropped.channels() > crop.channels {
                // In a cascade, the mask also includes the labels of the previous stage.
                mask |= &compute_nonzero_mask(&cropped, cropped.channels())?;
            }
            self.filled_mask = Some(Arc::new(mask));
        }
        Ok(Box::new(cropped))
    }

    fn into_inverse_mapping(self, image_size: [usize; 3], uses_nearest: bool) -> InverseMapping {
        // The mapping covers the intersection of the first crop with the image.
        let crop_box = self.crop_before_resampling;
        let start = crop_box.each_ref().map(|range| range.start.max(0) as usize);
        let size =
            array::from_fn(|axis| image_size[axis].min(crop_box[axis].end as usize) - start[axis]);
        let padding = array::from_fn(|axis| (start[axis] as isize - crop_box[axis].start) as usize);
        if let Some(taps) = self.inverse_resize_taps {
            let taps = array::from_fn(|axis| taps[axis][padding[axis]..][..size[axis]].to_vec());
            return InverseMapping { start, kind: MappingKind::Separable(taps) };
        }
        let cropped_size = crop_box.each_ref().map(ExactSizeIterator::len);
        let remove_padding = Resampling {
            size,
            source_size: cropped_size,
            to_source: Affine::diagonal([1.0; 3], padding.map(|padding| padding as f64)),
        };
        let AppliedResampling { resampling, view } = self.resampling.unwrap_or(AppliedResampling {
            resampling: Resampling::identity(cropped_size),
            view: self.geometry.initial_view,
        });
        let interpolations = view.inverse().flipped.map(|is_reversed| match uses_nearest {
            true => Interpolation::NearestEven { is_reversed },
            false => Interpolation::Linear,
        });
        let inverse = resampling.inverse().then(&remove_padding);
        InverseMapping::new(start, inverse, interpolations, self.crop_after_resampling)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array4;

    use super::*;
    use crate::preprocess::IntensityOp;

    fn preprocess_row(
        row: &[f32],
        transforms: &[Transform],
        spacing: Option<f64>,
        flipped: bool,
    ) -> Vec<f32> {
        let image = Array4::from_shape_vec((1, 1, 1, row.len()), row.to_vec()).unwrap();
        let order = AxisOrder { flipped: [false, false, flipped], ..AxisOrder::IDENTITY };
        let to_world = spacing.map(|mm| Affine::diagonal([mm; 3], [0.0; 3]));
        let geometry =
            InputGeometry { to_world, spacing: [1.0; 3], initial_view: order, network_view: order };
        let source = preprocess(transforms, &image, geometry, false, ScratchLimit::UNLIMITED)
            .unwrap()
            .source;
        let mut output = Array4::zeros((1, 1, 1, source.size()[2]));
        source.read([0; 3], output.view_mut()).unwrap();
        output.into_iter().collect()
    }

    #[test]
    fn spacing_grid_starts_at_the_first_voxel_in_network_order() {
        let ramp = [0.0, 1.0, 2.0, 3.0, 4.0];
        let transforms = [Transform::Spacing([None, None, Some(3.0)])];
        assert_eq!(preprocess_row(&ramp, &transforms, Some(2.0), false), [0.0, 1.5, 3.0, 4.0]);
        assert_eq!(preprocess_row(&ramp, &transforms, Some(2.0), true), [0.0, 1.0, 2.5, 4.0]);
        assert_eq!(preprocess_row(&ramp, &transforms, Some(3.0005), false), ramp);
    }

    #[test]
    fn transforms_are_applied_in_order() {
        let row = [0.0, 10.0, 0.0, 10.0];
        let scale = Transform::Scale(0.5);
        let clip = Transform::Intensity(0..1, IntensityOp::Clip { low: 0.0, high: 4.0 });
        assert_eq!(preprocess_row(&row, &[scale.clone(), clip.clone()], None, false), [4.0; 2]);
        assert_eq!(preprocess_row(&row, &[clip, scale], None, false), [2.0; 2]);
    }
}
