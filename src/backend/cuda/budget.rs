//! Computes the device memory that a network requires, and the batch sizes to try.

use bytesize::ByteSize;

use super::schedule::ExecutionPlan;
use crate::{
    backend::Precision,
    error::Error,
    graph::arena,
    tiling::{MAX_BATCH_LOGIT_BYTES, MAX_BATCH_SIZE, compute_target_batch_size},
};

const MIB: usize = 1 << 20;
/// Device memory that is left free for the kernels, the CUDA graphs and the display.
const RESERVED_FREE_BYTES: usize = 256 * MIB;
/// The part of a memory limit that is reserved for the CUDA context and the kernels, whose
/// actual size CUDA does not report.
const CONTEXT_OVERHEAD_BYTES: usize = 700 * MIB;
/// With three lanes, one batch is computing, one is queued, and the host is blending the third.
const MAX_LANE_COUNT: usize = 3;
/// The size of the download buffer's header, which has one `i32` overflow flag per window.
pub const OVERFLOW_FLAG_BYTES: usize = 256;
const _: () = assert!(MAX_BATCH_SIZE * size_of::<i32>() <= OVERFLOW_FLAG_BYTES);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchPlan {
    /// The number of windows of a batch.
    pub batch_size: usize,
    /// The number of views of each window that one pass of the network predicts.
    pub views_per_pass: usize,
    pub lane_count: usize,
}

impl BatchPlan {
    pub fn sample_count(&self) -> usize {
        self.batch_size * self.views_per_pass
    }
}

/// The device memory of a network. `arena_bytes` is per sample, and the later sizes are per window.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemoryRequirements {
    pub constant_bytes: usize,
    pub arena_bytes: usize,
    pub upload_bytes: usize,
    pub download_bytes: usize,
    /// The partial sums of the logits, which are needed if the views take several passes.
    view_sum_bytes: usize,
    pub view_count: usize,
    window_size: [usize; 3],
    max_tensor_elements: usize,
}

impl DeviceMemoryRequirements {
    pub fn new(plan: &ExecutionPlan, view_count: usize) -> DeviceMemoryRequirements {
        let input = plan.input.shape;
        let output = plan.output.shape;
        let logit_bytes = if plan.precision == Precision::F16 { 2 } else { 4 };
        DeviceMemoryRequirements {
            constant_bytes: plan.constants.len()
                + plan.iter_convolutions().map(|(_, bytes)| bytes).sum::<usize>(),
            arena_bytes: arena::arena_size(&plan.arena_ranges),
            upload_bytes: input.channels * input.voxel_count() * size_of::<f32>(),
            download_bytes: output.channels * output.voxel_count() * logit_bytes,
            view_sum_bytes: output.channels * output.voxel_count() * size_of::<f32>(),
            view_count,
            window_size: input.size,
            max_tensor_elements: plan.max_tensor_elements,
        }
    }

    /// Returns the plans in order of preference. There are none if a tensor of one window has 2³¹
    /// elements or more, since the kernels use 32-bit offsets within a sample.
    pub fn list_candidate_plans(&self, max_batch_size: usize) -> Vec<BatchPlan> {
        let target_sample_count = compute_target_batch_size(self.window_size);
        // The view count is a power of two.
        let views_per_pass = self.view_count.min(1 << target_sample_count.ilog2());
        let batch_size = (target_sample_count / views_per_pass)
            .min(MAX_BATCH_LOGIT_BYTES / self.download_bytes)
            .clamp(1, max_batch_size);
        let batch_size = if views_per_pass < self.view_count { 1 } else { batch_size };
        let first = (self.max_tensor_elements <= i32::MAX as usize).then_some(BatchPlan {
            batch_size,
            views_per_pass,
            lane_count: MAX_LANE_COUNT,
        });
        let shrink = |&plan: &BatchPlan| match plan {
            BatchPlan { batch_size: 2.., .. } => {
                Some(BatchPlan { batch_size: plan.batch_size / 2, ..plan })
            }
            BatchPlan { views_per_pass: 2.., .. } => {
                Some(BatchPlan { views_per_pass: plan.views_per_pass / 2, ..plan })
            }
            BatchPlan { lane_count: 2.., .. } => {
                Some(BatchPlan { lane_count: plan.lane_count - 1, ..plan })
            }
            _ => None,
        };
        std::iter::successors(first, shrink).collect()
    }

