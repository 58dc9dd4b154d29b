//! The table of supported ONNX operators, with the rules and attributes of each.
//!
//! To add an operator, write its rule in the file of its operator family, add one arm to
//! [`find_operator`], and list it in `docs/onnx.md`.

use candle_core::Tensor;
use rten_onnx::onnx::NodeProto;

use super::{
    constant_folding::{self, fold_binary, fold_comparison, fold_unary},
    context::LoweringContext,
    elementwise::{self, lower_leaky_relu, lower_unary},
    layout_ops, matmul,
    node::{OnnxNode, Value, get_operator_name},
    reductions, spatial_ops,
};
use crate::{
    error::{Result, error},
    graph::UnaryOp,
};

/// Adds the graph nodes that compute an ONNX node which depends on the image.
type LoweringRule = fn(&mut LoweringContext, &OnnxNode) -> Result<Value>;

/// Evaluates an ONNX node whose inputs are all constant.
type FoldingRule = fn(&OnnxNode) -> Result<Tensor>;

/// The rules of an operator. An attribute that is in neither list is rejected by name.
#[derive(Default)]
struct OperatorSpec {
    lowering_rule: Option<LoweringRule>,
    folding_rule: Option<FoldingRule>,
    /// The space-separated attributes whose values the rules apply or check.
    applied_attributes: &'static str,
    /// The space-separated attributes that cannot change the result of inference.
    ignored_attributes: &'static str,
}

/// Starts the specification of an operator that is supported on feature maps.
fn lowered_by(rule: LoweringRule) -> OperatorSpec {
    OperatorSpec { lowering_rule: Some(rule), ..OperatorSpec::default() }
}

/// Starts the specification of an operator that is supported only on constants.
fn folded_by(rule: FoldingRule) -> OperatorSpec {
    OperatorSpec::default().with_folding(rule)
}

impl OperatorSpec {
    fn with_folding(self, rule: FoldingRule) -> OperatorSpec {
        OperatorSpec { folding_rule: Some(rule), ..self }
    }

    fn with_attributes(self, applied_attributes: &'static str) -> OperatorSpec {
        OperatorSpec { applied_attributes, ..self }
    }

    fn with_ignored(self, ignored_attributes: &'static str) -> OperatorSpec {
        OperatorSpec { ignored_attributes, ..self }
    }
}

