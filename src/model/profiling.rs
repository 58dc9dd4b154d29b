//! Measures the speed of a compiled network on a random window.

use std::time::{Duration, Instant};

use ndarray::Array4;

use super::compiled::CompiledNetwork;
use crate::{backend::Profile, error::Result, graph::TensorShape, tiling::RepeatedWindow};

/// Creates an input in the engine's axis order. The values are random because some devices are
/// unrealistically fast on zeros.
fn create_random_window(network: &CompiledNetwork) -> Array4<f32> {
    let TensorShape { channels, size } = network.input_shape;
    let mut random = fastrand::Rng::with_seed(0);
    let [depth, height, width] = network.spec.recipe.graph_axis_order().permute(size);
    Array4::from_shape_simple_fn((channels, depth, height, width), || random.f32())
}

pub(super) fn profile_layers(network: &mut CompiledNetwork) -> Result<Profile> {
    let window = create_random_window(network);
    network.engine.profile_layers(window.view())
}

/// Returns the time per window of the fastest of up to five full batches. No batch starts after
/// three seconds.
pub(super) fn measure_window_time(network: &mut CompiledNetwork) -> Result<Duration> {
    let window = create_random_window(network);
    let batch_size = network.engine.batch_size();
    let measurement_start = Instant::now();
    let mut min_batch_time = Duration::MAX;
    for _ in (0..5).take_while(|_| measurement_start.elapsed().as_secs() < 3) {
        let batch_start = Instant::now();
        network.engine.run_windows(&mut RepeatedWindow {
            window: window.view(),
            count: batch_size,
            on_logits: &mut |_| {},
        })?;
        min_batch_time = min_batch_time.min(batch_start.elapsed());
    }
    Ok(min_batch_time / batch_size as u32)
}
