//! Parses and encodes NIfTI-1, NIfTI-2 and Analyze headers, including their geometry.

use std::array;

use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{AxisOrder, Grid, LengthUnit, Orientation, Vector, cross, dot, length},
    image::{
        SampleType,
        sample_type::SampleType::*,
        voxel_buffer::{Scaling, corrupt_file_error},
    },
};

/// The byte offset and the element type of a header field.
#[derive(Clone, Copy)]
struct HeaderField {
    offset: usize,
    sample_type: SampleType,
}

const fn field_at(offset: usize, sample_type: SampleType) -> HeaderField {
    HeaderField { offset, sample_type }
}

/// A value of the `datatype` field.
#[derive(Clone, Copy)]
pub struct NiftiDataType {
    code: i32,
    pub sample_type: SampleType,
    /// 1 for scalars, 3 for RGB and 4 for RGBA.
    pub samples_per_voxel: usize,
}

impl NiftiDataType {
    const fn new(code: i32, sample_type: SampleType, samples_per_voxel: usize) -> NiftiDataType {
        NiftiDataType { code, sample_type, samples_per_voxel }
    }
}

/// The field layout of one NIfTI version, from nifti1.h or nifti2.h.
struct NiftiLayout {
    header_size: usize,
    magic_offset: usize,
    /// The magic strings of a single file and of a header/data pair.
    magics: [&'static [u8]; 2],
    dim: HeaderField,
    intent: HeaderField,
    /// `datatype`, followed by `bitpix`.
    datatype: HeaderField,
    pixdim: HeaderField,
    voxel_offset: HeaderField,
    scaling: HeaderField,
    units: HeaderField,
    /// The offset of the 80 bytes of free text.
    description_offset: usize,
    form_codes: HeaderField,
    /// The 6 qform values, followed by the 12 sform values.
    qform: HeaderField,
}

const NIFTI1: NiftiLayout = NiftiLayout {
    header_size: 348,
    magic_offset: 344,
    magics: [b"n+1\0", b"ni1\0"],
    dim: field_at(40, I16),
    intent: field_at(68, I16),
    datatype: field_at(70, I16),
    pixdim: field_at(76, F32),
    voxel_offset: field_at(108, F32),
    scaling: field_at(112, F32),
    units: field_at(123, U8),
    description_offset: 148,
    form_codes: field_at(252, I16),
    qform: field_at(256, F32),
};

const NIFTI2: NiftiLayout = NiftiLayout {
    header_size: MAX_HEADER_BYTES as usize,
    magic_offset: 4,
    magics: [b"n+2\0\r\n\x1a\n", b"ni2\0\r\n\x1a\n"],
    dim: field_at(16, I64),
    intent: field_at(504, I32),
    datatype: field_at(12, I16),
    pixdim: field_at(104, F64),
    voxel_offset: field_at(168, I64),
    scaling: field_at(176, F64),
    units: field_at(500, I32),
    description_offset: 240,
    form_codes: field_at(344, I32),
    qform: field_at(352, F64),
};

pub const MAX_HEADER_BYTES: u64 = 540;
/// The Analyze field in which SPM stores the 1-based index of the voxel at the world origin.
const ORIGINATOR: HeaderField = field_at(253, I16);

const DATA_TYPES: [NiftiDataType; 12] = [
    NiftiDataType::new(2, U8, 1),
    NiftiDataType::new(4, I16, 1),
    NiftiDataType::new(8, I32, 1),
    NiftiDataType::new(16, F32, 1),
    NiftiDataType::new(64, F64, 1),
    NiftiDataType::new(128, U8, 3),
    NiftiDataType::new(256, I8, 1),
    NiftiDataType::new(512, U16, 1),
    NiftiDataType::new(768, U32, 1),
    NiftiDataType::new(1024, I64, 1),
    NiftiDataType::new(1280, U64, 1),
    NiftiDataType::new(2304, U8, 4),
];

const UNITS: [(u8, LengthUnit); 3] =
    [(1, LengthUnit::Meter), (2, LengthUnit::Millimeter), (3, LengthUnit::Micrometer)];
/// NIfTI has no fields for nodata or an unknown spacing, so these tokens go in the description.
const NODATA_NOTE: &str = "nodata=";
const NO_SPACING_NOTE: &str = "spacing=unknown";

#[derive(Clone, Default)]
pub struct NiftiHeader {
    pub is_nifti2: bool,
    pub big_endian: bool,
    /// The size of each axis, fastest-varying axis first.
    dims: Vec<usize>,
    datatype: i32,
    /// The qform's handedness, and then the voxel sizes.
    pixdim: [f64; 8],
    pub voxel_offset: u64,
    scaling: [f64; 2],
    units: u8,
    pub nodata: Option<u16>,
    /// Whether the voxel sizes are placeholders.
    is_spacing_unknown: bool,
    /// `qform_code` and `sform_code`.
    form_codes: [f64; 2],
    /// The vector part of the quaternion, followed by the origin.
    qform: [f64; 6],
    sform: [f64; 12],
}

fn read_field<const N: usize>(
    bytes: &[u8],
    HeaderField { offset, sample_type }: HeaderField,
    big_endian: bool,
) -> [f64; N] {
    array::from_fn(|index| {
        sample_type.decode(&bytes[offset + index * sample_type.byte_size()..], big_endian)
    })
}

impl NiftiHeader {
    pub fn parse(bytes: &[u8], is_pair: bool) -> Result<NiftiHeader> {
        const INVALID_HEADER_MESSAGE: &str = "the file is not a valid NIfTI image: the \
            header size or magic string is wrong; check that the extension matches the format";
        let truncated_error = || corrupt_file_error("the file ends within its header");
        bytes.get(NIFTI1.header_size - 1).ok_or_else(truncated_error)?;
        let matches_header_size = |(layout, big_endian): &(&NiftiLayout, _)| {
            I32.decode(bytes, *big_endian) == layout.header_size as f64
        };
        let candidates = [(&NIFTI1, false), (&NIFTI1, true), (&NIFTI2, false), (&NIFTI2, true)];
        let (layout, big_endian) = candidates
            .into_iter()
            .find(matches_header_size)
            .ok_or_else(|| error!(CorruptFile, "{INVALID_HEADER_MESSAGE}"))?;
        bytes.get(layout.header_size - 1).ok_or_else(truncated_error)?;
        let [has_single_magic, has_pair_magic] =
            layout.magics.map(|magic| bytes[layout.magic_offset..][..4] == magic[..4]);
        ensure!(is_pair || has_single_magic, CorruptFile, "{INVALID_HEADER_MESSAGE}");
        let read_scalar = |field| read_field::<1>(bytes, field, big_endian)[0];
        let dim_field @ [rank, dims @ ..] = read_field::<8>(bytes, layout.dim, big_endian);
        let dims = dims.get(..rank as usize).unwrap_or_default();
        ensure!(
            !dims.is_empty() && dims.iter().all(|size| *size > 0.0),
            CorruptFile,
            "the NIfTI header has no valid size: expected 1 to 7 positive dimensions, got \
             dim = {dim_field:?}; save the image again"
        );
        let min_voxel_offset = if is_pair { 0 } else { layout.header_size as u64 + 4 };
        let base_header = NiftiHeader {
            is_nifti2: layout.header_size == NIFTI2.header_size,
            big_endian,
            dims: dims.iter().map(|size| *size as usize).collect(),
            datatype: read_scalar(layout.datatype) as i32,
            pixdim: read_field(bytes, layout.pixdim, big_endian),
            voxel_offset: (read_scalar(layout.voxel_offset) as u64).max(min_voxel_offset),
            scaling: read_field(bytes, layout.scaling, big_endian),
            ..NiftiHeader::default()
        };
        if !has_single_magic && !has_pair_magic {
            return base_header.with_originator(read_field(bytes, ORIGINATOR, big_endian));
        }
        ensure!(
            !(3000.0..3100.0).contains(&read_scalar(layout.intent)),
            Unsupported,
            "the file is a CIFTI matrix, not an image; pass a volume"
        );
        let form_values: [f64; 18] = read_field(bytes, layout.qform, big_endian);
        let description = String::from_utf8_lossy(&bytes[layout.description_offset..][..80]);
        let mut tokens = description.split([' ', '\0']);
        Ok(NiftiHeader {
            is_spacing_unknown: tokens.clone().any(|token| token == NO_SPACING_NOTE),
            nodata: tokens.find_map(|token| token.strip_prefix(NODATA_NOTE)?.parse().ok()),
            units: read_scalar(layout.units) as u8,
            form_codes: read_field(bytes, layout.form_codes, big_endian),
            qform: array::from_fn(|index| form_values[index]),
            sform: array::from_fn(|index| form_values[6 + index]),
            ..base_header
        })
    }

