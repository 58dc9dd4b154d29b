//! The three stages of a group of cases: read, predict, and finish (write, score and record).

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::value::RawValue;

use super::{
    Case, Evaluator, StageTimings,
    case::{AuxiliaryOutputs, CaseFiles},
    catch_case_panic,
    evaluator::AlignedGroundTruth,
    npz,
    planning::memory_plan::{CasePlan, needs_image_for_rendering},
    record::{
        entry::RecordEntry,
        output_tracker::{OutputTracker, PendingCommit},
        staging::StagingDirectory,
    },
};
use crate::{
    error::{PathContext, Result},
    image::{RowSource, Source},
    io::{BackgroundDecoder, ImageHeader, ImageMetadata},
    metrics::{CaseScores, Scores},
    model::{InferenceTask, Model, ModelSpec, Prediction},
    report::write_preview,
    system::{
        filesystem::create_parent_directory,
        fingerprint::Fingerprint,
        memory::ScratchLimit,
        thread_pool::{check_cancelled, io_thread_count},
    },
    tiling::SweepTimings,
};

/// A case that will run, with its memory plan.
pub struct PlannedCase<'a> {
    pub case: &'a Case,
    pub files: CaseFiles,
    pub plan: CasePlan,
}

/// A case between two stages. `result` is the output of the last stage, or the first error.
pub struct CaseState<'a, T> {
    pub planned: &'a PlannedCase<'a>,
    pub timings: StageTimings,
    pub result: Result<T>,
}

/// The output of the read stage.
pub struct LoadedCase {
    metadata: ImageMetadata,
    /// `None` after inference, unless the image is needed for rendering.
    voxels: Option<Box<dyn Source + Send>>,
    /// The threads that are still decoding `voxels`. Empty after inference.
    decoders: Vec<BackgroundDecoder>,
    ground_truth: Option<AlignedGroundTruth>,
    /// The fingerprints of the input files, computed before the files were read.
    image_fingerprint: Fingerprint,
    ground_truth_fingerprint: Fingerprint,
    /// The directory of the case's outputs, if labels or probabilities are spilled to it.
    spill_directory: Option<PathBuf>,
}

/// The output of the predict stage.
pub struct PredictedCase {
    loaded: LoadedCase,
    prediction: Prediction,
}

/// A case that is written and scored, but not yet committed.
struct StagedCase {
    scores: Option<CaseScores>,
    commit: PendingCommit,
}

/// Plans and runs cases with one model, evaluator and output tracker.
#[derive(Clone, Copy)]
pub struct CaseRunner<'a> {
    pub model: &'a ModelSpec,
    pub evaluator: Option<&'a Evaluator>,
    pub tracker: &'a OutputTracker,
}

