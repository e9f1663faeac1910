//! The `pinlane` command as a library, so that the Python package can offer it too.

mod clean;
mod load;

use std::ffi::OsString;
use std::io::{self, Write};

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
    /// Measure how fast this machine can feed a dataset
    Load(load::Load),
    /// Remove the names that this user's killed processes have left
    Clean,
    /// Make batches for `pinlane load`, which starts this itself
    #[command(hide = true)]
    Worker(load::Data),
}

/// Runs the command line `args`, whose first item is the program's name, and returns the exit code:
/// 0 for success, 1 for a failure and 2 for wrong usage.
///
/// `own_command` is the program and the arguments that lead to this function again, such as
/// `python -m pinlane`; workers are started with it. If it is empty, they run this executable.
pub fn run(args: impl IntoIterator<Item = OsString>, own_command: &[OsString]) -> u8 {
    let arguments = match Arguments::try_parse_from(args) {
        Ok(arguments) => arguments,
        Err(message) => {
            let _ = message.print();
            return if message.use_stderr() { 2 } else { 0 };
        }
    };
    let out = &mut io::stdout();
    let outcome = match arguments.action {
        Action::Load(load) => load.run(own_command, out),
        Action::Clean => clean::run(out),
        Action::Worker(data) => data.serve(),
    };
    match outcome.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => 0,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            1
        }
    }
}
