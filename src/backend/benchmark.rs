//! Times a network on a backend and compares its logits with another backend's.

use ndarray::Array4;

use super::{Backend, self_test::relative_error};
use crate::{
    error::Result,
    graph::{Graph, TensorShape},
};

/// The relative L2 error allowed for the logits of a whole network in f16.
const MAX_NETWORK_ERROR: f32 = 1e-2;

pub struct BenchmarkResult {
    /// The computation time of one window, without transfers.
    pub seconds: f64,
    pub flops: f64,
    logits: Array4<f32>,
}

impl BenchmarkResult {
    /// Returns the relative L2 error of the logits, as `Err` if it exceeds the tolerance.
    pub fn compare_logits(&self, expected: &BenchmarkResult) -> Result<f32, f32> {
        let error = relative_error(&self.logits, &expected.logits);
        if error <= MAX_NETWORK_ERROR { Ok(error) } else { Err(error) }
    }
}

/// Runs `graph` on a random window, which depends only on its input shape.
pub fn run_benchmark(backend: &Backend, graph: &Graph) -> Result<BenchmarkResult> {
    let TensorShape { channels, size: [depth, height, width] } = graph.input_shape();
    let mut rng = fastrand::Rng::with_seed(0);
    let window = Array4::from_shape_simple_fn([channels, depth, height, width], || rng.f32() - 0.5);
    let mut engine = backend.compile(graph.clone(), 1)?;
    let logits = engine.predict(window.view())?.to_owned();
    let layers = engine.profile_layers(window.view())?.layers;
    let seconds = layers.iter().map(|layer| layer.seconds).sum();
    Ok(BenchmarkResult { seconds, flops: graph.count_flops(), logits })
}
