//! Parses nnU-Net's plans.json, in the old and the new format.

use serde_json::Map;

use super::{architecture::take_architecture, dataset::Dataset};
use crate::{
    error::{Result, ensure, error},
    geometry::Interpolation,
    import::torch::Architecture,
    io::ImageReaderKind,
    model::{
        Decide, FrameworkConfig, Settings,
        config::framework_config::ChannelIntensityOp,
        loader::config_object::{ConfigObject, UnsupportedFeatures},
    },
    preprocess::{IntensityOp, PreviousStage, Resampler, VoxelSelection},
    tiling::Preset,
};

const MAX_CHANNELS: usize = 1 << 10;

/// The keys of the root object and of a configuration that only planning and training read.
const TRAINING_KEYS: &str = "dataset_name plans_name experiment_planner_used pretrain_info \
    continue_training original_median_spacing_after_transp original_median_shape_after_transp \
    data_identifier batch_size batch_dice median_image_size_in_voxels \
    median_patient_size_in_voxels next_stage";

/// The model that one configuration of the plans describes.
pub struct ParsedPlans {
    pub architecture: Architecture,
    pub settings: Settings,
    pub framework: FrameworkConfig,
}

/// Consumes the configurations of `plans`, and returns one merged with those that it inherits from.
fn take_configuration(plans: &mut ConfigObject, name: &str) -> Result<ConfigObject> {
    let mut configurations = plans.require_object("configurations")?;
    let mut merged = Map::new();
    let mut next_name = Some(name.to_owned());
    // Each configuration is consumed, so a cycle ends at a missing one.
    while let Some(name) = next_name {
        let mut configuration = configurations.require_object(&name).map_err(|_| {
            error!(
                Invalid,
                "the configuration {name} is missing from plans.json, or is part of an inheritance cycle"
            )
        })?;
        next_name = configuration.take("inherits_from")?;
        for (key, value) in configuration.entries {
            merged.entry(key).or_insert(value);
        }
    }
    Ok(ConfigObject::new(format!("the configuration {name}"), merged))
}

/// Consumes the resampler for `target`, which is data, seg or probabilities.
///
/// Before 2.9, nnU-Net applies the `mode` of its torch resampler only when it resamples one axis
/// separately.
fn take_resampler(
    configuration: &mut ConfigObject,
    target: &str,
    is_before_2_9: bool,
) -> Result<Resampler> {
    let function = configuration.require::<String>(&format!("resampling_fn_{target}"));
    let mut arguments = configuration.take_object(&format!("resampling_fn_{target}_kwargs"))?;
    let function = function?;
    let has_separate_z = arguments.contains("force_separate_z");
    let mut force_separate_axis = arguments.take("force_separate_z")?;
    let (in_plane, out_of_plane) = match function.as_str() {
        "resample_data_or_seg_to_shape" => {
            let to_interpolation = |key: &str, order: u8| match order {
                0 => Ok(Interpolation::Nearest),
                1 => Ok(Interpolation::Linear),
                _ => Err(error!(
                    Unsupported,
                    "resampling {target} with {key} {order} is not supported (expected 0 or 1, or 3 for the \
                     order of data)"
                )),
            };
            if !has_separate_z {
                force_separate_axis = Some(false);
            }
            let in_plane = match arguments.take("order")?.unwrap_or(3) {
                3 if target == "data" => None,
                order => Some(to_interpolation("order", order)?),
            };
            (in_plane, to_interpolation("order_z", arguments.take("order_z")?.unwrap_or(0))?)
        }
        "resample_torch_fornnunet" => {
            let mut take_mode = |key: &str, default: &str| match arguments
                .take::<String>(key)?
                .as_deref()
                .unwrap_or(default)
            {
                "nearest-exact" => Ok(Interpolation::NearestF32),
                "linear" => Ok(Interpolation::Linear),
                other => Err(error!(
                    Unsupported,
                    "resampling {target} with {key} {other} is not supported (expected linear or nearest-exact)"
                )),
            };
            let in_plane = take_mode("mode", "linear")?;
            let out_of_plane = take_mode("aniso_axis_mode", "nearest-exact")?;
            ensure!(
                in_plane == Interpolation::Linear || !is_before_2_9,
                Unsupported,
                "resampling {target} with mode nearest-exact is not supported for a .pth checkpoint, \
                 because nnU-Net applies it differently before and after 2.9"
            );
            arguments.ignore("device memefficient_seg_resampling");
            (Some(in_plane), out_of_plane)
        }
        other => return Err(error!(Unsupported, "the resampler {other} is not supported")),
    };
    let is_label_map = arguments.take("is_seg")?.unwrap_or(false);
    ensure!(
        is_label_map == (target == "seg"),
        Unsupported,
        "resampling {target} with is_seg {is_label_map} is not supported"
    );
    let anisotropy_threshold = arguments.take("separate_z_anisotropy_threshold")?.unwrap_or(3.0);
    arguments.expect("seg_tiebreak", &["nearest".into()])?;
    arguments.ignore("num_threads");
    arguments.reject_remaining()?;
    Ok(Resampler { in_plane, out_of_plane, force_separate_axis, anisotropy_threshold })
}

