//! Converts MONAI's postprocessing transforms to recipe settings.

use serde_json::json;

use super::{component::Component, config::BundleConfig};
use crate::{
    error::{Result, ensure, error},
    model::{
        Decide, FrameworkConfig, Largest, Resample, Settings, loader::config_object::ConfigObject,
    },
};

/// Accumulates the settings of a sequence of postprocessing transforms.
pub struct PostprocessingBuilder<'a> {
    pub config: &'a BundleConfig,
    pub settings: &'a mut Settings,
    pub framework: &'a mut FrameworkConfig,
    pub image_key: &'a str,
    pub prediction_key: &'a str,
    /// The preprocessing transforms, all of which Invertd must undo.
    pub preprocessing: &'a [ConfigObject],
    /// The decision rule that matches the activation so far: argmax for softmax, threshold for
    /// sigmoid.
    pub activation: Option<Decide>,
}

impl PostprocessingBuilder<'_> {
    pub fn add_transform(&mut self, transform: &mut Component) -> Result<()> {
        let Some(key_index) = transform.take_key_index(self.prediction_key)? else { return Ok(()) };
        let ignored = match transform.get_transform_name().as_str() {
            // The output is always one label map on the input's grid.
            "SaveImage" => return Ok(()),
            "EnsureType" | "ToTensor" | "ToNumpy" | "ToDevice" | "CastToType"
            | "FromMetaTensor" | "Identity" => {
                if self.settings.decide.is_none() {
                    transform.expect_float_dtype(key_index)?;
                }
                "dtype data_type device wrap_sequence track_meta non_blocking"
            }
            "SqueezeDim" => "dim update_meta",
            "Activations" => self.add_activation(transform, key_index)?,
            "Invert" => self.add_inversion(transform, key_index)?,
            "AsDiscrete" => self.add_decision(transform, key_index)?,
            "KeepLargestConnectedComponent" => self.add_largest_component(transform)?,
            _ => {
                return Err(error!(
                    Unsupported,
                    "the transform {} is not supported",
                    transform.name()
                ));
            }
        };
        transform.finish(ignored)
    }

    /// Like the `add_` methods below, returns the names of the arguments to ignore.
    fn add_activation(
        &mut self,
        transform: &mut Component,
        key_index: usize,
    ) -> Result<&'static str> {
        for (key, decide) in [("softmax", Decide::Argmax), ("sigmoid", Decide::Threshold)] {
            if transform.take_flag_for_key(key, key_index)? {
                ensure!(
                    self.activation.is_none() && self.settings.decide.is_none(),
                    Unsupported,
                    "{} after another activation or AsDiscreted is not supported",
                    transform.name()
                );
                self.activation = Some(decide);
            }
        }
        ensure!(
            !transform.arguments.contains("other") || transform.take_null("other"),
            Unsupported,
            "{} with other (a custom activation) is not supported",
            transform.name()
        );
        transform.expect("dim", &[json!(0)])?;
        Ok("")
    }

    fn add_inversion(
        &mut self,
        transform: &mut Component,
        key_index: usize,
    ) -> Result<&'static str> {
        let name = transform.name().to_owned();
        ensure!(
            self.settings.resample.is_none(),
            Unsupported,
            "applying {name} twice is not supported"
        );
        let inverted = transform.take_unresolved("transform").unwrap_or_default();
        let inverted = Component::list(self.config, &inverted, 0);
        ensure!(
            inverted
                .is_ok_and(|list| list.iter().map(|item| &item.arguments).eq(self.preprocessing)),
            Unsupported,
            "{name} with a transform other than the preprocessing is not supported"
        );
        transform.expect_for_key("orig_keys", key_index, &[self.image_key.into()])?;
        transform.expect("post_func", &[])?;
        let is_nearest = !transform.arguments.contains("nearest_interp")
            || transform.take_flag_for_key("nearest_interp", key_index)?;
        ensure!(
            is_nearest || self.settings.decide.is_none(),
            Unsupported,
            "{name} that interpolates labels is not supported"
        );
        self.settings.resample = Some(match self.activation {
            _ if is_nearest => Resample::Labels,
            Some(_) => Resample::Probabilities,
            None => Resample::Logits,
        });
        Ok("meta_keys orig_meta_keys meta_key_postfix to_tensor device")
    }

    fn add_decision(
        &mut self,
        transform: &mut Component,
        key_index: usize,
    ) -> Result<&'static str> {
        const IGNORED_ARGUMENTS: &str = "to_onehot keepdim dtype";
        let name = transform.name().to_owned();
        let takes_argmax = transform.take_flag_for_key("argmax", key_index)?;
        let threshold = transform.take_for_key("threshold", key_index)?;
        let threshold: Option<f32> = transform.arguments.convert("threshold", &threshold)?;
        transform.expect("dim", &[json!(0)])?;
        transform.expect_for_key("rounding", key_index, &[])?;
        let decide = match (takes_argmax, threshold) {
            (false, None) if self.settings.decide.is_some() => return Ok(IGNORED_ARGUMENTS),
            (false, None) => {
                return Err(error!(
                    Unsupported,
                    "{name} with neither argmax nor threshold is not supported"
                ));
            }
            (true, Some(_)) => {
                return Err(error!(
                    Unsupported,
                    "{name} with both argmax and threshold is not supported"
                ));
            }
            (true, None) => Decide::Argmax,
            (false, Some(_)) => Decide::Threshold,
        };
        ensure!(
            self.settings.decide.is_none(),
            Unsupported,
            "applying {name} twice is not supported"
        );
        ensure!(
            self.activation.is_none_or(|expected| expected == decide),
            Unsupported,
            "{name} does not match the preceding activation (expected argmax after softmax, or threshold after sigmoid)"
        );
        self.settings.decide = Some(decide);
        match self.activation {
            Some(_) => self.settings.threshold = threshold,
            // AsDiscrete compares with >=, whereas the engine compares with >.
            None => self.framework.output_threshold = threshold.map(f32::next_down),
        }
        Ok(IGNORED_ARGUMENTS)
    }

    fn add_largest_component(&mut self, transform: &mut Component) -> Result<&'static str> {
        let settings = &mut *self.settings;
        let is_on_file_grid = settings.resample.is_some() || settings.spacing.is_none();
        ensure!(
            is_on_file_grid && settings.decide == Some(Decide::Argmax),
            Unsupported,
            "{} on the resampled grid or before the argmax is not supported; move it after \
             AsDiscreted(argmax=True), and after Invertd if the preprocessing resamples",
            transform.name()
        );
        ensure!(
            settings.largest.is_none(),
            Unsupported,
            "applying {} twice is not supported",
            transform.name()
        );
        let is_independent =
            !transform.arguments.contains("independent") || transform.take_flag("independent")?;
        settings.largest = Some(match (transform.take_list("applied_labels")?, is_independent) {
            (None, false) => Largest::All,
            (None, true) => Largest::Each,
            (Some(labels), false) => Largest::Of(vec![labels]),
            (Some(labels), true) => {
                Largest::Of(labels.into_iter().map(|label| vec![label]).collect())
            }
        });
        transform.expect("num_components", &[json!(1)])?;
        transform.expect("is_onehot", &[json!(false)])?;
        transform.expect("connectivity", &[])?;
        Ok("")
    }

    pub fn finish(self) {
        // Without Invertd, MONAI's writer resamples the labels by nearest neighbor.
        self.settings.resample.get_or_insert(Resample::Labels);
        self.settings.decide = self.settings.decide.or(self.activation);
        self.framework.applies_activation = self.activation.is_some();
    }
}
