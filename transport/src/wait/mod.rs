//! How long to wait, and the one way of waiting: spin briefly, then sleep.

mod spin;

use crate::error::{Result, bail};
use crate::os::{Bell, Woken};
use spin::Spin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// How long a call may wait. One that runs out fails with [`Timeout`](crate::ErrorKind::Timeout),
/// loses nothing and can be repeated.
///
/// A `Duration` or an `Instant` converts to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Until the call succeeds, the peer goes away, or an [`Interrupter`] ends it.
    Forever,
    /// Not at all.
    Never,
    /// Until a deadline at the latest.
    Until(Instant),
}

impl Wait {
    /// The time left; none means no end.
    pub fn remaining(self) -> Option<Duration> {
        match self {
            Self::Forever => None,
            Self::Never => Some(Duration::ZERO),
            Self::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
        }
    }
}

impl From<Instant> for Wait {
    fn from(deadline: Instant) -> Self {
        Self::Until(deadline)
    }
}

impl From<Duration> for Wait {
    fn from(timeout: Duration) -> Self {
        Instant::now()
            .checked_add(timeout)
            .map_or(Self::Forever, Self::Until)
    }
}

impl From<Option<Duration>> for Wait {
    fn from(timeout: Option<Duration>) -> Self {
        timeout.map_or(Self::Forever, Self::from)
    }
}

/// Ends a sender's or a receiver's wait from another thread or from a signal handler.
#[derive(Clone, Debug)]
pub struct Interrupter {
    raised: Arc<AtomicBool>,
    bell: Arc<Bell>,
}

impl Interrupter {
    /// Makes the current wait, or else the next, fail with
    /// [`Interrupted`](crate::ErrorKind::Interrupted). This is async-signal-safe.
    pub fn interrupt(&self) {
        self.raised.store(true, SeqCst);
        self.bell.ring();
    }

    /// Makes the descriptor readable, and ends no wait.
    pub(crate) fn wake(&self) {
        self.bell.ring();
    }
}

const TIME_SLICE: Duration = Duration::from_millis(10);
/// A wait that ends this soon anyway loses little by missing a signal.
const SIGNAL_CAN_WAIT: Duration = Duration::from_millis(250);

/// What one end of a channel remembers between its waits.
#[derive(Debug)]
pub(crate) struct Waiter {
    interrupter: Interrupter,
    interrupt_on_signal: bool,
    spin: Spin,
}

impl Waiter {
    pub(crate) fn new(interrupt_on_signal: bool, fixed_spin: Option<Duration>) -> Result<Self> {
        Ok(Self {
            interrupter: Interrupter {
                raised: Arc::default(),
                bell: Arc::new(Bell::new()?),
            },
            interrupt_on_signal,
            spin: Spin::new(fixed_spin),
        })
    }

    pub(crate) fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
    }

    /// Every sleep must listen to this.
    pub(crate) fn bell(&self) -> &Arc<Bell> {
        &self.interrupter.bell
    }

    /// How long the wait that has just ended took.
    pub(crate) fn waited(&self) -> Duration {
        self.spin.last_wait
    }

    /// Giving way can last a time slice, which neither a deadline nor a signal cuts short.
    fn may_give_way(&self, wait: Wait) -> bool {
        let remaining = wait.remaining().unwrap_or(Duration::MAX);
        remaining > TIME_SLICE && (!self.interrupt_on_signal || remaining < SIGNAL_CAN_WAIT)
    }

    pub(crate) fn check_interrupt(&self, woken: Woken) -> Result<()> {
        if self.interrupter.raised.swap(false, SeqCst) {
            bail!(Interrupted, "the wait was interrupted");
        }
        if woken == Woken::BySignal && self.interrupt_on_signal {
            bail!(Interrupted, "the wait was interrupted by a signal");
        }
        Ok(())
    }
}

/// One end of a channel, as far as waiting goes.
pub(crate) trait Sleeper {
    fn waiter(&mut self) -> &mut Waiter;
    fn spins(&self) -> bool {
        true
    }
    /// Tells the peers whether they must wake us.
    fn set_asleep(&mut self, asleep: bool);
    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken>;
}

/// Repeats `attempt`, which has just failed, until it yields. None means that the time ran out.
pub(crate) fn keep_trying<S: Sleeper, T>(
    sleeper: &mut S,
    wait: Wait,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
) -> Result<Option<T>> {
    if wait == Wait::Never {
        return Ok(None);
    }
    let started = Instant::now();
    let (spin, give_way) = match sleeper.spins() {
        true => sleeper.waiter().spin.plan(started),
        false => Default::default(),
    };
    // The clock is not read again between a success and the return, where it would delay the batch.
    let (mut now, mut longest) = (started, Duration::ZERO);
    while now - started < spin {
        sleeper.waiter().spin.last_wait = now - started;
        for _ in 0..8 {
            std::hint::spin_loop();
            if let Some(done) = attempt(sleeper)? {
                return Ok(Some(done));
            }
        }
        now = Instant::now();
    }
    while now - started < give_way && sleeper.waiter().may_give_way(wait) {
        std::thread::yield_now();
        let away = now.elapsed();
        (now, longest) = (now + away, longest.max(away));
        let waiter = sleeper.waiter();
        waiter.spin.last_wait = now - started;
        waiter.spin.came_back(now, away);
        if let Some(done) = attempt(sleeper)? {
            sleeper.waiter().spin.gave_way(now - started, longest);
            return Ok(Some(done));
        }
    }
    let outcome = sleep_until_done(sleeper, wait, attempt);
    sleeper.set_asleep(false);
    let waited = started.elapsed();
    sleeper.waiter().spin.slept(started, waited, longest);
    outcome
}

fn sleep_until_done<S: Sleeper, T>(
    sleeper: &mut S,
    wait: Wait,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
) -> Result<Option<T>> {
    loop {
        // The flag goes up before the last look, so a peer sees the flag or we see its work.
        sleeper.set_asleep(true);
        if let Some(done) = attempt(sleeper)? {
            return Ok(Some(done));
        }
        sleeper.waiter().check_interrupt(Woken::Normally)?;
        let remaining = wait.remaining();
        if remaining == Some(Duration::ZERO) {
            return Ok(None);
        }
        let woken = sleeper.sleep(remaining)?;
        sleeper.waiter().check_interrupt(woken)?;
        if let Some(done) = attempt(sleeper)? {
            return Ok(Some(done));
        }
    }
}

/// The shorter of two timeouts, where none means no end.
pub(crate) fn sooner(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn giving_way_risks_neither_a_deadline_nor_a_signal() {
        let [deaf, alert] = [false, true].map(|on| Waiter::new(on, None).unwrap());
        assert!(deaf.may_give_way(Wait::Forever));
        assert!(!deaf.may_give_way(Duration::from_millis(1).into()));
        assert!(!alert.may_give_way(Wait::Forever));
    }
}
