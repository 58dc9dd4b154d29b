//! A sweep over an image: reads its windows, and blends their logits into the slab.

use std::{
    array,
    ops::Range,
    time::{Duration, Instant},
};

use ndarray::{ArrayViewMut4, Axis, parallel::prelude::*, s};

use super::{
    Logits, RowConsumer, RunWindowsFn, Tiling, WindowStream,
    slab::{Slab, WindowPlacement},
    slab_row::RowLayout,
    strips::{SlabBudget, Strip, StripPlan, WindowGrid},
};
use crate::{
    error::{Result, ensure},
    geometry::{AxisOrder, Padding},
    image::Source,
    system::thread_pool::check_cancelled,
};

/// The time that a sweep spent in each stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct SweepTimings {
    pub preprocess: Duration,
    /// On a GPU, this is only the time that the host spent waiting for the device.
    pub network: Duration,
    pub blend: Duration,
    pub decide: Duration,
}

impl SweepTimings {
    pub(crate) fn add(&mut self, other: SweepTimings) {
        self.preprocess += other.preprocess;
        self.network += other.network;
        self.blend += other.blend;
        self.decide += other.decide;
    }
}

/// One pass over an image along its slowest axis. All fields use the source's axis order; only the
/// predictor sees a different one.
pub struct Sweep<'a> {
    source: &'a dyn Source,
    grid: WindowGrid,
    strip_plan: StripPlan,
    axis_weights: [Vec<f32>; 3],
    min_weight: f32,
    padding: Padding,
    /// The axis orders in which each window is predicted: one per test-time augmentation flip.
    views: Vec<AxisOrder>,
    pub(super) slab: Slab,
}

impl<'a> Sweep<'a> {
    /// `order` is the network's view of `source`. `tiling` is expressed in the axes of that view.
    pub fn new(tiling: &Tiling, source: &'a dyn Source, order: AxisOrder) -> Result<Sweep<'a>> {
        let size = source.size();
        ensure!(
            !size.contains(&0) && source.channels() > 0,
            Invalid,
            "the image is empty: expected at least one channel and one voxel, got {} channels and \
             size {size:?}",
            source.channels()
        );
        let grid = WindowGrid::new(tiling, size, order);
        Ok(Sweep {
            source,
            strip_plan: grid.plan_strips(SlabBudget::UNLIMITED),
            axis_weights: grid.axis_tilings.map(|axis| axis.blend_weights(tiling.blend)),
            grid,
            min_weight: tiling.preset.min_weight(),
            padding: tiling.padding,
            views: tiling.list_views(order),
            slab: Slab::new(size),
        })
    }

    /// Splits the sweep into as many strips as `budget` requires. Only the label writers support
    /// more than one strip.
    pub fn with_budget(self, budget: SlabBudget) -> Sweep<'a> {
        Sweep { strip_plan: self.grid.plan_strips(budget), ..self }
    }

