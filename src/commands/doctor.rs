//! The `doctor` command: lists the devices, runs each backend's self-test, and times reference networks.

use std::fmt::{self, Display};

#[cfg(feature = "cuda")]
use crate::backend::{Cuda, Precision};
use crate::{
    backend::{Backend, BenchmarkResult, SelfTestReport, run_benchmark, run_cpu_self_tests},
    error::{Result, join_display},
    graph::{optimize::optimize_graph, reference_networks::ReferenceNetwork},
};

#[derive(Clone, Copy, PartialEq)]
pub enum DiagnosticStatus {
    Passed,
    Failed,
    /// The self-test could not run, which is not a failure.
    Skipped,
    Found,
    /// The driver is absent, which is not a failure.
    Missing,
}

/// One line of the report.
pub struct Diagnostic {
    pub status: DiagnosticStatus,
    subject: String,
    detail: String,
}

impl Diagnostic {
    fn new(status: DiagnosticStatus, subject: impl Display, detail: impl Display) -> Diagnostic {
        Diagnostic { status, subject: subject.to_string(), detail: detail.to_string() }
    }

    fn from_self_test(backend: impl Display, report: Result<SelfTestReport>) -> Diagnostic {
        match report {
            Err(error) => Diagnostic::new(DiagnosticStatus::Skipped, backend, error),
            Ok(SelfTestReport { passed_count, max_error, failures }) if failures.is_empty() => {
                let detail = format!("{passed_count} checks, largest error {max_error:.0e}");
                Diagnostic::new(DiagnosticStatus::Passed, backend, detail)
            }
            Ok(report) => Diagnostic::new(
                DiagnosticStatus::Failed,
                backend,
                join_display(report.failures, "; "),
            ),
        }
    }
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            DiagnosticStatus::Passed => "ok",
            DiagnosticStatus::Failed => "FAILED",
            DiagnosticStatus::Skipped => "skipped",
            DiagnosticStatus::Found => "found",
            DiagnosticStatus::Missing => "missing",
        };
        write!(f, "{status:<8} {}: {}", self.subject, self.detail)
    }
}

/// Passes each result to `report` as soon as it is known.
pub fn run_diagnostics(report: &mut dyn FnMut(Diagnostic) -> Result<()>) -> Result<()> {
    for (backend, self_test) in run_cpu_self_tests() {
        report(Diagnostic::from_self_test(backend, self_test))?;
    }
    run_cuda_diagnostics(report)
}

/// Times each of `networks` on the CPU and on each usable GPU, whose logits are also compared
/// with the CPU's.
pub fn run_benchmarks(
    networks: &[ReferenceNetwork],
    report: &mut dyn FnMut(Diagnostic) -> Result<()>,
) -> Result<()> {
    use std::env::consts::{ARCH, OS};
    let system = format!("{OS} on {ARCH}, {} threads", rayon::current_num_threads());
    report(Diagnostic::new(
        DiagnosticStatus::Found,
        concat!("slabwise ", env!("CARGO_PKG_VERSION")),
        system,
    ))?;
    let gpus = open_gpus();
    for network in networks {
        let mut graph = (network.build)();
        optimize_graph(&mut graph)?;
        let get_subject = |backend: &Backend| format!("{} on {backend}", network.name);
        let expected = run_benchmark(&Backend::Cpu, &graph)?;
        report(Diagnostic::new(
            DiagnosticStatus::Passed,
            get_subject(&Backend::Cpu),
            format_speed(&expected),
        ))?;
        for gpu in &gpus {
            let (status, detail) = match run_benchmark(gpu, &graph) {
                Err(error) => (DiagnosticStatus::Skipped, error.to_string()),
                Ok(result) => {
                    let comparison = result.compare_logits(&expected);
                    let (Ok(error) | Err(error)) = comparison;
                    let status =
                        comparison.map_or(DiagnosticStatus::Failed, |_| DiagnosticStatus::Passed);
                    (status, format!("{}, relative error {error:.0e}", format_speed(&result)))
                }
            };
            report(Diagnostic::new(status, get_subject(gpu), detail))?;
        }
    }
    Ok(())
}

fn format_speed(BenchmarkResult { seconds, flops, .. }: &BenchmarkResult) -> String {
    format!("{:.2} ms per window, {:.0} GFLOP/s", 1e3 * seconds, flops / seconds / 1e9)
}

/// Opens each GPU that is usable. The diagnostics have reported the others.
fn open_gpus() -> Vec<Backend> {
    cfg_select! {
        feature = "cuda" => {
            let ordinals = 0..Cuda::count().unwrap_or(0);
            ordinals.flat_map(|ordinal| Cuda::open(&[ordinal])).map(Backend::Cuda).collect()
        }
        _ => vec![],
    }
}

#[cfg(feature = "cuda")]
fn run_cuda_diagnostics(report: &mut dyn FnMut(Diagnostic) -> Result<()>) -> Result<()> {
    let driver = match Cuda::get_driver_info() {
        Ok(driver) => driver,
        Err(error) => return report(Diagnostic::new(DiagnosticStatus::Missing, "cuda", error)),
    };
    let subject = format!("driver for CUDA {}", driver.cuda_version);
    report(Diagnostic::new(DiagnosticStatus::Found, subject, driver.path.display()))?;
    for ordinal in 0..Cuda::count()? {
        match Cuda::open(&[ordinal]) {
            Ok(gpu) => {
                for cuda in Precision::ALL.map(|precision| gpu.clone().precision(precision)) {
                    report(Diagnostic::from_self_test(&cuda, cuda.run_self_test()))?;
                }
            }
            Err(error) => report(Diagnostic::new(
                DiagnosticStatus::Skipped,
                format_args!("cuda:{ordinal}"),
                error,
            ))?,
        }
    }
    Ok(())
}

#[cfg(not(feature = "cuda"))]
fn run_cuda_diagnostics(report: &mut dyn FnMut(Diagnostic) -> Result<()>) -> Result<()> {
    let error = super::device::missing_cuda_feature_error();
    report(Diagnostic::new(DiagnosticStatus::Missing, "cuda", error))
}

#[test]
fn the_benchmark_reports_the_system_and_each_network() {
    use crate::graph::synthetic::RandomGraphBuilder;
    let build = || {
        let mut builder = RandomGraphBuilder::new(0, 2, [4, 8, 8]);
        builder.add_conv3x3(0, 8);
        builder.graph
    };
    let mut report = String::new();
    run_benchmarks(&[ReferenceNetwork { name: "one layer", build }], &mut |diagnostic| {
        report += &format!("{diagnostic}\n");
        Ok(())
    })
    .unwrap();
    for expected in ["found    slabwise 0.", "ok       one layer on cpu", "ms per window"] {
        assert!(report.contains(expected) && !report.contains("FAILED"), "{report}");
    }
}
