//! The memory estimate of one transform.

#[derive(Clone, Copy, Default)]
pub struct MemoryUsage {
    /// The bytes that stay allocated for as long as the preprocessed image exists.
    pub retained_bytes: usize,
    /// The maximum while the transform is applied, including `retained_bytes`.
    pub peak_bytes: usize,
}
