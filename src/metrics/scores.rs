//! `Scores`, the collection of per-case scores.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use super::{CaseGeometry, CaseScores, ClassCounts, Convention, Metric, Scorer, Scoring};
use crate::{
    error::{Result, ensure, error},
    geometry::AxisOrder,
    image::{Class, Classes, LabelMap},
    model::ModelDescription,
};

/// The scores of any number of cases. Its `Display` output is the table that the commands print.
///
/// ```
/// use ndarray::Array3;
/// use slabwise::{Classes, LabelMap, Metric, Scores, Scoring};
///
/// let mut scoring = Scoring::default();
/// scoring.metrics = Some(vec![Metric::Dice, Metric::Hd]);
/// let mut scores = Scores::new(Classes::named(&["background", "nodule"])?, &scoring)?;
///
/// let label_slice = |slice| LabelMap::U8(Array3::from_shape_fn((4, 1, 1), |(z, ..)| u8::from(z == slice)));
/// scores.add("first", &label_slice(1), &label_slice(2), &[5.0, 1.0, 1.0])?;
/// assert_eq!(scores.mean(Metric::Hd), Some(5.0));
/// # Ok::<(), slabwise::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scores {
    pub(crate) scorer: Scorer,
    pub(crate) cases: Vec<CaseScores>,
    /// The error message of each case that could not be scored.
    pub(crate) unscored_errors: Vec<String>,
    /// The model that made the predictions, if it is known.
    pub(crate) model: Option<ModelDescription>,
}

/// The number of cases in which a class occurs.
#[derive(Clone, Copy)]
pub(crate) struct ClassPresence {
    /// Cases that contain the class in the prediction or in the ground truth.
    pub present: usize,
    /// Cases that contain it only in the ground truth.
    pub missed: usize,
    /// Cases that contain it only in the prediction.
    pub spurious: usize,
}

pub(super) fn nan_to_none(value: f64) -> Option<f64> {
    (!value.is_nan()).then_some(value)
}

impl Scores {
    /// Creates an empty collection that scores `classes` with the given options.
    pub fn new(classes: Classes, scoring: &Scoring) -> Result<Scores> {
        Ok(Scores {
            scorer: Scorer::new(classes, scoring)?,
            cases: vec![],
            unscored_errors: vec![],
            model: None,
        })
    }

    /// Scores a case and adds it. `spacing` is the voxel size along each axis, slowest first: three
    /// values for a volume, or two for a 2D image, whose label maps have depth 1.
    /// [`Image::spacing`](crate::Image::spacing) returns a file's spacing in this form.
    pub fn add(
        &mut self,
        name: &str,
        predicted: &LabelMap,
        ground_truth: &LabelMap,
        spacing: &[f64],
    ) -> Result<()> {
        let is_2d = spacing.len() == 2 && ground_truth.size()[0] == 1;
        let geometry = CaseGeometry::new(Some(spacing), is_2d, AxisOrder::IDENTITY)?;
        let case = self.scorer.score_label_maps(
            &mut [predicted, ground_truth].map(Cow::Borrowed),
            geometry,
            "ground truth".as_ref(),
        )?;
        self.cases.push(CaseScores { name: name.into(), ..case });
        Ok(())
    }

    /// Adds the cases of `other`, which must have been scored with the same options, for example by
    /// another process. A case with the same name and ground truth as an existing one is skipped,
    /// because a distributed sampler repeats cases to give every rank the same number.
    pub fn extend(&mut self, other: Scores) -> Result<()> {
        let has_no_declared_classes =
            [&*self, &other].iter().all(|scores| scores.scorer.classes == Classes::default());
        let list_classes = |scores: &Scores| {
            let classes = scores.classes_by_id().into_values();
            classes.map(|class| (class.name, class.labels)).collect::<Vec<_>>()
        };
        let get_tolerance_pair = |class: u16| {
            let tolerance = self.scorer.tolerances.get_tolerance(class).ok();
            tolerance.zip(other.scorer.tolerances.get_tolerance(class).ok())
        };
        let comparisons = [
            ("convention", self.convention() == other.convention()),
            ("metrics", self.metrics() == other.metrics()),
            ("ignored or mapped labels", self.scorer.label_mapping == other.scorer.label_mapping),
            ("classes", has_no_declared_classes || list_classes(self) == list_classes(&other)),
            (
                "NSD tolerances",
                other.class_ids().into_iter().filter_map(get_tolerance_pair).all(|(a, b)| a == b),
            ),
        ];
        for (setting, is_equal) in comparisons {
            ensure!(
                is_equal,
                Invalid,
                "the scores differ in their {setting} and cannot be merged; score both sets of \
                 cases with the same classes, convention, metrics and settings"
            );
        }
        let mut identities: HashSet<_> =
            self.cases.iter().filter_map(CaseScores::get_identity).collect();
        let is_new = |case: &CaseScores| {
            case.get_identity().is_none_or(|identity| identities.insert(identity))
        };
        self.cases.extend(other.cases.into_iter().filter(is_new));
        self.unscored_errors.extend(other.unscored_errors);
        Ok(())
    }

