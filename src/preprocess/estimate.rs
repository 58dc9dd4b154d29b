//! Estimates the output size and memory of preprocessing from an image's header.

use super::transform::{InputGeometry, Transform, TransformInput, TransformPlan};
use crate::error::Result;

/// An upper bound, which assumes that a crop removes nothing.
#[derive(Clone)]
pub struct PreprocessEstimate {
    /// The size of the preprocessed image, in the file's axis order.
    pub size: [usize; 3],
    /// The bytes that stay allocated for as long as the preprocessed image exists.
    pub retained_bytes: usize,
    /// The maximum number of bytes that are allocated while the transforms are applied.
    pub peak_bytes: usize,
}

pub fn estimate_preprocessing(
    transforms: &[Transform],
    channels: usize,
    size: [usize; 3],
    geometry: InputGeometry,
) -> Result<PreprocessEstimate> {
    let mut estimate = PreprocessEstimate { size, retained_bytes: 0, peak_bytes: 0 };
    let mut view = geometry.initial_view;
    for transform in transforms {
        let input = TransformInput { channels, size: estimate.size, view };
        let plan = transform.plan(input, &geometry)?;
        if let TransformPlan::SetView(new_view) = plan {
            view = new_view;
        }
        estimate.size = plan.max_output_size(input)?;
        let usage = plan.estimate_memory(channels, estimate.size);
        estimate.peak_bytes = estimate.peak_bytes.max(estimate.retained_bytes + usage.peak_bytes);
        estimate.retained_bytes += usage.retained_bytes;
    }
    Ok(estimate)
}
