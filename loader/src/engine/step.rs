//! What the engine hands to the consumer.

use pinlane::{Batch, Error};

/// One outcome of [`Engine::next`](super::Engine::next).
#[derive(Debug)]
pub enum Step {
    /// A worker's batch.
    Batch(Reply),
    /// A worker's description of a failure. Its order counts as delivered.
    Failed(Reply),
    /// This worker's stream is over for the epoch, and its other orders are dropped.
    Ended(usize),
    /// A worker is gone. Every call says so until it is replaced.
    Died(Death),
    /// No order is outstanding.
    Idle,
}

/// The answer to an order.
#[derive(Debug)]
pub struct Reply {
    /// Who answered.
    pub worker: usize,
    /// The order's number in its epoch.
    pub number: u64,
    /// The answer.
    pub batch: Batch,
}

/// A worker that went away without being dismissed.
#[derive(Clone, Debug)]
pub struct Death {
    /// Who died.
    pub worker: usize,
    /// Its process id, if it connected and the platform tells.
    pub pid: Option<u32>,
    /// Whether it had connected.
    pub had_joined: bool,
    /// Its unanswered orders. It was working on the first.
    pub lost: Vec<Pending>,
    /// Deaths of this worker since it last delivered, this one included.
    pub tries: u32,
    /// How its lane ended.
    pub cause: Error,
}

/// An order that has not been answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pending {
    /// Who has it.
    pub worker: usize,
    /// Its number in the epoch.
    pub number: u64,
    /// The bytes that were submitted.
    pub order: Vec<u8>,
}
