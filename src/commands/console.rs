//! An observer that prints a run: results to stdout, and progress and errors to stderr.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    path::Path,
    time::{Duration, Instant},
};

use documented::DocumentedFieldsOpt;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{
    RunObserver, RunSummary,
    option_field::{OptionField, Options, describe_fields},
};
use crate::{
    error::{Error, Result, join_display, pluralize},
    system::memory::{format_mib, read_peak_bytes},
};

/// The minimum time between two progress lines for one group of cases, if stderr is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Writes to stdout. A closed pipe, as after `head`, is not an error.
pub fn write_stdout(text: impl Display) -> Result<()> {
    match write!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The options of a command, with those of the console.
#[derive(Default, DocumentedFieldsOpt)]
pub struct ConsoleOptions<T> {
    pub command: T,
    /// Print no progress and no summary line. Errors and warnings are still printed
    pub quiet: bool,
}

impl<T: Options> Options for ConsoleOptions<T> {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = describe_fields! { self; quiet => switch(), };
        fields[0].heading = Some("Run");
        fields.splice(0..0, self.command.list_fields());
        fields
    }
}

pub struct Console {
    /// Whether progress, informational messages and the summary line are suppressed.
    is_quiet: bool,
    /// False for Python, where errors are raised instead.
    pub prints_errors: bool,
    /// Rewrites the option names in a message for the caller's interface.
    pub message_formatter: fn(&str) -> String,
    start_time: Instant,
    last_log_time: Instant,
    bars: MultiProgress,
    case_bar: ProgressBar,
    window_bar: ProgressBar,
    completed_count: usize,
}

impl Console {
    pub fn new(is_quiet: bool) -> Console {
        let target =
            if is_quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        Console {
            is_quiet,
            prints_errors: true,
            message_formatter: str::to_owned,
            start_time: Instant::now(),
            last_log_time: Instant::now(),
            bars: MultiProgress::with_draw_target(target),
            case_bar: ProgressBar::hidden(),
            window_bar: ProgressBar::hidden(),
            completed_count: 0,
        }
    }

    /// Writes a line above the progress bars. A failure is ignored, since it cannot be reported.
    fn write_stderr(&self, line: impl Display) {
        let line = self.format_message(&line.to_string());
        self.bars.suspend(|| _ = writeln!(io::stderr(), "{line}"));
    }

    fn print_info(&self, line: impl Display) {
        if !self.is_quiet {
            self.write_stderr(line);
        }
    }

    /// Prints a line with the elapsed time if stderr is not a terminal, where bars are hidden.
    fn log_progress(&mut self, line: impl Display) {
        if !io::stderr().is_terminal() {
            self.print_info(format_args!(
                "[{:7.1} s] {line}",
                self.start_time.elapsed().as_secs_f64()
            ));
            self.last_log_time = Instant::now();
        }
    }

    fn add_bar(&self, unit: &str) -> ProgressBar {
        let template = format!("{{bar:30}} {{pos}}/{{len}} {unit}, {{eta}} left  {{wide_msg}}");
        let style = ProgressStyle::with_template(&template).expect("the template is valid");
        self.bars.add(ProgressBar::new(0).with_style(style))
    }

    pub fn clear_bars(&self) {
        [&self.window_bar, &self.case_bar].into_iter().for_each(ProgressBar::finish_and_clear);
    }

    pub fn print_cancellation(&self) {
        self.clear_bars();
        self.write_stderr(format_args!(
            "stopped, with {} done",
            pluralize(self.completed_count, "case")
        ));
    }

    /// Prints the estimate of a dry run, or else the summary line.
    pub fn print_summary(&self, summary: &RunSummary) -> Result<()> {
        self.clear_bars();
        if let Some(estimate) = &summary.estimate {
            return write_stdout(estimate);
        }
        let failures = match summary.failures.len() {
            0 => String::new(),
            count => format!(", {count} failed"),
        };
        let stage_times = summary
            .stage_times
            .iter()
            .map(|(stage, time)| format!("{stage} {:.2}", time.as_secs_f64()));
        self.print_info(format_args!(
            "{} done{failures} on {}, {}, in {:.2} s ({}){}",
            pluralize(summary.completed_count, "case"),
            summary.device,
            pluralize(summary.thread_count, "thread"),
            self.start_time.elapsed().as_secs_f64(),
            join_display(stage_times, ", "),
            read_peak_bytes()
                .map_or(String::new(), |bytes| format!("; peak memory {}", format_mib(bytes))),
        ));
        Ok(())
    }
}

impl RunObserver for Console {
    fn on_model_loaded(
        &mut self,
        device: &str,
        rejected_gpus: &[Error],
        recipe_path: Option<&Path>,
    ) {
        let recipe = recipe_path.map_or("the model has no recipe file".into(), |path| {
            format!("the recipe is {}", path.display())
        });
        let reason = match rejected_gpus {
            [] => String::new(),
            errors => format!(", since {}", join_display(errors, "; and ")),
        };
        self.print_info(format_args!("using {device}{reason}; {recipe}"));
    }

    fn on_start(&mut self, case_count: usize) {
        if case_count > 1 {
            self.case_bar = self.add_bar("cases");
        }
        self.case_bar.set_length(case_count as u64);
    }

    fn on_progress(&mut self, case_name: &str, completed: usize, total: usize) {
        if self.window_bar.length().is_none() {
            self.window_bar = self.add_bar("windows");
        }
        if completed == 0 {
            self.window_bar.set_message(case_name.to_owned());
            self.window_bar.set_length(total as u64);
            self.window_bar.reset();
        }
        self.window_bar.set_position(completed as u64);
        if self.last_log_time.elapsed() >= LOG_INTERVAL {
            self.log_progress(format_args!("{case_name}: {completed}/{total} windows"));
        }
    }

    fn on_case_finished(&mut self, case_name: &str, error: Option<&Error>) {
        self.case_bar.inc(1);
        if let Some(error) = error {
            return self.on_error(error);
        }
        self.completed_count += 1;
        let finished_count = self.case_bar.position();
        let case_count = self.case_bar.length().unwrap_or(0);
        self.log_progress(format_args!("{finished_count}/{case_count} {case_name}"));
    }

    fn on_error(&mut self, error: &Error) {
        if self.prints_errors {
            self.write_stderr(format_args!("error: {error}"));
        }
    }

    fn on_warning(&mut self, message: &str) {
        self.write_stderr(format_args!("warning: {message}"));
    }

    fn on_info(&mut self, message: &str) {
        self.print_info(message);
    }

    fn on_profile(&mut self, table: &str) -> Result<()> {
        self.bars.suspend(|| write_stdout(table))
    }

    fn format_message(&self, message: &str) -> String {
        (self.message_formatter)(message)
    }
}
