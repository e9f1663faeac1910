//! When there is no room: who waits, who may pass the limit, and who is refused.

use super::ration::Ration;
use super::snapshot::{Arena, ArenaState, Awaited};
use super::{Action, Case, DEVICE_PATIENCE, LONG_PAUSE, Refusal};
use crate::channel::lane::protocol::Term;

/// What a lane means to a consumer that waits for any batch. The later cases outweigh the earlier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// It has no batch in flight, and writes nothing unless its ask is met.
    Resting,
    /// It has been writing for so long that it may be stopped.
    Stuck,
    /// It has a batch in flight, or is about to.
    Moving,
}

impl Case<'_> {
    /// For an ask that fits no spare arena, and for which `room` is too little.
    pub(super) fn without_room(
        &self,
        ration: Ration,
        room: usize,
        system_room: usize,
    ) -> Option<Action> {
        let (pool, ask, least) = (self.pool, &self.waiting.ask, self.least_len());
        if pool.is_changing {
            return None;
        }
        let arenas = pool.arenas_beside(ask.class);
        let retire_if_enough = |bytes_of: fn(&Arena) -> usize| {
            let total: usize = arenas.clone().map(|(_, arena)| bytes_of(arena)).sum();
            let (best, _) = arenas.clone().max_by_key(|(_, arena)| bytes_of(arena))?;
            (room + total >= least).then_some(Action::Retire(best))
        };
        if let Some(empty) = retire_if_enough(|arena| if arena.is_empty() { arena.len } else { 0 })
        {
            return Some(empty);
        }

        // Waiting helps unless the consumer's next batch depends on this ask, or on stuck senders.
        let others = match pool.awaited {
            Awaited::Lane(_) if self.is_next() => Activity::Resting,
            Awaited::Any => (0..pool.lanes.len())
                .map(|lane| self.activity(lane))
                .max()?,
            _ => return None,
        };
        if others == Activity::Moving {
            return None;
        }
        let account = pool.account(ask.class);
        let fits_beside_held = account.held + ask.holding + ask.bytes <= account.limit;
        if fits_beside_held {
            if let Some((empty, _)) = arenas.clone().find(|(_, arena)| arena.is_empty()) {
                return Some(Action::Retire(empty));
            }
            let any_len = Ration {
                longest: usize::MAX,
                ..ration
            };
            let within_limit = retire_if_enough(Arena::reclaimable);
            if let Some(action) = within_limit.or_else(|| self.spare(any_len, |_| true)) {
                return Some(action);
            }
        }

        // Only a receive looks at fences, and that may be waiting for this very sender's thread.
        let waited = self.now - self.waiting.since.max(pool.consumer_moved_at);
        let has_stalled = waited >= pool.stall_timeout;
        let may_pass = match account.awaits_fence {
            true => has_stalled || (fits_beside_held && waited >= LONG_PAUSE),
            false => fits_beside_held,
        };
        // Each sender that passes the limit may get stuck in its turn, so there is a bound.
        let used_by_others = account.used.saturating_sub(ask.holding);
        if may_pass && least <= system_room && used_by_others / 2 <= account.limit {
            let (lane, term) = (self.lane, Term::Batch(ask.batch));
            return Some(Action::Overdraw {
                lane,
                len: least,
                term,
            });
        }
        // Stuck senders may go on at any moment, so being kept out by them alone is no error.
        let is_hopeless = others == Activity::Resting || !fits_beside_held;
        self.refuse(Refusal::Stalled)
            .filter(|_| has_stalled && is_hopeless)
    }

    pub(super) fn activity(&self, lane: usize) -> Activity {
        let facts = &self.pool.lanes[lane];
        let ask = facts.waiting.map(|waiting| waiting.ask);
        let mut writing = 0;
        for arena in &self.pool.arenas {
            let counts = ask.is_none_or(|ask| ask.class.is_device() == arena.class.is_device());
            match arena.state {
                ArenaState::Offered(loan) if loan.lane == lane => return Activity::Moving,
                ArenaState::Busy(loan, bytes) if loan.lane == lane && counts => writing += bytes,
                _ => {}
            }
        }
        let patience = self.pool.stall_timeout.clamp(DEVICE_PATIENCE, LONG_PAUSE);
        if facts.in_flight > 0 {
            Activity::Moving
        } else if writing <= ask.map_or(0, |ask| ask.holding) {
            Activity::Resting
        } else if self.now - facts.moved_at > patience {
            Activity::Stuck
        } else {
            Activity::Moving
        }
    }
}
