//! Reads the JSON metadata of a Zarr directory, and classifies the directory.

use std::{fs::File, io::Read, path::Path};

use serde_json::Value;

use crate::{
    error::{Error, PathContext, Result},
    image::voxel_buffer::corrupt_file_error,
};

/// The metadata of a group or an array.
pub struct ZarrNode {
    #[cfg_attr(not(feature = "zarr"), expect(dead_code))]
    pub is_v3: bool,
    pub attributes: Value,
    pub array: Option<Value>,
}

impl ZarrNode {
    /// Returns `None` if `directory` contains no Zarr metadata.
    pub fn read(directory: &Path) -> Result<Option<ZarrNode>> {
        let read_json = |name: &str| {
            let Ok(file) = File::open(directory.join(name)) else { return Ok::<_, Error>(None) };
            let document = serde_json::from_reader(std::io::BufReader::new(file.take(64 << 20)));
            document.map(Some::<Value>).map_err(corrupt_file_error).with_path(&directory.join(name))
        };
        if let Some(document) = read_json("zarr.json")? {
            let attributes =
                document["attributes"].get("ome").unwrap_or(&document["attributes"]).clone();
            let array = (document["node_type"] == "array").then_some(document);
            return Ok(Some(ZarrNode { is_v3: true, attributes, array }));
        }
        let attributes = read_json(".zattrs")?;
        let array = read_json(".zarray")?;
        let is_zarr = attributes.is_some() || array.is_some();
        Ok(is_zarr.then(|| ZarrNode {
            is_v3: false,
            attributes: attributes.unwrap_or_default(),
            array,
        }))
    }

    /// Whether this is the group in which Bio-Formats wraps a single image.
    pub fn is_single_image_wrapper(&self, directory: &Path) -> bool {
        let has_attribute = |key| self.attributes.get(key).is_some();
        has_attribute("bioformats2raw.layout")
            && !has_attribute("plate")
            && !directory.join("1").exists()
    }
}

/// Whether `directory` is one Zarr image. Other groups, such as plates, are directories of images.
/// Corrupt metadata counts as an image, so that opening it reports an error with its path.
pub fn is_image(directory: &Path) -> bool {
    let is_image_node = |node: ZarrNode| {
        node.array.is_some()
            || node.attributes.get("multiscales").is_some()
            || node.is_single_image_wrapper(directory)
    };
    ZarrNode::read(directory).map_or(true, |node| node.is_some_and(is_image_node))
}

/// Whether an output may replace `directory`: it is empty, or is one image without a `labels`
/// group.
pub fn is_replaceable(directory: &Path) -> bool {
    let is_image =
        |node: ZarrNode| node.array.is_some() || node.attributes.get("multiscales").is_some();
    let is_empty = directory.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    is_empty
        || ZarrNode::read(directory).is_ok_and(|node| node.is_some_and(is_image))
            && !directory.join("labels").exists()
}
