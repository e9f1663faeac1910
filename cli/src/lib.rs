//! The `pinlane` command as a library, so that the Python package can offer it too. It has no
//! public API.

mod clean;
mod load;
mod probe;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::Command;

use clap::{Parser, Subcommand};

/// Moves tensor batches from worker processes to a consumer and on to its GPU.
#[derive(Parser)]
#[command(name = "pinlane", bin_name = "pinlane", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run an unchanged Python program with every torch DataLoader on pinlane
    #[command(disable_help_flag = true)]
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        program: Vec<OsString>,
    },
    /// Measure how fast this machine can feed a dataset
    Load(load::Load),
    /// Show the platform, the devices and the routes that batches would take
    Probe(probe::Probe),
    /// Remove the names that this user's killed processes have left
    Clean,
    /// Make batches for `pinlane load`, which starts this itself
    #[command(hide = true)]
    Worker(load::Data),
    /// Send batches for `pinlane probe --verify`, which starts this itself
    #[command(hide = true)]
    ProbeSender(probe::Send),
}

/// Runs the command line `args`, whose first item is the program's name, and returns the exit code:
/// 0 for success, 1 for a failure and 2 for wrong usage.
///
/// `own_command` is the program and the arguments that lead to this function again, such as
/// `python -m pinlane`; workers are started with it. If it is empty, they run this executable.
#[doc(hidden)]
pub fn run(args: impl IntoIterator<Item = OsString>, own_command: &[OsString]) -> u8 {
    let arguments = match Arguments::try_parse_from(args) {
        Ok(arguments) => arguments,
        Err(message) => {
            let _ = message.print();
            return if message.use_stderr() { 2 } else { 0 };
        }
    };
    // One write, so that the reports of several ranks do not mix.
    let out = &mut Vec::new();
    let outcome = match arguments.action {
        // The Python package answers this itself, before it comes here.
        Action::Run { .. } => Err(pinlane::Error::new(
            pinlane::ErrorKind::Unsupported,
            "`run` belongs to the Python package: install that, and use `python -m pinlane run`",
        )),
        Action::Load(load) => load.run(own_command, out),
        Action::Probe(probe) => probe.run(own_command, out),
        Action::ProbeSender(sender) => sender.run(),
        Action::Clean => clean::run(out),
        Action::Worker(data) => data.serve(),
    };
    let mut stdout = io::stdout();
    let written = stdout.write_all(out).and_then(|()| stdout.flush());
    let unwritten = |error| pinlane::Error::from(error).context("cannot write to standard output");
    match outcome.and(written.map_err(unwritten)) {
        Ok(()) => 0,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            1
        }
    }
}

/// A command that leads to [`run`] in a new process.
fn command_for(own_command: &[OsString]) -> pinlane::Result<Command> {
    let unknown = |error| pinlane::Error::from(error).context("cannot find this program");
    let mut command = match own_command.first() {
        Some(program) => Command::new(program),
        None => Command::new(std::env::current_exe().map_err(unknown)?),
    };
    command.args(own_command.iter().skip(1));
    Ok(command)
}
