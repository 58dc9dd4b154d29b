//! Defines the format-specific header data that an image passes on to its label map.

use tiff::tags::{Tag, ValueBuffer};

use super::nifti_header::NiftiHeader;
use crate::geometry::{LengthUnit, Vector};

/// The format-specific header data that is needed to write a matching label map.
pub enum FormatMetadata {
    Nifti(Box<NiftiHeader>),
    Nrrd(NrrdMetadata),
    Tiff(Box<TiffMetadata>),
    #[cfg_attr(not(feature = "zarr"), expect(dead_code))]
    Zarr(ZarrMetadata),
    Npy,
    #[cfg_attr(not(feature = "dicom"), expect(dead_code))]
    Dicom,
    /// The image is an in-memory array.
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    Array,
    Other,
}

/// A value of the NRRD `space` field.
#[derive(Clone, Copy)]
pub struct NrrdSpace {
    pub name: &'static str,
    /// The signs that convert the axes of this space to RAS.
    pub signs: Vector,
}

/// The unit of length in a NRRD header.
pub struct HeaderUnit {
    pub name: String,
    /// The factor that converts the header's lengths to `converted_unit`.
    pub factor: f64,
    pub converted_unit: LengthUnit,
}

pub struct NrrdMetadata {
    pub space: NrrdSpace,
    pub unit: Option<HeaderUnit>,
}

pub struct TiffMetadata {
    /// The resolution and georeferencing tags, which are copied to the label map.
    pub tags: Vec<(Tag, ValueBuffer)>,
    /// The unit in the ImageJ description, if the file has one.
    pub imagej_unit: Option<String>,
    /// Whether the spacing comes from nnU-Net's JSON sidecar.
    pub has_sidecar: bool,
}

/// A spatial axis of an OME-Zarr image.
#[derive(Clone)]
pub struct OmeAxis {
    pub unit: Option<String>,
    pub scale: f64,
    pub translation: f64,
}

#[derive(Clone)]
pub struct ZarrMetadata {
    pub is_v3: bool,
    /// The z, y and x axes.
    pub axes: [OmeAxis; 3],
}
