//! Compares the kernels and their launch arguments with the reference backend.
//!
//! The tests use the mock GPU in `tests/cuda`, or GPU 0 if `SLABWISE_TEST_REAL_GPU` is set.

#[path = "../../../tests/cuda/mock_gpu.rs"]
mod mock_gpu;

use std::sync::{Arc, LazyLock};

use ndarray::Array4;

use super::{
    Cuda, CudaSystem, Gpu, Precision, TileSelection,
    driver::{DRIVER_FILE_NAME, find_driver},
};
use crate::{
    backend::{
        Engine,
        candle::CandleEngine,
        pipeline::GpuPipeline,
        self_test::{UNRESTRICTED_UNARY_OPS, relative_error},
        testing::{
            assert_close, conv_norm_stack, random_convolution, random_window, run_reference,
        },
    },
    geometry::AxisOrder,
    graph::{
        BinaryOp, ChannelOp, ConvGeometry, Graph, Op, Pointwise, UnaryOp,
        synthetic::{RandomGraphBuilder, same_padding},
    },
    tiling::{Logits, Predictor, Tiling},
};

/// The same device once for each PTX target that it can run, the newest first.
static GPUS: LazyLock<Vec<Arc<Gpu>>> = LazyLock::new(|| {
    let driver = match std::env::var_os("SLABWISE_TEST_REAL_GPU") {
        Some(_) => find_driver(),
        None => mock_gpu::build_driver().join(DRIVER_FILE_NAME),
    };
    let system = Arc::new(CudaSystem::load(&driver).unwrap());
    let open_as = |capability: u32, shared_kib: usize| {
        let mut gpu = Gpu::open(&system, 0, None).unwrap();
        let limits = &mut gpu.info.limits;
        limits.block_shared_bytes = limits.block_shared_bytes.min(shared_kib << 10);
        gpu.info.capability = gpu.info.capability.min(capability);
        Arc::new(gpu)
    };
    vec![open_as(u32::MAX, 227), open_as(86, 99), open_as(75, 64)]
});

fn open_gpu() -> Cuda {
    Cuda { gpus: vec![GPUS[0].clone()], precision: Precision::F32, memory_limit: None }
}

/// Returns one of the combinations of PTX target and 16-bit precision.
fn open_tensor_core_gpu(seed: usize) -> Cuda {
    let gpu = GPUS[seed % 5 % 3].clone();
    let is_bf16 = seed % 5 >= 3 && gpu.info.capability >= 80;
    let precision = if is_bf16 { Precision::Bf16 } else { Precision::F16 };
    Cuda { gpus: vec![gpu], precision, memory_limit: None }
}

fn create_pipeline(cuda: &Cuda, graph: &Graph, view_count: usize) -> GpuPipeline {
    let factory_cuda = cuda.clone();
    let lane_factory = move |graph: &Graph, precision, _| {
        let cuda = factory_cuda.clone().precision(precision);
        cuda.create_lanes(graph, view_count, 2, TileSelection::Seeded(0))
    };
    GpuPipeline::new(graph.clone(), cuda.precision, Box::new(lane_factory)).unwrap()
}

