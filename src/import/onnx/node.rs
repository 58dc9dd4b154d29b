//! Typed access to the inputs and attributes of one ONNX node.

use std::{cell::OnceCell, collections::BTreeMap, path::Path};

use candle_core::{DType, Tensor};
use rten_onnx::onnx::{AttributeProto, AttributeType, NodeProto};

use super::{
    attention::PendingAttention,
    tensor,
    view::{FeatureMap, TensorView},
};
use crate::{
    error::{Result, ensure, error, join_display},
    graph::ArgMaxTies,
};

/// What a named tensor of the ONNX graph is during import.
#[derive(Clone)]
pub enum Value {
    /// A tensor that does not depend on the image. It may depend on the window size.
    Constant(Tensor),
    FeatureMap(FeatureMap),
    /// Attention scores that have not yet been multiplied by the values.
    Attention(Box<PendingAttention>),
    /// The ArgMax of the graph node with this ID. The engine applies it after blending.
    Labels(usize, ArgMaxTies),
}

impl Value {
    pub fn feature_map(node_id: usize, view: TensorView) -> Value {
        Value::FeatureMap(FeatureMap { node_id, view })
    }
}

impl From<PendingAttention> for Value {
    fn from(scores: PendingAttention) -> Value {
        Value::Attention(Box::new(scores))
    }
}

/// The named values and the limits that all nodes of a model share.
pub struct ImportScope<'a> {
    pub values: BTreeMap<String, Value>,
    /// The directory that external weight paths are relative to.
    pub directory: Option<&'a Path>,
    /// The maximum number of values in a computed constant.
    pub max_constant_values: usize,
}

impl ImportScope<'_> {
    /// Adds a constant that is stored in the file, and raises `max_constant_values` by its size.
    pub fn add_initializer(&mut self, name: String, constant: Tensor) {
        self.max_constant_values =
            (self.max_constant_values + constant.elem_count()).min(tensor::MAX_CONSTANT_VALUES);
        self.values.insert(name, Value::Constant(constant));
    }
}

pub fn is_standard_domain(domain: &Option<String>) -> bool {
    matches!(domain.as_deref(), None | Some("" | "ai.onnx"))
}

/// Returns the operator's name, prefixed with its domain unless that is the standard domain.
pub fn get_operator_name(proto: &NodeProto) -> String {
    let name = proto.op_type.clone().unwrap_or_default();
    match &proto.domain {
        Some(domain) if !is_standard_domain(&proto.domain) => format!("{domain}.{name}"),
        _ => name,
    }
}

/// Converts an axis or index that counts from the end if it is negative to one in `0..len`.
pub fn normalize_index(index: i64, len: usize) -> Result<usize> {
    ensure!(
        (-(len as i64)..len as i64).contains(&index),
        Invalid,
        "the index or axis {index} is out of range for length {len}"
    );
    Ok(index.rem_euclid(len as i64) as usize)
}

pub struct OnnxNode<'a> {
    pub operator: String,
    /// The index of the output that is being imported.
    pub output_index: usize,
    pub output_count: usize,
    proto: &'a NodeProto,
    /// An omitted optional input is `None`.
    inputs: Vec<Option<&'a Value>>,
    scope: &'a ImportScope<'a>,
    /// The name of the first attribute that was read as another type than it has.
    mistyped_attribute: OnceCell<String>,
}

impl<'a> OnnxNode<'a> {
    pub fn new(proto: &'a NodeProto, output_index: usize, scope: &'a ImportScope) -> Result<Self> {
        let look_up = |name: &String| match scope.values.get(name) {
            _ if name.is_empty() => Ok(None),
            None => Err(error!(
                Unsupported,
                "the input '{name}' is not the first output of an earlier node"
            )),
            value => Ok(value),
        };
        let inputs = proto.input.iter().map(look_up).collect::<Result<_>>()?;
        let output_count = proto.output.len();
        Ok(OnnxNode {
            operator: get_operator_name(proto),
            output_index,
            output_count,
            proto,
            inputs,
            scope,
            mistyped_attribute: OnceCell::new(),
        })
    }

    /// Returns `dims` if a constant of that shape is within the limits. Call it before allocating.
    pub fn check_constant_size<D: AsRef<[usize]>>(&self, dims: D) -> Result<D> {
        tensor::check_dims(dims.as_ref(), self.scope.max_constant_values).map(|()| dims)
    }

    pub fn is_constant(&self) -> bool {
        self.inputs.iter().flatten().all(|value| matches!(value, Value::Constant(_)))
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// Returns whether an optional input is present. An empty tensor counts as omitted.
    pub fn has_input(&self, index: usize) -> bool {
        self.input(index).is_ok_and(
            |value| !matches!(value, Value::Constant(constant) if constant.elem_count() == 0),
        )
    }

    pub fn input(&self, index: usize) -> Result<&'a Value> {
        self.inputs
            .get(index)
            .copied()
            .flatten()
            .ok_or_else(|| error!(Invalid, "the required input {index} is missing"))
    }

