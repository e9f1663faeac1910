//! Asks the loaded CUDA driver how it behaves, and prints its answers beside the simulator's.

mod checks;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use checks::{CODE_MARK, Check};
use sim_harness::{Peer, Profile, cuda, current_profile};
use test_support::{Child, this_program};

const USAGE: &str = "usage: driver-contract [PROFILE]";
/// The exit status that test drivers take to mean "skipped".
const SKIPPED: u8 = 77;
const PATIENCE: Duration = Duration::from_secs(30);
/// The error codes that pinlane tells from other failures.
const USED_CODES: [&str; 8] = ["2", "3", "34", "46", "100", "600", "801", "906"];

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => return compare(current_profile()),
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
            return compare(Profile::named(name));
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn compare(profile: Option<Profile>) -> ExitCode {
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
    let mut facts = profile.unwrap_or_else(nearest_profile).facts();
    facts.driver_version = version;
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
        let shown = observed.replace(CODE_MARK, "");
        let verdict = match () {
            () if expected.is_empty() => "skipped",
            () if expected == shown => "same",
            () if check.is_a_choice => "allowed",
            () if check.is_unused || differs_in_unused_codes(&expected, &observed) => "listed",
            () => "DIFFERS",
        };
        println!("{verdict:8} {:68} {expected:24} {shown}", check.name);
        verdicts.push(verdict);
    }
    let [same, allowed, listed, differ, skipped] =
        ["same", "allowed", "listed", "DIFFERS", "skipped"]
            .map(|kind| verdicts.iter().filter(|&&other| other == kind).count());
    println!(
        "\n{same} same, {allowed} differ where either is allowed, {listed} differ in what pinlane does not use, {differ} differ, {skipped} skipped"
    );
    ExitCode::from(u8::from(differ > 0))
}

/// A Jetson by its compute capability, or else a discrete GPU.
fn nearest_profile() -> Profile {
    let attribute = |number| cuda::device_attribute(number, 0).unwrap_or(0);
    let is_it = |it: &Profile| {
        it.facts().integrated && it.facts().capability == (attribute(75), attribute(76))
    };
    Profile::usable().find(is_it).unwrap_or(Profile::Discrete)
}

/// Whether each difference is a failure with a code that pinlane never looks at. A call that should
/// have succeeded, or a wrong value, is no such difference.
fn differs_in_unused_codes(expected: &str, observed: &str) -> bool {
    let failure = |word: &'_ str| Some(word.strip_prefix("Err(")?.strip_suffix(')')?.to_owned());
    let is_harmless = |(expected, observed): (&str, &str)| {
        let codes = match observed.strip_prefix(CODE_MARK) {
            Some(code) => Some((expected.to_owned(), code.to_owned())),
            None => failure(expected).zip(failure(observed)),
        };
        codes.map_or(expected == observed, |(expected, observed)| {
            let is_used = |code: &str| USED_CODES.contains(&code);
            expected == observed || (expected != "0" && !is_used(&expected) && !is_used(&observed))
        })
    };
    let (expected, observed) = (expected.split(' '), observed.split(' '));
    expected.clone().count() == observed.clone().count() && expected.zip(observed).all(is_harmless)
}

/// Each check has a process of its own, since it may crash, hang or spoil the driver.
fn observe(check: &Check) -> String {
    let mut child = Child::spawn(this_program().args(["--check", check.name]));
    match child.wait_within(PATIENCE) {
        None => return "hung".to_owned(),
        Some(status) if !status.success() => return checks::describe_crash(status),
        Some(_) => {}
    }
    child.hear_all().trim().to_owned()
}
