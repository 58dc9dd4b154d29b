//! Groups files by nnU-Net's convention, in which `case_0000` and `case_0001` are channels of `case`.

use std::{collections::BTreeMap, path::PathBuf};

use crate::{
    batch::{Case, CaseList},
    error::{error, join_display},
};

/// Identifies the case that a channel file belongs to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    directory: PathBuf,
    /// The stem without the channel suffix.
    stem: PathBuf,
}

/// Returns the group and the channel index of a case whose name ends in `_` and four digits.
fn parse_channel_suffix(case: &Case) -> Option<(GroupKey, usize)> {
    let (name, digits) = case.stem.file_name()?.to_str()?.rsplit_once('_')?;
    let is_channel = digits.len() == 4 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let key =
        GroupKey { directory: case.input.parent()?.into(), stem: case.stem.with_file_name(name) };
    (is_channel && !name.is_empty()).then_some((key, digits.parse().ok()?))
}

impl CaseList {
    /// Merges the channel files of each case, for a model with `channel_count` input channels. For
    /// a single-channel model, `case_0000` and `case_0001` remain two cases.
    pub fn group_channel_files(&mut self, channel_count: usize) {
        self.query.channel_count = Some(channel_count);
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let mut merged_cases = vec![];
        for case in self.cases.drain(..) {
            match parse_channel_suffix(&case) {
                Some((key, index)) => groups.entry(key).or_default().push((index, case)),
                None => merged_cases.push(case),
            }
        }
        for (GroupKey { stem, .. }, mut group) in groups {
            group.sort_by_key(|(index, _)| *index);
            let (indices, mut files): (Vec<usize>, Vec<Case>) = group.into_iter().unzip();
            let is_contiguous = indices.iter().copied().eq(0..indices.len());
            if is_contiguous && indices.len() <= channel_count {
                let channel_files = files.drain(1..).map(|file| file.input).collect();
                merged_cases.push(Case { stem, channel_files, ..files.remove(0) });
            } else if channel_count == 1 {
                merged_cases.extend(files);
            } else {
                let suffixes =
                    join_display(indices.iter().map(|index| format!("_{index:04}")), ", ");
                let error = error!(
                    Invalid,
                    "the case has the channel files {suffixes}, but the model expects _0000 to \
                     _{:04}, once each",
                    channel_count - 1
                );
                self.input_errors.push(error.with_path(&files[0].input));
            }
        }
        merged_cases.sort_by(|a, b| a.input.cmp(&b.input));
        self.cases = merged_cases;
    }
}
