//! The stress runs that CI makes. `scripts/test-stress` builds them with the fault hooks.

#![cfg(all(pinlane_faults, target_os = "linux"))]

mod broadcast;
mod cost;
mod deaths;
mod garbage;
mod hardship;
mod races;
mod run;
mod sizes;
mod store;
