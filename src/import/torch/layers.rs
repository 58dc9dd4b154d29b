//! Adds PyTorch layers to a graph, with channel counts and kernel sizes taken from their weights.

use std::array;

use super::weights::Weights;
use crate::{
    error::{Result, ensure, error},
    geometry::pad_to_3d,
    graph::{ConvGeometry, Graph, Op, Pointwise, UnaryOp, ops::BatchNormParameters},
    import::error_context::replace_message,
};

/// A normalization layer with its epsilon; `Group` has the group count first. If the checkpoint has
/// running statistics for a layer, they are used whatever the kind is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    None,
    Instance { epsilon: f32 },
    Batch { epsilon: f32 },
    Group { group_count: usize, epsilon: f32 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    LeakyRelu(f32),
    /// PReLU, whose slopes are in the checkpoint.
    Prelu,
    Unary(UnaryOp),
}

pub struct LayerBuilder<'a> {
    pub graph: &'a mut Graph,
    pub weights: &'a mut Weights,
    pub norm: NormKind,
    pub activation: Activation,
}

/// Computes the padding at the start of an axis from the kernel size and the stride.
pub type PaddingFn = fn(usize, usize) -> usize;
pub const SAME_PADDING: PaddingFn = |kernel, _| (kernel - 1) / 2;

impl LayerBuilder<'_> {
    pub fn has_layer(&self, layer: &str) -> bool {
        self.weights.contains(&format!("{layer}.weight"))
    }

    /// Returns `{prefix}0`, `{prefix}1` and so on, for as long as the layer with that name followed
    /// by `suffix` has weights.
    pub fn find_numbered_layers(&self, prefix: &str, suffix: &str) -> Vec<String> {
        let names = (0..).map(|index| format!("{prefix}{index}"));
        names.take_while(|name| self.has_layer(&format!("{name}{suffix}"))).collect()
    }

    /// Takes the tensor `name`, if the checkpoint has it, and broadcasts it to one value
    /// per channel.
    fn take_per_channel(&mut self, name: &str, channels: usize) -> Result<Option<Vec<f32>>> {
        if !self.weights.contains(name) {
            return Ok(None);
        }
        let values = self.weights.take(name)?.flatten_all()?;
        let per_channel = values.broadcast_as(channels).map_err(|_| {
            error!(
                Invalid,
                "the weights {name} have {} values; expected 1 or {channels}, one per channel",
                values.elem_count()
            )
        })?;
        Ok(Some(per_channel.contiguous()?.to_vec1()?))
    }

    fn add_conv_with_geometry(
        &mut self,
        layer: &str,
        input: usize,
        mut geometry: ConvGeometry,
        padding: PaddingFn,
    ) -> Result<usize> {
        let weight = self.weights.take(&format!("{layer}.weight"))?;
        ensure!(
            matches!(weight.rank(), 4 | 5),
            Invalid,
            "the weights of layer {layer} have shape {:?}; expected the 4 or 5 axes of a \
             convolution",
            weight.dims()
        );
        let input_size = self.graph.shape(input).size;
        let stride = geometry.stride;
        geometry.kernel = pad_to_3d(&weight.dims()[2..], 1);
        geometry.pad = array::from_fn(|axis| padding(geometry.kernel[axis], stride[axis]));
        let size = array::from_fn(|axis| match geometry.transposed {
            true => input_size[axis] * stride[axis],
            false => {
                (input_size[axis] + 2 * geometry.pad[axis] + stride[axis])
                    .saturating_sub(geometry.kernel[axis])
                    / stride[axis]
            }
        });
        let bias = self.take_per_channel(
            &format!("{layer}.bias"),
            weight.dims()[usize::from(geometry.transposed)],
        )?;
        (self.graph.add_conv(input, geometry, size, &weight, 1, bias)).map_err(|cause| {
            replace_message(&cause, format!("slabwise cannot run the layer {layer}: {cause}"))
        })
    }

    pub fn add_conv(
        &mut self,
        layer: &str,
        input: usize,
        stride: [usize; 3],
        padding: PaddingFn,
    ) -> Result<usize> {
        self.add_conv_with_geometry(layer, input, ConvGeometry::non_overlapping(stride), padding)
    }

    /// Adds a transposed convolution whose output size is the input size times `stride`.
    pub fn add_conv_transpose(
        &mut self,
        layer: &str,
        input: usize,
        stride: [usize; 3],
        padding: PaddingFn,
    ) -> Result<usize> {
        self.add_conv_with_geometry(
            layer,
            input,
            ConvGeometry { transposed: true, ..ConvGeometry::non_overlapping(stride) },
            padding,
        )
    }

    pub fn add_norm(&mut self, layer: &str, input: usize) -> Result<usize> {
        let channels = self.graph.shape(input).channels;
        let (groups, epsilon) = match self.norm {
            NormKind::None => return Ok(input),
            NormKind::Instance { epsilon } => (Some(channels), epsilon),
            NormKind::Batch { epsilon } => (None, epsilon),
            NormKind::Group { group_count, epsilon } => (Some(group_count), epsilon),
        };
        let mut take_parameter =
            |name: &str| self.take_per_channel(&format!("{layer}.{name}"), channels);
        let scale = take_parameter("weight")?.unwrap_or(vec![1.0; channels]);
        let shift = take_parameter("bias")?.unwrap_or(vec![0.0; channels]);
        if let Some((mean, variance)) =
            take_parameter("running_mean")?.zip(take_parameter("running_var")?)
        {
            let parameters = BatchNormParameters { scale, shift, mean, variance };
            return Ok(self.graph.add_batch_norm(input, parameters, epsilon));
        }
        let groups = groups.ok_or_else(|| {
            error!(Invalid, "the checkpoint has no running statistics for the batch norm {layer}")
        })?;
        let normalized = self.graph.add_group_norm(input, groups, epsilon)?;
        Ok(self.graph.add_affine(normalized, scale, shift))
    }

    pub fn add_activation(&mut self, layer: &str, input: usize) -> Result<usize> {
        Ok(match self.activation {
            Activation::LeakyRelu(slope) => self.graph.add_leaky_relu(input, slope),
            Activation::Unary(op) => self.graph.add_unary(op, input),
            Activation::Prelu => {
                let slope = self.take_per_channel(
                    &format!("{layer}.weight"),
                    self.graph.shape(input).channels,
                )?;
                let slope = slope.ok_or_else(|| {
                    error!(Invalid, "the checkpoint has no weights for the PReLU {layer}")
                })?;
                self.graph.add_same_shape(Op::Pointwise(Pointwise::LeakyRelu(slope)), input)
            }
        })
    }
}
