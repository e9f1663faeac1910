//! Work runs as late as is legal, and mistakes that rely on it running sooner are caught.

use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sim_harness::cuda::{self, Gate, Host, Stream};
use sim_harness::{Process, Profile, Simulator, run, run_and_check};

use crate::{JUNK, PAGE, expect, expect_on, first_byte, start};

const NEVER: Duration = Duration::from_secs(3600);

#[test]
fn the_host_cannot_touch_device_memory() {
    let touch = || {
        let (device, _) = start();
        // SAFETY: the write is meant to end this process, which exists for no other purpose.
        unsafe {
            libc::setrlimit(
                libc::RLIMIT_CORE,
                &libc::rlimit {
                    rlim_cur: 0,
                    rlim_max: 0,
                },
            );
            (device as *mut u8).add(1000).write_volatile(1);
        }
    };
    run_and_check([Profile::Discrete, Profile::Orin], touch, |outcome| {
        assert_eq!(
            outcome.status.signal(),
            Some(libc::SIGSEGV),
            "{}",
            outcome.output
        );
        assert_eq!(outcome.process.live("allocation"), 1);
    });
}

#[test]
fn reusing_a_source_without_a_fence_delivers_the_wrong_bytes() {
    expect(&["source-changed"], || {
        let ((device, stream), host) = (start(), Host::registered(PAGE, 1).unwrap());
        host.upload(device, stream).unwrap();
        host.part(PAGE - 1, 1).fill(2);
        assert_eq!(
            cuda::read(device, PAGE, stream).unwrap()[PAGE - 2..],
            [1, 2]
        );
    });
}

#[test]
fn an_event_on_the_legacy_stream_is_no_fence_for_a_side_stream() {
    expect(&["source-changed"], || {
        let ((device, stream), host) = (start(), Host::registered(PAGE, 1).unwrap());
        let event = cuda::create_event(2).unwrap();
        host.upload(device, stream).unwrap();
        cuda::record(event, Stream::LEGACY).unwrap();
        cuda::synchronize_event(event).unwrap();
        host.fill(2);
        assert_eq!(first_byte(device, stream), 2);
    });
}

#[test]
fn a_fence_in_one_context_does_not_cover_another() {
    expect_on(Profile::TwoGpus, &["source-changed"], || {
        let first = cuda::start(0).unwrap();
        let (host, event) = (
            Host::registered(PAGE, 1).unwrap(),
            cuda::create_event(2).unwrap(),
        );
        cuda::start(1).unwrap();
        let device = cuda::alloc(PAGE).unwrap();
        host.upload(device, Stream::LEGACY).unwrap();
        cuda::record_context(first, event).unwrap();
        cuda::synchronize_event(event).unwrap();
        host.fill(2);
        assert_eq!(first_byte(device, Stream::LEGACY), 2);
    });
}

#[test]
fn ten_thousand_fenced_uploads_deliver_their_bytes_and_leak_nothing() {
    run([Profile::Discrete], || {
        let ((device, stream), host) = (start(), Host::registered(PAGE, 0).unwrap());
        let (context, event) = (cuda::current().unwrap(), cuda::create_event(2).unwrap());
        for round in 0..10_000_u32 {
            host.fill(round as u8);
            host.upload(device, stream).unwrap();
            cuda::record_context(context, event).unwrap();
            while cuda::query_event(event) == Err(600) {}
            host.fill(!round as u8);
            assert_eq!(first_byte(device + 99, stream), round as u8);
        }
        host.unregister().unwrap();
        cuda::destroy_event(event).unwrap();
        cuda::destroy_stream(stream).unwrap();
        cuda::free(device).unwrap();
        assert_eq!(
            Process::current().counter("bytes.upload-pinned"),
            10_000 * PAGE as u64
        );
    });
}

#[test]
fn reading_on_another_stream_without_a_wait_gives_junk() {
    expect(&["race"], || {
        let (device, stream) = start();
        cuda::fill(device, 1, PAGE, stream).unwrap();
        assert_eq!(first_byte(device, Stream::LEGACY), JUNK);
    });
}

#[test]
fn overwriting_device_memory_that_is_still_to_be_read_is_caught() {
    expect(&["race", "source-changed"], || {
        let ((device, reader), writer) = (start(), cuda::side_stream().unwrap());
        let result = Host::pinned(PAGE, 0).unwrap();
        result.download(device, reader).unwrap();
        cuda::fill(device, 2, PAGE, writer).unwrap();
        cuda::synchronize_context().unwrap();
        assert_eq!(result.to_vec()[0], 2);
    });
}

