//! The graph under construction, with the conversion of the ONNX model's input and output.

use super::{
    node::{OnnxNode, Value},
    view::{AxisLayout, FeatureMap, TensorView},
};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::Interpolation,
    graph::{Conv, Graph, Op, TensorShape},
};

/// The state that every lowering rule receives.
pub struct LoweringContext {
    pub graph: Graph,
    /// The channels-first layout, which convolution, pooling and resizing require.
    pub layout: AxisLayout,
    /// The layout of the model's input, which may be channels-last.
    input_layout: AxisLayout,
    pub opset: i64,
}

impl LoweringContext {
    pub fn new(input: TensorShape, input_layout: AxisLayout, opset: i64) -> LoweringContext {
        let layout = AxisLayout { channels_last: false, ..input_layout };
        LoweringContext { graph: Graph::new(input), layout, input_layout, opset }
    }

    pub fn input_value(&self) -> Value {
        Value::feature_map(0, self.input_layout.create_view(self.graph.input_shape()))
    }

    /// Returns the graph node `node_id` as a value with the channels-first view.
    pub fn channels_first_value(&self, node_id: usize) -> Value {
        Value::feature_map(node_id, self.layout.create_view(self.graph.shape(node_id)))
    }

    /// Returns the node ID of an input, which must be a feature map with the channels-first view.
    pub fn channels_first_input(&self, node: &OnnxNode, input: usize) -> Result<usize> {
        let &FeatureMap { node_id, ref view } = node.feature_map_input(input)?;
        ensure!(
            *view == self.layout.create_view(self.graph.shape(node_id)),
            Unsupported,
            "input {input}, of shape {:?}, is a reshaped or transposed feature map; expected its \
             values in their original channels-first order",
            view.dims
        );
        Ok(node_id)
    }

    /// Returns the layout if `view` is the unmodified channels-first or channels-last
    /// view of the node.
    pub fn find_layout(&self, node_id: usize, view: &TensorView) -> Option<AxisLayout> {
        let channels_last_layout = AxisLayout { channels_last: true, ..self.layout };
        [self.layout, channels_last_layout]
            .into_iter()
            .find(|layout| layout.create_view(self.graph.shape(node_id)) == *view)
    }

    /// Applies `transform` to the graph node of the first input. The result keeps the input's view.
    pub fn map_first_input(
        &mut self,
        node: &OnnxNode,
        transform: impl FnOnce(&mut Graph, usize) -> Result<usize>,
    ) -> Result<Value> {
        let &FeatureMap { node_id, ref view } = node.feature_map_input(0)?;
        Ok(Value::feature_map(transform(&mut self.graph, node_id)?, view.clone()))
    }

    /// Makes the first of `outputs` that has the window's size the graph output, or else the first
    /// of the largest. Downsampled logits are resized to the window, as in mmsegmentation.
    pub fn finish<'a>(mut self, outputs: impl Iterator<Item = &'a Value>) -> Result<Graph> {
        let candidates = outputs.filter_map(|output| match output {
            Value::FeatureMap(FeatureMap { node_id, view }) => {
                // A single channel may have been squeezed away.
                let unsqueezed = [&view.dims[..1.min(view.dims.len())], &[1], view.dims.get(1..)?];
                let views = [view.clone(), view.reshaped(unsqueezed.concat())];
                views
                    .iter()
                    .find_map(|view| self.find_layout(*node_id, view))
                    .map(|_| (*node_id, None))
            }
            Value::Labels(node_id, ties) => Some((*node_id, Some(*ties))),
            _ => None,
        });
        let window = self.graph.input_shape().size;
        let sort_key = |&(node_id, _): &(usize, _)| {
            let shape = self.graph.shape(node_id);
            std::cmp::Reverse((shape.size == window, shape.voxel_count()))
        };
        let (output, final_argmax) = candidates.min_by_key(sort_key).ok_or_else(|| {
            error!(
                Unsupported,
                "the model has no output with the axes of its input; \
                 export it with logits as its output"
            )
        })?;
        self.graph.final_argmax = final_argmax;
        self.graph.set_output(output);
        let size = self.graph.output_node().shape.size;
        if size != window {
            let [size, window] = [size, window]
                .map(|lengths| join_display(&lengths[3 - self.layout.spatial_rank..], "×"));
            ensure!(
                !self.has_unpadded_conv(),
                Unsupported,
                "the model's output of size {size} covers only the center of its input of size \
                 {window}, because its convolutions are unpadded; export it with the input padded \
                 by the difference"
            );
            ensure!(
                self.is_downsampled(),
                Unsupported,
                "the model's largest output has size {size}; expected the window size \
                 {window} or a power-of-two fraction of it; export it with logits as \
                 large as its input"
            );
        }
        let output_id = self.graph.nodes.len() - 1;
        let resized = self.graph.add_resize(
            output_id,
            self.graph.input_shape().size,
            Interpolation::Linear,
        )?;
        self.graph.set_output(resized);
        Ok(self.graph)
    }

    /// Returns whether a convolution or pooling with stride 1 shrinks its input, unless
    /// to one voxel.
    fn has_unpadded_conv(&self) -> bool {
        self.graph.nodes.iter().any(|node| {
            let (Op::Conv(Conv { geometry, .. }) | Op::MaxPool(geometry)) = &node.op else {
                return false;
            };
            let smaller_voxel_counts = 2..self.graph.shape(node.inputs[0]).voxel_count();
            geometry.stride == [1; 3] && smaller_voxel_counts.contains(&node.shape.voxel_count())
        })
    }

    /// Returns whether each output axis is the window's divided by 1, 2, … or 32,
    /// rounded up or down.
    fn is_downsampled(&self) -> bool {
        let size = self.graph.output_node().shape.size;
        let window = self.graph.input_shape().size;
        let is_axis_downsampled = |axis: usize| {
            let matches_factor = |factor: usize| {
                [window[axis] / factor, window[axis].div_ceil(factor)].contains(&size[axis])
            };
            (0..=5).any(|exponent| matches_factor(1 << exponent))
        };
        size != [1; 3] && (0..3).all(is_axis_downsampled)
    }
}
