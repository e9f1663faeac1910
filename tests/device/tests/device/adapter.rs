//! cudarc's own streams and copies on our tensors.

use cudarc::driver::CudaContext;
use pinlane::{Layout, Sender, Stream};
use sim_harness::Profile;

use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, MIB, PATIENCE, simulate, uploading};

fn cudarc_reads_received_tensors_on_any_of_its_streams() {
    let context = CudaContext::new(0).unwrap();
    let (stream, other) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let mut channel = Channel::bind(uploading());
    let job = Job::new(Made::OnHost, 20, MIB);
    let worker = channel.start(&job);
    let mut copies = Vec::new();
    for reader in [&stream, &other].into_iter().cycle().take(20) {
        let batch = channel.next();
        let view = batch
            .tensor("image")
            .unwrap()
            .cudarc_view::<u8>(&stream)
            .unwrap();
        copies.push(reader.clone_dtod(&view).unwrap());
    }
    worker.finish();
    for (sample, copy) in job.samples().zip(copies) {
        assert!(stream.clone_dtoh(&copy).unwrap() == sample.image());
    }
}
everywhere!(
    cudarc_reads_received_tensors_on_any_of_its_streams,
    [Profile::Discrete, Profile::Xavier]
);

fn cudarc_fills_a_reserved_tensor() {
    let context = CudaContext::new(0).unwrap();
    let (stream, other) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let source = stream.clone_htod(&[1.5f32, -2.0, 3.0]).unwrap();
    let mut channel = Channel::bind(uploading());
    let mut sender = Sender::connect(&channel.name).unwrap();
    for writer in [&stream, &other] {
        // SAFETY: the stream outlives the sender.
        let handle = unsafe { Stream::from_cudarc(&stream) };
        let mut tensor = sender
            .reserve_on(&GPU, Layout::of::<f32>([3]).unwrap(), handle, PATIENCE)
            .unwrap();
        let error = tensor.cudarc_view_mut::<f32>(&other).unwrap_err();
        assert!(
            error.to_string().contains("a send would not wait"),
            "{error}"
        );
        writer
            .memcpy_dtod(&source, &mut tensor.cudarc_view_mut(&stream).unwrap())
            .unwrap();
        sender.send(tensor).unwrap();
        let received = channel.next().value().as_tensor().unwrap().to_vec::<f32>();
        assert_eq!(received.unwrap(), [1.5, -2.0, 3.0]);
    }
}
everywhere!(
    cudarc_fills_a_reserved_tensor,
    [Profile::Discrete, Profile::Orin]
);

#[test]
fn a_view_needs_the_right_type_and_device() {
    simulate([Profile::TwoGpus], || {
        let second = CudaContext::new(1).unwrap().default_stream();
        let mut channel = Channel::bind(uploading());
        channel.run(&Job::new(Made::OnHost, 1, 8), |batch| {
            let image = batch.tensor("image").unwrap();
            let error = image.cudarc_view::<u8>(&second).unwrap_err().to_string();
            assert_eq!(
                error,
                "the tensor is on cuda:0, but the stream is on cuda:1"
            );
            assert!(
                image
                    .cudarc_view::<f32>(&second)
                    .unwrap_err()
                    .to_string()
                    .contains("float32")
            );
        });
    });
}
