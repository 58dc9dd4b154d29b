//! The `nnunet-predict` command, which reads and writes the files that nnUNetv2_predict does.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use super::{
    InferenceOptions, RunOptions,
    batch_run::{load_model, predict_cases},
    context::{Command, RunContext},
};
use crate::{
    batch::CaseList,
    error::{PathContext, Result, error, join_display},
    model::{
        Model,
        loader::nnunet::{Dataset, find_variant_directory},
    },
    system::filesystem::write_atomically,
};

pub struct NnunetPredictOptions {
    /// `inputs` is one directory, and `model` is the result of [`resolve_model_directory`].
    pub inference: InferenceOptions,
    pub output_directory: PathBuf,
    pub save_probabilities: bool,
    /// The contents of `predict_from_raw_data_args.json`.
    pub arguments_json: Vec<u8>,
}

impl Command for NnunetPredictOptions {
    fn get_run_options(&self) -> &RunOptions {
        &self.inference.run
    }

    fn execute(&self, context: &mut RunContext, loaded_model: &mut Option<Model>) -> Result<()> {
        let model_directory = self.inference.model.clone().unwrap_or_default();
        let mut cases = find_cases(&self.inference.inputs[0], &model_directory)?;
        let model = load_model(&self.inference, &mut cases, context, loaded_model)?;
        cases.assign_output_directory(&self.output_directory, true)?;
        cases.keep_bmp_extension()?;
        if self.save_probabilities {
            cases.add_probabilities(true)?;
        }
        self.write_metadata_files(&model_directory)?;
        predict_cases(&self.inference, &cases, model, context)
    }
}

impl NnunetPredictOptions {
    /// nnU-Net's ensembling and postprocessing read `dataset.json` and `plans.json` from the output.
    fn write_metadata_files(&self, model_directory: &Path) -> Result<()> {
        let write = |name: &str, bytes: &[u8]| {
            let path = self.output_directory.join(name);
            write_atomically(&path, |file| Ok(file.write_all(bytes)?)).with_path(&path)
        };
        for name in ["dataset.json", "plans.json"] {
            let path = model_directory.join(name);
            write(name, &fs::read(&path).with_path(&path)?)?;
        }
        write("predict_from_raw_data_args.json", &self.arguments_json)
    }
}

/// Like nnU-Net, ignores subdirectories, and prefers files with the dataset's extension.
fn find_cases(input_directory: &Path, model_directory: &Path) -> Result<CaseList> {
    let extension = Dataset::read(&model_directory.join("dataset.json"))?.extension;
    let subdirectories = list_subdirectories(input_directory)?;
    let excluded_paths: Vec<&Path> = subdirectories.iter().map(PathBuf::as_path).collect();
    let mut cases = CaseList::find(&[input_directory.into()], &excluded_paths)?;
    cases.prefer_extension(&extension);
    Ok(cases)
}

fn list_subdirectories(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).with_path(directory)?.flatten();
    Ok(entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect())
}

/// Finds a dataset, by name or number, in the directory that `nnUNet_results` names.
pub fn find_dataset_directory(dataset: &str) -> Result<PathBuf> {
    let results_directory = PathBuf::from(std::env::var_os("nnUNet_results").ok_or_else(|| {
        error!(
            Invalid,
            "the environment variable nnUNet_results is not set; set it to the directory of \
             trained models, or pass -m"
        )
    })?);
    let matches_dataset = |name: &&str| match dataset.parse::<u32>() {
        Ok(number) => name.starts_with(&format!("Dataset{number:03}_")),
        Err(_) => *name == dataset,
    };
    let subdirectories = list_subdirectories(&results_directory)?;
    let names = subdirectories.iter().filter_map(|path| path.file_name()?.to_str());
    match names.filter(matches_dataset).collect::<Vec<_>>()[..] {
        [name] => Ok(results_directory.join(name)),
        [] => Err(error!(
            Io,
            source = ErrorKind::NotFound,
            "the directory contains no dataset {dataset}; check -d and nnUNet_results"
        )),
        ref names => Err(error!(
            Invalid,
            "dataset {dataset} matches {}; pass the full name to -d",
            join_display(names, " and ")
        )),
    }
    .with_path(&results_directory)
}

/// Returns the model directory inside a model hub download, or `directory` itself.
pub fn resolve_model_directory(directory: PathBuf) -> Result<PathBuf> {
    match directory.join("model_info.json").is_file() {
        true => find_variant_directory(&directory).with_path(&directory),
        false => Ok(directory),
    }
}
