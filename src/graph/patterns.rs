//! Replaces subgraphs that exporters emit for GELU, hard swish and layer norm with single nodes.

use super::{BinaryOp, ChannelOp, Graph, Node, Op, Pointwise, UnaryOp};
use crate::error::Result;

/// Matches the two factors of a multiplication. On a match, it adds a replacement node and returns
/// the node's ID.
type Pattern = fn(&mut Graph, usize, usize) -> Option<usize>;

pub fn fuse_patterns(graph: &mut Graph) -> Result<()> {
    graph.rebuild(|graph, Node { op, inputs, shape }, _| {
        let replacement = match (&op, &inputs[..]) {
            (Op::Binary(BinaryOp::Mul), &[a, b]) => {
                [match_gated_activation as Pattern, match_layer_norm]
                    .iter()
                    .find_map(|pattern| pattern(graph, a, b).or_else(|| pattern(graph, b, a)))
            }
            _ => None,
        };
        Ok(replacement.unwrap_or_else(|| graph.push_node(op, &inputs, shape)))
    })
}

/// The expression `scale × root + shift` of the node `root`, with the same values in every channel.
#[derive(Clone, Copy)]
struct AffineExpr {
    root: usize,
    scale: f32,
    shift: f32,
}

fn get_uniform_value(values: &[f32]) -> Option<f32> {
    values.iter().all(|&value| value == values[0]).then_some(values[0])
}

/// Composes the chain of channel-uniform affine operations that ends at `node`. It may be empty.
fn match_affine(graph: &Graph, node: usize) -> AffineExpr {
    let mut expression = AffineExpr { root: node, scale: 1.0, shift: 0.0 };
    while let Node { op: Op::Pointwise(Pointwise::Affine { scale, shift }), inputs, .. } =
        &graph.nodes[expression.root]
        && let Some((scale, shift)) = get_uniform_value(scale).zip(get_uniform_value(shift))
    {
        expression = AffineExpr {
            root: inputs[0],
            scale: expression.scale * scale,
            shift: expression.scale * shift + expression.shift,
        };
    }
    expression
}

/// Returns the operation and the input of `node`, if it is a unary operation.
fn match_unary(graph: &Graph, node: usize) -> Option<(UnaryOp, usize)> {
    match &graph.nodes[node] {
        Node { op: Op::Pointwise(Pointwise::Unary(op)), inputs, .. } => Some((*op, inputs[0])),
        _ => None,
    }
}

/// Returns whether `a` equals `b` up to the rounding of an exported constant.
fn is_close(a: f32, b: f32) -> bool {
    (a - b).abs() <= 1e-6 * b.abs()
}

/// Matches GELU, `x (1 + erf(x / √2)) / 2`, and hard swish, `x clip(x + 3, 0, 6) / 6`, wherever the
/// constant factors are applied.
fn match_gated_activation(graph: &mut Graph, value: usize, gate: usize) -> Option<usize> {
    let value = match_affine(graph, value);
    let outer = match_affine(graph, gate);
    let (gate_op, inner) = match_unary(graph, outer.root)?;
    let inner = match_affine(graph, inner);
    // The activation's argument is `input_scale × root`, and the gate ranges from 0 to `gate_max`.
    let (activation, input_scale, gate_max) = match gate_op {
        UnaryOp::Erf if inner.shift == 0.0 && outer.shift == outer.scale => {
            (UnaryOp::Gelu, inner.scale * std::f32::consts::SQRT_2, 2.0 * outer.scale)
        }
        UnaryOp::Clip(0.0, clip_max)
            if is_close(inner.shift, clip_max / 2.0) && outer.shift == 0.0 =>
        {
            (UnaryOp::HardSwish, 6.0 * inner.scale / clip_max, clip_max * outer.scale)
        }
        _ => return None,
    };
    (value.root == inner.root && value.shift == 0.0 && is_close(input_scale, 1.0)).then(|| {
        let result = graph.add_unary(activation, value.root);
        graph.add_scalar_affine(result, value.scale * gate_max, 0.0)
    })
}

/// If `node` is the mean over the channels of another node, returns that other node.
fn match_channel_mean(graph: &Graph, node: usize) -> Option<usize> {
    let Node { op: Op::Conv(conv), inputs, shape } = &graph.nodes[node] else { return None };
    let input_shape = graph.shape(inputs[0]);
    let weights = conv.weight.flatten_all().ok()?.to_vec1().ok()?;
    let is_mean = weights.len() == input_shape.channels
        && get_uniform_value(&weights)? == 1.0 / input_shape.channels as f32;
    let is_per_voxel = shape.size == input_shape.size && conv.is_1x1();
    (is_mean && is_per_voxel && conv.bias == [0.0]).then_some(inputs[0])
}

