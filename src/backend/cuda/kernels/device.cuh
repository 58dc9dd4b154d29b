// The PTX instructions that the kernels use. This is the only device-specific file:
// tests/cuda/emulator.h implements the same functions for the host.

#define INLINE __device__ __forceinline__

// `wgmma` exists only on the target sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUP_MMA true
#else
#define HAS_WARPGROUP_MMA false
#endif

#define KERNEL(name, max_threads, min_blocks, ...)                           \
    extern "C" __global__ void __launch_bounds__(max_threads, min_blocks)    \
        name(const __grid_constant__ __VA_ARGS__ kernel) {                   \
        kernel.run();                                                        \
    }

INLINE void* get_shared_memory() {
    extern __shared__ __align__(128) uint4 shared_memory[];
    return shared_memory;
}

INLINE unsigned to_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE float to_f32(f16 x) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
    return result;
}

INLINE void from_f32(float x, f16& output) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(output.bits) : "f"(x)); }

// Rounds two values to T. `low` is in the lower half of the result.
INLINE unsigned pack_pair(float low, float high, f16) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

INLINE float2 unpack_pair(unsigned pair, f16) {
    float2 values;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

#if __CUDA_ARCH__ >= 800

INLINE unsigned pack_pair(float low, float high, bf16) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Starts a copy of 16 bytes, or of zeros if `is_valid` is false. `global` must be a valid address.
INLINE void copy_async(uint4* shared, const uint4* global, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to_shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(is_valid ? 16 : 0)
                 : "memory");
}

// Waits for the copies that this thread has started.
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

// The sm_75 target has no bf16 kernels.
__device__ unsigned pack_pair(float low, float high, bf16);

INLINE void copy_async(uint4* shared, const uint4* global, bool is_valid) {
    *shared = is_valid ? __ldg(global) : uint4{};
}

INLINE void wait_for_copies() {}

#endif

// Loads four 8×8 matrices of 16-bit values. Lane l passes row l % 8 of matrix l / 8, and receives
// columns 2 * (l % 4) and the next of row l / 4 of each matrix.
INLINE uint4 load_matrices(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(to_shared_address(row)) : "memory");
    return m;
}

// Like load_matrices, but transposes each matrix.
INLINE uint4 load_transposed_matrices(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(to_shared_address(row)) : "memory");
    return m;
}

// Adds the product of A (16×16) and B (16×8) to C. With g = lane / 4 and k = 2 * (lane % 4), and two
// consecutive values of k in each register:
//   a = A[g][k], A[g + 8][k], A[g][k + 8], A[g + 8][k + 8];  b0 = B[k][g], b1 = B[k + 8][g];
//   c = C[g][k], C[g][k + 1], C[g + 8][k], C[g + 8][k + 1].
#if __CUDA_ARCH__ >= 800
#define DEFINE_WARP_MMA(T)                                                                                \
    INLINE void warp_mma(float* c, uint4 a, unsigned b0, unsigned b1, T) {                                \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "                                    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                              \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                                  \
    }
DEFINE_WARP_MMA(f16)
DEFINE_WARP_MMA(bf16)
#else
INLINE void warp_mma(float* c, uint4 a, unsigned b0, unsigned b1, f16) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

#if HAS_WARPGROUP_MMA

// Makes this thread's writes to shared memory visible to `warpgroup_mma`, after the next barrier.
INLINE void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Must precede the first `warpgroup_mma` after any other access to its accumulators.
INLINE void begin_warpgroup_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wait_for_warpgroup_mma() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving an access to `accumulator` across the two functions above.
INLINE void pin_register(float& accumulator) { asm volatile("" : "+f"(accumulator) :: "memory"); }

#define SUMS_8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                               \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Starts adding the product of A (64×16) and B (16×N) to C. `a` and `b` are matrix descriptors. Each
// of the four warps holds 16 rows of C, as N / 8 tiles with the layout of warp_mma.
#define DEFINE_WARPGROUP_MMA(T, N, COUNT, DESCRIPTORS)                                                \
    INLINE void warpgroup_mma(float (&c)[COUNT], unsigned long long a, unsigned long long b, T) {     \
        asm volatile("{.reg .pred add; setp.eq.b32 add, 0, 0;"                                        \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T                      \
                     " {" NAMES_##COUNT "}, " DESCRIPTORS ", add, 1, 1, 0, 0;}"                       \
                     : SUMS_##COUNT(0) : "l"(a), "l"(b));                                             \
    }
#define DEFINE_WARPGROUP_MMAS(T)                   \
    DEFINE_WARPGROUP_MMA(T, 16, 8, "%8, %9")       \
    DEFINE_WARPGROUP_MMA(T, 32, 16, "%16, %17")    \
    DEFINE_WARPGROUP_MMA(T, 64, 32, "%32, %33")    \
    DEFINE_WARPGROUP_MMA(T, 128, 64, "%64, %65")
DEFINE_WARPGROUP_MMAS(f16)
DEFINE_WARPGROUP_MMAS(bf16)

#else

// Never called on this target.
INLINE void fence_shared_writes() {}
INLINE void begin_warpgroup_mma() {}
INLINE void wait_for_warpgroup_mma() {}
INLINE void pin_register(float&) {}
template <class T>
INLINE void warpgroup_mma(float*, unsigned long long, unsigned long long, T) {}

#endif
