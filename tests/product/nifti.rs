//! Tests NIfTI files in the variants that common tools write, and corrupt ones.

use crate::{
    nifti_fixture::*,
    support::{ABOVE_100_2D, ABOVE_100_3D, TestDirectory},
};

/// Predicts labels for `file`, asserts that they equal the marker's, and returns the label file.
#[track_caller]
fn assert_marker_labels(name: &str, file: impl AsRef<[u8]>) -> Vec<u8> {
    let directory = TestDirectory::new();
    directory.write(name, file);
    directory.run(0, &format!("predict {name} -o out.nii {ABOVE_100_3D}"));
    assert_eq!(directory.read_labels("out.nii"), Volume::marker_labels().to_labels(), "{name}");
    directory.read("out.nii")
}

#[test]
fn every_real_data_type_is_read() {
    let file = Volume::marker().to_nifti();
    let values = Volume::marker().values;
    macro_rules! assert_types_are_read {
        ($($code:literal: $type:ty),+) => {$(
            let halved = values.iter().map(|&value| (value / 2 + 1) as $type);
            assert_marker_labels(concat!(stringify!($type), ".nii"), file.clone().with_data($code, halved));
        )+};
    }
    assert_types_are_read!(2: u8, 4: i16, 8: i32, 16: f32, 64: f64, 256: i8, 512: u16, 768: u32, 1024: i64, 1280: u64);
}

#[test]
fn a_volume_that_is_decoded_during_inference_is_still_verified_to_its_end() {
    // The 17 MiB are decoded in the background, in chunks of 8 slices and a last one of 3.
    let value = |(z, y, x)| 200 * i16::from((z + y / 7 + x / 5) % 3 == 0);
    let volume = Volume {
        values: ndarray::Array3::from_shape_fn((139, 256, 256), value),
        ..Volume::marker()
    };
    let file = gzip(volume.to_nifti());
    let mut wrong_checksum = file.clone();
    wrong_checksum[file.len() - 6] ^= 1;
    let directory = TestDirectory::new();
    directory.write("in/intact.nii.gz", &file);
    directory.write("in/checksum.nii.gz", wrong_checksum);
    directory.write("in/truncated.nii.gz", &file[..file.len() * 3 / 4]);
    directory
        .run(1, "predict in -o out -m data:probes/above-100-3d.onnx --window 64 --overlap 0")
        .assert_stderr_contains(&[
            "checksum.nii.gz: the file is truncated or corrupt",
            "truncated.nii.gz: the file is truncated or corrupt",
        ]);
    assert_eq!(directory.list_files("out"), ["intact.nii.gz"]);
    assert!(directory.read_labels("out/intact.nii.gz") == volume.to_labels() / 200);
}

#[test]
fn a_big_endian_file_gives_the_same_label_file() {
    let NiftiFile(mut bytes) = Volume::marker().to_nifti();
    let fields = [(0..4, 4), (DIM..PIXDIM, 2), (PIXDIM..120, 4), (QFORM_CODE..QUATERN, 2)];
    for (range, width) in
        fields.into_iter().chain([(QUATERN..328, 4), (DATA_OFFSET..bytes.len(), 2)])
    {
        bytes[range].chunks_mut(width).for_each(<[u8]>::reverse);
    }
    assert_eq!(
        assert_marker_labels("a.nii", bytes),
        assert_marker_labels("a.nii", Volume::marker().to_nifti())
    );
}

#[test]
fn scaling_is_applied_unless_its_slope_is_zero_or_nan() {
    let shifted = Volume { values: Volume::marker().values + 1024, ..Volume::marker() };
    let output =
        assert_marker_labels("a.nii", shifted.to_nifti().with_field(SCL_SLOPE, &[1f32, -1024.0]));
    assert_eq!(output[SCL_SLOPE..][..8], *bytemuck::bytes_of(&[1f32, 0.0]));
    assert_marker_labels(
        "a.nii",
        Volume::marker_labels().to_nifti().with_field(SCL_SLOPE, &[101f32, 0.0]),
    );
    for slope in [0.0, f32::NAN] {
        assert_marker_labels(
            "a.nii",
            Volume::marker().to_nifti().with_field(SCL_SLOPE, &[slope, 500.0]),
        );
    }
}

