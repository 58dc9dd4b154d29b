//! The positions and blend weights of windows along one axis.

use std::ops::Range;

/// How overlapping windows are weighted.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Deserialize,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Blend {
    /// Weight voxels by a Gaussian centered on the window
    #[default]
    Gaussian,
    /// Weight all voxels of a window equally
    Constant,
}

/// The framework whose window positions, blend weights, axis order and resampling to reproduce.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Deserialize,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    /// MONAI: the network receives volumes as x, y, z, and 2D images as rows, columns
    #[default]
    Monai,
    /// nnU-Net: axes are z, y, x; the image is cropped, and resampled last; windows are evenly
    /// spaced
    Nnunet,
    /// mmsegmentation: constant weights; the window shrinks to fit a smaller image
    Mmseg,
}

/// The Gaussian's standard deviation, as a fraction of the window size.
const SIGMA_SCALE: f32 = 0.125;

impl Preset {
    /// Converts `overlap`, a fraction of `window`, to the maximum distance between consecutive
    /// windows, in voxels.
    pub(crate) fn compute_stride(self, window: usize, overlap: f64) -> f64 {
        let step_fraction = match self {
            // nnU-Net takes this fraction directly, as `step_size`. Rounding removes the
            // floating-point error of converting it to an overlap and back.
            Preset::Nnunet => ((1.0 - overlap) * 1e12).round() / 1e12,
            _ => 1.0 - overlap,
        };
        window as f64 * step_fraction
    }

    /// Returns the minimum blend weight of a voxel, relative to a peak of 1. nnU-Net's is the
    /// smallest positive f16, relative to a peak of 10.
    pub(crate) fn min_weight(self) -> f32 {
        if self == Preset::Nnunet { 5.96e-9 } else { 1e-3 }
    }
}

/// The window parameters along one axis of an image.
#[derive(Clone, Copy)]
pub(crate) struct AxisTiling {
    pub preset: Preset,
    pub window: usize,
    /// The maximum distance between consecutive windows, in voxels.
    pub stride: f64,
    /// Whether the network sees this axis reversed.
    pub flipped: bool,
}

/// The position of one window along one axis.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WindowSpan {
    /// The image positions that the window covers.
    pub image_range: Range<usize>,
    /// The same positions, relative to the window. The rest of the window is padding.
    pub window_range: Range<usize>,
    /// The image positions that this window covers and no later window does.
    pub finalized_range: Range<usize>,
}

impl AxisTiling {
    /// Returns the weight of each window position. A voxel's weight is the product over the axes.
    pub fn blend_weights(self, blend: Blend) -> Vec<f32> {
        if blend == Blend::Gaussian {
            self.gaussian_weights(SIGMA_SCALE)
        } else {
            vec![1.0; self.window]
        }
    }

    /// Returns Gaussian weights with a standard deviation of `sigma_scale` times the window size.
    pub fn gaussian_weights(self, sigma_scale: f32) -> Vec<f32> {
        let window = self.window;
        let center = match self.preset {
            Preset::Nnunet => ((window - usize::from(self.flipped)) / 2) as f32,
            _ => (window - 1) as f32 / 2.0,
        };
        let factor = |i: usize| {
            let distance = (i as f32 - center) / (sigma_scale * window as f32);
            (-0.5 * distance * distance).exp()
        };
        (0..window).map(factor).collect()
    }

    /// Returns the windows that cover an axis of length `size`, in ascending order.
    pub fn compute_spans(self, size: usize) -> Vec<WindowSpan> {
        let AxisTiling { preset, window, stride, flipped } = self;
        if size <= window {
            let padding = window - size;
            let leading_padding = if preset == Preset::Mmseg { 0 } else { padding / 2 };
            let leading_padding = if flipped { padding - leading_padding } else { leading_padding };
            return vec![WindowSpan {
                image_range: 0..size,
                window_range: leading_padding..leading_padding + size,
                finalized_range: 0..size,
            }];
        }
        let last_start = size - window;
        let stride = stride.max(1.0);
        let mut starts: Vec<usize> = if preset == Preset::Nnunet {
            let count = (last_start as f64 / stride).ceil();
            let start =
                |k: usize| (last_start as f64 / count * k as f64).round_ties_even() as usize;
            (0..=count as usize).map(start).collect()
        } else {
            (0..=last_start.div_ceil(stride as usize))
                .map(|k| last_start.min(k * stride as usize))
                .collect()
        };
        if flipped {
            starts = starts.into_iter().rev().map(|start| last_start - start).collect();
        }
        let span = |(index, &start): (usize, &usize)| WindowSpan {
            image_range: start..start + window,
            window_range: 0..window,
            finalized_range: start..starts.get(index + 1).copied().unwrap_or(size),
        };
        starts.iter().enumerate().map(span).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_monai_spans(
        size: usize,
        window: usize,
        overlap: f64,
        flipped: bool,
    ) -> Vec<WindowSpan> {
        AxisTiling {
            preset: Preset::Monai,
            window,
            stride: Preset::Monai.compute_stride(window, overlap),
            flipped,
        }
        .compute_spans(size)
    }

    #[test]
    fn window_starts_match_nnunet() {
        // The expected values are from nnU-Net's compute_steps_for_sliding_window.
        for (size, window, stride, expected) in
            [(110, 64, 32.0, &[0, 23, 46][..]), (9, 4, 2.0, &[0, 2, 3, 5]), (7, 4, 2.0, &[0, 2, 3])]
        {
            let spans = AxisTiling { preset: Preset::Nnunet, window, stride, flipped: false }
                .compute_spans(size);
            assert_eq!(
                spans.iter().map(|span| span.image_range.start).collect::<Vec<_>>(),
                expected
            );
        }
    }

    #[test]
    fn window_starts_match_monai() {
        let starts = |size, window, overlap, flipped| -> Vec<usize> {
            compute_monai_spans(size, window, overlap, flipped)
                .iter()
                .map(|span| span.image_range.start)
                .collect()
        };
        assert_eq!(starts(512, 96, 0.25, false), [0, 72, 144, 216, 288, 360, 416]);
        assert_eq!(starts(10, 4, 0.0, false), [0, 4, 6]);
        assert_eq!(starts(10, 4, 0.0, true), [0, 2, 6]);
        assert_eq!(starts(5, 2, 0.9, false), [0, 1, 2, 3]);
    }

    #[test]
    fn odd_padding_is_larger_at_the_end_of_the_network_axis() {
        assert_eq!(compute_monai_spans(5, 8, 0.25, false)[0].window_range, 1..6);
        assert_eq!(compute_monai_spans(5, 8, 0.25, true)[0].window_range, 2..7);
    }
}
