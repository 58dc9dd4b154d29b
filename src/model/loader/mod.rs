//! Detects the kind of a model and dispatches to its loader.

pub mod bundle;
pub mod config_object;
mod definition;
pub mod layer_config;
pub mod nnunet;

use std::{fs, path::Path};

pub use self::definition::{ModelDefinition, NetworkSource};
use super::{
    FrameworkConfig, Settings,
    config::recipe_file::{find_recipe, read_recipe},
};
use crate::{
    error::{Result, ensure, error, join_display},
    import::onnx::OnnxModel,
    system::fingerprint::hash_bytes,
};

struct BuiltInModel {
    name: &'static str,
    network: &'static [u8],
    recipe: &'static str,
}

macro_rules! built_in {
    ($name:literal) => {
        BuiltInModel {
            name: $name,
            network: include_bytes!(concat!("../../../weights/", $name, ".onnx")),
            recipe: include_str!(concat!("../../../weights/", $name, ".toml")),
        }
    };
}

static BUILT_IN_MODELS: [BuiltInModel; 2] = [built_in!("ct-tissue"), built_in!("retina-vessels")];

/// Lists the accepted kinds of model, for error messages.
pub fn describe_model_kinds() -> String {
    format!(
        "an .onnx file, an nnU-Net model directory (with plans.json), a MONAI bundle (with \
         configs/inference.json), or a built-in model: {}",
        join_display(BUILT_IN_MODELS.iter().map(|model| model.name), ", ")
    )
}

fn find_built_in_model(model: &Path) -> Option<&BuiltInModel> {
    BUILT_IN_MODELS.iter().find(|built_in| model.as_os_str() == built_in.name)
}

/// Whether `path` is the name of a built-in model, an ONNX file, an nnU-Net model or a bundle.
pub fn is_model(path: &Path) -> bool {
    let is_onnx = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
    find_built_in_model(path).is_some()
        || is_onnx
        || nnunet::is_model_directory(path)
        || bundle::find_config_file(path).is_some()
}

/// Loads the model at the path `model`. A built-in model takes precedence over a directory of the
/// same name. `overrides` only select an nnU-Net model's files and defaults; apply the rest with
/// [`ModelDefinition::with_overrides`].
pub fn load_definition(model: &Path, overrides: &Settings) -> Result<ModelDefinition> {
    if !is_model(model) {
        let children =
            fs::read_dir(model).into_iter().flatten().flatten().map(|entry| entry.path());
        let candidates = children.chain(model.ancestors().take(3).map(Path::to_owned));
        return Err(
            match candidates.filter(|path| path.join(".").is_dir() && is_model(path)).min() {
                Some(suggestion) => error!(
                    Invalid,
                    "the path is not a model, but {} is; pass that directory instead",
                    suggestion.display()
                ),
                None if !model.exists() => error!(
                    Io,
                    source = std::io::ErrorKind::NotFound,
                    "the path does not exist, so it is not a model; expected {}",
                    describe_model_kinds()
                ),
                None => {
                    error!(Invalid, "the path is not a model; expected {}", describe_model_kinds())
                }
            },
        );
    }
    if find_built_in_model(model).is_none() && nnunet::is_model_directory(model) {
        return nnunet::load_model(model, overrides);
    }
    ensure!(
        overrides.folds.is_none() && overrides.checkpoint.is_none(),
        Invalid,
        "the model has no folds, because it is not an nnU-Net model; remove `folds=` and `checkpoint=`"
    );
    if let Some(BuiltInModel { name, network, recipe }) = find_built_in_model(model) {
        let onnx = NetworkSource::Onnx(OnnxModel::from_bytes(network)?);
        let recipe_path = Some(format!("built-in {name}.toml").into());
        let definition = ModelDefinition::new(
            onnx,
            Settings::parse(recipe)?,
            FrameworkConfig::default(),
            recipe_path,
        )?;
        return Ok(ModelDefinition { network_fingerprint: hash_bytes(network), ..definition });
    }
    if let Some(config_path) = bundle::find_config_file(model) {
        return bundle::load_bundle(model, &config_path);
    }
    let recipe_path = find_recipe(model)?;
    let settings = recipe_path.as_deref().map(read_recipe).transpose()?.unwrap_or_default();
    ModelDefinition::new(
        NetworkSource::Onnx(OnnxModel::open(model)?),
        settings,
        FrameworkConfig::default(),
        recipe_path,
    )
}
