//! Builds the ordered list of preprocessing transforms from the settings.

use std::fmt;

use super::{
    framework_config::ChannelIntensityOp,
    options::{Stage, Standardise},
    settings::{broadcast_values, check_positive},
};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::pad_to_3d,
    model::{FrameworkConfig, Settings},
    preprocess::{Crop, Foreground, IntensityOp, NnunetResample, Transform, VoxelSelection},
    tiling::Preset,
};

/// The maximum value of `crop_margin` and `crop_multiple`, in voxels.
const MAX_CROP_MARGIN: usize = 1 << 12;

/// Builds the transforms for an image of `channel_count` channels and a network of `rank` spatial
/// axes.
pub struct TransformBuilder<'a> {
    pub settings: &'a Settings,
    pub framework: &'a FrameworkConfig,
    pub channel_count: usize,
    pub rank: usize,
}

fn parse_range(name: &str, values: &[f32], example: &str) -> Result<(f32, f32)> {
    match *values {
        [low, high] if low < high => Ok((low, high)),
        _ => Err(error!(
            Invalid,
            "`{name}=` takes a lower and a higher value, as in {example}; got {values:?}"
        )),
    }
}

impl TransformBuilder<'_> {
    fn is_nnunet_preset(&self) -> bool {
        self.settings.preset == Some(Preset::Nnunet)
    }

    pub fn build(&self) -> Result<Vec<Transform>> {
        use Stage::*;
        let default_order = match self.is_nnunet_preset() {
            true => [Orientation, Crop, Clip, Mean, Standardise, Rescale, Spacing],
            false => [Orientation, Spacing, Clip, Mean, Standardise, Rescale, Crop],
        };
        // The listed stages are reordered among themselves. The others keep their positions.
        let listed = self.settings.order.as_deref().unwrap_or_default();
        let is_distinct = (0..listed.len()).all(|index| !listed[..index].contains(&listed[index]));
        ensure!(is_distinct, Invalid, "`order=` lists a transform twice; list each at most once");
        let mut remaining = listed.iter();
        let order = default_order.map(|stage| {
            *listed.contains(&stage).then(|| remaining.next()).flatten().unwrap_or(&stage)
        });
        ensure!(
            !self.is_nnunet_preset() || order[0] == Orientation && order[1] == Crop,
            Invalid,
            "the nnunet preset applies orientation and crop first; remove them from `order=`"
        );
        let transforms = order.into_iter().map(|stage| self.build_stage(stage));
        Ok(transforms.collect::<Result<Vec<_>>>()?.concat())
    }

    fn build_stage(&self, stage: Stage) -> Result<Vec<Transform>> {
        let settings = self.settings;
        let channels = 0..self.channel_count;
        let build_with_statistics =
            |op: IntensityOp| match settings.per_channel.unwrap_or(self.is_nnunet_preset()) {
                true => channels
                    .clone()
                    .map(|channel| Transform::Intensity(channel..channel + 1, op))
                    .collect(),
                false => vec![Transform::Intensity(channels.clone(), op)],
            };
        Ok(match stage {
            Stage::Orientation => vec![Transform::Orient],
            Stage::Spacing => self.build_resampling()?.into_iter().collect(),
            Stage::Crop => self.build_crop()?.into_iter().collect(),
            Stage::Mean => self.build_normalization()?,
            Stage::Clip if let Some(clip) = &settings.clip => {
                let (low, high) = parse_range("clip", clip, "-175,250")?;
                vec![Transform::Intensity(channels, IntensityOp::Clip { low, high })]
            }
            Stage::Standardise if let Some(selection) = settings.standardise => {
                build_with_statistics(IntensityOp::Standardize(match selection {
                    Standardise::All => VoxelSelection::All,
                    Standardise::Nonzero => VoxelSelection::NonZero,
                }))
            }
            Stage::Rescale if let Some(rescale) = &settings.rescale => {
                let (low, high) = parse_range("rescale", rescale, "0,1")?;
                build_with_statistics(IntensityOp::Rescale { low, high })
            }
            _ => vec![],
        })
    }

    fn build_normalization(&self) -> Result<Vec<Transform>> {
        let TransformBuilder { settings, channel_count, .. } = *self;
        let to_transform =
            |ChannelIntensityOp { channel, op }| Transform::Intensity(channel..channel + 1, op);
        let mut ops = self.framework.intensity_ops.clone();
        if settings.mean.is_some() || settings.std.is_some() {
            let mean = broadcast_values(
                channel_count,
                "mean",
                settings.mean.as_deref().unwrap_or(&[0.0]),
            )?;
            let std_dev =
                broadcast_values(channel_count, "std", settings.std.as_deref().unwrap_or(&[1.0]))?;
            ensure!(
                mean.iter().all(|mean| mean.is_finite()),
                Invalid,
                "`mean=` must be finite; got {mean:?}"
            );
            check_positive("std", std_dev.iter().copied().map(f64::from))?;
            ops.extend((0..channel_count).map(|channel| ChannelIntensityOp {
                channel,
                op: IntensityOp::Normalize { mean: mean[channel], std_dev: std_dev[channel] },
            }));
            if ops.iter().all(|entry| entry.op == ops[0].op) {
                return Ok(vec![Transform::Intensity(0..channel_count, ops[0].op)]);
            }
        }
        Ok(ops.into_iter().map(to_transform).collect())
    }

    fn build_resampling(&self) -> Result<Option<Transform>> {
        let scale = self.settings.scale.filter(|&scale| scale != 1.0);
        let Some(spacing) = &self.settings.spacing else {
            return check_positive("scale", scale).map(|()| scale.map(Transform::Scale));
        };
        ensure!(
            scale.is_none(),
            Invalid,
            "`spacing=` (for volumes) and `scale=` (for 2D images) cannot both be set; remove one of them"
        );
        let targets = broadcast_values(self.rank, "spacing", spacing)?.into_iter();
        let targets = pad_to_3d(
            &targets.map(|length| (length != -1.0).then_some(length)).collect::<Vec<_>>(),
            None,
        );
        check_positive("spacing", targets.into_iter().flatten())?;
        let FrameworkConfig { image_resampler: image, logit_resampler: logits, .. } =
            *self.framework;
        Ok(Some(match self.is_nnunet_preset() {
            true => Transform::Resize(NnunetResample {
                target_spacing: targets,
                image,
                logits,
                previous_stage: self.framework.previous_stage.clone(),
            }),
            false => Transform::Spacing(targets),
        }))
    }

    fn build_crop(&self) -> Result<Option<Transform>> {
        let settings = self.settings;
        let default_foreground =
            if self.is_nnunet_preset() { Foreground::Nonzero } else { Foreground::All };
        let parse_sizes = |name: &str, values: &Option<Vec<usize>>, min: usize| {
            let sizes = broadcast_values(self.rank, name, values.as_deref().unwrap_or(&[min]))?;
            ensure!(
                sizes.iter().all(|size| (min..=MAX_CROP_MARGIN).contains(size)),
                Invalid,
                "`{name}=` takes values from {min} to {MAX_CROP_MARGIN}; got {sizes:?}"
            );
            Ok(pad_to_3d(&sizes, min))
        };
        let masked_z_score = IntensityOp::Standardize(VoxelSelection::FilledMask);
        let crop = Crop {
            foreground: settings.crop.unwrap_or(default_foreground),
            channels: self.channel_count,
            margin: parse_sizes("crop_margin", &settings.crop_margin, 0)?,
            clamp_to_image: settings.crop_inside == Some(true),
            size_multiple: parse_sizes("crop_multiple", &settings.crop_multiple, 1)?,
            needs_filled_mask: self.framework.previous_stage.is_some()
                || self.framework.intensity_ops.iter().any(|entry| entry.op == masked_z_score),
        };
        let has_effect =
            crop.margin != [0; 3] || crop.size_multiple != [1; 3] || crop.needs_filled_mask;
        Ok((crop.foreground != Foreground::All || has_effect).then_some(Transform::Crop(crop)))
    }
}

/// Formats `transform` with the names of recipe keys, for an image of `channel_count` channels.
pub fn format_transform(
    f: &mut fmt::Formatter,
    transform: &Transform,
    channel_count: usize,
) -> fmt::Result {
    let format_spacing = |targets: &[Option<f64>; 3]| join_display(targets.iter().flatten(), ",");
    match transform {
        Transform::Orient => Ok(()),
        Transform::Spacing(targets)
        | Transform::Resize(NnunetResample { target_spacing: targets, .. }) => {
            write!(f, "spacing {}; ", format_spacing(targets))
        }
        Transform::Scale(scale) => write!(f, "scale {scale}; "),
        Transform::Crop(crop) => {
            write!(f, "crop {}; ", format!("{:?}", crop.foreground).to_lowercase())
        }
        Transform::Intensity(channels, op) if channels.len() == channel_count => {
            write!(f, "{op}; ")
        }
        Transform::Intensity(channels, op) => write!(f, "channel {}: {op}; ", channels.start),
    }
}
