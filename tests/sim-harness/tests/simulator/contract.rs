//! The driver contract, run against the simulator.

use sim_harness::{Profile, Simulator};
use test_support::program;

use crate::CONTRACT;

fn contract(machine: Simulator, arguments: &[&str]) -> (Option<i32>, String) {
    let output = machine
        .apply(program(CONTRACT).args(arguments))
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

#[test]
fn every_profile_gives_the_answers_expected_of_it() {
    for profile in Profile::usable().chain([Profile::Exclusive]) {
        let (code, table) = contract(profile.into(), &[]);
        assert_eq!(code, Some(0), "{table}");
        assert!(!table.contains("\nlisted"), "{table}");
        assert!(table.contains("a SIMULATED driver"), "{table}");
        // Whether /var/tmp is on a disk is up to the real machine.
        let mut allowed = table.lines().filter(|line| line.starts_with("allowed"));
        assert!(allowed.all(|line| line.contains("/var/tmp")), "{table}");
        assert!(
            profile != Profile::TwoGpus || table.contains(" 0 skipped"),
            "{table}"
        );
    }
}

#[test]
fn a_driver_that_behaves_differently_fails_the_contract() {
    let (code, table) = contract(Profile::WslZeros.into(), &["discrete"]);
    assert_eq!(code, Some(1), "{table}");
    let line = table
        .lines()
        .find(|line| line.contains("another process reads memory"))
        .unwrap();
    assert!(
        line.starts_with("DIFFERS") && line.contains("Ok(7)") && line.ends_with("Ok(0)"),
        "{line}"
    );
}

#[test]
fn another_code_is_fatal_only_if_pinlane_uses_it() {
    for (code, status, verdict) in [(304, 0, "listed"), (801, 1, "DIFFERS")] {
        let machine = Simulator::new(Profile::Orin).fault("cuIpcOpenMemHandle", code);
        let (found, table) = contract(machine, &[]);
        let is_it = |line: &str| line.starts_with(verdict) && line.contains("process reads memory");
        assert!(found == Some(status) && table.lines().any(is_it), "{table}");
    }
}

#[test]
fn without_a_usable_driver_the_contract_is_skipped() {
    for (profile, error) in [
        (Profile::Stub, 34),
        (Profile::NoDevice, 100),
        (Profile::Prohibited, 999),
    ] {
        let expected = format!("skipped: the CUDA driver gave error {error}\n");
        assert_eq!(contract(profile.into(), &[]), (Some(77), expected));
    }
}
