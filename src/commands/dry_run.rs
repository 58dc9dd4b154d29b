//! Estimates the work, memory and time of a run without doing it.

use std::{fmt, time::Duration};

use indicatif::HumanDuration;

use crate::{
    batch::{PlannedCase, RunPlan},
    error::{Result, join_display, pluralize},
    model::Model,
    system::memory::{format_mib, read_peak_bytes},
};

/// The time that one core takes to read, label and write one voxel of a file.
const SECONDS_PER_VOXEL: f64 = 2e-8;
/// The time that one core takes to blend one logit of a window.
const SECONDS_PER_LOGIT: f64 = 1e-9;

/// The result of a dry run. `Display` formats it as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunEstimate {
    /// The cases that the run would process.
    pub cases: Vec<CaseEstimate>,
    /// The peak resident memory of the process.
    pub peak_bytes: usize,
    /// The wall time, extrapolated from one timed window.
    pub duration: Duration,
}

/// The estimate for one case of a dry run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseEstimate {
    /// The name of the case.
    pub name: String,
    /// The image size as (depth, height, width).
    pub size: [usize; 3],
    /// The number of windows.
    pub window_count: usize,
    /// The number of strips in which the cross-section is swept.
    pub strip_count: usize,
    /// The peak resident memory of the process if this case runs alone.
    pub peak_bytes: usize,
}

pub fn estimate_run(run_plan: &RunPlan, model: &mut Model) -> Result<RunEstimate> {
    let RunPlan { planned, schedule, budget, .. } = run_plan;
    // Loading the model may have taken more memory than any case will.
    let peak_bytes =
        budget.estimate_process_bytes(schedule.peak_bytes).max(read_peak_bytes().unwrap_or(0));
    let estimate_case = |PlannedCase { case, plan, .. }: &PlannedCase| CaseEstimate {
        name: case.name(),
        size: plan.size,
        window_count: plan.window_count,
        strip_count: plan.strip_count,
        peak_bytes: budget.estimate_process_bytes(plan.memory.max_bytes()),
    };
    let cases: Vec<_> = planned.iter().map(estimate_case).collect();

    let thread_count = rayon::current_num_threads() as f64;
    let logit_count =
        model.recipe().tiling.window.iter().product::<usize>() * model.spec().blended_channel_count;
    let network_seconds =
        if cases.is_empty() { 0.0 } else { model.measure_window_time()?.as_secs_f64() };
    let window_seconds = network_seconds + logit_count as f64 * SECONDS_PER_LOGIT / thread_count;
    let prediction_count: usize = planned.iter().map(|case| case.plan.prediction_count).sum();
    let voxel_count: usize = cases.iter().map(|case| case.size.iter().product::<usize>()).sum();
    let seconds = prediction_count as f64 * window_seconds
        + voxel_count as f64 * SECONDS_PER_VOXEL / thread_count;
    Ok(RunEstimate { cases, peak_bytes, duration: Duration::from_secs_f64(seconds) })
}

impl fmt::Display for RunEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.cases.iter().map(|case| case.name.chars().count()).fold(4, usize::max);
        writeln!(f, "{:width$}  {:>17}  windows  strips     memory", "case", "size")?;
        for CaseEstimate { name, size, window_count, strip_count, peak_bytes } in &self.cases {
            let size = join_display(size.iter().rev().take(2 + usize::from(size[0] > 1)), "×");
            let memory = format_mib(*peak_bytes);
            writeln!(
                f,
                "{name:width$}  {size:>17}  {window_count:7}  {strip_count:6}  {memory:>9}"
            )?;
        }
        let time = match self.duration.as_secs_f64() {
            seconds @ ..120.0 => format!("{seconds:.0} seconds"),
            _ => HumanDuration(self.duration).to_string(),
        };
        writeln!(
            f,
            "{} to do, with {}; peak memory {}; about {time}",
            pluralize(self.cases.len(), "case"),
            pluralize(self.cases.iter().map(|case| case.window_count).sum(), "window"),
            format_mib(self.peak_bytes),
        )
    }
}
