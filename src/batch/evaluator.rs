//! Scores the cases of a run, and renders the report's figures of the worst cases.

use std::{borrow::Cow, path::Path};

use serde_json::json;

use super::Case;
use crate::{
    error::{PathContext, Result},
    geometry::AxisOrder,
    image::{LabelMap, Source, ValueTable},
    io::{ColorTable, ImageMetadata, LabelImage, LabelReadOptions, Segmentation},
    metrics::{CaseGeometry, CaseScores, Scorer},
    report::WorstCases,
    system::{fingerprint::hash_bytes, memory::ScratchLimit},
};

/// A ground truth whose axes are reordered to match those of the prediction.
pub struct AlignedGroundTruth {
    labels: LabelMap,
    values: ValueTable,
    pub geometry: CaseGeometry,
}

impl AlignedGroundTruth {
    /// Fails if no axis order puts `ground_truth` on the grid of `predicted`.
    pub(super) fn align(
        ground_truth: LabelImage,
        predicted: &ImageMetadata,
    ) -> Result<AlignedGroundTruth> {
        let order = ground_truth.find_axis_order(predicted)?;
        let geometry = compute_case_geometry(predicted, &ground_truth.metadata, order);
        Ok(AlignedGroundTruth {
            labels: ground_truth.labels.reorder_axes(order),
            values: ground_truth.values,
            geometry,
        })
    }
}

/// Takes the spacing from whichever file states one. If both do, their numbers are equal. If only
/// one file has a unit other than millimeters, that unit applies, because the other file has lost it.
fn compute_case_geometry(
    predicted: &ImageMetadata,
    ground_truth: &ImageMetadata,
    ground_truth_order: AxisOrder,
) -> CaseGeometry {
    let has_other_unit = ground_truth.grid().is_some_and(|grid| grid.unit_in_mm() != 1.0);
    let ground_truth_spacing = ground_truth
        .spacing_mm()
        .filter(|_| ground_truth.has_spacing)
        .map(|spacing| ground_truth_order.permute(spacing));
    let predicted_spacing = predicted.spacing_mm().filter(|_| predicted.has_spacing);
    CaseGeometry {
        spacing: if has_other_unit {
            ground_truth_spacing.or(predicted_spacing)
        } else {
            predicted_spacing.or(ground_truth_spacing)
        },
        is_2d: predicted.is_2d() || ground_truth.is_2d(),
        ground_truth_order,
        scratch_limit: ScratchLimit::UNLIMITED,
    }
}

/// Returns `scores` with the name and the file paths of `case`.
pub fn identify_scores(case: &Case, scores: CaseScores) -> CaseScores {
    CaseScores {
        name: case.name(),
        prediction_path: Some(case.output.as_ref().unwrap_or(&case.input).to_string_lossy().into()),
        ground_truth_path: case.ground_truth.as_ref().map(|path| path.to_string_lossy().into()),
        ..scores
    }
}

/// Reads label files and scores predictions with the options of one run.
pub struct Evaluator {
    pub scorer: Scorer,
    pub color_table: Option<ColorTable>,
    /// `None` unless the run writes an HTML report.
    pub worst_cases: Option<WorstCases>,
}

impl Evaluator {
    /// Hashes every option that the scores depend on.
    pub fn compute_fingerprint(&self) -> String {
        let colors = self.color_table.as_ref().map(ColorTable::serialize);
        hash_bytes(json!({"scorer": self.scorer.serialize(), "colours": colors}).to_string())
    }

    pub fn has_surface_metrics(&self) -> bool {
        self.scorer.metrics.iter().any(|metric| metric.needs_surfaces())
    }

    /// Whether the options name a label above 255, which needs two bytes.
    pub fn has_u16_labels(&self) -> bool {
        let Scorer { label_mapping, classes, .. } = &self.scorer;
        label_mapping
            .ignored
            .iter()
            .chain(label_mapping.ground_truth.keys())
            .chain(classes.labels.keys())
            .any(|label| *label > 255)
    }

    /// Returns the label and the name of each class.
    pub(super) fn list_class_names(&self) -> Vec<(u16, String)> {
        self.scorer
            .classes
            .labels
            .iter()
            .map(|(label, class)| (*label, class.name.clone()))
            .collect()
    }

    /// Reads a label file on the grid of `reference`. Named segments are matched with
    /// `class_names`, unless the options map the file's values to labels.
    pub(super) fn read_label_image(
        &self,
        path: &Path,
        reference: Option<&ImageMetadata>,
        class_names: &[(u16, String)],
        is_ground_truth: bool,
    ) -> Result<LabelImage> {
        let mapping = &self.scorer.label_mapping;
        let value_map = if is_ground_truth { &mapping.ground_truth } else { &mapping.predicted };
        let options = LabelReadOptions {
            color_table: self.color_table.as_ref(),
            reference,
            class_names: if value_map.is_empty() { class_names } else { &[] },
            foreground_count: self.scorer.get_foreground_count(),
            ignored: &mapping.ignored,
            is_ground_truth,
        };
        LabelImage::read(path, &options)
    }

    /// Reads the ground truth of the image that `metadata` describes. Its labels are validated
    /// here, so that a case that cannot be scored fails before inference.
    pub fn read_ground_truth(
        &self,
        path: &Path,
        metadata: &ImageMetadata,
    ) -> Result<AlignedGroundTruth> {
        let image = self.read_label_image(path, Some(metadata), &self.list_class_names(), true)?;
        if image.values.class_sets.is_none() {
            self.scorer.check_ground_truth(&image.labels, image.values.nodata).with_path(path)?;
        }
        AlignedGroundTruth::align(image, metadata)
    }

    /// Scores `predicted`. If the case is among the worst, calls `render` with the predicted and
    /// ground truth label maps as they were scored.
    pub(super) fn evaluate_label_map(
        &self,
        case: &Case,
        predicted: LabelMap,
        predicted_values: &ValueTable,
        AlignedGroundTruth { labels, values, geometry }: AlignedGroundTruth,
        render: impl FnOnce(&WorstCases, &CaseScores, [&LabelMap; 2]) -> Result<()>,
    ) -> Result<CaseScores> {
        let mut label_maps = [predicted, labels].map(Cow::Owned);
        let scores = self.scorer.score_segmentations(
            &mut label_maps,
            [predicted_values, &values],
            geometry,
            case.ground_truth_path(),
        )?;
        let scores = identify_scores(case, scores);
        if let Some(worst_cases) = &self.worst_cases
            && worst_cases.is_among_worst(&scores)
        {
            render(worst_cases, &scores, [&label_maps[0], &label_maps[1]])?;
        }
        Ok(scores)
    }

    /// Scores a `segmentation` that a model with these `class_names` has just predicted. `image` is
    /// the background of the report's figures.
    pub fn evaluate_prediction(
        &self,
        case: &Case,
        metadata: &ImageMetadata,
        image: Option<&dyn Source>,
        segmentation: Segmentation,
        class_names: &[String],
        ground_truth: AlignedGroundTruth,
    ) -> Result<CaseScores> {
        let keeps_channels = ground_truth.values.class_sets.is_some()
            || self.scorer.has_regions_named(&class_names[1..]);
        let (labels, values) = segmentation
            .into_scored_map(keeps_channels)
            .expect("labels that are scored are in memory");
        self.evaluate_label_map(
            case,
            labels,
            &values,
            ground_truth,
            |worst_cases, scores, label_maps| {
                worst_cases.render_case(scores, metadata, label_maps, Ok(image))
            },
        )
    }
}
