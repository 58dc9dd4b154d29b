//! Accepts unquoted values in a recipe file, and suggests corrections for misspelled keys.

use crate::error::{Error, error, join_display};

/// Pairs of another tool's parameter name and the equivalent recipe key.
const SYNONYMS: [(&str, &str); 6] = [
    ("roi-size", "window"),
    ("patch-size", "window"),
    ("pixdim", "spacing"),
    ("axcodes", "orientation"),
    ("mode", "blend"),
    ("labels", "classes"),
];

/// Converts values that are not valid TOML, such as `96x96x96`, `RAS` or `True`, to valid ones.
/// Line numbers are preserved.
pub fn quote_bare_values(text: &str) -> String {
    let fix_line = |line: &str| {
        let (key, value) = line.split_once('=').filter(|_| line.parse::<toml::Table>().is_err())?;
        let value = value.split('#').next()?.trim().trim_matches(['(', ')', '“', '”', '‘', '’']);
        let is_bare_character =
            |character: char| character.is_alphanumeric() || " .,+-×".contains(character);
        let is_key = key
            .trim()
            .chars()
            .all(|character| character.is_alphanumeric() || "-_".contains(character));
        (is_key && !value.is_empty() && value.chars().all(is_bare_character)).then(|| {
            match (value.to_lowercase(), value.parse::<f64>()) {
                (word, _) if word == "true" || word == "false" => format!("{key}= {word}"),
                (_, Ok(number)) => format!("{key}= {number}"),
                _ => format!("{key}= \"{value}\""),
            }
        })
    };
    let lines = text.trim_start_matches('\u{feff}').lines();
    join_display(lines.map(|line| fix_line(line).unwrap_or_else(|| line.into())), "\n")
}

/// Formats `error` with its line and, for an unknown key or value, the most similar valid one.
pub fn format_toml_error(error: toml::de::Error) -> Error {
    // serde's message has the unknown name, and then each expected name, between backticks.
    let mut words = error.message().split('`').skip(1).step_by(2);
    let unknown = words.next().unwrap_or_default().to_lowercase().replace('_', "-");
    let synonym = SYNONYMS.iter().find(|(name, _)| *name == unknown);
    let unknown = synonym.map_or(&*unknown, |(_, key)| key);
    let candidates = words.map(|expected| (strsim::jaro(unknown, expected), expected));
    let best_match = candidates
        .filter(|(similarity, _)| *similarity > 0.75)
        .max_by(|(a, _), (b, _)| a.total_cmp(b));
    let text = error.to_string();
    match best_match.zip(text.split_once(", expected")) {
        Some(((_, expected), (prefix, _))) => {
            error!(Invalid, "{prefix}; did you mean `{expected}`?")
        }
        None => error!(Invalid, "{}", text.trim_end()),
    }
}
