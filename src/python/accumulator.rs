//! Blends one output of a network over whole images, as MONAI's `sliding_window_inference` does.
//!
//! The caller requests all the logits, so unlike the slab this accumulates directly into the
//! returned array. It supports any rank, any output resolution and different weights per batch.

use std::ops::Range;

use ndarray::{ArrayD, ArrayViewD, ArrayViewMutD, Axis, Ix2, NdFloat, Slice, Zip};
use numpy::{
    Element, IntoPyArray, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use rayon::prelude::*;

use super::window_layout::WindowLayout;
use crate::{
    error::{ensure, error},
    geometry::Interpolation,
    system::thread_pool::CancellablePool,
};

#[pyclass(frozen, module = "slabwise._native")]
pub struct LogitAccumulator {
    layout: Py<WindowLayout>,
    /// The weighted sums, as f32 or f64 with the axes (image, channel, *spatial).
    sums: Py<PyAny>,
    /// The sums of the weights, with the same axes and one channel.
    weights: Py<PyAny>,
    /// The spatial size of the predictor's output for one window.
    window: Vec<usize>,
    workers: CancellablePool,
}

impl LogitAccumulator {
    /// Returns the ratio of the output size to the input size along `axis`.
    fn compute_zoom(&self, axis: usize) -> f64 {
        self.window[axis] as f64 / self.layout.get().window[axis] as f64
    }

    /// Returns the image index of a window, and its range along each axis of the output.
    fn locate_window(&self, window_index: usize) -> (usize, Vec<Range<usize>>) {
        let starts = &self.layout.get().starts;
        let range = |(axis, &start): (usize, &usize)| {
            let start = (start as f64 * self.compute_zoom(axis)) as usize;
            start..start + self.window[axis]
        };
        (
            window_index / starts.len(),
            starts[window_index % starts.len()].iter().enumerate().map(range).collect(),
        )
    }

    fn add_as<T: NdFloat + Element>(
        &self,
        py: Python,
        first_index: usize,
        values: &Bound<PyAny>,
        weights: &Bound<PyAny>,
    ) -> PyResult<()> {
        let (values, weights): (PyReadonlyArrayDyn<T>, PyReadonlyArrayDyn<T>) =
            (values.extract()?, weights.extract()?);
        let [mut sums, mut weight_sums] =
            [borrow_array::<T>(py, &self.sums)?, borrow_array(py, &self.weights)?];
        let (values, weights, mut sums, mut weight_sums) = (
            values.as_array(),
            weights.as_array(),
            sums.as_array_mut(),
            weight_sums.as_array_mut(),
        );
        let add = || {
            let expected = [&sums.shape()[1..2], &self.window].concat();
            ensure!(
                values.shape().get(1..) == Some(&expected) && weights.shape() == self.window,
                Invalid,
                "the predictor returned the shape {:?} with weights of {:?}; expected {expected:?} per window, as in its first batch",
                values.shape(),
                weights.shape()
            );
            for (window_index, values) in (first_index..).zip(values.outer_iter()) {
                let (image, ranges) = self.locate_window(window_index);
                ensure!(
                    image < sums.shape()[0]
                        && ranges
                            .iter()
                            .zip(&sums.shape()[2..])
                            .all(|(range, size)| range.end <= *size),
                    Invalid,
                    "the predictor's windows of {:?} do not tile the output; make the sizes multiples of its downsampling factor",
                    self.window
                );
                let select_window = |array| select_window(array, image, &ranges);
                add_weighted(select_window(sums.view_mut()), values, &weights);
                select_window(weight_sums.view_mut())
                    .index_axis_move(Axis(0), 0)
                    .zip_mut_with(&weights, |sum, weight| *sum += *weight);
            }
            Ok(())
        };
        Ok(py.detach(|| self.workers.pool.install(add))?)
    }

    fn finish_as<T: NdFloat + Element>(&self, py: Python) -> PyResult<()> {
        let [mut sums, weight_sums] =
            [borrow_array::<T>(py, &self.sums)?, borrow_array(py, &self.weights)?];
        let (channels, voxels) =
            (sums.shape()[1], sums.shape()[2..].iter().product::<usize>().max(1));
        let weight_sums = weight_sums.as_slice()?;
        for (index, sums) in sums.as_slice_mut()?.chunks_mut(voxels).enumerate() {
            let blocks = sums
                .par_chunks_mut(1 << 16)
                .zip(weight_sums[index / channels * voxels..].par_chunks(1 << 16));
            let divide = |(sums, weight_sums): (&mut [T], &[T])| {
                sums.iter_mut().zip(weight_sums).for_each(|(sum, weight_sum)| *sum /= *weight_sum)
            };
            py.detach(|| self.workers.pool.install(|| blocks.for_each(divide)));
            py.check_signals()?;
        }
        Ok(())
    }
}

fn borrow_array<'py, T: Element>(
    py: Python<'py>,
    array: &Py<PyAny>,
) -> PyResult<numpy::PyReadwriteArrayDyn<'py, T>> {
    Ok(array.bind(py).cast::<PyArrayDyn<T>>()?.try_readwrite()?)
}

/// Returns all channels of the region `ranges` in one image.
fn select_window<'a, T>(
    array: ArrayViewMutD<'a, T>,
    image: usize,
    ranges: &[Range<usize>],
) -> ArrayViewMutD<'a, T> {
    let mut view = array.index_axis_move(Axis(0), image);
    (1..)
        .zip(ranges)
        .for_each(|(axis, range)| view.slice_axis_inplace(Axis(axis), Slice::from(range.clone())));
    view
}

