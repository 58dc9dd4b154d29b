//! Bindings of `commands`, and the entry point of the `slabwise` script that pip installs.

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

use super::{
    exceptions::SlabwiseError,
    gil,
    keywords::{Keywords, list_keywords, parse_keywords},
    model::{Model, ModelOptions},
    scores::Scores,
};
use crate::{
    commands::{
        Command, DeviceOptions, PredictOptions, RunSummary, ScoreOptions, ValidateOptions,
        console::{Console, ConsoleOptions},
        option_field::Options,
        run_in_current_pool,
    },
    model::Settings,
};

/// Lists the keywords that `slabwise.Model` accepts.
#[pyfunction]
pub fn list_model_options() -> Vec<String> {
    list_keywords::<ModelOptions>()
}

/// Lists the keywords that only `slabwise.Model` can change for a loaded model.
#[pyfunction]
pub fn list_device_options() -> Vec<String> {
    list_keywords::<DeviceOptions>()
}

/// Runs the command line, and returns its exit status.
#[pyfunction]
pub fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| crate::cli::run_arguments(arguments))
}

/// Returns the paths of the label maps, the scores, and the error message of each failure.
#[pyfunction]
pub fn run_command(
    py: Python,
    command: &str,
    keywords: Keywords,
    model: Option<&Model>,
) -> PyResult<(Vec<PathBuf>, Option<Scores>, Vec<String>)> {
    let device_keywords = list_device_options();
    if model.is_some()
        && let Some((name, _)) = keywords.iter().find(|(name, _)| device_keywords.contains(name))
    {
        return Err(SlabwiseError::new_err(format!(
            "`{name}=` cannot change a loaded model; pass it to slabwise.Model instead"
        )));
    }
    let summary = match command {
        "predict" => parse_and_run::<PredictOptions>(py, keywords, model, |options| {
            Some(&options.inference.settings)
        }),
        "validate" => parse_and_run::<ValidateOptions>(py, keywords, model, |options| {
            Some(&options.inference.settings)
        }),
        "score" => parse_and_run::<ScoreOptions>(py, keywords, model, |_| None),
        _ => Err(SlabwiseError::new_err(format!("unknown command '{command}'"))),
    }?;
    Ok((summary.label_paths, summary.scores.map(Scores::from), summary.failures))
}

/// `get_overrides` returns the recipe overrides of a command that runs the model.
fn parse_and_run<T: Command + Options>(
    py: Python,
    keywords: Keywords,
    model: Option<&Model>,
    get_overrides: fn(&T) -> Option<&Settings>,
) -> PyResult<RunSummary> {
    let ConsoleOptions { command, quiet } = parse_keywords::<ConsoleOptions<T>>(keywords)?;
    let lease = model.map(|model| model.lease(py));
    gil::run_without_gil(py, command.get_run_options().get_thread_count(), || {
        let mut console = Console::new(quiet);
        console.prints_errors = false;
        let summary = match lease.zip(get_overrides(&command)) {
            Some((lease, overrides)) => lease.with_model(overrides.clone(), |loaded_model| {
                run_in_current_pool(&command, &mut console, loaded_model)
            }),
            None => run_in_current_pool(&command, &mut console, &mut None),
        }?;
        console.print_summary(&summary).map(|()| summary)
    })
}
