//! Scores existing label maps, several at a time within a memory budget.

use rayon::prelude::*;

use super::{
    Case, Evaluator, MemoryBudget, catch_case_panic,
    evaluator::AlignedGroundTruth,
    planning::memory_plan::{estimate_label_map_bytes, estimate_rendering_bytes},
};
use crate::{
    error::{PathContext, Result},
    image::Class,
    io::{DEFAULT_CACHE_BYTES, Image, ImageHeader, ImagePath, LabelImage, ReadMode},
    metrics::CaseScores,
    system::{fingerprint::Fingerprint, memory::ScratchLimit, thread_pool::check_cancelled},
};

/// The maximum total memory of the cases that are scored in parallel.
const MAX_GROUP_BYTES: usize = 512 << 20;

pub struct FileScorer<'a> {
    pub evaluator: &'a Evaluator,
    /// The spacing to use if neither file of a case states one, slowest axis first.
    pub assumed_spacing: Option<[f64; 3]>,
    pub budget: MemoryBudget,
}

/// The headers of the two label files of a case.
struct CaseHeaders {
    predicted: ImageHeader,
    ground_truth: ImageHeader,
}

impl CaseHeaders {
    fn read(case: &Case) -> Result<CaseHeaders> {
        let predicted =
            ImageHeader::read(&case.input.as_path().into(), ReadMode::for_labels(None))?;
        let ground_truth = ImageHeader::read(
            &case.ground_truth_path().into(),
            ReadMode::for_labels(Some(&predicted.metadata)),
        )?;
        Ok(CaseHeaders { predicted, ground_truth })
    }

    fn iter(&self) -> impl Iterator<Item = &ImageHeader> {
        [&self.predicted, &self.ground_truth].into_iter()
    }

    /// Whether the case is scored on the ground truth's grid, because the prediction's segments may
    /// cover only part of the image.
    fn uses_ground_truth_grid(&self) -> bool {
        let CaseHeaders { predicted, ground_truth } = self;
        let is_larger = !ground_truth.metadata.may_be_cropped()
            || count_voxels(ground_truth) > count_voxels(predicted);
        predicted.metadata.needs_reference_grid()
            || predicted.metadata.may_be_cropped()
                && is_larger
                && !ground_truth.metadata.needs_reference_grid()
    }

    /// Returns the header whose grid the case is scored on.
    fn get_reference(&self) -> &ImageHeader {
        if self.uses_ground_truth_grid() { &self.ground_truth } else { &self.predicted }
    }
}

/// The memory that scoring one case needs, excluding surface metrics.
struct ScoringMemory {
    /// The bytes of both label maps.
    label_map_bytes: usize,
    /// The peak additional bytes for reading, reordering or rendering them.
    extra_bytes: usize,
}

impl ScoringMemory {
    fn total_bytes(&self) -> usize {
        self.label_map_bytes + self.extra_bytes
    }
}

fn count_voxels(header: &ImageHeader) -> usize {
    header.metadata.size.iter().product()
}

