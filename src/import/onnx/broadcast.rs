//! NumPy-style broadcasting of tensor shapes.

use crate::error::{Result, error};

/// Returns the shape that all `shapes` broadcast to.
pub fn broadcast_dims(shapes: &[&[usize]]) -> Result<Vec<usize>> {
    let mut shape = candle_core::Shape::from(());
    for &dims in shapes {
        shape = shape.broadcast_shape_binary_op(&dims.into(), "broadcast").map_err(|_| {
            error!(
                Invalid,
                "the shapes {shapes:?} cannot be broadcast together; choose a `window=` that is \
                 divisible by the network's strides"
            )
        })?;
    }
    Ok(shape.into_dims())
}

/// Prepends axes of length 1 to `dims` until it has at least `rank` axes.
pub fn pad_rank(dims: &[usize], rank: usize) -> Vec<usize> {
    std::iter::repeat_n(1, rank.saturating_sub(dims.len())).chain(dims.iter().copied()).collect()
}
