//! Runs a test's body in a new process, because the library search path is fixed at start.

use std::env;
use std::fs::{self, File};
use std::process::{ExitStatus, Stdio};

use test_support::{Child, this_test};

use crate::{Process, Profile, Report, Simulator};

/// Set in the new process, and so in its descendants.
const IN_CHILD: &str = "CUDA_SIM_IN_TEST";
/// Tells a body that finished from a test name that matched nothing.
const FINISHED: &str = "[the simulated test reached its end]";

/// How a test's body fared on one machine.
#[derive(Debug)]
pub struct Outcome {
    /// The machine's profile.
    pub profile: Profile,
    /// How the process ended.
    pub status: ExitStatus,
    /// Its standard output and standard error.
    pub output: String,
    /// What the process that ran the body did.
    pub process: Process,
    /// What it and its descendants did.
    pub report: Report,
}

impl Outcome {
    /// Panics unless the body returned.
    #[track_caller]
    pub fn assert_passed(&self) {
        let Self {
            profile,
            status,
            output,
            ..
        } = self;
        assert!(
            status.success() && output.contains(FINISHED),
            "failed on {profile:?} ({status}):\n{output}"
        );
    }
}

/// Runs `body` once on each machine, and panics unless it passes with no violation and no leak.
///
/// The calling test is started afresh each time, so this must be its only statement with an effect.
pub fn run(machines: impl IntoIterator<Item: Into<Simulator>>, body: impl FnOnce()) {
    run_and_check(machines, body, |outcome| {
        outcome.assert_passed();
        outcome.report.assert_clean();
    });
}

/// Like [`run`], but leaves all judgement to `check`, which runs in the original process.
pub fn run_and_check(
    machines: impl IntoIterator<Item: Into<Simulator>>,
    body: impl FnOnce(),
    mut check: impl FnMut(Outcome),
) {
    if env::var_os(IN_CHILD).is_some() {
        body();
        println!("{FINISHED}");
        return;
    }
    for machine in machines {
        let machine = machine.into();
        println!("simulating {machine:?}");
        let mut command = this_test();
        machine.apply(&mut command).env(IN_CHILD, "1");
        // A file, because a pipe would stay open for as long as any orphan lives.
        let log_path = machine.directory().join("output");
        let log = File::create(&log_path).expect("create the log");
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("share the log"))
            .stderr(log);
        let mut child = Child::spawn_as_is(&mut command);
        let Some(status) = child.wait_within(machine.patience) else {
            let output = fs::read(log_path).unwrap_or_default();
            panic!(
                "hung on {machine:?} for {:?}:\n{}",
                machine.patience,
                String::from_utf8_lossy(&output)
            );
        };
        let output = fs::read(log_path).expect("read the log");
        let report = machine.report();
        check(Outcome {
            profile: machine.profile(),
            status,
            output: String::from_utf8_lossy(&output).into_owned(),
            process: report.process(child.id()),
            report,
        });
    }
}

/// The profile under which this process runs, if it runs under the simulator.
pub fn current_profile() -> Option<Profile> {
    Profile::named(&env::var("CUDA_SIM_PROFILE").ok()?)
}
