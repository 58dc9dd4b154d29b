//! Keeps GPUs busy while the host reads and blends windows, and recovers from overflow and
//! out-of-memory errors. It accesses devices only through the [`Lane`] trait.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use ndarray::{Array4, ArrayView4, ArrayViewMut4};

use super::{
    Engine, Precision, Profile, check_window_shape,
    cpu::{CpuEngine, Isa},
};
use crate::{
    error::{Error, Result, pluralize},
    geometry::AxisOrder,
    graph::Graph,
    tiling::{Logits, Predictor, RepeatedWindow, WindowStream, predict_windows},
};

/// A slot for one batch in flight on a device. The batches of all lanes run asynchronously.
pub trait Lane: Send {
    /// The maximum number of windows in a batch.
    fn batch_size(&self) -> usize;

    /// Returns the input buffer of window `index`, in channels-first layout.
    fn window_mut(&mut self, index: usize) -> &mut [f32];

    /// Starts predicting every view of the first `count` windows. After a success, no other method
    /// may be called before `wait_for_batch`.
    fn submit_batch(&mut self, views: &[AxisOrder], count: usize) -> Result<()>;

    /// Blocks until each window's mean logits are in host memory.
    fn wait_for_batch(&mut self) -> Result<()>;

    /// Times each layer on the most recent batch.
    fn profile_batch(&mut self) -> Result<Profile>;

    /// Returns the logits of window `index`, or `None` if they contain NaN or infinity.
    fn logits(&self, index: usize, size: [usize; 3]) -> Option<Logits<'_>>;
}

/// The lanes of all devices, in round-robin order.
#[derive(Default)]
pub struct LaneSet {
    pub lanes: Vec<Box<dyn Lane>>,
    pub description: String,
}

/// Creates the lanes for a graph, a precision and a maximum batch size.
pub type LaneFactory = dyn FnMut(&Graph, Precision, usize) -> Result<LaneSet> + Send;

pub struct GpuPipeline {
    graph: Graph,
    lane_factory: Box<LaneFactory>,
    precision: Precision,
    max_batch_size: usize,
    /// Empty after an out-of-memory error or a failed rebuild; `run_windows` recreates the lanes.
    lane_set: LaneSet,
    /// Recomputes overflowing windows. It is created when the GPU cannot run the graph in f32.
    cpu_fallback: Option<CpuEngine>,
    overflow_count: usize,
    /// The result of [`Predictor::predict`].
    logits: Array4<f32>,
}

impl GpuPipeline {
    pub fn new(
        graph: Graph,
        precision: Precision,
        lane_factory: Box<LaneFactory>,
    ) -> Result<GpuPipeline> {
        let mut pipeline = GpuPipeline {
            graph,
            lane_factory,
            precision,
            max_batch_size: usize::MAX,
            lane_set: LaneSet::default(),
            cpu_fallback: None,
            overflow_count: 0,
            logits: Array4::default([0; 4]),
        };
        pipeline.rebuild_lanes(precision)?;
        Ok(pipeline)
    }

    fn rebuild_lanes(&mut self, precision: Precision) -> Result<()> {
        // Free the old lanes first, because the new ones need their device memory.
        self.lane_set.lanes.clear();
        self.lane_set = (self.lane_factory)(&self.graph, precision, self.max_batch_size)?;
        self.precision = precision;
        Ok(())
    }

    /// Handles non-finite logits in window `next_window`. Switches the lanes to f32 for good, since
    /// a network that overflows once tends to overflow again. If that fails, computes the window
    /// on the CPU and advances `next_window`.
    fn retry_in_f32(
        &mut self,
        stream: &mut dyn WindowStream,
        next_window: &mut usize,
    ) -> Result<()> {
        let mut window = Array4::zeros(stream.window_shape());
        stream.read_window(*next_window, window.view_mut())?;
        if self.precision == Precision::F32 || !window.iter().all(|value| value.is_finite()) {
            return Err(Error::NonFinite);
        }
        self.overflow_count += 1;
        let cpu = match &mut self.cpu_fallback {
            Some(cpu) => cpu,
            None => match self.rebuild_lanes(Precision::F32) {
                Err(cause) if cause.is_gpu_error() => {
                    self.cpu_fallback.insert(CpuEngine::new(self.graph.clone(), Isa::best())?)
                }
                result => return result,
            },
        };
        *next_window += 1;
        predict_windows(cpu, stream, *next_window - 1..*next_window)
    }
}

