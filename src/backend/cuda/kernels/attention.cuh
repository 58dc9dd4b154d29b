// Attention, with and without tensor cores.

// The voxel index of a token is origins[group] + offsets[token]. Each group has `count` tokens.
struct TokenGroups {
    const unsigned *origins, *offsets;
    Int count;
};

// The number of a head's value channels that one thread accumulates.
constexpr int TILE_CHANNELS = 32;

// Both attention kernels make one pass over the keys with an online softmax, so that no score matrix is
// stored. blockIdx.z selects a head and a tile of its value channels.
template <class T>
struct AttentionArgs {
    Tensor<T> output, queries, keys, values;
    TokenGroups query_tokens, key_tokens;
    Int head_count;
    double scale;
    // The bias matrices with layout (matrix, key, query), and the matrix index for each group and head.
    // Both are null if there is no bias.
    const float* biases;
    const unsigned* bias_indices;
};

// Attention without tensor cores, for f32 and for any head size. Each thread handles one query, so
// neighboring threads read the same keys and values.
template <class T>
struct PlainAttention {
    AttentionArgs<T> args;

    template <int N>
    INLINE void run_packed() const {
        const auto& [output, queries, keys, values, query_tokens, key_tokens, head_count, scale, biases,
                     bias_indices] = args;
        int key_channels = queries.channels / head_count, value_channels = output.channels / head_count;
        int tile_count = (value_channels + TILE_CHANNELS - 1) / TILE_CHANNELS, head = blockIdx.z / tile_count;
        int first = head * value_channels + blockIdx.z % tile_count * TILE_CHANNELS;
        int channel_count = min_int(TILE_CHANNELS, (head + 1) * value_channels - first);
        FOR_EACH_VOXEL(token, output) {
            unsigned group = token / (unsigned)query_tokens.count,
                     query = token % (unsigned)query_tokens.count;
            unsigned v = query_tokens.origins[group] + query_tokens.offsets[query];
            const float* bias = nullptr;
            if (biases)
                bias =
                    biases +
                    (Int64)bias_indices[group * head_count + head] * query_tokens.count * key_tokens.count +
                    query;
            float max_score = -3e38f, total = 0.0f, sums[TILE_CHANNELS] = {};
            for (int key = 0; key < key_tokens.count; key++) {
                unsigned source = key_tokens.origins[group] + key_tokens.offsets[key];
                float score = 0.0f;
                for (int c = head * key_channels; c < (head + 1) * key_channels; c += N) {
                    FloatPack<N> a = queries.template load<N>(v, c).unpack();
                    FloatPack<N> b = keys.template load<N>(source, c).unpack();
                    UNROLLED_FOR(i, N) score += a.elements[i] * b.elements[i];
                }
                score = score * (float)scale + nan_if_nonfinite(score) +
                        (bias ? bias[(Int64)key * query_tokens.count] : 0.0f);
                if (score > max_score) {
                    float rescale = expf(max_score - score);
                    UNROLLED_FOR(i, TILE_CHANNELS) sums[i] *= rescale;
                    total *= rescale;
                    max_score = score;
                }
                float weight = expf(score - max_score);
                total += weight;
                UNROLLED_FOR(k, TILE_CHANNELS / N)
                    if (k * N < channel_count) {
                        FloatPack<N> x = values.template load<N>(source, first + k * N).unpack();
                        UNROLLED_FOR(i, N) sums[k * N + i] += weight * x.elements[i];
                    }
            }
            T* result = output.address(v, 0);
            UNROLLED_FOR(i, TILE_CHANNELS)
                if (i < channel_count) from_f32(sums[i] / total, result[first + i]);
            for (int c = output.channels; blockIdx.z == 0 && c < output.channel_stride; c++)
                from_f32(0.0f, result[c]);
        }
    }

