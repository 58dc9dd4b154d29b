//! Times the host's part of a GPU run, and compares it with a memory copy: `cargo bench --bench blend`.
//!
//! Logits arrive as a GPU sends them: f16, channels last, in a ring of buffers.

use std::time::Instant;

use half::f16;
use ndarray::Array4;
use rayon::prelude::*;
use slabwise::{Decision, LabelMap, Logits, Tiling, WindowStream};

const WINDOW: [usize; 3] = [96; 3];
const WINDOW_VOXELS: usize = 96 * 96 * 96;

/// Returns the gigabytes per second that all threads together read and write.
fn measure_copy_bandwidth() -> f64 {
    let (source, mut destination) = (vec![1u8; 1 << 30], vec![2u8; 1 << 30]);
    let copy = |_| {
        let start = Instant::now();
        destination
            .par_chunks_mut(1 << 20)
            .zip(source.par_chunks(1 << 20))
            .for_each(|(destination, source)| destination.copy_from_slice(source));
        2e-9 * source.len() as f64 / start.elapsed().as_secs_f64()
    };
    (0..5).map(copy).fold(0.0, f64::max)
}

fn main() -> slabwise::Result<()> {
    let copy = measure_copy_bandwidth();
    println!("A copy on {} threads moves {copy:.0} GB/s.\n", rayon::current_num_threads());
    println!("| Classes | Image | Per window | Traffic | Fraction of a copy |");
    println!("|---|---|---|---|---|");
    for (class_count, size @ [depth, height, width]) in [(14, [512; 3]), (118, [960, 240, 240])] {
        let random = |_| f16::from_f32(fastrand::f32());
        let buffers =
            [0; 3].map(|_| (0..class_count * WINDOW_VOXELS).map(random).collect::<Vec<_>>());
        let mut window_count = 0;
        let mut run_windows = |stream: &mut dyn WindowStream| {
            window_count = stream.window_count();
            (0..window_count).try_for_each(|index| {
                stream.blend_logits(
                    index,
                    Logits::F16(Logits::channels_last(&buffers[index % 3], WINDOW)),
                    1,
                )
            })
        };
        let (image, mut labels) =
            (Array4::<u8>::zeros((1, depth, height, width)), LabelMap::zeros(size));
        let times = Tiling::new(&WINDOW)?.segment_stream(
            &image,
            &mut run_windows,
            Decision::Argmax,
            &mut labels,
        )?;
        let seconds = (times.blend + times.decide).as_secs_f64() / window_count as f64;
        // Each logit is read as f16. A voxel's f32 sums are written and read between its windows.
        let revisit_count = WINDOW_VOXELS - depth * height * width / window_count;
        let traffic =
            1e-9 * (class_count * (2 * WINDOW_VOXELS + 8 * revisit_count)) as f64 / seconds;
        println!(
            "| {class_count} | {width}×{height}×{depth} | {:.1} ms | {traffic:.0} GB/s | {:.0}% |",
            1e3 * seconds,
            100.0 * traffic / copy,
        );
    }
    Ok(())
}
