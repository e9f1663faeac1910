//! Asks the loaded CUDA driver how it behaves, and prints its answers beside the simulator's.

mod checks;

use std::process::{ExitCode, Stdio};
use std::time::Duration;
use std::{env, io};

use checks::Check;
use sim_harness::{Peer, Profile, cuda, current_profile, this_program, wait_or_kill};

const USAGE: &str = "usage: driver-contract [PROFILE]";
/// The exit status that test drivers take to mean "skipped".
const SKIPPED: u8 = 77;
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => return compare(current_profile().unwrap_or(Profile::Discrete)),
        ["--peer"] => Peer::serve(),
        ["--check", name] => {
            let check = checks::all()
                .find(|check| check.name == name)
                .expect("the name of a check");
            println!(
                "{}",
                (check.observe)().unwrap_or_else(|code| format!("its set-up gave {code}"))
            );
        }
        [name] if Profile::named(name).is_some() => {
            return compare(Profile::named(name).expect("checked above"));
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn compare(profile: Profile) -> ExitCode {
    // The context is given back, because in exclusive mode it would keep out every check.
    let usable = cuda::start(0)
        .and_then(|_| cuda::release(0))
        .and_then(|()| cuda::driver_version());
    let Ok(version) = usable.inspect_err(|&code| match code {
        cuda::MISSING => println!("skipped: there is no CUDA driver"),
        code => println!("skipped: the CUDA driver gave error {code}"),
    }) else {
        return ExitCode::from(SKIPPED);
    };
    let facts = profile.facts();
    let kind = if cuda::is_simulated() {
        "SIMULATED"
    } else {
        "real"
    };
    println!(
        "Observed: a {kind} driver, version {version}. Expected: the simulator's {} profile.\n",
        facts.name
    );
    println!("{:8} {:68} {:24} observed", "", "check", "expected");

    let mut verdicts = Vec::new();
    for check in checks::all() {
        let (expected, observed) = match (check.applies)(&facts) {
            true => (check.expected(&facts), observe(&check)),
            false => Default::default(),
        };
        let verdict = match () {
            () if expected.is_empty() => "skipped",
            () if expected == observed => "same",
            () if check.is_a_choice => "allowed",
            () => "DIFFERS",
        };
        println!("{verdict:8} {:68} {expected:24} {observed}", check.name);
        verdicts.push(verdict);
    }
    let [same, allowed, differ, skipped] = ["same", "allowed", "DIFFERS", "skipped"]
        .map(|kind| verdicts.iter().filter(|&&other| other == kind).count());
    println!(
        "\n{same} same, {allowed} differ where either is allowed, {differ} differ, {skipped} skipped"
    );
    ExitCode::from(u8::from(differ > 0))
}

/// Each check has a process of its own, since it may crash, hang or spoil the driver.
fn observe(check: &Check) -> String {
    let mut command = this_program();
    command.args(["--check", check.name]).stdout(Stdio::piped());
    let mut child = command.spawn().expect("start a check");
    match wait_or_kill(&mut child, PATIENCE) {
        None => return "hung".to_owned(),
        Some(status) if !status.success() => return checks::describe_crash(status),
        Some(_) => {}
    }
    io::read_to_string(child.stdout.expect("piped above"))
        .expect("read the answer")
        .trim()
        .to_owned()
}
