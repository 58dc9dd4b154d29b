//! Validates settings against a network and converts them to transforms and a tiling.

use std::fmt;

use super::{
    settings::{broadcast_values, check_positive},
    transforms::{TransformBuilder, format_transform},
};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{AxisOrder, LengthUnit, Orientation, pad_to_3d},
    io::{ReadMode, dicom},
    model::{FrameworkConfig, Resample, Settings},
    preprocess::Transform,
    tiling::{Blend, Preset, Tiling},
};

/// The geometry to use for volumes whose files specify none.
#[derive(Clone, Copy, Debug)]
pub struct AssumedGeometry {
    /// The spacing in millimeters, with the slowest axis first.
    pub spacing: Option<[f64; 3]>,
    pub orientation: Option<Orientation>,
}

/// The validated preprocessing and tiling of a model.
#[derive(Debug)]
pub struct Recipe {
    /// The number of spatial axes of the network: 2 or 3.
    pub rank: usize,
    /// The number of image channels, excluding the labels of a cascade's previous stage.
    pub channel_count: usize,
    pub(crate) orientation: Option<Orientation>,
    /// Whether the user has confirmed that volumes are used in their stored orientation.
    pub(crate) keeps_orientation: bool,
    /// Whether images are resampled to a target spacing.
    pub(crate) has_spacing: bool,
    /// The unit of the target spacing, if the user has specified it.
    pub(crate) spacing_unit: Option<LengthUnit>,
    pub(crate) assumed_geometry: AssumedGeometry,
    /// The DICOM modality that the model was trained on, if it specifies one.
    pub modality: Option<String>,
    /// Whether the command is `nnunet-predict`, which reads and writes files as nnU-Net does.
    pub is_nnunet_command: bool,
    pub framework: FrameworkConfig,
    pub transforms: Vec<Transform>,
    pub tiling: Tiling,
    pub resample: Resample,
}

/// `fixed_size` is the network's input size along each spatial axis; `None` for a dynamic axis.
fn create_tiling(
    settings: &Settings,
    framework: &FrameworkConfig,
    fixed_size: &[Option<usize>],
) -> Result<Tiling> {
    let rank = fixed_size.len();
    let preset = settings.preset.unwrap_or_default();
    let window = match &settings.window {
        Some(window) => broadcast_values(rank, "window", window)?,
        None => fixed_size.iter().copied().collect::<Option<_>>().ok_or_else(|| {
            let example = if rank == 3 { "96,96,96" } else { "512,512" };
            error!(Invalid, "the network accepts windows of any size; pass the size that it was trained with, as in `window=\"{example}\"`")
        })?,
    };
    ensure!(
        fixed_size
            .iter()
            .zip(&window)
            .all(|(fixed, size)| fixed.is_none_or(|fixed| fixed == *size)),
        Invalid,
        "the network was exported for windows of {}, but `window=` is {}; use the exported size, \
         or export the network with dynamic axes",
        format_input_size(fixed_size),
        join_display(&window, "×")
    );
    let (overlap, blend) = match preset {
        Preset::Monai => (0.25, Blend::Gaussian),
        Preset::Nnunet => (0.5, Blend::Gaussian),
        Preset::Mmseg => (0.25, Blend::Constant),
    };
    let mut tiling = Tiling::new(&window)?
        .preset(preset)
        .overlap(settings.overlap.unwrap_or(overlap))?
        .blend(settings.blend.unwrap_or(blend))
        .padding(settings.padding.unwrap_or_default());
    tiling.mirror = framework.mirror_axes.map(|allowed| allowed && settings.mirror == Some(true));
    if let Some(stride) = &settings.stride {
        ensure!(
            settings.overlap.is_none(),
            Invalid,
            "`overlap=` and `stride=` cannot both be set; remove one of them"
        );
        let stride = broadcast_values(rank, "stride", stride)?;
        ensure!(
            stride.iter().zip(&window).all(|(stride, size)| (1..=*size).contains(stride)),
            Invalid,
            "`stride=` must be from 1 to the window size {window:?} along each axis; got {stride:?}"
        );
        tiling.stride = Some(pad_to_3d(&stride, 1));
    }
    Ok(tiling)
}

/// Creates the tiling for a network that has `rank` spatial axes and no recipe.
#[cfg(feature = "python")]
pub fn tiling_from_settings(settings: &Settings, rank: usize) -> Result<Tiling> {
    ensure!(
        settings.window.is_some(),
        Invalid,
        "the window size is required; pass the size that the model was trained with, as in `window=96`"
    );
    create_tiling(settings, &FrameworkConfig::default(), &vec![None; rank])
}

impl Recipe {
    /// Returns whether the recipe needs a volume's spacing.
    #[cfg(feature = "python")]
    pub fn needs_spacing(&self) -> bool {
        self.has_spacing
    }

