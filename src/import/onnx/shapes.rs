//! The shape and index arithmetic that constant folding and lowering share.

use super::{
    node::{OnnxNode, normalize_index},
    tensor::MAX_RANK,
};
use crate::{
    error::{Result, ensure, error},
    geometry::Padding,
    graph::ops::MAX_AXIS_LEN,
};

const MAX_SELECTION_LEN: usize = 1 << 22;

/// A gather along one axis.
pub struct Selection {
    pub axis: usize,
    /// The input index of each output position. `None` yields zero.
    pub indices: Vec<Option<usize>>,
}

/// A Slice, Split, Gather, Pad or Tile, expressed as selections that are followed by a reshape.
pub struct SelectionPlan {
    /// One selection for each axis that the operator changes.
    pub selections: Vec<Selection>,
    pub output_dims: Vec<usize>,
}

/// Returns the indices of the Python slice `start:end:step` of `len` items. `step` must
/// not be zero.
pub fn slice_indices(len: usize, start: i64, end: i64, step: i64) -> Vec<usize> {
    let len = len as i64;
    let step_size = step.unsigned_abs() as usize;
    let [start, end] = [start, end].map(|index| if index < 0 { index + len } else { index });
    if step > 0 {
        (start.max(0)..end.min(len)).step_by(step_size).map(|index| index as usize).collect()
    } else {
        (end.clamp(-1, len) + 1..=start.min(len - 1))
            .rev()
            .step_by(step_size)
            .map(|index| index as usize)
            .collect()
    }
}

/// Overwrites the entries `axes` of `defaults` with `values`. `None` stands for all axes.
pub fn assign_to_axes<T: Copy>(
    values: &[T],
    axes: Option<Vec<i64>>,
    mut defaults: Vec<T>,
) -> Result<Vec<T>> {
    let axes = axes.unwrap_or_else(|| (0..defaults.len() as i64).collect());
    ensure!(
        axes.len() == values.len(),
        Invalid,
        "the node has {} values for {} axes; expected one value per axis",
        values.len(),
        axes.len()
    );
    for (axis, &value) in axes.into_iter().zip(values) {
        let axis = normalize_index(axis, defaults.len())?;
        defaults[axis] = value;
    }
    Ok(defaults)
}

/// Reads a Slice, Split, Gather, Pad or Tile node.
pub fn read_selections(node: &OnnxNode) -> Result<SelectionPlan> {
    let mut dims = node.input_dims(0)?.to_vec();
    ensure!(
        node.constant_input(0).is_ok() || dims.iter().all(|&len| len <= MAX_SELECTION_LEN),
        LimitExceeded,
        "an axis of the input, of shape {dims:?}, exceeds the limit of {MAX_SELECTION_LEN} values"
    );
    let mut selections = match node.operator.as_str() {
        "Slice" => read_slice(node, &dims)?,
        "Split" => vec![read_split(node, &dims)?],
        "Pad" => read_pad(node, &dims)?,
        "Tile" => {
            let repeats = node.sizes_input(1)?;
            ensure!(
                repeats.len() == dims.len(),
                Invalid,
                "the input repeats has {} values; expected {}",
                repeats.len(),
                dims.len()
            );
            let lengths =
                dims.iter().zip(repeats).map(|(size, repeats)| size.saturating_mul(repeats));
            repeat_selections(&dims, &lengths.collect::<Vec<_>>())?
        }
        _ => {
            let axis = node.axis_attribute(0)?;
            let index = |index| normalize_index(index, dims[axis]).map(Some);
            let indices = node.ints_input(1)?.into_iter().map(index).collect::<Result<_>>()?;
            dims.splice(axis..=axis, node.input_dims(1)?.iter().copied());
            return Ok(SelectionPlan {
                selections: vec![Selection { axis, indices }],
                output_dims: dims,
            });
        }
    };
    selections.retain(|Selection { axis, indices }| {
        !indices.iter().copied().eq((0..dims[*axis]).map(Some))
    });
    for (index, Selection { axis, indices }) in selections.iter().enumerate() {
        ensure!(
            selections[..index].iter().all(|other| other.axis != *axis),
            Invalid,
            "axis {axis} is listed twice; expected distinct axes"
        );
        dims[*axis] = indices.len();
    }
    Ok(SelectionPlan { selections, output_dims: dims })
}