/// If `node` is `x − mean(x)`, with the mean over the channels, returns `x`.
fn match_mean_subtraction(graph: &Graph, node: usize) -> Option<usize> {
    let Node { op: Op::Binary(BinaryOp::Add), inputs, .. } = &graph.nodes[node] else {
        return None;
    };
    let AffineExpr { root, scale: -1.0, shift: 0.0 } = match_affine(graph, inputs[1]) else {
        return None;
    };
    match_channel_mean(graph, root).filter(|&source| source == inputs[0])
}

/// Matches layer normalization, `(x − mean) / √(mean((x − mean)²) + ε)`.
fn match_layer_norm(graph: &mut Graph, value: usize, factor: usize) -> Option<usize> {
    let (UnaryOp::Reciprocal, std_dev) = match_unary(graph, factor)? else { return None };
    let (UnaryOp::Sqrt, variance) = match_unary(graph, std_dev)? else { return None };
    let AffineExpr { root, scale: 1.0, shift: epsilon } = match_affine(graph, variance) else {
        return None;
    };
    let square = &graph.nodes[match_channel_mean(graph, root)?];
    let source = match_mean_subtraction(graph, value)?;
    let is_square = matches!(square.op, Op::Binary(BinaryOp::Mul))
        && square.inputs.iter().all(|&input| match_mean_subtraction(graph, input) == Some(source));
    is_square.then(|| graph.add_same_shape(Op::Channel(ChannelOp::LayerNorm(epsilon)), source))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        backend::testing::{assert_close, run_reference_on_random_window},
        graph::synthetic::RandomGraphBuilder,
    };

    fn count_nodes_after_fusion(mut graph: Graph) -> usize {
        let expected = run_reference_on_random_window(&graph);
        fuse_patterns(&mut graph).unwrap();
        assert_close(&run_reference_on_random_window(&graph), &expected, "the fused graph");
        graph.nodes.len()
    }

    #[test]
    fn gated_activations_are_fused_only_if_the_constants_match() {
        let inverse_sqrt_2 = std::f32::consts::FRAC_1_SQRT_2;
        for (inner, op, outer, expected_node_count) in [
            ((inverse_sqrt_2, 0.0), UnaryOp::Erf, (0.5, 0.5), 2),
            ((inverse_sqrt_2, 0.0), UnaryOp::Erf, (1.0, 1.0), 3),
            ((0.7, 0.0), UnaryOp::Erf, (0.5, 0.5), 5),
            ((1.0, 3.0), UnaryOp::Clip(0.0, 6.0), (1.0, 0.0), 3),
            ((1.0 / 6.0, 0.5), UnaryOp::Clip(0.0, 1.0), (1.0, 0.0), 2),
            ((0.2, 0.5), UnaryOp::Clip(0.0, 1.0), (1.0, 0.0), 4),
        ] {
            let mut net = RandomGraphBuilder::new(0, 3, [2, 3, 4]);
            let argument = net.graph.add_scalar_affine(0, inner.0, inner.1);
            let activated = net.graph.add_unary(op, argument);
            let gate = net.graph.add_scalar_affine(activated, outer.0, outer.1);
            net.add_binary(BinaryOp::Mul, gate, 0);
            assert_eq!(
                count_nodes_after_fusion(net.graph),
                expected_node_count,
                "{op:?} of {inner:?}"
            );
        }
    }

    #[test]
    fn layer_norm_is_fused() {
        let mut net = RandomGraphBuilder::new(0, 5, [2, 3, 4]);
        let mean = net.graph.add_channel_projection(0, 1, |_, _| 0.2).unwrap();
        let negated = net.graph.add_scalar_affine(mean, -1.0, 0.0);
        let centered = net.add_binary(BinaryOp::Add, 0, negated);
        let square = net.add_binary(BinaryOp::Mul, centered, centered);
        let variance = net.graph.add_channel_projection(square, 1, |_, _| 0.2).unwrap();
        let variance_plus_epsilon = net.graph.add_scalar_affine(variance, 1.0, 0.1);
        let std_dev = net.graph.add_unary(UnaryOp::Sqrt, variance_plus_epsilon);
        let factor = net.graph.add_unary(UnaryOp::Reciprocal, std_dev);
        net.add_binary(BinaryOp::Mul, centered, factor);
        assert_eq!(count_nodes_after_fusion(net.graph), 2);
    }
}
