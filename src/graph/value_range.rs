//! Infers the range of a graph's output, to distinguish probabilities from logits.

use super::{BinaryOp, ChannelOp, Graph, Op, Pointwise, UnaryOp};

/// Inclusive bounds on the values of a feature map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ValueRange {
    pub min: f32,
    pub max: f32,
    /// Whether the values derive from a softmax, so that the channels are mutually exclusive.
    pub is_softmax: bool,
}

fn compute_range(values: impl Iterator<Item = f32> + Clone, is_softmax: bool) -> ValueRange {
    let min = values.clone().fold(f32::INFINITY, f32::min);
    ValueRange { min, max: values.fold(f32::NEG_INFINITY, f32::max), is_softmax }
}

/// Propagates the range of each sigmoid and softmax to the output. Returns `None` if the output
/// has no known bounds, as is the case for logits.
pub fn infer_output_range(graph: &Graph) -> Option<ValueRange> {
    let mut ranges: Vec<Option<ValueRange>> = vec![];
    for node in &graph.nodes {
        let inputs: Option<Vec<ValueRange>> =
            node.inputs.iter().map(|&input| ranges[input]).collect();
        ranges.push(match &node.op {
            Op::Channel(ChannelOp::Softmax) => {
                Some(ValueRange { min: 0.0, max: 1.0, is_softmax: true })
            }
            Op::Pointwise(Pointwise::Unary(UnaryOp::Sigmoid)) => {
                Some(ValueRange { min: 0.0, max: 1.0, is_softmax: false })
            }
            op => inputs.and_then(|inputs| propagate_range(op, &inputs)),
        });
    }
    ranges.pop().flatten()
}

fn propagate_range(op: &Op, inputs: &[ValueRange]) -> Option<ValueRange> {
    let is_softmax = inputs.iter().any(|input| input.is_softmax);
    let get_bounds = |input: usize| [inputs[input].min, inputs[input].max];
    Some(match op {
        Op::Resample(_) | Op::MaxPool(_) | Op::Concat => {
            compute_range((0..inputs.len()).flat_map(get_bounds), is_softmax)
        }
        Op::Pointwise(Pointwise::Affine { scale, shift }) => compute_range(
            scale.iter().zip(shift).flat_map(|(a, b)| get_bounds(0).map(|x| a * x + b)),
            is_softmax,
        ),
        Op::Binary(binary) => {
            let combine = |x: f32| {
                get_bounds(1).map(|y| if *binary == BinaryOp::Add { x + y } else { x * y })
            };
            compute_range(get_bounds(0).into_iter().flat_map(combine), is_softmax)
        }
        _ => return None,
    })
}

#[test]
fn ranges_propagate_through_resampling_concatenation_and_averaging() {
    let mut net = crate::graph::synthetic::RandomGraphBuilder::new(0, 2, [1, 4, 4]);
    let unit_range = Some(ValueRange { min: 0.0, max: 1.0, is_softmax: false });
    let sigmoid = net.graph.add_unary(UnaryOp::Sigmoid, 0);
    let resized = net.add_resample(sigmoid, [1, 4, 4]);
    assert_eq!(infer_output_range(&net.graph), unit_range);
    let sum = net.add_binary(BinaryOp::Add, sigmoid, resized);
    assert_eq!(infer_output_range(&net.graph).unwrap().max, 2.0);
    let mean = net.graph.add_scalar_affine(sum, 0.5, 0.0);
    net.add_concat(&[mean, sigmoid]);
    assert_eq!(infer_output_range(&net.graph), unit_range);
    net.add_binary(BinaryOp::Mul, 0, sigmoid);
    assert_eq!(infer_output_range(&net.graph), None, "gated logits are still unbounded");
}
