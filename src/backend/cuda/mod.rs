//! The CUDA backend. It needs only the NVIDIA driver at run time, and nothing from NVIDIA to build.
//!
//! [`schedule`] lowers a graph to a sequence of kernel launches. [`program`] allocates their memory
//! on one device and tunes the convolutions. Each [`lane`] uploads, runs and downloads one batch at
//! a time for the [`GpuPipeline`].
#![allow(unsafe_code)]

mod api;
mod budget;
mod context;
mod convolution;
mod disk_cache;
mod driver;
mod gpu;
mod lane;
mod launch;
mod profiling;
mod program;
mod ptx;
mod schedule;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::{
    cell::Cell,
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use bytesize::ByteSize;

use self::{
    convolution::{TileOptions, TileSelection},
    driver::{CudaSystem, DriverInfo, find_driver},
    gpu::{Gpu, format_capability},
    schedule::ExecutionPlan,
};
use super::{
    Precision,
    pipeline::{GpuPipeline, Lane, LaneSet},
    self_test::{SelfTestReport, run_self_test},
};
use crate::{
    error::{Result, ensure, error, join_display},
    graph::Graph,
    system::thread_pool::lock_ignoring_poison,
    tiling::compute_target_batch_size,
};

/// Ampere, the first architecture with bf16 tensor cores.
const BF16_CAPABILITY: u32 = 80;

/// One or more NVIDIA GPUs. Batches of windows are distributed over them round-robin.
///
/// ```no_run
/// use slabwise::{Backend, Cuda, Precision};
///
/// let backend = Backend::Cuda(Cuda::open(&[0])?.precision(Precision::F32).max_memory(2 << 30));
/// # Ok::<(), slabwise::Error>(())
/// ```
#[derive(Clone)]
pub struct Cuda {
    gpus: Vec<Arc<Gpu>>,
    precision: Precision,
    memory_limit: Option<usize>,
}

/// Loads the driver once per process. Fails in a forked child, which cannot use the driver
/// state of its parent.
fn get_system() -> Result<Arc<CudaSystem>> {
    static SYSTEM: Mutex<Option<Arc<CudaSystem>>> = Mutex::new(None);
    // The ID of the process that has loaded or is loading the driver, or 0 if there is none.
    static OWNER_PROCESS: AtomicU32 = AtomicU32::new(0);
    let process_id = std::process::id();
    if ![0, process_id].contains(&OWNER_PROCESS.load(Ordering::SeqCst)) {
        return Err(error!(
            Gpu,
            "CUDA was initialized before this process was forked; use multiprocessing's spawn \
             start method, or pass `device=\"cpu\"`"
        ));
    }
    OWNER_PROCESS.store(process_id, Ordering::SeqCst);
    let mut system = lock_ignoring_poison(&SYSTEM);
    match &*system {
        Some(loaded) => Ok(loaded.clone()),
        None => {
            let loaded = CudaSystem::load(&find_driver())
                .inspect_err(|_| OWNER_PROCESS.store(0, Ordering::SeqCst));
            Ok(system.insert(Arc::new(loaded?)).clone())
        }
    }
}

impl Cuda {
    /// Returns the number of GPUs. If the driver is missing, the error explains how to install it.
    pub fn count() -> Result<usize> {
        Ok(get_system()?.devices.len())
    }

    /// Opens the GPUs with these device `ordinals`, with f16 precision and no memory limit.
    pub fn open(ordinals: &[usize]) -> Result<Cuda> {
        let distinct = ordinals
            .iter()
            .enumerate()
            .all(|(index, ordinal)| !ordinals[..index].contains(ordinal));
        ensure!(
            distinct && !ordinals.is_empty(),
            Invalid,
            "the list of GPUs must name at least one GPU, and each only once, but is {ordinals:?}"
        );
        let system = get_system()?;
        let cache_directory = dirs::cache_dir().map(|cache| cache.join("slabwise"));
        let gpus = ordinals
            .iter()
            .map(|&ordinal| Gpu::open(&system, ordinal, cache_directory.clone()).map(Arc::new));
        Ok(Cuda {
            gpus: gpus.collect::<Result<_>>()?,
            precision: Precision::default(),
            memory_limit: None,
        })
    }

    /// Sets the data type of the feature maps and the weights.
    pub fn precision(self, precision: Precision) -> Cuda {
        Cuda { precision, ..self }
    }

