//! Graph construction methods with shape checks, shared by all importers.

use std::array;

use candle_core::{DType, Device, Tensor};

use super::{BinaryOp, Conv, ConvGeometry, Graph, Norm, Op, Pointwise, TensorShape, UnaryOp};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{Interpolation, Tap, checked_product},
};

/// The maximum number of values in one feature map (32 GiB of f32).
const MAX_FEATURE_MAP_VALUES: usize = 1 << 33;
/// The maximum length of any axis of a feature map.
pub const MAX_AXIS_LEN: usize = 1 << 16;
/// The maximum weight count of a layer whose weights are generated, such as an average pooling.
const MAX_GENERATED_WEIGHTS: usize = 1 << 24;

impl TensorShape {
    pub fn check_limits(self) -> Result<TensorShape> {
        let dims = [self.channels, self.size[0], self.size[1], self.size[2]];
        ensure!(
            !dims.contains(&0),
            Invalid,
            "a feature map has the empty shape {}; use a larger `window=`",
            join_display(dims, "×")
        );
        ensure!(
            dims.iter().all(|&n| n <= MAX_AXIS_LEN)
                && checked_product(dims, MAX_FEATURE_MAP_VALUES).is_some(),
            LimitExceeded,
            "a feature map of shape {} exceeds the limits of {MAX_AXIS_LEN} along an axis and \
             {MAX_FEATURE_MAP_VALUES} values in total; use a smaller `window=`",
            join_display(dims, "×")
        );
        Ok(self)
    }
}

impl ConvGeometry {
    /// Returns a geometry whose kernel and stride both equal `size`, without padding.
    pub fn non_overlapping(size: [usize; 3]) -> ConvGeometry {
        ConvGeometry {
            kernel: size,
            stride: size,
            dilation: [1; 3],
            pad: [0; 3],
            transposed: false,
        }
    }
}

/// Creates weights of shape (outputs, inputs, taps), with `weight(output, input)` at every tap.
fn generate_weights(dims: [usize; 3], weight: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let len = checked_product(dims, MAX_GENERATED_WEIGHTS).ok_or_else(|| {
        error!(
            LimitExceeded,
            "an average pooling or channel selection needs {} weights, which exceeds the limit of \
             {MAX_GENERATED_WEIGHTS}; use a smaller pooling kernel or fewer channels",
            join_display(dims, "×")
        )
    })?;
    let values = (0..len).map(|index| weight(index / dims[2] / dims[1], index / dims[2] % dims[1]));
    Ok(Tensor::from_iter(values, &Device::Cpu)?.reshape(&dims)?)
}

/// The per-channel parameters of a batch normalization.
pub struct BatchNormParameters {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
    pub mean: Vec<f32>,
    pub variance: Vec<f32>,
}

/// A node, expressed as a resampling of the node `source`.
pub struct ResampledNode {
    pub source: usize,
    pub taps: [Vec<Tap>; 3],
}

/// Each `add_*` method takes node IDs, and returns the ID of the node that holds its result.
impl Graph {
    pub fn add_node(&mut self, op: Op, inputs: &[usize], shape: TensorShape) -> Result<usize> {
        Ok(self.push_node(op, inputs, shape.check_limits()?))
    }

    /// Adds an operation whose output has the shape of `input`.
    pub fn add_same_shape(&mut self, op: Op, input: usize) -> usize {
        self.push_node(op, &[input], self.shape(input))
    }

    pub fn add_unary(&mut self, op: UnaryOp, input: usize) -> usize {
        self.add_same_shape(Op::Pointwise(Pointwise::Unary(op)), input)
    }

    pub fn add_leaky_relu(&mut self, input: usize, slope: f32) -> usize {
        self.add_same_shape(
            Op::Pointwise(Pointwise::LeakyRelu(vec![slope; self.shape(input).channels])),
            input,
        )
    }

    /// Adds `scale × input + shift` per channel. Returns `input` if that is the identity.
    pub fn add_affine(&mut self, input: usize, scale: Vec<f32>, shift: Vec<f32>) -> usize {
        if scale.iter().all(|&x| x == 1.0) && shift.iter().all(|&x| x == 0.0) {
            return input;
        }
        self.add_same_shape(Op::Pointwise(Pointwise::Affine { scale, shift }), input)
    }

    /// Adds an affine operation with the same `scale` and `shift` for every channel.
    pub fn add_scalar_affine(&mut self, input: usize, scale: f32, shift: f32) -> usize {
        let channels = self.shape(input).channels;
        self.add_affine(input, vec![scale; channels], vec![shift; channels])
    }

