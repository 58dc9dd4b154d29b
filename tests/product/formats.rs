//! Tests one scan and one 2D image, which Python libraries have saved in every supported format.

use std::path::PathBuf;

use ndarray::{Array3, Axis};
use slabwise::{Backend, Image, LabelMap, Model, Settings, Source};

use crate::support::{
    ABOVE_100_2D, TestDirectory, assert_labels_agree, fixture_path, list_fixtures, read_label_map,
    read_values,
};

/// Flags for a convolutional network, whose labels change with any flip, shift or change of scale.
pub const NETWORK_FLAGS: &str = "-m data:parity/volume.onnx --mean 50 --std 20 --window 8,12,8";
pub const WORLD_SPACE_FLAGS: &str = "--orientation RAS --spacing 1.1,1.3,0.9";

/// Returns the images in the fixture directory `formats/{name}`, without their sidecar files.
/// Panics if there are fewer than `min_count`.
#[track_caller]
fn list_images(name: &str, min_count: usize) -> Vec<PathBuf> {
    let fixture = format!("formats/{name}");
    let is_image = |file: &String| {
        [".raw", ".zraw", ".img", ".json"].iter().all(|suffix| !file.contains(suffix))
    };
    let files = list_fixtures(&fixture, min_count).into_iter().filter(is_image);
    let paths: Vec<_> = files.map(|file| fixture_path(&fixture).join(file)).collect();
    assert!(paths.len() >= min_count, "expected at least {min_count} images, got {paths:?}");
    paths
}

/// Returns the sorted names of the files and directories directly in `name`, without the run
/// record.
fn list_entries(directory: &TestDirectory, name: &str) -> Vec<String> {
    let entries = std::fs::read_dir(directory.path(name)).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|entry| !entry.starts_with(".slabwise-record-"));
    names.sort();
    names
}

pub fn open_reference_scan() -> Image {
    Image::open(fixture_path("formats/scan.nii")).unwrap()
}

/// Returns the labels that `NETWORK_FLAGS` predicts for `formats/{fixture}`, and asserts that they
/// are not nearly constant.
pub fn predict_fixture(fixture: &str, flags: &str) -> Array3<u16> {
    let directory = TestDirectory::new();
    directory.run(0, &format!("predict data:formats/{fixture} -o a.nii {NETWORK_FLAGS} {flags}"));
    let labels = directory.read_labels("a.nii");
    assert!(labels.iter().filter(|label| **label != labels[[0; 3]]).count() > 200);
    labels
}

#[test]
fn every_format_decodes_to_the_same_values_and_geometry() {
    let scan = open_reference_scan();
    let values = read_values(&scan).remove_axis(Axis(0));
    let model = Model::open(
        fixture_path("probes/above-100-3d.onnx"),
        &create_window_settings(4),
        &Backend::Cpu,
    )
    .unwrap();
    for path in [list_images("placed", 28), list_images("stacks", 19)].concat() {
        let aligned = scan.read_labels(&path).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(aligned.to_u16().mapv(f32::from), values, "{path:?}");
        let image = model.open_image(&path).unwrap();
        let expected =
            image.read_labels(fixture_path("formats/scan.nii")).unwrap().to_u16().mapv(f32::from);
        assert_eq!(read_values(&image).remove_axis(Axis(0)), expected, "{path:?}");
    }
}

#[test]
fn recipe_with_orientation_gives_the_same_labels_in_world_coordinates() {
    let directory = TestDirectory::new();
    let labels = predict_fixture("scan.nii", WORLD_SPACE_FLAGS);
    let scan = open_reference_scan();
    let output = directory
        .run(0, &format!("predict data:formats/placed -o out {NETWORK_FLAGS} {WORLD_SPACE_FLAGS}"));
    output.assert_stderr_contains(&["28 cases done"]);
    let is_label_map =
        |name: &&String| !["raw", ".img", "manifest"].iter().any(|part| name.contains(part));
    let outputs = list_entries(&directory, "out");
    assert_eq!(outputs.iter().filter(is_label_map).count(), 28, "{outputs:?}");
    for name in outputs.iter().filter(is_label_map) {
        let actual = scan.read_labels(directory.path(&format!("out/{name}"))).unwrap();
        assert_labels_agree(&actual.to_u16(), &labels, name);
    }
    for name in [
        "pair.img",
        "two.nii",
        "itk-mhd.zraw",
        "detached.nhdr",
        "series-implicit.nii.gz",
        "enhanced-rle.nii.gz",
    ] {
        assert!(directory.path(&format!("out/{name}")).exists(), "{name}");
    }
}

#[test]
fn recipe_without_orientation_gives_the_same_labels_for_the_same_axis_order() {
    let directory = TestDirectory::new();
    let labels = predict_fixture("scan.nii", "");
    directory.run(0, &format!("predict data:formats/stacks -o out {NETWORK_FLAGS}"));
    let inputs = list_images("stacks", 19);
    assert_eq!(list_entries(&directory, "out").len(), inputs.len());
    for path in inputs {
        assert_eq!(
            read_label_map(&directory.path("out").join(path.file_name().unwrap())),
            labels,
            "{path:?}"
        );
    }
}

