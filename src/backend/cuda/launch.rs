//! Builds the launch dimensions and arguments of each CUDA kernel, with symbolic addresses.

use crate::{
    backend::{Precision, profile::LayerProfile},
    geometry::AxisOrder,
    graph::{Attention, BinaryOp, ChannelOp, ConvGeometry, GlobalPool, Norm, TensorShape, UnaryOp},
};

/// The number of channels that a thread loads and stores together. Channel counts are padded to it.
pub const PACK_SIZE: usize = 8;
/// The alignment in bytes of every buffer and constant.
pub const BUFFER_ALIGNMENT: usize = 256;
const WARP_THREADS: usize = 32;
const MAX_BLOCK_THREADS: usize = 256;
/// This many blocks fill a large GPU several times. For a larger tensor, each thread processes more
/// voxels (up to 32) instead, which amortizes its setup cost.
const TARGET_BLOCK_COUNT: usize = 1024;
/// This many blocks fill a large GPU, and make few atomic additions.
const MAX_MOMENT_BLOCKS: usize = 512;
const MOMENT_SLOTS: usize = 32;
/// The size of the CUDA struct `ShiftedSums` for one pack.
const SHIFTED_SUMS_BYTES: usize = (3 * PACK_SIZE + 1) * size_of::<f32>();
/// The number of a head's value channels that one thread of `PlainAttention` accumulates.
const PLAIN_ATTENTION_CHANNELS: usize = 32;
const ATTENTION_THREADS: usize = 128;
/// The number of queries of a block of `TensorCoreAttention`, and the head sizes that it supports.
const ATTENTION_TILE: usize = 64;
const ATTENTION_DIMS: [usize; 3] = [16, 32, 64];
const MAX_VIEW_COUNT: usize = 8;

/// One 8-byte field of a kernel's parameter struct.
#[derive(Clone, Copy, Debug, Default)]
pub enum KernelArg {
    #[default]
    Null,
    Bits(u64),
    /// An address within the arena buffer `index`.
    Buffer {
        index: usize,
        byte_offset: usize,
    },
    /// An address within the constant buffer, as a byte offset.
    Constant(usize),
}

pub fn integer_args<const N: usize>(values: [usize; N]) -> [KernelArg; N] {
    values.map(|value| KernelArg::Bits(value as u64))
}

fn double_arg(value: f32) -> KernelArg {
    KernelArg::Bits(f64::from(value).to_bits())
}

/// The feature maps of a batch, in channels-last layout. `shape` and `byte_count` are those of one sample.
#[derive(Clone, Copy, Debug)]
pub struct DeviceTensor {
    pub data: KernelArg,
    /// The number of elements per voxel: the channel count, padded to `PACK_SIZE`.
    pub channel_stride: usize,
    pub shape: TensorShape,
    pub byte_count: usize,
}

impl DeviceTensor {
    fn to_args(self) -> Vec<KernelArg> {
        let TensorShape { channels, size } = self.shape;
        [
            &[self.data][..],
            &integer_args([self.channel_stride, channels, self.shape.voxel_count()]),
            &integer_args(size),
        ]
        .concat()
    }
}

/// A tensor and the transform (scale, shift and leaky ReLU) that a kernel applies while reading it.
#[derive(Clone, Copy, Debug)]
pub struct DeviceOperand {
    pub tensor: DeviceTensor,
    /// The rows of scales, shifts and slopes, or null. A table in the arena has a copy per sample.
    pub table: KernelArg,
}

impl From<DeviceTensor> for DeviceOperand {
    fn from(tensor: DeviceTensor) -> DeviceOperand {
        DeviceOperand { tensor, table: KernelArg::Null }
    }
}

impl DeviceOperand {
    pub fn is_transformed(&self) -> bool {
        !matches!(self.table, KernelArg::Null)
    }

    pub fn to_args(self) -> Vec<KernelArg> {
        let table_stride = match self.table {
            KernelArg::Buffer { .. } => 3 * self.tensor.channel_stride,
            _ => 0,
        };
        [self.tensor.to_args(), vec![self.table, KernelArg::Bits(table_stride as u64)]].concat()
    }
}

/// The sums and sums of squares of a tensor's channels.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceMoments {
    pub data: KernelArg,
    /// The number of f64 values per sample, of all tensors together.
    pub sample_stride: usize,
    pub channel_stride: usize,
}

