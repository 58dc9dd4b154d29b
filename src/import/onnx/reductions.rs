//! Lowers normalizations, softmax, ArgMax and reductions.

use super::{
    context::LoweringContext,
    elementwise::read_per_channel,
    node::{OnnxNode, Value, normalize_index},
    view::{BATCH_AXIS, CHANNEL_AXIS, FeatureMap, TensorView},
};
use crate::{
    error::{Result, ensure, error},
    graph::{
        ArgMaxTies, BinaryOp, ChannelOp, ConvGeometry, GlobalPool, Op, TensorShape, UnaryOp,
        ops::BatchNormParameters,
    },
};

/// Returns the node ID of the first input, whose dimensions `dims` must be exactly its channels.
fn require_channel_dims(
    context: &LoweringContext,
    node: &OnnxNode,
    dims: std::ops::Range<usize>,
) -> Result<usize> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let channels = context.graph.shape(node_id).channels;
    ensure!(
        dims.end <= view.dims.len() && view.are_channels(dims.clone(), channels)?,
        Unsupported,
        "the operator is supported over the channels only, but is applied to axes \
         {dims:?} of shape {:?}",
        view.dims
    );
    Ok(node_id)
}

pub fn lower_batch_norm(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let training_mode = node.int_attribute("training_mode", 0);
    ensure!(
        training_mode == 0,
        Unsupported,
        "the attribute training_mode is {training_mode}; expected 0; call eval() before exporting"
    );
    let channels = context.graph.shape(require_channel_dims(context, node, 1..2)?).channels;
    let read_parameter = |input| node.floats_exact(input, channels);
    let parameters = BatchNormParameters {
        scale: read_parameter(1)?,
        shift: read_parameter(2)?,
        mean: read_parameter(3)?,
        variance: read_parameter(4)?,
    };
    context.map_first_input(node, |graph, node_id| {
        Ok(graph.add_batch_norm(node_id, parameters, node.float_attribute("epsilon", 1e-5)))
    })
}

/// Lowers GroupNormalization and InstanceNormalization. Exporters also write a group norm as an
/// instance norm of a feature map that is reshaped to (batch, groups, -1).
pub fn lower_group_norm(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let shape = context.graph.shape(node_id);
    let is_in_order = context.layout.create_view(shape).reshaped(view.dims.clone()) == *view;
    let axis_1_len = match view.dims[..] {
        [batch, axis_1_len, _, ..] if is_in_order && batch == context.layout.batch_size => {
            axis_1_len
        }
        _ => {
            return Err(error!(
                Unsupported,
                "the input, of shape {:?}, is not in channels-first order", view.dims
            ));
        }
    };
    let groups = node.int_attribute("num_groups", axis_1_len as i64) as usize;
    let read_parameter = |input| {
        let values = node.floats_input(input)?;
        ensure!(
            [groups, axis_1_len].contains(&values.len()),
            Invalid,
            "input {input} has {} values; expected {groups} or {axis_1_len}",
            values.len()
        );
        Ok((0..shape.channels).map(|c| values[c * values.len() / shape.channels]).collect())
    };
    context.map_first_input(node, |graph, node_id| {
        let normalized =
            graph.add_group_norm(node_id, groups, node.float_attribute("epsilon", 1e-5))?;
        Ok(graph.add_affine(normalized, read_parameter(1)?, read_parameter(2)?))
    })
}

pub fn lower_layer_norm(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let shape = context.graph.shape(node_id);
    require_channel_dims(context, node, node.axis_attribute(-1)?..view.dims.len())?;
    let read_parameter = |input| read_per_channel(node.constant_input(input)?, view, shape);
    let scale = read_parameter(1)?;
    let shift = if node.has_input(2) { read_parameter(2)? } else { vec![0.0; shape.channels] };
    context.map_first_input(node, |graph, node_id| {
        let normalized = graph.add_same_shape(
            Op::Channel(ChannelOp::LayerNorm(node.float_attribute("epsilon", 1e-5))),
            node_id,
        );
        Ok(graph.add_affine(normalized, scale, shift))
    })
}

pub fn lower_softmax(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    // Before opset 13, the default axis is 1 and the softmax also covers all following axes.
    let axis = node.axis_attribute(if context.opset < 13 { 1 } else { -1 })?;
    let rank = node.input_dims(0)?.len();
    let dims = axis..if context.opset < 13 { rank } else { axis + 1 };
    let op = if node.operator == "Softmax" { ChannelOp::Softmax } else { ChannelOp::LogSoftmax };
    if let (Value::Attention(scores), ChannelOp::Softmax) = (node.input(0)?, op) {
        ensure!(
            axis == rank - 1,
            Unsupported,
            "the softmax of attention scores is over axis {axis}; expected the key axis {}",
            rank - 1
        );
        return scores.apply_softmax().map(Value::from);
    }
    require_channel_dims(context, node, dims)?;
    context
        .map_first_input(node, |graph, node_id| Ok(graph.add_same_shape(Op::Channel(op), node_id)))
}

