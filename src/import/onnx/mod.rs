//! Loads an ONNX file and lowers it to a [`Graph`] for one window size.

mod attention;
mod broadcast;
mod constant_folding;
mod context;
mod decode;
mod elementwise;
mod layout_ops;
mod matmul;
mod node;
mod reductions;
mod registry;
mod shapes;
mod spatial_ops;
mod tensor;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use candle_core::Tensor;
use rten_onnx::{
    onnx::{GraphProto, ModelProto, NodeProto, TensorProto},
    protobuf::{ProtobufError, ValueReader},
};

use self::{
    context::LoweringContext,
    node::{ImportScope, OnnxNode, Value},
    view::AxisLayout,
};
use super::error_context::replace_message;
use crate::{
    error::{Result, ensure, error, join_display},
    graph::{Graph, TensorShape},
    system::{filesystem::resolve_sibling_path, thread_pool::lock_ignoring_poison},
};

/// The opset in which Resize, Pad and Slice got their current inputs.
const MIN_OPSET: i64 = 11;
const MAX_BATCH_SIZE: usize = 1 << 10;
/// A computed constant may have this many values per voxel of the window, in addition to 2²⁰ values
/// and the number of values stored in the file. SwinUNETR's attention masks have 56 per voxel.
const MAX_CONSTANT_VALUES_PER_VOXEL: usize = 256;

/// A parsed ONNX file whose operators are supported, with its weights. Clones share the data.
#[derive(Clone)]
pub struct OnnxModel {
    /// The graph without its initializers. Its protobuf types are not `Sync`.
    graph: Arc<Mutex<GraphProto>>,
    weights: Vec<(String, Tensor)>,
    /// The directory that external weight paths are relative to.
    directory: Option<PathBuf>,
    /// The ONNX file, unless the model was read from memory, and its external weight files.
    pub files: Vec<PathBuf>,
    pub opset: i64,
    input_name: String,
    layout: AxisLayout,
    pub channels: usize,
    /// The lengths of the input's two or three spatial axes. A dynamic axis is `None`.
    pub size: Vec<Option<usize>>,
}

