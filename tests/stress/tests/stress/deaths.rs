//! Kills, stops and forks, with every batch checked.

use crate::run::{failure_of, stress, stress_on_devices};

#[test]
fn senders_are_killed_and_stopped_at_random() {
    stress("storm --kills 200");
}

#[test]
fn senders_are_killed_and_stopped_at_each_step() {
    // The pause outlasts the time for which an arena stays on offer.
    stress("storm --every-step --senders 10 --pause-ms 1200 --largest 200000");
    stress("storm --every-step --backing memfd");
}

#[test]
fn senders_are_killed_and_stopped_on_every_route() {
    stress_on_devices("storm --every-step --kills 40", &[]);
}

#[test]
fn receivers_and_whole_groups_are_killed_and_stopped() {
    stress("upheaval --every-step --kills 60 --pause-ms 5 --forks --idle-ms 1");
}

#[test]
fn receivers_and_whole_groups_are_killed_and_stopped_on_every_route() {
    // A sender cannot know that the receiver, whose device memory it is writing, has just died.
    // One that closes leaves to its exit the device arenas that senders still have open.
    let arguments = "upheaval --every-step --kills 20 --senders 2 --idle-ms 1";
    stress_on_devices(arguments, &["exporter-gone", "leak"]);
}

#[test]
fn sixty_four_senders_share_the_machine() {
    stress("storm --senders 64 --kills 200 --batches 10000 --largest 100000");
}

#[test]
fn no_wake_up_is_lost_when_the_two_sides_take_turns() {
    stress("storm --senders 1 --in-flight 1 --batches 10000 --life 5000 --largest 256");
}

#[test]
fn forks_at_random_moments_change_nothing() {
    stress("storm --forks --kills 100 --hold-one-in 1");
}

#[test]
fn every_epoch_is_whole_while_workers_are_killed_and_stopped() {
    stress("loader --kills 100 --life 20 --largest 200000");
}

#[test]
fn every_epoch_is_whole_on_every_route() {
    stress_on_devices("loader --kills 10 --life 20", &[]);
}

#[test]
fn workers_follow_a_loader_that_is_killed_at_any_moment() {
    stress("orphans --kills 10 --largest 1000");
}

#[test]
fn the_checks_catch_a_block_that_is_released_early() {
    let said = failure_of("storm --release-early --seconds 60 --idle-ms 100000 --largest 4000");
    assert!(said.contains("wrong bytes"), "{said}");
}