pub fn lower_argmax(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let axis = node.axis_attribute(0)?;
    ensure!(
        context.find_layout(node_id, view).is_some(),
        Unsupported,
        "the input, of shape {:?}, is reshaped or transposed; expected the image's axes",
        view.dims
    );
    let ties = if node.int_attribute("select_last_index", 0) == 0 {
        ArgMaxTies::First
    } else {
        ArgMaxTies::Last
    };
    require_channel_dims(context, node, axis..axis + 1).map(|node_id| Value::Labels(node_id, ties))
}

pub fn lower_reduce(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { mut node_id, ref view } = node.feature_map_input(0)?;
    let rank = view.dims.len();
    let mut dim_ranges = view.dim_ranges()?;
    let axes = node.ints_input_or_attribute("axes", 1)?.filter(|axes| !axes.is_empty());
    let dims: Vec<usize> = match axes {
        Some(axes) => axes.into_iter().map(|a| normalize_index(a, rank)).collect::<Result<_>>()?,
        None if node.int_attribute("noop_with_empty_axes", 0) != 0 => {
            // The L2 norm of a single value is its absolute value.
            return match node.operator.as_str() {
                "ReduceL2" => {
                    context.map_first_input(node, |graph, id| Ok(graph.add_leaky_relu(id, -1.0)))
                }
                _ => node.input(0).cloned(),
            };
        }
        None => (if node.operator == "GlobalAveragePool" { 2 } else { 0 }..rank).collect(),
    };
    let mut reduced_lengths = [1; 5];
    for range in dims.iter().flat_map(|&dim| std::mem::take(&mut dim_ranges[dim])) {
        reduced_lengths[range.axis] *= range.len;
    }
    let shape = context.graph.shape(node_id);
    let graph = &mut context.graph;
    let lengths = context.layout.axis_lengths(shape);
    ensure!(
        reduced_lengths[BATCH_AXIS] == 1
            && (0..5).all(|axis| [1, lengths[axis]].contains(&reduced_lengths[axis])),
        Unsupported,
        "axes {dims:?} of shape {:?} are reduced; only complete spatial or channel axes of a \
         feature map are supported",
        view.dims
    );
    let kernel = [0, 1, 2].map(|axis| reduced_lengths[axis]);
    let count = reduced_lengths.iter().product::<usize>();
    let is_l2 = node.operator == "ReduceL2";
    let is_global = kernel == shape.size;
    if is_l2 && is_global && reduced_lengths[CHANNEL_AXIS] == 1 {
        let pool = Op::GlobalPool(GlobalPool::RootMeanSquare);
        node_id = graph.push_node(pool, &[node_id], TensorShape { size: [1; 3], ..shape });
    } else {
        if is_l2 {
            node_id = graph.push_node(Op::Binary(BinaryOp::Mul), &[node_id, node_id], shape);
        }
        if kernel != [1; 3] {
            let size = std::array::from_fn(|axis| shape.size[axis] / kernel[axis]);
            node_id = match is_global {
                true => graph.push_node(
                    Op::GlobalPool(GlobalPool::Mean),
                    &[node_id],
                    TensorShape { size, ..shape },
                ),
                false => {
                    graph.add_average_pool(node_id, ConvGeometry::non_overlapping(kernel), size)?
                }
            };
        }
        if reduced_lengths[CHANNEL_AXIS] > 1 {
            node_id =
                graph.add_channel_projection(node_id, 1, |_, _| 1.0 / shape.channels as f32)?;
        }
        if is_l2 {
            node_id = graph.add_unary(UnaryOp::Sqrt, node_id);
        }
    }
    match node.operator.as_str() {
        "ReduceSum" => node_id = graph.add_scalar_affine(node_id, count as f32, 0.0),
        "ReduceL2" => node_id = graph.add_scalar_affine(node_id, (count as f32).sqrt(), 0.0),
        _ => {}
    }
    let is_kept = |dim: &usize| node.int_attribute("keepdims", 1) != 0 || !dims.contains(dim);
    Ok(Value::feature_map(
        node_id,
        TensorView::new((0..rank).filter(is_kept).map(|dim| dim_ranges[dim].clone()).collect()),
    ))
}