    pub fn count_view_sum_bytes(&self, plan: BatchPlan) -> usize {
        if plan.views_per_pass < self.view_count {
            plan.batch_size * self.view_sum_bytes
        } else {
            0
        }
    }

    /// Returns the device memory for a batch plan.
    pub fn total_bytes(&self, plan: BatchPlan) -> usize {
        self.constant_bytes
            + plan.sample_count() * self.arena_bytes
            + self.count_view_sum_bytes(plan)
            + plan.lane_count
                * (OVERFLOW_FLAG_BYTES
                    + plan.batch_size * (self.upload_bytes + self.download_bytes))
    }

    /// Reports that a single window exceeds the available memory, and estimates a size that fits.
    pub fn out_of_memory_error(&self, device: &str, available: AvailableMemory) -> Error {
        let window_bytes =
            self.total_bytes(BatchPlan { batch_size: 1, views_per_pass: 1, lane_count: 1 })
                - self.constant_bytes;
        let format_bytes = |bytes: usize| ByteSize(bytes as u64);
        let (reserved_bytes, limit_clause) =
            match available.limit_bytes.filter(|_| available.is_limited()) {
                Some(limit) => (
                    CONTEXT_OVERHEAD_BYTES,
                    format!(", of which `max_vram=` allows {}", format_bytes(limit)),
                ),
                None => (RESERVED_FREE_BYTES, String::new()),
            };
        let axis_count = self.window_size.iter().filter(|&&size| size > 1).count();
        let fraction = available.allocatable_bytes().saturating_sub(self.constant_bytes) as f64
            / window_bytes as f64;
        let suggestion = match (100.0 * fraction.powf(1.0 / axis_count as f64)) as usize {
            0 => "no window size would fit".into(),
            100.. => "another process allocated that memory first".into(),
            percent => format!("a window of {percent}% of this size along each axis would fit"),
        };
        Error::GpuMemory(format!(
            "one window requires {} on {device}, and {} is free{limit_clause}; {suggestion}; \
             allow or free more GPU memory, or pass `device=\"cpu\"`",
            format_bytes(self.constant_bytes + window_bytes + reserved_bytes),
            format_bytes(available.free_bytes),
        ))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AvailableMemory {
    /// The free device memory after the context was created.
    pub free_bytes: usize,
    /// The user's limit on the device memory of the whole process.
    pub limit_bytes: Option<usize>,
}

impl AvailableMemory {
    /// Whether `limit_bytes` is a tighter bound than `free_bytes`.
    fn is_limited(self) -> bool {
        self.limit_bytes.is_some_and(|limit| {
            limit.saturating_sub(CONTEXT_OVERHEAD_BYTES)
                <= self.free_bytes.saturating_sub(RESERVED_FREE_BYTES)
        })
    }

    pub fn allocatable_bytes(self) -> usize {
        let within_limit = self
            .limit_bytes
            .map_or(usize::MAX, |limit| limit.saturating_sub(CONTEXT_OVERHEAD_BYTES));
        self.free_bytes.saturating_sub(RESERVED_FREE_BYTES).min(within_limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        backend::cuda::{
            convolution::{TileOptions, TileSelection},
            driver::DeviceLimits,
            launch::{KernelArg, KernelLaunch, OutputBuffers, ViewPass},
            schedule::DeviceCall,
        },
        geometry::AxisOrder,
        graph::{optimize, reference_networks::build_nnunet_3d},
    };

    fn create_nnunet_plan(class_count: usize) -> ExecutionPlan {
        let mut graph = build_nnunet_3d(class_count);
        optimize::optimize_graph(&mut graph).unwrap();
        optimize::split_head(&mut graph).unwrap();
        let limits = DeviceLimits {
            multiprocessor_count: 132,
            multiprocessor_shared_bytes: 228 << 10,
            block_shared_bytes: 227 << 10,
        };
        let selection = TileSelection::Fastest;
        let options = TileOptions { precision: Precision::F16, limits, sample_count: 2, selection };
        ExecutionPlan::new(&graph, options).unwrap()
    }

    #[test]
    fn mirrored_nnunet_gets_several_lanes_within_2_gib_for_any_class_count() {
        for class_count in [14, 118] {
            let requirements = DeviceMemoryRequirements::new(&create_nnunet_plan(class_count), 8);
            let available = AvailableMemory { free_bytes: 80 << 30, limit_bytes: Some(2 << 30) };
            let plan = requirements
                .list_candidate_plans(usize::MAX)
                .into_iter()
                .find(|&plan| requirements.total_bytes(plan) <= available.allocatable_bytes());
            assert!(
                plan.unwrap().lane_count >= 2,
                "{class_count} classes: {plan:?}, {requirements:?}"
            );
        }
    }

    #[test]
    fn an_nnunet_window_moves_at_most_2400_mb() {
        let plan = create_nnunet_plan(14);
        let null = KernelArg::Null;
        let views = &[AxisOrder::IDENTITY];
        let pass = ViewPass { views, first_view_index: 0, total_view_count: 1 };
        let buffers = OutputBuffers { view_sums: null, logits: null, overflow_flags: null };
        let launches = plan.calls.iter().map(|call| match call {
            DeviceCall::Kernel(launch) => launch.clone(),
            DeviceCall::Convolution(layer) => layer.create_launch(&layer.candidates[0], 0),
        });
        let transfers = [
            KernelLaunch::pack_input(&plan.input, views, null, null),
            KernelLaunch::unpack_output(&plan.output, &pass, buffers),
        ];
        let bytes: usize = launches.chain(transfers).map(|launch| launch.profile.bytes).sum();
        assert!(bytes <= 2_400_000_000, "{bytes}");
    }

    fn create_requirements(side: usize, bytes_per_voxel: usize) -> DeviceMemoryRequirements {
        let voxels = side.pow(3);
        DeviceMemoryRequirements {
            constant_bytes: 0,
            arena_bytes: voxels * bytes_per_voxel,
            upload_bytes: 0,
            download_bytes: 1,
            view_sum_bytes: 0,
            view_count: 1,
            window_size: [side; 3],
            max_tensor_elements: 64 * voxels,
        }
    }

    #[test]
    fn batch_size_is_halved_before_lane_count_is_reduced() {
        let plans: Vec<_> = create_requirements(96, 1)
            .list_candidate_plans(usize::MAX)
            .iter()
            .map(|plan| (plan.batch_size, plan.lane_count))
            .collect();
        assert_eq!(plans, [(4, 3), (2, 3), (1, 3), (1, 2), (1, 1)]);
        assert_eq!(create_requirements(323, 1).list_candidate_plans(usize::MAX).len(), 0);
    }

    #[test]
    fn out_of_memory_error_reports_required_and_free_memory_and_a_smaller_window() {
        let message = |free_bytes, limit_bytes| {
            create_requirements(256, 512)
                .out_of_memory_error("cuda:0", AvailableMemory { free_bytes, limit_bytes })
                .to_string()
        };
        // An eighth of the memory is enough for half the size along each of three axes.
        let expected =
            "requires 8.3 GiB on cuda:0, and 1.3 GiB is free; a window of 50% of this size";
        assert!(message(1290 * MIB, None).contains(expected), "{}", message(1290 * MIB, None));
        let expected =
            "and 80.0 GiB is free, of which `max_vram=` allows 500.0 MiB; no window size would fit";
        assert!(message(80 << 30, Some(500 * MIB)).contains(expected));
    }
}
