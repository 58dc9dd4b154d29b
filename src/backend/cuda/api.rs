//! Dynamically loaded bindings to the NVIDIA driver, which convert each status to a `Result`.
//!
//! The types come from cudarc, and the compiler checks every signature against cudarc's for CUDA
//! 12.0. The cudarc loader is not used: it panics if there is no driver, and reads statuses as
//! enums, which is undefined behavior when a newer driver returns an unknown value.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void},
    mem::MaybeUninit,
    path::Path,
};

use cudarc::driver::sys as cu;
use libloading::Library;

use crate::error::{Error, Result};

/// Loads the driver for the lifetime of the process, since it cannot be unloaded safely.
fn load_library(path: &Path) -> Result<&'static Library> {
    // SAFETY: `path` is the NVIDIA driver, whose initializers have no preconditions.
    let library = unsafe { Library::new(path) }.map_err(|error| {
        let cause = std::error::Error::source(&error)
            .map_or(error.to_string(), |source| source.to_string());
        Error::Gpu(cause)
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
/// `F` is the type of the function `name`.
unsafe fn load_symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller guarantees the type.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|function| *function).map_err(|_| {
        Error::Gpu(format!(
            "the driver lacks the function {name}; version 525 or later is required"
        ))
    })
}

/// Returns the value that `call` writes through its out parameter.
///
/// # Safety
/// `call` writes a valid value whenever it succeeds.
pub unsafe fn call_with_out_param<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: `call` succeeded, so the caller guarantees that the value is initialized.
    Ok(unsafe { value.assume_init() })
}

fn check_status(library: &Library, function: &str, status: c_int) -> Result<()> {
    type GetErrorStringFn = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    if status == 0 {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: this is the type of `cuGetErrorString`, which writes a static string or null.
    let description = unsafe {
        load_symbol::<GetErrorStringFn>(library, "cuGetErrorString")?(status, &mut text);
        if text.is_null() { c"unknown status" } else { CStr::from_ptr(text) }
    };
    let message = format!("{function} failed: {} ({status})", description.to_string_lossy());
    let is_out_of_memory = status == cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int;
    Err(if is_out_of_memory { Error::GpuMemory(message) } else { Error::Gpu(message) })
}

/// Defines `Driver`, which loads the listed functions and wraps each as a method.
macro_rules! define_driver {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            library: &'static Library,
            $($name: unsafe extern "system" fn($($type),*) -> c_int,)+
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            pub fn load(path: &Path) -> Result<Driver> {
                let library = load_library(path)?;
                $(let _: unsafe fn($($type),*) -> _ = cu::$name;)+
                // SAFETY: the types are those that cudarc generates from NVIDIA's headers.
                unsafe { Ok(Driver { library, $($name: load_symbol(library, stringify!($name))?,)+ }) }
            }

            $(
                /// # Safety
                /// The arguments meet the requirements in NVIDIA's documentation of this function.
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller guarantees the arguments.
                    check_status(self.library, stringify!($name), unsafe { (self.$name)($($argument),*) })
                }
            )+
        }
    };
}

define_driver! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut cu::CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: cu::CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: cu::CUdevice_attribute, device: cu::CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut cu::CUcontext, device: cu::CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: cu::CUdevice);
    cuCtxPushCurrent_v2(context: cu::CUcontext);
    cuCtxPopCurrent_v2(context: *mut cu::CUcontext);
    cuCtxSynchronize();
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut cu::CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: cu::CUdeviceptr);
    cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: *mut c_void);
    cuMemcpyHtoDAsync_v2(destination: cu::CUdeviceptr, source: *const c_void, bytes: usize, stream: cu::CUstream);
    cuMemcpyDtoHAsync_v2(destination: *mut c_void, source: cu::CUdeviceptr, bytes: usize, stream: cu::CUstream);
    cuStreamCreate(stream: *mut cu::CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: cu::CUstream);
    cuStreamWaitEvent(stream: cu::CUstream, event: cu::CUevent, flags: c_uint);
    cuEventCreate(event: *mut cu::CUevent, flags: c_uint);
    cuEventDestroy_v2(event: cu::CUevent);
    cuEventRecord(event: cu::CUevent, stream: cu::CUstream);
    cuEventSynchronize(event: cu::CUevent);
    cuModuleLoadData(module: *mut cu::CUmodule, image: *const c_void);
    cuModuleUnload(module: cu::CUmodule);
    cuModuleGetFunction(function: *mut cu::CUfunction, module: cu::CUmodule, name: *const c_char);
    cuEventElapsedTime(milliseconds: *mut f32, start: cu::CUevent, end: cu::CUevent);
    cuFuncSetAttribute(function: cu::CUfunction, attribute: cu::CUfunction_attribute, value: c_int);
    cuGraphCreate(graph: *mut cu::CUgraph, flags: c_uint);
    cuGraphDestroy(graph: cu::CUgraph);
    cuGraphAddKernelNode_v2(
        node: *mut cu::CUgraphNode, graph: cu::CUgraph, dependencies: *const cu::CUgraphNode,
        dependency_count: usize, parameters: *const cu::CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphInstantiateWithFlags(executable: *mut cu::CUgraphExec, graph: cu::CUgraph, flags: c_ulonglong);
    cuGraphExecDestroy(executable: cu::CUgraphExec);
    cuGraphLaunch(executable: cu::CUgraphExec, stream: cu::CUstream);
}
