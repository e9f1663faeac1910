//! The receiver's memory: the arenas that it creates, lends, takes back and frees.
//!
//! [`Pool`] belongs to the service thread. The application's threads touch only [`Shared`], a
//! [`Lane`] and a [`PooledArena`].

mod arena;
mod buried;
mod exported;
mod grant;
mod helper;
mod lane;
mod lend;
mod reclaim;
mod shared;
mod shortage;
mod sizing;

pub(super) use arena::PooledArena;
pub(super) use exported::find_in_process;
pub(super) use lane::{Lane, Seats};
pub(super) use shared::{ANY_LANE, IpcPolicy, NO_LANE, Shared};

use super::lane::protocol::{Ask, Class, Request};
use super::wait::sooner;
use super::{Backing, ReceiverOptions};
use crate::error::{Error, Result, bail};
use crate::os::{NameLock, Segment};
use exported::Exported;
use helper::Helper;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// How often the pool looks at what wakes nobody, while something waits for it.
const BUSY_TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_secs(1);

/// An arena that can still be lent.
struct Entry {
    arena: Arc<PooledArena>,
    class: Class,
    /// The size of block that it was made for.
    unit: usize,
    /// Absent for a device arena.
    segment: Option<Segment>,
    /// Kept until the first sender has removed the name.
    name: Option<NameLock>,
    is_shm: bool,
    /// Whether its pages exist. An arena that comes back without them is discarded.
    reserved: bool,
    seats: Vec<Seat>,
    /// When it was lent, while that is unacknowledged.
    offered_at: Option<Instant>,
    activity: reclaim::Activity,
}

/// The slot that an arena has on a lane, whether or not it is on loan there.
struct Seat {
    lane: Arc<Lane>,
    slot: usize,
    mapped: bool,
}

/// A lane, and what the pool knows of it.
struct Borrower {
    lane: Arc<Lane>,
    waiting: Option<Waiting>,
    /// The number of its last loan.
    loans: u16,
    /// It could not use a named arena: it sees another `/dev/shm`, or found that full.
    needs_descriptors: bool,
    finished_at: Option<Instant>,
    seen: shortage::Sighting,
}

/// An ask that has not been answered.
struct Waiting {
    ask: Ask,
    since: Instant,
    stall: Option<shortage::Stall>,
    /// Since when only senders that are stuck have been in its way.
    overtaking: Option<Instant>,
    /// The helper is allocating its device arena.
    allocation: Option<mpsc::Receiver<Result<Exported>>>,
    /// When the device last had no memory, and what it said.
    device_full: Option<(Instant, Error)>,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    backing: Backing,
    idle_timeout: Duration,
    stall_timeout: Duration,
    entries: Vec<Entry>,
    borrowers: Vec<Borrower>,
    helper: Helper,
    /// The most bytes that were in use at once, when a big block was asked for.
    peak_demand: usize,
    swept_at: Instant,
    reminded_at: Instant,
}

impl Pool {
    pub(super) fn new(shared: Arc<Shared>, options: &ReceiverOptions) -> Self {
        Self {
            helper: Helper::new(shared.clone()),
            shared,
            backing: options.backing,
            idle_timeout: options.idle_timeout,
            stall_timeout: options.stall_timeout,
            entries: Vec::new(),
            borrowers: Vec::new(),
            peak_demand: 0,
            swept_at: Instant::now(),
            reminded_at: Instant::now(),
        }
    }

    pub(super) fn add_lane(&mut self, lane: Arc<Lane>) {
        self.borrowers.push(Borrower {
            lane,
            waiting: None,
            loans: 0,
            needs_descriptors: false,
            finished_at: None,
            seen: Default::default(),
        });
    }

    /// An error means that the sender broke the protocol.
    pub(super) fn handle(&mut self, lane: &Arc<Lane>, request: Request) -> Result<()> {
        let Some(borrower) = self.borrowers.iter().position(|b| b.lane.id == lane.id) else {
            return Ok(());
        };
        match request {
            Request::Ask(ask) if ask.bytes == 0 || ask.bytes % ask.class.align() != 0 => {
                bail!(
                    Protocol,
                    "the sender asked for a block of {} bytes",
                    ask.bytes
                )
            }
            Request::Ask(ask) => {
                self.cancel(borrower);
                self.borrowers[borrower].waiting = Some(Waiting {
                    ask,
                    since: Instant::now(),
                    stall: None,
                    overtaking: None,
                    allocation: None,
                    device_full: None,
                });
            }
            Request::Cancel => self.cancel(borrower),
            Request::Acknowledge { arena } => self.acknowledge(lane, arena),
            Request::Reject { arena, cause } => self.reject(borrower, arena, &cause.into()),
            Request::Flush => lane.flush(),
        }
        Ok(())
    }

    fn cancel(&mut self, borrower: usize) {
        if let Some(allocation) = self.borrowers[borrower]
            .waiting
            .take()
            .and_then(|w| w.allocation)
        {
            // Freeing device memory is as slow as allocating it.
            self.helper.run(|| drop(allocation));
        }
    }

    /// Wakes an event loop that asked for it, once a tick at most. Returns whether that is still to do.
    fn remind_receiver(&mut self) -> bool {
        let wanted = &self.shared.wants_reminder;
        if self.reminded_at.elapsed() >= BUSY_TICK && wanted.swap(false, Ordering::SeqCst) {
            self.reminded_at = Instant::now();
            self.shared.receiver_bell.ring();
        }
        wanted.load(Ordering::SeqCst)
    }

    /// Does whatever has become possible, and says how soon to call again.
    pub(super) fn tend(&mut self) -> Option<Duration> {
        let has_orphans = self.take_back_from_finished();
        let has_forks = self.shared.gate.review_forks();
        let is_over_limit = self.shed_overdraft();
        self.answer_asks();
        self.free_idle();
        let owes_reminder = self.remind_receiver();

        let has_asks = self
            .borrowers
            .iter()
            .any(|borrower| borrower.waiting.is_some());
        let is_short = self
            .borrowers
            .iter()
            .flat_map(|b| &b.waiting)
            .any(|w| w.allocation.is_none());
        self.shared
            .under_pressure
            .store(is_short || is_over_limit, Ordering::Relaxed);
        let has_memory =
            !self.entries.is_empty() || has_forks || self.shared.device.budget.used() > 0;
        let idle_tick = IDLE_TICK.min(self.idle_timeout / 2).max(BUSY_TICK);
        sooner(
            (has_asks || has_orphans || owes_reminder).then_some(BUSY_TICK),
            has_memory.then_some(idle_tick),
        )
    }
}
