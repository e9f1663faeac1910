//! Meeting an ask: with a spare arena if there is one, and otherwise with a new one.

use super::ration::Ration;
use super::snapshot::Arena;
use super::{Action, Case, DEVICE_PATIENCE, Refusal};
use crate::channel::lane::protocol::{BIG_BLOCK, suits};

/// No machine has this much, and sums of such sizes cannot overflow.
const IMPOSSIBLE: usize = usize::MAX / 8;

impl Case<'_> {
    /// None means that the ask waits.
    pub(super) fn answer(&self, free_memory: &dyn Fn() -> usize) -> Option<Action> {
        let ask = &self.waiting.ask;
        let limit = self.pool.account(ask.class).limit;
        if ask.bytes.saturating_add(ask.holding) > limit.min(IMPOSSIBLE) {
            return self.refuse(Refusal::TooLarge);
        }
        let ration = self.ration()?;
        let action = self.find_room(ration, free_memory)?;
        Some(self.recall_before(action).unwrap_or(action))
    }

    fn find_room(&self, ration: Ration, free_memory: &dyn Fn() -> usize) -> Option<Action> {
        let (ask, lane) = (&self.waiting.ask, self.lane);
        let account = self.pool.account(ask.class);
        let is_own = |arena: &Arena| arena.loan().is_none_or(|loan| loan.lane == lane);
        if let Some(own) = self.spare(ration, is_own) {
            return Some(own);
        }
        if account.fenced >= ask.bytes && self.now - self.waiting.since < DEVICE_PATIENCE {
            return None;
        }
        // Moving an arena between lanes costs a round trip, which only a big block is worth.
        let others = self.spare(ration, |_| true);
        let is_oversized = ask.bytes >= BIG_BLOCK && self.would_be_oversized();
        if is_oversized && others.is_some() {
            return others;
        }

        let Some(system_room) = self.system_room(free_memory) else {
            return self.refuse(Refusal::TooLarge);
        };
        let room = account.limit.saturating_sub(account.used).min(system_room);
        if self.least_len() > room {
            return others.or_else(|| self.without_room(ration, room, system_room));
        }
        let is_misfit = |arena: &Arena| {
            is_oversized && arena.class == ask.class && arena.unit >= BIG_BLOCK && arena.is_empty()
        };
        if let Some(misfit) = self.pool.arenas.iter().position(is_misfit) {
            return Some(Action::Retire(misfit));
        }
        // The account shows a device arena only once it is there, so they are made one at a time.
        if ask.class.is_device() && self.pool.is_changing {
            return None;
        }
        let len = self.new_len(room.min(ration.longest));
        let mut arenas = self.pool.arenas.iter();
        let replaces = arenas.position(|arena| arena.is_empty() && self.has_outgrown(arena));
        Some(Action::Create {
            lane,
            len,
            term: ration.term,
            replaces,
        })
    }

    /// Lends the smallest arena that has room and that `is_eligible` picks.
    pub(super) fn spare(
        &self,
        ration: Ration,
        is_eligible: impl Fn(&Arena) -> bool,
    ) -> Option<Action> {
        let ask = &self.waiting.ask;
        let fits = |arena: &Arena| {
            (arena.class == ask.class && suits(arena.unit, ask.bytes))
                && (arena.is_available() && arena.is_reserved)
                && (arena.longest_gap >= ask.bytes && arena.len <= ration.longest)
        };
        let arenas = self.pool.arenas.iter().enumerate();
        let spares = arenas.filter(|(_, arena)| fits(arena) && is_eligible(arena));
        let (arena, _) = spares.min_by_key(|(_, arena)| arena.len)?;
        Some(Action::Lend {
            lane: self.lane,
            arena,
            term: ration.term,
        })
    }

    /// What the machine or the device can still supply. None if no release could make that enough.
    fn system_room(&self, free_memory: &dyn Fn() -> usize) -> Option<usize> {
        let ask = &self.waiting.ask;
        let used = self.pool.account(ask.class).used;
        if ask.class.is_device() {
            return match self.waiting.device_full_at {
                Some(at) if self.now - at < DEVICE_PATIENCE => (used > 0).then_some(0),
                _ => Some(usize::MAX),
            };
        }
        let free = free_memory();
        let unreserved = self.pool.arenas.iter().filter(|arena| !arena.is_reserved);
        let promised: usize = unreserved.map(|arena| arena.len).sum();
        (ask.bytes + ask.holding <= free.saturating_add(used))
            .then(|| free.saturating_sub(promised))
    }
}
