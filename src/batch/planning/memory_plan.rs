//! Plans a case from its file headers, so that each of its stages fits in the memory budget.

use std::{ops::Add, path::Path};

use crate::{
    batch::{
        Case, Evaluator,
        case::{AuxiliaryOutputs, CaseFiles},
    },
    error::{Error, PathContext, Result, error},
    geometry::AxisOrder,
    io::{
        DEFAULT_CACHE_BYTES, FileFormat, FormatKind, ImageHeader, ImageMetadata, ImagePath,
        LabelStorage, ReadMemory, ReadMode,
    },
    model::{MemoryEstimate, ModelSpec, SweepEstimate},
    system::{memory, memory::format_mib, thread_pool::io_thread_count},
};

/// The peak bytes of a case or a group of cases in each pipeline stage.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StageMemory {
    pub read: usize,
    pub predict: usize,
    pub finish: usize,
}

impl StageMemory {
    pub fn max_bytes(self) -> usize {
        self.read.max(self.predict).max(self.finish)
    }
}

impl Add for StageMemory {
    type Output = StageMemory;

    fn add(self, other: StageMemory) -> StageMemory {
        StageMemory {
            read: self.read + other.read,
            predict: self.predict + other.predict,
            finish: self.finish + other.finish,
        }
    }
}

/// The limit on the resident memory of a run.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    pub limit_bytes: usize,
    /// The memory of the program and the model, which is not available to cases.
    pub baseline_bytes: usize,
}

impl MemoryBudget {
    /// The allocator is assumed to retain one extra byte for every 32 bytes that cases use.
    const ALLOCATOR_OVERHEAD_DIVISOR: usize = 32;

    /// The memory that the program allocates later, in addition to the model and the cases.
    const PROGRAM_BYTES: usize = 16 << 20;
    const BYTES_PER_THREAD: usize = 2 << 20;

    /// Measures the current resident memory as the baseline. Without `limit_bytes`, the limit is
    /// the resident memory plus the available memory.
    pub fn measure(limit_bytes: Option<usize>) -> MemoryBudget {
        let resident_bytes = memory::read_resident_bytes().unwrap_or(0);
        MemoryBudget {
            limit_bytes: limit_bytes
                .or(memory::read_available_bytes()
                    .map(|available_bytes| available_bytes + resident_bytes))
                .unwrap_or(usize::MAX / 4),
            baseline_bytes: resident_bytes
                + MemoryBudget::PROGRAM_BYTES
                + 2 * rayon::current_num_threads() * MemoryBudget::BYTES_PER_THREAD,
        }
    }

    /// Creates the error for a case that needs at least `min_bytes` in addition to the baseline.
    pub fn create_error(self, min_bytes: usize) -> Error {
        error!(
            OutOfMemory,
            "the case needs {} of memory, but the budget is {}; raise `max_memory=`, or use a \
             machine with more available memory",
            format_mib(self.estimate_process_bytes(min_bytes) + (4 << 20)),
            format_mib(self.limit_bytes)
        )
    }

    /// Returns the bytes that cases may use.
    pub fn available_bytes(self) -> usize {
        self.limit_bytes.saturating_sub(self.baseline_bytes)
            / (MemoryBudget::ALLOCATOR_OVERHEAD_DIVISOR + 1)
            * MemoryBudget::ALLOCATOR_OVERHEAD_DIVISOR
    }

    /// Estimates the resident memory of the process while cases use `case_bytes`.
    pub fn estimate_process_bytes(self, case_bytes: usize) -> usize {
        self.baseline_bytes
            .saturating_add(case_bytes)
            .saturating_add(case_bytes / MemoryBudget::ALLOCATOR_OVERHEAD_DIVISOR)
    }
}

/// The memory settings of one case, and the amount of work that results from them.
pub struct CasePlan {
    pub size: [usize; 3],
    /// The cache size for an image that can be read by region.
    pub image_cache_bytes: usize,
    /// Whether the label map is stored in a temporary file instead of in memory.
    pub spill_labels: bool,
    pub slab_limit_bytes: usize,
    pub strip_count: usize,
    pub window_count: usize,
    /// The number of forward passes: one per window and test-time flip.
    pub prediction_count: usize,
    pub memory: StageMemory,
    /// The part of `memory` that is available for connected components and surface metrics.
    pub scratch: StageMemory,
}

