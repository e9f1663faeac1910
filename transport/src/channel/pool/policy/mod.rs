//! What the pool does next, as a pure function of a [`Snapshot`] and the time.
//!
//! | File | Decides |
//! |---|---|
//! | this one | the order of the steps, and when idle memory goes back |
//! | `grant` | whether an ask gets a spare arena or a new one |
//! | `ration` | how much of a memory limit each lane may have |
//! | `shortage` | who waits, passes the limit or is refused when there is no room |
//! | `sizing` | how large a new arena is |

mod grant;
mod ration;
mod shortage;
mod sizing;
pub mod snapshot;
#[cfg(test)]
mod tests;

pub use sizing::history_after;

use crate::channel::lane::protocol::Term;
use snapshot::{Arena, ArenaState, Awaited, Snapshot, Waiting};
use std::cmp::Reverse;
use std::time::{Duration, Instant};

/// How long a device gets to pass a fence before the pool grows, or to free memory before it is
/// asked again.
const DEVICE_PATIENCE: Duration = Duration::from_millis(20);
/// A sender that has not moved for this long is stuck, and an arena that [`PASSED_OVER`] batches
/// have done without for this long is not needed.
const LONG_PAUSE: Duration = Duration::from_secs(5);
const PASSED_OVER: u64 = 256;
/// An idle arena with a few held blocks gives the rest back if that is at least this much.
const WORTH_TRIMMING: usize = 4 << 20;

/// One step. Lanes and arenas are indices into the snapshot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Recall the arena, and lend it to the lane.
    Lend {
        lane: usize,
        arena: usize,
        term: Term,
    },
    /// Make an arena of `len` bytes, and lend it to the lane. The one that it `replaces` is retired.
    Create {
        lane: usize,
        len: usize,
        term: Term,
        replaces: Option<usize>,
    },
    /// Make and lend an arena past the limit. Only a snapshot that a second one confirms may lead to this.
    Overdraw { lane: usize, len: usize, term: Term },
    /// Fail the lane's ask. This too needs a confirmed snapshot.
    Refuse { lane: usize, why: Refusal },
    /// End the arena's loan.
    Recall(usize),
    /// Take the arena out of the pool, and free all of it but the held blocks.
    Retire(usize),
    /// Retire an arena that is no longer needed, and forget how much the pool has ever needed.
    GiveBack(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// The batch could not fit even if nothing else used memory.
    TooLarge,
    /// No room came free within `stall_timeout`.
    Stalled,
}

/// An ask, with all that its answer depends on.
#[derive(Clone, Copy)]
struct Case<'a> {
    pool: &'a Snapshot,
    now: Instant,
    lane: usize,
    waiting: &'a Waiting,
}

/// The next step, or none if everything has to wait. `free_memory` gives the bytes that the machine
/// can still supply. That is slow to find out, so it is called only if the pool has to grow.
pub fn decide(pool: &Snapshot, now: Instant, free_memory: &dyn Fn() -> usize) -> Option<Action> {
    let find = |is_due: &dyn Fn(&Arena) -> bool| pool.arenas.iter().position(is_due);
    if let Some(arena) = find(&|arena| must_go(pool, arena)) {
        return Some(Action::Retire(arena));
    }
    let cases = pool.lanes.iter().enumerate().filter_map(|(lane, facts)| {
        let waiting = facts.waiting.as_ref()?;
        Some(Case {
            pool,
            now,
            lane,
            waiting,
        })
    });
    let mut queue: Vec<Case> = cases.collect();
    // The next batch first, then the one that is furthest on, then the one that has waited longest.
    queue.sort_by_key(|case| {
        (
            !case.is_next(),
            Reverse(case.waiting.ask.holding),
            case.waiting.since,
        )
    });
    let answer = queue.iter().find_map(|case| case.answer(free_memory));
    answer.or_else(|| find(&|arena| is_unneeded(pool, arena, now)).map(Action::GiveBack))
}

impl Case<'_> {
    /// Whether the consumer has named this lane, and has no batch of it to take first.
    fn is_next(&self) -> bool {
        let lane = &self.pool.lanes[self.lane];
        matches!(self.pool.awaited, Awaited::Lane(id) | Awaited::Later(id) if id == lane.id)
            && lane.in_flight == 0
    }

    fn refuse(&self, why: Refusal) -> Option<Action> {
        let lane = self.lane;
        (!self.waiting.is_refused).then_some(Action::Refuse { lane, why })
    }
}

/// Whether an arena came back without pages, or is empty while the limit is passed.
fn must_go(pool: &Snapshot, arena: &Arena) -> bool {
    let account = pool.account(arena.class);
    (arena.state == ArenaState::Unlent && !arena.is_reserved)
        || (arena.is_empty() && account.used > account.limit && !pool.is_changing)
}

fn is_unneeded(pool: &Snapshot, arena: &Arena, now: Instant) -> bool {
    let idle = now - arena.used_at;
    let passed_over = pool.batches - arena.used_at_batch >= PASSED_OVER && idle >= LONG_PAUSE;
    (pool.is_surplus || idle >= pool.idle_timeout || passed_over)
        && (arena.is_empty() || arena.reclaimable() >= WORTH_TRIMMING.max(arena.len / 2))
}
