//! Interprets an image's geometry as the image reader of the model's framework does.

use super::Recipe;
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{Affine, AxisOrder, Grid, LengthUnit},
    io::{ImageMetadata, ImageReaderKind},
    preprocess::InputGeometry,
    tiling::Preset,
};

impl Recipe {
    /// Applies the recipe's assumed spacing and orientation to a volume whose file lacks them.
    pub fn apply_assumed_geometry(&self, metadata: &mut ImageMetadata) -> Result<()> {
        metadata.apply_default_geometry(
            self.assumed_geometry.spacing,
            self.assumed_geometry.orientation,
        )
    }

    /// Returns the axis order that gives an image the recipe's orientation, with x as the last axis.
    pub fn read_order(&self, grid: Option<&Grid>) -> AxisOrder {
        let oriented = grid.zip(self.orientation).map(|(grid, axes)| grid.closest_order(axes));
        oriented.map_or(AxisOrder::IDENTITY, |order| order.permuted([2, 1, 0]))
    }

    /// Whether the network was trained on volumes in their stored orientation, and neither the
    /// model nor the user has specified that orientation.
    pub fn has_unknown_orientation(&self) -> bool {
        self.tiling.preset == Preset::Nnunet
            && self.orientation.is_none()
            && !self.keeps_orientation
    }

    /// Returns the factor that converts the lengths in `metadata` to the unit of the model's
    /// spacing.
    fn compute_length_factor(&self, metadata: &ImageMetadata) -> Result<f64> {
        let file_unit = metadata.grid().and_then(|grid| grid.unit).filter(|_| self.has_spacing);
        let Some(file_unit) = file_unit else { return Ok(1.0) };
        let to_millimeters = file_unit.to_millimeters();
        if let Some(model_unit) = self.spacing_unit {
            return Ok(to_millimeters / model_unit.to_millimeters());
        }
        if !metadata.is_unit_ignored_by(self.framework.reader) {
            return Ok(to_millimeters);
        }
        let to_header = metadata.get_header_unit_scale();
        let header_unit = metadata.get_header_unit_name();
        if file_unit == LengthUnit::Millimeter && to_header == 1.0 || self.is_nnunet_command {
            return Ok(to_header);
        }
        let format_spacing = |factor: f64| {
            join_display(
                metadata.nnunet_spacing().iter().rev().map(|size| (size * factor) as f32),
                "×",
            )
        };
        Err(error!(
            Invalid,
            "the image has voxels of {} {header_unit}, which is {} mm, but the model's image reader \
             ignores the unit and reads them as {}; pass `spacing_unit=\"mm\"` if the model was \
             trained on millimeters, or `spacing_unit=\"{header_unit}\"` if it was trained on files \
             like this one",
            format_spacing(to_header),
            format_spacing(to_millimeters),
            format_spacing(to_header)
        ))
    }

    fn check_geometry(&self, metadata: &ImageMetadata, assumes_unit_spacing: bool) -> Result<()> {
        let is_volume = metadata.grid().is_some();
        ensure!(
            is_volume || self.rank == 2,
            Invalid,
            "the input is a 2D image, but the model takes volumes"
        );
        ensure!(
            is_volume || self.orientation.is_none(),
            Invalid,
            "the input is a 2D image, which has no orientation; remove `orientation=`"
        );
        ensure!(
            metadata.has_orientation || self.orientation.is_none() || self.is_nnunet_command,
            Invalid,
            "the file specifies no orientation, but the model reorients its input; pass the directions of the x, y and z axes, as in `assume_orientation=\"LPS\"`"
        );
        ensure!(
            !is_volume || metadata.has_spacing || !self.has_spacing || assumes_unit_spacing,
            Invalid,
            "the file specifies no spacing, but the model resamples its input; pass the spacing of the x, y and z axes, as in `assume_spacing=\"0.8,0.8,2.5\"`"
        );
        ensure!(
            !(metadata.is_dicom() && metadata.has_orientation && self.has_unknown_orientation()),
            Invalid,
            "the input is DICOM, and the model does not specify the orientation of its training \
             images; pass `orientation=` with the path of a training image or with its orientation \
             code, as in `orientation=\"RAS\"`"
        );
        ensure!(
            !self.framework.has_leading_channel_axis || metadata.is_npy(),
            Invalid,
            "the input is not a NumPy array, but the bundle treats its first axis as the channel \
             axis; add EnsureChannelFirstd to the bundle's preprocessing"
        );
        Ok(())
    }

    /// Validates an image's geometry and converts it to the model's axis order and length unit.
    /// The last of the result's `views` is the network's axis order.
    pub fn resolve_input_geometry(&self, metadata: &ImageMetadata) -> Result<InputGeometry> {
        let reader = self.framework.reader;
        let grid = metadata.get_grid_for(reader)?;
        // Tiff3DIO takes the spacing of a stack from its JSON sidecar, and otherwise assumes 1.
        let has_unit_spacing = reader == ImageReaderKind::NnunetRaster
            && !metadata.is_2d()
            && !metadata.has_spacing_sidecar()
            && self.assumed_geometry.spacing.is_none();
        self.check_geometry(metadata, has_unit_spacing || self.is_nnunet_command)?;
        // MONAI's NumpyReader, unlike its other readers, keeps rows before columns.
        let is_transposed = self.framework.columns_first && !metadata.is_npy();
        let axes = match (self.tiling.preset, &grid, self.rank) {
            (Preset::Nnunet, ..) => self.framework.transpose,
            (_, Some(_), 3) => [2, 1, 0],
            // A 2D network takes the slices along the third axis.
            (_, Some(_), _) => [0, 2, 1],
            _ if is_transposed => [0, 2, 1],
            _ => [0, 1, 2],
        };
        let factor = if has_unit_spacing { 1.0 } else { self.compute_length_factor(metadata)? };
        // MONAI's resampled grid can depend on the last digits of the affine, so the affine of
        // every format is rounded to f32, which is NIfTI's precision.
        let round_to_f32 = |matrix: Affine| match metadata.has_f64_geometry() {
            true => {
                Affine { rows: matrix.rows.map(|row| row.map(|x| f64::from(x as f32))), ..matrix }
            }
            false => matrix,
        };
        let to_model_unit = Affine::diagonal([factor; 3], [0.0; 3]);
        // The frameworks' readers do not apply a 2D image's EXIF orientation.
        let [initial_view, network_view] = match grid.is_none() && reader != ImageReaderKind::Native
        {
            true => [metadata.display_order.inverse(); 2],
            false => [AxisOrder::IDENTITY, self.read_order(grid.as_ref())],
        };
        Ok(InputGeometry {
            to_world: grid.map(|grid| round_to_f32(to_model_unit.compose(grid.to_world()))),
            spacing: metadata
                .nnunet_spacing()
                .map(|size| if has_unit_spacing { 1.0 } else { size * factor }),
            initial_view: initial_view.permuted(axes),
            network_view: network_view.permuted(axes),
        })
    }
}
