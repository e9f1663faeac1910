//! What the cross-process tests share. Whatever goes wrong here panics, and so fails the test.

mod child;
mod command;
#[cfg(target_os = "linux")]
pub mod linux;
pub mod manual;
pub mod pattern;
pub mod process;
mod role;
pub mod store;
#[cfg(windows)]
pub mod windows;

pub use child::Child;
pub use command::{program, this_program, this_test};
pub use role::{Role, hang, hear_parent, tell_parent};

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};

/// Long enough for anything that will happen at all, on a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for a condition that another thread or process brings about.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Says that the calling test cannot run here, past the test runner's capture of output.
pub fn report_skipped(why: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// Asserts that a call failed with this kind, and with each of `parts` in its message.
#[track_caller]
pub fn assert_error<T: Debug>(
    result: pinlane::Result<T>,
    kind: pinlane::ErrorKind,
    parts: &[&str],
) {
    let error = result.expect_err("the call should fail");
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(
            error.to_string().contains(part),
            "{part:?} is not in: {error}"
        );
    }
}
