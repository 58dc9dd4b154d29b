// Elementwise operations, and the kernel that applies them in a separate pass.

// Scale, shift and leaky ReLU for N consecutive channels.
template <int N>
struct Transform {
    Pack<f32, N> scale, shift, slope;

    INLINE FloatPack<N> apply(FloatPack<N> values) const {
        UNROLLED_FOR(i, N) {
            float x = values.elements[i] * scale.elements[i] + shift.elements[i];
            values.elements[i] = x > 0.0f ? x : x * slope.elements[i];
        }
        return values;
    }
};

// A tensor and the transform that is applied while reading it.
template <class T>
struct Operand {
    Tensor<T> tensor;
    // A row of scales, one of shifts and one of slopes, each of tensor.channel_stride values that are zero
    // in the channel padding. Null if there is no transform.
    const float* table;
    // The offset between the tables of consecutive samples, which is 0 for a constant transform.
    Int table_stride;

    template <int N>
    INLINE Transform<N> load_transform(int channel) const {
        const float* scale = table + (blockIdx.y * table_stride + channel);
        return {load_pack<N>(scale), load_pack<N>(scale + tensor.channel_stride),
                load_pack<N>(scale + 2 * tensor.channel_stride)};
    }
};

enum Activation {
    IDENTITY,
    LEAKY_RELU,
    ELU,
    SIGMOID,
    TANH,
    ERF,
    GELU,
    GELU_TANH,
    HARD_SWISH,
    CLIP,
    SQRT,
    RECIPROCAL,
    EXP
};

INLINE float apply_gelu(float x) { return 0.5f * x * (1.0f + erff(0.70710678f * x)); }

// Applies any activation after LEAKY_RELU in the enum. `first` and `second` are its parameters.
INLINE float apply_activation(int activation, float x, float first, float second) {
    switch (activation) {
        case ELU:
            return x > 0.0f ? x : first * expm1f(x);
        case SIGMOID:
            return 1.0f / (1.0f + expf(-x));
        case TANH:
            return tanhf(x);
        case ERF:
            return erff(x);
        case GELU:
            return apply_gelu(x);
        case GELU_TANH:
            return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case HARD_SWISH:
            return x * fminf(fmaxf(x / 6.0f + 0.5f, 0.0f), 1.0f);
        case CLIP:
            return fminf(fmaxf(x, first), second);
        case SQRT:
            return sqrtf(x);
        case RECIPROCAL:
            return 1.0f / x;
        default:
            return expf(x);
    }
}

// The operations that follow the transform of a pass: an addition or multiplication, then an activation.
template <class T>
struct Epilogue {
    // The second operand of the binary operation, whose data is null if there is none.
    Operand<T> other;
    Int is_multiply, activation;
    // The per-channel slopes of LEAKY_RELU, including the channel padding.
    const float* slopes;
    double parameters[2];

    template <int N>
    INLINE FloatPack<N> combine(FloatPack<N> x, FloatPack<N> y) const {
        UNROLLED_FOR(i, N)
            x.elements[i] = is_multiply ? x.elements[i] * y.elements[i] : x.elements[i] + y.elements[i];
        return x;
    }
};

template <int N>
INLINE FloatPack<N> apply_leaky_relu(FloatPack<N> x, Pack<f32, N> slope) {
    UNROLLED_FOR(i, N)
        x.elements[i] = x.elements[i] > 0.0f ? x.elements[i] : x.elements[i] * slope.elements[i];
    return x;
}

// Applies the transform of `operand` and then `epilogue`, whose second operand is broadcast if it has a
// single channel or a single voxel. The kernel writes `write_count` elements of each voxel, N at a time,
// and may run in place. The binary operation is compiled in only if BINARY, and activations after
// LEAKY_RELU only if ACTIVATED, which keeps the common variants small.
template <class T, int N, bool BINARY, bool ACTIVATED>
struct Elementwise {
    Tensor<T> output;
    Int write_count;
    Operand<T> operand;
    Epilogue<T> epilogue;

    INLINE void run() const {
        // The number of voxels whose loads are in flight at once.
        constexpr int UNROLL = ACTIVATED ? 1 : BINARY ? 2 : 4;
        int c = first_channel<N>();
        if (c >= write_count) return;
        const Operand<T>& other = epilogue.other;
        bool broadcast_channels = other.tensor.channels == 1,
             broadcast_voxels = other.tensor.voxel_count == 1;
        int source_channel = min_int(c, operand.tensor.channel_stride - N),
            other_channel = broadcast_channels ? 0 : source_channel;
        Transform<N> transform = {}, other_transform = {};
        Pack<f32, N> slope = {};
        if (operand.table) transform = operand.template load_transform<N>(source_channel);
        if (BINARY && other.table) other_transform = other.template load_transform<N>(other_channel);
        if (epilogue.slopes) slope = load_pack<N>(epilogue.slopes + source_channel);
        unsigned voxel_count = output.voxel_count, step = voxel_stride();
        for (unsigned v = first_voxel(); v < voxel_count; v += UNROLL * step) {
            Pack<T, N> packs[UNROLL], other_packs[UNROLL];
            UNROLLED_FOR(k, UNROLL) {
                if (v + k * step >= voxel_count) continue;
                packs[k] = operand.tensor.template load<N>(v + k * step, source_channel);
                if (BINARY)
                    other_packs[k] =
                        other.tensor.template load<N>(broadcast_voxels ? 0 : v + k * step, other_channel);
            }
            UNROLLED_FOR(k, UNROLL) {
                if (v + k * step >= voxel_count) continue;
                FloatPack<N> x = packs[k].unpack();
                if (operand.table) x = transform.apply(x);
                if (BINARY) {
                    FloatPack<N> y = other_packs[k].unpack();
                    if (other.table) y = other_transform.apply(y);
                    UNROLLED_FOR(i, N) y.elements[i] = broadcast_channels ? y.elements[0] : y.elements[i];
                    x = epilogue.combine(x, y);
                }
                if (ACTIVATED) {
                    UNROLLED_FOR(i, N) {
                        x.elements[i] = nan_if_nonfinite(x.elements[i]) +
                                        apply_activation(epilogue.activation, x.elements[i],
                                                         epilogue.parameters[0], epilogue.parameters[1]);
                    }
                } else if (epilogue.activation == LEAKY_RELU) {
                    x = apply_leaky_relu(x, slope);
                }
                output.store(v + k * step, c, x);
            }
        }
    }
};
