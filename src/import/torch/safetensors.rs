//! Reads checkpoints in the safetensors format.
//!
//! nnU-Net 2.9 stores each shared tensor once, and adds a JSON description that maps the names of
//! the state dictionary to the stored tensors.

use std::io::{Read, Seek, SeekFrom};

use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;
use serde_json::Value;

use super::weights::{CheckpointContents, MAX_TENSORS, TrainingInfo, Weights};
use crate::{
    error::{Error, Result, ensure, error},
    system::python_json,
};

const MAX_HEADER_BYTES: u64 = 100_000_000;
const STATE_TENSOR: &str = "__nnunet_checkpoint_state__";
const NNUNET_FORMAT_VERSION: &str = "1";

fn corrupt_file_error(cause: impl std::fmt::Display) -> Error {
    error!(
        CorruptFile,
        "the file is not a complete safetensors checkpoint ({cause}); copy it again"
    )
}

/// The entries of nnU-Net's description that inference needs.
#[derive(Deserialize)]
struct NnunetState {
    network_weights: Value,
    trainer_name: Option<String>,
    #[serde(default)]
    init_args: Value,
    #[serde(default)]
    inference_allowed_mirroring_axes: Value,
}

/// Returns the items of a sequence. nnU-Net tags the Python types that JSON lacks with `$type`.
fn get_items(sequence: &Value) -> &[Value] {
    let items = sequence.get("items").or(sequence.get("values")).unwrap_or(sequence);
    items.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the entries with string keys of a JSON object or a tagged dictionary.
fn get_entries(dictionary: &Value) -> Vec<(&str, &Value)> {
    match dictionary.as_object().filter(|object| !object.contains_key("$type")) {
        Some(object) => object.iter().map(|(key, value)| (key.as_str(), value)).collect(),
        None => {
            let pairs = get_items(dictionary).iter();
            pairs.filter_map(|pair| Some((pair[0].as_str()?, &pair[1]))).collect()
        }
    }
}

struct TensorFile<R> {
    file: R,
    metadata: Metadata,
    data_offset: u64,
}

impl<R: Read + Seek> TensorFile<R> {
    fn open(mut file: R, file_len: u64) -> Result<TensorFile<R>> {
        let mut length_bytes = [0; 8];
        file.rewind()
            .and_then(|()| file.read_exact(&mut length_bytes))
            .map_err(corrupt_file_error)?;
        let header_len = u64::from_le_bytes(length_bytes);
        if header_len > MAX_HEADER_BYTES.min(file_len - 8) {
            return Err(corrupt_file_error(format!(
                "its header length of {header_len} bytes exceeds the file size or the \
                 limit of 100 MB"
            )));
        }
        let metadata: Metadata =
            serde_json::from_reader(file.by_ref().take(header_len)).map_err(corrupt_file_error)?;
        let data_offset = 8 + header_len;
        if metadata.data_len() as u64 > file_len - data_offset {
            return Err(corrupt_file_error("it ends before its last tensor"));
        }
        Ok(TensorFile { file, metadata, data_offset })
    }

    fn read_bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let info = self.metadata.info(name);
        let (start, end) = info
            .ok_or_else(|| corrupt_file_error(format!("the tensor {name} is missing")))?
            .data_offsets;
        let mut bytes = vec![0; end - start];
        self.file.seek(SeekFrom::Start(self.data_offset + start as u64))?;
        self.file.read_exact(&mut bytes).map_err(corrupt_file_error)?;
        Ok(bytes)
    }

    fn read_tensor(&mut self, name: &str) -> Result<Tensor> {
        let bytes = self.read_bytes(name)?;
        let info = self.metadata.info(name).expect("read_bytes found the tensor");
        let dtype = match info.dtype {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            other => {
                return Err(error!(
                    Unsupported,
                    "the weights {name} have type {other:?}; expected floats"
                ));
            }
        };
        ensure!(
            !bytes.is_empty(),
            Invalid,
            "the weights {name} are empty; expected at least one value"
        );
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &info.shape, &Device::Cpu)?
            .to_dtype(DType::F32)?)
    }
}

pub fn read_checkpoint(mut file: impl Read + Seek) -> Result<CheckpointContents> {
    let file_len = file.seek(SeekFrom::End(0))?;
    let mut file = TensorFile::open(file, file_len)?;
    let mut weights = Weights::default();
    if file.metadata.info(STATE_TENSOR).is_none() {
        for name in file.metadata.offset_keys().iter().take(MAX_TENSORS) {
            weights.insert(name, file_len, || file.read_tensor(name))?;
        }
        return Ok(CheckpointContents { weights, training: TrainingInfo::default() });
    }
    let version =
        file.metadata.metadata().as_ref().and_then(|entries| entries.get("format_version"));
    if let Some(version) = version.filter(|version| *version != NNUNET_FORMAT_VERSION) {
        return Err(error!(
            Unsupported,
            "the file has version {version} of nnU-Net's checkpoint format; expected version \
             {NNUNET_FORMAT_VERSION}; use a later version of slabwise"
        ));
    }
    let text = String::from_utf8(file.read_bytes(STATE_TENSOR)?).map_err(corrupt_file_error)?;
    let state: NnunetState = python_json::parse(&text).map_err(corrupt_file_error)?;
    for (name, reference) in get_entries(&state.network_weights).into_iter().take(MAX_TENSORS) {
        let stored_name = reference["name"].as_str().unwrap_or(name);
        weights.insert(name, file_len, || file.read_tensor(stored_name))?;
    }
    let configuration =
        get_entries(&state.init_args).into_iter().find(|(key, _)| *key == "configuration");
    let parse_axis = |axis: &Value| Some(axis.get("value").unwrap_or(axis).as_u64()? as usize);
    let training = TrainingInfo {
        trainer: state.trainer_name,
        configuration: configuration.and_then(|(_, name)| name.as_str()).map(String::from),
        mirror_axes: get_items(&state.inference_allowed_mirroring_axes)
            .iter()
            .filter_map(parse_axis)
            .collect(),
    };
    Ok(CheckpointContents { weights, training })
}
