//! What a wait does before it sleeps, as learnt from the waits before it.
//!
//! With a core for each process, spinning spares the system calls. With fewer cores the peer may
//! need ours, and giving way to it is much cheaper than a sleep and a wake-up.

use std::time::{Duration, Instant};

/// A sleep and a wake-up cost about this much, so spinning for longer cannot pay.
const LONG_SPIN: Duration = Duration::from_micros(25);
/// The spin after a long wait, and the one before giving way.
const SHORT_SPIN: Duration = Duration::from_micros(1);
/// A wait up to this long may have been for a peer that had no core.
const BRIEF: Duration = Duration::from_micros(250);
/// The least time for which the scheduler lets a busy thread keep a core.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// Giving way takes longer than this only if another thread ran.
const SWITCH: Duration = Duration::from_micros(2);
/// Giving way is dropped after this many waits in which no other thread wanted the core.
const TRIES: u8 = 16;
/// It is not tried again for this long, if those waits came to a sleep all the same.
const REST: Duration = Duration::from_millis(20);
/// After a busy thread has kept the core, nobody is given way to for this many times as long.
const BACK_OFF_FACTOR: u32 = 16;

#[derive(Debug)]
pub(super) struct Spin {
    fixed: Option<Duration>,
    /// How long the last wait took. A wait keeps it up to date as it goes.
    pub(super) last_wait: Duration,
    tries: u8,
    gives_way_from: Instant,
}

impl Spin {
    pub(super) fn new(fixed: Option<Duration>) -> Self {
        Self {
            fixed,
            last_wait: Duration::MAX,
            tries: 0,
            gives_way_from: Instant::now(),
        }
    }

    /// For how long a wait that starts now spins, and until how long after its start it gives way.
    #[inline]
    pub(super) fn plan(&self, now: Instant) -> (Duration, Duration) {
        match self.fixed {
            Some(fixed) => (fixed, Duration::ZERO),
            None if self.tries > 0 && now >= self.gives_way_from => (SHORT_SPIN, LONG_SPIN),
            None if self.last_wait < 2 * LONG_SPIN => (LONG_SPIN, Duration::ZERO),
            None => (SHORT_SPIN, Duration::ZERO),
        }
    }

    /// Notes a wait that ended while it gave way, the longest time for `longest`.
    pub(super) fn gave_way(&mut self, wait: Duration, longest: Duration) {
        self.last_wait = wait;
        self.tries = match longest > SWITCH {
            true => TRIES,
            false => self.tries.saturating_sub(1),
        };
    }

    /// Notes that the core came back at `now`, after `away`.
    pub(super) fn came_back(&mut self, now: Instant, away: Duration) {
        if away > TIME_SLICE {
            self.gives_way_from = now + BACK_OFF_FACTOR * away.min(Duration::from_millis(50));
        }
    }

    /// Notes a wait that came to a sleep. `longest` is zero if it never gave way.
    pub(super) fn slept(&mut self, started: Instant, wait: Duration, longest: Duration) {
        self.last_wait = wait;
        if wait >= BRIEF {
            self.tries = 0;
        } else if longest.is_zero() {
            self.tries = TRIES;
        } else {
            self.gave_way(wait, longest);
            if self.tries == 0 {
                self.gives_way_from = started + REST;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEVER: Duration = Duration::ZERO;

    fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    #[test]
    fn with_a_core_each_waits_come_back_to_spinning() {
        let mut spin = Spin::new(None);
        spin.slept(Instant::now(), micros(40), NEVER);
        for _ in 0..TRIES {
            assert_eq!(spin.plan(Instant::now()), (SHORT_SPIN, LONG_SPIN));
            spin.gave_way(micros(5), SWITCH / 4);
        }
        assert_eq!(spin.plan(Instant::now()), (LONG_SPIN, NEVER));
    }

    #[test]
    fn giving_way_rests_when_nobody_wants_the_core() {
        let mut spin = Spin::new(None);
        let now = Instant::now();
        spin.slept(now, micros(100), NEVER);
        (0..TRIES).for_each(|_| spin.slept(now, micros(100), SWITCH / 4));
        spin.slept(now, micros(100), NEVER);
        assert_eq!(spin.plan(now), (SHORT_SPIN, NEVER));
        assert_eq!(spin.plan(now + REST), (SHORT_SPIN, LONG_SPIN));
    }

    #[test]
    fn a_busy_neighbour_is_not_given_way_to_for_a_while() {
        let mut spin = Spin::new(None);
        let now = Instant::now();
        spin.came_back(now, micros(3000));
        spin.gave_way(micros(3001), micros(3000));
        assert_eq!(spin.plan(now + micros(47_000)), (SHORT_SPIN, NEVER));
        assert_eq!(spin.plan(now + micros(48_000)), (SHORT_SPIN, LONG_SPIN));
    }

    #[test]
    fn long_waits_hardly_spin_and_a_fixed_spin_never_changes() {
        let (mut learnt, mut fixed) = (Spin::new(None), Spin::new(Some(micros(7))));
        learnt.slept(Instant::now(), micros(1000), NEVER);
        fixed.slept(Instant::now(), micros(40), NEVER);
        assert_eq!(learnt.plan(Instant::now()), (SHORT_SPIN, NEVER));
        assert_eq!(fixed.plan(Instant::now()), (micros(7), NEVER));
    }
}
