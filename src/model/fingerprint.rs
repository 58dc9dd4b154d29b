//! The serialization that a model's resume fingerprints hash. It names each field explicitly, so
//! that renaming a type does not change it. A change to its output needs a new
//! [`FINGERPRINT_VERSION`](crate::system::fingerprint::FINGERPRINT_VERSION).

use serde_json::{Value, json};

use super::{FrameworkConfig, Recipe, Resample, output_spec::OutputSpec};
use crate::{
    geometry::{Interpolation, Padding},
    graph::UnaryOp,
    import::torch::{Activation, Architecture, ArchitectureKind, NormKind},
    io::ImageReaderKind,
    preprocess::{
        Crop, Foreground, IntensityOp, NnunetResample, PreviousStage, Resampler, Transform,
        VoxelSelection,
    },
    tiling::{Blend, Decision, OutputActivation, Preset, Tiling},
};

pub fn serialize_architecture(architecture: &Architecture) -> Value {
    let Architecture { kind, channels, spatial_rank, strides, norm, activation } = architecture;
    let kind = match kind {
        ArchitectureKind::PlainConvUNet => json!("PlainConvUNet"),
        ArchitectureKind::ResidualEncoderUNet => json!("ResidualEncoderUNet"),
        ArchitectureKind::UNet { adn_ordering } => json!({"UNet": adn_ordering}),
        ArchitectureKind::SegResNet => json!("SegResNet"),
        ArchitectureKind::DynUNet { is_residual } => json!({"DynUNet": is_residual}),
    };
    let norm = match norm {
        NormKind::None => Value::Null,
        NormKind::Instance { epsilon } => json!({"instance": epsilon}),
        NormKind::Batch { epsilon } => json!({"batch": epsilon}),
        NormKind::Group { group_count, epsilon } => json!({"group": [group_count, epsilon]}),
    };
    let activation = match activation {
        Activation::LeakyRelu(slope) => json!({"leaky_relu": slope}),
        Activation::Prelu => json!("prelu"),
        Activation::Unary(UnaryOp::Elu(alpha)) => json!({"elu": alpha}),
        Activation::Unary(UnaryOp::Clip(low, high)) => json!({"clip": [low, high]}),
        Activation::Unary(UnaryOp::Gelu) => json!("gelu"),
        Activation::Unary(UnaryOp::GeluTanh) => json!("gelu_tanh"),
        Activation::Unary(other) => unreachable!("no configuration gives the activation {other:?}"),
    };
    json!({
        "family": kind, "channels": channels, "rank": spatial_rank, "strides": strides, "norm": norm,
        "activation": activation,
    })
}

fn serialize_resampler(
    Resampler { in_plane, out_of_plane, force_separate_axis, anisotropy_threshold }: &Resampler,
) -> Value {
    let get_name = |interpolation: &Interpolation| match interpolation {
        Interpolation::Linear => "linear",
        Interpolation::Nearest => "nearest",
        Interpolation::NearestF32 => "nearest_f32",
        Interpolation::NearestEven { .. } => "nearest_even",
    };
    json!({
        "in_plane": in_plane.as_ref().map_or("cubic", get_name), "out_of_plane": get_name(out_of_plane),
        "force_separate_axis": force_separate_axis, "anisotropy_threshold": anisotropy_threshold,
    })
}

