//! Builds the graphs of known nnU-Net and MONAI architectures from PyTorch checkpoints.

mod checkpoint;
mod layers;
mod monai;
mod nnunet;
pub mod pickle;
pub mod safetensors;
mod weights;
pub mod zip_checkpoint;

use self::layers::LayerBuilder;
pub use self::{
    checkpoint::Checkpoint,
    layers::{Activation, NormKind},
    weights::Weights,
};
use crate::{
    error::{Result, ensure, join_display},
    geometry::pad_to_3d,
    graph::Graph,
};

const MAX_LEVELS: usize = 16;
const MAX_STRIDE: usize = 64;

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
#[expect(clippy::enum_variant_names, reason = "the variants are the Python class names")]
pub enum ArchitectureKind {
    PlainConvUNet,
    ResidualEncoderUNet,
    /// `adn_ordering` is the order of norm, dropout and activation, such as NDA.
    UNet {
        adn_ordering: String,
    },
    SegResNet,
    /// `is_residual` is MONAI's `res_block`: whether the encoder blocks are residual.
    DynUNet {
        is_residual: bool,
    },
}

/// The hyperparameters of a network that cannot be inferred from its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub kind: ArchitectureKind,
    pub channels: usize,
    /// The number of spatial axes: 2 or 3.
    pub spatial_rank: usize,
    /// The stride of each level: one value for all axes, or one value per axis.
    pub strides: Vec<Vec<usize>>,
    pub norm: NormKind,
    pub activation: Activation,
}

impl Architecture {
    /// Adds the network to `graph`, consuming `weights`, and returns the node ID of the logits.
    pub fn build(&self, graph: &mut Graph, weights: &mut Weights) -> Result<usize> {
        let to_3d_stride = |stride: &Vec<usize>| {
            ensure!(
                [1, self.spatial_rank].contains(&stride.len())
                    && stride.iter().all(|stride| (1..=MAX_STRIDE).contains(stride))
                    && self.strides.len() <= MAX_LEVELS,
                Invalid,
                "the strides {:?} are not valid for a {}D network; expected at most {MAX_LEVELS} \
                 levels, each with one stride or one per axis, from 1 to {MAX_STRIDE}",
                self.strides,
                self.spatial_rank
            );
            Ok(pad_to_3d(&stride.repeat(self.spatial_rank)[..self.spatial_rank], 1))
        };
        let strides = self.strides.iter().map(to_3d_stride).collect::<Result<Vec<_>>>()?;
        let Architecture { norm, activation, .. } = *self;
        let builder = &mut LayerBuilder { graph, weights, norm, activation };
        let logits = match &self.kind {
            ArchitectureKind::PlainConvUNet => nnunet::build_nnunet(builder, &strides, false),
            ArchitectureKind::ResidualEncoderUNet => nnunet::build_nnunet(builder, &strides, true),
            ArchitectureKind::UNet { adn_ordering } => {
                monai::build_unet(builder, &strides, adn_ordering)
            }
            ArchitectureKind::SegResNet => monai::build_segresnet(builder, to_3d_stride(&vec![2])?),
            ArchitectureKind::DynUNet { is_residual } => {
                monai::build_dynunet(builder, &strides, *is_residual)
            }
        }?;
        let unused: Vec<_> =
            weights.names().filter(|name| !nnunet::is_head(name)).take(3).collect();
        ensure!(
            unused.is_empty(),
            Unsupported,
            "the checkpoint has weights that a {self} does not use, such as {}; export the network \
             to ONNX",
            join_display(unused, ", ")
        );
        ensure!(
            graph.shape(logits).size == graph.input_shape().size,
            Invalid,
            "the logits have size {}, but the window has size {}; choose a `window=` that is \
             divisible by the network's strides",
            join_display(&graph.shape(logits).size[3 - self.spatial_rank..], "×"),
            join_display(&graph.input_shape().size[3 - self.spatial_rank..], "×")
        );
        Ok(logits)
    }
}

impl std::fmt::Display for Architecture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}D {}", self.spatial_rank, <&str>::from(&self.kind))
    }
}
