//! Tests built-in models, recipes, and the rejection of invalid models and options.

use crate::{
    nifti_fixture::Volume,
    support::{ABOVE_100_3D, TestDirectory, fixture_path},
};

#[test]
fn ct_tissue_segments_each_tissue_of_the_sample() {
    let command_line =
        "validate root:samples/phantom.nii.gz --labels root:samples/phantom_labels.nii.gz";
    let directory = TestDirectory::new();
    directory.run(0, &format!("{command_line} -m ct-tissue -o out"));
    let csv = directory.read_text("out/scores.csv");
    for tissue in ["lung", "fat", "soft tissue", "bone"] {
        let row = csv.lines().find(|row| row.contains(tissue)).unwrap();
        assert!(row.split(',').nth(3).unwrap().parse::<f64>().unwrap() > 0.8, "{row}");
    }
}

#[test]
fn retina_vessels_labels_vessels_only_inside_the_fundus() {
    let directory = TestDirectory::new();
    directory.run(0, "predict root:samples/retina.jpg -o out.png -m retina-vessels");
    let labels = directory.read_labels("out.png");
    // Vessels cover about a tenth of a fundus photograph.
    assert!((0.03..0.15).contains(&labels.mapv(f64::from).mean().unwrap()));
    assert_eq!(labels.slice(ndarray::s![0, ..150, ..150]).sum(), 0);
}

#[test]
fn version_1_recipe_loads_completely_and_flags_override_it() {
    let directory = TestDirectory::new();
    directory.copy_fixture("parity/volume.onnx", "net.v2.onnx");
    directory.copy_fixture("recipes/version-1.toml", "net.v2.toml");
    let stdout = directory.run(0, "inspect net.v2.onnx").stdout;
    let recipe = "orientation LPI; spacing 2.2,2.5,1.7; clip -175,250; mean 20; std 150; \
                  window 8,16,12; overlap 0.5; blend constant; mirror; argmax";
    assert!(
        stdout.contains(recipe) && stdout.contains("0 air, 1 liver, 2 spleen, 3 Niere"),
        "{stdout}"
    );
    directory.run(
        0,
        "predict data:parity/scan.nii.gz -o out.nii -m net.v2.onnx --no-mirror --overlap 0.25",
    );
    assert_eq!(
        directory.read_labels("out.nii"),
        Volume::from_fixture("parity/coarser.nii.gz").to_labels()
    );
}

#[test]
fn models_that_output_probabilities_give_the_same_labels_as_logits() {
    let directory = TestDirectory::new();
    directory.write(
        "a.nii",
        Volume::marker()
            .to_nifti()
            .with_data(4, Volume::marker_labels().values.iter().map(|label| 98 + 4 * label)),
    );
    for model in ["sigmoid-inside", "sigmoid-argmax"] {
        directory.run(
            0,
            &format!("predict a.nii -o {model}.nii -m data:probes/{model}.onnx --window 4"),
        );
        assert_eq!(
            directory.read_labels(&format!("{model}.nii")),
            Volume::marker_labels().to_labels(),
            "{model}"
        );
    }
}

#[test]
fn invalid_models_and_options_are_rejected_before_any_image_is_read() {
    let directory = TestDirectory::new();
    directory.write("unread.nii", "");
    directory
        .write("short.onnx", &std::fs::read(fixture_path("networks/unet.onnx")).unwrap()[..20_000]);
    directory.copy_fixture("networks/unet-dynamo.onnx", "alone.onnx");
    directory.copy_fixture("networks/unet.onnx", "typo.onnx");
    directory.write("typo.toml", "overlap = 0.5\nspaceing = 1.5\n");
    for (flags, expected_messages) in [
        ("", &["ct-tissue, retina-vessels"][..]),
        ("-m ct-tisue", &["ct-tisue", "ct-tissue"]),
        ("-m missing.onnx", &["missing.onnx"]),
        ("-m short.onnx", &["short.onnx", "not a complete ONNX model"]),
        ("-m alone.onnx", &["unet-dynamo.onnx.data", "external weights cannot be opened"]),
        ("-m typo.onnx", &["typo.toml", "line 2", "spaceing"]),
        ("-m data:probes/unknown-operators.onnx", &["Atan, CumSum"]),
        ("-m data:probes/unpadded.onnx --window 8", &["convolutions are unpadded"]),
        ("-m data:probes/above-100-3d.onnx", &["--window 96,96,96"]),
        ("-m data:networks/unet.onnx --window 96", &["12×16×12"]),
        ("-m ct-tissue --window 50", &["divisible by the network's strides"]),
        ("-m ct-tissue --window 64,64", &["window has 2 values"]),
        ("-m ct-tissue --window 5000", &["at most"]),
        ("-m ct-tissue --overlap 1", &["at least 0 and less than 1"]),
        ("-m ct-tissue --device cuda:0,cuda:0", &["each only once"]),
        ("-m ct-tissue --device cuda --backend candle", &["runs only on the CPU"]),
        ("-m ct-tissue --device cpu --precision f16", &["computes only in f32"]),
        ("-m ct-tissue --std 0", &["std must be above 0"]),
        ("-m ct-tissue --clip 5,-5", &["a lower and a higher"]),
        (&format!("{ABOVE_100_3D} --decide argmax"), &["--decide threshold"]),
    ] {
        directory
            .run(2, &format!("predict unread.nii -o out {flags}"))
            .assert_stderr_contains(expected_messages);
    }
}

#[test]
fn external_weights_outside_the_model_directory_are_rejected() {
    let directory = TestDirectory::new();
    let mut model = std::fs::read(fixture_path("networks/unet-dynamo.onnx")).unwrap();
    while let Some(offset) = model.windows(11).position(|name| name == b"unet-dynamo") {
        model[offset..offset + 11].copy_from_slice(b"../somebody");
    }
    directory.write("models/net.onnx", model);
    directory.copy_fixture("networks/unet-dynamo.onnx.data", "somebody.onnx.data");
    directory
        .run(2, "inspect models/net.onnx")
        .assert_stderr_contains(&["outside the model's directory"]);
}
