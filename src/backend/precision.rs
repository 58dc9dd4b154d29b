//! The floating-point types in which a GPU can run a network.

use std::fmt;

#[cfg(feature = "cuda")]
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// The floating-point type of feature maps and weights on a GPU.
///
/// Accumulators and normalization statistics are always f32 or wider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    /// Half precision, as in nnU-Net. Falls back to f32 if a value overflows
    #[default]
    F16,
    /// bfloat16, which has the range of f32 and less precision than f16
    Bf16,
    /// Single precision, without tensor cores
    F32,
}

impl Precision {
    #[cfg(feature = "cuda")]
    pub(crate) const ALL: [Precision; 3] = [Precision::F16, Precision::Bf16, Precision::F32];

    #[cfg(feature = "cuda")]
    pub(super) fn element_bytes(self) -> usize {
        if self == Precision::F32 { 4 } else { 2 }
    }

    /// Returns the relative L2 error allowed for one layer, which is several ULPs.
    pub(super) fn tolerance(self) -> f32 {
        match self {
            Precision::F16 => 4e-3,
            Precision::Bf16 => 3e-2,
            Precision::F32 => 5e-5,
        }
    }

    /// Rounds `values` to this precision. `output` must have their size in bytes.
    #[cfg(feature = "cuda")]
    pub(super) fn encode(self, values: &[f32], output: &mut [u8]) {
        fn convert<T: bytemuck::Pod>(values: &[f32], output: &mut [u8])
        where
            [T]: HalfFloatSliceExt,
        {
            let mut converted = vec![T::zeroed(); values.len()];
            converted.convert_from_f32_slice(values);
            output.copy_from_slice(bytemuck::cast_slice(&converted));
        }
        match self {
            Precision::F16 => convert::<f16>(values, output),
            Precision::Bf16 => convert::<bf16>(values, output),
            Precision::F32 => output.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Precision::F16 => "f16",
            Precision::Bf16 => "bf16",
            Precision::F32 => "f32",
        })
    }
}
