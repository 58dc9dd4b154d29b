//! A graph compiled for one window size and one instruction set.
//!
//! Any number of windows can run through a program concurrently, each in its own arena.

use std::{ops::Range, sync::Mutex, time::Instant};

use ndarray::{
    ArrayView3, ArrayView4, ArrayViewMut4, Ix4, ShapeBuilder, StrideShape, Zip,
    parallel::prelude::*,
};

use super::{
    attention::AttentionKernel,
    direct::DirectConv,
    kernel::{DynKernel, LaunchContext},
    memory::{TensorLayout, TensorPtr, release_freed_heap},
    moments::ChannelMoments,
    reader::OperandReader,
    rowwise::{RowwiseKernel, RowwiseOp},
    simd::Isa,
    winograd::{WinogradConv, tile::WinogradTile},
    writer::Epilogue,
};
use crate::{
    backend::{check_window_shape, profile::LayerProfile},
    error::{Result, join_display},
    graph::{
        Conv, Graph, Op, TensorShape, arena,
        fusion::{self, EpilogueOp, FusedOp, Operand},
    },
    system::aligned_buffer::AlignedBuffer,
    system::thread_pool::{check_cancelled, lock_ignoring_poison},
};

const RANGE_MATCHES_LAYOUT: &str = "each arena range has the length of its tensor layout";

/// Selects the Winograd tile for a convolution and its input and output shapes. `None` selects
/// direct convolution.
pub type SelectTileFn<'a> =
    dyn Fn(&Conv, TensorShape, TensorShape) -> Option<WinogradTile> + Sync + 'a;

pub struct CpuProgram {
    pub isa: Isa,
    ops: Vec<FusedOp>,
    /// The kernel of each op except the first, which is the input.
    kernels: Vec<Box<dyn DynKernel>>,
    /// The profile of each kernel, without timings.
    pub layer_profiles: Vec<LayerProfile>,
    layouts: Vec<TensorLayout>,
    arena_ranges: Vec<Range<usize>>,
    /// One scratch buffer for each thread.
    scratch: Vec<Mutex<AlignedBuffer>>,
}

/// The memory for the feature maps of one window.
pub struct Arena {
    values: AlignedBuffer,
    /// The value of each channel if the loaded window is constant, such as clipped air or padding.
    constant_values: Option<Vec<f32>>,
    /// Whether `values` contains the logits of the loaded window.
    has_logits: bool,
    /// The minimum measured time of each kernel. It is empty until the first run, and until then
    /// the arena's pages are mapped but not resident.
    pub min_seconds: Vec<f64>,
    #[cfg(test)]
    pub run_count: usize,
}

impl CpuProgram {
    pub fn new(graph: Graph, isa: Isa, select_tile: &SelectTileFn) -> Result<CpuProgram> {
        let mut ops = fusion::fuse_graph(&graph);
        // Without the graph's references, each layer's weights are freed once they are packed.
        drop(graph);
        // No kernel writes the input or reads the output, so their channels need no padding.
        let layout = |(index, FusedOp { shape, .. }): (usize, &FusedOp)| {
            let is_input_or_output = index == 0 || index == ops.len() - 1;
            TensorLayout::new(
                *shape,
                if is_input_or_output { shape.channels } else { isa.pad_to_lanes(shape.channels) },
            )
        };
        let layouts: Vec<_> = ops.iter().enumerate().map(layout).collect();
        let arena_ranges = arena::allocate_outputs(
            &ops,
            &layouts.iter().map(TensorLayout::len).collect::<Vec<_>>(),
        );

        let compile = |op: &mut FusedOp| {
            let parts = op.inputs[0].iter().map(|part| layouts[part.producer].shape.channels);
            let input =
                TensorShape { channels: parts.sum(), ..layouts[op.inputs[0][0].producer].shape };
            let weight_count = match &op.kernel {
                Some(Op::Conv(conv)) => conv.weight.elem_count(),
                _ => 0,
            };
            let value_count =
                op.dependencies().map(|producer| layouts[producer].len()).sum::<usize>()
                    + op.shape.channels * op.shape.voxel_count()
                    + weight_count;
            let bytes = value_count * size_of::<f32>();
            create_kernel(input, op, isa, select_tile)
                .map(|(kernel, profile)| (kernel, LayerProfile { bytes, ..profile }))
        };
        // Compile eight ops at a time, because each one makes a temporary copy of its weights.
        let chunks = ops[1..].chunks_mut(8);
        let compiled =
            chunks.flat_map(|chunk| chunk.par_iter_mut().map(compile).collect::<Vec<_>>());
        let (kernels, layer_profiles): (Vec<_>, Vec<_>) = compiled.collect::<Result<_>>()?;
        release_freed_heap();
        let lens = kernels
            .iter()
            .zip(&layer_profiles)
            .map(|(kernel, profile)| kernel.thread_scratch_len(profile.output_shape.channels));
        let scratch_len = lens.max().unwrap_or(0);
        let scratch = (0..rayon::current_num_threads())
            .map(|_| AlignedBuffer::zeroed(scratch_len).map(Mutex::new));
        let scratch = scratch.collect::<Result<_>>()?;
        Ok(CpuProgram { isa, ops, kernels, layer_profiles, layouts, arena_ranges, scratch })
    }