impl FileScorer<'_> {
    fn estimate_memory(&self, case: &Case, headers: &CaseHeaders) -> ScoringMemory {
        let voxel_count = count_voxels(headers.get_reference());
        let has_u16_labels = self.evaluator.has_u16_labels()
            || headers
                .iter()
                .any(|header| header.channels > 1 || header.metadata.segments.is_some());
        let label_map_bytes: usize = headers
            .iter()
            .map(|header| estimate_label_map_bytes(header, voxel_count, has_u16_labels))
            .sum();
        let reading_bytes: usize = headers
            .iter()
            .map(|header| header.read_memory.estimate_for_cache(DEFAULT_CACHE_BYTES).peak_bytes())
            .sum();
        let image = case
            .background_image
            .as_ref()
            .and_then(|input| ImageHeader::read(input, ReadMode::Inspect).ok());
        let image_bytes = image.map_or(0, |header| {
            header.read_memory.estimate_for_cache(DEFAULT_CACHE_BYTES).peak_bytes()
                + label_map_bytes
        });
        let rendering_bytes = self
            .evaluator
            .worst_cases
            .as_ref()
            .map_or(0, |_| estimate_rendering_bytes(voxel_count) + image_bytes);
        // The ground truth, half of `label_map_bytes`, is copied if its axes are in another order.
        let extra_bytes = reading_bytes.max(rendering_bytes).max(label_map_bytes / 2);
        ScoringMemory { label_map_bytes, extra_bytes }
    }

    /// Reads the prediction and the ground truth in parallel, and returns them in that order.
    fn read_label_images(&self, case: &Case, headers: &CaseHeaders) -> Result<[LabelImage; 2]> {
        let mut class_names = self.evaluator.list_class_names();
        // If the classes have no names, the prediction's segments are matched with the ground truth's.
        if class_names.iter().all(|(label, name)| *name == Class::default_name((*label).into())) {
            class_names = headers
                .ground_truth
                .metadata
                .segments
                .as_ref()
                .map_or_default(|table| table.get_class_names());
        }
        let reference = &headers.get_reference().metadata;
        let (predicted, ground_truth) = rayon::join(
            || {
                self.evaluator.read_label_image(
                    &case.input,
                    headers.uses_ground_truth_grid().then_some(reference),
                    &class_names,
                    false,
                )
            },
            || {
                self.evaluator.read_label_image(
                    case.ground_truth_path(),
                    Some(reference),
                    &class_names,
                    true,
                )
            },
        );
        Ok([predicted?, ground_truth?])
    }

    /// Reads the background image only if the case is among the worst.
    fn score_case(
        &self,
        case: &Case,
        headers: &CaseHeaders,
        scratch_bytes: usize,
    ) -> Result<CaseScores> {
        let files = [&headers.predicted, &headers.ground_truth]
            .map(|header| header.metadata.source_paths());
        let fingerprints =
            [Fingerprint::from_metadata(&files[0])?, Fingerprint::from_metadata(&files[1])?];
        let [LabelImage { mut metadata, labels, values }, ground_truth] =
            self.read_label_images(case, headers)?;
        fingerprints
            .iter()
            .zip(&files)
            .try_for_each(|(fingerprint, paths)| fingerprint.check_unchanged(paths))?;
        metadata.apply_default_geometry(
            self.assumed_spacing.filter(|_| !ground_truth.metadata.has_spacing),
            None,
        )?;
        let mut ground_truth = AlignedGroundTruth::align(ground_truth, &metadata)?;
        ground_truth.geometry.scratch_limit =
            ScratchLimit { available_bytes: scratch_bytes, budget_bytes: self.budget.limit_bytes };
        self.evaluator.evaluate_label_map(
            case,
            labels,
            &values,
            ground_truth,
            |worst_cases, scores, label_maps| {
                let read_aligned = |input: &ImagePath| {
                    let image = Image::read(input, ReadMode::Inspect, DEFAULT_CACHE_BYTES)?;
                    let order = metadata.find_matching_order(&image.metadata);
                    Ok((
                        order.ok_or_else(|| {
                            image.metadata.grid_mismatch_error(&metadata, "image")
                        })?,
                        image,
                    ))
                };
                // An unreadable background image does not fail the case: its figure has no background.
                match case.background_image.as_ref().map(read_aligned).transpose() {
                    Ok(Some((order, image))) => {
                        let [predicted, ground_truth] =
                            label_maps.map(|labels| labels.clone().reorder_axes(order));
                        worst_cases.render_case(
                            scores,
                            &image.metadata,
                            [&predicted, &ground_truth],
                            Ok(Some(&image)),
                        )
                    }
                    other => {
                        worst_cases.render_case(scores, &metadata, label_maps, other.map(|_| None))
                    }
                }
            },
        )
    }

    fn score_with_memory_limit(&self, case: &Case, available_bytes: usize) -> Result<CaseScores> {
        catch_case_panic(case, || {
            let headers = CaseHeaders::read(case)?;
            let memory = self.estimate_memory(case, &headers);
            if memory.total_bytes() > available_bytes {
                return Err(self.budget.create_error(memory.total_bytes())).with_path(&case.input);
            }
            self.score_case(case, &headers, available_bytes - memory.label_map_bytes)
        })
    }

    /// Scores the first of `cases`, and as many following cases as fit in memory with it. Returns
    /// one result for each case in that group.
    pub fn score_next_group(&self, cases: &[Case]) -> Result<Vec<Result<CaseScores>>> {
        let thread_count = rayon::current_num_threads();
        let available_bytes = self.budget.available_bytes();
        let estimate_bytes =
            |case: &Case| {
                let memory = catch_case_panic(case, || {
                    Ok(self.estimate_memory(case, &CaseHeaders::read(case)?))
                });
                memory.map_or(0, |memory| memory.total_bytes())
            };
        let mut group_bytes = 0usize;
        let fitting_cases = cases.iter().take(32 * thread_count).take_while(|case| {
            group_bytes = group_bytes.saturating_add(estimate_bytes(case));
            group_bytes <= MAX_GROUP_BYTES.min(available_bytes)
        });
        let group = &cases[..fitting_cases.count().max(1)];
        // A rayon thread that blocks in one case may start another, so all cases of the group can be
        // in memory at once. The budget is divided by the case count, not the thread count.
        let mut results: Vec<_> = group
            .par_iter()
            .map(|case| self.score_with_memory_limit(case, available_bytes / group.len()))
            .collect();
        // Retry each failed case alone, because its fraction of the budget may have been too small.
        for (result, case) in
            results.iter_mut().zip(group).filter(|(result, _)| result.is_err() && group.len() > 1)
        {
            check_cancelled()?;
            *result = self.score_with_memory_limit(case, available_bytes);
        }
        check_cancelled().map(|()| results)
    }
}
