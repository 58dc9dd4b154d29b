//! Segments an image with a model that is a Python callable.

use std::{
    collections::VecDeque,
    sync::mpsc::{self, Receiver, Sender},
};

use half::f16;
use ndarray::{Array5, ArrayView4, ArrayView5, Axis};
use numpy::{IntoPyArray, PyReadonlyArray5};
use pyo3::prelude::*;
use send_wrapper::SendWrapper;

use super::{
    arrays::{InputArray, SegmentResult},
    gil,
    keywords::{Keywords, parse_keywords},
};
use crate::{
    error::{Error, Result, ensure, error},
    geometry::{AxisOrder, pad_to_3d},
    image::{MappedSource, Source, replace_nan},
    io::{LabelStorage, Segmentation},
    model::{Settings, check_paint_order, resolve_decision, tiling_from_settings},
    tiling::{Logits, MAX_BATCH_LOGIT_BYTES, Tiling, WindowStream, compute_target_batch_size},
};

/// A batch of windows for the model.
struct Request {
    windows: Array5<f32>,
    /// Receives a Python function that waits for the logits and returns them.
    reply: Sender<Py<PyAny>>,
}

/// One input of the model: a window, flipped or transposed as `view` says.
struct WindowView {
    index: usize,
    view: AxisOrder,
}

/// A batch that the model has been asked to process.
struct PendingBatch<'a> {
    window_views: &'a [WindowView],
    receiver: Receiver<Py<PyAny>>,
}