    /// Limits the device memory on each GPU to `bytes`, of which 700 MiB are reserved for the CUDA
    /// context and the kernels.
    pub fn max_memory(self, bytes: usize) -> Cuda {
        Cuda { memory_limit: Some(bytes), ..self }
    }

    pub(crate) fn get_driver_info() -> Result<DriverInfo> {
        Ok(get_system()?.info.clone())
    }

    /// Runs every primitive operation and compares its result with the reference backend.
    pub(crate) fn run_self_test(&self) -> Result<SelfTestReport> {
        if self.precision == Precision::Bf16
            && let Some(gpu) = self.gpus.iter().find(|gpu| gpu.info.capability < BF16_CAPABILITY)
        {
            return Err(error!(
                Gpu,
                "bf16 requires compute capability 8.0, but {gpu} has {}; \
                 pass `precision=\"f16\"` or `precision=\"f32\"`",
                format_capability(gpu.info.capability)
            ));
        }
        // Consecutive seeds make the test graphs use every convolution kernel.
        let next_seed = Cell::new(0);
        run_self_test(self.precision, &|graph, view_count| {
            let selection = TileSelection::Seeded(next_seed.replace(next_seed.get() + 1));
            let cuda = Cuda { memory_limit: None, ..self.clone() };
            let lane_factory = move |graph: &Graph, precision, _| match precision == cuda.precision
            {
                true => cuda.create_lanes(graph, view_count, 2, selection),
                // The pipeline requests f32 after a non-finite result. No test graph overflows,
                // so a retry would hide a defect. `Error::Gpu` would trigger the CPU fallback.
                false => Err(error!(Invalid, "the output contains NaN or infinity")),
            };
            Ok(Box::new(GpuPipeline::new(graph, self.precision, Box::new(lane_factory))?))
        })
    }

    /// Runs the self-test on each GPU, unless a pass is cached for this driver and precision.
    fn ensure_self_test_passed(&self) -> Result<()> {
        for gpu in &self.gpus {
            let single_gpu = Cuda { gpus: vec![gpu.clone()], ..self.clone() };
            let run = || match single_gpu.run_self_test()?.failures.first() {
                None => Ok(vec![]),
                Some(failure) => Err(error!(
                    Gpu,
                    "{single_gpu} failed the self-test ({failure}); run `slabwise doctor`, \
                     and try another version of the driver"
                )),
            };
            gpu.cache.get_or_compute(&format!("passed in {}", self.precision), run)?;
        }
        Ok(())
    }

    fn create_lanes(
        &self,
        graph: &Graph,
        view_count: usize,
        max_batch_size: usize,
        selection: TileSelection,
    ) -> Result<LaneSet> {
        let sample_count = compute_target_batch_size(graph.input_shape().size);
        let mut lanes = vec![];
        let mut batch_descriptions = vec![];
        for gpu in &self.gpus {
            let options = TileOptions {
                precision: self.precision,
                limits: gpu.info.limits,
                sample_count,
                selection,
            };
            let plan = Arc::new(ExecutionPlan::new(graph, options)?);
            let allocation =
                lane::allocate_lanes(gpu, &plan, view_count, max_batch_size, self.memory_limit)?;
            batch_descriptions.push(format!(
                "batches of {} in {}",
                allocation.lanes[0].batch_size(),
                ByteSize(allocation.device_bytes as u64)
            ));
            lanes.extend(allocation.lanes.into_iter().enumerate());
        }
        // The stable sort interleaves the lanes, so that batches go to the devices round-robin.
        lanes.sort_by_key(|(lane_index, _)| *lane_index);
        let lanes = lanes.into_iter().map(|(_, lane)| Box::new(lane) as Box<dyn Lane>).collect();
        let description = format!("{self}, {}", join_display(batch_descriptions, " and "));
        Ok(LaneSet { lanes, description })
    }

    pub(super) fn compile(&self, graph: Graph, view_count: usize) -> Result<GpuPipeline> {
        let cuda = self.clone();
        let lane_factory = move |graph: &Graph, precision, max_batch_size| {
            let cuda = cuda.clone().precision(precision);
            cuda.ensure_self_test_passed()?;
            cuda.create_lanes(graph, view_count, max_batch_size, TileSelection::Fastest)
        };
        GpuPipeline::new(graph, self.precision, Box::new(lane_factory))
    }
}

impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", join_display(&self.gpus, " and "), self.precision)
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cuda({self})")
    }
}
