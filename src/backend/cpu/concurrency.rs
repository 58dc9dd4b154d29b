//! Chooses how many windows run concurrently.
//!
//! The deep layers of a network have few tasks, so a single window leaves most cores of a large
//! machine idle for much of the time.

use crate::backend::profile::LayerProfile;

/// The fraction of the time during which the threads should be busy.
const TARGET_UTILIZATION: f64 = 0.85;
/// The maximum total length of all arenas except the first, in f32 values (768 MiB).
const MAX_EXTRA_ARENA_LEN: usize = 192 << 20;
/// The cost of writing one value to memory, expressed in floating-point operations.
const FLOPS_PER_STORED_VALUE: f64 = 128.0;
/// The minimum work that outweighs the overhead of passing a task to another thread.
const MIN_TASK_FLOPS: f64 = 4e6;

/// The cost of a layer, and the number of tasks that it is split into.
#[derive(Clone, Copy)]
pub struct LayerWorkload<'a> {
    pub profile: &'a LayerProfile,
    pub task_count: usize,
}

/// Returns the smallest batch size whose estimated utilization reaches [`TARGET_UTILIZATION`], or
/// else the largest that `thread_count` and [`MAX_EXTRA_ARENA_LEN`] allow.
pub fn choose_batch_size(layers: &[LayerWorkload], arena_len: usize, thread_count: usize) -> usize {
    let utilization = |batch_size: usize| {
        let mut total_cost = 0.0;
        let mut elapsed = 0.0;
        for LayerWorkload { profile, task_count } in layers {
            let output_len = profile.output_shape.channels * profile.output_shape.voxel_count();
            let cost = profile.executed_flops + FLOPS_PER_STORED_VALUE * output_len as f64;
            let parallelism = batch_size * ((cost / MIN_TASK_FLOPS) as usize).clamp(1, *task_count);
            total_cost += cost;
            elapsed += cost / parallelism.min(thread_count) as f64;
        }
        total_cost / elapsed / thread_count as f64
    };
    let max_batch_size = thread_count.min(1 + MAX_EXTRA_ARENA_LEN / arena_len);
    (1..max_batch_size)
        .find(|&size| utilization(size) >= TARGET_UTILIZATION)
        .unwrap_or(max_batch_size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::TensorShape;

    #[test]
    fn batch_size_compensates_for_few_tasks_within_the_memory_limit() {
        let profile = LayerProfile::new("", TensorShape { channels: 1, size: [1; 3] }, 1e10);
        let [wide, deep, serial] =
            [512, 8, 1].map(|task_count| LayerWorkload { profile: &profile, task_count });
        for (layers, arena_len, thread_count, expected) in [
            (&[wide, deep][..], 1000, 8, 1),
            (&[wide], 1000, 64, 1),
            // Half of the work runs on 48 of 64 threads: 1 / (1/2 + 1/2 × 64/48) = 0.857.
            (&[wide, deep], 1000, 64, 6),
            (&[wide, deep], MAX_EXTRA_ARENA_LEN / 2, 64, 3),
            (&[wide, deep], MAX_EXTRA_ARENA_LEN + 1, 64, 1),
            (&[serial], 1000, 2, 2),
        ] {
            assert_eq!(choose_batch_size(layers, arena_len, thread_count), expected);
        }
    }
}
