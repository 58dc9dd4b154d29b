//! Loads an nnU-Net v2 model directory.

mod architecture;
mod dataset;
mod plans;
mod postprocessing;

use std::{
    fs,
    path::{Path, PathBuf},
};

use self::plans::ParsedPlans;
pub use self::{dataset::Dataset, postprocessing::read_postprocessing};
use super::{ModelDefinition, NetworkSource, config_object::ConfigObject};
use crate::{
    error::{PathContext, Result, ensure, error, join_display},
    import::torch::Checkpoint,
    model::Settings,
};

pub const DEFAULT_CHECKPOINT: &str = "checkpoint_final.safetensors";
/// The file at the root of a model that `nnUNetv2_hub` has packaged or downloaded.
const HUB_MANIFEST: &str = "model_info.json";

/// The parts that follow `nnUNetTrainer`, between underscores, in the names of nnU-Net's built-in
/// trainers. None of them changes the network in a way that its weights do not show.
const TRAINER_NAME_PARTS: &str = "NoMirroring onlyMirror01 1500ep DASegOrd0 DA5 DA5ord0 \
    DA5Segord0 NoDA noDummy2DDA warmup CosAnneal Adan Adan1en3 Adan3en4 Adan1en1 AdanCosAnneal \
    Adam Adam1en3 Adam3en4 VanillaAdam VanillaAdam1en3 VanillaAdam3en4 DiceLoss DiceCELoss \
    noSmooth Topk10Loss Topk10LossLS01 DiceTopK10Loss CELoss NoDeepSupervision BN \
    probabilisticOversampling 033 010 Benchmark noDataLoading SV PGPS chunkedLoss";

fn is_built_in_trainer(trainer: &str) -> bool {
    let is_known = |part: &str| {
        let epoch_count = part.trim_suffix('s').strip_suffix("epoch");
        part.is_empty()
            || epoch_count.is_some_and(|count| count.parse::<u32>().is_ok())
            || TRAINER_NAME_PARTS.split_whitespace().any(|known| known == part)
    };
    trainer == "nnUNet_Trainer_BS8"
        || trainer
            .strip_prefix("nnUNetTrainer")
            .is_some_and(|suffix| suffix.split('_').all(is_known))
}

pub fn is_model_directory(path: &Path) -> bool {
    path.join("plans.json").is_file() || path.join(HUB_MANIFEST).is_file()
}

/// Returns the directory that contains plans.json: `path`, or the default variant of a hub model.
pub fn find_variant_directory(path: &Path) -> Result<PathBuf> {
    if path.join("plans.json").is_file() {
        return Ok(path.into());
    }
    let manifest_path = path.join(HUB_MANIFEST);
    let mut manifest = ConfigObject::read(&manifest_path)?;
    let relative_path = Path::new(&manifest.require::<String>("dataset")?)
        .join(manifest.require::<String>("default_variant")?);
    let directory = crate::system::filesystem::resolve_sibling_path(&manifest_path, &relative_path);
    directory.filter(|directory| directory.join("plans.json").is_file()).ok_or_else(|| {
        let relative_path = relative_path.display();
        error!(Invalid, "the hub model lacks its default variant {relative_path}; pass the directory of another variant")
    })
}

/// Returns `path` if it exists, and otherwise tries the other checkpoint extension, as nnU-Net does.
fn find_checkpoint(path: PathBuf) -> Option<PathBuf> {
    let is_pickle = path.extension().is_some_and(|extension| extension == "pth");
    let other_format = path.with_extension(if is_pickle { "safetensors" } else { "pth" });
    [path, other_format].into_iter().find(|path| path.is_file())
}