#[test]
fn a_source_that_earlier_work_fills_has_not_changed() {
    expect(&[], || {
        let ((device, first), second) = (start(), cuda::side_stream().unwrap());
        let (host, event) = (
            Host::pinned(PAGE, 0).unwrap(),
            cuda::create_event(2).unwrap(),
        );
        cuda::fill(device, 3, PAGE, first).unwrap();
        host.download(device, first).unwrap();
        cuda::record(event, first).unwrap();
        cuda::wait_event(second, event, 0).unwrap();
        host.upload(device + PAGE as u64, second).unwrap();
        cuda::copy_on_device(device + 2 * PAGE as u64, device + PAGE as u64, PAGE, second).unwrap();
        assert_eq!(
            cuda::read(device, 3 * PAGE, second).unwrap(),
            vec![3; 3 * PAGE]
        );
    });
}

#[test]
fn a_blocking_copy_from_pageable_memory_is_still_pending_for_a_side_stream() {
    expect(&["race"], || {
        let (device, stream) = start();
        cuda::write(device, &[1]).unwrap();
        assert_eq!(first_byte(device, stream), JUNK);
        assert_eq!(first_byte(device, Stream::LEGACY), 1);
    });
}

#[test]
fn pageable_memory_can_be_read_late_too() {
    expect_on(
        Simulator::new(Profile::Discrete).late_pageable(),
        &["source-changed"],
        || {
            let ((device, stream), host) = (start(), Host::pageable(PAGE, 1));
            host.upload(device, stream).unwrap();
            host.fill(2);
            assert_eq!(first_byte(device, stream), 2);
        },
    );
}

#[test]
fn polled_work_passes_after_the_set_number_of_queries() {
    expect_on(
        Simulator::new(Profile::Discrete).polls(5, NEVER),
        &[],
        || {
            let ((device, stream), event) = (start(), cuda::create_event(2).unwrap());
            for poll in [&|| cuda::query_event(event), &|| cuda::query_stream(stream)]
                as [&dyn Fn() -> _; 2]
            {
                for _ in 0..2 {
                    cuda::fill(device, 1, 1, stream).unwrap();
                    cuda::record(event, stream).unwrap();
                    assert_eq!((0..100).position(|_| poll().is_ok()), Some(5));
                }
            }
        },
    );
}

#[test]
fn polled_work_passes_a_set_time_after_its_first_query() {
    let time = Duration::from_millis(5);
    expect_on(
        Simulator::new(Profile::Discrete).polls(u32::MAX, time),
        &[],
        || {
            let (device, stream) = start();
            cuda::fill(device, 1, 1, stream).unwrap();
            thread::sleep(time);
            assert_eq!(cuda::query_stream(stream), Err(600));
            thread::sleep(time);
            assert_eq!(cuda::query_stream(stream), Ok(()));
        },
    );
}

#[test]
fn a_thread_that_waits_behind_a_gate_holds_up_no_other() {
    expect(&[], || {
        let ((device, stream), context) = (start(), cuda::current().unwrap());
        let gate = Gate::close(stream).unwrap();
        let waiter =
            thread::spawn(move || cuda::push(context).and_then(|()| cuda::synchronize(stream)));
        while Process::current().calls("cuStreamSynchronize") == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(first_byte(device, Stream::LEGACY), JUNK);
        assert!(!waiter.is_finished());
        drop(gate);
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_host_function_sees_earlier_work_and_may_not_call_the_driver() {
    expect(&["call-in-host-function"], || {
        let ((device, stream), host) = (start(), Host::pinned(1, 0).unwrap());
        let (sender, receiver) = mpsc::channel();
        host.download(device, stream).unwrap();
        cuda::launch(stream, move || {
            sender.send((host.to_vec(), cuda::device_count())).unwrap()
        })
        .unwrap();
        assert_eq!(receiver.recv().unwrap(), (vec![JUNK], Err(800)));
    });
}

#[test]
fn freeing_device_memory_with_work_pending_is_caught() {
    expect(&["work-pending"], || {
        let (device, stream) = start();
        cuda::fill(device + 5, 1, 1, stream).unwrap();
        cuda::free(device).unwrap();
    });
}

#[test]
fn using_a_destroyed_stream_or_event_is_caught() {
    expect(&["stale-handle"], || {
        let ((_, stream), event) = (start(), cuda::create_event(2).unwrap());
        cuda::destroy_stream(stream)
            .and(cuda::destroy_event(event))
            .unwrap();
        assert_eq!(
            (cuda::synchronize(stream), cuda::query_event(event)),
            (Err(400), Err(400))
        );
        assert_eq!(Process::current().violations.len(), 2);
    });
}
