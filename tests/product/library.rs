//! The Rust API: the commands, and the entry points that the command line does not use.

use std::{
    assert_matches, fs,
    path::{Path, PathBuf},
};

use candle_core::Tensor;
use ndarray::Array4;
use slabwise::{
    Backend, Decision, Error, Image, Metric, Model, ModulePredictor, Settings, Source, Tiling,
    commands::{
        self, CancellationToken, Device, PredictOptions, RunObserver, ScoreOptions, ValidateOptions,
    },
};
use tempfile::TempDir;

const PHANTOM: &str = "samples/phantom.nii.gz";
const PHANTOM_LABELS: &str = "samples/phantom_labels.nii.gz";

#[derive(Default)]
struct EventLog {
    events: Vec<String>,
    /// If set, the run is cancelled as soon as the network starts.
    cancellation: Option<CancellationToken>,
}

impl RunObserver for EventLog {
    fn on_start(&mut self, case_count: usize) {
        self.events.push(format!("start {case_count}"));
    }

    fn on_progress(&mut self, _: &str, _: usize, _: usize) {
        self.cancellation.iter().for_each(CancellationToken::cancel);
    }

    fn on_case_finished(&mut self, case_name: &str, error: Option<&Error>) {
        self.events.push(match error.map(Error::without_path) {
            None => format!("completed {case_name}"),
            Some(Error::CorruptFile(_)) => format!("corrupt {case_name}"),
            Some(Error::OutOfMemory(_)) => format!("out of memory {case_name}"),
            Some(other) => format!("{other:?}"),
        });
    }
}

fn create_predict_options(input: impl Into<PathBuf>, directory: &TempDir) -> PredictOptions {
    let mut options = PredictOptions::new([input], "ct-tissue", directory.path().join("labels"));
    options.inference.device.device = Device::Cpu;
    options
}

fn compute_mean_dice(predicted: &Path) -> f64 {
    let summary = commands::score(&ScoreOptions::new(predicted, PHANTOM_LABELS), &mut ()).unwrap();
    summary.scores.unwrap().mean(Metric::Dice).unwrap()
}

#[test]
fn predict_continues_after_a_corrupt_file_and_resumes() {
    let directory = TempDir::new().unwrap();
    let scans = directory.path().join("scans");
    fs::create_dir(&scans).unwrap();
    fs::copy(PHANTOM, scans.join("good.nii.gz")).unwrap();
    fs::write(scans.join("bad.nii"), [7; 400]).unwrap();
    let options = create_predict_options(&scans, &directory);

    let mut log = EventLog::default();
    let summary = commands::predict(&options, &mut log).unwrap();
    assert_eq!(log.events, ["start 2", "corrupt bad", "completed good"]);
    assert_eq!((summary.completed_count, summary.resumed_count, summary.failures.len()), (1, 0, 1));
    assert_eq!(summary.label_paths, [options.output.join("good.nii.gz")]);
    assert!(compute_mean_dice(&summary.label_paths[0]) > 0.9);

    let resumed = commands::predict(&options, &mut ()).unwrap();
    assert_eq!((resumed.completed_count, resumed.resumed_count), (0, 1));
    assert_eq!(resumed.label_paths, summary.label_paths);
}

#[test]
fn a_cancelled_run_returns_stopped_and_writes_no_labels() {
    let directory = TempDir::new().unwrap();
    let options = create_predict_options(PHANTOM, &directory);
    let cancellation = Some(options.inference.run.cancellation.clone());
    let result = commands::predict(&options, &mut EventLog { cancellation, ..EventLog::default() });
    assert_matches!(result.err(), Some(Error::Stopped));
    assert!(!options.output.join("phantom.nii.gz").exists());
}

#[test]
fn a_case_that_exceeds_the_memory_budget_fails_with_the_option_name() {
    let directory = TempDir::new().unwrap();
    let mut options = create_predict_options(PHANTOM, &directory);
    options.inference.run.max_memory = Some(1 << 20);
    let mut log = EventLog::default();
    let summary = commands::predict(&options, &mut log).unwrap();
    assert_eq!(log.events, ["start 1", "out of memory phantom"]);
    assert!(summary.failures[0].contains("`max_memory="), "{}", summary.failures[0]);
}

#[test]
fn a_dry_run_returns_an_estimate_and_writes_nothing() {
    let directory = TempDir::new().unwrap();
    let mut options = create_predict_options(PHANTOM, &directory);
    options.inference.dry_run = true;
    let estimate = commands::predict(&options, &mut ()).unwrap().estimate.unwrap();
    assert_eq!(estimate.cases.len(), 1);
    assert_eq!(estimate.cases[0].size, Image::open(PHANTOM).unwrap().size());
    assert!(!options.output.exists());
}

#[test]
fn a_missing_input_is_an_io_error() {
    let directory = TempDir::new().unwrap();
    let options = create_predict_options(directory.path().join("missing.nii.gz"), &directory);
    let error = commands::predict(&options, &mut ()).err().unwrap();
    assert_matches!(error.without_path(), Error::Io(cause) if cause.kind() == std::io::ErrorKind::NotFound);
}

#[test]
fn segment_to_file_writes_the_labels_that_validate_scores() {
    let directory = TempDir::new().unwrap();
    let output = directory.path().join("phantom.nii.gz");
    let mut model = Model::open("ct-tissue", &Settings::default(), &Backend::Cpu).unwrap();
    let image = model.open_image(PHANTOM).unwrap();
    model.segment_to_file(&image, &output).unwrap();
    assert_eq!(
        image.read_labels(&output).unwrap().to_u16(),
        model.segment(&image).unwrap().to_u16()
    );

    let mut options = ValidateOptions::new([PHANTOM], "ct-tissue", PHANTOM_LABELS);
    options.inference.device.device = Device::Cpu;
    let scores = commands::validate(&options, &mut ()).unwrap().scores.unwrap();
    assert_eq!(scores.mean(Metric::Dice), Some(compute_mean_dice(&output)));
    assert!(scores.mean(Metric::Dice) > Some(0.9));
}

#[test]
fn a_3d_module_gets_five_axes_and_its_logits_are_blended() {
    let image =
        Array4::from_shape_fn((1, 9, 10, 11), |(_, z, y, x)| (z + 2 * y + 3 * x) as f32 - 20.5);
    let module = candle_nn::func(|window: &Tensor| {
        assert_eq!(window.dims(), [1, 1, 4, 5, 6]);
        Tensor::cat(&[&window.neg()?, window], 1)
    });
    let mut predictor = ModulePredictor::new_3d(module, &candle_core::Device::Cpu);
    let labels =
        Tiling::new(&[4, 5, 6]).unwrap().segment(&image, &mut predictor, Decision::Argmax).unwrap();
    assert!(labels.to_u16().iter().copied().eq(image.iter().map(|&value| u16::from(value > 0.0))));
}
