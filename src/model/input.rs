//! Opens the files of a case as input for a recipe.

use std::path::Path;

use super::Recipe;
use crate::{
    error::{Result, ensure, error},
    io::{BackgroundDecoder, Image, ImagePath},
    tiling::Preset,
};

impl Recipe {
    pub fn is_cascade(&self) -> bool {
        self.framework.previous_stage.is_some()
    }

    /// Checks that the previous stage's labels are given if and only if the model is a cascade.
    pub fn check_previous_stage(&self, is_given: bool) -> Result<()> {
        ensure!(
            is_given || !self.is_cascade(),
            Invalid,
            "the model is the second stage of a cascade; run the first stage, and pass its labels with `previous=`"
        );
        ensure!(
            !is_given || self.is_cascade(),
            Invalid,
            "the model is not the second stage of a cascade; remove `previous=`"
        );
        Ok(())
    }

    /// Checks an image's channel count, which excludes the labels of a cascade's previous stage.
    pub fn check_channels(&self, actual_count: usize) -> Result<()> {
        let is_nnunet = self.tiling.preset == Preset::Nnunet;
        ensure!(
            actual_count == self.channel_count,
            Invalid,
            "the image has {actual_count} channel(s), but the model takes {}; save it with that many channels{}",
            self.channel_count,
            if is_nnunet { ", or pass all of its channel files (_0000, _0001, ...)" } else { "" }
        );
        Ok(())
    }

    /// Opens `inputs` and concatenates their channels. Inputs that can be read by region share a
    /// cache budget of `cache_bytes`. [`Image::start_reading`] describes `decoders`.
    pub fn open_inputs(
        &self,
        inputs: &[ImagePath],
        previous: Option<&Path>,
        cache_bytes: usize,
        decoders: &mut Vec<BackgroundDecoder>,
    ) -> Result<Image> {
        self.check_previous_stage(previous.is_some())?;
        let read_mode = self.read_mode(inputs.len());
        let mut images = inputs.iter().map(|input| {
            Image::start_reading(input, read_mode, cache_bytes / inputs.len(), decoders)
        });
        let first = images
            .next()
            .ok_or_else(|| error!(Invalid, "a case needs at least one file; got none"))??;
        let mut image = images
            .try_fold(first, |image, next| image.concat_channels(next?, self.is_nnunet_command))?;
        self.apply_assumed_geometry(&mut image.metadata)?;
        let Some(previous) = previous else { return Ok(image) };
        image.read_labels(previous).map(|labels| image.with_label_channel(labels))
    }
}
