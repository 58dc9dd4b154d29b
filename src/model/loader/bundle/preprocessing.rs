//! Converts MONAI's preprocessing transforms and inferers to recipe settings.

use serde_json::{Value, json};

use super::component::Component;
use crate::{
    error::{Result, ensure, error},
    geometry::Padding,
    io::ImageReaderKind,
    model::{FrameworkConfig, Settings, Stage, Standardise},
    preprocess::Foreground,
    tiling::{Blend, Preset},
};

/// Accumulates the settings of a sequence of preprocessing transforms.
pub struct PreprocessingBuilder<'a> {
    pub settings: &'a mut Settings,
    pub framework: &'a mut FrameworkConfig,
    pub image_key: &'a str,
    /// The `channel_wise` argument of each transform that computes statistics.
    pub channel_wise_flags: Vec<bool>,
    /// The name of a transform that removes the image's metadata.
    pub metadata_remover: Option<String>,
}

impl PreprocessingBuilder<'_> {
    fn append_stage(&mut self, transform: &Component, stage: Stage) -> Result<()> {
        let order = self.settings.order.get_or_insert_default();
        ensure!(
            !order.contains(&stage),
            Unsupported,
            "{} after another transform of the same kind is not supported",
            transform.name()
        );
        order.push(stage);
        Ok(())
    }

    pub fn add_transform(&mut self, transform: &mut Component) -> Result<()> {
        let Some(key_index) = transform.take_key_index(self.image_key)? else { return Ok(()) };
        let name = transform.get_transform_name();
        let ignored = match name.as_str() {
            "LoadImage" => self.add_loader(transform)?,
            "EnsureChannelFirst" => {
                let channel_axis = transform.take::<Value>("channel_dim")?.unwrap_or(json!(-1));
                ensure!(
                    [json!(0), json!(-1), json!("no_channel")].contains(&channel_axis),
                    Unsupported,
                    "{} with channel_dim = {channel_axis} is not supported",
                    transform.name()
                );
                self.framework.has_leading_channel_axis = channel_axis == 0;
                "strict_check meta_keys meta_key_postfix"
            }
            "AddChannel" => {
                self.framework.has_leading_channel_axis = false;
                ""
            }
            "EnsureType" | "ToTensor" | "ToDevice" | "CastToType" | "Identity" => {
                let is_tensor =
                    transform.take::<String>("data_type")?.is_none_or(|name| name == "tensor");
                if transform.take::<bool>("track_meta")? == Some(false) || !is_tensor {
                    self.metadata_remover = Some(transform.name().into());
                }
                "device wrap_sequence non_blocking"
            }
            "Orientation" => {
                self.append_stage(transform, Stage::Orientation)?;
                let mut code = transform.take::<String>("axcodes")?.unwrap_or_default();
                if transform.take_flag("as_closest_canonical")? {
                    code = "RAS".into();
                }
                let orientation = code.parse().map_err(|_| {
                    error!(Invalid, "the orientation '{code}' is not a valid code such as RAS")
                })?;
                self.settings.orientation = Some(orientation);
                transform.expect("labels", &[json!([["L", "R"], ["P", "A"], ["I", "S"]])])?;
                "lazy meta_keys meta_key_postfix"
            }
            "Spacing" => {
                self.append_stage(transform, Stage::Spacing)?;
                let spacing = transform.take_list::<f64>("pixdim")?.unwrap_or_default().into_iter();
                self.settings.spacing =
                    Some(spacing.map(|length| if length > 0.0 { length } else { -1.0 }).collect());
                transform.expect_for_key(
                    "mode",
                    key_index,
                    &["bilinear".into(), "trilinear".into()],
                )?;
                transform.expect_for_key("padding_mode", key_index, &["border".into()])?;
                transform.expect("diagonal", &[false.into()])?;
                transform.expect("scale_extent", &[false.into()])?;
                transform.expect("recompute_affine", &[false.into()])?;
                transform.expect("lazy", &[false.into()])?;
                transform.expect("min_pixdim", &[])?;
                transform.expect("max_pixdim", &[])?;
                "align_corners ensure_same_shape meta_keys meta_key_postfix"
            }
            "CropForeground" => self.add_crop(transform, key_index)?,
            _ => self.add_intensity_transform(transform, &name)?,
        };
        transform.expect_float_dtype(key_index)?;
        transform.finish(ignored)
    }

    /// Without its metadata, MONAI resamples an image as if it had the identity affine, and cannot
    /// invert any spatial transform.
    pub fn check_metadata(&self) -> Result<()> {
        let Some(name) = &self.metadata_remover else { return Ok(()) };
        ensure!(
            self.settings.spacing.is_none() && self.settings.orientation.is_none(),
            Unsupported,
            "{name} with track_meta = false or a data_type that removes the image's geometry is not supported"
        );
        Ok(())
    }

    /// Like `add_crop` and `add_intensity_transform`, returns the names of the arguments to ignore.
    fn add_loader(&mut self, transform: &mut Component) -> Result<&'static str> {
        self.framework.reader = match transform.take::<String>("reader")? {
            None => ImageReaderKind::Monai,
            Some(name) => match name.to_lowercase().as_str() {
                "itkreader" => ImageReaderKind::MonaiItk,
                "nibabelreader" | "pilreader" | "numpyreader" => ImageReaderKind::Monai,
                _ => {
                    return Err(error!(
                        Unsupported,
                        "{} with reader = {name} is not supported",
                        transform.name()
                    ));
                }
            },
        };
        // `reverse_indexing` defaults to true for PILReader and to false for ITKReader. Both
        // defaults result in the axis order columns, rows.
        let default_reverses = self.framework.reader == ImageReaderKind::Monai;
        let reverses = transform.take("reverse_indexing")?.unwrap_or(default_reverses);
        ensure!(
            default_reverses || !reverses,
            Unsupported,
            "{} with reverse_indexing = true is not supported",
            transform.name()
        );
        self.framework.columns_first = reverses == default_reverses;
        self.framework.has_leading_channel_axis = !transform.take_flag("ensure_channel_first")?;
        Ok("image_only simple_keys overwriting meta_keys meta_key_postfix prune_meta_pattern \
            prune_meta_sep expanduser")
    }

    fn add_crop(&mut self, transform: &mut Component, key_index: usize) -> Result<&'static str> {
        self.append_stage(transform, Stage::Crop)?;
        transform.expect("source_key", &[self.image_key.into()])?;
        transform.expect("channel_indices", &[])?;
        let settings = &mut *self.settings;
        settings.crop = Some(Foreground::Positive);
        settings.crop_margin = transform.take_list("margin")?;
        settings.crop_multiple = transform.take_list("k_divisible")?;
        let clips_margin = transform.take_flag("allow_smaller")?;
        settings.crop_inside = Some(clips_margin);
        let may_pad = settings.crop_multiple.iter().flatten().any(|&multiple| multiple > 1)
            || !clips_margin && settings.crop_margin.iter().flatten().any(|&margin| margin > 0);
        let mode = transform.take_for_key("mode", key_index)?;
        let is_supported = mode.is_null() || mode == "constant" || mode.is_string() && !may_pad;
        ensure!(
            is_supported,
            Unsupported,
            "{} with mode = {mode} is not supported",
            transform.name()
        );
        Ok("start_coord_key end_coord_key lazy")
    }

    fn add_intensity_transform(
        &mut self,
        transform: &mut Component,
        name: &str,
    ) -> Result<&'static str> {
        match name {
            "ScaleIntensityRange" => {
                let input_min: f32 = transform.require("a_min")?;
                let input_max: f32 = transform.require("a_max")?;
                let output_range = transform.take("b_min")?.zip(transform.take("b_max")?);
                if transform.take_flag("clip")? {
                    ensure!(
                        output_range.is_some(),
                        Unsupported,
                        "{} with clip but not b_min and b_max is not supported",
                        transform.name()
                    );
                    self.append_stage(transform, Stage::Clip)?;
                    self.settings.clip = Some(vec![input_min, input_max]);
                }
                self.append_stage(transform, Stage::Mean)?;
                let (output_min, output_max): (f32, f32) = output_range.unwrap_or((0.0, 1.0));
                let std_dev = (input_max - input_min) / (output_max - output_min);
                self.settings.mean = Some(vec![input_min - output_min * std_dev]);
                self.settings.std = Some(vec![std_dev]);
            }
            "ScaleIntensity" => {
                self.append_stage(transform, Stage::Rescale)?;
                let has_range = !transform.take_null("minv") && !transform.take_null("maxv");
                ensure!(
                    has_range,
                    Unsupported,
                    "{} with a null minv or maxv is not supported",
                    transform.name()
                );
                let low = transform.take("minv")?.unwrap_or(0.0);
                self.settings.rescale = Some(vec![low, transform.take("maxv")?.unwrap_or(1.0)]);
                self.channel_wise_flags.push(transform.take_flag("channel_wise")?);
                // MONAI uses `factor` only without a range.
                return Ok("factor");
            }
            "NormalizeIntensity" => self.add_normalization(transform)?,
            _ => {
                return Err(error!(
                    Unsupported,
                    "the transform {} is not supported",
                    transform.name()
                ));
            }
        }
        Ok("")
    }

    fn add_normalization(&mut self, transform: &mut Component) -> Result<()> {
        let skips_zeros = transform.take_flag("nonzero")?;
        let is_channel_wise = transform.take_flag("channel_wise")?;
        match (transform.take_list("subtrahend")?, transform.take_list("divisor")?) {
            (None, None) => {
                self.append_stage(transform, Stage::Standardise)?;
                self.settings.standardise =
                    Some(if skips_zeros { Standardise::Nonzero } else { Standardise::All });
                self.channel_wise_flags.push(is_channel_wise);
            }
            (Some(mean), Some(std_dev)) => {
                self.append_stage(transform, Stage::Mean)?;
                ensure!(
                    !skips_zeros,
                    Unsupported,
                    "{} with nonzero and a subtrahend is not supported",
                    transform.name()
                );
                // Otherwise MONAI broadcasts a list along the last spatial axis.
                ensure!(
                    is_channel_wise || mean.len().max(std_dev.len()) == 1,
                    Unsupported,
                    "{} with lists of values but not channel_wise is not supported",
                    transform.name()
                );
                self.settings.mean = Some(mean);
                self.settings.std = Some(std_dev);
            }
            _ => {
                return Err(error!(
                    Unsupported,
                    "{} with only one of subtrahend and divisor is not supported",
                    transform.name()
                ));
            }
        }
        Ok(())
    }
}

