// Converts windows to the network's input, and its output to each window's mean logits.

constexpr int MAX_VIEW_COUNT = 8;

// Maps a position to a voxel index in another axis order. A flipped axis has a negative stride.
struct View {
    Int start, strides[3];

    INLINE unsigned index_of(Position p) const {
        return start + p.coordinates[0] * strides[0] + p.coordinates[1] * strides[1] +
               p.coordinates[2] * strides[2];
    }
};

// Sample s of a pass is view s % count of window s / count.
struct Views {
    Int count;
    View views[MAX_VIEW_COUNT];
};

// Converts channels-first f32 windows to the network's input tensor, and clears the overflow flags. `views`
// map the network's positions to the windows.
template <class T>
struct PackInput {
    Tensor<T> output;
    Views views;
    const float* windows;
    int* overflow_flags;

    INLINE void run() const {
        int c = first_channel<PACK_SIZE>(), window = blockIdx.y / views.count;
        if (c >= output.channel_stride) return;
        if (c == 0 && first_voxel() == 0) overflow_flags[window] = 0;
        View view = views.views[blockIdx.y % views.count];
        FOR_EACH_VOXEL(v, output) {
            const float* source = windows + (Int64)window * output.channels * output.voxel_count +
                                  view.index_of(output.position(v));
            FloatPack<PACK_SIZE> values = {};
            UNROLLED_FOR(i, PACK_SIZE)
                if (c + i < output.channels) values.elements[i] = source[(c + i) * output.voxel_count];
            output.store(v, c, values);
        }
    }
};

template <class T>
struct LogitType {
    typedef f32 Type;
};
template <>
struct LogitType<f16> {
    typedef f16 Type;
};

// Averages the logits over the views of a window, N channels per thread. blockIdx.y is the window, and
// `views` map its positions to the network's. The result has no channel padding. A window whose views take
// several passes keeps its partial sums in `sums` between them.
template <class T, int N>
struct UnpackOutput {
    Tensor<T> input;
    Views views;
    Int window_size[3], total_view_count, is_first_pass, is_last_pass;
    float* sums;
    typename LogitType<T>::Type* logits;
    int* overflow_flags;

    INLINE void run() const {
        int c = first_channel<N>();
        if (c >= input.channels) return;
        float view_weight = 1.0f / total_view_count, nonfinite = 0.0f;
        _Pragma("unroll 2") FOR_EACH_VOXEL(v, input) {
            Position position = input.unravel_index(v, window_size);
            Int64 offset = ((Int64)blockIdx.y * input.voxel_count + v) * input.channels + c;
            FloatPack<N> mean = {};
            if (!is_first_pass) mean = load_pack<N>(sums + offset).unpack();
            for (int view = 0; view < views.count; view++) {
                const T* sample = input.get_sample(blockIdx.y * views.count + view);
                auto x =
                    load_pack<N>(sample + (views.views[view].index_of(position) * input.channel_stride + c))
                        .unpack();
                UNROLLED_FOR(i, N) mean.elements[i] += view_weight * x.elements[i];
            }
            if (!is_last_pass) {
                *(Pack<f32, N>*)(sums + offset) = Pack<f32, N>::round(mean);
                continue;
            }
            auto packed = Pack<typename LogitType<T>::Type, N>::round(mean);
            *(decltype(packed)*)(logits + offset) = packed;
            mean = packed.unpack();
            UNROLLED_FOR(i, N) nonfinite += nan_if_nonfinite(mean.elements[i]);
        }
        if (nonfinite != 0.0f) overflow_flags[blockIdx.y] = 1;
    }
};
