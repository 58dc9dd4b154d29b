//! MONAI's windows and weights, over any number of axes.

use ndarray::{ArrayD, Dimension, indices};
use numpy::{IntoPyArray, PyArrayDyn};
use pyo3::prelude::*;

use crate::{
    error::{Result, ensure, error},
    geometry::checked_product,
    tiling::{AxisTiling, MAX_WINDOW_VOXELS, Preset},
};

#[pyclass(frozen, module = "slabwise._native")]
pub struct WindowLayout {
    /// The image size, including the padding.
    pub size: Vec<usize>,
    #[pyo3(get)]
    pub window: Vec<usize>,
    /// The padding before and after the image, along each axis.
    #[pyo3(get)]
    pub padding: Vec<[usize; 2]>,
    /// The start coordinates of each window, in MONAI's order.
    #[pyo3(get)]
    pub starts: Vec<Vec<usize>>,
    axis_tilings: Vec<AxisTiling>,
}

#[pymethods]
impl WindowLayout {
    /// A window size of 0 or less means the image size along that axis.
    #[new]
    fn new(image: Vec<usize>, window: Vec<isize>, overlap: Vec<f64>) -> Result<WindowLayout> {
        ensure!(
            overlap.iter().all(|fraction| (0.0..1.0).contains(fraction)),
            Invalid,
            "overlap must be >= 0 and < 1, got {overlap:?}"
        );
        let window: Vec<usize> = window
            .iter()
            .zip(&image)
            .map(|(&size, &image_size)| if size > 0 { size as usize } else { image_size })
            .collect();
        ensure!(
            !image.is_empty()
                && !image.contains(&0)
                && checked_product(window.iter().copied(), MAX_WINDOW_VOXELS).is_some(),
            Invalid,
            "windows of {window:?} cannot tile an image of {image:?}; expected a nonempty image and from 1 to {MAX_WINDOW_VOXELS} voxels per window"
        );
        let axis_tiling = |(&window, overlap): (&usize, f64)| AxisTiling {
            preset: Preset::Monai,
            window,
            stride: Preset::Monai.compute_stride(window, overlap),
            flipped: false,
        };
        let axis_tilings: Vec<AxisTiling> = window.iter().zip(overlap).map(axis_tiling).collect();
        let spans: Vec<_> = axis_tilings
            .iter()
            .zip(&image)
            .map(|(axis_tiling, &size)| axis_tiling.compute_spans(size))
            .collect();
        let counts: Vec<usize> = spans.iter().map(Vec::len).collect();
        checked_product(counts.iter().copied(), 1 << 26).ok_or_else(|| {
            error!(
                LimitExceeded,
                "the grid of {counts:?} windows exceeds the limit of 2²⁶; use larger windows"
            )
        })?;
        let start = |window_index: ndarray::IxDyn| {
            spans
                .iter()
                .zip(window_index.slice())
                .map(|(spans, &index)| spans[index].image_range.start)
                .collect()
        };
        let padding = spans
            .iter()
            .zip(&window)
            .map(|(spans, size)| [spans[0].window_range.start, size - spans[0].window_range.end]);
        Ok(WindowLayout {
            size: image.iter().zip(&window).map(|(a, b)| *a.max(b)).collect(),
            padding: padding.collect(),
            starts: indices(counts).into_iter().map(start).collect(),
            window,
            axis_tilings,
        })
    }

    /// `sigmas` has the standard deviation along each axis, as a fraction of the window size.
    fn compute_gaussian_weights<'py>(
        &self,
        py: Python<'py>,
        sigmas: Vec<f32>,
    ) -> Bound<'py, PyArrayDyn<f32>> {
        let mut weights = vec![1.0];
        for (axis_tiling, sigma) in self.axis_tilings.iter().zip(sigmas) {
            let factors = axis_tiling.gaussian_weights(sigma);
            let mut product = Vec::with_capacity(weights.len() * axis_tiling.window);
            weights
                .iter()
                .for_each(|outer| product.extend(factors.iter().map(|factor| outer * factor)));
            weights = product;
        }
        weights.iter_mut().for_each(|weight| *weight = weight.max(Preset::Monai.min_weight()));
        ArrayD::from_shape_vec(&*self.window, weights)
            .expect("there is one sigma per axis")
            .into_pyarray(py)
    }
}
