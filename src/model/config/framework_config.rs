//! Defines the settings of an nnU-Net model or a MONAI bundle that have no recipe key.

use crate::{
    geometry::Interpolation,
    image::Classes,
    io::ImageReaderKind,
    preprocess::{IntensityOp, PreviousStage, Resampler},
};

/// An intensity operation on one input channel.
#[derive(Clone, Copy, Debug)]
pub struct ChannelIntensityOp {
    pub channel: usize,
    pub op: IntensityOp,
}

/// The framework-specific settings of a model. An ONNX model uses the defaults.
#[derive(Clone, Debug)]
pub struct FrameworkConfig {
    /// The permutation from the preset's axes to the network's: nnU-Net's `transpose_forward`.
    pub transpose: [usize; 3],
    /// Whether the network receives a 2D image in the axis order columns, rows.
    pub columns_first: bool,
    pub reader: ImageReaderKind,
    /// Whether the first axis of the array that the reader returns is treated as the channel axis.
    pub has_leading_channel_axis: bool,
    /// A threshold on the network's raw outputs instead of on probabilities.
    pub output_threshold: Option<f32>,
    /// Whether the framework applies a sigmoid or softmax to the network's outputs.
    pub applies_activation: bool,
    /// The intensity normalization, in the order in which it is applied.
    pub intensity_ops: Vec<ChannelIntensityOp>,
    pub image_resampler: Resampler,
    pub logit_resampler: Resampler,
    /// This is set for the second stage of a cascade.
    pub previous_stage: Option<PreviousStage>,
    /// Whether each of the network's three axes is flipped when mirroring is enabled.
    pub mirror_axes: [bool; 3],
    /// The label that each output channel writes: nnU-Net's `regions_class_order`.
    pub region_labels: Option<Vec<u16>>,
    /// The name of each output channel. Ignored unless the length equals the channel count.
    pub output_names: Vec<String>,
    /// The classes or regions to score. `None` means one class per label.
    pub scored_classes: Option<Classes>,
}

impl FrameworkConfig {
    /// Returns the number of one-hot input channels that come from a cascade's first stage.
    pub fn count_previous_stage_labels(&self) -> usize {
        self.previous_stage.as_ref().map_or(0, |stage| stage.labels.len())
    }
}

impl Default for FrameworkConfig {
    fn default() -> FrameworkConfig {
        let linear = Resampler {
            in_plane: Some(Interpolation::Linear),
            out_of_plane: Interpolation::Nearest,
            force_separate_axis: None,
            anisotropy_threshold: 3.0,
        };
        FrameworkConfig {
            transpose: [0, 1, 2],
            columns_first: false,
            reader: ImageReaderKind::Native,
            has_leading_channel_axis: false,
            output_threshold: None,
            applies_activation: false,
            intensity_ops: vec![],
            image_resampler: Resampler { in_plane: None, ..linear },
            logit_resampler: linear,
            previous_stage: None,
            mirror_axes: [true; 3],
            region_labels: None,
            output_names: vec![],
            scored_classes: None,
        }
    }
}
