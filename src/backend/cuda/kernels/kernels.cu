// The list of all kernels. generate_ptx.py compiles it to kernels.ptx.zst, and the mock GPU compiles it as
// host C++. No file includes a header of the CUDA toolkit.
//
// Each kernel takes one struct of 8-byte fields, which the Rust code fills in the same order. blockIdx.y is
// the sample: one view of one window of the batch. No kernel maps infinity or NaN to a finite value, so
// every overflow reaches UnpackOutput.

#ifndef HOST_EMULATOR
#include "types.cuh"
#include "device.cuh"
#endif
#include "tensor.cuh"
#include "elementwise.cuh"
#include "statistics.cuh"
#include "product.cuh"
#include "convolution.cuh"
#include "attention.cuh"
#include "voxelwise.cuh"
#include "windows.cuh"

#define SIMPLE_KERNEL(name, ...) KERNEL(name, MAX_BLOCK_THREADS, 1, __VA_ARGS__)
// Two blocks per multiprocessor limit a thread to 128 registers.
#define CONVOLUTION(T, COLUMNS, PATCHES) \
    KERNEL(Convolution##COLUMNS##x##PATCHES##_##T, MAX_BLOCK_THREADS, sizeof(T) == 2 ? 2 : 1, Convolution<T, COLUMNS, PATCHES>)

#define COMMON_KERNELS(T)                                                         \
    SIMPLE_KERNEL(PackInput_##T, PackInput<T>)                                    \
    SIMPLE_KERNEL(UnpackOutput1_##T, UnpackOutput<T, 1>)                          \
    SIMPLE_KERNEL(UnpackOutput2_##T, UnpackOutput<T, 2>)                          \
    SIMPLE_KERNEL(UnpackOutput8_##T, UnpackOutput<T, 8>)                          \
    SIMPLE_KERNEL(Apply_##T, Elementwise<T, PACK_SIZE, false, false>)             \
    SIMPLE_KERNEL(Combine_##T, Elementwise<T, PACK_SIZE, true, false>)            \
    SIMPLE_KERNEL(ApplyActivated_##T, Elementwise<T, PACK_SIZE, false, true>)     \
    SIMPLE_KERNEL(CombineActivated_##T, Elementwise<T, PACK_SIZE, true, true>)    \
    SIMPLE_KERNEL(ApplyUnaligned_##T, Elementwise<T, 1, false, false>)            \
    SIMPLE_KERNEL(ClearMoments_##T, ClearMoments)                                 \
    SIMPLE_KERNEL(AccumulateMoments_##T, AccumulateMoments<T>)                    \
    SIMPLE_KERNEL(PrepareTransform_##T, PrepareTransform<T>)                      \
    SIMPLE_KERNEL(GlobalPool_##T, GlobalPool<T>)                                  \
    SIMPLE_KERNEL(Resample_##T, Resample<T>)                                      \
    SIMPLE_KERNEL(MaxPool_##T, MaxPool<T>)                                        \
    SIMPLE_KERNEL(ChannelOp_##T, ChannelOp<T>)                                    \
    SIMPLE_KERNEL(AddConstant_##T, AddConstant<T>)                                \
    SIMPLE_KERNEL(PlainAttention_##T, PlainAttention<T>)                          \
    SIMPLE_KERNEL(RepeatProduct_##T, RepeatProduct<T>)                            \
    CONVOLUTION(T, 16, 4)                                                         \
    CONVOLUTION(T, 32, 1)                                                         \
    CONVOLUTION(T, 32, 4)                                                         \
    CONVOLUTION(T, 64, 2)

#define TENSOR_CORE_KERNELS(T)                                                    \
    CONVOLUTION(T, 32, 2)                                                         \
    CONVOLUTION(T, 64, 1)                                                         \
    CONVOLUTION(T, 128, 1)                                                        \
    KERNEL(Attention16_##T, ATTENTION_THREADS, 1, TensorCoreAttention<T, 16>)     \
    KERNEL(Attention32_##T, ATTENTION_THREADS, 1, TensorCoreAttention<T, 32>)     \
    KERNEL(Attention64_##T, ATTENTION_THREADS, 1, TensorCoreAttention<T, 64>)

// Each compilation selects the precisions by defining these macros.
#ifdef WITH_f16
COMMON_KERNELS(f16)
TENSOR_CORE_KERNELS(f16)
#endif
#ifdef WITH_bf16
COMMON_KERNELS(bf16)
TENSOR_CORE_KERNELS(bf16)
#endif
#ifdef WITH_f32
COMMON_KERNELS(f32)
#endif
