//! Lowers activations, arithmetic and other elementwise operators.

use candle_core::{DType, Tensor};
use rten_onnx::onnx::DataType;

use super::{
    broadcast::{broadcast_dims, pad_rank},
    context::LoweringContext,
    layout_ops,
    node::{OnnxNode, Value},
    tensor::get_dtypes,
    view::{BATCH_AXIS, CHANNEL_AXIS, FeatureMap, StridedRange, TensorView, iter_coordinates},
};
use crate::{
    error::{Result, ensure, error},
    graph::{BinaryOp, Op, Pointwise, TensorShape, UnaryOp},
};

pub fn lower_unary(context: &mut LoweringContext, node: &OnnxNode, op: UnaryOp) -> Result<Value> {
    context.map_first_input(node, |graph, node_id| Ok(graph.add_unary(op, node_id)))
}

pub fn lower_leaky_relu(
    context: &mut LoweringContext,
    node: &OnnxNode,
    slope: f32,
) -> Result<Value> {
    context.map_first_input(node, |graph, node_id| Ok(graph.add_leaky_relu(node_id, slope)))
}

pub fn lower_elu(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    lower_unary(context, node, UnaryOp::Elu(node.float_attribute("alpha", 1.0)))
}

pub fn lower_gelu(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    match node.choice_attribute("approximate", &["none", "tanh"])? {
        "tanh" => lower_unary(context, node, UnaryOp::GeluTanh),
        _ => lower_unary(context, node, UnaryOp::Gelu),
    }
}

pub fn lower_neg(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    context.map_first_input(node, |graph, node_id| Ok(graph.add_scalar_affine(node_id, -1.0, 0.0)))
}

/// Lowers Dropout, which is the identity in inference mode.
pub fn lower_dropout(_: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    ensure!(
        !node.has_input(2) || node.ints_input(2)? == [0],
        Unsupported,
        "the input training_mode is true; expected false; call eval() before exporting"
    );
    node.input(0).cloned()
}

/// Lowers a Cast of labels, or to a floating-point type, to the identity.
pub fn lower_cast(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let data_type = DataType(node.int_attribute("to", 0) as i32);
    match node.input(0)? {
        labels @ Value::Labels(node_id, _) => {
            let max_label = context.graph.shape(*node_id).channels - 1;
            let max_exact_integer = match data_type {
                DataType::BOOL => 1,
                DataType::INT8 => 127,
                DataType::UINT8 => 255,
                DataType::BFLOAT16 => 256,
                DataType::FLOAT16 => 2048,
                DataType::INT16 => 32767,
                DataType::UINT16
                | DataType::INT32
                | DataType::UINT32
                | DataType::INT64
                | DataType::UINT64
                | DataType::FLOAT
                | DataType::DOUBLE => usize::MAX,
                _ => 0,
            };
            ensure!(
                max_label <= max_exact_integer,
                Unsupported,
                "the labels 0 to {max_label} are cast to {}, which cannot represent them; export the model with logits as its output",
                data_type.name().unwrap_or("an unknown type")
            );
            Ok(labels.clone())
        }
        value if get_dtypes(data_type)?.compute.is_float() => Ok(value.clone()),
        _ => Err(error!(
            Unsupported,
            "the attribute 'to' is {}; a feature map can only be cast to a floating-point type; \
             export the model with logits as its output",
            data_type.name().unwrap_or("unknown")
        )),
    }
}

pub fn lower_prelu(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let slope = read_per_channel(node.constant_input(1)?, view, context.graph.shape(node_id))?;
    context.map_first_input(node, |graph, node_id| {
        Ok(graph.add_same_shape(Op::Pointwise(Pointwise::LeakyRelu(slope)), node_id))
    })
}

pub fn lower_clip(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let read_bound = |input, default| match node.has_input(input) {
        true => node.floats_exact(input, 1).map(|value| value[0]),
        false => Ok(default),
    };
    lower_unary(context, node, UnaryOp::Clip(read_bound(1, f32::MIN)?, read_bound(2, f32::MAX)?))
}

pub fn lower_hard_sigmoid(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    context.map_first_input(node, |graph, node_id| {
        let scaled = graph.add_scalar_affine(
            node_id,
            node.float_attribute("alpha", 0.2),
            node.float_attribute("beta", 0.5),
        );
        Ok(graph.add_unary(UnaryOp::Clip(0.0, 1.0), scaled))
    })
}

