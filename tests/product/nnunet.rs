//! Compares nnU-Net models with the labels that nnU-Net computes in `tests/data/make_nnunet.py`.

use ndarray::{Array3, Zip};
use slabwise::{Backend, Model, Settings};

use crate::support::{
    TestDirectory, external_data_path, fixture_path, foreground_agreement, list_fixtures,
    read_label_map,
};

/// The threshold is only 99% because nnU-Net accumulates in f16, where the blend weights in the
/// corners of an image keep about one digit. The images are small, and the random weights produce
/// many nearly tied logits.
const MIN_AGREEMENT: f64 = 0.99;

fn measure_nnunet_agreement(labels: &Array3<u16>, fixture: &str) -> f64 {
    foreground_agreement(labels, &read_label_map(&fixture_path(&format!("nnunet/{fixture}"))))
}

#[track_caller]
fn assert_matches_nnunet(directory: &TestDirectory, output: &str, fixture: &str) {
    let fraction = measure_nnunet_agreement(&directory.read_labels(output), fixture);
    assert!(fraction >= MIN_AGREEMENT, "{fixture}: {fraction}");
}

fn create_model_directory(variant: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree(&format!("nnunet/{variant}"), "model");
    directory
}

#[test]
fn every_variant_matches_nnunet_labels() {
    for name in list_fixtures("nnunet", 13) {
        let directory = create_model_directory(&name);
        let case = if name == "pictures" { "case.png" } else { "case.nii.gz" };
        let previous = if name == "cascade" { "--previous data:nnunet/plain/expected" } else { "" };
        directory.run(0, &format!("predict model/images -o out -m model {previous}"));
        assert_eq!(directory.list_files("out"), [case]);
        assert_matches_nnunet(
            &directory,
            &format!("out/{case}"),
            &format!("{name}/expected/{case}"),
        );
    }
}

#[test]
fn open_case_concatenates_channel_files_in_argument_order() {
    let mut model =
        Model::open(fixture_path("nnunet/residual"), &Settings::default(), &Backend::Cpu).unwrap();
    let [first, second] = [0, 1]
        .map(|channel| fixture_path(&format!("nnunet/residual/images/case_{channel:04}.nii.gz")));
    let mut measure_agreement = |files: &[&std::path::PathBuf]| {
        let image = model.open_case(files, None)?;
        let labels = model.segment(&image)?.to_u16();
        Ok::<_, slabwise::Error>(measure_nnunet_agreement(&labels, "residual/expected/case.nii.gz"))
    };
    let in_order = measure_agreement(&[&first, &second]).unwrap();
    assert!(in_order >= MIN_AGREEMENT, "{in_order}");
    let swapped = measure_agreement(&[&second, &first]).unwrap();
    assert!(swapped < 0.9, "{swapped}");
    assert!(measure_agreement(&[&first]).is_err(), "a channel is missing");
    assert!(
        measure_agreement(&[&first, &fixture_path("parity/scan.nii.gz")]).is_err(),
        "the grids differ"
    );
}

#[test]
fn checkpoints_and_plans_of_release_2_9_match_nnunet_labels() {
    let hub_variant = "hub/Dataset007_Test/nnUNetTrainer__nnUNetPlans__own";
    for (model, expected) in
        [("plain", "plain"), ("residual", "residual"), ("hub", "hub"), (hub_variant, "hub")]
    {
        let directory = TestDirectory::new();
        let images = if expected == "residual" { "residual" } else { "plain" };
        directory.run(
            0,
            &format!("predict data:nnunet/{images}/images -o out -m data:nnunet-2.9/{model}"),
        );
        assert_matches_nnunet(
            &directory,
            "out/case.nii.gz",
            &format!("../nnunet-2.9/expected/{expected}.nii.gz"),
        );
    }
}

#[test]
fn checkpoint_name_falls_back_to_the_other_extension() {
    let directory = TestDirectory::new();
    let command_line = "nnunet-predict -i data:nnunet/plain/images -o out -f 0 1";
    directory.run(0, &format!("{command_line} -m data:nnunet-2.9/plain -chk checkpoint_final.pth"));
    assert_matches_nnunet(&directory, "out/case.nii.gz", "../nnunet-2.9/expected/plain.nii.gz");
    directory
        .run(0, &format!("{command_line} -m data:nnunet/plain -chk checkpoint_final.safetensors"));
    assert_matches_nnunet(&directory, "out/case.nii.gz", "plain/expected/case.nii.gz");
}

#[test]
fn postprocessing_files_of_both_releases_are_applied() {
    for (model_path, file) in
        [("nnunet/plain", "postprocessing.pkl"), ("nnunet-2.9/plain", "postprocessing.json")]
    {
        let directory = TestDirectory::new();
        let model =
            format!("-m data:{model_path} --postprocessing data:{model_path}/determined/{file}");
        directory.run(0, &format!("predict data:nnunet/plain/images -o out {model}"));
        assert_matches_nnunet(
            &directory,
            "out/case.nii.gz",
            &format!("../{model_path}/determined/case.nii.gz"),
        );
    }
}

