//! Groups DICOM files into stacks by series, regardless of their directories.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use dicom_dictionary_std::tags::*;
use rayon::prelude::*;

use super::{
    elements::DicomHeader,
    geometry::DicomSlice,
    related::{RelatedFiles, group_related_files},
    series_list::{DicomStack, IncompleteSeries, SeriesInfo, SeriesList, create_file_stack},
    stacks::{SliceGroup, get_directory},
};
use crate::{io::formats::SkippedFile, system::fingerprint::hash_bytes};

/// The result of grouping one set of [`RelatedFiles`].
#[derive(Default)]
struct RelatedSeries {
    stacks: Vec<DicomStack>,
    skipped: Vec<SkippedFile>,
    /// Secondary captures become images only if no set of files contains a volume.
    secondary_captures: Vec<DicomStack>,
    has_volume: bool,
}

/// The series description, without the patient's name and ID, which some sites type into it.
fn read_description(dicom: &DicomHeader) -> String {
    let name = dicom.get_text(PATIENT_NAME, 0);
    let name = name.trim_end_matches('^');
    let identifiers = [name.into(), name.replace('^', " "), dicom.get_text(PATIENT_ID, 0)];
    let distinctive = identifiers.iter().filter(|identifier| identifier.len() > 4);
    distinctive.fold(dicom.get_text(SERIES_DESCRIPTION, 0), |text, identifier| {
        text.replace(identifier, "[patient]")
    })
}

fn read_info(dicom: &DicomHeader) -> SeriesInfo {
    SeriesInfo {
        modality: dicom.get_text(MODALITY, 0).to_uppercase(),
        number: dicom.parse_numbers(SERIES_NUMBER, 0).map(|[number]| number as i64),
        description: read_description(dicom),
    }
}

/// Returns the reason to skip a file that is not an image. A SEG is accepted only if
/// `among_labels`.
fn find_skip_reason(dicom: &DicomHeader, among_labels: bool) -> Option<&'static str> {
    let image_type = dicom.get_text(IMAGE_TYPE, 0).to_uppercase();
    match dicom.get_text(MODALITY, 0).as_str() {
        _ if !dicom.is_image() => Some("has no pixels"),
        _ if dicom.is_segmentation() => (!among_labels).then_some("is a segmentation (SEG)"),
        "RTDOSE" => Some("is a radiotherapy dose grid"),
        _ if image_type.contains("LOCALIZER") || image_type.contains("SCOUT") => Some("is a scout"),
        _ => None,
    }
}

/// The values that the files of one series share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SeriesKey {
    series_uid: String,
    /// The study UID, the patient ID, the series number and the modality.
    context: [String; 4],
    /// The file itself if it has several frames, or its directory if it has no series UID.
    scope: PathBuf,
}

impl SeriesKey {
    fn new(dicom: &DicomHeader) -> SeriesKey {
        let series_uid = dicom.get_text(SERIES_INSTANCE_UID, 0);
        let scope = match dicom.frame_count() {
            1 if series_uid.is_empty() => get_directory(dicom).into(),
            1 => PathBuf::new(),
            _ => dicom.path.clone(),
        };
        let context = [STUDY_INSTANCE_UID, PATIENT_ID, SERIES_NUMBER, MODALITY]
            .map(|tag| dicom.get_text(tag, 0));
        SeriesKey { series_uid, context, scope }
    }

    /// Formats a name such as `series_2_1a2b3c4d`. The hash depends only on the series.
    fn format_name(&self, number: Option<i64>) -> String {
        let number = number.map_or_default(|number| format!("_{number}"));
        format!("series{number}_{}", &self.compute_hash()[..8])
    }

    fn compute_hash(&self) -> String {
        hash_bytes(serde_json::json!([self.series_uid, self.context]).to_string())
    }
}

