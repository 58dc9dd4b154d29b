//! Expresses a convolution of any kind as an ordinary one whose columns are scattered on output.
//!
//! A transposed convolution of stride `s` has `s` phases along each axis. Each phase is a
//! convolution of stride 1, so the phases become extra columns that share the staged input.

use std::{array, ops::Range};

use crate::{
    backend::cuda::launch::PACK_SIZE,
    geometry::unravel_index,
    graph::{Conv, ConvGeometry, TensorShape},
};

/// Position `p` of the grid reads the input from `p × stride − pad` on. Its columns are (phase,
/// padded output channel), and are stored at `p × upscale + phase`.
#[derive(Debug)]
pub struct ConvProblem {
    /// The geometry of the original convolution.
    geometry: ConvGeometry,
    pub source_channels: Vec<usize>,
    pub output_channels: usize,
    pub groups: usize,
    pub input_size: [usize; 3],
    pub output_size: [usize; 3],
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    pub pad: [isize; 3],
    pub upscale: [usize; 3],
}

/// The destination of one column of the matrix product.
#[derive(Clone, Copy)]
pub struct Column {
    pub phase: [usize; 3],
    pub channel: usize,
}

impl ConvProblem {
    pub fn new(conv: &Conv, sources: &[TensorShape], output: TensorShape) -> ConvProblem {
        let geometry @ ConvGeometry { kernel, stride, dilation, pad, transposed } = conv.geometry;
        let mut problem = ConvProblem {
            geometry,
            source_channels: sources.iter().map(|source| source.channels).collect(),
            output_channels: output.channels,
            groups: conv.groups,
            input_size: sources[0].size,
            output_size: output.size,
            kernel,
            stride,
            dilation,
            pad: pad.map(usize::cast_signed),
            upscale: [1; 3],
        };
        if (kernel, stride, pad) == ([1; 3], [1; 3], [0; 3]) && sources[0].size == output.size {
            // The voxels are independent, so one long row wastes the least of a tile.
            problem.input_size = [1, 1, output.voxel_count()];
            problem.output_size = problem.input_size;
        } else if transposed {
            for axis in 0..3 {
                // Tap `k` reads the input at `p + ceil((pad − k × dilation) / stride)`.
                let get_offset = |tap: usize| {
                    -((tap * dilation[axis]).cast_signed() - pad[axis].cast_signed())
                        .div_euclid(stride[axis].cast_signed())
                };
                let first_offset = get_offset(kernel[axis] - 1);
                let is_evenly_spaced = dilation[axis].is_multiple_of(stride[axis]);
                problem.dilation[axis] =
                    if is_evenly_spaced { dilation[axis] / stride[axis] } else { 1 };
                problem.kernel[axis] =
                    get_offset(0).abs_diff(first_offset) / problem.dilation[axis] + 1;
                problem.pad[axis] = -first_offset;
            }
            problem = ConvProblem { stride: [1; 3], upscale: stride, ..problem };
        }
        problem
    }

    pub fn grid_size(&self) -> [usize; 3] {
        array::from_fn(|axis| self.output_size[axis].div_ceil(self.upscale[axis]))
    }

    pub fn column_count(&self) -> usize {
        self.upscale.iter().product::<usize>() * self.output_channels.next_multiple_of(PACK_SIZE)
    }

    /// Returns `None` for a column in the channel padding or past the last phase.
    pub fn get_column(&self, index: usize) -> Option<Column> {
        let channel_stride = self.output_channels.next_multiple_of(PACK_SIZE);
        let channel = index % channel_stride;
        (index < self.column_count() && channel < self.output_channels)
            .then(|| Column { phase: unravel_index(index / channel_stride, self.upscale), channel })
    }

    /// Returns the tap index of the original convolution that `phase` applies at `tap`, if any.
    pub fn find_original_tap(&self, phase: [usize; 3], tap: [usize; 3]) -> Option<usize> {
        let ConvGeometry { kernel, stride, dilation, pad, transposed } = self.geometry;
        (0..3).try_fold(0, |index, axis| {
            let mut original = tap[axis];
            if transposed {
                let input_offset = (tap[axis] * self.dilation[axis]).cast_signed() - self.pad[axis];
                let distance = (phase[axis] + pad[axis])
                    .checked_add_signed(-input_offset * stride[axis].cast_signed())?;
                original =
                    distance.is_multiple_of(dilation[axis]).then(|| distance / dilation[axis])?;
            }
            (original < kernel[axis]).then_some(index * kernel[axis] + original)
        })
    }

    /// Returns the input channels that output channel `channel` reads.
    pub fn get_group_channels(&self, channel: usize) -> Range<usize> {
        let group = channel / (self.output_channels / self.groups);
        let group_inputs = self.source_channels.iter().sum::<usize>() / self.groups;
        group * group_inputs..(group + 1) * group_inputs
    }

    /// Returns the input channels of `plane`. The sources are concatenated with their padding.
    pub fn get_plane_channels(&self, mut plane: usize) -> Range<usize> {
        let mut first_channel = 0;
        for &channels in &self.source_channels {
            if plane * PACK_SIZE < channels {
                let end = channels.min((plane + 1) * PACK_SIZE);
                return first_channel + plane * PACK_SIZE..first_channel + end;
            }
            plane -= channels.div_ceil(PACK_SIZE);
            first_channel += channels;
        }
        0..0
    }

    fn find_plane(&self, mut channel: usize) -> usize {
        let mut first_plane = 0;
        for &channels in &self.source_channels {
            if channel < channels {
                break;
            }
            channel -= channels;
            first_plane += channels.div_ceil(PACK_SIZE);
        }
        first_plane + channel / PACK_SIZE
    }

    /// Returns the input planes that each block of `block_columns` columns reads.
    pub fn iter_plane_ranges(&self, block_columns: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.column_count()).step_by(block_columns).map(move |first| {
            let channels = (first..first + block_columns)
                .filter_map(|index| self.get_column(index))
                .map(|column| self.get_group_channels(column.channel))
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                .expect("a block starts at a pack, whose first channel is not padding");
            self.find_plane(channels.start)..self.find_plane(channels.end - 1) + 1
        })
    }
}
