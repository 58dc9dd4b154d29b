//! Tests resuming after a run has completed, been interrupted or been killed.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use crate::{
    directories::create_scan_directory,
    formats::NETWORK_FLAGS,
    nifti_fixture::{Volume, gzip},
    support::{ABOVE_100_3D, TestDirectory, fixture_path},
};

/// Returns a test directory with `case_count` distinct scans in `in`. Their ground truth, in
/// `truth`, partly overlaps the labels that `ABOVE_100_3D` predicts.
pub fn create_dataset(case_count: usize) -> TestDirectory {
    let directory = TestDirectory::new();
    for index in 0..case_count {
        let mut scan = Volume::marker().with_axis_order(index % 48);
        directory.write(
            &format!("truth/{index:02}.nii"),
            Volume { values: &scan.values / 200, ..scan.clone() }.to_nifti(),
        );
        scan.values.iter_mut().step_by(index + 5).for_each(|value| *value = 150);
        directory.write(&format!("in/{index:02}.nii.gz"), gzip(scan.to_nifti()));
    }
    directory
}

#[test]
fn only_changed_cases_are_recomputed() {
    let directory = create_dataset(3);
    directory.copy_fixture("probes/above-100-3d.onnx", "m.onnx");
    let assert_recomputes = |flags: &str, expected_count: &str| {
        directory
            .run(0, &format!("predict in -o out -m m.onnx --window 4 {flags}"))
            .assert_stderr_contains(&[&format!("\n{expected_count} done on")]);
    };
    assert_recomputes("", "3 cases");
    assert_recomputes("--threads 1 --max-memory 2G", "0 cases");
    directory.write("in/00.nii.gz", directory.read("in/00.nii.gz"));
    directory.write("out/00.nii.gz", directory.read("out/00.nii.gz"));
    assert_recomputes("", "0 cases");
    directory.write("in/01.nii.gz", gzip(Volume::marker().to_nifti()));
    assert_recomputes("", "1 case");
    assert_eq!(directory.read_labels("out/01.nii.gz"), Volume::marker_labels().to_labels());
    fs::remove_file(directory.path("out/02.nii.gz")).unwrap();
    assert_recomputes("", "1 case");
    assert_recomputes("--probabilities", "3 cases");
    assert_recomputes("--mean 60 --overwrite", "3 cases");
    assert_eq!(directory.list_files("out"), ["00.nii.gz", "01.nii.gz", "02.nii.gz"]);
    assert_eq!(
        directory.read_labels("out/02.nii.gz").sum(),
        Volume::marker_labels().to_labels().sum()
            - directory.read_labels("truth/02.nii").iter().step_by(7).sum::<u16>()
    );
    directory.copy_fixture("parity/volume.onnx", "m.onnx");
    assert_recomputes("--mean 60 --overwrite", "3 cases");
    assert_recomputes("--mean 60", "0 cases");
}

#[test]
fn edited_outputs_are_never_replaced() {
    let directory = create_dataset(2);
    directory.run(0, &format!("predict in -o out {ABOVE_100_3D}"));
    directory.write("out/00.nii.gz", "a week of corrections");
    for arguments in ["in", "in/00.nii.gz --mean 60"] {
        directory
            .run(1, &format!("predict {arguments} -o out {ABOVE_100_3D}"))
            .assert_stderr_contains(&["00.nii.gz: the file has changed since"]);
        assert_eq!(directory.read_text("out/00.nii.gz"), "a week of corrections");
    }
}