fn add_weighted<T: NdFloat>(
    mut sums: ArrayViewMutD<T>,
    values: ArrayViewD<T>,
    weights: &ArrayViewD<T>,
) {
    let channels = sums.outer_iter_mut().into_par_iter().zip(values.outer_iter());
    channels.for_each(|(sums, values)| add_weighted_channel(sums, values, weights.view()));
}

/// Recurses down to 2D views, since iterating over a dynamic-rank view is slow.
fn add_weighted_channel<T: NdFloat>(
    mut sums: ArrayViewMutD<T>,
    values: ArrayViewD<T>,
    weights: ArrayViewD<T>,
) {
    const HAS_TWO_AXES: &str = "the view has two axes";
    match sums.ndim() {
        1 => add_weighted_channel(
            sums.insert_axis(Axis(0)),
            values.insert_axis(Axis(0)),
            weights.insert_axis(Axis(0)),
        ),
        2 => {
            let mut sums = sums.into_dimensionality::<Ix2>().expect(HAS_TWO_AXES);
            let [values, weights] = [values.view(), weights.view()]
                .map(|view| view.into_dimensionality::<Ix2>().expect(HAS_TWO_AXES));
            for ((sums, values), weights) in
                sums.rows_mut().into_iter().zip(values.rows()).zip(weights.rows())
            {
                Zip::from(sums)
                    .and(values)
                    .and(weights)
                    .for_each(|sum, value, weight| *sum += *value * *weight);
            }
        }
        _ => {
            let parts = sums
                .outer_iter_mut()
                .into_par_iter()
                .zip(values.outer_iter())
                .zip(weights.outer_iter());
            parts.for_each(|((sums, values), weights)| add_weighted_channel(sums, values, weights));
        }
    }
}

fn resize_nearest<T: Clone>(weights: ArrayViewD<T>, size: &[usize]) -> ArrayD<T> {
    let resize_axis = |array: ArrayD<T>, (axis, &new): (usize, &usize)| {
        let taps = Interpolation::NearestF32.resize_taps(array.len_of(Axis(axis)), new);
        array.select(Axis(axis), &taps.iter().map(|tap| tap.index[0]).collect::<Vec<_>>())
    };
    size.iter().enumerate().fold(weights.to_owned(), resize_axis).as_standard_layout().into_owned()
}

#[pymethods]
impl LogitAccumulator {
    /// `batch` is the predictor's first output, which determines the shape and dtype of the sums.
    #[new]
    fn new(
        layout: Bound<WindowLayout>,
        image_count: usize,
        batch: Bound<PyAny>,
    ) -> PyResult<LogitAccumulator> {
        let py = layout.py();
        let shape: Vec<usize> = batch.getattr("shape")?.extract()?;
        let input = layout.get();
        let window =
            shape.get(2..).filter(|size| size.len() == input.size.len() && !size.contains(&0));
        let window = window.ok_or_else(|| {
            error!(
                Invalid,
                "the predictor returned the shape {shape:?}; expected a batch axis, a channel axis and {} spatial axes",
                input.size.len()
            )
        })?;
        let size = (0..window.len())
            .map(|n| (input.size[n] as f64 * (window[n] as f64 / input.window[n] as f64)) as usize);
        let zeros = |channels: usize| {
            let shape: Vec<usize> =
                [image_count, channels].into_iter().chain(size.clone()).collect();
            py.import("numpy")?
                .call_method1("zeros", (shape, batch.getattr("dtype")?))
                .map(Bound::unbind)
        };
        let (sums, weights) = (zeros(shape[1])?, zeros(1)?);
        Ok(LogitAccumulator {
            sums,
            weights,
            window: window.into(),
            workers: CancellablePool::new(0)?,
            layout: layout.unbind(),
        })
    }

    /// Resizes `weights` to the window size of this output.
    fn resize_weights<'py>(&self, weights: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, shape) = (weights.py(), weights.getattr("shape")?.extract::<Vec<usize>>()?);
        if shape == self.window || shape.len() != self.window.len() {
            return Ok(weights);
        }
        Ok(match weights.extract::<PyReadonlyArrayDyn<f32>>() {
            Ok(weights_f32) => {
                resize_nearest(weights_f32.as_array(), &self.window).into_pyarray(py).into_any()
            }
            Err(_) => resize_nearest(
                weights.extract::<PyReadonlyArrayDyn<f64>>()?.as_array(),
                &self.window,
            )
            .into_pyarray(py)
            .into_any(),
        })
    }

    /// Adds a batch of windows. `first_index` counts windows across all images.
    fn add(
        &self,
        py: Python,
        first_index: usize,
        values: Bound<PyAny>,
        weights: Bound<PyAny>,
    ) -> PyResult<()> {
        match self.sums.bind(py).cast::<PyArrayDyn<f32>>() {
            Ok(_) => self.add_as::<f32>(py, first_index, &values, &weights),
            Err(_) => self.add_as::<f64>(py, first_index, &values, &weights),
        }
    }

    /// Returns the weighted means, and the range along each axis that excludes the padding.
    fn finish(&self, py: Python) -> PyResult<(Py<PyAny>, Vec<[usize; 2]>)> {
        match self.sums.bind(py).cast::<PyArrayDyn<f32>>() {
            Ok(_) => self.finish_as::<f32>(py),
            Err(_) => self.finish_as::<f64>(py),
        }?;
        let WindowLayout { size, padding, .. } = self.layout.get();
        let compute_unpadded_range = |axis: usize| {
            let bounds = [padding[axis][0], size[axis] - padding[axis][1]];
            bounds.map(|bound| (bound as f64 * self.compute_zoom(axis)).round_ties_even() as usize)
        };
        Ok((self.sums.clone_ref(py), (0..size.len()).map(compute_unpadded_range).collect()))
    }
}
