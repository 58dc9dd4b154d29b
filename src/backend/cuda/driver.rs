//! Finds and loads the NVIDIA driver, and lists its devices.

use std::{
    env,
    ffi::{CStr, c_int},
    path::{Path, PathBuf},
};

use cudarc::driver::sys::{self as cu, CUdevice_attribute::*};

use super::api::{Driver, call_with_out_param};
use crate::error::{Error, Result, ensure};

/// This environment variable lists directories that are searched for the driver first.
const SEARCH_PATH_VARIABLE: &str = "SLABWISE_CUDA_PATH";
pub const DRIVER_FILE_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// CUDA 12.0, whose driver is the first to accept the embedded PTX version.
const MIN_DRIVER_VERSION: c_int = 12000;

#[derive(Clone, Copy, Debug)]
pub struct DeviceLimits {
    pub multiprocessor_count: usize,
    pub multiprocessor_shared_bytes: usize,
    pub block_shared_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub raw: cu::CUdevice,
    pub name: String,
    /// The compute capability times ten, such as 90 for 9.0.
    pub capability: u32,
    pub limits: DeviceLimits,
}

impl DeviceInfo {
    fn new(driver: &Driver, ordinal: c_int) -> Result<DeviceInfo> {
        let mut name = [0u8; 256];
        // SAFETY: each call writes one value, and the driver truncates the name to the given length.
        unsafe {
            let raw = call_with_out_param(|out| driver.cuDeviceGet(out, ordinal))?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, raw)?;
            let get_attribute = |attribute| {
                call_with_out_param(|out| driver.cuDeviceGetAttribute(out, attribute, raw))
                    .map(|value| value as usize)
            };
            let capability = 10 * get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let limits = DeviceLimits {
                multiprocessor_count: get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                multiprocessor_shared_bytes: get_attribute(
                    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
                )?,
                block_shared_bytes: get_attribute(
                    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
            };
            let name =
                CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
            Ok(DeviceInfo { raw, name, capability: capability as u32, limits })
        }
    }
}

/// The initialized driver.
pub struct CudaSystem {
    pub driver: Driver,
    pub devices: Vec<DeviceInfo>,
    pub info: DriverInfo,
}

#[derive(Clone, Debug)]
pub struct DriverInfo {
    /// The newest CUDA version that the driver supports, such as `13.0`.
    pub cuda_version: String,
    pub path: PathBuf,
}

/// Returns the driver's path, or its bare file name for the dynamic loader to resolve.
pub fn find_driver() -> PathBuf {
    let list = env::var_os(SEARCH_PATH_VARIABLE).unwrap_or_default();
    env::split_paths(&list)
        .flat_map(std::path::absolute)
        .map(|directory| directory.join(DRIVER_FILE_NAME))
        .find(|path| path.exists())
        .unwrap_or(DRIVER_FILE_NAME.into())
}

impl CudaSystem {
    pub fn load(path: &Path) -> Result<CudaSystem> {
        let driver = Driver::load(path).map_err(|cause| {
            // Most machines without a driver have no GPU, so the loader's error would add nothing.
            let cause = cause.to_string();
            let problem = match cause.contains("No such file") {
                true => "no NVIDIA driver was found".into(),
                false => format!("no working NVIDIA driver was found ({cause})"),
            };
            Error::Gpu(format!(
                "{problem}; to use a GPU, install the driver or run Docker with --gpus all"
            ))
        })?;
        // SAFETY: these calls have no preconditions, and write at most one integer each.
        let (version, device_count) = unsafe {
            driver.cuInit(0).map_err(|cause| {
                Error::Gpu(format!("{cause}; check nvidia-smi and CUDA_VISIBLE_DEVICES"))
            })?;
            let version = call_with_out_param(|out| driver.cuDriverGetVersion(out))?;
            (version, call_with_out_param(|out| driver.cuDeviceGetCount(out))?)
        };
        let cuda_version = format!("{}.{}", version / 1000, version % 1000 / 10);
        ensure!(
            version >= MIN_DRIVER_VERSION,
            Gpu,
            "the NVIDIA driver supports only CUDA {cuda_version}, but CUDA 12 or later is \
             required; upgrade the driver to version 525 or later"
        );
        let devices = (0..device_count)
            .map(|ordinal| DeviceInfo::new(&driver, ordinal))
            .collect::<Result<_>>()?;
        Ok(CudaSystem { driver, devices, info: DriverInfo { cuda_version, path: path.into() } })
    }
}
