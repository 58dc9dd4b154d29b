//! Tests PNG and JPEG files in the variants that common tools write, and corrupt ones.

use image::{ImageBuffer, Luma};
use ndarray::Array3;

use crate::support::{ABOVE_100_2D, TestDirectory};

/// Returns the mask of every fixture in `tests/data/pictures`, with `label` in the bright box.
fn create_expected_mask(label: u16) -> Array3<u16> {
    Array3::from_shape_fn((1, 24, 40), |(_, y, x)| if y < 8 && x < 16 { label } else { 0 })
}

#[test]
fn color_types_and_exif_orientations_give_the_mask_of_the_displayed_image() {
    // The label is that of the last channel above 100, which is 3 in the bright box.
    let rgb_model = "-m data:probes/above-100-rgb.onnx --window 16 --decide threshold";
    for (model, label) in [(ABOVE_100_2D, 1), (rgb_model, 3)] {
        let directory = TestDirectory::new();
        directory.run(0, &format!("predict data:pictures -o out {model}"));
        assert_eq!(directory.list_files("out").len(), 16);
        for name in directory.list_files("out") {
            assert_eq!(
                directory.read_labels(&format!("out/{name}")),
                create_expected_mask(label),
                "{name}"
            );
        }
    }
}

#[test]
fn masks_have_a_palette_with_a_black_background() {
    let directory = TestDirectory::new();
    directory.run(0, &format!("predict data:pictures/l.png -o out.png {ABOVE_100_2D}"));
    let reader =
        png::Decoder::new(std::io::Cursor::new(directory.read("out.png"))).read_info().unwrap();
    assert_eq!(reader.info().color_type, png::ColorType::Indexed);
    let colors = image::open(directory.path("out.png")).unwrap().into_rgb8();
    assert!(colors[(39, 23)].0 == [0; 3] && colors[(0, 0)].0 != [0; 3]);
}

#[test]
fn input_values_and_labels_above_255_are_preserved() {
    let directory = TestDirectory::new();
    let input = ImageBuffer::<Luma<u16>, _>::from_raw(5, 1, vec![0, 255, 256, 299, 65535]);
    input.unwrap().save(directory.path("a.png")).unwrap();
    directory.run(0, "predict a.png -o b.png -m data:probes/nearest-of-301.onnx --window 4");
    let labels = image::open(directory.path("b.png")).unwrap().into_luma16().into_raw();
    assert_eq!(labels, [0, 255, 256, 299, 300]);
}

/// Returns a PNG whose header declares `side` × `side` pixels of 16-bit RGBA, with no pixel data.
fn create_empty_png(side: u32) -> Vec<u8> {
    let mut bytes = vec![];
    let mut encoder = png::Encoder::new(&mut bytes, side, side);
    encoder.set_color(png::ColorType::Rgba);
    encoder.set_depth(png::BitDepth::Sixteen);
    encoder.write_header().unwrap().write_chunk(png::chunk::IDAT, &[0x78, 0x9c]).unwrap();
    bytes
}

#[test]
fn invalid_image_fails_with_its_path_and_the_cause() {
    let directory = TestDirectory::new();

    directory.copy_fixture("parity/picture.png", "colour.png");
    directory.write("short.png", &directory.read("colour.png")[..5000]);
    directory.write(
        "short.jpg",
        &std::fs::read(crate::support::repository_path("samples/retina.jpg")).unwrap()[..90_000],
    );
    directory.write("page.jpg", "<html>Not found</html>");
    directory.write("vast.png", create_empty_png(1 << 20));
    directory.write("hollow.png", create_empty_png(65_000));
    for (name, expected_message) in [
        ("colour.png", "has 3 channels, but the model expects 1"),
        ("short.png", "not a complete"),
        ("short.jpg", "not a complete"),
        ("page.jpg", "not a complete"),
        ("vast.png", "exceeds the limit"),
        ("hollow.png", "that its header declares"),
    ] {
        directory
            .run(1, &format!("predict {name} -o out {ABOVE_100_2D}"))
            .assert_stderr_contains(&[name, expected_message]);
    }
    assert_eq!(directory.list_files("out"), [""; 0]);
}
