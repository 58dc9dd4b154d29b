//! The named segments of 3D Slicer's NRRD and DICOM SEG files.
//!
//! Segments may overlap, and a file may cover only a part of its image's grid.

use std::collections::{HashMap, HashSet};

use crate::{
    error::{Result, ensure, join_display},
    geometry::Grid,
    image::Class,
};

#[derive(Clone)]
pub struct Segment {
    pub name: String,
    /// The index of the channel that contains the segment.
    pub layer: usize,
    /// The voxel value of the segment in that channel.
    pub value: u16,
}

/// A frame of a DICOM SEG.
#[derive(Clone)]
pub struct SegmentPlane {
    pub grid: Grid,
    /// The segment that the frame's nonzero pixels belong to. `None` if each pixel stores its
    /// segment number.
    pub segment: Option<u16>,
}

#[derive(Clone, Default)]
pub struct SegmentTable {
    pub segments: Vec<Segment>,
    /// The position of each slice, if the slices do not form a grid.
    pub planes: Vec<SegmentPlane>,
    /// Whether the file states the distance between its planes.
    pub has_plane_spacing: bool,
    /// Whether the file states that it has the complete grid of its image.
    pub covers_image: bool,
}

fn normalize_name(name: &str) -> String {
    name.chars().filter(|symbol| symbol.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl SegmentTable {
    /// Returns the label of each segment in the file's numbering: its value or, if several layers
    /// share values, its 1-based index in the file.
    fn get_file_labels(&self) -> Vec<u16> {
        let values: Vec<u16> = self.segments.iter().map(|segment| segment.value).collect();
        let are_unique = values.iter().collect::<HashSet<_>>().len() == values.len();
        if are_unique { values } else { (1..).take(values.len()).collect() }
    }

    /// Returns the label of each segment in the file's numbering, with its name.
    pub fn get_class_names(&self) -> Vec<(u16, String)> {
        let names = self.segments.iter().map(|segment| segment.name.clone());
        self.get_file_labels().into_iter().zip(names).collect()
    }

    /// The label of each segment, by its layer and value. A segment that has the name of a class
    /// in `class_names` gets that class's label.
    pub fn match_classes(
        &self,
        class_names: &[(u16, String)],
    ) -> Result<HashMap<(usize, u16), u16>> {
        let is_named =
            |(label, name): &&(u16, String)| *name != Class::default_name((*label).into());
        let labels_by_name: HashMap<String, u16> = class_names
            .iter()
            .filter(is_named)
            .map(|(label, name)| (normalize_name(name), *label))
            .collect();
        let file_labels = self.get_file_labels();
        let matches: Vec<Option<u16>> = self
            .segments
            .iter()
            .map(|segment| labels_by_name.get(&normalize_name(&segment.name)).copied())
            .collect();
        let is_renumbered = matches
            .iter()
            .zip(&file_labels)
            .any(|(matched, label)| matched.is_some_and(|matched| matched != *label));
        let pairs = || self.segments.iter().zip(&matches);
        let unmatched: Vec<_> = pairs()
            .filter(|(_, matched)| matched.is_none())
            .map(|(segment, _)| &segment.name)
            .collect();
        ensure!(
            !is_renumbered || unmatched.is_empty(),
            Invalid,
            "the file numbers its segments differently from the classes, and no class has the name \
             {}; rename that segment, or set the label of each segment with `map=`",
            join_display(unmatched, " or ")
        );
        let to_entry = |((segment, matched), label): ((&Segment, &Option<u16>), u16)| {
            ((segment.layer, segment.value), matched.unwrap_or(label))
        };
        Ok(pairs().zip(file_labels).map(to_entry).collect())
    }
}