#[test]
fn both_matrices_and_their_codes_are_kept() {
    let skewed = Volume::marker().to_nifti().with_field(SROW + 4, &[1e-3f32]);
    for codes in [[1i16, 2], [1, 0], [0, 1], [0, 0]] {
        let shifted_qform = [0f32, 0.0, 0.0, 10.0, 0.0, 0.0];
        let file =
            skewed.clone().with_field(QFORM_CODE, &codes).with_field(QUATERN, &shifted_qform);
        assert_eq!(
            assert_marker_labels("a.nii", &file)[QFORM_CODE..MAGIC],
            file.0[QFORM_CODE..MAGIC]
        );
    }
}

#[test]
fn compression_and_header_extensions_do_not_change_labels() {
    let NiftiFile(uncompressed) = Volume::marker().to_nifti();
    assert_marker_labels("A.v2.скан.NII.GZ", gzip(&uncompressed));
    assert_marker_labels(
        "members.nii.gz",
        uncompressed.chunks(500).flat_map(gzip).collect::<Vec<_>>(),
    );
    assert_marker_labels("padded.nii.gz", [gzip(&uncompressed), vec![0; 512]].concat());
    assert_marker_labels("barely-padded.nii.gz", [gzip(&uncompressed), vec![0; 3]].concat());
    assert_marker_labels("unpacked.nii.gz", &uncompressed);
    assert_marker_labels("packed.nii", gzip(&uncompressed));
    let extended =
        NiftiFile([&uncompressed[..DATA_OFFSET], &[7; 32], &uncompressed[DATA_OFFSET..]].concat());
    assert_marker_labels(
        "extended.nii",
        extended.with_field(VOX_OFFSET, &[DATA_OFFSET as f32 + 32.0]),
    );
}

#[test]
fn axes_of_length_one_are_handled() {
    let output =
        assert_marker_labels("a.nii", Volume::marker().to_nifti().with_field(DIM, &[4i16]));
    assert_eq!(output[DIM..][..8], *bytemuck::bytes_of(&[3i16, 8, 9, 10]));

    let directory = TestDirectory::new();
    directory.write("a.nii", Volume::marker().to_nifti().with_field(DIM, &[3i16, 8, 90, 1]));
    directory.run(0, &format!("predict a.nii -o b.nii {ABOVE_100_3D}"));
    assert_eq!(directory.read("b.nii")[DIM..][..8], *bytemuck::bytes_of(&[3i16, 8, 90, 1]));
    assert_eq!(directory.read_labels("b.nii").sum(), 24);
}

#[test]
fn volume_is_segmented_slice_by_slice_by_a_2d_network() {
    let directory = TestDirectory::new();
    directory.write("a.nii", Volume::marker().to_nifti());
    directory.run(0, &format!("predict a.nii -o b.nii {ABOVE_100_2D}"));
    assert_eq!(directory.read_labels("b.nii"), Volume::marker_labels().to_labels());
}

