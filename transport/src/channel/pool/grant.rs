//! Deciding how to answer an ask: with a spare arena, a new one, a wait or an error.

use super::sizing::Demand;
use super::{Entry, Pool, Waiting};
use crate::arena::FreeList;
use crate::channel::lane::protocol::{Ask, BIG_BLOCK, Notice, suits};
use crate::error::{ErrorKind, Result, bail};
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
pub(super) const MEMORY_MARGIN: usize = 16 << 20;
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
        // A release under pressure may recall an arena that is on offer, and no answer comes then.
        for entry in &mut self.entries {
            (entry.offered_at).take_if(|_| entry.arena.ledger().loan.is_none());
        }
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
        if self.shared.awaits_fence(ask.class) {
            // Only a receive polls fences, and an event loop makes none unless it is woken.
            self.shared.receiver_bell.ring();
            let fenced = self.shared.fenced_bytes(ask.class);
            if fenced >= ask.bytes && waiting.since.elapsed() < FENCE_GRACE {
                return Ok(None);
            }
        }

        let demand = self.demand(&ask);
        if self.is_roomy_enough(&demand)
            && let Some(spare) = self.take_spare(&ask, None)
        {
            return Ok(Some(spare));
        }
        let system_room = self.system_room(waiting)?;
        let room = budget.room().min(system_room);
        if demand.least() <= room {
            self.free_outgrown(&ask);
            let fits = demand.preferred() <= room && waiting.device_full.is_none();
            let len = if fits {
                demand.preferred()
            } else {
                demand.least()
            };
            return self.create(borrower, waiting, len);
        }
        if let Some(spare) = self.take_spare(&ask, None) {
            return Ok(Some(spare));
        }
        if self.free_empty(ask.class.is_device()) || self.helper.is_busy() {
            return Ok(None);
        }
        if !self.may_pass_limit(borrower, waiting, demand.least() <= system_room)? {
            return Ok(None);
        }
        // The consumer may have released a batch since the last look.
        match self.take_spare(&ask, None) {
            None if self.free_empty(ask.class.is_device()) => Ok(None),
            None => self.create(borrower, waiting, demand.least()),
            spare => Ok(spare),
        }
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
            lanes: self.borrowers.len(),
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
        // A consumer that is between two batches is about to hold one.
        if self.shared.account_of(demand.class).held_by_consumer() < demand.bytes {
            in_use += demand.least();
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
