//! An open GPU, with its loaded kernels and a single stream for all computation.

use std::{
    collections::{HashMap, HashSet},
    ffi::{CString, c_int, c_void},
    fmt,
    path::PathBuf,
    ptr::{self, null_mut},
    sync::{Arc, Mutex, MutexGuard},
};

use cudarc::driver::sys::{self as cu, CUfunction_attribute::*};
use rayon::prelude::*;

use super::{
    api::call_with_out_param,
    context::{CudaContext, CudaGraph, CudaStream, OwnedHandle},
    disk_cache::DiskCache,
    driver::{CudaSystem, DeviceInfo},
    ptx::{COMPRESSED_PTX, extract_kernel},
};
use crate::{
    backend::{Precision, profile::LayerProfile},
    error::{Error, Result, pluralize},
    system::{fingerprint::hash_bytes, thread_pool::lock_ignoring_poison},
};

/// Turing, the first architecture with the `ldmatrix` instruction.
const MIN_CAPABILITY: u32 = 75;

/// Formats a compute capability, such as 75 as `7.5`.
pub fn format_capability(capability: u32) -> String {
    format!("{}.{}", capability / 10, capability % 10)
}

/// A kernel launch with resolved addresses.
#[derive(Clone)]
pub struct BoundLaunch {
    pub kernel: String,
    pub precision: Precision,
    pub grid: [u32; 3],
    pub block: [u32; 2],
    pub shared_bytes: u32,
    /// The fields of the kernel's parameter struct.
    pub args: Vec<u64>,
    pub profile: LayerProfile,
}

pub struct Gpu {
    pub ordinal: usize,
    pub info: DeviceInfo,
    pub context: Arc<CudaContext>,
    pub cache: DiskCache,
    /// The modules that have been loaded, each with the one function that is its key.
    modules: Mutex<HashMap<CString, OwnedHandle<cu::CUmodule>>>,
    stream: Mutex<CudaStream>,
}

fn get_function_name(kernel: &str, precision: Precision) -> CString {
    CString::new(format!("{kernel}_{precision}")).expect("kernel names contain no NUL byte")
}

impl Gpu {
    /// Opens the device `ordinal`. Without a `cache_directory`, nothing is cached between runs.
    pub fn open(
        system: &Arc<CudaSystem>,
        ordinal: usize,
        cache_directory: Option<PathBuf>,
    ) -> Result<Gpu> {
        let Some(info) = system.devices.get(ordinal).cloned() else {
            return Err(Error::Gpu(format!(
                "there is no cuda:{ordinal}; the driver reports {}, numbered from 0",
                pluralize(system.devices.len(), "GPU")
            )));
        };
        let DeviceInfo { name, capability, limits, .. } = &info;
        if *capability < MIN_CAPABILITY {
            return Err(Error::Gpu(format!(
                "cuda:{ordinal} ({name}) has compute capability {}, but 7.5 or later is required; \
                 pass `device=\"cpu\"`",
                format_capability(*capability)
            )));
        }
        let environment_key = format!(
            "{} {name} {capability} {limits:?} {:?} {}",
            env!("CARGO_PKG_VERSION"),
            system.info,
            hash_bytes(COMPRESSED_PTX)
        );
        let cache = DiskCache { directory: cache_directory, environment_key };
        let context = CudaContext::new(system.clone(), info.raw)?;
        let stream = Mutex::new(context.create_stream()?);
        Ok(Gpu { ordinal, info, context, cache, modules: Mutex::default(), stream })
    }

