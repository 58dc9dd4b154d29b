//! The size, geometry and format-specific metadata of an image or a label map.

use std::{
    array,
    path::{Path, PathBuf},
};

use super::{
    ImageReaderKind,
    formats::{FormatMetadata, Georeference, NrrdMetadata},
    segments::SegmentTable,
};
use crate::{
    error::{Error, Result, error},
    geometry::{AxisOrder, Grid, GridAxes, LPS_SIGNS, LengthUnit, Orientation, Spacing},
};

/// Whether two spacings match after unit conversion or without it, since tools often drop units.
fn is_same_spacing(
    first: &[f64],
    first_unit: LengthUnit,
    second: &[f64],
    second_unit: LengthUnit,
) -> bool {
    let agrees =
        |factor: f64| first.iter().zip(second).all(|(a, b)| (factor * a / b - 1.0).abs() < 1e-3);
    agrees(1.0) || agrees(first_unit.to_millimeters() / second_unit.to_millimeters())
}

pub struct ImageMetadata {
    pub path: PathBuf,
    pub size: [usize; 3],
    /// The grid of a volume. Missing values have ITK's defaults: spacing 1 and LPS orientation.
    grid: Option<Grid>,
    is_2d: bool,
    pub has_spacing: bool,
    pub has_orientation: bool,
    /// The height and width of a 2D image's pixels, if its file states them.
    pub(super) pixel_size: Option<Spacing<2>>,
    pub(super) georeference: Option<Georeference>,
    /// The nodata value that the file declares.
    pub(super) nodata: Option<f64>,
    /// Whether the image's source may return NaN, which marks voxels that get no class.
    pub may_have_nodata: bool,
    /// The named segments of a segmentation file.
    pub segments: Option<SegmentTable>,
    /// The transposition and flips that a 2D image's EXIF orientation specifies.
    pub display_order: AxisOrder,
    /// The header data that is needed to write a label map in the same format.
    pub(super) format_metadata: FormatMetadata,
    /// The other files that the image is read from.
    pub(super) sidecar_files: Vec<PathBuf>,
}

impl ImageMetadata {
    pub(super) fn new_2d(path: &Path, size: [usize; 3]) -> ImageMetadata {
        ImageMetadata {
            path: path.into(),
            size,
            grid: None,
            is_2d: true,
            has_spacing: false,
            has_orientation: false,
            pixel_size: None,
            georeference: None,
            nodata: None,
            may_have_nodata: false,
            segments: None,
            display_order: AxisOrder::IDENTITY,
            format_metadata: FormatMetadata::Other,
            sidecar_files: vec![],
        }
    }

    /// Creates the metadata of an image with a grid. `is_2d` is true if its file has two axes.
    pub(super) fn new_volume(path: &Path, grid: Grid, is_2d: bool) -> ImageMetadata {
        let defaults = ImageMetadata::new_2d(path, grid.size());
        ImageMetadata {
            grid: Some(grid),
            is_2d,
            has_spacing: true,
            has_orientation: true,
            ..defaults
        }
    }

    /// Creates the metadata of a volume without an orientation, such as a TIFF stack.
    pub(super) fn new_stack(
        path: &Path,
        size: [usize; 3],
        spacing: Option<Spacing<3>>,
    ) -> Result<ImageMetadata> {
        let steps = spacing.map_or([1.0; 3], |spacing| spacing.lengths);
        let unit = spacing.map(|spacing| spacing.unit);
        let grid = Grid::axis_aligned(size, steps, Orientation::LPS)?.with_unit(unit);
        let volume = ImageMetadata::new_volume(path, grid, false);
        Ok(ImageMetadata { has_spacing: spacing.is_some(), has_orientation: false, ..volume })
    }

