//! Defines the recipe settings that come from a TOML file, from flags or from code.

use std::{fmt::Display, path::PathBuf, str::FromStr};

use serde::{Deserialize, Deserializer};

use super::lenient_toml::{format_toml_error, quote_bare_values};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{LengthUnit, Orientation, Padding},
    model::{Decide, Largest, Resample, Stage, Standardise},
    preprocess::Foreground,
    tiling::{Blend, Preset},
};

/// The newest version of the recipe format. A file without one has version 1.
const RECIPE_VERSION: u32 = 1;

/// The preprocessing, sliding-window and postprocessing settings of a model.
///
/// A field that is `None` takes its value from the model's recipe, or else has its default.
#[derive(Clone, Debug, Default, PartialEq, documented::DocumentedFieldsOpt, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Settings {
    pub(crate) version: Option<u32>,
    /// Window size along the network's axes, as in 96,96,96 (default: the graph's fixed input size)
    #[serde(deserialize_with = "deserialize_list")]
    pub window: Option<Vec<usize>>,
    /// Fraction of a window that overlaps the next window (default: 0.25; 0.5 for nnunet)
    pub overlap: Option<f64>,
    /// Distance between consecutive windows in voxels, instead of `overlap=`
    #[serde(deserialize_with = "deserialize_list")]
    pub stride: Option<Vec<usize>>,
    /// Padding mode for an image that is smaller than the window (default: zero)
    pub padding: Option<Padding>,
    /// Weighting of overlapping windows (default: gaussian; constant for mmseg)
    pub blend: Option<Blend>,
    /// Framework whose conventions are reproduced (default: monai)
    pub preset: Option<Preset>,
    /// Reorient volumes to this orientation code, as in RAS, or to the orientation of this training image (default: no reorientation)
    pub orientation: Option<Orientation>,
    /// Pass volumes to an nnU-Net model in their stored orientation, even for DICOM input or mixed orientations
    pub keep_orientation: Option<bool>,
    /// Length unit of the model's target spacing: m, cm, mm, um or nm (default: mm)
    pub spacing_unit: Option<LengthUnit>,
    /// DICOM modality that the model expects, as in CT. Series of other modalities are skipped
    pub modality: Option<String>,
    /// Resample volumes to this spacing in millimeters, as in 1.5,1.5,2; -1 leaves an axis unchanged (default: no resampling)
    #[serde(deserialize_with = "deserialize_list")]
    pub spacing: Option<Vec<f64>>,
    /// Orientation of volumes whose files specify none: the directions of x, y and z, as in LPS
    pub assume_orientation: Option<Orientation>,
    /// Spacing of volumes whose files specify none: millimeters along x, y and z, as in 0.8,0.8,2.5
    #[serde(deserialize_with = "deserialize_list")]
    pub assume_spacing: Option<Vec<f64>>,
    /// Resize 2D images by this factor (default: 1)
    pub scale: Option<f64>,
    /// Clip intensities to this range, in the units of the input file, as in -175,250
    #[serde(deserialize_with = "deserialize_list")]
    pub clip: Option<Vec<f32>>,
    /// Subtract this mean after `clip=`: one value, or one per channel
    #[serde(deserialize_with = "deserialize_list")]
    pub mean: Option<Vec<f32>>,
    /// Divide by this standard deviation after `mean=`: one value, or one per channel
    #[serde(deserialize_with = "deserialize_list")]
    pub std: Option<Vec<f32>>,
    /// Normalize each image to mean 0 and standard deviation 1, with the statistics of these voxels
    pub standardise: Option<Standardise>,
    /// Map the minimum and maximum of each image to this range, as in 0,1
    #[serde(deserialize_with = "deserialize_list")]
    pub rescale: Option<Vec<f32>>,
    /// Compute the statistics of `standardise=` and `rescale=` per channel (default: false; true for nnunet)
    pub per_channel: Option<bool>,
    /// Crop to the bounding box of these voxels (default: all; nonzero for nnunet)
    pub crop: Option<Foreground>,
    /// Enlarge the bounding box of `crop=` by this many voxels on each side (default: 0)
    #[serde(deserialize_with = "deserialize_list")]
    pub crop_margin: Option<Vec<usize>>,
    /// Limit `crop_margin=` to the image bounds instead of padding the image (default: false)
    pub crop_inside: Option<bool>,
    /// Enlarge the bounding box of `crop=` until its size is a multiple of this value (default: 1)
    #[serde(deserialize_with = "deserialize_list")]
    pub crop_multiple: Option<Vec<usize>>,
    /// Reorder these preprocessing transforms among themselves, as in spacing,orientation
    pub order: Option<Vec<Stage>>,
    /// Test-time augmentation: average the predictions for the flips of each window (default: false)
    pub mirror: Option<bool>,
    /// Rule that converts logits to labels (default: threshold for one channel or a sigmoid output, otherwise argmax)
    pub decide: Option<Decide>,
    /// Probability above which a voxel belongs to a channel's class (default: 0.5)
    pub threshold: Option<f32>,
    /// Order in which labels are written where thresholded channels overlap, as in 2,1,3; later labels overwrite earlier ones (default: largest region first)
    #[serde(deserialize_with = "deserialize_list")]
    pub paint_order: Option<Vec<u16>>,
    /// Data that is resampled to the grid of the input file (default: logits)
    pub resample: Option<Resample>,
    /// Keep only the largest connected component: of the entire foreground (all), of each label (each), or of labels and unions as in 1,2+3
    #[serde(deserialize_with = "deserialize_largest")]
    pub largest: Option<Largest>,
    /// Apply the connected-component filtering in this nnU-Net postprocessing.json or .pkl file
    #[serde(skip)]
    pub postprocessing: Option<PathBuf>,
    /// Folds of an nnU-Net model to average, as in 0,1 or all (default: every fold present)
    #[serde(skip)]
    pub folds: Option<Vec<String>>,
    /// Name of the checkpoint file in each fold (default: checkpoint_final.safetensors, or else .pth)
    #[serde(skip)]
    pub checkpoint: Option<String>,
    /// Run an nnU-Net model from a custom trainer, provided that the trainer does not change the network
    #[serde(skip)]
    pub accept_trainer: bool,
    /// Name of each label, starting with the background
    pub classes: Option<Vec<String>>,
    /// Whether the caller is `nnunet-predict`, which reads and writes files as nnU-Net does.
    #[serde(skip)]
    pub(crate) is_nnunet_command: bool,
}