#[derive(FromPyObject)]
enum LogitBatch<'py> {
    F32(PyReadonlyArray5<'py, f32>),
    F16(PyReadonlyArray5<'py, f16>),
    Bf16(PyReadonlyArray5<'py, u16>),
}

fn blend_batch<'a, T: Sync>(
    py: Python,
    stream: &mut dyn WindowStream,
    window_views: &[WindowView],
    batch: ArrayView5<'a, T>,
    wrap_logits: fn(ArrayView4<'a, T>) -> Logits<'a>,
) -> Result<usize> {
    ensure!(
        batch.len_of(Axis(0)) == window_views.len(),
        Invalid,
        "the model returned {} results for a batch of {} windows; expected one result per window along the first axis",
        batch.len_of(Axis(0)),
        window_views.len()
    );
    let window_bytes = batch.len() * size_of::<T>() / window_views.len();
    // The stream stays on this thread. PyO3 requires `Send` only to exclude Python objects.
    let mut stream = SendWrapper::new(stream);
    py.detach(move || {
        let mut pairs = window_views.iter().zip(batch.into_outer_iter());
        pairs.try_for_each(|(WindowView { index, view }, logits)| {
            stream.blend_logits(*index, wrap_logits(view.inverse().view(logits)), 1)
        })
    })?;
    Ok(window_bytes)
}

/// Waits for the logits of a batch and blends them. Returns their size in bytes per window.
fn finish_batch(
    stream: &mut dyn WindowStream,
    PendingBatch { window_views, receiver }: PendingBatch,
) -> Result<usize> {
    let wait_for_logits = receiver.recv().map_err(|_| Error::Stopped)?;
    Python::attach(|py| match wait_for_logits.into_bound(py).call0()?.extract()? {
        LogitBatch::F32(batch) => {
            blend_batch(py, stream, window_views, batch.as_array(), Logits::F32)
        }
        LogitBatch::F16(batch) => {
            blend_batch(py, stream, window_views, batch.as_array(), Logits::F16)
        }
        LogitBatch::Bf16(batch) => {
            blend_batch(py, stream, window_views, batch.as_array(), Logits::Bf16)
        }
    })
}

/// Runs every window. `prefetch_depth` batches stay queued while an earlier one is blended.
/// Without a `batch_size`, the first batch is one window, whose logits determine the later size.
fn run_windows(
    stream: &mut dyn WindowStream,
    model: &Sender<Request>,
    mut batch_size: Option<usize>,
    prefetch_depth: usize,
) -> Result<()> {
    let (views, [channels, depth, height, width]) = (stream.views(), stream.window_shape());
    let window_views: Vec<WindowView> = (0..stream.window_count())
        .flat_map(|index| views.iter().map(move |&view| WindowView { index, view }))
        .collect();
    let mut pending = VecDeque::new();
    let mut remaining = &window_views[..];
    while !remaining.is_empty() {
        let window_views;
        (window_views, remaining) =
            remaining.split_at(batch_size.unwrap_or(1).min(remaining.len()));
        let mut windows = Array5::zeros((window_views.len(), channels, depth, height, width));
        for (WindowView { index, view }, window) in
            window_views.iter().zip(windows.outer_iter_mut())
        {
            stream.read_window(*index, view.inverse().view(window))?;
        }
        let (reply, receiver) = mpsc::channel();
        model.send(Request { windows, reply }).map_err(|_| Error::Stopped)?;
        pending.push_back(PendingBatch { window_views, receiver });
        if let Some(oldest) = (pending.len() > prefetch_depth || batch_size.is_none())
            .then(|| pending.pop_front())
            .flatten()
        {
            let max_size = (MAX_BATCH_LOGIT_BYTES / finish_batch(stream, oldest)?.max(1)).max(1);
            batch_size
                .get_or_insert(compute_target_batch_size([depth, height, width]).min(max_size));
        }
    }
    pending.into_iter().try_for_each(|oldest| finish_batch(stream, oldest).map(drop))
}

/// The options of `segment` that are not recipe settings.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct CallOptions {
    rank: usize,
    /// One overlap per axis, if the caller passed a sequence.
    overlaps: Option<Vec<f64>>,
    mirror: bool,
    /// False if the model returns sigmoid probabilities.
    returns_logits: bool,
    #[pyo3(default)]
    returns_masks: bool,
    #[pyo3(default)]
    may_have_nan: bool,
    /// `None` selects a batch that saturates a GPU.
    batch_size: Option<usize>,
    prefetch_depth: usize,
    threads: usize,
}

fn create_tiling(settings: &Settings, options: &CallOptions) -> Result<Tiling> {
    let mut tiling = tiling_from_settings(settings, options.rank)?.mirror(options.mirror);
    if let Some(overlaps) = &options.overlaps {
        ensure!(
            overlaps.len() == options.rank && tiling.stride.is_none(),
            Invalid,
            "`overlap=` has {} values; expected a scalar or one for each of the {} axes, and no `stride=`",
            overlaps.len(),
            options.rank
        );
        let overlaps = pad_to_3d(overlaps, 0.0);
        let compute_stride = |axis: usize| {
            tiling
                .clone()
                .overlap(overlaps[axis])
                .map(|tiling| (tiling.compute_strides()[axis] as usize).max(1))
        };
        tiling.stride = Some([compute_stride(0)?, compute_stride(1)?, compute_stride(2)?]);
    }
    Ok(tiling)
}

/// `submit` takes a batch of windows, and returns a function that waits for their logits.
#[pyfunction]
pub fn segment<'py>(
    py: Python<'py>,
    image: InputArray,
    submit: Py<PyAny>,
    keywords: Keywords,
    options: CallOptions,
) -> PyResult<Bound<'py, PyAny>> {
    let settings: Settings = parse_keywords(keywords)?;
    let tiling = create_tiling(&settings, &options)?;
    if options.batch_size == Some(0) {
        return Err(error!(Invalid, "`batch_size=` must be at least 1, got 0").into());
    }
    let decide = |channel_count| {
        check_paint_order(settings.paint_order.as_deref(), channel_count)?;
        Ok(resolve_decision(
            &settings,
            channel_count,
            (!options.returns_logits).then_some((0.0, 1.0)),
            !options.returns_logits,
        )?
        .0)
    };
    let work = |image: &dyn Source, model: Sender<Request>| {
        let zero_filled = MappedSource(image, replace_nan);
        let encoded = tiling.segment_channels(
            if options.may_have_nan { &zero_filled } else { image },
            &mut |stream| run_windows(stream, &model, options.batch_size, options.prefetch_depth),
            &decide,
        )?;
        let mut segmentation = Segmentation::new(
            LabelStorage::InMemory(encoded.labels),
            image.size(),
            encoded.values,
            encoded.label_count,
            settings.paint_order.as_deref(),
        )?;
        if options.may_have_nan {
            segmentation.mark_nodata(image)?;
        }
        let regions = options
            .returns_masks
            .then(|| (1..=segmentation.get_max_label()).map(|label| vec![label]).collect());
        SegmentResult::new(segmentation, regions)
    };
    let handle_request = |py: Python, Request { windows, reply }: Request| {
        // Sending fails only if the work has already failed, and that error is the one to raise.
        _ = reply.send(submit.call1(py, (windows.into_pyarray(py),))?);
        Ok(())
    };
    let labels = image.with_source(&mut |image| {
        gil::run_with_callbacks(py, options.threads, |model| work(image, model), handle_request)
    })?;
    Ok(labels.into_array(py))
}
