//! Tiles a custom candle module over an ndarray: `cargo run --release --example candle_module`.

use candle_core::{Device, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, Module};
use ndarray::Array4;
use slabwise::{Decision, ModulePredictor, Tiling};

/// Two logits, "dark" and "bright", from the mean of 5×5 pixels.
struct Brightness(Conv2d);

impl Module for Brightness {
    fn forward(&self, window: &Tensor) -> candle_core::Result<Tensor> {
        self.0.forward(&(window / 255.0)?)
    }
}

fn main() -> slabwise::Result<()> {
    let device = Device::Cpu;
    let mean = Tensor::full(1f32 / 25.0, (1, 1, 5, 5), &device)?;
    let weights = Tensor::cat(&[mean.neg()?, mean], 0)?;
    let bias = Tensor::new(&[0.5f32, -0.5], &device)?;
    let module = Brightness(Conv2d::new(
        weights,
        Some(bias),
        Conv2dConfig { padding: 2, ..Default::default() },
    ));

    // (channel, depth, height, width): a bright disc of radius 300.
    let image = Array4::from_shape_fn((1, 1, 1000, 1500), |(_, _, y, x)| {
        if (y as f32 - 500.0).hypot(x as f32 - 750.0) < 300.0 { u8::MAX } else { 0 }
    });

    let mut predictor = ModulePredictor::new_2d(module, &device);
    let labels = Tiling::new(&[256, 256])?.overlap(0.25)?.segment(
        &image,
        &mut predictor,
        Decision::Argmax,
    )?;

    let bright_count = labels.to_u16().iter().filter(|&&label| label == 1).count();
    println!(
        "{bright_count} bright pixels; the disc's area is {:.0}",
        std::f64::consts::PI * 300.0 * 300.0
    );
    Ok(())
}
