//! Deciding how to answer an ask: with a spare arena, a new one, a wait or an error.

use super::sizing::Demand;
use super::{ANY_LANE, Entry, Lane, NO_LANE, Pool, Waiting};
use crate::arena::FreeList;
use crate::channel::lane::protocol::{Ask, BIG_BLOCK, Notice, suits};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::os;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long an ask waits for a pending fence before the pool grows.
const FENCE_GRACE: Duration = Duration::from_millis(20);
/// How long a sender has to take up an arena before others may have it.
const OFFER_LIFE: Duration = Duration::from_secs(1);
/// How long a full device is left alone.
const DEVICE_RETRY: Duration = Duration::from_millis(100);
/// What is left to the rest of the machine or cgroup.
const MEMORY_MARGIN: usize = 16 << 20;
/// No machine has this much, and sums of such sizes cannot overflow.
const IMPOSSIBLE: usize = usize::MAX / 8;

impl Entry {
    /// Whether a sender that has not got to it yet still has the first right to it.
    pub(super) fn is_on_offer(&self) -> bool {
        self.offered_at.is_some_and(|at| at.elapsed() < OFFER_LIFE)
    }

    fn takes(&self, ask: &Ask) -> bool {
        self.class == ask.class && suits(self.unit, ask.bytes)
    }
}

impl Pool {
    /// The awaited lane first, then the one that has waited longest.
    pub(super) fn answer_asks(&mut self) {
        let awaited = self.shared.awaited.load(Relaxed);
        let mut queue: Vec<_> = (self.borrowers.iter().enumerate())
            .filter_map(|(index, b)| Some((b.lane.id != awaited, b.waiting.as_ref()?.since, index)))
            .collect();
        queue.sort_unstable();
        for (_, _, borrower) in queue {
            let Some(mut waiting) = self.borrowers[borrower].waiting.take() else {
                continue;
            };
            let found = self.find_arena(borrower, &mut waiting);
            let lent = found.and_then(|entry| {
                entry
                    .map(|e| self.lend(e, borrower, &waiting.ask))
                    .transpose()
            });
            match lent {
                Ok(Some(())) => {}
                Ok(None) => self.borrowers[borrower].waiting = Some(waiting),
                Err(cause) => {
                    let lane = &self.borrowers[borrower].lane;
                    tracing::debug!(%lane, %cause, "refusing an ask");
                    let (ask, cause) = (waiting.ask.id, (&cause).into());
                    lane.notify(&Notice::Refuse { ask, cause });
                }
            }
        }
    }

    /// An entry that is on loan to nobody and has room, or none if the ask must wait.
    fn find_arena(&mut self, borrower: usize, waiting: &mut Waiting) -> Result<Option<usize>> {
        if waiting.allocation.is_some() {
            return self.collect_allocation(waiting);
        }
        let (ask, lane) = (waiting.ask, self.borrowers[borrower].lane.id);
        let budget = self.shared.account_of(ask.class).budget.clone();
        if ask.bytes.saturating_add(ask.holding) > budget.limit.min(IMPOSSIBLE) {
            return Err(self.shortage(&ask, "the batch is larger than all that there can be"));
        }
        if self.would_crowd_out_awaited(borrower, &ask) {
            return Ok(None);
        }
        if let Some(spare) = self.take_spare(&ask, Some(lane)) {
            return Ok(Some(spare));
        }
        let fenced = self.shared.fenced[usize::from(ask.class.is_device())].load(Relaxed);
        if fenced > 0 || self.shared.gate.needs_fence() {
            // Only a receive polls fences, and an event loop makes none unless it is woken.
            self.shared.receiver_bell.ring();
            if fenced >= ask.bytes && waiting.since.elapsed() < FENCE_GRACE {
                return Ok(None);
            }
        }

        let demand = self.demand(&ask);
        let system_room = self.system_room(waiting)?;
        let room = budget.room().min(system_room);
        let has_room = demand.least() <= room;
        if (!has_room || self.is_roomy_enough(&demand))
            && let Some(spare) = self.take_spare(&ask, None)
        {
            return Ok(Some(spare));
        }
        if has_room {
            self.free_outgrown(&ask);
            let fits = demand.preferred() <= room && waiting.device_full.is_none();
            return self.create(
                borrower,
                waiting,
                if fits {
                    demand.preferred()
                } else {
                    demand.least()
                },
            );
        }
        if self.free_empty(ask.class.is_device()) || self.helper.is_busy() {
            return Ok(None);
        }
        if !self.holds_up_consumer(borrower) {
            waiting.stalled = None;
            return Ok(None);
        }
        // Nothing will come free by itself. Later batches and gaps between blocks are not the
        // consumer's doing, so they do not count against this one.
        let held = self.shared.account_of(ask.class).held_by_consumer();
        if held + ask.holding + ask.bytes <= budget.limit
            && budget.used() / 2 <= budget.limit
            && demand.least() <= system_room
        {
            return self.create(borrower, waiting, demand.least());
        }
        waiting.stalled.take_if(|&mut (_, before)| held < before);
        let (since, _) = *waiting.stalled.get_or_insert((Instant::now(), held));
        if since.elapsed() < self.stall_timeout {
            return Ok(None);
        }
        let cause = match &waiting.device_full {
            Some((_, error)) => error.to_string(),
            None => "drop the batches that are no longer needed, or copy what you keep".into(),
        };
        Err(self.shortage(
            &ask,
            &format!("none came free in {:?}; {cause}", self.stall_timeout),
        ))
    }