    /// Creates the metadata of an array: a volume, or a 2D image if `grid` is `None`.
    #[cfg(feature = "python")]
    pub fn from_array(size: [usize; 3], grid: Option<Grid>) -> ImageMetadata {
        let path = Path::new("the image");
        let metadata = grid.map_or(ImageMetadata::new_2d(path, size), |grid| {
            ImageMetadata::new_volume(path, grid, false)
        });
        ImageMetadata { format_metadata: FormatMetadata::Array, may_have_nodata: true, ..metadata }
    }

    /// Sets the `spacing` (slowest axis first) and `orientation` of a volume whose file omits them.
    pub fn apply_default_geometry(
        &mut self,
        spacing: Option<[f64; 3]>,
        orientation: Option<Orientation>,
    ) -> Result<()> {
        let Some(grid) = &mut self.grid else { return Ok(()) };
        if let Some(spacing) = spacing.filter(|_| !self.has_spacing) {
            *grid = grid.with_spacing(spacing).with_unit(None);
            self.has_spacing = true;
        }
        if let Some(orientation) = orientation.filter(|_| !self.has_orientation) {
            *grid =
                Grid::axis_aligned(self.size, grid.spacing(), orientation)?.with_unit(grid.unit);
            self.has_orientation = true;
        }
        Ok(())
    }

