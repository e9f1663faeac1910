//! The receiver's memory: the arenas that it creates, lends, takes back and frees.
//!
//! [`Pool`] belongs to the service thread. It takes a snapshot (`observe`), lets the `policy` choose
//! a step, and carries that out (`lend`, `reclaim`), until nothing is left to do. The application's
//! threads touch only [`Shared`], a [`Lane`] and a [`PooledArena`].

mod arena;
mod entry;
mod exported;
mod helper;
mod idle;
mod lane;
mod ledger;
mod lend;
mod observe;
mod policy;
mod reclaim;
mod shared;

pub(super) use arena::PooledArena;
pub(super) use exported::find_in_process;
pub(super) use lane::{Lane, SlotCache};
pub(super) use policy::snapshot::Awaited;
pub(super) use shared::Shared;

use super::ReceiverOptions;
use super::lane::protocol::{Notice, Request};
use crate::error::{Result, bail};
use crate::os::{ForkMark, UserHold};
use entry::{ArenaEntry, AskState, LaneEntry, LaneState, LastChange, PendingAsk};
use helper::Helper;
use policy::Action;
use policy::snapshot::{History, Snapshot};
use std::cell::LazyCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How often the pool looks at what wakes nobody, while something waits for it.
const TICK: Duration = Duration::from_millis(5);
/// How long a sender has to take up an offer, or to exit after its lane has ended. The pool looks
/// for idle arenas this often, too.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    shared: Arc<Shared>,
    options: ReceiverOptions,
    arenas: Vec<ArenaEntry>,
    lanes: Vec<LaneEntry>,
    helper: Helper,
    /// For the host and for devices.
    history: [History; 2],
    /// The consumer's count of batches, its held bytes, and the lane that it awaits.
    consumer: LastChange<(u64, usize, Awaited)>,
    /// Forks whose children live, each with the consumer's held bytes at that time.
    forks: Vec<(ForkMark, [usize; 2])>,
    since_last_look: UserHold,
    reminded_at: Instant,
}

impl Pool {
    pub(super) fn new(shared: Arc<Shared>, options: &ReceiverOptions) -> Self {
        Self {
            helper: Helper::new(shared.clone()),
            shared,
            options: options.clone(),
            arenas: Vec::new(),
            lanes: Vec::new(),
            history: Default::default(),
            consumer: LastChange::new((0, 0, Awaited::Any)),
            forks: Vec::new(),
            since_last_look: UserHold::begin(),
            reminded_at: Instant::now(),
        }
    }

    pub(super) fn add_lane(&mut self, lane: Arc<Lane>) {
        self.lanes.push(LaneEntry::new(lane));
    }

    /// An error means that the sender broke the protocol.
    pub(super) fn handle(&mut self, lane: &Lane, request: Request) -> Result<()> {
        let is_open = |entry: &LaneEntry| entry.lane.id == lane.id && !entry.is_finished();
        let Some(index) = self.lanes.iter().position(is_open) else {
            return Ok(());
        };
        match request {
            Request::Ask(ask) if ask.bytes == 0 || ask.bytes % ask.class.align() != 0 => {
                bail!(Protocol, "the sender asked for {} bytes", ask.bytes)
            }
            Request::Ask(ask) => self.set_state(index, LaneState::Asking(PendingAsk::new(ask))),
            Request::Cancel => self.set_state(index, LaneState::Open),
            Request::Acknowledge { arena } => self.acknowledge(lane, arena),
            Request::Reject { arena, cause } => self.reject(index, arena, &cause.into()),
            Request::Flush => lane.flush(),
        }
        Ok(())
    }

    fn set_state(&mut self, lane: usize, state: LaneState) {
        if let LaneState::Asking(pending) = std::mem::replace(&mut self.lanes[lane].state, state)
            && let AskState::Allocating { arena, .. } = pending.state
        {
            // Freeing device memory is as slow as allocating it.
            self.helper.run(|| drop(arena));
        }
    }