    /// Returns whether the recipe needs a volume's orientation.
    #[cfg(feature = "python")]
    pub fn needs_orientation(&self) -> bool {
        self.orientation.is_some()
    }

    /// Validates `settings` for a network with `input_channel_count` channels. `fixed_size` is its
    /// input size along each spatial axis; `None` for a dynamic axis.
    pub fn new(
        settings: &Settings,
        framework: FrameworkConfig,
        input_channel_count: usize,
        fixed_size: &[Option<usize>],
    ) -> Result<Recipe> {
        let channel_count = input_channel_count - framework.count_previous_stage_labels();
        let rank = fixed_size.len();
        let resample = settings.resample.unwrap_or_default();
        let tiling = create_tiling(settings, &framework, fixed_size)?;
        ensure!(
            tiling.preset != Preset::Nnunet || resample != Resample::Labels,
            Invalid,
            "the nnunet preset resamples logits or probabilities, not labels; remove `resample=\"labels\"`"
        );
        let transforms =
            TransformBuilder { settings, framework: &framework, channel_count, rank }.build()?;
        let spacing = settings.assume_spacing.as_deref().map(parse_assumed_spacing).transpose()?;
        let parse_modality =
            |name: &String| dicom::parse_modality(name).map_or(name.to_uppercase(), String::from);
        Ok(Recipe {
            keeps_orientation: settings.keep_orientation == Some(true)
                || settings.is_nnunet_command,
            spacing_unit: settings.spacing_unit,
            modality: settings.modality.as_ref().map(parse_modality),
            is_nnunet_command: settings.is_nnunet_command,
            rank,
            channel_count,
            orientation: settings.orientation,
            has_spacing: settings.spacing.is_some(),
            assumed_geometry: AssumedGeometry { spacing, orientation: settings.assume_orientation },
            framework,
            transforms,
            tiling,
            resample,
        })
    }

    /// Returns the permutation from the network's axes to those of the compiled graph.
    ///
    /// With MONAI's conventions, the first axis of a 3D network is the file's fastest axis. The
    /// graph reverses the axes, so that its logits have the same memory layout as the file.
    pub fn graph_axis_order(&self) -> AxisOrder {
        match self.rank == 3 && self.tiling.preset != Preset::Nnunet {
            true => AxisOrder::FASTEST_FIRST,
            false => AxisOrder::IDENTITY,
        }
    }

    /// Returns the mode in which to read each file of a case that has `file_count` files.
    pub fn read_mode(&self, file_count: usize) -> ReadMode {
        let channels = self.channel_count.div_ceil(file_count.max(1));
        ReadMode::ModelInput { channels, rank: self.rank, reader: self.framework.reader }
    }
}

/// Converts the x, y and z values of `assume_spacing` to a spacing with the slowest axis first.
pub fn parse_assumed_spacing(values: &[f64]) -> Result<[f64; 3]> {
    let values = broadcast_values(3, "assume_spacing", values)?;
    check_positive("assume_spacing", values.iter().copied())?;
    Ok([values[2], values[1], values[0]])
}

/// Formats a network's input size, as in `96×96×any`.
pub fn format_input_size(sizes: &[Option<usize>]) -> String {
    join_display(sizes.iter().map(|size| size.map_or("any".into(), |size| size.to_string())), "×")
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let to_lowercase_name = |value: &dyn fmt::Debug| format!("{value:?}").to_lowercase();
        let Tiling { window, overlap, stride, blend, preset, padding, .. } = &self.tiling;
        if *preset != Preset::Monai {
            write!(f, "preset {}; ", to_lowercase_name(preset))?;
        }
        for transform in &self.transforms {
            match (transform, self.orientation) {
                (Transform::Orient, Some(orientation)) => write!(f, "orientation {orientation}; "),
                _ => format_transform(f, transform, self.channel_count),
            }?;
        }
        let format_sizes = |sizes: &[usize; 3]| join_display(&sizes[3 - self.rank..], ",");
        let overlap_or_stride = stride.map_or(format!("overlap {overlap}"), |stride| {
            format!("stride {}", format_sizes(&stride))
        });
        write!(
            f,
            "window {}; {overlap_or_stride}; blend {}",
            format_sizes(window),
            to_lowercase_name(blend)
        )?;
        let optional_settings = [
            (*padding != Default::default(), format!("padding {}", to_lowercase_name(padding))),
            (self.tiling.is_mirrored(), "mirror".into()),
            (
                self.resample != Resample::Logits,
                format!("resample {}", to_lowercase_name(&self.resample)),
            ),
        ];
        optional_settings
            .iter()
            .filter(|(is_set, _)| *is_set)
            .try_for_each(|(_, text)| write!(f, "; {text}"))
    }
}
