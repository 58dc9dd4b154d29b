//! nnU-Net's resampling, which derives a size from the spacings and aligns the outer edges.

use std::array;

use ndarray::{Array3, ArrayView4, ArrayViewMut4, Axis, s};

use super::{
    memory_usage::MemoryUsage, separable_resample::resample_separable, spline,
    statistics::collect_voxels,
};
use crate::{
    error::Result,
    geometry::{Interpolation, Tap, Vector, unravel_index},
    image::Source,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resampler {
    /// The interpolation along all axes but a separate one. `None` is the cubic spline.
    pub in_plane: Option<Interpolation>,
    /// The interpolation along the separate axis, if there is one.
    pub out_of_plane: Interpolation,
    /// Whether the axis with the largest spacing is resampled separately (`force_separate_z`). If
    /// `None`, it is when its spacing exceeds `anisotropy_threshold` times the smallest spacing.
    pub force_separate_axis: Option<bool>,
    pub anisotropy_threshold: f64,
}

impl Resampler {
    fn find_separate_axis(&self, input: Vector, output: Vector) -> Option<usize> {
        let max_spacing = |spacing: Vector| spacing.into_iter().fold(0.0, f64::max);
        let is_anisotropic = |spacing: &Vector| {
            spacing.iter().any(|mm| max_spacing(*spacing) / mm > self.anisotropy_threshold)
        };
        let spacing = match self.force_separate_axis {
            Some(is_separate) => is_separate.then_some(input),
            None => [input, output].into_iter().find(is_anisotropic),
        }?;
        let mut axes = (0..3).filter(|&axis| spacing[axis] == max_spacing(spacing));
        axes.next().filter(|_| axes.next().is_none())
    }

    /// `flipped` marks the axes that nnU-Net sees reversed, which decides nearest-neighbor ties.
    fn compute_taps(
        &self,
        input: SpacedSize,
        output: SpacedSize,
        flipped: [bool; 3],
    ) -> [Vec<Tap>; 3] {
        let separate_axis = self.find_separate_axis(input.spacing, output.spacing);
        array::from_fn(|axis| {
            let in_plane = self.in_plane.unwrap_or(Interpolation::Linear);
            let interpolation =
                if separate_axis == Some(axis) { self.out_of_plane } else { in_plane };
            let (input_size, output_size) = (input.size[axis], output.size[axis]);
            let mut taps = interpolation.resize_taps(input_size, output_size);
            if flipped[axis] && interpolation != Interpolation::Linear {
                taps = taps
                    .iter()
                    .rev()
                    .map(|tap| Tap::from_index(input_size - 1 - tap.index[0]))
                    .collect();
            }
            taps
        })
    }
}

#[derive(Clone, Copy)]
pub struct SpacedSize {
    pub size: [usize; 3],
    pub spacing: Vector,
}

impl SpacedSize {
    pub fn resample_to(self, target_spacing: [Option<f64>; 3]) -> SpacedSize {
        let spacing: Vector =
            array::from_fn(|axis| target_spacing[axis].unwrap_or(self.spacing[axis]));
        let size = |axis: usize| self.spacing[axis] / spacing[axis] * self.size[axis] as f64;
        SpacedSize {
            size: array::from_fn(|axis| (size(axis).round_ties_even() as usize).max(1)),
            spacing,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NnunetResample {
    /// The target spacing in the network's axis order. `None` keeps the spacing of an axis.
    pub target_spacing: [Option<f64>; 3],
    pub image: Resampler,
    pub logits: Resampler,
    /// This is set for a cascade, whose last channel is the previous stage's label map.
    pub previous_stage: Option<PreviousStage>,
}

/// How the label map of a cascade's previous stage is converted to input channels.
#[derive(Clone, Debug, PartialEq)]
pub struct PreviousStage {
    pub resampler: Resampler,
    /// The labels that become one-hot input channels.
    pub labels: Vec<u16>,
}

impl NnunetResample {
    pub fn apply<'a>(
        &self,
        mut source: Box<dyn Source + 'a>,
        input: SpacedSize,
        output: SpacedSize,
        flipped: [bool; 3],
        filled_mask: Option<&Array3<bool>>,
    ) -> Result<Box<dyn Source + 'a>> {
        let label_channel = source.channels() - 1;
        let extract_labels =
            |values: ArrayView4<f32>| values.index_axis(Axis(0), label_channel).mapv(|x| x as u16);
        let mut labels = self
            .previous_stage
            .as_ref()
            .map(|_| collect_voxels(&*source, extract_labels))
            .transpose()?;
        if let Some((labels, filled_mask)) = labels.as_mut().zip(filled_mask) {
            // nnU-Net gives voxels outside the mask the label -1, which competes with the background
            // in the interpolation.
            labels.zip_mut_with(filled_mask, |label, &is_in_mask| {
                *label = if is_in_mask { *label } else { u16::MAX }
            });
        }
        if input.size != output.size {
            let mut taps = self.image.compute_taps(input, output, flipped);
            if self.image.in_plane.is_none() {
                let separate_axis = self.image.find_separate_axis(input.spacing, output.spacing);
                let mut size = output.size;
                for axis in 0..3 {
                    match separate_axis == Some(axis) {
                        true => size[axis] = input.size[axis],
                        false => taps[axis] = Tap::identity(size[axis]),
                    }
                }
                source = Box::new(spline::resize(&*source, size, separate_axis)?);
            }
            source = resample_separable(source, taps);
        }
        let Some((previous_stage, labels)) = self.previous_stage.clone().zip(labels) else {
            return Ok(source);
        };
        Ok(Box::new(OneHotSource {
            source,
            labels,
            taps: previous_stage.resampler.compute_taps(input, output, flipped),
            one_hot_labels: previous_stage.labels,
        }))
    }

    /// Estimates the memory of [`NnunetResample::apply`].
    pub fn estimate_memory(
        &self,
        channels: usize,
        input: SpacedSize,
        output: SpacedSize,
    ) -> MemoryUsage {
        let label_bytes =
            self.previous_stage.as_ref().map_or(0, |_| 2 * input.size.iter().product::<usize>());
        if input.size == output.size || self.image.in_plane.is_some() {
            return MemoryUsage { retained_bytes: label_bytes, peak_bytes: 3 * label_bytes };
        }
        let separate_axis = self.image.find_separate_axis(input.spacing, output.spacing);
        let size = array::from_fn(|axis| {
            if separate_axis == Some(axis) { input.size[axis] } else { output.size[axis] }
        });
        let spline_usage = spline::estimate_memory(channels, input.size, size);
        MemoryUsage {
            retained_bytes: label_bytes + spline_usage.retained_bytes,
            peak_bytes: (label_bytes + spline_usage.peak_bytes).max(3 * label_bytes),
        }
    }

    /// Returns the taps that resample logits from the `output` grid back to the `input` grid.
    pub fn inverse_taps(
        &self,
        input: SpacedSize,
        output: SpacedSize,
        flipped: [bool; 3],
    ) -> [Vec<Tap>; 3] {
        self.logits.compute_taps(output, input, flipped)
    }
}

/// Replaces the last channel of `source` with the one-hot encoding of the resampled `labels`.
struct OneHotSource<'a> {
    source: Box<dyn Source + 'a>,
    labels: Array3<u16>,
    taps: [Vec<Tap>; 3],
    one_hot_labels: Vec<u16>,
}

impl OneHotSource<'_> {
    /// Returns the label with the largest interpolation weight. A tie selects the label of the
    /// nearest voxel if that is among the tied labels, and otherwise the lowest label.
    fn interpolate_label(&self, position: [usize; 3]) -> u16 {
        let taps: [Tap; 3] = array::from_fn(|axis| self.taps[axis][position[axis]]);
        let get_label =
            |sides: [usize; 3]| self.labels[[0, 1, 2].map(|axis| taps[axis].index[sides[axis]])];
        let corners: [u16; 8] = array::from_fn(|corner| get_label(unravel_index(corner, [2; 3])));
        let nearest = get_label(taps.map(|tap| usize::from(tap.weight[1] >= tap.weight[0])));
        let weight = |label: u16| {
            Tap::trilinear(taps, &corners.map(|corner_label| f32::from(corner_label == label)))
        };
        let mut best = nearest;
        for label in corners.into_iter().filter(|&label| label != nearest) {
            // Adding 1 makes `u16::MAX`, the label outside the mask, the lowest label.
            let is_lower = best != nearest && label.wrapping_add(1) < best.wrapping_add(1);
            if weight(label) > weight(best) || is_lower && weight(label) == weight(best) {
                best = label;
            }
        }
        best
    }
}

impl Source for OneHotSource<'_> {
    fn channels(&self) -> usize {
        self.source.channels() - 1 + self.one_hot_labels.len()
    }

    fn size(&self) -> [usize; 3] {
        self.source.size()
    }

    fn read(
        &self,
        start @ [z0, y0, x0]: [usize; 3],
        mut region: ArrayViewMut4<'_, f32>,
    ) -> Result<()> {
        let first_label_channel = self.source.channels() - 1;
        let (_, depth, height, width) = region.dim();
        self.source.read(start, region.slice_mut(s![..=first_label_channel, .., .., ..]))?;
        let labels = Array3::from_shape_fn((depth, height, width), |(z, y, x)| {
            self.interpolate_label([z0 + z, y0 + y, x0 + x])
        });
        for (mut channel, channel_label) in
            region.outer_iter_mut().skip(first_label_channel).zip(&self.one_hot_labels)
        {
            channel
                .zip_mut_with(&labels, |value, label| *value = f32::from(label == channel_label));
        }
        Ok(())
    }
}
