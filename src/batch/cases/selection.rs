//! Selects the cases that match the model, and checks that their orientations are consistent.

use std::{path::Path, sync::Arc};

use rayon::prelude::*;

use crate::{
    batch::{Case, CaseList, SeriesFilter, catch_case_panic},
    error::{PathContext, Result, error},
    io::{FileFormat, ImageHeader, SkippedFile},
    model::Recipe,
};

impl CaseList {
    /// Moves the DICOM series that `filter` rejects to the skipped files.
    pub fn filter_series(&mut self, filter: SeriesFilter) -> Result<()> {
        self.cases.retain_mut(|case| {
            let Some(stack) = &mut case.dicom_stack else { return true };
            if filter.allows_partial_series {
                Arc::make_mut(stack).incomplete_series = None;
            }
            let reason = filter.find_skip_reason(&stack.info);
            reason
                .map(|reason| self.skipped.push(SkippedFile { path: case.input.clone(), reason }))
                .is_none()
        });
        self.query.series_filter = filter;
        match self.skipped.last() {
            Some(SkippedFile { path, reason }) if self.cases.is_empty() => {
                Err(error!(Invalid, "no series is left to segment: {} {reason}", path.display()))
            }
            _ => Ok(()),
        }
    }

    /// Like nnU-Net, keeps only the files with the dataset's `extension`, if there are any.
    pub fn prefer_extension(&mut self, extension: &str) {
        let get_format = |path: &Path| FileFormat::split_extension(path).map(|(format, _)| format);
        let expected = get_format(format!("case{extension}").as_ref());
        let has_extension = |case: &Case| get_format(&case.input) == expected;
        if self.cases.iter().any(has_extension) {
            self.cases.retain(has_extension);
        }
        self.query.extension = Some(extension.into());
    }

    /// Fails if the volumes have different orientations and the recipe does not reorient them. Such
    /// a model was trained on one orientation, so at least one result would be wrong.
    pub fn check_orientations(&self, recipe: &Recipe) -> Result<()> {
        if !recipe.has_unknown_orientation() || self.cases.len() < 2 {
            return Ok(());
        }
        // Unreadable cases and DICOM cases are skipped here, because they fail later.
        let read_orientation = |case: &Case| {
            let inputs = case.list_inputs();
            let header = catch_case_panic(case, || {
                ImageHeader::read(&inputs[0], recipe.read_mode(inputs.len()))
            });
            header
                .ok()
                .filter(|header| !header.metadata.is_2d())?
                .metadata
                .get_stated_orientation(recipe.framework.reader)
        };
        let volumes = self.cases.par_iter().filter(|case| case.dicom_stack.is_none());
        let orientations: Vec<_> =
            volumes.filter_map(|case| Some((case, read_orientation(case)?))).collect();
        let Some((first_case, first_orientation)) = orientations.first() else { return Ok(()) };
        let Some((case, other_orientation)) =
            orientations.iter().find(|(_, orientation)| orientation != first_orientation)
        else {
            return Ok(());
        };
        Err(error!(
            Invalid,
            "this volume is stored as {other_orientation} and {} as {first_orientation}, but the \
             model does not state the orientation of its training images; pass `orientation=` with \
             a training image or its orientation code, or `keep_orientation=True` to use each \
             volume as it is stored",
            first_case.input.display()
        ))
        .with_path(&case.input)
    }
}