    pub fn add_group_norm(&mut self, input: usize, groups: usize, epsilon: f32) -> Result<usize> {
        let channels = self.shape(input).channels;
        ensure!(
            channels.is_multiple_of(groups),
            Invalid,
            "the channel count {channels} of a group normalization is not divisible by num_groups \
             {groups}"
        );
        Ok(self.add_same_shape(Op::Norm(Norm { groups, epsilon }), input))
    }

    /// Adds a batch normalization in inference mode, as one affine operation.
    pub fn add_batch_norm(
        &mut self,
        input: usize,
        parameters: BatchNormParameters,
        epsilon: f32,
    ) -> usize {
        let BatchNormParameters { mut scale, mut shift, mean, variance } = parameters;
        for c in 0..scale.len() {
            scale[c] /= (variance[c] + epsilon).sqrt();
            shift[c] -= mean[c] * scale[c];
        }
        self.add_affine(input, scale, shift)
    }

    /// Adds a convolution. `weight` has the layout of PyTorch and ONNX, and `geometry`'s tap count.
    pub fn add_conv(
        &mut self,
        input: usize,
        geometry: ConvGeometry,
        output_size: [usize; 3],
        weight: &Tensor,
        groups: usize,
        bias: Option<Vec<f32>>,
    ) -> Result<usize> {
        let dims = weight.dims();
        let input_channels = self.shape(input).channels;
        let mismatch_error = || {
            error!(
                Invalid,
                "convolution weights of shape {dims:?} with group count {groups} do not match an \
                 input of {input_channels} channels"
            )
        };
        if dims.len() < 2 || dims.contains(&0) || !dims[0].is_multiple_of(groups) {
            return Err(mismatch_error());
        }
        let mut grouped =
            weight.reshape((groups, dims[0] / groups, dims[1], geometry.tap_count()))?;
        if geometry.transposed {
            grouped = grouped.transpose(1, 2)?;
        }
        let weight = grouped.flatten_to(1)?.contiguous()?.to_dtype(DType::F32)?;
        let (channels, inputs_per_group, _) = weight.dims3()?;
        let bias = bias.unwrap_or_else(|| vec![0.0; channels]);
        if inputs_per_group * groups != input_channels {
            return Err(mismatch_error());
        }
        ensure!(
            bias.len() == channels,
            Invalid,
            "the convolution bias has {} values; expected {channels}, one per output channel",
            bias.len()
        );
        let conv = Conv { geometry, groups, weight, bias };
        self.add_node(Op::Conv(conv), &[input], TensorShape { channels, size: output_size })
    }

    /// Adds an average pooling as a depthwise convolution. The average includes the zero padding.
    pub fn add_average_pool(
        &mut self,
        input: usize,
        geometry: ConvGeometry,
        output_size: [usize; 3],
    ) -> Result<usize> {
        let channels = self.shape(input).channels;
        let tap_count = geometry.tap_count();
        let weight = generate_weights([channels, 1, tap_count], |_, _| 1.0 / tap_count as f32)?;
        self.add_conv(input, geometry, output_size, &weight, channels, None)
    }

    /// Adds a 1×1 convolution whose weights are `weight(output_channel, input_channel)`.
    pub fn add_channel_projection(
        &mut self,
        input: usize,
        output_channels: usize,
        weight: impl Fn(usize, usize) -> f32,
    ) -> Result<usize> {
        let TensorShape { channels, size } = self.shape(input);
        let weight = generate_weights([output_channels, channels, 1], weight)?;
        self.add_conv(input, ConvGeometry::non_overlapping([1; 3]), size, &weight, 1, None)
    }

