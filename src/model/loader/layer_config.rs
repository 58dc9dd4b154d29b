//! Parses the constructor arguments of PyTorch's normalization and activation layers.

use serde_json::json;

use super::config_object::ConfigObject;
use crate::{
    error::{Result, error},
    graph::UnaryOp,
    import::torch::{Activation, NormKind},
};

/// The identity function, for a network without an activation.
pub const IDENTITY_ACTIVATION: Activation = Activation::LeakyRelu(1.0);

/// `name` is a PyTorch class name or MONAI's name for it, in any letter case.
pub fn parse_norm(name: &str, mut arguments: ConfigObject) -> Result<NormKind> {
    let epsilon = arguments.take("eps")?.unwrap_or(1e-5);
    let norm = match name.to_lowercase().as_str() {
        "instance" | "instance_nvfuser" | "instancenorm2d" | "instancenorm3d" => {
            NormKind::Instance { epsilon }
        }
        "batch" | "syncbatch" | "batchnorm2d" | "batchnorm3d" | "syncbatchnorm" => {
            NormKind::Batch { epsilon }
        }
        "group" => NormKind::Group { group_count: arguments.require("num_groups")?, epsilon },
        _ => return Err(error!(Unsupported, "the normalization layer {name} is not supported")),
    };
    // The checkpoint shows which parameters and running statistics the layer has.
    arguments.ignore("affine bias track_running_stats momentum device dtype");
    arguments.reject_remaining().map(|()| norm)
}

/// `name` is a PyTorch class name, in any letter case.
pub fn parse_activation(name: &str, mut arguments: ConfigObject) -> Result<Activation> {
    let activation = match name.to_lowercase().as_str() {
        "relu" => Activation::LeakyRelu(0.0),
        "leakyrelu" => Activation::LeakyRelu(arguments.take("negative_slope")?.unwrap_or(0.01)),
        "prelu" => {
            arguments.ignore("num_parameters init device dtype");
            Activation::Prelu
        }
        "elu" => Activation::Unary(UnaryOp::Elu(arguments.take("alpha")?.unwrap_or(1.0))),
        "relu6" => Activation::Unary(UnaryOp::Clip(0.0, 6.0)),
        "gelu" => {
            let is_tanh = arguments.entries.get("approximate") == Some(&json!("tanh"));
            arguments.expect("approximate", &[json!("none"), json!("tanh")])?;
            Activation::Unary(if is_tanh { UnaryOp::GeluTanh } else { UnaryOp::Gelu })
        }
        _ => return Err(error!(Unsupported, "the activation {name} is not supported")),
    };
    arguments.ignore("inplace");
    arguments.reject_remaining().map(|()| activation)
}
