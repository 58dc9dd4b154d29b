//! Reads the files that `torch.save` writes: a zip archive of one pickle and the tensor storages.

use std::io::{Read, Seek, SeekFrom};

use candle_core::{DType, Device, Tensor};
use ndarray::{ArrayView, ShapeBuilder};
use zip::ZipArchive;

use super::{
    pickle::{Pickle, PickleValue},
    weights::{CheckpointContents, MAX_TENSORS, TrainingInfo, Weights},
};
use crate::{
    error::{Error, Result, ensure, error},
    geometry::checked_product,
};

const MAX_RANK: usize = 8;
const MAX_NAME_BYTES: usize = 1 << 10;
/// The conventional keys of the state dictionary in a checkpoint that also has other entries.
const STATE_KEYS: [&str; 6] =
    ["network_weights", "model", "state_dict", "model_state_dict", "net", "network"];

fn corrupt_file_error(cause: impl std::fmt::Display) -> Error {
    error!(
        CorruptFile,
        "the file is not a complete PyTorch checkpoint ({cause}); copy it again, or save it with \
         torch.save from PyTorch 1.6 or later"
    )
}

/// The location of a tensor within a storage. `offset` and `strides` are in elements.
struct TensorLocation {
    storage: String,
    /// The storage's type, or `None` if it is not a floating-point type.
    dtype: Option<DType>,
    offset: usize,
    dims: Vec<usize>,
    strides: Vec<usize>,
}

impl TensorLocation {
    fn from_pickle(item: PickleValue) -> Option<TensorLocation> {
        let arguments = match item.as_call()? {
            ("_rebuild_parameter", outer) => outer.item(0)?.as_call()?.1,
            // A subclass, such as MONAI's MetaTensor.
            ("_rebuild_from_type_v2", outer) => outer.item(2)?,
            ("_rebuild_tensor_v2", arguments) => arguments,
            _ => return None,
        };
        let storage = arguments.item(0)?.as_persistent_id()?;
        let read_sizes = |position| -> Option<Vec<usize>> {
            let items = arguments.item(position)?.items()?;
            (items.len() <= MAX_RANK).then(|| items.map(PickleValue::as_usize).collect())?
        };
        Some(TensorLocation {
            storage: storage.item(2)?.as_str().filter(|key| key.len() <= MAX_NAME_BYTES)?.into(),
            dtype: match storage.item(1)?.as_global_name()? {
                "FloatStorage" => Some(DType::F32),
                "DoubleStorage" => Some(DType::F64),
                "HalfStorage" => Some(DType::F16),
                "BFloat16Storage" => Some(DType::BF16),
                _ => None,
            },
            offset: arguments.item(1)?.as_usize()?,
            dims: read_sizes(2)?,
            strides: read_sizes(3)?,
        })
    }
}

struct CheckpointArchive<R> {
    archive: ZipArchive<R>,
    /// The archive's top-level directory, with a trailing slash.
    directory: String,
    file_len: u64,
}

impl<R: Read + Seek> CheckpointArchive<R> {
    fn open(mut file: R) -> Result<CheckpointArchive<R>> {
        let file_len = file.seek(SeekFrom::End(0))?;
        let archive = ZipArchive::new(file).map_err(corrupt_file_error)?;
        let directory = archive.file_names().flatten().find_map(|name| {
            name.strip_suffix("data.pkl").filter(|prefix| prefix.ends_with('/')).map(String::from)
        });
        let directory =
            directory.ok_or_else(|| corrupt_file_error("the archive has no data.pkl"))?;
        Ok(CheckpointArchive { archive, directory, file_len })
    }

    /// Reads an entry. Entries are uncompressed, so the file size bounds the allocation.
    fn read_entry(&mut self, name: &str) -> Result<Vec<u8>> {
        let mut entry = self
            .archive
            .by_name(&format!("{}{name}", self.directory))
            .map_err(corrupt_file_error)?;
        let mut bytes = Vec::with_capacity(entry.size().min(self.file_len) as usize);
        entry.read_to_end(&mut bytes).map_err(corrupt_file_error)?;
        Ok(bytes)
    }

