//! Scores label maps that are NumPy arrays.

use std::{
    path::PathBuf,
    sync::{Mutex, MutexGuard},
};

use pyo3::prelude::*;

use super::{
    arrays::{InputArray, memory_order, to_labels},
    gil,
    keywords::{Keywords, parse_keywords},
    model::Model,
};
use crate::{
    Classes, Metric, Scoring,
    error::{PathContext, Result, ensure, join_display},
    geometry::AxisOrder,
    image::{LabelMap, LabelRules, RowSource, ValueTable, encode_channels, with_labels},
    metrics::{CaseGeometry, Scorer},
    system::{fingerprint::hash_bytes, thread_pool::lock_ignoring_poison},
};

#[derive(FromPyObject)]
enum ClassesArg<'py> {
    Count(usize),
    Names(Vec<String>),
    FromModel(Bound<'py, Model>),
}

/// Reads a label map from an array with three axes, or one binary mask per class from four.
fn read_label_map(
    array: &Bound<PyAny>,
    name: &str,
    scorer: &Scorer,
    is_ground_truth: bool,
) -> PyResult<(LabelMap, ValueTable)> {
    if array.getattr("ndim")?.extract::<usize>()? == 4 {
        let voxels = InputArray { array: array.clone(), is_bf16: false };
        return voxels.with_source(&mut |source| {
            gil::run_without_gil(array.py(), 1, || {
                encode_channels(source, scorer.get_foreground_count(), None)
                    .with_path(name.as_ref())
            })
        });
    }
    let is_float = array.getattr("dtype")?.getattr("kind")?.eq("f")?;
    let rules = LabelRules {
        ignored: &scorer.label_mapping.ignored,
        nodata: None,
        is_nan_nodata: is_ground_truth && is_float,
    };
    Ok((
        to_labels(array, name, rules)?,
        ValueTable { nodata: rules.get_nodata_label(), ..ValueTable::default() },
    ))
}

fn hash_label_map(map: &LabelMap) -> Result<String> {
    let [depth, height, _] = map.size();
    Ok(hash_bytes(map.to_contiguous().read_rows(0..depth * height)?))
}

#[pyclass(frozen, module = "slabwise._native")]
pub struct Scores(Mutex<crate::Scores>);

impl From<crate::Scores> for Scores {
    fn from(scores: crate::Scores) -> Scores {
        Scores(Mutex::new(scores))
    }
}

impl Scores {
    /// Never wait for the GIL while holding this lock.
    fn lock(&self) -> MutexGuard<'_, crate::Scores> {
        lock_ignoring_poison(&self.0)
    }

    /// Locks the scores and parses `name`. Fails if that metric is absent or the labels are ambiguous.
    fn lock_for_metric(&self, name: &str) -> Result<(MutexGuard<'_, crate::Scores>, Metric)> {
        let (scores, metric) = (self.lock(), name.parse()?);
        ensure!(
            scores.metrics().contains(&metric),
            Invalid,
            "{metric} was not computed, only {}; add it to `metrics=`",
            join_display(scores.metrics(), ", ")
        );
        scores.check_ambiguous_void_label().map(|()| (scores, metric))
    }
}

#[pymethods]
impl Scores {
    #[new]
    fn new(classes: Option<ClassesArg>, keywords: Keywords) -> PyResult<Scores> {
        let classes = match classes {
            None => Classes::default(),
            Some(ClassesArg::Count(count)) => Classes::numbered(count)?,
            Some(ClassesArg::Names(names)) => Classes::named(&names)?,
            Some(ClassesArg::FromModel(model)) => model.get().scored_classes.clone(),
        };
        Ok(crate::Scores::new(classes, &parse_keywords::<Scoring>(keywords)?)?.into())
    }

    /// The number of classes or regions after the background, if the classes were given.
    fn get_foreground_count(&self) -> Option<usize> {
        self.lock().scorer.get_foreground_count()
    }

