//! Uploads, runs and downloads one batch at a time.
//!
//! Each lane has its own copy stream, so its transfers overlap with other lanes' work on the
//! device's single compute stream. All launches of a batch are one CUDA graph.

use std::sync::Arc;

use rayon::prelude::*;

use super::{
    budget::{AvailableMemory, BatchPlan, DeviceMemoryRequirements, OVERFLOW_FLAG_BYTES},
    context::{CudaEvent, CudaGraph, CudaStream, DeviceBuffer, PinnedBuffer},
    gpu::Gpu,
    profiling,
    program::{BatchAddresses, Program},
    schedule::ExecutionPlan,
};
use crate::{
    backend::{Precision, Profile, pipeline::Lane},
    error::{Error, Result},
    geometry::AxisOrder,
    tiling::Logits,
};

/// A pinned host buffer and a device buffer of the same size.
struct TransferBuffer {
    host: PinnedBuffer,
    device: DeviceBuffer,
}

/// A lane keeps the graphs of this many combinations of views and window count.
const MAX_CACHED_GRAPHS: usize = 8;

struct BatchGraph {
    views: Vec<AxisOrder>,
    window_count: usize,
    graph: CudaGraph,
}

pub struct CudaLane {
    /// In order of creation.
    graphs: Vec<BatchGraph>,
    program: Arc<Program>,
    requirements: DeviceMemoryRequirements,
    upload: TransferBuffer,
    download: TransferBuffer,
    stream: CudaStream,
    event: CudaEvent,
}

pub struct LaneAllocation {
    pub lanes: Vec<CudaLane>,
    /// The device memory of the lanes and their shared program.
    pub device_bytes: usize,
}

/// Allocates lanes for the first batch plan that fits in the free memory and in `limit_bytes`.
pub fn allocate_lanes(
    gpu: &Arc<Gpu>,
    plan: &Arc<ExecutionPlan>,
    view_count: usize,
    max_batch_size: usize,
    limit_bytes: Option<usize>,
) -> Result<LaneAllocation> {
    let requirements = DeviceMemoryRequirements::new(plan, view_count);
    let query_available = || {
        gpu.context.query_free_bytes().map(|free_bytes| AvailableMemory { free_bytes, limit_bytes })
    };
    // This error is returned only if there is no candidate plan.
    let mut error = Error::GpuMemory(
        "a feature map of this window exceeds the GPU's limit of 2³¹ elements; \
         use a smaller `window=`, or pass `device=\"cpu\"`"
            .into(),
    );
    for batch_plan in requirements.list_candidate_plans(max_batch_size) {
        let device_bytes = requirements.total_bytes(batch_plan);
        if device_bytes <= query_available()?.allocatable_bytes() {
            let program = Program::new(gpu, plan, &requirements, batch_plan);
            match program.and_then(|program| CudaLane::create_all(program, requirements)) {
                // Another process has allocated the memory since the query.
                Err(Error::GpuMemory(_)) => {}
                lanes => return Ok(LaneAllocation { lanes: lanes?, device_bytes }),
            }
        }
        error = requirements.out_of_memory_error(&gpu.to_string(), query_available()?);
    }
    Err(error)
}

impl CudaLane {
    fn create_all(
        program: Program,
        requirements: DeviceMemoryRequirements,
    ) -> Result<Vec<CudaLane>> {
        let BatchPlan { batch_size, lane_count, .. } = program.batch_plan;
        let program = Arc::new(program);
        let context = &program.gpu.context;
        let allocate = |bytes| {
            Ok::<_, Error>(TransferBuffer {
                host: context.allocate_pinned(bytes)?,
                device: context.allocate_device(bytes)?,
            })
        };
        let create_lane = |_| {
            Ok(CudaLane {
                graphs: vec![],
                program: program.clone(),
                requirements,
                upload: allocate(batch_size * requirements.upload_bytes)?,
                download: allocate(OVERFLOW_FLAG_BYTES + batch_size * requirements.download_bytes)?,
                stream: context.create_stream()?,
                event: context.create_event()?,
            })
        };
        (0..lane_count).into_par_iter().map(create_lane).collect()
    }

    fn addresses(&self) -> BatchAddresses {
        BatchAddresses { upload: *self.upload.device, download: *self.download.device }
    }