/// The files and memory requirements of a case, as far as its headers determine them.
#[derive(Clone)]
pub struct CaseRequirements {
    pub files: CaseFiles,
    pub memory_estimate: MemoryEstimate,
    pub warning: Option<String>,
    /// The part of `finish_bytes` that is available while surface metrics are computed.
    surface_bytes: usize,
    size: [usize; 3],
    /// The memory for reading each channel file and its nodata mask.
    image_read_memory: Vec<ReadMemory>,
    /// The bytes of the ground truth and of the previous stage's label map.
    input_label_bytes: usize,
    /// The peak additional bytes for reading those label maps, at the same time as the image.
    input_label_read_bytes: usize,
    /// The bytes of the predicted label map.
    output_label_bytes: usize,
    /// Whether the predicted label map may be stored in a temporary file.
    can_spill_labels: bool,
    /// The bytes for finding the largest connected components.
    component_bytes: usize,
    /// The peak bytes for writing, scoring and rendering.
    finish_bytes: usize,
    /// Whether the image stays in memory after inference.
    keeps_image: bool,
}

/// Whether the image is still needed after inference, for a preview or for the report's figures.
pub fn needs_image_for_rendering(case: &Case, evaluator: Option<&Evaluator>) -> bool {
    case.auxiliary_outputs.preview.is_some()
        || evaluator.is_some_and(|evaluator| evaluator.worst_cases.is_some())
}

/// Estimates the peak bytes for reading the label map of `header` on a grid of `voxel_count` voxels.
/// Labels are first stored as u8 and copied to u16 if necessary, which takes three bytes per voxel.
pub fn estimate_label_map_bytes(
    header: &ImageHeader,
    voxel_count: usize,
    has_u16_labels: bool,
) -> usize {
    voxel_count
        * if has_u16_labels
            || header.channels > 1
            || header.metadata.may_have_u16_labels()
            || header.mask_read_memory.is_some()
        {
            3
        } else {
            1
        }
}

/// Estimates the bytes for rendering a preview or the report's figures.
pub fn estimate_rendering_bytes(voxel_count: usize) -> usize {
    (64 * voxel_count).min(96 << 20)
}

/// Returns a warning if the channels are not aligned. Like nnU-Net, `nnunet-predict` accepts them.
fn find_channel_warning(headers: &[ImageHeader]) -> Option<String> {
    let first = &headers[0].metadata;
    let mut other_channels = headers[1..].iter().map(|header| &header.metadata);
    let other = other_channels
        .find(|metadata| metadata.find_matching_order(first) != Some(AxisOrder::IDENTITY))?;
    Some(format!(
        "the channels {} and {} differ in origin or direction, and are used as if they were aligned\n  {}\n  {}",
        first.path.display(),
        other.path.display(),
        first.describe_geometry(),
        other.describe_geometry()
    ))
}

/// Estimates the buffer memory for writing `data_bytes` to `path`, in rows of `row_bytes`.
fn estimate_write_bytes(path: &Path, data_bytes: usize, row_bytes: usize) -> usize {
    let buffered_rows = match FileFormat::split_extension(path).map(|(format, _)| format.kind) {
        Some(FormatKind::Zarr) => 64 * 256,
        Some(FormatKind::Tiff) => 1024,
        Some(_) => 1,
        // An `.npz` archive is written one class at a time, and each class is transposed.
        None => return 3 * data_bytes,
    };
    (3 * data_bytes).min(io_thread_count() * ((10 << 20) + 2 * buffered_rows * row_bytes))
        + (1 << 20)
}

