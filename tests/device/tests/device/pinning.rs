//! Registration of arenas.

use pinlane::{Device, ReceiverOptions, Route};
use sim_harness::{Process, Profile, Report, Simulator, cuda};

use crate::support::sample::tensors_of;
use crate::support::user::User;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, pinning, record, simulate, uploading};

/// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`, which is what PyTorch's `is_pinned` asks.
const MEMORY_TYPE: i32 = 2;

fn every_tensor_of_a_batch_is_pinned_where_it_lies() {
    let _user = User::new(0, 0);
    let can_register = pinlane::Probe::with_driver().route == Route::Pinned;
    let mut channel = Channel::bind(pinning());
    let job = Job::new(Made::OnHost, 4, MIB);
    channel.run(&job, |batch| {
        for tensor in tensors_of(&batch) {
            assert_eq!(
                tensor.is_pinned(),
                batch.route() == Route::Pinned,
                "{tensor:?}"
            );
            assert_eq!(tensor.is_pinned(), can_register);
            if tensor.is_pinned() && !tensor.as_ptr().is_null() {
                assert_eq!(
                    cuda::pointer_attribute(MEMORY_TYPE, tensor.as_ptr() as u64),
                    Ok(1)
                );
            }
        }
    });
    assert!(
        record().is_none_or(|record| record.calls("cuMemHostAlloc") == 0),
        "a copy was made"
    );
}
everywhere!(
    every_tensor_of_a_batch_is_pinned_where_it_lies,
    Profile::usable()
);

#[test]
fn asking_whether_a_tensor_is_pinned_calls_no_driver() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(pinning());
        let _worker = channel.start(&Job::new(Made::OnHost, 1, MIB));
        let batch = channel.next();
        drop(channel);
        let before = Process::current().driver_calls();
        assert!(tensors_of(&batch).iter().all(|tensor| tensor.is_pinned()));
        assert_eq!(Process::current().driver_calls(), before);
    });
}

#[test]
fn an_arena_is_pinned_at_its_real_size() {
    // Rounding 129.5 MiB up to a power of two, or by much at all, would break this budget.
    simulate(
        [Simulator::new(Profile::Discrete).pin_budget(140 * MIB)],
        || {
            let mut channel = Channel::bind(pinning());
            let job = Job::new(Made::OnHost, 1, 129 * MIB + MIB / 2);
            let _worker = channel.start(&job);
            let batch = channel.next();
            assert_eq!(
                batch.route(),
                Route::Pinned,
                "{}",
                channel.receiver.route_reason()
            );
            let pinned = channel.receiver.stats().pinned_bytes;
            assert!((job.bytes..140 * MIB).contains(&pinned), "{pinned}");
        },
    );
}

#[test]
fn a_worker_that_makes_host_batches_never_calls_the_driver() {
    simulate(Profile::usable(), || {
        for options in [pinning(), uploading()] {
            Channel::bind(options).run(&Job::new(Made::OnHost, 20, MIB), drop);
        }
        let report = Report::current();
        let callers = Vec::from_iter(report.processes().map(|process| process.pid));
        assert_eq!(callers, [std::process::id()]);
    });
}

fn only_the_chosen_device_gets_a_context() {
    let second = Device::cuda(1);
    for options in [
        pinning().pin_device(second.clone()),
        ReceiverOptions::new().device(second),
    ] {
        let mut channel = Channel::bind(options);
        let job = Job::new(Made::OnHost, 20, MIB);
        let worker = channel.start(&job);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                job.samples()
                    .for_each(|sample| drop(channel.expect(sample)))
            });
        });
        worker.finish();
        assert_eq!([0, 1].map(cuda::is_active), [Ok(false), Ok(true)]);
    }
    assert!(record().is_none_or(|record| record.contexts(0) == 0));
}
everywhere!(
    only_the_chosen_device_gets_a_context,
    [Profile::TwoGpus],
    devices = 2
);

fn the_current_context_is_left_as_it_was() {
    let exercise = |expected: cuda::Context| {
        for (options, made) in [(pinning(), Made::OnHost), (uploading(), Made::OnBoth)] {
            let mut channel = Channel::bind(options);
            channel.run(&Job::new(made, 8, MIB), |_| {
                assert_eq!(cuda::current(), Ok(expected))
            });
            drop(channel);
            assert_eq!(cuda::current(), Ok(expected));
            let _user = (expected == cuda::Context(0)).then(|| User::new(0, 0));
            assert_eq!(cuda::exchange_capture_mode(0), Ok(0));
        }
    };
    exercise(cuda::Context(0));
    let last = cuda::device_count().unwrap() - 1;
    exercise(User::new(last as u32, 0).context);
}
everywhere!(
    the_current_context_is_left_as_it_was,
    [Profile::TwoGpus, Profile::OldDriver]
);

#[test]
fn a_refused_registration_falls_back_arena_by_arena() {
    simulate(
        [
            Simulator::new(Profile::Discrete).pin_budget(20 * MIB),
            Profile::Wsl.into(),
        ],
        || {
            let mut channel = Channel::bind(uploading());
            let mut routes = Vec::new();
            channel.run(&Job::new(Made::OnHost, 3, MIB), |batch| {
                routes.push(batch.route())
            });
            channel.run(&Job::new(Made::OnHost, 2, 40 * MIB), |batch| {
                routes.push(batch.route())
            });
            let reason = channel.receiver.route_reason();
            assert!(reason.contains("cuMemHostRegister returned 2"), "{reason}");
            channel.run(&Job::new(Made::OnHost, 1, MIB), |batch| {
                routes.push(batch.route())
            });
            use Route::{Pinned, Staged};
            assert_eq!(routes, [Pinned, Pinned, Pinned, Staged, Staged, Pinned]);
        },
    );
}

#[test]
fn staging_copies_only_from_memory_that_the_driver_pinned() {
    let refusing = Simulator::new(Profile::Discrete).fault("cuMemHostRegister", 801);
    simulate([Profile::Nano.into(), refusing], || {
        let mut channel = Channel::bind(uploading());
        let job = Job::new(Made::OnHost, 6, 21 * MIB + 5);
        channel.run(&job, |batch| assert_eq!(batch.route(), Route::Staged));
        let record = Process::current();
        assert_eq!(record.counter("bytes.upload-pageable"), 0);
        assert!(record.calls("cuMemHostAlloc") <= 4, "{record:?}");
    });
}

#[test]
fn a_refusal_is_an_error_when_the_pinned_route_is_forced() {
    simulate(
        [Simulator::new(Profile::Discrete).fault("cuMemHostRegister", 2)],
        || {
            let mut channel = Channel::bind(pinning().route(Route::Pinned));
            let _worker = channel.start(&Job::new(Made::OnHost, 1, MIB));
            let error = channel
                .receiver
                .recv_within(crate::support::PATIENCE)
                .unwrap_err();
            assert!(
                error.to_string().contains("cuMemHostRegister returned 2"),
                "{error}"
            );
        },
    );
}

#[test]
fn nothing_copies_or_polls_behind_a_slow_consumer() {
    simulate([Profile::Discrete, Profile::Nano], || {
        #[cfg(target_os = "linux")]
        let threads = test_support::linux::threads();
        let mut channel = Channel::bind(uploading());
        let _worker = channel.start(&Job::new(Made::OnHost, 100, 5 * MIB));
        (0..10).for_each(|_| drop(channel.next()));
        let before = Process::current().driver_calls();
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(Process::current().driver_calls(), before);
        // The service thread, its helper, and the thread that reads the output of the worker.
        #[cfg(target_os = "linux")]
        assert!(test_support::linux::threads() <= threads + 3);
    });
}
