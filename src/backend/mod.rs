//! Backends, which compile a graph into an engine that runs it on windows.

mod benchmark;
mod candle;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod module;
#[cfg(feature = "cuda")]
mod pipeline;
mod precision;
mod profile;
mod self_test;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use candle_core::Device;

#[cfg(feature = "cuda")]
pub use self::cuda::Cuda;
pub(crate) use self::{
    benchmark::{BenchmarkResult, run_benchmark},
    engine::{Engine, check_window_shape},
    profile::Profile,
    self_test::SelfTestReport,
};
pub use self::{module::ModulePredictor, precision::Precision};
use crate::{error::Result, graph::Graph};

/// The implementation and device that run a model's network.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Backend {
    /// The optimized CPU kernels, which run on the threads of the current rayon pool.
    #[default]
    Cpu,
    /// Portable candle operations on any candle device. This backend is slow on a CPU; it is the
    /// reference that the other backends are tested against.
    Candle(Device),
    /// NVIDIA GPUs, using slabwise's CUDA kernels. Requires the `cuda` feature.
    #[cfg(feature = "cuda")]
    Cuda(Cuda),
}

impl Backend {
    /// Compiles `graph`. `view_count` is the maximum number of views (flips for test-time
    /// augmentation) of the window streams that the engine will run.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn compile(&self, graph: Graph, view_count: usize) -> Result<Box<dyn Engine>> {
        Ok(match self {
            Backend::Cpu => Box::new(cpu::CpuEngine::new(graph, cpu::Isa::best())?),
            Backend::Candle(device) => Box::new(candle::CandleEngine::new(graph, device)?),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => Box::new(cuda.compile(graph, view_count)?),
        })
    }
}

/// Runs the self-test for each instruction set of this CPU, and returns its name and report.
pub(crate) fn run_cpu_self_tests() -> impl Iterator<Item = (String, Result<SelfTestReport>)> {
    cpu::Isa::available().into_iter().map(|isa| {
        let report = self_test::run_self_test(Precision::F32, &|graph, _| {
            Ok(Box::new(cpu::CpuEngine::new(graph, isa)?))
        });
        (isa.to_string(), report)
    })
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Backend::Cpu => cpu::Isa::best().fmt(f),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.fmt(f),
            Backend::Candle(device) => f.write_str(&candle::describe_device(device)),
        }
    }
}
