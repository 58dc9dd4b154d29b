//! Computes the scores of one case.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use ndarray::{Axis, Slice};

use super::{
    CaseScores, ClassCounts, ClassScores, ClassTolerances, Confusion, Convention, LabelMapping,
    Metric, Scoring,
    confusion::{Ratio, check_sizes},
    convention::FLARE_ORGANS,
    surface::{SurfaceDistances, SurfaceElement, SurfaceExtractor, compute_surface_distances},
};
use crate::{
    error::{PathContext, Result, ensure},
    geometry::{AxisOrder, length, pad_to_3d},
    image::{Class, Classes, LabelMap, with_labels},
    system::memory::ScratchLimit,
};

/// The geometry of a case, and the memory limit for scoring it.
#[derive(Clone, Copy)]
pub(crate) struct CaseGeometry {
    /// The voxel size in millimeters, if it is known.
    pub spacing: Option<[f64; 3]>,
    pub is_2d: bool,
    /// The axis order of the label maps relative to the ground-truth file.
    pub ground_truth_order: AxisOrder,
    /// The memory that is available for surface distances.
    pub scratch_limit: ScratchLimit,
}

impl CaseGeometry {
    /// `spacing` has two values for a 2D image and three for a volume.
    pub fn new(
        spacing: Option<&[f64]>,
        is_2d: bool,
        ground_truth_order: AxisOrder,
    ) -> Result<CaseGeometry> {
        let rank = 3 - usize::from(is_2d);
        let is_valid_length = |length: &f64| length.is_finite() && *length > 0.0;
        ensure!(
            spacing
                .is_none_or(|lengths| lengths.len() == rank && lengths.iter().all(is_valid_length)),
            Invalid,
            "the spacing is invalid: expected a positive size for each of the {rank} axes, got {:?}",
            spacing.unwrap_or_default()
        );
        Ok(CaseGeometry {
            spacing: spacing.map(|lengths| pad_to_3d(lengths, 1.0)),
            is_2d,
            ground_truth_order,
            scratch_limit: ScratchLimit::UNLIMITED,
        })
    }

    /// Returns the spacing, or 1 if it is unknown. A 2D image has depth 1, so that surface areas
    /// equal contour lengths.
    fn effective_spacing(&self) -> [f64; 3] {
        let [z, y, x] = self.spacing.unwrap_or([1.0; 3]);
        [if self.is_2d { 1.0 } else { z }, y, x]
    }
}

/// The measurements of one class, over the slices on which it is scored.
#[derive(Clone, Copy)]
struct ClassMeasurements {
    counts: ClassCounts,
    distances: SurfaceDistances,
}

/// Validated scoring options, and the methods that score a case with them.
#[derive(Clone, Debug)]
pub(crate) struct Scorer {
    pub convention: Convention,
    pub metrics: Vec<Metric>,
    pub classes: Classes,
    pub label_mapping: LabelMapping,
    pub tolerances: ClassTolerances,
}

impl Scorer {
    pub fn new(mut classes: Classes, scoring: &Scoring) -> Result<Scorer> {
        let convention = scoring.convention;
        let tolerance = scoring.nsd_tolerance.as_ref();
        if convention == Convention::Flare && classes == Classes::default() {
            classes =
                Classes::from_labels((1..).zip(FLARE_ORGANS.map(|organ| Some(organ.name.into()))));
        }
        if !scoring.regions.is_empty() {
            let names: BTreeSet<&str> =
                scoring.regions.iter().map(|region| region.name.as_str()).collect();
            let unnamed_count = scoring
                .regions
                .iter()
                .filter(|region| region.name == region.format_labels())
                .count();
            ensure!(
                names.len() == scoring.regions.len() && [0, names.len()].contains(&unnamed_count),
                Invalid,
                "region names must be unique, and either all regions or none must be named; join \
                 a region's labels with +, as in `regions=\"whole=1+2,core=2\"`"
            );
            classes = classes.in_regions(scoring.regions.clone())?;
        }
        let default_metrics = || {
            [convention.default_metrics(), Vec::from_iter(tolerance.map(|_| Metric::Nsd))].concat()
        };
        let mut metrics = vec![];
        for metric in scoring.metrics.clone().unwrap_or_else(default_metrics) {
            if !metrics.contains(&metric) {
                metrics.push(metric);
            }
        }
        ensure!(!metrics.is_empty(), Invalid, "`metrics=` is empty; expected at least one metric");
        let tolerances = match metrics.contains(&Metric::Nsd) {
            true => ClassTolerances::new(tolerance, convention, &classes)?,
            false => ClassTolerances::default(),
        };
        let label_mapping = LabelMapping::new(scoring, &classes)?;
        Ok(Scorer { convention, metrics, classes, label_mapping, tolerances })
    }

    /// Checks that every label of `ground_truth`, other than `nodata`, is a class or is ignored.
    pub fn check_ground_truth(&self, ground_truth: &LabelMap, nodata: Option<u16>) -> Result<()> {
        let mut values = Confusion::count_contiguous(ground_truth, ground_truth);
        values.0.retain(|&(value, _), _| Some(value) != nodata);
        self.label_mapping.check_ground_truth(&values, &self.classes)
    }

