//! A box of voxels in memory, which keeps the sample type of its file.

use std::{
    array,
    io::{self, Read},
};

use bytemuck::Pod;
use half::f16;
use ndarray::{Array4, ArrayViewMut4};
use num_traits::AsPrimitive;

use super::{
    Source,
    sample_type::{SampleType, convert_byte_order, with_types},
};
use crate::{
    error::{Error, Result, error},
    system::thread_pool::check_cancelled,
};

/// A size or position with the axes (channel, depth, height, width).
pub type Shape = [usize; 4];

/// The axes of a [`Shape`] in the order in which a file stores them, slowest first.
pub type StorageOrder = [usize; 4];
pub const PLANAR: StorageOrder = [0, 1, 2, 3];
pub const INTERLEAVED: StorageOrder = [1, 2, 3, 0];

/// Returns the error for a truncated or damaged file. `cause` describes the defect.
pub fn corrupt_file_error(cause: impl std::fmt::Display) -> Error {
    error!(
        CorruptFile,
        "the file is truncated or corrupt ({}); copy or save it again",
        cause.to_string().trim()
    )
}

/// Allocates `len` zeros. The operating system commits each page only when it is first written.
pub fn try_allocate_zeros<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "the {len} values of the image do not fit in memory"))
}

pub enum TypedArray {
    U8(Array4<u8>),
    I8(Array4<i8>),
    U16(Array4<u16>),
    I16(Array4<i16>),
    F32(Array4<f32>),
}

/// Evaluates `$body` with `$array` bound to the array of a [`TypedArray`].
macro_rules! with_values {
    ($values:expr, $array:ident => $body:expr) => {
        match $values {
            TypedArray::U8($array) => $body,
            TypedArray::I8($array) => $body,
            TypedArray::U16($array) => $body,
            TypedArray::I16($array) => $body,
            TypedArray::F32($array) => $body,
        }
    };
}
pub(crate) use with_values;

pub struct VoxelBuffer {
    pub values: TypedArray,
    /// `None` is the identity.
    pub scaling: Option<Scaling>,
}

/// The linear function that converts stored values to real values.
#[derive(Clone, Copy, PartialEq)]
pub struct Scaling {
    pub slope: f64,
    pub intercept: f64,
}

impl Scaling {
    pub const IDENTITY: Scaling = Scaling { slope: 1.0, intercept: 0.0 };
}

macro_rules! from_arrays {
    ($($name:ident $type:ty),+) => {$(
        impl From<Array4<$type>> for VoxelBuffer {
            fn from(array: Array4<$type>) -> VoxelBuffer {
                VoxelBuffer { values: TypedArray::$name(array), scaling: None }
            }
        }
    )+};
}
from_arrays!(U8 u8, I8 i8, U16 u16, I16 i16, F32 f32);

pub fn apply_scaling(value: f32, Scaling { slope, intercept }: Scaling) -> f32 {
    (f64::from(value) * slope + intercept) as f32
}

/// Reads the next `len` samples of `stream`, and calls `visit` for each batch of them.
pub fn for_each_sample_batch<T: Pod>(
    stream: &mut dyn Read,
    mut len: usize,
    big_endian: bool,
    mut visit: impl FnMut(&[T]) -> Result<()>,
) -> Result<()> {
    let mut batch = vec![T::zeroed(); len.min(1 << 17)];
    while len > 0 {
        batch.truncate(len);
        read_samples_into(stream, &mut batch, big_endian)?;
        visit(&batch)?;
        len -= batch.len();
    }
    Ok(())
}

fn read_samples_into<T: Pod>(
    stream: &mut dyn Read,
    values: &mut [T],
    big_endian: bool,
) -> Result<()> {
    check_cancelled()?;
    let bytes = bytemuck::cast_slice_mut(values);
    stream.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => corrupt_file_error("it ends before its last voxel"),
        _ if error.raw_os_error().is_some() => error.into(),
        _ => corrupt_file_error(error),
    })?;
    convert_byte_order(bytes, size_of::<T>(), big_endian);
    Ok(())
}

fn read_converted_samples<Stored, InMemory>(
    stream: &mut dyn Read,
    len: usize,
    big_endian: bool,
) -> Result<Vec<InMemory>>
where
    Stored: Pod + AsPrimitive<InMemory>,
    InMemory: Pod,
{
    let mut values = try_allocate_zeros::<InMemory>(len)?;
    if std::any::TypeId::of::<Stored>() == std::any::TypeId::of::<InMemory>() {
        values
            .chunks_mut(1 << 19)
            .try_for_each(|batch| read_samples_into(stream, batch, big_endian))?;
        return Ok(values);
    }
    let mut remaining = values.iter_mut();
    for_each_sample_batch(stream, len, big_endian, |batch: &[Stored]| {
        batch.iter().zip(&mut remaining).for_each(|(stored, value)| *value = stored.as_());
        Ok(())
    })?;
    Ok(values)
}

impl VoxelBuffer {
    /// Wraps `values`, whose axes are in `storage_order`, without copying them.
    pub fn from_vec<T>(
        values: Vec<T>,
        shape: Shape,
        storage_order: StorageOrder,
    ) -> Result<VoxelBuffer>
    where
        VoxelBuffer: From<Array4<T>>,
    {
        let stored = Array4::from_shape_vec(storage_order.map(|axis| shape[axis]), values)
            .map_err(|_| {
                corrupt_file_error("its pixel count differs from the size in its header")
            })?;
        let find_stored_axis = |axis| {
            storage_order.iter().position(|stored_axis| *stored_axis == axis).unwrap_or(axis)
        };
        Ok(stored.permuted_axes(array::from_fn::<_, 4, _>(find_stored_axis)).into())
    }

    /// Reads the samples of a buffer of `shape` from `stream`.
    pub fn read_from(
        stream: &mut dyn Read,
        sample_type: SampleType,
        big_endian: bool,
        shape: Shape,
        storage_order: StorageOrder,
    ) -> Result<VoxelBuffer> {
        let len = shape.iter().product();
        with_types!(sample_type, Stored, InMemory => {
            VoxelBuffer::from_vec(read_converted_samples::<Stored, InMemory>(stream, len, big_endian)?, shape, storage_order)
        })
    }
}

impl Source for VoxelBuffer {
    fn channels(&self) -> usize {
        with_values!(&self.values, array => array.channels())
    }

    fn size(&self) -> [usize; 3] {
        with_values!(&self.values, array => Source::size(array))
    }

    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        with_values!(&self.values, array => array.read(start, region.view_mut()))?;
        if let Some(scaling) = self.scaling {
            for mut row in region.rows_mut() {
                row.mapv_inplace(|value| apply_scaling(value, scaling));
            }
        }
        Ok(())
    }
}
