// Tensors, and the packs of channels in which kernels load and store them.

constexpr int PACK_SIZE = 8;

// A 32-bit integer in an 8-byte parameter field.
struct alignas(8) Int {
    int value, unused;
    INLINE operator int() const { return value; }
};

INLINE float to_f32(f32 x) { return x; }
INLINE void from_f32(float x, f32& output) { output = x; }
INLINE float to_f32(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE void from_f32(float x, bf16& output) { output.bits = pack_pair(x, 0.0f, bf16()); }
INLINE float2 unpack_pair(unsigned pair, bf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Returns 0 for a finite x, and NaN for infinity or NaN. Adding it to a result propagates an overflow.
INLINE float nan_if_nonfinite(float x) { return x * 0.0f; }

INLINE int min_int(int a, int b) { return a < b ? a : b; }

template <int N>
struct FloatPack {
    float elements[N];
};

// N consecutive channels as they are stored.
template <class T, int N, bool IN_PAIRS = sizeof(T) == 2 && N % 2 == 0>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T elements[N];

    INLINE FloatPack<N> unpack() const {
        FloatPack<N> values;
        UNROLLED_FOR(i, N) values.elements[i] = to_f32(elements[i]);
        return values;
    }

    static INLINE Pack round(FloatPack<N> values) {
        Pack packed;
        UNROLLED_FOR(i, N) from_f32(values.elements[i], packed.elements[i]);
        return packed;
    }
};

template <class T, int N>
struct alignas(2 * N) Pack<T, N, true> {
    unsigned pairs[N / 2];

    INLINE FloatPack<N> unpack() const {
        FloatPack<N> values;
        UNROLLED_FOR(i, N / 2) {
            float2 pair = unpack_pair(pairs[i], T());
            values.elements[2 * i] = pair.x;
            values.elements[2 * i + 1] = pair.y;
        }
        return values;
    }

    static INLINE Pack round(FloatPack<N> values) {
        Pack packed;
        UNROLLED_FOR(i, N / 2)
            packed.pairs[i] = pack_pair(values.elements[2 * i], values.elements[2 * i + 1], T());
        return packed;
    }
};

template <int N, class T>
INLINE Pack<T, N> load_pack(const T* address) {
    return *(const Pack<T, N>*)address;
}

// Starts a copy of one pack to shared memory, or of zeros if `is_valid` is false.
template <class T>
INLINE void copy_pack_async(Pack<T, PACK_SIZE>* shared, const void* global, bool is_valid) {
    UNROLLED_FOR(i, (int)sizeof(T) / 2) copy_async((uint4*)shared + i, (const uint4*)global + i, is_valid);
}

struct Position {
    int coordinates[3];
};

// The feature maps of a batch, in channels-last layout. Each voxel has `channel_stride` elements:
// `channels` values followed by zero padding. `voxel_count` and `size` are those of one sample, which
// has fewer than 2³¹ elements.
template <class T>
struct Tensor {
    T* data;
    Int channel_stride, channels, voxel_count, size[3];

    INLINE T* get_sample(unsigned sample) const {
        return data + (Int64)sample * (voxel_count * channel_stride);
    }

    INLINE T* address(unsigned voxel, int channel) const {
        return get_sample(blockIdx.y) + (voxel * channel_stride + channel);
    }

    template <int N>
    INLINE Pack<T, N> load(unsigned voxel, int channel) const {
        return load_pack<N>(address(voxel, channel));
    }

    // Rounds `values`, which start at `channel`, and zeroes those in the channel padding.
    template <int N>
    INLINE Pack<T, N> round(int channel, FloatPack<N> values) const {
        if (channel + N > channels) {
            UNROLLED_FOR(i, N) values.elements[i] = channel + i < channels ? values.elements[i] : 0.0f;
        }
        return Pack<T, N>::round(values);
    }

    template <int N>
    INLINE void store(unsigned voxel, int channel, FloatPack<N> values) const {
        *(Pack<T, N>*)address(voxel, channel) = round(channel, values);
    }

    INLINE Position position(unsigned voxel) const { return unravel_index(voxel, size); }

    INLINE unsigned voxel(int z, int y, int x) const { return (z * size[1] + y) * size[2] + x; }

    static INLINE Position unravel_index(unsigned index, const Int (&size)[3]) {
        unsigned height = size[1], width = size[2], row = index / width;
        return {{(int)(row / height), (int)(row % height), (int)(index % width)}};
    }
};

// In a voxelwise kernel, threadIdx.x and blockIdx.z select a pack of channels, and threadIdx.y and
// blockIdx.x select the first voxel.
template <int N>
INLINE int first_channel() {
    return (blockIdx.z * blockDim.x + threadIdx.x) * N;
}
INLINE unsigned first_voxel() { return blockIdx.x * blockDim.y + threadIdx.y; }
INLINE unsigned voxel_stride() { return gridDim.x * blockDim.y; }

#define FOR_EACH_VOXEL(v, tensor) \
    for (unsigned v = first_voxel(); v < (unsigned)(tensor).voxel_count; v += voxel_stride())

// Returns the sum of `value` over the lanes that differ from this one only in the bits from FIRST_BIT
// up to, but excluding, `end_bit`.
template <int FIRST_BIT = 1, class Value>
INLINE Value sum_over_lanes(Value value, int end_bit = WARP_THREADS) {
    _Pragma("unroll") for (int bit = FIRST_BIT; bit < WARP_THREADS; bit *= 2) {
        if (bit < end_bit) value += __shfl_xor_sync(ALL_LANES, value, bit);
    }
    return value;
}
