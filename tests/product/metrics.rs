//! Compares the `score` command and the library's `Scores` with analytically known values.

use ndarray::{Array3, s};
use slabwise::{Class, Classes, LabelMap, Metric, Scores, Scoring};

use crate::{
    nifti_fixture::{NiftiFile, Volume, XYZT_UNITS},
    support::TestDirectory,
};

/// Returns empty scores with all metrics enabled, after `configure` has adjusted the options.
fn create_scores(classes: Classes, configure: impl FnOnce(&mut Scoring)) -> Scores {
    let mut scoring = Scoring::default();
    scoring.metrics = Some(Metric::list("all").unwrap());
    configure(&mut scoring);
    Scores::new(classes, &scoring).unwrap()
}

/// Returns a label file with a single row of 1 mm voxels.
fn create_row_file(labels: &[i16]) -> NiftiFile {
    let values = Array3::from_shape_vec((1, 1, labels.len()), labels.to_vec()).unwrap();
    Volume { values, ..Volume::marker() }.to_nifti()
}

/// Returns a test directory with the prediction in `p.nii` and the ground truth in `t.nii`.
fn create_row_pair(predicted: &[i16], ground_truth: &[i16]) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write("p.nii", create_row_file(predicted));
    directory.write("t.nii", create_row_file(ground_truth));
    directory
}

/// Runs `score`, and returns the CSV's data rows without the case and convention columns.
fn compute_csv_rows(directory: &TestDirectory, arguments: &str) -> Vec<String> {
    directory.run(0, &format!("score {arguments} -o s.csv --overwrite"));
    let strip_outer_columns =
        |line: &str| line.split_once(',').unwrap().1.rsplit_once(',').unwrap().0.to_owned();
    directory.read_text("s.csv").lines().skip(1).map(strip_outer_columns).collect()
}

#[test]
fn distances_and_volumes_are_converted_from_the_length_unit_of_the_file() {
    for (unit, per_mm) in [(0, 1.0), (2, 1.0), (3, 1000.0)] {
        let directory = TestDirectory::new();
        for (name, slice) in [("p.nii", 3), ("t.nii", 4)] {
            let values =
                Array3::from_shape_fn((8, 4, 4), |index| i16::from(index == (slice, 1, 2)));
            let axis_vectors = [[0.0, 0.0, 5.0 * per_mm], [0.0, per_mm, 0.0], [per_mm, 0.0, 0.0]];
            let mut file = Volume { values, axis_vectors, ..Volume::marker() }.to_nifti();
            file.0[XYZT_UNITS] = if name == "t.nii" { unit } else { 0 };
            directory.write(name, file);
        }
        assert_eq!(
            compute_csv_rows(&directory, "p.nii t.nii --metrics hd,assd,volume"),
            ["1,class 1,5,5,0.005,0.005"]
        );
    }
}

#[test]
fn hd95_is_the_maximum_of_the_two_directed_percentiles() {
    let mut ground_truth = Array3::zeros((1, 64, 64));
    ground_truth.slice_mut(s![0, 10..30, 10..30]).fill(1);
    let mut predicted = ground_truth.clone();
    predicted.slice_mut(s![0, 18..21, 50..52]).fill(1);
    // A volume with one slice, along any axis, is scored like the 2D image.
    for (axes, spacing) in
        [([0, 1, 2], &[1.0; 2][..]), ([0, 1, 2], &[1.0; 3]), ([1, 2, 0], &[1.0; 3])]
    {
        let [predicted, ground_truth] = [&predicted, &ground_truth]
            .map(|labels| LabelMap::U8(labels.clone().permuted_axes(axes)));
        let mut scores = create_scores(Classes::default(), |_| {});
        scores.add("a", &predicted, &ground_truth, spacing).unwrap();
        assert_eq!(scores.mean(Metric::Hd95), Some(21.0));
    }
}