#[test]
fn stack_spacing_and_orientation_must_be_stored_or_explicitly_assumed() {
    let directory = TestDirectory::new();
    let labels = predict_fixture("square.nii", "--spacing 1.1,1.3,0.9");
    let command_line =
        format!("predict data:formats/stacks -o out {NETWORK_FLAGS} --spacing 1.1,1.3,0.9");
    directory
        .run(1, &command_line)
        .assert_stderr_contains(&["plain.tif: the file specifies no spacing", "--assume-spacing"]);
    let outputs_with_spacing = list_entries(&directory, "out");
    assert!(
        outputs_with_spacing.len() == 6
            && outputs_with_spacing.iter().all(|name| name.starts_with("spaced")),
        "{outputs_with_spacing:?}"
    );
    for name in &outputs_with_spacing {
        assert_eq!(
            Image::open(directory.path("out").join(name)).unwrap().spacing(),
            [2.0, 1.5, 1.25],
            "{name}"
        );
    }
    directory.run(0, &format!("{command_line} --overwrite --assume-spacing 1.25,1.5,2"));
    let outputs = list_entries(&directory, "out");
    assert_eq!(outputs.len(), list_images("stacks", 19).len());
    for name in outputs {
        assert_labels_agree(&directory.read_labels(&format!("out/{name}")), &labels, &name);
    }

    let command_line = format!(
        "predict data:formats/stacks/spaced.ome.tif -o a.nrrd {NETWORK_FLAGS} {WORLD_SPACE_FLAGS}"
    );
    directory
        .run(1, &command_line)
        .assert_stderr_contains(&["specifies no orientation", "--assume-orientation"]);
    directory.run(0, &format!("{command_line} --assume-orientation LPS"));
    assert_labels_agree(
        &directory.read_labels("a.nrrd"),
        &predict_fixture("square.nii", WORLD_SPACE_FLAGS),
        "assumed",
    );
}

const EXTENSIONS: [&str; 13] = [
    "nii", "nii.gz", "hdr", "hdr.gz", "nrrd", "seg.nrrd", "nhdr", "mha", "mhd", "npy", "tif",
    "ome.btf", "zarr",
];

#[test]
fn labels_round_trip_from_every_input_format_to_every_output_format() {
    let mut random = fastrand::Rng::with_seed(5);
    for input in [
        "scan.nii",
        "tilted.nii",
        "placed/las.nrrd",
        "placed/turned-mha.mha",
        "stacks/spaced-5.zarr",
        "picture.png",
        "pictures/vectors-mha.mha",
    ] {
        let directory = TestDirectory::new();
        let image = Image::open(fixture_path("formats").join(input)).unwrap();
        for (extension, max_label) in
            EXTENSIONS.into_iter().flat_map(|extension| [(extension, 3), (extension, 65535)])
        {
            let random_labels =
                Array3::from_shape_simple_fn(image.size(), || random.u16(..=max_label));
            let labels = if max_label > 255 {
                LabelMap::U16(random_labels)
            } else {
                LabelMap::U8(random_labels.mapv(|label| label as u8))
            };
            let path = directory.path(&format!("a.{extension}"));
            image.write_labels(&labels, &path).unwrap();
            let is_ambiguous = input == "picture.png" && EXTENSIONS[..4].contains(&extension);
            let actual = if is_ambiguous {
                read_label_map(&path)
            } else {
                image.read_labels(&path).unwrap().to_u16()
            };
            assert_eq!(actual, labels.to_u16(), "{input} as {extension}");
        }
    }
}

#[test]
fn probabilities_use_the_format_of_the_label_file() {
    let directory = TestDirectory::new();
    let probabilities = EXTENSIONS.map(|extension| {
        directory.run(
            0,
            &format!(
                "predict data:formats/scan.nii -o a.{extension} --probabilities --overwrite {NETWORK_FLAGS}"
            ),
        );
        let name = format!("a_probabilities.{}", extension.trim_start_matches("seg."));
        read_values(&Image::open(directory.path(&name)).unwrap())
    });
    assert!(probabilities[0].sum_axis(Axis(0)).iter().all(|sum| (sum - 1.0).abs() < 1e-5));
    for (extension, actual) in EXTENSIONS.iter().zip(&probabilities) {
        assert_eq!(actual, probabilities[0], "{extension}");
    }
}

#[test]
fn every_2d_format_decodes_to_the_same_pixels() {
    let model = Model::open(
        fixture_path("probes/identity-rgb.onnx"),
        &create_window_settings(16),
        &Backend::Cpu,
    )
    .unwrap();
    let expected = read_values(&Image::open(fixture_path("formats/picture.png")).unwrap());
    for path in list_images("pictures", 25) {
        let actual =
            read_values(&model.open_image(&path).unwrap_or_else(|error| panic!("{error}")));
        assert_eq!(actual.shape(), expected.shape(), "{path:?}");
        let error = (actual - &expected).abs().mean().unwrap();
        assert!(
            error <= if path.to_str().unwrap().contains("lossy") { 1.0 } else { 0.0 },
            "{path:?}: {error}"
        );
    }
}

