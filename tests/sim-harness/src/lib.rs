//! Runs programs and tests under the simulated CUDA driver, and reads its reports.
//! `docs/simulator.md` is the manual. Whatever goes wrong here panics, and so fails the test.

pub mod cuda;
mod install;
mod peer;
#[path = "../../sim-cuda/src/profile.rs"]
mod profile;
mod report;
mod rerun;
mod simulator;

pub use install::install;
pub use peer::Peer;
pub use profile::{Facts, MemoryIpc, Profile};
pub use report::{Process, Report, Violation};
pub use rerun::{Outcome, current_profile, run, run_and_check};
pub use simulator::Simulator;
