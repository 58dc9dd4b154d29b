//! Splits the slices of one series into stacks: sets of slices that form one volume.

use std::{collections::BTreeMap, path::Path};

use dicom_core::Tag;
use dicom_dictionary_std::tags::*;

use super::{
    elements::DicomHeader,
    frames::FrameReader,
    geometry::{DicomSlice, PositionedSlice, are_parallel, is_evenly_spaced},
};
use crate::{
    geometry::{Vector, cross, dot, length},
    image::Source,
};

/// Slices that are closer than this many millimeters are at the same position.
const SAME_POSITION_MM: f64 = 1e-3;
const SAME_LINE_MM: f64 = 0.5;

/// The attributes that distinguish different images, each with its label in a stack's name.
const CONTENT_ATTRIBUTES: [(Tag, &str); 6] = [
    (COMPLEX_IMAGE_COMPONENT, "component"),
    (ECHO_NUMBERS, "echo"),
    (EFFECTIVE_ECHO_TIME, "te"),
    (STACK_ID, "stack"),
    (FRAME_TYPE, "frametype"),
    (IMAGE_TYPE, "type"),
];

/// Attributes that may also change within one volume, so they split only repeated positions.
const REPETITION_ATTRIBUTES: [(Tag, &str); 6] = [
    (TEMPORAL_POSITION_IDENTIFIER, "time"),
    (TEMPORAL_POSITION_INDEX, "frametime"),
    (ACQUISITION_NUMBER, "acquisition"),
    (DIFFUSION_B_VALUE, "b"),
    (TRIGGER_TIME, "trigger"),
    (FRAME_REFERENCE_TIME, "referencetime"),
];

#[derive(Clone)]
pub struct SliceGroup<'a> {
    pub slices: Vec<DicomSlice<'a>>,
    /// The name suffix that distinguishes this stack within its series, such as `_echo2`.
    pub suffix: String,
}

/// Returns `value` in lower case if it is short and alphanumeric, and otherwise its hash.
fn abbreviate(value: &str) -> String {
    match value.len() <= 10 && value.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => value.to_lowercase(),
        false => format!("-{}", &crate::system::fingerprint::hash_bytes(value)[..8]),
    }
}

