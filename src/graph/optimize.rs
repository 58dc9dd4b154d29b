//! Graph rewrites that save computation and change the result only by rounding.

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::{
    Attention, Conv, ConvGeometry, Graph, Node, Op, Pointwise, TokenGroups, ops::ResampledNode,
    patterns,
};
use crate::error::Result;

/// Takes a producer node and its only consumer. It may modify the producer, and returns whether
/// that has made the consumer redundant.
type Rewrite = fn(&mut Node, &Node) -> Result<bool>;

const REWRITES: &[Rewrite] = &[fold_affine_into_conv, merge_affines, drop_bias_before_norm];

pub fn optimize_graph(graph: &mut Graph) -> Result<()> {
    patterns::fuse_patterns(graph)?;
    REWRITES.iter().try_for_each(|&rewrite| apply_rewrite(graph, rewrite))?;
    graph.rebuild(hoist_conv_before_upsample)
}

/// Rewrites a 1×1 convolution of upsampled feature maps, as in the heads of SegFormer and DeepLab,
/// to a sum of convolutions that run before the upsampling.
fn hoist_conv_before_upsample(graph: &mut Graph, node: Node, _: bool) -> Result<usize> {
    let input = &graph.nodes[node.inputs[0]];
    let shape = node.shape;
    let parts = if let Op::Concat = input.op { input.inputs.clone() } else { node.inputs.clone() };
    // If a part has few channels, upsampling the convolution's output costs more than it saves.
    let should_hoist = |&part: &usize| {
        let Node { op, inputs, shape: part_shape } = &graph.nodes[part];
        matches!(op, Op::Resample(_))
            && 4 * graph.shape(inputs[0]).voxel_count() <= part_shape.voxel_count()
            && part_shape.channels >= shape.channels.min(64)
    };
    let conv = match &node.op {
        Op::Conv(conv)
            if conv.is_1x1()
                && input.shape.size == shape.size
                && parts.iter().any(should_hoist) =>
        {
            conv
        }
        _ => return Ok(graph.push_node(node.op, &node.inputs, shape)),
    };
    let mut channel_offset = 0;
    let mut hoisted = vec![];
    let mut remaining = vec![];
    for part in parts {
        let columns = conv.weight.narrow(1, channel_offset, graph.shape(part).channels)?;
        channel_offset += graph.shape(part).channels;
        if should_hoist(&part) { &mut hoisted } else { &mut remaining }.push((part, columns));
    }
    let mut sum = None;
    let mut add_term = |graph: &mut Graph, term| {
        sum = Some(sum.map_or(Ok(term), |sum| graph.add_sum(sum, term))?);
        Ok::<_, crate::Error>(())
    };
    for (part, weight) in hoisted {
        let ResampledNode { source, taps } = graph.as_resampling(part);
        let source_size = graph.shape(source).size;
        let projected = graph.add_conv(source, conv.geometry, source_size, &weight, 1, None)?;
        let upsampled = graph.push_node(Op::Resample(taps), &[projected], shape);
        add_term(graph, upsampled)?;
    }
    if !remaining.is_empty() {
        let (inputs, weights): (Vec<usize>, Vec<Tensor>) = remaining.into_iter().unzip();
        let concatenated = graph.add_concat(&inputs)?;
        let weight = Tensor::cat(&weights, 1)?;
        let projected =
            graph.add_conv(concatenated, conv.geometry, shape.size, &weight, 1, None)?;
        add_term(graph, projected)?;
    }
    Ok(graph.add_affine(
        sum.expect("at least one part was hoisted"),
        vec![1.0; shape.channels],
        conv.bias.clone(),
    ))
}

fn apply_rewrite(graph: &mut Graph, rewrite: Rewrite) -> Result<()> {
    graph.rebuild(|graph, node, is_only_consumer| {
        let producer = node.inputs[0];
        let is_redundant = is_only_consumer && rewrite(&mut graph.nodes[producer], &node)?;
        Ok(if is_redundant { producer } else { graph.push_node(node.op, &node.inputs, node.shape) })
    })
}

fn scale_and_shift(values: &mut [f32], scale: &[f32], shift: &[f32]) {
    for (value, (scale, shift)) in values.iter_mut().zip(scale.iter().zip(shift)) {
        *value = *value * scale + shift;
    }
}

