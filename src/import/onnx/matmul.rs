//! Lowers matrix products: to a convolution if one operand is constant, and otherwise to attention.

use candle_core::{Device, Tensor};

use super::{
    attention::PendingAttention,
    context::LoweringContext,
    elementwise::read_per_channel,
    node::{OnnxNode, Value},
    view::{BATCH_AXIS, CHANNEL_AXIS, FeatureMap, TensorView, full_axis_ranges, iter_coordinates},
};
use crate::{
    error::{Result, ensure, error},
    graph::ConvGeometry,
};

pub fn lower_matmul(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    multiply_values(context, node.input(0)?, node.input(1)?)
}

pub fn lower_gemm(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let weight = node.constant_input(1)?;
    for name in ["alpha", "beta"] {
        let factor = node.float_attribute(name, 1.0);
        ensure!(factor == 1.0, Unsupported, "the attribute {name} is {factor}; expected 1");
    }
    let trans_a = node.int_attribute("transA", 0);
    ensure!(trans_a == 0, Unsupported, "the attribute transA is {trans_a}; expected 0");
    let weight = if node.int_attribute("transB", 0) == 0 { weight.clone() } else { weight.t()? };
    let FeatureMap { mut node_id, view } =
        lower_linear(context, node.feature_map_input(0)?, &weight)?;
    if node.has_input(2) {
        let bias = read_per_channel(node.constant_input(2)?, &view, context.graph.shape(node_id))?;
        node_id = context.graph.add_affine(node_id, vec![1.0; bias.len()], bias);
    }
    Ok(Value::feature_map(node_id, view))
}

pub fn lower_einsum(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let (left, right) = (node.input(0)?, node.input(1)?);
    let equation = node.string_attribute("equation", "");
    let ranks = [node.input_dims(0)?.len(), node.input_dims(1)?.len()];
    let permutations = einsum_to_matmul(equation, ranks).filter(|_| node.input_count() == 2);
    let permutations = permutations.ok_or_else(|| {
        error!(
            Unsupported,
            "the attribute equation is '{equation}'; expected a batched matrix product of \
             two inputs"
        )
    })?;
    let product = multiply_values(
        context,
        &transpose_value(left, &permutations.left)?,
        &transpose_value(right, &permutations.right)?,
    )?;
    transpose_value(&product, &permutations.output)
}

/// The axis permutations of an Einsum's operands, and of their product, that make it a MatMul.
struct EinsumPermutations {
    left: Vec<usize>,
    right: Vec<usize>,
    output: Vec<usize>,
}

/// Returns `None` unless `equation` is a batched matrix product of operands with `ranks`.
fn einsum_to_matmul(equation: &str, ranks: [usize; 2]) -> Option<EinsumPermutations> {
    let equation = equation.replace(' ', "");
    let (operands, result) = equation.split_once("->")?;
    let (left, right) = operands.split_once(',')?;
    // Selects the subscripts of `term` by whether they occur in `left`, `right` and `result`.
    let select_subscripts = |term: &str, occurrences: [bool; 3]| -> String {
        term.chars()
            .filter(|&c| [left, right, result].map(|other| other.contains(c)) == occurrences)
            .collect()
    };
    let batch = select_subscripts(result, [true; 3]);
    let inner = select_subscripts(left, [true, true, false]);
    let rows = select_subscripts(left, [true, false, true]);
    let columns = select_subscripts(right, [false, true, true]);
    let find_permutation = |from: &str, to: &str| {
        let order: Vec<usize> = to.chars().map(|c| from.find(c)).collect::<Option<_>>()?;
        (from.len() == to.len() && (0..to.len()).all(|axis| order.contains(&axis))).then_some(order)
    };
    ([&inner, &rows, &columns].map(String::len) == [1; 3] && ranks == [left.len(), right.len()])
        .then_some(())?;
    Some(EinsumPermutations {
        left: find_permutation(left, &format!("{batch}{rows}{inner}"))?,
        right: find_permutation(right, &format!("{batch}{inner}{columns}"))?,
        output: find_permutation(&format!("{batch}{rows}{columns}"), result)?,
    })
}

