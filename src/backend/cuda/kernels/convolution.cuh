// One implicit-GEMM kernel for every convolution.
//
// A block computes a tile of output positions by COLUMNS columns. It loops over stages, each of which is a
// box of kernel taps by a few planes (packs of input channels). For each stage, it copies the tile's input
// voxels and the weights to shared memory, applies the input transform there, and multiplies. It finally
// applies the epilogue, stores the result and adds its moments. So a layer reads its input once and writes
// its output once, with no elementwise pass before or after it.
//
// The host computes the shared-memory layout (convolution/tile.rs), so the kernel size, stride and dilation do
// not appear in the inner loop.

constexpr int MAX_SOURCES = 4;
constexpr int MAX_TILE_PATCHES = 8;

// The position of a patch's first voxel in the tile, and its offset in a staged plane.
struct Patch {
    Int position[3], offset;
};

template <class T, int COLUMNS, int PATCHES>
struct Convolution {
    // The parts of the input, which are concatenated with their channel padding. Unused ones are zeroed.
    Operand<T> sources[MAX_SOURCES];
    // The transform of `output` is applied to the sums, before `epilogue`. The second operand of `epilogue`
    // has the output's shape, and its activation is IDENTITY, LEAKY_RELU or GELU.
    Operand<T> output;
    Epilogue<T> epilogue;
    Moments moments;
    // The layout is (column block, stage, step, pack, column).
    const Pack<T, PACK_SIZE>* weights;
    // The input position of each staged voxel, relative to that of the tile's first tap.
    const int4* staged_positions;
    // The first input plane of each column block, which is nonzero only for a grouped convolution.
    const int* first_planes;
    // Position p of the tile grid reads the input from p * stride - pad on. Its columns are (phase,
    // channel), and are stored at p * upscale + phase, which implements a transposed convolution.
    Int input_size[3], output_size[3], stride[3], pad[3], upscale[3];
    Int tile_size[3], tile_counts[3], column_block_count;
    // The number of boxes of taps along each axis, and the distance between them in the input.
    Int tap_box_counts[3], tap_box_steps[3];
    // Each box of taps takes `stages_per_box` stages of 2^plane_shift planes.
    Int stages_per_box, plane_shift, staged_voxel_count, plane_stride;
    // With two buffers, a stage is copied while the previous one is multiplied.
    Int buffer_count;
    // The distance between consecutive rows of a patch.
    Int row_step[3];
    Patch patches[MAX_TILE_PATCHES];
    ProductLayout layout;

    typedef Pack<T, PACK_SIZE> Unit;
    // The weights' columns are permuted so that a lane holds WIDTH consecutive channels of each voxel.
    static constexpr int WIDTH = COLUMNS < 32 ? 4 : 8;

    // The part of a stage that one thread copies and transforms: one plane of some voxels.
    struct StagedPlane {
        int source, channel;
        // Bit i is set if the thread's voxel i lies inside the input.
        unsigned long long inside_mask;
    };

    INLINE int get_weight_count() const { return layout.step_count * 2 * COLUMNS; }

    INLINE Unit* get_buffer(int stage) const {
        int buffer_size = get_weight_count() + ((plane_stride << plane_shift) + 7) / 8 * 8;
        return (Unit*)get_shared_memory() + (stage & (buffer_count - 1)) * buffer_size;
    }

    INLINE Unit* get_thread_plane(int stage) const {
        return get_buffer(stage) + get_weight_count() +
               (threadIdx.x & ((1 << plane_shift) - 1)) * plane_stride;
    }

