//! The supervisor over a channel: orders go out, replies come in.
//!
//! The Rust, C and Python loaders are all built on this. It says when to start and end workers,
//! but not how, and it does not know what an order means.

mod alarm;
mod consumer;
mod message;
mod stats;
mod watchdog;
mod worker;

pub use consumer::{Engine, Guesses, Reply, Step};
pub use stats::{Bottleneck, Meter, Stats};
pub use worker::{Work, Worker};

/// A seed for one batch: the first number of the generator that the Rust loader gives it on rank 0.
pub fn batch_seed(seed: u64, epoch: u64, number: u64) -> u64 {
    use crate::rng::{Purpose, Rng};
    Rng::derive(seed, Purpose::Batch, &[epoch, 0, number]).next_u64()
}
