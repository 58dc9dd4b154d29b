//! Tests that runs lose no output, keep no stale output, and store no images or absolute paths in
//! the run record.

use std::{fs, process::Stdio};

use ndarray::Array3;
use serde_json::Value;

use crate::{
    nifti_fixture::{Volume, gzip},
    resume::create_dataset,
    support::{ABOVE_100_3D, TestDirectory},
};

/// Returns the concatenated text of all record files in `output_directory`.
fn read_record(directory: &TestDirectory, output_directory: &str) -> String {
    let paths =
        fs::read_dir(directory.path(output_directory)).unwrap().map(|entry| entry.unwrap().path());
    let records =
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    records.map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn changed_model_or_recipe_is_rejected_before_inference_and_reports_identify_both() {
    let directory = create_dataset(2);
    directory.copy_fixture("parity/volume.onnx", "other.onnx");
    for command in ["predict in -o labels", "validate in --labels truth -o scores"] {
        directory.run(0, &format!("{command} {ABOVE_100_3D}"));
        let before = directory.read_files(".");
        directory
            .run(2, &format!("{command} {ABOVE_100_3D} --mean 60"))
            .assert_stderr_contains(&["another recipe", "--overwrite"]);
        directory
            .run(2, &format!("{command} -m other.onnx --window 4"))
            .assert_stderr_contains(&["another model"]);
        assert!(directory.read_files(".") == before);
        directory.run(0, &format!("{command} {ABOVE_100_3D} --mean 60 --overwrite"));
    }
    let scores: Value = serde_json::from_slice(&directory.read("scores/scores.json")).unwrap();
    assert_eq!(scores["model"]["name"], "above-100-3d.onnx");
    assert!(scores["model"]["recipe"].as_str().unwrap().contains("mean 60"));
    assert!(directory.read_text("scores/report.html").contains("above-100-3d.onnx"));
}

#[test]
fn an_interrupted_overwrite_resumes_without_the_flag() {
    let directory = create_dataset(2);
    directory.run(0, &format!("predict in -o out {ABOVE_100_3D}"));
    let command_line = format!("predict in -o out {ABOVE_100_3D} --mean 60");
    directory.run(0, &format!("{command_line} --overwrite --shard 0/2"));
    directory
        .run(0, &command_line)
        .assert_stderr_contains(&["1 case done already", "1 case done on"]);
}

#[test]
fn overwriting_one_case_does_not_allow_replacing_the_others() {
    let directory = create_dataset(2);
    directory.run(0, &format!("predict in -o out {ABOVE_100_3D}"));
    directory.run(0, &format!("predict in/00.nii.gz -o out {ABOVE_100_3D} --mean 60 --overwrite"));
    directory
        .run(2, &format!("predict in -o out {ABOVE_100_3D} --mean 60"))
        .assert_stderr_contains(&["01.nii.gz: the file was written with another"]);
}

#[test]
fn corrupt_ground_truth_marks_the_reports_stale_but_not_the_labels() {
    let directory = create_dataset(1);
    let command_line = format!("validate in --labels truth -o out --save-labels {ABOVE_100_3D}");
    directory.run(0, &command_line);
    let before = directory.list_files("out");
    let ground_truth = directory.read("truth/00.nii");
    directory.write("truth/00.nii", "damaged");
    directory.run(1, &command_line);
    assert_eq!(
        directory.list_files("out"),
        ["00.nii.gz", "report.html.stale", "scores.csv.stale", "scores.json.stale"]
    );
    directory.write("truth/00.nii", ground_truth);
    directory.run(0, &command_line);
    assert_eq!(directory.list_files("out"), before);
    fs::remove_file(directory.path("truth/00.nii")).unwrap();
    assert!(directory.run(1, "status out").stdout.contains("outdated     00.nii.gz"));
}

#[test]
fn the_record_has_no_image_and_no_absolute_path() {
    let directory = create_dataset(3);
    directory.write("in/01.nii.gz", "damaged");
    let [input_path, ground_truth_path, output_path] =
        ["in", "truth", "out"].map(|name| directory.path(name).display().to_string());
    directory.run(
        1,
        &format!("validate {input_path} --labels {ground_truth_path} -o {output_path} --save-labels {ABOVE_100_3D}"),
    );
    assert!(directory.read_text("out/report.html").contains("data:image/jpeg"));
    let record = read_record(&directory, "out");
    let directory_name = directory.path("").file_name().unwrap().to_string_lossy().into_owned();
    assert!(
        record.contains("in/01.nii.gz: ")
            && !record.contains(&directory_name)
            && !record.contains("data:image"),
        "{record}"
    );
}

/// The fixture is the result of `validate in --labels truth -o out --save-labels` at commit
/// e714239, run in /study. Its ground truth and reports were removed.
#[test]
fn version_1_record_is_migrated_and_its_cases_are_recomputed() {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree("records/version-1-with-images", ".");
    assert!(
        read_record(&directory, "out").contains("data:image")
            && read_record(&directory, "out").contains("/study/in")
    );
    let command_line = format!("predict in -o out {ABOVE_100_3D}");
    directory.run(0, &command_line).assert_stderr_contains(&["1 case done on"]);
    let record = read_record(&directory, "out");
    assert!(!record.contains("data:image") && !record.contains("/study"), "{record}");
    assert_eq!(record.matches(r#""format":"slabwise-record","version":2"#).count(), 2);
    assert_eq!(record.matches(r#""format":"slabwise-scores""#).count(), 1);
    directory.run(0, &command_line).assert_stderr_contains(&["1 case done already"]);
}

/// Changing these values makes every user's completed cases run again, and requires a new
/// fingerprint version.
#[test]
fn fingerprints_are_the_hashes_of_their_explicit_serializations() {
    let directory = create_dataset(1);
    directory.run(0, &format!("validate in --labels truth -o out {ABOVE_100_3D} --clip 0,300"));
    let header: Value =
        serde_json::from_str(read_record(&directory, "out").lines().next().unwrap()).unwrap();
    let hash = |text: &str| format!("{:032x}", twox_hash::XxHash3_128::oneshot(text.as_bytes()));
    let recipe = concat!(
        r#"{"reader":"native","transpose":[0,1,2],"columns_first":false,"orientation":null,"#,
        r#""assume_orientation":null,"assume_spacing":null,"spacing_unit":null,"#,
        r#""steps":["orient",{"intensity":{"clip":[0.0,300.0]},"channels":[0,1]}],"#,
        r#""tiling":{"window":[4,4,4],"overlap":0.25,"stride":null,"blend":"gaussian","#,
        r#""preset":"monai","padding":"zero","mirror":[false,false,false]},"resample":"logits","#,
        r#""decision":{"threshold":0.0},"activation":"sigmoid","label_lookup":null,"#,
        r#""paint_order":null,"largest":[],"classes":["background","class 1"]}"#
    );
    let scoring = concat!(
        r#"{"scorer":{"convention":"slabwise","metrics":["dice","iou"],"#,
        r#""tolerances":{"own":{},"others":null},"labels":[["background",[0]],["class 1",[1]]],"#,
        r#""regions":[],"ignore":[],"map":{},"map_predicted":{}},"colours":null}"#
    );
    // The model hash equals the one that version 1 recorded for the same file.
    let expected = serde_json::json!({
        "version": 2, "model": "a97686205ab01873d25e8f52cbd3927c", "recipe": hash(recipe), "scoring": hash(scoring),
    });
    assert_eq!(header["run"]["setup"], expected);
}

#[test]
fn identical_runs_into_one_directory_write_every_output() {
    let directory = create_dataset(48);
    let command_line = format!("predict in -o out --threads 1 -q {ABOVE_100_3D}");
    directory.run(0, &command_line.replace("out", "expected"));
    for _ in 0..3 {
        let children = [0; 3].map(|_| {
            directory.create_command(&command_line).stderr(Stdio::piped()).spawn().unwrap()
        });
        for output in children.map(|child| child.wait_with_output().unwrap()) {
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        assert!(
            directory.read_files("out") == directory.read_files("expected"),
            "{:?}",
            directory.list_files("out")
        );
        fs::remove_dir_all(directory.path("out")).unwrap();
    }
}

#[test]
fn adding_an_input_between_two_shards_moves_no_case() {
    let directory = create_dataset(10);
    let run_shard = |index: usize| {
        directory.run(0, &format!("predict in -o out --shard {index}/2 {ABOVE_100_3D}"))
    };
    run_shard(0);
    directory.write("in/0.nii.gz", directory.read("in/00.nii.gz"));
    let stderr = run_shard(1).stderr;
    let outputs = directory.list_files("out");
    assert!((0..10).all(|index| outputs.contains(&format!("{index:02}.nii.gz"))), "{outputs:?}");
    assert!(outputs.len() == 11 || stderr.contains("in/0.nii.gz was added"), "{stderr}");
    run_shard(0);
    assert_eq!(directory.list_files("out").len(), 11);
}

#[test]
fn case_with_a_preview_suffix_in_its_name_is_scored() {
    let directory = TestDirectory::new();
    for name in ["x", "x_preview", "x_probabilities"] {
        directory.write(&format!("in/{name}.nii"), Volume::marker().to_nifti());
        directory.write(&format!("truth/{name}.nii"), Volume::marker_labels().to_nifti());
    }
    directory.run(0, &format!("predict in -o out --masks {ABOVE_100_3D}"));
    directory.run(0, "score out truth").assert_stderr_contains(&["3 cases done"]);
}

#[test]
fn status_lists_changed_and_added_inputs() {
    let directory = create_dataset(2);
    directory.run(0, &format!("validate in --labels truth -o out {ABOVE_100_3D}"));
    directory.run(0, "status out");
    directory.write("in/00.nii.gz", gzip(Volume::marker().to_nifti()));
    directory.write("truth/01.nii", directory.read("truth/00.nii"));
    directory.write("in/new.nii", Volume::marker().to_nifti());
    directory.write("truth/new.nii", Volume::marker_labels().to_nifti());
    let stdout = directory.run(1, "status out").stdout;
    for expected in
        ["outdated     00.nii.gz", "outdated     01.nii.gz", "not started  new.nii", "0 done"]
    {
        assert!(stdout.contains(expected), "{stdout}");
    }
}

#[test]
fn previous_output_of_a_failing_case_is_marked_stale_until_the_case_succeeds() {
    let directory = create_dataset(2);
    let command_line = format!("predict in -o out {ABOVE_100_3D}");
    directory.run(0, &command_line);
    directory.run(1, &format!("{command_line} --overwrite --max-memory 1M"));
    assert_eq!(directory.list_files("out"), ["00.nii.gz", "01.nii.gz"]);
    directory.write("in/00.nii.gz", "damaged");
    directory.run(1, &command_line).assert_stderr_contains(&["out/00.nii.gz is out of date"]);
    assert_eq!(directory.list_files("out"), ["00.nii.gz.stale", "01.nii.gz"]);
    directory.write("in/00.nii.gz", gzip(Volume::marker().to_nifti()));
    directory.run(0, &command_line);
    assert_eq!(directory.list_files("out"), ["00.nii.gz", "01.nii.gz"]);
}

#[test]
fn an_input_that_is_rewritten_while_it_is_read_fails() {
    for output in ["out", "a.nii"] {
        let directory = TestDirectory::new();
        let scan = Volume { values: Array3::zeros((60, 60, 60)), ..Volume::marker() };
        directory.write("in/a.nii", scan.to_nifti());
        let command_line = format!("predict in/a.nii -o {output} {ABOVE_100_3D} --stride 2");
        let mut child =
            directory.create_command(&command_line).stderr(Stdio::piped()).spawn().unwrap();
        let mut file = fs::File::options().write(true).open(directory.path("in/a.nii")).unwrap();
        // Each write changes the last voxel to a new value.
        for value in (0..=u16::MAX).take_while(|_| child.try_wait().unwrap().is_none()) {
            std::io::Seek::seek(&mut file, std::io::SeekFrom::End(-2)).unwrap();
            std::io::Write::write_all(&mut file, &value.to_le_bytes()).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(stderr.contains("in/a.nii: the file changed while it was being read"), "{stderr}");
        assert_eq!(directory.list_files(""), ["in/a.nii"]);
    }
}

#[cfg(target_os = "linux")]
mod permissions {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    /// Makes `name` unreadable, runs `command_line`, and returns its exit status and stderr. Under
    /// root, `setpriv` drops the capabilities that override file permissions.
    fn run_without_access(
        directory: &TestDirectory,
        name: &str,
        command_line: &str,
    ) -> (Option<i32>, String) {
        let set_mode = |mode| {
            fs::set_permissions(directory.path(name), fs::Permissions::from_mode(mode)).unwrap()
        };
        let is_root = directory.path(name).metadata().unwrap().uid() == 0;
        let mut command = directory.create_command(command_line);
        if is_root {
            let mut wrapper = std::process::Command::new("setpriv");
            wrapper.args(["--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]);
            wrapper.arg(command.get_program()).args(command.get_args());
            wrapper.current_dir(directory.path("")).envs(directory.environment.iter().cloned());
            command = wrapper;
        }
        set_mode(0o300);
        let output = command.output().unwrap();
        set_mode(0o700);
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    #[test]
    fn unreadable_subdirectory_is_reported_and_other_cases_run() {
        let directory = create_dataset(2);
        directory.write("in/private/a.nii", Volume::marker().to_nifti());
        let (status, stderr) = run_without_access(
            &directory,
            "in/private",
            &format!("predict in -o out {ABOVE_100_3D}"),
        );
        assert!(
            status == Some(1) && stderr.contains("in/private: the directory cannot be searched"),
            "{stderr}"
        );
        assert_eq!(directory.list_files("out"), ["00.nii.gz", "01.nii.gz"]);
    }

    #[test]
    fn unreadable_record_is_reported_and_the_run_continues() {
        let directory = create_dataset(2);
        let name = "out/.slabwise-record-1-1.jsonl";
        directory.write(name, "");
        let (status, stderr) =
            run_without_access(&directory, name, &format!("predict in -o out {ABOVE_100_3D}"));
        assert!(
            status == Some(0) && stderr.contains(".slabwise-record-1-1.jsonl cannot be read"),
            "{stderr}"
        );
    }

    #[test]
    fn a_failed_listing_of_the_records_is_an_error() {
        let directory = create_dataset(2);
        let command_line = format!("predict in -o out {ABOVE_100_3D}");
        directory.run(0, &command_line);
        let (status, stderr) = run_without_access(&directory, "out", &command_line);
        assert!(
            status == Some(2) && stderr.contains("out: the directory cannot be listed"),
            "{stderr}"
        );
    }
}

#[cfg(unix)]
#[test]
fn job_array_script_accepts_either_memory_variable() {
    use std::os::unix::fs::PermissionsExt;
    let directory = TestDirectory::new();
    directory.write("bin/slabwise", "#!/bin/sh\necho \"$@\"");
    fs::set_permissions(directory.path("bin/slabwise"), fs::Permissions::from_mode(0o755)).unwrap();
    for (name, value, expected) in [
        ("NODE", "900", " --max-memory 900M"),
        ("CPU", "500", " --max-memory 2000M"),
        ("NODE", "0", ""),
    ] {
        let output = std::process::Command::new("bash")
            .arg(crate::support::repository_path("examples/job_array.sbatch"))
            .arg("predict")
            .env("PATH", format!("{}:/usr/bin:/bin", directory.path("bin").display()))
            .envs([("SLURM_CPUS_PER_TASK", "4"), (&format!("SLURM_MEM_PER_{name}"), value)])
            .output();
        assert_eq!(
            String::from_utf8(output.unwrap().stdout).unwrap(),
            format!("predict --shard slurm --threads 4{expected}\n")
        );
    }
}
