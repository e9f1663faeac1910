//! Sharing a memory limit, so that the batch which the consumer needs always finds room.
//!
//! A sender fills the arenas that it has on loan without asking, and nobody knows the size of a
//! batch before it is made. So the limit is split in three:
//!
//! - a third is left for the batch that the consumer holds;
//! - a third is left for the *leading* batch, whose loans end with it. If the consumer picks its
//!   lanes, that is the batch that it takes next. Otherwise lanes take turns;
//! - the rest is the *open share*, for all other loans, for the gaps in the leader's arenas, and for
//!   what forked children keep, such as the batch that a loop held when its next epoch began.
//!
//! The limit therefore holds while no batch is larger than a third of it.

use super::shortage::Activity;
use super::snapshot::{Arena, ArenaState, Awaited};
use super::{Action, Case};
use crate::channel::lane::protocol::Term;

/// What a lane may be lent.
#[derive(Clone, Copy)]
pub(super) struct Ration {
    pub term: Term,
    /// The longest arena.
    pub longest: usize,
}

impl Case<'_> {
    /// None means that the ask waits for its turn.
    pub(super) fn ration(&self) -> Option<Ration> {
        let (ask, least) = (&self.waiting.ask, self.least_len());
        let open = |longest| Ration {
            term: Term::Open,
            longest,
        };
        let Some(share) = self.open_share() else {
            return Some(open(usize::MAX));
        };
        let margin = self.pool.account(ask.class).limit / 30;
        let longest = match self.committed(|index| !self.is_recallable(index)) {
            // A lone block may have the whole third.
            0 if least <= share + margin => share.max(least),
            committed => share.saturating_sub(committed),
        };
        if least <= longest {
            return Some(open(longest));
        }
        // The leader gets a little beyond the share, or each of its tensors would need an arena.
        let gaps = (share + margin * 3 / 4).saturating_sub(self.committed(|_| true));
        let longest = least.max(ask.bytes + gaps);
        self.leads().then_some(Ration {
            term: Term::Batch(ask.batch),
            longest,
        })
    }

    /// The recall of an idle loan, if `action` would otherwise pass the open share.
    pub(super) fn recall_before(&self, action: Action) -> Option<Action> {
        let (len, term, moved) = match action {
            Action::Lend { arena, term, .. } => (self.pool.arenas[arena].len, term, Some(arena)),
            Action::Create { len, term, .. } => (len, term, None),
            _ => return None,
        };
        let share = self.open_share().filter(|_| term == Term::Open)?;
        let stays = |index| Some(index) != moved;
        let mut arenas = self.pool.arenas_beside(self.waiting.ask.class);
        let (idle, _) = arenas.find(|&(index, _)| self.is_recallable(index) && stays(index))?;
        (self.committed(stays) + len > share).then_some(Action::Recall(idle))
    }

    fn is_recallable(&self, arena: usize) -> bool {
        matches!(self.pool.arenas[arena].state, ArenaState::Idle(_))
    }

    /// None if the limit is not rationed.
    fn open_share(&self) -> Option<usize> {
        let ask = &self.waiting.ask;
        let account = self.pool.account(ask.class);
        let third = account.limit / 3;
        // A consumer that takes any batch can be starved only by the half-made batches of several
        // lanes. Once a batch is larger than a third, taking turns no longer prevents that.
        let largest = account.history.largest_batch.max(ask.holding + ask.bytes);
        let is_alone = self.pool.lanes.len() == 1 && account.inherited == 0;
        let is_exempt = self.pool.awaited == Awaited::Any && (is_alone || largest > third);
        // Less than a third, to leave room for the leader's gaps and for rounding to pages.
        let kept = account.held.saturating_sub(third).max(account.inherited);
        let share = (third - account.limit / 30).saturating_sub(kept);
        (account.limit != usize::MAX && !is_exempt).then_some(share)
    }

    /// How much of the open share is taken, by batches read ahead and the arenas that `counts` picks.
    fn committed(&self, counts: impl Fn(usize) -> bool) -> usize {
        let class = self.waiting.ask.class;
        let arenas = self.pool.arenas_beside(class).filter(|it| counts(it.0));
        let committed: usize = arenas.map(|(_, arena)| self.commitment(arena)).sum();
        committed + self.pool.account(class).read_ahead
    }

    fn commitment(&self, arena: &Arena) -> usize {
        let untrimmable_gaps = match arena.can_trim || arena.held == 0 {
            true => 0,
            false => arena.len.saturating_sub(arena.held),
        };
        let Some(loan) = arena.loan() else {
            return untrimmable_gaps;
        };
        let lane = &self.pool.lanes[loan.lane];
        let is_due = match self.pool.awaited {
            Awaited::Any => true,
            Awaited::Lane(id) | Awaited::Later(id) => id == lane.id,
            Awaited::Unknown => false,
        };
        match (loan.term, arena.is_available()) {
            (Term::Open, _) => arena.len,
            (term, true) if term.covers(lane.posted) => arena.len,
            (_, true) => untrimmable_gaps,
            (_, false) if is_due => arena.len.saturating_sub(arena.outstanding()),
            (_, false) => arena.len,
        }
    }

    /// Whether this lane's batch is the leading one, or may become it.
    fn leads(&self) -> bool {
        if self.pool.awaited != Awaited::Any {
            return self.is_next();
        }
        let arenas = self.pool.arenas_beside(self.waiting.ask.class);
        let loans = arenas.filter_map(|(_, arena)| arena.loan().filter(|_| !arena.is_available()));
        let mut leaders = loans
            .filter(|loan| loan.term == Term::Batch(self.pool.lanes[loan.lane].posted))
            .map(|loan| loan.lane);
        let has_lapsed = |lane: usize| {
            self.activity(lane) == Activity::Stuck
                || self.pool.lanes[lane]
                    .waiting
                    .is_some_and(|it| it.is_refused)
        };
        leaders.clone().any(|lane| lane == self.lane) || leaders.all(has_lapsed)
    }
}
