// The element types, which device.cuh and the host emulator both use.

typedef long long Int64;
typedef float f32;
struct f16 {
    unsigned short bits;
};
struct bf16 {
    unsigned short bits;
};

#define UNROLLED_FOR(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

constexpr int WARP_THREADS = 32;
constexpr unsigned ALL_LANES = ~0u;
constexpr int MAX_BLOCK_THREADS = 256;
