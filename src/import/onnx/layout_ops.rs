//! Lowers the operators that rearrange values without arithmetic.

use std::array;

use super::{
    broadcast::{broadcast_dims, pad_rank},
    context::LoweringContext,
    node::{OnnxNode, Value},
    shapes::{
        Selection, SelectionPlan, read_permutation, read_reshaped_dims, read_selections,
        repeat_selections,
    },
    view::{BATCH_AXIS, CHANNEL_AXIS, FeatureMap, StridedRange, TensorView},
};
use crate::{
    error::{Result, ensure, error},
    geometry::{Tap, pad_to_3d},
    graph::{
        Graph, Op, TensorShape,
        ops::{MAX_AXIS_LEN, ResampledNode},
    },
};

pub fn lower_reshape(_: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    match node.input(0)? {
        Value::FeatureMap(FeatureMap { node_id, view }) => {
            Ok(Value::feature_map(*node_id, view.reshaped(read_reshaped_dims(node)?)))
        }
        Value::Attention(scores) => scores.reshaped(read_reshaped_dims(node)?).map(Value::from),
        labels @ Value::Labels(..) => Ok(labels.clone()),
        Value::Constant(_) => {
            Err(error!(Unsupported, "the target shape depends on the image; expected a constant"))
        }
    }
}

pub fn lower_transpose(_: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    Ok(Value::feature_map(node_id, view.transposed(&read_permutation(node)?)?))
}

/// A dimension of a view that corresponds to one range along one axis of the feature map.
struct ViewDimension {
    dim_ranges: Vec<Vec<StridedRange>>,
    dim: usize,
    range: StridedRange,
    /// The length of the feature map axis that `range` lies on.
    axis_len: usize,
}

impl ViewDimension {
    fn new(
        context: &LoweringContext,
        feature_map: &FeatureMap,
        dim: usize,
    ) -> Result<ViewDimension> {
        let &FeatureMap { node_id, ref view } = feature_map;
        let dim_ranges = view.dim_ranges()?;
        let range = match (&dim_ranges[dim][..], context.find_layout(node_id, view)) {
            (&[range], _) => Some(range),
            ([], Some(layout)) => {
                Some(StridedRange { axis: layout.axes()[dim], stride: 1, len: 1 })
            }
            _ => None,
        };
        let range = range.filter(|range| range.axis != BATCH_AXIS).ok_or_else(|| {
            error!(
                Unsupported,
                "axis {dim} of shape {:?} is neither a spatial axis nor the channel axis",
                view.dims
            )
        })?;
        Ok(ViewDimension {
            dim_ranges,
            dim,
            range,
            axis_len: context.layout.axis_lengths(context.graph.shape(node_id))[range.axis],
        })
    }

    /// Returns the view of the result after this dimension is resized to `len`.
    fn into_resized_view(mut self, len: usize) -> TensorView {
        let StridedRange { axis, stride, len: old_len } = self.range;
        let is_outer =
            |range: &&mut StridedRange| range.axis == axis && range.stride >= stride * old_len;
        for range in self.dim_ranges.iter_mut().flatten().filter(is_outer) {
            range.stride = range.stride / old_len * len;
        }
        self.dim_ranges[self.dim] = vec![StridedRange { len, ..self.range }];
        TensorView::new(self.dim_ranges)
    }

    /// Converts `indices` along this dimension to indices along the feature map's axis.
    fn to_axis_indices(&self, indices: &[Option<usize>]) -> Result<Vec<Option<usize>>> {
        let StridedRange { stride, len, .. } = self.range;
        let new_len = self.axis_len / len * indices.len();
        ensure!(
            new_len > 0,
            Unsupported,
            "the result has an axis of length 0; expected a nonempty feature map"
        );
        ensure!(
            new_len <= MAX_AXIS_LEN,
            LimitExceeded,
            "the result has an axis of length {new_len}; expected 1 to {MAX_AXIS_LEN}"
        );
        let source = |position: usize| {
            let outer = position / stride / indices.len();
            let index = indices[position / stride % indices.len()];
            index.map(|index| (outer * len + index) * stride + position % stride)
        };
        Ok((0..new_len).map(source).collect())
    }
}

fn index_to_tap(index: Option<usize>) -> Tap {
    index.map_or(Tap::ZERO, Tap::from_index)
}

fn apply_selection(
    context: &mut LoweringContext,
    input: FeatureMap,
    Selection { axis: dim, indices }: Selection,
) -> Result<FeatureMap> {
    let node_id = input.node_id;
    let dimension = ViewDimension::new(context, &input, dim)?;
    let sources = dimension.to_axis_indices(&indices)?;
    let result = if dimension.range.axis == CHANNEL_AXIS {
        context.graph.select_channels(node_id, &sources)?
    } else {
        let mut taps = context.graph.shape(node_id).size.map(Tap::identity);
        taps[dimension.range.axis] = sources.into_iter().map(index_to_tap).collect();
        context.graph.add_resample(node_id, taps)?
    };
    Ok(FeatureMap { node_id: result, view: dimension.into_resized_view(indices.len()) })
}

fn apply_selections(
    context: &mut LoweringContext,
    input: FeatureMap,
    selections: Vec<Selection>,
) -> Result<FeatureMap> {
    selections
        .into_iter()
        .try_fold(input, |input, selection| apply_selection(context, input, selection))
}

pub fn lower_selection(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let input = node.feature_map_input(0)?.clone();
    let SelectionPlan { selections, output_dims: dims } = read_selections(node)?;
    let FeatureMap { node_id, view } = match node.operator.as_str() {
        "Tile" => return broadcast_view(context, input, dims),
        _ => apply_selections(context, input, selections)?,
    };
    Ok(Value::feature_map(node_id, view.reshaped(dims)))
}

