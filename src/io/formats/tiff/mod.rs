//! Reads and writes TIFF, BigTIFF, OME-TIFF and GeoTIFF files.

mod page;
mod pixels;
mod read;
mod stack;
mod write;

pub use self::{read::open, write::write};
