//! Runs images through preprocessing, the sliding-window sweep and postprocessing.

use std::time::Instant;

use ndarray::{ArrayView3, Zip};

use super::{
    Resample,
    compiled::CompiledNetwork,
    postprocess::{Prediction, SweepOutput},
    task::InferenceTask,
    window_override::ReducedWindowCache,
};
use crate::{
    error::Result,
    geometry::AxisOrder,
    image::{MappedSource, NanDetector, Sink, Source, replace_nan},
    io::{LabelStorage, ProbabilitySpill},
    preprocess::{PreprocessedImage, preprocess},
    tiling::{
        ChannelSets, Decision, Labeler, Preset, RowConsumer, Sweep, SweepTimings, run_sweeps,
    },
};

/// Maps each decided class index to a label before it reaches `sink`.
struct RelabelingSink<'a> {
    sink: &'a mut dyn Sink,
    /// The label of each class index. With `None`, the index is the label.
    label_lookup: Option<&'a [u16]>,
}

impl Sink for RelabelingSink<'_> {
    fn write(&mut self, start: [usize; 3], indices: ArrayView3<'_, u16>) -> Result<()> {
        match self.label_lookup {
            Some(lookup) => {
                let labels =
                    Zip::from(indices).par_map_collect(|&index| lookup[usize::from(index)]);
                self.sink.write(start, labels.view())
            }
            None => self.sink.write(start, indices),
        }
    }
}

/// The properties that images must share for their windows to be batched together.
#[derive(Clone, PartialEq)]
struct BatchKey {
    /// The permutation from the image's axes to the network's axes.
    axis_order: AxisOrder,
    /// The window size, if it is smaller than the recipe's.
    reduced_window: Option<Vec<usize>>,
}

struct PreprocessedTask<'a> {
    task: InferenceTask<'a>,
    image: PreprocessedImage<'a>,
    batch_key: BatchKey,
}

/// Implements `Model::run_inference`.
pub(super) fn run_inference(
    network: &mut CompiledNetwork,
    mut reduced_window_cache: Option<&mut ReducedWindowCache>,
    tasks: &[InferenceTask],
    progress: &mut dyn FnMut(usize, usize),
) -> Result<(Vec<Prediction>, SweepTimings)> {
    let detectors: Vec<_> = tasks.iter().map(|task| NanDetector::new(task.image)).collect();
    let zero_filled: Vec<_> = detectors
        .iter()
        .map(|detector| MappedSource(detector as &dyn Source, replace_nan))
        .collect();
    let preprocess_start = Instant::now();
    let mut pending = vec![];
    for (task, zero_filled) in tasks.iter().zip(&zero_filled) {
        let recipe = &network.spec.recipe;
        let geometry = recipe.resolve_input_geometry(task.metadata)?;
        recipe.check_channels(task.image.channels() - usize::from(recipe.is_cascade()))?;
        // Nodata (NaN) is excluded from intensity statistics and then reaches the network as 0,
        // like padding. The nnunet preset replaces it with 0 before preprocessing, because spline
        // interpolation would spread NaN over the entire image.
        let source: &dyn Source = match task.metadata.may_have_nodata {
            true if recipe.tiling.preset == Preset::Nnunet => zero_filled,
            // The inner `NanDetector`, which keeps NaN.
            true => zero_filled.0,
            false => task.image,
        };
        let inverts_with_nearest = recipe.resample == Resample::Labels;
        let mut image = preprocess(
            &recipe.transforms,
            source,
            geometry,
            inverts_with_nearest,
            task.scratch_limit,
        )?;
        if task.metadata.may_have_nodata {
            image.source = Box::new(MappedSource(image.source, replace_nan));
        }
        let axis_order = geometry.network_view;
        let reduced_window = reduced_window_cache.as_deref().and_then(|cache| {
            cache.compute_window(network, axis_order.permute(image.source.size()))
        });
        let batch_key = BatchKey { axis_order, reduced_window };
        pending.push(PreprocessedTask { task: *task, image, batch_key });
    }
    let mut timings =
        SweepTimings { preprocess: preprocess_start.elapsed(), ..SweepTimings::default() };

    let mut outputs = vec![];
    let mut pending = pending.into_iter().peekable();
    while let Some(first) = pending.next() {
        let key = first.batch_key.clone();
        let rest = std::iter::from_fn(|| pending.next_if(|next| next.batch_key == key));
        let group = [first].into_iter().chain(rest).collect();
        let group_network = match reduced_window_cache.as_deref_mut().zip(key.reduced_window) {
            Some((cache, window)) => cache.get_or_compile(network, window)?,
            None => &mut *network,
        };
        timings.add(sweep_images(group_network, group, key.axis_order, &mut outputs, progress)?);
    }

    let postprocess_start = Instant::now();
    let predictions = (outputs.into_iter().zip(tasks.iter().zip(&detectors)))
        .map(|(output, (task, detector))| {
            output.finish(task, &network.spec, detector.has_read_nan())
        })
        .collect::<Result<_>>()?;
    timings.decide += postprocess_start.elapsed();
    Ok((predictions, timings))
}