fn parse_normalization(
    intensities: &mut ConfigObject,
    scheme: &str,
    channel: usize,
    uses_mask: bool,
) -> Result<Vec<IntensityOp>> {
    Ok(match scheme {
        "CTNormalization" => {
            let mut statistics = intensities.require_object(&channel.to_string())?;
            statistics.name = format!("the intensity properties of channel {channel}");
            let low: f32 = statistics.require("percentile_00_5")?;
            let high: f32 = statistics.require("percentile_99_5")?;
            let std_dev = statistics.require::<f32>("std")?.max(1e-8);
            let mean = statistics.require("mean")?;
            vec![
                IntensityOp::Clip { low: low.min(high), high },
                IntensityOp::Normalize { mean, std_dev },
            ]
        }
        "ZScoreNormalization" => {
            vec![IntensityOp::Standardize(if uses_mask {
                VoxelSelection::FilledMask
            } else {
                VoxelSelection::All
            })]
        }
        "RescaleTo01Normalization" => vec![IntensityOp::Rescale { low: 0.0, high: 1.0 }],
        "RGBTo01Normalization" => vec![IntensityOp::ScaleU8],
        "NoNormalization" => vec![],
        other => {
            return Err(error!(Unsupported, "the normalization scheme {other} is not supported"));
        }
    })
}

fn take_transposition(plans: &mut ConfigObject) -> Result<[usize; 3]> {
    let forward: [usize; 3] = plans.require("transpose_forward")?;
    let backward: [usize; 3] = plans.require("transpose_backward")?;
    ensure!(
        (0..3).all(|axis| forward.get(backward[axis]) == Some(&axis)),
        Invalid,
        "plans.json has transpose_forward {forward:?}, which transpose_backward {backward:?} does \
         not invert; copy the file again from the training output"
    );
    Ok(forward)
}

fn parse_reader(name: &str) -> Result<ImageReaderKind> {
    match name {
        "SimpleITKIO" | "SimpleITKIOWithReorient" => Ok(ImageReaderKind::NnunetItk),
        "NibabelIO" | "NibabelIOWithReorient" => Ok(ImageReaderKind::NnunetNibabel),
        "NaturalImage2DIO" | "Tiff3DIO" => Ok(ImageReaderKind::NnunetRaster),
        _ => Err(error!(Unsupported, "the reader {name} is not supported")),
    }
}

/// Reads the configuration `name`. One error names every feature that is not supported.
pub fn parse_plans(
    mut plans: ConfigObject,
    dataset: Dataset,
    name: &str,
    is_before_2_9: bool,
) -> Result<ParsedPlans> {
    let mut configuration = take_configuration(&mut plans, name)?;
    let mut unsupported = UnsupportedFeatures::default();
    let mut channel_count = dataset.channel_names.len();
    let mut settings = Settings { modality: dataset.get_modality(), ..Settings::default() };
    let mut framework = FrameworkConfig {
        transpose: take_transposition(&mut plans)?,
        region_labels: dataset.region_labels,
        output_names: dataset.output_names,
        scored_classes: Some(dataset.classes),
        ..FrameworkConfig::default()
    };
    let window: Vec<usize> = configuration.require("patch_size")?;
    let schemes: Vec<String> = configuration.require("normalization_schemes")?;
    let masks: Vec<bool> = configuration.require("use_mask_for_norm")?;
    ensure!(
        matches!(window.len(), 2 | 3),
        Invalid,
        "plans.json has an invalid patch size: expected 2 or 3 values, got {window:?}; copy the \
         file again from the training output"
    );
    let max_channel_count = schemes.len().min(masks.len()).min(MAX_CHANNELS);
    ensure!(
        (1..=max_channel_count).contains(&channel_count),
        Invalid,
        "dataset.json has {channel_count} channel(s), but plans.json supports 1 to \
         {max_channel_count}; copy both files again from the training output"
    );

    let mut intensities = plans.take_object("foreground_intensity_properties_by_modality")?;
    intensities
        .entries
        .extend(plans.take_object("foreground_intensity_properties_per_channel")?.entries);
    for (channel, (scheme, uses_mask)) in schemes.iter().zip(masks).take(channel_count).enumerate()
    {
        let ops = parse_normalization(&mut intensities, scheme, channel, uses_mask);
        let ops = unsupported.collect(ops).into_iter().flatten();
        framework.intensity_ops.extend(ops.map(|op| ChannelIntensityOp { channel, op }));
    }
    let is_cascade = configuration.take::<String>("previous_stage")?.is_some();
    let [image, logits, labels] = ["data", "probabilities", "seg"]
        .map(|target| take_resampler(&mut configuration, target, is_before_2_9));
    if let Some((image, logits)) = unsupported.collect(image).zip(unsupported.collect(logits)) {
        framework.image_resampler = image;
        framework.logit_resampler = logits;
    }
    if is_cascade {
        channel_count += dataset.foreground_labels.len();
        framework.previous_stage = unsupported
            .collect(labels)
            .map(|resampler| PreviousStage { resampler, labels: dataset.foreground_labels });
    }
    let reader: String = plans.require("image_reader_writer")?;
    framework.reader = unsupported.collect(parse_reader(&reader)).unwrap_or_default();
    unsupported.collect(configuration.expect("preprocessor_name", &["DefaultPreprocessor".into()]));
    unsupported.collect(plans.expect("label_manager", &["LabelManager".into()]));
    let architecture =
        unsupported.collect(take_architecture(&mut configuration, channel_count, window.len()));

    settings.preset = Some(Preset::Nnunet);
    settings.orientation = reader.ends_with("WithReorient").then(|| "RAS".parse()).transpose()?;
    settings.window = Some(window);
    settings.spacing = Some(configuration.require("spacing")?);
    settings.decide =
        Some(if framework.region_labels.is_some() { Decide::Threshold } else { Decide::Argmax });
    for mut object in [plans, configuration] {
        object.ignore(TRAINING_KEYS);
        unsupported.collect(object.reject_remaining());
    }
    unsupported.into_result("docs/nnunet.md")?;
    let architecture = architecture.expect("an unsupported network was rejected");
    Ok(ParsedPlans { architecture, settings, framework })
}