pub fn lower_pow(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let exponent = node.floats_exact(1, 1)?[0];
    context.map_first_input(node, |graph, node_id| {
        let shape = graph.shape(node_id);
        let multiply = Op::Binary(BinaryOp::Mul);
        let positive_power = match exponent.abs() {
            0.5 => graph.add_unary(UnaryOp::Sqrt, node_id),
            power @ (1.0 | 2.0 | 3.0 | 4.0) => (1..power as u8).fold(node_id, |product, _| {
                graph.push_node(multiply.clone(), &[product, node_id], shape)
            }),
            _ => {
                return Err(error!(
                    Unsupported,
                    "the exponent is {exponent}; expected ±0.5 or a nonzero integer from -4 to 4"
                ));
            }
        };
        Ok(if exponent < 0.0 {
            graph.add_unary(UnaryOp::Reciprocal, positive_power)
        } else {
            positive_power
        })
    })
}

/// Returns the ranges of `view` along which `constant` varies when it is broadcast to the view.
fn find_varying_ranges(constant: &Tensor, view: &TensorView) -> Result<Vec<StridedRange>> {
    let dims = pad_rank(constant.dims(), view.dims.len());
    ensure!(
        broadcast_dims(&[&dims, &view.dims])? == view.dims,
        Unsupported,
        "the constant of shape {dims:?} is larger than the feature map of shape {:?}",
        view.dims
    );
    if constant.elem_count() == 1 {
        return Ok(vec![]);
    }
    let dim_ranges = view.dim_ranges()?.into_iter().zip(dims);
    Ok(dim_ranges.filter(|(_, len)| *len > 1).flat_map(|(ranges, _)| ranges).collect())
}

/// Broadcasts `constant` to `view`, and returns the values in channels-last order for `shape`.
/// `shape` is that of the view's feature map, or that of one voxel of it.
fn broadcast_constant(
    constant: &Tensor,
    view: &TensorView,
    shape: TensorShape,
) -> Result<Vec<f32>> {
    let values: Vec<f32> = constant.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    let varying = find_varying_ranges(constant, view)?;
    let [_, height, width] = shape.size;
    let is_repeated = |range: &StridedRange| {
        let is_within =
            |outer: &StridedRange| (outer.stride..outer.stride * outer.len).contains(&range.stride);
        (range.axis == CHANNEL_AXIS || range.axis < 3 && shape.voxel_count() > 1)
            && !varying.iter().any(|outer| outer.axis == range.axis && is_within(outer))
    };
    let repeated: Vec<StridedRange> = match constant.elem_count() {
        1 => return Ok(vec![values[0]; shape.channels * shape.voxel_count()]),
        _ => view.dim_ranges()?.into_iter().flatten().filter(is_repeated).collect(),
    };
    let offset = |[z, y, x, c, _]: [usize; 5]| ((z * height + y) * width + x) * shape.channels + c;
    let repeats: Vec<usize> = iter_coordinates(&repeated).map(offset).collect();
    let mut result = vec![0.0; shape.channels * shape.voxel_count()];
    for (coordinates, value) in iter_coordinates(&varying).zip(values) {
        ensure!(
            coordinates[BATCH_AXIS] == 0 || result[offset(coordinates)] == value,
            Unsupported,
            "the constant varies along the batch axis; expected the same values for every \
             batch item"
        );
        repeats.iter().for_each(|repeat| result[offset(coordinates) + repeat] = value);
    }
    Ok(result)
}

fn is_per_channel(constant: &Tensor, view: &TensorView) -> Result<bool> {
    Ok(find_varying_ranges(constant, view)?.iter().all(|range| range.axis >= CHANNEL_AXIS))
}

pub fn read_per_channel(
    constant: &Tensor,
    view: &TensorView,
    shape: TensorShape,
) -> Result<Vec<f32>> {
    ensure!(
        is_per_channel(constant, view)?,
        Unsupported,
        "the constant has shape {:?}; expected a scalar or one value per channel",
        constant.dims()
    );
    broadcast_constant(constant, view, TensorShape { size: [1; 3], ..shape })
}