    /// Returns every option that affects the scores, in the stable form that resume fingerprints
    /// hash.
    pub fn serialize(&self) -> serde_json::Value {
        let Scorer { convention, metrics, classes, label_mapping, tolerances } = self;
        let serialize_class = |class: &Class| serde_json::json!([class.name, class.labels]);
        serde_json::json!({
            "convention": convention, "metrics": metrics, "tolerances": tolerances,
            "labels": classes.labels.values().map(serialize_class).collect::<Vec<_>>(),
            "regions": classes.regions.iter().map(serialize_class).collect::<Vec<_>>(),
            "ignore": label_mapping.ignored, "map": label_mapping.ground_truth, "map_predicted": label_mapping.predicted,
        })
    }

    /// Scores `maps`, the prediction and the ground truth, and remaps them in place to the labels
    /// that were scored. `ground_truth_path` is used only in error messages.
    pub fn score_label_maps(
        &self,
        maps: &mut [Cow<LabelMap>; 2],
        geometry: CaseGeometry,
        ground_truth_path: &Path,
    ) -> Result<CaseScores> {
        check_sizes(&maps[0], &maps[1])?;
        for map in &mut *maps {
            if let Cow::Owned(copy) = map.to_contiguous() {
                *map = Cow::Owned(copy);
            }
        }
        let values = Confusion::count_contiguous(&maps[0], &maps[1]);
        self.label_mapping
            .check_ground_truth(&values, &self.classes)
            .with_path(ground_truth_path)?;
        let labels = self.label_mapping.map_confusion(&values, &self.classes)?;
        self.label_mapping.apply(&values, maps);

        let counts = labels.count_by_class(|label| self.classes_of_label(label));
        let maps = [&*maps[0], &*maps[1]];
        let max_label = labels.0.keys().map(|&(a, b)| a.max(b)).max().unwrap_or(0);
        let (cropped_classes, uncropped_classes): (Vec<u16>, Vec<u16>) =
            counts.keys().filter(|&&class| class > 0).partition(|class| {
                self.uses_labeled_slices_only(**class, geometry) && counts[class].ground_truth > 0
            });
        let mut measurements = BTreeMap::new();
        let distances = self.compute_distances(maps, &uncropped_classes, max_label, geometry)?;
        for (class, distances) in uncropped_classes.iter().zip(distances) {
            measurements.insert(*class, ClassMeasurements { counts: counts[class], distances });
        }
        for class in cropped_classes {
            let [predicted, ground_truth] =
                crop_to_labeled_slices(maps, class, geometry.ground_truth_order);
            let counts = Confusion::count_contiguous(&predicted, &ground_truth)
                .count_by_class(|label| vec![label])
                .remove(&class)
                .unwrap_or_default();
            let distances =
                self.compute_distances([&predicted, &ground_truth], &[class], max_label, geometry)?;
            measurements.insert(class, ClassMeasurements { counts, distances: distances[0] });
        }

        let score_class = |class: u16, counts| {
            self.score_class(class, counts, measurements.get(&class).copied(), geometry)
        };
        let mut by_class: BTreeMap<_, _> =
            counts.iter().map(|(&class, &counts)| (class, score_class(class, counts))).collect();
        by_class.entry(0).or_insert_with(|| score_class(0, ClassCounts::default()));
        let size = maps[0].size();
        let side_length = |axis: usize| {
            if axis == 0 && geometry.is_2d {
                0.0
            } else {
                size[axis] as f64 * geometry.effective_spacing()[axis]
            }
        };
        Ok(CaseScores {
            is_2d: geometry.is_2d,
            spacing: geometry.spacing,
            diagonal: length([0, 1, 2].map(side_length)),
            voxel_count: labels.0.values().sum(),
            absent_class: self.score_absent_class(geometry),
            by_class,
            ..CaseScores::default()
        })
    }

    /// `counts` cover the whole case. `measurements` is `None` for the background and for a class
    /// that is absent from both maps.
    fn score_class(
        &self,
        class: u16,
        counts: ClassCounts,
        measurements: Option<ClassMeasurements>,
        geometry: CaseGeometry,
    ) -> ClassScores {
        let measurements = measurements
            .unwrap_or(ClassMeasurements { counts, distances: SurfaceDistances::UNDEFINED });
        let value = |&metric| match class > 0 || self.convention.scores_background(metric) {
            true => self.convention.adjust_score(
                metric,
                counts,
                compute_metric(metric, counts, measurements, geometry),
            ),
            false => f64::NAN,
        };
        ClassScores { counts, values: self.metrics.iter().map(value).collect() }
    }

    /// Returns the scores of a foreground class that is absent from both maps.
    pub fn score_absent_class(&self, geometry: CaseGeometry) -> ClassScores {
        self.score_class(1, ClassCounts::default(), None, geometry)
    }

    /// Returns the classes that contain `label`. A predicted void label belongs to no class.
    fn classes_of_label(&self, label: u16) -> Vec<u16> {
        let is_void_label =
            self.label_mapping.ignored.contains(&label) && !self.classes.is_declared(label);
        if is_void_label { vec![] } else { self.classes.classes_of_label(label) }
    }

