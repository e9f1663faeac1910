//! Batches that a worker makes on a device.

use pinlane::{Device, ErrorKind, Layout, ReceiverOptions, Route, Sender, Stream};
use sim_harness::{Profile, Report, Simulator, cuda};

use crate::support::sample::tensors_of;
use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, MIB, PATIENCE, record, simulate, uploading};

#[test]
fn with_ipc_no_byte_touches_the_host() {
    needs_ipc!();
    simulate([Profile::Discrete, Profile::OldDriver], || {
        let mut channel = Channel::bind(uploading());
        let worker = channel.start(&Job::new(Made::InPlace, 20, MIB));
        let pid = worker.pid();
        (0..20).for_each(|_| assert_eq!(channel.next().route(), Route::Ipc));
        worker.finish();
        let (receiver, worker) = (record().unwrap(), Report::current().process(pid));
        // Only the nonces move.
        let uploaded =
            receiver.counter("bytes.upload-pinned") + receiver.counter("bytes.upload-pageable");
        assert!(
            uploaded + worker.counter("bytes.download") < 1024,
            "{receiver:?} {worker:?}"
        );
        assert_eq!(
            receiver.calls("cuIpcGetMemHandle"),
            receiver.calls("cuMemAlloc")
        );
        assert!(worker.calls("cuIpcOpenMemHandle") <= receiver.calls("cuMemAlloc"));
    });
}

#[test]
fn where_ipc_is_ruled_out_it_is_never_tried() {
    let machines = [
        Profile::Orin,
        Profile::Thor,
        Profile::Nano,
        Profile::Wsl,
        Profile::WslZeros,
    ];
    simulate(machines, || {
        Channel::bind(uploading()).run(&Job::new(Made::InPlace, 4, MIB), |batch| {
            assert!(batch.was_downloaded())
        });
        let report = Report::current();
        assert_eq!(
            report.calls("cuIpcGetMemHandle") + report.calls("cuIpcOpenMemHandle"),
            0
        );
    });
}

fn a_held_tensor_outlives_its_worker_and_the_rest_is_reclaimed() {
    let mut channel = Channel::bind(uploading());
    let mut held = Vec::new();
    let mut sizes = Vec::new();
    for round in 0..12 {
        let job = Job {
            numbers: round..round + 1,
            ..Job::new(Made::InPlace, 0, 3 * MIB)
        }
        .lingering();
        let mut worker = channel.start(&job);
        let batch = channel.expect(job.sample(round));
        if round < 2 {
            held.push((job.sample(round), batch));
        }
        worker.wait_until_lingering();
        worker.kill();
        let death = channel.receiver.recv_within(PATIENCE).unwrap_err();
        assert_eq!(death.kind(), ErrorKind::PeerDied);
        sizes.push(channel.receiver.stats().device_bytes);
    }
    // Each worker died holding 3 MiB, so without reclaiming this would grow by 18 MiB or more.
    assert!(sizes[11] <= sizes[5] + 8 * MIB, "{sizes:?}");
    channel.run(&Job::new(Made::InPlace, 10, 3 * MIB), |_| {});
    drop(channel);
    held.iter().for_each(|(sample, batch)| sample.check(batch));
}
everywhere!(
    a_held_tensor_outlives_its_worker_and_the_rest_is_reclaimed,
    Profile::usable()
);

fn devices_are_matched_by_uuid() {
    let uuid = pinlane::Probe::with_driver().devices[1].uuid.clone();
    let job = Job {
        visible_devices: uuid,
        ..Job::new(Made::InPlace, 6, MIB)
    };
    for options in [
        ReceiverOptions::new(),
        ReceiverOptions::new().device(Device::cuda(1)),
    ] {
        Channel::bind(options).run(&job, |batch| {
            assert!(
                tensors_of(&batch)
                    .iter()
                    .all(|tensor| tensor.device() == Device::cuda(1))
            );
            assert!(record().is_none() || cfg!(windows) || batch.route() == Route::Ipc);
            assert_eq!(cuda::is_active(0), Ok(false));
        });
    }
    assert!(record().is_none() || Report::current().contexts(0) == 0);
}
everywhere!(devices_are_matched_by_uuid, [Profile::TwoGpus], devices = 2);

#[test]
fn a_batch_made_on_another_device_arrives_on_the_receivers() {
    let first_only = |profile| Simulator::new(profile).visible_devices("0");
    simulate(
        [
            Profile::TwoGpus.into(),
            first_only(Profile::TwoGpus),
            first_only(Profile::Mig),
        ],
        || {
            let second = sim_harness::current_profile().unwrap().facts().uuid_text(1);
            let job = Job {
                visible_devices: Some(second),
                ..Job::new(Made::InPlace, 6, MIB)
            };
            Channel::bind(uploading()).run(&job, |batch| {
                assert!(batch.was_downloaded());
                assert!(
                    tensors_of(&batch)
                        .iter()
                        .all(|tensor| tensor.device() == GPU)
                );
            });
            assert_eq!(record().unwrap().contexts(1), 0);
        },
    );
}

