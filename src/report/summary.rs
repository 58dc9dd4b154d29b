//! The heading and notes that the terminal table and the HTML report share.

use std::collections::BTreeSet;

use crate::{
    error::{join_display, pluralize},
    metrics::{CaseScores, Convention, Scores},
};

/// Returns the unit of the distances, or all of their units if the cases differ.
pub fn format_distance_unit(scores: &Scores) -> String {
    let get_unit = |case: &CaseScores| match case.spacing {
        Some(_) => "mm",
        None if case.is_2d => "pixels",
        None => "voxels",
    };
    let units: BTreeSet<&str> = scores.cases.iter().map(get_unit).collect();
    if units.is_empty() { "mm".into() } else { join_display(units, " or ") }
}

/// Returns one line with the convention and the options that affect the scores.
pub fn format_heading(scores: &Scores) -> String {
    let label_mapping = &scores.scorer.label_mapping;
    let unit = format_distance_unit(scores);
    let mut parts = vec![format!("convention {}", scores.convention())];
    if scores.metrics().iter().any(|metric| metric.is_distance()) {
        parts.push(format!("distances in {unit}"));
    }
    let mut tolerances: Vec<f64> = scores
        .class_ids()
        .into_iter()
        .filter_map(|class| scores.get_nsd_tolerance(class))
        .collect();
    if tolerances.iter().all(|tolerance| *tolerance == tolerances[0]) {
        tolerances.truncate(1);
    }
    if !tolerances.is_empty() {
        parts.push(format!("NSD tolerance {} {unit}", join_display(tolerances, ", ")));
    }
    if !label_mapping.ignored.is_empty() {
        let format_label = |&label: &u16| match label.cast_signed() {
            negative @ ..0 => format!("{negative} ({label})"),
            _ => label.to_string(),
        };
        let labels = join_display(label_mapping.ignored.iter().map(format_label), ", ");
        parts.push(format!("ignoring {labels}"));
    }
    for (role, mapping) in
        [("ground-truth", &label_mapping.ground_truth), ("predicted", &label_mapping.predicted)]
    {
        parts
            .extend(mapping.iter().map(|(from, to)| format!("{role} label {from} mapped to {to}")));
    }
    join_display(parts, "; ")
}

/// Returns the caveats that are needed to interpret the means.
pub fn format_notes(scores: &Scores) -> Vec<String> {
    let foreground: Vec<_> =
        scores.class_ids()[1..].iter().map(|&class| scores.count_presence(class)).collect();
    let has_missed = foreground.iter().any(|presence| presence.missed > 0);
    let has_spurious = foreground.iter().any(|presence| presence.spurious > 0);
    let convention = scores.convention();
    let clamps_distances = (scores.metrics().iter())
        .any(|&metric| metric.is_distance() && convention.clamps_infinite_distance(metric));
    let mut notes = vec![];
    if (has_missed || has_spurious) && clamps_distances {
        notes.push(
            "A missed or spurious class has infinite distances; the means use the image's diagonal \
             instead."
                .into(),
        );
    }
    if has_spurious && convention == Convention::Monai {
        notes.push("MONAI excludes spurious classes from Dice and IoU.".into());
    }
    if scores.scorer.label_mapping.ignored.contains(&255)
        && !scores.cases.is_empty()
        && foreground.iter().all(|presence| presence.present == 0)
    {
        notes.push(
            "Only the background is left after ignoring label 255. If 255 is a class, map it to 1 \
             in the ground truth and, if it occurs there, in the predictions."
                .into(),
        );
    }
    if !scores.unscored_errors.is_empty() {
        let cases = pluralize(scores.unscored_errors.len(), "case");
        notes.push(format!("The means exclude {cases} that could not be scored."));
    }
    notes
}
