//! Loads a MONAI bundle.

mod component;
mod config;
mod network;
mod postprocessing;
mod preprocessing;
mod workflow;

use std::path::{Path, PathBuf};

use serde_json::Value;

use self::{
    component::Component,
    config::BundleConfig,
    network::NetworkLocation,
    postprocessing::PostprocessingBuilder,
    preprocessing::{PreprocessingBuilder, apply_inferer},
    workflow::{Workflow, find_data_key},
};
use super::{
    ModelDefinition,
    config_object::{ConfigObject, UnsupportedFeatures},
};
use crate::{
    error::{Result, ensure, error},
    io::{ImageReaderKind, dicom::parse_modality},
    model::{FrameworkConfig, Settings},
};

const DOCUMENTATION_PAGE: &str = "docs/monai.md";

pub fn find_config_file(directory: &Path) -> Option<PathBuf> {
    let paths = ["json", "yaml", "yml"]
        .map(|extension| directory.join(format!("configs/inference.{extension}")));
    paths.into_iter().find(|path| path.is_file())
}

/// Reads the input's modality and the output channels' names, if the bundle has a metadata.json.
fn apply_metadata(
    directory: &Path,
    settings: &mut Settings,
    framework: &mut FrameworkConfig,
) -> Result<()> {
    let path = directory.join("configs/metadata.json");
    if !path.exists() {
        return Ok(());
    }
    let format: Value = ConfigObject::read(&path)?.take("network_data_format")?.unwrap_or_default();
    let get_first = |section: &str| format[section].as_object()?.values().next();
    let modality =
        get_first("inputs").and_then(|input| parse_modality(input["modality"].as_str()?));
    settings.modality = modality.map(String::from);
    let names = get_first("outputs").and_then(|output| output["channel_def"].as_object());
    let get_name = |channel: usize| Some(names?.get(&channel.to_string())?.as_str()?.to_owned());
    let names: Option<_> = (0..names.map_or(0, |names| names.len())).map(get_name).collect();
    framework.output_names = names.unwrap_or_default();
    Ok(())
}

pub fn load_bundle(directory: &Path, config_path: &Path) -> Result<ModelDefinition> {
    let mut root = ConfigObject::read(config_path)?;
    root.entries.insert("bundle_root".into(), ".".into());
    let config = BundleConfig::new(root);
    let mut unsupported = UnsupportedFeatures::default();
    let Some(workflow) = unsupported.collect(Workflow::find(&config)) else {
        return Err(unsupported
            .into_result(DOCUMENTATION_PAGE)
            .expect_err("an error was collected"));
    };
    let mut list_components = |part: &str, value: &Option<Value>| {
        let value = value.as_ref().ok_or_else(|| {
            error!(Unsupported, "{} without {part} is not supported", config.root.name)
        });
        unsupported
            .collect(value.and_then(|value| Component::list(&config, value, 0)))
            .unwrap_or_default()
    };
    let mut preprocessing = list_components("preprocessing", &workflow.preprocessing);
    let mut inferers = list_components("inferer", &workflow.inferer);
    let mut postprocessing = list_components("postprocessing", &workflow.postprocessing);
    let preprocessing_arguments: Vec<_> =
        preprocessing.iter().map(|transform| transform.arguments.clone()).collect();
    let image_key = find_data_key(&mut preprocessing, "image", &["label"]);
    let image_key = &unsupported.collect(image_key).unwrap_or_default();
    let prediction_key = find_data_key(&mut postprocessing, "pred", &["label", image_key]);
    let prediction_key = &unsupported.collect(prediction_key).unwrap_or_default();

    let mut settings = Settings::default();
    let mut framework = FrameworkConfig {
        reader: ImageReaderKind::Monai,
        columns_first: true,
        ..FrameworkConfig::default()
    };
    let mut builder = PreprocessingBuilder {
        settings: &mut settings,
        framework: &mut framework,
        image_key,
        channel_wise_flags: vec![],
        metadata_remover: None,
    };
    for transform in &mut preprocessing {
        unsupported.collect(builder.add_transform(transform));
    }
    unsupported.collect(builder.check_metadata());
    let channel_wise_flags = builder.channel_wise_flags;
    settings.per_channel = channel_wise_flags.first().copied();
    for inferer in &mut inferers {
        unsupported.collect(apply_inferer(inferer, &mut settings));
    }
    let mut builder = PostprocessingBuilder {
        config: &config,
        settings: &mut settings,
        framework: &mut framework,
        image_key,
        prediction_key,
        preprocessing: &preprocessing_arguments,
        activation: None,
    };
    for transform in &mut postprocessing {
        unsupported.collect(builder.add_transform(transform));
    }
    builder.finish();
    let definition = workflow.network.unwrap_or_default();
    let location = unsupported.collect(NetworkLocation::find(directory, &config, &definition));
    unsupported.into_result(DOCUMENTATION_PAGE)?;

    let network = location.expect("an unsupported network was rejected").load()?;
    ensure!(
        network.input_channel_count() == 1
            || channel_wise_flags.iter().all(|flag| *flag == channel_wise_flags[0]),
        Unsupported,
        "the bundle computes statistics both per channel and over all channels, which slabwise \
         cannot reproduce; see {DOCUMENTATION_PAGE}"
    );
    apply_metadata(directory, &mut settings, &mut framework)?;
    ModelDefinition::new(network, settings, framework, Some(config_path.into()))
}
