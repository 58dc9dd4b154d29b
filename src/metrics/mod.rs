//! Segmentation metrics: scores predicted label maps against ground truth.

mod aggregate;
mod case_scores;
mod confusion;
mod convention;
mod json;
mod label_mapping;
mod metric;
mod options;
mod overlap;
mod scorer;
mod scores;
mod surface;

pub use self::{
    aggregate::Pooled,
    confusion::Confusion,
    convention::Convention,
    metric::Metric,
    options::{Scoring, Tolerance},
    scores::Scores,
};
pub(crate) use self::{
    case_scores::{CaseScores, ClassScores},
    confusion::ClassCounts,
    json::{MetricSummaryJson, NumberJson, build_class_list, compute_summaries, write_json},
    label_mapping::LabelMapping,
    options::ClassTolerances,
    scorer::{CaseGeometry, Scorer},
    scores::ClassPresence,
};
