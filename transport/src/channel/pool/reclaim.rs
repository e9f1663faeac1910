//! Taking arenas back, and giving their memory back to the system.

use super::entry::{ArenaEntry, LaneState};
use super::ledger::State;
use super::policy::snapshot::Snapshot;
use super::{GRACE, Lane, Pool};
use crate::arena::DEVICE_GRANULE;
use crate::step::Step;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

impl ArenaEntry {
    /// Ends the loan to a lane that is over, if the sender is sure to write no more. Returns false
    /// if that may yet become known.
    fn take_back(&self, lane: &Lane) -> bool {
        let mut ledger = self.arena.ledger();
        let Some(loan) = ledger.loan_to(lane) else {
            return true;
        };
        lane.page.loans[loan.slot].revoke();
        let by_its_word = lane.fault().is_none() && ledger.recall();
        if by_its_word || !lane.has_no_writer() {
            return by_its_word;
        }
        // Work that a killed sender has queued may outlive it, so a device arena stays on loan, to
        // be retired.
        if !self.class.is_device() {
            ledger.state = State::Unlent;
        }
        true
    }
}

impl Pool {
    /// Ends an arena's loan. False if a sender has used the arena since the snapshot.
    pub(super) fn recall(&self, arena: usize, pool: &Snapshot) -> bool {
        let mut ledger = self.arenas[arena].arena.ledger();
        ledger.uses == pool.arenas[arena].uses && ledger.recall()
    }

    /// Takes back the arenas of lanes that are over, and forgets those lanes.
    pub(super) fn take_back_from_finished(&mut self) {
        for index in (0..self.lanes.len()).rev() {
            let lane = &self.lanes[index].lane;
            let since = match self.lanes[index].state {
                LaneState::Finished(since) => since,
                _ if lane.finished.load(SeqCst) => Instant::now(),
                _ if lane.link_ended.load(SeqCst) => {
                    // The consumer has yet to hear of the end, but the sender will ask no more.
                    for mut ledger in self.arenas.iter().map(|entry| entry.arena.ledger()) {
                        if lane.fault().is_none() && ledger.loan_to(lane).is_some() {
                            ledger.recall();
                        }
                    }
                    self.set_state(index, LaneState::Open);
                    continue;
                }
                _ => continue,
            };
            self.set_state(index, LaneState::Finished(since));
            if self.take_back_all(index) || since.elapsed() >= GRACE {
                self.remove_lane(index);
            }
        }
    }

    fn take_back_all(&self, lane: usize) -> bool {
        let lane = &self.lanes[lane].lane;
        self.arenas.iter().filter(|it| !it.take_back(lane)).count() == 0
    }

    /// A closed link alone does not stop a writer, so what the lane still has is retired.
    fn remove_lane(&mut self, lane: usize) {
        let lane = self.lanes.remove(lane).lane;
        for index in (0..self.arenas.len()).rev() {
            let entry = &mut self.arenas[index];
            entry.slots.retain(|slot| slot.lane.id != lane.id);
            if entry.arena.ledger().loan_to(&lane).is_some() {
                self.retire(index, true);
            }
        }
    }

    /// Takes an arena out of the pool. It is freed with its last held block. `may_be_written` says
    /// that its last sender is not known to have stopped.
    pub(super) fn retire(&mut self, index: usize, may_be_written: bool) {
        let ArenaEntry { arena, slots, .. } = self.arenas.swap_remove(index);
        tracing::debug!(len = arena.len, may_be_written, "retiring an arena");
        let mut ledger = arena.ledger();
        (ledger.state, ledger.segment) = (State::Unlent, None);
        drop(ledger);
        Step::Retiring.reached();
        for slot in slots {
            slot.lane.free_slot(slot.number);
        }
        self.helper.run(move || arena.retire(may_be_written));
    }

    /// Frees the empty targets of uploads: those that are idle, or all if device memory is short.
    pub(super) fn free_upload_arenas(&mut self) {
        let budget = &self.shared.resources.device.budget;
        let mut asks = self.lanes.iter_mut().filter_map(|entry| entry.pending());
        let is_short = asks.any(|it| {
            let has_room = it.ask.bytes < budget.room().saturating_sub(DEVICE_GRANULE);
            it.ask.class.is_device() && (it.device_full.is_some() || !has_room)
        });
        let idle =
            match is_short || budget.used() > budget.limit || self.shared.idleness.is_surplus() {
                true => Duration::ZERO,
                false => self.options.idle_timeout,
            };
        let pools = self.shared.resources.upload_pools();
        let arenas = Vec::from_iter(pools.iter().flat_map(|pool| pool.remove_empty(idle)));
        if !arenas.is_empty() {
            self.helper.run(|| drop(arenas));
        }
    }

    /// Ends every loan and lets go of every arena. Those with held blocks live on in them.
    pub(in crate::channel) fn close(mut self) {
        for lane in (0..self.lanes.len()).rev() {
            self.set_state(lane, LaneState::Open);
            self.take_back_all(lane);
            self.remove_lane(lane);
        }
        // No loan is left, so no block that still waits for a fence can be reused.
        self.shared.resources.release_queue.close();
        while let Some(last) = self.arenas.len().checked_sub(1) {
            self.retire(last, false);
        }
        self.helper.finish();
    }
}
