//! The confusion matrix, from which all overlap metrics are computed.

use std::{
    collections::{BTreeMap, HashMap},
    ops::AddAssign,
};

use ndarray::ArrayView3;
use rayon::prelude::*;

use crate::{
    error::{Result, ensure},
    image::{LabelMap, with_labels},
};

/// A fraction whose terms are kept separate, so that they can be summed over cases.
#[derive(Clone, Copy, Default)]
pub struct Ratio {
    pub numerator: f64,
    pub denominator: f64,
}

impl Ratio {
    pub fn from_counts(numerator: u64, denominator: u64) -> Ratio {
        Ratio { numerator: numerator as f64, denominator: denominator as f64 }
    }

    /// Returns the quotient, which is NaN for 0 over 0.
    pub fn value(self) -> f64 {
        self.numerator / self.denominator
    }
}

/// The voxel counts of one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassCounts {
    pub true_positives: u64,
    pub predicted: u64,
    pub ground_truth: u64,
}

impl AddAssign for ClassCounts {
    fn add_assign(&mut self, other: ClassCounts) {
        self.true_positives += other.true_positives;
        self.predicted += other.predicted;
        self.ground_truth += other.ground_truth;
    }
}

impl ClassCounts {
    pub fn is_absent(self) -> bool {
        self.predicted + self.ground_truth == 0
    }

    pub fn is_missed(self) -> bool {
        self.predicted == 0 && self.ground_truth > 0
    }

    pub fn is_spurious(self) -> bool {
        self.predicted > 0 && self.ground_truth == 0
    }

    pub fn dice_terms(self) -> Ratio {
        Ratio::from_counts(2 * self.true_positives, self.predicted + self.ground_truth)
    }

    pub fn iou_terms(self) -> Ratio {
        let union = self.predicted + self.ground_truth - self.true_positives;
        Ratio::from_counts(self.true_positives, union)
    }
}

/// A confusion matrix: the number of voxels with each pair of predicted and ground-truth labels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Confusion(
    /// The counts by (predicted, ground truth) label. Pairs that never occur are omitted.
    pub(super) BTreeMap<(u16, u16), u64>,
);

pub(super) fn check_sizes(predicted: &LabelMap, ground_truth: &LabelMap) -> Result<()> {
    ensure!(
        predicted.size() == ground_truth.size(),
        Invalid,
        "the label maps differ in size: the prediction is {:?} and the ground truth is {:?}",
        predicted.size(),
        ground_truth.size()
    );
    Ok(())
}

impl Confusion {
    /// Compares two label maps of the same size. Every label must be less than `class_count`.
    pub fn count(
        predicted: &LabelMap,
        ground_truth: &LabelMap,
        class_count: usize,
    ) -> Result<Confusion> {
        check_sizes(predicted, ground_truth)?;
        let confusion =
            Confusion::count_contiguous(&predicted.to_contiguous(), &ground_truth.to_contiguous());
        if let Some(max_label) = confusion.0.keys().map(|&(a, b)| a.max(b)).max() {
            ensure!(
                usize::from(max_label) < class_count,
                Invalid,
                "the label {max_label} is not below the number of classes, {class_count}"
            );
        }
        Ok(confusion)
    }

    /// Both maps must have the same size and the same contiguous memory layout.
    pub(super) fn count_contiguous(predicted: &LabelMap, ground_truth: &LabelMap) -> Confusion {
        with_labels!(predicted, p => with_labels!(ground_truth, t => count_label_pairs(p.view(), t.view())))
    }

    /// Returns the counts of each class that occurs, given the classes that contain each label.
    pub(super) fn count_by_class(
        &self,
        classes_of_label: impl Fn(u16) -> Vec<u16>,
    ) -> BTreeMap<u16, ClassCounts> {
        let mut counts = BTreeMap::<u16, ClassCounts>::new();
        for (&(predicted, ground_truth), &count) in &self.0 {
            let (predicted, ground_truth) =
                (classes_of_label(predicted), classes_of_label(ground_truth));
            for class in &predicted {
                let true_positives = if ground_truth.contains(class) { count } else { 0 };
                *counts.entry(*class).or_default() +=
                    ClassCounts { true_positives, predicted: count, ground_truth: 0 };
            }
            ground_truth
                .into_iter()
                .for_each(|class| counts.entry(class).or_default().ground_truth += count);
        }
        counts
    }

    fn compute_ratio(&self, class: usize, terms: fn(ClassCounts) -> Ratio) -> Option<f64> {
        let counts = self.count_by_class(|label| vec![label]).remove(&class.try_into().ok()?)?;
        Some(terms(counts).value())
    }

    /// Returns the Dice coefficient, or `None` if `class` is absent from both maps.
    pub fn dice(&self, class: usize) -> Option<f64> {
        self.compute_ratio(class, ClassCounts::dice_terms)
    }