    INLINE StagedPlane start_copies(int stage, int stage_count, int column_block, Position origin) const {
        int box = stage / stages_per_box;
        int plane = first_planes[column_block] + ((stage - box * stages_per_box) << plane_shift) +
                    (threadIdx.x & ((1 << plane_shift) - 1));
        StagedPlane staged = {0, plane * PACK_SIZE, 0};
        while (staged.source + 1 < MAX_SOURCES &&
               staged.channel >= sources[staged.source].tensor.channel_stride)
            staged.channel -= sources[staged.source++].tensor.channel_stride;
        // A plane past the last source is filled with zeros.
        bool has_source = staged.channel < sources[staged.source].tensor.channel_stride;
        if (!has_source) staged = {};
        const Tensor<T>& source = sources[staged.source].tensor;
        const T* data = source.address(0, staged.channel);
        unsigned channel_stride = source.channel_stride, depth = has_source ? input_size[0] : 0;

        Position box_index = {};
        if (box > 0) box_index = Tensor<T>::unravel_index(box, tap_box_counts);
        int start[3];
        UNROLLED_FOR(axis, 3) {
            start[axis] = origin.coordinates[axis] * stride[axis] - pad[axis] +
                          box_index.coordinates[axis] * tap_box_steps[axis];
        }
        Unit* destination = get_thread_plane(stage);
        unsigned long long bit = 1;
        _Pragma("unroll 4") for (int i = threadIdx.x >> plane_shift; i < staged_voxel_count;
                                 i += blockDim.x >> plane_shift, bit <<= 1) {
            int4 position = __ldg(staged_positions + i);
            unsigned z = start[0] + position.x, y = start[1] + position.y, x = start[2] + position.z;
            bool is_inside = z < depth && y < (unsigned)input_size[1] && x < (unsigned)input_size[2];
            unsigned voxel = (z * input_size[1] + y) * input_size[2] + x;
            copy_pack_async(destination + i, data + (is_inside ? voxel * channel_stride : 0), is_inside);
            if (is_inside) staged.inside_mask |= bit;
        }
        const Unit* stage_weights =
            weights + ((Int64)column_block * stage_count + stage) * get_weight_count();
        _Pragma("unroll 4") for (int i = threadIdx.x; i < get_weight_count(); i += blockDim.x)
            copy_pack_async(get_buffer(stage) + i, stage_weights + i, true);
        return staged;
    }

    // Each thread transforms the voxels that it copied. The spatial padding stays zero.
    INLINE void finish_copies(int stage, StagedPlane staged) const {
        const Operand<T>& source = sources[staged.source];
        if (source.table) {
            Transform<PACK_SIZE> transform = source.template load_transform<PACK_SIZE>(staged.channel);
            wait_for_copies();
            Unit* voxel = get_thread_plane(stage) + (threadIdx.x >> plane_shift);
            for (auto mask = staged.inside_mask; mask != 0; mask >>= 1, voxel += blockDim.x >> plane_shift) {
                if (mask & 1) *voxel = Unit::round(transform.apply(voxel->unpack()));
            }
        }
        wait_for_copies();
        fence_shared_writes();
    }

    // Applies the epilogue to the lane's WIDTH columns from `column` on, and stores them. `x` has the
    // lane's two voxels of each patch.
    INLINE void store_columns(FloatPack<WIDTH> (&x)[2 * PATCHES], int column, Position origin,
                              int first_patch) const {
        int lane = threadIdx.x % WARP_THREADS, warp = threadIdx.x % WARPGROUP_THREADS / WARP_THREADS;
        int phase_index = column / output.tensor.channel_stride,
            channel = column - phase_index * output.tensor.channel_stride;
        if (output.table) {
            Transform<WIDTH> transform = output.template load_transform<WIDTH>(channel);
            UNROLLED_FOR(v, 2 * PATCHES) x[v] = transform.apply(x[v]);
        }

        Position phase = {};
        if (phase_index > 0) phase = Tensor<T>::unravel_index(phase_index, upscale);
        // The element offset of each voxel in the output, or -1 if it lies outside.
        int offsets[2 * PATCHES];
        UNROLLED_FOR(v, 2 * PATCHES) {
            bool is_inside = phase.coordinates[0] < upscale[0];
            unsigned voxel = 0;
            UNROLLED_FOR(axis, 3) {
                int position = origin.coordinates[axis] + patches[first_patch + v / 2].position[axis] +
                               (2 * warp + v % 2) * row_step[axis] + (axis == 2 ? lane / 4 : 0);
                position = position * upscale[axis] + phase.coordinates[axis];
                is_inside &= position < output_size[axis];
                voxel = voxel * output_size[axis] + position;
            }
            offsets[v] = is_inside ? voxel * output.tensor.channel_stride + channel : -1;
        }

        // Each branch handles at most four voxels. More loads in flight would spill registers. The size
        // is zero along every axis if there is no second operand.
        const Tensor<T>& other = epilogue.other.tensor;
        UNROLLED_FOR(part, (PATCHES + 1) / 2)
            if (other.size[part] > 0) {
                _Pragma("unroll") for (int v = 4 * part; v < 4 * part + 4 && v < 2 * PATCHES; v++) {
                    Pack<T, WIDTH> y = {};
                    if (offsets[v] >= 0)
                        y = load_pack<WIDTH>(other.get_sample(blockIdx.y) + (unsigned)offsets[v]);
                    x[v] = epilogue.combine(x[v], y.unpack());
                }
            }
        if (epilogue.activation == LEAKY_RELU) {
            Pack<f32, WIDTH> slope = load_pack<WIDTH>(epilogue.slopes + channel);
            UNROLLED_FOR(v, 2 * PATCHES) x[v] = apply_leaky_relu(x[v], slope);
        } else if (epilogue.activation == GELU) {
            UNROLLED_FOR(v, 2 * PATCHES)
                UNROLLED_FOR(i, WIDTH) x[v].elements[i] = apply_gelu(x[v].elements[i]);
        }
        // The channel padding needs no masking: its weights, transform and second operand are zero.
        Pack<T, WIDTH> packed[2 * PATCHES];
        T* destination = output.tensor.get_sample(blockIdx.y);
        UNROLLED_FOR(v, 2 * PATCHES) {
            packed[v] = Pack<T, WIDTH>::round(x[v]);
            if (offsets[v] >= 0) *(Pack<T, WIDTH>*)(destination + (unsigned)offsets[v]) = packed[v];
        }
        if (moments.data) add_moments(packed, offsets, channel);
    }

