//! Defines the immutable properties of a loaded model.

use std::path::PathBuf;

use super::{ModelDescription, Recipe, fingerprint::serialize_recipe, output_spec::OutputSpec};
use crate::{
    system::{filesystem::canonicalize_lenient, fingerprint::hash_bytes},
    tiling::ChannelSets,
};

/// A model without its engine. Other threads can read it while the engine runs.
pub struct ModelSpec {
    pub recipe: Recipe,
    pub(super) output: OutputSpec,
    /// The number of channels that the engine outputs and the slab accumulates.
    pub blended_channel_count: usize,
    /// The floating-point operations of one forward pass on one window.
    pub flops: f64,
    /// The hash of the network's structure and weights.
    pub(super) network_fingerprint: String,
    /// The model's file or directory, as the user specified it.
    pub path: PathBuf,
    /// The file that the recipe was read from, if there is one.
    pub recipe_path: Option<PathBuf>,
}

pub struct ModelFingerprints {
    /// The hash of the network's structure and weights.
    pub network: String,
    /// The hash of all settings that affect the output.
    pub recipe: String,
}

impl ModelSpec {
    /// Returns the name of each label.
    pub fn classes(&self) -> &[String] {
        &self.output.class_names
    }

    pub fn compute_fingerprints(&self) -> ModelFingerprints {
        ModelFingerprints {
            network: self.network_fingerprint.clone(),
            recipe: hash_bytes(serialize_recipe(&self.recipe, &self.output).to_string()),
        }
    }

    pub fn describe(&self) -> ModelDescription {
        let path = canonicalize_lenient(&self.path);
        let name =
            self.path.file_name().or(path.file_name()).unwrap_or_default().to_string_lossy().into();
        ModelDescription {
            name,
            fingerprint: self.network_fingerprint.clone(),
            recipe: self.recipe.to_string(),
        }
    }

    /// Whether one voxel can belong to several classes.
    pub fn has_overlapping_channels(&self) -> bool {
        self.output.has_overlapping_channels()
    }

    /// Returns the labels of each mask channel: one foreground class, or one nnU-Net region.
    pub fn list_mask_regions(&self) -> Vec<Vec<u16>> {
        self.output
            .scored_classes
            .declared_classes()
            .into_values()
            .skip(1)
            .map(|class| class.labels)
            .collect()
    }

    /// Returns an upper bound on the values that a sweep writes to the label map.
    pub fn get_max_stored_value(&self) -> usize {
        match self.output.has_overlapping_channels() {
            true => ChannelSets::get_max_code(self.output.channel_count).into(),
            false => self.classes().len() - 1,
        }
    }

    /// Whether the label map cannot be spilled to disk, because connected-component filtering
    /// needs it in memory.
    pub fn needs_in_memory_labels(&self) -> bool {
        !self.output.largest_component_groups.is_empty()
    }
}
