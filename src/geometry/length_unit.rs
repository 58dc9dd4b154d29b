//! Units of length.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, error};

/// The unit of a spacing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum LengthUnit {
    /// `m`
    Meter,
    /// `cm`
    Centimeter,
    /// `nm`
    Nanometer,
    /// `mm`
    Millimeter,
    /// `um` or `µm`
    Micrometer,
}

impl LengthUnit {
    pub(crate) fn to_millimeters(self) -> f64 {
        match self {
            LengthUnit::Meter => 1e3,
            LengthUnit::Centimeter => 10.0,
            LengthUnit::Nanometer => 1e-6,
            LengthUnit::Millimeter => 1.0,
            LengthUnit::Micrometer => 1e-3,
        }
    }
}

/// Returns the length in micrometers of `unit`, which may have any spelling that occurs in files.
fn parse_micrometers(unit: &str) -> Option<f64> {
    match unit.trim().to_lowercase().replace("metre", "meter").trim_suffix('s') {
        "å" | "angstrom" => Some(1e-4),
        "nm" | "nanometer" => Some(1e-3),
        "µm" | "μm" | "\\u00b5m" | "um" | "micron" | "micrometer" => Some(1.0),
        "mm" | "millimeter" => Some(1e3),
        "cm" | "centimeter" => Some(1e4),
        "inch" | "in" => Some(25.4e3),
        "m" | "meter" => Some(1e6),
        _ => None,
    }
}

/// The distance between adjacent voxels along `N` axes, slowest first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spacing<const N: usize> {
    pub lengths: [f64; N],
    pub unit: LengthUnit,
}

/// Converts pairs of (length, unit name) to a common unit: meters, millimeters or micrometers,
/// whichever is nearest to the last pair's unit.
///
/// Returns `None` if a unit is unknown or a length is not positive and finite.
pub fn convert_lengths<const N: usize>(lengths: [(f64, &str); N]) -> Option<Spacing<N>> {
    let (unit, unit_micrometers) = match parse_micrometers(lengths.last()?.1)? {
        ..=1.0 => (LengthUnit::Micrometer, 1.0),
        1e6.. => (LengthUnit::Meter, 1e6),
        _ => (LengthUnit::Millimeter, 1e3),
    };
    let converted = lengths.map(|(length, name)| {
        length * (parse_micrometers(name).unwrap_or(f64::NAN) / unit_micrometers)
    });
    converted
        .iter()
        .all(|length| *length > 0.0 && length.is_finite())
        .then_some(Spacing { lengths: converted, unit })
}

impl FromStr for LengthUnit {
    type Err = Error;

    fn from_str(text: &str) -> Result<LengthUnit> {
        match parse_micrometers(text) {
            Some(1e6) => Ok(LengthUnit::Meter),
            Some(1e4) => Ok(LengthUnit::Centimeter),
            Some(1e3) => Ok(LengthUnit::Millimeter),
            Some(1.0) => Ok(LengthUnit::Micrometer),
            Some(1e-3) => Ok(LengthUnit::Nanometer),
            _ => Err(error!(
                Invalid,
                "'{text}' is not a supported unit; expected m, cm, mm, um or nm"
            )),
        }
    }
}

impl TryFrom<String> for LengthUnit {
    type Error = Error;

    fn try_from(text: String) -> Result<LengthUnit> {
        text.parse()
    }
}

impl fmt::Display for LengthUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            LengthUnit::Meter => "m",
            LengthUnit::Centimeter => "cm",
            LengthUnit::Nanometer => "nm",
            LengthUnit::Millimeter => "mm",
            LengthUnit::Micrometer => "µm",
        })
    }
}
