//! The memory layout of feature maps, and the release of memory that loading has freed.

use super::simd::CACHE_LINE_LEN;
use crate::graph::TensorShape;

/// Returns freed heap memory to the operating system. glibc would keep the unpacked weights'
/// memory resident, although the arenas and the slab, which are mapped directly, cannot reuse it.
pub fn release_freed_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature, and the function is thread-safe with no preconditions.
        unsafe extern "C" {
            safe fn malloc_trim(padding_bytes: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// Returns the stride for rows of `len` values.
///
/// It includes at least one vector of padding, so that the last access may overrun the row, and is
/// an odd number of cache lines, so that consecutive rows map to different cache sets.
pub fn padded_row_stride(len: usize) -> usize {
    ((len.div_ceil(CACHE_LINE_LEN) + 1) | 1) * CACHE_LINE_LEN
}

/// The shape and strides of a channels-last feature map.
///
/// Kernels load and store full vectors. The lanes after a voxel's last channel contain unspecified
/// values, possibly those of the next voxel, and no kernel lets them affect a real channel.
#[derive(Clone, Copy, Debug)]
pub struct TensorLayout {
    pub shape: TensorShape,
    /// The plane, row and voxel strides, in f32 values.
    pub strides: [usize; 3],
}

impl TensorLayout {
    /// `voxel_stride` is the distance between adjacent voxels, and at least the channel count.
    pub fn new(shape: TensorShape, voxel_stride: usize) -> TensorLayout {
        let row_stride = padded_row_stride(shape.size[2] * voxel_stride);
        TensorLayout {
            shape,
            strides: [padded_row_stride(shape.size[1] * row_stride), row_stride, voxel_stride],
        }
    }

    pub fn len(&self) -> usize {
        self.shape.size[0] * self.strides[0]
    }

    #[inline(always)]
    pub fn offset(&self, [z, y, x]: [usize; 3]) -> usize {
        z * self.strides[0] + y * self.strides[1] + x * self.strides[2]
    }
}

/// A pointer to a feature map, shared by the tasks of one kernel launch.
#[derive(Clone, Copy)]
pub struct TensorPtr {
    pub data: *mut f32,
    pub layout: TensorLayout,
}

// SAFETY: the inputs of an op do not overlap its output and are only read while it runs, and its
// tasks write disjoint parts of the output.
unsafe impl Sync for TensorPtr {}

impl TensorPtr {
    /// Returns the address of the first channel of the voxel at `position`.
    #[inline(always)]
    pub fn voxel_ptr(&self, position: [usize; 3]) -> *mut f32 {
        self.data.wrapping_add(self.layout.offset(position))
    }
}

/// A pointer to consecutive voxels of one row.
#[derive(Clone, Copy)]
pub struct RowPtr {
    pub data: *mut f32,
    /// The distance between adjacent voxels, in f32 values.
    pub stride: usize,
}

impl RowPtr {
    #[inline(always)]
    pub fn new(data: *mut f32, stride: usize) -> RowPtr {
        RowPtr { data, stride }
    }
}
