//! Formats scores as a table for the terminal.

use std::fmt;

use super::summary::{format_heading, format_notes};
use crate::metrics::{ClassPresence, Metric, Pooled, Scores};

/// Formats one score. The mmseg convention shows ratios as percentages, as mmsegmentation does.
fn format_value(scores: &Scores, metric: Metric, value: f64) -> String {
    match metric {
        _ if value.is_nan() => "-".into(),
        _ if metric.is_distance() || metric.is_volume() => format!("{value:.2}"),
        _ if scores.convention() == crate::Convention::Mmseg => format!("{:.2}", 100.0 * value),
        _ => format!("{value:.4}"),
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let class_ids = self.class_ids();
        let means: Vec<_> = (0..self.metrics().len())
            .map(|metric_index| self.compute_ratio_sums(&class_ids, metric_index).compute_means())
            .collect();
        let presence: Vec<_> = class_ids.iter().map(|&class| self.count_presence(class)).collect();
        let has_missed_or_spurious =
            presence[1..].iter().any(|class| class.missed + class.spurious > 0);
        let count_columns = if has_missed_or_spurious { 3 } else { 1 };
        let build_row =
            |label: &str, name: &str, counts: [String; 3], mean_index: usize| -> Vec<String> {
                let values = (self.metrics().iter().zip(&means))
                    .map(|(&metric, means)| format_value(self, metric, means[mean_index]));
                let name = name.replace(char::is_control, " ");
                [label.into(), name]
                    .into_iter()
                    .chain(counts.into_iter().take(count_columns))
                    .chain(values)
                    .collect()
            };

        let header =
            ["label", "name", "cases", "missed", "spurious"].into_iter().take(2 + count_columns);
        let metric_names = self.metrics().iter().map(|metric| metric.name());
        let mut rows = vec![header.chain(metric_names).map(String::from).collect()];
        for (index, class) in
            self.classes_by_id().values().enumerate().skip(self.first_scored_index())
        {
            let ClassPresence { present, missed, spurious } = presence[index];
            let counts = [present, missed, spurious].map(|count| count.to_string());
            rows.push(build_row(&class.format_labels(), &class.name, counts, index));
        }
        let total_counts = || [self.cases.len().to_string(), String::new(), String::new()];
        rows.push(build_row("", "mean", total_counts(), class_ids.len()));
        if self.first_scored_index() == 0 {
            rows.push(build_row("", "without 0", total_counts(), class_ids.len() + 1));
        }

        writeln!(f, "{}", format_heading(self))?;
        let width =
            |column: usize| rows.iter().map(|row: &Vec<String>| row[column].chars().count()).max();
        let widths: Vec<usize> = (0..rows[0].len()).filter_map(width).collect();
        for row in &rows {
            write!(f, "{:>2$}  {:3$}", row[0], row[1], widths[0], widths[1])?;
            row.iter()
                .zip(&widths)
                .skip(2)
                .try_for_each(|(cell, width)| write!(f, "  {cell:>width$}"))?;
            writeln!(f)?;
        }
        if let Some(Pooled { miou, accuracy, kappa }) =
            self.pooled().filter(|_| self.reports_pooled_metrics())
        {
            let [miou, accuracy, kappa] =
                [miou, accuracy, kappa].map(|value| format_value(self, Metric::Iou, value));
            writeln!(
                f,
                "pooled over all cases, including label 0: mIoU {miou}, accuracy {accuracy}, kappa {kappa}"
            )?;
        }
        format_notes(self).iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}
