//! Graph captures in the consumer, which many driver calls would break.

use sim_harness::{Profile, cuda};

use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, pinning, uploading};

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
