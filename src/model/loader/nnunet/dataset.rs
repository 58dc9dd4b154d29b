//! Reads the labels and channels from nnU-Net's dataset.json, whose other keys are free-form metadata.

use std::path::Path;

use serde_json::Value;

use crate::{
    error::Result,
    image::{Class, Classes},
    model::loader::config_object::ConfigObject,
};

pub struct Dataset {
    pub channel_names: Vec<String>,
    /// The extension of the dataset's images, with the dot. Empty if `file_ending` is missing.
    pub extension: String,
    /// The classes or regions that are scored.
    pub classes: Classes,
    /// The labels above 0, in ascending order.
    pub(super) foreground_labels: Vec<u16>,
    /// The label that each output channel writes, if the dataset has regions.
    pub(super) region_labels: Option<Vec<u16>>,
    pub(super) output_names: Vec<String>,
}

impl Dataset {
    pub fn read(path: &Path) -> Result<Dataset> {
        let mut dataset = ConfigObject::read(path)?;
        let labels = dataset.require_object("labels")?;
        let parse_class = |(name, value): (&String, &Value)| {
            // Some datasets store their labels as strings.
            let number = value.as_str().and_then(|text| text.parse::<f64>().ok()).map(Value::from);
            let labels = labels.convert_list(name, number.as_ref().unwrap_or(value))?;
            Ok(Class { name: name.clone(), labels, is_list: value.is_array() })
        };
        let entries = labels.entries.iter().map(parse_class).collect::<Result<Vec<_>>>()?;
        let (ignored, mut class_list): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|class| class.name == "ignore");
        let mut foreground_labels: Vec<u16> =
            class_list.iter().flat_map(|class| class.labels.clone()).collect();
        foreground_labels.sort_unstable();
        foreground_labels.dedup();
        foreground_labels.retain(|&label| label > 0);

        let mut region_labels: Option<Vec<u16>> = None;
        let mut classes = if class_list.iter().any(|class| class.labels.len() > 1) {
            class_list.retain(|class| class.labels.iter().any(|&label| label > 0));
            let class_order = region_labels.insert(dataset.require("regions_class_order")?);
            let all_labels = class_order.iter().chain(&foreground_labels);
            Classes::from_labels(all_labels.map(|&label| (label, None)))
                .in_regions(class_list.clone())?
        } else {
            class_list.sort_by(|a, b| a.labels.cmp(&b.labels));
            class_list.dedup_by(|a, b| a.labels == b.labels);
            let to_entry = |class: &Class| Some((*class.labels.first()?, Some(class.name.clone())));
            Classes::from_labels(class_list.iter().filter_map(to_entry))
        };
        classes.ignored = ignored.into_iter().flat_map(|class| class.labels).collect();
        let channel_key = if dataset.contains("modality") { "modality" } else { "channel_names" };
        let channels = dataset.take_object(channel_key)?.entries;
        Ok(Dataset {
            channel_names: channels
                .values()
                .map(|name| name.as_str().unwrap_or("").into())
                .collect(),
            extension: dataset.take("file_ending")?.unwrap_or_default(),
            classes,
            foreground_labels,
            region_labels,
            output_names: class_list.into_iter().map(|class| class.name).collect(),
        })
    }

    /// The DICOM modality of a dataset with one channel, if the channel's name specifies it.
    pub(super) fn get_modality(&self) -> Option<String> {
        let [name] = &self.channel_names[..] else { return None };
        crate::io::dicom::parse_modality(name).map(String::from)
    }
}