#[test]
fn invalid_file_fails_with_its_path_and_the_cause() {
    let valid = Volume::marker().to_nifti();
    let compressed = gzip(&valid);
    let copy_valid = || valid.clone();
    let mut wrong_checksum = compressed.clone();
    wrong_checksum[compressed.len() - 6] ^= 1;
    let with_infinity = (0..720).map(|index| if index == 300 { f32::INFINITY } else { 0.0 });
    for (bytes, expected_message) in [
        (vec![], "truncated"),
        (valid.0[..1000].to_vec(), "truncated"),
        (compressed[..compressed.len() - 20].to_vec(), "truncated"),
        (wrong_checksum, "corrupt"),
        (vec![b'<'; 2000], "not a valid NIfTI image"),
        (copy_valid().with_field(0, &[540]).0, "not a valid NIfTI image"),
        (copy_valid().with_field(DIM, &[3i16, 8, -9, 10]).0, "no valid size"),
        (copy_valid().with_field(DIM, &[3i16, 2000, 2000, 2000]).0, "that its header declares"),
        (copy_valid().with_field(DIM, &[3i16, 32000, 32000, 32000]).0, "exceeds the limit"),
        (
            copy_valid().with_field(DIM, &[4i16, 8, 9, 3, 3]).0,
            "has 3 channel(s), but the model takes 1",
        ),
        (copy_valid().with_field(DATATYPE, &[32i16]).0, "expected real numbers"),
        (copy_valid().with_field(SROW, &[0f32]).0, "singular"),
        (copy_valid().with_data(16, with_infinity).0, "NaN or infinity"),
    ] {
        let directory = TestDirectory::new();
        directory.write("bad.nii.gz", bytes);
        directory
            .run(1, &format!("predict bad.nii.gz -o out {ABOVE_100_3D}"))
            .assert_stderr_contains(&["bad.nii.gz", expected_message]);
        assert_eq!(directory.list_files(""), ["bad.nii.gz"]);
    }
}

#[test]
fn spacing_in_meters_is_displayed_in_meters_and_converted_to_millimeters() {
    let directory = TestDirectory::new();
    let axis_vectors = Volume::marker().axis_vectors.map(|step| step.map(|mm| mm / 1000.0));
    directory.write(
        "a.nii",
        Volume { axis_vectors, ..Volume::marker() }.to_nifti().with_field(XYZT_UNITS, &[1u8]),
    );
    assert!(directory.run(0, "inspect a.nii").stdout.contains("0.001×0.001×0.001 m,"));
    directory.run(0, &format!("predict a.nii -o b.nii --spacing 1 {ABOVE_100_3D}"));
    assert_eq!(directory.read_labels("b.nii"), Volume::marker_labels().to_labels());
    directory.write("no-unit.nii", Volume { axis_vectors, ..Volume::marker() }.to_nifti());
    directory
        .run(1, &format!("predict no-unit.nii -o c.nii --spacing 1 {ABOVE_100_3D}"))
        .assert_stderr_contains(&["one voxel", "in mm"]);
}

#[test]
fn built_in_model_labels_no_lung_in_the_air_around_a_thin_stack() {
    let directory = TestDirectory::new();
    let is_body = |y: usize, x: usize| (1.4 * (y as f64 - 64.0)).hypot(x as f64 - 64.0) < 38.0;
    let values =
        ndarray::Array3::from_shape_fn(
            (10, 128, 128),
            |(_, y, x)| if is_body(y, x) { 40 } else { -1000 },
        );
    let axis_vectors = Volume::marker().axis_vectors.map(|step| step.map(|length| 3.0 * length));
    directory.write("a.nii", Volume { values, axis_vectors, origin: [0.0; 3] }.to_nifti());
    let measure_lung_ml = |flags: &str| {
        directory.run(0, &format!("predict a.nii -o b.nii -m ct-tissue --overwrite {flags}"));
        directory.read_labels("b.nii").iter().filter(|label| **label == 1).count() as f64 * 0.027
    };
    assert!(measure_lung_ml("") < 10.0 && measure_lung_ml("--padding zero") > 100.0);
}

#[test]
fn inspect_prints_the_grid_and_the_value_range() {
    let directory = TestDirectory::new();
    let stdout = directory.run(0, "inspect data:parity/scan.nii.gz").stdout;
    // The expected values are from nibabel.
    assert!(
        stdout.contains("29×24×14 voxels of 1.25×1.5×2.5 mm, ILA, origin (20, -7, 3)"),
        "{stdout}"
    );
    directory.write("a.nii", Volume::marker().to_nifti());
    assert!(directory.run(0, "inspect a.nii").stdout.ends_with("i16\nvalues     0 to 200\n"));
}