    INLINE void run() const {
        int pack_channels = args.head_count * PACK_SIZE;
        bool is_aligned =
            args.queries.channels % pack_channels == 0 && args.output.channels % pack_channels == 0;
        is_aligned ? run_packed<PACK_SIZE>() : run_packed<1>();
    }
};

// The number of queries of a block, and of keys that it stages at a time.
constexpr int ATTENTION_TILE = 64;
constexpr int ATTENTION_THREADS = 128;

// Attention on tensor cores. Each head has at most DIM key channels, and its key and value channel counts
// are multiples of PACK_SIZE. A warp handles 16 queries and DIM value channels. blockIdx.x selects a token
// group and a tile of its queries.
template <class T, int DIM>
struct TensorCoreAttention {
    AttentionArgs<T> args;

    // An odd number of packs per row avoids bank conflicts.
    static constexpr int PACKS = DIM / PACK_SIZE, ROW_PITCH = PACKS + 1,
                         TILE_PACKS = ATTENTION_TILE * ROW_PITCH;

    // Stages `channel_count` channels from `first_channel` on, for the tokens from `first_token` on. The
    // rest of the tile is zero.
    static INLINE void stage_tokens(Pack<T, PACK_SIZE>* tile, const Tensor<T>& tensor,
                                    const TokenGroups& tokens, int group, int first_token, int first_channel,
                                    int channel_count) {
        UNROLLED_FOR(k, ATTENTION_TILE * PACKS / ATTENTION_THREADS) {
            int index = threadIdx.x + k * ATTENTION_THREADS, row = index / PACKS,
                channel = index % PACKS * PACK_SIZE;
            unsigned voxel =
                tokens.origins[group] + tokens.offsets[min_int(first_token + row, tokens.count - 1)];
            bool is_valid = first_token + row < tokens.count && channel < channel_count;
            copy_pack_async(tile + row * ROW_PITCH + index % PACKS,
                            tensor.address(voxel, is_valid ? first_channel + channel : 0), is_valid);
        }
    }

