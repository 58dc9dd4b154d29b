//! Defines the result of loading a model, which all loaders share.

use std::path::PathBuf;

use crate::{
    error::{PathContext, Result, ensure, join_display},
    graph::{Graph, TensorShape},
    import::{
        onnx::OnnxModel,
        torch::{Architecture, Checkpoint},
    },
    model::{FrameworkConfig, Settings, fingerprint::serialize_architecture},
    system::fingerprint::{hash_bytes, hash_contents},
};

/// A network with its weights in memory. Clones share the weights.
#[derive(Clone)]
pub enum NetworkSource {
    Onnx(OnnxModel),
    /// An ensemble that outputs the mean of the logits of these checkpoints.
    Torch(Architecture, Vec<Checkpoint>),
}

impl NetworkSource {
    pub fn input_channel_count(&self) -> usize {
        match self {
            NetworkSource::Onnx(onnx) => onnx.channels,
            NetworkSource::Torch(architecture, _) => architecture.channels,
        }
    }

    /// Returns the input size along each of the two or three spatial axes; `None` for a dynamic axis.
    pub fn input_size(&self) -> Vec<Option<usize>> {
        match self {
            NetworkSource::Onnx(onnx) => onnx.size.clone(),
            NetworkSource::Torch(architecture, _) => vec![None; architecture.spatial_rank],
        }
    }

    /// Hashes the structure and the weight files.
    fn compute_fingerprint(&self) -> Result<String> {
        let (structure, files) = match self {
            NetworkSource::Onnx(onnx) => (String::new(), onnx.files.clone()),
            NetworkSource::Torch(architecture, checkpoints) => (
                serialize_architecture(architecture).to_string(),
                checkpoints.iter().map(|checkpoint| checkpoint.path.clone()).collect(),
            ),
        };
        Ok(hash_bytes(structure + &hash_contents(&files)?))
    }

    /// Builds the graph for windows of `size`. An ensemble becomes a single graph, so that its
    /// members share one arena and are blended once.
    pub fn into_graph(self, size: [usize; 3]) -> Result<Graph> {
        let (architecture, checkpoints) = match self {
            NetworkSource::Onnx(onnx) => return onnx.into_graph(size),
            NetworkSource::Torch(architecture, checkpoints) => (architecture, checkpoints),
        };
        let mut graph =
            Graph::new(TensorShape { channels: architecture.channels, size }.check_limits()?);
        let mut sum = None;
        let fraction = 1.0 / checkpoints.len() as f32;
        for Checkpoint { path, mut weights, .. } in checkpoints {
            let mut add_checkpoint = || {
                let logits = architecture.build(&mut graph, &mut weights)?;
                let weighted_logits = graph.add_scalar_affine(logits, fraction, 0.0);
                sum.map_or(Ok(weighted_logits), |sum| graph.add_sum(sum, weighted_logits))
            };
            sum = Some(add_checkpoint().with_path(&path)?);
        }
        graph.set_output(sum.unwrap_or(0));
        Ok(graph)
    }
}

/// The contents of a model's files. A model can be compiled from it without reading them again.
#[derive(Clone)]
pub struct ModelDefinition {
    pub network: NetworkSource,
    pub settings: Settings,
    pub framework: FrameworkConfig,
    /// The file that the settings come from, if there is one.
    pub recipe_path: Option<PathBuf>,
    pub network_fingerprint: String,
}

impl ModelDefinition {
    pub(super) fn new(
        network: NetworkSource,
        settings: Settings,
        framework: FrameworkConfig,
        recipe_path: Option<PathBuf>,
    ) -> Result<ModelDefinition> {
        TensorShape { channels: network.input_channel_count(), size: [1; 3] }.check_limits()?;
        let network_fingerprint = network.compute_fingerprint()?;
        Ok(ModelDefinition { network, settings, framework, recipe_path, network_fingerprint })
    }

    /// Replaces the model's settings with those that are set in `overrides`.
    pub fn with_overrides(mut self, overrides: &Settings) -> Result<ModelDefinition> {
        if self.framework.reader.is_nnunet() {
            check_nnunet_overrides(&self.settings, overrides)?;
        }
        self.settings = overrides.clone().merge_defaults(self.settings);
        Ok(self)
    }
}

/// Rejects `overrides` that contradict an nnU-Net model's plans, which `settings` come from.
fn check_nnunet_overrides(settings: &Settings, overrides: &Settings) -> Result<()> {
    let mut keys = overrides.list_preprocessing_keys();
    // The plans of a model whose reader does not reorient do not specify an orientation.
    if settings.orientation.is_none() || settings.orientation == overrides.orientation {
        keys.retain(|key| *key != "orientation");
    }
    ensure!(
        keys.is_empty(),
        Invalid,
        "an nnU-Net model's plans determine {}; remove {}",
        join_display(&keys, ", "),
        join_display(keys.iter().map(|key| format!("`{key}=`")), ", ")
    );
    Ok(())
}