    /// Returns the intersection over union, or `None` if `class` is absent from both maps.
    pub fn iou(&self, class: usize) -> Option<f64> {
        self.compute_ratio(class, ClassCounts::iou_terms)
    }
}

/// Labels below this value are counted in a dense table, and the rare larger ones in a hash map.
const DENSE_LABEL_COUNT: usize = 128;
/// A chunk of this many voxels is counted in one step if it is uniform in both maps.
const CHUNK_LENGTH: usize = 64;

fn count_label_pairs<P, T>(predicted: ArrayView3<P>, ground_truth: ArrayView3<T>) -> Confusion
where
    P: Copy + Eq + Into<u16> + Sync,
    T: Copy + Eq + Into<u16> + Sync,
{
    fn is_uniform<T: Copy + Eq>(labels: &[T]) -> bool {
        labels.iter().fold(true, |is_equal, label| is_equal & (*label == labels[0]))
    }
    let count_chunk = |(predicted, ground_truth): (&[P], &[T])| {
        let mut table = vec![0u32; DENSE_LABEL_COUNT * DENSE_LABEL_COUNT];
        let mut sparse_counts = HashMap::<_, u32>::new();
        let mut add = |predicted: P, ground_truth: T, count: usize| {
            let pair @ (a, b) = (predicted.into(), ground_truth.into());
            *match usize::from(a | b) < DENSE_LABEL_COUNT {
                true => &mut table[usize::from(a) * DENSE_LABEL_COUNT + usize::from(b)],
                false => sparse_counts.entry(pair).or_default(),
            } += count as u32;
        };
        for (predicted, ground_truth) in
            predicted.chunks(CHUNK_LENGTH).zip(ground_truth.chunks(CHUNK_LENGTH))
        {
            if is_uniform(predicted) && is_uniform(ground_truth) {
                add(predicted[0], ground_truth[0], predicted.len());
            } else {
                predicted.iter().zip(ground_truth).for_each(|(&a, &b)| add(a, b, 1));
            }
        }
        let to_entry = |(index, count)| {
            (((index / DENSE_LABEL_COUNT) as u16, (index % DENSE_LABEL_COUNT) as u16), count)
        };
        let nonzero = table.into_iter().enumerate().filter(|(_, count)| *count > 0);
        nonzero
            .map(to_entry)
            .chain(sparse_counts)
            .map(|(pair, count)| (pair, count.into()))
            .collect()
    };
    let (predicted, ground_truth) =
        (predicted.as_slice_memory_order().zip(ground_truth.as_slice_memory_order()))
            .expect("the label maps are contiguous");
    let chunk_counts =
        predicted.par_chunks(1 << 20).zip(ground_truth.par_chunks(1 << 20)).map(count_chunk);
    Confusion(chunk_counts.reduce(BTreeMap::new, |mut total, counts| {
        counts.into_iter().for_each(|(pair, count)| *total.entry(pair).or_default() += count);
        total
    }))
}

#[cfg(test)]
mod tests {
    use ndarray::Array3;

    use super::*;

    fn create_label_map(labels: &[u8]) -> LabelMap {
        LabelMap::U8(Array3::from_shape_vec((1, labels.len(), 1), labels.to_vec()).unwrap())
    }

    #[test]
    fn dice_of_perfect_absent_missed_spurious_and_partial_classes() {
        let confusion = Confusion::count(
            &create_label_map(&[1, 0, 4, 5, 5, 0, 0]),
            &create_label_map(&[1, 3, 0, 5, 0, 5, 5]),
            6,
        )
        .unwrap();
        let dice: Vec<_> = (1..6).map(|class| confusion.dice(class)).collect();
        assert_eq!(dice, [Some(1.0), None, Some(0.0), Some(0.0), Some(0.4)]);
        assert_eq!(confusion.iou(5), Some(0.25));
    }

    #[test]
    fn dice_equals_the_one_hot_formula() {
        let mut rng = fastrand::Rng::with_seed(5);
        let labels = [0, 1, 127, 128, 2035];
        for _ in 0..50 {
            let size = [0; 3].map(|_| rng.usize(1..12));
            let mut label = 0;
            let mut next_label = || {
                if rng.u8(..) < 8 {
                    label = labels[rng.usize(..5)];
                }
                label
            };
            let [a, b] = [0; 2].map(|_| Array3::from_shape_simple_fn(size, &mut next_label));
            let column_major = b.t().as_standard_layout().into_owned().reversed_axes();
            let confusion =
                Confusion::count(&LabelMap::U16(a.clone()), &LabelMap::U16(column_major), 2036)
                    .unwrap();
            for class in labels {
                let [a, b] = [&a, &b].map(|map| map.mapv(|label| f64::from(label == class)));
                let expected = 2.0 * (&a * &b).sum() / (a.sum() + b.sum());
                assert_eq!(
                    confusion.dice(class.into()),
                    Some(expected).filter(|dice| !dice.is_nan())
                );
            }
        }
    }
}