    /// Whether `class` is scored only on the slices in which the ground truth labels it.
    fn uses_labeled_slices_only(&self, class: u16, geometry: CaseGeometry) -> bool {
        let is_flare = self.convention == Convention::Flare && self.classes.regions.is_empty();
        is_flare
            && !geometry.is_2d
            && FLARE_ORGANS
                .get(usize::from(class) - 1)
                .is_some_and(|organ| organ.labeled_slices_only)
    }

    /// Returns the surface distances of each of `classes`, which must be sorted. `maps` must
    /// contain no label above `max_label`.
    fn compute_distances(
        &self,
        maps: [&LabelMap; 2],
        classes: &[u16],
        max_label: u16,
        geometry: CaseGeometry,
    ) -> Result<Vec<SurfaceDistances>> {
        if classes.is_empty() || !self.metrics.iter().any(|metric| metric.needs_surfaces()) {
            return Ok(vec![SurfaceDistances::UNDEFINED; classes.len()]);
        }
        let find_class_indices = |label| {
            self.classes_of_label(label).into_iter().flat_map(|class| classes.binary_search(&class))
        };
        let classes_by_label: Vec<Vec<usize>> =
            (0..=max_label).map(|label| find_class_indices(label).collect()).collect();
        let get_tolerance = |&class| {
            if self.metrics.contains(&Metric::Nsd) {
                self.tolerances.get_tolerance(class)
            } else {
                Ok(0.0)
            }
        };
        let tolerances: Vec<f64> = classes.iter().map(get_tolerance).collect::<Result<_>>()?;
        // MONAI and DeepMind treat every voxel of a one-slice volume as surface, which hides errors
        // within the slice. The default rules score such a volume as a 2D image instead.
        let element = self.convention.surface_element();
        let size = maps[0].size();
        let uses_default_rules =
            element == SurfaceElement::Voxel && self.convention != Convention::Monai;
        let normal_axis =
            (0..3).find(|&axis| size[axis] == 1 && (geometry.is_2d || uses_default_rules));
        let is_2d = normal_axis.is_some();
        let axes = [[0, 1, 2], [1, 0, 2], [2, 0, 1]][normal_axis.unwrap_or(0)];
        let extractor = SurfaceExtractor {
            element,
            is_2d,
            classes_by_label: &classes_by_label,
            class_count: classes.len(),
            scratch_limit: geometry.scratch_limit,
        };
        compute_surface_distances(
            maps,
            axes,
            &extractor,
            axes.map(|axis| geometry.effective_spacing()[axis]),
            &tolerances,
        )
    }
}

/// Computes volumes from `case_counts`, which cover the whole case, and all other metrics from the
/// measurements of the scored slices.
fn compute_metric(
    metric: Metric,
    case_counts: ClassCounts,
    ClassMeasurements { counts, distances }: ClassMeasurements,
    geometry: CaseGeometry,
) -> f64 {
    let spacing = geometry.spacing.filter(|_| !geometry.is_2d);
    let voxel_ml = spacing.map_or(f64::NAN, |lengths| lengths.iter().product::<f64>() / 1e3);
    match metric {
        Metric::PredictedMl => case_counts.predicted as f64 * voxel_ml,
        Metric::TruthMl => case_counts.ground_truth as f64 * voxel_ml,
        Metric::Hd => distances.hausdorff,
        Metric::Hd95 => distances.hausdorff_95,
        Metric::Assd => distances.mean,
        Metric::Nsd => distances.surface_dice,
        ratio => ratio.ratio_terms(counts).map_or(f64::NAN, Ratio::value),
    }
}

/// Crops both maps to the slices of the ground-truth file from the first that contains `label` up
/// to, but excluding, the last, as FLARE22's script does.
fn crop_to_labeled_slices(
    maps: [&LabelMap; 2],
    label: u16,
    ground_truth_order: AxisOrder,
) -> [LabelMap; 2] {
    let to_file_order = ground_truth_order.inverse();
    let axis = Axis(to_file_order.axes[0]);
    let flip_offset = usize::from(to_file_order.flipped[0]);
    let is_labeled: Vec<bool> = with_labels!(maps[1], array => {
        let contains_label = |slice: ndarray::ArrayView2<_>| {
            slice.fold(false, |any, &value| any | (usize::from(value) == usize::from(label)))
        };
        array.axis_iter(axis).map(contains_label).collect()
    });
    let first = is_labeled.iter().position(|&is_labeled| is_labeled).unwrap_or(0);
    let last = is_labeled.iter().rposition(|&is_labeled| is_labeled).unwrap_or(0);
    let slices = Slice::from(first + flip_offset..last + flip_offset);
    maps.map(|map| match map {
        LabelMap::U8(array) => {
            LabelMap::U8(array.slice_axis(axis, slices).as_standard_layout().into_owned())
        }
        LabelMap::U16(array) => {
            LabelMap::U16(array.slice_axis(axis, slices).as_standard_layout().into_owned())
        }
    })
}
