//! Every Rust block of the README and of `docs`, as a test that is named after its page and line.
//!
//! A block is statements, in which `?` works, or a program with a `main`, or `#[test]` functions.
//! It runs in a process of its own, on the simulated driver, in a folder that has the files of
//! [`files`]. The public names of both crates are in scope. Words after `rust` change this:
//!
//! | Word | The block |
//! |---|---|
//! | `continued` | goes on in the scope of the page's previous block |
//! | `alongside` | is one more process, which runs at the same time as the previous block |
//! | `no_run` | is only compiled |

#![cfg(target_os = "linux")]

mod files;

use std::env;
use std::process::ExitCode;

use pinlane_loader::DatasetResult;
use sim_harness::{Profile, Simulator};
use test_support::{Child, this_test};

#[allow(unused, redundant_semicolons, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod snippets {
    use pinlane::*;
    use pinlane_loader::*;

    include!(concat!(env!("OUT_DIR"), "/snippets.rs"));
}

const SUCCESS: ExitCode = ExitCode::SUCCESS;

/// Tells a child, and the workers that it starts, which process of the program it is.
const PROCESS: &str = "MANUAL_PROCESS";

/// Runs the processes of one program at the same time.
fn run(processes: &[fn() -> DatasetResult]) {
    if let Ok(number) = env::var(PROCESS) {
        return processes[number.parse::<usize>().unwrap()]().unwrap();
    }
    let (machine, folder) = (Simulator::new(Profile::TwoGpus), files::folder());
    let start = |number: usize| {
        let mut command = this_test();
        command.env(PROCESS, number.to_string());
        Child::spawn(machine.apply(&mut command).current_dir(&folder))
    };
    let children: Vec<Child> = (0..processes.len()).map(start).collect();
    for child in children {
        assert!(child.output().contains("1 passed"));
    }
    machine.report().assert_clean();
}
