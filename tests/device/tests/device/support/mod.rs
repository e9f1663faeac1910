//! Runs a test's body on simulated machines or on the real one, and starts its workers.

pub mod sample;
pub mod user;
pub mod worker;

use std::io::Write;

use pinlane::{Batch, Device, Receiver, ReceiverOptions};
use sim_harness::{Outcome, Process, Profile, Simulator, current_profile};

use sample::Sample;
use worker::{Job, Worker};

pub use test_support::{PATIENCE, eventually, report_skipped};

pub const GPU: Device = Device::cuda(0);
pub const MIB: usize = 1 << 20;

const ON_HARDWARE: &str = "DEVICE_TEST_ON_HARDWARE";

/// Makes two tests of a function: one on the given simulated machines, and one on the real driver,
/// which is skipped without the given number of devices (by default one).
macro_rules! everywhere {
    ($body:ident, $machines:expr) => {
        everywhere!($body, $machines, devices = 1);
    };
    ($body:ident, $machines:expr, devices = $devices:expr) => {
        mod $body {
            use super::*;

            #[test]
            fn simulated() {
                $crate::support::simulate($machines, $body);
            }

            #[test]
            fn on_hardware() {
                $crate::support::run_on_hardware($devices, $body);
            }
        }
    };
}

/// Ends a test as skipped where no simulated machine leads to IPC.
macro_rules! needs_ipc {
    () => {
        if cfg!(windows) {
            return $crate::support::report_skipped("IPC is never tried on Windows");
        }
    };
}

/// Runs `body` on each machine, and fails on a panic, a violation or a leak.
pub fn simulate(machines: impl IntoIterator<Item: Into<Simulator>>, body: impl FnOnce()) {
    sim_harness::run(machines, body);
}

/// Runs `body` on each machine, and leaves the judgement to `check`.
pub fn simulate_and_check(
    machines: impl IntoIterator<Item: Into<Simulator>>,
    body: impl FnOnce(),
    check: impl FnMut(Outcome),
) {
    sim_harness::run_and_check(machines, body, check);
}

/// Runs `body` in a new process, so that it starts with no context.
pub fn run_on_hardware(devices: usize, body: impl FnOnce()) {
    if std::env::var_os(ON_HARDWARE).is_some() {
        return body();
    }
    let probe = pinlane::Probe::with_driver();
    match probe.devices.len() {
        0 => report_skipped(&probe.reason),
        found if found < devices => report_skipped(&format!("it needs {devices} devices")),
        _ => {
            let ended = test_support::this_test()
                .env(ON_HARDWARE, "1")
                .output()
                .unwrap();
            let output =
                String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
            assert!(
                ended.status.success() && output.contains("1 passed"),
                "{output}"
            );
            for line in output.lines().filter(|line| line.contains("SKIPPED")) {
                // Past the test runner's capture.
                _ = writeln!(std::io::stderr(), "{line}");
            }
        }
    }
}

/// The machine of a `simulated` test. Its twin knows none, even when tried on the simulator.
pub fn known_profile() -> Option<Profile> {
    current_profile().filter(|_| std::env::var_os(ON_HARDWARE).is_none())
}

/// This process's record, in a `simulated` test.
pub fn record() -> Option<Process> {
    known_profile().map(|_| Process::current())
}

/// Options for a receiver that delivers pinned host tensors.
pub fn pinning() -> ReceiverOptions {
    ReceiverOptions::new().pin_memory(true)
}

/// Options for a receiver that delivers device tensors.
pub fn uploading() -> ReceiverOptions {
    ReceiverOptions::new().device(GPU)
}

/// A receiver and its channel's name.
pub struct Channel {
    pub receiver: Receiver,
    pub name: String,
}

impl Channel {
    pub fn try_bind(options: ReceiverOptions) -> pinlane::Result<Self> {
        let name = pinlane::unique_name();
        let receiver = options.bind(&name)?;
        Ok(Self { receiver, name })
    }

    pub fn bind(options: ReceiverOptions) -> Self {
        Self::try_bind(options).unwrap()
    }

    pub fn start(&self, job: &Job) -> Worker {
        Worker::start(&self.name, job)
    }

    pub fn next(&mut self) -> Batch {
        self.receiver.recv_within(PATIENCE).unwrap()
    }

    /// Runs a worker to its end. Each batch is checked, and then goes to `visit`.
    pub fn run(&mut self, job: &Job, mut visit: impl FnMut(Batch)) {
        let worker = self.start(job);
        for sample in job.samples() {
            let batch = self.next();
            sample.check(&batch);
            visit(batch);
        }
        worker.finish();
    }

    /// The next batch, which must be this one.
    pub fn expect(&mut self, sample: Sample) -> Batch {
        let batch = self.next();
        sample.check(&batch);
        batch
    }
}
