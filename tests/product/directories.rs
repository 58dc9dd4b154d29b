//! Tests input discovery, output paths, and the protection of existing files.

use crate::{
    nifti_fixture::{Volume, gzip},
    support::{ABOVE_100_2D, ABOVE_100_3D, TestDirectory},
};

/// Returns a test directory with the gzip-compressed marker volume at each of `names`.
pub fn create_scan_directory(names: &[&str]) -> TestDirectory {
    let directory = TestDirectory::new();
    names.iter().for_each(|name| directory.write(name, gzip(Volume::marker().to_nifti())));
    directory
}

#[test]
fn output_mirrors_the_input_tree_and_skips_non_image_files() {
    let directory =
        create_scan_directory(&["in/a/b.nii.gz", "in/my scan.v1.NII.GZ", "in/plain.nii"]);
    directory.copy_fixture("pictures/exif-6.jpg", "in/c.JPG");
    for ignored_file in [".DS_Store", "._scan.nii.gz", "dataset.json", "Thumbs.db", ".git/x.png"] {
        directory.write(&format!("in/{ignored_file}"), "clutter");
    }
    let output = directory.run(0, &format!("predict in -o out {ABOVE_100_2D}"));
    assert_eq!(
        output
            .assert_stderr_contains(&["4 cases done on cpu", "network", "ignoring 2 files"])
            .stdout,
        ""
    );
    assert_eq!(
        directory.list_files("out"),
        ["a/b.nii.gz", "c.png", "my scan.v1.nii.gz", "plain.nii"]
    );
}

#[test]
fn corrupt_case_does_not_stop_other_cases() {
    let directory = create_scan_directory(&["in/1.nii.gz", "in/3.nii.gz"]);
    directory.write("in/2.nii.gz", &directory.read("in/1.nii.gz")[..60]);
    let output = directory.run(1, &format!("predict in -o out {ABOVE_100_3D}"));
    output.assert_stderr_contains(&["2.nii.gz: the file is truncated", "2 cases done, 1 failed"]);
    assert_eq!(directory.list_files("out"), ["1.nii.gz", "3.nii.gz"]);
    assert_eq!(directory.read_labels("out/3.nii.gz"), Volume::marker_labels().to_labels());
}

#[test]
fn inputs_are_never_overwritten() {
    let directory = create_scan_directory(&["in/a.nii.gz", "truth/a.nii.gz"]);
    let mut command_lines = vec![
        "predict in/a.nii.gz -o in/a.nii.gz",
        "predict in/a.nii.gz -o in",
        "predict in/a.nii.gz -o new/../in/./a.nii.gz",
        "predict in -o in",
        "validate in --labels truth -o truth --save-labels",
        "validate in/a.nii.gz --labels truth/a.nii.gz -o truth --save-labels",
    ];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("in", directory.path("link")).unwrap();
        command_lines.push("predict in/a.nii.gz -o link");
    }
    for command_line in command_lines {
        directory
            .run(2, &format!("{command_line} --overwrite {ABOVE_100_3D}"))
            .assert_stderr_contains(&["is an input"]);
    }
    assert_eq!(directory.list_files(""), ["in/a.nii.gz", "truth/a.nii.gz"]);
    for name in directory.list_files("") {
        assert_eq!(directory.read(&name), gzip(Volume::marker().to_nifti()), "{name}");
    }
}