impl DeviceMoments {
    /// Returns the number of f64 values that a tensor of `shape` needs per sample.
    pub fn count_values(shape: TensorShape) -> usize {
        2 * MOMENT_SLOTS * shape.channels.next_multiple_of(PACK_SIZE)
    }

    pub fn to_args(moments: Option<DeviceMoments>) -> Vec<KernelArg> {
        let DeviceMoments { data, sample_stride, channel_stride } = moments.unwrap_or_default();
        [&[data][..], &integer_args([sample_stride, channel_stride])].concat()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ActivationArg {
    /// Leaky ReLU, with the address of its per-channel slopes.
    Leaky(KernelArg),
    Unary(UnaryOp),
}

impl ActivationArg {
    /// Returns the `Activation` code in elementwise.cuh, the slopes and two scalar parameters.
    fn encode_args(activation: Option<ActivationArg>) -> Vec<KernelArg> {
        let unary = match activation {
            None => return vec![KernelArg::Null; 4],
            Some(ActivationArg::Leaky(slope)) => {
                return vec![KernelArg::Bits(1), slope, KernelArg::Null, KernelArg::Null];
            }
            Some(ActivationArg::Unary(unary)) => unary,
        };
        let (code, first, second) = match unary {
            UnaryOp::Elu(alpha) => (2, alpha, 0.0),
            UnaryOp::Sigmoid => (3, 0.0, 0.0),
            UnaryOp::Tanh => (4, 0.0, 0.0),
            UnaryOp::Erf => (5, 0.0, 0.0),
            UnaryOp::Gelu => (6, 0.0, 0.0),
            UnaryOp::GeluTanh => (7, 0.0, 0.0),
            UnaryOp::HardSwish => (8, 0.0, 0.0),
            UnaryOp::Clip(low, high) => (9, low, high),
            UnaryOp::Sqrt => (10, 0.0, 0.0),
            UnaryOp::Reciprocal => (11, 0.0, 0.0),
            UnaryOp::Exp => (12, 0.0, 0.0),
        };
        vec![KernelArg::Bits(code), KernelArg::Null, double_arg(first), double_arg(second)]
    }
}

/// A binary operation and its second operand.
#[derive(Clone, Copy, Debug)]
pub struct BinaryArg {
    pub op: BinaryOp,
    pub operand: DeviceOperand,
}

/// The operations that a kernel applies after its transform, in field order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub binary: Option<BinaryArg>,
    pub activation: Option<ActivationArg>,
}

impl Epilogue {
    /// Returns the second operand of the binary operation.
    pub fn other(&self) -> Option<&DeviceOperand> {
        self.binary.as_ref().map(|binary| &binary.operand)
    }

    /// `first` is the first operand, whose field count a missing second operand also has.
    pub fn to_args(self, first: &DeviceOperand) -> Vec<KernelArg> {
        let other = self
            .other()
            .map_or_else(|| vec![KernelArg::Null; first.to_args().len()], |other| other.to_args());
        let is_multiply = self.binary.is_some_and(|binary| binary.op == BinaryOp::Mul);
        [
            other,
            vec![KernelArg::Bits(is_multiply.into())],
            ActivationArg::encode_args(self.activation),
        ]
        .concat()
    }
}

/// The views that one pass of the network predicts, out of all views of a window.
pub struct ViewPass<'a> {
    pub views: &'a [AxisOrder],
    pub first_view_index: usize,
    pub total_view_count: usize,
}

/// The buffers that `UnpackOutput` writes.
pub struct OutputBuffers {
    pub view_sums: KernelArg,
    pub logits: KernelArg,
    pub overflow_flags: KernelArg,
}

#[derive(Clone, Copy)]
pub struct AttentionTensors {
    pub output: DeviceTensor,
    pub queries: DeviceTensor,
    pub keys: DeviceTensor,
    pub values: DeviceTensor,
}

/// The addresses of the voxel index tables of some token groups.
pub struct TokenTables {
    pub origins: KernelArg,
    pub offsets: KernelArg,
    /// The number of tokens in each group.
    pub token_count: usize,
}

/// The constant tables of the attention kernels.
pub struct AttentionArgs {
    pub query_tokens: TokenTables,
    pub key_tokens: TokenTables,
    /// The bias matrices, with layout (matrix, key, query). Null if there is no bias.
    pub biases: KernelArg,
    /// The index of the bias matrix for each token group and head. Null if there is no bias.
    pub bias_indices: KernelArg,
}