impl CaseRequirements {
    /// Reads the headers of `case`, and fails with any error that they already reveal.
    pub fn from_headers(
        case: &Case,
        model: &ModelSpec,
        evaluator: Option<&Evaluator>,
    ) -> Result<CaseRequirements> {
        let inputs = case.list_inputs();
        let recipe = &model.recipe;
        let AuxiliaryOutputs { probabilities, masks, preview } = &case.auxiliary_outputs;
        let headers =
            inputs.iter().map(|input| ImageHeader::read(input, recipe.read_mode(inputs.len())));
        let mut headers = headers.collect::<Result<Vec<_>>>()?;
        recipe.check_channels(headers.iter().map(|header| header.channels).sum())?;
        recipe.apply_assumed_geometry(&mut headers[0].metadata)?;
        let metadata: &ImageMetadata = &headers[0].metadata;
        let output_paths = case.output.iter().chain(probabilities).chain(masks);
        output_paths
            .filter(|path| FileFormat::split_extension(path).is_some())
            .try_for_each(|path| metadata.check_output(path))?;
        let read_label_header = |path: &Path| {
            ImageHeader::read(&ImagePath::from(path), ReadMode::for_labels(Some(metadata)))
        };
        let previous_stage = case.previous_stage.as_deref().map(read_label_header).transpose()?;
        let ground_truth = case.ground_truth.as_deref().map(read_label_header).transpose()?;

        let voxel_count: usize = metadata.size.iter().product();
        let width = metadata.size[2];
        let predicts_u16_labels = model.get_max_stored_value() > 254;
        let output_label_bytes = voxel_count * if predicts_u16_labels { 3 } else { 1 };
        let iter_label_headers = || previous_stage.iter().chain(&ground_truth);
        // A file of named segments may cover only part of the grid, so it is not checked here.
        if let Some(mismatched) = iter_label_headers().find(|header| {
            !header.metadata.may_be_cropped()
                && header.metadata.find_matching_order(metadata).is_none()
        }) {
            return Err(mismatched.metadata.grid_mismatch_error(metadata, "labels"));
        }
        let has_u16_labels =
            predicts_u16_labels || evaluator.is_some_and(Evaluator::has_u16_labels);
        let input_label_read_bytes = iter_label_headers()
            .map(|header| header.read_memory.estimate_for_cache(DEFAULT_CACHE_BYTES).peak_bytes())
            .sum();
        let is_reordered = ground_truth.iter().any(|header| {
            header.metadata.find_matching_order(metadata) != Some(AxisOrder::IDENTITY)
        });
        let surface_bytes =
            usize::from(evaluator.is_some_and(Evaluator::has_surface_metrics)) * voxel_count / 2;
        // Overlapping classes are stored as class sets, which scoring and previews convert in a copy.
        let has_class_sets = model.has_overlapping_channels()
            || ground_truth
                .iter()
                .any(|header| header.channels > 1 || header.metadata.segments.is_some());
        let is_copied = has_class_sets && ground_truth.is_some()
            || preview.is_some() && (has_class_sets || metadata.may_have_nodata);
        let copy_bytes = usize::from(is_reordered) * output_label_bytes
            + usize::from(is_copied) * 2 * voxel_count;
        let keeps_image = needs_image_for_rendering(case, evaluator);
        let rendering_bytes = if keeps_image { estimate_rendering_bytes(voxel_count) } else { 0 };
        let scoring_bytes = copy_bytes + surface_bytes;
        let outputs = [(&case.output, 2), (masks, 2), (probabilities, 4)].into_iter();
        let write_bytes = outputs.filter_map(|(path, sample_bytes)| {
            Some(estimate_write_bytes(
                path.as_ref()?,
                sample_bytes * voxel_count,
                sample_bytes * width,
            ))
        });
        let finish_bytes = write_bytes.chain([scoring_bytes + rendering_bytes]).max().unwrap_or(0);
        Ok(CaseRequirements {
            warning: find_channel_warning(&headers).filter(|_| recipe.is_nnunet_command),
            surface_bytes: finish_bytes - copy_bytes,
            files: CaseFiles {
                image: headers
                    .iter()
                    .chain(&previous_stage)
                    .flat_map(|header| header.metadata.source_paths())
                    .collect(),
                ground_truth: ground_truth
                    .iter()
                    .flat_map(|header| header.metadata.source_paths())
                    .collect(),
            },
            memory_estimate: model
                .estimate_memory(metadata, probabilities.is_some())
                .with_path(&metadata.path)?,
            size: metadata.size,
            image_read_memory: headers
                .iter()
                .flat_map(|header| header.mask_read_memory.into_iter().chain([header.read_memory]))
                .collect(),
            input_label_bytes: iter_label_headers()
                .map(|header| estimate_label_map_bytes(header, voxel_count, has_u16_labels))
                .sum(),
            input_label_read_bytes,
            output_label_bytes,
            can_spill_labels: case.output.is_some()
                && preview.is_none()
                && ground_truth.is_none()
                && !model.needs_in_memory_labels(),
            component_bytes: usize::from(model.needs_in_memory_labels()) * voxel_count / 2,
            finish_bytes,
            keeps_image,
        })
    }

