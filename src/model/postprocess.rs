//! Turns the values that a sweep has written into a finished segmentation.

use super::{InferenceTask, ModelSpec};
use crate::{
    error::Result,
    image::{NodataRun, ValueTable, get_nodata_label, write_nodata},
    io::{LabelStorage, ProbabilitySpill, Segmentation},
    tiling::ChannelSets,
};

/// The outputs of one image while its windows are blended.
pub(super) struct SweepOutput {
    pub labels: LabelStorage,
    pub probabilities: Option<ProbabilitySpill>,
    /// The meaning of the values in `labels`, if the model's channels may overlap.
    pub channel_sets: Option<ChannelSets>,
}

/// The result of inference on one image.
pub struct Prediction {
    pub segmentation: Segmentation,
    pub probabilities: Option<ProbabilitySpill>,
}

impl SweepOutput {
    /// Writes `label` to the voxels that are NaN in `task`'s image. Returns `None` if there are none.
    fn mark_nodata(&mut self, task: &InferenceTask, label: u16) -> Result<Option<u16>> {
        write_nodata(task.image, self.labels.as_sink(), label, |NodataRun { start, len }| {
            self.probabilities
                .as_mut()
                .map_or(Ok(()), |probabilities| probabilities.write_nan(start, len))
        })
    }

    /// Marks nodata voxels and applies connected-component filtering.
    pub fn finish(
        mut self,
        task: &InferenceTask,
        spec: &ModelSpec,
        has_nodata: bool,
    ) -> Result<Prediction> {
        let output = &spec.output;
        let mut values = ValueTable {
            class_sets: self.channel_sets.as_ref().map(ChannelSets::to_class_sets).transpose()?,
            channel_count: self.channel_sets.as_ref().map(|_| output.channel_count),
            nodata: None,
        };
        if has_nodata {
            values.nodata =
                self.mark_nodata(task, get_nodata_label(spec.get_max_stored_value()))?;
        }
        if let LabelStorage::InMemory(label_map) = &mut self.labels {
            match &mut values.class_sets {
                None => label_map.keep_largest_components(
                    &output.largest_component_groups,
                    task.scratch_limit,
                )?,
                Some(class_sets) => label_map.keep_largest_in_sets(
                    &output.largest_component_groups,
                    class_sets,
                    task.scratch_limit,
                )?,
            }
        }
        let paint_order = output.paint_order.as_deref();
        let segmentation = Segmentation::new(
            self.labels,
            task.image.size(),
            values,
            output.class_names.len(),
            paint_order,
        )?;
        Ok(Prediction { segmentation, probabilities: self.probabilities })
    }
}