fn find_operator(name: &str) -> Option<OperatorSpec> {
    Some(match name {
        // Convolution, pooling and resizing. A convolution's kernel_shape repeats its weight shape.
        "Conv" => lowered_by(spatial_ops::lower_conv)
            .with_attributes("auto_pad dilations group pads strides")
            .with_ignored("kernel_shape"),
        "ConvTranspose" => lowered_by(spatial_ops::lower_conv)
            .with_attributes("auto_pad dilations group output_padding output_shape pads strides")
            .with_ignored("kernel_shape"),
        // storage_order applies only to the indices output, which is rejected.
        "MaxPool" => lowered_by(spatial_ops::lower_pool)
            .with_attributes("auto_pad ceil_mode dilations kernel_shape pads strides")
            .with_ignored("storage_order"),
        "AveragePool" => lowered_by(spatial_ops::lower_pool).with_attributes(
            "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        ),
        // The ignored attributes apply only to modes that are rejected.
        "Resize" => lowered_by(spatial_ops::lower_resize)
            .with_attributes(
                "antialias axes coordinate_transformation_mode keep_aspect_ratio_policy mode \
                 nearest_mode",
            )
            .with_ignored("cubic_coeff_a exclude_outside extrapolation_value"),

        // Matrix products.
        "MatMul" => lowered_by(matmul::lower_matmul),
        "Gemm" => lowered_by(matmul::lower_gemm).with_attributes("alpha beta transA transB"),
        "Einsum" => lowered_by(matmul::lower_einsum).with_attributes("equation"),

        // Normalizations and reductions. momentum applies only in training, and stash_type has no
        // effect because intermediate values are always f32 or wider.
        "BatchNormalization" => lowered_by(reductions::lower_batch_norm)
            .with_attributes("epsilon training_mode")
            .with_ignored("momentum"),
        "InstanceNormalization" => {
            lowered_by(reductions::lower_group_norm).with_attributes("epsilon")
        }
        "GroupNormalization" => lowered_by(reductions::lower_group_norm)
            .with_attributes("epsilon num_groups")
            .with_ignored("stash_type"),
        "LayerNormalization" => lowered_by(reductions::lower_layer_norm)
            .with_attributes("axis epsilon")
            .with_ignored("stash_type"),
        "Softmax" | "LogSoftmax" => lowered_by(reductions::lower_softmax).with_attributes("axis"),
        "GlobalAveragePool" => lowered_by(reductions::lower_reduce),
        "ReduceMean" | "ReduceSum" | "ReduceL2" => lowered_by(reductions::lower_reduce)
            .with_attributes("axes keepdims noop_with_empty_axes"),
        // The label map has the image's axes whatever keepdims is.
        "ArgMax" => lowered_by(reductions::lower_argmax)
            .with_attributes("axis select_last_index")
            .with_ignored("keepdims"),

        // Activations and arithmetic.
        "Relu" => lowered_by(|context, node| lower_leaky_relu(context, node, 0.0)),
        "LeakyRelu" => lowered_by(|context, node| {
            lower_leaky_relu(context, node, node.float_attribute("alpha", 0.01))
        })
        .with_attributes("alpha"),
        "Abs" => lowered_by(|context, node| lower_leaky_relu(context, node, -1.0)),
        "PRelu" => lowered_by(elementwise::lower_prelu),
        "Elu" => lowered_by(elementwise::lower_elu).with_attributes("alpha"),
        "Gelu" => lowered_by(elementwise::lower_gelu).with_attributes("approximate"),
        "Sigmoid" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Sigmoid)),
        "Tanh" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Tanh)),
        "Erf" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Erf)),
        "HardSwish" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::HardSwish)),
        "HardSigmoid" => lowered_by(elementwise::lower_hard_sigmoid).with_attributes("alpha beta"),
        "Clip" => lowered_by(elementwise::lower_clip),
        "Sqrt" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Sqrt))
            .with_folding(|node| fold_unary(node, f64::sqrt)),
        "Reciprocal" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Reciprocal))
            .with_folding(|node| fold_unary(node, f64::recip)),
        "Exp" => lowered_by(|context, node| lower_unary(context, node, UnaryOp::Exp))
            .with_folding(|node| fold_unary(node, f64::exp)),
        "Neg" => lowered_by(elementwise::lower_neg).with_folding(|node| fold_unary(node, |x| -x)),
        "Pow" => {
            lowered_by(elementwise::lower_pow).with_folding(|node| fold_binary(node, f64::powf))
        }
        "Add" => lowered_by(elementwise::lower_arithmetic)
            .with_folding(|node| fold_binary(node, |a, b| a + b)),
        "Sub" => lowered_by(elementwise::lower_arithmetic)
            .with_folding(|node| fold_binary(node, |a, b| a - b)),
        "Mul" => lowered_by(elementwise::lower_arithmetic)
            .with_folding(|node| fold_binary(node, |a, b| a * b)),
        "Div" => lowered_by(elementwise::lower_arithmetic)
            .with_folding(|node| fold_binary(node, |a, b| a / b)),
        "Identity" => lowered_by(|_, node| node.input(0).cloned())
            .with_folding(|node| node.constant_input(0).cloned()),
        // ratio and seed apply only in training.
        "Dropout" => lowered_by(elementwise::lower_dropout).with_ignored("ratio seed"),
        // The ignored attributes apply only to data types that are rejected.
        "Cast" => lowered_by(elementwise::lower_cast)
            .with_folding(constant_folding::fold_cast)
            .with_attributes("to")
            .with_ignored("saturate round_mode"),

        // Operators that rearrange values.
        "Reshape" => create_reshape_spec().with_attributes("allowzero"),
        "Flatten" => create_reshape_spec().with_attributes("axis"),
        "Squeeze" | "Unsqueeze" => create_reshape_spec().with_attributes("axes"),
        "Transpose" => lowered_by(layout_ops::lower_transpose)
            .with_folding(constant_folding::fold_transpose)
            .with_attributes("perm"),
        "Slice" | "Tile" => create_selection_spec(),
        // num_outputs repeats the number of the node's outputs.
        "Split" => {
            create_selection_spec().with_attributes("axis split").with_ignored("num_outputs")
        }
        "Gather" => create_selection_spec().with_attributes("axis"),
        "Pad" => create_selection_spec().with_attributes("mode"),
        "Expand" => {
            lowered_by(layout_ops::lower_expand).with_folding(constant_folding::fold_expand)
        }
        "Concat" => lowered_by(layout_ops::lower_concat)
            .with_folding(constant_folding::fold_concat)
            .with_attributes("axis"),
        "Shape" => lowered_by(|_, node| constant_folding::fold_shape(node).map(Value::Constant))
            .with_folding(constant_folding::fold_shape)
            .with_attributes("start end"),

        // Operators on constants only. A boolean is the integer 0 or 1.
        "Constant" => folded_by(constant_folding::fold_constant)
            .with_attributes("value value_float value_floats value_int value_ints"),
        "ConstantOfShape" => {
            folded_by(constant_folding::fold_constant_of_shape).with_attributes("value")
        }
        "Range" => folded_by(constant_folding::fold_range).with_ignored("stash_type"),
        "GatherND" => {
            folded_by(constant_folding::fold_gather_scatter_nd).with_attributes("batch_dims")
        }
        "ScatterND" => {
            folded_by(constant_folding::fold_gather_scatter_nd).with_attributes("reduction")
        }
        "Where" => folded_by(constant_folding::fold_where),
        "Floor" => folded_by(|node| fold_unary(node, f64::floor)),
        "Ceil" => folded_by(|node| fold_unary(node, f64::ceil)),
        "Sin" => folded_by(|node| fold_unary(node, f64::sin)),
        "Cos" => folded_by(|node| fold_unary(node, f64::cos)),
        "Mod" => folded_by(constant_folding::fold_mod).with_attributes("fmod"),
        "Min" => folded_by(|node| fold_binary(node, f64::min)),
        "Max" | "Or" => folded_by(|node| fold_binary(node, f64::max)),
        "And" => folded_by(|node| fold_binary(node, |a, b| a * b)),
        "Not" => folded_by(constant_folding::fold_not),
        "Equal" => folded_by(|node| fold_comparison(node, |a, b| a == b)),
        "Less" => folded_by(|node| fold_comparison(node, |a, b| a < b)),
        "LessOrEqual" => folded_by(|node| fold_comparison(node, |a, b| a <= b)),
        "Greater" => folded_by(|node| fold_comparison(node, |a, b| a > b)),
        "GreaterOrEqual" => folded_by(|node| fold_comparison(node, |a, b| a >= b)),
        _ => return None,
    })
}

