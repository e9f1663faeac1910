use serde_json::{Value, json};
use sim_harness::{Profile, Simulator};

use crate::support::{json, pinlane, stdout};

#[test]
fn with_no_gpu_the_probe_succeeds_and_says_why() {
    let mut command = pinlane("probe --verify");
    let report = json(command.env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(
        (&report["route"], &report["devices"]),
        (&json!("shared"), &json!([]))
    );
    assert!(report["platform"].is_string() && report["reason"].as_str().unwrap().contains("CUDA"));
    assert_eq!(
        results(&report),
        "passed unavailable unavailable unavailable unavailable unavailable"
    );
}

/// For host-made `shared`, `pinned` and `staged`, then device-made `ipc` and downloaded, then `mapped`.
fn results(report: &Value) -> String {
    let trials = report["verified"].as_array().unwrap().iter();
    let results: Vec<_> = trials
        .map(|trial| trial["result"].as_str().unwrap())
        .collect();
    results.join(" ")
}

#[test]
fn verify_sends_bytes_over_each_route_that_the_machine_has() {
    let without_ipc = "passed passed passed unavailable passed passed";
    for (profile, expected) in [
        (
            Profile::Discrete,
            "passed passed passed passed passed passed",
        ),
        (Profile::Orin, without_ipc),
        (Profile::Windows, without_ipc),
        (
            Profile::Nano,
            "passed unavailable passed unavailable passed unavailable",
        ),
        (
            Profile::Exclusive,
            "passed passed passed unavailable unavailable passed",
        ),
    ] {
        let machine = Simulator::new(profile);
        let report = json(machine.apply(&mut pinlane("probe --verify")));
        assert_eq!(results(&report), expected, "{report:#}");
        assert_eq!(machine.report().violations().len(), 0);
    }
}

#[test]
fn the_text_names_each_device_and_both_routes_and_makes_no_context() {
    let machine = Simulator::new(Profile::TwoGpus);
    let text = stdout(machine.apply(&mut pinlane("probe")));
    for phrase in [
        "CUDA 13.0",
        "cuda:1",
        "registration: yes, IPC: yes",
        "pinned: ",
        "ipc: ",
    ] {
        assert!(text.contains(phrase), "{text}");
    }
    assert_eq!(
        machine.report().contexts(0) + machine.report().contexts(1),
        0
    );
}

#[test]
fn a_failed_trial_or_an_impossible_route_fails_the_command() {
    for (machine, cause) in [
        (
            Simulator::new(Profile::Discrete).fault("cuMemcpyHtoDAsync", 999),
            "returned 999",
        ),
        (
            Simulator::new(Profile::Nano).env("PINLANE_ROUTE", "pinned"),
            "cannot work",
        ),
    ] {
        let output = machine
            .apply(&mut pinlane("probe --verify"))
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains(cause),
            "{output:?}"
        );
    }
}
