//! Tests files whose headers do not match their data, and images that are larger than memory. Every
//! command runs under a memory limit and a CPU time limit.

use std::io::{Seek, SeekFrom, Write};

use slabwise::{Image, Source};

use crate::{
    nifti_fixture::{DATA_OFFSET, DIM, Volume, gzip},
    support::{ABOVE_100_3D, TestDirectory},
};

/// Returns a gzip stream that decompresses to 1 GiB of zeros.
fn create_gzip_bomb() -> Vec<u8> {
    gzip(vec![0; 1 << 20]).repeat(1 << 10)
}

fn create_nrrd_header(sizes: &str, extra_fields: &str) -> Vec<u8> {
    format!("NRRD0004\ntype: uchar\ndimension: 3\nsizes: {sizes}\n{extra_fields}\n\n").into()
}

fn create_meta_image_header(sizes: &str, extra_fields: &str) -> Vec<u8> {
    format!("NDims = 3\nDimSize = {sizes}\nElementType = MET_UCHAR\n{extra_fields}\n").into()
}

/// Returns the bytes of `formats/{fixture}`, with the first occurrence of `old` replaced by `new`.
fn patch_fixture(fixture: &str, old: &[u8], new: &[u8]) -> Vec<u8> {
    let bytes = std::fs::read(crate::support::fixture_path("formats").join(fixture)).unwrap();
    let offset = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..offset], new, &bytes[offset + old.len()..]].concat()
}

#[test]
fn invalid_headers_decompression_bombs_and_path_traversal_are_rejected() {
    // The tag, value representation and length of the DICOM element Rows (0028,0010).
    let rows_element = b"\x28\x00\x10\x00US\x02\x00";
    for (name, bytes, expected_message) in [
        (
            "a.nrrd",
            create_nrrd_header("2000 2000 2000", "encoding: raw"),
            "that its header declares",
        ),
        ("a.nrrd", create_nrrd_header("99999 99999 99999", "encoding: bz2"), "exceeds the limit"),
        (
            "a.nrrd",
            [create_nrrd_header("4 4 4", "encoding: gzip"), create_gzip_bomb()].concat(),
            "more voxels than its header",
        ),
        (
            "a.nrrd",
            create_nrrd_header("4 4 4", "encoding: raw\nline skip: 99999999999"),
            "lines that 'line skip' skips",
        ),
        (
            "a.nhdr",
            create_nrrd_header("4 4 4", "encoding: raw\ndata file: ../secret.raw"),
            "outside the header's directory",
        ),
        (
            "a.nhdr",
            create_nrrd_header("4 4 4", "encoding: raw\ndata file: /secret.raw"),
            "outside the header's directory",
        ),
        (
            "a.nhdr",
            create_nrrd_header("4 4 4", "encoding: raw\ndata file: lost.raw"),
            "does not exist",
        ),
        (
            "a.mha",
            create_meta_image_header(
                "2000 2000 2000",
                "CompressedData = True\nElementDataFile = LOCAL",
            ),
            "that its header declares",
        ),
        (
            "a.mha",
            [
                create_meta_image_header("4 4 4", "CompressedData = True\nElementDataFile = LOCAL"),
                create_gzip_bomb(),
            ]
            .concat(),
            "more voxels",
        ),
        (
            "a.mhd",
            create_meta_image_header("4 4 4", "ElementDataFile = x/../../secret.raw"),
            "outside the header's directory",
        ),
        (
            "a.npy",
            patch_fixture("stacks/c-order.npy", b"(18, 12, 6), }    ", b"(1800, 1200, 600)}"),
            "that its header declares",
        ),
        ("a.npy", patch_fixture("stacks/c-order.npy", b"'<i2'", b"'|O' "), "real numbers"),
        (
            "a.tif",
            patch_fixture(
                "stacks/spaced-one-page.tif",
                b"images=6\nslices=6",
                b"slices=6000000000",
            ),
            "limit",
        ),
        (
            "a.tif",
            patch_fixture("stacks/spaced.ome.tif", b"SizeZ=\"6\"", b"SizeZ=\"9\""),
            "6 of the 9 planes",
        ),
        ("a.tif", patch_fixture("stacks/tiled.tif", b"II", b"II")[..2000].into(), "truncated"),
        (
            "a.dcm",
            patch_fixture(
                "placed/enhanced-plain.dcm",
                &[rows_element, &b"\x0c\0"[..]].concat(),
                &[rows_element, &b"\xff\xff"[..]].concat(),
            ),
            "that its header declares",
        ),
        (
            "a.dcm",
            patch_fixture(
                "placed/enhanced-jpeg-2000.dcm",
                &[rows_element, &b"\x0c\0"[..]].concat(),
                &[rows_element, &b"\xff\xff"[..]].concat(),
            ),
            "contradicts the header",
        ),
        (
            "a.dcm",
            patch_fixture("placed/enhanced-jpeg-2000.dcm", b"1.2.4.90", b"1.2.4.92"),
            "the compression JPEG 2000 Part 2",
        ),
        (
            "a.bmp",
            patch_fixture("pictures/rgb.bmp", b"\x28\0\0\0\x18\0\0\0", b"\0\xf0\0\0\0\xf0\0\0"),
            "that its header declares",
        ),
    ] {
        let directory = TestDirectory::with_memory_limit(256);
        directory.write("secret.raw", [200; 64]);
        directory.write(&format!("in/{name}"), bytes);
        directory
            .run(1, &format!("predict in -o out {ABOVE_100_3D}"))
            .assert_stderr_contains(&[name, expected_message]);
        assert_eq!(directory.list_files("out"), [""; 0]);
    }
}

