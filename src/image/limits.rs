//! Limits on the size of an image.

use crate::{
    error::{Result, error, join_display},
    geometry::checked_product,
};

/// The maximum number of values in an image that is loaded completely: twice 2,048³.
pub const MAX_IN_MEMORY_VALUES: usize = 1 << 34;

/// Returns the number of rows in a band of about 1 MiB, the unit of streamed reads and writes.
pub fn rows_per_band(row_bytes: usize) -> usize {
    ((1 << 20) / row_bytes.max(1)).max(1)
}

/// The maximum number of values in any image, over all channels.
const MAX_IMAGE_VALUES: usize = 1 << 40;

/// Returns the number of values in an image, or an error if it exceeds [`MAX_IMAGE_VALUES`].
pub(crate) fn checked_value_count(channels: usize, size: [usize; 3]) -> Result<usize> {
    value_count_within_limit(MAX_IMAGE_VALUES, channels, size)
}

/// Returns the number of values in an image, or an error if it exceeds `limit`.
pub(crate) fn value_count_within_limit(
    limit: usize,
    channels: usize,
    size: [usize; 3],
) -> Result<usize> {
    checked_product(size.into_iter().chain([channels]), limit).ok_or_else(|| {
        error!(
            LimitExceeded,
            "an image of {} exceeds the limit of {limit} values",
            join_display(size.iter().rev(), "×")
        )
    })
}