pub fn apply_inferer(inferer: &mut Component, settings: &mut Settings) -> Result<()> {
    let is_sliding = matches!(inferer.name(), "SlidingWindowInferer" | "SlidingWindowInfererAdapt");
    ensure!(is_sliding, Unsupported, "the inferer {} is not supported", inferer.name());
    let window = inferer.take_list::<usize>("roi_size")?.unwrap_or_default();
    match inferer.take_list::<f64>("overlap")?.as_deref() {
        None => {}
        Some(&[overlap]) => settings.overlap = Some(overlap),
        Some(overlaps) => {
            let to_stride = |(overlap, &size): (&f64, &usize)| {
                (Preset::Monai.compute_stride(size, *overlap) as usize).max(1)
            };
            settings.stride =
                Some(overlaps.iter().zip(window.iter().cycle()).map(to_stride).collect());
        }
    }
    settings.window = Some(window);
    settings.blend = Some(inferer.take("mode")?.unwrap_or(Blend::Constant));
    settings.padding = Some(match inferer.take::<Value>("padding_mode")? {
        Some(mode) if mode != "constant" => inferer.arguments.convert("padding_mode", &mode)?,
        _ => Padding::Zero,
    });
    inferer.expect("sigma_scale", &[json!(0.125)])?;
    inferer.expect("cval", &[json!(0)])?;
    inferer.expect("with_coord", &[json!(false)])?;
    inferer.finish("sw_batch_size sw_device device progress cache_roi_weight_map cpu_thresh buffer_steps buffer_dim")
}
