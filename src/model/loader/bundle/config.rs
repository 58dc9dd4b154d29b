//! Resolves the references and expressions in a bundle's configuration.
//!
//! No Python code is executed. `$` expressions can contain only literals, references, string
//! concatenation and `a if b else c`. Any other expression is an error when its value is needed.

use std::cell::Cell;

use serde_json::Value;

use crate::{
    error::{Result, ensure, error},
    model::loader::config_object::ConfigObject,
};

/// Limits the recursion of cyclic references.
const MAX_REFERENCE_DEPTH: usize = 32;
/// Limits the total work, because nested references can expand exponentially.
const MAX_COPIED_VALUES: usize = 1 << 18;

pub struct BundleConfig {
    pub root: ConfigObject,
    copied_value_count: Cell<usize>,
}

impl BundleConfig {
    pub fn new(root: ConfigObject) -> BundleConfig {
        BundleConfig { root, copied_value_count: Cell::new(0) }
    }

    /// Evaluates `value` if it is a reference or an expression. Nested values stay unresolved.
    pub fn dereference(&self, value: &Value, depth: usize) -> Result<Value> {
        self.copied_value_count
            .set(self.copied_value_count.get() + 1 + value.to_string().len() / 16);
        ensure!(
            depth < MAX_REFERENCE_DEPTH && self.copied_value_count.get() < MAX_COPIED_VALUES,
            LimitExceeded,
            "the references form a cycle, or exceed the limit of {MAX_REFERENCE_DEPTH} levels or {MAX_COPIED_VALUES} values"
        );
        match value.as_str().and_then(|text| text.split_at_checked(1)) {
            Some(("@" | "%", id)) => self.resolve_reference(id, depth + 1),
            Some(("$", expression)) => self.evaluate_expression(expression.trim(), depth + 1),
            _ => Ok(value.clone()),
        }
    }

    fn resolve_reference(&self, id: &str, depth: usize) -> Result<Value> {
        let missing_error =
            || error!(Invalid, "the reference to {id} matches no entry of the configuration");
        let id = id.replace("::", "#");
        let mut keys = id.split('#');
        let first =
            keys.next().and_then(|key| self.root.entries.get(key)).ok_or_else(missing_error)?;
        keys.try_fold(self.dereference(first, depth)?, |outer, key| {
            let inner = outer.get(key).or_else(|| outer.get(key.parse::<usize>().ok()?));
            self.dereference(inner.ok_or_else(missing_error)?, depth)
        })
    }

    fn evaluate_expression(&self, expression: &str, depth: usize) -> Result<Value> {
        let unsupported_error =
            || error!(Unsupported, "the Python expression `{expression}` is not supported");
        let evaluate = |text: &str| {
            self.dereference(&format!("${text}").into(), depth).map_err(|_| unsupported_error())
        };
        if let Some((if_true, rest)) = expression.split_once(" if ")
            && let Some((condition, if_false)) = rest.split_once(" else ")
        {
            return evaluate(if evaluate(condition)?.as_bool().ok_or_else(unsupported_error)? {
                if_true
            } else {
                if_false
            });
        }
        if let Some(negated) = expression.strip_prefix("not ") {
            return Ok((!evaluate(negated)?.as_bool().ok_or_else(unsupported_error)?).into());
        }
        let is_id = |id: &&str| id.chars().all(|c| c.is_alphanumeric() || "_#:".contains(c));
        if let Some(id) = expression.strip_prefix('@').filter(is_id) {
            return self.resolve_reference(id, depth);
        }
        // Moving a network to a device, or into evaluation mode, does not change what it computes.
        if let Some((receiver, arguments)) = [".to(", ".cuda(", ".cpu(", ".eval("]
            .iter()
            .filter_map(|method| expression.rsplit_once(method))
            .max_by_key(|(receiver, _)| receiver.len())
            && receiver.starts_with('@')
            && arguments.ends_with(')')
            && !arguments.contains(").")
        {
            return evaluate(receiver);
        }
        // A constant such as `torch.float32` evaluates to its name.
        if let Some(("torch" | "np" | "numpy", name)) = expression.split_once('.')
            && name.chars().all(char::is_alphanumeric)
        {
            return Ok(name.into());
        }
        let as_json = match expression {
            "True" | "False" => expression.to_lowercase(),
            "None" => "null".into(),
            _ if expression.contains(',') && expression.starts_with('(') => {
                expression.replace('(', "[").replace(')', "]")
            }
            _ => expression.replace('\'', "\""),
        };
        serde_json::from_str(&as_json).or_else(|_| {
            let (first, rest) = expression.split_once('+').ok_or_else(unsupported_error)?;
            match (evaluate(first)?, evaluate(rest)?) {
                (Value::String(first), Value::String(rest)) => Ok((first + &rest).into()),
                _ => Err(unsupported_error()),
            }
        })
    }

    /// Dereferences `value` and, recursively, all values nested in it.
    pub fn resolve(&self, value: &Value, depth: usize) -> Result<Value> {
        let mut value = self.dereference(value, depth)?;
        let inner: Vec<&mut Value> = match &mut value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(map) => map.values_mut().collect(),
            _ => vec![],
        };
        for item in inner {
            *item = self.resolve(item, depth + 1)?;
        }
        Ok(value)
    }
}

#[test]
fn references_and_supported_expressions_are_resolved() {
    use serde_json::json;
    let root = json!({
        "root": "x", "on": {"fine": true}, "sizes": [1, "@sizes#0", "%sizes::1"], "loop": "@loop",
        "file": "$'a.pt' if @on#fine else 'b.pt'",
    });
    let config = BundleConfig::new(ConfigObject::new("a", root.as_object().unwrap().clone()));
    for (text, expected) in [
        ("@sizes", Some(json!([1, 1, 1]))),
        ("$@root + '/models/' + @file", Some(json!("x/models/a.pt"))),
        ("$[1.5, 1.5] if not @on#fine else (3, 3)", Some(json!([3, 3]))),
        ("$__import__('os').system('x')", None),
        ("$@sizes.pop()", None),
        ("@loop", None),
    ] {
        assert_eq!(config.resolve(&text.into(), 0).ok(), expected, "{text}");
    }
}
