//! What `pinlane.torch.DataLoader` stands on: the loader's engine, and collation into arenas.

mod collate;
mod engine;
mod lease;
mod worker;

pub use engine::Engine;
use pyo3::prelude::*;
pub use worker::Worker;

/// The seed of one batch, mixed as the Rust loader mixes it.
#[pyfunction]
pub fn batch_seed(seed: u64, epoch: u64, number: u64) -> u64 {
    pinlane_loader::engine::batch_seed(seed, epoch, number)
}
