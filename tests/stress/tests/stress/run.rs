//! Starting the `stress` command, with a `/dev/shm` of its own where that is allowed.

use sim_harness::{Profile, Simulator};
use std::process::{Command, Output};
use test_support::linux;

/// Each route, and a simulated machine that leads to it.
const ROUTES: [(Profile, &str); 4] = [
    (Profile::Discrete, "--route pinned"),
    (Profile::Nano, "--route staged"),
    (Profile::Discrete, "--route ipc --device-made"),
    (Profile::Orin, "--route pinned --device-made"),
];

/// `PINLANE_SEED`, or 1.
pub fn seed() -> u64 {
    std::env::var("PINLANE_SEED").map_or(1, |seed| seed.parse().expect("a number"))
}

fn command(arguments: &str, shm_size: Option<&str>) -> Command {
    let wrapper = shm_size.map(linux::with_own_shm);
    let mut words = wrapper
        .iter()
        .flatten()
        .copied()
        .chain([env!("CARGO_BIN_EXE_stress")]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(arguments.split_whitespace());
    command.args(wrapper.map(|_| "--own-shm"));
    command.arg(format!("--seed={}", seed()));
    command
}

/// `size`, unless this user may not mount. Then the checks on `/dev/shm` are reported as skipped.
fn own_shm(size: &str) -> Option<&str> {
    linux::can_run(&linux::with_own_shm(size)).then_some(size)
}

#[track_caller]
fn pass(command: &mut Command) {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let said = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{said}\nreplay with: {command:?}");
    print!("{said}");
}

#[track_caller]
pub fn stress(arguments: &str) {
    pass(&mut command(arguments, own_shm("2g")));
}

#[track_caller]
pub fn stress_in_shm_of(size: &str, arguments: &str) {
    if own_shm(size).is_some() {
        pass(&mut command(arguments, Some(size)));
    }
}

/// Returns what a run that must fail wrote to standard error.
pub fn failure_of(arguments: &str) -> String {
    let output = command(arguments, own_shm("2g")).output().unwrap();
    assert!(!output.status.success(), "the run passed");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// On each route but `shared`. The simulator must see no violation and no leak, except for the
/// kinds in `excused` on the route `ipc`.
#[track_caller]
pub fn stress_on_devices(arguments: &str, excused: &[&str]) {
    for (profile, route) in ROUTES {
        let machine = Simulator::new(profile);
        let arguments = format!("{arguments} {route} --largest 200000");
        pass(machine.apply(&mut command(&arguments, own_shm("2g"))));
        let report = machine.report();
        let mut violations = report.violations();
        let is_excused = |kind: &str| route.contains("ipc") && excused.contains(&kind);
        violations.retain(|violation| !is_excused(&violation.kind));
        assert!(violations.is_empty(), "{arguments}: {violations:?}");
        if !is_excused("leak") {
            assert_eq!(report.leaks(), [""; 0], "{arguments}");
        }
    }
}
