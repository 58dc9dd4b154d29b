//! The graph, and the primitive operations that every network is lowered to.

use candle_core::Tensor;

use crate::{error::Result, geometry::Tap};

/// The shape of a feature map. `size` is (depth, height, width); a 2D feature map has depth 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorShape {
    pub channels: usize,
    pub size: [usize; 3],
}

impl TensorShape {
    pub fn voxel_count(&self) -> usize {
        self.size.iter().product()
    }
}

/// Defines which input positions a convolution or pooling reads for each output position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvGeometry {
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    /// The padding at the start of each axis. The output size implies the padding at the end.
    pub pad: [usize; 3],
    pub transposed: bool,
}

impl ConvGeometry {
    /// Returns the number of kernel elements.
    pub fn tap_count(&self) -> usize {
        self.kernel.iter().product()
    }

    /// Counts the multiplications and additions of a direct convolution with `groups` groups.
    pub fn count_flops(&self, groups: usize, input: TensorShape, output: TensorShape) -> f64 {
        let position_count = if self.transposed { input } else { output }.voxel_count();
        2.0 * (self.tap_count() * input.channels / groups * output.channels) as f64
            * position_count as f64
    }

    /// Returns the input position on `axis` that kernel element `tap` reads for position `output`.
    /// It may lie in the padding. For a transposed convolution, `None` means that `tap` does not
    /// contribute to `output`.
    pub fn input_position(&self, axis: usize, output: usize, tap: usize) -> Option<isize> {
        let offset = (tap * self.dilation[axis]) as isize - self.pad[axis] as isize;
        let (output, stride) = (output as isize, self.stride[axis] as isize);
        if self.transposed {
            ((output - offset) % stride == 0).then_some((output - offset) / stride)
        } else {
            Some(output * stride + offset)
        }
    }
}

/// A convolution or transposed convolution.
#[derive(Clone, Debug)]
pub struct Conv {
    pub geometry: ConvGeometry,
    pub groups: usize,
    /// An f32 tensor of shape (output channels, input channels per group, taps). A transposed
    /// convolution has the same layout.
    pub weight: Tensor,
    pub bias: Vec<f32>,
}

impl Conv {
    /// Returns whether this is an ungrouped 1×1 convolution with stride 1 and no leading padding.
    pub fn is_1x1(&self) -> bool {
        let ConvGeometry { kernel, stride, pad, .. } = self.geometry;
        self.groups == 1 && (kernel, stride, pad) == ([1; 3], [1; 3], [0; 3])
    }

    /// Returns the affine operation that adds the bias, or `None` if the bias is all zeros.
    pub fn bias_as_affine(&self) -> Option<Pointwise> {
        let affine =
            || Pointwise::Affine { scale: vec![1.0; self.bias.len()], shift: self.bias.clone() };
        self.bias.iter().any(|&bias| bias != 0.0).then(affine)
    }
}

/// Group normalization: scales each group of channels to mean 0 and variance 1 over the window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub groups: usize,
    pub epsilon: f32,
}

/// An elementwise function. Each vector has one entry per channel.
#[derive(Clone, Debug)]
pub enum Pointwise {
    Affine {
        scale: Vec<f32>,
        shift: Vec<f32>,
    },
    /// Multiplies negative values by a slope: ReLU, leaky ReLU and PReLU.
    LeakyRelu(Vec<f32>),
    Unary(UnaryOp),
}

/// An elementwise function without per-channel parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnaryOp {
    Elu(f32),
    Sigmoid,
    Tanh,
    Erf,
    Gelu,
    /// The tanh approximation of GELU.
    GeluTanh,
    HardSwish,
    Clip(f32, f32),
    Sqrt,
    Reciprocal,
    Exp,
}

/// A function over the channel axis, applied to each voxel independently.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChannelOp {
    Softmax,
    LogSoftmax,
    /// Normalizes to mean 0 and variance 1. The field is epsilon.
    LayerNorm(f32),
}

/// A reduction over all spatial axes, which yields one value per channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GlobalPool {
    Mean,
    RootMeanSquare,
}

/// Equally sized groups of voxels. Token `t` of group `g` is at `origins[g] + offsets[t]`.
#[derive(Clone, Debug)]
pub struct TokenGroups {
    pub origins: Vec<[usize; 3]>,
    pub offsets: Vec<[usize; 3]>,
}

impl TokenGroups {
    #[inline(always)]
    pub fn token_position(&self, group: usize, token: usize) -> [usize; 3] {
        std::array::from_fn(|axis| self.origins[group][axis] + self.offsets[token][axis])
    }
}

/// `softmax(scale × queries · keys + bias) · values`, for each group of tokens and each head.
///
/// The channels are split evenly among the heads. Each result is written at the position of its
/// query, so partitioning a feature map into attention windows moves no data.
#[derive(Clone, Debug)]
pub struct Attention {
    pub head_count: usize,
    pub scale: f32,
    /// The query positions, which cover the whole query feature map.
    pub queries: TokenGroups,
    /// The positions of the keys, and also of the values.
    pub keys: TokenGroups,
    /// The distinct bias matrices, each of shape (queries, keys) in row-major order.
    pub biases: Vec<Vec<f32>>,
    /// An index into `biases` at `group * head_count + head`. Empty if there is no bias.
    pub bias_indices: Vec<usize>,
}

