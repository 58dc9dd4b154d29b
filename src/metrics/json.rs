//! Reads and writes scores.json, a versioned format that every later release must be able to read.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    CaseGeometry, CaseScores, ClassCounts, ClassPresence, ClassScores, ClassTolerances, Convention,
    LabelMapping, Metric, Pooled, Scorer, Scores, aggregate::MeanWithInterval,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    geometry::AxisOrder,
    image::{Class, Classes},
    model::ModelDescription,
    system::memory::ScratchLimit,
};

const FORMAT: &str = "slabwise-scores";
const VERSION: u32 = 1;

/// A score. JSON has no NaN or infinity, so they are written as `null` and `"inf"`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
pub enum NumberJson {
    Number(Option<f64>),
    Text(NonFinite),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum NonFinite {
    #[serde(rename = "inf")]
    Infinity,
}

impl From<f64> for NumberJson {
    fn from(value: f64) -> NumberJson {
        if value.is_infinite() {
            NumberJson::Text(NonFinite::Infinity)
        } else {
            NumberJson::Number(Some(value))
        }
    }
}

impl From<NumberJson> for f64 {
    fn from(number: NumberJson) -> f64 {
        if let NumberJson::Number(value) = number {
            value.unwrap_or(f64::NAN)
        } else {
            f64::INFINITY
        }
    }
}

#[derive(Serialize)]
pub struct MeanJson {
    mean: NumberJson,
    interval: [NumberJson; 2],
}

#[derive(Serialize)]
struct ClassSummaryJson {
    #[serde(flatten)]
    mean: MeanJson,
    /// The number of cases in which the score is infinite.
    infinite: usize,
}

/// The means of one metric.
#[derive(Serialize)]
pub struct MetricSummaryJson {
    #[serde(flatten)]
    overall: MeanJson,
    foreground: MeanJson,
    classes: Vec<ClassSummaryJson>,
}

pub fn compute_summaries(scores: &Scores) -> BTreeMap<Metric, MetricSummaryJson> {
    let class_ids = scores.class_ids();
    let summarize = |(metric_index, &metric): (usize, &Metric)| {
        let means = scores.compute_ratio_sums(&class_ids, metric_index).bootstrap_means();
        let get_mean = |index: usize| {
            let MeanWithInterval { mean, interval } = means[index];
            MeanJson { mean: mean.into(), interval: interval.map(NumberJson::from) }
        };
        let summarize_class = |(index, &class)| {
            let values = scores.cases.iter().map(|case| case.value(class, metric_index));
            let infinite = values.filter(|value| value.is_infinite()).count();
            ClassSummaryJson { mean: get_mean(index), infinite }
        };
        let summary = MetricSummaryJson {
            overall: get_mean(class_ids.len()),
            foreground: get_mean(class_ids.len() + 1),
            classes: class_ids.iter().enumerate().map(summarize_class).collect(),
        };
        (metric, summary)
    };
    scores.metrics().iter().enumerate().map(summarize).collect()
}

#[derive(Serialize, Deserialize)]
pub struct ClassJson {
    name: String,
    labels: Vec<u16>,
    nsd_tolerance: Option<f64>,
    cases: usize,
    missed: usize,
    spurious: usize,
}

pub fn build_class_list(scores: &Scores) -> Vec<ClassJson> {
    let to_json = |(class_id, Class { name, labels, .. })| {
        let ClassPresence { present, missed, spurious } = scores.count_presence(class_id);
        let nsd_tolerance = scores.get_nsd_tolerance(class_id);
        ClassJson { name, labels, nsd_tolerance, cases: present, missed, spurious }
    };
    scores.classes_by_id().into_iter().map(to_json).collect()
}

#[derive(Serialize, Deserialize)]
struct ClassScoresJson {
    /// The numbers of true positives, false positives and false negatives.
    tp: u64,
    fp: u64,
    r#fn: u64,
    #[serde(flatten)]
    values: BTreeMap<Metric, NumberJson>,
}

#[derive(Serialize, Deserialize)]
struct CaseJson {
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    content_hash: Option<String>,
    prediction: Option<String>,
    #[serde(rename = "truth")]
    ground_truth: Option<String>,
    #[serde(rename = "flat")]
    is_2d: bool,
    spacing: Option<[f64; 3]>,
    diagonal: f64,
    #[serde(rename = "voxels")]
    voxel_count: u64,
    classes: Vec<ClassScoresJson>,
}

/// The whole file. `summary` and `pooled` are derived from the cases, so they are not read back.
#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = ""))]
struct ScoresJson<'a> {
    format: String,
    version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model: Option<ModelDescription>,
    convention: Convention,
    metrics: Vec<Metric>,
    ignore: Vec<u16>,
    map: BTreeMap<u16, u16>,
    map_predicted: BTreeMap<u16, u16>,
    regions: bool,
    /// The labels that a label map may contain. If it is empty, any label is allowed.
    labels: Vec<u16>,
    tolerances: ClassTolerances,
    classes: Vec<ClassJson>,
    #[serde(skip_deserializing)]
    summary: Option<&'a BTreeMap<Metric, MetricSummaryJson>>,
    #[serde(skip_deserializing)]
    pooled: Option<Pooled>,
    unscored: Vec<String>,
    cases: Vec<CaseJson>,
}

