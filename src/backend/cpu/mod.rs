//! The optimized CPU backend, which computes in f32 with channels-last feature maps.
//!
//! Every kernel reads input rows through a [`reader::OperandReader`] into a small buffer (the
//! *patch*), computes on that buffer, and passes output rows to a [`writer::OutputWriter`].
//! Padding, concatenation, normalization, activations and residual additions are implemented once,
//! in the reader and the writer, and need no separate pass over memory.
#![allow(unsafe_code)]
// Register tiles are arrays indexed by constant-bound loops, so that the compiler unrolls them.
#![allow(clippy::needless_range_loop)]

mod activations;
mod attention;
mod concurrency;
mod depthwise;
mod direct;
mod gemm;
mod kernel;
mod memory;
mod moments;
mod peak_flops;
mod prefetch;
mod program;
mod reader;
mod rowwise;
mod simd;
mod stencil;
mod winograd;
mod writer;

use ndarray::{Array4, ArrayView4};
use rayon::prelude::*;

use self::{
    concurrency::LayerWorkload,
    program::{Arena, CpuProgram, SelectTileFn},
};
pub use self::{simd::Isa, winograd::tile::WinogradTile};
use super::{Engine, Profile, profile::LayerProfile};
use crate::{
    error::Result,
    graph::Graph,
    tiling::{Logits, Predictor, WindowStream},
};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A compiled program, with one arena for each window that runs concurrently.
pub struct CpuEngine {
    program: CpuProgram,
    arenas: Vec<Arena>,
}

impl CpuEngine {
    pub fn new(graph: Graph, isa: Isa) -> Result<CpuEngine> {
        CpuEngine::with_tile_selector(graph, isa, &|conv, input, output| {
            WinogradTile::select_fastest(conv, input, output, isa)
        })
    }

    pub(super) fn with_tile_selector(
        graph: Graph,
        isa: Isa,
        select_tile: &SelectTileFn,
    ) -> Result<CpuEngine> {
        let program = CpuProgram::new(graph, isa, select_tile)?;
        let layers = program.layer_profiles.iter().zip(program.task_counts());
        let layers: Vec<_> =
            layers.map(|(profile, task_count)| LayerWorkload { profile, task_count }).collect();
        let batch_size = concurrency::choose_batch_size(
            &layers,
            program.arena_len(),
            rayon::current_num_threads(),
        );
        let arenas = (0..batch_size).map(|_| program.create_arena()).collect::<Result<_>>()?;
        Ok(CpuEngine { program, arenas })
    }

    /// Returns how many windows were computed instead of served from the constant-window cache.
    #[cfg(test)]
    pub(super) fn run_count(&self) -> usize {
        self.arenas.iter().map(|arena| arena.run_count).sum()
    }

    /// Runs the windows in the first `count` arenas concurrently.
    fn run_batch(&mut self, count: usize) -> Result<()> {
        let arenas = self.arenas[..count].par_iter_mut().with_max_len(1);
        // Enter the thread pool once, so that each kernel launch starts without waking a thread.
        rayon::scope(|_| arenas.try_for_each(|arena| self.program.run_window(arena)))
    }
}

impl Engine for CpuEngine {
    fn run_windows(&mut self, stream: &mut dyn WindowStream) -> Result<()> {
        let mut window = Array4::zeros(stream.window_shape());
        let views = stream.views();
        let run_count = stream.window_count() * views.len();
        let batch_size = self.batch_size();
        for first in (0..run_count).step_by(batch_size) {
            let run_indices = first..run_count.min(first + batch_size);
            for (run_index, arena) in run_indices.clone().zip(&mut self.arenas) {
                if run_index % views.len() == 0 {
                    stream.read_window(run_index / views.len(), window.view_mut())?;
                }
                self.program
                    .load_window(arena, views[run_index % views.len()].view(window.view()))?;
            }
            self.run_batch(run_indices.len())?;
            for (run_index, arena) in run_indices.zip(&self.arenas) {
                let logits =
                    views[run_index % views.len()].inverse().view(self.program.logits(arena));
                stream.blend_logits(run_index / views.len(), Logits::F32(logits), 1)?;
            }
        }
        Ok(())
    }

    fn describe(&self) -> String {
        self.program.isa.to_string()
    }

    fn profile_layers(&mut self, window: ArrayView4<f32>) -> Result<Profile> {
        (0..3).try_for_each(|_| self.predict(window).map(drop))?;
        let layers = self.program.layer_profiles.iter().zip(&self.arenas[0].min_seconds);
        let layers =
            layers.map(|(layer, &seconds)| LayerProfile { seconds, ..layer.clone() }).collect();
        Ok(Profile { layers, peak_flops: peak_flops::measure_peak_flops(self.program.isa)? })
    }

    fn batch_size(&self) -> usize {
        // The current pool may have fewer threads than the pool in which the engine was created.
        self.arenas.len().min(rayon::current_num_threads())
    }

    fn pending_host_bytes(&self) -> usize {
        let untouched_arenas =
            self.arenas[..self.batch_size()].iter().filter(|arena| arena.min_seconds.is_empty());
        let scratch = self.program.scratch_lens().filter(|_| self.arenas[0].min_seconds.is_empty());
        let lens = untouched_arenas.map(|_| self.program.arena_len()).chain(scratch);
        lens.map(|len| (len * size_of::<f32>()).next_multiple_of(HUGE_PAGE_BYTES)).sum()
    }

    fn reduce_batch_size(&mut self) -> Result<bool> {
        let count = self.batch_size();
        self.arenas.truncate((count / 2).max(1));
        Ok(count > 1)
    }
}

impl Predictor for CpuEngine {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>> {
        self.program.load_window(&mut self.arenas[0], window)?;
        self.run_batch(1)?;
        Ok(self.program.logits(&self.arenas[0]))
    }
}
