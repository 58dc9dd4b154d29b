//! Evaluates operators whose inputs are all constant.
//!
//! The window size is fixed during import, so this covers all of a network's shape arithmetic.

use candle_core::{CpuStorage, DType, Device::Cpu, Storage, Tensor, WithDType};
use ndarray::{ArrayD, ArrayView, Zip};
use rten_onnx::onnx::DataType;

use super::{
    broadcast::broadcast_dims,
    node::{OnnxNode, normalize_index},
    shapes::{
        Selection, SelectionPlan, read_permutation, read_reshaped_dims, read_selections,
        slice_indices,
    },
    tensor::get_dtypes,
};
use crate::error::{Result, ensure, error};

pub fn fold_constant_of_shape(node: &OnnxNode) -> Result<Tensor> {
    let value = node
        .tensor_attribute("value")?
        .map_or_else(|| Tensor::new(0f32, &Cpu), |value| value.reshape(()))?;
    Ok(value.broadcast_as(node.check_constant_size(node.sizes_input(0)?)?)?.contiguous()?)
}

pub fn fold_cast(node: &OnnxNode) -> Result<Tensor> {
    match DataType(node.int_attribute("to", 0) as i32) {
        DataType::BOOL => map_values(node, |x| i64::from(x != 0.0)),
        data_type => Ok(node.constant_input(0)?.to_dtype(get_dtypes(data_type)?.compute)?),
    }
}

/// Folds Reshape, Flatten, Squeeze and Unsqueeze.
pub fn fold_reshape(node: &OnnxNode) -> Result<Tensor> {
    Ok(node.constant_input(0)?.reshape(node.check_constant_size(read_reshaped_dims(node)?)?)?)
}

pub fn fold_transpose(node: &OnnxNode) -> Result<Tensor> {
    Ok(node.constant_input(0)?.permute(read_permutation(node)?)?.contiguous()?)
}

pub fn fold_expand(node: &OnnxNode) -> Result<Tensor> {
    let dims = broadcast_dims(&[node.input_dims(0)?, &node.sizes_input(1)?])?;
    Ok(node.constant_input(0)?.broadcast_as(node.check_constant_size(dims)?)?.contiguous()?)
}

pub fn fold_concat(node: &OnnxNode) -> Result<Tensor> {
    let parts = (0..node.input_count())
        .map(|input| node.constant_input(input))
        .collect::<Result<Vec<_>>>()?;
    node.check_constant_size([parts.iter().map(|part| part.elem_count()).sum()])?;
    Ok(Tensor::cat(&parts, node.axis_attribute(0)?)?)
}

/// Folds Gather, Slice, Split, Pad and Tile.
pub fn fold_selection(node: &OnnxNode) -> Result<Tensor> {
    let SelectionPlan { selections, output_dims } = read_selections(node)?;
    let select = |tensor: Tensor, selection| select_indices(node, &tensor, selection);
    let selected = selections.into_iter().try_fold(node.constant_input(0)?.clone(), select)?;
    Ok(selected.reshape(node.check_constant_size(output_dims)?)?)
}

pub fn fold_where(node: &OnnxNode) -> Result<Tensor> {
    let dims = broadcast_dims(&[node.input_dims(0)?, node.input_dims(1)?, node.input_dims(2)?])?;
    let dims = node.check_constant_size(&dims[..])?;
    let broadcast = |input| Ok::<_, crate::Error>(node.constant_input(input)?.broadcast_as(dims)?);
    Ok(broadcast(0)?.where_cond(&broadcast(1)?, &broadcast(2)?)?)
}

pub fn fold_not(node: &OnnxNode) -> Result<Tensor> {
    map_values(node, |x| i64::from(x == 0.0))
}

pub fn fold_mod(node: &OnnxNode) -> Result<Tensor> {
    match node.int_attribute("fmod", 0) {
        0 => fold_binary(node, |a, b| a - b * (a / b).floor()),
        _ => fold_binary(node, |a, b| a % b),
    }
}

