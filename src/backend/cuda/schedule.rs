//! Lowers a graph to a sequence of kernel launches that is independent of the batch size.
//!
//! A convolution concatenates, normalizes and activates its input while reading it, and applies the
//! start of its epilogue and accumulates its moments while writing. Other kernels read a
//! materialized operand. The rest of an epilogue runs in place, in as few passes as possible.

use std::ops::Range;

use super::{
    convolution::{ConvLayer, ConvOperands, MAX_SOURCES, TileOptions},
    launch::{
        ActivationArg, AttentionArgs, AttentionTensors, BUFFER_ALIGNMENT, BinaryArg, DeviceMoments,
        DeviceOperand, DeviceTensor, Epilogue, KernelArg, KernelLaunch, PACK_SIZE, TokenTables,
    },
};
use crate::{
    backend::Precision,
    error::Result,
    geometry::Tap,
    graph::{
        Attention, Conv, Graph, Op, Pointwise, TensorShape, TokenGroups, UnaryOp, arena,
        fusion::{self, ChannelAffine, EpilogueOp, FusedOp, Operand, OperandPart},
    },
};

pub enum DeviceCall {
    Kernel(KernelLaunch),
    /// A convolution, whose launch depends on the tile that is fastest on the device.
    Convolution(Box<ConvLayer>),
}

pub struct ExecutionPlan {
    pub precision: Precision,
    pub calls: Vec<DeviceCall>,
    pub input: DeviceTensor,
    pub output: DeviceTensor,
    /// The start of the constant buffer. The constants of each convolution follow it.
    pub constants: Vec<u8>,
    /// The byte range of each buffer in the arena for one sample. Offsets and sizes are multiplied
    /// by the number of samples.
    pub arena_ranges: Vec<Range<usize>>,
    /// The element count of the largest tensor of one sample, including channel padding.
    pub max_tensor_elements: usize,
}

impl ExecutionPlan {
    pub fn new(graph: &Graph, tile_options: TileOptions) -> Result<ExecutionPlan> {
        let fused_ops = fusion::fuse_graph(graph);
        let mut builder = ExecutionPlanBuilder {
            tile_options,
            calls: vec![],
            constants: vec![],
            buffer_sizes: vec![],
            max_tensor_elements: 0,
            op_outputs: vec![],
            op_moments: vec![],
            operands: vec![],
        };
        builder.allocate_moments(&fused_ops);
        let input = builder.allocate_tensor(fused_ops[0].shape);
        builder.op_outputs.push(input);
        for fused_op in &fused_ops[1..] {
            builder.add_fused_op(fused_op)?;
        }
        let output = builder.op_outputs[fused_ops.len() - 1];

        let ExecutionPlanBuilder {
            calls, mut constants, buffer_sizes, max_tensor_elements, ..
        } = builder;
        constants.resize(constants.len().next_multiple_of(BUFFER_ALIGNMENT), 0);
        // `PackInput` runs before the calls, and `UnpackOutput` after them.
        let mut uses = vec![vec![input.data]];
        uses.extend(calls.iter().map(|call| match call {
            DeviceCall::Kernel(launch) => launch.args.clone(),
            DeviceCall::Convolution(layer) => layer.list_buffer_args(),
        }));
        uses.push(vec![output.data]);
        let buffer = |arg| match arg {
            KernelArg::Buffer { index, .. } => Some(index),
            _ => None,
        };
        let arena_ranges = arena::allocate_buffers(
            uses.into_iter().map(|args| args.into_iter().filter_map(buffer)),
            &buffer_sizes,
        );
        let precision = tile_options.precision;
        Ok(ExecutionPlan {
            precision,
            calls,
            input,
            output,
            constants,
            arena_ranges,
            max_tensor_elements,
        })
    }