    INLINE void run() const {
        const auto& [output, queries, keys, values, query_tokens, key_tokens, head_count, scale, biases,
                     bias_indices] = args;
        int lane = threadIdx.x % WARP_THREADS, warp = threadIdx.x / WARP_THREADS;
        int key_channels = queries.channels / head_count, value_channels = output.channels / head_count;
        int value_tile_count = (value_channels + DIM - 1) / DIM, head = blockIdx.z / value_tile_count;
        int first_value = head * value_channels + blockIdx.z % value_tile_count * DIM;
        int value_count = (head + 1) * value_channels - first_value;
        int query_tile_count = (query_tokens.count + ATTENTION_TILE - 1) / ATTENTION_TILE;
        int group = blockIdx.x / query_tile_count,
            first_query = blockIdx.x % query_tile_count * ATTENTION_TILE;
        auto *key_tile = (Pack<T, PACK_SIZE>*)get_shared_memory(), *value_tile = key_tile + TILE_PACKS;
        // This lane's offset for four matrices in the order of an A fragment, and of two B fragments.
        int a_offset = lane % 16 * ROW_PITCH + lane / 16,
            b_offset = (lane / 16 * 8 + lane % 8) * ROW_PITCH + lane / 8 % 2;

        stage_tokens(key_tile, queries, query_tokens, group, first_query, head * key_channels, key_channels);
        wait_for_copies();
        __syncthreads();
        uint4 query_fragments[DIM / 16];
        UNROLLED_FOR(k, DIM / 16)
            query_fragments[k] = load_matrices(key_tile + warp * 16 * ROW_PITCH + a_offset + 2 * k);

        // A lane holds two queries, which are indexed by `half`.
        int query = first_query + warp * 16 + lane / 4;
        const float* bias = biases;
        if (biases)
            bias += (Int64)bias_indices[group * head_count + head] * query_tokens.count * key_tokens.count;
        float max_scores[2] = {-3e38f, -3e38f}, totals[2] = {}, sums[DIM / 2] = {};
        for (int first_key = 0; first_key < key_tokens.count; first_key += ATTENTION_TILE) {
            __syncthreads();
            stage_tokens(key_tile, keys, key_tokens, group, first_key, head * key_channels, key_channels);
            stage_tokens(value_tile, values, key_tokens, group, first_key, first_value, value_count);
            // Score i belongs to query half i / 2 % 2 and to key get_key(i).
            auto get_key = [&](int i) { return first_key + i / 4 * 8 + lane % 4 * 2 + i % 2; };
            float scores[ATTENTION_TILE / 2] = {}, products[ATTENTION_TILE / 2] = {};
            if (bias)
                UNROLLED_FOR(i, ATTENTION_TILE / 2) {
                    scores[i] =
                        bias[(Int64)min_int(get_key(i), args.key_tokens.count - 1) * args.query_tokens.count +
                             min_int(query + i / 2 % 2 * 8, args.query_tokens.count - 1)];
                }
            wait_for_copies();
            __syncthreads();
            UNROLLED_FOR(pair, ATTENTION_TILE / 16)
                UNROLLED_FOR(k, DIM / 16) {
                    uint4 b = load_matrices(key_tile + pair * 16 * ROW_PITCH + b_offset + 2 * k);
                    warp_mma(products + 8 * pair, query_fragments[k], b.x, b.y, T());
                    warp_mma(products + 8 * pair + 4, query_fragments[k], b.z, b.w, T());
                }
            float new_max[2] = {max_scores[0], max_scores[1]};
            UNROLLED_FOR(i, ATTENTION_TILE / 2) {
                scores[i] += products[i] * (float)scale + nan_if_nonfinite(products[i]);
                if (get_key(i) >= key_tokens.count) scores[i] = __uint_as_float(0xff800000);
                new_max[i / 2 % 2] = fmaxf(new_max[i / 2 % 2], scores[i]);
            }
            UNROLLED_FOR(half, 2) {
                UNROLLED_FOR(bit, 2)
                    new_max[half] = fmaxf(new_max[half], __shfl_xor_sync(ALL_LANES, new_max[half], 1 << bit));
                float rescale = __expf(max_scores[half] - new_max[half]);
                max_scores[half] = new_max[half];
                totals[half] *= rescale;
                UNROLLED_FOR(i, DIM / 4) sums[i / 2 * 4 + 2 * half + i % 2] *= rescale;
            }
            UNROLLED_FOR(pair, ATTENTION_TILE / 16) {
                unsigned weights[4];
                UNROLLED_FOR(i, 4) {
                    float first = __expf(scores[8 * pair + 2 * i] - max_scores[i % 2]);
                    float second = __expf(scores[8 * pair + 2 * i + 1] - max_scores[i % 2]);
                    totals[i % 2] += first + second;
                    weights[i] = pack_pair(first, second, T());
                }
                uint4 a = {weights[0], weights[1], weights[2], weights[3]};
                UNROLLED_FOR(k, DIM / 16) {
                    uint4 b = load_transposed_matrices(value_tile + pair * 16 * ROW_PITCH + a_offset + 2 * k);
                    warp_mma(sums + 8 * k, a, b.x, b.y, T());
                    warp_mma(sums + 8 * k + 4, a, b.z, b.w, T());
                }
            }
        }
        UNROLLED_FOR(half, 2) {
            float factor = 1.0f / sum_over_lanes(totals[half], 4);
            if (query + 8 * half >= query_tokens.count) continue;
            unsigned voxel = query_tokens.origins[group] + query_tokens.offsets[query + 8 * half];
            UNROLLED_FOR(tile, PACKS) {
                FloatPack<2> result = {
                    {sums[4 * tile + 2 * half] * factor, sums[4 * tile + 2 * half + 1] * factor}};
                if (tile * PACK_SIZE < value_count)
                    output.store(voxel, first_value + tile * PACK_SIZE + lane % 4 * 2, result);
            }
        }
    }
};
