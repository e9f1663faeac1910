//! What the service thread keeps about each arena and each lane.

use super::exported::Exported;
use super::{Lane, PooledArena};
use crate::channel::lane::protocol::{Ask, Class, Term};
use crate::error::{Error, Result};
use crate::os::NameLock;
use std::sync::{Arc, mpsc};
use std::time::Instant;

/// An arena that can still be lent. Who has it is in its ledger, which the consumer changes too.
pub(super) struct ArenaEntry {
    pub arena: Arc<PooledArena>,
    pub class: Class,
    /// The size of block that it was made for.
    pub unit: usize,
    pub pages: Pages,
    pub slots: Vec<Slot>,
    /// Its count of blocks, and the receiver's count of batches when that last changed.
    pub uses: LastChange<u64>,
    pub used_at_batch: u64,
}

pub(super) enum Pages {
    /// Its first sender reserves them. It opens the arena by this name, if there is one.
    Unreserved(Option<NameLock>),
    Reserved,
}

/// The number by which a lane knows an arena, whether or not it is on loan there.
pub(super) struct Slot {
    pub lane: Arc<Lane>,
    pub number: usize,
    pub is_mapped: bool,
}

pub(super) struct LaneEntry {
    pub lane: Arc<Lane>,
    pub state: LaneState,
    /// The number of its last loan.
    pub loans: u16,
    /// It could not use a named arena: it sees another `/dev/shm`, or found that full.
    pub needs_descriptors: bool,
    /// Its batches delivered, loans and outstanding bytes.
    pub progress: LastChange<(u64, u16, usize)>,
}

pub(super) enum LaneState {
    Open,
    Asking(PendingAsk),
    /// The consumer has been done with it since then, but its sender may still be writing.
    Finished(Instant),
}

pub(super) struct PendingAsk {
    pub ask: Ask,
    pub since: Instant,
    pub state: AskState,
    /// When the device last had no memory, and what it said.
    pub device_full: Option<(Instant, Error)>,
}

pub(super) enum AskState {
    New,
    /// The sender has been told that it must wait.
    Queued,
    /// The helper is allocating its device arena.
    Allocating {
        arena: mpsc::Receiver<Result<Exported>>,
        term: Term,
    },
    Refused,
}

impl LaneEntry {
    pub(super) fn new(lane: Arc<Lane>) -> Self {
        Self {
            lane,
            state: LaneState::Open,
            loans: 0,
            needs_descriptors: false,
            progress: LastChange::new((0, 0, 0)),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(self.state, LaneState::Finished(_))
    }

    pub(super) fn pending(&mut self) -> Option<&mut PendingAsk> {
        match &mut self.state {
            LaneState::Asking(pending) => Some(pending),
            _ => None,
        }
    }
}

impl PendingAsk {
    pub(super) fn new(ask: Ask) -> Self {
        Self {
            ask,
            since: Instant::now(),
            state: AskState::New,
            device_full: None,
        }
    }
}

/// A value, and when it was first seen.
pub(super) struct LastChange<T> {
    value: T,
    pub at: Instant,
}

impl<T: PartialEq> LastChange<T> {
    pub(super) fn new(value: T) -> Self {
        Self {
            value,
            at: Instant::now(),
        }
    }

    /// Returns when the value last changed.
    pub(super) fn see(&mut self, value: T, now: Instant) -> Instant {
        if self.value != value {
            *self = Self { value, at: now };
        }
        self.at
    }
}