    /// Recalls the smallest arena with room, from among the unlent ones and those of `only_from`,
    /// or else of any lane.
    fn take_spare(&mut self, ask: &Ask, only_from: Option<u64>) -> Option<usize> {
        let mut candidates: Vec<usize> = (0..self.entries.len()).collect();
        candidates.retain(|&index| {
            let entry = &self.entries[index];
            entry.takes(ask) && entry.reserved && !entry.is_on_offer()
        });
        candidates.sort_by_key(|&index| self.entries[index].arena.len);
        candidates.into_iter().find(|&index| {
            let arena = &self.entries[index].arena;
            let mut ledger = arena.ledger();
            let lent_to = ledger.loan.as_ref().map(|loan| loan.lane.id);
            let is_eligible = only_from.is_none() || lent_to.is_none() || lent_to == only_from;
            is_eligible
                && ledger.held_bytes + ask.bytes <= arena.len
                && ledger.outstanding() == 0
                && FreeList::with_held(arena.len, &ledger.held_ranges())
                    .is_some_and(|free| free.fits(ask.bytes, ask.class.align()))
                && ledger.recall()
        })
    }

    fn demand(&self, ask: &Ask) -> Demand {
        let of_class = || self.entries.iter().filter(|entry| entry.class == ask.class);
        Demand {
            class: ask.class,
            bytes: ask.bytes,
            pooled: of_class()
                .filter(|entry| entry.takes(ask))
                .map(|entry| entry.arena.len)
                .sum(),
            is_rising: of_class().any(|entry| is_outgrown(entry, ask)),
            limit: self.shared.account_of(ask.class).budget.limit,
            page: os::page_size(),
        }
    }

    /// Whether growing would leave the pool a quarter above what it has ever needed at once. Then a
    /// big block is better served by another lane's idle arena.
    fn is_roomy_enough(&mut self, demand: &Demand) -> bool {
        if demand.bytes < BIG_BLOCK {
            return false;
        }
        let (mut total, mut in_use) = (demand.least(), demand.least());
        for entry in self
            .entries
            .iter()
            .filter(|entry| entry.class == demand.class)
        {
            total += entry.arena.len;
            if entry.is_on_offer() || !entry.arena.ledger().is_empty() {
                in_use += entry.arena.len;
            }
        }
        self.peak_demand = self.peak_demand.max(in_use);
        total > self.peak_demand + self.peak_demand / 4
    }

    /// Frees the empty arenas that blocks of a rising size have left behind.
    fn free_outgrown(&mut self, ask: &Ask) {
        self.free_where(|entry| is_outgrown(entry, ask));
    }

    /// What the machine, the cgroup or the device can still supply.
    fn system_room(&self, waiting: &Waiting) -> Result<usize> {
        let ask = &waiting.ask;
        if ask.class.is_device() {
            return match &waiting.device_full {
                // With none of our arenas in use, there is nothing to wait for.
                Some((_, error)) if self.shared.device.budget.used() == 0 => Err(error.clone()),
                Some((at, _)) if at.elapsed() < DEVICE_RETRY => Ok(0),
                _ => Ok(usize::MAX),
            };
        }
        let Some((available, _)) = os::available_memory() else {
            return Ok(usize::MAX);
        };
        let available = available.saturating_sub(MEMORY_MARGIN);
        if ask.bytes + ask.holding > available.saturating_add(self.shared.host.budget.used()) {
            return Err(self.shortage(ask, "the batch is larger than all that there can be"));
        }
        let unreserved = self.entries.iter().filter(|entry| !entry.reserved);
        Ok(available.saturating_sub(unreserved.map(|entry| entry.arena.len).sum()))
    }