#[derive(Clone)]
pub struct KernelLaunch {
    /// The name in kernels/kernels.cu, without the precision.
    pub kernel: String,
    /// The operations and bytes of one sample.
    pub profile: LayerProfile,
    pub block: [usize; 2],
    /// The grid's x and z dimensions. Its y dimension is the number of samples.
    pub grid: [usize; 2],
    pub shared_bytes: usize,
    pub args: Vec<KernelArg>,
}

/// Returns the start offset and the signed strides that map a position in `view`, which has
/// `size`, to its index in the array that is viewed.
fn encode_view(view: AxisOrder, size: [usize; 3]) -> Vec<KernelArg> {
    let [_, height, width] = view.inverse().permute(size);
    let strides = view.permute([height * width, width, 1]);
    let flip_offsets =
        (0..3).filter(|&axis| view.flipped[axis]).map(|axis| (size[axis] - 1) * strides[axis]);
    let signed_stride =
        |axis: usize| if view.flipped[axis] { strides[axis].wrapping_neg() } else { strides[axis] };
    integer_args([flip_offsets.sum(), signed_stride(0), signed_stride(1), signed_stride(2)]).into()
}

fn encode_views(
    views: impl ExactSizeIterator<Item = AxisOrder>,
    size: [usize; 3],
) -> Vec<KernelArg> {
    let mut args = integer_args([views.len()]).to_vec();
    args.extend(views.flat_map(|view| encode_view(view, size)));
    args.resize(1 + 4 * MAX_VIEW_COUNT, KernelArg::Null);
    args
}

impl KernelLaunch {
    /// Creates a launch of `block_count` single warps.
    fn with_warps(
        kernel: &str,
        shape: TensorShape,
        block_count: usize,
        args: &[Vec<KernelArg>],
    ) -> KernelLaunch {
        KernelLaunch {
            kernel: kernel.into(),
            profile: LayerProfile::new(kernel, shape, 0.0),
            block: [WARP_THREADS, 1],
            grid: [block_count, 1],
            shared_bytes: 0,
            args: args.concat(),
        }
    }

    /// Creates a launch over all voxels of `tensors[0]`, with `columns` threads per voxel. `tensors`
    /// are those that the kernel reads and writes.
    fn with_columns(
        kernel: &str,
        tensors: &[&DeviceTensor],
        columns: usize,
        args: &[Vec<KernelArg>],
    ) -> KernelLaunch {
        let shape = tensors[0].shape;
        let tiles = columns.div_ceil(MAX_BLOCK_THREADS);
        let block_columns = columns.div_ceil(tiles);
        let block_rows = MAX_BLOCK_THREADS / block_columns;
        let voxels_per_thread =
            (shape.voxel_count() / (block_rows * TARGET_BLOCK_COUNT)).clamp(4, 32);
        let blocks = shape.voxel_count().div_ceil(block_rows * voxels_per_thread);
        let mut launch = KernelLaunch {
            block: [block_columns, block_rows],
            grid: [blocks, tiles],
            ..KernelLaunch::with_warps(kernel, shape, 0, args)
        };
        launch.profile.bytes = tensors.iter().map(|tensor| tensor.byte_count).sum();
        launch
    }

    /// Creates a launch with one thread per pack of channels, and `tensors` as its first arguments.
    fn vectorized(
        kernel: &str,
        tensors: &[&DeviceTensor],
        other_args: &[Vec<KernelArg>],
    ) -> KernelLaunch {
        let tensor_args = tensors.iter().flat_map(|tensor| tensor.to_args()).collect();
        let columns = tensors[0].channel_stride / PACK_SIZE;
        KernelLaunch::with_columns(kernel, tensors, columns, &[tensor_args, other_args.concat()])
    }

    pub fn pack_input(
        output: &DeviceTensor,
        views: &[AxisOrder],
        windows: KernelArg,
        overflow_flags: KernelArg,
    ) -> KernelLaunch {
        let views = encode_views(views.iter().copied(), output.shape.size);
        let mut launch = KernelLaunch::vectorized(
            "PackInput",
            &[output],
            &[views, vec![windows, overflow_flags]],
        );
        launch.profile.bytes +=
            output.shape.channels * output.shape.voxel_count() * size_of::<f32>();
        launch
    }

