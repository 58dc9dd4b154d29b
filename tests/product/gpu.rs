//! Tests the CUDA backend from input file to labels, on the mock GPU in `tests/cuda`.

#[path = "../cuda/mock_gpu.rs"]
mod mock_gpu;

use std::sync::OnceLock;

use crate::{
    nifti_fixture::{SCL_SLOPE, Volume},
    parity::{UPSAMPLING_FLAGS, VOLUME_MODEL_FLAGS},
    support::{
        ABOVE_100_3D, TestDirectory, assert_labels_agree, fixture_path, foreground_agreement,
        read_label_map,
    },
};

const SCAN: &str = "predict data:parity/scan.nii.gz -o out.nii --overwrite";
const MIB: usize = 1 << 20;

/// Returns a test directory whose commands see two mock GPUs. Its disk cache contains a passed
/// self-test in f16, which the tests share because it would take most of their time.
fn create_mock_gpu_environment() -> TestDirectory {
    static CACHE_FILES: OnceLock<Vec<(String, Vec<u8>)>> = OnceLock::new();
    let directory = create_environment_without_cache();
    let files = CACHE_FILES.get_or_init(|| {
        let first = create_environment_without_cache();
        first.run(0, &format!("{SCAN} {ABOVE_100_3D} --device cuda"));
        first.read_files("cache").into_iter().collect()
    });
    files.iter().for_each(|(name, bytes)| directory.write(&format!("cache/{name}"), bytes));
    directory
}

fn create_environment_without_cache() -> TestDirectory {
    let mut directory = TestDirectory::new();
    let paths = [
        ("SLABWISE_CUDA_PATH", mock_gpu::build_driver()),
        ("XDG_CACHE_HOME", directory.path("cache")),
        ("MOCK_GPU_LOG", directory.path("log")),
    ];
    directory.environment.extend(paths.map(|(name, path)| (name.into(), path.into())));
    directory
}

/// The totals that the mock GPU logs when a device is released.
struct DeviceUsage {
    peak_bytes: usize,
    uploaded_batches: usize,
}

/// The result of one prediction on one mock GPU.
struct MeasuredRun {
    output_file: Vec<u8>,
    batch_size: usize,
    peak_bytes: usize,
}

impl TestDirectory {
    /// Sets one of the options that `mock_gpu.h` lists, for all later commands.
    fn set_mock_option(&mut self, name: &str, value: impl ToString) {
        self.environment.push((format!("MOCK_GPU_{name}"), value.to_string().into()));
    }

    /// Returns and clears the log of the mock GPU.
    fn take_mock_log(&self) -> String {
        let log = self.read_text("log");
        self.write("log", "");
        log
    }

    /// Returns the usage of each device since the log was last cleared, and clears it.
    fn take_device_usage(&self) -> Vec<DeviceUsage> {
        let parse_field = |line: &str, index| line.split(' ').nth(index).unwrap().parse().unwrap();
        let log = self.take_mock_log();
        log.lines()
            .filter(|line| line.starts_with("device"))
            .map(|line| DeviceUsage {
                peak_bytes: parse_field(line, 3),
                uploaded_batches: parse_field(line, 5),
            })
            .collect()
    }
}