    /// Gives the slab whatever remains of `available_bytes`. The resulting plan may not fit.
    fn create_candidate_plan(
        &self,
        image_cache_bytes: usize,
        spill_labels: bool,
        available_bytes: usize,
    ) -> CasePlan {
        let mut image_bytes = 0;
        let mut image_open_bytes = 0;
        for read_memory in &self.image_read_memory {
            let estimate =
                read_memory.estimate_for_cache(image_cache_bytes / self.image_read_memory.len());
            image_bytes += estimate.retained_bytes;
            image_open_bytes = estimate.opening_bytes.max(image_open_bytes);
        }
        let label_bytes =
            self.input_label_bytes + if spill_labels { 0 } else { self.output_label_bytes };
        let slab_limit_bytes = available_bytes
            .saturating_sub(image_bytes + label_bytes + self.memory_estimate.non_slab_bytes());
        let SweepEstimate { peak_bytes: sweep_bytes, strip_count, window_count } =
            self.memory_estimate.for_slab_limit(slab_limit_bytes);
        let inference_bytes = sweep_bytes.max(self.component_bytes);
        CasePlan {
            size: self.size,
            image_cache_bytes,
            spill_labels,
            slab_limit_bytes,
            strip_count,
            window_count,
            prediction_count: window_count * self.memory_estimate.view_count,
            scratch: StageMemory { read: 0, predict: inference_bytes, finish: self.surface_bytes },
            memory: StageMemory {
                read: image_bytes
                    + self.input_label_bytes
                    + image_open_bytes
                    + self.input_label_read_bytes,
                predict: (image_bytes + label_bytes).saturating_add(inference_bytes),
                finish: usize::from(self.keeps_image) * image_bytes
                    + label_bytes
                    + self.finish_bytes,
            },
        }
    }

    /// Returns the memory of the smallest possible plan.
    pub fn min_bytes(&self) -> usize {
        self.create_candidate_plan(0, self.can_spill_labels, 0).memory.max_bytes()
    }

    /// Returns the first plan that fits in `budget`. Spilling the labels and shrinking the image
    /// cache are tried before strips, because strips repeat network work.
    pub fn create_plan(&self, budget: MemoryBudget) -> Result<CasePlan> {
        let available_bytes = budget.available_bytes();
        let reduce_cache = |divisor: usize| DEFAULT_CACHE_BYTES.min(available_bytes / divisor);
        let mut plan = self.create_candidate_plan(
            DEFAULT_CACHE_BYTES,
            self.can_spill_labels && LabelStorage::should_spill(self.size),
            available_bytes,
        );
        // `accepts_strips` applies to the current plan, and `next_cache_bytes` to its replacement.
        for (next_cache_bytes, accepts_strips) in [
            (DEFAULT_CACHE_BYTES, false),
            (reduce_cache(4), false),
            (reduce_cache(16), true),
            (0, true),
        ] {
            if plan.memory.max_bytes() <= available_bytes
                && (plan.strip_count == 1 || accepts_strips)
            {
                break;
            }
            plan = self.create_candidate_plan(
                next_cache_bytes,
                self.can_spill_labels,
                available_bytes,
            );
        }
        if plan.memory.max_bytes() <= available_bytes {
            return Ok(plan);
        }
        Err(budget.create_error(self.min_bytes()))
    }
}