pub fn lower_expand(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
    let requested_dims = node.sizes_input(1)?;
    let dims = broadcast_dims(&[&view.dims, &requested_dims])?;
    let view = view.reshaped(pad_rank(&view.dims, dims.len()));
    broadcast_view(context, FeatureMap { node_id, view }, dims)
}

/// Repeats a feature map until its view has the shape `dims`.
fn broadcast_view(
    context: &mut LoweringContext,
    FeatureMap { node_id, view }: FeatureMap,
    dims: Vec<usize>,
) -> Result<Value> {
    let selections = repeat_selections(&view.dims, &dims)?;
    if view == context.layout.create_view(context.graph.shape(node_id)) && dims[0] == view.dims[0] {
        let shape = TensorShape { channels: dims[1], size: pad_to_3d(&dims[2..], 1) };
        let result = tile_to_shape(&mut context.graph, node_id, shape)?;
        return Ok(context.channels_first_value(result));
    }
    apply_selections(context, FeatureMap { node_id, view }, selections).map(Value::FeatureMap)
}

/// Repeats the feature map of `node_id` along each axis until it has `shape`.
pub fn tile_to_shape(graph: &mut Graph, node_id: usize, shape: TensorShape) -> Result<usize> {
    let input_shape = graph.shape(node_id);
    let TensorShape { channels, size } = shape.check_limits()?;
    if input_shape == shape {
        return Ok(node_id);
    }
    let taps = |axis: usize| {
        (0..size[axis]).map(|position| Tap::from_index(position % input_shape.size[axis])).collect()
    };
    let tiled = graph.add_resample(node_id, array::from_fn(taps))?;
    graph.add_concat(&vec![tiled; channels / input_shape.channels])
}

pub fn lower_concat(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let dim = node.axis_attribute(0)?;
    let is_empty = |input| node.input_dims(input).is_ok_and(|dims| dims.contains(&0));
    let parts = (0..node.input_count())
        .filter(|&input| !is_empty(input))
        .map(|input| node.feature_map_input(input));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let mut dims = node.input_dims(0)?.to_vec();
    let matches_other_dims = |part_dims: &[usize]| {
        part_dims.len() == dims.len()
            && (0..dims.len()).all(|n| n == dim || part_dims[n] == dims[n])
    };
    ensure!(
        !parts.is_empty() && parts.iter().all(|part| matches_other_dims(&part.view.dims)),
        Invalid,
        "the input shapes {:?} differ in size on an axis other than {dim}; choose a `window=` that \
         is divisible by the network's strides",
        parts.iter().map(|part| &part.view.dims).collect::<Vec<_>>()
    );
    dims[dim] = parts.iter().map(|part| part.view.dims[dim]).sum();

    let dimensions = parts.iter().map(|part| ViewDimension::new(context, part, dim));
    let dimensions = dimensions.collect::<Result<Vec<_>>>()?;
    let axis = dimensions[0].range.axis;
    let covers_axis = dimensions.iter().all(|dimension| dimension.range.len == dimension.axis_len);
    let views: Vec<TensorView> =
        dimensions.into_iter().map(|dimension| dimension.into_resized_view(dims[dim])).collect();
    ensure!(
        covers_axis && views.iter().all(|view| *view == views[0]),
        Unsupported,
        "the inputs are reshaped or transposed differently, or axis {dim} is only part of \
         a feature map axis; expected the same element order in all inputs"
    );
    let node_ids: Vec<usize> = parts.iter().map(|part| part.node_id).collect();
    let result = if axis == CHANNEL_AXIS {
        context.graph.add_concat(&node_ids)
    } else {
        concat_spatial(&mut context.graph, &node_ids, axis)
    }?;
    Ok(Value::feature_map(result, views[0].clone()))
}

/// Concatenates feature maps along a spatial axis. Slices of one feature map, as in a roll, become
/// one resampling; other inputs are zero-padded to the output size and summed.
fn concat_spatial(graph: &mut Graph, node_ids: &[usize], axis: usize) -> Result<usize> {
    let total_len = node_ids.iter().map(|&node_id| graph.shape(node_id).size[axis]).sum();
    ensure!(
        total_len <= MAX_AXIS_LEN,
        LimitExceeded,
        "the result has an axis of length {total_len}, which exceeds the limit of {MAX_AXIS_LEN}"
    );
    let ResampledNode { source, mut taps } = graph.as_resampling(node_ids[0]);
    let parts: Vec<_> = node_ids.iter().map(|&node_id| graph.as_resampling(node_id)).collect();
    let matches_other_axes =
        |part: &ResampledNode| (0..3).all(|n| n == axis || part.taps[n] == taps[n]);
    if parts.iter().all(|part| part.source == source && matches_other_axes(part)) {
        taps[axis] = parts.iter().flat_map(|part| part.taps[axis].clone()).collect();
        let shape = TensorShape { size: taps.each_ref().map(Vec::len), ..graph.shape(source) };
        return graph.add_node(Op::Resample(taps), &[source], shape);
    }
    let mut offset = 0;
    let mut sum = None;
    for &node_id in node_ids {
        let mut taps = graph.shape(node_id).size.map(Tap::identity);
        let output_range = offset..offset + taps[axis].len();
        taps[axis] = (0..total_len)
            .map(|position| {
                index_to_tap(output_range.contains(&position).then(|| position - offset))
            })
            .collect();
        let padded = graph.add_resample(node_id, taps)?;
        sum = Some(sum.map_or(Ok(padded), |sum| graph.add_sum(sum, padded))?);
        offset = output_range.end;
    }
    Ok(sum.expect("there is at least one input"))
}
