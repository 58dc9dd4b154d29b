//! Sets options from Python keyword arguments.

use std::ffi::OsString;

use pyo3::{exceptions::PyTypeError, prelude::*};

use super::exceptions::SlabwiseError;
use crate::commands::option_field::{OptionField, OptionKind, Options};

/// Pairs of a name and its value as text. A list option may occur more than once.
pub type Keywords = Vec<(String, OsString)>;

/// Lists the keywords that set `field`.
fn list_names(field: &OptionField) -> Vec<String> {
    let negation = (field.kind == OptionKind::Negatable).then(|| format!("no_{}", field.name));
    [field.name].into_iter().chain(field.alias).map(String::from).chain(negation).collect()
}

/// Lists every keyword that `T` accepts.
pub fn list_keywords<T: Options>() -> Vec<String> {
    T::default().list_fields().iter().flat_map(list_names).collect()
}

/// Raises `TypeError` for an unknown keyword, and `SlabwiseError` for an invalid or missing value.
pub fn parse_keywords<T: Options>(keywords: Keywords) -> PyResult<T> {
    let mut options = T::default();
    let mut fields = options.list_fields();
    let names: Vec<Vec<String>> = fields.iter().map(list_names).collect();
    for (name, value) in &keywords {
        let Some(index) = names.iter().position(|names| names.contains(name)) else {
            return Err(unknown_keyword_error(name, names.iter().flatten()));
        };
        let field = &mut fields[index];
        let is_negation = field.kind == OptionKind::Negatable && name != field.name;
        let result = match value.to_str() {
            _ if !is_negation => field.set(value),
            Some("true") => field.set("false"),
            Some("false") => Ok(()),
            _ => Err("expected true or false".into()),
        };
        result.map_err(|message| {
            SlabwiseError::new_err(format!(
                "invalid value '{}' for `{name}=`: {message}",
                value.display()
            ))
        })?;
    }
    let is_given = |field: &OptionField| keywords.iter().any(|(name, _)| name == field.name);
    if let Some(field) = fields.iter().find(|field| field.is_required && !is_given(field)) {
        return Err(SlabwiseError::new_err(format!(
            "`{}=` is required and must not be empty",
            field.name
        )));
    }
    drop(fields);
    Ok(options)
}

fn unknown_keyword_error<'a>(name: &str, known_names: impl Iterator<Item = &'a String>) -> PyErr {
    let suggestion = known_names
        .map(|known| (strsim::jaro(name, known), known))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or(String::new(), |(_, known)| format!("; did you mean '{known}'?"));
    PyTypeError::new_err(format!("unexpected keyword argument '{name}'{suggestion}"))
}
