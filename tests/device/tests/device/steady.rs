//! The steady state sets nothing up.

use sim_harness::{Profile, Report};

use crate::support::sample::number_of;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, pinning, simulate, uploading};

const EPOCHS: u64 = 3;
const BATCHES: u64 = 3400;
const SET_UP: [&str; 7] = [
    "cuMemHostRegister",
    "cuMemHostAlloc",
    "cuMemAlloc",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle",
    "cuStreamCreate",
    "cuEventCreate",
];

/// Three epochs, each with a new worker, and over 10,000 batches in all.
fn assert_flat(mut channel: Channel, made: Made) {
    let job = Job::new(made, BATCHES, 40_000);
    for _ in 0..EPOCHS {
        let worker = channel.start(&job);
        for sample in job.samples() {
            let batch = channel.next();
            assert_eq!(number_of(&batch), sample.number);
            if sample.number % 50 == 0 {
                sample.check(&batch);
            }
        }
        worker.finish();
    }
    // How far the pool grows depends on timing, but not on the number of batches. There is an
    // event for each block that waits for a fence.
    for process in Report::current().processes() {
        for call in SET_UP {
            let most = if call == "cuEventCreate" { 1000 } else { 16 };
            assert!(
                process.calls(call) <= most,
                "{} calls of {call}",
                process.calls(call)
            );
        }
    }
}

#[test]
fn pinning_is_flat_over_three_epochs() {
    simulate([Profile::Discrete, Profile::OldDriver], || {
        assert_flat(Channel::bind(pinning()), Made::OnHost)
    });
}

#[test]
fn uploading_is_flat_over_three_epochs() {
    simulate([Profile::Discrete, Profile::Nano], || {
        assert_flat(Channel::bind(uploading()), Made::OnHost)
    });
}

/// Its small tensors are uploaded, so this has every kind of set-up in it.
#[test]
fn batches_made_on_host_and_device_are_flat_over_three_epochs() {
    simulate(Profile::usable(), || {
        assert_flat(Channel::bind(uploading()), Made::OnBoth)
    });
}
