//! The steps that `predict`, `validate` and `nnunet-predict` share: load the model, plan the cases
//! of this shard, run them and collect their results.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use super::{BackendKind, InferenceOptions, context::RunContext, dry_run::estimate_run};
use crate::{
    batch::{
        Case, CaseList, CaseObserver, CaseRunner, CaseState, CompletedCase, ConfigFingerprints,
        Evaluator, OutputTracker, OverwritePolicy, RejectedCase, RunPlan, SeriesFilter, Shard,
        ShardPartition,
    },
    error::{Error, PathContext, Result, ensure, error, pluralize},
    metrics::CaseScores,
    model::{Model, ModelSpec, PreparedModel, loader},
    report::read_case_figures,
    system::thread_pool::check_cancelled,
};

/// Loads the model into `loaded_model` if that is `None`, and adapts `cases` to the model: selects
/// DICOM series, groups channel files and attaches the labels of a cascade's previous stage.
pub fn load_model<'a>(
    options: &InferenceOptions,
    cases: &mut CaseList,
    context: &mut RunContext,
    loaded_model: &'a mut Option<Model>,
) -> Result<&'a mut Model> {
    let path = options.model.as_ref().ok_or_else(|| {
        error!(Invalid, "no model was given; pass `model=` with {}", loader::describe_model_kinds())
    })?;
    ensure!(
        !(options.profile && options.device.backend == BackendKind::Candle),
        Invalid,
        "`backend=\"candle\"` does not support `profile=True`; remove one of them"
    );
    let mut rejected_gpus = vec![];
    let model = match loaded_model {
        Some(model) => model,
        None => {
            let prepare = || PreparedModel::load(path, &options.settings);
            let selection = context
                .timings
                .measure("load", || options.device.compile_on_selected_device(prepare))?;
            rejected_gpus = selection.rejected_gpus;
            loaded_model.insert(selection.model)
        }
    };
    context.summary.device = model.device();
    let recipe_path = model.spec().recipe_path.as_deref();
    context.observer.on_model_loaded(&context.summary.device, &rejected_gpus, recipe_path);

    cases.exclude_recorded_outputs()?;
    cases.filter_series(SeriesFilter {
        selectors: options.series.iter().map(|selector| selector.trim().into()).collect(),
        modality: model.recipe().modality.clone(),
        allows_partial_series: options.partial_series,
    })?;
    if loader::nnunet::is_model_directory(path) {
        cases.group_channel_files(model.recipe().channel_count);
    }
    cases.check_orientations(model.recipe())?;
    model.recipe().check_previous_stage(options.previous.is_some())?;
    options.previous.iter().try_for_each(|previous| cases.attach_previous_stage(previous))?;
    Ok(model)
}

/// Predicts `cases` and writes their outputs, without scoring them.
pub fn predict_cases(
    options: &InferenceOptions,
    cases: &CaseList,
    model: &mut Model,
    context: &mut RunContext,
) -> Result<()> {
    let mut run = BatchRun::new(options, cases, cases.output_directory.as_deref(), model, None)?;
    run.execute(model, context).map(drop)
}

/// The scores or the error message of each case, by case key.
pub type CaseResults = HashMap<String, Result<CaseScores, String>>;

/// One run of a model over a list of cases.
pub struct BatchRun<'a> {
    options: &'a InferenceOptions,
    cases: &'a CaseList,
    model_spec: Arc<ModelSpec>,
    evaluator: Option<&'a Evaluator>,
    /// The directory that holds the run record. Without one, the run cannot be resumed.
    record_directory: Option<&'a Path>,
    pub tracker: OutputTracker,
    pub partition: ShardPartition,
}

/// The cases of a run, split by shard. Both lists keep the order of the case list.
struct ShardCases<'a> {
    this_shard: Vec<&'a Case>,
    other_shards: Vec<&'a Case>,
}

