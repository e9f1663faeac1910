//! Where a loader's batches come from: workers that it supervises, or the calling thread.

mod crew;
mod inline;
mod member;
mod report;

use pinlane::{Batch, Receiver, Result, Wait};

use crate::engine::{Dispatch, Position, Stats};
use crate::worker::Description;
pub use crew::OnWorkerDeath;
pub(crate) use crew::{Crew, Supervision};
pub(crate) use inline::Inline;
pub(crate) use member::Launcher;

pub(crate) enum Fed {
    Batch(Batch),
    /// One worker's stream is over, which may make room for an order.
    Ended,
    /// No order is outstanding.
    Idle,
}

/// Turns orders into batches. It starts out dispatching in rotation.
pub(crate) trait Feed: Send {
    /// Takes note of what the workers have said of their dataset, and starts the counters afresh.
    fn settle(&mut self, dataset: Description, dispatch: Dispatch);
    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()>;
    /// The number of the next order, if there is room for it.
    fn wanted(&self) -> Option<u64>;
    fn submit(&mut self, order: &[u8]);
    /// A worker's failure or death is an error.
    fn next(&mut self, wait: Wait) -> Result<Fed>;
    fn position(&self) -> Position;
    fn stats(&self) -> Stats;
    fn receiver(&self) -> Option<&Receiver>;
    fn receiver_mut(&mut self) -> Option<&mut Receiver>;
}