#[test]
fn missed_class_has_infinite_distance_and_counts_in_the_mean() {
    let directory = create_row_pair(&[1, 0, 4, 0], &[1, 3, 0, 0]);
    let arguments =
        "p.nii t.nii --classes none,perfect,absent,missed,spurious --metrics dice,hd,nsd";
    assert_eq!(
        compute_csv_rows(&directory, arguments),
        ["1,perfect,1,0,1", "2,absent,,,", "3,missed,0,inf,0", "4,spurious,0,inf,0"]
    );
    let table = directory.run(0, &format!("score {arguments} -o s.json")).stdout;
    assert!(table.contains("missed  spurious") && table.contains("diagonal"), "{table}");
    let mean = Scores::open(directory.path("s.json")).unwrap().mean(Metric::Hd).unwrap();
    assert!((mean - 2.0 * 18f64.sqrt() / 3.0).abs() < 1e-12, "{mean}");
}

#[test]
fn tolerances_are_assigned_by_position_name_or_label() {
    let directory = create_row_pair(&[1, 0, 0, 0, 2, 0, 0, 0], &[0, 0, 1, 0, 0, 0, 0, 2]);
    let arguments = "p.nii t.nii --classes air,liver,spleen --metrics nsd --nsd-tolerance";
    for (tolerance, expected) in
        [("2", "10"), ("3mm", "11"), ("1.9,3", "01"), ("1,Spleen=3", "01"), ("1=2,2=0", "10")]
    {
        let actual = compute_csv_rows(&directory, &format!("{arguments} {tolerance}"));
        assert_eq!(actual.iter().map(|row| &row[row.len() - 1..]).collect::<String>(), expected);
    }
    for (tolerance, expected_message) in [
        ("1,2,3", "3 tolerances"),
        ("lung=2", "lung"),
        ("liver=2", "class 2 has no"),
        ("-1", "0 or more"),
    ] {
        directory
            .run(2, &format!("score {arguments} {tolerance}"))
            .assert_stderr_contains(&[expected_message]);
    }
}

#[test]
fn label_255_in_only_one_file_must_be_mapped_or_ignored_without_a_model() {
    let directory = create_row_pair(&[1, 1, 0, 1], &[255, 0, 255, 1]);
    let output = directory
        .run(1, "score p.nii t.nii -o out")
        .assert_stderr_contains(&["--map 255=1", "--ignore 255"]);
    assert!(output.stdout.is_empty() && directory.list_files("out").is_empty());
    directory
        .run(1, "score p.nii t.nii --regions a=1+2")
        .assert_stderr_contains(&["t.nii", "--ignore 255"]);
    directory.run(1, "score t.nii p.nii").assert_stderr_contains(&["--map-predicted 255=1"]);
    directory
        .run(1, "score t.nii p.nii --classes 2")
        .assert_stderr_contains(&["t.nii", "--map-predicted 255=1"]);
    for (arguments, expected) in [
        ("p.nii t.nii --map 255=1", "1,class 1,0.6666666666666666,1"),
        ("t.nii p.nii --map-predicted 255=1", "1,class 1,0.6666666666666666,1"),
        ("p.nii t.nii --ignore 255", "1,class 1,0.6666666666666666,2"),
        ("p.nii t.nii --map 255=9 --ignore 9", "1,class 1,0.6666666666666666,2"),
        ("t.nii t.nii", "255,class 255,1,0"),
        ("t.nii t.nii --map 255=300 --map-predicted 255=300", "300,class 300,1,0"),
    ] {
        assert_eq!(
            compute_csv_rows(&directory, &format!("{arguments} --metrics dice,hd")).pop().unwrap(),
            expected
        );
    }
}

#[test]
fn ground_truth_without_a_prediction_appears_in_every_report() {
    let directory = TestDirectory::new();
    for name in [
        "p/A_0000.nii",
        "p/b.nii",
        "p/b_probabilities.nii",
        "t/a.NII.GZ",
        "t/b_0000.nii",
        "t/c.nii",
        "t/c_preview.png",
    ] {
        directory.write(name, create_row_file(&[0, 1]));
    }
    let output = directory.run(1, "score p t -o out").assert_stderr_contains(&[
        "c.nii: this ground truth file has no prediction",
        "2 cases done, 1 failed",
    ]);
    assert!(output.stdout.contains("exclude 1 case that could not be scored"));
    for report in ["out/scores.json", "out/report.html"] {
        assert!(
            directory.read_text(report).contains("c.nii: this ground truth file has no prediction")
        );
    }
    directory.run(0, "score t t");
    directory.run(2, "score p t --regions a=1,2").assert_stderr_contains(&["with +"]);
    directory
        .run(2, "score p t --nsd-tolerance 0,5")
        .assert_stderr_contains(&["requires declared classes"]);
}