impl<'a> BatchRun<'a> {
    /// Validates the shard, reads the run record, and checks that this run may write to its directory.
    pub fn new(
        options: &'a InferenceOptions,
        cases: &'a CaseList,
        record_directory: Option<&'a Path>,
        model: &Model,
        evaluator: Option<&'a Evaluator>,
    ) -> Result<BatchRun<'a>> {
        let shard = options.shard.unwrap_or(Shard::ALL);
        shard.validate()?;
        let model_spec = Arc::clone(model.spec());
        let config = ConfigFingerprints::new(
            model_spec.compute_fingerprints(),
            evaluator.map(Evaluator::compute_fingerprint),
        );
        let policy = match (options.skip_existing, options.run.overwrite) {
            (true, _) => OverwritePolicy::SkipExisting,
            (_, true) => OverwritePolicy::Overwrite,
            _ => OverwritePolicy::Resume,
        };
        let tracker = OutputTracker::open(record_directory, cases, config, policy)?;
        tracker.check_model(cases)?;
        if cases.has_dicom() {
            tracker.check_manifest()?;
        }
        let record = (record_directory.is_some() && !model_spec.recipe.is_nnunet_command)
            .then_some(&tracker.record);
        let partition = ShardPartition::new(&cases.cases, shard, record);
        Ok(BatchRun { options, cases, model_spec, evaluator, record_directory, tracker, partition })
    }

    fn create_runner(&self) -> CaseRunner<'_> {
        CaseRunner { model: &self.model_spec, evaluator: self.evaluator, tracker: &self.tracker }
    }

    fn partition_by_shard(&self) -> ShardCases<'a> {
        let (this_shard, other_shards) =
            self.cases.cases.iter().partition(|case| self.partition.contains(case));
        ShardCases { this_shard, other_shards }
    }

    /// Runs the cases of this shard. A dry run stores its estimate in the summary and returns `None`.
    pub fn execute(
        &mut self,
        model: &mut Model,
        context: &mut RunContext,
    ) -> Result<Option<CaseResults>> {
        let shard_cases = self.partition_by_shard();
        if !self.options.dry_run {
            let first_output =
                shard_cases.this_shard.iter().find_map(|case| case.output.as_deref());
            let record_path = self.record_directory.map(|directory| directory.join("record"));
            create_output_directories(record_path.as_deref().into_iter().chain(first_output))?;
            self.tracker.begin_run(self.cases, &self.partition)?;
        }
        let runner = self.create_runner();
        let max_memory = self.options.run.max_memory;
        let plan =
            runner.plan_run(model, &shard_cases.this_shard, self.cases.cases.len(), max_memory)?;
        self.report_plan(&plan, &shard_cases, context);
        // If every case is rejected, even one window may exceed the memory budget.
        if self.options.profile && (!plan.planned.is_empty() || plan.rejected.is_empty()) {
            context.observer.on_profile(&model.profile_layers()?.to_string())?;
        }
        if self.options.dry_run {
            context.summary.estimate = Some(estimate_run(&plan, model)?);
            return Ok(None);
        }

        runner.record_plan(&plan)?;
        let mut collector =
            ResultCollector { tracker: &self.tracker, context, results: CaseResults::new() };
        for RejectedCase { case, error } in &plan.rejected {
            collector.store_result(case, Err(error));
        }
        for &CompletedCase { case, entry } in &plan.completed {
            let scores = entry.map(|entry| runner.load_recorded_scores(case, entry)).transpose()?;
            collector.store_result(case, Ok(scores.flatten()));
        }
        runner.execute_schedule(model, &plan, &mut collector)?;
        let results = collector.results;
        drop(plan);
        // The description includes any fallback to f32, to a smaller batch or to the CPU.
        context.summary.device = model.device();

        let shard = self.partition.shard;
        if self.cases.has_dicom() {
            context.record_if_error(self.tracker.commit_manifest(&shard.to_string()));
        }
        if shard != Shard::ALL {
            self.tracker.reload_record()?;
            context.record_if_error(self.partition.check_consistent(&self.tracker.record));
        }
        Ok(Some(results))
    }

    /// Reports the warnings of `plan`, and the cases that will not be run.
    fn report_plan(&self, plan: &RunPlan, shard_cases: &ShardCases, context: &mut RunContext) {
        context.report_start(self.cases, plan.planned.len() + plan.rejected.len());
        for path in &self.tracker.record.unreadable_files {
            context.report_warning(format_args!(
                "the run record {} cannot be read, so the outputs of that run are treated as unknown files",
                path.display()
            ));
        }
        plan.warnings.iter().for_each(|warning| context.report_warning(warning));
        let shard = self.partition.shard;
        if shard != Shard::ALL {
            context.report_info(format_args!(
                "shard {shard} has {} of the cases, and {} belong to other shards",
                shard_cases.this_shard.len(),
                shard_cases.other_shards.len()
            ));
        }
        for case in &shard_cases.other_shards {
            if self.partition.is_added(case) && self.tracker.find_latest_entry(case).is_none() {
                context.report_warning(format_args!(
                    "{} was added after the first shard started; if its shard has finished, run \
                     that shard again",
                    case.input.display()
                ));
            }
        }
        context.summary.resumed_count = plan.completed.len();
        if !plan.completed.is_empty() {
            context.report_info(format_args!(
                "{} done already; pass `overwrite=True` to process every case again",
                pluralize(plan.completed.len(), "case")
            ));
        }
        for RejectedCase { case, error } in &plan.rejected {
            context.record_case(case, Some(error));
        }
    }

    /// Adds figures for those of the worst cases that earlier runs or other shards scored. The run
    /// record has no images, so they are read from the report at `html_path`, or predicted again.
    pub fn complete_worst_cases(
        &self,
        model: &mut Model,
        scores: &[CaseScores],
        html_path: &Path,
        context: &mut RunContext,
    ) -> Result<()> {
        let Some(worst_cases) = self.evaluator.and_then(|evaluator| evaluator.worst_cases.as_ref())
        else {
            return Ok(());
        };
        if !worst_cases.find_missing(scores).is_empty()
            && self.tracker.has_current_report(html_path)
        {
            let html = fs::read_to_string(html_path).with_path(html_path)?;
            worst_cases.restore(read_case_figures(&html), scores);
        }
        let missing_names = worst_cases.find_missing(scores);
        let cases =
            self.cases.cases.iter().filter(|case| missing_names.contains(&case.name().as_str()));
        let cases: Vec<Case> = cases.map(Case::clone_without_outputs).collect();
        if cases.is_empty() {
            return Ok(());
        }
        context.report_info(format_args!(
            "predicting {} again for the report's images",
            pluralize(cases.len(), "case")
        ));
        let config = self.tracker.config.clone();
        let tracker = OutputTracker::open(None, self.cases, config, OverwritePolicy::Overwrite)?;
        let runner = CaseRunner { tracker: &tracker, ..self.create_runner() };
        let plan =
            runner.plan_run(model, &Vec::from_iter(&cases), 0, self.options.run.max_memory)?;
        runner.execute_schedule(model, &plan, &mut SilentObserver)?;
        context.summary.device = model.device();
        Ok(())
    }

    /// Adds the results of the other shards if all are in the run record, and returns whether they are.
    pub fn merge_other_shards(&mut self, results: &mut CaseResults) -> Result<bool> {
        let cases = self.partition_by_shard().other_shards;
        if self.partition.shard != Shard::ALL {
            self.tracker.reload_record()?;
        }
        let other_results = self.create_runner().load_other_shard_results(&cases);
        check_cancelled()?;
        let Some(other_results) = other_results else { return Ok(false) };
        results.extend(cases.iter().map(|case| case.key()).zip(other_results));
        Ok(true)
    }
}

