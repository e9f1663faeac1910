//! Commands that also work when the tests run under an emulator.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, thread};

/// Starts an executable of this target, through the emulator in `TEST_RUNNER` if there is one.
pub fn program(program: impl AsRef<OsStr>) -> Command {
    let runner = env::var("TEST_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace();
    let Some(emulator) = words.next() else {
        return Command::new(program);
    };
    let mut command = Command::new(emulator);
    command.args(words).arg(program);
    command
}

/// Starts this executable.
pub fn this_program() -> Command {
    program(env::current_exe().expect("find this executable"))
}

/// Runs the calling test alone. Call it on the test's own thread.
pub fn this_test() -> Command {
    let thread = thread::current();
    let name = thread.name().expect("the test's thread bears its name");
    let mut command = this_program();
    command.args([name, "--exact", "--nocapture", "--include-ignored"]);
    command
}
