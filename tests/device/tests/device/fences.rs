//! A dropped tensor is not a free block.

use std::sync::mpsc;

use pinlane::{Batch, ReceiverOptions, Route, Stream};
use sim_harness::{Process, Profile, cuda};

use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, pinning, report_skipped, simulate, uploading};

const BYTES: usize = 256 << 10;
const BATCHES: u64 = 60;

/// Queues a copy of each image, drops the batch at once, and looks at the copies only at the end.
pub fn copy_late_and_drop(
    channel: &mut Channel,
    user: &User,
    made: Made,
    mut prepare: impl FnMut(&Batch),
) {
    let job = Job::new(made, BATCHES, BYTES);
    let worker = channel.start(&job);
    let mut addresses = std::collections::HashSet::new();
    for sample in job.samples() {
        let batch = channel.next();
        let image = batch.tensor("image").unwrap();
        if image.device().is_cpu() && !image.is_pinned() {
            return report_skipped("the driver cannot register host memory");
        }
        prepare(&batch);
        user.copy_late(image, sample.number as usize * BYTES);
        addresses.insert(image.as_ptr());
    }
    worker.finish();
    assert_copied(user, &job);
    assert!(
        addresses.len() < BATCHES as usize,
        "no block was reused, so nothing was shown"
    );
}

fn assert_copied(user: &User, job: &Job) {
    for sample in job.samples() {
        let copied = user.read_own(sample.number as usize * BYTES, BYTES);
        assert!(
            copied == sample.image(),
            "the late copy of {sample:?} read wrong bytes"
        );
    }
}

pub fn user_on(device: u32) -> User {
    User::new(device, BATCHES as usize * BYTES)
}

fn a_late_copy_from_a_dropped_pinned_tensor_reads_the_right_bytes() {
    let user = user_on(0);
    copy_late_and_drop(&mut Channel::bind(pinning()), &user, Made::OnHost, |_| {});
}
everywhere!(
    a_late_copy_from_a_dropped_pinned_tensor_reads_the_right_bytes,
    Profile::usable().filter(|profile| profile.facts().can_register)
);

fn a_late_copy_on_a_second_device_reads_the_right_bytes() {
    let user = user_on(1);
    copy_late_and_drop(&mut Channel::bind(pinning()), &user, Made::OnHost, |_| {});
}
everywhere!(
    a_late_copy_on_a_second_device_reads_the_right_bytes,
    [Profile::TwoGpus],
    devices = 2
);

fn late_work_on_a_dropped_device_tensor_reads_the_right_bytes() {
    let user = user_on(0);
    for made in [Made::OnHost, Made::InPlace] {
        let mut channel = Channel::bind(uploading());
        channel.receiver.set_stream(user.stream());
        copy_late_and_drop(&mut channel, &user, made, |_| {});
    }
}
everywhere!(
    late_work_on_a_dropped_device_tensor_reads_the_right_bytes,
    Profile::usable()
);

#[test]
fn a_named_stream_replaces_the_fence_on_the_whole_context() {
    simulate(
        [Profile::Discrete, Profile::OldDriver, Profile::TwoGpus],
        || {
            let user =
                user_on(cuda::init(0).and_then(|()| cuda::device_count()).unwrap() as u32 - 1);
            let mut by_tensor = Channel::bind(pinning());
            copy_late_and_drop(&mut by_tensor, &user, Made::OnHost, |batch| {
                batch
                    .value()
                    .for_each_tensor(|tensor| tensor.used_on(user.stream()));
            });
            let mut by_receiver = Channel::bind(pinning());
            by_receiver.receiver.set_fence_stream(Some(user.stream()));
            copy_late_and_drop(&mut by_receiver, &user, Made::OnHost, |_| {});
            let record = Process::current();
            assert_eq!(
                record.calls("cuCtxRecordEvent") + record.calls("cuCtxSynchronize"),
                0
            );
        },
    );
}

fn the_per_thread_stream_is_fenced_whichever_thread_used_it() {
    let user = user_on(0);
    let mut channel = Channel::bind(uploading());
    // SAFETY: a built-in stream.
    let per_thread = unsafe { Stream::from_raw(cuda::Stream::PER_THREAD.0 as _) };
    channel.receiver.set_stream(per_thread);
    channel.receiver.set_fence_stream(Some(per_thread));
    let job = Job::new(Made::OnHost, BATCHES, BYTES);
    let worker = channel.start(&job);
    let (batches, received) = mpsc::sync_channel::<Batch>(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cuda::set_current(user.context).unwrap();
            for (index, batch) in received.into_iter().enumerate() {
                let image = batch.tensor("image").unwrap();
                user.copy_late_on(cuda::Stream::PER_THREAD, image, index * BYTES);
            }
            cuda::synchronize(cuda::Stream::PER_THREAD).unwrap();
        });
        let batches = batches;
        (0..BATCHES).for_each(|_| batches.send(channel.next()).unwrap());
    });
    worker.finish();
    assert_copied(&user, &job);
}
everywhere!(
    the_per_thread_stream_is_fenced_whichever_thread_used_it,
    [Profile::Discrete]
);

fn work_on_a_tensor_that_outlived_its_channel_ends_before_the_memory_does() {
    let user = user_on(0);
    let can_register = pinlane::Probe::with_driver().route == Route::Pinned;
    let pinned: Option<(ReceiverOptions, _)> = can_register.then(|| (pinning(), Made::OnHost));
    for (options, made) in [(uploading(), Made::OnHost), (uploading(), Made::InPlace)]
        .into_iter()
        .chain(pinned)
    {
        for closes_first in [true, false] {
            let mut channel = Channel::bind(options.clone());
            channel.receiver.set_stream(user.stream());
            let job = Job::new(made, 1, BYTES);
            let worker = channel.start(&job);
            let image = channel.next().tensor("image").unwrap().clone();
            worker.finish();
            let channel = (!closes_first).then_some(channel);
            user.copy_late(&image, 0);
            drop(image);
            drop(channel);
            assert!(user.read_own(0, BYTES) == job.sample(0).image());
        }
    }
}
everywhere!(
    work_on_a_tensor_that_outlived_its_channel_ends_before_the_memory_does,
    Profile::usable()
);

#[test]
fn a_block_fenced_on_a_named_stream_still_waits_for_its_own_upload() {
    let slow = sim_harness::Simulator::new(Profile::Discrete)
        .polls(u32::MAX, std::time::Duration::from_secs(3600));
    simulate([slow], || {
        let user = user_on(0);
        let mut channel = Channel::bind(uploading());
        channel.receiver.set_fence_stream(Some(user.stream()));
        let _worker = channel.start(&Job::new(Made::OnHost, 1, BYTES));
        let first = channel.next().tensor("image").unwrap().as_ptr();
        assert!(channel.receiver.try_recv().unwrap().is_none());
        cuda::synchronize(user.stream).unwrap();
        let _worker = channel.start(&Job::new(Made::OnHost, 1, BYTES));
        assert_ne!(channel.next().tensor("image").unwrap().as_ptr(), first);
    });
}
