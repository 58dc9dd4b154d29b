//! A CUDA context, and RAII wrappers for the resources that are created in it.

use std::{marker::PhantomData, ops::Deref, sync::Arc};

use cudarc::driver::sys::{self as cu, CUevent_flags, CUstream_flags};

use super::{
    api::{Driver, call_with_out_param},
    driver::CudaSystem,
};
use crate::error::Result;

/// A device's primary context, which is shared with any PyTorch in the process.
pub struct CudaContext {
    system: Arc<CudaSystem>,
    device: cu::CUdevice,
    raw: cu::CUcontext,
}

// SAFETY: the driver lets any number of threads use one context.
unsafe impl Send for CudaContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for CudaContext {}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: `new` retained the context, and every resource in it holds an `Arc` to `self`.
        let _ = unsafe { self.system.driver.cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Restores the thread's previous context on drop, so that the application's CUDA code keeps its
/// current device.
pub struct ContextGuard<'a>(&'a Driver, PhantomData<*const ()>);

impl Deref for ContextGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.0
    }
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        let _ = unsafe { self.0.cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

/// A CUDA handle or address. Dropping it synchronizes the device and then releases it.
pub struct OwnedHandle<T: Copy> {
    raw: T,
    context: Arc<CudaContext>,
    release: fn(&Driver, T) -> Result<()>,
}

// SAFETY: handles are not tied to a thread. A graph, which only one thread may use at a time,
// belongs to one lane.
unsafe impl<T: Copy> Send for OwnedHandle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Copy> Sync for OwnedHandle<T> {}

impl<T: Copy> Deref for OwnedHandle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.raw
    }
}

impl<T: Copy> Drop for OwnedHandle<T> {
    fn drop(&mut self) {
        // These calls fail only if the context is broken, which an earlier call has reported.
        let _guard = self.context.enter();
        let _ = self.context.synchronize();
        let _ = (self.release)(&self.context.system.driver, self.raw);
    }
}

pub type DeviceBuffer = OwnedHandle<cu::CUdeviceptr>;
pub type CudaStream = OwnedHandle<cu::CUstream>;
pub type CudaGraph = OwnedHandle<cu::CUgraphExec>;
pub type CudaEvent = OwnedHandle<cu::CUevent>;

/// Zero-initialized, page-locked host memory, which the device can copy while it computes.
pub struct PinnedBuffer {
    memory: OwnedHandle<*mut std::ffi::c_void>,
    len: usize,
}

impl PinnedBuffer {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is initialized, and a lane waits for its copies before any access.
        unsafe { std::slice::from_raw_parts(self.memory.cast(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.memory.cast(), self.len) }
    }
}

impl CudaContext {
    pub fn new(system: Arc<CudaSystem>, device: cu::CUdevice) -> Result<Arc<CudaContext>> {
        // SAFETY: the call validates `device`, and writes a context on success.
        let raw = unsafe {
            call_with_out_param(|out| system.driver.cuDevicePrimaryCtxRetain(out, device))
        }?;
        Ok(Arc::new(CudaContext { system, device, raw }))
    }

    /// Makes this context current on the calling thread, which every other CUDA call requires.
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        // SAFETY: the context is retained.
        unsafe { self.system.driver.cuCtxPushCurrent_v2(self.raw) }?;
        Ok(ContextGuard(&self.system.driver, PhantomData))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current.
        unsafe { self.enter()?.cuCtxSynchronize() }
    }

    pub fn query_free_bytes(&self) -> Result<usize> {
        // SAFETY: a context is current, and the call writes both the free and the total bytes.
        unsafe { call_with_out_param(|free| self.enter()?.cuMemGetInfo_v2(free, &mut 0)) }
    }

    /// # Safety
    /// `create` writes a valid value when it succeeds, and `release` is its matching destructor.
    pub unsafe fn create_handle<T: Copy>(
        self: &Arc<Self>,
        create: impl FnOnce(&Driver, *mut T) -> Result<()>,
        release: fn(&Driver, T) -> Result<()>,
    ) -> Result<OwnedHandle<T>> {
        let _guard = self.enter()?;
        // SAFETY: the caller guarantees that `create` writes a value.
        let raw = unsafe { call_with_out_param(|out| create(&self.system.driver, out)) }?;
        Ok(OwnedHandle { raw, context: self.clone(), release })
    }

    pub fn allocate_device(self: &Arc<Self>, bytes: usize) -> Result<DeviceBuffer> {
        // SAFETY: the allocate and free functions match. The driver rejects a size of 0.
        unsafe {
            self.create_handle(
                |driver, out| driver.cuMemAlloc_v2(out, bytes.max(1)),
                |driver, raw| driver.cuMemFree_v2(raw),
            )
        }
    }

    /// The memory is not write-combined, because the host reads such memory very slowly.
    pub fn allocate_pinned(self: &Arc<Self>, bytes: usize) -> Result<PinnedBuffer> {
        // SAFETY: the allocate and free functions match, and the allocation has `bytes` bytes.
        unsafe {
            let memory = self.create_handle(
                |driver, out| driver.cuMemHostAlloc(out, bytes, 0),
                |driver, raw| driver.cuMemFreeHost(raw),
            )?;
            memory.cast::<u8>().write_bytes(0, bytes);
            Ok(PinnedBuffer { memory, len: bytes })
        }
    }

    pub fn create_stream(self: &Arc<Self>) -> Result<CudaStream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the create and destroy functions match.
        unsafe {
            self.create_handle(
                |driver, out| driver.cuStreamCreate(out, flags),
                |driver, raw| driver.cuStreamDestroy_v2(raw),
            )
        }
    }

    /// Creates an event that records the time at which it completes.
    pub fn create_timing_event(self: &Arc<Self>) -> Result<CudaEvent> {
        self.create_event_with_flags(CUevent_flags::CU_EVENT_DEFAULT as u32)
    }

    /// A thread that waits for this event sleeps instead of spinning, which frees its core for
    /// blending.
    pub fn create_event(self: &Arc<Self>) -> Result<CudaEvent> {
        self.create_event_with_flags(
            CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
                | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32,
        )
    }

    fn create_event_with_flags(self: &Arc<Self>, flags: u32) -> Result<CudaEvent> {
        // SAFETY: the create and destroy functions match.
        unsafe {
            self.create_handle(
                |driver, out| driver.cuEventCreate(out, flags),
                |driver, raw| driver.cuEventDestroy_v2(raw),
            )
        }
    }
}
