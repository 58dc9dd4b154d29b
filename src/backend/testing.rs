//! Seeded random graphs and comparison helpers for the graph and backend tests.

use candle_core::Device;
use ndarray::Array4;

use super::{
    candle::CandleEngine,
    self_test::{UNRESTRICTED_UNARY_OPS, relative_error},
};
use crate::{
    graph::{
        BinaryOp, ChannelOp, ConvGeometry, GlobalPool, Graph, Op, TensorShape, optimize,
        synthetic::{RandomGraphBuilder, same_padding},
    },
    tiling::Predictor,
};

/// The relative L2 error allowed between two f32 evaluations of a small network.
const F32_TOLERANCE: f32 = 2e-5;

/// Returns a window of random values in -1..1. It depends only on the graph's input shape.
pub fn random_window(graph: &Graph) -> Array4<f32> {
    let TensorShape { channels, size: [d, h, w] } = graph.input_shape();
    let mut rng = fastrand::Rng::with_seed(0);
    Array4::from_shape_simple_fn([channels, d, h, w], || 2.0 * rng.f32() - 1.0)
}

pub fn run_reference(graph: &Graph, window: &Array4<f32>) -> Array4<f32> {
    CandleEngine::new(graph.clone(), &Device::Cpu)
        .unwrap()
        .predict(window.view())
        .unwrap()
        .to_owned()
}

pub fn run_reference_on_random_window(graph: &Graph) -> Array4<f32> {
    run_reference(graph, &random_window(graph))
}

#[track_caller]
pub fn assert_close(actual: &Array4<f32>, expected: &Array4<f32>, description: &str) {
    assert_eq!(actual.dim(), expected.dim(), "{description}");
    let error = relative_error(actual, expected);
    assert!(error <= F32_TOLERANCE, "{description}: relative error {error:e}");
}

impl RandomGraphBuilder {
    /// Builds a graph of ten random operations, in which a node may have several consumers.
    pub fn random_network(seed: u64) -> RandomGraphBuilder {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = [*rng.choice(&[1, 4, 7]).unwrap(), rng.usize(5..15), rng.usize(5..19)];
        let mut builder = RandomGraphBuilder::new(seed, rng.usize(1..10), size);
        let mut nodes = vec![0];
        for last in 0..10 {
            // Prefer the previous node, so that few nodes are unused.
            let a = nodes[if rng.u8(..4) == 0 { rng.usize(..=last) } else { last }];
            let b = nodes[rng.usize(..=last)];
            let shape = builder.shape(a);
            let is_broadcastable = [1, shape.channels].contains(&builder.shape(b).channels);
            nodes.push(match rng.u8(..19) {
                0 | 1 => {
                    builder.add_conv3x3(a, *rng.choice(&[1, 5, 8, 19, shape.channels]).unwrap())
                }
                2 => builder.add_conv1x1(a, builder.shape(b).channels),
                3 | 4 => builder.add_affine(a),
                5 | 6 => builder.add_leaky_relu(a),
                7 => builder.add_norm(a, if rng.bool() { 1 } else { shape.channels }),
                8 => builder.graph.add_unary(
                    UNRESTRICTED_UNARY_OPS[rng.usize(..UNRESTRICTED_UNARY_OPS.len() - 1)],
                    a,
                ),
                9 if shape.channels > 1 => {
                    let kinds =
                        [ChannelOp::Softmax, ChannelOp::LogSoftmax, ChannelOp::LayerNorm(0.1)];
                    builder.graph.add_same_shape(Op::Channel(kinds[rng.usize(..3)]), a)
                }
                10 => builder
                    .graph
                    .add_same_shape(Op::MaxPool(same_padding([1, 3, 2], [1; 3], [1; 3])), a),
                16 => builder.add_constant(a),
                17 => builder.add_attention(a, rng.usize(1..4), 3, rng.usize(1..20), true),
                18 if is_broadcastable => {
                    let kind =
                        if rng.bool() { GlobalPool::Mean } else { GlobalPool::RootMeanSquare };
                    let pooled = builder.add_global_pool(kind, b);
                    builder.add_binary(
                        if rng.bool() { BinaryOp::Mul } else { BinaryOp::Add },
                        a,
                        pooled,
                    )
                }
                11 => builder.add_resample(a, size),
                12..=14 if is_broadcastable => builder.add_binary(
                    if rng.u8(..3) == 0 { BinaryOp::Mul } else { BinaryOp::Add },
                    a,
                    b,
                ),
                _ => builder.add_concat(&[a, b]),
            });
        }
        builder.graph.set_output(nodes[10]);
        builder
    }
}

/// Builds a graph of one convolution with random geometry and group count.
pub fn random_convolution(seed: u64) -> Graph {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut random_axes = |max: usize| [0; 3].map(|_| rng.usize(1..=max));
    let size = random_axes(9);
    let geometry = same_padding(random_axes(4), random_axes(3), random_axes(2));
    let geometry = ConvGeometry { transposed: rng.bool(), ..geometry };
    let (groups, in_channels, out_channels) = match rng.u8(..4) {
        0 => (rng.usize(2..20), 1, 1),
        1 => (rng.usize(2..4), rng.usize(1..6), rng.usize(1..12)),
        _ => (1, rng.usize(1..20), rng.usize(1..40)),
    };
    let mut builder = RandomGraphBuilder::new(seed, groups * in_channels, size);
    builder.add_conv(0, groups * out_channels, geometry, groups);
    builder.graph
}

/// Builds `depth` blocks of convolution, instance norm and leaky ReLU, followed by an addition.
pub fn conv_norm_stack(depth: usize) -> Graph {
    let mut builder = RandomGraphBuilder::new(5, 1, [12, 16, 20]);
    let first = builder.add_conv3x3(0, 8);
    let last = (0..depth).fold(first, |last, _| {
        let conv = builder.add_conv3x3(last, 8);
        let normed = builder.add_norm(conv, 8);
        builder.add_leaky_relu(normed)
    });
    builder.add_binary(BinaryOp::Add, last, last);
    optimize::optimize_graph(&mut builder.graph).unwrap();
    builder.graph
}
