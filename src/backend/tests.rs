//! Tests the CPU kernels against the candle reference, on every instruction set.

use ndarray::Array4;

use super::{
    Engine,
    cpu::{CpuEngine, Isa, WinogradTile},
    testing::{assert_close, conv_norm_stack, random_convolution, random_window, run_reference},
};
use crate::{
    geometry::AxisOrder,
    graph::{
        ConvGeometry, Graph, Op, TensorShape, optimize,
        synthetic::{RandomGraphBuilder, same_padding},
    },
    tiling::{Predictor, Tiling},
};

fn all_isas() -> impl Iterator<Item = Isa> {
    Isa::available().into_iter().chain([Isa::Emulated16, Isa::Emulated4])
}

fn run_graph(graph: &Graph, isa: Isa, window: &Array4<f32>) -> Array4<f32> {
    predict_after_nan_window(CpuEngine::new(graph.clone(), isa).unwrap(), window)
}

fn predict_after_nan_window(mut engine: CpuEngine, window: &Array4<f32>) -> Array4<f32> {
    // Fill the arena with NaN first, to detect reads of values left by the previous window.
    engine.predict(Array4::from_elem(window.dim(), f32::NAN).view()).unwrap();
    engine.predict(window.view()).unwrap().to_owned()
}

#[track_caller]
fn assert_matches_reference_on(graph: &Graph, window: &Array4<f32>, description: &str) {
    let expected = run_reference(graph, window);
    for isa in all_isas() {
        assert_close(&run_graph(graph, isa, window), &expected, &format!("{description} on {isa}"));
    }
}

#[track_caller]
fn assert_matches_reference(graph: &Graph, description: &str) {
    assert_matches_reference_on(graph, &random_window(graph), description);
}

#[test]
fn all_winograd_tiles_match_reference_on_irregular_shapes() {
    for (in_channels, out_channels, size, kernel, stride) in [
        (4, 1, [7, 9, 14], [3; 3], [1; 3]),
        (33, 70, [5, 8, 11], [3; 3], [1; 3]),
        (5, 200, [4, 8, 12], [3; 3], [1; 3]),
        (8, 3, [1, 13, 150], [1, 3, 3], [1; 3]),
        (19, 35, [3, 10, 17], [1, 3, 3], [1; 3]),
        (300, 17, [1, 15, 14], [1, 3, 3], [1; 3]),
        (14, 14, [9, 13, 30], [3; 3], [2; 3]),
        (17, 9, [4, 18, 33], [3; 3], [1, 2, 2]),
        (7, 20, [1, 21, 70], [1, 3, 3], [1, 2, 1]),
        (6, 18, [6, 7, 13], [5; 3], [1; 3]),
        (3, 5, [5, 9, 11], [2, 5, 3], [2, 1, 2]),
    ] {
        let mut builder = RandomGraphBuilder::new(1, in_channels, size);
        let conv = builder.add_conv(0, out_channels, same_padding(kernel, stride, [1; 3]), 1);
        let Op::Conv(layer) = &builder.graph.nodes[conv].op else { unreachable!() };
        let tiles = WinogradTile::candidates(layer);
        assert!(!tiles.is_empty(), "no tile supports kernel {kernel:?} with stride {stride:?}");
        builder.add_norm(conv, out_channels);
        let graph = &builder.graph;
        let window = random_window(graph);
        let expected = run_reference(graph, &window);
        for (tile, isa) in tiles.into_iter().flat_map(|tile| all_isas().map(move |isa| (tile, isa)))
        {
            let engine =
                CpuEngine::with_tile_selector(graph.clone(), isa, &|_, _, _| Some(tile)).unwrap();
            let description =
                format!("{in_channels} to {out_channels} at {size:?} in {tile:?} on {isa}");
            assert_close(&predict_after_nan_window(engine, &window), &expected, &description);
        }
    }
}

#[test]
fn unpadded_and_overpadded_convolutions_match_reference() {
    for pad in [0, 2] {
        let mut builder = RandomGraphBuilder::new(2, 9, [10, 11, 14]);
        let conv = builder.add_conv(
            0,
            7,
            ConvGeometry { pad: [pad; 3], ..same_padding([3; 3], [1; 3], [1; 3]) },
            1,
        );
        builder.graph.nodes[conv].shape.size = [10, 11, 14].map(|size| size + 2 * pad - 2);
        assert_matches_reference(&builder.graph, &format!("padding {pad}"));
    }
}

#[test]
fn large_and_dilated_direct_convolutions_match_reference() {
    for (in_channels, out_channels, size, geometry, groups) in [
        (1, 32, [6, 7, 101], same_padding([3; 3], [1; 3], [1; 3]), 1),
        (130, 140, [3, 4, 5], same_padding([3; 3], [2; 3], [1; 3]), 1),
        (3, 20, [1, 33, 70], same_padding([1, 16, 16], [1, 16, 16], [1; 3]), 1),
        (6, 9, [1, 80, 150], same_padding([1, 3, 3], [1; 3], [1, 36, 60]), 1),
        (18, 18, [8, 9, 10], same_padding([7; 3], [1; 3], [1; 3]), 18),
        (75, 75, [5, 9, 19], same_padding([3, 5, 5], [1; 3], [1; 3]), 75),
        (150, 150, [1, 19, 35], same_padding([1, 5, 5], [1; 3], [1, 4, 4]), 150),
        (12, 48, [3, 4, 5], same_padding([1; 3], [1; 3], [1; 3]), 12),
    ] {
        let mut builder = RandomGraphBuilder::new(3, in_channels, size);
        builder.add_conv(0, out_channels, geometry, groups);
        assert_matches_reference(&builder.graph, &format!("{geometry:?}"));
    }
}

