//! Selects the device and the backend that run the network.

use std::{cell::Cell, str::FromStr};

use documented::DocumentedFieldsOpt;
use strum::{EnumMessage, VariantArray};

#[cfg(feature = "cuda")]
use crate::backend::Cuda;
use crate::{
    backend::{Backend, Precision},
    error::{Error, Result, ensure, error},
    model::{Model, PreparedModel},
};

/// Where and how the network runs.
#[derive(Clone, Debug, Default, DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// auto, cpu, cuda, or a list of GPUs as in cuda:0,cuda:1 (default: auto, the first GPU that works, else the CPU)
    pub device: Device,
    /// The implementation that runs the network (default: tuned)
    pub backend: BackendKind,
    /// The floating-point format on a GPU (default: f16). The CPU always computes in f32
    pub precision: Option<Precision>,
    /// The memory budget on each GPU, as in 6G (default: the free memory minus a margin)
    ///
    /// In Rust, this is a number of bytes.
    pub max_vram: Option<usize>,
}

/// A device for the network.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU that can run the model, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPUs with these ordinals.
    Cuda(Vec<usize>),
}

/// An implementation of the network's operators.
#[derive(Clone, Copy, Debug, Default, PartialEq, EnumMessage, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// The optimized kernels of slabwise
    #[default]
    Tuned,
    /// The slow reference implementation, on the CPU
    Candle,
}

/// The result of [`DeviceOptions::compile_on_selected_device`].
pub(crate) struct DeviceSelection {
    pub model: Model,
    /// The error of each GPU that automatic selection tried first.
    pub rejected_gpus: Vec<Error>,
}

impl DeviceOptions {
    /// Compiles the model that `prepare` returns for the requested backend. For [`Device::Auto`],
    /// tries each GPU and then the CPU.
    pub(crate) fn compile_on_selected_device(
        &self,
        prepare: impl Fn() -> Result<PreparedModel> + Sync,
    ) -> Result<DeviceSelection> {
        // Starting CUDA takes about as long as loading a model, so the two run at the same time. The
        // backend keeps its contexts alive, and any error recurs when it is opened again below.
        let start_cuda = || match (&self.device, self.backend) {
            (Device::Cuda(ordinals), BackendKind::Tuned) => self.create_gpu_backend(ordinals).ok(),
            (Device::Auto, BackendKind::Tuned) => self.create_gpu_backend(&[0]).ok(),
            _ => None,
        };
        // The model is loaded on this thread, so that compiling it reuses the same allocator arena.
        let (prepared, _started_backend) = rayon::join(&prepare, start_cuda);
        let prepared = Cell::new(Some(prepared));
        let open = |backend: Backend| prepared.take().unwrap_or_else(&prepare)?.compile(&backend);
        let mut rejected_gpus = vec![];
        match (&self.device, self.backend) {
            (Device::Cuda(ordinals), backend) => {
                ensure!(
                    backend == BackendKind::Tuned,
                    Invalid,
                    "`backend=\"candle\"` runs only on the CPU; remove either `backend=` or `device=`"
                );
                let model = open(self.create_gpu_backend(ordinals)?)?;
                return Ok(DeviceSelection { model, rejected_gpus });
            }
            (Device::Auto, BackendKind::Tuned) => {
                let gpu_count =
                    count_gpus().map_err(|error| rejected_gpus.push(error)).unwrap_or(0);
                for ordinal in 0..gpu_count {
                    match self.create_gpu_backend(&[ordinal]).and_then(open) {
                        Err(error) if error.is_gpu_error() => rejected_gpus.push(error),
                        result => return Ok(DeviceSelection { model: result?, rejected_gpus }),
                    }
                }
            }
            _ => ensure!(
                matches!(self.precision, None | Some(Precision::F32)),
                Invalid,
                "the CPU computes only in f32; remove `precision=`, or pass `device=\"cuda\"`"
            ),
        }
        let backend = match self.backend {
            BackendKind::Tuned => Backend::Cpu,
            BackendKind::Candle => Backend::Candle(candle_core::Device::Cpu),
        };
        Ok(DeviceSelection { model: open(backend)?, rejected_gpus })
    }

    #[cfg(feature = "cuda")]
    fn create_gpu_backend(&self, ordinals: &[usize]) -> Result<Backend> {
        let cuda = Cuda::open(ordinals)?.precision(self.precision.unwrap_or_default());
        Ok(Backend::Cuda(self.max_vram.into_iter().fold(cuda, Cuda::max_memory)))
    }

    #[cfg(not(feature = "cuda"))]
    fn create_gpu_backend(&self, _ordinals: &[usize]) -> Result<Backend> {
        Err(missing_cuda_feature_error())
    }
}

#[cfg(feature = "cuda")]
fn count_gpus() -> Result<usize> {
    Cuda::count()
}

#[cfg(not(feature = "cuda"))]
fn count_gpus() -> Result<usize> {
    Err(missing_cuda_feature_error())
}

#[cfg(not(feature = "cuda"))]
pub(super) fn missing_cuda_feature_error() -> Error {
    error!(Gpu, "slabwise was built without the cargo feature `cuda`")
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device> {
        let parse_ordinal = |item: &str| item.trim().strip_prefix("cuda:")?.parse().ok();
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Device::Auto),
            "cpu" => Ok(Device::Cpu),
            "cuda" => Ok(Device::Cuda(vec![0])),
            list => (list.split(',').map(parse_ordinal).collect::<Option<_>>().map(Device::Cuda))
                .ok_or_else(|| {
                    error!(
                        Invalid,
                        "expected auto, cpu, cuda, or a list of GPUs as in cuda:0,cuda:1"
                    )
                }),
        }
    }
}

#[test]
fn device_names_are_parsed() {
    assert_eq!("CUDA".parse::<Device>().unwrap(), Device::Cuda(vec![0]));
    assert_eq!("cuda:2, cuda:0".parse::<Device>().unwrap(), Device::Cuda(vec![2, 0]));
    for text in ["", "gpu", "cuda:", "cuda:0,cpu", "cuda:-1"] {
        assert!(text.parse::<Device>().is_err(), "{text}");
    }
}
