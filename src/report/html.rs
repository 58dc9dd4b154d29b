//! Writes report.html, a self-contained page.
//!
//! All user-provided strings are in one JSON document, which the page's script inserts as text,
//! never as markup.

use std::{collections::BTreeMap, io::Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::{
    summary::{format_distance_unit, format_heading, format_notes},
    worst_cases::{CaseFigures, ERROR_COLORS, compute_dice_by_class},
};
use crate::{
    error::Result,
    io::label_color,
    metrics::{CaseScores, Metric, MetricSummaryJson, NumberJson, Scores, build_class_list},
};

/// Encodes, for each metric and case, the mean of the foreground classes followed by the value of
/// each class. Values are rounded to the precision that the page shows, and are stored as gzipped
/// JSON in base64, which takes about three bytes each.
fn encode_values(scores: &Scores, class_ids: &[u16]) -> Result<String> {
    let list_metric_values = |(metric_index, metric): (usize, &Metric)| {
        let scale = if metric.is_distance() || metric.is_volume() { 1e2 } else { 1e4 };
        let list_case_values = |case: &CaseScores| {
            let mean = if metric.is_volume() {
                f64::NAN
            } else {
                scores.compute_case_mean(case, &class_ids[1..], metric_index)
            };
            let class_values = class_ids.iter().map(|&class| case.value(class, metric_index));
            [mean]
                .into_iter()
                .chain(class_values)
                .map(|value| NumberJson::from((value * scale).round() / scale))
                .collect()
        };
        scores.cases.iter().map(list_case_values).collect()
    };
    let values: Vec<Vec<Vec<NumberJson>>> =
        scores.metrics().iter().enumerate().map(list_metric_values).collect();
    let mut encoder = GzEncoder::new(vec![], Compression::default());
    encoder.write_all(&serde_json::to_vec(&values).map_err(std::io::Error::from)?)?;
    Ok(BASE64_STANDARD.encode(encoder.finish()?))
}

/// Returns the figures in a page that [`write_html`] wrote, or none if the page has another layout.
pub fn read_case_figures(page: &str) -> Vec<CaseFigures> {
    #[derive(serde::Deserialize)]
    struct PageData {
        worst: Vec<CaseFigures>,
    }
    let data = page.split_once(r#"<script id="data" type="application/json">"#);
    let data = data.and_then(|(_, rest)| rest.split_once("</script>"));
    data.and_then(|(json, _)| serde_json::from_str::<PageData>(json).ok())
        .map_or_default(|data| data.worst)
}

pub fn write_html(
    scores: &Scores,
    summary: &BTreeMap<Metric, MetricSummaryJson>,
    worst_cases: &[CaseFigures],
    writer: &mut dyn Write,
) -> Result<()> {
    let class_ids = scores.class_ids();
    let count_missed_and_spurious = |case: &CaseScores| {
        let foreground = || case.by_class.range(1..).map(|(_, class)| class.counts);
        [
            foreground().filter(|counts| counts.is_missed()).count(),
            foreground().filter(|counts| counts.is_spurious()).count(),
        ]
    };
    let distance_unit = format_distance_unit(scores);
    let metric_to_json = |metric: &Metric| {
        let unit = if metric.is_volume() {
            "ml"
        } else if metric.is_distance() {
            &distance_unit
        } else {
            ""
        };
        json!({"name": metric, "unit": unit, "summary": summary[metric]})
    };
    let figures_to_json = |CaseFigures { name, dice, figures, image_error }: &CaseFigures| {
        let case = scores.cases.iter().find(|case| case.name == *name);
        let mut dice_by_class = case.map_or_default(compute_dice_by_class);
        dice_by_class.sort_by(|a, b| a.1.total_cmp(&b.1));
        let lowest_classes: Vec<_> = (dice_by_class.iter().take(5))
            .map(|(class, dice)| (class_ids.binary_search(class).ok(), dice))
            .collect();
        // `read_case_figures` deserializes these keys as `CaseFigures`.
        json!({
            "name": name, "dice": dice, "classes": lowest_classes, "pictures": figures,
            "fault": image_error,
        })
    };
    let class_colors: Vec<_> = (scores.classes_by_id().into_values())
        .map(|class| (class.labels.len() == 1).then(|| label_color(class.labels[0])))
        .collect();
    let data = json!({
        "heading": format_heading(scores),
        "model": scores.model,
        "notes": format_notes(scores),
        "unscored": scores.unscored_errors,
        "metrics": scores.metrics().iter().map(metric_to_json).collect::<Vec<_>>(),
        "pooled": scores.pooled().filter(|_| scores.reports_pooled_metrics()),
        "classes": build_class_list(scores),
        "colours": class_colors,
        "first": scores.first_scored_index(),
        "cases": scores.cases.iter().map(|case| json!([case.name, count_missed_and_spurious(case)])).collect::<Vec<_>>(),
        "values": encode_values(scores, &class_ids)?,
        "worst": worst_cases.iter().map(figures_to_json).collect::<Vec<_>>(),
        "faults": ERROR_COLORS,
    });
    Ok(write!(
        writer,
        include_str!("page.html"),
        convention = scores.convention(),
        style = include_str!("page.css"),
        table = scores.to_string().replace('&', "&amp;").replace('<', "&lt;"),
        // Escaping `<` prevents a string from closing the script element.
        data = data.to_string().replace('<', "\\u003c"),
        script = include_str!("page.js"),
    )?)
}
