//! Identifies file formats by extension and content.

use std::path::{Path, PathBuf};

use super::{dicom, zarr};
use crate::{
    error::{Result, ensure, error},
    system::filesystem::append_suffix,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatKind {
    Nifti,
    Nrrd,
    MetaImage,
    Npy,
    Dicom,
    Png,
    Jpeg,
    Bmp,
    Gif,
    Tiff,
    Zarr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileFormat {
    pub kind: FormatKind,
    /// The extension in lower case, with its leading dot.
    pub extension: &'static str,
}

/// The first match wins, so a compound extension precedes its suffixes.
const EXTENSIONS: [(FormatKind, &[&str]); 11] = [
    (FormatKind::Nifti, &[".nii.gz", ".nii", ".hdr", ".hdr.gz", ".img", ".img.gz"]),
    (FormatKind::Nrrd, &[".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr"]),
    (FormatKind::MetaImage, &[".mha", ".mhd"]),
    (FormatKind::Npy, &[".npy"]),
    (FormatKind::Dicom, &[".dcm", ".dicom", ".ima"]),
    (FormatKind::Png, &[".png"]),
    (FormatKind::Jpeg, &[".jpg", ".jpeg"]),
    (FormatKind::Bmp, &[".bmp"]),
    (FormatKind::Gif, &[".gif"]),
    (FormatKind::Tiff, &[".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf"]),
    (FormatKind::Zarr, &[".ome.zarr", ".zarr"]),
];

fn strip_extension(path: &Path, extension: &str) -> PathBuf {
    extension.matches('.').fold(path.to_owned(), |stem, _| stem.with_extension(""))
}

impl FileFormat {
    /// The list of supported formats, for error messages.
    pub const SUPPORTED_NAMES: &str =
        "NIfTI, NRRD, MetaImage, NumPy, DICOM, PNG, JPEG, BMP, GIF, TIFF or OME-Zarr";
    pub const DICOM: FileFormat = FileFormat { kind: FormatKind::Dicom, extension: ".dcm" };

    /// Returns the format that the extension indicates (case-insensitive), and the path without
    /// that extension.
    pub fn split_extension(path: &Path) -> Option<(FileFormat, PathBuf)> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let format = EXTENSIONS.iter().find_map(|&(kind, extensions)| {
            extensions
                .iter()
                .find(|extension| name.ends_with(*extension))
                .map(|extension| FileFormat { kind, extension })
        })?;
        Some((format, strip_extension(path, format.extension)))
    }

    /// Like [`Self::split_extension`], but also inspects the content. DICOM files and Zarr
    /// directories need no extension. Any other directory gives `None`.
    pub fn detect(path: &Path) -> Option<(FileFormat, PathBuf)> {
        let by_name = FileFormat::split_extension(path);
        if path.is_dir() {
            let default_zarr =
                || (FileFormat { kind: FormatKind::Zarr, extension: ".ome.zarr" }, path.into());
            let by_name = by_name.filter(|(format, _)| format.kind == FormatKind::Zarr);
            return zarr::is_image(path).then(|| by_name.unwrap_or_else(default_zarr));
        }
        match by_name {
            None | Some((FileFormat { extension: ".img", .. }, _))
                if dicom::has_dicm_magic(path) =>
            {
                Some((FileFormat::DICOM, path.into()))
            }
            by_name => by_name,
        }
    }

    /// Returns the format of an input. A directory that is not Zarr is assumed to be a DICOM
    /// series.
    pub fn from_input_path(path: &Path) -> Result<FileFormat> {
        let detected = FileFormat::detect(path).map(|(format, _)| format);
        detected.or(path.is_dir().then_some(FileFormat::DICOM)).ok_or_else(|| {
            error!(
                Unsupported,
                "the file has no known image extension; convert it to {}, or rename it",
                FileFormat::SUPPORTED_NAMES
            )
        })
    }

    /// Whether `path` is a directory that is not itself a Zarr image.
    pub fn is_non_image_directory(path: &Path) -> bool {
        path.is_dir() && !zarr::is_image(path)
    }

    /// Whether the header of the detached data file `path` exists. Returns `None` if `path` is not
    /// a detached data file.
    pub fn has_detached_header(path: &Path) -> Option<bool> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let extensions = [".img", ".img.gz", ".raw", ".raw.gz", ".raw.bz2", ".zraw"];
        let stem = strip_extension(
            path,
            extensions
                .iter()
                .find(|extension| name.ends_with(*extension))
                .filter(|_| !dicom::has_dicm_magic(path))?,
        );
        let headers = [".hdr", ".hdr.gz", ".nhdr", ".mhd"]
            .into_iter()
            .flat_map(|extension| [extension.into(), extension.to_uppercase()]);
        Some(headers.map(|extension| append_suffix(&stem, &extension)).any(|path| path.exists()))
    }

    /// Returns the extension of the label map for an image in this format.
    pub fn get_label_extension(self) -> &'static str {
        match (self.kind, self.extension) {
            (FormatKind::Dicom, _) => ".nii.gz",
            (FormatKind::Jpeg | FormatKind::Bmp | FormatKind::Gif, _) => ".png",
            (_, ".img") => ".hdr",
            (_, ".img.gz") => ".hdr.gz",
            (_, extension) => extension,
        }
    }

    /// The extension of a file with a channel per class, next to a label map in this format.
    pub fn get_multichannel_extension(self) -> &'static str {
        match self.kind {
            FormatKind::Png | FormatKind::Bmp => ".tif",
            _ => self.extension.trim_start_matches(".seg"),
        }
    }

    /// Returns the format of an output, or an error if that format cannot be written.
    pub fn from_output_path(path: &Path) -> Result<FileFormat> {
        let format =
            FileFormat::split_extension(path).map(|(format, _)| format).ok_or_else(|| {
                error!(
                    Invalid,
                    "the output path has no label map extension; expected one such as .nii.gz, \
                     .nrrd, .mha, .png, .tif or .zarr"
                )
            })?;
        let extension = format.get_label_extension();
        ensure!(
            extension == format.extension || format.kind == FormatKind::Bmp,
            Invalid,
            "labels cannot be written with this extension; use the extension {extension}"
        );
        Ok(format)
    }

    /// Returns the path of the voxel data, if the output `path` is a detached header.
    pub fn detached_data_path(path: &Path) -> Option<PathBuf> {
        let (format, stem) = FileFormat::split_extension(path)?;
        let extension = match format.extension {
            ".hdr" => ".img",
            ".hdr.gz" => ".img.gz",
            ".nhdr" => ".raw.gz",
            ".seg.nhdr" => ".seg.raw.gz",
            ".mhd" => ".zraw",
            _ => return None,
        };
        Some(append_suffix(&stem, extension))
    }
}
