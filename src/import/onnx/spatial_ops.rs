//! Lowers convolution, pooling and resizing.

use std::{array, ops::RangeInclusive};

use super::{
    context::LoweringContext,
    node::{OnnxNode, Value},
    shapes::assign_to_axes,
};
use crate::{
    error::{Result, ensure, error},
    geometry::{Tap, checked_product, pad_to_3d},
    graph::{ConvGeometry, Op, TensorShape},
};

const STRIDE_RANGE: RangeInclusive<usize> = 1..=64;
const EXTENT_RANGE: RangeInclusive<usize> = 1..=1024;
const PAD_RANGE: RangeInclusive<usize> = 0..=1024;
const MAX_KERNEL_TAPS: usize = 1 << 18;

/// Reads an attribute of `count` values within `range`. The default is the start of `range`.
fn read_size_attribute(
    node: &OnnxNode,
    name: &str,
    count: usize,
    range: RangeInclusive<usize>,
) -> Result<Vec<usize>> {
    let Some(attribute) = node.ints_attribute(name) else { return Ok(vec![*range.start(); count]) };
    let values: Vec<usize> = attribute.iter().map(|&value| value as usize).collect();
    ensure!(
        values.len() == count && values.iter().all(|value| range.contains(value)),
        Unsupported,
        "the attribute {name} is {attribute:?}; expected {count} values from {} to {}",
        range.start(),
        range.end()
    );
    Ok(values)
}

