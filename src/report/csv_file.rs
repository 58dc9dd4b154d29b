//! Writes scores.csv, with one row per case and class.

use std::io::{self, Write};

use crate::{error::Result, metrics::Scores};

/// Prefixes an apostrophe to text that a spreadsheet would otherwise evaluate as a formula.
pub fn escape_formula(text: &str) -> String {
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.into() }
}

pub fn write_csv(scores: &Scores, writer: &mut dyn Write) -> Result<()> {
    let mut csv = csv::Writer::from_writer(writer);
    let classes = scores.classes_by_id();
    let metrics = scores.metrics().iter().map(|metric| metric.name());
    let header = ["case", "label", "name"].into_iter().chain(metrics).chain(["convention"]);
    csv.write_record(header).map_err(io::Error::from)?;
    for case in &scores.cases {
        for (&class_id, class) in classes.iter().skip(scores.first_scored_index()) {
            let values =
                (0..scores.metrics().len()).map(|metric_index| case.value(class_id, metric_index));
            let values =
                values.map(|value| if value.is_nan() { String::new() } else { value.to_string() });
            let cells =
                [escape_formula(&case.name), class.format_labels(), escape_formula(&class.name)]
                    .into_iter();
            csv.write_record(cells.chain(values).chain([scores.convention().to_string()]))
                .map_err(io::Error::from)?;
        }
    }
    Ok(csv.flush()?)
}