    /// Sets the sform from SPM's originator. As in nibabel, an originator far outside the image is
    /// ignored.
    fn with_originator(mut self, voxel: Vector) -> Result<NiftiHeader> {
        let size = |axis: usize| self.get_dim(axis + 1) as f64;
        if voxel != [0.0; 3] && (0..3).all(|n| -size(n) < voxel[n] && voxel[n] < 2.0 * size(n)) {
            self.set_sform(&self.create_default_grid(voxel.map(|index| index - 1.0))?);
            self.form_codes[1] = 2.0;
        }
        Ok(self)
    }

    /// Creates a header with both matrices in scanner coordinates. A qform cannot represent shear,
    /// so its third axis is the normal of the first two.
    pub fn from_grid(grid: &Grid, is_2d: bool) -> NiftiHeader {
        let to_world = grid.to_world();
        let [x, y, z] = [2, 1, 0].map(|axis| to_world.column(axis));
        let normalize = |vector: Vector| vector.map(|part| part / length(vector));
        let normal = normalize(cross(x, y));
        let [b, c, d] = rotation_to_quaternion([normalize(x), cross(normal, normalize(x)), normal]);
        let [depth, height, width] = grid.size();
        let [x0, y0, z0] = to_world.offset;
        let mut header = NiftiHeader {
            dims: [width, height, depth][..3 - usize::from(is_2d)].into(),
            pixdim: [dot(normal, z).signum(), length(x), length(y), length(z), 1.0, 1.0, 1.0, 1.0],
            units: UNITS
                .iter()
                .find(|(_, unit)| *unit == grid.get_unit())
                .map_or(0, |(code, _)| *code),
            form_codes: [1.0; 2],
            qform: [b, c, d, x0, y0, z0],
            ..NiftiHeader::default()
        };
        header.set_sform(grid);
        header
    }