#[test]
fn output_of_a_different_input_with_the_same_name_is_never_replaced() {
    let directory = create_dataset(2);
    directory.write("other/00.nii.gz", directory.read("in/01.nii.gz"));
    directory.write("copy/00.nii.gz", directory.read("in/00.nii.gz"));
    directory.run(0, &format!("predict in -o out {ABOVE_100_3D}"));
    let before = directory.read_files("out");
    directory
        .run(1, &format!("predict other -o out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["00.nii.gz: the file is the result of another input"]);
    assert!(directory.read_files("out") == before);
    directory
        .run(0, &format!("predict copy -o out --probabilities {ABOVE_100_3D}"))
        .assert_stderr_contains(&["1 case done on"]);

    // A scan that has replaced an output file is treated as an input.
    directory.write("out/01.nii.gz", directory.read("in/01.nii.gz"));
    directory.run(0, &format!("predict out -o again {ABOVE_100_3D}"));
    assert_eq!(directory.list_files("again"), ["01.nii.gz"]);
}

#[test]
fn status_lists_failed_and_pending_cases() {
    let directory = create_dataset(5);
    directory.run(2, "status in").assert_stderr_contains(&["contains no run record"]);
    let original = directory.read("in/02.nii.gz");
    directory.write("in/02.nii.gz", &original[..original.len() - 30]);
    directory.run(1, &format!("predict in -o out --shard 0/2 {ABOVE_100_3D}"));
    let stdout = directory.run(1, "status out").stdout;
    for expected in [
        "failed       02.nii.gz: in/02.nii.gz: the file is truncated",
        "not started  03.nii.gz",
        "2 done, 1 failed, 2 not started",
    ] {
        assert!(stdout.contains(expected), "{stdout}");
    }
    directory.write("in/02.nii.gz", original);
    directory
        .run(0, &format!("predict in -o out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["3 cases done on"]);
    assert!(directory.run(0, "status out").stdout.starts_with("5 done, 0 failed, 0 not started"));
    fs::remove_file(directory.path("out/04.nii.gz")).unwrap();
    assert!(directory.run(1, "status out").stdout.starts_with("not started  04.nii.gz"));
}

#[test]
fn resumed_validate_writes_the_reports_of_an_uninterrupted_run() {
    let directory = create_dataset(9);
    let command_line =
        format!("validate in --labels truth -o out --metrics dice,hd95 {ABOVE_100_3D}");
    let stdout = directory.run(0, &command_line).stdout;
    let reports = directory.read_files("out");
    assert_eq!(
        directory.run(0, &command_line).assert_stderr_contains(&["9 cases done already"]).stdout,
        stdout
    );
    assert!(directory.read_files("out") == reports);

    let ground_truth = directory.read("truth/03.nii");
    directory.write(
        "truth/03.nii",
        Volume { values: ndarray::Array3::zeros((10, 9, 8)), ..Volume::marker() }
            .with_axis_order(3)
            .to_nifti(),
    );
    assert_ne!(
        directory.run(0, &command_line).assert_stderr_contains(&["8 cases done already"]).stdout,
        stdout
    );
    directory.write("truth/03.nii", ground_truth);
    assert_eq!(directory.run(0, &command_line).stdout, stdout);
    directory
        .run(0, &command_line.replace("dice,hd95", "dice"))
        .assert_stderr_contains(&["9 cases done on"]);
    directory.write("out/scores.csv", "my notes");
    directory
        .run(2, &command_line)
        .assert_stderr_contains(&["scores.csv: the file has changed since"]);
}

/// The environment variable `KILLS` sets the number of killed runs (default 20).
#[test]
fn killed_run_leaves_no_partial_file_and_resumes_to_the_same_bytes() {
    let directory = create_dataset(10);
    for name in ["itk-mhd.mhd", "itk-mhd.raw"] {
        directory.copy_fixture(&format!("formats/placed/{name}"), &format!("in/more/{name}"));
    }
    directory.copy_fixture_tree("formats/stacks/zlib.zarr", "in/more/a.zarr");
    assert_eq!(directory.list_files("truth").len(), 10);
    let command_lines = [
        format!("predict in -o out --probabilities {NETWORK_FLAGS} --overlap 0.6"),
        format!(
            "validate {} --labels truth -o out --save-labels {ABOVE_100_3D}",
            directory
                .list_files("truth")
                .iter()
                .map(|name| format!("in/{name}.gz "))
                .collect::<String>()
        ),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let kill_count = std::env::var("KILLS").map_or(20, |value| value.parse().unwrap());
    assert!(kill_count >= 2, "KILLS must be at least 2, got {kill_count}");
    for command_line in command_lines {
        let start_time = Instant::now();
        directory.run(0, &command_line);
        let duration = start_time.elapsed();
        let expected_files = directory.read_files("out");
        assert!(expected_files.len() >= 10, "{:?}", expected_files.keys());
        for _ in 0..kill_count / 2 {
            fs::remove_dir_all(directory.path("out")).unwrap();
            let mut child = directory
                .create_command(&command_line)
                .stderr(Stdio::null())
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(duration.mul_f64(random.f64()));
            child.kill().and_then(|()| child.wait()).unwrap();
            for (name, bytes) in directory.read_files("out") {
                if !name.contains(".slabwise-") {
                    assert!(expected_files.get(&name) == Some(&bytes), "{name}");
                }
            }
            directory.run(0, &command_line);
            assert!(
                directory.read_files("out") == expected_files,
                "{:?}",
                directory.list_files("out")
            );
        }
        fs::remove_dir_all(directory.path("out")).unwrap();
    }
}

#[cfg(unix)]
#[test]
fn signal_stops_the_run_and_leaves_no_temporary_files() {
    for (signal, expected_status) in [("-INT", 130), ("-TERM", 143)] {
        let directory = create_scan_directory(&["in/a.nii.gz"]);
        // With a stride of 1, this case would take hours.
        let slow_scan =
            Volume { values: ndarray::Array3::zeros((200, 200, 200)), ..Volume::marker() };
        directory.write("in/b.nii", slow_scan.to_nifti());
        let command_line = format!("predict in -o out {NETWORK_FLAGS} --stride 1");
        let mut child =
            directory.create_command(&command_line).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        lines.find(|line| line.starts_with("using")).unwrap();
        while !directory.path("out/a.nii.gz").exists() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        std::process::Command::new("sh")
            .args(["-c", &format!("kill {signal} {}", child.id())])
            .status()
            .unwrap();
        assert!(lines.last().unwrap().starts_with("stopped, with 1 case done"));
        assert_eq!(child.wait().unwrap().code(), Some(expected_status));
        assert_eq!(directory.list_files("out"), ["a.nii.gz"]);
        assert!(directory.run(1, "status out").stdout.contains("1 done, 0 failed, 1 not started"));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn failed_write_does_not_stop_other_cases() {
    // Limit the file size to 32 KiB, which makes a write fail like on a full disk.
    let directory = TestDirectory::with_shell_setup("trap '' XFSZ; ulimit -f 64");
    let large = Volume { values: ndarray::Array3::zeros((50, 50, 50)), ..Volume::marker() };
    for (name, scan) in [("a", Volume::marker()), ("b", large), ("c", Volume::marker())] {
        directory.write(&format!("in/{name}.nii"), scan.to_nifti());
    }
    let command_line = "predict in -o out -m data:probes/above-100-3d.onnx --window 50";
    directory
        .run(1, command_line)
        .assert_stderr_contains(&["out/b.nii: File too large", "2 cases done, 1 failed"]);
    assert_eq!(directory.list_files("out"), ["a.nii", "c.nii"]);
}

#[test]
fn version_1_record_loads_and_a_newer_version_is_rejected() {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree("records/version-1", "out");
    let stdout = directory.run(1, "status out").stdout;
    assert!(
        stdout.contains("failed       01.nii: ")
            && stdout.contains("1 done, 1 failed, 1 not started"),
        "{stdout}"
    );
    let record = fs::read_dir(fixture_path("records/version-1"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .min()
        .unwrap();
    directory.replace_text(&format!("out/{}", record.display()), "\"version\":1", "\"version\":3");
    directory
        .run(2, "status out")
        .assert_stderr_contains(&["format version 3, but this release reads versions up to 2"]);
}