#[test]
#[ignore = "needs the external test data: see docs/contributing.md"]
fn trained_model_matches_nnunet_labels_on_external_data() {
    let directory = TestDirectory::new();
    let image = "external:data/head_neck/images/pt_248_0000.nii.gz";
    directory.run(0, &format!("predict {image} -o out -m external:models/nnunet_head_neck"));
    let expected = read_label_map(&external_data_path("expected/head_neck/pt_248.nii.gz"));
    assert!(foreground_agreement(&directory.read_labels("out/pt_248.nii.gz"), &expected) >= 0.995);
}

#[test]
fn labels_and_regions_keep_their_names() {
    let inspect = |variant: &str| {
        TestDirectory::new().run(0, &format!("inspect data:nnunet/{variant}")).stdout
    };
    assert!(inspect("plain").contains("0 background, 1 liver, 2 spleen, 3 tumour\n"));
    assert!(inspect("regions").contains("0 background, 1 core, 2 whole, 3 enhancing\n"));
}

#[test]
fn folds_are_selectable_and_fold_all_is_excluded_from_the_default_ensemble() {
    let directory = create_model_directory("plain");
    directory.copy_fixture(
        "nnunet/plain/fold_1/checkpoint_final.pth",
        "model/fold_all/checkpoint_final.pth",
    );
    let predict = |flags: &str| {
        directory.run(0, &format!("predict model/images -o out -m model --overwrite {flags}"));
        directory.read_labels("out/case.nii.gz")
    };
    assert_eq!(predict(""), predict("--folds 0,1"));
    assert_eq!(predict("--folds all"), predict("--folds 1"));
    assert!(foreground_agreement(&predict("--folds 0"), &predict("--folds 1")) < 0.9);
    assert!(foreground_agreement(&predict("--no-mirror"), &predict("--mirror")) < 0.9);
}

#[test]
fn postprocessing_matches_nnunet_and_is_off_by_default() {
    let directory = create_model_directory("plain");
    let [before, after] = ["expected/case", "postprocessed"]
        .map(|name| directory.read_labels(&format!("model/{name}.nii.gz")));
    let predict = |flags: &str| {
        directory.run(0, &format!("predict model/images -o out -m model --overwrite {flags}"));
        directory.read_labels("out/case.nii.gz")
    };
    // The voxels that nnU-Net's postprocessing clears, and that slabwise labels by default.
    let cleared = Zip::from(&before)
        .and(&after)
        .and(&predict(""))
        .map_collect(|old, new, actual| u16::from(old != new && old == actual));
    assert!(cleared.sum() >= 20);
    for flags in ["--postprocessing model/postprocessing.pkl", "--largest 1+2+3,2,1+3"] {
        let actual = predict(flags);
        assert!(
            foreground_agreement(&actual, &after) >= 0.99 && (actual * &cleared).sum() == 0,
            "{flags}"
        );
    }
}

#[test]
fn single_channel_model_accepts_file_names_with_or_without_numeric_suffixes() {
    let directory = create_model_directory("plain");
    for name in ["a_0000", "b", "kits_0000", "kits_0001", "c_0012"] {
        directory
            .copy_fixture("nnunet/plain/images/case_0000.nii.gz", &format!("in/{name}.nii.gz"));
    }
    directory.run(0, "predict in -o out -m model --folds 0 --no-mirror");
    let expected =
        ["a", "b", "c_0012", "kits_0000", "kits_0001"].map(|name| format!("{name}.nii.gz"));
    assert_eq!(directory.list_files("out"), expected);
}

#[test]
fn case_with_missing_or_mismatched_channels_does_not_stop_other_cases() {
    let directory = create_model_directory("residual");
    for name in ["short_0000", "gap_0000", "gap_0002", "unlike_0000"] {
        directory.copy_fixture(
            "nnunet/residual/images/case_0000.nii.gz",
            &format!("model/images/{name}.nii.gz"),
        );
    }
    directory.copy_fixture("parity/scan.nii.gz", "model/images/unlike_0001.nii.gz");
    directory.run(1, "predict model/images -o out -m model").assert_stderr_contains(&[
        "short_0000.nii.gz: the image has 1 channel(s), but the model takes 2",
        "the channel files _0000, _0002",
        "unlike_0001.nii.gz: the file is not on the grid",
    ]);
    assert_eq!(directory.list_files("out"), ["case.nii.gz"]);
}

#[test]
fn validate_pairs_channel_files_with_their_ground_truth() {
    let directory = create_model_directory("residual");
    directory.run(0, "validate model/images --labels model/expected -m model -o out");
    assert!(directory.read_text("out/scores.csv").contains("case,1,liver,0.99"));
}