    /// Returns each convolution, and the size that is reserved for its constants.
    pub fn iter_convolutions(&self) -> impl Iterator<Item = (&ConvLayer, usize)> {
        self.calls.iter().filter_map(|call| match call {
            DeviceCall::Convolution(layer) => {
                Some((&**layer, layer.max_constant_bytes().next_multiple_of(BUFFER_ALIGNMENT)))
            }
            DeviceCall::Kernel(_) => None,
        })
    }
}

/// Moves the leading affine and leaky ReLU operations of `ops` into `part`, as far as it can
/// express them.
fn take_transform(mut part: OperandPart, ops: &mut &[EpilogueOp]) -> OperandPart {
    while let [EpilogueOp::Pointwise(function), rest @ ..] = ops
        && part.slope.is_none()
    {
        match (function, &mut part.affine) {
            (Pointwise::LeakyRelu(slope), _) => part.slope = Some(slope.clone()),
            (Pointwise::Affine { scale, shift }, affine @ None) if part.gate.is_none() => {
                *affine = Some(ChannelAffine { scale: scale.clone(), shift: shift.clone() })
            }
            _ => break,
        }
        *ops = rest;
    }
    part
}

struct ExecutionPlanBuilder {
    tile_options: TileOptions,
    calls: Vec<DeviceCall>,
    constants: Vec<u8>,
    /// The size in bytes of each buffer, for one sample.
    buffer_sizes: Vec<usize>,
    max_tensor_elements: usize,
    /// The output tensor of each fused op that has been added.
    op_outputs: Vec<DeviceTensor>,
    /// The moments of each fused op's output, if a consumer needs them.
    op_moments: Vec<Option<DeviceMoments>>,
    /// The parts that have been lowered, whose tables later consumers share.
    operands: Vec<(OperandPart, DeviceOperand)>,
}

impl ExecutionPlanBuilder {
    fn element_bytes(&self) -> usize {
        self.tile_options.precision.element_bytes()
    }

    fn allocate_buffer(&mut self, bytes: usize) -> KernelArg {
        self.buffer_sizes.push(bytes.next_multiple_of(BUFFER_ALIGNMENT));
        KernelArg::Buffer { index: self.buffer_sizes.len() - 1, byte_offset: 0 }
    }

    fn allocate_tensor(&mut self, shape: TensorShape) -> DeviceTensor {
        let channel_stride = shape.channels.next_multiple_of(PACK_SIZE);
        let element_count = shape.voxel_count() * channel_stride;
        self.max_tensor_elements = self.max_tensor_elements.max(element_count);
        let byte_count = element_count * self.element_bytes();
        DeviceTensor { data: self.allocate_buffer(byte_count), channel_stride, shape, byte_count }
    }

    /// Allocates all moments in one buffer, so that a single launch clears them.
    fn allocate_moments(&mut self, fused_ops: &[FusedOp]) {
        let count_values =
            |op: &FusedOp| if op.needs_moments { DeviceMoments::count_values(op.shape) } else { 0 };
        let sample_stride = fused_ops.iter().map(count_values).sum();
        let index = self.buffer_sizes.len();
        self.allocate_buffer(sample_stride * size_of::<f64>());
        let mut byte_offset = 0;
        for op in fused_ops {
            self.op_moments.push(op.needs_moments.then(|| DeviceMoments {
                data: KernelArg::Buffer { index, byte_offset },
                sample_stride,
                channel_stride: op.shape.channels.next_multiple_of(PACK_SIZE),
            }));
            byte_offset += count_values(op) * size_of::<f64>();
        }
        if let Some(&first) = self.op_moments.iter().flatten().next() {
            self.add_launch(KernelLaunch::clear_moments(first));
        }
    }

    fn get_moments(&self, producer: usize) -> DeviceMoments {
        self.op_moments[producer].expect("fusion marks every producer whose moments are read")
    }