/// Merges single-slice series that form a volume and have equal keys after `clear_uid`. Some
/// exporters give each slice a different series or study UID.
fn merge_single_slice_series(
    series: &mut BTreeMap<SeriesKey, Vec<DicomSlice>>,
    clear_uid: fn(&mut SeriesKey),
) {
    let mut candidates = BTreeMap::<SeriesKey, Vec<SeriesKey>>::new();
    for (key, slices) in
        series.iter().filter(|(key, slices)| slices.len() == 1 && key.scope.is_empty())
    {
        let scope = get_directory(slices[0].dicom).into();
        let mut merged_key = SeriesKey { scope, ..key.clone() };
        clear_uid(&mut merged_key);
        candidates.entry(merged_key).or_default().push(key.clone());
    }
    for (merged_key, keys) in candidates {
        let slices: Vec<DicomSlice> = keys.iter().map(|key| series[key][0]).collect();
        // Two slices are always evenly spaced, so at least three are required as evidence.
        if slices.len() > 2 && !series.contains_key(&merged_key) {
            keys.iter().for_each(|key| _ = series.remove(key));
            let groups = SliceGroup::split_series(slices.clone(), &mut vec![]);
            match groups
                .iter()
                .any(|group| group.slices.len() > 1 && !group.has_repeated_position())
            {
                true => _ = series.insert(merged_key, slices),
                false => {
                    series.extend(keys.into_iter().zip(slices.into_iter().map(|slice| vec![slice])))
                }
            }
        }
    }
}

fn find_common_directory(files: &[PathBuf]) -> PathBuf {
    let mut ancestors = files[0].ancestors().skip(1);
    ancestors
        .find(|ancestor| files.iter().all(|file| file.starts_with(ancestor)))
        .unwrap_or(Path::new(""))
        .into()
}

/// `is_only_group` is true if the group contains all slices of its series.
fn create_stack(
    key: &SeriesKey,
    SliceGroup { slices, suffix }: &SliceGroup,
    is_only_group: bool,
) -> DicomStack {
    let dicom = slices[0].dicom;
    let info = read_info(dicom);
    if dicom.frame_count() > 1 {
        let mut stack = create_file_stack(&dicom.path, info);
        stack.stem.as_mut_os_string().push(suffix);
        stack.frames =
            (!is_only_group).then(|| slices.iter().map(|slice| slice.frame_index).collect());
        return stack;
    }
    let mut files: Vec<PathBuf> = slices.iter().map(|slice| slice.dicom.path.clone()).collect();
    files.sort();
    let location = find_common_directory(&files);
    let stem = location.join(key.format_name(info.number) + suffix);
    DicomStack {
        location,
        stem,
        files,
        info,
        series_hash: Some(key.compute_hash()),
        ..DicomStack::default()
    }
}

/// Returns both file counts if the series declares more than `actual_count` files.
fn detect_incomplete_series(dicom: &DicomHeader, actual_count: usize) -> Option<IncompleteSeries> {
    let counts = [IMAGES_IN_ACQUISITION, NUMBER_OF_SERIES_RELATED_INSTANCES]
        .map(|tag| dicom.parse_numbers(tag, 0).map(|[count]| count as usize));
    let declared_count =
        counts.into_iter().chain([dicom.get_u16(NUMBER_OF_SLICES)]).flatten().min()?;
    (dicom.frame_count() == 1 && declared_count > actual_count)
        .then_some(IncompleteSeries { actual_count, declared_count })
}

/// Whether two file names could come from one naming scheme.
fn has_similar_name(first: &Path, second: &Path) -> bool {
    let [first, second] =
        [first, second].map(|path| path.file_name().unwrap_or_default().as_encoded_bytes());
    let is_non_digit = |byte: &&u8| !byte.is_ascii_digit();
    first.iter().any(u8::is_ascii_digit)
        && (first.len() == second.len()
            || first.iter().filter(is_non_digit).eq(second.iter().filter(is_non_digit)))
}

struct MultiFileStack {
    stack: DicomStack,
    series_uid: String,
}