impl Engine for GpuPipeline {
    fn run_windows(&mut self, stream: &mut dyn WindowStream) -> Result<()> {
        let mut next_window = 0;
        while next_window < stream.window_count() {
            if self.lane_set.lanes.is_empty() {
                self.rebuild_lanes(self.precision)?;
            }
            let batch_size = self.batch_size();
            match run_lanes(&mut self.lane_set.lanes, stream, &mut next_window) {
                Ok(()) if next_window < stream.window_count() => {
                    self.retry_in_f32(stream, &mut next_window)?
                }
                Err(Error::GpuMemory(_)) if batch_size > 1 => {
                    self.max_batch_size = batch_size / 2;
                    self.lane_set.lanes.clear();
                }
                result => result?,
            }
        }
        Ok(())
    }

    fn profile_layers(&mut self, window: ArrayView4<f32>) -> Result<Profile> {
        if self.lane_set.lanes.is_empty() {
            self.rebuild_lanes(self.precision)?;
        }
        let lane = &mut self.lane_set.lanes[0];
        let values = window.as_standard_layout();
        for index in 0..lane.batch_size() {
            lane.window_mut(index)
                .copy_from_slice(values.as_slice().expect("the standard layout is contiguous"));
        }
        lane.submit_batch(&[AxisOrder::IDENTITY], lane.batch_size())?;
        lane.wait_for_batch()?;
        lane.profile_batch()
    }

    fn batch_size(&self) -> usize {
        self.lane_set.lanes.iter().map(|lane| lane.batch_size()).max().unwrap_or(1)
    }

    fn reduce_batch_size(&mut self) -> Result<bool> {
        if self.batch_size() == 1 {
            return Ok(false);
        }
        self.max_batch_size = self.batch_size() / 2;
        self.rebuild_lanes(self.precision).map(|()| true)
    }

    fn describe(&self) -> String {
        let description = &self.lane_set.description;
        match (self.overflow_count, &self.cpu_fallback) {
            (0, _) => description.clone(),
            (_, None) => format!("{description}, after an overflow"),
            (count, Some(_)) => {
                format!(
                    "{description}, with {} recomputed on the CPU",
                    pluralize(count, "overflowing window")
                )
            }
        }
    }
}

/// The submitted lanes and their window counts, oldest first. Dropping it waits for their batches.
#[derive(Default)]
struct InFlight<'a>(VecDeque<(&'a mut Box<dyn Lane>, usize)>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        // These batches are abandoned because of an earlier error or overflow.
        self.0.iter_mut().for_each(|(lane, _)| _ = lane.wait_for_batch());
    }
}

/// Predicts and blends the windows from `next_window` on, in order, and increments `next_window`
/// after each. Returns early, with `Ok`, at the first window whose logits are not finite.
fn run_lanes(
    lanes: &mut [Box<dyn Lane>],
    stream: &mut dyn WindowStream,
    next_window: &mut usize,
) -> Result<()> {
    let shape @ [_, size @ ..] = stream.window_shape();
    let views = stream.views();
    let mut idle: VecDeque<_> = lanes.iter_mut().collect();
    let mut in_flight = InFlight::default();
    let mut next_to_submit = *next_window;
    loop {
        while next_to_submit < stream.window_count()
            && let Some(lane) = idle.pop_front()
        {
            let count = lane.batch_size().min(stream.window_count() - next_to_submit);
            for index in 0..count {
                let window = ArrayViewMut4::from_shape(shape, lane.window_mut(index));
                stream.read_window(
                    next_to_submit + index,
                    window.expect("the stream and the graph have the same window shape"),
                )?;
            }
            next_to_submit += count;
            lane.submit_batch(&views, count)?;
            in_flight.0.push_back((lane, count));
        }
        let Some((lane, count)) = in_flight.0.pop_front() else { return Ok(()) };
        lane.wait_for_batch()?;
        for index in 0..count {
            let Some(logits) = lane.logits(index, size) else { return Ok(()) };
            stream.blend_logits(*next_window, logits, views.len())?;
            *next_window += 1;
        }
        idle.push_back(lane);
    }
}

impl Predictor for GpuPipeline {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>> {
        check_window_shape(&window, self.graph.input_shape())?;
        let mut output = Array4::default([0; 4]);
        let on_logits = &mut |logits: Logits| match logits {
            Logits::F32(logits) => output = logits.to_owned(),
            Logits::F16(logits) => output = logits.mapv(f32::from),
            Logits::Bf16(_) => unreachable!("lanes return only f32 or f16 logits"),
        };
        self.run_windows(&mut RepeatedWindow { window, count: 1, on_logits })?;
        self.logits = output;
        Ok(self.logits.view())
    }
}