pub fn write_json(
    scores: &Scores,
    summary: Option<&BTreeMap<Metric, MetricSummaryJson>>,
    writer: &mut dyn Write,
) -> Result<()> {
    let class_ids = scores.class_ids();
    let Scorer { convention, metrics, label_mapping, .. } = scores.scorer.clone();
    let case_to_json = |case: &CaseScores| {
        let class_to_json = |&class: &u16| {
            let ClassCounts { true_positives, predicted, ground_truth } = case.counts(class);
            let values = (0..)
                .zip(&metrics)
                .map(|(metric_index, &metric)| (metric, case.value(class, metric_index).into()));
            ClassScoresJson {
                tp: true_positives,
                fp: predicted - true_positives,
                r#fn: ground_truth - true_positives,
                values: values.collect(),
            }
        };

        CaseJson {
            name: case.name.clone(),
            content_hash: case.content_hash.clone(),
            prediction: case.prediction_path.clone(),
            ground_truth: case.ground_truth_path.clone(),
            is_2d: case.is_2d,
            spacing: case.spacing,
            diagonal: case.diagonal,
            voxel_count: case.voxel_count,
            classes: class_ids.iter().map(class_to_json).collect(),
        }
    };
    let document = ScoresJson {
        format: FORMAT.into(),
        version: VERSION,
        model: scores.model.clone(),
        convention,
        cases: scores.cases.iter().map(case_to_json).collect(),
        metrics,
        ignore: label_mapping.ignored,
        map: label_mapping.ground_truth,
        map_predicted: label_mapping.predicted,
        regions: !scores.scorer.classes.regions.is_empty(),
        labels: scores.scorer.classes.labels.keys().copied().collect(),
        tolerances: scores.scorer.tolerances.clone(),
        classes: build_class_list(scores),
        summary,
        pooled: scores.pooled(),
        unscored: scores.unscored_errors.clone(),
    };
    let mut buffered = std::io::BufWriter::new(writer);
    // Without a summary, the JSON is only read by programs, and is written on one line.
    match summary {
        Some(_) => serde_json::to_writer_pretty(&mut buffered, &document),
        None => serde_json::to_writer(&mut buffered, &document),
    }
    .map_err(std::io::Error::from)?;
    Ok(writeln!(buffered).and_then(|()| buffered.flush())?)
}

