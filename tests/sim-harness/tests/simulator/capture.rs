//! What the contract does not ask about graph capture.

use std::thread;

use sim_harness::cuda::{self, Stream};
use sim_harness::{Process, Profile};

use crate::{JUNK, driver_call, expect, expect_on, first_byte, out, start};

fn status(stream: Stream) -> u32 {
    let mut status = u32::MAX;
    assert_eq!(
        driver_call("cuStreamIsCapturing", [stream.0, out(&mut status)]),
        0
    );
    status
}

#[test]
fn a_spoiled_capture_refuses_work_until_it_is_ended() {
    expect(&[], || {
        let (device, stream) = start();
        assert_eq!(status(stream), 0);
        cuda::begin_capture(stream, 2).unwrap();
        assert_eq!(
            (status(stream), cuda::begin_capture(stream, 2)),
            (1, Err(401))
        );
        assert_eq!(cuda::synchronize_context(), Err(900));
        assert_eq!(
            (status(stream), cuda::fill(device, 1, 1, stream)),
            (2, Err(901))
        );
        assert_eq!((cuda::end_capture(stream), status(stream)), (Err(901), 0));
        assert_eq!(first_byte(device, stream), JUNK);
    });
}

#[test]
fn a_thread_local_capture_binds_only_its_own_thread() {
    expect(&[], || {
        let ((_, stream), context) = (start(), cuda::current().unwrap());
        cuda::begin_capture(stream, 1).unwrap();
        let other = thread::spawn(move || cuda::push(context).and_then(|()| cuda::alloc(1)));
        assert!(other.join().unwrap().is_ok());
        assert_eq!(
            (cuda::alloc(1), cuda::end_capture(stream)),
            (Err(900), Err(901))
        );
    });
}

#[test]
fn a_stream_joins_a_capture_through_an_event() {
    expect(&[], || {
        let ((_, stream), other) = (start(), cuda::side_stream().unwrap());
        let event = cuda::create_event(2).unwrap();
        cuda::begin_capture(stream, 0)
            .and(cuda::record(event, stream))
            .unwrap();
        assert_eq!(cuda::query_event(event), Err(907));
        cuda::wait_event(other, event, 0).unwrap();
        assert_eq!(status(other), 1);
        let graph = cuda::end_capture(stream).unwrap();
        assert_eq!((status(other), Process::current().live("graph")), (0, 1));
        cuda::destroy_graph(graph).unwrap();
    });
}

#[test]
fn a_capture_survives_a_fence_on_another_device() {
    expect_on(Profile::TwoGpus, &[], || {
        let (_, stream) = start();
        cuda::begin_capture(stream, 0).unwrap();
        let second = cuda::start(1).unwrap();
        cuda::record_context(second, cuda::create_event(2).unwrap()).unwrap();
        assert!(cuda::end_capture(stream).is_ok());
    });
}
