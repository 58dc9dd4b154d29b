//! Builds graphs with seeded random weights, for backend tests and the self-test.

use std::array;

use candle_core::{Device, Tensor};

use super::{
    Attention, BinaryOp, Conv, ConvGeometry, GlobalPool, Graph, Norm, Op, Pointwise, TensorShape,
    TokenGroups,
};
use crate::geometry::{Tap, unravel_index};

/// Returns a geometry with "same" padding: the output size is the input size divided by `stride`.
pub fn same_padding(kernel: [usize; 3], stride: [usize; 3], dilation: [usize; 3]) -> ConvGeometry {
    let pad = array::from_fn(|axis| (kernel[axis] - 1) * dilation[axis] / 2);
    ConvGeometry { kernel, stride, dilation, pad, transposed: false }
}

pub struct RandomGraphBuilder {
    pub graph: Graph,
    pub rng: fastrand::Rng,
}

impl RandomGraphBuilder {
    pub fn new(seed: u64, channels: usize, size: [usize; 3]) -> RandomGraphBuilder {
        RandomGraphBuilder {
            graph: Graph::new(TensorShape { channels, size }),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn shape(&self, node: usize) -> TensorShape {
        self.graph.shape(node)
    }

    fn random_values(&mut self, count: usize, center: f32, half_range: f32) -> Vec<f32> {
        (0..count).map(|_| center + half_range * (2.0 * self.rng.f32() - 1.0)).collect()
    }

    pub fn add_conv(
        &mut self,
        input: usize,
        channels: usize,
        geometry: ConvGeometry,
        groups: usize,
    ) -> usize {
        let input_shape = self.shape(input);
        let dims = (channels, input_shape.channels / groups, geometry.tap_count());
        let weights = self.random_values(
            dims.0 * dims.1 * dims.2,
            0.0,
            (3.0 / (dims.1 * dims.2) as f32).sqrt(),
        );
        let weight =
            Tensor::from_vec(weights, dims, &Device::Cpu).expect("the length matches dims");
        let bias = self.random_values(channels, 0.0, 0.5);
        let size = array::from_fn(|axis| match geometry.transposed {
            true => {
                input_shape.size[axis] * geometry.stride[axis]
                    - usize::from(input_shape.size[axis] == 5)
            }
            false => input_shape.size[axis].div_ceil(geometry.stride[axis]),
        });
        self.graph.push_node(
            Op::Conv(Conv { geometry, groups, weight, bias }),
            &[input],
            TensorShape { channels, size },
        )
    }

    /// Adds a 3×3×3 convolution, or a 3×3 convolution if `input` has depth 1.
    pub fn add_conv3x3(&mut self, input: usize, channels: usize) -> usize {
        let depth = if self.shape(input).size[0] > 1 { 3 } else { 1 };
        self.add_conv(input, channels, same_padding([depth, 3, 3], [1; 3], [1; 3]), 1)
    }

    pub fn add_conv1x1(&mut self, input: usize, channels: usize) -> usize {
        self.add_conv(input, channels, same_padding([1; 3], [1; 3], [1; 3]), 1)
    }

    pub fn add_affine(&mut self, input: usize) -> usize {
        let channels = self.shape(input).channels;
        let affine = Pointwise::Affine {
            scale: self.random_values(channels, 1.0, 0.5),
            shift: self.random_values(channels, 0.0, 0.5),
        };
        self.graph.add_same_shape(Op::Pointwise(affine), input)
    }

    pub fn add_leaky_relu(&mut self, input: usize) -> usize {
        let slope = self.random_values(self.shape(input).channels, 0.2, 0.3);
        self.graph.add_same_shape(Op::Pointwise(Pointwise::LeakyRelu(slope)), input)
    }

    pub fn add_norm(&mut self, input: usize, groups: usize) -> usize {
        self.graph.add_same_shape(Op::Norm(Norm { groups, epsilon: 1e-5 }), input)
    }

    pub fn add_binary(&mut self, binary: BinaryOp, a: usize, b: usize) -> usize {
        self.graph.push_node(Op::Binary(binary), &[a, b], self.shape(a))
    }

    pub fn add_concat(&mut self, inputs: &[usize]) -> usize {
        let channels = inputs.iter().map(|&input| self.shape(input).channels).sum();
        self.graph.push_node(Op::Concat, inputs, TensorShape { channels, ..self.shape(inputs[0]) })
    }

    pub fn add_global_pool(&mut self, pool: GlobalPool, input: usize) -> usize {
        self.graph.push_node(
            Op::GlobalPool(pool),
            &[input],
            TensorShape { size: [1; 3], ..self.shape(input) },
        )
    }

    pub fn add_constant(&mut self, input: usize) -> usize {
        let TensorShape { channels, size: [d, h, w] } = self.shape(input);
        let values = self.random_values(d * h * w * channels, 0.0, 1.0);
        let values = Tensor::from_vec(values, (d, h, w, channels), &Device::Cpu)
            .expect("the length matches the shape");
        self.graph.add_same_shape(Op::AddConstant(values), input)
    }

    /// Adds attention with keys at every second column. `key_dim` and `value_dim` are channel counts
    /// per head. With `per_plane`, each depth plane is a token group with random biases; otherwise
    /// all voxels form one group without a bias.
    pub fn add_attention(
        &mut self,
        input: usize,
        head_count: usize,
        key_dim: usize,
        value_dim: usize,
        per_plane: bool,
    ) -> usize {
        let queries = self.add_conv1x1(input, head_count * key_dim);
        let strided = same_padding([1; 3], [1, 1, 2], [1; 3]);
        let [keys, values] = [key_dim, value_dim]
            .map(|head_dim| self.add_conv(input, head_count * head_dim, strided, 1));
        let [query_groups, key_groups] = [queries, keys].map(|node_id| {
            let mut size = self.shape(node_id).size;
            let plane_count = if per_plane { std::mem::replace(&mut size[0], 1) } else { 1 };
            TokenGroups {
                origins: (0..plane_count).map(|z| [z, 0, 0]).collect(),
                offsets: (0..size.iter().product())
                    .map(|token| unravel_index(token, size))
                    .collect(),
            }
        });
        let score_count = query_groups.offsets.len() * key_groups.offsets.len();
        let has_bias = usize::from(per_plane);
        let attention = Attention {
            head_count,
            scale: 0.7,
            biases: (0..3 * has_bias).map(|_| self.random_values(score_count, 0.0, 2.0)).collect(),
            bias_indices: (0..has_bias * head_count * query_groups.origins.len())
                .map(|n| n * n % 5 % 3)
                .collect(),
            queries: query_groups,
            keys: key_groups,
        };
        let shape = TensorShape { channels: head_count * value_dim, ..self.shape(input) };
        self.graph.push_node(Op::Attention(attention), &[queries, keys, values], shape)
    }

    /// Adds a resampling at random positions. Every fifth output position is zero.
    pub fn add_resample(&mut self, input: usize, size: [usize; 3]) -> usize {
        let input_shape = self.shape(input);
        let taps = array::from_fn(|axis| {
            let create_tap = |i| match i % 5 {
                3 => Tap::ZERO,
                _ => Tap::linear(
                    self.rng.f64() * input_shape.size[axis] as f64,
                    input_shape.size[axis],
                ),
            };
            (0..size[axis]).map(create_tap).collect()
        });
        self.graph.push_node(Op::Resample(taps), &[input], TensorShape { size, ..input_shape })
    }
}