fn read_slice(node: &OnnxNode, dims: &[usize]) -> Result<Vec<Selection>> {
    let (starts, ends) = (node.ints_input(1)?, node.ints_input(2)?);
    let axes = node
        .ints_input_or_attribute("axes", 3)?
        .unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = node.ints_input_or_attribute("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let have_equal_lengths = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    ensure!(
        have_equal_lengths && starts.len() <= dims.len() && !steps.contains(&0),
        Invalid,
        "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} are inconsistent; \
         expected equal lengths of at most {} and nonzero steps",
        dims.len()
    );
    let slice_axis = |i: usize| {
        let axis = normalize_index(axes[i], dims.len())?;
        let indices = slice_indices(dims[axis], starts[i], ends[i], steps[i]);
        Ok(Selection { axis, indices: indices.into_iter().map(Some).collect() })
    };
    (0..starts.len()).map(slice_axis).collect()
}

fn read_split(node: &OnnxNode, dims: &[usize]) -> Result<Selection> {
    let axis = node.axis_attribute(0)?;
    let split_evenly = || vec![dims[axis].div_ceil(node.output_count) as i64; node.output_count];
    let lengths = node.ints_input_or_attribute("split", 1)?.unwrap_or_else(split_evenly);
    let get_offset =
        |part: usize| lengths.iter().take(part).fold(0i64, |a, &b| a.saturating_add(b));
    let indices = slice_indices(
        dims[axis],
        get_offset(node.output_index),
        get_offset(node.output_index + 1),
        1,
    );
    Ok(Selection { axis, indices: indices.into_iter().map(Some).collect() })
}

fn read_pad(node: &OnnxNode, dims: &[usize]) -> Result<Vec<Selection>> {
    let pads = node.ints_input(1)?;
    ensure!(
        !dims.contains(&0),
        Unsupported,
        "the input has shape {dims:?}; expected a nonempty input"
    );
    ensure!(
        pads.iter().all(|pad| pad.unsigned_abs() <= MAX_AXIS_LEN as u64),
        LimitExceeded,
        "the pads {pads:?} exceed the limit of ±{MAX_AXIS_LEN}"
    );
    let to_all_axes = |side: &[i64]| {
        assign_to_axes(side, node.ints_input_or_attribute("axes", 3)?, vec![0; dims.len()])
    };
    let before = to_all_axes(&pads[..pads.len() / 2])?;
    let after = to_all_axes(&pads[pads.len() / 2..])?;
    let padding = match node.string_attribute("mode", "constant") {
        "constant" => Padding::Zero,
        "edge" => Padding::Replicate,
        "reflect" => Padding::Reflect,
        "wrap" => Padding::Circular,
        other => {
            return Err(error!(
                Unsupported,
                "the attribute mode is {other}; expected constant, edge, reflect or wrap"
            ));
        }
    };
    ensure!(
        padding != Padding::Zero || !node.has_input(2) || node.floats_input(2)? == [0.0],
        Unsupported,
        "the input constant_value is {:?}; only padding with zero is supported",
        node.floats_input(2)?
    );
    let pad_axis = |axis: usize| {
        // Negative pads crop first; positive pads then extend the cropped axis.
        let start = (-before[axis]).max(0);
        let kept_len = dims[axis] as i64 - start + after[axis].min(0);
        ensure!(kept_len > 0, Invalid, "the negative pads {pads:?} remove all of axis {axis}");
        let positions = -before[axis].max(0)..kept_len + after[axis].max(0);
        let find_source = |position: i64| {
            padding
                .source_index(position as isize, kept_len as usize)
                .map(|index| index + start as usize)
        };
        Ok(Selection { axis, indices: positions.map(find_source).collect() })
    };
    (0..dims.len()).filter(|&axis| [before[axis], after[axis]] != [0; 2]).map(pad_axis).collect()
}

/// Returns the selections that tile each axis from its length in `input_dims` to `output_dims`.
pub fn repeat_selections(input_dims: &[usize], output_dims: &[usize]) -> Result<Vec<Selection>> {
    let repeat_axis = |axis: usize| {
        ensure!(
            output_dims[axis] <= MAX_AXIS_LEN,
            LimitExceeded,
            "axis {axis} is repeated to length {}, which exceeds the limit of {MAX_AXIS_LEN}",
            output_dims[axis]
        );
        let indices = (0..output_dims[axis]).map(|position| position.checked_rem(input_dims[axis]));
        Ok(Selection { axis, indices: indices.collect() })
    };
    (0..input_dims.len())
        .filter(|&axis| input_dims[axis] != output_dims[axis])
        .map(repeat_axis)
        .collect()
}

