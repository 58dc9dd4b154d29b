//! Maps the values stored in a prediction and its ground truth to the labels that are scored.

use std::{borrow::Cow, collections::BTreeMap};

use ndarray::Zip;

use super::{Confusion, Scoring};
use crate::{
    error::{Result, ensure, error},
    image::{Classes, LabelMap, with_labels},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LabelMapping {
    /// The ground-truth values whose voxels are excluded from scoring.
    pub ignored: Vec<u16>,
    /// The label of each remapped predicted value.
    pub predicted: BTreeMap<u16, u16>,
    /// The label of each remapped ground-truth value.
    pub ground_truth: BTreeMap<u16, u16>,
    /// The value of nodata voxels in the prediction of the current case.
    pub predicted_nodata: Option<u16>,
}

impl LabelMapping {
    pub(super) fn new(scoring: &Scoring, classes: &Classes) -> Result<LabelMapping> {
        let [predicted, mut ground_truth] = [&scoring.map_predicted, &scoring.map]
            .map(|pairs| pairs.iter().copied().collect::<BTreeMap<_, _>>());
        let ignores_255 = scoring.convention.is_pooled() && !classes.labels.contains_key(&255);
        let default_ignored = classes.ignored.iter().copied().chain(ignores_255.then_some(255));
        let mut ignored: Vec<u16> =
            default_ignored.filter(|label| !ground_truth.contains_key(label)).collect();
        ignored.extend(&scoring.ignore);
        let is_void_label = |label: &u16| ignored.contains(label) && !classes.is_declared(*label);
        for (option, map) in [("map", &scoring.map), ("map_predicted", &scoring.map_predicted)] {
            for (from, to) in map {
                ensure!(
                    classes.allows_label(*to) || is_void_label(to),
                    Invalid,
                    "`{option}=\"{from}={to}\"` maps to the label {to}, which is not a class; {}",
                    classes.describe_labels()
                );
                ensure!(
                    map.iter().all(|other| other.0 != *from || other.1 == *to),
                    Invalid,
                    "`{option}=` maps the label {from} to two different labels; remove one mapping"
                );
            }
        }
        // A ground-truth value that maps to an ignored label is ignored too.
        let void_values: Vec<u16> =
            ground_truth.extract_if(.., |_, to| is_void_label(to)).map(|(from, _)| from).collect();
        ignored.extend(void_values);
        ignored.sort_unstable();
        ignored.dedup();
        Ok(LabelMapping { ignored, predicted, ground_truth, predicted_nodata: None })
    }

    /// Maps a (predicted, ground truth) pair of values to labels, or to `None` if it is ignored.
    fn map_pair(&self, (predicted, ground_truth): (u16, u16)) -> Option<(u16, u16)> {
        let look_up = |map: &BTreeMap<u16, u16>, value| map.get(&value).copied().unwrap_or(value);
        (!self.ignored.contains(&ground_truth) && self.predicted_nodata != Some(predicted)).then(
            || (look_up(&self.predicted, predicted), look_up(&self.ground_truth, ground_truth)),
        )
    }

    /// Rejects a ground-truth value that is neither a class nor ignored, since it could be either.
    pub(super) fn check_ground_truth(&self, values: &Confusion, classes: &Classes) -> Result<()> {
        let labels = values.0.keys().filter_map(|pair| Some(self.map_pair(*pair)?.1));
        labels.filter(|label| !classes.allows_label(*label)).max().map_or(Ok(()), |label| {
            Err(error!(
                Invalid,
                "the label map contains the label {label}, but {}; pass `map=\"{label}=1\"` if it \
                 is class 1, or `ignore={label}` to exclude those voxels",
                classes.describe_labels()
            ))
        })
    }

    /// Converts the confusion matrix of the stored `values` to that of the scored labels.
    pub(super) fn map_confusion(&self, values: &Confusion, classes: &Classes) -> Result<Confusion> {
        let mut labels = Confusion::default();
        for (pair, count) in
            values.0.iter().filter_map(|(pair, count)| Some((self.map_pair(*pair)?, count)))
        {
            ensure!(
                classes.allows_label(pair.0) || self.ignored.contains(&pair.0),
                Invalid,
                "the prediction contains the label {0}, but {1}; map it to a class, as in \
                 `map_predicted=\"{0}=1\"`",
                pair.0,
                classes.describe_labels()
            );
            *labels.0.entry(pair).or_default() += count;
        }
        Ok(labels)
    }

    /// Replaces the values in both maps by their labels, and sets ignored voxels to background in
    /// both. `values` is the confusion matrix of the maps.
    pub(super) fn apply(
        &self,
        values: &Confusion,
        [predicted, ground_truth]: &mut [Cow<LabelMap>; 2],
    ) {
        if values.0.keys().all(|&pair| self.map_pair(pair) == Some(pair)) {
            return;
        }
        let max_value = values.0.keys().map(|&(a, b)| a.max(b)).max().unwrap_or(0);
        let map_ground_truth = |value| {
            (!self.ignored.contains(&value))
                .then(|| *self.ground_truth.get(&value).unwrap_or(&value))
        };
        let ground_truth_lookup: Vec<_> = (0..=max_value).map(map_ground_truth).collect();
        let predicted_lookup: Vec<_> =
            (0..=max_value).map(|value| *self.predicted.get(&value).unwrap_or(&value)).collect();
        for (map, mapping) in
            [(&mut *predicted, &self.predicted), (&mut *ground_truth, &self.ground_truth)]
        {
            if matches!(**map, LabelMap::U8(_)) && mapping.values().any(|&label| label > 255) {
                *map = Cow::Owned(LabelMap::U16(map.to_u16()));
            }
        }
        with_labels!(predicted.to_mut(), predicted => with_labels!(ground_truth.to_mut(), ground_truth => {
            Zip::from(predicted).and(ground_truth).par_for_each(|predicted, ground_truth| {
                let predicted_label = predicted_lookup[usize::from(*predicted)];
                let has_data = self.predicted_nodata.map(usize::from) != Some(usize::from(*predicted));
                let labels = ground_truth_lookup[usize::from(*ground_truth)].filter(|_| has_data).map_or((0, 0), |label| (predicted_label, label));
                (*predicted, *ground_truth) = (labels.0 as _, labels.1 as _);
            });
        }));
    }
}
