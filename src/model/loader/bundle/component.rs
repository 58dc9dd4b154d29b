//! Reads the constructor arguments of a class that a bundle instantiates.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::BundleConfig;
use crate::{
    error::{Result, ensure, error},
    model::loader::config_object::ConfigObject,
};

/// The arguments that MONAI's parser handles itself, and that do not reach the constructor.
const PARSER_ARGUMENTS: &str = "_desc_ _requires_";

/// An object with a `_target_` in a bundle's configuration.
pub struct Component<'a> {
    config: &'a BundleConfig,
    /// The arguments that have not been consumed, with their references unresolved.
    pub arguments: ConfigObject,
    /// Whether the class belongs to the `monai` package.
    pub is_built_in: bool,
}

impl<'a> Component<'a> {
    /// Lists the enabled components that `value` resolves to: a single component, or the items of
    /// a list or of a Compose, in order.
    pub fn list(
        config: &'a BundleConfig,
        value: &Value,
        depth: usize,
    ) -> Result<Vec<Component<'a>>> {
        let entries = match config.dereference(value, depth)? {
            Value::Object(entries) => entries,
            Value::Array(items) => {
                let lists = items.iter().map(|item| Component::list(config, item, depth + 1));
                return Ok(lists.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect());
            }
            Value::Null => return Ok(vec![]),
            other => {
                return Err(error!(
                    Invalid,
                    "the configuration has {other} instead of a component; expected an object with \
                     a `_target_` key, or a list of such objects"
                ));
            }
        };
        let mut component = Component::new(config, entries)?;
        let is_disabled = match component.take("_disabled_")?.unwrap_or_default() {
            Value::String(text) => text.trim().eq_ignore_ascii_case("true"),
            other => component.to_bool("_disabled_", &other)?,
        };
        if is_disabled {
            return Ok(vec![]);
        }
        component.expect("_mode_", &["default".into()])?;
        if component.name() != "Compose" {
            return Ok(vec![component]);
        }
        let transforms = component.take_unresolved("transforms").unwrap_or_default();
        // Lazy resampling fuses transforms, which changes the voxels. `lazy: null` also allows it.
        ensure!(
            !component.take_null("lazy") && !component.take_flag("lazy")?,
            Unsupported,
            "Compose with lazy is not supported"
        );
        component.finish("map_items unpack_items log_stats overrides")?;
        Component::list(config, &transforms, depth + 1)
    }

    /// A class outside MONAI keeps its module in its name, so it matches no built-in name.
    fn new(config: &'a BundleConfig, entries: Map<String, Value>) -> Result<Component<'a>> {
        let mut arguments = ConfigObject::new("a component", entries);
        let target: String = arguments.require("_target_")?;
        let is_built_in = target.starts_with("monai.") || !target.contains('.');
        arguments.name = match target.rsplit_once('.').filter(|_| is_built_in) {
            Some((_, class_name)) => class_name.into(),
            None => target,
        };
        arguments.ignore(PARSER_ARGUMENTS);
        Ok(Component { config, arguments, is_built_in })
    }

    pub fn name(&self) -> &str {
        &self.arguments.name
    }

    /// The name of a transform without the suffix of its dictionary version.
    pub fn get_transform_name(&self) -> String {
        let name = self.name();
        ["Dict", "d", "D"]
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix))
            .unwrap_or(name)
            .into()
    }

    pub fn take_unresolved(&mut self, key: &str) -> Option<Value> {
        self.arguments.entries.shift_remove(key)
    }

    /// Replaces the references in the argument `key` with their values.
    fn resolve(&mut self, key: &str) -> Result<()> {
        let Some(value) = self.arguments.entries.get(key) else { return Ok(()) };
        let value = self.config.resolve(value, 0);
        let value = value.map_err(|cause| {
            error!(
                Unsupported,
                source = cause,
                "the argument {key} of {} cannot be resolved: {cause}",
                self.name()
            )
        })?;
        self.arguments.entries.insert(key.into(), value);
        Ok(())
    }

    /// Consumes `key`. Returns `None` if it is missing or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.resolve(key)?;
        self.arguments.take(key)
    }

    /// Consumes `key` and returns `true` if it is explicitly null, which can differ from its default.
    pub fn take_null(&mut self, key: &str) -> bool {
        let is_null =
            self.resolve(key).is_ok() && self.arguments.entries.get(key) == Some(&Value::Null);
        is_null && self.take_unresolved(key).is_some()
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.resolve(key)?;
        self.arguments.require(key)
    }

    /// Consumes `key` as a list. A scalar becomes a list of one item.
    pub fn take_list<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<Vec<T>>> {
        self.take(key)?.map(|value| self.arguments.convert_list(key, &value)).transpose()
    }

    /// Consumes an argument that can have one value per dictionary key of the transform, and returns
    /// the value at `key_index`. Returns null if the argument is missing.
    pub fn take_for_key(&mut self, key: &str, key_index: usize) -> Result<Value> {
        let values = self.take_list::<Value>(key)?.unwrap_or_default();
        Ok(values.get(key_index).or(values.first()).cloned().unwrap_or_default())
    }

    /// Like `take_for_key`, but rejects a value that is neither null nor one of `supported`.
    pub fn expect_for_key(
        &mut self,
        key: &str,
        key_index: usize,
        supported: &[Value],
    ) -> Result<()> {
        let value = self.take_for_key(key, key_index)?;
        self.arguments.check_supported(key, &value, supported)
    }

    /// Converts a scalar like Python's `bool`. MONAI does not parse strings, so `"False"` is true.
    pub fn to_bool(&self, key: &str, value: &Value) -> Result<bool> {
        match value {
            Value::Null => Ok(false),
            Value::String(text) => Ok(!text.is_empty()),
            Value::Number(number) => Ok(number.as_f64() != Some(0.0)),
            other => self.arguments.convert(key, other),
        }
    }

    /// Consumes a boolean argument whose default is false.
    pub fn take_flag(&mut self, key: &str) -> Result<bool> {
        let value = self.take(key)?.unwrap_or_default();
        self.to_bool(key, &value)
    }

    pub fn take_flag_for_key(&mut self, key: &str, key_index: usize) -> Result<bool> {
        let value = self.take_for_key(key, key_index)?;
        self.to_bool(key, &value)
    }

    /// Consumes `key`, and rejects it unless it is missing, null or one of `supported`.
    pub fn expect(&mut self, key: &str, supported: &[Value]) -> Result<()> {
        self.resolve(key)?;
        self.arguments.expect(key, supported)
    }

    /// Rejects a `dtype` that would round the values of the key at `key_index`.
    pub fn expect_float_dtype(&mut self, key_index: usize) -> Result<()> {
        self.expect_for_key(
            "dtype",
            key_index,
            &["float32", "float64", "float", "double"].map(Value::from),
        )
    }

    /// Rejects every remaining argument except the space-separated `ignored` ones.
    pub fn finish(&mut self, ignored: &str) -> Result<()> {
        self.arguments.ignore(ignored);
        self.arguments.reject_remaining()
    }

    /// Returns the dictionary keys that a transform applies to. An array transform has none.
    pub fn peek_keys(&mut self) -> Result<Vec<String>> {
        self.resolve("keys")?;
        let keys = self.arguments.entries.get("keys");
        keys.map_or(Ok(vec![]), |keys| self.arguments.convert_list("keys", keys))
    }

    /// Returns the index of `data_key` among the transform's keys, or `None` if the transform does
    /// not modify that entry.
    pub fn take_key_index(&mut self, data_key: &str) -> Result<Option<usize>> {
        let keys = self.take_list::<String>("keys")?.unwrap_or_default();
        self.arguments.ignore("allow_missing_keys");
        let index = keys.iter().position(|key| key == data_key).or(keys.is_empty().then_some(0));
        if index.is_none() {
            // CopyItemsd and ConcatItemsd write to other keys, and a custom class could too.
            let mut targets = self.take_list::<Value>("names")?.unwrap_or_default();
            targets.extend(self.take::<Value>("name")?);
            let is_unrelated = self.is_built_in && !targets.contains(&data_key.into());
            ensure!(is_unrelated, Unsupported, "the transform {} is not supported", self.name());
        }
        Ok(index)
    }
}
