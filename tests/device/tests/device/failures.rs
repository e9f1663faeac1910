//! Each driver call fails in turn. The result may be an error, but never a hang, a crash, a wrong
//! byte or a broken rule.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pinlane::{ErrorKind, ReceiverOptions, Route};
use sim_harness::{Outcome, Profile, Report, Simulator};

use crate::support::sample::number_of;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, PATIENCE, eventually, pinning, simulate_and_check, uploading};

const UNKNOWN: i32 = 999;
/// An error after which the context is of no more use.
const ILLEGAL_ADDRESS: i32 = 700;
const DEINITIALIZED: i32 = 4;

/// Receives until the worker is done, or until errors keep coming.
fn receive_what_comes(options: ReceiverOptions, made: Made) {
    let Ok(mut channel) = Channel::try_bind(options.expected_lanes(1)) else {
        return;
    };
    let job = Job::new(made, 8, 100_000);
    let mut worker = channel.start(&job);
    let (start, mut next, mut errors) = (Instant::now(), 0, 0);
    while errors < 5 {
        assert!(start.elapsed() < PATIENCE, "the channel hangs");
        let had_ended = worker.has_ended();
        match channel.receiver.recv_within(Duration::from_millis(50)) {
            Ok(batch) => {
                assert_eq!(number_of(&batch), next, "a batch was lost");
                _ = job
                    .sample(next)
                    .check_with(&batch, pinlane::Tensor::to_bytes);
                next += 1;
            }
            Err(error) => match error.kind() {
                ErrorKind::Closed => break,
                // A worker that fails early never connects.
                ErrorKind::Timeout if had_ended && next == 0 => break,
                ErrorKind::Timeout => {}
                _ => errors += 1,
            },
        }
    }
    drop(channel);
    _ = worker.outcome();
}

fn use_every_route() {
    receive_what_comes(pinning(), Made::OnHost);
    receive_what_comes(uploading(), Made::OnBoth);
    receive_what_comes(uploading().route(Route::Staged), Made::Elsewhere);
}

/// The most calls of each entry point that one process makes when nothing fails.
fn count_calls(profile: Profile) -> BTreeMap<String, u64> {
    let mut most = BTreeMap::<String, u64>::new();
    simulate_and_check([profile], use_every_route, |outcome| {
        outcome.assert_passed();
        outcome.report.assert_clean();
        for (name, count) in outcome
            .report
            .processes()
            .flat_map(|process| process.each_call())
        {
            let entry = most.entry(name.into()).or_default();
            *entry = count.max(*entry);
        }
    });
    most
}

/// What could not be freed is left alone, so a leak is allowed.
fn assert_survived(outcome: Outcome) {
    outcome.assert_passed();
    assert_eq!(
        outcome.report.violations(),
        [] as [&sim_harness::Violation; 0]
    );
}

fn fail_in_turn(profile: Profile, machines: impl FnOnce(BTreeMap<String, u64>) -> Vec<Simulator>) {
    let calls = count_calls(profile);
    // The process that has just run the body starts no machines of its own.
    if sim_harness::current_profile().is_none() {
        assert!(calls.len() > 30, "{calls:?}");
        simulate_and_check(machines(calls), use_every_route, assert_survived);
    }
}

#[test]
fn each_call_fails_once_at_its_first_middle_and_last_use() {
    fail_in_turn(Profile::Discrete, |calls| {
        let turns = calls.iter().flat_map(|(name, &count)| {
            let places = std::collections::BTreeSet::from([1, count.div_ceil(2), count]);
            places
                .into_iter()
                .map(move |nth| Simulator::new(Profile::Discrete).fault_at(name, UNKNOWN, nth))
        });
        turns.collect()
    });
}

#[test]
fn each_call_always_fails_on_an_old_driver() {
    fail_in_turn(Profile::OldDriver, |calls| {
        calls
            .keys()
            .map(|name| Simulator::new(Profile::OldDriver).fault(name, UNKNOWN))
            .collect()
    });
}

#[test]
fn the_context_dies_or_the_driver_shuts_down_midway() {
    fail_in_turn(Profile::Discrete, |calls| {
        let total: u64 = calls.values().sum();
        let places = (1..10).map(|tenth| total * tenth / 10);
        let machine = || Simulator::new(Profile::Discrete);
        let both = |nth| {
            [
                machine().fault_at("*", ILLEGAL_ADDRESS, nth),
                machine().fault_from("*", DEINITIALIZED, nth),
            ]
        };
        places.flat_map(both).collect()
    });
}

#[test]
fn an_arena_that_a_worker_could_not_close_stays_while_it_borrows_others() {
    needs_ipc!();
    let body = || {
        let mut channel = Channel::bind(uploading().idle_timeout(Duration::from_millis(20)));
        let job = Job {
            pauses: true,
            ..Job::new(Made::InPlace, 2, MIB)
        };
        let worker = channel.start(&job);
        let lane = channel.expect(job.sample(0)).lane();
        eventually(|| {
            assert!(channel.receiver.try_recv().unwrap().is_none());
            let worker = Report::current().process(worker.pid());
            worker.calls("cuIpcCloseMemHandle") > 0
        });
        channel.receiver.send_message(lane, b"go on").unwrap();
        channel.expect(job.sample(1));
        // A wrong free would come at the receiver's next look, within half a second.
        std::thread::sleep(Duration::from_secs(1));
        channel.receiver.send_message(lane, b"go on").unwrap();
        worker.finish();
    };
    let machine = Simulator::new(Profile::Discrete).fault("cuIpcCloseMemHandle", UNKNOWN);
    simulate_and_check([machine], body, assert_survived);
}
