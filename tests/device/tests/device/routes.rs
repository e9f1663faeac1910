//! The same values on every route, and the choice among them.

use pinlane::{Device, ErrorKind, Probe, ReceiverOptions, Route};
use sim_harness::{MemoryIpc, Profile, Simulator};

use crate::support::sample::tensors_of;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, GPU, known_profile, pinning, simulate, uploading};

const BYTES: usize = 300_001;

/// Runs a few batches, and returns their one route and whether they were downloaded.
fn route_of(channel: &mut Channel, made: Made, device: &Device) -> (Route, bool) {
    let mut seen = Vec::new();
    channel.run(&Job::new(made, 10, BYTES), |batch| {
        for tensor in tensors_of(&batch) {
            assert_eq!(tensor.device(), *device, "{made:?} by {}", batch.route());
        }
        seen.push((batch.route(), batch.was_downloaded()));
    });
    seen.dedup();
    assert_eq!(seen.len(), 1, "{seen:?}");
    seen[0]
}

fn every_automatic_route_delivers_the_same_bytes() {
    let probe = Probe::with_driver();
    let ipc_works = known_profile().map(|profile| profile.facts().memory_ipc == MemoryIpc::Works);
    let mut channel = Channel::bind(uploading());
    assert_eq!(
        route_of(&mut channel, Made::OnHost, &GPU),
        (probe.route, false)
    );
    for made in [Made::InPlace, Made::Elsewhere] {
        let found = route_of(&mut channel, made, &GPU);
        match (probe.device_route, ipc_works) {
            (Route::Ipc, Some(true)) => assert_eq!(found, (Route::Ipc, false)),
            (Route::Ipc, None) if found.0 == Route::Ipc => assert!(!found.1),
            _ => assert_eq!(found, (probe.route, true)),
        }
    }
    route_of(&mut channel, Made::OnBoth, &GPU);
    let stats = channel.receiver.stats();
    assert_eq!(
        Route::ALL
            .iter()
            .map(|&route| stats.batches_by(route))
            .sum::<u64>(),
        40
    );
}
everywhere!(
    every_automatic_route_delivers_the_same_bytes,
    Profile::usable()
);

fn every_forced_host_route_delivers_the_same_bytes() {
    let can_register = Probe::with_driver().route == Route::Pinned;
    for route in [Route::Shared, Route::Pinned, Route::Staged] {
        if route != Route::Pinned || can_register {
            let device = if route == Route::Shared {
                Device::CPU
            } else {
                GPU
            };
            let mut channel =
                Channel::bind(ReceiverOptions::new().device(device.clone()).route(route));
            assert_eq!(
                route_of(&mut channel, Made::OnHost, &device),
                (route, false)
            );
            assert_eq!(
                route_of(&mut channel, Made::InPlace, &device),
                (route, true)
            );
            assert!(channel.receiver.route_reason().contains("forced"));
        }
    }
}
everywhere!(
    every_forced_host_route_delivers_the_same_bytes,
    Profile::usable()
);

fn a_receiver_with_no_device_gets_each_tensor_where_it_was_made() {
    for options in [ReceiverOptions::new(), pinning()] {
        let mut channel = Channel::bind(options);
        route_of(&mut channel, Made::OnHost, &Device::CPU);
        route_of(&mut channel, Made::InPlace, &GPU);
        channel.run(&Job::new(Made::OnBoth, 3, BYTES), |batch| {
            let on_host = tensors_of(&batch)
                .into_iter()
                .map(|tensor| tensor.device().is_cpu());
            assert_eq!(Vec::from_iter(on_host), [false, true, true, true, true]);
        });
    }
}
everywhere!(
    a_receiver_with_no_device_gets_each_tensor_where_it_was_made,
    Profile::usable()
);

#[test]
fn ipc_that_fails_or_delivers_zeros_falls_back_with_the_reason() {
    needs_ipc!();
    let with = |profile, cause: &str| Simulator::new(profile).env("CAUSE", cause);
    // The profile's driver delivers zeros, and here nothing tells the probe to expect that.
    let machines = [
        with(Profile::Windows, "does not hold what the receiver wrote"),
        with(Profile::Orin, "Jetson"),
        with(Profile::Discrete, "cuIpcGetMemHandle returned 801").fault("cuIpcGetMemHandle", 801),
        with(Profile::Discrete, "cuIpcOpenMemHandle returned 400").fault("cuIpcOpenMemHandle", 400),
    ];
    simulate(machines, || {
        let mut channel = Channel::bind(uploading());
        assert_eq!(
            route_of(&mut channel, Made::InPlace, &GPU),
            (Route::Pinned, true)
        );
        let reason = channel.receiver.route_reason();
        assert!(
            reason.contains(&std::env::var("CAUSE").unwrap()),
            "{reason}"
        );
        assert_eq!(channel.receiver.stats().downloaded, 10);
    });
}

#[test]
fn a_forced_route_that_cannot_work_is_an_error() {
    let forced = |profile, route| Simulator::new(profile).env("PINLANE_ROUTE", route);
    let machines = [
        forced(Profile::Nano, "pinned"),
        forced(Profile::Orin, "ipc"),
        forced(Profile::NoDevice, "pinned"),
        forced(Profile::Stub, "staged"),
    ];
    simulate(machines, || {
        let error = Channel::try_bind(pinning()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("cannot work"), "{error}");
        // The option comes before the variable.
        Channel::bind(pinning().route(Route::Shared));
    });
}

#[test]
fn forced_ipc_that_fails_its_proof_is_an_error_in_the_worker() {
    needs_ipc!();
    simulate([Profile::Windows], || {
        let channel = Channel::bind(uploading().route(Route::Ipc));
        let error = channel
            .start(&Job::new(Made::InPlace, 1, BYTES))
            .outcome()
            .unwrap_err();
        assert!(error.contains("ipc is forced, but cannot work"), "{error}");
    });
}

#[test]
fn without_a_usable_device_pinning_falls_back_and_a_device_is_an_error() {
    simulate([Profile::Stub, Profile::NoDevice], || {
        let mut channel = Channel::bind(pinning());
        assert_eq!(
            route_of(&mut channel, Made::OnHost, &Device::CPU),
            (Route::Shared, false)
        );
        let reason = Probe::with_driver().reason;
        assert!(channel.receiver.route_reason().contains(&reason));

        let error = Channel::try_bind(uploading()).err().unwrap();
        assert!(error.to_string().contains(&reason), "{error}");
    });
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    simulate([Profile::TwoGpus], || {
        let absent = Device::cuda(2);
        let error = Channel::try_bind(ReceiverOptions::new().device(absent.clone()))
            .err()
            .unwrap();
        let reason = Channel::bind(pinning().pin_device(absent))
            .receiver
            .route_reason();
        for text in [error.to_string(), reason] {
            assert!(text.contains("no cuda:2: this process sees 2"), "{text}");
        }
    });
}

#[test]
fn a_device_in_exclusive_mode_takes_host_made_batches() {
    simulate([Profile::Exclusive], || {
        let mut channel = Channel::bind(uploading());
        assert_eq!(
            route_of(&mut channel, Made::OnHost, &GPU),
            (Route::Pinned, false)
        );
    });
}