    /// Whether this is a later batch that would take the room which the awaited one will need.
    fn would_crowd_out_awaited(&self, borrower: usize, ask: &Ask) -> bool {
        let account = self.shared.account_of(ask.class);
        let (awaited, limit) = (self.shared.awaited.load(Relaxed), account.budget.limit);
        if limit == usize::MAX || awaited == ANY_LANE || self.holds_up_consumer(borrower) {
            return false;
        }
        let in_works: u64 = (self.entries.iter())
            .filter(|entry| entry.class.is_device() == ask.class.is_device())
            .fold(0, |sum, entry| {
                sum.saturating_add(entry.arena.ledger().outstanding())
            });
        let wanted = account.read_ahead.load(Relaxed) + 2 * ask.bytes;
        in_works.saturating_add(wanted as u64) > limit as u64
    }

    /// Whether the consumer can get no further batch until this lane gets memory.
    fn holds_up_consumer(&self, borrower: usize) -> bool {
        let lane = &self.borrowers[borrower].lane;
        match self.shared.awaited.load(Relaxed) {
            NO_LANE => false,
            ANY_LANE => {
                let is_stuck = |other: &Lane| {
                    let mut borrowers = self.borrowers.iter();
                    other.id == lane.id
                        || borrowers.any(|b| b.lane.id == other.id && b.waiting.is_some())
                };
                let nothing_in_flight = (self.borrowers.iter())
                    .all(|b| b.finished_at.is_some() || b.lane.waiting() == 0);
                let nobody_writes = self.entries.iter().all(|entry| {
                    let ledger = entry.arena.ledger();
                    let is_idle = ledger.outstanding() == 0 && !entry.is_on_offer();
                    is_idle || ledger.loan.as_ref().is_none_or(|loan| is_stuck(&loan.lane))
                });
                nothing_in_flight && nobody_writes
            }
            awaited => lane.id == awaited && lane.waiting() == 0,
        }
    }

    fn shortage(&self, ask: &Ask, why: &str) -> Error {
        let account = self.shared.account_of(ask.class);
        let (budget, held) = (&account.budget, account.held_by_consumer());
        let by_limit = (budget.limit != usize::MAX).then(|| {
            let available = budget
                .limit
                .saturating_sub(held.saturating_add(ask.holding));
            (
                available,
                format!("a {} of {} bytes", budget.name, budget.limit),
            )
        });
        let by_system = (os::available_memory().filter(|_| !ask.class.is_device()))
            .map(|(bytes, source)| (bytes.saturating_sub(MEMORY_MARGIN), source.to_owned()));
        let (available, source) = (by_limit.into_iter().chain(by_system).min())
            .unwrap_or_else(|| (0, "the device".into()));
        error!(
            OutOfMemory,
            "{} bytes are wanted (the batch has {} already), the consumer holds {held}, and {source} \
             leaves {available} available: {why}",
            ask.bytes,
            ask.holding
        )
    }

    fn collect_allocation(&mut self, waiting: &mut Waiting) -> Result<Option<usize>> {
        use std::sync::mpsc::TryRecvError;
        let outcome = match waiting
            .allocation
            .as_ref()
            .map(|allocation| allocation.try_recv())
        {
            Some(Ok(outcome)) => outcome,
            Some(Err(TryRecvError::Empty)) => return Ok(None),
            _ => bail!(Device, "the thread that allocates device memory has ended"),
        };
        waiting.allocation = None;
        match outcome {
            Ok(exported) => Ok(Some(self.add_device_arena(exported, &waiting.ask))),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                waiting.device_full = Some((Instant::now(), error));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// Whether an arena was made for single blocks a little smaller than the one asked for.
fn is_outgrown(entry: &Entry, ask: &Ask) -> bool {
    entry.class == ask.class
        && entry.arena.len < ask.bytes
        && entry.unit > ask.bytes - ask.bytes / 4
}
