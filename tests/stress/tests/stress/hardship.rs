//! The same runs where something is short.

use crate::run::{stress, stress_in_shm_of, stress_on_devices};

#[test]
fn a_shm_that_others_fill_at_random_costs_no_batch() {
    stress_in_shm_of("16m", "storm --hog --kills 100 --every-step");
}

#[test]
fn a_full_shm_with_no_fallback_is_an_error_that_can_be_retried() {
    stress_in_shm_of("8m", "storm --hog --backing shm --kills 50 --refusals 50");
}

#[test]
fn few_descriptors_are_an_error_that_can_be_retried() {
    stress("storm --descriptors 32 --senders 8 --kills 50 --refusals 50");
}

#[test]
fn a_low_memory_limit_holds_up_no_lane_for_good() {
    stress("storm --memory-limit 3000000 --tensors 2 --senders 6 --kills 100 --every-step");
}

#[test]
fn a_low_memory_limit_holds_up_no_lane_on_any_route() {
    stress_on_devices("storm --memory-limit 1500000 --kills 20", &[]);
}

#[test]
fn a_low_memory_limit_leaves_every_epoch_whole() {
    stress("loader --memory-limit 3000000 --tensors 2 --kills 30 --life 20");
}