/// Folds an affine operation, typically a batch norm, into the weights and bias of a convolution.
fn fold_affine_into_conv(producer: &mut Node, node: &Node) -> Result<bool> {
    let (Op::Conv(conv), Op::Pointwise(Pointwise::Affine { scale, shift })) =
        (&mut producer.op, &node.op)
    else {
        return Ok(false);
    };
    let factors = Tensor::from_slice(scale, (scale.len(), 1, 1), &Device::Cpu)?;
    conv.weight = conv.weight.broadcast_mul(&factors)?;
    scale_and_shift(&mut conv.bias, scale, shift);
    Ok(true)
}

fn merge_affines(producer: &mut Node, node: &Node) -> Result<bool> {
    let (
        Op::Pointwise(Pointwise::Affine { scale: first_scale, shift: first_shift }),
        Op::Pointwise(Pointwise::Affine { scale, shift }),
    ) = (&mut producer.op, &node.op)
    else {
        return Ok(false);
    };
    first_scale.iter_mut().zip(scale).for_each(|(first, second)| *first *= second);
    scale_and_shift(first_shift, scale, shift);
    Ok(true)
}

/// Zeroes the bias of a convolution before an instance norm, which subtracts it anyway. An all-zero
/// window then stays exactly zero. With the bias, each norm would multiply the rounding error of
/// the previous one by 1/√ε.
fn drop_bias_before_norm(producer: &mut Node, node: &Node) -> Result<bool> {
    if let (Op::Conv(conv), Op::Norm(norm)) = (&mut producer.op, &node.op)
        && norm.groups == node.shape.channels
    {
        conv.bias.fill(0.0);
    }
    Ok(false)
}

/// Permutes the spatial axes of every node: new axis `n` is old axis `axes[n]`.
pub fn permute_axes(graph: &mut Graph, axes: [usize; 3]) -> Result<()> {
    let permute = |values: &mut [usize; 3]| *values = axes.map(|axis| values[axis]);
    let permute_geometry =
        |ConvGeometry { kernel, stride, dilation, pad, .. }: &mut ConvGeometry| {
            [kernel, stride, dilation, pad].into_iter().for_each(permute);
        };
    let [a, b, c] = axes;
    graph.nodes.par_iter_mut().try_for_each(|node| {
        permute(&mut node.shape.size);
        match &mut node.op {
            Op::Conv(Conv { geometry, weight, .. }) => {
                let [depth, height, width] = geometry.kernel;
                let kernels = weight.reshape(((), depth, height, width))?;
                *weight = kernels.permute([0, a + 1, b + 1, c + 1])?.reshape(weight.shape())?;
                permute_geometry(geometry);
            }
            Op::MaxPool(geometry) => permute_geometry(geometry),
            Op::Resample(taps) => *taps = axes.map(|axis| std::mem::take(&mut taps[axis])),
            Op::AddConstant(values) => *values = values.permute([a, b, c, 3])?.contiguous()?,
            Op::Attention(Attention { queries, keys, .. }) => {
                for TokenGroups { origins, offsets } in [queries, keys] {
                    origins.iter_mut().chain(offsets).for_each(permute);
                }
            }
            Op::Input
            | Op::Norm(_)
            | Op::Pointwise(_)
            | Op::Binary(_)
            | Op::Concat
            | Op::Channel(_)
            | Op::GlobalPool(_) => {}
        }
        Ok(())
    })
}

/// The parameters of a 1×1 convolution that was removed from the end of a graph.
pub struct HeadWeights {
    /// One row of class weights per input feature.
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

/// Removes a final 1×1 convolution that has more output than input channels. The engine then
/// blends its input features, which take less memory, and applies the convolution afterwards.
pub fn split_head(graph: &mut Graph) -> Result<Option<HeadWeights>> {
    let Node { op: Op::Conv(conv), inputs, shape } = graph.output_node() else { return Ok(None) };
    let source = inputs[0];
    let features = graph.shape(source);
    if !conv.is_1x1() || features.size != shape.size || features.channels >= shape.channels {
        return Ok(None);
    }
    let weights = conv.weight.squeeze(2)?.t()?.flatten_all()?.to_vec1()?;
    let head = HeadWeights { weights, bias: conv.bias.clone() };
    graph.set_output(source);
    Ok(Some(head))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        backend::testing::{
            assert_close, random_window, run_reference, run_reference_on_random_window,
        },
        graph::synthetic::{RandomGraphBuilder, same_padding},
    };

    /// Applies `rewrite` to a copy of `graph`, and asserts that the output is unchanged.
    fn apply_and_verify(graph: &Graph, rewrite: Rewrite) -> Graph {
        let mut rewritten = graph.clone();
        apply_rewrite(&mut rewritten, rewrite).unwrap();
        assert_close(
            &run_reference_on_random_window(&rewritten),
            &run_reference_on_random_window(graph),
            "the rewritten graph",
        );
        rewritten
    }

