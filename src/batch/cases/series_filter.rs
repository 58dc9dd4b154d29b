//! Selects the DICOM series to segment by modality, series number and description.

use serde::{Deserialize, Serialize};

use crate::{
    error::join_display,
    io::dicom::{SeriesInfo, parse_modality},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SeriesFilter {
    /// Modalities, series numbers and substrings of descriptions. An empty list matches every series.
    pub selectors: Vec<String>,
    /// The modality that the model declares.
    pub modality: Option<String>,
    pub allows_partial_series: bool,
}

impl SeriesFilter {
    /// Returns the reason to skip a series, or `None` to keep it. A selector that equals one of the
    /// series' attributes overrides the model's modality; a substring of its description does not.
    pub(super) fn find_skip_reason(&self, info: &SeriesInfo) -> Option<String> {
        let description = info.description.to_lowercase();
        let is_exact_match = |selector: &String| {
            parse_modality(selector).unwrap_or(selector).eq_ignore_ascii_case(&info.modality)
                || selector.parse().ok().is_some_and(|number| info.number == Some(number))
                || selector.to_lowercase() == description
        };
        let is_partial_match = |selector: &String| {
            let is_text = selector.parse::<i64>().is_err() && parse_modality(selector).is_none();
            is_text && description.contains(&selector.to_lowercase())
        };
        // An unreadable file has no attributes. It is kept, so that it fails with an error message.
        if self.selectors.iter().any(is_exact_match) || *info == SeriesInfo::default() {
            return None;
        }
        let number = info.number.map_or_default(|number| format!(" {number}"));
        let series = format!("is the {} series{number} \"{}\"", info.modality, info.description);
        if !self.selectors.is_empty() && !self.selectors.iter().any(is_partial_match) {
            return Some(format!(
                "{series}, and is not selected by `series=\"{}\"`",
                join_display(&self.selectors, ",")
            ));
        }
        let is_stated = !matches!(info.modality.as_str(), "" | "OT");
        let expected =
            self.modality.as_ref().filter(|expected| is_stated && **expected != info.modality)?;
        Some(format!(
            "{series}, but the model expects {expected}; select it with `series=` to segment it"
        ))
    }
}
