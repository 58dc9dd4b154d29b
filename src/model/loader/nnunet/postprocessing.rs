//! Reads the steps that `nnUNetv2_determine_postprocessing` selects, from postprocessing.json or,
//! before nnU-Net 2.9, postprocessing.pkl.

use std::{fs, path::Path};

use serde_json::{Map, Value};

use crate::{
    error::{Result, ensure, error},
    import::torch::pickle::{Pickle, PickleValue},
    model::{Largest, loader::config_object::ConfigObject},
};

const SUPPORTED_FUNCTION: &str = "remove_all_but_largest_component_from_segmentation";
/// The nesting limit of a step's arguments: a dictionary of lists of regions.
const MAX_DEPTH: u8 = 3;

/// A call of a postprocessing function.
struct PostprocessingStep {
    function: String,
    arguments: Map<String, Value>,
}

pub fn read_postprocessing(path: &Path) -> Result<Largest> {
    let steps = if path.extension().is_some_and(|extension| extension == "json") {
        let mut file = ConfigObject::read(path)?;
        let functions: Vec<String> = file.require("postprocessing_fns")?;
        let arguments: Vec<_> = file.require("postprocessing_kwargs")?;
        (functions.into_iter().zip(arguments))
            .map(|(function, arguments)| PostprocessingStep { function, arguments })
            .collect()
    } else {
        read_pickled_steps(Pickle::parse(&fs::read(path)?)?.root()).ok_or_else(|| {
            error!(Invalid, "the file is not an nnU-Net postprocessing file; list the labels with `largest=` instead")
        })?
    };
    steps.into_iter().map(parse_step).collect::<Result<_>>().map(Largest::Of)
}

/// Returns the labels whose union the step reduces to its largest component.
fn parse_step(PostprocessingStep { function, arguments }: PostprocessingStep) -> Result<Vec<u16>> {
    ensure!(
        function == SUPPORTED_FUNCTION,
        Unsupported,
        "slabwise cannot reproduce the postprocessing step {function}; only {SUPPORTED_FUNCTION} is supported"
    );
    let mut arguments = ConfigObject::new("a postprocessing step", arguments);
    let value: Value = arguments.require("labels_or_regions")?;
    arguments.expect("background_label", &[0.into()])?;
    arguments.reject_remaining()?;
    let regions = arguments.convert_list::<Value>("labels_or_regions", &value)?;
    let labels = regions.iter().map(|region| arguments.convert_list("labels_or_regions", region));
    Ok(labels.collect::<Result<Vec<_>>>()?.concat())
}

fn read_pickled_steps(root: PickleValue) -> Option<Vec<PostprocessingStep>> {
    let read_step = |(function, arguments): (PickleValue, PickleValue)| {
        let to_entry = |(key, item): (&str, _)| Some((key.into(), to_json(item, MAX_DEPTH - 1)?));
        Some(PostprocessingStep {
            function: function.as_global_name()?.into(),
            arguments: arguments.entries().map(to_entry).collect::<Option<_>>()?,
        })
    };
    root.item(0)?.items()?.zip(root.item(1)?.items()?).map(read_step).collect()
}

/// Converts an integer, or lists of integers that are nested no deeper than `depth`.
fn to_json(item: PickleValue, depth: u8) -> Option<Value> {
    match item.items() {
        Some(items) => items.map(|item| to_json(item, depth.checked_sub(1)?)).collect(),
        None => item.as_usize().map(Value::from),
    }
}