    fn read_tensor(&mut self, name: &str, location: TensorLocation) -> Result<Tensor> {
        let TensorLocation { storage, dtype, offset, dims, strides } = location;
        let dtype = dtype.ok_or_else(|| {
            error!(Unsupported, "the weights {name} have an unsupported type; expected floats")
        })?;
        let bytes = self.read_entry(&format!("data/{storage}"))?;
        let len = bytes.len() / dtype.size_in_bytes();
        let out_of_bounds_error =
            || corrupt_file_error(format!("the tensor {name} lies outside its storage"));
        let count = checked_product(dims.iter().copied(), len).filter(|&count| count > 0);
        let count = count.filter(|_| offset <= len).ok_or_else(out_of_bounds_error)?;
        let complete_elements = &bytes[..len * dtype.size_in_bytes()];
        let storage_tensor =
            Tensor::from_raw_buffer(complete_elements, dtype, &[len], &Device::Cpu)?;
        let storage_tensor = storage_tensor.to_dtype(DType::F32)?;
        if count == len && candle_core::Shape::from(&dims[..]).is_contiguous(&strides) {
            return Ok(storage_tensor.reshape(dims)?);
        }
        let values: Vec<f32> = storage_tensor.to_vec1()?;
        let view = (strides.len() == dims.len() && strides.iter().all(|&stride| stride <= len))
            .then(|| ArrayView::from_shape(dims.clone().strides(strides), &values[offset..]).ok());
        let view = view.flatten().ok_or_else(out_of_bounds_error)?;
        Ok(Tensor::from_iter(view.iter().copied(), &Device::Cpu)?.reshape(dims)?)
    }
}

/// `state_key` names the entry that holds the state dictionary, if the caller knows it.
pub fn read_checkpoint(
    file: impl Read + Seek,
    state_key: Option<&str>,
) -> Result<CheckpointContents> {
    let mut archive = CheckpointArchive::open(file)?;
    ensure!(
        !archive.read_entry("byteorder").is_ok_and(|order| order == b"big"),
        Unsupported,
        "the checkpoint was saved on a big-endian machine; load it in PyTorch on this machine, and \
         save it again"
    );
    let bytes = archive.read_entry("data.pkl")?;
    let pickle = Pickle::parse(&bytes)?;
    let root = pickle.root();
    let mut weights = Weights::default();
    for (name, location) in find_state_dictionary(root, state_key)? {
        weights.insert(name, archive.file_len, || archive.read_tensor(name, location))?;
    }
    let get_text = |item: Option<PickleValue>| item.and_then(PickleValue::as_str).map(String::from);
    let mirror_axes = root.get("inference_allowed_mirroring_axes").and_then(PickleValue::items);
    let training = TrainingInfo {
        trainer: get_text(root.get("trainer_name")),
        configuration: get_text(root.get("init_args").and_then(|item| item.get("configuration"))),
        mirror_axes: mirror_axes.into_iter().flatten().filter_map(PickleValue::as_usize).collect(),
    };
    Ok(CheckpointContents { weights, training })
}

/// Returns the tensors of the first of these that has any: the entry `state_key`, an entry with one
/// of `STATE_KEYS`, and `root` itself.
fn find_state_dictionary<'a>(
    root: PickleValue<'a>,
    state_key: Option<&str>,
) -> Result<Vec<(&'a str, TensorLocation)>> {
    let candidates = state_key.into_iter().chain(STATE_KEYS).filter_map(|key| root.get(key));
    for dictionary in candidates.chain([root]) {
        let entries = dictionary.entries().filter(|(name, _)| name.len() <= MAX_NAME_BYTES);
        let tensors = entries
            .take(MAX_TENSORS)
            .filter_map(|(name, item)| Some((name, TensorLocation::from_pickle(item)?)));
        let tensors: Vec<_> = tensors.collect();
        if !tensors.is_empty() {
            return Ok(tensors);
        }
    }
    Err(error!(
        Invalid,
        "the checkpoint contains no weights; save the network's state_dict() in it"
    ))
}