#[test]
fn existing_output_file_is_replaced_only_with_overwrite() {
    let directory = create_scan_directory(&["in/a.nii.gz", "in/b.nii.gz"]);
    directory.write("out/a.nii.gz", "a week of annotation");
    directory
        .run(1, &format!("predict in -o out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["a.nii.gz", "--overwrite"]);
    assert_eq!(directory.read_text("out/a.nii.gz"), "a week of annotation");
    assert_eq!(directory.read_labels("out/b.nii.gz").sum(), 24);
    directory.run(0, &format!("predict in -o out --overwrite {ABOVE_100_3D}"));
    assert_eq!(directory.read_labels("out/a.nii.gz").sum(), 24);
}

#[test]
fn output_directory_inside_an_input_directory_is_neither_searched_nor_overwritten() {
    let directory = create_scan_directory(&[
        "in/a.nii.gz",
        "in/out/b.nii.gz",
        "truth/a.nii.gz",
        "truth/second/a.nii.gz",
    ]);
    directory
        .run(0, &format!("predict in -o in/out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["skipping in/out/b.nii.gz, which is in the output directory"]);
    assert_eq!(directory.list_files("in"), ["a.nii.gz", "out/a.nii.gz", "out/b.nii.gz"]);
    directory
        .run(0, &format!("predict in -o in/out {ABOVE_100_3D}"))
        .assert_stderr_contains(&["1 case done already"]);
    directory.run(0, &format!("predict in -o other {ABOVE_100_3D}"));
    assert_eq!(directory.list_files("other"), ["a.nii.gz", "out/b.nii.gz"]);
    directory.write("in/b.nii.gz", directory.read("in/a.nii.gz"));
    for command_line in [
        "predict in -o in/out",
        "validate in/a.nii.gz --labels truth -o truth/second --save-labels",
    ] {
        directory
            .run(2, &format!("{command_line} --overwrite {ABOVE_100_3D}"))
            .assert_stderr_contains(&["is in an input directory"]);
    }
    assert_eq!(directory.read("truth/second/a.nii.gz"), directory.read("truth/a.nii.gz"));
}

#[test]
fn invalid_inputs_or_outputs_are_rejected_before_any_file_is_written() {
    let directory = create_scan_directory(&["a.nii.gz", "b.nii.gz"]);
    directory.copy_fixture("pictures/l.png", "twins/a.png");
    directory.copy_fixture("pictures/exif-1.jpg", "twins/a.jpg");
    directory.write("empty/notes.txt", "");
    let before = directory.list_files("");
    for (arguments, expected_message) in [
        ("twins -o out", "would both be written to"),
        ("empty -o out", "contains no NIfTI"),
        ("missing.nii -o out", "missing.nii"),
        ("empty/notes.txt -o out", "has no known image extension"),
        ("a.nii.gz b.nii.gz -o c.nii.gz", "pass a directory as --output"),
        ("a.nii.gz -o c.png", "use the extension .nii.gz"),
        ("a.nii.gz -o c.csv", "extension that slabwise cannot write"),
        ("a.nii.gz -o c.stl", "extension that slabwise cannot write"),
        ("a.nii.gz -o c.mgz", "extension that slabwise cannot write"),
        ("twins/a.jpg -o c.jpg", "use the extension .png"),
        ("a.nii.gz -o empty/notes.txt/out", "cannot be written to"),
    ] {
        directory
            .run(2, &format!("predict {arguments} {ABOVE_100_2D}"))
            .assert_stderr_contains(&[expected_message]);
    }
    assert_eq!(directory.list_files(""), before);
}

#[test]
fn inspect_describes_each_image_in_a_directory_and_continues_after_a_corrupt_file() {
    let directory = create_scan_directory(&["in/b.nii.gz"]);
    directory.copy_fixture("pictures/l.png", "in/c.png");
    directory.run(0, "inspect in");
    directory.write("in/a.nii", "");
    let stdout = directory
        .run(1, "inspect in")
        .assert_stderr_contains(&["a.nii: the file is truncated"])
        .stdout;
    for expected in ["b.nii.gz\ngrid       8×9×10 voxels", "c.png\ngrid       40×24 pixels"] {
        assert!(stdout.contains(expected), "{stdout}");
    }
}

#[test]
fn successful_quiet_run_prints_nothing() {
    let output = create_scan_directory(&["a.nii.gz"])
        .run(0, &format!("predict a.nii.gz -o out -q {ABOVE_100_3D}"));
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("", ""));
}

#[test]
fn progress_lines_have_timestamps_and_shell_completions_list_flags() {
    let directory = create_scan_directory(&["in/a.nii.gz", "in/b.nii.gz"]);
    directory
        .run(0, &format!("predict in -o out {ABOVE_100_3D}"))
        .assert_stderr_contains(&[" s] 1/2 a\n", " s] 2/2 b\n"]);
    for shell in ["bash", "zsh", "fish"] {
        assert!(directory.run(0, &format!("completions {shell}")).stdout.contains("max-memory"));
    }
}

#[test]
fn failing_case_does_not_affect_other_cases_in_its_batch() {
    let directory = create_scan_directory(&["in/1.nii.gz", "in/3.nii.gz"]);
    directory.write(
        "in/2.nii",
        Volume::marker().to_nifti().with_data(16, [f32::INFINITY; 720].into_iter()),
    );
    #[cfg(unix)]
    assert!(
        std::process::Command::new("mkfifo")
            .arg(directory.path("in/4.nii"))
            .status()
            .unwrap()
            .success()
    );
    let output = directory.run(1, "predict in -o out -m data:probes/above-100-3d.onnx --window 10");
    output.assert_stderr_contains(&["2.nii: the network output contains NaN", "2 cases done"]);
    assert_eq!(directory.list_files("out"), ["1.nii.gz", "3.nii.gz"]);
    assert_eq!(directory.read_labels("out/3.nii.gz"), Volume::marker_labels().to_labels());
}
