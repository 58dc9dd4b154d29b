// Resampling, pooling, softmax, layer normalization and position embeddings.

struct alignas(16) Tap {
    int index[2];
    float weight[2];
};

// Resizes, pads or crops. `taps` has the two input indices and weights for each output position of each
// axis.
template <class T>
struct Resample {
    Tensor<T> output, input;
    const Tap* taps[3];

    INLINE void run() const {
        int c = first_channel<PACK_SIZE>();
        if (c >= output.channel_stride) return;
        FOR_EACH_VOXEL(v, output) {
            Position p = output.position(v);
            Tap z = taps[0][p.coordinates[0]], y = taps[1][p.coordinates[1]], x = taps[2][p.coordinates[2]];
            FloatPack<PACK_SIZE> sum = {};
            UNROLLED_FOR(corner, 8) {
                int k = corner >> 2, j = corner >> 1 & 1, n = corner & 1;
                float weight = z.weight[k] * y.weight[j] * x.weight[n];
                if (weight == 0.0f) continue;
                unsigned source = input.voxel(z.index[k], y.index[j], x.index[n]);
                FloatPack<PACK_SIZE> values = input.template load<PACK_SIZE>(source, c).unpack();
                UNROLLED_FOR(i, PACK_SIZE) sum.elements[i] += weight * values.elements[i];
            }
            output.store(v, c, sum);
        }
    }
};

template <class T>
struct MaxPool {
    Tensor<T> output, input;
    Int kernel[3], stride[3], dilation[3], pad[3];

    // Returns the input position that kernel element `tap` reads for `p`, or -1 in the padding.
    INLINE int find_input(Position p, int axis, int tap) const {
        int position = p.coordinates[axis] * stride[axis] + tap * dilation[axis] - pad[axis];
        return position >= 0 && position < input.size[axis] ? position : -1;
    }

    INLINE void run() const {
        int c = first_channel<PACK_SIZE>();
        if (c >= output.channel_stride) return;
        FOR_EACH_VOXEL(v, output) {
            Position p = output.position(v);
            FloatPack<PACK_SIZE> maximum;
            UNROLLED_FOR(i, PACK_SIZE) maximum.elements[i] = __uint_as_float(0xff800000);
            for (int k = 0; k < kernel[0]; k++) {
                for (int j = 0, z = find_input(p, 0, k); z >= 0 && j < kernel[1]; j++) {
                    for (int n = 0, y = find_input(p, 1, j); y >= 0 && n < kernel[2]; n++) {
                        int x = find_input(p, 2, n);
                        if (x < 0) continue;
                        auto values = input.template load<PACK_SIZE>(input.voxel(z, y, x), c).unpack();
                        UNROLLED_FOR(i, PACK_SIZE) {
                            float value = values.elements[i], previous = maximum.elements[i];
                            maximum.elements[i] =
                                (value > previous ? value : previous) + nan_if_nonfinite(value);
                        }
                    }
                }
            }
            output.store(v, c, maximum);
        }
    }
};

enum ChannelOpKind { SOFTMAX, LOG_SOFTMAX, LAYER_NORM };

// Softmax, log softmax or layer norm over the channels. The blockDim.x threads of a row, which are a power
// of two up to a warp, share one voxel. The transform of `output` is applied to the result.
template <class T>
struct ChannelOp {
    Operand<T> output;
    Tensor<T> input;
    Int kind;
    double epsilon;

    template <class Visit>
    INLINE void for_each_channel(unsigned v, Visit visit) const {
        for (int c = first_channel<PACK_SIZE>(); c < input.channels; c += blockDim.x * PACK_SIZE) {
            FloatPack<PACK_SIZE> x = input.template load<PACK_SIZE>(v, c).unpack();
            UNROLLED_FOR(i, PACK_SIZE)
                if (c + i < input.channels) visit(x.elements[i]);
        }
    }

    INLINE void run() const {
        // A row past the end repeats the last voxel, because every lane must take part in the shuffles.
        unsigned v = min_int(first_voxel(), input.voxel_count - 1);
        float center = 0.0f, sum = 0.0f;
        if (kind == LAYER_NORM) {
            for_each_channel(v, [&](float x) { center += x; });
            center = sum_over_lanes(center, blockDim.x) / input.channels;
            for_each_channel(v, [&](float x) { sum += (x - center) * (x - center); });
            sum = sqrtf(sum_over_lanes(sum, blockDim.x) / input.channels + (float)epsilon);
        } else {
            center = to_f32(*input.address(v, 0));
            for_each_channel(v, [&](float x) { center = fmaxf(center, x); });
            for (unsigned bit = 1; bit < blockDim.x; bit *= 2)
                center = fmaxf(center, __shfl_xor_sync(ALL_LANES, center, bit));
            for_each_channel(v, [&](float x) { sum += expf(x - center) + nan_if_nonfinite(x); });
            sum = sum_over_lanes(sum, blockDim.x);
        }
        if (v != first_voxel()) return;
        float factor = kind == LOG_SOFTMAX ? 1.0f : 1.0f / sum,
              offset = kind == LOG_SOFTMAX ? logf(sum) : 0.0f;
        for (int c = first_channel<PACK_SIZE>(); c < input.channel_stride; c += blockDim.x * PACK_SIZE) {
            FloatPack<PACK_SIZE> x = input.template load<PACK_SIZE>(v, c).unpack();
            UNROLLED_FOR(i, PACK_SIZE) {
                float distance = x.elements[i] - center;
                x.elements[i] = (kind == SOFTMAX ? expf(distance) : distance) * factor - offset;
            }
            if (output.table) x = output.template load_transform<PACK_SIZE>(c).apply(x);
            output.tensor.store(v, c, x);
        }
    }
};

// Adds `values`, with layout (voxel, output.channels), to every window.
template <class T>
struct AddConstant {
    Tensor<T> output, input;
    const float* values;

    INLINE void run() const {
        int c = first_channel<PACK_SIZE>();
        if (c >= output.channel_stride) return;
        FOR_EACH_VOXEL(v, output) {
            FloatPack<PACK_SIZE> x = input.template load<PACK_SIZE>(v, c).unpack();
            UNROLLED_FOR(i, PACK_SIZE)
                x.elements[i] += values[v * output.channels + min_int(c + i, output.channels - 1)];
            output.store(v, c, x);
        }
    }
};
