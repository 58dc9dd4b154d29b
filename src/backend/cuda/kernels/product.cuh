// The inner loop of a convolution: the product of staged voxels and staged weights.
//
// A warpgroup of 128 threads computes PATCHES patches by COLUMNS columns. A patch is 8 rows of 8 voxels,
// and the voxels of a row are consecutive packs in shared memory. Each step of the product multiplies two
// packs of each voxel, which may belong to different taps, with weights of layout (pack, column).
//
// Warp w holds rows 2w and 2w + 1 of each patch. In a lane, sums[patch][4 * tile + 2 * half + i] is voxel
// lane / 4 of row 2w + half, in column 8 * tile + 2 * (lane % 4) + i.

constexpr int WARPGROUP_THREADS = 128;
constexpr int MAX_STEPS = 64;

// The locations of the operands in shared memory. All offsets count packs.
struct ProductLayout {
    Int row_pitch, step_count;
    // The lower 16 bits are the offset of a step's first pack from the voxel, and the upper 16 bits are the
    // offset of its second pack from the first. This is the format of a `wgmma` matrix descriptor.
    Int steps[MAX_STEPS];
};

template <class T, int COLUMNS, int PATCHES>
struct Product {
    typedef Pack<T, PACK_SIZE> Unit;

    float sums[PATCHES][COLUMNS / 2];

    // `patch_offsets` locate the first voxel of each patch in `voxels`.
    INLINE void add(const ProductLayout& layout, const Unit* voxels, const int (&patch_offsets)[PATCHES],
                    const Unit* weights) {
        if constexpr (sizeof(T) == 4) {
            add_with_fma(layout, voxels, patch_offsets, weights);
        } else if (HAS_WARPGROUP_MMA) {
            add_with_warpgroup_mma(layout, voxels, patch_offsets, weights);
        } else {
            add_with_warp_mma(layout, voxels, patch_offsets, weights);
        }
    }

    // A matrix descriptor without swizzling has three fields in units of 16 bytes: the address in bits 0 to
    // 13, the offset between the two packs in bits 16 to 29, and the offset between groups of 8 voxels or
    // columns in bits 32 to 45.
    INLINE void add_with_warpgroup_mma(const ProductLayout& layout, const Unit* voxels,
                                       const int (&patch_offsets)[PATCHES], const Unit* weights) {
        auto describe = [](unsigned low, unsigned high) { return (unsigned long long)high << 32 | low; };
        unsigned voxel_address = to_shared_address(voxels) / 16 & 0x3fff;
        unsigned weight_address = (to_shared_address(weights) / 16 & 0x3fff) + (COLUMNS << 16);
        UNROLLED_FOR(patch, PATCHES)
            UNROLLED_FOR(i, COLUMNS / 2) pin_register(sums[patch][i]);
        _Pragma("unroll 1") for (int step = 0; step < layout.step_count; step++) {
            unsigned first = voxel_address + layout.steps[step];
            begin_warpgroup_mma();
            UNROLLED_FOR(patch, PATCHES) {
                warpgroup_mma(sums[patch], describe(first + patch_offsets[patch], layout.row_pitch),
                              describe(weight_address + step * 2 * COLUMNS, 8), T());
            }
        }
        wait_for_warpgroup_mma();
        UNROLLED_FOR(patch, PATCHES)
            UNROLLED_FOR(i, COLUMNS / 2) pin_register(sums[patch][i]);
    }

    INLINE void add_with_warp_mma(const ProductLayout& layout, const Unit* voxels,
                                  const int (&patch_offsets)[PATCHES], const Unit* weights) {
        int lane = threadIdx.x % WARP_THREADS, warp = threadIdx.x % WARPGROUP_THREADS / WARP_THREADS;
        voxels += (2 * warp + lane / 8 % 2) * layout.row_pitch + lane % 8;
        weights += lane / 8 % 2 * COLUMNS + lane / 16 * 8 + lane % 8;
        _Pragma("unroll 1") for (int step = 0; step < layout.step_count; step++) {
            int offset = (layout.steps[step] & 0xffff) + lane / 16 * (layout.steps[step] >> 16);
            uint4 a[PATCHES];
            UNROLLED_FOR(patch, PATCHES) a[patch] = load_matrices(voxels + patch_offsets[patch] + offset);
            UNROLLED_FOR(pair, COLUMNS / 16) {
                uint4 b = load_matrices(weights + step * 2 * COLUMNS + 16 * pair);
                UNROLLED_FOR(patch, PATCHES) {
                    warp_mma(sums[patch] + 8 * pair, a[patch], b.x, b.y, T());
                    warp_mma(sums[patch] + 8 * pair + 4, a[patch], b.z, b.w, T());
                }
            }
        }
    }

    INLINE void add_with_fma(const ProductLayout& layout, const Unit* voxels,
                             const int (&patch_offsets)[PATCHES], const Unit* weights) {
        int lane = threadIdx.x % WARP_THREADS, warp = threadIdx.x % WARPGROUP_THREADS / WARP_THREADS;
        voxels += 2 * warp * layout.row_pitch + lane / 4;
        weights += lane % 4 * 2;
        // Each iteration takes four of the 16 channels of a step.
        _Pragma("unroll 1") for (int quarter = 0; quarter < 4 * layout.step_count; quarter++) {
            int step = layout.steps[quarter / 4], offset = (step & 0xffff) + quarter / 2 % 2 * (step >> 16);
            Pack<f32, 4> a[PATCHES][2];
            UNROLLED_FOR(patch, PATCHES)
                UNROLLED_FOR(half, 2) {
                    const Unit& unit = voxels[patch_offsets[patch] + half * layout.row_pitch + offset];
                    a[patch][half] = load_pack<4>(unit.elements + quarter % 2 * 4);
                }
            UNROLLED_FOR(tile, COLUMNS / 8)
                UNROLLED_FOR(i, 2) {
                    Pack<f32, 4> b = load_pack<4>(weights[quarter / 2 * COLUMNS + 8 * tile + i].elements +
                                                  quarter % 2 * 4);
                    UNROLLED_FOR(patch, PATCHES)
                        UNROLLED_FOR(half, 2)
                            UNROLLED_FOR(k, 4)
                                sums[patch][4 * tile + 2 * half + i] +=
                                    a[patch][half].elements[k] * b.elements[k];
                }
        }
    }
};

// Repeats a product of 64 columns and two patches on random values, to measure the peak throughput.
template <class T>
struct RepeatProduct {
    ProductLayout layout;
    Int pack_count, repeat_count;
    float* result;

    INLINE void run() const {
        auto* shared = (Pack<T, PACK_SIZE>*)get_shared_memory();
        for (int index = threadIdx.x; index < pack_count; index += blockDim.x) {
            FloatPack<PACK_SIZE> values;
            UNROLLED_FOR(i, PACK_SIZE)
                values.elements[i] = (int)((index * PACK_SIZE + i) * 2654435761u) * 1e-10f;
            shared[index] = Pack<T, PACK_SIZE>::round(values);
        }
        fence_shared_writes();
        __syncthreads();
        Product<T, 64, 2> product = {};
        for (int i = 0; i < repeat_count; i++) product.add(layout, shared, {0, 64}, shared);
        float total = 0.0f;
        UNROLLED_FOR(patch, 2)
            UNROLLED_FOR(i, 32) total += product.sums[patch][i];
        *result = total;
    }
};