fn create_reshape_spec() -> OperatorSpec {
    lowered_by(layout_ops::lower_reshape).with_folding(constant_folding::fold_reshape)
}

fn create_selection_spec() -> OperatorSpec {
    lowered_by(layout_ops::lower_selection).with_folding(constant_folding::fold_selection)
}

pub fn is_supported_operator(name: &str) -> bool {
    find_operator(name).is_some()
}

/// Describes each attribute of `node` that is neither applied nor ignored.
pub fn find_unsupported_attributes(node: &NodeProto) -> Vec<String> {
    let operator = get_operator_name(node);
    let spec = find_operator(&operator).unwrap_or_default();
    let lists = [spec.applied_attributes, spec.ignored_attributes];
    let is_known = |name: &&str| {
        lists.iter().flat_map(|list| list.split_whitespace()).any(|known| known == *name)
    };
    let names = node.attribute.iter().filter_map(|attribute| attribute.name.as_deref());
    names.filter(|name| !is_known(name)).map(|name| format!("{name} of {operator}")).collect()
}

/// Folds `node` if its inputs are constant and its operator has a folding rule, or else lowers it.
pub fn import_node(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let spec = find_operator(&node.operator).unwrap_or_default();
    let result = match (spec.folding_rule, spec.lowering_rule) {
        (Some(fold), _) if node.is_constant() => fold(node).map(Value::Constant),
        (_, Some(lower)) => lower(context, node),
        _ => Err(error!(
            Unsupported,
            "the operator is supported on constants only, but an input depends on the image"
        )),
    };
    node.check_attribute_types().and(result)
}
