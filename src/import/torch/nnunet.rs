//! Builds nnU-Net's PlainConvUNet and ResidualEncoderUNet.

use super::layers::{LayerBuilder, SAME_PADDING};
use crate::{error::Result, graph::ConvGeometry};

/// Returns whether the tensor belongs to a segmentation head. Inference uses only the last head.
pub fn is_head(name: &str) -> bool {
    name.starts_with("decoder.seg_layers.")
}

/// Adds a convolution followed by its norm.
fn add_conv_norm(
    builder: &mut LayerBuilder,
    name: &str,
    input: usize,
    stride: [usize; 3],
) -> Result<usize> {
    let conv = builder.add_conv(&format!("{name}.conv"), input, stride, SAME_PADDING)?;
    builder.add_norm(&format!("{name}.norm"), conv)
}

fn add_conv_block(
    builder: &mut LayerBuilder,
    name: &str,
    input: usize,
    stride: [usize; 3],
) -> Result<usize> {
    let normalized = add_conv_norm(builder, name, input, stride)?;
    builder.add_activation(&format!("{name}.nonlin"), normalized)
}

/// Adds a sequence of convolution blocks. Only the first has `stride`.
fn add_conv_stack(
    builder: &mut LayerBuilder,
    stack: &str,
    mut x: usize,
    mut stride: [usize; 3],
) -> Result<usize> {
    let block_count = builder.find_numbered_layers(&format!("{stack}.convs."), ".conv").len();
    for index in 0..block_count.max(1) {
        x = add_conv_block(builder, &format!("{stack}.convs.{index}"), x, stride)?;
        stride = [1; 3];
    }
    Ok(x)
}

fn add_residual_blocks(
    builder: &mut LayerBuilder,
    stage: &str,
    mut x: usize,
    mut stride: [usize; 3],
) -> Result<usize> {
    let block_count =
        builder.find_numbered_layers(&format!("{stage}.blocks."), ".conv1.conv").len();
    for block in (0..block_count.max(1)).map(|index| format!("{stage}.blocks.{index}")) {
        let first = add_conv_block(builder, &format!("{block}.conv1"), x, stride)?;
        let second = add_conv_norm(builder, &format!("{block}.conv2"), first, [1; 3])?;
        let projection = format!("{block}.skip.{}", u8::from(stride != [1; 3]));
        if stride != [1; 3] {
            let size = std::array::from_fn(|axis| builder.graph.shape(x).size[axis] / stride[axis]);
            x = builder.graph.add_average_pool(x, ConvGeometry::non_overlapping(stride), size)?;
        }
        if builder.has_layer(&format!("{projection}.conv")) {
            x = add_conv_norm(builder, &projection, x, [1; 3])?;
        }
        let sum = builder.graph.add_sum(second, x)?;
        x = builder.add_activation(&format!("{block}.nonlin2"), sum)?;
        stride = [1; 3];
    }
    Ok(x)
}

/// `strides` has one entry per encoder stage.
pub fn build_nnunet(
    builder: &mut LayerBuilder,
    strides: &[[usize; 3]],
    is_residual: bool,
) -> Result<usize> {
    let mut x = if is_residual { add_conv_stack(builder, "encoder.stem", 0, [1; 3])? } else { 0 };
    let mut skips = vec![];
    for (stage, &stride) in strides.iter().enumerate() {
        skips.push(x);
        x = match is_residual {
            true => add_residual_blocks(builder, &format!("encoder.stages.{stage}"), x, stride),
            false => add_conv_stack(builder, &format!("encoder.stages.{stage}.0"), x, stride),
        }?;
    }
    for (level, (&skip, &stride)) in skips.iter().zip(strides).skip(1).rev().enumerate() {
        let upsampled = builder.add_conv_transpose(
            &format!("decoder.transpconvs.{level}"),
            x,
            stride,
            |_, _| 0,
        )?;
        let concatenated = builder.graph.add_concat(&[upsampled, skip])?;
        x = add_conv_stack(builder, &format!("decoder.stages.{level}"), concatenated, [1; 3])?;
    }
    builder.add_conv(
        &format!("decoder.seg_layers.{}", strides.len().saturating_sub(2)),
        x,
        [1; 3],
        SAME_PADDING,
    )
}
