//! The loader's descriptor.

use std::time::Duration;

use loader_tests::{Mishap, Seen, Spec};
use pinlane::{ErrorKind, Result, Wait};
use pinlane_loader::{Loader, OnWorkerDeath};
use test_support::process::is_readable;

use crate::support::*;

/// As an event loop gets it: the only waits are on the descriptor.
fn polled(loader: &mut Loader) -> Result<Option<Seen>> {
    loop {
        let descriptor = loader.raw_descriptor().unwrap();
        match loader.next_batch_within(Wait::Never) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                assert!(is_readable(descriptor, PATIENCE), "{error}");
            }
            next => return Ok(next?.as_ref().map(Seen::of)),
        }
    }
}

#[test]
fn an_event_loop_gets_every_batch_also_across_deaths() {
    for in_order in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let spec = Spec::numbers(60).with(9, Mishap::Kill);
        let spec = spec.with(41, Mishap::Exit(3)).once(directory.path());
        let options = builder().in_order(in_order).prefetch_epochs(true);
        let options = options.on_worker_death(OnWorkerDeath::Respawn);
        let mut loader = start(options, Workers::Processes(2), &spec);
        for _ in 0..3 {
            let epoch: Vec<_> = std::iter::from_fn(|| polled(&mut loader).unwrap()).collect();
            assert_eq!(sorted(indices(&epoch)), all(60));
        }
        assert_eq!(loader.stats().respawns, 2);
    }
}

#[test]
fn a_death_wakes_the_event_loop() {
    let spec = Spec::numbers(8).with(0, Mishap::Kill);
    let mut loader = start(builder(), Workers::Processes(1), &spec);
    assert_eq!(polled(&mut loader).unwrap_err().kind(), ErrorKind::PeerDied);
}

#[test]
fn the_descriptor_is_quiet_while_only_later_batches_are_there() {
    let directory = tempfile::tempdir().unwrap();
    let (gate, log) = (directory.path().join("gate"), directory.path().join("log"));
    let spec = Spec::numbers(16).with(0, Mishap::WaitFor(gate.clone()));
    let mut loader = start(builder(), Workers::Threads(2), &spec.logged(&log));
    let descriptor = loader.raw_descriptor().unwrap();
    eventually(|| {
        let error = loader.next_batch_within(Wait::Never).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        // The other worker has sent batch 1, since it has gone on to batch 3.
        read_log(&log).contains(&15) && !is_readable(descriptor, Duration::from_millis(50))
    });
    std::fs::write(gate, "").unwrap();
    assert!(is_readable(descriptor, PATIENCE));
    assert_eq!(polled(&mut loader).unwrap().unwrap().indices, all(4));
}

#[test]
fn a_loader_without_workers_has_no_descriptor() {
    let loader = start(builder(), Workers::None, &Spec::numbers(4));
    assert_eq!(loader.raw_descriptor(), None);
}