    /// Returns the compute stream, and prevents other threads from enqueuing work on it.
    pub fn lock_stream(&self) -> MutexGuard<'_, CudaStream> {
        // A panic cannot leave a handle in an inconsistent state.
        lock_ignoring_poison(&self.stream)
    }

    /// Copies `source` to the device after all queued work, and waits for the copy.
    ///
    /// # Safety
    /// `destination` is a device address that is valid for `source.len()` bytes.
    pub unsafe fn upload(&self, destination: u64, source: &[u8]) -> Result<()> {
        let driver = self.context.enter()?;
        // SAFETY: the caller guarantees the address, and the copy completes before the borrow ends.
        unsafe {
            driver.cuMemcpyHtoDAsync_v2(
                destination,
                source.as_ptr().cast(),
                source.len(),
                **self.lock_stream(),
            )
        }?;
        self.context.synchronize()
    }

    /// Loads those of `kernels` that are not loaded yet. The driver compiles them in parallel,
    /// unless its cache has them.
    pub fn load_kernels<'a>(
        &self,
        kernels: impl IntoIterator<Item = &'a str>,
        precision: Precision,
    ) -> Result<()> {
        let mut names: HashSet<_> =
            kernels.into_iter().map(|kernel| get_function_name(kernel, precision)).collect();
        names.retain(|name| !lock_ignoring_poison(&self.modules).contains_key(name));
        names.into_par_iter().try_for_each(|name| {
            let ptx = extract_kernel(&name.to_string_lossy(), self.info.capability, precision);
            let driver = self.context.enter()?;
            // SAFETY: `ptx` is a complete module with the function `name`, and the load and unload
            // functions match.
            let module = unsafe {
                let module = self.context.create_handle(
                    |driver, out| driver.cuModuleLoadData(out, ptx.as_ptr().cast()),
                    |driver, raw| driver.cuModuleUnload(raw),
                )?;
                driver.cuFuncSetAttribute(
                    call_with_out_param(|out| {
                        driver.cuModuleGetFunction(out, *module, name.as_ptr())
                    })?,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    self.info.limits.block_shared_bytes as c_int,
                )?;
                module
            };
            lock_ignoring_poison(&self.modules).entry(name).or_insert(module);
            Ok(())
        })
    }

    /// Creates a CUDA graph that runs `launches` in order.
    pub fn create_graph(&self, launches: &[BoundLaunch]) -> Result<CudaGraph> {
        if let Some(first) = launches.first() {
            self.load_kernels(launches.iter().map(|launch| &launch.kernel[..]), first.precision)?;
        }
        let driver = self.context.enter()?;
        // SAFETY: the create and destroy functions match. The driver copies the arguments of a node,
        // and an instantiated graph does not depend on `graph`.
        unsafe {
            let graph = call_with_out_param(|out| driver.cuGraphCreate(out, 0))?;
            let mut previous = None;
            let mut add_node = |launch: &BoundLaunch| {
                let name = get_function_name(&launch.kernel, launch.precision);
                let module = *lock_ignoring_poison(&self.modules)[&name];
                let byte_count = size_of_val(&launch.args[..]);
                let marker = |value: u32| ptr::without_provenance_mut::<c_void>(value as usize);
                let mut extra = [
                    marker(cu::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
                    launch.args.as_ptr().cast_mut().cast(),
                    marker(cu::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
                    ptr::from_ref(&byte_count).cast_mut().cast(),
                    marker(cu::CU_LAUNCH_PARAM_END_AS_INT),
                ];
                let parameters = cu::CUDA_KERNEL_NODE_PARAMS {
                    func: call_with_out_param(|out| {
                        driver.cuModuleGetFunction(out, module, name.as_ptr())
                    })?,
                    gridDimX: launch.grid[0],
                    gridDimY: launch.grid[1],
                    gridDimZ: launch.grid[2],
                    blockDimX: launch.block[0],
                    blockDimY: launch.block[1],
                    blockDimZ: 1,
                    sharedMemBytes: launch.shared_bytes,
                    kernelParams: null_mut(),
                    extra: extra.as_mut_ptr(),
                    kern: null_mut(),
                    ctx: null_mut(),
                };
                let dependency = previous.as_ref().map_or(ptr::null(), ptr::from_ref);
                let dependency_count = usize::from(previous.is_some());
                previous = Some(call_with_out_param(|out| {
                    driver.cuGraphAddKernelNode_v2(
                        out,
                        graph,
                        dependency,
                        dependency_count,
                        &parameters,
                    )
                })?);
                Ok(())
            };
            let executable = launches.iter().try_for_each(&mut add_node).and_then(|()| {
                self.context.create_handle(
                    |driver, out| driver.cuGraphInstantiateWithFlags(out, graph, 0),
                    |driver, raw| driver.cuGraphExecDestroy(raw),
                )
            });
            driver.cuGraphDestroy(graph).and(executable)
        }
    }

    /// Returns the minimum device time of several runs of `launch`, in seconds.
    ///
    /// # Safety
    /// All memory that `launch` accesses is allocated, and nothing else uses it during the call.
    pub unsafe fn measure_seconds(&self, launch: &BoundLaunch) -> Result<f64> {
        const RUN_COUNT: usize = 2;
        /// Consecutive launches in one graph hide the latency of starting it.
        const LAUNCH_COUNT: usize = 4;
        let graph = self.create_graph(&vec![launch.clone(); LAUNCH_COUNT])?;
        let (start, end) =
            (self.context.create_timing_event()?, self.context.create_timing_event()?);
        let driver = self.context.enter()?;
        let stream = self.lock_stream();
        (0..RUN_COUNT).try_fold(f64::INFINITY, |min_seconds, _| {
            // SAFETY: the caller guarantees the memory, and the work completes before the return.
            let milliseconds = unsafe {
                driver.cuEventRecord(*start, **stream)?;
                driver.cuGraphLaunch(*graph, **stream)?;
                driver.cuEventRecord(*end, **stream)?;
                driver.cuEventSynchronize(*end)?;
                call_with_out_param(|out| driver.cuEventElapsedTime(out, *start, *end))
            }?;
            Ok(min_seconds.min(f64::from(milliseconds) / 1e3 / LAUNCH_COUNT as f64))
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.info.name)
    }
}