    /// Returns the index in `graphs` of the graph for a batch.
    fn get_or_create_graph(&mut self, views: &[AxisOrder], window_count: usize) -> Result<usize> {
        let is_match =
            |cached: &BatchGraph| cached.views == views && cached.window_count == window_count;
        if let Some(index) = self.graphs.iter().position(is_match) {
            return Ok(index);
        }
        assert!(
            views.len() <= self.requirements.view_count,
            "the lane was planned for fewer views"
        );
        if self.graphs.len() == MAX_CACHED_GRAPHS {
            self.graphs.remove(0);
        }
        let launches = self.program.list_launches(views, window_count, self.addresses());
        let graph = self.program.gpu.create_graph(&launches)?;
        self.graphs.push(BatchGraph { views: views.into(), window_count, graph });
        Ok(self.graphs.len() - 1)
    }

    fn enqueue_batch(&mut self, views: &[AxisOrder], window_count: usize) -> Result<()> {
        let graph_index = self.get_or_create_graph(views, window_count)?;
        let gpu = &self.program.gpu;
        let stream = *self.stream;
        let event = *self.event;
        let addresses = self.addresses();
        let driver = gpu.context.enter()?;
        let windows = &self.upload.host.bytes()[..window_count * self.requirements.upload_bytes];
        let logits = &mut self.download.host.bytes_mut()
            [..OVERFLOW_FLAG_BYTES + window_count * self.requirements.download_bytes];
        // SAFETY: each host buffer and its device buffer are sized for a batch. The pipeline waits
        // for the batch before it accesses them again, and dropping a buffer also waits. A wait
        // refers to the event's most recent record at the time of the call, so one event is enough.
        unsafe {
            let order_after = |later, earlier| {
                driver.cuEventRecord(event, earlier)?;
                driver.cuStreamWaitEvent(later, event, 0)
            };
            driver.cuMemcpyHtoDAsync_v2(
                addresses.upload,
                windows.as_ptr().cast(),
                windows.len(),
                stream,
            )?;
            let compute_stream = gpu.lock_stream();
            order_after(**compute_stream, stream)?;
            driver.cuGraphLaunch(*self.graphs[graph_index].graph, **compute_stream)?;
            order_after(stream, **compute_stream)?;
            drop(compute_stream);
            driver.cuMemcpyDtoHAsync_v2(
                logits.as_mut_ptr().cast(),
                addresses.download,
                logits.len(),
                stream,
            )?;
            driver.cuEventRecord(event, stream)
        }
    }
}

impl Lane for CudaLane {
    fn batch_size(&self) -> usize {
        self.program.batch_plan.batch_size
    }

    fn window_mut(&mut self, index: usize) -> &mut [f32] {
        let bytes = self.requirements.upload_bytes;
        bytemuck::cast_slice_mut(&mut self.upload.host.bytes_mut()[index * bytes..][..bytes])
    }

    fn submit_batch(&mut self, views: &[AxisOrder], window_count: usize) -> Result<()> {
        // No copy may still be in flight after an error.
        self.enqueue_batch(views, window_count)
            .inspect_err(|_| _ = self.program.gpu.context.synchronize())
    }

    fn wait_for_batch(&mut self) -> Result<()> {
        // SAFETY: the event belongs to the context.
        unsafe { self.program.gpu.context.enter()?.cuEventSynchronize(*self.event) }
    }

    fn profile_batch(&mut self) -> Result<Profile> {
        // SAFETY: both transfer buffers are sized for a batch, and the pipeline has waited for it.
        unsafe { profiling::profile_program(&self.program, self.addresses()) }
    }

    fn logits(&self, index: usize, size: [usize; 3]) -> Option<Logits<'_>> {
        let (flags, logit_bytes) = self.download.host.bytes().split_at(OVERFLOW_FLAG_BYTES);
        let bytes = &logit_bytes[index * self.requirements.download_bytes..]
            [..self.requirements.download_bytes];
        (bytemuck::cast_slice::<u8, i32>(flags)[index] == 0).then(|| {
            match self.program.plan.precision {
                Precision::F16 => {
                    Logits::F16(Logits::channels_last(bytemuck::cast_slice(bytes), size))
                }
                _ => Logits::F32(Logits::channels_last(bytemuck::cast_slice(bytes), size)),
            }
        })
    }
}
