//! Reads and writes OME-Zarr. Only decoding requires the `zarr` cargo feature.

#[cfg(feature = "zarr")]
mod bounded;
mod node;
#[cfg(feature = "zarr")]
mod ome;
#[cfg(feature = "zarr")]
mod read;
mod write;

#[cfg(feature = "zarr")]
pub use self::read::open;
pub use self::{
    node::{is_image, is_replaceable},
    write::write,
};

#[cfg(not(feature = "zarr"))]
pub fn open(_: &std::path::Path) -> crate::Result<super::LazyImage> {
    Err(crate::error::error!(
        Unsupported,
        "this build of slabwise cannot read Zarr; rebuild it with the cargo feature `zarr`"
    ))
}
