//! Taking arenas back, and giving their memory back to the system.

use super::{BUSY_TICK, Entry, IDLE_TICK, Lane, Pool, Shared};
use crate::arena::BlockOwner;
use crate::step::Step;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long after its link has closed a sender may take to be known gone.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// An arena is idle before its timeout if this many batches and this much time went by without it.
const PASSED_OVER: (u64, Duration) = (256, Duration::from_secs(5));
/// An idle arena with a few held blocks gives the rest back if that is at least this much.
const WORTH_TRIMMING: usize = 4 << 20;

/// When an arena was last seen in use.
pub(super) struct Activity {
    uses: u64,
    at: Instant,
    batches: u64,
}

impl Activity {
    pub(super) fn starting_now(uses: u64, shared: &Shared) -> Self {
        Self {
            uses,
            at: Instant::now(),
            batches: shared.batches.load(Relaxed),
        }
    }
}

impl Entry {
    /// Ends the loan to a lane that is over, if the sender is sure to write no more. Returns false
    /// if that may yet become known.
    fn take_back(&self, lane: &Lane) -> bool {
        let mut ledger = self.arena.ledger();
        let Some(loan) = ledger.loan.as_ref().filter(|loan| loan.lane.id == lane.id) else {
            return true;
        };
        lane.page.loans[loan.slot].revoke();
        let by_its_word = lane.fault().is_none() && ledger.recall();
        if by_its_word || !lane.has_no_writer() {
            return by_its_word;
        }
        // Work that a killed sender has queued may outlive it, so such a device arena stays on
        // loan, to be retired.
        ledger.loan.take_if(|_| !self.class.is_device());
        true
    }
}

impl Pool {
    /// Takes back the arenas of lanes that are over. Returns whether one of them must be looked at again.
    pub(super) fn take_back_from_finished(&mut self) -> bool {
        for index in (0..self.borrowers.len()).rev() {
            let lane = self.borrowers[index].lane.clone();
            if lane.link_ended.load(SeqCst) {
                self.cancel(index);
            }
            if !lane.finished.load(SeqCst) {
                continue;
            }
            self.cancel(index);
            let since = *self.borrowers[index]
                .finished_at
                .get_or_insert_with(Instant::now);
            let kept = self
                .entries
                .iter()
                .filter(|entry| !entry.take_back(&lane))
                .count();
            if kept == 0 || since.elapsed() >= EXIT_GRACE {
                self.part_with(&lane);
                self.borrowers.remove(index);
            }
        }
        self.free_where(|entry| {
            !entry.reserved && !entry.is_on_offer() && entry.activity.at.elapsed() > IDLE_TICK
        });
        self.borrowers
            .iter()
            .any(|borrower| borrower.finished_at.is_some())
    }

    /// A closed link alone does not stop a writer, so what a lane still has is retired.
    fn part_with(&mut self, lane: &Lane) {
        for index in (0..self.entries.len()).rev() {
            let entry = &mut self.entries[index];
            let had_seat = entry
                .seats
                .extract_if(.., |seat| seat.lane.id == lane.id)
                .count()
                > 0;
            let lent_to = entry.arena.ledger().loan.as_ref().map(|loan| loan.lane.id);
            if lent_to == Some(lane.id) {
                self.retire(index, true);
            } else if had_seat && lent_to.is_none() {
                entry.offered_at = None;
                if !entry.reserved {
                    self.retire(index, false);
                }
            }
        }
    }

    /// Takes an arena out of the pool. It is freed with its last held block.
    fn retire(&mut self, index: usize, may_be_written: bool) {
        let Entry {
            arena,
            seats,
            segment,
            ..
        } = self.entries.swap_remove(index);
        tracing::debug!(len = arena.len, may_be_written, "retiring an arena");
        arena.ledger().loan = None;
        Step::Retiring.reached();
        for seat in seats {
            seat.lane.unseat(seat.slot);
        }
        drop(segment);
        self.helper.run(move || arena.retire(may_be_written));
    }

    /// Frees the empty arenas that `is_due` picks. Returns whether there was one.
    pub(super) fn free_where(&mut self, is_due: impl Fn(&Entry) -> bool) -> bool {
        let before = self.entries.len();
        for index in (0..before).rev() {
            let entry = &self.entries[index];
            if is_due(entry) && !entry.is_on_offer() && {
                let mut ledger = entry.arena.ledger();
                ledger.held.is_empty() && ledger.recall()
            } {
                self.retire(index, false);
            }
        }
        self.entries.len() < before
    }

    pub(super) fn free_empty(&mut self, on_device: bool) -> bool {
        let freed_uploads = on_device && self.free_upload_arenas(Duration::ZERO);
        self.free_where(|entry| entry.class.is_device() == on_device) || freed_uploads
    }

    /// Frees those that are empty and have been idle for so long. Returns whether there was one.
    fn free_upload_arenas(&mut self, idle: Duration) -> bool {
        let pools = self.shared.upload_pools();
        let arenas = Vec::from_iter(pools.iter().flat_map(|pool| pool.remove_empty(idle)));
        let found = !arenas.is_empty();
        if found {
            self.helper.run(|| drop(arenas));
        }
        found
    }

    /// Frees empty arenas while a limit is passed. Returns whether one still is.
    pub(super) fn shed_overdraft(&mut self) -> bool {
        let mut is_over = false;
        for on_device in [false, true] {
            let budget = &self.shared.account(on_device).budget;
            if budget.used() > budget.limit {
                is_over = true;
                self.free_empty(on_device);
            }
        }
        is_over
    }

    pub(super) fn free_idle(&mut self) {
        if self.swept_at.elapsed() < IDLE_TICK.min(self.idle_timeout / 2).max(BUSY_TICK) {
            return;
        }
        self.swept_at = Instant::now();
        self.free_upload_arenas(self.idle_timeout);
        let batches = self.shared.batches.load(Relaxed);
        for index in (0..self.entries.len()).rev() {
            let entry = &mut self.entries[index];
            let is_on_offer = entry.is_on_offer();
            let arena = &entry.arena;
            let mut ledger = arena.ledger();
            if ledger.uses != entry.activity.uses || ledger.outstanding() > 0 || is_on_offer {
                entry.activity = Activity::starting_now(ledger.uses, &self.shared);
                continue;
            }
            let idle = entry.activity.at.elapsed();
            let timed_out = idle >= self.idle_timeout;
            let passed_over =
                batches - entry.activity.batches >= PASSED_OVER.0 && idle >= PASSED_OVER.1;
            let unused = arena.len.saturating_sub(ledger.held_bytes);
            let can_trim =
                unused >= WORTH_TRIMMING.max(arena.len / 2) && arena.accelerator().is_none();
            let is_due = (timed_out || passed_over) && (ledger.held.is_empty() || can_trim);
            if is_due && ledger.recall() {
                drop(ledger);
                self.retire(index, false);
                self.peak_demand = 0;
            }
        }
    }

    /// Ends every loan and lets go of every arena. Those with held blocks live on in them.
    pub(in crate::channel) fn close(mut self) {
        for index in 0..self.borrowers.len() {
            self.cancel(index);
        }
        for borrower in std::mem::take(&mut self.borrowers) {
            for entry in &self.entries {
                entry.take_back(&borrower.lane);
            }
            self.part_with(&borrower.lane);
        }
        // No loan is left, so no block that still waits for a fence can be reused.
        self.shared.gate.close();
        while let Some(last) = self.entries.len().checked_sub(1) {
            self.retire(last, false);
        }
        self.helper.finish();
    }
}