    fn add_constant<T: bytemuck::Pod>(&mut self, values: &[T]) -> KernelArg {
        let start = self.constants.len().next_multiple_of(BUFFER_ALIGNMENT);
        self.constants.resize(start, 0);
        self.constants.extend_from_slice(bytemuck::cast_slice(values));
        KernelArg::Constant(start)
    }

    /// Adds rows of per-channel values, each followed by zeros for the channel padding.
    fn add_channel_table(&mut self, rows: &[&[f32]]) -> KernelArg {
        let pad_row = |row: &&[f32]| {
            [row, &[0.0; PACK_SIZE][..row.len().next_multiple_of(PACK_SIZE) - row.len()]].concat()
        };
        self.add_constant(&rows.iter().flat_map(pad_row).collect::<Vec<_>>())
    }

    fn add_launch(&mut self, launch: KernelLaunch) {
        self.calls.push(DeviceCall::Kernel(launch));
    }

    fn add_fused_op(&mut self, fused_op: &FusedOp) -> Result<()> {
        let output = self.allocate_tensor(fused_op.shape);
        let output_part = OperandPart { producer: self.op_outputs.len(), ..OperandPart::default() };
        self.op_outputs.push(output);
        let mut moments = self.op_moments[output_part.producer];
        let ops = &mut &fused_op.epilogue[..];
        let operand = &fused_op.inputs[0];
        match &fused_op.kernel {
            None => match &operand[..] {
                [part] => self.add_pass(&output, part.clone(), ops),
                parts => self.add_concat(&output, parts),
            },
            Some(Op::Conv(conv)) => {
                let mut operands =
                    self.lower_conv_operands(conv, operand, output_part.clone(), ops);
                operands.moments = moments.take_if(|_| ops.is_empty());
                let layer = ConvLayer::new(conv, operands, &self.tile_options);
                self.calls.push(DeviceCall::Convolution(Box::new(layer)));
            }
            Some(Op::MaxPool(geometry)) => {
                let input = self.materialize_operand(operand);
                self.add_launch(KernelLaunch::max_pool(&output, &input, geometry))
            }
            Some(Op::Resample(taps)) => {
                let input = self.materialize_operand(operand);
                self.add_resample(&output, &input, taps)
            }
            Some(Op::Channel(channel_op)) => {
                let input = self.materialize_operand(operand);
                let output = self.lower_operand_part(&take_transform(output_part.clone(), ops));
                self.add_launch(KernelLaunch::channel_op(&output, &input, *channel_op))
            }
            Some(Op::GlobalPool(pool)) => {
                let producer = operand[0].producer;
                let input = self.op_outputs[producer].shape;
                self.add_launch(KernelLaunch::global_pool(
                    &output,
                    input,
                    self.get_moments(producer),
                    *pool,
                ));
            }
            Some(Op::AddConstant(values)) => {
                let input = self.materialize_operand(operand);
                let values = self.add_constant(&values.flatten_all()?.to_vec1::<f32>()?);
                self.add_launch(KernelLaunch::add_constant(&output, &input, values));
            }
            Some(Op::Attention(attention)) => {
                let [queries, keys, values] =
                    [0, 1, 2].map(|index| self.materialize_operand(&fused_op.inputs[index]));
                self.add_attention(AttentionTensors { output, queries, keys, values }, attention);
            }
            Some(op) => unreachable!("{op:?} is always fused into an operand or an epilogue"),
        }
        while !ops.is_empty() {
            self.add_pass(&output, output_part.clone(), ops);
        }
        if let Some(moments) = moments {
            self.add_launch(KernelLaunch::accumulate_moments(&output, moments));
        }
        Ok(())
    }

