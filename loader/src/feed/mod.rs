//! Where a loader's batches come from: workers that it supervises, or the calling thread.

mod inline;
mod launch;
mod parallel;
mod report;

use pinlane::{Batch, Result, Wait};

use crate::engine::Engine;
use crate::schedule::{Dispatch, Position, Schedule};
use crate::worker::Description;
pub(crate) use inline::Inline;
pub(crate) use launch::Launcher;
pub(crate) use parallel::Parallel;

pub(crate) enum Fed {
    Batch(Batch),
    /// One worker's stream is over, which may make room for an order.
    Ended,
    /// No order is outstanding.
    Idle,
}

/// Turns orders into batches. It starts out dispatching in rotation.
pub(crate) trait Feed: Send {
    /// Takes note of what the workers have said of their dataset.
    fn settle(&mut self, dataset: Description, dispatch: Dispatch);
    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()>;
    fn schedule(&self) -> &Schedule;
    fn submit(&mut self, order: &[u8]);
    /// Whether [`next`](Self::next) has its answer at hand.
    fn is_ready(&self) -> bool;
    /// A worker's failure or death is an error.
    fn next(&mut self, wait: Wait) -> Result<Fed>;

    fn engine(&self) -> Option<&Engine> {
        None
    }

    fn engine_mut(&mut self) -> Option<&mut Engine> {
        None
    }
}
