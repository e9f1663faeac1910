//! No worker outlives its loader.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use loader_tests::{Mishap, Spec, number};
use test_support::Child;
use test_support::process::{self, is_running};

use crate::support::*;

/// Starts a parent, and reads the process ids of its two workers.
fn parent_and_workers(command: &mut Command) -> (Child, Vec<u32>) {
    let mut parent = Child::spawn(command.stderr(Stdio::piped()));
    let pids: Vec<u32> = (0..2).map(|_| parent.hear().parse().unwrap()).collect();
    assert!(pids[0] != pids[1] && pids.iter().all(|&pid| is_running(pid)));
    (parent, pids)
}

/// The workers' own code would keep them for [`PATIENCE`].
fn assert_they_leave_quietly(mut parent: Child, workers: &[u32]) {
    let start = Instant::now();
    eventually(|| !workers.iter().any(|&pid| is_running(pid)));
    assert!(start.elapsed() < PATIENCE / 3);
    assert_eq!(parent.errors(), "");
}

/// After their first batch, both workers are stuck. The state makes them take turns.
fn stuck(directory: &Path) -> Spec {
    let never = Mishap::WaitFor(directory.join("never"));
    let spec = Spec::numbers(80).stateful().logged(&directory.join("log"));
    spec.with(8, never.clone()).with(12, never)
}

#[test]
fn workers_inside_user_code_end_with_their_parent_however_it_ends() {
    for is_killed in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let (mut parent, workers) =
            parent_and_workers(&mut actor("idle", &stuck(directory.path())));
        eventually(|| {
            [8, 12]
                .iter()
                .all(|at| read_log(&directory.path().join("log")).contains(at))
        });
        match is_killed {
            true => parent.kill(),
            false => parent.close_input(),
        }
        assert_they_leave_quietly(parent, &workers);
    }
}

#[test]
fn idle_workers_end_with_their_killed_parent() {
    let (mut parent, workers) =
        parent_and_workers(&mut actor("idle", &Spec::numbers(8).stateful()));
    parent.kill();
    assert_they_leave_quietly(parent, &workers);
}

#[test]
fn workers_that_are_building_their_dataset_end_with_their_killed_parent() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = actor("build-for-ever", &Spec::numbers(8));
    let (mut parent, workers) = parent_and_workers(command.arg(directory.path().join("never")));
    parent.kill();
    assert_they_leave_quietly(parent, &workers);
}

#[test]
fn workers_whose_parent_went_before_they_served_say_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let gate = directory.path().join("gate");
    let (mut parent, workers) =
        parent_and_workers(actor("serve-late", &Spec::numbers(8)).arg(&gate));
    parent.kill();
    std::fs::File::create(gate).unwrap();
    assert_they_leave_quietly(parent, &workers);
}

#[test]
fn workers_persist_across_epochs_and_are_reaped_even_when_stopped() {
    let mut loader = start(
        builder(),
        Workers::Processes(2),
        &Spec::numbers(8).stateful(),
    );
    let mut pids = |epoch| -> Vec<u32> {
        let batches = loader.epoch(epoch);
        batches
            .map(|batch| number(&batch.unwrap(), "pid") as u32)
            .collect()
    };
    let workers = pids(0);
    assert_eq!(pids(1), workers);
    process::pause(workers[0]);
    drop(loader);
    assert!(!workers.into_iter().any(process::exists));
}

#[test]
fn a_stuck_thread_does_not_hold_up_the_loaders_end() {
    let directory = tempfile::tempdir().unwrap();
    let mut loader = start(builder(), Workers::Threads(2), &stuck(directory.path()));
    next(&mut loader);
    eventually(|| read_log(&directory.path().join("log")).contains(&8));
    let start = Instant::now();
    drop(loader);
    assert!(start.elapsed() < PATIENCE / 3);
}

#[test]
fn a_start_that_times_out_names_the_worker() {
    let command = actor("sleep", &Spec::numbers(1));
    let started = builder()
        .timeout(Duration::from_millis(50))
        .command(1, command);
    assert_error(
        started,
        pinlane::ErrorKind::Timeout,
        &["worker 0", "has not called `serve`"],
    );
}

/// A stopped worker cannot watch its link, so only the job object can end it.
#[cfg(windows)]
#[test]
fn stopped_workers_end_with_their_killed_parent() {
    let (mut parent, workers) =
        parent_and_workers(&mut actor("idle", &Spec::numbers(8).stateful()));
    workers.iter().copied().for_each(process::pause);
    parent.kill();
    assert_they_leave_quietly(parent, &workers);
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_can_neither_use_nor_end_the_loader() {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    for workers in [Workers::Processes(2), Workers::Threads(2)] {
        let mut loader = start(builder(), workers, &Spec::numbers(80));
        let mut batches = vec![next(&mut loader).unwrap()];
        // SAFETY: the child only allocates, which the C library makes safe, and then exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let kind = loader.next_batch().err().map(|error| error.kind());
                drop(loader);
                pinlane::internal::process::exit_now(i32::from(
                    kind != Some(pinlane::ErrorKind::Forked),
                ));
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
            }
        }
        batches.extend(rest_of_epoch(&mut loader));
        assert_eq!(indices(&batches), all(80));
    }
}