    pub fn input_dims(&self, index: usize) -> Result<&'a [usize]> {
        match self.input(index)? {
            Value::Constant(tensor) => Ok(tensor.dims()),
            Value::FeatureMap(feature_map) => Ok(&feature_map.view.dims),
            Value::Attention(scores) => Ok(&scores.dims),
            Value::Labels(..) => Err(error!(
                Unsupported,
                "input {index} is the result of an ArgMax; export the model with logits \
                 as its output"
            )),
        }
    }

    pub fn constant_input(&self, index: usize) -> Result<&'a Tensor> {
        match self.input(index)? {
            Value::Constant(tensor) => Ok(tensor),
            _ => {
                Err(error!(Unsupported, "input {index} depends on the image; expected a constant"))
            }
        }
    }

    /// Returns an input that is a feature map, with any view.
    pub fn feature_map_input(&self, index: usize) -> Result<&'a FeatureMap> {
        match self.input(index)? {
            Value::FeatureMap(feature_map) => Ok(feature_map),
            _ => Err(error!(
                Unsupported,
                "input {index}, of shape {:?}, is a constant or attention scores; \
                 expected a feature map",
                self.input_dims(index)?
            )),
        }
    }

    /// Returns the `axis` attribute as a non-negative axis of the first input.
    pub fn axis_attribute(&self, default: i64) -> Result<usize> {
        normalize_index(self.int_attribute("axis", default), self.input_dims(0)?.len())
    }

    /// Returns the values of a constant input, which must have exactly `count` of them.
    pub fn floats_exact(&self, index: usize, count: usize) -> Result<Vec<f32>> {
        let values = self.floats_input(index)?;
        ensure!(
            values.len() == count,
            Invalid,
            "input {index} has {} values; expected {count}",
            values.len()
        );
        Ok(values)
    }

    /// Returns a constant input as sizes. A negative size wraps to one that exceeds every limit.
    pub fn sizes_input(&self, index: usize) -> Result<Vec<usize>> {
        Ok(self.ints_input(index)?.into_iter().map(|size| size as usize).collect())
    }

    pub fn floats_input(&self, index: usize) -> Result<Vec<f32>> {
        Ok(self.constant_input(index)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    pub fn ints_input(&self, index: usize) -> Result<Vec<i64>> {
        Ok(self.constant_input(index)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1()?)
    }

    /// Returns an optional list that is input `index` in some opsets and attribute
    /// `name` in others.
    pub fn ints_input_or_attribute(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        if self.has_input(index) {
            self.ints_input(index).map(Some)
        } else {
            Ok(self.ints_attribute(name).map(<[_]>::to_vec))
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&'a AttributeProto> {
        self.proto.attribute.iter().find(|attribute| attribute.name.as_deref() == Some(name))
    }

    /// Like [`Self::attribute`], but records a wrong type for [`Self::check_attribute_types`].
    fn typed_attribute(&self, name: &str, expected: AttributeType) -> Option<&'a AttributeProto> {
        let attribute = self.attribute(name)?;
        if attribute.r#type.is_some_and(|actual| actual != expected) {
            self.mistyped_attribute.get_or_init(|| name.into());
        }
        Some(attribute)
    }

    /// Fails if an attribute that was read has the wrong type.
    pub fn check_attribute_types(&self) -> Result<()> {
        self.mistyped_attribute.get().map_or(Ok(()), |name| Err(error!(CorruptFile, "the attribute {name} does not have the type that the ONNX schema requires; export the model again")))
    }

    pub fn int_attribute(&self, name: &str, default: i64) -> i64 {
        self.typed_attribute(name, AttributeType::INT)
            .map_or(default, |attribute| attribute.i.unwrap_or(0))
    }

    pub fn float_attribute(&self, name: &str, default: f32) -> f32 {
        self.typed_attribute(name, AttributeType::FLOAT)
            .map_or(default, |attribute| attribute.f.unwrap_or(0.0))
    }

    pub fn string_attribute(&self, name: &str, default: &'a str) -> &'a str {
        self.typed_attribute(name, AttributeType::STRING)
            .and_then(|attribute| attribute.s.as_deref())
            .unwrap_or(default)
    }

    /// Reads a string attribute that must be one of `choices`. The first is the default.
    pub fn choice_attribute(&self, name: &str, choices: &[&'a str]) -> Result<&'a str> {
        let value = self.string_attribute(name, choices[0]);
        ensure!(
            choices.contains(&value),
            Unsupported,
            "{name} is \"{value}\", but expected one of {}",
            join_display(choices.iter().map(|choice| format!("{choice:?}")), ", ")
        );
        Ok(value)
    }

    pub fn ints_attribute(&self, name: &str) -> Option<&'a [i64]> {
        self.typed_attribute(name, AttributeType::INTS).map(|attribute| &attribute.ints[..])
    }

    pub fn tensor_attribute(&self, name: &str) -> Result<Option<Tensor>> {
        let proto = self.attribute(name).and_then(|attribute| attribute.t.as_ref());
        proto.map(|proto| tensor::load_tensor(proto, self.scope.directory)).transpose()
    }
}