#[test]
fn custom_trainer_requires_accept_trainer() {
    let directory = create_model_directory("old-plans");
    let path = "model/fold_0/checkpoint_final.pth";
    let mut reader = zip::ZipArchive::new(std::io::Cursor::new(directory.read(path))).unwrap();
    let mut writer = zip::ZipWriter::new(std::fs::File::create(directory.path(path)).unwrap());
    for index in 0..reader.len() {
        let mut entry = reader.by_index(index).unwrap();
        let mut bytes = vec![];
        std::io::copy(&mut entry, &mut bytes).unwrap();
        if let Some(offset) = bytes.windows(13).position(|name| name == b"nnUNetTrainer") {
            bytes[offset..offset + 13].copy_from_slice(b"OurOwnTrainer");
        }
        writer.start_file(entry.name().unwrap(), zip::write::SimpleFileOptions::default()).unwrap();
        std::io::Write::write_all(&mut writer, &bytes).unwrap();
    }
    writer.finish().unwrap();
    directory
        .run(2, "predict model/images -o out -m model")
        .assert_stderr_contains(&["OurOwnTrainer", "--accept-trainer"]);
    directory.run(0, "predict model/images -o out -m model --accept-trainer");
}

#[test]
fn unsupported_features_are_reported_together() {
    let directory = create_model_directory("plain");
    let custom_names =
        ["HistogramNormalization", "OwnPreprocessor", "UMambaBot", "resample_by_magic", "DicomIO"];
    let built_in_names = [
        "CTNormalization",
        "DefaultPreprocessor",
        "PlainConvUNet",
        "resample_data_or_seg_to_shape",
        "SimpleITKIO",
    ];
    built_in_names
        .iter()
        .zip(custom_names)
        .for_each(|(old, new)| directory.replace_text("model/plans.json", old, new));
    directory.run(2, "predict model/images -o out -m model").assert_stderr_contains(&custom_names);
}

#[test]
fn invalid_model_options_report_a_remedy() {
    let directory = create_model_directory("plain");
    directory.write(
        "model/fold_2/checkpoint_final.pth",
        &directory.read("model/fold_0/checkpoint_final.pth")[..9000],
    );
    directory.copy_fixture(
        "nnunet/residual/fold_0/checkpoint_final.pth",
        "model/fold_3/checkpoint_final.pth",
    );
    for (flags, expected_messages) in [
        ("-m model --folds 0,7", &["fold 7", "among 0, 1, 2, 3"][..]),
        ("-m model --folds 0,2", &["fold_2", "not a complete PyTorch checkpoint"]),
        ("-m model --folds 3", &["fold_3", "has no weights called"]),
        ("-m model --checkpoint x.pth", &["no fold_N/x.pth"]),
        ("-m model --folds 0 --window 10", &["divisible by the network's strides"]),
        ("-m model --folds 0 --clip 0,1", &["plans determine clip"]),
        ("-m model --folds 0 --largest 9", &["from 1 to 3"]),
        ("-m model --folds 0 --previous model/expected", &["not the second stage of a cascade"]),
        ("-m model/fold_0/checkpoint_final.pth", &["but model is"]),
        ("-m data:nnunet/cascade", &["--previous"]),
        ("-m ct-tissue --folds 0", &["has no folds"]),
    ] {
        directory
            .run(2, &format!("predict model/images -o out {flags}"))
            .assert_stderr_contains(expected_messages);
    }
}

#[test]
fn nnunet_predict_accepts_nnunet_flags() {
    let mut directory = TestDirectory::new();
    let model = "results/Dataset007_Test/nnUNetTrainer__nnUNetPlans__own";
    directory.copy_fixture_tree("nnunet/plain", model);
    directory.environment.push(("nnUNet_results".into(), "results".into()));
    for name in ["a", "b", "c", "below/d"] {
        directory.copy_fixture(
            "nnunet/plain/images/case_0000.nii.gz",
            &format!("in/{name}_0000.nii.gz"),
        );
    }
    let command_line =
        "nnunet-predict -i in -o out -c own -f 0 1 -npp 2 -nps 2 -device cpu -step_size 0.5";
    directory.run(0, &format!("{command_line} -d 7 -num_parts 2 -part_id 1 --save_probabilities"));
    let metadata_files = ["dataset.json", "plans.json", "predict_from_raw_data_args.json"];
    assert_eq!(
        directory.list_files("out"),
        [&["b.nii.gz", "b.npz", "b.pkl", "b_properties.json"][..], &metadata_files].concat()
    );
    assert_matches_nnunet(&directory, "out/b.nii.gz", "plain/expected/case.nii.gz");

    directory
        .run(0, &format!("{command_line} -d Dataset007_Test --c --disable_tta"))
        .assert_stderr_contains(&["2 cases done"]);
    assert_ne!(directory.read_labels("out/a.nii.gz"), directory.read_labels("out/b.nii.gz"));
    directory
        .run(0, &format!("nnunet-predict -i in -o out -m {model} -f 0"))
        .assert_stderr_contains(&["3 cases done"]);
    directory.run(2, &format!("{command_line} -d 8")).assert_stderr_contains(&["no dataset 8"]);
    directory
        .run(2, &format!("{command_line} -d 7 -tr Other"))
        .assert_stderr_contains(&["Other__nnUNetPlans__own does not exist"]);
    directory
        .run(2, "nnunet-predict -i in -o out -d 7 -c own")
        .assert_stderr_contains(&["fold 2, 3, 4"]);
}