fn a_lane_inside_one_process_passes_pointers() {
    let mut channel = Channel::bind(uploading());
    let (job, name) = (Job::new(Made::InPlace, 20, MIB), channel.name.clone());
    let expected = pinlane::Probe::with_driver().device_route;
    std::thread::scope(|scope| {
        scope.spawn(|| job.perform(&name).unwrap());
        job.samples()
            .for_each(|sample| assert_eq!(channel.expect(sample).route(), expected));
    });
    assert!(record().is_none_or(|record| record.calls("cuIpcOpenMemHandle") == 0));
}
everywhere!(
    a_lane_inside_one_process_passes_pointers,
    [Profile::Discrete, Profile::Orin]
);

#[test]
fn memory_that_cannot_be_exported_is_copied_into_a_lent_arena() {
    needs_ipc!();
    simulate([Profile::Discrete], || {
        let user = User::new(0, 0);
        let pooled = cuda::alloc_async(MIB, user.stream).unwrap();
        assert!(cuda::export(pooled).is_err());
        cuda::fill(pooled, 7, MIB, user.stream).unwrap();

        let mut channel = Channel::bind(uploading());
        let mut sender = Sender::connect(&channel.name).unwrap();
        let layout = Layout::of::<u8>([MIB]).unwrap();
        // SAFETY: the allocation has that size, and is freed after the send.
        let tensor =
            unsafe { sender.copy_from_device(&GPU, pooled as _, layout, user.stream(), PATIENCE) };
        sender.send(tensor.unwrap()).unwrap();
        cuda::free(pooled).unwrap();
        let batch = channel.next();
        assert_eq!(batch.route(), Route::Ipc);
        assert!(batch.value().as_tensor().unwrap().to_vec::<u8>().unwrap() == [7; MIB]);
    });
}

fn work_on_a_tensor_dropped_unsent_does_not_reach_the_next() {
    let user = User::new(0, 0);
    let mut channel = Channel::bind(uploading());
    let mut sender = Sender::connect(&channel.name).unwrap();
    let layout = Layout::of::<u8>([1000]).unwrap();
    let mut dropped = sender
        .reserve_on(&GPU, layout.clone(), user.stream(), PATIENCE)
        .unwrap();
    cuda::fill(dropped.as_mut_ptr() as u64, 1, 1000, user.stream).unwrap();
    drop(dropped);
    let mut sent = sender
        .reserve_on(&GPU, layout, Stream::default(), PATIENCE)
        .unwrap();
    sent.write_at(0, &[2; 1000]).unwrap();
    sender.send(sent).unwrap();
    cuda::synchronize(user.stream).unwrap();
    assert_eq!(
        channel
            .next()
            .value()
            .as_tensor()
            .unwrap()
            .to_vec::<u8>()
            .unwrap(),
        [2; 1000]
    );
}
everywhere!(
    work_on_a_tensor_dropped_unsent_does_not_reach_the_next,
    [Profile::Discrete, Profile::Orin]
);

#[test]
fn closing_the_channel_frees_no_arena_that_a_worker_has_open() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(uploading());
        let job = Job::new(Made::InPlace, 1, MIB).lingering();
        let mut worker = channel.start(&job);
        channel.expect(job.sample(0));
        worker.wait_until_lingering();
        drop(channel);
        assert!(worker.outcome().unwrap_err().contains("Closed"));
        crate::support::eventually(|| record().unwrap().live("allocation") == 0);
    });
}

#[test]
fn a_free_before_the_workers_close_fails_a_test() {
    needs_ipc!();
    let body = || {
        let _user = User::new(0, 0);
        let mut channel = Channel::bind(uploading());
        let mut worker = channel.start(&Job::new(Made::InPlace, 1, MIB).lingering());
        let batch = channel.next();
        worker.wait_until_lingering();
        let (arena, _) =
            cuda::address_range(batch.tensor("image").unwrap().as_ptr() as u64).unwrap();
        cuda::free(arena).unwrap();
    };
    crate::support::simulate_and_check([Profile::Discrete], body, |outcome| {
        assert!(
            outcome.report.has_violation("free-before-close"),
            "{outcome:?}"
        );
    });
}

#[test]
fn an_arena_that_a_killed_worker_was_writing_is_not_lent_again() {
    needs_ipc!();
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(uploading());
        let mut worker = channel.start(&Job::new(Made::InPlace, 0, MIB).lingering());
        worker.wait_until_lingering();
        assert!(record().unwrap().live("allocation") > 0);
        worker.kill();
        assert_eq!(
            channel.receiver.recv_within(PATIENCE).unwrap_err().kind(),
            ErrorKind::PeerDied
        );
        crate::support::eventually(|| record().unwrap().live("allocation") == 0);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn killed_workers_leave_no_descriptor_or_mapping_in_the_receiver() {
    use test_support::linux::{descriptors, mappings};
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(uploading());
        let mut kill_one_between_batches = || {
            let worker = channel.start(&Job::new(Made::InPlace, 1, 1000).idling());
            drop(channel.next());
            worker.kill();
            assert!(channel.receiver.recv_within(PATIENCE).is_err());
        };
        (0..3).for_each(|_| kill_one_between_batches());
        let before = descriptors() + mappings().len();
        (0..20).for_each(|_| kill_one_between_batches());
        crate::support::eventually(|| descriptors() + mappings().len() <= before + 8);
    });
}
