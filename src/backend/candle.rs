//! The reference backend, which evaluates each graph operation with portable candle operations.
//!
//! Feature maps are tensors of shape (depth, height, width, channels).

use candle_core::{DType, Device, Result, Tensor};
use ndarray::ArrayView4;

use super::{Engine, ModulePredictor, check_window_shape};
use crate::{
    geometry::{Tap, unravel_index},
    graph::{
        Attention, BinaryOp, ChannelOp, Conv, ConvGeometry, GlobalPool, Graph, Node, Norm, Op,
        Pointwise, TensorShape, TokenGroups, UnaryOp,
    },
    tiling::Predictor,
};

pub struct CandleEngine {
    input_shape: TensorShape,
    device: Device,
    predictor: ModulePredictor<Graph>,
}

impl CandleEngine {
    pub fn new(mut graph: Graph, device: &Device) -> Result<CandleEngine> {
        for node in &mut graph.nodes {
            if let Op::Conv(conv) = &mut node.op {
                conv.weight = conv.weight.to_device(device)?;
            }
        }
        Ok(CandleEngine {
            input_shape: graph.input_shape(),
            device: device.clone(),
            predictor: ModulePredictor::new_3d(graph, device),
        })
    }
}

pub fn describe_device(device: &Device) -> String {
    format!("candle ({:?})", device.location())
}

impl Engine for CandleEngine {
    fn describe(&self) -> String {
        describe_device(&self.device)
    }
}

impl Predictor for CandleEngine {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> crate::Result<ArrayView4<'_, f32>> {
        check_window_shape(&window, self.input_shape)?;
        self.predictor.predict(window)
    }
}

impl candle_nn::Module for Graph {
    fn forward(&self, batch: &Tensor) -> Result<Tensor> {
        let mut use_counts = self.use_counts();
        let mut values = vec![Some(batch.squeeze(0)?.permute((1, 2, 3, 0))?.contiguous()?)];
        for node in &self.nodes[1..] {
            let inputs: Vec<Tensor> = node.inputs.iter().flat_map(|&i| values[i].clone()).collect();
            values.push(Some(evaluate_node(node, &inputs)?.contiguous()?));
            for &input in &node.inputs {
                use_counts[input] -= 1;
                values[input].take_if(|_| use_counts[input] == 0);
            }
        }
        let output = values.pop().flatten().expect("no node reads the output");
        output.permute((3, 0, 1, 2))?.unsqueeze(0)
    }
}

fn evaluate_node(node: &Node, inputs: &[Tensor]) -> Result<Tensor> {
    let x = &inputs[0];
    let per_channel = |values: &[f32]| Tensor::new(values, x.device());
    match &node.op {
        Op::Input => Ok(x.clone()),
        Op::Conv(conv) => apply_conv(x, conv, node.shape)?.broadcast_add(&per_channel(&conv.bias)?),
        Op::MaxPool(geometry) => {
            let x = append_padding(x, f32::NEG_INFINITY)?;
            let tap = |tap| gather_tap(&x, geometry, tap, node.shape);
            (1..geometry.tap_count()).try_fold(tap(0)?, |max, next| max.maximum(&tap(next)?))
        }
        Op::Resample(taps) => {
            (0..3).try_fold(x.clone(), |x, axis| resample_axis(&x, axis, &taps[axis]))
        }
        Op::Norm(norm) => apply_group_norm(x, norm, node.shape),
        Op::Pointwise(Pointwise::Affine { scale, shift }) => {
            x.broadcast_mul(&per_channel(scale)?)?.broadcast_add(&per_channel(shift)?)
        }
        Op::Pointwise(Pointwise::LeakyRelu(slope)) => {
            x.gt(0.0)?.where_cond(x, &x.broadcast_mul(&per_channel(slope)?)?)
        }
        Op::Pointwise(Pointwise::Unary(op)) => apply_unary(x, *op),
        Op::Binary(BinaryOp::Add) => x.broadcast_add(&inputs[1]),
        Op::Binary(BinaryOp::Mul) => x.broadcast_mul(&inputs[1]),
        Op::Concat => Tensor::cat(inputs, 3),
        Op::Channel(ChannelOp::Softmax) => candle_nn::ops::softmax(x, 3),
        Op::Channel(ChannelOp::LogSoftmax) => candle_nn::ops::log_softmax(x, 3),
        Op::Channel(ChannelOp::LayerNorm(epsilon)) => standardize_over_axes(x, &[3], *epsilon),
        Op::GlobalPool(GlobalPool::Mean) => mean_over_axes(x, &[2, 1, 0]),
        Op::GlobalPool(GlobalPool::RootMeanSquare) => mean_over_axes(&x.sqr()?, &[2, 1, 0])?.sqrt(),
        Op::AddConstant(values) => x + values.to_device(x.device())?,
        Op::Attention(attention) => apply_attention(attention, inputs, node.shape),
    }
}

fn apply_unary(x: &Tensor, op: UnaryOp) -> Result<Tensor> {
    match op {
        UnaryOp::Elu(alpha) => x.elu(alpha.into()),
        UnaryOp::Sigmoid => candle_nn::ops::sigmoid(x),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => x.erf(),
        UnaryOp::Gelu => x.gelu_erf(),
        UnaryOp::GeluTanh => x.gelu(),
        UnaryOp::HardSwish => x * candle_nn::ops::hard_sigmoid(x)?,
        UnaryOp::Clip(low, high) => x.clamp(low, high),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Reciprocal => x.recip(),
        UnaryOp::Exp => x.exp(),
    }
}