    /// Removes from `ops` the leading operations that the convolution kernel can apply.
    fn lower_conv_operands(
        &mut self,
        conv: &Conv,
        input: &Operand,
        mut output: OperandPart,
        ops: &mut &[EpilogueOp],
    ) -> ConvOperands {
        let sources = match input.len() {
            ..=MAX_SOURCES => input.iter().map(|part| self.lower_operand_part(part)).collect(),
            _ => vec![self.materialize_operand(input).into()],
        };
        if let Some(Pointwise::Affine { scale, shift }) = conv.bias_as_affine() {
            output.affine = Some(ChannelAffine { scale, shift });
        }
        let output = self.lower_operand_part(&take_transform(output, ops));
        let is_supported = |op: &&EpilogueOp| match op {
            EpilogueOp::Binary(_, other) => matches!(&other[..], [part]
                if part.is_untransformed() && self.op_outputs[part.producer].shape == output.tensor.shape),
            EpilogueOp::Pointwise(function) => {
                matches!(function, Pointwise::LeakyRelu(_) | Pointwise::Unary(UnaryOp::Gelu))
            }
        };
        let supported_count = ops.iter().take_while(is_supported).count();
        let mut supported = &ops[..supported_count];
        let epilogue = self.take_epilogue(&mut supported);
        *ops = &ops[supported_count - supported.len()..];
        ConvOperands { sources, output, epilogue, moments: None }
    }

    /// Writes `input` to `output`, and applies and removes the leading operations of `ops`.
    fn add_pass(&mut self, output: &DeviceTensor, input: OperandPart, ops: &mut &[EpilogueOp]) {
        let operand = self.lower_operand_part(&take_transform(input, ops));
        let epilogue = self.take_epilogue(ops);
        self.add_launch(KernelLaunch::elementwise(
            output,
            output.channel_stride,
            true,
            operand,
            epilogue,
        ));
    }

    /// Removes a leading binary operation from `ops`, and then a leading activation.
    fn take_epilogue(&mut self, ops: &mut &[EpilogueOp]) -> Epilogue {
        let mut epilogue = Epilogue::default();
        if let [EpilogueOp::Binary(op, other), rest @ ..] = ops {
            let operand = match &other[..] {
                [part] => self.lower_operand_part(part),
                _ => self.materialize_operand(other).into(),
            };
            epilogue.binary = Some(BinaryArg { op: *op, operand });
            *ops = rest;
        }
        epilogue.activation = match ops.first() {
            Some(EpilogueOp::Pointwise(Pointwise::LeakyRelu(slope))) => {
                Some(ActivationArg::Leaky(self.add_channel_table(&[slope])))
            }
            Some(EpilogueOp::Pointwise(Pointwise::Unary(unary))) => {
                Some(ActivationArg::Unary(*unary))
            }
            _ => return epilogue,
        };
        *ops = &ops[1..];
        epilogue
    }

    /// Reduces the transforms of `part` to one table of scales, shifts and slopes.
    fn lower_operand_part(&mut self, part: &OperandPart) -> DeviceOperand {
        let tensor = self.op_outputs[part.producer];
        if part.is_untransformed() {
            return tensor.into();
        }
        if let Some((_, operand)) = self.operands.iter().find(|(lowered, _)| lowered == part) {
            return *operand;
        }
        let [zeros, ones] = [0.0, 1.0].map(|value| vec![value; tensor.shape.channels]);
        let [scale, shift] =
            part.affine.as_ref().map_or([&ones, &zeros], |affine| [&affine.scale, &affine.shift]);
        let table = self.add_channel_table(&[scale, shift, part.slope.as_ref().unwrap_or(&ones)]);
        let mut operand = DeviceOperand { tensor, table };
        if part.norm.is_some() || part.gate.is_some() {
            let tables = self.allocate_buffer(3 * tensor.channel_stride * size_of::<f32>());
            let norm = part.norm.map(|norm| (norm, self.get_moments(part.producer)));
            let gate = part.gate.map(|gate| self.op_outputs[gate]);
            self.add_launch(KernelLaunch::prepare_transform(&operand, norm, gate, tables));
            operand.table = tables;
        }
        self.operands.push((part.clone(), operand));
        operand
    }

