//! Tests DICOM directories with the layouts and defects that scanners and archives produce.

use slabwise::Image;

use crate::{
    formats::{NETWORK_FLAGS, WORLD_SPACE_FLAGS, open_reference_scan, predict_fixture},
    nifti_fixture::gunzip,
    support::{TestDirectory, assert_labels_agree, fixture_path},
};

fn create_series_directory(fixture: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree(&format!("formats/{fixture}"), "in");
    directory
}

#[test]
fn series_directory_is_one_case_and_outputs_omit_the_patient_name() {
    let directory = create_series_directory("dicom/jitter");
    let labels = predict_fixture("scan.nii", WORLD_SPACE_FLAGS);
    let scan = open_reference_scan();
    directory.write("in/copy of 11", directory.read("in/11"));
    directory.write("in/notes.txt", "");
    directory.run(0, &format!("predict in -o a.nii.gz {NETWORK_FLAGS} {WORLD_SPACE_FLAGS}"));
    assert_labels_agree(
        &scan.read_labels(directory.path("a.nii.gz")).unwrap().to_u16(),
        &labels,
        "jitter",
    );
    directory.run(
        0,
        &format!(
            "validate in --labels a.nii.gz -o out --save-labels --preview {NETWORK_FLAGS} {WORLD_SPACE_FLAGS}"
        ),
    );
    assert_eq!(directory.read("out/in.nii.gz"), directory.read("a.nii.gz"));

    directory.run(0, "score a.nii.gz a.nii.gz --images in -o scores");
    directory.write("in/truth.nii.gz", directory.read("a.nii.gz"));
    directory.run(0, &format!("validate in --labels in/truth.nii.gz {NETWORK_FLAGS}"));

    let contains_patient_name = |bytes: &[u8]| bytes.windows(8).any(|window| window == b"Doe^Jane");
    assert!(
        contains_patient_name(&directory.read("in/11"))
            && !contains_patient_name(&gunzip(&directory.read("a.nii.gz")))
    );
    let outputs = directory.read_files("out");
    assert!(outputs.len() >= 4, "{:?}", outputs.keys());
    assert!(outputs.values().all(|bytes| !contains_patient_name(bytes)));
}

#[test]
fn slice_files_given_as_arguments_form_one_series() {
    let directory = create_series_directory("placed/series-implicit");
    let files: Vec<String> =
        directory.list_files("in").iter().map(|name| format!("in/{name}")).collect();
    assert_eq!(files.len(), 6);
    directory.run(0, &format!("predict {} -o out {NETWORK_FLAGS}", files.join(" ")));
    assert_eq!(directory.read_labels("out/in.nii.gz"), predict_fixture("scan.nii", ""));
    directory.run(0, &format!("predict in/11 -o out {NETWORK_FLAGS}"));
    assert_eq!(directory.read_labels("out/11.nii.gz").dim(), (1, 12, 18));
}

#[test]
fn gap_between_slices_is_reported() {
    let directory = create_series_directory("dicom/gap");
    directory
        .run(1, &format!("predict in -o out {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["gap of 4 mm between 32 and 16", "the median gap is 2 mm"]);
    assert_eq!(directory.list_files("out"), [""; 0]);
}

#[test]
fn gantry_tilt_is_preserved_in_world_coordinates() {
    let directory = create_series_directory("dicom/tilted");
    for (input, output) in [("in", "a.nii"), ("data:formats/tilted.nii", "b.nii")] {
        directory
            .run(0, &format!("predict {input} -o {output} {NETWORK_FLAGS} {WORLD_SPACE_FLAGS}"));
    }
    let actual = Image::open(fixture_path("formats/tilted.nii"))
        .unwrap()
        .read_labels(directory.path("a.nii"));
    assert_labels_agree(&actual.unwrap().to_u16(), &directory.read_labels("b.nii"), "tilted");
}

#[test]
fn each_series_is_a_case_and_skipped_scouts_are_reported() {
    let directory = create_series_directory("dicom/study");
    directory
        .run(0, &format!("predict in -o out {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["skipping in/111, which is a scout", "skipping in/dose"]);
    let [manifest, series_2, series_7] = &directory.list_files("out")[..] else {
        panic!("expected three outputs")
    };
    assert!(
        manifest == "manifest.csv"
            && series_2.starts_with("series_2_")
            && series_7.starts_with("series_7_")
    );
    assert_eq!(
        [series_2, series_7].map(|name| directory.read_labels(&format!("out/{name}")).dim().0),
        [3, 2]
    );
    directory
        .run(2, &format!("predict in -o a.nii {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["pass a directory as --output"]);
    assert!(
        Image::open(directory.path("in")).err().unwrap().to_string().contains("2 DICOM images")
    );
}

#[test]
fn truncated_slice_fails_the_case_at_any_length() {
    for series in ["explicit", "jpeg-2000"] {
        let directory = create_series_directory(&format!("placed/series-{series}"));
        let original = directory.read("in/11");
        for length in (140..original.len() - 8).step_by(61) {
            directory.write("in/11", &original[..length]);
            directory
                .run(1, &format!("predict in -o out --overwrite {NETWORK_FLAGS}"))
                .assert_stderr_contains(&["in/11: the file is "]);
        }
    }
}
