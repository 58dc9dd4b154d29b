//! Compares each architecture, from each exporter and on each backend, with its framework's logits.

use ndarray::{Array1, Array4};
use slabwise::{Backend, Model, Predictor, Settings};

use crate::support::fixture_path;

/// The name of each network, and its input shape as (channels, depth, height, width).
const PYTORCH_NETWORKS: [(&str, [usize; 4]); 17] = [
    ("unet", [1, 12, 16, 12]),
    ("dynunet", [2, 8, 16, 12]),
    ("basicunet", [3, 1, 37, 50]),
    ("segresnet", [1, 8, 12, 14]),
    ("vnet", [1, 8, 10, 12]),
    ("attentionunet", [1, 8, 12, 16]),
    ("nnunet", [3, 1, 20, 28]),
    ("uxnet", [1, 8, 10, 20]),
    ("mednext", [1, 8, 12, 8]),
    ("vit", [2, 8, 12, 16]),
    ("swin", [1, 8, 14, 10]),
    ("segformer", [3, 1, 32, 48]),
    ("pointwise", [3, 1, 5, 7]),
    ("pooling", [2, 1, 11, 14]),
    ("moving", [4, 1, 6, 8]),
    ("channels-last", [3, 1, 6, 9]),
    ("batch-of-2", [1, 8, 14, 10]),
];

fn assert_logits_match(
    model_name: &str,
    expected_name: &str,
    shape: [usize; 4],
    settings: &Settings,
) {
    // This is the input that tests/data/window.py generates.
    let values =
        (0..shape.iter().product()).map(|i: usize| (i * i * 7919 % 1021) as f32 / 256.0 - 2.0);
    let window = Array4::from_shape_vec(shape, values.collect()).unwrap();
    let expected = std::fs::read(fixture_path(&format!("networks/{expected_name}.f32"))).unwrap();
    let expected = Array1::<f32>::from(bytemuck::pod_collect_to_vec(&expected));
    for backend in [Backend::Cpu, Backend::Candle(candle_core::Device::Cpu)] {
        let mut model =
            Model::open(fixture_path(&format!("networks/{model_name}.onnx")), settings, &backend)
                .unwrap();
        let error = &model.predict(window.view()).unwrap().flatten() - &expected;
        let relative_error = (error.dot(&error) / expected.dot(&expected)).sqrt();
        assert!(relative_error < 1e-5, "{model_name} on {backend} is off by {relative_error}");
    }
}

#[test]
fn torchscript_exports_match_pytorch_in_f64() {
    for (name, shape) in PYTORCH_NETWORKS {
        assert_logits_match(name, name, shape, &Settings::default());
    }
}

#[test]
fn dynamo_exports_match_pytorch_in_f64() {
    for (name, shape) in PYTORCH_NETWORKS {
        assert_logits_match(&format!("{name}-dynamo"), name, shape, &Settings::default());
    }
}

#[test]
fn paddleseg_models_return_the_logits_before_their_argmax() {
    let mut settings = Settings::default();
    settings.window = Some(vec![22, 30]);
    assert_logits_match("paddleseg", "paddleseg", [3, 1, 22, 30], &settings);
    assert_logits_match("paddle-deeplab", "paddle-deeplab", [3, 1, 22, 30], &settings);
}
