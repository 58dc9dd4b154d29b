//! The interface that every backend implements for a compiled graph.

use ndarray::ArrayView4;

use super::profile::Profile;
use crate::{
    error::{Result, ensure, error},
    graph::TensorShape,
    tiling::{Predictor, WindowStream, predict_all_windows},
};

/// A graph compiled for one backend and one window size.
pub(crate) trait Engine: Predictor + Send {
    /// Runs the network on every window of `stream`, and passes the logits back in order.
    fn run_windows(&mut self, stream: &mut dyn WindowStream) -> Result<()> {
        predict_all_windows(self, stream)
    }

    /// Describes the device and its current configuration, for example `cpu (AVX2)`.
    fn describe(&self) -> String;

    /// Measures the time of each layer on one window.
    fn profile_layers(&mut self, _window: ArrayView4<f32>) -> Result<Profile> {
        Err(error!(
            Unsupported,
            "the backend {} does not support profiling; remove `profile=` or `backend=`",
            self.describe()
        ))
    }

    /// Returns the number of windows that are computed concurrently.
    fn batch_size(&self) -> usize {
        1
    }

    /// Returns the bytes of host memory that running will add to the current resident memory.
    fn pending_host_bytes(&self) -> usize {
        0
    }

    /// Reduces the batch size to save host memory. Returns false if it cannot be reduced.
    fn reduce_batch_size(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// Returns an error unless `window` has the shape that the network was compiled for.
pub(crate) fn check_window_shape(
    window: &ArrayView4<f32>,
    TensorShape { channels, size: [d, h, w] }: TensorShape,
) -> Result<()> {
    let expected = [channels, d, h, w];
    ensure!(
        window.shape() == expected,
        Invalid,
        "the network expects windows of shape {expected:?}, but got {:?}",
        window.shape()
    );
    Ok(())
}