/// Sweeps the images of `group` with shared batches, and appends one item per image to `outputs`.
/// `axis_order` is the permutation from the images' axes to the network's axes.
fn sweep_images(
    network: &mut CompiledNetwork,
    group: Vec<PreprocessedTask>,
    axis_order: AxisOrder,
    outputs: &mut Vec<SweepOutput>,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<SweepTimings> {
    let spec = &*network.spec;
    let channel_count = spec.output.channel_count;
    let is_argmax = spec.output.decision == Decision::Argmax;
    let may_overlap = spec.output.has_overlapping_channels();
    let first_output_index = outputs.len();
    let mut sources = vec![];
    let mut inverse_mappings = vec![];
    for PreprocessedTask { task, image, .. } in group {
        let PreprocessedImage { source, inverse_mapping } = image;
        let size = task.image.size();
        let probabilities = task.probability_spill_directory.map(|directory| {
            ProbabilitySpill::new(directory, channel_count, is_argmax, size, &inverse_mapping)
        });
        outputs.push(SweepOutput {
            channel_sets: may_overlap.then(|| ChannelSets::new(channel_count)).transpose()?,
            labels: LabelStorage::new(size, task.label_spill_directory)?,
            probabilities: probabilities.transpose()?,
        });
        let budget =
            spec.compute_slab_budget(task.slab_limit_bytes, inverse_mapping.size(), source.size());
        sources.push((budget, source));
        inverse_mappings.push(inverse_mapping);
    }

    let graph_order = spec.recipe.graph_axis_order();
    let tiling = spec.recipe.tiling.permuted(graph_order);
    let mut sweeps = vec![];
    for (budget, source) in &sources {
        let sweep = Sweep::new(&tiling, &**source, axis_order.permuted(graph_order.axes))?;
        sweeps.push(sweep.with_budget(*budget));
    }

    let labeler = Labeler {
        decision: spec.output.decision,
        head: network.head.as_ref(),
        activation: spec.output.activation,
        interpolates_probabilities: spec.recipe.resample == Resample::Probabilities,
        last_tie_wins: spec.output.last_tie_wins,
        channel_sets: None,
    };
    let label_lookup = spec.output.label_lookup.as_deref();
    let mut sinks: Vec<_> = (outputs[first_output_index..].iter_mut())
        .map(|SweepOutput { labels, probabilities, channel_sets }| {
            let labeler = Labeler { channel_sets: channel_sets.as_ref(), ..labeler };
            let sink = RelabelingSink { sink: labels.as_sink(), label_lookup };
            (labeler, sink, probabilities.as_mut())
        })
        .collect();
    let mut writers: Vec<_> = (sinks.iter_mut().zip(inverse_mappings))
        .map(|((labeler, sink, probabilities), inverse_mapping)| {
            labeler.into_label_writer(inverse_mapping, sink, probabilities.as_deref_mut())
        })
        .collect();
    let consumers = writers.iter_mut().map(|writer| &mut **writer as &mut dyn RowConsumer);
    run_sweeps(
        sweeps.iter_mut().zip(consumers).collect(),
        &mut |stream| network.engine.run_windows(stream),
        progress,
    )
}
