//! The backend self-test, which compares every graph operation with the candle reference.

use candle_core::Device;
use ndarray::Array4;

use super::{Engine, Precision, candle::CandleEngine};
use crate::{
    error::{Error, Result},
    geometry::AxisOrder,
    graph::{
        BinaryOp, ChannelOp, ConvGeometry, GlobalPool, Graph, Op, UnaryOp,
        synthetic::{RandomGraphBuilder, same_padding},
    },
    tiling::Tiling,
};

const INPUT_CHANNELS: usize = 12;
const WINDOW_SIZE: [usize; 3] = [8, 9, 12];
const ONES: [usize; 3] = [1; 3];
/// The unary ops that are defined for all real inputs.
pub const UNRESTRICTED_UNARY_OPS: [UnaryOp; 9] = [
    UnaryOp::Elu(0.7),
    UnaryOp::Sigmoid,
    UnaryOp::Tanh,
    UnaryOp::Erf,
    UnaryOp::Gelu,
    UnaryOp::GeluTanh,
    UnaryOp::HardSwish,
    UnaryOp::Clip(-0.5, 1.0),
    UnaryOp::Exp,
];

fn transposed_geometry(kernel: [usize; 3], stride: [usize; 3]) -> ConvGeometry {
    ConvGeometry { transposed: true, ..same_padding(kernel, stride, ONES) }
}

/// Adds the operations under test to the graph's input, and returns the index of the last node.
type BuildTestGraphFn = fn(&mut RandomGraphBuilder) -> usize;

/// Adds convolutions with every operation that a backend may fuse into them.
fn add_fused_convolutions(builder: &mut RandomGraphBuilder) -> usize {
    let geometry = same_padding([1, 1, 3], ONES, ONES);
    let first = builder.add_conv(0, INPUT_CHANNELS, geometry, 1);
    let gelu = builder.graph.add_unary(UnaryOp::Gelu, first);
    let normed = builder.add_norm(gelu, INPUT_CHANNELS);
    let activated = builder.add_leaky_relu(normed);
    let concatenated = builder.add_concat(&[activated, 0]);
    let second = builder.add_conv(concatenated, INPUT_CHANNELS, geometry, 1);
    let sum = builder.add_binary(BinaryOp::Add, second, 0);
    builder.add_leaky_relu(sum)
}

/// A GPU runs consecutive graphs on different variants of its convolution kernel, of which there
/// are this many.
const FUSED_GRAPH_COUNT: usize = 7;

const TEST_GRAPHS: [(&str, BuildTestGraphFn); 25] = [
    ("convolution", |builder| builder.add_conv3x3(0, 32)),
    ("2D convolution", |builder| builder.add_conv(0, 20, same_padding([1, 3, 3], ONES, ONES), 1)),
    ("strided convolution", |builder| {
        builder.add_conv(0, 16, same_padding([3; 3], [2; 3], ONES), 1)
    }),
    ("dilated convolution", |builder| {
        builder.add_conv(0, 5, same_padding([3, 2, 3], ONES, [2, 1, 3]), 1)
    }),
    ("matrix product", |builder| builder.add_conv1x1(0, 19)),
    ("transposed convolution", |builder| {
        builder.add_conv(0, 8, transposed_geometry([2; 3], [2; 3]), 1)
    }),
    ("overlapping transposed convolution", |builder| {
        builder.add_conv(0, 6, transposed_geometry([1, 3, 3], [1, 2, 2]), 1)
    }),
    ("depthwise convolution", |builder| {
        builder.add_conv(0, INPUT_CHANNELS, same_padding([3; 3], ONES, ONES), INPUT_CHANNELS)
    }),
    ("grouped convolution", |builder| {
        builder.add_conv(0, 9, same_padding([1, 3, 3], ONES, ONES), 3)
    }),
    ("max pooling", |builder| {
        builder.graph.add_same_shape(Op::MaxPool(same_padding([2, 3, 3], ONES, ONES)), 0)
    }),
    ("resampling", |builder| builder.add_resample(0, [5, 14, 7])),
    ("softmax", |builder| builder.graph.add_same_shape(Op::Channel(ChannelOp::Softmax), 0)),
    ("log softmax", |builder| builder.graph.add_same_shape(Op::Channel(ChannelOp::LogSoftmax), 0)),
    ("layer norm", |builder| {
        builder.graph.add_same_shape(Op::Channel(ChannelOp::LayerNorm(0.1)), 0)
    }),
    ("activation functions", |builder| {
        let activations = UNRESTRICTED_UNARY_OPS.map(|op| builder.graph.add_unary(op, 0));
        builder.add_concat(&activations)
    }),
    ("squeeze and excitation", |builder| {
        let [mean, rms] = [GlobalPool::Mean, GlobalPool::RootMeanSquare]
            .map(|pool| builder.add_global_pool(pool, 0));
        let root = builder.graph.add_unary(UnaryOp::Sqrt, rms);
        let inverse = builder.graph.add_unary(UnaryOp::Reciprocal, root);
        let scaled = builder.add_binary(BinaryOp::Mul, 0, inverse);
        let amplified_mean = builder.graph.add_scalar_affine(mean, 9.0, 0.0);
        builder.add_binary(BinaryOp::Add, scaled, amplified_mean)
    }),
    ("position embedding", |builder| builder.add_constant(0)),
    ("attention", |builder| builder.add_attention(0, 2, 24, 40, false)),
    ("attention with small heads", |builder| builder.add_attention(0, 1, 16, 16, true)),
    ("attention with large heads", |builder| builder.add_attention(0, 1, 64, 8, true)),
    ("attention in windows", |builder| builder.add_attention(0, 3, 4, 5, true)),
    ("instance and group norm", |builder| {
        let scaled = builder.add_affine(0);
        let normed = [INPUT_CHANNELS, 3].map(|groups| builder.add_norm(scaled, groups));
        let concatenated = builder.add_concat(&normed);
        builder.add_leaky_relu(concatenated)
    }),
    ("residual and ELU", |builder| {
        let scaled = builder.add_affine(0);
        let sum = builder.add_binary(BinaryOp::Add, scaled, 0);
        builder.graph.add_unary(UnaryOp::Elu(0.7), sum)
    }),
    ("sigmoid gate", |builder| {
        let logit = builder.add_conv1x1(0, 1);
        let gate = builder.graph.add_unary(UnaryOp::Sigmoid, logit);
        builder.add_binary(BinaryOp::Mul, 0, gate)
    }),
    (FLIP_TEST_NAME, |builder| builder.add_conv(0, 3, same_padding([2; 3], ONES, ONES), 1)),
];
const FLIP_TEST_NAME: &str = "mirroring";

