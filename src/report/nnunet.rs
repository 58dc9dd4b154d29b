//! Writes summary.json in the format of nnU-Net's evaluation.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use serde_json::{Map, Value, json, ser::Formatter};

use crate::{
    error::{Result, join_display},
    image::Class,
    metrics::{CaseScores, ClassCounts, Scores},
};

/// nnU-Net's metric names, in Python's sort order.
const METRIC_KEYS: [&str; 8] = ["Dice", "FN", "FP", "IoU", "TN", "TP", "n_pred", "n_ref"];

fn compute_metrics(case: &CaseScores, class: u16) -> [Value; 8] {
    let counts @ ClassCounts { true_positives, predicted, ground_truth } = case.counts(class);
    let [dice, iou] =
        [counts.dice_terms(), counts.iou_terms()].map(|ratio| Value::from(ratio.value()));
    let true_negatives = case.voxel_count + true_positives - predicted - ground_truth;
    [
        dice,
        (ground_truth - true_positives).into(),
        (predicted - true_positives).into(),
        iou,
        true_negatives.into(),
        true_positives.into(),
        predicted.into(),
        ground_truth.into(),
    ]
}

/// Formats the class's labels as Python's `str` formats an integer or a tuple.
fn format_class_key(class: &Class) -> String {
    match (&class.labels[..], class.is_list) {
        ([label], false) => label.to_string(),
        ([label], true) => format!("({label},)"),
        (labels, _) => format!("({})", join_display(labels, ", ")),
    }
}

fn to_metric_map<T: Into<Value>>(values: [T; 8]) -> Map<String, Value> {
    METRIC_KEYS.into_iter().map(String::from).zip(values.map(T::into)).collect()
}

/// Writes null as the bare `NaN` that Python's json module reads, and ends each array item's line.
struct NanFormatter;

impl Formatter for NanFormatter {
    fn write_null<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b"NaN")
    }

    fn end_array_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b"\n")
    }
}

pub fn write_nnunet_summary(scores: &Scores, writer: &mut dyn Write) -> Result<()> {
    let classes: BTreeMap<String, u16> = scores
        .classes_by_id()
        .iter()
        .skip(1)
        .map(|(class_id, class)| (format_class_key(class), *class_id))
        .collect();
    let compute_class_means = |class: u16| -> [f64; 8] {
        let case_metrics: Vec<_> =
            scores.cases.iter().map(|case| compute_metrics(case, class)).collect();
        std::array::from_fn(|n| {
            let defined = case_metrics.iter().filter_map(|metrics| metrics[n].as_f64());
            defined.clone().sum::<f64>() / defined.count() as f64
        })
    };
    let means: Vec<[f64; 8]> = classes.values().copied().map(compute_class_means).collect();
    let foreground: [f64; 8] = std::array::from_fn(|n| {
        means.iter().map(|class_means| class_means[n]).sum::<f64>() / means.len() as f64
    });
    let case_to_json = |case: &CaseScores| {
        let metrics: BTreeMap<_, _> = classes
            .iter()
            .map(|(key, &class)| (key, to_metric_map(compute_metrics(case, class))))
            .collect();
        let prediction = case.prediction_path.as_ref().unwrap_or(&case.name);
        let reference = case.ground_truth_path.as_ref().unwrap_or(&case.name);
        json!({"metrics": metrics, "prediction_file": prediction, "reference_file": reference})
    };
    let summary = json!({
        "foreground_mean": to_metric_map(foreground),
        "mean": classes.keys().zip(means.into_iter().map(to_metric_map)).collect::<BTreeMap<_, _>>(),
        "metric_per_case": scores.cases.iter().map(case_to_json).collect::<Vec<_>>(),
    });
    let mut serializer = serde_json::Serializer::with_formatter(writer, NanFormatter);
    Ok(serde::Serialize::serialize(&summary, &mut serializer).map_err(io::Error::from)?)
}
