//! Objects in the configuration files of other tools. Keys are consumed as they are read, so that
//! [`ConfigObject::reject_remaining`] finds every key that no code has handled.

use std::{fs, path::Path};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{
    error::{PathContext, Result, ensure, error, join_display},
    system::python_json,
};

/// An object of a JSON or YAML file.
#[derive(Clone, PartialEq)]
pub struct ConfigObject {
    /// The name of the object in error messages.
    pub name: String,
    /// The entries that have not been consumed.
    pub entries: Map<String, Value>,
}

/// Replaces floats such as `40.0` with integers, which deserialize as either type.
fn normalize_numbers(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(normalize_numbers).collect(),
        _ => match value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15) {
            Some(number) => (number as i64).into(),
            None => value.clone(),
        },
    }
}

impl ConfigObject {
    pub fn new(name: impl Into<String>, entries: Map<String, Value>) -> ConfigObject {
        ConfigObject { name: name.into(), entries }
    }

    pub fn read(path: &Path) -> Result<ConfigObject> {
        let text = fs::read_to_string(path).with_path(path)?;
        let entries = match path.extension().is_some_and(|extension| extension == "json") {
            true => python_json::parse(&text).map_err(|error| {
                error!(CorruptFile, source = error, "the file is not valid JSON: {error}")
            }),
            false => serde_saphyr::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| error!(CorruptFile, "the file is not valid YAML: {error}")),
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(ConfigObject::new(name, entries.with_path(path)?))
    }

    pub fn contains(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// Deserializes `value`. The error names `key`.
    pub fn convert<T: DeserializeOwned>(&self, key: &str, value: &Value) -> Result<T> {
        T::deserialize(normalize_numbers(value)).map_err(|error| {
            error!(
                Unsupported,
                source = error,
                "{} with {key} = {value} is not supported ({error})",
                self.name
            )
        })
    }

    /// Deserializes a list, or a scalar as a list of one item.
    pub fn convert_list<T: DeserializeOwned>(&self, key: &str, value: &Value) -> Result<Vec<T>> {
        match value {
            Value::Array(_) => self.convert(key, value),
            scalar => Ok(vec![self.convert(key, scalar)?]),
        }
    }

    /// Consumes `key`. Returns `None` if it is missing or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.entries.shift_remove(key).unwrap_or_default();
        self.convert(key, &value)
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?
            .ok_or_else(|| error!(Invalid, "the required key {key} is missing from {}", self.name))
    }

    pub fn require_object(&mut self, key: &str) -> Result<ConfigObject> {
        Ok(ConfigObject::new(key, self.require(key)?))
    }

    /// Consumes `key`. Returns an empty object if it is missing or null.
    pub fn take_object(&mut self, key: &str) -> Result<ConfigObject> {
        Ok(ConfigObject::new(key, self.take(key)?.unwrap_or_default()))
    }

    /// Consumes `key`, and rejects it unless it is missing, null or one of `supported`.
    pub fn expect(&mut self, key: &str, supported: &[Value]) -> Result<()> {
        let value = self.take::<Value>(key)?.unwrap_or_default();
        self.check_supported(key, &value, supported)
    }

    /// Rejects a `value` of `key` that is neither null nor one of `supported`.
    pub fn check_supported(&self, key: &str, value: &Value, supported: &[Value]) -> Result<()> {
        ensure!(
            value.is_null() || supported.contains(value),
            Unsupported,
            "{} with {key} = {value} is not supported (expected {})",
            self.name,
            if supported.is_empty() { "null".into() } else { join_display(supported, " or ") }
        );
        Ok(())
    }

    /// Consumes the space-separated `keys`, which have no effect on inference.
    pub fn ignore(&mut self, keys: &str) {
        self.entries.retain(|key, _| !keys.split_whitespace().any(|ignored| ignored == key));
    }

    pub fn reject_remaining(&self) -> Result<()> {
        let keys = join_display(self.entries.keys(), " and ");
        ensure!(self.entries.is_empty(), Unsupported, "{} with {keys} is not supported", self.name);
        Ok(())
    }
}

/// Collects the features of a model that are not supported, so that one error names them all.
#[derive(Default)]
pub struct UnsupportedFeatures(Vec<String>);

impl UnsupportedFeatures {
    pub fn collect<T>(&mut self, result: Result<T>) -> Option<T> {
        let message = result.as_ref().err().map(ToString::to_string);
        self.0.extend(message.filter(|message| !self.0.contains(message)));
        result.ok()
    }

    pub fn into_result(self, documentation_page: &str) -> Result<()> {
        ensure!(
            self.0.is_empty(),
            Unsupported,
            "slabwise cannot reproduce the model: {}. See {documentation_page} for the supported \
             features and the alternatives",
            join_display(&self.0, "; ")
        );
        Ok(())
    }
}
