//! Full-size networks with seeded random weights, for `slabwise doctor --benchmark`.

use super::{
    BinaryOp, ConvGeometry, Graph,
    synthetic::{RandomGraphBuilder, same_padding},
};

pub struct ReferenceNetwork {
    pub name: &'static str,
    pub build: fn() -> Graph,
}

pub const REFERENCE_NETWORKS: [ReferenceNetwork; 3] = [
    ReferenceNetwork { name: "MONAI UNet, 96³", build: build_residual_unet },
    ReferenceNetwork { name: "nnU-Net 2D, 512²", build: build_nnunet_2d },
    ReferenceNetwork { name: "nnU-Net 3D, 128³", build: || build_nnunet_3d(14) },
];

pub fn build_nnunet_3d(class_count: usize) -> Graph {
    build_plain_unet(
        RandomGraphBuilder::new(0, 1, [128; 3]),
        &[32, 64, 128, 256, 320, 320],
        class_count,
    )
}

fn build_nnunet_2d() -> Graph {
    let features = [32, 64, 128, 256, 512, 512, 512, 512];
    build_plain_unet(RandomGraphBuilder::new(0, 3, [1, 512, 512]), &features, 19)
}

/// Builds nnU-Net's `PlainConvUNet`, with `features` channels in each stage.
fn build_plain_unet(
    mut builder: RandomGraphBuilder,
    features: &[usize],
    class_count: usize,
) -> Graph {
    let window = builder.shape(0).size;
    let per_axis = |value: usize| window.map(|len| if len > 1 { value } else { 1 });
    let add_stage = |builder: &mut RandomGraphBuilder, input, channels, first_stride| {
        [first_stride, 1].into_iter().fold(input, |input, stride| {
            let geometry = same_padding(per_axis(3), per_axis(stride), [1; 3]);
            let conv = builder.add_conv(input, channels, geometry, 1);
            let normed = builder.add_norm(conv, channels);
            let scaled = builder.add_affine(normed);
            builder.add_leaky_relu(scaled)
        })
    };
    let mut last = 0;
    let mut skips = vec![];
    for &channels in features {
        last = add_stage(&mut builder, last, channels, if last == 0 { 1 } else { 2 });
        skips.push(last);
    }
    let upsampling =
        ConvGeometry { transposed: true, ..ConvGeometry::non_overlapping(per_axis(2)) };
    for skip in skips.into_iter().rev().skip(1) {
        let channels = builder.shape(skip).channels;
        let upsampled = builder.add_conv(last, channels, upsampling, 1);
        let concatenated = builder.add_concat(&[upsampled, skip]);
        last = add_stage(&mut builder, concatenated, channels, 1);
    }
    builder.add_conv1x1(last, class_count);
    builder.graph
}

/// Builds MONAI's `UNet` with two residual units, batch norm and 14 classes.
fn build_residual_unet() -> Graph {
    let mut builder = RandomGraphBuilder::new(0, 1, [96; 3]);
    add_residual_level(&mut builder, 0, &[16, 32, 64, 128, 256], 14);
    builder.graph
}

/// Adds one level with `features[0]` channels, and all deeper levels. The batch norms are folded
/// into the weights.
fn add_residual_level(
    builder: &mut RandomGraphBuilder,
    input: usize,
    features: &[usize],
    output_channels: usize,
) -> usize {
    let add_activated_conv = |builder: &mut RandomGraphBuilder, input, channels, geometry| {
        let conv = builder.add_conv(input, channels, geometry, 1);
        builder.add_leaky_relu(conv)
    };
    let [unit_stride, halving] = [1, 2].map(|stride| same_padding([3; 3], [stride; 3], [1; 3]));
    let is_deepest = features.len() == 1;
    let shortcut = match is_deepest {
        true => builder.add_conv1x1(input, features[0]),
        false => builder.add_conv(input, features[0], halving, 1),
    };
    let first = add_activated_conv(
        builder,
        input,
        features[0],
        if is_deepest { unit_stride } else { halving },
    );
    let second = add_activated_conv(builder, first, features[0], unit_stride);
    let encoded = builder.add_binary(BinaryOp::Add, second, shortcut);
    if is_deepest {
        return encoded;
    }
    let deeper = add_residual_level(builder, encoded, &features[1..], features[0]);
    let concatenated = builder.add_concat(&[encoded, deeper]);
    let doubling = ConvGeometry { transposed: true, ..halving };
    let upsampled = add_activated_conv(builder, concatenated, output_channels, doubling);
    let refined = add_activated_conv(builder, upsampled, output_channels, unit_stride);
    builder.add_binary(BinaryOp::Add, refined, upsampled)
}

#[test]
fn the_operation_counts_match_the_pytorch_networks() {
    // These are the GFLOP that torch.utils.flop_counter gives for benches/peers/networks.py.
    let gigaflops =
        REFERENCE_NETWORKS.map(|network| ((network.build)().count_flops() / 1e8).round() / 10.0);
    assert_eq!(gigaflops, [21.7, 119.8, 956.1]);
}
