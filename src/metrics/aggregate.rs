//! Aggregates per-case scores into means, confidence intervals and pooled metrics.

use rayon::prelude::*;

use super::{
    CaseScores, ClassCounts, Convention, Metric, Scores,
    confusion::Ratio,
    convention::{Averaging, Reduction},
    scores::nan_to_none,
};

const BOOTSTRAP_RESAMPLE_COUNT: u64 = 2000;

/// A mean and its 95% bootstrap confidence interval.
#[derive(Clone, Copy, Debug)]
pub struct MeanWithInterval {
    pub mean: f64,
    pub interval: [f64; 2],
}

/// Each case's contribution to the means of one metric. Under every convention, a mean is a sum of
/// numerators over the cases divided by a sum of denominators.
///
/// Its lists of terms and of means have one entry per class, background first, followed by two
/// overall entries: one for all scored classes, and one for the foreground classes.
pub struct RatioSums {
    averaging: Averaging,
    /// Whether each class is included in the means.
    is_class_scored: Vec<bool>,
    /// The terms of each case.
    case_terms: Vec<Vec<Ratio>>,
    has_overall_mean: bool,
}

/// Metrics computed from the pooled voxel counts of all cases, as is usual for 2D images.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Pooled {
    /// The mean IoU over the classes. A class that is absent from every case is excluded, except
    /// under [`Convention::Paddle`], where it counts as 0.
    pub miou: f64,
    /// The fraction of pixels that are labeled correctly.
    pub accuracy: f64,
    /// Cohen's kappa. It is NaN if only one label occurs.
    pub kappa: f64,
}

/// Returns the sum of the `values` that are not NaN, over their count.
fn sum_defined(values: impl Iterator<Item = f64>) -> Ratio {
    values.filter(|value| !value.is_nan()).fold(Ratio::default(), |sum, value| Ratio {
        numerator: sum.numerator + value,
        denominator: sum.denominator + 1.0,
    })
}

/// Returns the contribution of `value` to a mean: `value` over 1, or 0 over 0 if it is NaN.
fn to_mean_terms(value: f64) -> Ratio {
    sum_defined([value].into_iter())
}

impl Scores {
    /// Returns the mean of `metric` over the cases and classes, averaged as the convention
    /// specifies. Returns `None` if the mean is undefined or the metric was not computed.
    pub fn mean(&self, metric: Metric) -> Option<f64> {
        self.compute_means(metric).and_then(|means| nan_to_none(means[means.len() - 2]))
    }

    /// Returns the mean of `metric` for each of [`classes`](Scores::classes), or an empty list if
    /// the metric was not computed.
    pub fn class_means(&self, metric: Metric) -> Vec<Option<f64>> {
        self.compute_means(metric).map_or_default(|means| {
            let class_means = &means[self.first_scored_index()..means.len() - 2];
            class_means.iter().copied().map(nan_to_none).collect()
        })
    }

    /// Returns the metrics of the pooled voxels of all cases, with the background as an ordinary
    /// class. Returns `None` if no voxel was scored, or if regions are scored, since they overlap.
    pub fn pooled(&self) -> Option<Pooled> {
        let sum_over_cases = |class: u16| {
            let mut total = ClassCounts::default();
            self.cases.iter().for_each(|case| total += case.counts(class));
            total
        };
        let class_counts: Vec<_> = self.class_ids().into_iter().map(sum_over_cases).collect();
        let sum_over_classes =
            |term: fn(&ClassCounts) -> f64| class_counts.iter().map(term).sum::<f64>();
        let voxel_count = sum_over_classes(|counts| counts.ground_truth as f64);
        let accuracy = sum_over_classes(|counts| counts.true_positives as f64) / voxel_count;
        let chance_agreement =
            sum_over_classes(|counts| counts.predicted as f64 * counts.ground_truth as f64)
                / (voxel_count * voxel_count);
        let includes_absent_classes = self.scorer.convention == Convention::Paddle;
        let ious = class_counts.iter().map(|counts| {
            if includes_absent_classes && counts.is_absent() {
                0.0
            } else {
                counts.iou_terms().value()
            }
        });
        let miou = sum_defined(ious).value();
        let kappa = (accuracy - chance_agreement) / (1.0 - chance_agreement);
        let is_defined = self.scorer.classes.regions.is_empty() && voxel_count > 0.0;
        is_defined.then_some(Pooled { miou, accuracy, kappa })
    }

    /// Returns the score as it enters the means. Under the default rules, an infinite distance is
    /// replaced by the image diagonal.
    fn clamped_value(&self, case: &CaseScores, class: u16, metric_index: usize) -> f64 {
        let value = case.value(class, metric_index);
        let is_clamped = value.is_infinite()
            && self.convention().clamps_infinite_distance(self.metrics()[metric_index]);
        if is_clamped { case.diagonal } else { value }
    }

    /// Returns the mean of one metric over the given classes of `case`.
    pub(crate) fn compute_case_mean(
        &self,
        case: &CaseScores,
        class_ids: &[u16],
        metric_index: usize,
    ) -> f64 {
        sum_defined(class_ids.iter().map(|&class| self.clamped_value(case, class, metric_index)))
            .value()
    }