/// Finds the checkpoints of the requested folds, or else of nnU-Net's default folds.
fn find_checkpoints(directory: &Path, settings: &Settings, is_hub: bool) -> Result<Vec<PathBuf>> {
    let name = settings.checkpoint.as_deref().unwrap_or(DEFAULT_CHECKPOINT);
    let find_in_fold =
        |fold: &String| find_checkpoint(directory.join(format!("fold_{fold}/{name}")));
    let entries = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    let mut available: Vec<String> = entries
        .filter_map(|entry| Some(entry.to_str()?.strip_prefix("fold_")?.to_owned()))
        .filter(|fold| find_in_fold(fold).is_some())
        .collect();
    available.sort();
    ensure!(
        !available.is_empty(),
        Invalid,
        "the model has no fold_N/{name} or .pth; if the training is unfinished, pass \
         `checkpoint=\"checkpoint_best.safetensors\"`"
    );
    let Some(requested) = &settings.folds else {
        // By default, fold_all is never part of an ensemble. The hub uses it instead of one.
        let uses_fold_all =
            available.iter().any(|fold| fold == "all") && (is_hub || available.len() == 1);
        let folds = available.iter().filter(|fold| (*fold == "all") == uses_fold_all);
        return Ok(folds.filter_map(find_in_fold).collect());
    };
    let missing: Vec<_> = requested.iter().filter(|fold| !available.contains(fold)).collect();
    ensure!(
        missing.is_empty() && !requested.is_empty(),
        Invalid,
        "the model has no {name} for fold {}; choose among {}",
        join_display(missing, ", "),
        join_display(available, ", ")
    );
    Ok(requested.iter().filter_map(find_in_fold).collect())
}

/// `options` supplies only `folds`, `checkpoint`, `accept_trainer` and `is_nnunet_command`.
pub fn load_model(path: &Path, options: &Settings) -> Result<ModelDefinition> {
    let directory = find_variant_directory(path)?;
    let is_hub = crate::system::filesystem::canonicalize_lenient(&directory)
        .join("../..")
        .join(HUB_MANIFEST)
        .is_file();
    let paths = find_checkpoints(&directory, options, is_hub)?;
    let plans = ConfigObject::read(&directory.join("plans.json"))?;
    let dataset = Dataset::read(&directory.join("dataset.json"))?;
    let checkpoints = paths.iter().map(|path| Checkpoint::open(path, None).with_path(path));
    let checkpoints = checkpoints.collect::<Result<Vec<_>>>()?;
    let training = &checkpoints[0].training;
    let (Some(trainer), Some(configuration)) = (&training.trainer, &training.configuration) else {
        return Err(error!(
            Invalid,
            "the checkpoint lacks the trainer or configuration name; expected an nnU-Net v2 checkpoint"
        ))
        .with_path(&paths[0]);
    };

    let is_before_2_9 = paths[0].extension().is_none_or(|extension| extension != "safetensors");
    let ParsedPlans { architecture, mut settings, mut framework } =
        plans::parse_plans(plans, dataset, configuration, is_before_2_9)?;
    ensure!(
        !trainer.contains("Primus"),
        Unsupported,
        "the model was trained by {trainer}, which does not use the network in the plans; export the network to ONNX"
    );
    ensure!(
        is_built_in_trainer(trainer) || options.accept_trainer,
        Unsupported,
        "the model was trained by {trainer}, which is not a built-in nnU-Net trainer and may have \
         changed the network; if it did not, pass `accept_trainer=True`"
    );
    let mirror_axes = &training.mirror_axes;
    settings.mirror = Some(!mirror_axes.is_empty() && (!is_hub || options.is_nnunet_command));
    if !mirror_axes.is_empty() {
        let to_network_axis = |axis: usize| (axis + architecture.spatial_rank).checked_sub(3);
        framework.mirror_axes = [0, 1, 2]
            .map(|axis| to_network_axis(axis).is_some_and(|axis| mirror_axes.contains(&axis)));
    }
    let network = NetworkSource::Torch(architecture, checkpoints);
    ModelDefinition::new(network, settings, framework, Some(directory.join("plans.json")))
}

#[test]
fn custom_trainers_are_distinguished_from_built_in_ones() {
    for suffix in ["", "_1epoch", "_4000epochs_NoMirroring", "BN", "_PGPS_2700epochs_SV"] {
        assert!(is_built_in_trainer(&format!("nnUNetTrainer{suffix}")), "{suffix}");
    }
    for name in ["nnUNetTrainerUMamba", "MyTrainer", "nnUNetTrainer_mine_250epochs"] {
        assert!(!is_built_in_trainer(name), "{name}");
    }
}