    /// Returns the task count of each kernel.
    pub fn task_counts(&self) -> impl Iterator<Item = usize> {
        self.kernels.iter().map(|kernel| kernel.total_tasks())
    }

    /// Returns the length of an arena, in f32 values.
    pub fn arena_len(&self) -> usize {
        arena::arena_size(&self.arena_ranges)
    }

    /// Returns the length of each thread's scratch buffer, in f32 values.
    pub fn scratch_lens(&self) -> impl Iterator<Item = usize> {
        self.scratch.iter().map(|buffer| lock_ignoring_poison(buffer).len())
    }

    pub fn create_arena(&self) -> Result<Arena> {
        let values = AlignedBuffer::zeroed(self.arena_len())?;
        Ok(Arena {
            values,
            constant_values: None,
            has_logits: false,
            min_seconds: vec![],
            #[cfg(test)]
            run_count: 0,
        })
    }

    /// Copies `window` into `arena`. If it is constant and equals the arena's previous window, the
    /// arena keeps its logits instead.
    pub fn load_window(&self, arena: &mut Arena, window: ArrayView4<f32>) -> Result<()> {
        check_window_shape(&window, self.layouts[0].shape)?;
        // Constant windows tend to be consecutive, and all flips of one are identical.
        let constant_values = find_constant_values(&window);
        if arena.has_logits && constant_values.is_some() && constant_values == arena.constant_values
        {
            return Ok(());
        }
        arena.constant_values = constant_values;
        arena.has_logits = false;
        let input = &mut arena.values[self.arena_ranges[0].clone()];
        let mut input = ArrayViewMut4::from_shape(array_shape(&self.layouts[0]), input)
            .expect(RANGE_MATCHES_LAYOUT);
        for (to, from) in input.outer_iter_mut().zip(window.outer_iter()) {
            Zip::from(to).and(from).par_for_each(|to, from| *to = *from);
        }
        Ok(())
    }

    /// Computes the logits of the window that is loaded in `arena`.
    pub fn run_window(&self, arena: &mut Arena) -> Result<()> {
        if arena.has_logits {
            return Ok(());
        }
        #[cfg(test)]
        {
            arena.run_count += 1;
        }
        assert_eq!(arena.values.len(), self.arena_len(), "the arena belongs to another program");
        let values = arena.values.as_mut_ptr();
        let bind_tensor = |(&layout, range): (&TensorLayout, &Range<usize>)| TensorPtr {
            data: values.wrapping_add(range.start),
            layout,
        };
        let tensors: Vec<TensorPtr> =
            self.layouts.iter().zip(&self.arena_ranges).map(bind_tensor).collect();
        let mut moments = vec![ChannelMoments::default()];
        arena.min_seconds.resize(self.kernels.len(), f64::INFINITY);
        let kernels = self.kernels.iter().zip(&mut arena.min_seconds);
        for ((op, (kernel, min_seconds)), &output) in
            self.ops[1..].iter().zip(kernels).zip(&tensors[1..])
        {
            check_cancelled()?;
            let start = Instant::now();
            let bind = |operand: &Operand| OperandReader::new(operand, &tensors, &moments);
            let context = LaunchContext {
                isa: self.isa,
                inputs: op.inputs.iter().map(bind).collect(),
                epilogue: Epilogue::new(&op.epilogue, output, bind),
                needs_moments: op.needs_moments,
                scratch: &self.scratch,
            };
            // SAFETY: `new` created this kernel for this op's shapes and this instruction set, and
            // allocated an output range that overlaps none of the op's inputs.
            moments.push(unsafe { kernel.launch(&context) }.unwrap_or_default());
            *min_seconds = min_seconds.min(start.elapsed().as_secs_f64());
        }
        arena.has_logits = true;
        Ok(())
    }