    /// Returns `operand` as a single tensor, with its concatenation and transforms applied.
    fn materialize_operand(&mut self, operand: &Operand) -> DeviceTensor {
        match &operand[..] {
            [part] if part.is_untransformed() => self.op_outputs[part.producer],
            parts => {
                let channels =
                    parts.iter().map(|part| self.op_outputs[part.producer].shape.channels).sum();
                let output = self.allocate_tensor(TensorShape {
                    channels,
                    ..self.op_outputs[parts[0].producer].shape
                });
                self.add_concat(&output, parts);
                output
            }
        }
    }

    /// A part may write padding zeros past its last channel, which the next part overwrites. The
    /// last part fills the channel padding of `output`.
    fn add_concat(&mut self, output: &DeviceTensor, parts: &[OperandPart]) {
        let KernelArg::Buffer { index, .. } = output.data else {
            unreachable!("every tensor is allocated in the arena")
        };
        let mut first_channel = 0;
        for part in parts {
            let operand = self.lower_operand_part(part);
            let shape = operand.tensor.shape;
            let end_channel = first_channel + shape.channels;
            let channel_slice = DeviceTensor {
                data: KernelArg::Buffer {
                    index,
                    byte_offset: first_channel * self.element_bytes(),
                },
                shape,
                ..*output
            };
            let write_count = if end_channel == output.shape.channels {
                output.channel_stride - first_channel
            } else {
                shape.channels
            };
            self.add_launch(KernelLaunch::elementwise(
                &channel_slice,
                write_count,
                first_channel.is_multiple_of(PACK_SIZE),
                operand,
                Epilogue::default(),
            ));
            first_channel = end_channel;
        }
    }

    fn add_resample(&mut self, output: &DeviceTensor, input: &DeviceTensor, taps: &[Vec<Tap>; 3]) {
        let encode_tap =
            |tap: &Tap| [tap.index.map(|index| index as u32), tap.weight.map(f32::to_bits)];
        let tables = taps
            .each_ref()
            .map(|taps| self.add_constant(&taps.iter().map(encode_tap).collect::<Vec<_>>()));
        self.add_launch(KernelLaunch::resample(output, input, tables));
    }

    /// Stores token coordinates as linear voxel indices into `tensor`.
    fn add_token_tables(&mut self, tokens: &TokenGroups, tensor: &DeviceTensor) -> TokenTables {
        let [_, height, width] = tensor.shape.size;
        let voxel_index = |&[z, y, x]: &[usize; 3]| ((z * height + y) * width + x) as u32;
        let [origins, offsets] = [&tokens.origins, &tokens.offsets].map(|positions| {
            self.add_constant(&positions.iter().map(voxel_index).collect::<Vec<_>>())
        });
        TokenTables { origins, offsets, token_count: tokens.offsets.len() }
    }

    fn add_attention(&mut self, tensors: AttentionTensors, attention: &Attention) {
        let Attention { queries, keys, biases, bias_indices, .. } = attention;
        let mut args = AttentionArgs {
            query_tokens: self.add_token_tables(queries, &tensors.queries),
            key_tokens: self.add_token_tables(keys, &tensors.keys),
            biases: KernelArg::Null,
            bias_indices: KernelArg::Null,
        };
        if !bias_indices.is_empty() {
            let (rows, columns) = (queries.offsets.len(), keys.offsets.len());
            let transposed_biases = biases.iter().flat_map(|bias| {
                (0..rows * columns).map(move |index| bias[index % rows * columns + index / rows])
            });
            let bias_indices: Vec<u32> = bias_indices.iter().map(|&index| index as u32).collect();
            args.biases = self.add_constant(&transposed_biases.collect::<Vec<_>>());
            args.bias_indices = self.add_constant(&bias_indices);
        }
        self.add_launch(KernelLaunch::attention(
            tensors,
            attention,
            args,
            self.tile_options.precision,
        ));
    }
}