impl CaseRunner<'_> {
    pub fn read_group<'a>(self, group: &'a [PlannedCase<'a>]) -> Vec<CaseState<'a, LoadedCase>> {
        let read = |planned: &'a PlannedCase| {
            let mut timings = StageTimings::default();
            let result = timings
                .measure("read", || catch_case_panic(planned.case, || self.load_case(planned)));
            CaseState { planned, timings, result }
        };
        group.par_iter().map(read).collect()
    }

    /// Opens the image and reads the ground truth at the same time, so that an invalid ground truth
    /// fails before inference.
    fn load_case(self, PlannedCase { case, files, plan }: &PlannedCase) -> Result<LoadedCase> {
        let compute_fingerprint = |paths: &Vec<_>| match self.tracker.is_recording() {
            true => Fingerprint::compute(paths),
            false => Fingerprint::from_metadata(paths),
        };
        let image_fingerprint = compute_fingerprint(&files.image)?;
        let ground_truth_fingerprint = compute_fingerprint(&files.ground_truth)?;
        let recipe = &self.model.recipe;
        let inputs = case.list_inputs();
        let read_ground_truth = |(path, evaluator): (&Path, &Evaluator)| {
            let mut header = ImageHeader::read(&inputs[0], recipe.read_mode(inputs.len()))?;
            recipe.apply_assumed_geometry(&mut header.metadata)?;
            evaluator.read_ground_truth(path, &header.metadata)
        };
        let mut decoders = vec![];
        let (image, ground_truth) = rayon::join(
            || {
                recipe.open_inputs(
                    &inputs,
                    case.previous_stage.as_deref(),
                    plan.image_cache_bytes,
                    &mut decoders,
                )
            },
            || case.ground_truth.as_deref().zip(self.evaluator).map(read_ground_truth),
        );
        let (metadata, voxels) = image?.into_parts();
        let output = case
            .output
            .as_deref()
            .filter(|_| plan.spill_labels || case.auxiliary_outputs.probabilities.is_some());
        let spill_directory =
            output.map(|path| create_parent_directory(path).with_path(path)).transpose()?;
        Ok(LoadedCase {
            ground_truth: ground_truth.transpose()?,
            metadata,
            voxels: Some(voxels),
            decoders,
            image_fingerprint,
            ground_truth_fingerprint,
            spill_directory,
        })
    }

    /// Runs the cases together, so that they share batches. If that fails, runs each case alone to
    /// find the one that caused the failure. `progress` receives the completed and total number of
    /// forward passes.
    pub fn predict_group<'a>(
        self,
        model: &mut Model,
        group: Vec<CaseState<'a, LoadedCase>>,
        scratch_limit: ScratchLimit,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Vec<CaseState<'a, PredictedCase>> {
        fn create_task<'b>(
            PlannedCase { case, plan, .. }: &PlannedCase,
            loaded: &'b LoadedCase,
            scratch_limit: ScratchLimit,
        ) -> InferenceTask<'b> {
            let get_spill_directory =
                |is_used: bool| loaded.spill_directory.as_deref().filter(|_| is_used);
            InferenceTask {
                metadata: &loaded.metadata,
                image: loaded
                    .voxels
                    .as_deref()
                    .expect("the voxels are dropped only after inference"),
                label_spill_directory: get_spill_directory(plan.spill_labels),
                probability_spill_directory: get_spill_directory(
                    case.auxiliary_outputs.probabilities.is_some(),
                ),
                slab_limit_bytes: plan.slab_limit_bytes,
                scratch_limit: scratch_limit.extend(plan.scratch.predict),
            }
        }
        let tasks: Vec<InferenceTask> = group
            .iter()
            .filter_map(|state| {
                Some(create_task(state.planned, state.result.as_ref().ok()?, scratch_limit))
            })
            .collect();
        let task_count = tasks.len() as u32;
        let group_result = (task_count > 1).then(|| {
            catch_case_panic(group[0].planned.case, || model.run_inference(&tasks, progress)).ok()
        });
        let mut group_result =
            group_result.flatten().map(|(predictions, timings)| (predictions.into_iter(), timings));

        let predict = |CaseState { planned, mut timings, result }: CaseState<'a, LoadedCase>| {
            let result = result.and_then(|mut loaded| {
                let inference_result = match &mut group_result {
                    Some((predictions, timings)) => Ok((predictions.next(), *timings, task_count)),
                    None => catch_case_panic(planned.case, || {
                        let task = create_task(planned, &loaded, scratch_limit);
                        let (mut predictions, timings) = model.run_inference(&[task], progress)?;
                        Ok((predictions.pop(), timings, 1))
                    }),
                };
                // A corrupt file invalidates the prediction, and is the cause of any other error.
                catch_case_panic(planned.case, || {
                    loaded.decoders.drain(..).try_for_each(BackgroundDecoder::wait)
                })?;
                let (prediction, sweep_timings, case_count) = inference_result?;
                let SweepTimings { preprocess, network, blend, decide } = sweep_timings;
                for (stage, duration) in [
                    ("prepare", preprocess),
                    ("network", network),
                    ("blend", blend),
                    ("decide", decide),
                ] {
                    timings.add(stage, duration / case_count);
                }
                loaded.voxels.take_if(|_| !needs_image_for_rendering(planned.case, self.evaluator));
                Ok(PredictedCase {
                    loaded,
                    prediction: prediction.expect("each task has a prediction"),
                })
            });
            CaseState { planned, timings, result }
        };
        group.into_iter().map(predict).collect()
    }

    /// Writes, scores and commits the cases, and records the failures. A successful result contains
    /// scores if the run has an evaluator.
    pub fn finish_group<'a>(
        self,
        group: Vec<CaseState<'a, PredictedCase>>,
        mut scratch_limit: ScratchLimit,
    ) -> Vec<CaseState<'a, Option<CaseScores>>> {
        scratch_limit.available_bytes /= group.len().clamp(1, io_thread_count());
        let stage_case =
            |CaseState { planned, mut timings, result }: CaseState<'a, PredictedCase>| {
                let staged = result.and_then(|predicted| {
                    catch_case_panic(planned.case, || {
                        self.write_and_score(planned, predicted, scratch_limit, &mut timings)
                    })
                });
                let (result, commit) = match staged {
                    Ok(StagedCase { scores, mut commit }) => {
                        commit.entry.stage_seconds = timings.to_seconds();
                        (Ok(scores), Some(commit))
                    }
                    Err(error) => (Err(error), None),
                };
                (CaseState { planned, timings, result }, commit)
            };
        let (mut group, commits): (Vec<_>, Vec<_>) = group.into_par_iter().map(stage_case).unzip();
        let commit_results = self.tracker.commit_outputs(commits.into_iter().flatten().collect());
        for (state, result) in
            group.iter_mut().filter(|state| state.result.is_ok()).zip(commit_results)
        {
            if let Err(error) = result.with_path(&state.planned.case.input) {
                state.result = Err(error);
            }
        }
        let to_failure_entry = |CaseState { planned, timings, result }: &CaseState<_>| {
            let entry = self.tracker.create_failure_entry(planned.case, result.as_ref().err()?);
            Some(RecordEntry { stage_seconds: timings.to_seconds(), ..entry })
        };
        // A cancelled case is not recorded as failed. An error from appending, as on a full disk, is
        // ignored, because the failures are also reported to the observer.
        let failures: Vec<RecordEntry> = group
            .iter()
            .filter_map(to_failure_entry)
            .filter(|_| check_cancelled().is_ok())
            .collect();
        let _ = self.tracker.append_entries(&failures);
        group
    }

    /// Writes the outputs of `case` to a new staging directory, if it has any.
    fn write_outputs(
        self,
        case: &Case,
        loaded: &LoadedCase,
        prediction: &mut Prediction,
    ) -> Result<Option<StagingDirectory>> {
        let outputs: Vec<PathBuf> = case.iter_outputs().collect();
        if outputs.is_empty() {
            return Ok(None);
        }
        let staging = StagingDirectory::create(outputs, "")?;
        let metadata = &loaded.metadata;
        let recipe = &self.model.recipe;
        let segmentation = &prediction.segmentation;
        let AuxiliaryOutputs {
            probabilities: probability_path,
            masks: mask_path,
            preview: preview_path,
        } = &case.auxiliary_outputs;
        if let Some((probabilities, path)) =
            prediction.probabilities.take().zip(probability_path.as_deref())
        {
            staging.with_staged_path(path, |staged| {
                match path.extension().is_some_and(|extension| extension == "npz") {
                    true => npz::write_probabilities(&probabilities, metadata, recipe, staged),
                    false => metadata.write_output(&probabilities, &[], staged),
                }
            })?;
        }
        if let Some(path) = mask_path {
            let regions = self.model.list_mask_regions();
            let masks = segmentation.to_masks(regions.iter().map(Vec::as_slice));
            staging.with_staged_path(path, |staged| metadata.write_output(&masks, &[], staged))?;
        }
        if let (Some(path), Some(image)) = (preview_path, loaded.voxels.as_deref()) {
            let labels =
                segmentation.get_visible_labels().expect("labels with a preview are in memory");
            staging
                .with_staged_path(path, |staged| write_preview(metadata, image, &labels, staged))?;
        }
        if let Some(path) = &case.output {
            metadata.check_output(path)?;
            let write = if recipe.is_nnunet_command {
                ImageMetadata::write_for_nnunet
            } else {
                ImageMetadata::write_output
            };
            staging.with_staged_path(path, |staged| {
                segmentation.with_label_content(|labels: &dyn RowSource| {
                    write(metadata, labels, self.model.classes(), staged)
                })
            })?;
        }
        Ok(Some(staging))
    }

    /// Stages the outputs of a case, scores it, and creates its record entry. Fails if an input
    /// file has changed since it was read.
    fn write_and_score(
        self,
        PlannedCase { case, files, plan }: &PlannedCase,
        PredictedCase { loaded, mut prediction }: PredictedCase,
        scratch_limit: ScratchLimit,
        timings: &mut StageTimings,
    ) -> Result<StagedCase> {
        loaded.image_fingerprint.check_unchanged(&files.image)?;
        loaded.ground_truth_fingerprint.check_unchanged(&files.ground_truth)?;
        let mut write = || {
            let mut staging = self.write_outputs(case, &loaded, &mut prediction)?;
            let entry =
                self.tracker.create_completed_entry(case, staging.as_mut(), &files.image)?;
            Ok::<_, crate::Error>(PendingCommit { entry, staging })
        };
        let has_outputs = case.iter_outputs().next().is_some();
        let mut commit = if has_outputs { timings.measure("write", write)? } else { write()? };
        let LoadedCase {
            metadata,
            voxels,
            ground_truth,
            image_fingerprint,
            ground_truth_fingerprint,
            ..
        } = loaded;
        commit.entry.input = Some(image_fingerprint);
        commit.entry.ground_truth = ground_truth.is_some().then_some(ground_truth_fingerprint);
        let (Some(evaluator), Some(mut ground_truth)) = (self.evaluator, ground_truth) else {
            return Ok(StagedCase { scores: None, commit });
        };
        ground_truth.geometry.scratch_limit = scratch_limit.extend(plan.scratch.finish);
        let image = voxels.as_deref().map(|source| source as &dyn Source);
        let scores = timings.measure("score", || {
            let class_names = self.model.classes();
            evaluator.evaluate_prediction(
                case,
                &metadata,
                image,
                prediction.segmentation,
                class_names,
                ground_truth,
            )
        })?;
        if self.tracker.is_recording() {
            let recorded_scores = Scores {
                scorer: evaluator.scorer.clone(),
                cases: vec![CaseScores {
                    prediction_path: None,
                    ground_truth_path: None,
                    ..scores.clone()
                }],
                unscored_errors: vec![],
                model: None,
            };
            commit.entry.scores = Some(
                RawValue::from_string(recorded_scores.to_json()?).map_err(std::io::Error::from)?,
            );
        }
        Ok(StagedCase { scores: Some(scores), commit })
    }
}