    /// Both maps have three spatial axes, and a 2D map has depth 1. `nodata` is the
    /// predicted label of voxels that are not scored.
    fn add(
        &self,
        name: Option<String>,
        predicted: Bound<PyAny>,
        ground_truth: Bound<PyAny>,
        spacing: Option<Vec<f64>>,
        is_2d: bool,
        nodata: Option<u16>,
    ) -> PyResult<()> {
        let scorer = self.lock().scorer.clone();
        let (predicted_map, mut predicted_values) =
            read_label_map(&predicted, "labels", &scorer, false)?;
        let (ground_truth_map, ground_truth_values) =
            read_label_map(&ground_truth, "truth", &scorer, true)?;
        predicted_values.nodata = nodata;
        let mut maps = [predicted_map, ground_truth_map];
        // In the volumes that nibabel and MONAI load, the last axis indexes the slices.
        let mut geometry = CaseGeometry::new(spacing.as_deref(), is_2d, AxisOrder::FASTEST_FIRST)?;
        if !is_2d {
            // No score depends on the axis order, so the maps are used in their memory order.
            let order = with_labels!(&maps[1], array => memory_order(array.view()));
            maps = maps.map(|map| map.reorder_axes(order));
            geometry.spacing = geometry.spacing.map(|spacing| order.permute(spacing));
            geometry.ground_truth_order = geometry.ground_truth_order.permuted(order.axes);
        }
        let mut case_scores = gil::run_without_gil(ground_truth.py(), 0, || {
            let hashes = name
                .is_none()
                .then(|| rayon::join(|| hash_label_map(&maps[0]), || hash_label_map(&maps[1])));
            let mut maps = maps.map(std::borrow::Cow::Owned);
            let mut case_scores = scorer.score_segmentations(
                &mut maps,
                [&predicted_values, &ground_truth_values],
                geometry,
                "truth".as_ref(),
            )?;
            if let Some((predicted_hash, ground_truth_hash)) = hashes {
                let is_empty =
                    case_scores.by_class.range(1..).all(|(_, row)| row.counts.is_absent());
                case_scores.content_hash = Some(if is_empty {
                    String::new()
                } else {
                    hash_bytes(predicted_hash? + &ground_truth_hash?)
                });
            }
            Ok(case_scores)
        })?;
        let mut scores = self.lock();
        case_scores.name = name.unwrap_or_else(|| scores.cases.len().to_string());
        scores.cases.push(case_scores);
        Ok(())
    }

    fn extend(&self, other: &Scores) -> Result<()> {
        let other = other.lock().clone();
        self.lock().extend(other)
    }

    fn clear(&self) {
        let mut scores = self.lock();
        (scores.cases, scores.unscored_errors) = Default::default();
    }

    fn mean(&self, metric: &str) -> Result<Option<f64>> {
        self.lock_for_metric(metric).map(|(scores, metric)| scores.mean(metric))
    }

    fn class_means(&self, metric: &str) -> Result<Vec<Option<f64>>> {
        self.lock_for_metric(metric).map(|(scores, metric)| scores.class_means(metric))
    }

    fn values(&self, metric: &str) -> Result<Vec<Vec<Option<f64>>>> {
        self.lock_for_metric(metric).map(|(scores, metric)| scores.values(metric))
    }

    fn pooled(&self) -> Option<[f64; 3]> {
        self.lock().pooled().map(|pooled| [pooled.miou, pooled.accuracy, pooled.kappa])
    }

    fn cases(&self) -> Vec<String> {
        self.lock().cases().map(String::from).collect()
    }

    fn classes(&self) -> Vec<String> {
        self.lock().classes().into_iter().map(|class| class.name).collect()
    }

    fn metrics(&self) -> Vec<&'static str> {
        self.lock().metrics().iter().map(|metric| metric.name()).collect()
    }

    fn convention(&self) -> String {
        self.lock().convention().to_string()
    }

    fn table(&self) -> String {
        self.lock().to_string()
    }

    fn write(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let scores = self.lock().clone();
        gil::run_without_gil(py, 0, || {
            scores.check_ambiguous_void_label().and_then(|()| scores.write(path))
        })
    }

    #[staticmethod]
    fn open(py: Python, path: PathBuf) -> PyResult<Scores> {
        gil::run_without_gil(py, 1, || crate::Scores::open(path)).map(Scores::from)
    }

    fn to_json(&self) -> Result<String> {
        self.lock().to_json()
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Scores> {
        crate::Scores::from_json(text).map(Scores::from)
    }
}
