//! The kernel interface, and the distribution of a kernel's tasks over threads.

use std::{ops::Range, sync::Mutex};

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::{
    moments::ChannelMoments,
    reader::OperandReader,
    simd::Isa,
    writer::{Epilogue, OutputWriter},
};
use crate::{system::aligned_buffer::AlignedBuffer, system::thread_pool::lock_ignoring_poison};

/// The computation of one fused op, split into tasks.
///
/// The split depends only on shapes, and the tasks' moments are summed in a fixed order, so the
/// result does not depend on the number of threads.
pub trait CpuKernel: Send + Sync {
    fn task_count(&self) -> usize;

    /// Returns the scratch memory that one task needs, in f32 values.
    fn scratch_len(&self) -> usize;

    /// # Safety
    /// The kernel was created for the shapes of `inputs` and `output` and for the instruction set
    /// `simd`. `scratch` is valid for [`Self::scratch_len`] values. No other thread runs `task`.
    unsafe fn run_task<S: Simd>(
        &self,
        simd: S,
        task: usize,
        inputs: &[OperandReader],
        output: &mut OutputWriter,
        scratch: *mut f32,
    );
}

/// The arguments of one kernel launch.
pub struct LaunchContext<'a> {
    pub isa: Isa,
    pub inputs: Vec<OperandReader<'a>>,
    pub epilogue: Epilogue<'a>,
    pub needs_moments: bool,
    /// One scratch buffer for each thread.
    pub scratch: &'a [Mutex<AlignedBuffer>],
}

/// The dyn-compatible interface of a [`CpuKernel`].
pub trait DynKernel: Send + Sync {
    fn total_tasks(&self) -> usize;

    /// Returns the scratch memory of one thread in f32 values, for an output with `channels`.
    fn thread_scratch_len(&self, channels: usize) -> usize;

    /// Runs all tasks. Returns the moments of the output if `context.needs_moments` is set.
    ///
    /// # Safety
    /// The kernel was created for the shapes and the instruction set of `context`.
    unsafe fn launch(&self, context: &LaunchContext) -> Option<ChannelMoments>;
}

impl<K: CpuKernel> DynKernel for K {
    fn total_tasks(&self) -> usize {
        self.task_count()
    }

    fn thread_scratch_len(&self, channels: usize) -> usize {
        OutputWriter::scratch_len(channels) + self.scratch_len()
    }

    unsafe fn launch(&self, context: &LaunchContext) -> Option<ChannelMoments> {
        let shape = context.epilogue.output.layout.shape;
        // Up to 512 batches balance many cores, and merging that many moments is negligible.
        let batches: Vec<_> =
            balanced_chunks(self.task_count(), self.task_count().div_ceil(512), 1).collect();
        let run_batch = |tasks| {
            let thread = rayon::current_thread_index().unwrap_or(0) % context.scratch.len();
            // Scratch memory keeps no state between tasks, so a poisoned lock is harmless.
            let mut memory = lock_ignoring_poison(&context.scratch[thread]);
            let (writer_scratch, scratch) =
                memory.split_at_mut(OutputWriter::scratch_len(shape.channels));
            let moments = context
                .needs_moments
                .then(|| ChannelMoments::new(shape.channels, shape.voxel_count()));
            let mut output =
                OutputWriter { epilogue: &context.epilogue, scratch: writer_scratch, moments };
            let scratch = &mut scratch[..self.scratch_len()];
            context.isa.dispatch(TaskBatch {
                kernel: self,
                tasks,
                inputs: &context.inputs,
                output: &mut output,
                scratch,
            });
            output.moments
        };
        let moments: Vec<_> = batches.into_par_iter().with_max_len(4).map(run_batch).collect();
        moments.into_iter().flatten().reduce(ChannelMoments::merge)
    }
}

struct TaskBatch<'a, 'b, K> {
    kernel: &'a K,
    tasks: Range<usize>,
    inputs: &'a [OperandReader<'a>],
    output: &'a mut OutputWriter<'b>,
    scratch: &'a mut [f32],
}

impl<K: CpuKernel> WithSimd for TaskBatch<'_, '_, K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        for task in self.tasks {
            // SAFETY: only `launch` creates batches. Its caller guarantees the shapes, `scratch`
            // has the kernel's length, and each task belongs to exactly one batch.
            unsafe {
                self.kernel.run_task(
                    simd,
                    task,
                    self.inputs,
                    self.output,
                    self.scratch.as_mut_ptr(),
                )
            };
        }
    }
}

/// Returns the chunk size that splits `total` evenly into chunks of at most `max_size`, rounded up
/// to a multiple of `multiple`.
pub fn balanced_chunk_size(total: usize, max_size: usize, multiple: usize) -> usize {
    total.div_ceil(total.div_ceil(max_size.max(1))).next_multiple_of(multiple)
}

/// Splits `0..total` into ranges of [`balanced_chunk_size`].
pub fn balanced_chunks(
    total: usize,
    max_size: usize,
    multiple: usize,
) -> impl Iterator<Item = Range<usize>> {
    let size = balanced_chunk_size(total, max_size, multiple);
    (0..total).step_by(size).map(move |first| first..total.min(first + size))
}

/// Splits the output channels into slices of about `min_channels` or more, to add parallelism when
/// `block_count` spatial blocks are too few tasks.
pub fn split_output_channels(
    channels: usize,
    block_count: usize,
    min_channels: usize,
    isa: Isa,
) -> Vec<Range<usize>> {
    let slice_count = (16 / block_count).min(channels / min_channels).max(1);
    // An even slice count balances the load on two cores.
    let slice_count = if slice_count > 1 { slice_count & !1 } else { 1 };
    balanced_chunks(channels, channels.div_ceil(slice_count), isa.panel_width()).collect()
}