fn apply_attention(
    attention: &Attention,
    inputs: &[Tensor],
    output: TensorShape,
) -> Result<Tensor> {
    let Attention { head_count, queries, keys, .. } = attention;
    let device = inputs[0].device();
    let [d, h, w] = output.size;
    let mut result = Tensor::zeros((output.voxel_count(), output.channels), DType::F32, device)?;
    let voxel_indices = |input: usize, tokens: &TokenGroups, group: usize| {
        let (_, height, width, _) = inputs[input].dims4()?;
        let positions = (0..tokens.offsets.len()).map(|token| tokens.token_position(group, token));
        Tensor::from_iter(positions.map(|[z, y, x]| ((z * height + y) * width + x) as u32), device)
    };
    let mut query_indices = vec![];
    let mut results = vec![];
    for group in 0..queries.origins.len() {
        let split_heads = |input: usize, tokens: &TokenGroups| {
            let rows = inputs[input]
                .flatten_to(2)?
                .index_select(&voxel_indices(input, tokens, group)?, 0)?;
            rows.reshape((tokens.offsets.len(), *head_count, ()))?.transpose(0, 1)?.contiguous()
        };
        let mut scores = (split_heads(0, queries)?.matmul(&split_heads(1, keys)?.t()?)?
            * f64::from(attention.scale))?;
        if let Some(bias_indices) = attention.bias_indices.chunks(*head_count).nth(group) {
            let biases = bias_indices.iter().flat_map(|&bias| &attention.biases[bias]).copied();
            scores = (Tensor::from_iter(biases, device)?.reshape(scores.shape())? + scores)?;
        }
        let weighted = candle_nn::ops::softmax(&scores, 2)?.matmul(&split_heads(2, keys)?)?;
        results.push(weighted.transpose(0, 1)?.flatten_from(1)?);
        query_indices.push(voxel_indices(0, queries, group)?);
    }
    result = result.index_add(
        &Tensor::cat(&query_indices, 0)?,
        &Tensor::cat(&results, 0)?.contiguous()?,
        0,
    )?;
    result.reshape((d, h, w, output.channels))
}

/// Appends one position filled with `value` to each spatial axis. All padding reads map to it.
fn append_padding(x: &Tensor, value: f32) -> Result<Tensor> {
    (0..3).try_fold(x.clone(), |x, axis| {
        let padding = Tensor::full(value, x.narrow(axis, 0, 1)?.shape(), x.device())?;
        Tensor::cat(&[x, padding], axis)?.contiguous()
    })
}

/// Gathers the input of kernel tap `tap` for every output position. `x` is the result of
/// [`append_padding`].
fn gather_tap(
    x: &Tensor,
    geometry: &ConvGeometry,
    tap: usize,
    output: TensorShape,
) -> Result<Tensor> {
    let tap = unravel_index(tap, geometry.kernel);
    (0..3).try_fold(x.clone(), |x, axis| {
        let padding_index = x.dim(axis)? as isize - 1;
        let sources = (0..output.size[axis]).map(|position| {
            let source = geometry.input_position(axis, position, tap[axis]);
            source.filter(|source| (0..padding_index).contains(source)).unwrap_or(padding_index)
                as u32
        });
        x.index_select(&Tensor::from_iter(sources, x.device())?, axis)
    })
}

fn apply_conv(x: &Tensor, conv: &Conv, output: TensorShape) -> Result<Tensor> {
    let x = append_padding(x, 0.0)?;
    let groups = conv.groups;
    let [d, h, w] = output.size;
    let tap_product = |tap| {
        let gathered =
            gather_tap(&x, &conv.geometry, tap, output)?.reshape((d * h * w, groups, ()))?;
        let weight =
            conv.weight.narrow(2, tap, 1)?.reshape((groups, output.channels / groups, ()))?;
        gathered.transpose(0, 1)?.contiguous()?.matmul(&weight.t()?)
    };
    let sum = (1..conv.geometry.tap_count())
        .try_fold(tap_product(0)?, |sum, tap| sum + tap_product(tap)?)?;
    sum.transpose(0, 1)?.reshape((d, h, w, output.channels))
}

fn resample_axis(x: &Tensor, axis: usize, taps: &[Tap]) -> Result<Tensor> {
    let mut weight_shape = [1; 4];
    weight_shape[axis] = taps.len();
    let side = |side: usize| {
        let indices = Tensor::from_iter(taps.iter().map(|tap| tap.index[side] as u32), x.device())?;
        let weights = Tensor::from_iter(taps.iter().map(|tap| tap.weight[side]), x.device())?;
        x.index_select(&indices, axis)?.broadcast_mul(&weights.reshape(&weight_shape)?)
    };
    side(0)? + side(1)?
}

fn apply_group_norm(x: &Tensor, norm: &Norm, shape: TensorShape) -> Result<Tensor> {
    let [d, h, w] = shape.size;
    let grouped = x.reshape((d, h, w, norm.groups, ()))?;
    standardize_over_axes(&grouped, &[4, 2, 1, 0], norm.epsilon)?.reshape(x.shape())
}

/// Reduces one axis at a time, which keeps each f32 sum short and its rounding error small.
fn mean_over_axes(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    axes.iter().try_fold(x.clone(), |x, &axis| x.mean_keepdim(axis))
}

fn standardize_over_axes(x: &Tensor, axes: &[usize], epsilon: f32) -> Result<Tensor> {
    let centered = x.broadcast_sub(&mean_over_axes(x, axes)?)?;
    centered.broadcast_div(&(mean_over_axes(&centered.sqr()?, axes)? + f64::from(epsilon))?.sqrt()?)
}
