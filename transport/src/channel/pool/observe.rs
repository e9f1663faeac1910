//! Taking the snapshot from which the policy decides.

use super::entry::{ArenaEntry, AskState, LaneEntry, Pages};
use super::ledger::{Ledger, State};
use super::policy::snapshot::{self, Account, Arena, ArenaState, Snapshot, Waiting};
use super::{GRACE, Pool};
use crate::arena::{BlockOwner, FreeList};
use crate::os::{self, UserHold};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

impl Pool {
    /// Notes what the consumer held at each fork, and forgets the forks whose children have gone.
    pub(super) fn observe_forks(&mut self) {
        let new = std::mem::replace(&mut self.since_last_look, UserHold::begin()).end();
        let accounts = [false, true].map(|on_device| self.shared.resources.account(on_device));
        if accounts.iter().any(|it| it.budget.limit != usize::MAX) {
            self.forks
                .extend(new.map(|forks| (forks, accounts.map(|it| it.held_by_consumer()))));
            self.forks.retain(|(forks, _)| forks.has_living_child());
        }
    }

    pub(super) fn snapshot(&mut self, now: Instant) -> Snapshot {
        let shared = &self.shared;
        // Before the accounts are read, so that they show whatever had finished by now.
        let mut is_changing = shared.changes.load(Acquire) > 0;
        let mut lanes = Vec::with_capacity(self.lanes.len());
        for entry in &mut self.lanes {
            let waiting = entry.pending().map(|pending| {
                is_changing |= matches!(pending.state, AskState::Allocating { .. });
                Waiting {
                    ask: pending.ask,
                    since: pending.since,
                    is_refused: matches!(pending.state, AskState::Refused),
                    device_full_at: pending.device_full.as_ref().map(|(at, _)| *at),
                }
            });
            lanes.push(snapshot::Lane {
                id: entry.lane.id,
                posted: entry.lane.page.posted.batches.load(Acquire),
                in_flight: if entry.is_finished() {
                    0
                } else {
                    entry.lane.waiting()
                },
                moved_at: now,
                waiting,
            });
        }
        let asks = Vec::from_iter(lanes.iter().filter_map(|lane| Some(lane.waiting?.ask)));
        let (batches, awaited) = (shared.batches.load(Relaxed), shared.awaited());

        let mut outstanding = vec![0; lanes.len()];
        let mut describe = |entry: &mut ArenaEntry| {
            let (arena, ledger) = (&entry.arena, entry.arena.ledger());
            let state = state_of(&ledger, arena.len, &self.lanes, now);
            let is_available = matches!(state, ArenaState::Unlent | ArenaState::Idle(_));
            if entry.uses.see(ledger.uses, now) == now || !is_available {
                (entry.uses.at, entry.used_at_batch) = (now, batches);
            }
            if let ArenaState::Busy(loan, bytes) = state {
                outstanding[loan.lane] += bytes;
            }
            // Sorting the held blocks is slow, so the gaps are measured only if an ask may fit.
            let free = arena.len.saturating_sub(ledger.held_bytes);
            let is_wanted = asks
                .iter()
                .any(|ask| ask.class == entry.class && ask.bytes <= free);
            let gaps = (is_available && is_wanted)
                .then(|| FreeList::with_held(arena.len, &ledger.held_ranges()));
            let aligned = |(offset, len): (usize, usize)| {
                (offset + len).saturating_sub(offset.next_multiple_of(entry.class.align()))
            };
            Arena {
                class: entry.class,
                len: arena.len,
                unit: entry.unit,
                state,
                is_reserved: matches!(entry.pages, Pages::Reserved),
                can_trim: arena.accelerator().is_none(),
                held: ledger.held_bytes,
                longest_gap: gaps
                    .flatten()
                    .and_then(|gaps| gaps.ranges().map(aligned).max())
                    .unwrap_or(0),
                uses: ledger.uses,
                used_at: entry.uses.at,
                used_at_batch: entry.used_at_batch,
            }
        };
        let arenas = self.arenas.iter_mut().map(&mut describe).collect();
        for ((entry, lane), bytes) in self.lanes.iter_mut().zip(&mut lanes).zip(outstanding) {
            let progress = (entry.lane.delivered.load(Relaxed), entry.loans, bytes);
            lane.moved_at = entry.progress.see(progress, now);
        }

        let accounts = [false, true].map(|on_device| {
            let account = shared.resources.account(on_device);
            let fenced = account.fenced.load(Relaxed);
            let inherited = self
                .forks
                .iter()
                .map(|(_, held)| held[usize::from(on_device)]);
            Account {
                limit: account.budget.limit,
                used: account.budget.used(),
                held: account.held_by_consumer(),
                read_ahead: account.read_ahead.load(Relaxed),
                fenced,
                awaits_fence: fenced > 0 || shared.resources.release_queue.needs_fence(),
                inherited: inherited.max().unwrap_or(0),
                history: self.history[usize::from(on_device)],
            }
        });
        let consumer = (batches, accounts[0].held + accounts[1].held, awaited);
        Snapshot {
            arenas,
            lanes,
            accounts,
            awaited,
            batches,
            consumer_moved_at: self.consumer.see(consumer, now),
            // A release that left a retired arena empty may have come since the first look.
            is_changing: is_changing || shared.changes.load(Acquire) > 0,
            is_surplus: shared.idleness.is_surplus(),
            idle_timeout: self.options.idle_timeout,
            stall_timeout: self.options.delivery.stall_timeout,
            page_size: os::page_size(),
        }
    }
}

fn state_of(ledger: &Ledger, len: usize, lanes: &[LaneEntry], now: Instant) -> ArenaState {
    let State::Lent(loan) = &ledger.state else {
        return ArenaState::Unlent;
    };
    let lane = lanes.binary_search_by_key(&loan.lane.id, |entry| entry.lane.id);
    let facts = snapshot::Loan {
        lane: lane.expect("a lane stays in the pool while it has a loan"),
        term: loan.term,
    };
    // The count is the sender's word, so it may be anything.
    match loan.outstanding().min(len as u64) as usize {
        _ if loan.offered_at.is_some_and(|at| now - at < GRACE) => ArenaState::Offered(facts),
        0 => ArenaState::Idle(facts),
        bytes => ArenaState::Busy(facts, bytes),
    }
}