    /// Selects the channels `indices` of `input`; `None` yields a channel of zeros. If
    /// `input` comes from a convolution, a copy of that convolution computes only the
    /// selected channels.
    pub fn select_channels(&mut self, input: usize, indices: &[Option<usize>]) -> Result<usize> {
        let node = &self.nodes[input];
        let channel_indices = indices.iter().copied().collect::<Option<Vec<_>>>();
        let shape = TensorShape { channels: indices.len(), ..node.shape }.check_limits()?;
        let select_values =
            |values: &[f32]| indices.iter().flatten().map(|&c| values[c]).collect::<Vec<_>>();
        let is_conv = |node: usize| matches!(self.nodes[node].op, Op::Conv(_));
        match (&node.op, channel_indices) {
            (_, Some(selected)) if selected.iter().copied().eq(0..node.shape.channels) => Ok(input),
            (Op::Conv(conv), Some(selected))
                if conv.groups == 1 && selected.len() <= conv.bias.len() =>
            {
                let rows = Tensor::from_iter(selected.iter().map(|&c| c as u32), &Device::Cpu)?;
                let (weight, bias) =
                    (conv.weight.index_select(&rows, 0)?, select_values(&conv.bias));
                self.add_node(Op::Conv(Conv { weight, bias, ..*conv }), &node.inputs.clone(), shape)
            }
            (Op::Pointwise(Pointwise::Affine { scale, shift }), Some(_))
                if is_conv(node.inputs[0]) =>
            {
                let (scale, shift) = (select_values(scale), select_values(shift));
                let source = self.select_channels(node.inputs[0], indices)?;
                Ok(self.add_affine(source, scale, shift))
            }
            _ => self.add_channel_projection(
                input,
                indices.len(),
                |output_channel, input_channel| {
                    f32::from(indices[output_channel] == Some(input_channel))
                },
            ),
        }
    }

    /// Returns the source and taps of a resampling node, or any other node with identity taps.
    pub fn as_resampling(&self, node_id: usize) -> ResampledNode {
        let node = &self.nodes[node_id];
        match &node.op {
            Op::Resample(taps) => ResampledNode { source: node.inputs[0], taps: taps.clone() },
            _ => ResampledNode { source: node_id, taps: node.shape.size.map(Tap::identity) },
        }
    }

    /// Adds a resampling. One that does not interpolate, such as a pad, roll or crop, is merged
    /// with a directly preceding resampling.
    pub fn add_resample(&mut self, mut input: usize, mut taps: [Vec<Tap>; 3]) -> Result<usize> {
        if taps.iter().flatten().all(|tap| tap.weight[1] == 0.0) {
            let previous = self.as_resampling(input);
            input = previous.source;
            for (taps, previous_taps) in taps.iter_mut().zip(previous.taps) {
                for tap in taps {
                    let Tap { index, weight } = previous_taps[tap.index[0]];
                    *tap = Tap { index, weight: weight.map(|factor| factor * tap.weight[0]) };
                }
            }
        }
        let input_shape = self.shape(input);
        let shape = TensorShape { size: taps.each_ref().map(Vec::len), ..input_shape };
        if shape == input_shape && taps.iter().all(|taps| Tap::is_identity(taps)) {
            return Ok(input);
        }
        self.add_node(Op::Resample(taps), &[input], shape)
    }

    /// Resizes `input` to `size` with half-pixel coordinates (PyTorch's `align_corners=False`).
    pub fn add_resize(
        &mut self,
        input: usize,
        size: [usize; 3],
        interpolation: Interpolation,
    ) -> Result<usize> {
        let input_shape = self.shape(input);
        TensorShape { size, ..input_shape }.check_limits()?;
        self.add_resample(
            input,
            array::from_fn(|axis| interpolation.resize_taps(input_shape.size[axis], size[axis])),
        )
    }

    fn check_same_size(&self, inputs: &[usize]) -> Result<()> {
        let sizes = || inputs.iter().map(|&input| self.shape(input).size);
        ensure!(
            sizes().all(|size| size == self.shape(inputs[0]).size),
            Invalid,
            "the input feature maps differ in size ({}); choose a `window=` that is \
             divisible by the network's strides",
            join_display(sizes().map(|size| join_display(size, "×")), " and ")
        );
        Ok(())
    }

    pub fn add_concat(&mut self, inputs: &[usize]) -> Result<usize> {
        self.check_same_size(inputs)?;
        let channels = inputs.iter().map(|&input| self.shape(input).channels).sum();
        match inputs {
            &[input] => Ok(input),
            _ => {
                self.add_node(Op::Concat, inputs, TensorShape { channels, ..self.shape(inputs[0]) })
            }
        }
    }

    /// Adds the elementwise sum of two feature maps of equal shape.
    pub fn add_sum(&mut self, a: usize, b: usize) -> Result<usize> {
        self.check_same_size(&[a, b])?;
        ensure!(
            self.shape(a) == self.shape(b),
            Invalid,
            "feature maps with {} and {} channels cannot be added; expected equal channel counts",
            self.shape(a).channels,
            self.shape(b).channels
        );
        self.add_node(Op::Binary(BinaryOp::Add), &[a, b], self.shape(a))
    }
}
