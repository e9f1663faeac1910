//! When there is no room: who waits, who may pass the limit, and who gets an error.

use super::grant::MEMORY_MARGIN;
use super::{ANY_LANE, Borrower, NO_LANE, Pool, Waiting};
use crate::channel::lane::protocol::Ask;
use crate::error::{Error, Result, error};
use crate::os;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The lanes are looked at one after the other while they move, so one look can show a standstill
/// that never was. It is believed once nothing has moved for this long.
const STANDSTILL: Duration = Duration::from_millis(10);

/// The longest that other lanes wait for the room of a sender that does not get on with its batch.
const SLOW_WRITER: Duration = Duration::from_secs(5);

/// What a sender was last seen to be doing, and since when.
#[derive(Default)]
pub(super) struct Sighting {
    delivered: u64,
    writing: u64,
    since: Option<Instant>,
}

/// A time since which the consumer has been held up, has taken no batch and has released nothing.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    since: Instant,
    held: usize,
    batches: u64,
}

impl Pool {
    /// Decides on an ask for which no arena is spare or empty. False means that it waits.
    pub(super) fn may_pass_limit(
        &mut self,
        borrower: usize,
        waiting: &mut Waiting,
        system_has_room: bool,
    ) -> Result<bool> {
        let ask = waiting.ask;
        let holds_up = self.holds_up_consumer(borrower, &ask);
        let only_stuck = !holds_up && self.only_stuck_senders_write(borrower, &ask);
        // Their room is of no use to a batch that the consumer's own holdings keep out.
        if !holds_up && (!only_stuck || self.fits_beside_holdings(&ask)) {
            waiting.stall = None;
            let may = only_stuck && system_has_room && self.may_overtake(&ask);
            let since = waiting.overtaking.take().unwrap_or_else(Instant::now);
            waiting.overtaking = may.then_some(since);
            // The arena that has passed the limit already may be on its way back.
            let budget = &self.shared.account_of(ask.class).budget;
            return Ok(may && (budget.used() <= budget.limit || since.elapsed() >= STANDSTILL));
        }
        waiting.overtaking = None;
        let account = self.shared.account_of(ask.class);
        let (held, batches) = (
            account.held_by_consumer(),
            self.shared.batches.load(Relaxed),
        );
        waiting
            .stall
            .take_if(|stall| held < stall.held || batches != stall.batches);
        let since = Instant::now();
        let stalled_for = waiting
            .stall
            .get_or_insert(Stall {
                since,
                held,
                batches,
            })
            .since
            .elapsed();

        // Later batches and the gaps between blocks are not the consumer's doing, so they do not
        // count against this one.
        let limit = account.budget.limit;
        let may_grow = system_has_room && account.budget.used() / 2 <= limit;
        if may_grow && held + ask.holding + ask.bytes <= limit {
            return Ok(stalled_for >= STANDSTILL || self.shared.awaited.load(Relaxed) != ANY_LANE);
        }
        if stalled_for < STANDSTILL || (stalled_for < self.stall_timeout && !ask.has_waited) {
            return Ok(false);
        }
        // Nor is what it has let go of. Only a receive looks at fences, and that may be waiting
        // for this very sender's thread.
        if may_grow && self.shared.awaits_fence(ask.class) {
            return Ok(true);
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

    /// Whether the consumer's next batch is up to this ask, or to senders that are stopped or very slow.
    fn only_stuck_senders_write(&mut self, borrower: usize, ask: &Ask) -> bool {
        let patience = self.stall_timeout.min(SLOW_WRITER);
        let mut nobody_moves = self.shared.awaited.load(Relaxed) == ANY_LANE;
        // All lanes may have come to rest since the last look, and then nobody is in the way.
        let mut has_writer = false;
        for index in 0..self.borrowers.len() {
            let other = &self.borrowers[index];
            let its_ask = match index == borrower {
                true => Some(ask),
                false => other.waiting.as_ref().map(|waiting| &waiting.ask),
            };
            if self.is_at_rest(other, its_ask) {
                continue;
            }
            has_writer = true;
            let writing = self.writing(other, None).unwrap_or(u64::MAX);
            let Borrower { lane, seen, .. } = &mut self.borrowers[index];
            let delivered = lane.delivered.load(Relaxed);
            if (seen.delivered, seen.writing) != (delivered, writing) || lane.waiting() > 0 {
                *seen = Sighting {
                    delivered,
                    writing,
                    since: None,
                };
            }
            let since = seen.since.get_or_insert_with(Instant::now);
            nobody_moves &= since.elapsed() > patience.max(STANDSTILL);
        }
        has_writer && nobody_moves
    }

    fn fits_beside_holdings(&self, ask: &Ask) -> bool {
        let account = self.shared.account_of(ask.class);
        let held = account.held_by_consumer().saturating_add(ask.holding);
        held.saturating_add(ask.bytes) <= account.budget.limit
    }

    /// Stuck senders may go on at any moment, so being kept out by them is never an error, and one
    /// batch at a time passes the limit.
    fn may_overtake(&self, ask: &Ask) -> bool {
        let budget = &self.shared.account_of(ask.class).budget;
        // The batch that is furthest on gets the rest of its tensors before another starts.
        let mut others = self.borrowers.iter().flat_map(|other| &other.waiting);
        let is_first = !others.any(|other| {
            other.ask.class.is_device() == ask.class.is_device()
                && other.ask.holding > ask.holding
                && self.fits_beside_holdings(&other.ask)
        });
        // A sender that has passed the limit may be stuck too. A batch that has begun can finish.
        let used_by_others = budget.used().saturating_sub(ask.holding);
        is_first && used_by_others / 2 <= budget.limit
    }

    /// Whether this is a later batch that would take the room which the awaited one will need.
    pub(super) fn would_crowd_out_awaited(&self, borrower: usize, ask: &Ask) -> bool {
        let account = self.shared.account_of(ask.class);
        let (awaited, limit) = (self.shared.awaited.load(Relaxed), account.budget.limit);
        if limit == usize::MAX || awaited == ANY_LANE || self.holds_up_consumer(borrower, ask) {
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

    /// Whether the consumer can get no further batch until this ask is met.
    fn holds_up_consumer(&self, borrower: usize, ask: &Ask) -> bool {
        let lane = &self.borrowers[borrower].lane;
        match self.shared.awaited.load(Relaxed) {
            NO_LANE => false,
            ANY_LANE => self.borrowers.iter().all(|other| {
                let its_ask = other.waiting.as_ref().map(|waiting| &waiting.ask);
                self.is_at_rest(
                    other,
                    if other.lane.id == lane.id {
                        Some(ask)
                    } else {
                        its_ask
                    },
                )
            }),
            // A lane that has only just been emptied is awaited no more.
            awaited => {
                lane.id == awaited
                    && lane.waiting() == 0
                    && self.shared.awaited.load(Relaxed) == awaited
            }
        }
    }

    /// Whether a lane has no batch in flight, and is writing nothing but what it had when it asked.
    fn is_at_rest(&self, borrower: &Borrower, ask: Option<&Ask>) -> bool {
        let holding = ask.map_or(0, |ask| ask.holding as u64);
        self.writing(borrower, ask)
            .is_some_and(|writing| writing <= holding)
            && (borrower.finished_at.is_some() || borrower.lane.waiting() == 0)
    }

    /// The bytes that a lane has outstanding, of the kind that `ask` is for. None while it is
    /// taking up an arena.
    fn writing(&self, borrower: &Borrower, ask: Option<&Ask>) -> Option<u64> {
        let mut writing = 0_u64;
        for entry in &self.entries {
            let ledger = entry.arena.ledger();
            if ledger
                .loan
                .as_ref()
                .is_some_and(|loan| loan.lane.id == borrower.lane.id)
            {
                if entry.is_on_offer() {
                    return None;
                }
                if ask.is_none_or(|ask| ask.class.is_device() == entry.class.is_device()) {
                    writing = writing.saturating_add(ledger.outstanding());
                }
            }
        }
        Some(writing)
    }

    pub(super) fn shortage(&self, ask: &Ask, why: &str) -> Error {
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
}