pub fn lower_arithmetic(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let operator = node.operator.as_str();
    let Some(constant_index) =
        (0..2).find(|&constant_index| node.constant_input(constant_index).is_ok())
    else {
        return lower_binary(context, node);
    };
    let constant = node.constant_input(constant_index)?;
    if let Value::Attention(scores) = node.input(1 - constant_index)? {
        return scores.apply_constant(operator, constant_index, constant).map(Value::from);
    }
    let &FeatureMap { mut node_id, ref view } = node.feature_map_input(1 - constant_index)?;
    let shape = context.graph.shape(node_id);
    let view = &view.reshaped(pad_rank(&view.dims, constant.rank()));
    if operator == "Add" && !is_per_channel(constant, view)? {
        let TensorShape { channels, size: [d, h, w] } = shape;
        let dims = node.check_constant_size([d, h, w, channels])?;
        let values =
            Tensor::from_vec(broadcast_constant(constant, view, shape)?, &dims, constant.device())?;
        return Ok(Value::feature_map(
            context.graph.add_same_shape(Op::AddConstant(values), node_id),
            view.clone(),
        ));
    }
    // For a channel whose constant is c, the result is `to_scale(c) × input + shift_factor × c`.
    let (to_scale, shift_factor): (fn(f32) -> f32, f32) = match (operator, constant_index) {
        ("Add", _) => (|_| 1.0, 1.0),
        ("Sub", 0) => (|_| -1.0, 1.0),
        ("Sub", _) => (|_| 1.0, -1.0),
        ("Mul", _) => (|c| c, 0.0),
        (_, 1) => (f32::recip, 0.0),
        _ => {
            node_id = context.graph.add_unary(UnaryOp::Reciprocal, node_id);
            (|c| c, 0.0)
        }
    };
    let constants = read_per_channel(constant, view, shape)?.into_iter();
    let (scale, shift) = constants.map(|c| (to_scale(c), shift_factor * c)).unzip();
    Ok(Value::feature_map(context.graph.add_affine(node_id, scale, shift), view.clone()))
}

/// Lowers Add, Sub, Mul or Div of two feature maps.
fn lower_binary(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id: a, view: ref first } = node.feature_map_input(0)?;
    let &FeatureMap { node_id: b, view: ref second } = node.feature_map_input(1)?;
    let dims = broadcast_dims(&[&first.dims, &second.dims])?;
    let [first, second] =
        [first, second].map(|view| view.reshaped(pad_rank(&view.dims, dims.len())));
    let (binary, b) = match node.operator.as_str() {
        "Add" => (BinaryOp::Add, b),
        "Sub" => (BinaryOp::Add, context.graph.add_scalar_affine(b, -1.0, 0.0)),
        "Mul" => (BinaryOp::Mul, b),
        _ => (BinaryOp::Mul, context.graph.add_unary(UnaryOp::Reciprocal, b)),
    };
    let [a_shape, b_shape] = [a, b].map(|node_id| context.graph.shape(node_id));
    let shape = TensorShape {
        channels: a_shape.channels.max(b_shape.channels),
        size: std::array::from_fn(|axis| a_shape.size[axis].max(b_shape.size[axis])),
    };
    let view =
        if first == second { first } else { find_common_view(context, shape, &first, &second)? };

    let is_smaller =
        (a_shape.voxel_count(), a_shape.channels) < (b_shape.voxel_count(), b_shape.channels);
    let [a, mut b] = if is_smaller { [b, a] } else { [a, b] };
    let a = layout_ops::tile_to_shape(&mut context.graph, a, shape)?;
    let b_shape = context.graph.shape(b);
    if b_shape.voxel_count() > 1 {
        b = layout_ops::tile_to_shape(
            &mut context.graph,
            b,
            TensorShape { size: shape.size, ..b_shape },
        )?;
    }
    Ok(Value::feature_map(context.graph.add_node(Op::Binary(binary), &[a, b], shape)?, view))
}

/// Returns the view of a broadcast result of `shape`. Each operand may lack only complete axes.
fn find_common_view(
    context: &LoweringContext,
    shape: TensorShape,
    first: &TensorView,
    second: &TensorView,
) -> Result<TensorView> {
    let first = first.dim_ranges()?;
    let second = second.dim_ranges()?;
    let lengths = context.layout.axis_lengths(shape);
    let select_nonempty = |(a, b): (&Vec<StridedRange>, &Vec<StridedRange>)| {
        if a.is_empty() { b.clone() } else { a.clone() }
    };
    let dim_ranges: Vec<_> = first.iter().zip(&second).map(select_nonempty).collect();
    let get_axis_len = |dim_ranges: &[Vec<StridedRange>], axis: usize| -> usize {
        dim_ranges
            .iter()
            .flatten()
            .filter(|range| range.axis == axis)
            .map(|range| range.len)
            .product()
    };
    let is_broadcastable = |operand: &[Vec<StridedRange>]| {
        operand
            .iter()
            .zip(&dim_ranges)
            .all(|(ranges, common)| ranges.is_empty() || ranges == common)
            && (0..5).all(|axis| [1, lengths[axis]].contains(&get_axis_len(operand, axis)))
    };
    ensure!(
        is_broadcastable(&first)
            && is_broadcastable(&second)
            && (0..5).all(|axis| get_axis_len(&dim_ranges, axis) == lengths[axis]),
        Unsupported,
        "the operands are reshaped or transposed differently; expected the same element \
         order in both"
    );
    Ok(TensorView::new(dim_ranges))
}