fn serialize_transform(transform: &Transform) -> Value {
    match transform {
        Transform::Orient => json!("orient"),
        Transform::Spacing(target_spacing) => json!({"spacing": target_spacing}),
        Transform::Scale(factor) => json!({"scale": factor}),
        Transform::Resize(NnunetResample { target_spacing, image, logits, previous_stage }) => {
            json!({
                "resize": target_spacing, "image": serialize_resampler(image), "logits": serialize_resampler(logits),
                "previous_stage": previous_stage.as_ref().map(|PreviousStage { resampler, labels }| (serialize_resampler(resampler), labels)),
            })
        }
        Transform::Crop(Crop {
            foreground,
            channels,
            margin,
            clamp_to_image,
            size_multiple,
            needs_filled_mask,
        }) => {
            let foreground = match foreground {
                Foreground::All => "all",
                Foreground::Positive => "positive",
                Foreground::Nonzero => "nonzero",
            };
            json!({
                "crop": foreground, "channels": channels, "margin": margin, "inside": clamp_to_image,
                "multiple": size_multiple, "fill_holes": needs_filled_mask,
            })
        }
        Transform::Intensity(channels, op) => {
            let operation = match op {
                IntensityOp::Clip { low, high } => json!({"clip": [low, high]}),
                IntensityOp::Normalize { mean, std_dev } => json!({"normalize": [mean, std_dev]}),
                IntensityOp::Standardize(VoxelSelection::All) => json!({"standardize": "all"}),
                IntensityOp::Standardize(VoxelSelection::NonZero) => {
                    json!({"standardize": "nonzero"})
                }
                IntensityOp::Standardize(VoxelSelection::FilledMask) => {
                    json!({"standardize": "mask"})
                }
                IntensityOp::Rescale { low, high } => json!({"rescale": [low, high]}),
                IntensityOp::ScaleU8 => json!("scale_u8"),
            };
            json!({"intensity": operation, "channels": [channels.start, channels.end]})
        }
    }
}

fn serialize_tiling(tiling: &Tiling) -> Value {
    let Tiling { window, overlap, stride, blend, preset, padding, mirror, .. } = tiling;
    let blend = match blend {
        Blend::Gaussian => "gaussian",
        Blend::Constant => "constant",
    };
    let preset = match preset {
        Preset::Monai => "monai",
        Preset::Nnunet => "nnunet",
        Preset::Mmseg => "mmseg",
    };
    let padding = match padding {
        Padding::Zero => "zero",
        Padding::Replicate => "replicate",
        Padding::Reflect => "reflect",
        Padding::Circular => "circular",
    };
    json!({
        "window": window, "overlap": overlap, "stride": stride, "blend": blend, "preset": preset,
        "padding": padding, "mirror": mirror,
    })
}

/// Serializes every setting that affects a model's output files, except for the network.
pub fn serialize_recipe(recipe: &Recipe, output: &OutputSpec) -> Value {
    let FrameworkConfig { transpose, columns_first, reader, .. } = recipe.framework;
    let OutputSpec {
        channel_count: _,
        decision,
        activation,
        label_lookup,
        largest_component_groups,
        class_names,
        scored_classes: _,
        last_tie_wins,
        paint_order,
    } = output;
    let reader = match reader {
        ImageReaderKind::Native => "native",
        ImageReaderKind::Monai => "monai",
        ImageReaderKind::MonaiItk => "monai_itk",
        ImageReaderKind::NnunetItk => "nnunet_itk",
        ImageReaderKind::NnunetNibabel => "nnunet_nibabel",
        ImageReaderKind::NnunetRaster => "nnunet_raster",
    };
    let resample = match recipe.resample {
        Resample::Logits => "logits",
        Resample::Probabilities => "probabilities",
        Resample::Labels => "labels",
    };
    let decision = match decision {
        Decision::Argmax => json!({"argmax": if *last_tie_wins { "last" } else { "first" }}),
        Decision::Threshold(threshold) => json!({"threshold": threshold}),
    };
    let activation = match activation {
        OutputActivation::Softmax => json!("softmax"),
        OutputActivation::Sigmoid => json!("sigmoid"),
        OutputActivation::Range(low, high) => json!({"range": [low, high]}),
    };
    json!({
        "reader": reader, "transpose": transpose, "columns_first": columns_first,
        "orientation": recipe.orientation.map(|code| code.to_string()),
        "assume_orientation": recipe.assumed_geometry.orientation.map(|code| code.to_string()),
        "assume_spacing": recipe.assumed_geometry.spacing,
        "spacing_unit": recipe.spacing_unit.map(|unit| unit.to_millimeters()),
        "steps": recipe.transforms.iter().map(serialize_transform).collect::<Vec<_>>(),
        "tiling": serialize_tiling(&recipe.tiling), "resample": resample, "decision": decision,
        "activation": activation, "label_lookup": label_lookup, "paint_order": paint_order,
        "largest": largest_component_groups, "classes": class_names,
    })
}
