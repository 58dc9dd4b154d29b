//! Finds the parts of a bundle's configuration that inference uses.

use serde_json::Value;

use super::{component::Component, config::BundleConfig};
use crate::error::{Result, ensure, error};

/// The handlers of an evaluator that cannot change its predictions.
const PASSIVE_HANDLERS: [&str; 8] = [
    "CheckpointLoader",
    "CheckpointSaver",
    "GarbageCollector",
    "LogfileHandler",
    "MetricsSaver",
    "StatsHandler",
    "TensorBoardImageHandler",
    "TensorBoardStatsHandler",
];

/// The parts of a configuration that inference uses, with their references unresolved.
pub struct Workflow {
    pub preprocessing: Option<Value>,
    pub network: Option<Value>,
    pub inferer: Option<Value>,
    pub postprocessing: Option<Value>,
}

/// Returns the component that `value` resolves to, unless it is missing, null or disabled.
fn find_component<'a>(
    config: &'a BundleConfig,
    value: Option<&Value>,
) -> Result<Option<Component<'a>>> {
    Ok(Component::list(config, value.unwrap_or(&Value::Null), 0)?.pop())
}

impl Workflow {
    /// Finds the parts that the evaluator and its dataset refer to. Without those, the parts are
    /// the top-level entries with the conventional names.
    pub fn find(config: &BundleConfig) -> Result<Workflow> {
        let get_entry = |key: &str| config.root.entries.get(key).cloned();
        let mut workflow = Workflow {
            preprocessing: get_entry("preprocessing"),
            network: get_entry("network").or(get_entry("network_def")),
            inferer: get_entry("inferer"),
            postprocessing: get_entry("postprocessing"),
        };
        let mut dataset = get_entry("dataset");
        if let Some(mut evaluator) = find_component(config, get_entry("evaluator").as_ref())? {
            ensure!(
                evaluator.name() == "SupervisedEvaluator",
                Unsupported,
                "the evaluator {} is not supported",
                evaluator.name()
            );
            workflow.network = evaluator.take_unresolved("network").or(workflow.network);
            workflow.inferer = evaluator.take_unresolved("inferer");
            workflow.postprocessing = evaluator.take_unresolved("postprocessing");
            let loader =
                find_component(config, evaluator.take_unresolved("val_data_loader").as_ref())?;
            if let Some(mut loader) = loader {
                ensure!(
                    loader.is_built_in,
                    Unsupported,
                    "the data loader {} is not supported",
                    loader.name()
                );
                dataset = loader.take_unresolved("dataset");
            }
            check_evaluator(config, &mut evaluator)?;
        }
        if let Some(mut dataset) = find_component(config, dataset.as_ref())? {
            ensure!(
                dataset.is_built_in,
                Unsupported,
                "the dataset {} is not supported",
                dataset.name()
            );
            workflow.preprocessing = dataset.take_unresolved("transform");
        }
        Ok(workflow)
    }
}

fn check_evaluator(config: &BundleConfig, evaluator: &mut Component) -> Result<()> {
    let handlers = evaluator.take_unresolved("val_handlers").unwrap_or_default();
    for handler in Component::list(config, &handlers, 0)? {
        ensure!(
            PASSIVE_HANDLERS.contains(&handler.name()),
            Unsupported,
            "the handler {} is not supported",
            handler.name()
        );
    }
    evaluator.expect("mode", &["eval".into()])?;
    evaluator.expect("iteration_update", &[])?;
    evaluator.expect("decollate", &[true.into()])?;
    evaluator.finish(
        "device epoch_length non_blocking key_val_metric additional_metrics metric_cmp_fn amp \
         event_names event_to_attr to_kwargs amp_kwargs compile compile_kwargs",
    )
}

/// Finds the dictionary key of the entry that `transforms` process: `standard_key`, which MONAI's
/// evaluator uses, or else the only key that is not among `other_keys`.
pub fn find_data_key(
    transforms: &mut [Component],
    standard_key: &str,
    other_keys: &[&str],
) -> Result<String> {
    let mut keys =
        transforms.iter_mut().map(Component::peek_keys).collect::<Result<Vec<_>>>()?.concat();
    keys.retain(|key| !other_keys.contains(&key.as_str()));
    keys.sort();
    keys.dedup();
    if keys.is_empty() || keys.iter().any(|key| key == standard_key) {
        return Ok(standard_key.into());
    }
    match &keys[..] {
        [key] => Ok(key.clone()),
        _ => Err(error!(
            Unsupported,
            "the transforms use the keys {keys:?}, but expected {standard_key} or a single other key"
        )),
    }
}
