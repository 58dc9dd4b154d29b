//! The metrics and their names.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{ClassCounts, confusion::Ratio};
use crate::error::{Error, Result, error, join_display};

/// A score of one class in one case. Distances are in millimeters, or in pixels for a 2D image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Metric {
    /// The Dice coefficient: twice the intersection, divided by the sum of the two sizes.
    Dice,
    /// The intersection divided by the union.
    Iou,
    /// The fraction of the predicted voxels that are in the ground truth.
    Precision,
    /// The fraction of the ground-truth voxels that are predicted.
    Recall,
    /// The predicted volume in milliliters.
    PredictedMl,
    /// The ground-truth volume in milliliters.
    TruthMl,
    /// The Hausdorff distance between the surfaces.
    Hd,
    /// The larger of the 95th percentiles of the distances from each surface to the other.
    Hd95,
    /// The average symmetric surface distance.
    Assd,
    /// The normalized surface Dice: the fraction of both surfaces within a tolerance of the other.
    Nsd,
}

/// Each metric's canonical name followed by its aliases, in the order of the enum.
const METRIC_NAMES: [(Metric, &[&str]); 10] = [
    (Metric::Dice, &["dice", "dsc"]),
    (Metric::Iou, &["iou", "jaccard", "miou"]),
    (Metric::Precision, &["precision"]),
    (Metric::Recall, &["recall", "sensitivity"]),
    (Metric::PredictedMl, &["predicted_ml", "volume", "volumes"]),
    (Metric::TruthMl, &["truth_ml", "volume", "volumes"]),
    (Metric::Hd, &["hd", "hausdorff"]),
    (Metric::Hd95, &["hd95"]),
    (Metric::Assd, &["assd"]),
    (Metric::Nsd, &["nsd"]),
];

impl Metric {
    /// Returns the name that is used in options and in reports.
    pub fn name(self) -> &'static str {
        METRIC_NAMES[self as usize].1[0]
    }

    /// Parses a comma-separated list of names. `volume` selects both volumes, and `all` selects
    /// every metric.
    pub fn list(text: &str) -> Result<Vec<Metric>> {
        let mut metrics = vec![];
        for name in text.to_lowercase().split(',').map(str::trim) {
            let mut matches = METRIC_NAMES
                .iter()
                .filter(|(_, names)| name == "all" || names.contains(&name))
                .peekable();
            matches.peek().ok_or_else(|| {
                let expected = join_display(METRIC_NAMES.map(|(_, names)| names[0]), ", ");
                error!(
                    Invalid,
                    "'{name}' is not a valid metric; expected {expected}, volume or all"
                )
            })?;
            metrics.extend(matches.map(|(metric, _)| *metric));
        }
        Ok(metrics)
    }

    /// Returns the numerator and denominator of a metric that is a ratio of voxel counts.
    pub(super) fn ratio_terms(self, counts: ClassCounts) -> Option<Ratio> {
        match self {
            Metric::Dice => Some(counts.dice_terms()),
            Metric::Iou => Some(counts.iou_terms()),
            Metric::Precision => Some(Ratio::from_counts(counts.true_positives, counts.predicted)),
            Metric::Recall => Some(Ratio::from_counts(counts.true_positives, counts.ground_truth)),
            _ => None,
        }
    }

    /// Whether the metric is a distance, for which lower is better.
    pub(crate) fn is_distance(self) -> bool {
        matches!(self, Metric::Hd | Metric::Hd95 | Metric::Assd)
    }

    pub(crate) fn is_volume(self) -> bool {
        matches!(self, Metric::PredictedMl | Metric::TruthMl)
    }

    pub(crate) fn needs_surfaces(self) -> bool {
        self.is_distance() || self == Metric::Nsd
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Metric> {
        match Metric::list(text)?[..] {
            [metric] => Ok(metric),
            ref metrics => Err(error!(
                Invalid,
                "'{text}' selects several metrics ({}); choose one",
                join_display(metrics, " and ")
            )),
        }
    }
}
