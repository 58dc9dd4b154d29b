//! Compares MONAI bundles with the labels that MONAI computes in `tests/data/make_bundles.py`.

use crate::support::{
    TestDirectory, assert_labels_agree, fixture_path, foreground_agreement, list_fixtures,
    read_label_map,
};

#[test]
fn every_bundle_matches_monai_labels() {
    for name in list_fixtures("bundles", 5) {
        let directory = TestDirectory::new();
        let extension = if name == "picture" { "png" } else { "nii.gz" };
        directory.run(
            0,
            &format!(
                "predict data:bundles/{name}/image.{extension} -o out.{extension} -m data:bundles/{name}"
            ),
        );
        let expected =
            read_label_map(&fixture_path(&format!("bundles/{name}/expected.{extension}")));
        assert_labels_agree(&directory.read_labels(&format!("out.{extension}")), &expected, &name);
    }
}

#[test]
fn recipe_reproduces_a_bundle() {
    let directory = TestDirectory::new();
    directory.copy_fixture("bundles/onnx/models/fine.onnx", "net.onnx");
    directory.write(
        "net.toml",
        "order = ['spacing', 'orientation']\nspacing = [1.1, 1.7, 0.9]\norientation = 'RAS'\n\
         clip = [-125, 275]\nmean = -125\nstd = 400\ncrop = 'positive'\ncrop-multiple = 5\n\
         overlap = 0.5\nblend = 'constant'\nresample = 'probabilities'\n",
    );
    let expected = read_label_map(&fixture_path("bundles/onnx/expected.nii.gz"));
    let command_line = "predict data:bundles/onnx/image.nii.gz -o out.nii -m net.onnx --overwrite";
    directory.run(0, command_line);
    assert_labels_agree(&directory.read_labels("out.nii"), &expected, "the recipe");
    for flags in
        ["--order orientation,spacing", "--resample logits", "--resample labels", "--crop all"]
    {
        directory.run(0, &format!("{command_line} {flags}"));
        assert!(
            foreground_agreement(&directory.read_labels("out.nii"), &expected) < 0.999,
            "{flags}"
        );
    }
}

#[test]
fn class_names_come_from_the_metadata() {
    let stdout = TestDirectory::new().run(0, "inspect data:bundles/unet").stdout;
    assert!(
        stdout.contains("3D UNet") && stdout.contains("0 background, 1 spleen, 2 liver"),
        "{stdout}"
    );
}

#[test]
fn unsupported_features_are_reported_together_and_no_python_runs() {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree("bundles/unet", "bundle");
    for (old, new) in [
        ("EnsureTyped", "GaussianSmoothd"),
        ("\"bilinear\"", "\"nearest\""),
        ("\"UNet\"", "\"SwinUNETR\""),
        ("\"overlap\": 0.5", "\"overlap\": \"$open('ran', 'w') and 0.5\""),
        ("\"softmax\": true", "\"other\": \"$torch.tanh\""),
    ] {
        directory.replace_text("bundle/configs/inference.json", old, new);
    }
    directory.run(2, "predict bundle/image.nii.gz -o out -m bundle").assert_stderr_contains(&[
        "the transform GaussianSmoothd",
        "Spacingd with mode = \"nearest\"",
        "SwinUNETR without an ONNX file",
        "overlap of SlidingWindowInferer cannot be resolved: the Python expression `open('ran', 'w') and 0.5`",
        "Activationsd with other",
    ]);
    assert!(!directory.path("ran").exists());
}

#[test]
fn weights_of_a_different_architecture_are_rejected() {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree("bundles/dynunet", "bundle");
    directory.replace_text(
        "bundle/configs/inference.json",
        "\"res_block\": true",
        "\"res_block\": false",
    );
    directory.run(2, "inspect bundle").assert_stderr_contains(&[
        "fine.pt",
        "has weights that a 3D DynUNet does not use",
        "conv3",
    ]);
}
