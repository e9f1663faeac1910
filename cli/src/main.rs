//! The `pinlane` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    pinlane_cli::run(std::env::args_os(), &[]).into()
}