impl<'a> SliceGroup<'a> {
    /// Returns the slices sorted along their normal, or an empty list if any slice has no position.
    fn sort_by_position(&self) -> Vec<PositionedSlice<'a>> {
        let normal = self.slices[0].compute_axes().map_or_default(|[_, _, normal]| normal);
        let positioned = self
            .slices
            .iter()
            .map(|&slice| Some(PositionedSlice { position: slice.compute_position(None)?, slice }));
        let mut positioned = positioned.collect::<Option<Vec<_>>>().unwrap_or_default();
        positioned.sort_by(|a, b| dot(a.position, normal).total_cmp(&dot(b.position, normal)));
        positioned
    }

    pub fn has_repeated_position(&self) -> bool {
        self.sort_by_position().windows(2).any(|pair| is_same_position(&pair[0], &pair[1]))
    }

    fn is_volume(&self) -> bool {
        self.slices.len() > 1
            && !self.has_repeated_position()
            && is_evenly_spaced(&self.sort_by_position())
    }

    /// Returns one group per value of `get_value`, with `label` and that value appended to its
    /// suffix.
    fn partition(
        &self,
        label: &str,
        get_value: impl Fn(&DicomSlice) -> String,
    ) -> Vec<SliceGroup<'a>> {
        let mut groups = BTreeMap::<String, Vec<DicomSlice>>::new();
        self.slices
            .iter()
            .for_each(|slice| groups.entry(get_value(slice)).or_default().push(*slice));
        let to_group = |(value, slices): (String, _)| SliceGroup {
            slices,
            suffix: format!("{}_{label}{}", self.suffix, abbreviate(&value)),
        };
        groups.into_iter().map(to_group).collect()
    }

    /// Splits the group by slice size and orientation.
    fn partition_by_plane(self) -> Vec<SliceGroup<'a>> {
        let get_size =
            |slice: &DicomSlice| [COLUMNS, ROWS].map(|tag| slice.dicom.get_u16(tag).unwrap_or(0));
        let has_same_plane = |a: &DicomSlice, b: &DicomSlice| {
            get_size(a) == get_size(b)
                && a.direction_cosines()
                    .zip(b.direction_cosines())
                    .is_none_or(|(a, b)| are_parallel(a, b))
        };
        let mut groups: Vec<Vec<DicomSlice>> = vec![];
        for slice in &self.slices {
            match groups.iter_mut().find(|group| has_same_plane(&group[0], slice)) {
                Some(group) => group.push(*slice),
                None => groups.push(vec![*slice]),
            }
        }
        // A single reference image in another plane must not change the name of the volume.
        let needs_suffix = groups.iter().filter(|group| group.len() > 1).count() > 1;
        let to_group = |slices: Vec<DicomSlice<'a>>| {
            let cosines = slices[0]
                .direction_cosines()
                .unwrap_or_default()
                .map(|cosine| (cosine * 100.0).round() as i32);
            let plane = abbreviate(&format!("{:?} {cosines:?}", get_size(&slices[0])));
            let suffix = if needs_suffix {
                format!("{}_plane{plane}", self.suffix)
            } else {
                self.suffix.clone()
            };
            SliceGroup { slices, suffix }
        };
        groups.into_iter().map(to_group).collect()
    }

    /// Moves each slice whose position and pixels repeat those of another to `duplicates`.
    fn remove_duplicates(&mut self, duplicates: &mut Vec<DicomSlice<'a>>) {
        let positioned = self.sort_by_position();
        self.slices.clear();
        for repeats in positioned.chunk_by(is_same_position) {
            let mut hashes = vec![];
            for PositionedSlice { slice, .. } in repeats {
                let hash = (repeats.len() > 1).then(|| hash_pixels(slice)).flatten();
                if hash.is_some() && hashes.contains(&hash) {
                    duplicates.push(*slice)
                } else {
                    self.slices.push(*slice)
                }
                hashes.push(hash);
            }
        }
    }

    /// Whether `other` starts on the line through the positions of this volume.
    fn is_in_line_with(&self, other: &SliceGroup) -> bool {
        let [positions, other_positions] = [self, other].map(SliceGroup::sort_by_position);
        let get_offset =
            |position: Vector| [0, 1, 2].map(|axis| position[axis] - positions[0].position[axis]);
        let direction = get_offset(positions[positions.len() - 1].position);
        length(cross(direction, get_offset(other_positions[0].position)))
            <= SAME_LINE_MM * length(direction)
    }

    fn count_positions(&self) -> usize {
        self.sort_by_position().chunk_by(is_same_position).count()
    }

    /// Returns one group per directory, if there are several and `is_separate` is true for each.
    fn partition_by_directory(
        &self,
        is_separate: impl Fn(&SliceGroup) -> bool,
    ) -> Option<Vec<SliceGroup<'a>>> {
        let groups = self
            .partition("directory", |slice| get_directory(slice.dicom).to_string_lossy().into());
        let is_split = groups.len() > 1
            && groups.iter().all(|group| group.slices.len() > 1 && is_separate(group));
        let without_suffix = |group| SliceGroup { suffix: self.suffix.clone(), ..group };
        is_split.then(|| groups.into_iter().map(without_suffix).collect())
    }

    /// Splits the group recursively. A group that cannot be split is returned unchanged, and
    /// reports its error when it is opened.
    fn split(mut self, duplicates: &mut Vec<DicomSlice<'a>>) -> Vec<SliceGroup<'a>> {
        if self.slices.len() == 1 || self.is_volume() {
            return vec![self];
        }
        let has_repeats = self.has_repeated_position();
        let by_attribute = |&(tag, label): &(Tag, &str)| {
            self.partition(label, |slice| slice.dicom.get_value_text(tag, slice.frame_index))
        };
        let by_content = CONTENT_ATTRIBUTES
            .iter()
            .map(by_attribute)
            .find(|groups| groups.len() > 1 && groups.iter().any(|group| group.slices.len() > 1));
        // Each part must repeat positions of another, or the value merely changes along the volume.
        let are_repetitions = |groups: &Vec<SliceGroup>| {
            let position_count = self.count_positions();
            let total_count: usize = groups.iter().map(SliceGroup::count_positions).sum();
            2 * total_count >= 3 * position_count
                && groups
                    .iter()
                    .all(|group| group.slices.len() > 1 && 2 * group.slices.len() >= position_count)
        };
        let mut groups = by_content.or_else(|| {
            REPETITION_ATTRIBUTES
                .iter()
                .filter(|_| has_repeats)
                .map(by_attribute)
                .find(are_repetitions)
        });
        if groups.is_none() && has_repeats {
            let position_count = self.count_positions();
            // Some anonymizers give the series of different patients the same identifiers.
            groups = self
                .partition_by_directory(|directory| directory.count_positions() == position_count);
        }
        if groups.is_none() && has_repeats {
            self.remove_duplicates(duplicates);
            groups = self.partition_by_directory(|_| true).filter(|_| self.has_repeated_position());
        }
        if groups.is_none() && !self.is_volume() {
            // The parts of one series lie on one line, even if slices between them are missing.
            groups = self
                .partition_by_directory(|directory| directory.is_volume())
                .filter(|groups| groups.windows(2).all(|pair| !pair[0].is_in_line_with(&pair[1])));
        }
        match groups {
            Some(groups) => groups.into_iter().flat_map(|group| group.split(duplicates)).collect(),
            None => vec![self],
        }
    }

    /// Splits the slices of one series into stacks, and moves duplicate slices to `duplicates`.
    pub fn split_series(
        slices: Vec<DicomSlice<'a>>,
        duplicates: &mut Vec<DicomSlice<'a>>,
    ) -> Vec<SliceGroup<'a>> {
        let planes = SliceGroup { slices, suffix: String::new() }.partition_by_plane();
        planes.into_iter().flat_map(|group| group.split(duplicates)).collect()
    }
}

pub fn get_directory(dicom: &DicomHeader) -> &Path {
    dicom.path.parent().unwrap_or(Path::new(""))
}

fn is_same_position(first: &PositionedSlice, second: &PositionedSlice) -> bool {
    (0..3).all(|axis| (first.position[axis] - second.position[axis]).abs() < SAME_POSITION_MM)
}

/// `None` if the pixels cannot be decoded.
fn hash_pixels(slice: &DicomSlice) -> Option<String> {
    let buffer = FrameReader::new(slice.dicom.clone())
        .and_then(|frames| frames.read_frame(slice.frame_index))
        .ok()?;
    let [depth, height, width] = buffer.size();
    let mut values = ndarray::Array4::zeros((buffer.channels(), depth, height, width));
    buffer.read([0; 3], values.view_mut()).ok()?;
    Some(crate::system::fingerprint::hash_bytes(bytemuck::cast_slice::<f32, u8>(
        values.as_slice()?,
    )))
}
