//! Converts blended logits to labels.

pub mod channel_sets;
pub mod consumers;
pub mod decision;
pub mod labeler;
pub mod separable_labels;
pub mod voxelwise_labels;