/// `seed` selects the tiles, and the position of `window` in the batch.
#[track_caller]
fn assert_matches_reference(cuda: &Cuda, graph: &Graph, window: &Array4<f32>, seed: usize) {
    let label = format!("seed {seed}, sm_{} in {}", cuda.gpus[0].info.capability, cuda.precision);
    let mut lane_set = cuda.create_lanes(graph, 1, 2, TileSelection::Seeded(seed)).unwrap();
    let lane = &mut lane_set.lanes[0];
    let expected = run_reference(graph, window);
    // The other window is NaN, which must not leak within a batch or into the next batch.
    for window_index in [seed + 1, seed].map(|index| index % lane.batch_size()) {
        (0..lane.batch_size()).for_each(|index| lane.window_mut(index).fill(f32::NAN));
        lane.window_mut(window_index).copy_from_slice(window.as_slice().unwrap());
        lane.submit_batch(&[AxisOrder::IDENTITY], window_index + 1).unwrap();
        lane.wait_for_batch().unwrap();
        let actual = match lane.logits(window_index, graph.output_node().shape.size) {
            Some(Logits::F32(actual)) => actual.to_owned(),
            Some(Logits::F16(actual)) => actual.mapv(f32::from),
            _ => panic!("{label}: NaN"),
        };
        if cuda.precision == Precision::F32 {
            assert_close(&actual, &expected, &label);
        }
        let error = relative_error(&actual, &expected);
        assert!(error <= cuda.precision.tolerance(), "{label}: relative error {error:e}");
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn random_networks_match_the_reference() {
    for seed in 0..160 {
        let graph = RandomGraphBuilder::random_network(seed as u64).graph;
        assert_matches_reference(&open_gpu(), &graph, &random_window(&graph), seed);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn random_convolution_geometries_match_the_reference() {
    for seed in 0..105 {
        let graph = random_convolution(seed as u64);
        let cuda = if seed % 3 == 0 { open_gpu() } else { open_tensor_core_gpu(seed) };
        assert_matches_reference(&cuda, &graph, &random_window(&graph), seed);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn every_tensor_core_kernel_applies_its_fused_operations() {
    // Each of the 7 kernel shapes runs on each of the 5 targets and precisions.
    for seed in 0..35 {
        let mut builder = RandomGraphBuilder::new(seed as u64, 5, [1 + seed % 3, 9, 11]);
        let upsampling =
            ConvGeometry { transposed: true, ..same_padding([1, 1, 3], [1, 1, 2], [1; 3]) };
        let [skip, residual] =
            [12, 35].map(|channels| builder.add_conv(0, channels, upsampling, 1));
        let normed = builder.add_norm(skip, if seed % 2 == 0 { 12 } else { 3 });
        let scaled = builder.add_affine(normed);
        let activated = builder.add_leaky_relu(scaled);
        let concatenated = builder.add_concat(&[activated, residual]);
        let conv = builder.add_conv3x3(concatenated, 35);
        let conv = builder.add_leaky_relu(conv);
        let (op, activation) = match seed / 2 % 2 {
            0 => (BinaryOp::Add, Pointwise::LeakyRelu(vec![0.1; 35])),
            _ => (BinaryOp::Mul, Pointwise::Unary(UnaryOp::Gelu)),
        };
        let combined = builder.add_binary(op, conv, residual);
        let activated = builder.graph.add_same_shape(Op::Pointwise(activation), combined);
        builder.add_norm(activated, 35);
        let window = random_window(&builder.graph);
        assert_matches_reference(&open_tensor_core_gpu(seed), &builder.graph, &window, seed);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn attention_matches_the_reference_for_any_head_size() {
    let head_sizes = [[8, 8], [16, 40], [24, 16], [32, 32], [64, 72], [72, 8], [6, 8]];
    for seed in 0..35 {
        let [key_dim, value_dim] = head_sizes[seed % head_sizes.len()];
        let mut builder = RandomGraphBuilder::new(seed as u64, 4, [2, 7, 23]);
        builder.add_attention(0, 1 + seed % 3, key_dim, value_dim, seed % 2 == 0);
        let window = random_window(&builder.graph) * 0.5;
        assert_matches_reference(&open_tensor_core_gpu(seed), &builder.graph, &window, seed);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn tensors_larger_than_the_launch_grid_match_the_reference() {
    let cuda = open_gpu();
    for (channels, size) in [(2100, [1, 3, 7]), (3, [70, 130, 120]), (261, [2, 9, 11])] {
        let mut builder = RandomGraphBuilder::new(1, channels, size);
        let normed = builder.add_norm(0, 3);
        let concatenated = builder.add_concat(&[normed, 0]);
        builder.add_leaky_relu(concatenated);
        assert_matches_reference(&cuda, &builder.graph, &random_window(&builder.graph), channels);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn instance_norm_is_accurate_for_air_and_raw_hounsfield_values() {
    let cuda = open_gpu();
    let graph = conv_norm_stack(3);
    // Constant air, noisy air and a raw scan.
    for (seed, spread) in [0.0, 10.0, 1000.0].into_iter().enumerate() {
        assert_matches_reference(&cuda, &graph, &(random_window(&graph) * spread - 1000.0), seed);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn all_48_axis_orders_match_the_reference_with_and_without_mirroring() {
    let cuda = open_gpu();
    let mut builder = RandomGraphBuilder::new(2, 2, [3, 4, 5]);
    builder.add_conv(0, 11, same_padding([2, 3, 2], [1; 3], [1; 3]), 1);
    let image = random_window(&RandomGraphBuilder::new(0, 2, [4, 6, 7]).graph);
    let mut reference =
        CandleEngine::new(builder.graph.clone(), &candle_core::Device::Cpu).unwrap();
    for (index, order) in AxisOrder::all().into_iter().enumerate() {
        let tiling = Tiling::new(&[3, 4, 5]).unwrap().mirror(index % 5 == 0);
        let mut engine = create_pipeline(&cuda, &builder.graph, tiling.list_views(order).len());
        let actual =
            tiling.blend_stream(&image, order, &mut |stream| engine.run_windows(stream)).unwrap();
        let expected = tiling
            .blend_stream(&image, order, &mut |stream| reference.run_windows(stream))
            .unwrap();
        assert_close(&actual, &expected, &format!("{order:?}"));
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn views_that_take_several_passes_are_averaged() {
    let mut builder = RandomGraphBuilder::new(2, 2, [8, 16, 16]);
    builder.add_conv(0, 6, same_padding([2; 3], [1; 3], [1; 3]), 1);
    let image = random_window(&builder.graph);
    let tiling = Tiling::new(&[8, 16, 16]).unwrap().mirror(true);
    let mut reference =
        CandleEngine::new(builder.graph.clone(), &candle_core::Device::Cpu).unwrap();
    // A sample needs 128 KiB of the arena, so the limit allows two at a time.
    let cuda = open_gpu().max_memory((700 << 20) + (600 << 10));
    let mut engine = create_pipeline(&cuda, &builder.graph, 8);
    let actual = tiling
        .blend_stream(&image, AxisOrder::IDENTITY, &mut |stream| engine.run_windows(stream))
        .unwrap();
    assert_close(&actual, &tiling.logits(&image, &mut reference).unwrap(), "four passes");
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn every_kernel_propagates_an_overflow() {
    let cuda = open_gpu();
    let pool = Op::MaxPool(same_padding([1, 1, 3], [1; 3], [1; 3]));
    let activations = UNRESTRICTED_UNARY_OPS
        .map(Pointwise::Unary)
        .into_iter()
        .chain([Pointwise::LeakyRelu(vec![0.0; 2])]);
    let channel_ops =
        [ChannelOp::Softmax, ChannelOp::LogSoftmax, ChannelOp::LayerNorm(0.1)].map(Op::Channel);
    for op in activations.map(Op::Pointwise).chain(channel_ops).chain([pool]) {
        // One value overflows f16 when it is doubled. `op` runs in a later pass, and must not map
        // the infinity back to a finite value.
        let mut builder = RandomGraphBuilder::new(3, 2, [1, 2, 4]);
        let doubled = builder.add_binary(BinaryOp::Add, 0, 0);
        let first = builder.graph.add_same_shape(op.clone(), doubled);
        let second = builder.graph.add_same_shape(op.clone(), doubled);
        builder.add_binary(BinaryOp::Add, first, second);
        let mut window = random_window(&builder.graph);
        window[[1, 0, 1, 2]] = -40_000.0;
        let mut engine =
            create_pipeline(&cuda.clone().precision(Precision::F16), &builder.graph, 1);
        let actual = engine.predict(window.view()).unwrap().to_owned();
        assert!(engine.describe().contains("in f32"), "{op:?}: {}", engine.describe());
        assert!(relative_error(&actual, &run_reference(&builder.graph, &window)) < 1e-5, "{op:?}");
    }
}