fn parse_json(text: &str) -> Result<Scores> {
    #[derive(Deserialize)]
    struct FormatHeader {
        format: String,
        version: u32,
    }
    let text = text.trim_start_matches('\u{feff}');
    let to_parse_error = |cause: serde_json::Error| {
        error!(
            CorruptFile,
            source = cause,
            "the file is not a complete slabwise scores.json ({cause}); score the cases again"
        )
    };
    let FormatHeader { format, version } = serde_json::from_str(text).map_err(to_parse_error)?;
    ensure!(
        format == FORMAT,
        Invalid,
        "the file is not a slabwise scores.json: expected the format '{FORMAT}', got '{format}'; \
         pass a file that validate or score wrote"
    );
    ensure!(
        version <= VERSION,
        Unsupported,
        "the file has version {version} of the scores.json format, but this release supports \
         versions up to {VERSION}; open it with a later slabwise"
    );
    let ScoresJson {
        model,
        convention,
        metrics,
        ignore,
        map,
        map_predicted,
        regions,
        labels,
        tolerances,
        classes: class_list,
        unscored,
        cases,
        ..
    } = serde_json::from_str(text).map_err(to_parse_error)?;

    let get_class_id = |(index, class): (usize, &ClassJson)| {
        if regions { index.try_into().ok() } else { class.labels.first().copied() }
    };
    let class_ids: Vec<u16> = class_list.iter().enumerate().filter_map(get_class_id).collect();
    let is_consistent = |case: &CaseJson| {
        let has_valid_counts = |class: &ClassScoresJson| {
            class.tp.saturating_add(class.fp).saturating_add(class.r#fn) <= case.voxel_count
        };
        case.classes.len() == class_list.len()
            && case.voxel_count < 1 << 40
            && case.classes.iter().all(has_valid_counts)
    };
    ensure!(
        !metrics.is_empty()
            && class_ids.len() == class_list.len()
            && class_ids.first() == Some(&0)
            && cases.iter().all(is_consistent),
        CorruptFile,
        "the file's cases are inconsistent with its classes and metrics; score the cases again"
    );
    let get_name = |label: u16| {
        Some(class_list[class_ids.binary_search(&label).ok().filter(|_| !regions)?].name.clone())
    };
    let mut classes = match labels.is_empty() {
        true => Classes::default(),
        false => Classes::from_labels(labels.into_iter().map(|label| (label, get_name(label)))),
    };
    if regions {
        classes = classes.in_regions(
            class_list[1..].iter().map(|class| Class::new(&class.name, &*class.labels)).collect(),
        )?;
    }
    let label_mapping = LabelMapping {
        ignored: ignore,
        predicted: map_predicted,
        ground_truth: map,
        predicted_nodata: None,
    };
    let scorer = Scorer { convention, metrics, classes, label_mapping, tolerances };
    let case_from_json = |case: CaseJson| {
        let CaseJson { name, content_hash, is_2d, spacing, diagonal, voxel_count, .. } = case;
        let get_value = |values: &BTreeMap<_, NumberJson>, metric| {
            values.get(metric).map_or(f64::NAN, |value| (*value).into())
        };
        let class_from_json = |ClassScoresJson { tp, fp, r#fn, values }| ClassScores {
            counts: ClassCounts { true_positives: tp, predicted: tp + fp, ground_truth: tp + r#fn },
            values: scorer.metrics.iter().map(|metric| get_value(&values, metric)).collect(),
        };
        let by_class =
            class_ids.iter().copied().zip(case.classes.into_iter().map(class_from_json)).collect();
        let absent_class = scorer.score_absent_class(CaseGeometry {
            spacing,
            is_2d,
            ground_truth_order: AxisOrder::IDENTITY,
            scratch_limit: ScratchLimit::UNLIMITED,
        });
        CaseScores {
            name,
            content_hash,
            prediction_path: case.prediction,
            ground_truth_path: case.ground_truth,
            is_2d,
            spacing,
            diagonal,
            voxel_count,
            by_class,
            absent_class,
        }
    };
    let cases = cases.into_iter().map(case_from_json).collect();
    Ok(Scores { scorer, cases, unscored_errors: unscored, model })
}

impl Scores {
    /// Reads a `scores.json` that this release or any earlier one wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Scores> {
        let path = path.as_ref();
        parse_json(&fs::read_to_string(path).with_path(path)?).with_path(path)
    }

    /// Returns the content of `scores.json` without its summary, to pass to another process.
    pub(crate) fn to_json(&self) -> Result<String> {
        let mut bytes = vec![];
        write_json(self, None, &mut bytes).map(|()| String::from_utf8_lossy(&bytes).into())
    }

    pub(crate) fn from_json(text: &str) -> Result<Scores> {
        parse_json(text)
    }
}
