//! The transforms that convert the values of a file to the input of a network.
//!
//! Each transform wraps a [`Source`](crate::Source) in another. Except for statistics and splines,
//! nothing is computed until a window is read. To add a transform, add a variant in `transform.rs`,
//! which defines its output size and memory, and apply it in `pipeline.rs`.

mod affine_resample;
mod crop;
mod estimate;
mod intensity;
mod limits;
mod memory_usage;
mod nnunet_resample;
mod pipeline;
mod separable_resample;
mod spacing;
mod spline;
mod statistics;
mod transform;

pub use self::{
    crop::{Crop, Foreground},
    estimate::{PreprocessEstimate, estimate_preprocessing},
    intensity::{IntensityOp, VoxelSelection},
    nnunet_resample::{NnunetResample, PreviousStage, Resampler},
    pipeline::{PreprocessedImage, preprocess},
    statistics::map_blocks,
    transform::{InputGeometry, Transform},
};