/// Returns the input axis of each output axis of a Transpose.
pub fn read_permutation(node: &OnnxNode) -> Result<Vec<usize>> {
    let rank = node.input_dims(0)?.len();
    let reversed: Vec<i64> = (0..rank as i64).rev().collect();
    let axes =
        node.ints_attribute("perm").unwrap_or(&reversed).iter().map(|&a| normalize_index(a, rank));
    let axes = axes.collect::<Result<Vec<_>>>()?;
    ensure!(
        axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)),
        Invalid,
        "the attribute perm is {axes:?}; expected a permutation of {rank} axes"
    );
    Ok(axes)
}

/// Returns the output shape of a Reshape, Flatten, Squeeze or Unsqueeze.
pub fn read_reshaped_dims(node: &OnnxNode) -> Result<Vec<usize>> {
    let input_dims = node.input_dims(0)?;
    // Input 1 is the target shape of a Reshape, or the axes of a Squeeze or Unsqueeze.
    let operand = node.ints_input_or_attribute("axes", 1)?;
    let axis_count = operand.as_ref().map_or(0, Vec::len) + input_dims.len();
    ensure!(
        axis_count <= 2 * MAX_RANK,
        LimitExceeded,
        "the input and the requested shape have {axis_count} axes together, which exceeds the \
         limit of {}",
        2 * MAX_RANK
    );
    let axes = |rank| {
        operand
            .iter()
            .flatten()
            .map(|&axis| normalize_index(axis, rank))
            .collect::<Result<Vec<_>>>()
    };
    let output_dims: Vec<usize> = match node.operator.as_str() {
        "Flatten" => {
            let axis = node.int_attribute("axis", 1);
            let (outer, inner) =
                input_dims.split_at(slice_indices(input_dims.len(), 0, axis, 1).len());
            vec![count_elements(outer), count_elements(inner)]
        }
        "Squeeze" => {
            let axes = axes(input_dims.len())?;
            let is_kept = |axis: &usize| {
                if operand.is_some() { !axes.contains(axis) } else { input_dims[*axis] != 1 }
            };
            (0..input_dims.len()).filter(is_kept).map(|axis| input_dims[axis]).collect()
        }
        "Unsqueeze" => {
            let rank = input_dims.len() + operand.as_ref().map_or(0, Vec::len);
            let axes = axes(rank)?;
            let mut remaining = input_dims.iter().copied();
            (0..rank)
                .map(|axis| if axes.contains(&axis) { 1 } else { remaining.next().unwrap_or(0) })
                .collect()
        }
        _ => {
            let requested = operand.clone().unwrap_or_default();
            let resolve_size = |(axis, &size): (usize, &i64)| match size {
                0 if node.int_attribute("allowzero", 0) == 0 => {
                    input_dims.get(axis).copied().unwrap_or(0)
                }
                -1 => 1,
                _ => size as usize,
            };
            let mut output_dims: Vec<usize> =
                requested.iter().enumerate().map(resolve_size).collect();
            if let Some(inferred_axis) = requested.iter().position(|&size| size == -1) {
                output_dims[inferred_axis] = count_elements(input_dims)
                    .checked_div(count_elements(&output_dims))
                    .unwrap_or(0);
            }
            output_dims
        }
    };
    ensure!(
        count_elements(&output_dims) == count_elements(input_dims),
        Invalid,
        "shape {input_dims:?} cannot be reshaped to {output_dims:?}; use the `window=` that the \
         model was exported with"
    );
    Ok(output_dims)
}

fn count_elements(dims: &[usize]) -> usize {
    dims.iter().fold(1, |count, &size| count.saturating_mul(size))
}

#[test]
fn slice_indices_match_python_slices() {
    assert_eq!(slice_indices(5, 1, i64::MAX, 2), [1, 3]);
    assert_eq!(slice_indices(5, -2, -1, 1), [3]);
    assert_eq!(slice_indices(3, -1, i64::MIN + 1, -1), [2, 1, 0]);
    assert_eq!(slice_indices(5, 9, 0, -2), [4, 2]);
    assert!(slice_indices(5, 3, 2, 1).is_empty());
}
