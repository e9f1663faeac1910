//! `pinlane load` in a small container, and with a worker killed.

use std::process::{Command, Stdio};

use test_support::eventually;
use test_support::linux::{can_run, with_own_shm};

use crate::support::{assert_fails, json, pinlane};

#[test]
fn batches_larger_than_dev_shm_load_unless_it_is_insisted_on() {
    let wrapper = with_own_shm("4m");
    if !can_run(&wrapper) {
        return;
    }
    let load = |backing| {
        let mut command = Command::new(wrapper[0]);
        command
            .args(&wrapper[1..])
            .arg(env!("CARGO_BIN_EXE_pinlane"));
        command.args("load --samples 256 --batch-size 64 --workers 2 --backing".split(' '));
        command.arg(backing);
        command
    };
    assert_eq!(json(&mut load("auto"))["samples"], 256);
    assert_fails(&mut load("shm"), 1, &["9633792 bytes", "free"]);
}

#[test]
fn a_killed_worker_ends_the_command_with_its_signal() {
    let mut command = pinlane("load good/label.npy --workers 1 --epochs 1000000000000");
    let mut load = test_support::Child::spawn(command.stderr(Stdio::piped()));
    let children = format!("/proc/{0}/task/{0}/children", load.id());
    let mut worker = String::new();
    eventually(|| {
        worker = std::fs::read_to_string(&children).unwrap().trim().into();
        !worker.is_empty()
    });
    test_support::process::kill(worker.parse().unwrap());
    assert_eq!(load.wait().code(), Some(1));
    let message = load.errors();
    assert!(
        message.contains(&format!("worker 0 (pid {worker}) ended with signal 9")),
        "{message}"
    );
}

#[test]
fn no_memory_for_the_built_in_images_is_an_error_and_no_abort() {
    for workers in ["0", "1"] {
        let mut command = Command::new("sh");
        let script = r#"ulimit -d 100000 && exec "$0" load --device cpu --workers "$1""#;
        command.args(["-c", script, env!("CARGO_BIN_EXE_pinlane"), workers]);
        assert_fails(&mut command, 1, &["bytes for the built-in images"]);
    }
}

#[test]
fn a_batch_beyond_the_machines_memory_is_an_error_with_or_without_workers() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let kibibytes: usize = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    // An image has 147 KiB.
    let samples = kibibytes / 100;
    for workers in [0, 1] {
        let sizes = format!("--samples {samples} --batch-size {samples}");
        let mut command = pinlane(&format!("load --device cpu --workers {workers} {sizes}"));
        assert_fails(&mut command, 1, &["bytes are wanted", "available"]);
    }
}

#[test]
fn output_that_cannot_be_written_is_not_taken_for_a_lack_of_shared_memory() {
    for arguments in ["load good/label.npy --device cpu", "probe"] {
        let full = std::fs::File::create("/dev/full").unwrap();
        assert_fails(pinlane(arguments).stdout(full), 1, &["standard output"]);
    }
}
