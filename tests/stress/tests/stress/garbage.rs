//! Peers that break the protocol, and the parsers of their bytes.

use crate::run::{seed, stress, stress_on_devices};
use stress_tests::fuzz::{PARSERS, mutate};
use stress_tests::random::{self, Draw};

#[test]
fn garbage_costs_only_the_lane_that_wrote_it() {
    stress("storm --vandals 300 --senders 6 --life 6 --largest 100000 --memory-limit 100000000");
}

#[test]
fn garbage_costs_only_its_own_lane_on_every_route() {
    stress_on_devices(
        "storm --vandals 30 --batches 30 --life 6 --memory-limit 100000000",
        &[],
    );
}

/// Only the sender knows what it has open, so the early free is its own doing.
#[test]
fn a_sender_that_hides_an_open_device_arena_harms_no_other_lane() {
    let arguments =
        "storm --vandals 15 --batches 30 --false-marks --life 6 --memory-limit 100000000";
    stress_on_devices(arguments, &["free-before-close"]);
}

#[test]
fn the_parsers_accept_or_refuse_mutated_input() {
    for parser in PARSERS {
        let samples = (parser.samples)();
        assert!(
            samples.iter().all(|sample| (parser.check)(sample)),
            "{}",
            parser.name
        );
        let accepts = |&case: &u64| {
            let rng = &mut random::derive(seed(), case);
            let mut bytes = samples[rng.index(samples.len())].clone();
            mutate(&mut bytes, rng);
            let checked = std::panic::catch_unwind(|| (parser.check)(&bytes));
            checked.unwrap_or_else(|_| panic!("{}: {}", parser.name, bytes.escape_ascii()))
        };
        let accepted = (0..30_000).filter(accepts).count();
        println!("{}: {accepted} accepted", parser.name);
        assert!(
            (100..29_000).contains(&accepted),
            "the mutations are too wild or too tame"
        );
    }
}
