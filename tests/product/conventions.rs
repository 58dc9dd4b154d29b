//! Compares each scoring convention with its library's results from `tests/data/make_scores.py`.

use serde_json::Value;
use slabwise::{Metric, Scores};

use crate::support::{TestDirectory, fixture_path};

const VOLUME_ARGUMENTS: &str = "data:scores/volumes/predicted data:scores/volumes/truth";

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn read_json_fixture(name: &str) -> String {
    std::fs::read_to_string(fixture_path(&format!("scores/{name}.json"))).unwrap()
}

/// Compares recursively, with a relative tolerance of 1e-5 for numbers. An actual `null` matches an
/// expected `"NaN"`.
#[track_caller]
fn assert_json_close(actual: &Value, expected: &Value, context: &str) {
    match (actual, expected) {
        (Value::Array(actual), Value::Array(expected)) => {
            assert_eq!(actual.len(), expected.len(), "{context}");
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_json_close(actual, expected, &format!("{context}[{index}]"));
            }
        }
        (Value::Object(actual), Value::Object(expected)) => {
            assert!(actual.keys().eq(expected.keys()), "{context}: {actual:?}");
            for (key, value) in actual {
                assert_json_close(value, &expected[key], &format!("{context}.{key}"));
            }
        }
        (Value::Number(actual), Value::Number(expected)) => {
            let [actual, expected] = [actual, expected].map(|number| number.as_f64().unwrap());
            assert!(
                (actual - expected).abs() <= 1e-5 * expected.abs(),
                "{context}: {actual}, not {expected}"
            );
        }
        (Value::Null, expected) => assert_eq!(expected, "NaN", "{context}"),
        _ => assert_eq!(actual, expected, "{context}"),
    }
}

/// Checks each case's scores, each class's mean and the overall mean against the fixture for
/// `dataset` and `convention`. Returns the printed table.
fn assert_matches_library(dataset: &str, convention: &str, arguments: &str) -> String {
    let directory = TestDirectory::new();
    let table =
        directory.run(0, &format!("score {arguments} --convention {convention} -o out")).stdout;
    let scores = parse_json(&directory.read_text("out/scores.json"));
    let expected = parse_json(&read_json_fixture(&format!("{dataset}-{convention}")));
    let expected_metrics = expected.as_object().unwrap();
    assert!(!expected_metrics.is_empty(), "{dataset}, {convention}");
    for (metric, expected) in expected_metrics {
        let context = format!("{dataset}, {convention}, {metric}");
        if metric == "pooled" {
            assert!(!expected.as_object().unwrap().is_empty(), "{context}");
            for (name, expected) in expected.as_object().unwrap() {
                assert_json_close(&scores["pooled"][name], expected, &context);
            }
            continue;
        }
        let labels = expected["labels"].as_array().unwrap();
        let classes = scores["classes"].as_array().unwrap();
        assert!(!labels.is_empty(), "{context}");
        let find_class_index =
            |label: &Value| classes.iter().position(|class| class["labels"][0] == *label).unwrap();
        let select_per_class = |list: &Value, key: &str| -> Value {
            labels.iter().map(|label| list[find_class_index(label)][key].clone()).collect()
        };
        let summary = &scores["summary"][metric];
        let cases = scores["cases"].as_array().unwrap();
        let actual = serde_json::json!({
            "labels": labels,
            "values": cases.iter().map(|case| select_per_class(&case["classes"], metric)).collect::<Value>(),
            "classes": select_per_class(&summary["classes"], "mean"),
            "mean": summary["mean"],
        });
        assert_json_close(&actual, expected, &context);
    }
    assert!(table.starts_with(&format!("convention {convention}")), "{table}");
    assert!(directory.read_text("out/scores.csv").ends_with(&format!(",{convention}\n")));
    assert!(directory.read_text("out/report.html").contains(&format!("convention {convention}")));
    assert_eq!(scores["convention"], convention);
    assert_eq!(directory.run(0, "inspect out/scores.json").stdout, table);
    table
}

#[test]
fn monai_and_deepmind_conventions_match_on_volumes_and_2d_images() {
    let images_2d = "data:scores/pictures/predicted data:scores/pictures/truth --classes 5";
    for convention in ["monai", "deepmind"] {
        for (dataset, files) in
            [("volumes", &*format!("{VOLUME_ARGUMENTS} --classes 14")), ("pictures", images_2d)]
        {
            assert_matches_library(
                dataset,
                convention,
                &format!("{files} --metrics all --nsd-tolerance 3"),
            );
        }
    }
}

#[test]
#[ignore = "needs the external test data: see docs/contributing.md"]
fn monai_and_deepmind_conventions_match_on_external_data() {
    for convention in ["monai", "deepmind"] {
        let files = "external:data/ct/pair_a.nii.gz external:data/ct/pair_b.nii.gz";
        assert_matches_library(
            "pair",
            convention,
            &format!("{files} --metrics all --nsd-tolerance 3"),
        );
    }
}

#[test]
fn flare_convention_uses_its_organ_names_and_tolerances() {
    assert!(
        assert_matches_library("volumes", "flare", VOLUME_ARGUMENTS).contains("inferior vena cava")
    );
}

#[test]
fn mmseg_and_paddle_conventions_match_on_grayscale_and_color_masks() {
    for convention in ["mmseg", "paddle"] {
        for ground_truth in
            ["void --classes 5", "coloured --colours data:scores/pictures/colours.csv"]
        {
            let files =
                format!("data:scores/pictures/predicted data:scores/pictures/{ground_truth}");
            assert!(assert_matches_library("pictures", convention, &files).contains("mIoU"));
        }
    }
}

#[test]
fn nnunet_summary_matches_with_an_ignore_label_and_with_regions() {
    for variant in ["plain", "regions"] {
        let directory = TestDirectory::new();
        directory.copy_fixture_tree("scores/volumes", "volumes");
        let model = format!("-m data:scores/{variant}-dataset.json --convention nnunet");
        directory.run(0, &format!("score volumes/predicted volumes/truth {model} -o out"));
        let [actual, expected] = [
            directory.read_text("out/summary.json"),
            read_json_fixture(&format!("{variant}-summary")),
        ]
        .map(|text| parse_json(&text.replace("NaN", "\"NaN\"").replace("\\\\", "/")));
        assert_json_close(&actual, &expected, variant);
        let mean = Scores::open(directory.path("out/scores.json")).unwrap().mean(Metric::Dice);
        assert_json_close(&mean.into(), &expected["foreground_mean"]["Dice"], variant);
    }
}

/// Never regenerate `version-1.json`: it represents the files that users already have.
#[test]
fn version_1_scores_round_trip_and_newer_or_truncated_files_are_rejected() {
    let directory = TestDirectory::new();
    Scores::open(fixture_path("scores/version-1.json"))
        .unwrap()
        .write(directory.path("again.json"))
        .unwrap();
    assert_eq!(
        parse_json(&directory.read_text("again.json")),
        parse_json(&read_json_fixture("version-1"))
    );

    directory.replace_text("again.json", "\"version\": 1", "\"version\": 999");
    directory
        .run(2, "inspect again.json")
        .assert_stderr_contains(&["again.json", "later slabwise"]);
    directory.write("cut.json", &read_json_fixture("version-1")[..900]);
    directory
        .run(2, "inspect cut.json")
        .assert_stderr_contains(&["cut.json", "not a complete slabwise scores.json"]);
}