impl Attention {
    pub fn count_flops(&self, queries: TensorShape, output: TensorShape) -> f64 {
        let products_per_query = (queries.channels + output.channels) * self.keys.offsets.len();
        2.0 * products_per_query as f64 * output.voxel_count() as f64
    }
}

/// An elementwise function of two feature maps of equal shape. The second may instead have one
/// channel or one voxel, and is then broadcast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BinaryOp {
    Add,
    Mul,
}

#[derive(Clone, Debug)]
pub enum Op {
    Input,
    Conv(Conv),
    MaxPool(ConvGeometry),
    /// Resizes, pads or crops. Each axis has one tap per output position.
    Resample([Vec<Tap>; 3]),
    Norm(Norm),
    Pointwise(Pointwise),
    Binary(BinaryOp),
    /// Concatenates the inputs along the channel axis.
    Concat,
    Channel(ChannelOp),
    GlobalPool(GlobalPool),
    /// Adds a constant of shape (depth, height, width, channels).
    AddConstant(Tensor),
    /// Takes three inputs: queries, keys and values.
    Attention(Attention),
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    /// The IDs of the input nodes. An ID is an index into `Graph::nodes`; inputs precede the node.
    pub inputs: Vec<usize>,
    pub shape: TensorShape,
}

/// The channel that an argmax selects among equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArgMaxTies {
    First,
    Last,
}

/// A network at one window size. The first node is its input and the last its output.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    /// The argmax that the model file applies to the output, if it has one.
    pub(crate) final_argmax: Option<ArgMaxTies>,
}

impl Graph {
    pub(crate) fn new(input: TensorShape) -> Graph {
        Graph {
            nodes: vec![Node { op: Op::Input, inputs: vec![], shape: input }],
            final_argmax: None,
        }
    }

    pub(crate) fn push_node(&mut self, op: Op, inputs: &[usize], shape: TensorShape) -> usize {
        self.nodes.push(Node { op, inputs: inputs.to_vec(), shape });
        self.nodes.len() - 1
    }

    pub(crate) fn input_shape(&self) -> TensorShape {
        self.nodes[0].shape
    }

    pub(crate) fn shape(&self, node: usize) -> TensorShape {
        self.nodes[node].shape
    }

    pub(crate) fn output_node(&self) -> &Node {
        &self.nodes[self.nodes.len() - 1]
    }

    /// Returns how many times each node is used as an input. The graph output counts as one use.
    pub(crate) fn use_counts(&self) -> Vec<usize> {
        let mut use_counts = vec![0; self.nodes.len()];
        use_counts[self.nodes.len() - 1] = 1;
        self.nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| use_counts[input] += 1);
        use_counts
    }

    /// Makes node `output` the graph output, and removes every node that it does not depend on.
    pub(crate) fn set_output(&mut self, output: usize) {
        let mut is_live = vec![false; self.nodes.len()];
        (is_live[0], is_live[output]) = (true, true);
        for index in (0..=output).rev() {
            if is_live[index] {
                self.nodes[index].inputs.iter().for_each(|&input| is_live[input] = true);
            }
        }
        let mut new_ids = vec![0; is_live.len()];
        for (index, node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            if is_live[index] {
                let inputs: Vec<_> = node.inputs.iter().map(|&input| new_ids[input]).collect();
                new_ids[index] = self.push_node(node.op, &inputs, node.shape);
            }
        }
    }

    /// Rebuilds the graph node by node.
    ///
    /// `visit` receives the new graph, an old node whose inputs are remapped to the new graph, and
    /// whether that node is the only consumer of its first input. It returns the ID of the
    /// node's replacement.
    pub(crate) fn rebuild(
        &mut self,
        mut visit: impl FnMut(&mut Graph, Node, bool) -> Result<usize>,
    ) -> Result<()> {
        let old_use_counts = self.use_counts();
        let old_nodes = self.nodes.split_off(1);
        let mut new_ids = vec![0];
        let mut new_use_counts = vec![old_use_counts[0]];
        for (mut node, &use_count) in old_nodes.into_iter().zip(&old_use_counts[1..]) {
            node.inputs.iter_mut().for_each(|input| *input = new_ids[*input]);
            let first_input = node.inputs[0];
            let new_id = visit(self, node, new_use_counts[first_input] == 1)?;
            new_use_counts.resize(self.nodes.len(), 1);
            new_use_counts[new_id] = new_use_counts[new_id] + use_count - 1;
            new_ids.push(new_id);
        }
        self.set_output(new_ids[new_ids.len() - 1]);
        Ok(())
    }

    /// Counts the multiplications and additions of direct convolution and attention for one window.
    pub(crate) fn count_flops(&self) -> f64 {
        let count_node_flops = |node: &Node| match &node.op {
            Op::Conv(conv) => {
                conv.geometry.count_flops(conv.groups, self.shape(node.inputs[0]), node.shape)
            }
            Op::Attention(attention) => {
                attention.count_flops(self.shape(node.inputs[0]), node.shape)
            }
            _ => 0.0,
        };
        self.nodes.iter().map(count_node_flops).sum()
    }
}