impl OnnxModel {
    pub fn open(path: &Path) -> Result<OnnxModel> {
        let directory = std::path::absolute(path)?.parent().map(Path::to_owned);
        let file = File::open(path)?;
        let len = path.metadata()?.len();
        let mut onnx =
            OnnxModel::new(decode::decode_model(ValueReader::from_file(file), len), directory)?;
        onnx.files.insert(0, path.into());
        Ok(onnx)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<OnnxModel> {
        OnnxModel::new(decode::decode_model(ValueReader::from_buf(bytes), bytes.len() as u64), None)
    }

    fn new(
        parsed: Result<ModelProto, ProtobufError>,
        directory: Option<PathBuf>,
    ) -> Result<OnnxModel> {
        let describe_corruption = |cause: &str| {
            format!("the file is not a complete ONNX model ({cause}); export or copy it again")
        };
        let model = parsed.map_err(|cause| {
            let message = describe_corruption(&decode::describe_error(&cause));
            error!(CorruptFile, source = cause, "{message}")
        })?;
        let mut graph = model.graph.ok_or_else(|| {
            error!(CorruptFile, "{}", describe_corruption("the graph is missing"))
        })?;
        let standard_opset =
            model.opset_import.iter().find(|opset| node::is_standard_domain(&opset.domain));
        let opset = standard_opset.and_then(|opset| opset.version).unwrap_or(0);

        // Older exporters list the weights among the inputs.
        let is_weight = |name| graph.initializer.iter().any(|weight| &weight.name == name);
        let inputs: Vec<_> = graph.input.iter().filter(|input| !is_weight(&input.name)).collect();
        let [input] = inputs[..] else {
            return Err(error!(
                Unsupported,
                "the model has {} inputs; expected 1; export it with the image as its only input",
                inputs.len()
            ));
        };
        let shape = input
            .r#type
            .as_ref()
            .and_then(|input_type| input_type.tensor_type.as_ref()?.shape.as_ref());
        let dims = shape.iter().flat_map(|shape| &shape.dim);
        let dims: Vec<_> =
            dims.map(|dim| dim.dim_value.filter(|&n| n > 0).map(|n| n as usize)).collect();
        let input_name = input.name.clone().unwrap_or_default();
        let input_shape_error = || {
            let lengths =
                dims.iter().map(|len| len.map_or("dynamic".into(), |len| len.to_string()));
            error!(
                Unsupported,
                "the model's input has shape ({}); expected (batch, channels, two or three spatial \
                 axes); export it with those axes and a fixed number of channels",
                join_display(lengths, ", ")
            )
        };
        let (batch_size, mut size) = match &dims[..] {
            [batch_size, other_dims @ ..] if matches!(other_dims.len(), 3 | 4) => {
                (batch_size.unwrap_or(1), other_dims.to_vec())
            }
            _ => return Err(input_shape_error()),
        };
        ensure!(
            batch_size <= MAX_BATCH_SIZE,
            LimitExceeded,
            "the model's batch size {batch_size} exceeds the limit of {MAX_BATCH_SIZE}; export it \
             with batch size 1"
        );
        let channels_last = is_channels_last(&graph.node, &input_name, &size);
        let channels = size.remove(if channels_last { size.len() - 1 } else { 0 });
        let channels = channels.ok_or_else(input_shape_error)?;
        let layout = AxisLayout { batch_size, spatial_rank: size.len(), channels_last };
        check_supported(&graph, opset)?;
        let files = find_external_files(&graph, directory.as_deref());
        let load = |mut proto: TensorProto| {
            let tensor = tensor::load_tensor(&proto, directory.as_deref())?;
            Ok((proto.name.take().unwrap_or_default(), tensor))
        };
        let weights = graph.initializer.drain(..).map(load).collect::<Result<_>>()?;
        let graph = Arc::new(Mutex::new(graph));
        Ok(OnnxModel {
            graph,
            weights,
            directory,
            files,
            opset,
            input_name,
            layout,
            channels,
            size,
        })
    }

    /// Returns the number of nodes of each operator.
    pub fn count_operators(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for node in &lock_ignoring_poison(&self.graph).node {
            *counts.entry(node::get_operator_name(node)).or_default() += 1;
        }
        counts
    }

    /// Builds the graph for windows of `size`. Its output is the model's largest,
    /// resized to `size`.
    pub fn into_graph(self, size: [usize; 3]) -> Result<Graph> {
        let GraphProto { node: nodes, output, .. } = &*lock_ignoring_poison(&self.graph);
        let input = TensorShape { channels: self.channels, size }.check_limits()?;
        let mut context = LoweringContext::new(input, self.layout, self.opset);
        let mut scope = ImportScope {
            values: BTreeMap::from([(self.input_name, context.input_value())]),
            directory: self.directory.as_deref(),
            max_constant_values: (1 << 20) + MAX_CONSTANT_VALUES_PER_VOXEL * input.voxel_count(),
        };
        self.weights.into_iter().for_each(|(name, tensor)| scope.add_initializer(name, tensor));
        let outputs: Vec<&String> = output.iter().flat_map(|output| &output.name).collect();
        let mut last_use = BTreeMap::new();
        for (index, proto) in nodes.iter().enumerate() {
            last_use.extend(proto.input.iter().map(|name| (name, index)));
        }
        last_use.retain(|name, _| !outputs.contains(name));

        for (index, proto) in nodes.iter().enumerate() {
            let output_count =
                if node::get_operator_name(proto) == "Split" { proto.output.len() } else { 1 };
            for (output, name) in proto.output.iter().enumerate().take(output_count) {
                let value = OnnxNode::new(proto, output, &scope)
                    .and_then(|node| registry::import_node(&mut context, &node));
                let value = value.map_err(|cause| {
                    let operator = node::get_operator_name(proto);
                    let name = proto.name.as_deref().unwrap_or_default();
                    replace_message(
                        &cause,
                        format!("slabwise cannot run the {operator} node '{name}': {cause}"),
                    )
                })?;
                match value {
                    Value::Constant(constant) if proto.input.is_empty() => {
                        scope.add_initializer(name.clone(), constant)
                    }
                    value => _ = scope.values.insert(name.clone(), value),
                }
            }
            for name in proto.input.iter().filter(|name| last_use.get(name) == Some(&index)) {
                scope.values.remove(name);
            }
        }
        context.finish(outputs.into_iter().filter_map(|name| scope.values.get(name)))
    }
}

/// Rejects a graph with an unsupported opset, operator or attribute, and names all of them.
fn check_supported(graph: &GraphProto, opset: i64) -> Result<()> {
    ensure!(
        opset >= MIN_OPSET,
        Unsupported,
        "the model has opset {opset}; export it with opset {MIN_OPSET} or later"
    );
    let operators: BTreeSet<_> = graph
        .node
        .iter()
        .map(node::get_operator_name)
        .filter(|name| !registry::is_supported_operator(name))
        .collect();
    ensure!(
        operators.is_empty(),
        Unsupported,
        "the model uses unsupported operators: {}; docs/onnx.md lists the supported ones",
        join_display(operators, ", ")
    );
    let attributes: BTreeSet<_> =
        graph.node.iter().flat_map(registry::find_unsupported_attributes).collect();
    ensure!(
        attributes.is_empty(),
        Unsupported,
        "the model uses unsupported attributes: {}; export it without them",
        join_display(attributes, ", ")
    );
    Ok(())
}

/// Returns the files in `directory` that store initializers of `graph`.
fn find_external_files(graph: &GraphProto, directory: Option<&Path>) -> Vec<PathBuf> {
    let entries = graph.initializer.iter().flat_map(|tensor| &tensor.external_data);
    let locations = entries.filter(|entry| entry.key.as_deref() == Some("location"));
    let names: BTreeSet<&str> = locations.filter_map(|entry| entry.value.as_deref()).collect();
    let resolve = |name| resolve_sibling_path(&directory?.join("model"), Path::new(name));
    names.into_iter().filter_map(resolve).filter(|path| path.is_file()).collect()
}

/// Returns whether the first node that rearranges the axes of `input` moves the last axis to the
/// channel position. `dims` is the input's shape without the batch axis. For a single channel,
/// Keras's exporter does this with a Reshape.
fn is_channels_last(nodes: &[NodeProto], input: &String, dims: &[Option<usize>]) -> bool {
    let mut name = input;
    for node in nodes {
        if !node.input.contains(name) {
            continue;
        }
        match node::get_operator_name(node).as_str() {
            "Shape" => {}
            "Add" | "Sub" | "Mul" | "Div" | "Cast" | "Identity" | "Clip" | "Pad" => {
                name = node.output.first().unwrap_or(name);
            }
            "Transpose" => {
                let moves_last_axis_first =
                    |perm: &[i64]| perm.get(1) == Some(&(dims.len() as i64));
                return node.attribute.iter().any(|perm| moves_last_axis_first(&perm.ints));
            }
            "Reshape" => return dims[dims.len() - 1] == Some(1) && dims[0] != Some(1),
            _ => break,
        }
    }
    false
}
