//! What the two ends of a lane share: the page, its rings and flags, and the messages.

mod loan_word;
mod page;
pub(crate) mod protocol;
mod ring;
mod sleep;

/// The one place where the lock-free code gets its atomics, so that a model checker can swap them.
use std::sync::atomic;

pub(crate) use page::{AnyBytes, Apart, Flag, SLOTS, SharedPage};
pub(crate) use ring::{Consumer, Producer, Ring};
pub(crate) use sleep::SleepFlag;

/// Why a sender sleeps. The receiver wakes it only for that.
pub(super) mod reason {
    pub const ROOM_IN_FLIGHT: u32 = 1;
    pub const MEMORY: u32 = 2;
    pub const MESSAGE: u32 = 4;
    /// Many batches have been received since the last time.
    pub const MUCH_ROOM: u32 = 8;
    pub const ANY: u32 = 15;
}

/// A sender has much room once no more than this many batches are in flight. It must be woken after
/// as many deliveries at the latest, or its lane could run empty while it sleeps.
pub(super) fn much_room_at(in_flight: usize) -> usize {
    in_flight / 8 * 7
}

impl From<ring::Corrupt> for crate::Error {
    #[cold]
    fn from(corrupt: ring::Corrupt) -> Self {
        crate::error::error!(
            Protocol,
            "the lane's ring is corrupt: {} is {}",
            corrupt.what,
            corrupt.value
        )
    }
}