#[test]
fn unreadable_image_does_not_affect_scores_and_inputs_are_not_replaced() {
    let directory = create_row_pair(&[1, 1], &[0, 1]);
    directory.write("scan.nii", "damaged");
    assert!(
        directory
            .run(1, "score p.nii t.nii --images scan.nii -o out")
            .assert_stderr_contains(&["scan.nii"])
            .stdout
            .contains("0.6667")
    );
    assert!(directory.read_text("out/report.html").contains("scan.nii: the file is truncated"));
    directory.copy_fixture("scores/plain-dataset.json", "dataset.json");
    directory
        .run(2, "score p.nii t.nii -m dataset.json -o dataset.json --overwrite")
        .assert_stderr_contains(&["is an input"]);
}

#[test]
fn scores_are_independent_of_axis_order_and_thread_count() {
    let directory = TestDirectory::new();
    directory.copy_fixture("scores/volumes/predicted/a.nii.gz", "p.nii.gz");
    let ground_truth = Volume::from_fixture("scores/volumes/truth/a.nii.gz");
    let results: Vec<_> = [0, 7, 13, 22, 29, 47]
        .into_iter()
        .zip(1..)
        .map(|(axis_order, threads)| {
            directory.write("t.nii", ground_truth.with_axis_order(axis_order).to_nifti());
            compute_csv_rows(
                &directory,
                &format!("p.nii.gz t.nii --metrics all --convention deepmind --threads {threads}"),
            )
        })
        .collect();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn region_scores_equal_those_of_the_union_of_its_labels() {
    let mut random = fastrand::Rng::with_seed(4);
    for convention in [slabwise::Convention::Slabwise, slabwise::Convention::Deepmind] {
        let maps = [0; 2].map(|_| Array3::from_shape_simple_fn((5, 6, 40), || random.u8(..4)));
        let score_last_class = |maps: [Array3<u8>; 2], regions: Vec<Class>| {
            let mut scores = create_scores(Classes::default(), |scoring| {
                scoring.regions = regions;
                scoring.convention = convention;
            });
            let [predicted, ground_truth] = maps.map(LabelMap::U8);
            scores.add("a", &predicted, &ground_truth, &[2.0, 0.7, 1.0]).unwrap();
            scores
                .metrics()
                .iter()
                .map(|&metric| *scores.values(metric)[0].last().unwrap())
                .collect::<Vec<_>>()
        };
        let masks = maps.each_ref().map(|map| map.mapv(|label| u8::from(label >= 2)));
        assert_eq!(
            score_last_class(maps, vec![Class::new("all", [1, 2, 3]), Class::new("core", [2, 3])]),
            score_last_class(masks, vec![])
        );
    }
}

/// For 100 cases whose scores alternate between 0 and 1, the mean of a bootstrap sample is
/// binomial, with a 95% interval of 0.40 to 0.60.
#[test]
fn confidence_interval_is_the_bootstrap_interval_over_cases() {
    let directory = TestDirectory::new();
    let mut scores = create_scores(Classes::default(), |_| {});
    let create_label_map = |label| LabelMap::U8(Array3::from_elem((1, 1, 1), label));
    (0..100).for_each(|case| {
        scores.add("", &create_label_map(case % 2), &create_label_map(1), &[1.0; 3]).unwrap()
    });
    scores.write(directory.path("s.json")).unwrap();
    let json: serde_json::Value = serde_json::from_str(&directory.read_text("s.json")).unwrap();
    for (bound_index, expected) in [0.4, 0.6].into_iter().enumerate() {
        assert!(
            (json["summary"]["dice"]["interval"][bound_index].as_f64().unwrap() - expected).abs()
                < 0.011
        );
    }
}