#[test]
fn random_convolutions_match_reference() {
    for seed in 0..150 {
        assert_matches_reference(&random_convolution(seed), &format!("seed {seed}"));
    }
}

#[test]
fn strided_pooling_and_resampling_match_reference() {
    let mut builder = RandomGraphBuilder::new(4, 11, [7, 9, 131]);
    let pooled = builder.graph.push_node(
        Op::MaxPool(same_padding([3; 3], [2; 3], [1; 3])),
        &[0],
        TensorShape { channels: 11, size: [4, 5, 66] },
    );
    builder.add_resample(pooled, [9, 3, 140]);
    assert_matches_reference(&builder.graph, "pool and resample");
}

#[test]
fn random_graphs_match_reference_before_and_after_optimization() {
    for seed in 0..400 {
        let mut graph = RandomGraphBuilder::random_network(seed).graph;
        assert_matches_reference(&graph, &format!("seed {seed}"));
        let expected = run_reference(&graph, &random_window(&graph));
        optimize::optimize_graph(&mut graph).unwrap();
        assert_close(
            &run_graph(&graph, Isa::best(), &random_window(&graph)),
            &expected,
            &format!("seed {seed}, optimized"),
        );
    }
}

#[test]
fn instance_norm_matches_reference_on_raw_hounsfield_values() {
    let graph = conv_norm_stack(3);
    for (description, amplitude) in
        [("constant air", 0.0), ("noisy air", 10.0), ("a raw scan", 1000.0)]
    {
        assert_matches_reference_on(
            &graph,
            &(random_window(&graph) * amplitude - 1000.0),
            description,
        );
    }
}

#[test]
fn norm_avoids_cancellation_with_large_mean() {
    let mut builder = RandomGraphBuilder::new(6, 1, [9, 10, 70]);
    builder.add_norm(0, 1);
    let signs =
        Array4::from_shape_fn((1, 9, 10, 70), |(.., x)| if x % 2 == 0 { 1.0 } else { -1.0 });
    let actual = run_graph(&builder.graph, Isa::best(), &(&signs + 4096.0));
    // The rounding error of an f32 sum of squares would exceed the variance.
    assert!((actual - signs).iter().all(|error| error.abs() < 1e-3));
}

#[test]
fn nan_propagates_through_activation_and_pooling() {
    let mut builder = RandomGraphBuilder::new(7, 1, [1, 4, 4]);
    let activated = builder.add_leaky_relu(0);
    builder.graph.add_same_shape(Op::MaxPool(same_padding([1, 3, 3], [1; 3], [1; 3])), activated);
    let mut window = random_window(&builder.graph);
    window[[0, 0, 1, 1]] = f32::NAN;
    for isa in Isa::available() {
        assert_eq!(
            run_graph(&builder.graph, isa, &window).iter().filter(|value| value.is_nan()).count(),
            9
        );
    }
}

#[test]
fn only_a_repeated_constant_window_reuses_cached_logits() {
    let mut builder = RandomGraphBuilder::new(8, 2, [4, 5, 6]);
    builder.add_conv3x3(0, 3);
    let constant = |values: [f32; 2]| Array4::from_shape_fn((2, 4, 5, 6), |(c, ..)| values[c]);
    let mut non_constant = constant([1.0, 2.0]);
    non_constant[[1, 3, 4, 5]] = 9.0;
    let mut engine = CpuEngine::new(builder.graph.clone(), Isa::best()).unwrap();
    for (description, window, expected_run_count) in [
        ("first constant window", constant([1.0, 2.0]), 1),
        ("repeated constant window", constant([1.0, 2.0]), 1),
        ("one different voxel", non_constant.clone(), 2),
        ("repeated non-constant window", non_constant, 3),
        ("constant window after a non-constant one", constant([1.0, 2.0]), 4),
        ("different constant", constant([1.0, 3.0]), 5),
    ] {
        let actual = engine.predict(window.view()).unwrap().to_owned();
        assert_close(&actual, &run_reference(&builder.graph, &window), description);
        assert_eq!(engine.run_count(), expected_run_count, "{description}");
    }
}

#[test]
fn output_is_independent_of_thread_count() {
    let graph = conv_norm_stack(2);
    let [single_threaded, multi_threaded] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| run_graph(&graph, Isa::best(), &random_window(&graph)))
    });
    assert_eq!(single_threaded, multi_threaded);
}

#[test]
fn output_is_independent_of_batch_size() {
    let graph = conv_norm_stack(2);
    let TensorShape { channels, size } = graph.input_shape();
    let tiling = Tiling::new(&size).unwrap().mirror(true);
    let mut rng = fastrand::Rng::with_seed(0);
    let shape = (channels, size[0] + 3, size[1], 4 * size[2]);
    // The first windows are constant.
    let image =
        Array4::from_shape_fn(shape, |(.., x)| if x < 2 * size[2] { 1.0 } else { rng.f32() });
    let pool = rayon::ThreadPoolBuilder::new().num_threads(64).build().unwrap();
    pool.install(|| {
        let mut engine = CpuEngine::new(graph, Isa::best()).unwrap();
        let expected = tiling.logits(&image, &mut engine).unwrap();
        assert!(engine.batch_size() > 4 && engine.pending_host_bytes() > 0);
        for _ in 0..3 {
            let actual = tiling.blend_stream(&image, AxisOrder::IDENTITY, &mut |stream| {
                engine.run_windows(stream)
            });
            assert_eq!(actual.unwrap(), expected, "batch size {}", engine.batch_size());
            assert!(engine.reduce_batch_size().unwrap());
        }
    });
}
