//! Kernels that read a pinned arena in place.

use pinlane::{ErrorKind, Probe, Route};
use sim_harness::Profile;

use crate::fences::{copy_late_and_drop, user_on};
use crate::support::sample::tensors_of;
use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, record, report_skipped, simulate, uploading};

fn bind() -> Option<Channel> {
    if Probe::with_driver().devices[0].mapping != Some(true) {
        report_skipped("the driver cannot map host memory");
        return None;
    }
    Some(Channel::bind(uploading().route(Route::Mapped)))
}

fn mapped_tensors_are_device_tensors_that_were_never_uploaded() {
    let user = User::new(0, 0);
    let Some(mut channel) = bind() else { return };
    for made in [Made::OnHost, Made::InPlace] {
        let job = Job::new(made, 10, 300_001);
        let mut samples = job.samples();
        channel.run(&job, |batch| {
            assert_eq!(batch.route(), Route::Mapped);
            assert!(tensors_of(&batch).iter().all(|it| it.device() == GPU));
            let sample = samples.next().unwrap();
            sample.check_with(&batch, |it| user.read(it)).unwrap();
        });
    }
    let stats = channel.receiver.stats();
    assert_eq!(
        (stats.batches_by(Route::Mapped), stats.device_bytes),
        (20, 0)
    );
    assert!(record().is_none_or(|record| record.calls("cuMemcpyHtoDAsync") == 0));
}
everywhere!(
    mapped_tensors_are_device_tensors_that_were_never_uploaded,
    [Profile::Xavier, Profile::Orin, Profile::Discrete]
);

fn late_work_on_a_dropped_mapped_tensor_reads_the_right_bytes() {
    let user = user_on(0);
    if let Some(mut channel) = bind() {
        copy_late_and_drop(&mut channel, &user, Made::OnHost, |_| {});
    }
}
everywhere!(
    late_work_on_a_dropped_mapped_tensor_reads_the_right_bytes,
    [Profile::Xavier, Profile::Orin]
);

#[test]
fn a_device_that_cannot_map_refuses_the_route_and_keeps_its_own() {
    simulate([Profile::Nano], || {
        let mut channel = Channel::bind(uploading());
        let error = channel.receiver.set_mapped(GPU).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("cannot register"), "{error}");
        channel.run(&Job::new(Made::OnHost, 2, 1000), |batch| {
            assert_eq!(batch.route(), Route::Staged);
        });
    });
}