pub fn fold_constant(node: &OnnxNode) -> Result<Tensor> {
    Ok(if let Some(tensor) = node.tensor_attribute("value")? {
        tensor
    } else if let Some(ints) = node.ints_attribute("value_ints") {
        Tensor::new(ints, &Cpu)?
    } else if let Some(attribute) = node.attribute("value_floats") {
        Tensor::new(&attribute.floats[..], &Cpu)?
    } else if node.attribute("value_int").is_some() {
        Tensor::new(node.int_attribute("value_int", 0), &Cpu)?
    } else {
        ensure!(
            node.attribute("value_float").is_some(),
            Unsupported,
            "the constant is not numeric; expected the attribute value, value_int, value_ints, \
             value_float or value_floats"
        );
        Tensor::new(node.float_attribute("value_float", 0.0), &Cpu)?
    })
}

pub fn fold_shape(node: &OnnxNode) -> Result<Tensor> {
    let dims = node.input_dims(0)?;
    let axes = slice_indices(
        dims.len(),
        node.int_attribute("start", 0),
        node.int_attribute("end", i64::MAX),
        1,
    );
    Ok(Tensor::from_iter(axes.into_iter().map(|axis| dims[axis] as i64), &Cpu)?)
}

/// Evaluates `$body` with `$values` bound to the tensor's values, as a slice of f32 or of i64.
macro_rules! with_values {
    ($tensor:expr, $values:ident => $body:expr) => {{
        let flat = $tensor.flatten_all()?.contiguous()?;
        let (storage, layout) = flat.storage_and_layout();
        let range = layout.start_offset()..layout.start_offset() + flat.elem_count();
        match &*storage {
            Storage::Cpu(CpuStorage::F32(data)) => {
                let $values = &data[range];
                $body
            }
            Storage::Cpu(CpuStorage::I64(data)) => {
                let $values = &data[range];
                $body
            }
            _ => unreachable!("constants are f32 or i64"),
        }
    }};
}

/// Applies `function` to each value of input 0. It takes f64, which represents every size exactly
/// and cannot panic on overflow or division by zero. The input is not converted as a whole, because
/// a transformer's masks have tens of millions of values.
fn map_values<T: WithDType>(node: &OnnxNode, function: impl Fn(f64) -> T) -> Result<Tensor> {
    let input = node.constant_input(0)?;
    let results =
        with_values!(input, values => values.iter().map(|x| function(x.to_f64())).collect());
    Ok(Tensor::from_vec(results, input.shape(), &Cpu)?)
}

pub fn fold_unary(node: &OnnxNode, function: fn(f64) -> f64) -> Result<Tensor> {
    Ok(map_values(node, function)?.to_dtype(node.constant_input(0)?.dtype())?)
}

fn zip_values<T: WithDType>(node: &OnnxNode, function: impl Fn(f64, f64) -> T) -> Result<Tensor> {
    const BROADCAST_CHECKED: &str = "the shapes were broadcast";
    ensure!(
        node.input_count() == 2,
        Unsupported,
        "the node has {} inputs; expected 2",
        node.input_count()
    );
    let (left, right) = (node.constant_input(0)?, node.constant_input(1)?);
    let dims = node.check_constant_size(broadcast_dims(&[left.dims(), right.dims()])?)?;
    let mut result = ArrayD::from_elem(&dims[..], T::zero());
    with_values!(left, a => with_values!(right, b => Zip::from(&mut result)
        .and(ArrayView::from_shape(left.dims(), a).expect(BROADCAST_CHECKED).broadcast(&dims[..]).expect(BROADCAST_CHECKED))
        .and(ArrayView::from_shape(right.dims(), b).expect(BROADCAST_CHECKED).broadcast(&dims[..]).expect(BROADCAST_CHECKED))
        .for_each(|result, a, b| *result = function(a.to_f64(), b.to_f64()))));
    Ok(Tensor::from_vec(result.into_raw_vec_and_offset().0, dims, &Cpu)?)
}

pub fn fold_binary(node: &OnnxNode, function: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
    match node.constant_input(0)?.dtype() {
        DType::F32 => zip_values(node, |a, b| function(a, b) as f32),
        _ => zip_values(node, |a, b| function(a, b) as i64),
    }
}