    /// Accumulates the logits of the views of `pass`, and writes the mean after the last pass. The
    /// grid's y dimension must be the number of windows.
    pub fn unpack_output(
        input: &DeviceTensor,
        pass: &ViewPass,
        buffers: OutputBuffers,
    ) -> KernelLaunch {
        let ViewPass { views, first_view_index, total_view_count } = *pass;
        let window_size = views[0].inverse().permute(input.shape.size);
        let is_last_pass = first_view_index + views.len() == total_view_count;
        let args = [
            input.to_args(),
            encode_views(views.iter().map(|view| view.inverse()), window_size),
            integer_args(window_size).into(),
            integer_args([total_view_count, (first_view_index == 0).into(), is_last_pass.into()])
                .into(),
            vec![buffers.view_sums, buffers.logits, buffers.overflow_flags],
        ];
        let channels = input.shape.channels;
        let width =
            [PACK_SIZE, 2].into_iter().find(|&width| channels.is_multiple_of(width)).unwrap_or(1);
        KernelLaunch::with_columns(
            &format!("UnpackOutput{width}"),
            &[input, input],
            channels / width,
            &args,
        )
    }

    /// Writes `write_count` elements of each voxel of `output`. If `is_aligned` is false, `output`
    /// may start in the middle of a pack, and `epilogue` must be empty.
    pub fn elementwise(
        output: &DeviceTensor,
        write_count: usize,
        is_aligned: bool,
        operand: DeviceOperand,
        epilogue: Epilogue,
    ) -> KernelLaunch {
        let pack_count = write_count.div_ceil(PACK_SIZE);
        let is_unary = matches!(epilogue.activation, Some(ActivationArg::Unary(_)));
        let (kernel, columns) = match (is_aligned, epilogue.binary, is_unary) {
            (true, None, false) => ("Apply", pack_count),
            (true, None, true) => ("ApplyActivated", pack_count),
            (true, Some(_), false) => ("Combine", pack_count),
            (true, Some(_), true) => ("CombineActivated", pack_count),
            (false, ..) => ("ApplyUnaligned", write_count),
        };
        let args = [
            output.to_args(),
            integer_args([write_count]).into(),
            operand.to_args(),
            epilogue.to_args(&operand),
        ];
        let mut tensors = vec![&operand.tensor, &operand.tensor];
        tensors.extend(epilogue.other().map(|other| &other.tensor));
        KernelLaunch::with_columns(kernel, &tensors, columns, &args)
    }

    /// Zeroes the moments of all tensors, of which `first` is the first.
    pub fn clear_moments(first: DeviceMoments) -> KernelLaunch {
        let pair_count = first.sample_stride / 2;
        let shape = TensorShape { channels: pair_count / MOMENT_SLOTS, size: [1; 3] };
        let args = [vec![first.data, KernelArg::Bits(pair_count as u64)]];
        let block_count = pair_count.div_ceil(MAX_BLOCK_THREADS);
        KernelLaunch {
            block: [1, MAX_BLOCK_THREADS],
            ..KernelLaunch::with_warps("ClearMoments", shape, block_count, &args)
        }
    }

    pub fn accumulate_moments(input: &DeviceTensor, moments: DeviceMoments) -> KernelLaunch {
        let args = [DeviceMoments::to_args(Some(moments))];
        let mut launch = KernelLaunch::vectorized("AccumulateMoments", &[input], &args);
        launch.grid[0] = launch.grid[0].min(MAX_MOMENT_BLOCKS);
        launch.shared_bytes = MAX_BLOCK_THREADS * SHIFTED_SUMS_BYTES;
        launch
    }

    /// Writes to `tables` the constant transform of `input`, combined with a norm and a gate.
    pub fn prepare_transform(
        input: &DeviceOperand,
        norm: Option<(Norm, DeviceMoments)>,
        gate: Option<DeviceTensor>,
        tables: KernelArg,
    ) -> KernelLaunch {
        let (norm, moments) = norm.unzip();
        let channels = input.tensor.shape.channels;
        let Norm { groups, epsilon } = norm.unwrap_or(Norm { groups: channels, epsilon: 0.0 });
        let args = [
            input.to_args(),
            DeviceMoments::to_args(moments),
            vec![double_arg(epsilon)],
            gate.unwrap_or(DeviceTensor { data: KernelArg::Null, ..input.tensor }).to_args(),
            vec![tables],
        ];
        KernelLaunch::with_warps(
            "PrepareTransform",
            TensorShape { channels, size: [1; 3] },
            groups,
            &args,
        )
    }

