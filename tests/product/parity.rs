//! Compares predictions, from input file to label file, with MONAI's.

use crate::{
    nifti_fixture::{MAGIC, PIXDIM, QFORM_CODE, VOX_OFFSET, Volume},
    support::{
        TestDirectory, assert_labels_agree, external_data_path, fixture_path, read_label_map,
    },
};

pub const VOLUME_MODEL_FLAGS: &str =
    "-m data:parity/volume.onnx --clip -175,250 --mean 20 --std 150";
pub const UPSAMPLING_FLAGS: &str =
    "--orientation RAS --spacing 1.1,1.3,0.9 --window 16,12,20 --overlap 0.5";
const DOWNSAMPLING_FLAGS: &str =
    "--orientation LPI --spacing 2.2,2.5,1.7 --window 8,16,12 --blend constant";

#[test]
fn volumes_match_monai_labels_on_both_backends() {
    for (name, recipe) in [
        ("as-stored", "--window 16,12,16"),
        ("finer", UPSAMPLING_FLAGS),
        ("coarser", DOWNSAMPLING_FLAGS),
        ("mirrored", "--window 12,12,8 --overlap 0.3 --mirror"),
    ] {
        for backend in ["tuned", "candle"] {
            let directory = TestDirectory::new();
            let flags = format!("{VOLUME_MODEL_FLAGS} {recipe} --backend {backend}");
            directory.run(0, &format!("predict data:parity/scan.nii.gz -o out.nii.gz {flags}"));
            let expected = Volume::from_fixture(&format!("parity/{name}.nii.gz")).to_labels();
            assert_labels_agree(&directory.read_labels("out.nii.gz"), &expected, &flags);
        }
    }
}

#[test]
fn all_48_axis_orders_give_the_same_labels_in_world_coordinates() {
    let directory = TestDirectory::new();
    let scan = Volume::from_fixture("parity/scan.nii.gz");
    (0..48).for_each(|axis_order| {
        directory
            .write(&format!("in/{axis_order}.nii"), scan.with_axis_order(axis_order).to_nifti())
    });
    for (name, recipe) in [("finer", UPSAMPLING_FLAGS), ("coarser", DOWNSAMPLING_FLAGS)] {
        directory.run(0, &format!("predict in -o {name} {VOLUME_MODEL_FLAGS} {recipe}"));
        let expected = Volume::from_fixture(&format!("parity/{name}.nii.gz"));
        for axis_order in 0..48 {
            let [input, output] = ["in", name].map(|parent| format!("{parent}/{axis_order}.nii"));
            assert_labels_agree(
                &directory.read_labels(&output),
                &expected.with_axis_order(axis_order).to_labels(),
                &output,
            );
            for geometry_range in [PIXDIM..VOX_OFFSET, QFORM_CODE..MAGIC] {
                assert_eq!(
                    directory.read(&output)[geometry_range.clone()],
                    directory.read(&input)[geometry_range]
                );
            }
        }
    }
}

#[test]
fn oblique_and_tilted_scans_match_monai_labels_in_any_axis_order() {
    let directory = TestDirectory::new();
    for name in ["oblique", "up", "down"] {
        let [scan, expected] = ["-scan", ""]
            .map(|suffix| Volume::from_fixture(&format!("parity/{name}{suffix}.nii.gz")));
        for axis_order in [0, 13, 22, 31, 36, 43] {
            directory.write("in.nii", scan.with_axis_order(axis_order).to_nifti());
            directory.run(
                0,
                &format!(
                    "predict in.nii -o out.nii --overwrite {VOLUME_MODEL_FLAGS} {UPSAMPLING_FLAGS}"
                ),
            );
            assert_labels_agree(
                &directory.read_labels("out.nii"),
                &expected.with_axis_order(axis_order).to_labels(),
                &format!("{name} {axis_order}"),
            );
        }
    }
}

#[test]
fn resized_2d_image_matches_monai_labels() {
    let directory = TestDirectory::new();
    directory.run(
        0,
        "predict data:parity/picture.png -o out.png -m data:parity/picture.onnx \
         --scale 0.7 --mean 120,128,135 --std 50,45,55 --window 24,32",
    );
    let expected = read_label_map(&fixture_path("parity/picture-labels.png"));
    assert_labels_agree(&directory.read_labels("out.png"), &expected, "the 2D image");
}

#[test]
fn mmseg_preset_does_not_pad_an_image_smaller_than_the_window() {
    let directory = TestDirectory::new();
    directory.run(
        0,
        "predict data:parity/picture.png -o out.png -m data:parity/picture.onnx --preset mmseg \
         --scale 0.99 --mean 120,128,135 --std 50,45,55 --window 64,32 --stride 63,21",
    );
    let expected = read_label_map(&fixture_path("parity/picture-mmseg.png"));
    assert_labels_agree(&directory.read_labels("out.png"), &expected, "the 2D image");
}

#[test]
fn output_is_independent_of_the_thread_count() {
    let directory = TestDirectory::new();
    let [single_threaded, multi_threaded] = [1, 7].map(|threads| {
        let flags = format!("{VOLUME_MODEL_FLAGS} {UPSAMPLING_FLAGS} --mirror --threads {threads}");
        directory.run(0, &format!("predict data:parity/scan.nii.gz -o {threads}.nii.gz {flags}"));
        directory.read(&format!("{threads}.nii.gz"))
    });
    assert!(single_threaded == multi_threaded);
}

#[test]
#[ignore = "needs the external test data: see docs/contributing.md"]
fn trained_models_match_monai_labels_on_external_data() {
    for (dataset, name, model, recipe) in [
        (
            "ct",
            "upper_abdomen.nii.gz",
            "abdomen_unet",
            "--orientation LAI --spacing 2.2,1.6,1.3 --window 128,128,96",
        ),
        (
            "ct",
            "abdomen.nii.gz",
            "abdomen_unet",
            "--orientation LAI --spacing 2.4,1.9,1.7 --clip -600,400 --window 64 --overlap 0.5",
        ),
        ("retina", "crop.png", "retina_wnet", "--scale 0.45 --std 255 --window 256,384"),
    ] {
        let directory = TestDirectory::new();
        let inputs = format!("external:data/{dataset}/{name} -m external:models/{model}.onnx");
        directory.run(0, &format!("predict {inputs} -o {name} {recipe}"));
        let expected = read_label_map(&external_data_path(&format!("expected/{name}")));
        assert_labels_agree(&directory.read_labels(name), &expected, name);
    }
}
