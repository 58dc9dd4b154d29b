// The moments of feature maps, and the normalization and pooling that are derived from them.

// Warps spread their atomic additions over this many copies of the moments.
constexpr int MOMENT_SLOTS = 32;

// The sum and the sum of squares of each channel of a tensor.
struct Moments {
    // The layout of a sample is (slot, sum or sum of squares, channel). Null if nothing needs the moments.
    double* data;
    Int sample_stride, channel_stride;

    INLINE double* address(unsigned slot, int channel) const {
        return data + ((Int64)blockIdx.y * sample_stride + (int)(2 * slot * channel_stride + channel));
    }

    // Adds `count` values, given the sums of (x - pivot) and of its square. Shifting by a pivot avoids the
    // catastrophic cancellation that raw sums of squares have in f32.
    INLINE void add(unsigned slot, int channel, float count, float pivot, float sum,
                    float sum_of_squares) const {
        double total = sum + (double)count * pivot, *target = address(slot % MOMENT_SLOTS, channel);
        atomicAdd(target, total);
        atomicAdd(target + channel_stride, sum_of_squares + pivot * (sum + total));
    }
};

// The sums of (x - pivot) and of its square, for N channels.
template <int N>
struct ShiftedSums {
    FloatPack<N> pivot;
    float sums[N], squares[N], count;

    INLINE void add(FloatPack<N> x) {
        count += 1.0f;
        UNROLLED_FOR(i, N) {
            float shifted = x.elements[i] - pivot.elements[i];
            sums[i] += shifted;
            squares[i] += shifted * shifted;
        }
    }
};

// Zeroes the moments of all tensors, which are `pair_count` pairs of doubles per sample.
struct ClearMoments {
    double2* pairs;
    Int pair_count;

    INLINE void run() const {
        if (first_voxel() < (unsigned)pair_count) pairs[(Int64)blockIdx.y * pair_count + first_voxel()] = {};
    }
};

// Accumulates the moments of a tensor whose producer is not a convolution.
template <class T>
struct AccumulateMoments {
    Tensor<T> input;
    Moments moments;

    INLINE void run() const {
        auto* shared = (ShiftedSums<PACK_SIZE>*)get_shared_memory();
        int c = first_channel<PACK_SIZE>();
        ShiftedSums<PACK_SIZE> thread_sums = {};
        if (c < input.channel_stride) {
            thread_sums.pivot = input.template load<PACK_SIZE>(blockIdx.x * blockDim.y, c).unpack();
            _Pragma("unroll 4") FOR_EACH_VOXEL(v, input)
                thread_sums.add(input.template load<PACK_SIZE>(v, c).unpack());
        }
        shared[threadIdx.y * blockDim.x + threadIdx.x] = thread_sums;
        __syncthreads();
        for (unsigned i = threadIdx.y; i < PACK_SIZE && c < input.channel_stride; i += blockDim.y) {
            float count = 0.0f, sum = 0.0f, square = 0.0f;
            for (unsigned row = 0; row < blockDim.y; row++) {
                const ShiftedSums<PACK_SIZE>& partial = shared[row * blockDim.x + threadIdx.x];
                count += partial.count, sum += partial.sums[i], square += partial.squares[i];
            }
            moments.add(blockIdx.x, c + i, count, shared[threadIdx.x].pivot.elements[i], sum, square);
        }
    }
};

struct GroupStatistics {
    double mean, variance;
};

// Reduces the moments of `channel_count` channels from `first` on. The block is one warp, with a lane for
// each slot. The variance is NaN if a value was not finite.
INLINE GroupStatistics reduce_moments(const Moments& moments, int first, int channel_count, int voxel_count) {
    static_assert(MOMENT_SLOTS == WARP_THREADS, "each lane reads one slot");
    double sum = 0.0, sum_of_squares = 0.0, count = (double)channel_count * voxel_count;
    for (int c = first; c < first + channel_count; c++) {
        const double* source = moments.address(threadIdx.x, c);
        sum += source[0];
        sum_of_squares += source[moments.channel_stride];
    }
    double mean = sum_over_lanes(sum) / count,
           variance = sum_over_lanes(sum_of_squares) / count - mean * mean;
    return {mean, (variance < 0.0 ? 0.0 : variance) + variance * 0.0};
}

// Writes the transform table of each sample: the normalization, then the constant scale and shift of
// `input`, then the gate, then the constant slope. blockIdx.x is the normalization group.
template <class T>
struct PrepareTransform {
    Operand<T> input;
    // Its data is null if there is no normalization.
    Moments moments;
    double epsilon;
    // One factor per channel. Its data is null if there is no gate.
    Tensor<T> gate;
    float* tables;

    INLINE void run() const {
        int channel_stride = input.tensor.channel_stride, group_channels = input.tensor.channels / gridDim.x;
        int first = blockIdx.x * group_channels;
        float mean = 0.0f, inverse_std_dev = 1.0f;
        if (moments.data) {
            GroupStatistics statistics =
                reduce_moments(moments, first, group_channels, input.tensor.voxel_count);
            mean = statistics.mean;
            inverse_std_dev = 1.0 / sqrt(statistics.variance + epsilon);
        }
        // The last group also writes the channel padding.
        int end = blockIdx.x + 1 == gridDim.x ? channel_stride : first + group_channels;
        for (int c = first + threadIdx.x; c < end; c += WARP_THREADS) {
            float scale = input.table[c] * inverse_std_dev,
                  factor = gate.data ? to_f32(*gate.address(0, c)) : 1.0f;
            float* output = tables + (3 * blockIdx.y * channel_stride + c);
            output[0] = scale * factor;
            output[channel_stride] = (input.table[channel_stride + c] - mean * scale) * factor;
            output[2 * channel_stride] = input.table[2 * channel_stride + c];
        }
    }
};

// Reduces each channel to its mean or root mean square. blockIdx.x is the channel, including the padding.
template <class T>
struct GlobalPool {
    Tensor<T> output;
    Moments moments;
    Int input_voxel_count, is_root_mean_square;

    INLINE void run() const {
        auto [mean, variance] = reduce_moments(moments, blockIdx.x, 1, input_voxel_count);
        float result = is_root_mean_square ? sqrt(mean * mean + variance) : mean;
        if (threadIdx.x == 0) output.store(0, blockIdx.x, FloatPack<1>{{result}});
    }
};
