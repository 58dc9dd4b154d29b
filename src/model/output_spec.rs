//! Defines how a network's output channels are converted to labels.

use super::{Decide, Settings};
use crate::{
    error::{Result, ensure},
    image::Classes,
    tiling::{Decision, OutputActivation},
};

/// The decision rule, postprocessing and classes of a model.
#[derive(Clone, Debug)]
pub struct OutputSpec {
    pub channel_count: usize,
    pub decision: Decision,
    pub activation: OutputActivation,
    /// Whether an argmax selects the last of equal channels instead of the first.
    pub last_tie_wins: bool,
    /// The order in which overlapping labels are written, if the recipe specifies it.
    pub paint_order: Option<Vec<u16>>,
    /// The label of each class index that `decision` produces. With `None`, the index is the label.
    pub label_lookup: Option<Vec<u16>>,
    /// Groups of labels. Only the largest connected component of each group's union is kept.
    pub largest_component_groups: Vec<Vec<u16>>,
    /// The name of each label.
    pub class_names: Vec<String>,
    pub scored_classes: Classes,
}

impl OutputSpec {
    /// Whether several channels can be set at one voxel, and no framework defines how to merge them.
    pub fn has_overlapping_channels(&self) -> bool {
        self.decision != Decision::Argmax && self.channel_count > 1 && self.label_lookup.is_none()
    }

    pub(super) fn check_paint_order(&self) -> Result<()> {
        ensure!(
            self.paint_order.is_none() || self.has_overlapping_channels(),
            Invalid,
            "the model has no overlapping channels to paint; remove `paint_order=`"
        );
        check_paint_order(self.paint_order.as_deref(), self.channel_count)
    }
}

/// Checks that `order`, if present, is a permutation of the labels 1 to `channel_count`.
pub fn check_paint_order(order: Option<&[u16]>, channel_count: usize) -> Result<()> {
    let Some(order) = order else { return Ok(()) };
    ensure!(
        order.len() == channel_count
            && (1..=channel_count as u16).all(|label| order.contains(&label)),
        Invalid,
        "`paint_order=` must list each label from 1 to {channel_count} once; got {order:?}"
    );
    Ok(())
}

/// Selects the decision rule and the activation for a network with `channel_count` outputs.
///
/// `probability_range` is `None` if the network outputs logits, and otherwise the output values
/// that correspond to the probabilities 0 and 1. `has_independent_channels` means that each channel
/// is a separate probability, as after a sigmoid.
pub fn resolve_decision(
    settings: &Settings,
    channel_count: usize,
    probability_range: Option<(f32, f32)>,
    has_independent_channels: bool,
) -> Result<(Decision, OutputActivation)> {
    let default = match channel_count == 1 || has_independent_channels {
        true => Decide::Threshold,
        false => Decide::Argmax,
    };
    let decide = settings.decide.unwrap_or(default);
    let activation = match (probability_range, decide) {
        (Some((low, high)), _) => OutputActivation::Range(low, high),
        (None, Decide::Argmax) => OutputActivation::Softmax,
        (None, Decide::Threshold) => OutputActivation::Sigmoid,
    };
    let threshold = settings.threshold.unwrap_or(0.5);
    ensure!(
        threshold > 0.0 && threshold < 1.0,
        Invalid,
        "`threshold=` must be a probability between 0 and 1, exclusive; got {threshold}"
    );
    ensure!(
        channel_count > 1 || decide == Decide::Threshold,
        Invalid,
        "the network has one output channel, so its argmax is always 0; use `decide=\"threshold\"`"
    );
    Ok(match decide {
        Decide::Argmax => (Decision::Argmax, activation),
        Decide::Threshold => (Decision::Threshold(activation.invert(threshold)), activation),
    })
}
