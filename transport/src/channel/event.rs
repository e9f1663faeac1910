//! What a receiver tells of its lanes.

use crate::delivery::{Batch, LaneId};
use crate::error::Error;

/// The state of a lane.
#[derive(Clone, Copy, Debug)]
pub struct LaneInfo<'a> {
    pub(super) label: &'a str,
    pub(super) pid: Option<u32>,
    pub(super) waiting: usize,
    pub(super) connected: bool,
}

impl<'a> LaneInfo<'a> {
    /// What the sender gave as its [`label`](crate::SenderOptions::label).
    pub fn label(&self) -> &'a str {
        self.label
    }

    /// The sender's process id, unless it lies outside this pid namespace.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// The batches that have been sent and not yet received.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// False once the sender has closed or died, even if batches are still waiting.
    pub fn is_connected(&self) -> bool {
        self.connected
    }
}

/// Something that happened on a channel. A lane's end comes once, after its last batch.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A batch arrived.
    Batch(Batch),
    /// A sender connected.
    Joined(LaneId),
    /// A sender closed in good order.
    Ended(LaneId),
    /// A sender died, or broke the protocol.
    Lost(LaneId, Error),
}
