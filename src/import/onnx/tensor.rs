//! Converts ONNX tensors to candle tensors: floats to f32, and integers and booleans to i64.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use candle_core::{DType, Device, Tensor};
use rten_onnx::onnx::{DataLocation, DataType, TensorProto};

use crate::{
    error::{PathContext, Result, ensure, error},
    geometry::checked_product,
    system::filesystem::resolve_sibling_path,
};

/// The maximum number of values in one constant.
pub const MAX_CONSTANT_VALUES: usize = 1 << 29;
pub const MAX_RANK: usize = 16;

/// Checks the shape of a constant against `MAX_RANK` and `max_values`, before it is allocated.
pub fn check_dims(dims: &[usize], max_values: usize) -> Result<()> {
    ensure!(
        dims.len() <= MAX_RANK,
        LimitExceeded,
        "a tensor has {} axes, which exceeds the limit of {MAX_RANK}",
        dims.len()
    );
    ensure!(
        checked_product(dims.iter().map(|&size| size.max(1)), max_values).is_some(),
        LimitExceeded,
        "a constant of shape {dims:?} exceeds the limit of {max_values} values"
    );
    Ok(())
}

/// The candle types that correspond to an ONNX data type.
pub struct TensorDTypes {
    /// The type of the values in the file.
    pub storage: DType,
    /// The type that the values are converted to: f32 or i64.
    pub compute: DType,
}

pub fn get_dtypes(data_type: DataType) -> Result<TensorDTypes> {
    let (storage, compute) = match data_type {
        DataType::FLOAT => (DType::F32, DType::F32),
        DataType::DOUBLE => (DType::F64, DType::F32),
        DataType::FLOAT16 => (DType::F16, DType::F32),
        DataType::BFLOAT16 => (DType::BF16, DType::F32),
        DataType::INT64 => (DType::I64, DType::I64),
        DataType::INT32 => (DType::I32, DType::I64),
        DataType::UINT8 | DataType::BOOL => (DType::U8, DType::I64),
        _ => {
            let name = data_type.name().unwrap_or("unknown");
            return Err(error!(
                Unsupported,
                "the data type {name} is not supported; export the model with float weights"
            ));
        }
    };
    Ok(TensorDTypes { storage, compute })
}

pub fn load_tensor(proto: &TensorProto, directory: Option<&Path>) -> Result<Tensor> {
    // A negative size wraps to one that exceeds the limit.
    let dims: Vec<usize> = proto.dims.iter().map(|&size| size as usize).collect();
    // An empty tensor has no data in the file to bound its other axes, so its limit is lower.
    check_dims(&dims, if dims.contains(&0) { 1 << 16 } else { MAX_CONSTANT_VALUES })?;
    let TensorDTypes { storage, compute } = get_dtypes(proto.data_type.unwrap_or(DataType(0)))?;
    let count: usize = dims.iter().product();
    let name = proto.name.as_deref().unwrap_or_default();
    let corrupt_data_error = || {
        error!(
            CorruptFile,
            "the data of tensor '{name}' does not have the expected {count} values; \
             export the model again"
        )
    };
    let from_bytes = |bytes: &[u8]| match bytes.len() == count * storage.size_in_bytes() {
        true => Ok(Tensor::from_raw_buffer(bytes, storage, &[count], &Device::Cpu)?),
        false => Err(corrupt_data_error()),
    };
    let flat = if count == 0 {
        Tensor::zeros(0, compute, &Device::Cpu)?
    } else if proto.data_location == Some(DataLocation::EXTERNAL) {
        from_bytes(&read_external_data(proto, directory, count * storage.size_in_bytes())?)?
    } else if let Some(bytes) = &proto.raw_data {
        from_bytes(&bytes.borrow())?
    } else {
        match storage {
            DType::F32 => Tensor::new(&proto.float_data[..], &Device::Cpu)?,
            DType::F64 => Tensor::new(&proto.double_data[..], &Device::Cpu)?,
            DType::I64 => Tensor::new(&proto.int64_data[..], &Device::Cpu)?,
            // Each value of a narrower type is stored in the low bytes of an i32.
            _ => {
                let low_bytes =
                    |value: &i32| value.to_le_bytes().into_iter().take(storage.size_in_bytes());
                from_bytes(&proto.int32_data.iter().flat_map(low_bytes).collect::<Vec<_>>())?
            }
        }
    };
    flat.to_dtype(compute)?.reshape(dims).map_err(|_| corrupt_data_error())
}

/// Reads up to `len` bytes from the external data file that `proto` refers to.
fn read_external_data(
    proto: &TensorProto,
    directory: Option<&Path>,
    len: usize,
) -> Result<Vec<u8>> {
    let entry = |key: &str| {
        proto.external_data.iter().find(|entry| entry.key.as_deref() == Some(key))?.value.as_deref()
    };
    let location = Path::new(entry("location").unwrap_or_default());
    let path = directory
        .and_then(|directory| resolve_sibling_path(&directory.join("model"), location))
        .ok_or_else(|| {
            error!(
                Unsupported,
                "the external weights '{}' are outside the model's directory; export the \
                 model with its weights in the same directory",
                location.display()
            )
        })?;
    let offset = entry("offset").unwrap_or("0");
    let offset = offset.parse().map_err(|_| {
        error!(
            CorruptFile,
            "the external data offset is '{offset}'; expected an integer; export the model again"
        )
    })?;
    let mut file = File::open(&path)
        .map_err(|error| {
            error!(
                Io,
                source = error,
                "the model's external weights cannot be opened ({error}); put this file in the \
                 model's directory"
            )
        })
        .with_path(&path)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = vec![];
    file.take(len as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
