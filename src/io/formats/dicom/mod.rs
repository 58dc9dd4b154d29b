//! Reads DICOM. Without the `dicom` cargo feature, files are recognized but cannot be opened.

#[cfg(feature = "dicom")]
mod codecs;
mod detect;
#[cfg(not(feature = "dicom"))]
mod disabled;
#[cfg(feature = "dicom")]
mod elements;
#[cfg(feature = "dicom")]
mod frames;
#[cfg(feature = "dicom")]
mod geometry;
#[cfg(feature = "dicom")]
mod read;
#[cfg(feature = "dicom")]
mod related;
#[cfg(feature = "dicom")]
mod segmentation;
#[cfg(feature = "dicom")]
mod series;
mod series_list;
#[cfg(feature = "dicom")]
mod stacks;

#[cfg(not(feature = "dicom"))]
pub use self::disabled::{group_into_series, open};
pub use self::{
    detect::{has_dicm_magic, is_fragment},
    series_list::{DicomStack, SeriesInfo, SeriesList, parse_modality},
};
#[cfg(feature = "dicom")]
pub use self::{read::open, series::group_into_series};
