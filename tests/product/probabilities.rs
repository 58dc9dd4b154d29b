//! Tests probability outputs, which are on the grid of the input image.

use ndarray::{Array3, Array4, Axis};
use slabwise::Image;

use crate::{
    nifti_fixture::Volume,
    support::{ABOVE_100_3D, TestDirectory, assert_labels_agree, fixture_path, read_values},
};

fn read_probabilities(directory: &TestDirectory, name: &str) -> Array4<f32> {
    read_values(&Image::open(directory.path(name)).unwrap())
}

fn argmax(probabilities: &Array4<f32>) -> Array3<u16> {
    probabilities.map_axis(Axis(0), |voxel| {
        (0..voxel.len()).rev().max_by(|&a, &b| voxel[a].total_cmp(&voxel[b])).unwrap() as u16
    })
}

#[test]
fn argmax_equals_the_label_map_of_a_reoriented_cropped_or_sheared_scan() {
    let sheared = "data:parity/up-scan.nii.gz -m data:parity/volume.onnx --window 16 --spacing 1.3 \
                   --std 150 --crop positive --crop-margin 2";
    for arguments in [
        "data:nnunet/reorient-itk/images/case_0000.nii.gz -m data:nnunet/reorient-itk",
        "data:bundles/onnx/image.nii.gz -m data:bundles/onnx",
        "data:bundles/segresnet/image.nii.gz -m data:bundles/segresnet",
        sheared,
    ] {
        let directory = TestDirectory::new();
        directory.run(0, &format!("predict {arguments} -o alone.nii"));
        directory.run(0, &format!("predict {arguments} -o out/a.nii --probabilities"));
        assert_eq!(directory.list_files("out"), ["a.nii", "a_probabilities.nii"]);
        assert_eq!(
            directory.read_labels("out/a.nii"),
            directory.read_labels("alone.nii"),
            "{arguments}"
        );
        let probabilities = read_probabilities(&directory, "out/a_probabilities.nii");
        assert_eq!(argmax(&probabilities), directory.read_labels("alone.nii"), "{arguments}");
        assert!(
            probabilities.sum_axis(Axis(0)).iter().all(|sum| (sum - 1.0).abs() < 1e-5),
            "{arguments}"
        );
        // `read_labels` fails unless both files have the same grid.
        Image::open(directory.path("out/a_probabilities.nii"))
            .unwrap()
            .read_labels(directory.path("alone.nii"))
            .unwrap();
    }
}

#[test]
fn image_and_npz_outputs_match_nnunet_probabilities() {
    let directory = TestDirectory::new();
    directory.copy_fixture_tree("nnunet/plain", "model");
    directory.run(0, "predict model/images -o out -m model --probabilities");
    directory.run(0, "nnunet-predict -i model/images -o out -m model -f 0 1 --save_probabilities");
    let actual = read_probabilities(&directory, "out/case_probabilities.nii.gz");
    let expected = std::fs::read(fixture_path("nnunet/plain/probabilities.u8")).unwrap();
    let errors = actual
        .iter()
        .zip(&expected)
        .map(|(probability, &byte)| (probability * 255.0 - f32::from(byte)).abs());
    // Quantization to u8 alone causes a mean absolute error of 0.25.
    assert!(actual.len() == expected.len() && errors.sum::<f32>() < 0.3 * actual.len() as f32);

    let npz_arrays = candle_core::Tensor::read_npz(directory.path("out/case.npz")).unwrap();
    assert_eq!((&npz_arrays[0].0[..], npz_arrays[0].1.dims()), ("probabilities", actual.shape()));
    assert_eq!(
        npz_arrays[0].1.flatten_all().unwrap().to_vec1::<f32>().unwrap(),
        actual.as_slice().unwrap()
    );
}

#[test]
fn output_for_a_2d_image_has_one_tiff_page_per_class() {
    let directory = TestDirectory::new();
    directory.run(
        0,
        "predict data:nnunet/pictures/images -o out -m data:nnunet/pictures --probabilities",
    );
    let file = std::io::Cursor::new(directory.read("out/case_probabilities.tif"));
    let mut tiff = tiff::decoder::Decoder::new(file).unwrap();
    let mut probabilities = vec![];
    for page in 0..4 {
        tiff.seek_to_image(page).unwrap();
        let tiff::decoder::DecodingResult::F32(values) = tiff.read_image().unwrap() else {
            panic!("expected f32 samples in page {page}")
        };
        probabilities.extend(values);
    }
    let probabilities = Array4::from_shape_vec((4, 1, 45, 61), probabilities).unwrap();
    assert_labels_agree(
        &argmax(&probabilities),
        &directory.read_labels("out/case.png"),
        "the pages",
    );
}

#[test]
fn region_probability_is_the_sigmoid_of_its_logit() {
    let directory = TestDirectory::new();
    let volume = Volume::marker_labels();
    directory.write(
        "a.nii",
        volume.to_nifti().with_data(4, volume.values.iter().map(|label| 98 + 3 * label)),
    );
    directory.run(0, &format!("predict a.nii -o b.nii {} --probabilities", ABOVE_100_3D));
    for (actual, &label) in
        read_probabilities(&directory, "b_probabilities.nii").iter().zip(&volume.to_labels())
    {
        assert!((actual - 1.0 / (1.0 + (2.0 - 3.0 * f32::from(label)).exp())).abs() < 1e-6);
    }
}