    /// Does whatever has become possible, and says how soon to call again.
    pub(super) fn tend(&mut self) -> Option<Duration> {
        self.take_back_from_finished();
        let has_forks = self.shared.resources.release_queue.review_forks();
        self.observe_forks();
        self.collect_device_arenas();
        self.free_upload_arenas();
        let free_memory = LazyCell::new(|| lend::free_memory().map_or(usize::MAX, |it| it.0));
        let pool = loop {
            let now = Instant::now();
            let pool = self.snapshot(now);
            match policy::decide(&pool, now, &|| *free_memory) {
                None => break pool,
                Some(action) if self.apply(action, &pool, now) => {}
                // A peer was quicker than the snapshot. The links get a turn before the next try.
                Some(_) => return Some(Duration::ZERO),
            }
        };

        let mut has_asks = false;
        for entry in &mut self.lanes {
            let LaneState::Asking(pending) = &mut entry.state else {
                continue;
            };
            has_asks = true;
            if matches!(pending.state, AskState::New) {
                pending.state = AskState::Queued;
                entry.lane.notify(&Notice::Queued {
                    ask: pending.ask.id,
                });
            }
            if pool.account(pending.ask.class).awaits_fence {
                // Only a receive polls fences, and an event loop makes none unless it is woken.
                self.shared.receiver_bell.ring();
            }
        }
        let is_over_limit = pool.accounts.iter().any(|it| it.used > it.limit);
        let under_pressure = has_asks || is_over_limit || pool.is_surplus;
        // A release that came just before the flag went up has woken nobody.
        let is_newly_so =
            !self.shared.under_pressure.swap(under_pressure, SeqCst) && under_pressure;
        let has_orphans = self.lanes.iter().any(LaneEntry::is_finished);
        if is_newly_so {
            Some(Duration::ZERO)
        } else if self.remind_receiver() || has_asks || has_orphans {
            Some(TICK)
        } else {
            let has_memory = has_forks || pool.accounts.iter().any(|it| it.used > 0);
            has_memory.then(|| (self.options.idle_timeout / 2).clamp(TICK, GRACE))
        }
    }

    /// Returns false, and does nothing, if the snapshot no longer holds where that matters.
    fn apply(&mut self, action: Action, pool: &Snapshot, now: Instant) -> bool {
        let is_current = match action {
            Action::Lend { arena, .. }
            | Action::Recall(arena)
            | Action::Retire(arena)
            | Action::GiveBack(arena) => self.recall(arena, pool),
            Action::Create { replaces, .. } => replaces.is_none_or(|it| self.recall(it, pool)),
            Action::Overdraw { .. }
            | Action::Refuse {
                why: policy::Refusal::Stalled,
                ..
            } => self.snapshot(now) == *pool,
            Action::Refuse { .. } => true,
        };
        if !is_current {
            return false;
        }
        if let Action::Lend { lane, .. } | Action::Create { lane, .. } = action
            && let Some(waiting) = pool.lanes[lane].waiting
        {
            let kind = usize::from(waiting.ask.class.is_device());
            self.history[kind] = policy::history_after(pool, &waiting.ask);
        }
        match action {
            Action::Lend { lane, arena, term } => self.lend(arena, lane, term),
            Action::Create {
                lane,
                len,
                term,
                replaces,
            } => {
                replaces.into_iter().for_each(|it| self.retire(it, false));
                self.create(lane, len, term);
            }
            Action::Overdraw { lane, len, term } => self.create(lane, len, term),
            Action::Refuse { lane, why } => self.refuse(lane, why),
            Action::Recall(_) => {}
            Action::Retire(arena) => self.retire(arena, false),
            Action::GiveBack(arena) => {
                self.retire(arena, false);
                self.history = Default::default();
            }
        }
        true
    }

    /// Wakes an event loop that asked for it, once a tick at most. Returns whether that is still to do.
    fn remind_receiver(&mut self) -> bool {
        let wanted = &self.shared.wants_reminder;
        if self.reminded_at.elapsed() >= TICK && wanted.swap(false, SeqCst) {
            self.reminded_at = Instant::now();
            self.shared.receiver_bell.ring();
        }
        wanted.load(Relaxed)
    }

    /// Waits for the helper's jobs, and ends its thread. A later job starts another.
    pub(super) fn stop_helper(&mut self) {
        self.helper.finish();
    }
}
