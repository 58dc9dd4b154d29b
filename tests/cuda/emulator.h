// Runs CUDA kernels on the host. It replaces src/backend/cuda/kernels/device.cuh.
//
// Each thread of a block is a coroutine, so barriers, shuffles, `ldmatrix` and `mma` have their real
// semantics. Each warp runs as far ahead as the barriers allow, shared memory starts as NaN, and an
// asynchronous copy or product takes effect only when it is awaited. A missing wait or barrier therefore
// gives a wrong result. The fragment layouts are those of NVIDIA's PTX ISA manual.

#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "../../src/backend/cuda/kernels/types.cuh"
#include "mock_gpu.h"

#define HOST_EMULATOR
#define INLINE inline
#define HAS_WARPGROUP_MMA (block.has_warpgroup_mma)
#define __syncthreads() synchronize_block(__FILE__, __LINE__)
#define __expf expf

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) double2 {
    double x, y;
};
struct alignas(16) int4 {
    int x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct Dim3 {
    unsigned x, y, z;
};

// Work runs under the driver's lock, so nothing here needs to be thread-local.
static Dim3 gridDim, blockDim, blockIdx, threadIdx;

struct Barrier {
    unsigned arrived_count, generation;
};

struct PendingProduct {
    float* sums;
    int column_count;
    unsigned long long a, b;
};

struct Thread {
    void* registers[5];
    bool is_finished, has_unfenced_copies;
    std::vector<std::pair<uint4*, uint4>> pending_copies;
    std::vector<PendingProduct> pending_products;
};

static struct {
    Thread threads[MAX_BLOCK_THREADS];
    unsigned thread_count, current_thread;
    Barrier barrier, warp_barriers[MAX_BLOCK_THREADS / WARP_THREADS];
    std::vector<uint4> shared_memory;
    void* scheduler[5];
    std::function<void()> kernel;
    bool has_warpgroup_mma;
    // The values of each 16-bit pattern in the type of the pending products.
    const float* pending_values;
    long defect;
    std::string skipped_barrier;
} block;

// Unlike swapcontext, this makes no system call.
[[gnu::noipa]] static void jump_to(void** registers) { __builtin_longjmp(registers, 1); }
[[gnu::noipa]] static void switch_context(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

inline Thread& get_thread() { return block.threads[block.current_thread]; }

// The last thread to arrive calls `on_complete` before any thread continues.
template <class Callback>
inline void wait_at(Barrier& barrier, unsigned thread_count, Callback on_complete) {
    unsigned generation = barrier.generation;
    if (++barrier.arrived_count == thread_count) {
        on_complete();
        barrier = {0, generation + 1};
    }
    while (barrier.generation == generation) switch_context(get_thread().registers, block.scheduler);
}

inline void synchronize_block(const char* file, int line) {
    if (!block.skipped_barrier.empty() &&
        (file + (":" + std::to_string(line))).ends_with(block.skipped_barrier))
        return;
    wait_at(block.barrier, block.thread_count, [] {});
}

// Calls `operation` once per warp, with a pointer to the `state` of each lane.
template <class State, class Operation>
inline void run_in_warp(State& state, Operation operation) {
    static State* states[MAX_BLOCK_THREADS];
    unsigned warp = block.current_thread / WARP_THREADS;
    states[block.current_thread] = &state;
    wait_at(block.warp_barriers[warp], WARP_THREADS, [&] { operation(states + warp * WARP_THREADS); });
}

template <class T>
inline T __shfl_sync(unsigned mask, T value, unsigned source_lane) {
    REQUIRE(mask == ALL_LANES && source_lane < WARP_THREADS);
    struct State {
        T value, result;
        unsigned source_lane;
    } state = {value, value, source_lane};
    run_in_warp(state, [](State** lanes) {
        for (int lane = 0; lane < WARP_THREADS; lane++)
            lanes[lane]->result = lanes[lanes[lane]->source_lane]->value;
    });
    return state.result;
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return __shfl_sync(mask, value, (block.current_thread % WARP_THREADS) ^ bits);
}

template <class T>
inline T __ldg(const T* address) {
    return *address;
}
inline void atomicAdd(double* address, double value) { *address += value; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline void* get_shared_memory() { return block.shared_memory.data(); }

// Aborts if the 16 bytes at `pointer` are not within the block's shared memory.
inline unsigned to_shared_address(const void* pointer) {
    size_t index = (const uint4*)pointer - block.shared_memory.data();
    REQUIRE(index < block.shared_memory.size());
    return 16 * index;
}

template <class Convert>
static std::vector<float> tabulate(Convert convert) {
    std::vector<float> values(1 << 16);
    for (unsigned bits = 0; bits < values.size(); bits++) values[bits] = convert(bits);
    return values;
}
static const auto F16_VALUES =
    tabulate([](unsigned short bits) { return (float)std::bit_cast<_Float16>(bits); });
static const auto BF16_VALUES = tabulate([](unsigned bits) { return __uint_as_float(bits << 16); });
inline const float* get_values(f16) { return F16_VALUES.data(); }
inline const float* get_values(bf16) { return BF16_VALUES.data(); }

inline float to_f32(f16 x) { return F16_VALUES[x.bits]; }
inline unsigned round_to_bits(float x, f16) { return std::bit_cast<unsigned short>((_Float16)x); }
inline unsigned round_to_bits(float x, bf16) {
    unsigned bits = std::bit_cast<unsigned>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline void from_f32(float x, f16& output) { output.bits = round_to_bits(x, f16()); }
inline float2 unpack_pair(unsigned pair, f16) { return {F16_VALUES[pair & 0xffff], F16_VALUES[pair >> 16]}; }
template <class T>
inline unsigned pack_pair(float low, float high, T type) {
    return round_to_bits(low, type) | round_to_bits(high, type) << 16;
}

// The destination is NaN until the copy is awaited.
inline void copy_async(uint4* shared, const uint4* global, bool is_valid) {
    to_shared_address(shared);
    uint4 value = *global;
    *shared = {~0u, ~0u, ~0u, ~0u};
    get_thread().pending_copies.push_back({shared, is_valid ? value : uint4{}});
}

inline void wait_for_copies() {
    Thread& thread = get_thread();
    for (auto [address, value] : thread.pending_copies) *address = value;
    thread.has_unfenced_copies |= !thread.pending_copies.empty();
    thread.pending_copies.clear();
}

template <bool TRANSPOSED>
inline uint4 load_matrices_as(const void* row) {
    struct State {
        const unsigned short* row;
        unsigned result[4];
    } state = {(const unsigned short*)row};
    to_shared_address(row);
    run_in_warp(state, [](State** lanes) {
        _Pragma("GCC unroll 32") for (int lane = 0; lane < WARP_THREADS; lane++) {
            _Pragma("GCC unroll 4") for (int matrix = 0; matrix < 4; matrix++) {
                auto get = [&](int row, int column) -> unsigned {
                    return lanes[8 * matrix + (TRANSPOSED ? column : row)]->row[TRANSPOSED ? row : column];
                };
                lanes[lane]->result[matrix] = get(lane / 4, lane % 4 * 2) | get(lane / 4, lane % 4 * 2 + 1)
                                                                                << 16;
            }
        }
    });
    return std::bit_cast<uint4>(state.result);
}
inline uint4 load_matrices(const void* row) { return load_matrices_as<false>(row); }
inline uint4 load_transposed_matrices(const void* row) { return load_matrices_as<true>(row); }

// Adds the product of `a` (row, k) and `b` (k, column) to four consecutive sums of each lane.
template <class GetSums>
inline void add_tile_product(const float (&a)[16][16], const float (&b)[16][8], GetSums get_sums) {
    typedef float Row __attribute__((vector_size(32), aligned(4)));
    Row products[16] = {{block.defect == 2 ? NAN : 0.0f}};
    for (int k = block.defect == 1; k < 16; k++) {
        _Pragma("GCC unroll 16") for (int row = 0; row < 16; row++) products[row] +=
            a[row][k] * *(const Row*)b[k];
    }
    _Pragma("GCC unroll 32") for (int lane = 0; lane < WARP_THREADS; lane++) {
        float* sums = get_sums(lane);
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) sums[i] +=
            products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

template <class T>
inline void warp_mma(float* c, uint4 a, unsigned b0, unsigned b1, T) {
    struct State {
        float* c;
        unsigned a[4], b[2];
    } state = {c, {a.x, a.y, a.z, a.w}, {b0, b1}};
    run_in_warp(state, [](State** lanes) {
        const float* values = get_values(T());
        float a[16][16], b[16][8];
        _Pragma("GCC unroll 32") for (int lane = 0; lane < WARP_THREADS; lane++) {
            _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++) {
                int group = lane / 4, k = lane % 4 * 2 + half;
                _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) a[group + i % 2 * 8][k + i / 2 * 8] =
                    values[lanes[lane]->a[i] >> 16 * half & 0xffff];
                for (int i = 0; i < 2; i++)
                    b[k + i * 8][group] = values[lanes[lane]->b[i] >> 16 * half & 0xffff];
            }
        }
        add_tile_product(a, b, [&](int lane) { return lanes[lane]->c; });
    });
}

inline void fence_shared_writes() { get_thread().has_unfenced_copies = false; }
inline void begin_warpgroup_mma() {}
inline void pin_register(float&) {}

template <class T, int COUNT>
inline void warpgroup_mma(float (&c)[COUNT], unsigned long long a, unsigned long long b, T type) {
    REQUIRE(!get_thread().has_unfenced_copies && ((a | b) & ~0x3fff3fff3fffull) == 0);
    block.pending_values = get_values(type);
    get_thread().pending_products.push_back({c, 2 * COUNT, a, b});
}

// Returns the 8 values from k = 8 * `half` on, in `row` of the matrix that `descriptor` describes.
inline const unsigned short* get_matrix_row(unsigned long long descriptor, int row, int half) {
    auto get_field = [&](int index) { return descriptor >> 16 * index & 0x3fff; };
    return (const unsigned short*)&block.shared_memory.at(get_field(0) + half * get_field(1) +
                                                          row / 8 * get_field(2) + row % 8);
}

inline void wait_for_warpgroup_mma() {
    run_in_warp(get_thread().pending_products, [](std::vector<PendingProduct>** lanes) {
        int first_row = block.current_thread / WARP_THREADS % 4 * 16;
        for (size_t index = 0; index < lanes[0]->size(); index++) {
            PendingProduct product = (*lanes[0])[index];
            float a[16][16], b[16][8];
            for (int i = 0; i < 32; i++) {
                REQUIRE(lanes[i]->at(index).a == product.a && (*lanes[i])[index].b == product.b);
                const unsigned short* row = get_matrix_row(product.a, first_row + i / 2, i % 2);
                _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) a[i / 2][i % 2 * 8 + k] =
                    block.pending_values[row[k]];
            }
            for (int tile = 0; tile < product.column_count / 8; tile++) {
                for (int i = 0; i < 16; i++) {
                    const unsigned short* column = get_matrix_row(product.b, 8 * tile + i / 2, i % 2);
                    _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) b[i % 2 * 8 + k][i / 2] =
                        block.pending_values[column[k]];
                }
                add_tile_product(a, b, [&](int lane) { return (*lanes[lane])[index].sums + 4 * tile; });
            }
        }
    });
    get_thread().pending_products.clear();
}

// The body of each coroutine, which runs one thread of every block.
[[noreturn]] static void run_thread() {
    while (true) {
        switch_context(get_thread().registers, block.scheduler);
        block.kernel();
        REQUIRE(get_thread().pending_products.empty());
        get_thread().pending_copies.clear();
        get_thread().has_unfenced_copies = false;
        get_thread().is_finished = true;
    }
}

[[gnu::noipa]] static void create_coroutine() {
    constexpr size_t STACK_BYTES = 1 << 16;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, run_thread, 0);
    if (!__builtin_setjmp(block.scheduler)) setcontext(&context);
}

