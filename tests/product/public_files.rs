//! Compares the decoding of each format's public test files with that of reference readers.

use std::collections::BTreeMap;

use slabwise::{Image, LabelMap, Source};

use crate::support::{TestDirectory, external_data_path, fixture_path, read_values};

/// A summary of a reference reader's result, which `tests/data/make_public.py` writes.
#[derive(serde::Deserialize)]
struct Digest {
    shape: [usize; 4],
    /// The sum of all values, and their sum with a pseudorandom sign for each index.
    sums: [f64; 2],
    affine: Option<[[f64; 4]; 3]>,
}

/// The path suffix and expected error of each file that the reference readers cannot read as an
/// image either.
const REJECTED_FILES: [(&str, &str); 11] = [
    ("analyze.hdr", "header/data pair is missing"),
    ("nifti1.hdr", "header/data pair is missing"),
    ("nifti2.hdr", "header/data pair is missing"),
    ("avg152T1_LR_nifti.hdr.gz", "header/data pair is missing"),
    ("row_major.dconn.nii", "CIFTI"),
    ("complex32.nii", "expected real numbers"),
    ("complex64.nii", "expected real numbers"),
    ("rgb/4D.nii", "series of color images"),
    ("rgba/4D.nii", "series of color images"),
    ("minus_five.nhdr", "'byte skip' is invalid: expected at least -1, got -5"),
    ("30_nifti.nhdr", "more voxels than its header"),
];

/// Lossy files, for which decoders may differ by one gray level.
const LOSSY_FILES: [&str; 2] = ["693_J2KI.dcm", "JPEG2000.dcm"];

/// Returns the RAS affine of `image`, by writing a MetaImage label map and parsing its header.
fn extract_affine(image: &Image) -> [[f64; 4]; 3] {
    let directory = TestDirectory::new();
    image.write_labels(&LabelMap::zeros(image.size()), directory.path("a.mhd")).unwrap();
    let header = directory.read_text("a.mhd");
    let [matrix, offset, spacing] =
        ["TransformMatrix = ", "Offset = ", "ElementSpacing = "].map(|name| {
            let line = header.lines().find_map(|line| line.strip_prefix(name));
            // The header omits geometry that the image does not have. Use ITK's defaults for it.
            let line = line.unwrap_or(match name {
                "TransformMatrix = " if header.contains("NDims = 2") => "1 0 0 1",
                "TransformMatrix = " => "1 0 0 0 1 0 0 0 1",
                "Offset = " => "0 0 0",
                _ => "1 1 1",
            });
            line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<f64>>()
        });
    let get_element = |row: usize, column: usize| match (row < offset.len(), column) {
        (true, 3) => offset[row],
        (true, _) if column < offset.len() => matrix[column * offset.len() + row] * spacing[column],
        _ => f64::from(row == column),
    };
    [(0, -1.0), (1, -1.0), (2, 1.0)]
        .map(|(row, sign)| [0, 1, 2, 3].map(|column| sign * get_element(row, column)))
}

fn compare_with_digest(name: &str, image: &Image, expected: &Digest) -> Result<(), String> {
    let values = read_values(image);
    let compute_terms = |(index, value): (u32, &f32)| {
        let value = if value.is_nan() { 0.0 } else { f64::from(*value) };
        [value, if index.wrapping_mul(2_654_435_761) >> 31 == 1 { -value } else { value }]
    };
    let sums =
        (0..).zip(&values).map(compute_terms).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    let is_lossy = LOSSY_FILES.iter().any(|suffix| name.ends_with(suffix));
    let tolerance = if is_lossy { (values.len() as f64).sqrt() } else { 1e-9 * sums[0].abs() };
    if values.shape() != expected.shape
        || (0..2).any(|n| (sums[n] - expected.sums[n]).abs() > tolerance)
    {
        return Err(format!(
            "{:?} {sums:?}, not {:?} {:?}",
            values.shape(),
            expected.shape,
            expected.sums
        ));
    }
    match expected.affine.map(|affine| (extract_affine(image), affine)) {
        Some((actual, affine))
            if actual
                .iter()
                .flatten()
                .zip(affine.iter().flatten())
                .any(|(a, b)| (a - b).abs() > 1e-3) =>
        {
            Err(format!("{actual:?}, not {affine:?}"))
        }
        _ => Ok(()),
    }
}

#[test]
#[ignore = "needs the external test data: see docs/contributing.md"]
fn external_data_files_match_reference_readers_or_are_rejected_with_the_cause() {
    let data_root = external_data_path("data");
    let digests: BTreeMap<String, Option<Digest>> =
        serde_json::from_slice(&std::fs::read(fixture_path("public.json")).unwrap()).unwrap();
    assert!(digests.len() >= 191, "{}", digests.len());
    let mut failures = vec![];
    for (name, digest) in digests {
        let rejection = REJECTED_FILES.iter().find(|(suffix, _)| name.ends_with(suffix));
        let expected_message = rejection.map(|&(_, message)| message);
        let result = match (Image::open(data_root.join(&name)), digest, expected_message) {
            (Err(error), _, Some(expected_message))
                if error.to_string().contains(expected_message) =>
            {
                Ok(())
            }
            (Ok(image), Some(digest), None) => compare_with_digest(&name, &image, &digest),
            // nibabel rejects a header and data pair in which only one file is compressed.
            (Ok(image), None, None)
                if name.contains("minimal2") && image.size() == [10, 64, 64] =>
            {
                Ok(())
            }
            (other, ..) => Err(other
                .err()
                .map_or("the file was read, but no digest or error matches it".into(), |error| {
                    error.to_string()
                })),
        };
        failures.extend(result.err().map(|failure| format!("{name}: {failure}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