/// Adds each unreadable file to the volumes that it may belong to, so that opening them reports its
/// path. Returns the files that belong to no volume. `fragments` are files that are too short to be
/// recognized as DICOM.
fn attach_unreadable(
    volumes: &mut [MultiFileStack],
    unreadable: Vec<DicomHeader>,
    fragments: &[PathBuf],
) -> Vec<PathBuf> {
    let mut attach = |path: &Path, belongs: &dyn Fn(&MultiFileStack) -> bool| {
        let matching = volumes.iter_mut().filter(|volume| belongs(volume));
        matching.map(|volume| volume.stack.files.push(path.into())).count() > 0
    };
    for path in fragments {
        attach(path, &|MultiFileStack { stack, .. }| {
            stack
                .files
                .iter()
                .any(|file| file.parent() == path.parent() && has_similar_name(path, file))
        });
    }
    let is_unattached = |dicom: &DicomHeader| {
        let uid = dicom.get_text(SERIES_INSTANCE_UID, 0);
        !attach(&dicom.path, &|MultiFileStack { stack, series_uid }| match uid.is_empty() {
            true => stack.files.iter().any(|file| file.parent() == dicom.path.parent()),
            false => *series_uid == uid,
        })
    };
    unreadable.into_iter().filter(is_unattached).map(|dicom| dicom.path).collect()
}

/// Names each volume after its directory, if it is the only volume in that directory.
fn apply_directory_names(volumes: &mut [MultiFileStack]) {
    let mut volume_counts = HashMap::<PathBuf, usize>::new();
    for MultiFileStack { stack, .. } in &*volumes {
        let directories: BTreeSet<&Path> =
            stack.files.iter().filter_map(|file| file.parent()).collect();
        directories
            .into_iter()
            .for_each(|directory| *volume_counts.entry(directory.into()).or_default() += 1);
    }
    for MultiFileStack { stack, .. } in volumes {
        let is_in_one_directory =
            stack.files.iter().all(|file| file.parent() == Some(&stack.location));
        let is_alone = is_in_one_directory && volume_counts[&stack.location] == 1;
        if stack.location.is_empty() {
            stack.location = ".".into();
        }
        if is_alone {
            stack.stem = stack.location.clone();
        }
    }
}

/// Groups `files` into stacks. An unreadable file that belongs to no series becomes a separate
/// stack, so that opening it reports its path. `fragments` are files that are too short to be
/// recognized as DICOM.
pub fn group_into_series(
    files: &[PathBuf],
    fragments: &[PathBuf],
    among_labels: bool,
) -> SeriesList {
    let mut grouped = RelatedSeries::default();
    for RelatedFiles { files, fragments } in group_related_files(files, fragments) {
        let mut group = group_related_into_series(&files, &fragments, among_labels);
        grouped.stacks.append(&mut group.stacks);
        grouped.skipped.append(&mut group.skipped);
        grouped.secondary_captures.append(&mut group.secondary_captures);
        grouped.has_volume |= group.has_volume;
    }
    for capture in std::mem::take(&mut grouped.secondary_captures) {
        match grouped.has_volume {
            true => grouped.skipped.push(SkippedFile {
                path: capture.location,
                reason: "is a secondary capture".into(),
            }),
            false => grouped.stacks.push(capture),
        }
    }
    SeriesList { stacks: grouped.stacks, skipped: grouped.skipped }
}

