//! The flags of `nnunet-predict`, which are those of nnUNetv2_predict.

use std::{
    ffi::OsString,
    num::{NonZeroU16, NonZeroUsize},
    path::PathBuf,
};

use clap::Args;

use super::flags::format_options_as_flags;
use crate::{
    commands::{
        Device, InferenceOptions, Shard,
        nnunet_predict::{NnunetPredictOptions, find_dataset_directory, resolve_model_directory},
        option_tables::parse_size,
    },
    error::{Result, ensure, error},
    model::loader::nnunet::DEFAULT_CHECKPOINT,
};

/// argparse accepts these flags and their prefixes after one dash; clap requires two.
const SINGLE_DASH_FLAGS: [&str; 9] = [
    "tr",
    "step_size",
    "chk",
    "npp",
    "nps",
    "prev_stage_predictions",
    "num_parts",
    "part_id",
    "device",
];

/// Rewrites `-step_size` as `--step_size`, and so on, if the subcommand is `nnunet-predict`.
pub fn normalize_single_dash_flags(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = arguments.collect();
    if arguments.get(1).is_some_and(|command| command == "nnunet-predict") {
        for argument in &mut arguments {
            let prefix =
                argument.to_str().and_then(|text| text.strip_prefix('-')?.split('=').next());
            if prefix.is_some_and(|prefix| {
                prefix.len() > 1 && SINGLE_DASH_FLAGS.iter().any(|flag| flag.starts_with(prefix))
            }) {
                *argument = [OsString::from("-"), argument.clone()].into_iter().collect();
            }
        }
    }
    arguments
}

/// Like [`format_options_as_flags`], with the names that nnUNetv2_predict has for those options.
pub fn format_options_as_nnunet_flags(message: &str) -> String {
    let renamed =
        [("`output=`", "-o"), ("`model=`", "-m"), ("`previous=`", "-prev_stage_predictions")]
            .iter()
            .fold(message.to_owned(), |message, (option, flag)| message.replace(option, flag));
    format_options_as_flags(&renamed)
}

// The field names are the keys of `predict_from_raw_data_args.json`.
#[derive(Args, serde::Serialize)]
#[command(rename_all = "snake_case", infer_long_args = true, args_override_self = true)]
pub struct NnunetPredictArgs {
    /// The input directory, with images named CASE_0000, CASE_0001 and so on
    #[arg(short, value_name = "DIR")]
    input: PathBuf,
    /// The output directory. Existing label maps are replaced
    #[arg(short, value_name = "DIR")]
    output: PathBuf,
    /// The name or number of the dataset, in the directory that nnUNet_results names
    #[arg(short, required_unless_present = "model")]
    dataset: Option<String>,
    /// The configuration, as in 3d_fullres
    #[arg(short, required_unless_present = "model")]
    configuration: Option<String>,
    /// The plans identifier
    #[arg(short, default_value = "nnUNetPlans")]
    plans: String,
    /// The trainer class
    #[arg(long = "tr", default_value = "nnUNetTrainer")]
    trainer: String,
    /// The model directory, instead of -d, -c, -p and -tr
    #[arg(short, conflicts_with_all = ["dataset", "configuration"], value_name = "DIR")]
    model: Option<PathBuf>,
    /// The folds to average
    #[arg(short, num_args = 1.., default_values = ["0", "1", "2", "3", "4"])]
    folds: Vec<String>,
    /// The step between windows, as a fraction of the window size
    #[arg(long, default_value = "0.5")]
    step_size: f64,
    /// The checkpoint file in each fold. The same name with .pth or .safetensors is also accepted
    #[arg(long = "chk", default_value = DEFAULT_CHECKPOINT)]
    checkpoint: String,
    /// Disable test-time augmentation (mirroring)
    #[arg(long)]
    disable_tta: bool,
    /// Also write CASE.npz, CASE.pkl and CASE_properties.json, for nnUNetv2_ensemble
    #[arg(long)]
    save_probabilities: bool,
    /// Skip the cases whose outputs exist
    #[arg(long, alias = "c")]
    continue_prediction: bool,
    /// For a cascade: the directory of label maps from the previous stage
    #[arg(long, value_name = "DIR")]
    prev_stage_predictions: Option<PathBuf>,
    /// Split the cases into this many parts
    #[arg(long, default_value = "1")]
    num_parts: NonZeroUsize,
    /// The part to process, counting from 0
    #[arg(long, default_value = "0")]
    part_id: usize,
    /// cuda, cpu, or GPUs as in cuda:0,cuda:1; mps means cpu (default: a GPU if one works)
    #[arg(long)]
    device: Option<String>,
    /// Print only errors and warnings
    #[arg(long)]
    pub disable_progress_bar: bool,
    /// Accept a model from a custom trainer that did not change the network architecture
    #[arg(long = "accept-trainer")]
    accept_trainer: bool,
    /// The number of worker threads (default: one per available core)
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroU16>,
    /// The host memory budget of the process, as in 4G (default: the available memory)
    #[arg(long = "max-memory", value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<usize>,
    /// Accepted for compatibility; has no effect
    #[arg(long)]
    npp: Option<usize>,
    /// Accepted for compatibility; has no effect
    #[arg(long)]
    nps: Option<usize>,
    /// Accepted for compatibility; has no effect
    #[arg(long)]
    verbose: bool,
    /// Accepted for compatibility; has no effect
    #[arg(long)]
    not_on_device: bool,
}

