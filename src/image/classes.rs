//! The names of labels, and the regions that group them.

use std::{collections::BTreeMap, str::FromStr};

use crate::error::{Error, Result, ensure, error, join_display};

/// A label with its name, or a region: a union of labels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    /// The name in reports and output files.
    pub name: String,
    /// The label of a single class, or the labels of a region.
    pub labels: Vec<u16>,
    /// Whether dataset.json gives the labels as a list. nnU-Net's summary.json then does too.
    pub(crate) is_list: bool,
}

impl Class {
    /// Creates a class, or a region if there are several `labels`.
    pub fn new(name: impl Into<String>, labels: impl Into<Vec<u16>>) -> Class {
        let labels = labels.into();
        Class { name: name.into(), is_list: labels.len() > 1, labels }
    }

    /// Returns the name of a label that has no explicit name.
    pub(crate) fn default_name(label: usize) -> String {
        if label == 0 { "background".into() } else { format!("class {label}") }
    }

    pub(crate) fn from_label(label: u16, name: Option<String>) -> Class {
        Class::new(name.unwrap_or_else(|| Class::default_name(label.into())), [label])
    }

    /// Joins the labels with plus signs, as in `1+2`.
    pub(crate) fn format_labels(&self) -> String {
        join_display(&self.labels, "+")
    }
}

/// Parses a region such as `core=2+3`.
impl FromStr for Class {
    type Err = Error;

    fn from_str(text: &str) -> Result<Class> {
        let (name, union) = text.rsplit_once('=').unwrap_or((text, text));
        let labels: Result<Vec<u16>, _> =
            union.split('+').map(|label| label.trim().parse()).collect();
        let labels = labels.map_err(|_| {
            error!(
                Invalid,
                "'{text}' is not a valid region; expected a name and its labels, as in core=2+3"
            )
        })?;
        Ok(Class::new(name.trim(), labels))
    }
}

/// The classes that are scored. The default scores every label that occurs in the label maps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Classes {
    /// The class of each valid label. If this is empty, no labels are declared and any is valid.
    pub(crate) labels: BTreeMap<u16, Class>,
    /// The regions that are scored instead of single labels, unless this is empty.
    pub(crate) regions: Vec<Class>,
    /// The ground-truth labels that mark unannotated voxels, which are not scored.
    pub(crate) ignored: Vec<u16>,
}

impl Classes {
    /// Creates one class per name, with labels from 0. The first name is the background's.
    pub fn named(names: &[impl AsRef<str>]) -> Result<Classes> {
        let mut classes = Classes::numbered(names.len())?;
        for (class, name) in classes.labels.values_mut().zip(names) {
            class.name = name.as_ref().into();
        }
        Ok(classes)
    }

    /// Creates `count` classes with default names and labels from 0, which is the background.
    pub fn numbered(count: usize) -> Result<Classes> {
        ensure!(
            (2..=1 << 16).contains(&count),
            Invalid,
            "the number of classes, including the background, must be from 2 to 65,536; got {count}"
        );
        Ok(Classes::from_labels((0..count).map(|label| (label as u16, None))))
    }

    /// Creates classes from labels and their optional names. The background is always included.
    pub(crate) fn from_labels(
        named_labels: impl Iterator<Item = (u16, Option<String>)>,
    ) -> Classes {
        let entries = [(0, None)].into_iter().chain(named_labels);
        let labels = entries.map(|(label, name)| (label, Class::from_label(label, name))).collect();
        Classes { labels, ..Classes::default() }
    }

    /// Returns the same labels, to be scored as `regions`. Fails if a region has an unknown label.
    pub fn in_regions(self, regions: Vec<Class>) -> Result<Classes> {
        ensure!(
            regions.len() < 1 << 16,
            LimitExceeded,
            "the number of regions, {}, exceeds the limit of 65,535",
            regions.len()
        );
        for Class { name, labels, .. } in &regions {
            ensure!(
                !labels.is_empty() && labels.iter().all(|&label| self.allows_label(label)),
                Invalid,
                "the region {name} has the labels {labels:?}, but {}",
                self.describe_labels()
            );
        }
        Ok(Classes { regions, ..self })
    }

    /// Whether `label` is declared. The background always is.
    pub(crate) fn is_declared(&self, label: u16) -> bool {
        label == 0 || self.labels.contains_key(&label)
    }

    /// Whether a label map may contain `label`. Without declared labels any label is allowed,
    /// except a 255 that is in no region: that usually marks unannotated voxels.
    pub(crate) fn allows_label(&self, label: u16) -> bool {
        let is_likely_void = label == 255 && self.classes_of_label(label).is_empty();
        self.is_declared(label) || (self.labels.is_empty() && !is_likely_void)
    }

    /// Describes the valid labels, as a clause for an error about a label that is not allowed.
    pub(crate) fn describe_labels(&self) -> String {
        match self.labels.keys().copied().map(usize::from).eq(0..self.labels.len()) {
            _ if self.labels.is_empty() => "no region contains that label".into(),
            true => format!(
                "the classes are the labels below {}, where 0 is the background",
                self.labels.len()
            ),
            false => format!("the labels are {}", join_display(self.labels.keys(), ", ")),
        }
    }

    /// Returns the indices of the classes that contain `label`. Without regions, the index is the
    /// label. Regions are numbered from 1, and the background is 0.
    pub(crate) fn classes_of_label(&self, label: u16) -> Vec<u16> {
        if self.regions.is_empty() {
            return vec![label];
        }
        let containing =
            (1..).zip(&self.regions).filter(|(_, region)| region.labels.contains(&label));
        (label == 0).then_some(0).into_iter().chain(containing.map(|(index, _)| index)).collect()
    }

    /// Returns the classes that are known before any label map is read, by class index.
    pub(crate) fn declared_classes(&self) -> BTreeMap<u16, Class> {
        let mut classes =
            if self.regions.is_empty() { self.labels.clone() } else { BTreeMap::new() };
        classes.entry(0).or_insert_with(|| Class::from_label(0, None));
        classes.extend((1..).zip(self.regions.iter().cloned()));
        classes
    }
}