    /// Creates a header for a volume whose spacing and orientation are both unknown.
    pub fn without_geometry([depth, height, width]: [usize; 3], is_2d: bool) -> NiftiHeader {
        let dims = [width, height, depth][..3 - usize::from(is_2d)].into();
        NiftiHeader { dims, pixdim: [1.0; 8], is_spacing_unknown: true, ..NiftiHeader::default() }
    }

    pub fn has_matrix(&self) -> bool {
        self.form_codes.iter().any(|code| *code > 0.0)
    }

    pub fn has_spacing(&self) -> bool {
        self.has_matrix() || !self.is_spacing_unknown && self.pixdim[1..3] != [0.0; 2]
    }

    fn set_sform(&mut self, grid: &Grid) {
        let to_world = grid.to_world();
        self.sform = array::from_fn(|index| match index % 4 {
            3 => to_world.offset[index / 4],
            axis => to_world.rows[index / 4][2 - axis],
        });
    }

    /// Returns the size of the 1-based `axis`, where axis 1 varies fastest.
    fn get_dim(&self, axis: usize) -> usize {
        self.dims.get(axis - 1).copied().unwrap_or(1)
    }

    pub fn get_size(&self) -> [usize; 3] {
        [3, 2, 1].map(|axis| self.get_dim(axis))
    }

