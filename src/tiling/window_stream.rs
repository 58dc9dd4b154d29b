//! The interface between a sweep and the code that predicts its windows, singly or in batches.

use std::ops::Range;

use half::f16;
use ndarray::{Array4, ArrayView4, ArrayViewMut4, s};

use super::Predictor;
use crate::{error::Result, geometry::AxisOrder};

/// A window's logits, with shape (classes, depth, height, width) in the source's axis order.
#[derive(Clone, Copy)]
pub enum Logits<'a> {
    /// Single-precision values.
    F32(ArrayView4<'a, f32>),
    /// Half-precision values.
    F16(ArrayView4<'a, f16>),
    /// The bit patterns of bf16 values.
    Bf16(ArrayView4<'a, u16>),
}

impl Logits<'_> {
    /// Views channels-last `values` as (classes, depth, height, width). The length of `values` must
    /// be a multiple of the voxel count.
    pub fn channels_last<T>(values: &[T], [depth, height, width]: [usize; 3]) -> ArrayView4<'_, T> {
        let shape = [depth, height, width, values.len() / (depth * height * width)];
        ArrayView4::from_shape(shape, values)
            .expect("the shape does not exceed the length of `values`")
            .permuted_axes([3, 0, 1, 2])
    }

    pub(super) fn slice(self, [z, y, x]: [Range<usize>; 3]) -> Self {
        match self {
            Logits::F32(logits) => Logits::F32(logits.slice_move(s![.., z, y, x])),
            Logits::F16(logits) => Logits::F16(logits.slice_move(s![.., z, y, x])),
            Logits::Bf16(logits) => Logits::Bf16(logits.slice_move(s![.., z, y, x])),
        }
    }

    pub(super) fn shape(&self) -> [usize; 4] {
        match self {
            Logits::F32(logits) => logits.dim().into(),
            Logits::F16(logits) => logits.dim().into(),
            Logits::Bf16(logits) => logits.dim().into(),
        }
    }
}

/// A sequence of windows. They can be read in any order, but must be blended in ascending order.
pub trait WindowStream {
    /// Returns the number of windows.
    fn window_count(&self) -> usize;

    /// Returns the shape (channels, depth, height, width) of a window, in the source's axis order.
    fn window_shape(&self) -> [usize; 4];

    /// Returns the axis orders in which to predict each window: one per test-time augmentation
    /// flip.
    fn views(&self) -> Vec<AxisOrder>;

    /// Reads window `index` into `window`, including its padding.
    fn read_window(&mut self, index: usize, window: ArrayViewMut4<'_, f32>) -> Result<()>;

    /// Blends `logits`, the mean over `view_count` views of window `index`. The window is complete
    /// once all of its views have been blended.
    fn blend_logits(&mut self, index: usize, logits: Logits<'_>, view_count: usize) -> Result<()>;
}

/// The maximum number of windows in a batch for a GPU.
#[cfg(any(feature = "cuda", feature = "python"))]
pub const MAX_BATCH_SIZE: usize = 32;

/// Limits pinned host memory, which holds the logits of each batch in flight.
#[cfg(any(feature = "cuda", feature = "python"))]
pub const MAX_BATCH_LOGIT_BYTES: usize = 128 << 20;

/// Returns the number of windows of `size` that saturate a large GPU.
#[cfg(any(feature = "cuda", feature = "python"))]
pub fn compute_target_batch_size(size: [usize; 3]) -> usize {
    const TARGET_BATCH_VOXELS: usize = 1 << 22;
    (TARGET_BATCH_VOXELS / size.iter().product::<usize>()).clamp(1, MAX_BATCH_SIZE)
}

/// A stream that yields the same window `count` times, without flips.
pub struct RepeatedWindow<'a, 'b> {
    pub window: ArrayView4<'a, f32>,
    pub count: usize,
    pub on_logits: &'b mut dyn FnMut(Logits),
}

impl WindowStream for RepeatedWindow<'_, '_> {
    fn window_count(&self) -> usize {
        self.count
    }

    fn window_shape(&self) -> [usize; 4] {
        self.window.dim().into()
    }

    fn views(&self) -> Vec<AxisOrder> {
        vec![AxisOrder::IDENTITY]
    }

    fn read_window(&mut self, _: usize, mut window: ArrayViewMut4<'_, f32>) -> Result<()> {
        window.assign(&self.window);
        Ok(())
    }

    fn blend_logits(&mut self, _: usize, logits: Logits<'_>, _: usize) -> Result<()> {
        (self.on_logits)(logits);
        Ok(())
    }
}

/// Reads, predicts and blends every window of a stream.
pub type RunWindowsFn<'a> = dyn FnMut(&mut dyn WindowStream) -> Result<()> + 'a;

/// Predicts the given `windows` sequentially, one view at a time, without batching or pipelining.
pub fn predict_windows<P: Predictor + ?Sized>(
    predictor: &mut P,
    stream: &mut dyn WindowStream,
    windows: Range<usize>,
) -> Result<()> {
    let mut window = Array4::zeros(stream.window_shape());
    let views = stream.views();
    for index in windows {
        stream.read_window(index, window.view_mut())?;
        for view in &views {
            let logits = predictor.predict(view.view(window.view()))?;
            stream.blend_logits(index, Logits::F32(view.inverse().view(logits)), 1)?;
        }
    }
    Ok(())
}

pub fn predict_all_windows<P: Predictor + ?Sized>(
    predictor: &mut P,
    stream: &mut dyn WindowStream,
) -> Result<()> {
    let windows = 0..stream.window_count();
    predict_windows(predictor, stream, windows)
}
