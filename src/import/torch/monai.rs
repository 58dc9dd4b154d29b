//! Builds MONAI's UNet, SegResNet and DynUNet.

use super::layers::{LayerBuilder, PaddingFn, SAME_PADDING};
use crate::{error::Result, geometry::Interpolation};

/// `adn_ordering` is the order of norm, dropout and activation, such as NDA.
pub fn build_unet(
    builder: &mut LayerBuilder,
    strides: &[[usize; 3]],
    adn_ordering: &str,
) -> Result<usize> {
    UNetBuilder { builder, adn_ordering }.add_level("model", 0, strides, true)
}

struct UNetBuilder<'a, 'b> {
    builder: &'a mut LayerBuilder<'b>,
    adn_ordering: &'a str,
}

impl UNetBuilder<'_, '_> {
    fn add_adn(&mut self, unit: &str, input: usize) -> Result<usize> {
        self.adn_ordering.chars().try_fold(input, |x, letter| match letter {
            'N' => self.builder.add_norm(&format!("{unit}.adn.N"), x),
            'A' => self.builder.add_activation(&format!("{unit}.adn.A"), x),
            _ => Ok(x),
        })
    }

    /// Adds one convolution block, or a residual unit of them. With `conv_only`, the convolutions
    /// have no norm or activation.
    fn add_layer(
        &mut self,
        name: &str,
        input: usize,
        stride: [usize; 3],
        conv_only: bool,
    ) -> Result<usize> {
        let units = self.builder.find_numbered_layers(&format!("{name}.conv.unit"), ".conv");
        if units.is_empty() {
            let conv =
                self.builder.add_conv(&format!("{name}.conv"), input, stride, SAME_PADDING)?;
            return if conv_only { Ok(conv) } else { self.add_adn(name, conv) };
        }
        let mut x = input;
        for (index, unit) in units.iter().enumerate() {
            x = self.add_layer(unit, x, if index == 0 { stride } else { [1; 3] }, conv_only)?;
        }
        let residual = format!("{name}.residual");
        let skip = match self.builder.has_layer(&residual) {
            true => self.builder.add_conv(&residual, input, stride, SAME_PADDING)?,
            false => input,
        };
        self.builder.graph.add_sum(x, skip)
    }

    fn add_level(
        &mut self,
        name: &str,
        input: usize,
        strides: &[[usize; 3]],
        is_top: bool,
    ) -> Result<usize> {
        let Some((&stride, deeper_strides)) = strides.split_first() else {
            return self.add_layer(name, input, [1; 3], false);
        };
        let down = self.add_layer(&format!("{name}.0"), input, stride, false)?;
        let submodule =
            self.add_level(&format!("{name}.1.submodule"), down, deeper_strides, false)?;
        let concatenated = self.builder.graph.add_concat(&[down, submodule])?;
        let has_residual = self.builder.has_layer(&format!("{name}.2.0.conv"));
        let up = format!("{name}.2{}", if has_residual { ".0" } else { "" });
        let upsampled = self.builder.add_conv_transpose(
            &format!("{up}.conv"),
            concatenated,
            stride,
            SAME_PADDING,
        )?;
        if !has_residual {
            return if is_top { Ok(upsampled) } else { self.add_adn(&up, upsampled) };
        }
        let activated = self.add_adn(&up, upsampled)?;
        self.add_layer(&format!("{name}.2.1"), activated, [1; 3], is_top)
    }
}

fn add_preactivated_conv(
    builder: &mut LayerBuilder,
    norm: &str,
    conv: &str,
    input: usize,
) -> Result<usize> {
    let normalized = builder.add_norm(norm, input)?;
    let activated = builder.add_activation(norm, normalized)?;
    builder.add_conv(conv, activated, [1; 3], SAME_PADDING)
}

/// Adds the SegResNet blocks of `sequence`, starting at index `first_index`.
fn add_res_blocks(
    builder: &mut LayerBuilder,
    sequence: &str,
    first_index: usize,
    mut x: usize,
) -> Result<usize> {
    for block in (first_index..).map(|index| format!("{sequence}.{index}")) {
        if !builder.has_layer(&format!("{block}.conv1.conv")) {
            break;
        }
        let residual = (1..=2).try_fold(x, |x, conv_number| {
            add_preactivated_conv(
                builder,
                &format!("{block}.norm{conv_number}"),
                &format!("{block}.conv{conv_number}.conv"),
                x,
            )
        })?;
        x = builder.graph.add_sum(residual, x)?;
    }
    Ok(x)
}