impl Settings {
    pub(crate) fn parse(text: &str) -> Result<Settings> {
        let text = &quote_bare_values(text);
        // Check the version first: the keys of a newer format would be reported as misspellings.
        let table: toml::Table = text.parse().map_err(format_toml_error)?;
        let version = table.get("version").and_then(toml::Value::as_integer).unwrap_or(1);
        ensure!(
            version <= RECIPE_VERSION.into(),
            Unsupported,
            "the recipe has version {version}, but the newest supported version is {RECIPE_VERSION}; use a newer slabwise"
        );
        toml::from_str(text).map_err(format_toml_error)
    }

    /// Fills the fields that are `None` from `defaults`.
    pub(crate) fn merge_defaults(mut self, mut defaults: Settings) -> Settings {
        // `overlap` and `stride` are alternatives, so setting either discards both defaults.
        if self.overlap.is_some() || self.stride.is_some() {
            (defaults.overlap, defaults.stride) = (None, None);
        }
        macro_rules! merge_keys {
            ($($key:ident)*) => {
                let Settings { version: _, accept_trainer, is_nnunet_command, $($key),* } = defaults;
                self.is_nnunet_command |= is_nnunet_command;
                self.accept_trainer |= accept_trainer;
                $(self.$key = self.$key.or($key);)*
            };
        }
        merge_keys!(window overlap stride padding blend preset orientation spacing scale clip mean std
            standardise rescale per_channel crop crop_margin crop_inside crop_multiple order mirror
            decide threshold resample largest classes postprocessing folds checkpoint
            assume_orientation assume_spacing keep_orientation spacing_unit modality paint_order);
        self
    }