#[test]
fn zarr_with_oversized_chunks_invalid_metadata_or_path_traversal_is_rejected() {
    let format_zarray = |shape: &str, chunks: &str| {
        format!(
            r#"{{"zarr_format": 2, "shape": [{shape}], "chunks": [{chunks}], "dtype": "|u1", "order": "C",
                "fill_value": 0, "filters": null, "compressor": {{"id": "gzip", "level": 1}}}}"#
        )
    };
    for (name, text, expected_message) in [
        (
            ".zarray",
            format_zarray("4, 4, 4", "4, 4, 4"),
            "contains more than its declared 64 bytes",
        ),
        (".zarray", format_zarray("4, 4, 4", "9999, 9999, 9999"), "chunks exceed the limit"),
        (".zarray", format_zarray("99999, 99999, 99999", "64, 64, 64"), "exceeds the limit"),
        (".zarray", format_zarray("9999, 9999, 9999", "1, 1, 1"), "exceed the limits"),
        (".zarray", "{".into(), "corrupt"),
        (
            ".zattrs",
            r#"{"multiscales": [{"datasets": [{"path": "../b.zarr"}]}]}"#.into(),
            "outside the image's directory",
        ),
    ] {
        let directory = TestDirectory::with_memory_limit(256);
        directory.write(&format!("a.zarr/{name}"), text);
        directory.write("a.zarr/0.0.0", create_gzip_bomb());
        directory
            .run(1, &format!("predict a.zarr -o b.nii {ABOVE_100_3D}"))
            .assert_stderr_contains(&["a.zarr", expected_message]);
    }
}

#[test]
fn volume_larger_than_memory_is_read_and_written_by_region() {
    // The input is a sparse file: 2.1 GiB of zeros, and one bright voxel at (z, y, x).
    let directory = TestDirectory::with_memory_limit(900);
    let [z, y, x] = [1031, 517, 300];
    let header = Volume::marker()
        .to_nifti()
        .with_data(64, [0f64; 0].into_iter())
        .with_field(DIM, &[3i16, 512, 520, 1040]);
    let mut file = std::fs::File::create(directory.path("a.nii")).unwrap();
    file.write_all(&header.0)
        .and_then(|()| file.set_len((DATA_OFFSET + 8 * 512 * 520 * 1040) as u64))
        .unwrap();
    file.seek(SeekFrom::Start((DATA_OFFSET + 8 * ((z * 520 + y) * 512 + x)) as u64)).unwrap();
    file.write_all(&200f64.to_le_bytes()).unwrap();
    directory.run(
        0,
        "predict a.nii -o b.zarr -m data:probes/above-100-3d.onnx --window 128,104,16 --overlap 0",
    );

    let mut neighborhood = ndarray::Array4::zeros((1, 3, 3, 3));
    Image::open(directory.path("b.zarr"))
        .unwrap()
        .read([z - 1, y - 1, x - 1], neighborhood.view_mut())
        .unwrap();
    assert!(neighborhood[[0, 1, 1, 1]] == 1.0 && neighborhood.sum() == 1.0);
    assert_eq!(directory.list_files("b.zarr/0"), [".zarray", "16/2/1"]);
    assert!(directory.read_text("b.zarr/1/.zarray").contains("520"));
}