/// `stride` is the stride between levels: 2 on each spatial axis of the network.
pub fn build_segresnet(builder: &mut LayerBuilder, stride: [usize; 3]) -> Result<usize> {
    let first = builder.add_conv("convInit.conv", 0, [1; 3], SAME_PADDING)?;
    let mut x = add_res_blocks(builder, "down_layers.0", 1, first)?;
    let mut skips = vec![];
    while let level = format!("down_layers.{}", skips.len() + 1)
        && builder.has_layer(&format!("{level}.0.conv"))
    {
        skips.push(x);
        let downsampled = builder.add_conv(&format!("{level}.0.conv"), x, stride, SAME_PADDING)?;
        x = add_res_blocks(builder, &level, 1, downsampled)?;
    }
    for (level, skip) in skips.into_iter().rev().enumerate() {
        let projected =
            builder.add_conv(&format!("up_samples.{level}.0.conv"), x, [1; 3], SAME_PADDING)?;
        let deconv = format!("up_samples.{level}.1.deconv");
        let input_size = builder.graph.shape(x).size;
        let size = std::array::from_fn(|axis| input_size[axis] * stride[axis]);
        let upsampled = match builder.has_layer(&deconv) {
            true => builder.add_conv_transpose(&deconv, projected, stride, |_, _| 0)?,
            false => builder.graph.add_resize(projected, size, Interpolation::Linear)?,
        };
        let sum = builder.graph.add_sum(upsampled, skip)?;
        x = add_res_blocks(builder, &format!("up_layers.{level}"), 0, sum)?;
    }
    add_preactivated_conv(builder, "conv_final.0", "conv_final.2.conv", x)
}

const DYNUNET_PADDING: PaddingFn = |kernel, stride| (kernel + 1).saturating_sub(stride) / 2;

fn add_dynunet_block(
    builder: &mut LayerBuilder,
    name: &str,
    input: usize,
    stride: [usize; 3],
    is_residual: bool,
) -> Result<usize> {
    let add_conv_norm =
        |builder: &mut LayerBuilder, number: u8, input: usize, stride: [usize; 3]| {
            let conv = builder.add_conv(
                &format!("{name}.conv{number}.conv"),
                input,
                stride,
                DYNUNET_PADDING,
            )?;
            builder.add_norm(&format!("{name}.norm{number}"), conv)
        };
    let first = add_conv_norm(builder, 1, input, stride)?;
    let activated = builder.add_activation(&format!("{name}.lrelu"), first)?;
    let mut x = add_conv_norm(builder, 2, activated, [1; 3])?;
    if is_residual {
        let needs_projection =
            stride != [1; 3] || builder.graph.shape(input) != builder.graph.shape(x);
        let skip = if needs_projection { add_conv_norm(builder, 3, input, stride)? } else { input };
        x = builder.graph.add_sum(x, skip)?;
    }
    builder.add_activation(&format!("{name}.lrelu"), x)
}

/// `strides` has one entry per level.
pub fn build_dynunet(
    builder: &mut LayerBuilder,
    strides: &[[usize; 3]],
    is_residual: bool,
) -> Result<usize> {
    let mut x = 0;
    let mut skips = vec![];
    for (level, &stride) in strides.iter().enumerate() {
        let name = match level {
            0 => "input_block".into(),
            _ if level + 1 == strides.len() => "bottleneck".into(),
            _ => format!("downsamples.{}", level - 1),
        };
        skips.push(x);
        x = add_dynunet_block(builder, &name, x, stride, is_residual)?;
    }
    for (level, (&skip, &stride)) in skips.iter().zip(strides).skip(1).rev().enumerate() {
        let upsampled = builder.add_conv_transpose(
            &format!("upsamples.{level}.transp_conv.conv"),
            x,
            stride,
            DYNUNET_PADDING,
        )?;
        let concatenated = builder.graph.add_concat(&[upsampled, skip])?;
        x = add_dynunet_block(
            builder,
            &format!("upsamples.{level}.conv_block"),
            concatenated,
            [1; 3],
            false,
        )?;
    }
    builder.add_conv("output_block.conv.conv", x, [1; 3], SAME_PADDING)
}
