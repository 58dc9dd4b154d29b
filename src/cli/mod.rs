//! The `slabwise` executable. It parses arguments, calls `commands` and prints the results.

mod args;
mod flags;
mod nnunet;
mod signals;

use std::{ffi::OsString, path::Path, process::ExitCode};

use clap::{CommandFactory, Parser};

use self::{
    args::{Cli, CliCommand},
    flags::{Flags, format_options_as_flags},
    signals::SignalHandler,
};
use crate::{
    batch::RunStatus,
    commands::{
        Command, RunObserver,
        console::{Console, write_stdout},
        doctor::{Diagnostic, DiagnosticStatus, run_benchmarks, run_diagnostics},
        inspect::inspect,
        run_command,
    },
    error::Result,
    graph::reference_networks::REFERENCE_NETWORKS,
};

/// The exit status if some case or check failed.
const EXIT_PARTIAL_FAILURE: u8 = 1;
/// The exit status if the command could not start or continue.
const EXIT_ERROR: u8 = 2;

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    run_arguments(std::env::args_os()).into()
}

/// Returns the exit status. After a signal, it is 128 plus the signal number.
pub(crate) fn run_arguments(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command } =
        Cli::parse_from(nnunet::normalize_single_dash_flags(arguments.into_iter()));
    let result = match command {
        CliCommand::Predict(Flags(options)) => {
            run_and_print(&options.command, create_console(options.quiet))
        }
        CliCommand::Validate(Flags(options)) => {
            run_and_print(&options.command, create_console(options.quiet))
        }
        CliCommand::Score(Flags(options)) => {
            run_and_print(&options.command, create_console(options.quiet))
        }
        CliCommand::NnunetPredict(args) => {
            let mut console = create_console(args.disable_progress_bar);
            console.message_formatter = nnunet::format_options_as_nnunet_flags;
            args.to_options().and_then(|options| run_and_print(&options, console))
        }
        CliCommand::Inspect { path } => {
            inspect(&path, &mut create_console(false), write_stdout).map(to_exit_status)
        }
        CliCommand::Status { output } => print_status(&output).map(to_exit_status),
        CliCommand::Doctor { benchmark } => print_diagnostics(benchmark).map(to_exit_status),
        CliCommand::Completions { shell } => {
            let mut script = vec![];
            clap_complete::generate(shell, &mut Cli::command(), "slabwise", &mut script);
            write_stdout(String::from_utf8_lossy(&script)).map(|()| 0)
        }
    };
    result.unwrap_or_else(|error| {
        create_console(false).on_error(&error);
        EXIT_ERROR
    })
}

fn to_exit_status(is_success: bool) -> u8 {
    if is_success { 0 } else { EXIT_PARTIAL_FAILURE }
}

fn create_console(is_quiet: bool) -> Console {
    let mut console = Console::new(is_quiet);
    console.message_formatter = format_options_as_flags;
    console
}

/// Runs a command that processes cases, and returns the exit status.
fn run_and_print(command: &dyn Command, mut console: Console) -> Result<u8> {
    let signals = SignalHandler::install(&command.get_run_options().cancellation)?;
    let result = run_command(command, &mut console).and_then(|mut summary| {
        console.clear_bars();
        if let Err(error) = summary.scores.iter().try_for_each(write_stdout) {
            console.on_error(&error);
            summary.failures.push(error.to_string());
        }
        console.print_summary(&summary)?;
        Ok(to_exit_status(summary.failures.is_empty()))
    });
    match signals.get_exit_status() {
        Some(status) if !matches!(result, Ok(0)) => {
            console.print_cancellation();
            Ok(status)
        }
        _ => Ok(result.unwrap_or_else(|error| {
            console.clear_bars();
            console.on_error(&error);
            EXIT_ERROR
        })),
    }
}

/// Returns whether all cases of the runs into `output_directory` are complete.
fn print_status(output_directory: &Path) -> Result<bool> {
    let RunStatus { completed_count, total_seconds, failures, not_started, outdated, notes } =
        RunStatus::read(output_directory)?;
    notes.iter().for_each(|note| create_console(false).on_info(note));
    for case in &outdated {
        write_stdout(format_args!(
            "outdated     {case}: its input or ground truth has changed or is missing\n"
        ))?;
    }
    for message in &failures {
        write_stdout(format_args!("failed       {}\n", format_options_as_flags(message)))?;
    }
    for case in &not_started {
        write_stdout(format_args!("not started  {case}\n"))?;
    }
    let mut counts = format!(
        "{completed_count} done, {} failed, {} not started",
        failures.len(),
        not_started.len()
    );
    if !outdated.is_empty() {
        counts += &format!(", {} outdated", outdated.len());
    }
    write_stdout(format_args!(
        "{counts}; the completed cases took {total_seconds:.1} s, summed over all stages\n"
    ))?;
    Ok(failures.is_empty() && not_started.is_empty() && outdated.is_empty())
}

/// Returns whether no self-test failed.
fn print_diagnostics(benchmark: bool) -> Result<bool> {
    let mut all_passed = true;
    let mut report = |diagnostic: Diagnostic| {
        all_passed &= diagnostic.status != DiagnosticStatus::Failed;
        write_stdout(format_options_as_flags(&format!("{diagnostic}\n")))
    };
    run_diagnostics(&mut report)?;
    if benchmark {
        run_benchmarks(&REFERENCE_NETWORKS, &mut report)?;
    }
    Ok(all_passed)
}