    /// Returns the product of the sizes of all axes after the third.
    pub fn get_channel_count(&self) -> usize {
        self.dims.iter().skip(3).copied().fold(1, usize::saturating_mul)
    }

    pub fn get_voxel_type(&self) -> Result<NiftiDataType> {
        let code = self.datatype;
        DATA_TYPES.into_iter().find(|data_type| data_type.code == code).ok_or_else(|| {
            error!(
                Unsupported,
                "NIfTI data type {code} is not supported: expected real numbers of up to 64 \
                 bits; save the image as integers or floats"
            )
        })
    }

    /// Returns the slope and the intercept, or `None` if the stored values need no scaling.
    pub fn get_scaling(&self) -> Option<Scaling> {
        let [slope, intercept] = self.scaling;
        let intercept = if intercept.is_finite() { intercept } else { 0.0 };
        let scaling = Scaling { slope, intercept };
        (slope.is_finite() && slope != 0.0 && scaling != Scaling::IDENTITY).then_some(scaling)
    }

    pub fn get_voxel_sizes(&self) -> [f64; 3] {
        let [_, x, y, z, ..] = self.pixdim;
        [z, y, x].map(|size| if size == 0.0 { 1.0 } else { size.abs() })
    }

    pub fn is_2d(&self) -> bool {
        self.dims.len() < 3
    }

    fn get_unit(&self) -> Option<LengthUnit> {
        UNITS.iter().find(|(code, _)| *code == self.units & 7).map(|(_, unit)| *unit)
    }

    /// ITK's test of whether `sform` equals the qform up to rounding. It ignores axis flips.
    fn matches_qform(&self, sform: &Grid) -> bool {
        let is_close = |a: Vector, b: Vector, sign: f64| {
            (0..3).all(|axis| (a[axis] - sign * b[axis]).abs() <= 1e-4)
        };
        self.read_qform().is_ok_and(|qform| {
            let [qform, sform] = [&qform, sform].map(Grid::to_world);
            let has_same_axis = |axis| {
                [1.0, -1.0]
                    .into_iter()
                    .any(|sign| is_close(qform.column(axis), sform.column(axis), sign))
            };
            is_close(qform.offset, sform.offset, 1.0) && (0..3).all(has_same_axis)
        })
    }

    /// Computes the grid as ITK does. ITK uses the sform if there is no qform, if it is orthogonal
    /// and in scanner coordinates, or if it matches the qform. Otherwise it uses the qform, or LPS
    /// if there is none. The spacing always comes from `pixdim`.
    pub fn compute_itk_grid(&self) -> Result<Grid> {
        let [qform_code, sform_code] = self.form_codes;
        let sform = (sform_code > 0.0).then(|| self.read_sform());
        let grid = match sform {
            Some(sform) if qform_code <= 0.0 => sform?,
            Some(Ok(sform)) if sform_code == 1.0 && sform.is_orthogonal(1e-4) => sform,
            Some(Ok(sform)) if self.matches_qform(&sform) => sform,
            _ if qform_code > 0.0 => self.read_qform()?,
            _ => Grid::axis_aligned(self.get_size(), [1.0; 3], Orientation::LPS)?,
        };
        Ok(grid.with_spacing(self.get_voxel_sizes()).with_unit(self.get_unit()))
    }

    /// Computes the grid as nibabel does, which always prefers the sform to the qform.
    pub fn compute_nibabel_grid(&self) -> Result<Grid> {
        match self.form_codes[1] > 0.0 {
            true => Ok(self.read_sform()?.with_unit(self.get_unit())),
            false => self.compute_grid(),
        }
    }

