//! Tests the scores and output files of `validate`, and the pairing of images with ground truth.

use crate::{
    nifti_fixture::Volume,
    support::{ABOVE_100_2D, ABOVE_100_3D, TestDirectory, fixture_path},
};

const CSV_HEADER: &str = "case,label,name,dice,iou,convention\n";

#[test]
fn dice_and_iou_match_monai() {
    let directory = TestDirectory::new();
    directory.run(
        0,
        "validate data:parity/scan.nii.gz --labels data:parity/mirrored.nii.gz -o out \
         -m data:parity/volume.onnx --clip -175,250 --mean 20 --std 150 --window 16,12,16",
    );
    assert_eq!(directory.list_files("out"), ["report.html", "scores.csv", "scores.json"]);
    let csv = directory.read_text("out/scores.csv");
    let expected = std::fs::read_to_string(fixture_path("parity/scores.txt")).unwrap();
    assert_eq!(expected.split_whitespace().count(), 6);
    let actual: Vec<&str> =
        csv.lines().skip(1).flat_map(|row| row.split(',').skip(3).take(2)).collect();
    assert_eq!(actual.len(), 6);
    for (actual, expected) in actual.into_iter().zip(expected.split_whitespace()) {
        let [actual, expected] = [actual, expected].map(|number| number.parse::<f64>().unwrap());
        assert!((actual - expected).abs() < 1e-6, "{actual}, not {expected}");
    }
}

#[test]
fn table_averages_over_the_cases_in_which_a_score_is_defined() {
    let directory = TestDirectory::new();
    let (marker, labels) = (Volume::marker(), Volume::marker_labels());
    let empty = Volume { values: marker.values.mapv(|_| 0), ..Volume::marker() };
    let mut half = labels.clone();
    half.values.slice_mut(ndarray::s![.., .., 0]).fill(0);
    for (name, image, ground_truth) in [
        ("absent", &empty, &empty),
        ("half", &marker, &half),
        ("missed", &empty, &labels),
        ("perfect", &marker, &labels),
    ] {
        directory.write(&format!("in/{name}.nii"), image.to_nifti());
        directory.write(&format!("truth/{name}.nii"), ground_truth.to_nifti());
    }
    let command_line = format!("validate in --labels truth -o out --save-labels {ABOVE_100_3D}");
    let table = directory.run(0, &command_line).stdout;
    let rows = "absent,1,class 1,,\nhalf,1,class 1,0.6666666666666666,0.5\n\
                missed,1,class 1,0,0\nperfect,1,class 1,1,1\n";
    assert_eq!(
        directory.read_text("out/scores.csv"),
        CSV_HEADER.to_owned() + &rows.replace('\n', ",slabwise\n")
    );
    assert!(table.contains("1  class 1      3       1         0  0.5556  0.5000"), "{table}");
    assert_eq!(directory.read_labels("out/half.nii"), labels.to_labels());
    directory.write("mine/scores.csv", "mine");
    directory
        .run(2, &command_line.replace("-o out", "-o mine"))
        .assert_stderr_contains(&["scores.csv", "--overwrite"]);
}

#[test]
fn ground_truth_may_have_any_axis_order_but_not_a_different_grid() {
    let directory = TestDirectory::new();
    for axis_order in 0..48 {
        directory.write(
            &format!("in/{axis_order}.nii"),
            Volume::marker().with_axis_order(axis_order * 5 % 48).to_nifti(),
        );
        directory.write(
            &format!("truth/{axis_order}.nii"),
            Volume::marker_labels().with_axis_order(axis_order).to_nifti(),
        );
    }
    let table = directory.run(0, &format!("validate in --labels truth {ABOVE_100_3D}")).stdout;
    assert!(table.ends_with("48  1.0000  1.0000\n"), "{table}");

    directory.write(
        "moved.nii",
        Volume { origin: [0.0, 3.0, 0.0], ..Volume::marker_labels() }.to_nifti(),
    );
    let output = directory.run(1, &format!("validate in/0.nii --labels moved.nii {ABOVE_100_3D}"));
    output.assert_stderr_contains(&["moved.nii", "origin (0, 3, 0)", "origin (0, 0, 0)"]);
}

#[test]
fn files_pair_across_extensions_and_unpaired_files_are_reported() {
    let directory = TestDirectory::new();
    for name in ["a_0000.nii", "B.nii.gz", "=1+1.nii", "no-truth.nii"] {
        directory.write(&format!("in/{name}"), Volume::marker().to_nifti());
    }
    for name in ["a.nii.gz", "b.nii", "=1+1.nii", "no-image.nii"] {
        directory.write(&format!("truth/{name}"), Volume::marker_labels().to_nifti());
    }
    let output = directory.run(1, &format!("validate in --labels truth -o out {ABOVE_100_3D}"));
    output.assert_stderr_contains(&[
        "no-truth.nii: the case has no ground truth file",
        "no-image.nii: this ground truth file has no image",
    ]);
    let rows =
        ["'=1+1", "B", "a_0000"].map(|case| format!("{case},1,class 1,1,1,slabwise\n")).concat();
    assert_eq!(directory.read_text("out/scores.csv"), [CSV_HEADER, &rows].concat());
}

#[test]
fn ground_truth_file_cannot_pair_with_two_images() {
    let directory = TestDirectory::new();
    ["in/a.nii", "in/a_0000.nii"]
        .iter()
        .for_each(|name| directory.write(name, Volume::marker().to_nifti()));
    directory.write("truth/a.nii", Volume::marker_labels().to_nifti());
    let command_line = format!("validate in --labels truth {ABOVE_100_3D}");
    directory
        .run(1, &command_line)
        .assert_stderr_contains(&["a_0000.nii", "also matches another case"]);
    directory
        .run(2, &format!("{command_line} -o scores.csv"))
        .assert_stderr_contains(&["pass a directory as --output"]);
}

#[test]
fn masks_are_read_as_label_values_and_255_must_be_mapped_or_ignored() {
    let directory = TestDirectory::new();
    let run_validate = |expected_status, ground_truth: &str| {
        directory.run(
            expected_status,
            &format!(
                "validate data:pictures/l.png --labels data:masks/{ground_truth} {ABOVE_100_2D}"
            ),
        )
    };
    for ground_truth in ["red.png", "blue.png", "exif-6.png", "0-and-255.png --map 255=1"] {
        assert!(
            run_validate(0, ground_truth).stdout.contains("1.0000  1.0000\npooled"),
            "{ground_truth}"
        );
    }
    assert!(
        run_validate(0, "0-and-255.png --ignore 255")
            .stdout
            .contains("Only the background is left")
    );
    run_validate(1, "alpha.png").assert_stderr_contains(&["alpha.png", "transparent"]);
    run_validate(1, "0-and-255.png").assert_stderr_contains(&[
        "0-and-255.png",
        "--map 255=1",
        "--ignore 255",
    ]);
}