/// Returns the geometry of a convolution or pooling, and its output size for `input_size`.
fn read_conv_geometry(
    node: &OnnxNode,
    kernel: &[usize],
    input_size: [usize; 3],
) -> Result<(ConvGeometry, [usize; 3])> {
    let rank = kernel.len();
    ensure!(
        !kernel.contains(&0),
        Invalid,
        "the kernel has shape {kernel:?}; expected no empty axis"
    );
    ensure!(
        checked_product(kernel.iter().copied(), MAX_KERNEL_TAPS).is_some(),
        LimitExceeded,
        "the kernel has shape {kernel:?}; expected 1 to {MAX_KERNEL_TAPS} elements"
    );
    ensure!(
        node.attribute("output_shape").is_none(),
        Unsupported,
        "the attribute output_shape is not supported; export the model with pads instead"
    );
    let pads = read_size_attribute(node, "pads", 2 * rank, PAD_RANGE)?;
    let pad_after = pad_to_3d(&pads[rank..], 0);
    let output_padding =
        pad_to_3d(&read_size_attribute(node, "output_padding", rank, PAD_RANGE)?, 0);
    let mut geometry = ConvGeometry {
        kernel: pad_to_3d(kernel, 1),
        stride: pad_to_3d(&read_size_attribute(node, "strides", rank, STRIDE_RANGE)?, 1),
        dilation: pad_to_3d(&read_size_attribute(node, "dilations", rank, EXTENT_RANGE)?, 1),
        pad: pad_to_3d(&pads[..rank], 0),
        transposed: node.operator == "ConvTranspose",
    };
    // ONNX Runtime reads an empty value as NOTSET.
    let auto_pad =
        node.choice_attribute("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])?;
    ensure!(
        auto_pad != "VALID" || pads.iter().all(|&pad| pad == 0),
        Invalid,
        "auto_pad is VALID, but pads is {pads:?}; expected only one of the two attributes"
    );
    let size = array::from_fn(|axis| {
        let input_len = input_size[axis];
        let stride = geometry.stride[axis];
        let pad_before = geometry.pad[axis];
        let extent = (geometry.kernel[axis] - 1) * geometry.dilation[axis] + 1;
        let transposed_len = (input_len - 1) * stride + extent + output_padding[axis];
        if auto_pad.starts_with("SAME") {
            let size =
                if geometry.transposed { input_len * stride } else { input_len.div_ceil(stride) };
            let total_padding = match geometry.transposed {
                true => transposed_len.saturating_sub(size),
                false => ((size - 1) * stride + extent).saturating_sub(input_len),
            };
            geometry.pad[axis] = if auto_pad == "SAME_UPPER" {
                total_padding / 2
            } else {
                total_padding.div_ceil(2)
            };
            size
        } else if geometry.transposed {
            transposed_len.saturating_sub(pad_before + pad_after[axis])
        } else {
            match (input_len + pad_before + pad_after[axis]).checked_sub(extent) {
                None => 0,
                // A pooling window must not start in the padding at the end of the axis.
                Some(max_start) if node.int_attribute("ceil_mode", 0) != 0 => {
                    (max_start.div_ceil(stride) + 1).min((input_len + pad_before).div_ceil(stride))
                }
                Some(max_start) => max_start / stride + 1,
            }
        }
    });
    Ok((geometry, size))
}

pub fn lower_conv(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let node_id = context.channels_first_input(node, 0)?;
    let input = context.graph.shape(node_id);
    let weight = node.constant_input(1)?;
    let expected_rank = context.layout.spatial_rank + 2;
    ensure!(
        weight.rank() == expected_rank,
        Invalid,
        "the weights have shape {:?}; expected {expected_rank} axes",
        weight.dims()
    );
    let (geometry, size) = read_conv_geometry(node, &weight.dims()[2..], input.size)?;
    let bias = node.has_input(2).then(|| node.floats_input(2)).transpose()?;
    let groups = node.int_attribute("group", 1) as usize;
    let result = context.graph.add_conv(node_id, geometry, size, weight, groups, bias)?;
    Ok(context.channels_first_value(result))
}

pub fn lower_pool(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let node_id = context.channels_first_input(node, 0)?;
    let input = context.graph.shape(node_id);
    let (geometry, size) = read_conv_geometry(
        node,
        &read_size_attribute(node, "kernel_shape", context.layout.spatial_rank, EXTENT_RANGE)?,
        input.size,
    )?;
    if node.operator == "MaxPool" {
        let result = context.graph.add_node(
            Op::MaxPool(geometry),
            &[node_id],
            TensorShape { size, ..input },
        )?;
        return Ok(context.channels_first_value(result));
    }
    let pooled = context.graph.add_average_pool(node_id, geometry, size)?;
    // That divides by the kernel size. Rescale the outputs near the border, where the divisor is
    // the number of input positions that count.
    let pads = read_size_attribute(node, "pads", 2 * context.layout.spatial_rank, PAD_RANGE)?;
    let pad_after = pad_to_3d(&pads[context.layout.spatial_rank..], 0);
    let corrections = array::from_fn(|axis| {
        let len = input.size[axis] as isize;
        let kernel = geometry.kernel[axis];
        let counted_range = match (
            node.int_attribute("count_include_pad", 0),
            node.string_attribute("auto_pad", "NOTSET"),
        ) {
            (0, _) => 0..len,
            (_, "NOTSET" | "VALID" | "") => isize::MIN..len + pad_after[axis] as isize,
            _ => isize::MIN..isize::MAX,
        };
        let correction = |position: usize| {
            let sources =
                (0..kernel).filter_map(|tap| geometry.input_position(axis, position, tap));
            let count = sources.filter(|source| counted_range.contains(source)).count();
            Tap { weight: [kernel as f32 / count.max(1) as f32, 0.0], ..Tap::from_index(position) }
        };
        (0..size[axis]).map(correction).collect()
    });
    let result = context.graph.add_resample(pooled, corrections)?;
    Ok(context.channels_first_value(result))
}

pub fn lower_resize(context: &mut LoweringContext, node: &OnnxNode) -> Result<Value> {
    let node_id = context.channels_first_input(node, 0)?;
    let input = context.graph.shape(node_id);
    let input_dims = node.input_dims(0)?;
    let antialias = node.int_attribute("antialias", 0);
    ensure!(antialias == 0, Unsupported, "the attribute antialias is {antialias}; expected 0");
    let policy = node.string_attribute("keep_aspect_ratio_policy", "stretch");
    ensure!(
        policy == "stretch",
        Unsupported,
        "the attribute keep_aspect_ratio_policy is {policy}; expected stretch"
    );
    let axes = node.ints_attribute("axes").map(<[_]>::to_vec);
    // Scales may give a fractional length. Source positions use it as it is; the size rounds down.
    let lengths: Vec<f64> = if node.has_input(3) {
        let sizes: Vec<f64> = node.ints_input(3)?.into_iter().map(|size| size as f64).collect();
        assign_to_axes(&sizes, axes, input_dims.iter().map(|&size| size as f64).collect())?
    } else {
        let scales = assign_to_axes(&node.floats_input(2)?, axes, vec![1.0; input_dims.len()])?;
        input_dims.iter().zip(scales).map(|(&size, scale)| f64::from(size as f32 * scale)).collect()
    };
    ensure!(
        lengths[..2] == [input_dims[0] as f64, input_dims[1] as f64],
        Unsupported,
        "the batch and channel axes are resized from {:?} to {:?}; only spatial axes can \
         be resized",
        &input_dims[..2],
        &lengths[..2]
    );
    let lengths = pad_to_3d(&lengths[2..], 1.0);
    TensorShape { size: lengths.map(|length| length as usize), ..input }.check_limits()?;

    let source_position: fn(f64, f64, f64) -> f64 =
        match node.string_attribute("coordinate_transformation_mode", "half_pixel") {
            "half_pixel" => |i, input_len, output_len| (i + 0.5) * input_len / output_len - 0.5,
            "pytorch_half_pixel" => |i, input_len, output_len| {
                if output_len >= 2.0 { (i + 0.5) * input_len / output_len - 0.5 } else { 0.0 }
            },
            "align_corners" => |i, input_len, output_len| {
                i * (input_len - 1.0) / (output_len.floor() - 1.0).max(1.0)
            },
            "asymmetric" => |i, input_len, output_len| i * input_len / output_len,
            other => {
                return Err(error!(
                    Unsupported,
                    "the attribute coordinate_transformation_mode is {other}; expected half_pixel, \
                 pytorch_half_pixel, align_corners or asymmetric"
                ));
            }
        };
    let round: fn(f64) -> f64 = match (
        node.string_attribute("mode", "nearest"),
        node.string_attribute("nearest_mode", "round_prefer_floor"),
    ) {
        ("linear", _) => |x| x,
        ("nearest", "floor") => f64::floor,
        ("nearest", "ceil") => f64::ceil,
        ("nearest", "round_prefer_floor") => |x| (x - 0.5).ceil(),
        ("nearest", "round_prefer_ceil") => |x| (x + 0.5).floor(),
        ("nearest", other) => {
            return Err(error!(
                Unsupported,
                "the attribute nearest_mode is {other}; expected floor, ceil, \
                 round_prefer_floor or round_prefer_ceil"
            ));
        }
        (other, _) => {
            return Err(error!(
                Unsupported,
                "the attribute mode is {other}; expected nearest or linear"
            ));
        }
    };
    let taps = |axis: usize| {
        let (input_len, output_len) = (input.size[axis], lengths[axis]);
        (0..output_len as usize)
            .map(|i| {
                Tap::linear(
                    round(source_position(i as f64, input_len as f64, output_len)),
                    input_len,
                )
            })
            .collect()
    };
    let result = context.graph.add_resample(node_id, array::from_fn(taps))?;
    Ok(context.channels_first_value(result))
}
