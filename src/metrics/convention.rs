//! The scoring rules in which segmentation libraries differ.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    ClassCounts, Metric,
    Metric::{Assd, Dice, Hd, Hd95, Iou, Nsd, Precision, Recall},
    surface::SurfaceElement,
};

/// The library whose formulas, handling of empty classes and averaging to reproduce. A metric that
/// the library does not implement follows [`Convention::Slabwise`].
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Convention {
    /// MONAI's formulas, but missed and spurious classes always count in the means
    #[default]
    Slabwise,
    /// MONAI's metrics with their default arguments
    Monai,
    /// DeepMind's surface-distance library
    Deepmind,
    /// nnU-Net's evaluation; also writes its summary.json
    Nnunet,
    /// The evaluation script of the FLARE22 challenge
    Flare,
    /// mmsegmentation's IoUMetric
    Mmseg,
    /// PaddleSeg's evaluation
    Paddle,
}

/// How the scores of all classes are reduced to one overall mean.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reduction {
    /// The mean of the class means that are defined.
    MeanOfDefinedClasses,
    /// The mean of all class means. It is undefined if any of them is.
    MeanOfAllClasses,
    /// The mean of the per-case means.
    MeanOfCases,
    /// The metric of the voxel counts summed over all classes and cases.
    PooledCounts,
}

/// How one metric is averaged.
pub(super) struct Averaging {
    /// Whether a class's counts are summed over the cases before they are divided.
    pub is_pooled: bool,
    pub reduction: Reduction,
    /// The value of a mean over no values.
    pub empty_mean: f64,
}

/// An organ of the FLARE22 challenge.
#[derive(Clone, Copy)]
pub(super) struct FlareOrgan {
    pub name: &'static str,
    pub tolerance_mm: f64,
    /// Whether the organ is scored only on the slices in which the ground truth labels it.
    pub labeled_slices_only: bool,
}

/// FLARE22's organs, starting at label 1.
pub(super) const FLARE_ORGANS: [FlareOrgan; 13] = [
    FlareOrgan { name: "liver", tolerance_mm: 5.0, labeled_slices_only: false },
    FlareOrgan { name: "right kidney", tolerance_mm: 3.0, labeled_slices_only: false },
    FlareOrgan { name: "spleen", tolerance_mm: 3.0, labeled_slices_only: false },
    FlareOrgan { name: "pancreas", tolerance_mm: 5.0, labeled_slices_only: false },
    FlareOrgan { name: "aorta", tolerance_mm: 2.0, labeled_slices_only: true },
    FlareOrgan { name: "inferior vena cava", tolerance_mm: 2.0, labeled_slices_only: true },
    FlareOrgan { name: "right adrenal gland", tolerance_mm: 2.0, labeled_slices_only: false },
    FlareOrgan { name: "left adrenal gland", tolerance_mm: 2.0, labeled_slices_only: false },
    FlareOrgan { name: "gallbladder", tolerance_mm: 2.0, labeled_slices_only: false },
    FlareOrgan { name: "oesophagus", tolerance_mm: 3.0, labeled_slices_only: true },
    FlareOrgan { name: "stomach", tolerance_mm: 5.0, labeled_slices_only: false },
    FlareOrgan { name: "duodenum", tolerance_mm: 7.0, labeled_slices_only: false },
    FlareOrgan { name: "left kidney", tolerance_mm: 3.0, labeled_slices_only: false },
];

impl Convention {
    /// Returns this convention if its library implements `metric`, and the default one otherwise.
    fn resolve_for_metric(self, metric: Metric) -> Convention {
        let implemented_metrics: &[Metric] = match self {
            Convention::Monai => &[Dice, Iou, Precision, Recall, Hd, Hd95, Assd, Nsd],
            Convention::Deepmind => &[Dice, Hd, Hd95, Assd, Nsd],
            Convention::Slabwise | Convention::Nnunet => &[Dice, Iou],
            Convention::Flare => &[Dice, Nsd],
            Convention::Mmseg | Convention::Paddle => &[Dice, Iou, Precision, Recall],
        };
        if implemented_metrics.contains(&metric) { self } else { Convention::Slabwise }
    }

    pub(super) fn default_metrics(self) -> Vec<Metric> {
        match self {
            Convention::Deepmind => vec![Dice, Hd95, Nsd],
            Convention::Flare => vec![Dice, Nsd],
            Convention::Mmseg | Convention::Paddle => vec![Dice, Iou, Precision, Recall],
            _ => vec![Dice, Iou],
        }
    }

    pub(super) fn surface_element(self) -> SurfaceElement {
        match self {
            Convention::Deepmind | Convention::Flare => SurfaceElement::Corner,
            _ => SurfaceElement::Voxel,
        }
    }

    /// Whether this is a 2D convention, which ignores label 255 and pools counts over the cases.
    pub(crate) fn is_pooled(self) -> bool {
        matches!(self, Convention::Mmseg | Convention::Paddle)
    }

    pub(crate) fn scores_background(self, metric: Metric) -> bool {
        let convention = self.resolve_for_metric(metric);
        (convention == Convention::Monai || convention.is_pooled()) && !metric.needs_surfaces()
    }

    /// Whether an infinite distance is replaced by the image diagonal in the means.
    pub(crate) fn clamps_infinite_distance(self, metric: Metric) -> bool {
        self.resolve_for_metric(metric) == Convention::Slabwise
    }

    /// Applies the convention's rules for empty classes and rounding to the formula's `value`.
    /// `counts` are those of the whole case. NaN means undefined.
    pub(super) fn adjust_score(self, metric: Metric, counts: ClassCounts, value: f64) -> f64 {
        match (self.resolve_for_metric(metric), metric) {
            (Convention::Monai, Dice | Iou) if counts.ground_truth == 0 => f64::NAN,
            (Convention::Deepmind, Hd | Hd95) if counts.is_absent() => f64::INFINITY,
            (Convention::Flare, _) if counts.is_absent() => 1.0,
            (Convention::Flare, _) => (value * 1e4).round_ties_even() / 1e4,
            (Convention::Paddle, _) if value.is_nan() => 0.0,
            _ => value,
        }
    }

    pub(super) fn averaging(self, metric: Metric) -> Averaging {
        let convention = self.resolve_for_metric(metric);
        let (is_pooled, reduction, empty_mean) = match (convention, metric) {
            (Convention::Monai, Precision | Recall) => (true, Reduction::PooledCounts, f64::NAN),
            (Convention::Monai, _) => (false, Reduction::MeanOfCases, 0.0),
            (Convention::Nnunet, _) => (false, Reduction::MeanOfAllClasses, f64::NAN),
            (Convention::Mmseg, _) => (true, Reduction::MeanOfDefinedClasses, f64::NAN),
            (Convention::Paddle, _) => (true, Reduction::MeanOfDefinedClasses, 0.0),
            _ => (false, Reduction::MeanOfDefinedClasses, f64::NAN),
        };
        Averaging { is_pooled, reduction, empty_mean }
    }
}

impl fmt::Display for Convention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