    /// Returns the files and Zarr directories that the image is read from.
    pub fn source_paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path.clone()];
        match &self.format_metadata {
            FormatMetadata::Zarr(_) => return paths,
            _ if self.path.is_dir() => paths.clear(),
            _ => {}
        }
        paths.extend(self.sidecar_files.iter().filter(|path| **path != self.path).cloned());
        paths
    }

    /// Whether the file has only two axes.
    pub fn is_2d(&self) -> bool {
        self.is_2d
    }

    /// Whether the image is 2D and lies in the plane z = 0, so that a 2D header can describe it.
    pub(super) fn has_planar_geometry(&self) -> Result<bool> {
        let GridAxes { steps, origin } =
            self.grid_or_default()?.to_millimeters().to_signed_axes(LPS_SIGNS);
        Ok(self.is_2d && [steps[1][2], steps[2][2], origin[2]] == [0.0; 3])
    }

    /// The grid of a volume, or `None` for a format without one, such as PNG.
    pub fn grid(&self) -> Option<&Grid> {
        self.grid.as_ref()
    }

    /// Returns the grid, or ITK's default for an image without one: spacing 1 and LPS.
    pub(super) fn grid_or_default(&self) -> Result<Grid> {
        self.grid
            .clone()
            .map_or_else(|| Grid::axis_aligned(self.size, [1.0; 3], Orientation::LPS), Ok)
    }

    /// Returns the grid of a volume as `reader` computes it.
    pub fn get_grid_for(&self, reader: ImageReaderKind) -> Result<Option<Grid>> {
        match &self.format_metadata {
            FormatMetadata::Nifti(header) if reader.uses_itk() => {
                header.compute_itk_grid().map(Some)
            }
            FormatMetadata::Nifti(header) if reader == ImageReaderKind::NnunetNibabel => {
                header.compute_nibabel_grid().map(Some)
            }
            _ => Ok(self.grid.clone()),
        }
    }

    /// Whether `reader` supports this format but ignores its length unit. ITK converts NIfTI units.
    pub fn is_unit_ignored_by(&self, reader: ImageReaderKind) -> bool {
        match self.format_metadata {
            FormatMetadata::Nifti(_) => reader != ImageReaderKind::Native && !reader.uses_itk(),
            FormatMetadata::Nrrd(_) => reader != ImageReaderKind::Native,
            _ => false,
        }
    }

    /// Returns the orientation as `reader` computes it, or `None` if the file does not state one.
    pub fn get_stated_orientation(&self, reader: ImageReaderKind) -> Option<Orientation> {
        let has_no_matrix =
            matches!(&self.format_metadata, FormatMetadata::Nifti(header) if !header.has_matrix());
        let grid = self.get_grid_for(reader).ok()?;
        grid.filter(|_| self.has_orientation && !has_no_matrix).map(|grid| grid.orientation())
    }

    /// Returns the factor that converts grid lengths to the header's unit. It is 1 except for a NRRD
    /// file in a unit such as `cm`.
    pub fn get_header_unit_scale(&self) -> f64 {
        match &self.format_metadata {
            FormatMetadata::Nrrd(NrrdMetadata { unit: Some(unit), .. }) => 1.0 / unit.factor,
            _ => 1.0,
        }
    }

    pub fn get_header_unit_name(&self) -> String {
        match &self.format_metadata {
            FormatMetadata::Nrrd(NrrdMetadata { unit: Some(unit), .. }) => unit.name.clone(),
            _ => self.grid().map_or_default(|grid| grid.get_unit().to_string()),
        }
    }

    /// Whether the file is a segmentation that may cover only a part of its image's grid.
    pub fn may_be_cropped(&self) -> bool {
        self.segments.as_ref().is_some_and(|table| !table.covers_image)
    }

    pub fn is_dicom(&self) -> bool {
        matches!(self.format_metadata, FormatMetadata::Dicom)
    }

    pub fn is_npy(&self) -> bool {
        matches!(self.format_metadata, FormatMetadata::Npy)
    }

    /// Whether the file is a DICOM SEG, whose frames do not define a voxel grid.
    pub fn needs_reference_grid(&self) -> bool {
        self.segments.as_ref().is_some_and(|table| !table.planes.is_empty())
    }

    /// Whether the file's labels may need two bytes each, regardless of the class count.
    pub fn may_have_u16_labels(&self) -> bool {
        self.segments.is_some() || self.nodata.is_some_and(|value| !(0.0..=255.0).contains(&value))
    }

    /// Whether the format can store geometry more precisely than the f32 fields of NIfTI-1.
    pub fn has_f64_geometry(&self) -> bool {
        match &self.format_metadata {
            FormatMetadata::Nifti(header) => header.is_nifti2,
            other => !matches!(other, FormatMetadata::Array),
        }
    }

    /// Whether the spacing is from the JSON sidecar file that nnU-Net requires for a TIFF stack.
    pub fn has_spacing_sidecar(&self) -> bool {
        matches!(&self.format_metadata, FormatMetadata::Tiff(tiff) if tiff.has_sidecar)
    }

    /// Returns the header's voxel sizes as nnU-Net reads them. Like nnU-Net, this gives a 2D image
    /// a slice thickness of 999 times its larger pixel size.
    pub fn nnunet_spacing(&self) -> [f64; 3] {
        let [z, y, x] = match &self.format_metadata {
            FormatMetadata::Nifti(header) if header.has_spacing() => header.get_voxel_sizes(),
            _ => self.grid().map_or([1.0; 3], Grid::spacing),
        };
        [if self.is_2d() { 999.0 * y.max(x) } else { z }, y, x]
    }

    /// Returns the spacing of a volume in millimeters.
    ///
    /// The header's voxel sizes are preferred if they agree with the affine matrix. A spacing of
    /// 1.5 mm that is derived from a rotated, rounded matrix could exceed a tolerance of 1.5 mm.
    pub fn spacing_mm(&self) -> Option<[f64; 3]> {
        let grid = self.grid()?;
        let stated = self.nnunet_spacing();
        let derived = grid.spacing();
        let select = |axis: usize| {
            let agrees = (stated[axis] / derived[axis] - 1.0).abs() < 1e-5;
            if agrees { stated[axis] } else { derived[axis] }
        };
        Some(array::from_fn(|axis| select(axis) * grid.unit_in_mm()))
    }

    /// Describes the size and geometry, for messages.
    pub fn describe_geometry(&self) -> String {
        let [depth, height, width] = self.size;
        match self.grid() {
            None => match (&self.georeference, self.pixel_size) {
                (Some(georeference), _) => format!("{width}×{height} pixels, {georeference}"),
                (_, Some(Spacing { lengths: [dy, dx], unit })) => {
                    format!("{width}×{height} pixels of {dx}×{dy} {unit}")
                }
                _ => format!("{width}×{height} pixels"),
            },
            Some(_) if self.needs_reference_grid() => {
                format!("a DICOM SEG with {depth} frames of {width}×{height}")
            }
            Some(grid) if self.has_orientation && self.has_spacing => grid.to_string(),
            Some(grid) if self.has_orientation => {
                format!("{width}×{height}×{depth} voxels, {}, no spacing", grid.orientation())
            }
            Some(grid) if self.has_spacing => format!("{}, no orientation", grid.describe_size()),
            Some(_) => format!("{width}×{height}×{depth} voxels, no spacing or orientation"),
        }
    }

    /// Returns the axis order that aligns this image's voxels with those of `other`, if one exists.
    pub fn find_matching_order(&self, other: &ImageMetadata) -> Option<AxisOrder> {
        match (self.grid(), other.grid()) {
            (Some(grid), Some(expected)) if self.has_orientation && other.has_orientation => {
                match self.has_spacing && other.has_spacing {
                    true => grid.find_matching_order(expected).or_else(|| {
                        grid.to_millimeters().find_matching_order(&expected.to_millimeters())
                    }),
                    // Without a spacing, only the directions and the sizes can be compared.
                    false => Some(grid.closest_order(expected.orientation()).permuted([2, 1, 0]))
                        .filter(|order| order.permute(self.size) == other.size),
                }
            }
            // Tools disagree on whether the rows of a 2D image are the first axis of a NIfTI file.
            (_, None) if matches!(self.format_metadata, FormatMetadata::Nifti(_)) => None,
            (Some(_), None) => self.find_2d_order(other.size),
            (None, Some(_)) => other.find_2d_order(self.size).map(AxisOrder::inverse),
            _ => (self.size == other.size && self.has_same_stated_geometry(other))
                .then_some(AxisOrder::IDENTITY),
        }
    }

    /// Compares the spacing, pixel size and georeference, each only if both files state it.
    fn has_same_stated_geometry(&self, other: &ImageMetadata) -> bool {
        let [_, height, width] = self.size;
        let grids = self.grid().zip(other.grid()).filter(|_| self.has_spacing && other.has_spacing);
        // The spacing of an axis with one voxel is arbitrary.
        let first_axis = usize::from(self.size[0] == 1);
        grids.is_none_or(|(a, b)| {
            is_same_spacing(
                &a.spacing()[first_axis..],
                a.get_unit(),
                &b.spacing()[first_axis..],
                b.get_unit(),
            )
        }) && self
            .pixel_size
            .zip(other.pixel_size)
            .is_none_or(|(a, b)| is_same_spacing(&a.lengths, a.unit, &b.lengths, b.unit))
            && self
                .georeference
                .as_ref()
                .zip(other.georeference.as_ref())
                .is_none_or(|(a, b)| a.matches(b, height, width))
    }

    /// Returns the axis order in which this volume is a 2D image of `size`. A 3D NumPy array
    /// qualifies if it has a single channel before or after its rows and columns.
    fn find_2d_order(&self, size: [usize; 3]) -> Option<AxisOrder> {
        let axes = match (&self.format_metadata, self.size) {
            (FormatMetadata::Npy, [1, ..]) => [0, 2, 1],
            (FormatMetadata::Npy, _) => [2, 1, 0],
            _ => [0, 1, 2],
        };
        Some(AxisOrder::IDENTITY.permuted(axes)).filter(|order| order.permute(self.size) == size)
    }

    /// Returns the error for a file that is not on the grid of `expected`. `role` says what this
    /// file is, such as `labels`.
    pub fn grid_mismatch_error(&self, expected: &ImageMetadata, role: &str) -> Error {
        let cause = error!(
            Invalid,
            "the file is not on the grid of {}; resample it to that grid\n  {role}: {}\n  expected: {}",
            expected.path.display(),
            self.describe_geometry(),
            expected.describe_geometry()
        );
        cause.with_path(&self.path)
    }
}