    pub fn global_pool(
        output: &DeviceTensor,
        input: TensorShape,
        moments: DeviceMoments,
        pool: GlobalPool,
    ) -> KernelLaunch {
        let args = [
            output.to_args(),
            DeviceMoments::to_args(Some(moments)),
            integer_args([input.voxel_count(), (pool == GlobalPool::RootMeanSquare).into()]).into(),
        ];
        KernelLaunch::with_warps("GlobalPool", output.shape, output.channel_stride, &args)
    }

    pub fn resample(
        output: &DeviceTensor,
        input: &DeviceTensor,
        taps: [KernelArg; 3],
    ) -> KernelLaunch {
        KernelLaunch::vectorized("Resample", &[output, input], &[taps.into()])
    }

    pub fn max_pool(
        output: &DeviceTensor,
        input: &DeviceTensor,
        geometry: &ConvGeometry,
    ) -> KernelLaunch {
        let ConvGeometry { kernel, stride, dilation, pad, .. } = *geometry;
        let args = [[kernel, stride, dilation, pad].map(integer_args).concat()];
        KernelLaunch::vectorized("MaxPool", &[output, input], &args)
    }

    /// Applies `op`, and then the transform of `output`.
    pub fn channel_op(output: &DeviceOperand, input: &DeviceTensor, op: ChannelOp) -> KernelLaunch {
        let (kind, epsilon) = match op {
            ChannelOp::Softmax => (0, 0.0),
            ChannelOp::LogSoftmax => (1, 0.0),
            ChannelOp::LayerNorm(epsilon) => (2, epsilon),
        };
        let args =
            [output.to_args(), input.to_args(), vec![KernelArg::Bits(kind), double_arg(epsilon)]];
        let columns =
            (input.channel_stride / PACK_SIZE).div_ceil(2).next_power_of_two().min(WARP_THREADS);
        let mut launch =
            KernelLaunch::with_columns("ChannelOp", &[&output.tensor, input], columns, &args);
        launch.grid[0] = input.shape.voxel_count().div_ceil(launch.block[1]);
        launch
    }

    pub fn add_constant(
        output: &DeviceTensor,
        input: &DeviceTensor,
        values: KernelArg,
    ) -> KernelLaunch {
        KernelLaunch::vectorized("AddConstant", &[output, input], &[vec![values]])
    }

    pub fn attention(
        AttentionTensors { output, queries, keys, values }: AttentionTensors,
        attention: &Attention,
        tables: AttentionArgs,
        precision: Precision,
    ) -> KernelLaunch {
        let tensors = [output, queries, keys, values];
        let mut args: Vec<KernelArg> =
            tensors.into_iter().flat_map(DeviceTensor::to_args).collect();
        let query_count = tables.query_tokens.token_count;
        for tokens in [tables.query_tokens, tables.key_tokens] {
            args.extend([
                tokens.origins,
                tokens.offsets,
                KernelArg::Bits(tokens.token_count as u64),
            ]);
        }
        let head_count = attention.head_count;
        args.extend([KernelArg::Bits(head_count as u64), double_arg(attention.scale)]);
        args.extend([tables.biases, tables.bias_indices]);
        let profile = LayerProfile {
            bytes: tensors.iter().map(|tensor| tensor.byte_count).sum(),
            ..LayerProfile::new(
                "attention",
                output.shape,
                attention.count_flops(queries.shape, output.shape),
            )
        };

        let [key_dim, value_dim] =
            [queries, output].map(|tensor| tensor.shape.channels / head_count);
        let uses_tensor_cores = precision != Precision::F32
            && key_dim.is_multiple_of(PACK_SIZE)
            && value_dim.is_multiple_of(PACK_SIZE);
        match ATTENTION_DIMS.into_iter().find(|&dim| uses_tensor_cores && dim >= key_dim) {
            Some(dim) => KernelLaunch {
                kernel: format!("Attention{dim}"),
                profile,
                block: [ATTENTION_THREADS, 1],
                grid: [
                    attention.queries.origins.len() * query_count.div_ceil(ATTENTION_TILE),
                    head_count * value_dim.div_ceil(dim),
                ],
                shared_bytes: 2 * ATTENTION_TILE * (dim + PACK_SIZE) * precision.element_bytes(),
                args,
            },
            None => KernelLaunch {
                kernel: "PlainAttention".into(),
                profile,
                block: [1, ATTENTION_THREADS],
                grid: [
                    output.shape.voxel_count().div_ceil(ATTENTION_THREADS),
                    head_count * value_dim.div_ceil(PLAIN_ATTENTION_CHANNELS),
                ],
                shared_bytes: 0,
                args,
            },
        }
    }
}