    /// Returns the convention that the scores follow.
    pub fn convention(&self) -> Convention {
        self.scorer.convention
    }

    /// Returns the metrics that are computed.
    pub fn metrics(&self) -> &[Metric] {
        &self.scorer.metrics
    }

    /// Returns the names of the cases, in order.
    pub fn cases(&self) -> impl ExactSizeIterator<Item = &str> {
        self.cases.iter().map(|case| case.name.as_str())
    }

    /// Returns the scored classes. The background comes first if the convention scores it.
    pub fn classes(&self) -> Vec<Class> {
        self.classes_by_id().into_values().skip(self.first_scored_index()).collect()
    }

    /// Returns the value of `metric` for each case and each of [`classes`](Scores::classes), or an
    /// empty list if the metric was not computed. An undefined score is `None`.
    pub fn values(&self, metric: Metric) -> Vec<Vec<Option<f64>>> {
        let Some(metric_index) = self.find_metric_index(metric) else { return vec![] };
        let class_ids = self.class_ids();
        let scored_ids = class_ids.iter().skip(self.first_scored_index());
        let get_case_values = |case: &CaseScores| {
            scored_ids.clone().map(|&class| nan_to_none(case.value(class, metric_index))).collect()
        };
        self.cases.iter().map(get_case_values).collect()
    }

    pub(super) fn find_metric_index(&self, metric: Metric) -> Option<usize> {
        self.metrics().iter().position(|candidate| *candidate == metric)
    }

    /// Returns 0 if any metric scores the background, and 1 otherwise.
    pub(crate) fn first_scored_index(&self) -> usize {
        usize::from(
            !self.metrics().iter().any(|&metric| self.convention().scores_background(metric)),
        )
    }

    /// Whether reports show the [pooled](Scores::pooled) metrics, which are customary for 2D
    /// images.
    pub(crate) fn reports_pooled_metrics(&self) -> bool {
        self.convention().is_pooled() || self.cases.iter().all(|case| case.is_2d)
    }

    pub(crate) fn count_presence(&self, class: u16) -> ClassPresence {
        let count_cases = |predicate: fn(ClassCounts) -> bool| {
            self.cases.iter().filter(|case| predicate(case.counts(class))).count()
        };
        ClassPresence {
            present: count_cases(|counts| !counts.is_absent()),
            missed: count_cases(ClassCounts::is_missed),
            spurious: count_cases(ClassCounts::is_spurious),
        }
    }

    /// Returns `None` for the background, and if NSD is not computed.
    pub(crate) fn get_nsd_tolerance(&self, class: u16) -> Option<f64> {
        self.scorer.tolerances.get_tolerance(class).ok().filter(|_| class > 0)
    }

    /// Returns the keys of [`Scores::classes_by_id`], in ascending order.
    pub(crate) fn class_ids(&self) -> Vec<u16> {
        self.classes_by_id().into_keys().collect()
    }

    /// Returns every declared or observed class, including the background. A class ID is its
    /// label or, if regions are scored, the region's index from 1.
    pub(crate) fn classes_by_id(&self) -> BTreeMap<u16, Class> {
        let mut classes = self.scorer.classes.declared_classes();
        let mut observed_labels: Vec<u16> =
            self.cases.iter().flat_map(|case| case.by_class.keys().copied()).collect();
        if self.convention() == Convention::Paddle && classes.len() == 1 {
            observed_labels = (0..=observed_labels.into_iter().max().unwrap_or(0)).collect();
        }
        for label in observed_labels {
            classes.entry(label).or_insert_with(|| Class::from_label(label, None));
        }
        classes
    }

    /// If no classes are declared, rejects a label 255 that occurs only in the ground truth or only
    /// in the predictions. It is more likely a void label, or another tool's foreground value, than
    /// a class that is missed or spurious in every case.
    pub(crate) fn check_ambiguous_void_label(&self) -> Result<()> {
        let Scorer { classes, label_mapping, .. } = &self.scorer;
        let mut mapped_labels =
            label_mapping.ground_truth.values().chain(label_mapping.predicted.values());
        let is_explicit = mapped_labels.any(|&label| label == 255);
        let is_in_predictions = self.cases.iter().any(|case| case.counts(255).predicted > 0);
        let is_in_ground_truth = self.cases.iter().any(|case| case.counts(255).ground_truth > 0);
        match (is_in_predictions, is_in_ground_truth) {
            _ if is_explicit || classes.declared_classes().len() > 1 => Ok(()),
            (false, true) => Err(error!(
                Invalid,
                "the ground truth contains the label 255, but no prediction does; pass \
                 `map=\"255=1\"` if it is class 1, `ignore=255` to exclude those voxels, or \
                 `map=\"255=255\"` if it is a class that was missed"
            )),
            (true, false) => Err(error!(
                Invalid,
                "the predictions contain the label 255, but no ground truth does; pass \
                 `map_predicted=\"255=1\"` if it is class 1, or `map_predicted=\"255=255\"` if it \
                 is a separate class"
            )),
            _ => Ok(()),
        }
    }
}