#[derive(Default)]
pub struct SelfTestReport {
    pub passed_count: usize,
    /// The largest relative error among the test graphs that passed.
    pub max_error: f32,
    pub failures: Vec<String>,
}

/// Returns the relative L2 error of `actual`, or NaN if either array contains NaN.
pub fn relative_error(actual: &Array4<f32>, expected: &Array4<f32>) -> f32 {
    let l2_norm = |array: &Array4<f32>| array.pow2().sum().sqrt();
    l2_norm(&(actual - expected)) / l2_norm(expected)
}

/// Compiles a graph. The number is the `view_count` argument of `Backend::compile`.
pub type CompileFn<'a> = dyn Fn(Graph, usize) -> Result<Box<dyn Engine>> + 'a;

/// Runs all test graphs, and records their failures in the report.
///
/// Returns an error only if the GPU is out of memory, which does not indicate incorrect results.
pub fn run_self_test(precision: Precision, compile: &CompileFn) -> Result<SelfTestReport> {
    let mut report = SelfTestReport::default();
    let fused_graph: (&str, BuildTestGraphFn) = ("fused convolutions", add_fused_convolutions);
    for (name, build_graph) in TEST_GRAPHS.into_iter().chain([fused_graph; FUSED_GRAPH_COUNT]) {
        match measure_error(build_graph, name == FLIP_TEST_NAME, compile) {
            Ok(error) if error <= precision.tolerance() => {
                report.passed_count += 1;
                report.max_error = report.max_error.max(error);
            }
            Ok(error) => report.failures.push(format!(
                "{name} has a relative error of {error:.0e}, expected at most {:.0e}",
                precision.tolerance()
            )),
            Err(error @ Error::GpuMemory(_)) => return Err(error),
            Err(cause) => report.failures.push(format!("{name}: {cause}")),
        }
    }
    Ok(report)
}

fn measure_error(
    build_graph: BuildTestGraphFn,
    mirrored: bool,
    compile: &CompileFn,
) -> Result<f32> {
    let mut builder = RandomGraphBuilder::new(0, INPUT_CHANNELS, WINDOW_SIZE);
    let last = build_graph(&mut builder);
    if builder.shape(last).size != WINDOW_SIZE {
        builder.add_resample(last, WINDOW_SIZE);
    }
    // The image has three windows: one full batch and one partial batch.
    let shape = [INPUT_CHANNELS, WINDOW_SIZE[0], WINDOW_SIZE[1], 2 * WINDOW_SIZE[2]];
    let image = Array4::from_shape_simple_fn(shape, || 4.0 * builder.rng.f32() - 2.0);
    let tiling = Tiling::new(&WINDOW_SIZE)?.mirror(mirrored);
    let expected =
        tiling.logits(&image, &mut CandleEngine::new(builder.graph.clone(), &Device::Cpu)?)?;
    let mut engine = compile(builder.graph, tiling.list_views(AxisOrder::IDENTITY).len())?;
    let actual = tiling
        .blend_stream(&image, AxisOrder::IDENTITY, &mut |stream| engine.run_windows(stream))?;
    Ok(relative_error(&actual, &expected))
}
