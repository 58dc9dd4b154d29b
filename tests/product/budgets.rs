//! Tests `--max-memory` and `--dry-run`, on Linux only, where the peak memory of a process is
//! known.
#![cfg(target_os = "linux")]

use ndarray::Array3;

use crate::{
    nifti_fixture::{DIM, Volume, gzip},
    resume::create_dataset,
    support::{ABOVE_100_3D, TestDirectory},
};

/// Parses the number of MiB that follows the first occurrence of `prefix` in `text`.
fn parse_mib_after(text: &str, prefix: &str) -> usize {
    text.split_once(prefix).unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

/// Returns the value in `column` for the first case of the table that `--dry-run` prints.
fn get_estimate_cell<'a>(table: &'a str, column: &str) -> &'a str {
    let mut rows = table.lines().map(str::split_whitespace);
    let index = rows.next().unwrap().position(|heading| heading == column).expect(table);
    rows.next().unwrap().nth(index).expect(table)
}

#[test]
fn components_and_surfaces_of_noise_stay_within_the_budget_or_report_required_memory() {
    let directory = TestDirectory::with_shell_setup("true");
    let mut random = fastrand::Rng::with_seed(0);
    let values =
        Array3::from_shape_simple_fn((160, 160, 160), || 200 * i16::from(random.u8(..4) == 0));
    directory.write(
        "truth.nii",
        Volume { values: values.t().to_owned() / 200, ..Volume::marker() }.to_nifti(),
    );
    directory.write("a.nii", Volume { values, ..Volume::marker() }.to_nifti());
    let model = "-m data:probes/above-100-3d.onnx --window 32 --overlap 0";
    directory.run(0, &format!("predict a.nii -o labels.nii {model}"));
    for command_line in [
        format!("predict a.nii -o b.nii --overwrite --largest each {model}"),
        format!("validate a.nii --labels truth.nii --metrics all --convention deepmind {model}"),
        "score labels.nii truth.nii --metrics all".into(),
    ] {
        let min_budget = parse_mib_after(
            &directory.run(1, &format!("{command_line} --max-memory 1M")).stderr,
            "needs ",
        );
        let mut has_succeeded = false;
        for budget in (0..6).map(|step| min_budget + (8 << step) * step) {
            let output = directory
                .create_command(&format!("{command_line} --max-memory {budget}M"))
                .output()
                .unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert!(
                parse_mib_after(&stderr, "peak memory ") <= budget,
                "{command_line} {budget}: {stderr}"
            );
            has_succeeded = output.status.success();
            if has_succeeded {
                break;
            }
            assert!(stderr.contains("needs ") && stderr.contains("--max-memory"), "{stderr}");
        }
        assert!(has_succeeded, "{command_line}");
    }
}

#[test]
fn peak_memory_is_within_the_estimate_and_the_budget_does_not_change_the_output() {
    let directory = TestDirectory::with_shell_setup("true");
    let gradient = |x, y| image::Luma([(x / 9 + 3 * y) as u8]);
    image::ImageBuffer::from_fn(12_000, 600, gradient).save(directory.path("a.png")).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let values = Array3::from_shape_simple_fn((70, 300, 280), || random.i16(-200..300));
    directory.write("a.nii", Volume { values, ..Volume::marker() }.to_nifti());
    for (arguments, output) in [
        ("a.png -m data:probes/above-100-2d.onnx --window 512", "b.png"),
        ("a.nii -m data:parity/volume.onnx --window 32 --std 150 --spacing 0.9", "b.nii.gz"),
    ] {
        let format_command =
            |flags: &str| format!("predict {arguments} -o {output} --overwrite {flags}");
        let min_budget =
            parse_mib_after(&directory.run(1, &format_command("--max-memory 1M")).stderr, "needs ");
        let unlimited_peak =
            parse_mib_after(&directory.run(0, &format_command("")).stderr, "peak memory ");
        let expected = directory.read(output);
        for budget in [min_budget, (min_budget + unlimited_peak) / 2] {
            let flags = format!("--max-memory {budget}M");
            let estimate = directory.run(0, &format_command(&format!("{flags} --dry-run"))).stdout;
            let peak =
                parse_mib_after(&directory.run(0, &format_command(&flags)).stderr, "peak memory ");
            assert!(
                (peak..=budget).contains(&parse_mib_after(&estimate, "peak memory ")),
                "{peak} {budget}\n{estimate}"
            );
            assert!(directory.read(output) == expected, "{arguments} {flags}");
            if budget <= min_budget {
                // The minimum budget must split the image, or the test would not cover strips.
                for column in ["windows", "strips"] {
                    assert_ne!(get_estimate_cell(&estimate, column), "1", "{estimate}");
                }
            }
        }
    }
}

#[test]
fn case_that_exceeds_the_budget_is_reported_before_inference_starts() {
    let directory = create_dataset(9);
    // Only the header is read. The padding makes the file long enough for the declared size.
    let header = Volume::marker().to_nifti().with_field(DIM, &[3i16, 1000, 1000, 500]);
    directory.write("in/last.nii.gz", [gzip(header), vec![0; 1 << 20]].concat());
    let output = directory.run(1, &format!("predict in -o out --max-memory 500M {ABOVE_100_3D}"));
    let stderr = output
        .assert_stderr_contains(&[
            "last.nii.gz: the case needs ",
            "the budget is 500 MiB",
            "9 cases done, 1 failed",
        ])
        .stderr;
    assert!(
        stderr.find("last.nii.gz") < stderr.find(" s] ")
            && parse_mib_after(&stderr, "needs ") > 954,
        "{stderr}"
    );
}

#[test]
fn dry_run_writes_nothing_and_excludes_completed_cases() {
    let directory = create_dataset(3);
    let command_line = format!("validate in --labels truth -o out {ABOVE_100_3D}");
    let stdout = directory.run(0, &format!("{command_line} --dry-run")).stdout;
    // A window of 4 with a stride of 3 gives 3×3×3 windows.
    let cells = ["size", "windows", "strips"].map(|column| get_estimate_cell(&stdout, column));
    assert_eq!(cells, ["8×9×10", "27", "1"], "{stdout}");
    assert!(stdout.contains("3 cases to do, with 81 windows"), "{stdout}");
    assert!(!directory.path("out").exists());
    directory.run(0, &format!("{command_line} --shard 0/3"));
    assert!(
        directory.run(0, &format!("{command_line} --dry-run")).stdout.contains("2 cases to do")
    );
}
