//! Forks around the driver.

use pinlane::{ErrorKind, Layout, Probe, Sender, Stream};
use sim_harness::{Profile, Report};
use test_support::linux::Forked;

use crate::support::worker::{Job, Made};
use crate::support::{
    Channel, GPU, MIB, PATIENCE, pinning, record, simulate, simulate_and_check, uploading,
};

/// Runs `body` in a forked child, which must pass. Returns the child's id.
fn in_child(body: impl FnOnce()) -> u32 {
    let child = Forked::new(body);
    let pid = child.id() as u32;
    child.finish();
    pid
}

fn use_the_device_in_a_child() {
    in_child(|| drop(Channel::bind(uploading())));
}

fn a_child_forked_after_the_passive_probe_can_use_the_device() {
    pinlane::probe();
    pinlane::device_count();
    use_the_device_in_a_child();
}
everywhere!(
    a_child_forked_after_the_passive_probe_can_use_the_device,
    Profile::usable()
);

#[test]
fn the_same_test_fails_with_cuinit_before_the_fork() {
    let body = || {
        sim_harness::cuda::init(0).unwrap();
        use_the_device_in_a_child();
    };
    simulate_and_check([Profile::Discrete], body, |outcome| {
        assert!(!outcome.status.success());
        assert!(
            outcome.output.contains("before this process was forked"),
            "{}",
            outcome.output
        );
    });
}

fn a_forked_child_reads_and_drops_what_it_inherited_without_calling_the_driver() {
    for (options, made) in [
        (pinning(), Made::OnHost),
        (uploading(), Made::OnHost),
        (uploading(), Made::InPlace),
    ] {
        let mut channel = Channel::bind(options);
        let job = Job::new(made, 20, MIB);
        let worker = channel.start(&job);
        let batch = channel.next();
        let mut inherited = Some((channel, batch));
        let child = in_child(|| {
            let (_channel, batch) = inherited.take().unwrap();
            let image = batch.tensor("image").unwrap();
            match image.to_vec::<u8>() {
                Ok(bytes) => assert!(image.device().is_cpu() && bytes == job.sample(0).image()),
                Err(error) => {
                    assert_eq!((error.kind(), image.device()), (ErrorKind::Forked, GPU))
                }
            }
        });
        assert!(record().is_none() || Report::current().process(child).driver_calls() == 0);
        let (mut channel, batch) = inherited.unwrap();
        job.samples()
            .skip(1)
            .for_each(|sample| drop(channel.expect(sample)));
        job.sample(0).check(&batch);
        worker.finish();
    }
}
everywhere!(
    a_forked_child_reads_and_drops_what_it_inherited_without_calling_the_driver,
    [Profile::Discrete, Profile::Nano]
);

#[test]
fn a_forked_worker_sends_host_batches_and_is_told_why_it_cannot_use_the_device() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(uploading());
        let job = Job::new(Made::OnHost, 2, MIB);
        let child = in_child(|| {
            job.perform(&channel.name).unwrap();
            let mut sender = Sender::connect(&channel.name).unwrap();
            let layout = Layout::of::<u8>([1]).unwrap();
            let error = sender
                .reserve_on(&GPU, layout, Stream::default(), PATIENCE)
                .unwrap_err();
            assert!(
                error.to_string().contains("start workers with spawn"),
                "{error}"
            );
            assert!(Probe::with_driver().reason.contains("forked"));
        });
        assert_eq!(Report::current().process(child).driver_calls(), 0);
        job.samples()
            .for_each(|sample| drop(channel.expect(sample)));
    });
}