    pub fn logits<'a>(&self, arena: &'a Arena) -> ArrayView4<'a, f32> {
        let last = self.ops.len() - 1;
        let output = &arena.values[self.arena_ranges[last].clone()];
        ArrayView4::from_shape(array_shape(&self.layouts[last]), output)
            .expect(RANGE_MATCHES_LAYOUT)
    }
}

/// Moves the main operation out of `op` and compiles it. A convolution's bias becomes the first op
/// of the epilogue.
fn create_kernel(
    input: TensorShape,
    op: &mut FusedOp,
    isa: Isa,
    select_tile: &SelectTileFn,
) -> Result<(Box<dyn DynKernel>, LayerProfile)> {
    let output = op.shape;
    let is_untransformed = matches!(&op.inputs[0][..], [part] if part.is_untransformed());
    let create_profile = |name| LayerProfile::new(name, output, 0.0);
    let (rowwise_op, name) = match op.kernel.take() {
        Some(Op::Conv(conv)) => {
            op.epilogue.splice(..0, conv.bias_as_affine().map(EpilogueOp::Pointwise));
            let mut profile = LayerProfile::for_conv(&conv.geometry, conv.groups, input, output);
            let Some(tile) = select_tile(&conv, input, output) else {
                return Ok((
                    Box::new(DirectConv::for_conv(&conv, input, is_untransformed, output, isa)?),
                    profile,
                ));
            };
            let kernel = WinogradConv::new(&conv, tile, input, output, isa)?;
            profile.name += &format!(", tiles of {}", join_display(tile.output_size(), "×"));
            profile.executed_flops = kernel.flops();
            return Ok((Box::new(kernel), profile));
        }
        Some(Op::MaxPool(geometry)) => {
            return Ok((
                Box::new(DirectConv::for_max_pool(&geometry, output, isa)),
                create_profile("max pooling"),
            ));
        }
        Some(Op::Attention(attention)) => {
            let profile =
                LayerProfile::new("attention", output, attention.count_flops(input, output));
            return Ok((Box::new(AttentionKernel::new(attention, input, output, isa)), profile));
        }
        Some(Op::Resample(taps)) => (RowwiseOp::Resample(taps), "resampling"),
        Some(Op::Channel(channel_op)) => (RowwiseOp::Channel(channel_op), "softmax or layer norm"),
        Some(Op::GlobalPool(pool)) => (RowwiseOp::GlobalPool(pool), "global pooling"),
        Some(Op::AddConstant(values)) => {
            (RowwiseOp::AddConstant(values.flatten_all()?.to_vec1()?), "add constant")
        }
        None => (RowwiseOp::Copy, "pointwise"),
        Some(fused) => unreachable!("{fused:?} is always fused into another op"),
    };
    Ok((Box::new(RowwiseKernel::new(rowwise_op, input, output, isa)), create_profile(name)))
}

/// Converts `layout` to an ndarray shape with the axes (channels, depth, height, width).
fn array_shape(layout: &TensorLayout) -> StrideShape<Ix4> {
    let [d, h, w] = layout.shape.size;
    let [plane_stride, row_stride, voxel_stride] = layout.strides;
    [layout.shape.channels, d, h, w].strides([1, plane_stride, row_stride, voxel_stride])
}

/// Returns the value of each channel if all channels of `window` are constant.
fn find_constant_values(window: &ArrayView4<f32>) -> Option<Vec<f32>> {
    let find_constant = |channel: ArrayView3<f32>| {
        let first = *channel.first()?;
        channel
            .outer_iter()
            .into_par_iter()
            .all(|plane| plane.iter().all(|&value| value == first))
            .then_some(first)
    };
    window.outer_iter().map(find_constant).collect()
}
