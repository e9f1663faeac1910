//! The facts from which the policy decides.

use crate::channel::lane::protocol::{Ask, Class, Term};
use std::time::{Duration, Instant};

/// The pool at one moment. Lanes and arenas are read one after the other while they change, but
/// each has a counter that only rises. So two equal snapshots in a row show a state that really was.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub arenas: Vec<Arena>,
    pub lanes: Vec<Lane>,
    /// Host memory, then device memory.
    pub accounts: [Account; 2],
    pub awaited: Awaited,
    /// Batches delivered, ever.
    pub batches: u64,
    /// When the consumer last took a batch, dropped a block or turned to another lane.
    pub consumer_moved_at: Instant,
    /// Memory is being allocated or freed, and the accounts do not show it yet.
    pub is_changing: bool,
    /// The receiver is idle, and another idle one keeps the warm pool of this process.
    pub is_surplus: bool,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub page_size: usize,
}

/// Whose batch the consumer takes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Any,
    /// It is waiting for this lane.
    Lane(u64),
    /// It is busy, and will then wait for this lane.
    Later(u64),
    /// It picks its lanes, and has not said which comes next.
    Unknown,
}

/// One kind of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Account {
    /// `usize::MAX` if there is none.
    pub limit: usize,
    pub used: usize,
    /// The bytes that the consumer has taken and that have not been released.
    pub held: usize,
    /// The bytes that it held when a child was forked. They stay held while that child lives.
    pub inherited: usize,
    /// The bytes of batches that were read early, for an upload, and not delivered yet.
    pub read_ahead: usize,
    /// The part of `held` that waits for a fence.
    pub fenced: usize,
    pub awaits_fence: bool,
    pub history: History,
}

/// What earlier asks have shown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct History {
    /// The most bytes that large blocks have needed at once.
    pub peak_demand: usize,
    pub largest_batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Arena {
    pub class: Class,
    pub len: usize,
    /// The size of block that it was made for.
    pub unit: usize,
    pub state: ArenaState,
    /// Whether its pages exist. Its first sender reserves them.
    pub is_reserved: bool,
    /// Whether the pages between its held blocks can be freed. Pinned and device pages cannot.
    pub can_trim: bool,
    pub held: usize,
    /// The longest block that it has room for. It may be zero if no waiting ask could fit.
    pub longest_gap: usize,
    /// Blocks received, ever.
    pub uses: u64,
    pub used_at: Instant,
    /// [`Snapshot::batches`] at `used_at`.
    pub used_at_batch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArenaState {
    Unlent,
    /// Just lent. The sender has the first right to it for a while.
    Offered(Loan),
    /// Lent, with nothing outstanding, so that it can be recalled.
    Idle(Loan),
    /// This many bytes are being written or in flight.
    Busy(Loan, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loan {
    /// An index into [`Snapshot::lanes`].
    pub lane: usize,
    pub term: Term,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub id: u64,
    /// Batches sent, ever.
    pub posted: u64,
    pub in_flight: u64,
    /// When its counts of batches, loans or outstanding bytes last changed.
    pub moved_at: Instant,
    pub waiting: Option<Waiting>,
}

/// An ask that has not been met.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waiting {
    pub ask: Ask,
    pub since: Instant,
    /// It has been refused, and is still met if room comes before the sender reads the refusal.
    pub is_refused: bool,
    /// When the device last had no memory for it.
    pub device_full_at: Option<Instant>,
}

impl Snapshot {
    pub fn account(&self, class: Class) -> &Account {
        &self.accounts[usize::from(class.is_device())]
    }

    /// The arenas that count against the same limit as `class`, with their indices.
    pub fn arenas_beside(&self, class: Class) -> impl Iterator<Item = (usize, &Arena)> + Clone {
        let arenas = self.arenas.iter().enumerate();
        arenas.filter(move |(_, arena)| arena.class.is_device() == class.is_device())
    }
}

impl Arena {
    pub fn loan(&self) -> Option<Loan> {
        match self.state {
            ArenaState::Unlent => None,
            ArenaState::Offered(loan) | ArenaState::Idle(loan) | ArenaState::Busy(loan, _) => {
                Some(loan)
            }
        }
    }

    /// The bytes that its sender is writing, has in flight, or has just asked for.
    pub fn outstanding(&self) -> usize {
        match self.state {
            ArenaState::Offered(_) => self.unit,
            ArenaState::Busy(_, bytes) => bytes,
            _ => 0,
        }
    }

    /// Whether the pool can have it back now.
    pub fn is_available(&self) -> bool {
        matches!(self.state, ArenaState::Unlent | ArenaState::Idle(_))
    }

    pub fn is_empty(&self) -> bool {
        self.is_available() && self.held == 0
    }

    /// The bytes that retiring it now would free.
    pub fn reclaimable(&self) -> usize {
        match self.is_empty() || (self.is_available() && self.can_trim) {
            true => self.len.saturating_sub(self.held),
            false => 0,
        }
    }
}