    /// Lists the keys that are set and that change the meaning of the network's inputs or outputs.
    pub(crate) fn list_preprocessing_keys(&self) -> Vec<&'static str> {
        macro_rules! list_set_keys {
            ($($key:ident)*) => { [$(self.$key.is_some().then_some(stringify!($key))),*] };
        }
        let keys =
            list_set_keys!(preset orientation scale clip mean std standardise rescale order decide);
        keys.into_iter().flatten().collect()
    }
}

/// Returns `count` values: `values` itself, or its only value repeated. `name` is the option.
pub(crate) fn broadcast_values<T: Copy>(count: usize, name: &str, values: &[T]) -> Result<Vec<T>> {
    ensure!(
        values.len() == 1 || values.len() == count,
        Invalid,
        "`{name}=` has {} values, but this model takes {count}; pass that many, or one value for all",
        values.len()
    );
    Ok(values.iter().copied().cycle().take(count).collect())
}

pub(crate) fn check_positive(name: &str, values: impl IntoIterator<Item = f64>) -> Result<()> {
    match values.into_iter().find(|value| !(*value > 0.0 && value.is_finite())) {
        Some(value) => Err(error!(Invalid, "`{name}=` must be above 0 and finite; got {value}")),
        None => Ok(()),
    }
}

/// Parses `96,96,96`, `96x96x96` or `96`.
pub fn parse_list<T: FromStr<Err: Display>>(text: &str) -> Result<Vec<T>, String> {
    let parse_number = |item: &str| {
        item.trim().parse().map_err(|error| {
            format!("cannot parse '{item}' ({error}); expected numbers separated by commas")
        })
    };
    text.split([',', 'x', 'X', '×']).map(parse_number).collect()
}

/// Deserializes an array, a single number, or a string in the syntax of the flag.
fn deserialize_list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    parse_list(&to_flag_text(toml::Value::deserialize(deserializer)?, ","))
        .map(Some)
        .map_err(serde::de::Error::custom)
}

/// Deserializes a label, a string in the syntax of the flag, or an array of labels and unions.
fn deserialize_largest<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Largest>, D::Error> {
    to_flag_text(toml::Value::deserialize(deserializer)?, ",")
        .parse()
        .map(Some)
        .map_err(serde::de::Error::custom)
}

/// Formats a TOML value in the syntax of the corresponding flag. `40.0` becomes `40`.
fn to_flag_text(value: toml::Value, separator: &str) -> String {
    match value {
        toml::Value::Array(items) => {
            join_display(items.into_iter().map(|item| to_flag_text(item, "+")), separator)
        }
        toml::Value::String(text) => text,
        toml::Value::Float(number) => number.to_string(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_parsed_in_every_supported_syntax() {
        for text in [
            "window = [96, 64]",
            "window = \"96x64\"",
            "\u{feff}window = '96, 64'\r\n",
            "\u{feff}window = 96x64 # mine\r\n",
            "window=96, 64",
            "window = (96, 64)",
            "window = “96×64”",
            "window = [\n  96,\n  64,\n]",
        ] {
            assert_eq!(Settings::parse(text).unwrap().window, Some(vec![96, 64]), "{text}");
        }
        let unquoted = Settings::parse("orientation = RAS\nmirror = True\noverlap = .5").unwrap();
        assert_eq!(
            (unquoted.orientation, unquoted.mirror, unquoted.overlap),
            ("RAS".parse().ok(), Some(true), Some(0.5))
        );
        assert_eq!(Settings::parse("std = 255").unwrap().std, Some(vec![255.0]));
    }

    #[test]
    fn parse_errors_report_the_line_and_a_suggestion() {
        for (text, expected) in [
            ("overlap = 0.5\nwindw = 96", "line 2"),
            ("windw = 96", "did you mean `window`?"),
            ("Crop_Margin = 2", "did you mean `crop-margin`?"),
            ("roi_size = 96", "did you mean `window`?"),
            ("blend = gausian", "did you mean `gaussian`?"),
            ("\nmax-memory = 4GB", "line 2"),
            ("overlap = 0,5", "line 1"),
            ("window: 96", "line 1"),
            ("window = [96.5]", "'96.5'"),
            ("\n\norientation = 'RAX'", "line 3"),
            ("version = 2\nfuture = 1", "newer slabwise"),
        ] {
            let message = Settings::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
