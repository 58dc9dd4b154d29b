//! Limits on the output size of a transform.

use crate::{
    error::{Result, ensure, error},
    image::{MAX_IN_MEMORY_VALUES, value_count_within_limit},
};

/// Fails if the output has more than [`MAX_IN_MEMORY_VALUES`] values and more than 8 times as many
/// as the input. Only an image that is read by region can be that large.
pub fn check_output_size(
    channels: usize,
    input_size: [usize; 3],
    output_size: [usize; 3],
) -> Result<()> {
    let input_values = input_size.into_iter().fold(channels, usize::saturating_mul);
    let limit = MAX_IN_MEMORY_VALUES.max(input_values.saturating_mul(8));
    value_count_within_limit(limit, channels, output_size).map(drop)
}

/// Rejects the sizes that result from a wrong length unit: one voxel, or more than the limit.
pub fn check_resampled_size(
    channels: usize,
    input_size: [usize; 3],
    output_size: [usize; 3],
) -> Result<()> {
    const REMEDY: &str = "check the recipe, and that the file's spacing is in mm";
    ensure!(
        output_size != [1; 3] || input_size == [1; 3],
        Invalid,
        "the image would be resampled to one voxel; {REMEDY}"
    );
    check_output_size(channels, input_size, output_size)
        .map_err(|cause| error!(LimitExceeded, "after resampling, {cause}; {REMEDY}"))
}
