//! `device_memory_limit`, and a device that is full.

use std::time::{Duration, Instant};

use pinlane::{ErrorKind, ReceiverOptions};
use sim_harness::{Profile, Simulator};

use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, PATIENCE, simulate, uploading};

const LIMIT: usize = 16 * MIB;

fn limited() -> ReceiverOptions {
    uploading().device_memory_limit(LIMIT)
}

fn a_stream_of_batches_stays_under_the_device_limit() {
    for made in [Made::OnHost, Made::InPlace] {
        let mut channel = Channel::bind(limited().in_flight(16));
        let job = Job::new(made, 30, 5 * MIB);
        let worker = channel.start(&job);
        for sample in job.samples() {
            channel.expect(sample);
            assert!(channel.receiver.stats().device_bytes <= LIMIT);
        }
        worker.finish();
    }
}
everywhere!(
    a_stream_of_batches_stays_under_the_device_limit,
    [Profile::Discrete, Profile::Nano]
);

#[test]
fn both_limits_together_do_not_stall_a_stream() {
    simulate(
        [Profile::Discrete, Profile::OldDriver, Profile::Nano],
        || {
            for options in [limited(), crate::support::pinning()] {
                Channel::bind(options.memory_limit(8 * MIB))
                    .run(&Job::new(Made::OnHost, 30, 5 * MIB), drop);
            }
        },
    );
}

#[test]
fn a_consumer_that_pauses_is_not_blamed_for_what_awaits_a_fence() {
    simulate([Profile::Discrete], || {
        for options in [limited(), crate::support::pinning()] {
            let options = options.stall_timeout(Duration::from_secs(1));
            let mut channel = Channel::bind(options.memory_limit(8 * MIB));
            let job = Job::new(Made::OnHost, 2, 5 * MIB);
            let worker = channel.start(&job);
            drop(channel.next());
            // With no receive meanwhile.
            test_support::eventually(|| channel.receiver.stats().peak_arena_bytes > 8 * MIB);
            channel.expect(job.samples().last().unwrap());
            worker.finish();
        }
    });
}

#[test]
fn a_batch_that_cannot_be_uploaded_holds_up_no_other_lane() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(limited());
        let _huge = channel.start(&Job::new(Made::OnHost, 1, 20 * MIB));
        let error = channel.receiver.recv_within(PATIENCE).unwrap_err();
        assert!(error.to_string().starts_with("lane 1"), "{error}");
        let job = Job::new(Made::OnHost, 3, MIB);
        let _healthy = channel.start(&job);
        for sample in job.samples() {
            test_support::eventually(|| {
                let batch = channel.receiver.recv_within(PATIENCE);
                batch.map(|batch| sample.check(&batch)).is_ok()
            });
        }
    });
}

#[test]
fn a_batch_above_the_device_limit_is_an_error_with_the_bytes() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(limited());
        let _worker = channel.start(&Job::new(Made::OnHost, 1, 20 * MIB));
        let error = channel.receiver.recv_within(PATIENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        for part in [
            "device_memory_limit",
            &LIMIT.to_string(),
            &(20 * MIB).to_string(),
        ] {
            assert!(error.to_string().contains(part), "{error}");
        }
    });
}

#[test]
fn a_device_made_tensor_above_the_limit_is_an_error_in_the_worker() {
    needs_ipc!();
    simulate([Profile::Discrete], || {
        let channel = Channel::bind(limited());
        let error = channel
            .start(&Job::new(Made::InPlace, 1, 20 * MIB))
            .outcome()
            .unwrap_err();
        assert!(
            error.contains("OutOfMemory") && error.contains("device_memory_limit"),
            "{error}"
        );
    });
}

#[test]
fn a_consumer_that_holds_all_device_memory_gets_an_error_and_loses_nothing() {
    let machine = |full: bool| {
        let machine = Simulator::new(Profile::Discrete).env("FULL", full);
        if full {
            machine.device_bytes(LIMIT)
        } else {
            machine
        }
    };
    simulate([machine(false), machine(true)], || {
        let is_full = std::env::var("FULL").unwrap() == "true";
        let options = if is_full { uploading() } else { limited() };
        let mut channel = Channel::bind(options.stall_timeout(Duration::from_millis(200)));
        let job = Job::new(Made::OnHost, 8, 5 * MIB);
        let _worker = channel.start(&job);
        let (mut held, mut refusals) = (Vec::new(), 0);
        for sample in job.samples() {
            let batch = channel.receiver.recv_within(PATIENCE).or_else(|error| {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                assert!(
                    error.to_string().contains("available") && !held.is_empty(),
                    "{error}"
                );
                refusals += 1;
                held.clear();
                channel.receiver.recv_within(PATIENCE)
            });
            held.push(batch.unwrap());
            sample.check(held.last().unwrap());
        }
        assert!(refusals > 0);
    });
}

#[test]
fn device_memory_is_given_back_when_the_channel_is_idle() {
    simulate([Profile::Discrete], || {
        for made in [Made::OnHost, Made::InPlace] {
            let mut channel = Channel::bind(uploading().idle_timeout(Duration::from_millis(100)));
            channel.run(&Job::new(made, 6, 5 * MIB), drop);
            crate::support::eventually(|| {
                assert!(channel.receiver.try_recv().unwrap().is_none());
                let stats = channel.receiver.stats();
                stats.device_bytes + stats.pinned_bytes == 0
            });
        }
    });
}

#[test]
fn an_upload_waits_for_what_another_thread_is_about_to_drop() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(limited().stall_timeout(PATIENCE));
        let job = Job::new(Made::OnHost, 3, 5 * MIB);
        channel.start(&job).finish();
        let held = [channel.next(), channel.next()];
        let waited = channel.receiver.recv_within(Duration::from_millis(100));
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
        std::thread::scope(|scope| {
            scope.spawn(|| drop(held));
            channel.expect(job.sample(2));
        });
    });
}

#[test]
fn uploads_and_lent_arenas_take_over_each_others_idle_memory() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(limited());
        for made in [Made::OnHost, Made::InPlace, Made::OnHost, Made::InPlace] {
            channel.run(&Job::new(made, 4, 11 * MIB), drop);
            crate::support::eventually(|| {
                assert!(channel.receiver.try_recv().unwrap().is_none());
                channel.receiver.stats().device_bytes <= LIMIT
            });
        }
    });
}

#[test]
fn an_event_loop_does_not_spin_while_a_batch_waits_for_device_memory() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(limited().stall_timeout(PATIENCE));
        let job = Job::new(Made::OnHost, 4, 5 * MIB);
        channel.start(&job).finish();
        let held = [channel.next(), channel.next()];
        let mut turn = || {
            assert!(test_support::process::is_readable(
                channel.receiver.raw_descriptor(),
                PATIENCE
            ));
            channel.receiver.try_recv().unwrap()
        };
        let start = Instant::now();
        assert!((0..50).all(|_| turn().is_none()));
        assert!(
            start.elapsed() > Duration::from_millis(100),
            "nearly every turn should sleep"
        );
        drop(held);
        for sample in job.samples().skip(2) {
            sample.check(&std::iter::repeat_with(&mut turn).flatten().next().unwrap());
        }
    });
}
