//! Builds NIfTI-1 files from the layout in nifti1.h, independently of the code under test.

use std::io::{Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use ndarray::{Array3, Axis};

use crate::support::fixture_path;

// Byte offsets in a NIfTI-1 file.
pub const DIM: usize = 40;
pub const DATATYPE: usize = 70;
pub const PIXDIM: usize = 76;
pub const VOX_OFFSET: usize = 108;
pub const SCL_SLOPE: usize = 112;
pub const XYZT_UNITS: usize = 123;
pub const QFORM_CODE: usize = 252;
pub const QUATERN: usize = 256;
pub const SROW: usize = 280;
pub const MAGIC: usize = 344;
pub const DATA_OFFSET: usize = 352;

#[derive(Clone)]
pub struct Volume {
    /// The voxels, with the axes (z, y, x).
    pub values: Array3<i16>,
    /// The world-space displacement of one voxel along each axis of `values`.
    pub axis_vectors: [[f32; 3]; 3],
    pub origin: [f32; 3],
}

impl Volume {
    /// Returns 8×9×10 voxels of 1 mm, with the value 200 in a marker box of 2×3×4 and 0 elsewhere.
    pub fn marker() -> Volume {
        let is_inside = |(z, y, x)| (1..5).contains(&z) && (2..5).contains(&y) && x < 2;
        Volume {
            values: Array3::from_shape_fn((10, 9, 8), |index| 200 * i16::from(is_inside(index))),
            axis_vectors: [[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 0.0]],
            origin: [0.0; 3],
        }
    }

    /// Returns the label map of [`Self::marker`], with label 1 in the box.
    pub fn marker_labels() -> Volume {
        Volume { values: Volume::marker().values / 200, ..Volume::marker() }
    }

    /// Reads a gzip-compressed u8 or i16 fixture that nibabel wrote.
    pub fn from_fixture(name: &str) -> Volume {
        let bytes = gunzip(&std::fs::read(fixture_path(name)).unwrap());
        let read_i16 = |offset: usize| i16::from_le_bytes([bytes[offset], bytes[offset + 1]]);
        let read_sform_column = |axis: usize| {
            [0, 1, 2]
                .map(|row| bytemuck::pod_read_unaligned(&bytes[SROW + 16 * row + 4 * axis..][..4]))
        };
        let values = match read_i16(DATATYPE) {
            2 => bytes[DATA_OFFSET..].iter().map(|&value| value.into()).collect(),
            _ => bytemuck::pod_collect_to_vec(&bytes[DATA_OFFSET..]),
        };
        let size = [3, 2, 1].map(|axis| read_i16(DIM + 2 * axis) as usize);
        let values = Array3::from_shape_vec(size, values).unwrap();
        Volume {
            values,
            axis_vectors: [2, 1, 0].map(read_sform_column),
            origin: read_sform_column(3),
        }
    }

    /// Returns the same voxels at the same world positions in another storage order. `axis_order`
    /// is in `0..48`: its low three bits flip the axes, and the remaining bits select a
    /// permutation.
    pub fn with_axis_order(&self, axis_order: usize) -> Volume {
        let permutation =
            [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]][axis_order / 8];
        let mut volume = Volume {
            values: self.values.clone().permuted_axes(permutation),
            axis_vectors: permutation.map(|axis| self.axis_vectors[axis]),
            origin: self.origin,
        };
        for axis in (0..3).filter(|axis| axis_order >> axis & 1 == 1) {
            volume.values.invert_axis(Axis(axis));
            let last_index = (volume.values.len_of(Axis(axis)) - 1) as f32;
            for (origin, step) in volume.origin.iter_mut().zip(&mut volume.axis_vectors[axis]) {
                (*origin, *step) = (*origin + last_index * *step, -*step);
            }
        }
        volume
    }

    pub fn to_labels(&self) -> Array3<u16> {
        self.values.mapv(|value| value as u16)
    }

    /// Encodes the volume as a little-endian i16 file with an sform and no qform.
    pub fn to_nifti(&self) -> NiftiFile {
        let (z, y, x) = self.values.dim();
        let [dz, dy, dx] = self.axis_vectors;
        let [dx_mm, dy_mm, dz_mm] = [dx, dy, dz].map(|[a, b, c]| a.hypot(b).hypot(c));
        let rows = [0, 1, 2].map(|row| [dx[row], dy[row], dz[row], self.origin[row]]);
        NiftiFile(vec![0; DATA_OFFSET])
            .with_field(0, &[348i32])
            .with_field(DIM, &[3, x as i16, y as i16, z as i16, 1, 1, 1, 1])
            .with_field(PIXDIM, &[1.0, dx_mm, dy_mm, dz_mm])
            .with_field(VOX_OFFSET, &[DATA_OFFSET as f32])
            .with_field(QFORM_CODE, &[0i16, 1])
            .with_field(SROW, &rows)
            .with_field(MAGIC, b"n+1\0")
            .with_data(4, self.values.iter().copied())
    }
}

#[derive(Clone)]
pub struct NiftiFile(pub Vec<u8>);

impl NiftiFile {
    /// Overwrites the bytes at `offset` with `values`.
    pub fn with_field<T: bytemuck::Pod>(mut self, offset: usize, values: &[T]) -> NiftiFile {
        self.0[offset..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        self
    }

    /// Replaces the voxel data with `values`, whose NIfTI type code is `datatype`.
    pub fn with_data<T: bytemuck::Pod>(
        mut self,
        datatype: i16,
        values: impl Iterator<Item = T>,
    ) -> NiftiFile {
        self.0.truncate(DATA_OFFSET);
        self.0.extend(bytemuck::cast_slice(&values.collect::<Vec<T>>()));
        self.with_field(DATATYPE, &[datatype, 8 * size_of::<T>() as i16])
    }
}

impl AsRef<[u8]> for NiftiFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(vec![], Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn gunzip(compressed: &[u8]) -> Vec<u8> {
    let mut bytes = vec![];
    GzDecoder::new(compressed).read_to_end(&mut bytes).unwrap();
    bytes
}
