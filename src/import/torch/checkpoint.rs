//! Opens a checkpoint with the reader for its file format.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use super::{
    safetensors,
    weights::{CheckpointContents, TrainingInfo, Weights},
    zip_checkpoint,
};
use crate::error::Result;

/// A network's weights and training metadata. The optimizer's tensors are never read.
#[derive(Clone)]
pub struct Checkpoint {
    pub path: PathBuf,
    pub weights: Weights,
    pub training: TrainingInfo,
}

impl Checkpoint {
    /// `state_key` names the entry that holds the state dictionary, if the caller knows it.
    pub fn open(path: &Path, state_key: Option<&str>) -> Result<Checkpoint> {
        let file = BufReader::new(File::open(path)?);
        let CheckpointContents { weights, training } = match path.extension() {
            Some(extension) if extension == "safetensors" => safetensors::read_checkpoint(file)?,
            _ => zip_checkpoint::read_checkpoint(file, state_key)?,
        };
        Ok(Checkpoint { path: path.into(), weights, training })
    }
}
