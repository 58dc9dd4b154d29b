//! Segments one image and writes its label map.
//!
//! `cargo run --release --example segment -- ct-tissue samples/phantom.nii.gz labels.nii.gz`

use slabwise::{Backend, Model, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, input, output] = &arguments[..] else {
        return Err("arguments: MODEL INPUT OUTPUT".into());
    };
    let mut model = Model::open(model, &Settings::default(), &Backend::Cpu)?;
    let image = model.open_image(input)?;
    Ok(model.segment_to_file(&image, output)?)
}
