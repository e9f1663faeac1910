//! What `pinlane.torch.DataLoader` stands on: the loader's engine.

mod delivery;
mod engine;
mod lease;
mod position;
mod replies;
mod shared;
mod stopwatch;
mod taken;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use delivery::{Counters, Delivery, Progress};
pub use engine::Engine;
pub use position::{Position, WorkerPosition};
use pyo3::prelude::*;
pub use replies::Replies;
pub use stopwatch::Stopwatch;
pub use taken::Taken;
pub use worker::{EpochStart, Order, Worker};

/// The seed of one batch, mixed as the Rust loader mixes it.
#[pyfunction]
pub fn batch_seed(seed: u64, epoch: u64, number: u64) -> u64 {
    pinlane_loader::internal::batch_seed(seed, epoch, number)
}

/// For locks under which neither Python code nor a wait runs.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
