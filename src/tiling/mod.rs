//! The sliding-window engine: reads windows from a source, predicts them, blends them in a rolling
//! slab, and emits each row as soon as no later window overlaps it.

mod accumulate;
mod labeling;
mod options;
mod predictor;
mod row_consumer;
mod segment;
mod slab;
mod slab_row;
mod strips;
mod sweep;
#[cfg(test)]
mod tests;
mod window_stream;
mod windows;

#[cfg(any(feature = "cuda", feature = "python"))]
pub(crate) use self::window_stream::{MAX_BATCH_LOGIT_BYTES, compute_target_batch_size};
#[cfg(feature = "cuda")]
pub(crate) use self::window_stream::{MAX_BATCH_SIZE, predict_windows};
pub use self::{
    labeling::decision::Decision,
    options::Tiling,
    predictor::Predictor,
    window_stream::{Logits, WindowStream},
    windows::{Blend, Preset},
};
pub(crate) use self::{
    labeling::{channel_sets::ChannelSets, decision::OutputActivation, labeler::Labeler},
    predictor::Head,
    row_consumer::RowConsumer,
    strips::{SlabBudget, WindowGrid},
    sweep::{Sweep, SweepTimings, run_sweeps},
    window_stream::{RepeatedWindow, RunWindowsFn, predict_all_windows},
};
#[cfg(feature = "python")]
pub(crate) use self::{options::MAX_WINDOW_VOXELS, windows::AxisTiling};