/// Keeps the headers of all `files` in memory.
fn group_related_into_series(
    files: &[PathBuf],
    fragments: &[PathBuf],
    among_labels: bool,
) -> RelatedSeries {
    let parsed: Vec<_> = files.par_iter().map(|path| DicomHeader::read_partially(path)).collect();
    let mut grouped = RelatedSeries::default();
    let mut headers = vec![];
    let mut unreadable = vec![];
    let mut file_counts = BTreeMap::<SeriesKey, usize>::new();
    for (dicom, result) in parsed {
        *file_counts.entry(SeriesKey::new(&dicom)).or_default() += 1;
        match find_skip_reason(&dicom, among_labels) {
            Some(reason) if result.is_ok() => {
                grouped.skipped.push(SkippedFile { path: dicom.path, reason: reason.into() })
            }
            None if result.is_ok() && dicom.pixel_data.is_some() => headers.push(dicom),
            _ => unreadable.push(dicom),
        }
    }

    let mut series = BTreeMap::<SeriesKey, Vec<DicomSlice>>::new();
    let mut single_slices: Vec<&DicomHeader> = vec![];
    for (file_index, dicom) in headers.iter().enumerate() {
        let slice = DicomSlice { file_index, frame_index: 0, dicom };
        let is_positioned =
            slice.direction_cosines().is_some() && slice.compute_position(None).is_some();
        match dicom.frame_count() {
            _ if dicom.is_segmentation() => {
                grouped.stacks.push(create_file_stack(&dicom.path, read_info(dicom)))
            }
            1 if !is_positioned => single_slices.push(dicom),
            _ if !is_positioned && dicom.is_secondary_capture() => single_slices.push(dicom),
            2.. if !is_positioned || !dicom.is_enhanced() => {
                grouped.stacks.push(create_file_stack(&dicom.path, read_info(dicom)))
            }
            frame_count => {
                let slices =
                    (0..frame_count).map(|frame_index| DicomSlice { frame_index, ..slice });
                series.entry(SeriesKey::new(dicom)).or_default().extend(slices);
            }
        }
    }
    merge_single_slice_series(&mut series, |key| key.series_uid.clear());
    merge_single_slice_series(&mut series, |key| key.context[0].clear());

    let mut volumes: Vec<MultiFileStack> = vec![];
    let mut duplicates = vec![];
    let mut volume_studies = BTreeSet::new();
    for (key, slices) in series {
        let dicom = slices[0].dicom;
        let slice_count = slices.len();
        let earlier_duplicate_count = duplicates.len();
        let groups = SliceGroup::split_series(slices, &mut duplicates);
        let file_count = file_counts.get(&key).map_or(slice_count, |count| *count);
        let file_count = file_count.saturating_sub(duplicates.len() - earlier_duplicate_count);
        let has_volume = groups.iter().any(|group| group.slices.len() > 1);
        if dicom.frame_count() > 1 && !has_volume {
            grouped.stacks.push(create_file_stack(&dicom.path, read_info(dicom)));
            continue;
        }
        for group in &groups {
            let stack = || create_stack(&key, group, group.slices.len() == slice_count);
            if dicom.frame_count() > 1 {
                match group.slices[..] {
                    [slice] => grouped.skipped.push(SkippedFile {
                        path: dicom.path.clone(),
                        reason: format!(
                            "has a frame (number {}) outside its stacks",
                            slice.frame_index + 1
                        ),
                    }),
                    _ => grouped.stacks.push(stack()),
                }
            } else if group.slices.len() == 1
                || dicom.is_secondary_capture() && group.has_repeated_position()
            {
                single_slices.extend(group.slices.iter().map(|slice| slice.dicom));
            } else {
                volume_studies.insert(&*group.slices[0].dicom.path);
                volumes.push(MultiFileStack {
                    stack: DicomStack {
                        incomplete_series: detect_incomplete_series(dicom, file_count),
                        ..stack()
                    },
                    series_uid: key.series_uid.clone(),
                });
            }
        }
    }
    let duplicate_files = duplicates.iter().filter(|slice| slice.dicom.frame_count() == 1);
    grouped.skipped.extend(duplicate_files.map(|slice| SkippedFile {
        path: slice.dicom.path.clone(),
        reason: "repeats another slice of its series".into(),
    }));

    apply_directory_names(&mut volumes);
    let directories: BTreeSet<PathBuf> = volumes
        .iter()
        .flat_map(|volume| &volume.stack.files)
        .filter_map(|file| Some(file.parent()?.into()))
        .collect();
    let studies: BTreeSet<String> = headers
        .iter()
        .filter(|dicom| volume_studies.contains(&*dicom.path))
        .map(|dicom| dicom.get_text(STUDY_INSTANCE_UID, 0))
        .filter(|uid| !uid.is_empty())
        .collect();
    for dicom in single_slices {
        if dicom.is_secondary_capture() {
            grouped.secondary_captures.push(create_file_stack(&dicom.path, read_info(dicom)));
        } else if directories.contains(get_directory(dicom))
            || studies.contains(&dicom.get_text(STUDY_INSTANCE_UID, 0))
        {
            grouped.skipped.push(SkippedFile {
                path: dicom.path.clone(),
                reason: "is a single slice that accompanies a series".into(),
            });
        } else {
            grouped.stacks.push(create_file_stack(&dicom.path, read_info(dicom)));
        }
    }
    grouped.has_volume = !volumes.is_empty();
    let unattached = attach_unreadable(&mut volumes, unreadable, fragments);
    grouped
        .stacks
        .extend(unattached.iter().map(|path| create_file_stack(path, SeriesInfo::default())));
    grouped.stacks.extend(volumes.into_iter().map(|volume| volume.stack));
    grouped
}