    // The pivot is the warp's first voxel, which lies inside the output if any of its voxels does.
    INLINE void add_moments(const Pack<T, WIDTH> (&packed)[2 * PATCHES], const int (&offsets)[2 * PATCHES],
                            int channel) const {
        int lane = threadIdx.x % WARP_THREADS;
        ShiftedSums<WIDTH> partial = {packed[0].unpack()};
        UNROLLED_FOR(i, WIDTH)
            partial.pivot.elements[i] = __shfl_sync(ALL_LANES, partial.pivot.elements[i], lane % 4);
        UNROLLED_FOR(v, 2 * PATCHES)
            if (offsets[v] >= 0) partial.add(packed[v].unpack());
        // Each exchange halves the channels of a lane, until it holds the total of channel lane / 4.
        _Pragma("unroll") for (int half = WIDTH / 2; half > 0; half /= 2) {
            bool is_upper = lane & 4 * half;
            auto exchange = [&](float lower, float upper) {
                return (is_upper ? upper : lower) +
                       __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, 4 * half);
            };
            UNROLLED_FOR(i, half) {
                partial.sums[i] = exchange(partial.sums[i], partial.sums[i + half]);
                partial.squares[i] = exchange(partial.squares[i], partial.squares[i + half]);
                partial.pivot.elements[i] =
                    is_upper ? partial.pivot.elements[i + half] : partial.pivot.elements[i];
            }
        }
        float count = sum_over_lanes<4>(partial.count);
        float sum = sum_over_lanes<4 * WIDTH>(partial.sums[0]),
              square = sum_over_lanes<4 * WIDTH>(partial.squares[0]);
        if (count > 0.0f && lane / 4 < WIDTH) {
            unsigned slot = (blockIdx.x * blockDim.x + threadIdx.x) / WARP_THREADS;
            moments.add(slot, channel + lane / 4, count, partial.pivot.elements[0], sum, square);
        }
    }

    INLINE void run() const {
        // The shuffle tells the compiler that the value is uniform within a warp.
        int first_patch = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0) * PATCHES;
        int column_block = blockIdx.x % column_block_count;
        Position origin = Tensor<T>::unravel_index(blockIdx.x / column_block_count, tile_counts);
        UNROLLED_FOR(axis, 3) origin.coordinates[axis] *= tile_size[axis];
        int stage_count = tap_box_counts[0] * tap_box_counts[1] * tap_box_counts[2] * stages_per_box;
        int patch_offsets[PATCHES];
        UNROLLED_FOR(patch, PATCHES) patch_offsets[patch] = patches[first_patch + patch].offset;

        // The copies run buffer_count - 1 stages ahead of the product.
        Product<T, COLUMNS, PATCHES> product = {};
        StagedPlane staged = {};
        for (int stage = 1 - buffer_count; stage < stage_count; stage++) {
            if (buffer_count == 2 && stage >= 0) finish_copies(stage, staged);
            // Every warp has now finished the previous product, so its buffer can be overwritten.
            __syncthreads();
            int copied_stage = stage + buffer_count - 1;
            if (copied_stage < stage_count)
                staged = start_copies(copied_stage, stage_count, column_block, origin);
            if (buffer_count == 1) {
                finish_copies(stage, staged);
                __syncthreads();
            }
            if (stage >= 0)
                product.add(layout, get_buffer(stage) + get_weight_count(), patch_offsets, get_buffer(stage));
        }

        UNROLLED_FOR(group, COLUMNS / (4 * WIDTH)) {
            FloatPack<WIDTH> x[2 * PATCHES];
            UNROLLED_FOR(v, 2 * PATCHES)
                UNROLLED_FOR(i, WIDTH)
                    x[v].elements[i] = product.sums[v / 2][2 * WIDTH * group + i / 2 * 4 + v % 2 * 2 + i % 2];
            store_columns(x, column_block * COLUMNS + (4 * group + threadIdx.x % 4) * WIDTH, origin,
                          first_patch);
        }
    }
};
