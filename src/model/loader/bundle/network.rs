//! Parses a bundle's network definition and locates its weights.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::{component::Component, config::BundleConfig};
use crate::{
    error::{PathContext, Result, ensure, error},
    import::{
        onnx::OnnxModel,
        torch::{Architecture, ArchitectureKind, Checkpoint, NormKind},
    },
    model::loader::{
        NetworkSource,
        config_object::ConfigObject,
        layer_config::{IDENTITY_ACTIVATION, parse_activation, parse_norm},
    },
};

/// A layer argument such as `"batch"` or `["group", {"num_groups": 8}]`.
struct LayerSpec {
    name: String,
    arguments: ConfigObject,
}

/// Consumes the layer argument `key`. Returns `None` if the network has no such layer.
fn take_layer(network: &mut Component, key: &str, default: Value) -> Result<Option<LayerSpec>> {
    if network.take_null(key) {
        return Ok(None);
    }
    let (name, arguments): (String, Map<_, _>) = match network.take(key)?.unwrap_or(default) {
        pair @ Value::Array(_) => network.arguments.convert(key, &pair)?,
        name => (network.arguments.convert(key, &name)?, Map::new()),
    };
    let arguments = ConfigObject::new(format!("the {key} of {}", network.name()), arguments);
    Ok((!name.is_empty()).then_some(LayerSpec { name, arguments }))
}

fn parse_architecture(network: &mut Component) -> Result<Architecture> {
    // The ignored arguments apply only in training, or are inferred from the weights.
    let (kind, norm, activation, ignored) = match network.name() {
        "UNet" | "Unet" => (
            ArchitectureKind::UNet {
                adn_ordering: network
                    .take::<String>("adn_ordering")?
                    .unwrap_or("NDA".into())
                    .to_uppercase(),
            },
            take_layer(network, "norm", json!("instance"))?,
            take_layer(network, "act", json!("prelu"))?,
            "kernel_size up_kernel_size num_res_units dropout bias",
        ),
        "SegResNet" => {
            network.expect("upsample_mode", &[json!("nontrainable"), json!("deconv")])?;
            network.expect("use_conv_final", &[json!(true)])?;
            let group_count: usize = network.take("num_groups")?.unwrap_or(8);
            // The older `norm_name` and `num_groups` replace `norm`.
            if network.take::<String>("norm_name")?.is_some_and(|name| !name.is_empty()) {
                let norm = json!(["group", {"num_groups": group_count}]);
                network.arguments.entries.insert("norm".into(), norm);
            }
            (
                ArchitectureKind::SegResNet,
                take_layer(network, "norm", json!(["group", {"num_groups": 8}]))?,
                take_layer(network, "act", json!("relu"))?,
                "init_filters blocks_down blocks_up dropout_prob",
            )
        }
        "DynUNet" | "DynUnet" | "Dynunet" => (
            ArchitectureKind::DynUNet { is_residual: network.take_flag("res_block")? },
            take_layer(network, "norm_name", json!("instance"))?,
            take_layer(network, "act_name", json!("leakyrelu"))?,
            "kernel_size upsample_kernel_size filters dropout deep_supervision deep_supr_num \
             deep_supr_output trans_bias",
        ),
        other => {
            return Err(error!(
                Unsupported,
                "the network {other} without an ONNX file in models/ is not supported"
            ));
        }
    };
    let mut strides = network.take::<Vec<Value>>("strides")?.unwrap_or_default();
    if let ArchitectureKind::UNet { .. } = kind {
        strides.truncate(network.require::<Vec<usize>>("channels")?.len().saturating_sub(1));
    }
    let strides = strides.iter().map(|stride| network.arguments.convert_list("strides", stride));
    let architecture = Architecture {
        kind,
        strides: strides.collect::<Result<_>>()?,
        channels: network.take("in_channels")?.unwrap_or(1),
        spatial_rank: network.take("spatial_dims")?.or(network.take("dimensions")?).unwrap_or(3),
        norm: norm.map_or(Ok(NormKind::None), |layer| parse_norm(&layer.name, layer.arguments))?,
        activation: activation.map_or(Ok(IDENTITY_ACTIVATION), |layer| {
            parse_activation(&layer.name, layer.arguments)
        })?,
    };
    ensure!(
        matches!(architecture.spatial_rank, 2 | 3),
        Unsupported,
        "a network in {}D is not supported (expected 2D or 3D)",
        architecture.spatial_rank
    );
    network.finish(&format!("out_channels {ignored}")).map(|()| architecture)
}

