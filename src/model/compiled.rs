//! Compiles a model definition for a backend, with one window size.

use std::{path::Path, sync::Arc};

use super::{loader::ModelDefinition, resolved::ResolvedModel, spec::ModelSpec};
use crate::{
    backend::{Backend, Engine},
    error::{PathContext, Result},
    geometry::AxisOrder,
    graph::{Graph, TensorShape, optimize},
    tiling::Head,
};

/// A network that is compiled for one backend and one window size.
pub(super) struct CompiledNetwork {
    pub spec: Arc<ModelSpec>,
    /// The shape of one window, in the network's axis order.
    pub input_shape: TensorShape,
    /// Runs the network, except for `head`.
    pub engine: Box<dyn Engine>,
    /// The final per-voxel linear layer, if it was split off to be applied after blending.
    pub head: Option<Head>,
}

/// A network whose graph is built and optimized, which needs no backend.
pub(super) struct PreparedNetwork {
    spec: Arc<ModelSpec>,
    input_shape: TensorShape,
    graph: Graph,
    head: Option<Head>,
}

impl PreparedNetwork {
    /// `path` identifies the model in reports and errors. It is not read.
    pub fn new(path: &Path, definition: ModelDefinition) -> Result<PreparedNetwork> {
        let prepare = || -> Result<PreparedNetwork> {
            let network_fingerprint = definition.network_fingerprint.clone();
            let recipe_path = definition.recipe_path.clone();
            let ResolvedModel { recipe, mut graph, output } = ResolvedModel::new(definition)?;
            let input_shape = graph.input_shape();
            let head =
                optimize::split_head(&mut graph)?.map(|head| Head::new(head.weights, head.bias));
            if recipe.graph_axis_order() != AxisOrder::IDENTITY {
                optimize::permute_axes(&mut graph, recipe.graph_axis_order().axes)?;
            }
            let spec = Arc::new(ModelSpec {
                recipe,
                output,
                blended_channel_count: graph.output_node().shape.channels,
                flops: graph.count_flops(),
                network_fingerprint,
                path: path.into(),
                recipe_path,
            });
            Ok(PreparedNetwork { spec, input_shape, graph, head })
        };
        prepare().with_path(path)
    }

    pub fn compile(self, backend: &Backend) -> Result<CompiledNetwork> {
        let PreparedNetwork { spec, input_shape, graph, head } = self;
        let view_count = spec.recipe.tiling.list_views(AxisOrder::IDENTITY).len();
        // A GPU error concerns the device, not the model's file.
        let engine = backend.compile(graph, view_count).map_err(|error| {
            if error.is_gpu_error() { error } else { error.with_path(&spec.path) }
        })?;
        Ok(CompiledNetwork { spec, input_shape, engine, head })
    }
}
