//! Graph captures in the consumer, which many driver calls would break.

use pinlane::internal::Fencer;
use pinlane::{Probe, Route};
use sim_harness::{Process, Profile, cuda};

use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, MIB, eventually, pinning, simulate, uploading};

/// Runs `work` while the user's stream captures in the strictest mode.
fn during_capture(user: &User, work: impl FnOnce()) {
    cuda::begin_capture(user.stream, 0).unwrap();
    cuda::fill(user.memory, 1, 1, user.stream).unwrap();
    work();
    let graph = cuda::end_capture(user.stream).expect("the capture survives");
    cuda::destroy_graph(graph).unwrap();
}

fn machines() -> [Profile; 3] {
    [Profile::Discrete, Profile::OldDriver, Profile::Nano]
}

fn growth_and_releases_in_the_background_do_not_break_a_capture() {
    let user = User::new(0, 1);
    for (options, made) in [(pinning(), Made::OnHost), (uploading(), Made::OnBoth)] {
        let mut channel = Channel::bind(options.idle_timeout(std::time::Duration::from_millis(1)));
        let mut kept = Vec::new();
        channel.run(&Job::new(made, 3, MIB), |batch| kept.push(batch));
        channel.run(&Job::new(made, 3, 4 * MIB), drop);
        let job = Job::new(made, 3, 2 * MIB);
        during_capture(&user, || {
            drop(kept);
            channel.start(&job).finish();
        });
        job.samples()
            .for_each(|sample| drop(channel.expect(sample)));
    }
}
everywhere!(
    growth_and_releases_in_the_background_do_not_break_a_capture,
    machines()
);

fn receiving_with_a_named_stream_does_not_break_a_capture() {
    let (other, user) = (User::new(0, 0), User::new(0, 1));
    for (options, made) in [
        (pinning(), Made::OnHost),
        (uploading(), Made::OnHost),
        (uploading(), Made::InPlace),
    ] {
        let mut channel = Channel::bind(options);
        channel.receiver.set_stream(user.stream());
        channel.receiver.set_fence_stream(Some(other.stream()));
        let job = Job::new(made, 20, MIB);
        let worker = channel.start(&job);
        let mut last = None;
        during_capture(&user, || {
            job.samples().for_each(|_| last = Some(channel.next()))
        });
        job.sample(19).check(&last.unwrap());
        worker.finish();
    }
}
everywhere!(
    receiving_with_a_named_stream_does_not_break_a_capture,
    machines()
);

fn closing_and_dropping_do_not_break_a_capture() {
    let (capturing, user) = (User::new(0, 1), User::new(0, MIB));
    let can_register = Probe::with_driver().route == Route::Pinned;
    for options in [uploading()].into_iter().chain(can_register.then(pinning)) {
        // The stream that uses the tensors, if it is named; even the capturing one.
        for named in [None, Some(&user), Some(&capturing)] {
            let mut channel = Channel::bind(options.clone());
            channel.receiver.set_stream(user.stream());
            channel.receiver.set_deferred_cleanup(named.is_none());
            channel.receiver.set_fence_stream(named.map(User::stream));
            let (job, mut kept) = (Job::new(Made::OnHost, 3, MIB), Vec::new());
            channel.run(&job, |batch| kept.push(batch));
            user.copy_late(kept[0].tensor("image").unwrap(), 0);
            during_capture(&capturing, || {
                kept.pop();
                drop(channel);
                std::thread::spawn(|| drop(kept)).join().unwrap();
            });
            pinlane::release_deferred();
            assert!(user.read_own(0, MIB) == job.sample(0).image());
        }
    }
}
everywhere!(closing_and_dropping_do_not_break_a_capture, machines());

#[test]
fn a_later_receiver_frees_what_a_closed_one_deferred() {
    simulate([Profile::Discrete], || {
        let user = User::new(0, 0);
        for second_names in [None, Some(user.stream())] {
            let job = Job::new(Made::OnHost, 3, MIB);
            let (mut first, mut kept) = (Channel::bind(pinning()), Vec::new());
            first.receiver.set_fence_stream(Some(user.stream()));
            first.run(&job, |batch| kept.push(batch));
            drop((first, kept));
            assert!(Process::current().counter("live.registration") > 0);
            let mut second = Channel::bind(pinning());
            second.receiver.set_fence_stream(second_names);
            second.run(&job, drop);
            drop(second);
            assert_eq!(Process::current().counter("live.registration"), 0);
        }
    });
}

#[test]
fn a_caller_that_fences_is_never_fenced_for() {
    simulate([Profile::Discrete, Profile::OldDriver], || {
        let user = User::new(0, 1);
        let fencer = Fencer::open(&GPU).unwrap();
        let mut channel = Channel::bind(pinlane::ReceiverOptions::new());
        channel.receiver.set_caller_fences(true);
        channel.receiver.set_pinning(GPU).unwrap();
        during_capture(&user, || {
            let mut last = None;
            channel.run(&Job::new(Made::OnHost, 10, MIB), |batch| last = Some(batch));
            assert_eq!(last.as_ref().unwrap().route(), Route::Pinned);
            drop((channel, last));
            eventually(|| !fencer.is_tearing_down());
        });
        assert_eq!(Process::current().counter("live.registration"), 0);
    });
}
