//! An execution plan that is bound to one GPU, with allocated memory and tuned convolutions.

use std::sync::Arc;

use rayon::prelude::*;

use super::{
    budget::{BatchPlan, DeviceMemoryRequirements, OVERFLOW_FLAG_BYTES},
    context::DeviceBuffer,
    convolution::{ConvLayer, ConvTile},
    gpu::{BoundLaunch, Gpu},
    launch::{KernelArg, KernelLaunch, OutputBuffers, ViewPass},
    schedule::{DeviceCall, ExecutionPlan},
};
use crate::{error::Result, geometry::AxisOrder};

/// The device addresses of a lane's transfer buffers.
#[derive(Clone, Copy)]
pub struct BatchAddresses {
    /// The windows of a batch.
    pub upload: u64,
    /// The overflow flags, followed by the logits.
    pub download: u64,
}

pub struct Program {
    pub gpu: Arc<Gpu>,
    pub plan: Arc<ExecutionPlan>,
    pub batch_plan: BatchPlan,
    /// One launch for each call of the plan.
    launches: Vec<KernelLaunch>,
    constants: DeviceBuffer,
    arena: DeviceBuffer,
    view_sums: DeviceBuffer,
}

impl Program {
    /// `batch_plan` must come from `requirements`, which must be those of `plan`.
    pub fn new(
        gpu: &Arc<Gpu>,
        plan: &Arc<ExecutionPlan>,
        requirements: &DeviceMemoryRequirements,
        batch_plan: BatchPlan,
    ) -> Result<Program> {
        let allocate = |bytes| gpu.context.allocate_device(bytes);
        let mut program = Program {
            constants: allocate(requirements.constant_bytes)?,
            arena: allocate(batch_plan.sample_count() * requirements.arena_bytes)?,
            view_sums: allocate(requirements.count_view_sum_bytes(batch_plan))?,
            launches: vec![],
            gpu: gpu.clone(),
            plan: plan.clone(),
            batch_plan,
        };
        let mut constants = vec![0; requirements.constant_bytes];
        let mut remaining = &mut constants[..];
        let mut take_bytes = |count: usize| {
            let offset = requirements.constant_bytes - remaining.len();
            let bytes =
                remaining.split_off_mut(..count).expect("the requirements include all constants");
            (*program.constants + offset as u64, bytes)
        };
        take_bytes(plan.constants.len()).1.copy_from_slice(&plan.constants);
        let mut convolutions = vec![];
        let mut conv_launches = vec![];
        for (layer, byte_count) in plan.iter_convolutions() {
            let (address, bytes) = take_bytes(byte_count);
            let tile = program.select_tile(layer, address)?;
            conv_launches.push(layer.create_launch(&tile, address));
            convolutions.push((layer, tile, bytes));
        }
        convolutions
            .into_par_iter()
            .try_for_each(|(layer, tile, bytes)| layer.write_constants(&tile, bytes))?;
        if !constants.is_empty() {
            // SAFETY: the device buffer was allocated with `constants.len()` bytes.
            unsafe { gpu.upload(*program.constants, &constants) }?;
        }
        let mut conv_launches = conv_launches.into_iter();
        program.launches = (plan.calls.iter())
            .filter_map(|call| match call {
                DeviceCall::Kernel(launch) => Some(launch.clone()),
                DeviceCall::Convolution(_) => conv_launches.next(),
            })
            .collect();
        Ok(program)
    }

    /// Returns the fastest candidate, which is cached on disk. `address` is the device memory that
    /// is reserved for the layer's constants.
    fn select_tile(&self, layer: &ConvLayer, address: u64) -> Result<ConvTile> {
        if let [tile] = layer.candidates[..] {
            return Ok(tile);
        }
        let time_candidates = || {
            let launches: Vec<_> =
                layer.candidates.iter().map(|tile| layer.create_launch(tile, address)).collect();
            self.gpu.load_kernels(
                launches.iter().map(|launch| &launch.kernel[..]),
                self.plan.precision,
            )?;
            let mut min_seconds = f64::INFINITY;
            let mut fastest_index = 0;
            for (index, (tile, launch)) in layer.candidates.iter().zip(&launches).enumerate() {
                // SAFETY: the reserved memory fits the constants of every candidate, and the arena is
                // sized for the samples. The weights and tensors are uninitialized, but only the
                // tables determine addresses.
                let seconds = unsafe {
                    self.gpu.upload(address, &layer.encode_tables(tile))?;
                    self.gpu.measure_seconds(&self.bind(launch, self.batch_plan.sample_count()))
                }?;
                if seconds < min_seconds {
                    (min_seconds, fastest_index) = (seconds, index);
                }
            }
            Ok(vec![fastest_index as u8])
        };
        let choice = self.gpu.cache.get_or_compute(&layer.get_cache_key(), time_candidates)?;
        Ok(layer.candidates[usize::from(choice[0])])
    }

    /// Resolves the addresses of `launch`, for a grid of `sample_count` samples.
    pub fn bind(&self, launch: &KernelLaunch, sample_count: usize) -> BoundLaunch {
        let resolve_arg = |arg: &KernelArg| match *arg {
            KernelArg::Null => 0,
            KernelArg::Bits(bits) => bits,
            KernelArg::Buffer { index, byte_offset } => {
                let start = self.batch_plan.sample_count() * self.plan.arena_ranges[index].start;
                *self.arena + (start + byte_offset) as u64
            }
            KernelArg::Constant(offset) => *self.constants + offset as u64,
        };
        BoundLaunch {
            kernel: launch.kernel.clone(),
            precision: self.plan.precision,
            grid: [launch.grid[0], sample_count, launch.grid[1]].map(|size| size as u32),
            block: launch.block.map(|size| size as u32),
            shared_bytes: launch.shared_bytes as u32,
            args: launch.args.iter().map(resolve_arg).collect(),
            profile: launch.profile.clone(),
        }
    }

    /// Returns the launches that predict every view of `window_count` windows, and average the
    /// views. `views` must not outnumber those that the batch plan was made for.
    pub fn list_launches(
        &self,
        views: &[AxisOrder],
        window_count: usize,
        BatchAddresses { upload, download }: BatchAddresses,
    ) -> Vec<BoundLaunch> {
        let ExecutionPlan { input, output, .. } = &*self.plan;
        let [windows, overflow_flags, logits, view_sums] =
            [upload, download, download + OVERFLOW_FLAG_BYTES as u64, *self.view_sums]
                .map(KernelArg::Bits);
        let views_per_pass = self.batch_plan.views_per_pass;
        let mut launches = vec![];
        for (pass_index, pass_views) in views.chunks(views_per_pass).enumerate() {
            let pack = KernelLaunch::pack_input(input, pass_views, windows, overflow_flags);
            let sample_count = window_count * pass_views.len();
            launches.extend(
                [&pack]
                    .into_iter()
                    .chain(&self.launches)
                    .map(|launch| self.bind(launch, sample_count)),
            );
            let pass = ViewPass {
                views: pass_views,
                first_view_index: pass_index * views_per_pass,
                total_view_count: views.len(),
            };
            let buffers = OutputBuffers { view_sums, logits, overflow_flags };
            launches.push(
                self.bind(&KernelLaunch::unpack_output(output, &pass, buffers), window_count),
            );
        }
        launches
    }
}