    pub fn compute_grid(&self) -> Result<Grid> {
        Ok(self.select_grid()?.with_unit(self.get_unit()))
    }

    fn read_sform(&self) -> Result<Grid> {
        let column = |axis: usize| array::from_fn(|world| self.sform[4 * world + axis]);
        Grid::new(self.get_size(), [2, 1, 0].map(column), column(3))
    }

    /// Selects the sform, unless it is missing, or it contradicts `pixdim` and a qform exists.
    /// After such a contradiction, MONAI uses the qform fields even if `qform_code` is 0.
    fn select_grid(&self) -> Result<Grid> {
        let sizes = AxisOrder::FASTEST_FIRST.permute(self.get_voxel_sizes());
        let [has_qform, has_sform] = self.form_codes.map(|code| code > 0.0);
        if has_sform {
            let sform = self.read_sform()?;
            let matches_voxel_size =
                |axis: usize| (sform.spacing()[2 - axis] / sizes[axis] - 1.0).abs() <= 1e-5;
            if !has_qform || (0..3).all(matches_voxel_size) {
                return Ok(sform);
            }
        }
        if !has_qform {
            return self
                .create_default_grid([1, 2, 3].map(|axis| (self.get_dim(axis) - 1) as f64 / 2.0));
        }
        self.read_qform()
    }

    fn read_qform(&self) -> Result<Grid> {
        let sizes = AxisOrder::FASTEST_FIRST.permute(self.get_voxel_sizes());
        let [b, c, d, origin @ ..] = self.qform;
        let columns = quaternion_to_rotation([b, c, d]).ok_or_else(|| {
            error!(
                CorruptFile,
                "the qform quaternion ({b}, {c}, {d}) is not a valid rotation; save the image \
                 again with valid geometry"
            )
        })?;
        let signs = [1.0, 1.0, if self.pixdim[0] < 0.0 { -1.0 } else { 1.0 }];
        let column = |axis: usize| columns[axis].map(|x| x * sizes[axis] * signs[axis]);
        Grid::new(self.get_size(), [2, 1, 0].map(column), origin)
    }

    /// Creates the LAS grid that nibabel assumes without a matrix, with `voxel` at the world
    /// origin.
    fn create_default_grid(&self, voxel: Vector) -> Result<Grid> {
        let [z, y, x] = self.get_voxel_sizes();
        let origin = [x * voxel[0], -y * voxel[1], -z * voxel[2]];
        Grid::new(self.get_size(), [[0.0, 0.0, z], [0.0, y, 0.0], [-x, 0.0, 0.0]], origin)
    }