fn transpose_value(value: &Value, order: &[usize]) -> Result<Value> {
    match value {
        _ if order.is_sorted() => Ok(value.clone()),
        Value::FeatureMap(FeatureMap { node_id, view }) => {
            Ok(Value::feature_map(*node_id, view.transposed(order)?))
        }
        Value::Constant(tensor) => Ok(Value::Constant(tensor.permute(order)?)),
        _ => Err(error!(
            Unsupported,
            "the equation transposes attention scores, which is not supported"
        )),
    }
}

fn multiply_values(context: &mut LoweringContext, left: &Value, right: &Value) -> Result<Value> {
    match (left, right) {
        (Value::FeatureMap(input), Value::Constant(weight)) => {
            lower_linear(context, input, weight).map(Value::FeatureMap)
        }
        (Value::FeatureMap(queries), Value::FeatureMap(keys)) => {
            PendingAttention::from_product(queries, keys).map(Value::from)
        }
        (Value::Attention(scores), Value::FeatureMap(values)) => {
            scores.apply_values(&mut context.graph, values).map(Value::FeatureMap)
        }
        _ => Err(error!(
            Unsupported,
            "the operands are not supported; expected a feature map times constant weights, or a \
             product within softmax attention"
        )),
    }
}

/// Lowers a linear layer over the last dimension to a convolution. That dimension must contain all
/// channels of one voxel, or of one patch of voxels.
fn lower_linear(
    context: &mut LoweringContext,
    input: &FeatureMap,
    weight: &Tensor,
) -> Result<FeatureMap> {
    let &FeatureMap { node_id, ref view } = input;
    let shape = context.graph.shape(node_id);
    let mut dim_ranges = view.dim_ranges()?;
    let feature_ranges = dim_ranges.pop().unwrap_or_default();
    let (input_features, output_features) = weight.dims2()?;
    ensure!(
        view.dims.last() == Some(&input_features),
        Invalid,
        "the input has shape {:?}; expected a last axis of length {input_features} to \
         match the weights",
        view.dims
    );
    let mut patch = [1; 5];
    feature_ranges.iter().for_each(|range| patch[range.axis] *= range.len);
    ensure!(
        (patch[CHANNEL_AXIS], patch[BATCH_AXIS]) == (shape.channels, 1)
            && feature_ranges.iter().all(|range| range.stride * range.len <= patch[range.axis]),
        Unsupported,
        "the last axis of the input, of shape {:?}, must contain all channels of a voxel \
         or of a patch",
        view.dims
    );
    let kernel @ [depth, height, width] = [patch[0], patch[1], patch[2]];
    let mut rows = vec![0; input_features];
    for (row, [z, y, x, channel, _]) in (0u32..).zip(iter_coordinates(&feature_ranges)) {
        rows[((channel * depth + z) * height + y) * width + x] = row;
    }
    let weight = match rows.is_sorted() {
        true => weight.clone(),
        false => weight.contiguous()?.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?,
    };
    let weight = weight.t()?.reshape((output_features, shape.channels, depth * height * width))?;
    let size = std::array::from_fn(|axis| shape.size[axis] / kernel[axis]);
    let geometry = ConvGeometry::non_overlapping(kernel);
    let result = context.graph.add_conv(node_id, geometry, size, &weight, 1, None)?;
    dim_ranges.iter_mut().flatten().for_each(|range| range.stride /= patch[range.axis]);
    dim_ranges.push(full_axis_ranges(CHANNEL_AXIS, output_features));
    Ok(FeatureMap { node_id: result, view: TensorView::new(dim_ranges) })
}

#[test]
fn only_batched_matrix_products_are_converted_to_matmul() {
    let EinsumPermutations { left, right, output } =
        einsum_to_matmul("blxd,blyd->blxy", [4, 4]).unwrap();
    assert_eq!([left, right, output], [[0, 1, 2, 3], [0, 1, 3, 2], [0, 1, 2, 3]]);
    let EinsumPermutations { right, output, .. } =
        einsum_to_matmul("bhxy, byhd -> bxhd", [4, 4]).unwrap();
    assert_eq!([right, output], [[0, 2, 1, 3], [0, 2, 1, 3]]);
    for equation in ["ij,jk", "ij,ij->ij", "ii,ik->k", "ij,jk->i"] {
        assert!(einsum_to_matmul(equation, [2, 2]).is_none(), "{equation}");
    }
}