fn create_window_settings(size: usize) -> Settings {
    let mut settings = Settings::default();
    settings.window = Some(vec![size]);
    settings
}

#[test]
fn masks_decode_to_the_same_labels_in_every_format() {
    for path in list_images("masks", 10) {
        let image = Image::open(fixture_path("formats/picture.png")).unwrap();
        assert_eq!(
            image.read_labels(&path).unwrap().to_u16(),
            read_label_map(&fixture_path("formats/labels.png")),
            "{path:?}"
        );
    }
    let binary_labels =
        read_label_map(&fixture_path("formats/labels.png")).mapv(|label| label.min(1));
    assert_eq!(read_label_map(&fixture_path("formats/one-bit.bmp")), binary_labels);
    let directory = TestDirectory::new();
    directory.write("t.csv", "r,g,b\n0,0,0\n200,30,60\n20,220,90\n70,80,250\n");
    for name in ["rgb.bmp", "tiff-planar.tif", "tiff-turned.tif", "tiff-palette.tif"] {
        directory.run(0, &format!("score data:formats/labels.png data:formats/pictures/{name} --colours t.csv -o s.csv --overwrite --metrics dice"));
        assert!(directory.read_text("s.csv").lines().count() > 1, "{name}");
        assert!(
            directory.read_text("s.csv").lines().skip(1).all(|row| row.contains(",1,")),
            "{}",
            directory.read_text("s.csv")
        );
    }
}

#[test]
fn geotiff_output_keeps_the_georeference_tags() {
    let directory = TestDirectory::new();
    directory.run(
        0,
        "predict data:formats/pictures/map.tif -o out -m data:probes/identity-rgb.onnx --window 16",
    );
    let [before, after] = [fixture_path("formats/pictures/map.tif"), directory.path("out/map.tif")]
        .map(|path| {
            let mut file = tiff::decoder::Decoder::new(std::fs::File::open(path).unwrap()).unwrap();
            [34264, 34735, 34737]
                .map(|tag| file.get_tag(tiff::tags::Tag::from_u16_exhaustive(tag)).unwrap())
        });
    assert_eq!(before, after);
}

#[test]
fn nrrd_and_zarr_outputs_store_class_names() {
    let directory = TestDirectory::new();
    directory.copy_fixture("probes/above-100-2d.onnx", "m.onnx");
    directory.write("m.toml", "window = 16x16\r\nclasses = ['air', \"left\\nrib\"]");
    for output in ["a.nhdr", "a.zarr"] {
        directory.run(0, &format!("predict data:pictures/l.png -o {output} -m m.onnx"));
    }
    for prefix in ["Segment0_Name:=left\\nrib", "Segment0_LabelValue:=1", "Segment0_Color:=0."] {
        assert!(
            directory.read_text("a.nhdr").lines().any(|line| line.starts_with(prefix)),
            "{prefix}"
        );
    }
    let attributes: serde_json::Value =
        serde_json::from_str(&directory.read_text("a.zarr/.zattrs")).unwrap();
    assert_eq!(attributes["image-label"]["properties"][0]["name"], "left\nrib");
}

#[test]
fn outputs_never_replace_input_sidecars_or_user_directories() {
    let directory = TestDirectory::new();
    for name in ["turned-mhd.mhd", "turned-mhd.zraw"] {
        directory.copy_fixture(&format!("formats/placed/{name}"), name);
    }
    directory.write("in.mhd", directory.read("turned-mhd.mhd"));
    directory
        .run(1, &format!("predict in.mhd -o turned-mhd.mhd --overwrite {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["contains part of it"]);
    directory.write("out.img", "mine");
    directory
        .run(1, &format!("predict in.mhd -o out.hdr {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["out.img: the file already exists"]);
    directory.write("mine.zarr/notes.txt", "mine");
    directory
        .run(1, &format!("predict in.mhd -o mine.zarr --overwrite {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["never replaced"]);
    assert_eq!(
        [directory.read_text("out.img"), directory.read_text("mine.zarr/notes.txt")],
        ["mine"; 2]
    );

    directory.run(0, &format!("predict in.mhd -o a.zarr {NETWORK_FLAGS}"));
    directory.write("a.zarr/labels/truth", "mine");
    directory
        .run(1, &format!("predict in.mhd -o a.zarr --overwrite {NETWORK_FLAGS}"))
        .assert_stderr_contains(&["never replaced"]);
    std::fs::remove_dir_all(directory.path("a.zarr/labels")).unwrap();
    directory.run(0, &format!("predict data:pictures/l.png -o a.zarr --overwrite {ABOVE_100_2D}"));
    assert_eq!(directory.read_labels("a.zarr").dim(), (1, 24, 40));
    assert!(!list_entries(&directory, "").iter().any(|name| name.starts_with('.')));
}
