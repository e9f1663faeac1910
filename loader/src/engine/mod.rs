//! The schedule over a channel: orders go out, replies come in.
//!
//! The Rust, C and Python loaders are all built on this. It neither starts workers nor knows what
//! an order means.

mod consumer;
mod message;
mod roster;
mod stats;
mod step;
mod watchdog;
mod worker;

pub use crate::schedule::{Dispatch, Plan, Position, WorkerPosition};
pub use consumer::Engine;
pub(crate) use stats::Meter;
pub use stats::{Bottleneck, Stats};
pub use step::{Death, Pending, Reply, Step};
pub use worker::{Work, Worker};

/// A seed for one batch: the first number of the generator that the Rust loader gives it on rank 0.
pub fn batch_seed(seed: u64, epoch: u64, number: u64) -> u64 {
    use crate::rng::{Purpose, Rng};
    Rng::derive(seed, Purpose::Batch, &[epoch, 0, number]).next_u64()
}