    /// Encodes an output header that copies only the geometry, with a fourth axis if `class_count`
    /// is set. The result is NIfTI-2 if `self` is, or if an axis is too long for NIfTI-1.
    pub fn encode_for_output(
        &self,
        sample_type: SampleType,
        class_count: Option<usize>,
        is_pair: bool,
    ) -> Vec<u8> {
        let rank = class_count.map_or(self.dims.len().min(3), |_| 4);
        let dim = [
            rank,
            self.get_dim(1),
            self.get_dim(2),
            self.get_dim(3),
            class_count.unwrap_or(1),
            1,
            1,
            1,
        ];
        let is_nifti2 = self.is_nifti2 || dim.iter().any(|size| *size > i16::MAX as usize);
        let layout = if is_nifti2 { &NIFTI2 } else { &NIFTI1 };
        // Four zero bytes after the header indicate that there are no extensions.
        let len = layout.header_size + 4;
        let magic = layout.magics[usize::from(is_pair)];
        let data_type = DATA_TYPES.iter().find(|data_type| data_type.sample_type == sample_type);
        let code = data_type.map_or(0, |data_type| data_type.code);
        let mut bytes = vec![0; len];
        bytes[layout.magic_offset..][..magic.len()].copy_from_slice(magic);
        let tokens = [
            self.nodata.map(|value| format!("{NODATA_NOTE}{value}")),
            self.is_spacing_unknown.then(|| NO_SPACING_NOTE.into()),
        ];
        let description = join_display(tokens.into_iter().flatten(), " ");
        bytes[layout.description_offset..][..description.len()]
            .copy_from_slice(description.as_bytes());
        for (field, values) in [
            (field_at(0, I32), &[layout.header_size as f64][..]),
            (layout.dim, &dim.map(|size| size as f64)),
            (layout.datatype, &[code.into(), 8.0 * sample_type.byte_size() as f64]),
            (layout.pixdim, &self.pixdim),
            (layout.voxel_offset, &[if is_pair { 0.0 } else { len as f64 }]),
            (layout.scaling, &[1.0]),
            (layout.units, &[self.units.into()]),
            (layout.form_codes, &self.form_codes),
            (layout.qform, &[&self.qform[..], &self.sform].concat()),
        ] {
            let encoded: Vec<u8> =
                values.iter().flat_map(|value| field.sample_type.encode(*value)).collect();
            bytes[field.offset..][..encoded.len()].copy_from_slice(&encoded);
        }
        bytes
    }
}

/// Returns the columns of the rotation whose unit quaternion has the vector part `[b, c, d]`.
fn quaternion_to_rotation([b, c, d]: [f64; 3]) -> Option<[[f64; 3]; 3]> {
    let a_squared = 1.0 - (b * b + c * c + d * d);
    // For a 180° rotation, f32 rounding leaves a residue whose square root would be a visible tilt.
    let a = if a_squared < 3.0 * f64::from(f32::EPSILON) { 0.0 } else { a_squared.sqrt() };
    (a_squared > -1e-4).then_some([
        [a * a + b * b - c * c - d * d, 2.0 * (b * c + a * d), 2.0 * (b * d - a * c)],
        [2.0 * (b * c - a * d), a * a + c * c - b * b - d * d, 2.0 * (c * d + a * b)],
        [2.0 * (b * d + a * c), 2.0 * (c * d - a * b), a * a + d * d - b * b - c * c],
    ])
}

/// The inverse of [`quaternion_to_rotation`].
fn rotation_to_quaternion([x, y, z]: [Vector; 3]) -> Vector {
    // The pairwise products of the quaternion's components, times 4. The row with the largest
    // diagonal element is the most accurate.
    let products = [
        [1.0 + x[0] + y[1] + z[2], y[2] - z[1], z[0] - x[2], x[1] - y[0]],
        [y[2] - z[1], 1.0 + x[0] - y[1] - z[2], x[1] + y[0], z[0] + x[2]],
        [z[0] - x[2], x[1] + y[0], 1.0 - x[0] + y[1] - z[2], y[2] + z[1]],
        [x[1] - y[0], z[0] + x[2], y[2] + z[1], 1.0 - x[0] - y[1] + z[2]],
    ];
    let best = (0..4).max_by(|&a, &b| products[a][a].total_cmp(&products[b][b])).unwrap_or(0);
    let [a, rest @ ..] =
        products[best].map(|product| product / (2.0 * products[best][best].sqrt()));
    rest.map(|part| if a < 0.0 { -part } else { part })
}

#[test]
fn quaternion_round_trips_through_rotation_matrix() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..200 {
        let parts = [0; 4].map(|_| if random.u8(..4) == 0 { 1e-2 } else { random.f64() - 0.5 });
        let norm = parts.iter().map(|part| part * part).sum::<f64>().sqrt();
        let vector = [1, 2, 3].map(|index| parts[index] / norm);
        let actual = rotation_to_quaternion(quaternion_to_rotation(vector).unwrap());
        assert!((0..3).all(|n| (actual[n] - vector[n]).abs() < 1e-3), "{vector:?} {actual:?}");
    }
}