/// Appends every component inside `value` whose class name ends in CheckpointLoader.
fn collect_loaders<'a>(value: &'a Value, loaders: &mut Vec<&'a Value>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_loaders(item, loaders)),
        Value::Object(entries) => match entries.get("_target_").and_then(Value::as_str) {
            Some(target) if target.ends_with("CheckpointLoader") => loaders.push(value),
            _ => entries.values().for_each(|item| collect_loaders(item, loaders)),
        },
        _ => {}
    }
}

#[derive(PartialEq)]
struct WeightsLocation {
    /// The file name in `models/`. The configured directory is specific to the authors' machine.
    file_name: PathBuf,
    /// The checkpoint entry that contains the network's state dictionary.
    state_key: Option<String>,
}

fn parse_loader(loader: &mut Component) -> Result<WeightsLocation> {
    ensure!(
        loader.name() == "CheckpointLoader",
        Unsupported,
        "the handler {} is not supported",
        loader.name()
    );
    let file_name = loader.require::<PathBuf>("load_path")?.file_name().unwrap_or_default().into();
    let targets = loader.take_unresolved("load_dict").unwrap_or_default();
    let targets: Map<String, Value> = loader.arguments.convert("load_dict", &targets)?;
    let mut entries = targets.iter().filter(|(_, target)| target.is_string());
    let entry =
        entries.clone().find(|(_, target)| target.to_string().contains("@net")).or(entries.next());
    let (state_key, _) = entry.ok_or_else(|| {
        error!(Unsupported, "a CheckpointLoader with no network in load_dict is not supported")
    })?;
    loader.finish("name map_location strict strict_shape")?;
    Ok(WeightsLocation { file_name, state_key: Some(state_key.clone()) })
}

fn find_weights(config: &BundleConfig) -> Result<WeightsLocation> {
    let mut values = vec![];
    config.root.entries.values().for_each(|value| collect_loaders(value, &mut values));
    let mut locations = vec![];
    for value in values {
        for mut loader in Component::list(config, value, 0)? {
            locations.push(parse_loader(&mut loader)?);
        }
    }
    locations.dedup();
    ensure!(
        locations.len() <= 1,
        Unsupported,
        "several enabled CheckpointLoader handlers are not supported"
    );
    Ok(locations.pop().unwrap_or(WeightsLocation { file_name: "model.pt".into(), state_key: None }))
}

/// The location of the network's weights, which are loaded after the configuration is validated.
pub enum NetworkLocation {
    Onnx(PathBuf),
    Torch { architecture: Architecture, path: PathBuf, state_key: Option<String> },
}

impl NetworkLocation {
    /// `definition` is the network in the configuration of the bundle in `directory`.
    pub fn find(
        directory: &Path,
        config: &BundleConfig,
        definition: &Value,
    ) -> Result<NetworkLocation> {
        let WeightsLocation { file_name, state_key } = find_weights(config)?;
        let path = directory.join("models").join(file_name);
        let architecture = Component::list(config, definition, 0).and_then(|mut components| {
            ensure!(
                components.len() == 1,
                Invalid,
                "network_def must define exactly one network, but defines {}",
                components.len()
            );
            parse_architecture(&mut components[0])
        });
        let onnx_path = path.with_extension("onnx");
        if onnx_path.is_file() && (architecture.is_err() || !path.is_file()) {
            return Ok(NetworkLocation::Onnx(onnx_path));
        }
        Ok(NetworkLocation::Torch { architecture: architecture?, path, state_key })
    }

    pub fn load(self) -> Result<NetworkSource> {
        Ok(match self {
            NetworkLocation::Onnx(path) => {
                NetworkSource::Onnx(OnnxModel::open(&path).with_path(&path)?)
            }
            NetworkLocation::Torch { architecture, path, state_key } => {
                let checkpoint = Checkpoint::open(&path, state_key.as_deref()).with_path(&path)?;
                NetworkSource::Torch(architecture, vec![checkpoint])
            }
        })
    }
}