    /// Collects the terms of one metric's means. `class_ids` must start with the background.
    pub(crate) fn compute_ratio_sums(&self, class_ids: &[u16], metric_index: usize) -> RatioSums {
        let metric = self.scorer.metrics[metric_index];
        let convention = self.scorer.convention;
        let averaging = convention.averaging(metric);
        let is_class_scored = class_ids
            .iter()
            .map(|&class| class > 0 || convention.scores_background(metric))
            .collect();
        let compute_case_terms = |case: &CaseScores| {
            let class_term = |&class: &u16| {
                let pooled = metric.ratio_terms(case.counts(class)).filter(|_| averaging.is_pooled);
                pooled
                    .unwrap_or_else(|| to_mean_terms(self.clamped_value(case, class, metric_index)))
            };
            let overall_term = |first_class: usize| {
                to_mean_terms(self.compute_case_mean(case, &class_ids[first_class..], metric_index))
            };
            class_ids.iter().map(class_term).chain([overall_term(0), overall_term(1)]).collect()
        };
        let case_terms = self.cases.iter().map(compute_case_terms).collect();
        RatioSums { averaging, is_class_scored, case_terms, has_overall_mean: !metric.is_volume() }
    }

    fn compute_means(&self, metric: Metric) -> Option<Vec<f64>> {
        let metric_index = self.find_metric_index(metric)?;
        Some(self.compute_ratio_sums(&self.class_ids(), metric_index).compute_means())
    }
}

impl RatioSums {
    /// Returns the means when each case is repeated `case_weights` times. NaN means undefined.
    fn compute_weighted_means(&self, case_weights: &[u32]) -> Vec<f64> {
        let Averaging { reduction, empty_mean, .. } = self.averaging;
        let class_count = self.is_class_scored.len();
        let mut sums = vec![Ratio::default(); class_count + 2];
        let weighted_cases = self.case_terms.iter().zip(case_weights);
        for (terms, &weight) in weighted_cases.filter(|(_, weight)| **weight > 0) {
            for (sum, term) in sums.iter_mut().zip(terms) {
                sum.numerator += f64::from(weight) * term.numerator;
                sum.denominator += f64::from(weight) * term.denominator;
            }
        }
        let divide = |sum: Ratio| if sum.denominator > 0.0 { sum.value() } else { empty_mean };
        let class_mean =
            |(sum, is_scored): (&Ratio, &bool)| if *is_scored { divide(*sum) } else { f64::NAN };
        let mut means: Vec<f64> = sums.iter().zip(&self.is_class_scored).map(class_mean).collect();
        for first_class in [0, 1] {
            let is_first_scored = self.is_class_scored[first_class.min(class_count - 1)];
            let classes = if is_first_scored { first_class } else { 1 }..class_count;
            let class_means = means[classes.clone()].iter().copied();
            means.push(match reduction {
                _ if !self.has_overall_mean => f64::NAN,
                Reduction::MeanOfDefinedClasses => sum_defined(class_means).value(),
                Reduction::MeanOfAllClasses => class_means.sum::<f64>() / classes.len() as f64,
                Reduction::MeanOfCases => divide(sums[class_count + first_class]),
                Reduction::PooledCounts => divide(Ratio {
                    numerator: sums[classes.clone()].iter().map(|sum| sum.numerator).sum(),
                    denominator: sums[classes].iter().map(|sum| sum.denominator).sum(),
                }),
            });
        }
        means
    }

    /// Returns the mean of each class, then of all scored classes, then of the foreground classes.
    pub fn compute_means(&self) -> Vec<f64> {
        self.compute_weighted_means(&vec![1; self.case_terms.len()])
    }

    /// Returns the means with percentile bootstrap intervals. The seeds are fixed, so the intervals
    /// are reproducible. A mean to which fewer than two cases contribute has a NaN interval.
    pub fn bootstrap_means(&self) -> Vec<MeanWithInterval> {
        let case_count = self.case_terms.len();
        let resample = |seed: u64| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut case_weights = vec![0; case_count];
            (0..case_count).for_each(|_| case_weights[rng.u64(..case_count as u64) as usize] += 1);
            self.compute_weighted_means(&case_weights)
        };
        let resample_count = if case_count > 1 { BOOTSTRAP_RESAMPLE_COUNT } else { 0 };
        let resamples: Vec<Vec<f64>> = (0..resample_count).into_par_iter().map(resample).collect();
        let add_interval = |(index, mean): (usize, f64)| {
            let mut samples: Vec<f64> =
                resamples.iter().map(|means| means[index]).filter(|mean| !mean.is_nan()).collect();
            samples.sort_by(f64::total_cmp);
            let contributing_cases =
                self.case_terms.iter().filter(|terms| terms[index].denominator > 0.0).count();
            let quantile = |fraction: f64| {
                let sample = samples.get((fraction * samples.len() as f64) as usize);
                sample.filter(|_| contributing_cases > 1).copied().unwrap_or(f64::NAN)
            };
            MeanWithInterval { mean, interval: [0.025, 0.975].map(quantile) }
        };
        self.compute_means().into_iter().enumerate().map(add_interval).collect()
    }
}
