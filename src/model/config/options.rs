//! Defines the enums that recipe keys take as values.

use std::str::FromStr;

use serde::Deserialize;

use crate::error::{Error, Result, ensure, error};

/// The rule that converts logits to labels.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Decide {
    /// Select the channel with the largest value
    Argmax,
    /// Assign label c+1 where the probability of channel c exceeds the threshold
    Threshold,
}

/// The voxels from which z-score normalization computes an image's mean and standard deviation.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Standardise {
    /// Use all voxels
    All,
    /// Use the nonzero voxels, and leave zeros unchanged
    Nonzero,
}

/// The data that is resampled to the grid of the input file.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Resample {
    /// The network output, with linear interpolation
    #[default]
    Logits,
    /// The softmax or sigmoid of the network output, with linear interpolation
    Probabilities,
    /// The labels, with nearest-neighbor interpolation
    Labels,
}

/// A preprocessing transform, named after the recipe key that configures it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// `orientation`
    Orientation,
    /// `spacing` or `scale`
    #[serde(alias = "scale")]
    #[strum(serialize = "spacing", serialize = "scale")]
    Spacing,
    /// `clip`
    Clip,
    /// `mean` and `std`
    #[serde(alias = "std")]
    #[strum(serialize = "mean", serialize = "std")]
    Mean,
    /// `standardise`
    Standardise,
    /// `rescale`
    Rescale,
    /// `crop`
    Crop,
}

/// The labels for which only the largest connected component is kept.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Largest {
    /// Treats all foreground labels as one mask.
    All,
    /// Filters each label separately.
    Each,
    /// Filters the union of each group of labels, in order.
    Of(Vec<Vec<u16>>),
}

impl Largest {
    /// Returns the groups of labels to filter. `label_count` includes the background.
    pub(crate) fn resolve_groups(&self, label_count: usize) -> Result<Vec<Vec<u16>>> {
        let foreground = (1..label_count).map(|label| label as u16);
        let groups = match self {
            Largest::All => vec![foreground.collect()],
            Largest::Each => foreground.map(|label| vec![label]).collect(),
            Largest::Of(groups) => groups.clone(),
        };
        ensure!(
            groups.iter().flatten().all(|&label| (1..label_count).contains(&label.into())),
            Invalid,
            "`largest=` takes labels from 1 to {}; got {groups:?}",
            label_count - 1
        );
        Ok(groups)
    }
}

impl FromStr for Largest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Largest> {
        let parse_group =
            |group: &str| group.split('+').map(|label| label.trim().parse()).collect();
        match text.trim().to_lowercase().as_str() {
            "all" => Ok(Largest::All),
            "each" => Ok(Largest::Each),
            "none" => Ok(Largest::Of(vec![])),
            list => (list.split(',').map(parse_group).collect::<Result<_, _>>().map(Largest::Of))
                .map_err(|_| {
                    error!(Invalid, "'{text}' is not a valid label selection: expected all, each, none, or labels and unions as in 1,2+3")
                }),
        }
    }
}

impl TryFrom<String> for Largest {
    type Error = Error;

    fn try_from(text: String) -> Result<Largest> {
        text.parse()
    }
}