pub fn fold_comparison(node: &OnnxNode, compare: impl Fn(f64, f64) -> bool) -> Result<Tensor> {
    zip_values(node, |a, b| i64::from(compare(a, b)))
}

pub fn fold_range(node: &OnnxNode) -> Result<Tensor> {
    let read_scalar = |input| {
        let values =
            node.constant_input(input)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
        ensure!(
            values.len() == 1,
            Invalid,
            "input {input} has {} values; expected 1",
            values.len()
        );
        Ok(values[0])
    };
    let start = read_scalar(0)?;
    let end = read_scalar(1)?;
    let step = read_scalar(2)?;
    let [count] = node.check_constant_size([((end - start) / step).ceil() as usize])?;
    let values = Tensor::from_iter((0..count).map(|n| start + n as f64 * step), &Cpu)?;
    Ok(values.to_dtype(node.constant_input(0)?.dtype())?)
}

fn select_indices(
    node: &OnnxNode,
    tensor: &Tensor,
    Selection { axis, indices }: Selection,
) -> Result<Tensor> {
    let mut dims = tensor.dims().to_vec();
    let padding_index = std::mem::replace(&mut dims[axis], indices.len());
    if node.check_constant_size(&dims)?.contains(&0) || tensor.elem_count() == 0 {
        return Ok(Tensor::zeros(dims, tensor.dtype(), &Cpu)?);
    }
    let source = tensor.pad_with_zeros(axis, 0, usize::from(indices.contains(&None)))?;
    let index_tensor =
        Tensor::from_iter(indices.iter().map(|index| index.unwrap_or(padding_index) as u32), &Cpu)?;
    Ok(source.contiguous()?.index_select(&index_tensor, axis)?)
}

/// Folds GatherND and ScatterND, whose second input has coordinates along its last axis.
pub fn fold_gather_scatter_nd(node: &OnnxNode) -> Result<Tensor> {
    let data = node.constant_input(0)?;
    let dims = node.input_dims(0)?;
    let batch_dims = node.int_attribute("batch_dims", 0);
    ensure!(batch_dims == 0, Unsupported, "the attribute batch_dims is {batch_dims}; expected 0");
    let reduction = node.string_attribute("reduction", "none");
    ensure!(
        reduction == "none",
        Unsupported,
        "the attribute reduction is {reduction}; expected none"
    );
    let index_dims = node.input_dims(1)?;
    let (&rank, outer) = (index_dims.split_last())
        .filter(|(rank, _)| (1..=dims.len()).contains(rank))
        .ok_or_else(|| {
            error!(
                Invalid,
                "the indices have shape {index_dims:?}; expected coordinates in {dims:?} \
                 along the last axis"
            )
        })?;
    let to_row_index = |coordinates: &[i64]| {
        let mut pairs = coordinates.iter().zip(dims);
        pairs.try_fold(0, |row, (&index, &size)| {
            normalize_index(index, size).map(|index| row * size + index)
        })
    };
    let rows = node.ints_input(1)?.chunks(rank).map(to_row_index).collect::<Result<Vec<_>>>()?;
    let row_count: usize = dims[..rank].iter().product();
    let row_len: usize = dims[rank..].iter().product();
    let data = data.reshape((row_count, row_len))?;
    if node.operator == "GatherND" {
        let indices = rows.into_iter().map(Some).collect();
        let gathered = select_indices(node, &data, Selection { axis: 0, indices })?;
        return Ok(gathered.reshape(node.check_constant_size([outer, &dims[rank..]].concat())?)?);
    }
    let data_and_updates =
        Tensor::cat(&[data, node.constant_input(2)?.reshape((rows.len(), row_len))?], 0)?;
    let mut indices: Vec<_> = (0..row_count).map(Some).collect();
    rows.into_iter().zip(row_count..).for_each(|(row, update)| indices[row] = Some(update));
    Ok(select_indices(node, &data_and_updates, Selection { axis: 0, indices })?.reshape(dims)?)
}
