//! C at both ends of every route, on the simulated driver, and a back end made of callbacks.

use std::process::Command;

use pinlane::unique_name;
use sim_harness::{Profile, Simulator};

use crate::program::{program, run};
use test_support::Child;

fn device(machine: &Simulator, arguments: &[&str]) -> Command {
    let mut command = program("tests/c/device.c", arguments);
    machine.apply(&mut command);
    command
}

/// Returns the bytes that were uploaded from pinned memory, and the memory handles opened.
fn transfer(profile: Profile, made_on: &str, route: &str, is_downloaded: bool) -> (u64, u64) {
    let (machine, name) = (Simulator::new(profile), unique_name());
    let downloaded = u8::from(is_downloaded).to_string();
    let receiver = Child::spawn(&mut device(
        &machine,
        &["receive", &name, route, &downloaded],
    ));
    run(&mut device(&machine, &["send", &name, made_on]));
    receiver.output();
    let report = machine.report();
    report.assert_clean();
    let uploads = report
        .processes()
        .map(|it| it.counter("bytes.upload-pinned"));
    (uploads.sum(), report.calls("cuIpcOpenMemHandle"))
}

const SENT_BYTES: u64 = 8 * (200 << 10);
/// The route of device-made batches on a discrete GPU.
const DEVICE_ROUTE: &str = if cfg!(windows) { "pinned" } else { "ipc" };

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_gets_device_tensors_over_pinned() {
    assert_eq!(
        transfer(Profile::Discrete, "host", "pinned", false),
        (SENT_BYTES, 0)
    );
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_reads_mapped_tensors_with_no_upload() {
    assert_eq!(transfer(Profile::Xavier, "host", "mapped", false), (0, 0));
}

#[cfg(not(windows))]
#[test]
#[ignore = "run scripts/test-ffi"]
fn c_gets_device_tensors_over_ipc() {
    let (uploaded, opened) = transfer(Profile::Discrete, "device", "ipc", false);
    assert!(
        uploaded < 4096 && opened > 0,
        "{uploaded} bytes, {opened} handles"
    );
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn device_tensors_fall_back_to_host_transfer() {
    assert_eq!(
        transfer(Profile::Orin, "device", "pinned", true),
        (SENT_BYTES, 0)
    );
    assert_eq!(
        transfer(Profile::Nano, "device", "staged", true),
        (SENT_BYTES, 0)
    );
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn a_c_loader_delivers_on_the_caller_s_stream() {
    for (made_on, route) in [("host", "pinned"), ("device", DEVICE_ROUTE)] {
        let machine = Simulator::new(Profile::Discrete);
        run(&mut device(&machine, &["load", made_on, route]));
        machine.report().assert_clean();
    }
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_probe_names_the_routes_and_creates_no_context() {
    for (profile, routes) in [
        (Profile::Discrete, ["pinned", DEVICE_ROUTE]),
        (Profile::Nano, ["staged"; 2]),
    ] {
        let machine = Simulator::new(profile);
        run(device(&machine, &["probe"]).args(routes));
        assert_eq!(machine.report().contexts(0), 0);
    }
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn callbacks_pin_and_fence() {
    run(&mut program("tests/c/backend.c", &[&unique_name()]));
}