impl NnunetPredictArgs {
    pub fn to_options(&self) -> Result<NnunetPredictOptions> {
        let NnunetPredictArgs { step_size, part_id, num_parts, .. } = *self;
        let model_directory = resolve_model_directory(self.find_model_directory()?)?;
        ensure!(
            step_size > 0.0 && step_size <= 1.0,
            Invalid,
            "-step_size must be above 0 and at most 1, got {step_size}"
        );
        ensure!(
            part_id < num_parts.get(),
            Invalid,
            "-part_id must be less than -num_parts ({num_parts}), got {part_id}"
        );

        let mut inference = InferenceOptions::new([&self.input], model_directory);
        inference.previous = self.prev_stage_predictions.clone();
        inference.shard = Some(Shard { index: part_id, count: num_parts.get() });
        inference.skip_existing = self.continue_prediction;
        inference.run.threads = self.threads;
        inference.run.max_memory = self.max_memory;
        inference.run.overwrite = true;
        inference.settings.mirror = self.disable_tta.then_some(false);
        inference.settings.overlap = Some(1.0 - step_size);
        inference.settings.folds = Some(self.folds.clone());
        inference.settings.checkpoint = Some(self.checkpoint.clone());
        inference.settings.accept_trainer = self.accept_trainer;
        inference.settings.is_nnunet_command = true;
        inference.device.device = match self.device.as_deref().unwrap_or("auto") {
            "mps" => Device::Cpu,
            name => name
                .parse()
                .map_err(|error| error!(Invalid, "-device {name} is invalid: {error}"))?,
        };
        Ok(NnunetPredictOptions {
            inference,
            output_directory: self.output.clone(),
            save_probabilities: self.save_probabilities,
            arguments_json: serde_json::to_vec_pretty(self).unwrap_or_default(),
        })
    }

    fn find_model_directory(&self) -> Result<PathBuf> {
        let (Some(dataset), Some(configuration)) = (&self.dataset, &self.configuration) else {
            return Ok(self.model.clone().unwrap_or_default());
        };
        let name = format!("{}__{}__{configuration}", self.trainer, self.plans);
        let directory = find_dataset_directory(dataset)?.join(name);
        ensure!(
            directory.is_dir(),
            Io,
            source = std::io::ErrorKind::NotFound,
            "the model directory {} does not exist; check -c, -p and -tr",
            directory.display()
        );
        Ok(directory)
    }
}
