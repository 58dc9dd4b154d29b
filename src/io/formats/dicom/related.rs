//! Partitions DICOM files into groups that share no series, so that only the headers of one group
//! are in memory at a time.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
};

use dicom_dictionary_std::tags::{SERIES_INSTANCE_UID, STUDY_INSTANCE_UID};
use rayon::prelude::*;

use super::elements::DicomHeader;

#[derive(Default)]
pub struct RelatedFiles {
    pub files: Vec<PathBuf>,
    pub fragments: Vec<PathBuf>,
}

fn read_uids(path: &Path) -> [String; 2] {
    let (dicom, _) = DicomHeader::read_partially(path);
    [STUDY_INSTANCE_UID, SERIES_INSTANCE_UID].map(|tag| dicom.get_text(tag, 0))
}

/// The representative of `index` in a union-find forest.
fn find_root(parents: &mut [usize], mut index: usize) -> usize {
    while parents[index] != index {
        parents[index] = parents[parents[index]];
        index = parents[index];
    }
    index
}

/// Directories that share a study or a series are in one group.
pub fn group_related_files(files: &[PathBuf], fragments: &[PathBuf]) -> Vec<RelatedFiles> {
    let mut directories = BTreeMap::<_, RelatedFiles>::new();
    for path in files {
        directories.entry(path.parent()).or_default().files.push(path.clone());
    }
    for path in fragments {
        directories
            .entry(path.parent())
            .and_modify(|directory| directory.fragments.push(path.clone()));
    }
    let directories: Vec<RelatedFiles> = directories.into_values().collect();
    if directories.len() < 2 {
        return directories;
    }
    let mut parents: Vec<usize> = (0..directories.len()).collect();
    let mut first_directories = HashMap::new();
    for (index, directory) in directories.iter().enumerate() {
        let uids: HashSet<String> =
            directory.files.par_iter().flat_map_iter(|path| read_uids(path)).collect();
        for uid in uids.into_iter().filter(|uid| !uid.is_empty()) {
            let first = *first_directories.entry(uid).or_insert(index);
            let roots = [first, index].map(|index| find_root(&mut parents, index));
            parents[roots[0].max(roots[1])] = roots[0].min(roots[1]);
        }
    }
    let mut groups = BTreeMap::<usize, RelatedFiles>::new();
    for (index, mut directory) in directories.into_iter().enumerate() {
        let group = groups.entry(find_root(&mut parents, index)).or_default();
        group.files.append(&mut directory.files);
        group.fragments.append(&mut directory.fragments);
    }
    groups.into_values().collect()
}
