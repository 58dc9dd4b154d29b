//! Times reading an image and writing its label map, for `benches/peers/formats.py`:
//! `cargo bench --bench files -- IMAGE LABELS OUTPUT`

use std::time::Instant;

use slabwise::{Image, Result};

/// Returns the shortest time of three runs.
fn measure_min_seconds<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |min_seconds, _| {
        let start = Instant::now();
        work().map(|_| min_seconds.min(start.elapsed().as_secs_f64()))
    })
}

fn main() -> Result<()> {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [image, labels, output] = &arguments[..] else {
        eprintln!("skipped: benches/peers/formats.py runs this");
        return Ok(());
    };
    let read_seconds = measure_min_seconds(|| Image::open(image))?;
    let (image, labels) = (Image::open(image)?, Image::open(labels)?.read_labels(labels)?);
    println!("{read_seconds} {}", measure_min_seconds(|| image.write_labels(&labels, output))?);
    Ok(())
}
