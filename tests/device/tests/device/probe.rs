//! The probe at both depths.

use pinlane::{Platform, Probe, Route};
use sim_harness::{Profile, Simulator, cuda, current_profile};

use crate::support::{Channel, record, simulate};

fn loading_counting_and_probing_create_no_context() {
    drop(Channel::bind(pinlane::ReceiverOptions::new()));
    assert!(record().is_none_or(|record| record.driver_calls() == 0));

    let (count, passive) = (pinlane::device_count(), pinlane::probe());
    assert!(!passive.reason.is_empty());
    assert!(
        cuda::device_count().is_err(),
        "the driver has been initialised"
    );
    assert!(record().is_none_or(|record| record.calls("cuInit") == 0));

    let settled = Probe::with_driver();
    assert!(
        count.is_none_or(|count| count == settled.devices.len()),
        "{passive:?} {settled:?}"
    );
    for device in 0..settled.devices.len() {
        assert_eq!(cuda::is_active(device as i32), Ok(false));
    }
    assert!(record().is_none_or(|record| record.contexts(0) + record.contexts(1) == 0));
}
everywhere!(loading_counting_and_probing_create_no_context, Profile::ALL);

#[test]
fn each_machine_is_recognised_and_given_its_routes() {
    needs_ipc!();
    use {Platform::*, Route::*};
    simulate(Profile::ALL, || {
        let (platform, route, device_route, why) = match current_profile().unwrap() {
            Profile::Xavier | Profile::Orin | Profile::Thor => (Jetson, Pinned, Pinned, "Jetson"),
            Profile::Nano => (Jetson, Staged, Staged, "Jetson"),
            Profile::Wsl | Profile::WslZeros => (Wsl, Pinned, Pinned, "WSL"),
            Profile::Exclusive | Profile::Prohibited => (Linux, Pinned, Pinned, "compute mode"),
            Profile::Stub => (Linux, Shared, Shared, "stub"),
            Profile::NoDevice => (Linux, Shared, Shared, "no CUDA device"),
            _ => (Linux, Pinned, Ipc, "each lane proves it"),
        };
        let probe = Probe::with_driver();
        assert!(probe.device_reason.contains(why), "{probe:?}");
        assert_eq!(
            (probe.platform, probe.route, probe.device_route),
            (platform, route, device_route)
        );
        for info in &probe.devices {
            assert_eq!(info.registration, Some(route == Pinned));
            assert_eq!(info.ipc, Some(device_route == Ipc));
        }
    });
}

#[test]
fn both_depths_honour_cuda_visible_devices() {
    let lists = ["1", "1,0", "", "-1", "0,7,1", "1gpu2", "GPU-ffff"];
    simulate(
        lists.map(|list| Simulator::new(Profile::TwoGpus).visible_devices(list)),
        || {
            let expected = match &*std::env::var("CUDA_VISIBLE_DEVICES").unwrap() {
                "1,0" => 2,
                "1" | "0,7,1" | "1gpu2" => 1,
                _ => 0,
            };
            let uuids = |probe: Probe| {
                Vec::from_iter(probe.devices.into_iter().map(|info| info.uuid.unwrap()))
            };
            assert_eq!(pinlane::device_count(), Some(expected));
            assert_eq!(uuids(pinlane::probe()), uuids(Probe::with_driver()));
        },
    );
}

#[test]
fn without_nvml_the_passive_answer_is_unknown() {
    let discrete = || Simulator::new(Profile::Discrete);
    let machines = [
        Profile::Orin.into(),
        discrete().without_symbol("nvmlDeviceGetCount_v2"),
        discrete().fault("nvmlInit", 9),
    ];
    simulate(machines, || {
        assert_eq!(pinlane::device_count(), None);
        assert!(pinlane::probe().reason.contains("unknown"));
        assert_eq!(Probe::with_driver().devices.len(), 1);
    });
}

#[test]
fn a_broken_driver_is_an_answer() {
    let broken = |cause: &str| Simulator::new(Profile::Discrete).env("CAUSE", cause);
    let machines = [
        broken("lacks cuMemHostRegister_v2").without_symbol("cuMemHostRegister_v2"),
        broken("lacks cuInit").without_symbol("cuInit"),
        broken("123456 (an unknown code)").fault("cuInit", 123_456),
        broken("returned -7").fault("cuDeviceGetAttribute", -7),
        broken("returned 803")
            .fault("cuInit", 803)
            .without_symbol("cuGetErrorName"),
    ];
    simulate(machines, || {
        pinlane::probe();
        let probe = Probe::with_driver();
        assert_eq!((probe.route, probe.devices.len()), (Route::Shared, 0));
        assert!(
            probe.reason.contains(&std::env::var("CAUSE").unwrap()),
            "{probe:?}"
        );
    });
}

#[test]
fn the_probe_reports_a_forced_route_or_why_it_cannot_work() {
    let forced = |route| Simulator::new(Profile::Nano).env("PINLANE_ROUTE", route);
    simulate(
        ["shared", "pinned", "ipc", "fast", "auto"].map(forced),
        || {
            let probe = Probe::with_driver();
            let error = probe.route_error.unwrap_or_default();
            match &*std::env::var("PINLANE_ROUTE").unwrap() {
                "shared" => assert_eq!((probe.route, &*error), (Route::Shared, "")),
                "auto" => assert_eq!((probe.route, &*error), (Route::Staged, "")),
                "fast" => assert!(error.contains("PINLANE_ROUTE: \"fast\""), "{error}"),
                _ => assert!(error.contains("cannot work"), "{error}"),
            }
        },
    );
}
