//! The scores of one case.

use std::collections::BTreeMap;

use super::ClassCounts;

/// The scores of one class in one case.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClassScores {
    pub counts: ClassCounts,
    /// One value per metric, in the order of `Scorer::metrics`. NaN means undefined.
    pub values: Vec<f64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CaseScores {
    pub name: String,
    /// The hash of the label maps of an unnamed case. It is empty if they are all background.
    pub content_hash: Option<String>,
    pub prediction_path: Option<String>,
    pub ground_truth_path: Option<String>,
    pub is_2d: bool,
    /// The voxel size in millimeters, if it is known.
    pub spacing: Option<[f64; 3]>,
    /// The length of the image diagonal, an upper bound on every finite distance.
    pub diagonal: f64,
    /// The number of voxels that are not ignored.
    pub voxel_count: u64,
    /// The scores of the background and of each class that occurs in either map, by class ID.
    pub by_class: BTreeMap<u16, ClassScores>,
    /// The scores of any foreground class that is not in `by_class`.
    pub absent_class: ClassScores,
}

/// A key that is equal for two scorings of the same case.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CaseIdentity {
    /// The case's name, or the content hash of an unnamed case.
    key: String,
    /// The voxel count of each class that occurs in the ground truth.
    ground_truth_counts: BTreeMap<u16, u64>,
}

impl CaseScores {
    /// Returns `None` for an unnamed case that has no content hash or contains only background.
    pub(super) fn get_identity(&self) -> Option<CaseIdentity> {
        let counts =
            self.by_class.iter().map(|(class, scores)| (*class, scores.counts.ground_truth));
        let key = self.content_hash.as_ref().unwrap_or(&self.name);
        (!key.is_empty()).then(|| CaseIdentity {
            key: key.clone(),
            ground_truth_counts: counts.filter(|(_, count)| *count > 0).collect(),
        })
    }

    fn class_scores(&self, class: u16) -> &ClassScores {
        self.by_class.get(&class).unwrap_or(&self.absent_class)
    }

    pub fn counts(&self, class: u16) -> ClassCounts {
        self.class_scores(class).counts
    }

    /// Returns the value of the metric at `metric_index` for `class`. NaN means undefined.
    pub fn value(&self, class: u16, metric_index: usize) -> f64 {
        self.class_scores(class).values[metric_index]
    }
}
