//! Receiving beside device work that does not end, such as a posted collective.

use std::time::Duration;

use pinlane::{ErrorKind, Probe, Route};
use sim_harness::Profile;
use sim_harness::cuda::Gate;

use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, pinning, report_skipped, uploading};

const MACHINES: [Profile; 2] = [Profile::Discrete, Profile::OldDriver];

fn with_a_fence_stream_no_receive_waits_for_another_stream() {
    let (busy, user) = (User::new(0, 0), User::new(0, 0));
    for options in [pinning(), uploading()] {
        let mut channel = Channel::bind(options);
        channel.receiver.set_stream(user.stream());
        channel.receiver.set_fence_stream(Some(user.stream()));
        let gate = Gate::close(busy.stream).unwrap();
        let worker = channel.start(&Job::new(Made::OnHost, 100, MIB));
        (0..100).for_each(|_| drop(channel.next()));
        worker.finish();
        let stats = channel.receiver.stats();
        assert!(
            stats.peak_arena_bytes + stats.device_bytes < 64 * MIB,
            "{stats:?}"
        );
        drop(gate);
    }
}
everywhere!(
    with_a_fence_stream_no_receive_waits_for_another_stream,
    MACHINES
);

fn by_default_receives_go_on_up_to_a_bound_and_then_keep_their_deadlines() {
    if Probe::with_driver().route != Route::Pinned {
        return report_skipped("the driver cannot register host memory");
    }
    let busy = User::new(0, 0);
    let mut channel = Channel::bind(pinning());
    let gate = Gate::close(busy.stream).unwrap();
    let job = Job::new(Made::OnHost, 30, 4 * MIB);
    let worker = channel.start(&job);
    // These and the next fill the bound, which is 64 MiB and four batches.
    (0..20).for_each(|_| drop(channel.next()));
    let mut received = 20;
    let error = loop {
        match channel.receiver.recv_within(Duration::from_millis(300)) {
            Ok(_) => received += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(received <= 21, "{received} batches wait for one fence");
    drop(gate);
    (received..30).for_each(|number| drop(channel.expect(job.sample(number))));
    worker.finish();
}
everywhere!(
    by_default_receives_go_on_up_to_a_bound_and_then_keep_their_deadlines,
    MACHINES
);
