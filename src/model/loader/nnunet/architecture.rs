//! Parses the network architecture of a configuration in nnU-Net's plans.

use serde_json::Value;

use crate::{
    error::{Result, ensure, error},
    import::torch::{Activation, Architecture, ArchitectureKind, NormKind},
    model::loader::{
        config_object::ConfigObject,
        layer_config::{IDENTITY_ACTIVATION, parse_activation, parse_norm},
    },
};

const NETWORK_PACKAGE: &str = "dynamic_network_architectures.";
const TORCH_PACKAGE: &str = "torch.nn.";

/// Strips the module from the name of a class in `package`. Any other class keeps its module, so
/// that it matches no built-in name.
fn get_class_name<'a>(qualified_name: &'a str, package: &str) -> &'a str {
    match qualified_name.strip_prefix(package) {
        Some(relative_name) => relative_name.rsplit('.').next().unwrap_or(relative_name),
        None => qualified_name,
    }
}

/// Consumes a class name, or a list with one name per stage. All stages must have the same class.
fn take_class(arguments: &mut ConfigObject, key: &str, package: &str) -> Result<Option<String>> {
    let Some(value) = arguments.take::<Value>(key)? else { return Ok(None) };
    let classes: Vec<String> = arguments.convert_list(key, &value)?;
    let mut names: Vec<&str> = classes.iter().map(|name| get_class_name(name, package)).collect();
    names.dedup();
    ensure!(
        names.len() == 1,
        Unsupported,
        "{key} must have the same class in all stages, but has different classes: {value}"
    );
    Ok(Some(names[0].into()))
}

fn parse_architecture_kind(class_name: &str) -> Result<ArchitectureKind> {
    match get_class_name(class_name, NETWORK_PACKAGE) {
        "PlainConvUNet" => Ok(ArchitectureKind::PlainConvUNet),
        "ResidualEncoderUNet" => Ok(ArchitectureKind::ResidualEncoderUNet),
        other => Err(error!(Unsupported, "the network {other} is not supported")),
    }
}

fn take_strides(object: &mut ConfigObject, key: &str) -> Result<Vec<Vec<usize>>> {
    let strides: Vec<Value> = object.require(key)?;
    strides.iter().map(|stride| object.convert_list(key, stride)).collect()
}

/// Consumes the keys of `configuration` that describe its network, in the old or the new layout.
pub fn take_architecture(
    configuration: &mut ConfigObject,
    channels: usize,
    rank: usize,
) -> Result<Architecture> {
    // Channel counts, kernel sizes and layer counts are inferred from the weights' shapes and names.
    configuration.ignore(
        "UNet_base_num_features unet_max_num_features conv_kernel_sizes num_pool_per_axis \
         n_conv_per_stage_encoder n_conv_per_stage_decoder",
    );
    if !configuration.contains("architecture") {
        let class_name = configuration.require::<String>("UNet_class_name");
        let strides = take_strides(configuration, "pool_op_kernel_sizes")?;
        return Ok(Architecture {
            kind: parse_architecture_kind(&class_name?)?,
            channels,
            spatial_rank: rank,
            strides,
            norm: NormKind::Instance { epsilon: 1e-5 },
            activation: Activation::LeakyRelu(0.01),
        });
    }
    // nnU-Net does not read the old keys of a configuration that has the new one.
    configuration.ignore("UNet_class_name pool_op_kernel_sizes");
    let mut architecture = configuration.require_object("architecture")?;
    let kind = parse_architecture_kind(&architecture.require::<String>("network_class_name")?)?;
    let mut arguments = architecture.require_object("arch_kwargs")?;
    architecture.ignore("_kw_requires_import");
    architecture.reject_remaining()?;

    let norm_arguments = arguments.take_object("norm_op_kwargs")?;
    let norm = match take_class(&mut arguments, "norm_op", TORCH_PACKAGE)? {
        Some(name) => parse_norm(&name, norm_arguments)?,
        None => NormKind::None,
    };
    let activation_arguments = arguments.take_object("nonlin_kwargs")?;
    let activation = match take_class(&mut arguments, "nonlin", TORCH_PACKAGE)? {
        Some(name) => parse_activation(&name, activation_arguments)?,
        None => IDENTITY_ACTIVATION,
    };
    for (key, package, supported) in [
        ("conv_op", TORCH_PACKAGE, &[&*format!("Conv{rank}d")][..]),
        ("dropout_op", TORCH_PACKAGE, &["Dropout", "Dropout2d", "Dropout3d"]),
        ("block", NETWORK_PACKAGE, &["BasicBlockD"]),
    ] {
        if let Some(name) = take_class(&mut arguments, key, package)? {
            ensure!(supported.contains(&&*name), Unsupported, "the {key} {name} is not supported");
        }
    }
    arguments.expect("nonlin_first", &[false.into()])?;
    arguments.expect("pool", &["conv".into()])?;
    let strides = take_strides(&mut arguments, "strides")?;
    arguments.ignore(
        "n_stages features_per_stage kernel_sizes n_conv_per_stage n_blocks_per_stage \
         n_conv_per_stage_decoder conv_bias stem_channels bottleneck_channels dropout_op_kwargs \
         deep_supervision",
    );
    arguments.reject_remaining()?;
    Ok(Architecture { kind, channels, spatial_rank: rank, strides, norm, activation })
}
