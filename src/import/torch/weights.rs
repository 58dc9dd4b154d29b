//! The contents of a checkpoint, independent of its file format.

use std::{collections::BTreeMap, sync::Arc};

use candle_core::Tensor;

use crate::{
    error::{Error, Result, ensure, error},
    import::error_context::replace_message,
};

pub(super) const MAX_TENSORS: usize = 1 << 16;
/// Tensors may share storage, so a file may describe more values than it has bytes.
const MAX_VALUES_PER_BYTE: u64 = 16;

/// Returns whether the tensor `name` is an alias of another tensor or is used only in training.
fn is_unused_in_inference(name: &str) -> bool {
    let is_nnunet_alias = name.contains(".all_modules.") || name.starts_with("decoder.encoder.");
    let is_dynunet_alias = name.starts_with("skip_layers.");
    is_nnunet_alias
        || is_dynunet_alias
        || name.starts_with("deep_supervision_heads.")
        || name.ends_with("num_batches_tracked")
}

pub struct CheckpointContents {
    pub weights: Weights,
    pub training: TrainingInfo,
}

/// A state dictionary in f32. Clones share the tensors.
#[derive(Clone, Default)]
pub struct Weights {
    /// A read error is deferred until the tensor is taken, because the network may not need it.
    tensors: BTreeMap<String, Result<Tensor, Arc<Error>>>,
    value_count: u64,
}

impl Weights {
    /// Calls `load` unless inference does not use the tensor `name`. `file_len` is in bytes.
    pub(super) fn insert(
        &mut self,
        name: &str,
        file_len: u64,
        load: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        // Distributed training and torch.compile add these prefixes.
        let name = name.trim_start_matches("module.").trim_start_matches("_orig_mod.");
        if is_unused_in_inference(name) {
            return Ok(());
        }
        let tensor = load().map_err(Arc::new);
        self.value_count += tensor.as_ref().map_or(0, Tensor::elem_count) as u64;
        ensure!(
            self.value_count <= MAX_VALUES_PER_BYTE * file_len,
            LimitExceeded,
            "the checkpoint's tensors repeat their storage and exceed the limit of \
             {MAX_VALUES_PER_BYTE} values per byte of the file; save each tensor with its \
             own storage"
        );
        self.tensors.insert(name.into(), tensor);
        Ok(())
    }

    /// Returns the names of the tensors that have not been taken.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.tensors.remove(name);
        let tensor =
            tensor.ok_or_else(|| error!(Invalid, "the checkpoint has no weights called {name}"))?;
        tensor.map_err(|error| replace_message(&error, error.to_string()))
    }
}

/// The entries that nnU-Net's trainer adds to a checkpoint.
#[derive(Clone, Default)]
pub struct TrainingInfo {
    pub trainer: Option<String>,
    pub configuration: Option<String>,
    /// The network's spatial axes along which test-time mirroring is allowed.
    pub mirror_axes: Vec<usize>,
}