struct SilentObserver;

impl CaseObserver for SilentObserver {
    fn on_progress(&mut self, _: &Case, _: usize, _: usize) {}

    fn on_case_finished(&mut self, _: CaseState<Option<CaseScores>>) {}
}

/// Collects the result of each case from the pipeline.
struct ResultCollector<'a, 'b> {
    tracker: &'a OutputTracker,
    context: &'a mut RunContext<'b>,
    results: CaseResults,
}

impl ResultCollector<'_, '_> {
    /// `result` is `Ok(None)` for a case that was predicted but not scored.
    fn store_result(&mut self, case: &Case, result: Result<Option<CaseScores>, &Error>) {
        match result {
            Ok(_) => self.context.summary.label_paths.extend(case.output.clone()),
            Err(_) => {
                for warning in self.tracker.mark_stale_outputs(case) {
                    self.context.report_warning(warning);
                }
            }
        }
        if let Some(result) = result.map_err(Error::to_string).transpose() {
            self.results.insert(case.key(), result);
        }
    }
}

impl CaseObserver for ResultCollector<'_, '_> {
    fn on_progress(&mut self, first_case: &Case, completed: usize, total: usize) {
        self.context.observer.on_progress(&first_case.name(), completed, total);
    }

    fn on_case_finished(
        &mut self,
        CaseState { planned, timings, result }: CaseState<Option<CaseScores>>,
    ) {
        timings.iter().for_each(|(stage, time)| self.context.timings.add(stage, time));
        self.context.record_case(planned.case, result.as_ref().err());
        self.store_result(planned.case, result.as_ref().cloned());
    }
}

/// Creates the parent directory of each output and tests that it is writable, so that a bad output
/// path fails before the work instead of after it.
pub fn create_output_directories<'a>(outputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    for directory in outputs.into_iter().filter_map(Path::parent) {
        fs::create_dir_all(directory)
            .and_then(|()| tempfile::tempfile_in(directory.join(".")))
            .map_err(|error| {
                error!(
                    Io,
                    source = error,
                    "the directory cannot be written to ({error}); choose another `output=`"
                )
            })
            .with_path(directory)?;
    }
    Ok(())
}