    /// Runs the sweep. `progress` receives the number of completed forward passes and the total.
    pub fn run(
        &mut self,
        run_windows: &mut RunWindowsFn,
        consumer: &mut dyn RowConsumer,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<SweepTimings> {
        run_sweeps(vec![(self, consumer)], run_windows, progress)
    }
}

/// Runs sweeps with the same tiling and axis order as one stream, so that they can share batches.
pub fn run_sweeps(
    sweeps: Vec<(&mut Sweep, &mut dyn RowConsumer)>,
    run_windows: &mut RunWindowsFn,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<SweepTimings> {
    let mut strip_ranges = vec![];
    let mut window_count = 0;
    for (sweep_index, (sweep, _)) in sweeps.iter().enumerate() {
        for strip in sweep.strip_plan.strips() {
            let first_window_index = window_count;
            window_count += sweep.grid.window_counts(&strip).iter().product::<usize>();
            strip_ranges.push(StripRange { first_window_index, sweep_index, strip });
        }
    }
    let mut stream = SweepStream {
        sweeps,
        strip_ranges,
        window_count,
        progress,
        blended_view_count: 0,
        channel_count: None,
        timings: SweepTimings::default(),
        stage_start: Instant::now(),
    };
    stream.report_progress();
    run_windows(&mut stream).map(|()| stream.timings)
}

/// The consecutive windows of the stream that belong to one strip of one sweep.
struct StripRange {
    first_window_index: usize,
    sweep_index: usize,
    strip: Strip,
}

/// Returns the strip range that contains window `index` of the stream.
fn find_strip_range(strip_ranges: &[StripRange], index: usize) -> &StripRange {
    &strip_ranges[strip_ranges.partition_point(|range| range.first_window_index <= index) - 1]
}

/// The windows of one or more running sweeps, concatenated.
struct SweepStream<'a, 'b, 'c, 'd> {
    sweeps: Vec<(&'a mut Sweep<'b>, &'c mut dyn RowConsumer)>,
    strip_ranges: Vec<StripRange>,
    window_count: usize,
    progress: &'d mut dyn FnMut(usize, usize),
    /// The number of views that have been blended, summed over all windows.
    blended_view_count: usize,
    channel_count: Option<usize>,
    timings: SweepTimings,
    stage_start: Instant,
}

impl SweepStream<'_, '_, '_, '_> {
    /// Adds the time since the previous call to `stage`.
    fn record_elapsed(&mut self, stage: fn(&mut SweepTimings) -> &mut Duration) {
        *stage(&mut self.timings) +=
            std::mem::replace(&mut self.stage_start, Instant::now()).elapsed();
    }

    fn report_progress(&mut self) {
        let total = self.window_count * self.sweeps[0].0.views.len();
        (self.progress)(self.blended_view_count, total);
    }
}

fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl WindowStream for SweepStream<'_, '_, '_, '_> {
    fn window_count(&self) -> usize {
        self.window_count
    }

    fn window_shape(&self) -> [usize; 4] {
        let Sweep { source, grid, .. } = &*self.sweeps[0].0;
        let [depth, height, width] = grid.axis_tilings.map(|axis| axis.window);
        [source.channels(), depth, height, width]
    }

    fn views(&self) -> Vec<AxisOrder> {
        self.sweeps[0].0.views.clone()
    }

    fn read_window(&mut self, index: usize, mut window: ArrayViewMut4<'_, f32>) -> Result<()> {
        check_cancelled()?;
        self.record_elapsed(|timings| &mut timings.network);
        let StripRange { first_window_index, sweep_index, strip } =
            find_strip_range(&self.strip_ranges, index);
        let sweep = &*self.sweeps[*sweep_index].0;
        let spans = sweep.grid.window_spans(strip, index - first_window_index);
        let [z, y, x] = spans.map(|span| span.window_range.clone());
        if [z.len(), y.len(), x.len()] != window.shape()[1..] {
            window.fill(0.0);
        }
        read_parallel(
            sweep.source,
            spans.map(|span| span.image_range.start),
            window.slice_mut(s![.., z, y, x]),
        )?;
        for (axis, span) in spans.iter().enumerate() {
            pad_window(window.view_mut(), axis, &span.window_range, sweep.padding);
        }
        self.record_elapsed(|timings| &mut timings.preprocess);
        Ok(())
    }

    fn blend_logits(&mut self, index: usize, logits: Logits<'_>, view_count: usize) -> Result<()> {
        self.record_elapsed(|timings| &mut timings.network);
        let actual @ [channel_count, ..] = logits.shape();
        let mut expected = self.window_shape();
        expected[0] = *self.channel_count.get_or_insert(channel_count.max(1));
        ensure!(
            actual == expected,
            Invalid,
            "the network output has the wrong shape: expected logits of shape {expected:?} \
             (classes, depth, height, width), got {actual:?}"
        );
        let &StripRange { first_window_index, sweep_index, ref strip } =
            find_strip_range(&self.strip_ranges, index);
        let (sweep, consumer) = &mut self.sweeps[sweep_index];
        if index == first_window_index {
            let layout = RowLayout { channel_count, capacity: sweep.strip_plan.max_width() };
            sweep.slab.begin_strip(strip.clone(), layout);
        }
        let spans = sweep.grid.window_spans(strip, index - first_window_index);
        let blended_ranges = [0..usize::MAX, strip[0].blended_range(), strip[1].blended_range()];
        let image_ranges: [_; 3] =
            array::from_fn(|axis| intersect(&spans[axis].image_range, &blended_ranges[axis]));
        let window_ranges: [_; 3] = array::from_fn(|axis| {
            let start = spans[axis].window_range.start + image_ranges[axis].start
                - spans[axis].image_range.start;
            start..start + image_ranges[axis].len()
        });
        self.blended_view_count += view_count;
        let is_last_view = self.blended_view_count.is_multiple_of(sweep.views.len());
        // A window is blended after all that start before it, so it finalizes every voxel before
        // the start of the next window along each axis.
        let [depths, heights, widths] =
            array::from_fn(|axis| intersect(&spans[axis].finalized_range, &blended_ranges[axis]));
        let placement = WindowPlacement {
            start: image_ranges.map(|range| range.start),
            final_size: if is_last_view {
                [depths.len(), heights.len(), widths.len()]
            } else {
                [0; 3]
            },
            factors: array::from_fn(|axis| &sweep.axis_weights[axis][window_ranges[axis].clone()]),
            min_weight: sweep.min_weight,
            view_count: view_count as f32,
        };
        let finalizer = consumer.create_finalizer(channel_count)?;
        sweep.slab.add_window(logits.slice(window_ranges), &placement, &finalizer)?;
        drop(finalizer);

        let row_range = [depths, heights];
        let ends_row = is_last_view
            && (index + 1 - first_window_index).is_multiple_of(sweep.grid.window_counts(strip)[2]);
        self.report_progress();
        self.record_elapsed(|timings| &mut timings.blend);
        if ends_row && !row_range[1].is_empty() {
            let (sweep, consumer) = &mut self.sweeps[sweep_index];
            consumer.consume(&sweep.slab, row_range.clone())?;
            sweep.slab.release_rows(row_range);
            self.record_elapsed(|timings| &mut timings.decide);
        }
        Ok(())
    }
}

/// Pads `window` along `axis`, on both sides of `filled_range`, the part that was read from the
/// image. Zero padding needs no work here, because the caller has zero-filled the window.
fn pad_window(
    mut window: ArrayViewMut4<f32>,
    axis: usize,
    filled_range: &Range<usize>,
    padding: Padding,
) {
    let axis = Axis(axis + 1);
    for index in (0..window.len_of(axis)).filter(|index| !filled_range.contains(index)) {
        if let Some(source_index) =
            padding.source_index(index as isize - filled_range.start as isize, filled_range.len())
        {
            let values = window.index_axis(axis, filled_range.start + source_index).to_owned();
            window.index_axis_mut(axis, index).assign(&values);
        }
    }
}

/// Reads the region at `start` from `source`, in parallel chunks of planes or rows.
fn read_parallel(
    source: &dyn Source,
    start: [usize; 3],
    mut region: ArrayViewMut4<f32>,
) -> Result<()> {
    let (axis, chunk_length) = if region.dim().1 > 1 { (0, 1) } else { (1, 32) };
    region
        .axis_chunks_iter_mut(Axis(axis + 1), chunk_length)
        .into_par_iter()
        .enumerate()
        .try_for_each(|(index, chunk)| {
            let mut start = start;
            start[axis] += index * chunk_length;
            source.read(start, chunk)
        })
}
