//! How long to wait, and the one way of waiting: spin briefly, then sleep.

use crate::error::{Result, bail};
use crate::os::{Bell, Woken};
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
}

/// A sleep and a wake-up cost about this much, so spinning for longer cannot pay.
const LONG_SPIN: Duration = Duration::from_micros(25);
/// The spin after a wait that spinning would not have ended.
const SHORT_SPIN: Duration = Duration::from_micros(1);

/// What one end of a channel remembers between its waits.
#[derive(Debug)]
pub(super) struct Waiter {
    interrupter: Interrupter,
    interrupt_on_signal: bool,
    fixed_spin: Option<Duration>,
    spin: Duration,
}

impl Waiter {
    pub(super) fn new(interrupt_on_signal: bool, fixed_spin: Option<Duration>) -> Result<Self> {
        Ok(Self {
            interrupter: Interrupter {
                raised: Arc::default(),
                bell: Arc::new(Bell::new()?),
            },
            interrupt_on_signal,
            fixed_spin,
            spin: SHORT_SPIN,
        })
    }

    pub(super) fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
    }

    /// Every sleep must listen to this.
    pub(super) fn bell(&self) -> &Arc<Bell> {
        &self.interrupter.bell
    }

    pub(super) fn check_interrupt(&self, woken: Woken) -> Result<()> {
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
pub(super) trait Sleeper {
    fn waiter(&mut self) -> &mut Waiter;
    fn spins(&self) -> bool {
        true
    }
    /// Tells the peers whether they must wake us.
    fn set_asleep(&mut self, asleep: bool);
    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken>;
}

/// Repeats `attempt`, which has just failed, until it yields. None means that the time ran out.
pub(super) fn keep_trying<S: Sleeper, T>(
    sleeper: &mut S,
    wait: Wait,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
) -> Result<Option<T>> {
    if wait == Wait::Never {
        return Ok(None);
    }
    let started = Instant::now();
    let waiter = sleeper.waiter();
    let spin = waiter.fixed_spin.unwrap_or(waiter.spin);
    while sleeper.spins() && started.elapsed() < spin {
        for _ in 0..8 {
            std::hint::spin_loop();
            if let Some(done) = attempt(sleeper)? {
                return Ok(Some(done));
            }
        }
    }
    let outcome = sleep_until_done(sleeper, wait, attempt);
    sleeper.set_asleep(false);
    let was_brief = started.elapsed() < 2 * LONG_SPIN;
    sleeper.waiter().spin = if was_brief { LONG_SPIN } else { SHORT_SPIN };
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
pub(super) fn sooner(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}
