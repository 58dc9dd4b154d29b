//! Times one window of a network on the tuned CPU backend.
//!
//! `cargo bench --bench window -- MODEL SHAPE [INPUT OUTPUT]`, where SHAPE is the channels and the
//! window, as in `1,128,128,128`. INPUT and OUTPUT are files of raw f32, channels first. Without
//! arguments it times the built-in models.

use std::{error::Error, fs, time::Instant};

use ndarray::Array4;
use slabwise::{Backend, Model, Predictor, Settings};

fn measure_window(
    model: &str,
    shape: &str,
    files: Option<[&str; 2]>,
) -> Result<(), Box<dyn Error>> {
    let mut shape = shape.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    let mut settings = Settings::default();
    settings.window = Some(shape[1..].to_vec());
    if shape.len() == 3 {
        shape.insert(1, 1);
    }
    let shape: [usize; 4] = shape[..].try_into()?;
    let window = match files {
        Some([input, _]) => {
            Array4::from_shape_vec(shape, bytemuck::pod_collect_to_vec(&fs::read(input)?))?
        }
        None => Array4::from_shape_simple_fn(shape, fastrand::f32),
    };

    let start = Instant::now();
    let mut network = Model::open(model, &settings, &Backend::Cpu)?;
    let load_seconds = start.elapsed().as_secs_f64();
    let logits = network.predict(window.view())?;
    if let Some([_, output]) = files {
        fs::write(output, bytemuck::cast_slice(&logits.iter().copied().collect::<Vec<f32>>()))?;
    }
    let mut seconds = vec![];
    while seconds.len() < 5 || seconds.iter().sum::<f64>() < 2.0 {
        let start = Instant::now();
        network.predict(window.view())?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    println!(
        "{:.4} s per window (median), {load_seconds:.3} s to load: {model}",
        seconds[seconds.len() / 2]
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    match &args[..] {
        [] => measure_window("ct-tissue", "1,64,64,64", None).and(measure_window(
            "retina-vessels",
            "3,256,256",
            None,
        )),
        [model, shape] => measure_window(model, shape, None),
        [model, shape, input, output] => measure_window(model, shape, Some([input, output])),
        _ => Err("arguments: MODEL SHAPE [INPUT OUTPUT]".into()),
    }
}
