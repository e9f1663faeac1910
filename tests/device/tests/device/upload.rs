//! Host-made batches delivered on a device.

use std::time::Duration;

use pinlane::{Layout, Sender, Wait};
use sim_harness::{Process, Profile, Simulator, cuda};

use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, MIB, eventually, record, simulate, uploading};

fn the_consumers_stream_sees_the_upload() {
    let user = User::new(0, 0);
    let mut channel = Channel::bind(uploading());
    channel.receiver.set_stream(user.stream());
    let job = Job::new(Made::OnHost, 30, 3 * MIB);
    let worker = channel.start(&job);
    for sample in job.samples() {
        sample
            .check_with(&channel.next(), |tensor| user.read(tensor))
            .unwrap();
    }
    worker.finish();
}
everywhere!(the_consumers_stream_sees_the_upload, Profile::usable());

fn another_stream_can_be_made_to_wait_for_the_upload() {
    let user = User::new(0, 0);
    let mut channel = Channel::bind(uploading());
    let job = Job::new(Made::OnHost, 8, MIB);
    let _worker = channel.start(&job);
    for sample in job.samples() {
        let read = |tensor: &pinlane::Tensor| {
            tensor
                .prepare_for(user.stream())
                .and_then(|()| user.read(tensor))
        };
        sample.check_with(&channel.next(), read).unwrap();
    }
}
everywhere!(
    another_stream_can_be_made_to_wait_for_the_upload,
    [Profile::Discrete]
);

/// A machine whose work runs only when something blocks on it.
fn never_ready() -> Simulator {
    Simulator::new(Profile::Discrete).polls(u32::MAX, Duration::from_secs(3600))
}

#[test]
fn the_next_batches_upload_ahead_and_the_host_does_not_block() {
    simulate([never_ready()], || {
        let mut channel = Channel::bind(uploading());
        let job = Job::new(Made::OnHost, 3, MIB);
        channel.start(&job).finish();
        let first = channel.next();
        let record = Process::current();
        assert!(
            record.counter("bytes.upload-pinned") >= 2 * MIB as u64,
            "{record:?}"
        );
        for wait in [
            "cuEventSynchronize",
            "cuStreamSynchronize",
            "cuCtxSynchronize",
        ] {
            assert_eq!(record.calls(wait), 0, "{wait}");
        }
        assert_eq!(
            cuda::start(0).and_then(|_| cuda::query_stream(cuda::Stream::LEGACY)),
            Err(600)
        );
        job.sample(0).check(&first);
    });
}

#[test]
fn small_tensors_that_share_a_block_go_in_one_copy() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(uploading());
        let mut sender = Sender::connect(&channel.name).unwrap();
        let mut batch = sender.batch().unwrap();
        for field in 0..100u32 {
            batch
                .copy(&field.to_string(), [2], &[field, !field])
                .unwrap();
        }
        batch.send().unwrap();
        let batch = channel.next();
        assert_eq!(Process::current().calls("cuMemcpyHtoDAsync"), 1);
        for field in 0..100u32 {
            let tensor = batch.tensor(&field.to_string()).unwrap();
            assert_eq!(tensor.to_vec::<u32>().unwrap(), [field, !field]);
        }
    });
}

fn a_device_tensor_keeps_its_strides_and_refuses_host_views() {
    let mut channel = Channel::bind(uploading());
    let mut sender = Sender::connect(&channel.name).unwrap();
    let layout = Layout::with_strides(pinlane::DType::U8, [2, 3], &[1, 2]).unwrap();
    let mut tensor = sender.reserve(layout, Wait::Forever).unwrap();
    tensor.write_at(0, &[1, 4, 2, 5, 3, 6]).unwrap();
    sender.send(tensor).unwrap();
    let batch = channel.next();
    let tensor = batch.value().as_tensor().unwrap();
    assert_eq!(tensor.to_vec::<u8>().unwrap(), [1, 2, 3, 4, 5, 6]);
    assert_eq!((tensor.device(), tensor.is_pinned()), (GPU, false));
    assert!(
        tensor
            .as_bytes()
            .unwrap_err()
            .to_string()
            .contains("cuda:0")
    );
}
everywhere!(
    a_device_tensor_keeps_its_strides_and_refuses_host_views,
    [Profile::Discrete]
);

fn closing_with_uploads_under_way_leaves_nothing_behind() {
    for made in [Made::OnHost, Made::InPlace] {
        let mut channel = Channel::bind(uploading());
        let job = Job::new(made, 1000, MIB);
        let worker = channel.start(&job);
        let kept = [channel.next(), channel.next()];
        drop(channel);
        let error = worker.outcome().unwrap_err();
        assert!(error.contains("Closed"), "{error}");
        job.samples()
            .zip(&kept)
            .for_each(|(sample, batch)| sample.check(batch));
    }
    // What the worker still had open at the close is freed in the background.
    eventually(|| record().is_none_or(|record| record.live("allocation") == 0));
}
everywhere!(
    closing_with_uploads_under_way_leaves_nothing_behind,
    Profile::usable()
);