// Runs a warp until each of its threads has finished or waits for another warp. Returns whether all have
// finished.
static bool run_warp(unsigned warp) {
    unsigned first = warp * WARP_THREADS, end = std::min(first + WARP_THREADS, block.thread_count);
    for (unsigned previous = ~0u;
         previous != block.warp_barriers[warp].generation + block.barrier.generation;) {
        previous = block.warp_barriers[warp].generation + block.barrier.generation;
        for (block.current_thread = end; block.current_thread-- > first;) {
            threadIdx = {block.current_thread % blockDim.x, block.current_thread / blockDim.x, 0};
            if (!get_thread().is_finished) switch_context(block.scheduler, get_thread().registers);
        }
    }
    return std::all_of(block.threads + first, block.threads + end,
                       [](Thread& thread) { return thread.is_finished; });
}

// Blocks and threads run in reverse order, so that an out-of-range write into a later thread's output is not
// overwritten by that thread.
static void run_grid(Dim3 grid, Dim3 block_size, size_t shared_bytes) {
    static unsigned coroutine_count = 0;
    gridDim = grid, blockDim = block_size, block.thread_count = block_size.x * block_size.y;
    for (; coroutine_count < block.thread_count; coroutine_count++) {
        block.current_thread = coroutine_count;
        create_coroutine();
    }
    for (unsigned index = grid.x * grid.y * grid.z; index-- > 0;) {
        blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
        block.shared_memory.assign(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u});
        for (unsigned thread = 0; thread < block.thread_count; thread++)
            block.threads[thread].is_finished = false;
        for (bool is_finished = false; !is_finished;) {
            unsigned generation = block.barrier.generation;
            is_finished = true;
            for (unsigned warp = (block.thread_count - 1) / WARP_THREADS + 1; warp-- > 0;)
                is_finished &= run_warp(warp);
            bool is_deadlocked = !is_finished && generation == block.barrier.generation;
            REQUIRE(!is_deadlocked);
        }
    }
}