fn read_monai_labels(name: &str) -> ndarray::Array3<u16> {
    Volume::from_fixture(&format!("parity/{name}.nii.gz")).to_labels()
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn each_precision_matches_monai_labels() {
    let directory = create_mock_gpu_environment();
    // This network is random, so many voxels are nearly tied. bf16 has 3 mantissa bits fewer than f16.
    for (flag, precision, min_agreement) in
        [("", "f16", 0.99), ("--precision bf16", "bf16", 0.92), ("--precision f32", "f32", 0.999)]
    {
        for (name, recipe, batch_size) in [
            ("finer", UPSAMPLING_FLAGS, 32),
            ("mirrored", "--window 12,12,8 --overlap 0.3 --mirror", 4),
        ] {
            let output = directory.run(0, &format!("{SCAN} {VOLUME_MODEL_FLAGS} {recipe} {flag}"));
            // A pass has 32 samples, each of which is one view of a window.
            output.assert_stderr_contains(&[&format!(
                "using cuda:0 (Mock GPU) in {precision}, batches of {batch_size} "
            )]);
            let actual_agreement =
                foreground_agreement(&directory.read_labels("out.nii"), &read_monai_labels(name));
            assert!(actual_agreement >= min_agreement, "{name} in {precision}: {actual_agreement}");
        }
    }
    directory.run(
        0,
        "predict data:parity/picture.png -o out.png -m data:parity/picture.onnx --device cuda \
         --precision f32 --scale 0.7 --mean 120,128,135 --std 50,45,55 --window 24,32",
    );
    assert_labels_agree(
        &directory.read_labels("out.png"),
        &read_label_map(&fixture_path("parity/picture-labels.png")),
        "the 2D image",
    );
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn every_architecture_matches_cpu_labels() {
    let directory = create_mock_gpu_environment();
    let scan = "data:parity/scan.nii.gz --std 200";
    let image_2d = "data:parity/picture.png --mean 128 --std 50";
    for (network, input, output) in [
        ("unet", scan, "nii"),
        ("segresnet", scan, "nii"),
        ("vnet", scan, "nii"),
        ("attentionunet", scan, "nii"),
        ("basicunet", image_2d, "png"),
        ("nnunet", image_2d, "png"),
        ("paddleseg", &format!("{image_2d} --window 22,30"), "png"),
        ("paddle-deeplab", &format!("{image_2d} --window 22,30"), "png"),
        ("segformer", image_2d, "png"),
        ("uxnet", scan, "nii"),
        ("mednext", scan, "nii"),
        ("swin", scan, "nii"),
    ] {
        let [cpu, gpu] = ["cpu", "cuda"].map(|device| {
            let flags =
                format!("-m data:networks/{network}.onnx --decide threshold --precision f32");
            let name = format!("{network}-{device}.{output}");
            directory.run(0, &format!("predict {input} -o {name} {flags} --device {device}"));
            directory.read_labels(&name)
        });
        assert_labels_agree(&gpu, &cpu, network);
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn two_devices_split_the_batches_and_write_the_same_file() {
    let directory = create_mock_gpu_environment();
    let command = format!("{SCAN} {VOLUME_MODEL_FLAGS} --window 8 --overlap 0.6");
    directory.run(0, &format!("{command} --device cuda:1,cuda:0"));
    directory.take_mock_log();
    let [(single_file, single_uploads), (dual_file, dual_uploads)] = ["cuda:1", "cuda:1,cuda:0"]
        .map(|device| {
            directory.run(0, &format!("{command} --device {device}"));
            let uploads: Vec<_> =
                directory.take_device_usage().iter().map(|usage| usage.uploaded_batches).collect();
            (directory.read("out.nii"), uploads)
        });
    assert!(single_file == dual_file);
    // 8 × 7 × 3 windows make 6 batches of up to 32.
    assert_eq!(single_uploads, [6]);
    assert_eq!(dual_uploads, [3, 3]);
    directory
        .run(2, &format!("{command} --device cuda:2"))
        .assert_stderr_contains(&["no cuda:2; the driver reports 2 GPUs"]);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn device_memory_is_independent_of_the_inputs_and_tuning_is_cached() {
    let directory = create_mock_gpu_environment();
    directory.write("one/small.nii", Volume::marker().to_nifti());
    (0..3).for_each(|case| {
        directory.copy_fixture("parity/scan.nii.gz", &format!("many/{case}.nii.gz"))
    });
    let run = |input| {
        directory
            .run(0, &format!("predict {input} -o out --overwrite {VOLUME_MODEL_FLAGS} --window 8"))
    };
    run("one");
    assert!(directory.take_mock_log().contains("timed"));
    run("one");
    assert!(!directory.read_text("log").contains("timed"));
    let peak = directory.take_device_usage()[0].peak_bytes;
    run("many");
    assert_eq!(directory.take_device_usage()[0].peak_bytes, peak);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn low_memory_reduces_the_batch_size_without_changing_labels() {
    let mut directory = create_mock_gpu_environment();
    let command = format!("{SCAN} {VOLUME_MODEL_FLAGS} {UPSAMPLING_FLAGS} --device cuda");
    let predict = |directory: &TestDirectory, flags: &str| {
        let output = directory.run(0, &format!("{command} {flags}"));
        let batch_size =
            output.stderr.rsplit("batches of ").next().unwrap().split(' ').next().unwrap();
        MeasuredRun {
            output_file: directory.read("out.nii"),
            batch_size: batch_size.parse().unwrap(),
            peak_bytes: directory.take_device_usage()[0].peak_bytes,
        }
    };
    let baseline = predict(&directory, "");
    assert!(baseline.batch_size == 32 && baseline.peak_bytes > 8 * MIB);
    let assert_within = |run: MeasuredRun, max_mib: usize| {
        assert!(run.output_file == baseline.output_file);
        assert!(run.batch_size < 32, "{}", run.batch_size);
        assert!(run.peak_bytes <= max_mib * MIB, "{}", run.peak_bytes);
    };
    // 700 MiB of a limit, or 256 MiB of the free memory, are reserved.
    assert_within(predict(&directory, "--max-vram 703M"), 3);
    directory.set_mock_option("FREE_MIB", 258);
    assert_within(predict(&directory, ""), 2);
    // Another process allocates the memory between the query and the allocation.
    directory.set_mock_option("FREE_MIB", 8192);
    directory.set_mock_option("ALLOCATABLE_MIB", 1);
    assert_within(predict(&directory, ""), 1);
    // Another process allocates the memory during the run.
    directory.set_mock_option("ALLOCATABLE_MIB", 8192);
    directory.set_mock_option("OUT_OF_MEMORY_AFTER", 1);
    assert_within(predict(&directory, ""), 8192);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn oversized_window_is_rejected_or_falls_back_to_the_cpu() {
    let mut directory = create_mock_gpu_environment();
    directory.set_mock_option("FREE_MIB", 258);
    let command = format!("{SCAN} {VOLUME_MODEL_FLAGS} --window 64");
    let expected_messages =
        ["one window requires", "258.0 MiB is free", "this size along each axis would fit"];
    directory
        .run(2, &format!("{command} --device cuda"))
        .assert_stderr_contains(&expected_messages);
    directory
        .run(0, &command)
        .assert_stderr_contains(&expected_messages)
        .assert_stderr_contains(&["using cpu", "cuda:0", "cuda:1"]);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn overflow_is_retried_in_f32_and_nan_is_an_error() {
    let directory = create_mock_gpu_environment();
    directory
        .write("negative.nii", Volume::marker().to_nifti().with_field(SCL_SLOPE, &[-1000f32, 0.0]));
    directory
        .write("bright.nii", Volume::marker().to_nifti().with_field(SCL_SLOPE, &[1000f32, 0.0]));
    let output =
        directory.run(0, &format!("predict negative.nii bright.nii -o out {ABOVE_100_3D}"));
    output.assert_stderr_contains(&[
        "using cuda:0 (Mock GPU) in f16",
        "done on cuda:0 (Mock GPU) in f32",
        "after an overflow",
    ]);
    assert_eq!(directory.read_labels("out/negative.nii").sum(), 0);
    assert_eq!(directory.read_labels("out/bright.nii"), Volume::marker_labels().to_labels());

    directory.write(
        "nan.nii",
        Volume::marker().to_nifti().with_data(16, std::iter::repeat_n(f32::INFINITY, 720)),
    );
    directory
        .run(1, &format!("predict nan.nii -o out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["nan.nii", "NaN"]);
    assert_eq!(directory.list_files("out"), ["bright.nii", "negative.nii"]);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn a_defective_gpu_is_detected_before_labels_are_written() {
    let mut directory = create_environment_without_cache();
    let command = format!("{SCAN} {VOLUME_MODEL_FLAGS} {UPSAMPLING_FLAGS}");
    directory.set_mock_option("DEVICES", 1);
    directory.set_mock_option("DEFECT", 2);
    directory.run(2, &format!("{command} --device cuda")).assert_stderr_contains(&[
        "self-test (convolution: the output contains NaN",
        "slabwise doctor",
    ]);
    directory.set_mock_option("DEFECT", 1);
    let report = directory.run(1, "doctor").stdout;
    assert!(report.contains("FAILED   cuda:0 (Mock GPU) in f16: conv"), "{report}");
    directory.run(0, &command).assert_stderr_contains(&[
        "using cpu",
        "since cuda:0 (Mock GPU) in f16 failed the self-test",
    ]);
    assert_labels_agree(
        &directory.read_labels("out.nii"),
        &read_monai_labels("finer"),
        "the CPU's labels",
    );
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn removing_any_barrier_fails_the_self_test() {
    let mut directory = create_environment_without_cache();
    let sources = [
        ("attention.cuh", include_str!("../../src/backend/cuda/kernels/attention.cuh")),
        ("convolution.cuh", include_str!("../../src/backend/cuda/kernels/convolution.cuh")),
        ("statistics.cuh", include_str!("../../src/backend/cuda/kernels/statistics.cuh")),
    ];
    for (file, source) in sources {
        assert!(source.contains("__syncthreads();"), "{file}");
        for (index, _) in
            source.lines().enumerate().filter(|(_, line)| line.contains("__syncthreads();"))
        {
            directory.set_mock_option("SKIP_BARRIER", format!("{file}:{}", index + 1));
            directory
                .run(2, &format!("{SCAN} {ABOVE_100_3D} --device cuda"))
                .assert_stderr_contains(&["failed the self-test"]);
        }
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn self_test_result_is_cached_until_the_driver_changes() {
    let mut directory = create_mock_gpu_environment();
    let command = format!("{SCAN} {ABOVE_100_3D} --device cuda");
    directory.run(0, &command);
    directory.set_mock_option("DEFECT", 1);
    directory.run(0, &command);
    directory.set_mock_option("DRIVER", 13010);
    directory.run(2, &command).assert_stderr_contains(&["failed the self-test"]);
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn doctor_lists_the_driver_and_tests_each_supported_precision() {
    let mut directory = create_mock_gpu_environment();
    directory.set_mock_option("CAPABILITY", 75);
    let report = directory.run(0, "doctor").stdout;
    for expected in [
        "ok       cpu (scalar): 32 checks",
        "found    driver for CUDA 13.0",
        "ok       cuda:0 (Mock GPU) in f16: 32 checks",
        "skipped  cuda:0 (Mock GPU) in bf16: bf16 requires compute capability 8.0",
        "ok       cuda:1 (Mock GPU) in f32: 32 checks",
    ] {
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn missing_requirement_is_reported_and_auto_selects_the_cpu() {
    let mut directory = create_mock_gpu_environment();
    let command = format!("{SCAN} {ABOVE_100_3D}");
    for (name, value, expected_message) in [
        ("CAPABILITY", 70, "has compute capability 7.0, but 7.5"),
        ("DRIVER", 11080, "supports only CUDA 11.8"),
        ("DEVICES", 0, "CUDA_VISIBLE_DEVICES"),
    ] {
        directory.set_mock_option(name, value);
        directory
            .run(2, &format!("{command} --device cuda"))
            .assert_stderr_contains(&[expected_message]);
        directory.run(0, &command).assert_stderr_contains(&["using cpu", expected_message]);
        assert!(directory.run(0, "doctor").stdout.contains(expected_message));
    }
}

#[test]
fn unloadable_driver_is_reported_without_a_crash() {
    let mut directory = TestDirectory::new();
    directory.write("broken/libcuda.so.1", "");
    directory.environment.push(("SLABWISE_CUDA_PATH".into(), "broken".into()));
    directory
        .run(2, &format!("{SCAN} {ABOVE_100_3D} --device cuda"))
        .assert_stderr_contains(&["no working NVIDIA driver was found", "install"]);
    let report = directory.run(0, "doctor").stdout;
    assert!(report.starts_with("ok       cpu") && report.contains("missing  cuda"), "{report}");
}

#[test]
#[ignore = "needs the mock GPU: run tests/cuda/prepare"]
fn profile_reports_layers_and_peak_throughput_on_both_devices() {
    let directory = create_mock_gpu_environment();
    for device in ["cpu", "cuda"] {
        let command = format!(
            "{SCAN} {VOLUME_MODEL_FLAGS} --window 12,12,8 --profile --dry-run --device {device}"
        );
        let stdout = directory.run(0, &command).stdout;
        let row = |name: &str| stdout.lines().find(|line| line.starts_with(name)).expect(&stdout);
        assert!(row("3×3×3 of 1").ends_with('%') && row("measured peak").ends_with("GFLOP/s"));
        assert!(row("one window").contains(" 100% "), "{stdout}");
        assert!(row("layer").contains("GFLOP        MB"), "{stdout}");
    }
}
