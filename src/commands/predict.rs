//! The `predict` command.

use std::path::{Path, PathBuf};

use super::{
    PredictOptions, RunObserver, RunOptions, RunSummary,
    batch_run::{load_model, predict_cases},
    context::{Command, RunContext, run_command},
};
use crate::{batch::CaseList, error::Result, model::Model};

/// Writes a label map for each input image, and skips the cases that are up to date.
pub fn predict(options: &PredictOptions, observer: &mut dyn RunObserver) -> Result<RunSummary> {
    run_command(options, observer)
}

impl Command for PredictOptions {
    fn get_run_options(&self) -> &RunOptions {
        &self.inference.run
    }

    fn execute(&self, context: &mut RunContext, loaded_model: &mut Option<Model>) -> Result<()> {
        let PredictOptions { output, inference, .. } = self;
        let excluded_paths: Vec<&Path> =
            inference.previous.iter().chain([output]).map(PathBuf::as_path).collect();
        let mut cases = CaseList::find(&inference.inputs, &excluded_paths)?;
        let model = load_model(inference, &mut cases, context, loaded_model)?;
        cases.assign_output_path(output, model.recipe().read_mode(1))?;
        cases.skip_images_in_output(output)?;
        if self.probabilities {
            cases.add_probabilities(false)?;
        }
        if self.masks {
            cases.add_masks()?;
        }
        if self.preview {
            cases.add_previews()?;
        }
        predict_cases(inference, &cases, model, context)
    }
}