    #[test]
    fn an_affine_is_folded_only_into_a_single_use_convolution() {
        let mut net = RandomGraphBuilder::new(1, 3, [4, 5, 6]);
        let conv = net.add_conv3x3(0, 5);
        let scaled = net.add_affine(conv);
        assert_eq!(apply_and_verify(&net.graph, fold_affine_into_conv).nodes.len(), 2);
        net.add_binary(super::super::BinaryOp::Add, conv, scaled);
        assert_eq!(apply_and_verify(&net.graph, fold_affine_into_conv).nodes.len(), 4);
    }

    #[test]
    fn consecutive_affines_merge() {
        let mut net = RandomGraphBuilder::new(2, 3, [4, 5, 6]);
        (0..3).fold(0, |last, _| net.add_affine(last));
        assert_eq!(apply_and_verify(&net.graph, merge_affines).nodes.len(), 2);
    }

    #[test]
    fn a_bias_is_dropped_before_instance_norm_but_not_before_group_norm() {
        for (groups, is_dropped) in [(4, true), (2, false)] {
            let mut net = RandomGraphBuilder::new(3, 3, [4, 5, 6]);
            let conv = net.add_conv3x3(0, 4);
            net.add_norm(conv, groups);
            let rewritten = apply_and_verify(&net.graph, drop_bias_before_norm);
            let Op::Conv(conv) = &rewritten.nodes[1].op else {
                panic!("node 1 is not a convolution")
            };
            assert_eq!(conv.bias == [0.0; 4], is_dropped);
        }
    }

    #[test]
    fn a_1x1_convolution_is_hoisted_before_upsampling() {
        for has_concat in [false, true] {
            let mut net = RandomGraphBuilder::new(5, 3, [1, 8, 10]);
            let downsampled = net.add_conv(0, 9, same_padding([1, 3, 3], [1, 2, 2], [1; 3]), 1);
            let upsampled = net.add_resample(downsampled, [1, 8, 10]);
            let features =
                if has_concat { net.add_concat(&[0, upsampled, 0, upsampled]) } else { upsampled };
            net.add_conv1x1(features, 4);
            let mut rewritten = net.graph.clone();
            optimize_graph(&mut rewritten).unwrap();
            assert_close(
                &run_reference_on_random_window(&rewritten),
                &run_reference_on_random_window(&net.graph),
                "the sum",
            );
            assert!(rewritten.count_flops() < net.graph.count_flops());
        }
    }

    #[test]
    fn a_permuted_graph_gives_the_permuted_result() {
        for seed in 0..120 {
            let order = crate::geometry::AxisOrder::all()[seed as usize % 6 * 8];
            let permute = |array| order.view(array);
            let mut net = RandomGraphBuilder::random_network(seed);
            let anisotropic = ConvGeometry {
                transposed: seed % 2 == 0,
                ..same_padding([1, 2, 3], [2, 1, 3], [1, 1, 2])
            };
            net.add_conv(net.graph.nodes.len() - 1, 3, anisotropic, 1);
            let window = permute(random_window(&net.graph));
            let expected = permute(run_reference_on_random_window(&net.graph));
            permute_axes(&mut net.graph, order.axes).unwrap();
            assert_close(&run_reference(&net.graph, &window), &expected, &format!("seed {seed}"));
        }
    }

    #[test]
    fn a_head_is_split_off_only_if_it_adds_channels() {
        for (classes, is_split) in [(9, true), (4, false)] {
            let mut net = RandomGraphBuilder::new(4, 1, [2, 3, 4]);
            let features = net.add_conv3x3(0, 4);
            net.add_conv1x1(features, classes);
            let expected = run_reference_on_random_window(&net.graph);
            let head = split_head(&mut net.graph).unwrap();
            assert_eq!(head.is_some(), is_split);
            let Some(HeadWeights { weights, bias }) = head else { continue };
            let head = crate::tiling::Head::new(weights, bias);
            let mut logits = ndarray::Array4::zeros(expected.dim());
            let features = run_reference_on_random_window(&net.graph);
            for (voxel_features, mut voxel_logits) in
                features.lanes(ndarray::Axis(0)).into_iter().zip(logits.lanes_mut(ndarray::Axis(0)))
            {
                voxel_logits
                    .assign(&ndarray::aview1(head.apply(&voxel_features.to_vec(), &mut vec![])));
            }
            assert_close(&logits, &expected, "the head applied last");
        }
    }
}
