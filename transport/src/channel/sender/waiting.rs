//! How a sender waits, and reads its return ring meanwhile.

use super::Sender;
use super::descriptor::Call;
use crate::channel::lane::protocol::{self, Release, tag};
use crate::channel::lane::reason;
use crate::channel::wait::{Sleeper, Wait, Waiter, keep_trying, sooner};
use crate::error::{Result, bail};
use crate::os::{self, Woken};
use crate::step::Step;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How often to look for what wakes nobody: a tensor dropped on another thread, room on the link,
/// and, for a caller that never waits, the receiver's death.
const RECHECK: Duration = Duration::from_millis(50);
/// From this many batches in flight on, a sender waits for room for several, but only for a nap.
const DEEP_QUEUE: u64 = 16;
const NAP: Duration = Duration::from_millis(1);

impl Sender {
    /// Repeats `attempt` whenever the receiver has done something that may let `call` go on.
    #[inline]
    pub(super) fn wait_for<T>(
        &mut self,
        call: Call,
        wait: Wait,
        attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.origin.check()?;
        let outcome = self.repeat(call.reason(), wait, attempt);
        // One message may be followed by another.
        if self.polled.load(Relaxed) && (matches!(outcome, Ok(None)) || call == Call::Message) {
            self.unfinished.add(call);
        } else {
            self.unfinished.remove(call);
        }
        self.update_descriptor();
        outcome
    }

    #[inline]
    fn repeat<T>(
        &mut self,
        reason: u32,
        wait: Wait,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut step = |sender: &mut Self| {
            // Read first: what the receiver posted before it went away must still be seen.
            let open = sender.line.check_open();
            let outcome = sender.read_returns().and_then(|()| attempt(sender));
            if !sender.unacknowledged.is_empty() {
                sender.acknowledge();
            }
            match outcome {
                Ok(None) => open.map(|()| None),
                outcome => outcome,
            }
        };
        if let Some(done) = step(self)? {
            return Ok(Some(done));
        }
        self.waiting_for = reason;
        if let Some(done) = keep_trying(self, wait, &mut step)? {
            return Ok(Some(done));
        }
        let polled = self.polled.load(Relaxed);
        if !polled && self.link_read_at.elapsed() < RECHECK {
            return Ok(None);
        }
        self.link_read_at = Instant::now();
        self.line.read_link();
        if polled {
            self.line.page.sender_asleep.raise(reason::ANY);
        }
        step(self)
    }

    /// With a deep queue, sleeps until the receiver has taken many batches, or for a moment. Waking
    /// for each, or watching its count, would slow the receiver down.
    pub(super) fn wait_for_much_room(&mut self, wait: Wait) -> Result<()> {
        if self.line.terms.in_flight >= DEEP_QUEUE && wait != Wait::Never {
            let nap = sooner(wait.remaining(), Some(NAP));
            let napped = self.repeat(reason::MUCH_ROOM, nap.into(), |sender| {
                Ok(sender.line.has_much_room().then_some(()))
            });
            self.update_descriptor();
            napped?;
        }
        Ok(())
    }

    /// Reads the return ring outside a wait.
    #[inline]
    pub(super) fn catch_up(&mut self) {
        self.read_and_acknowledge();
        self.update_descriptor();
    }

    /// A fault that the return ring shows is kept for the next call.
    #[inline]
    pub(super) fn read_and_acknowledge(&mut self) {
        let _ = self.read_returns();
        if !self.unacknowledged.is_empty() {
            self.acknowledge();
        }
    }

    #[inline]
    fn read_returns(&mut self) -> Result<()> {
        self.unread_bytes = 0;
        if self.line.is_broken() {
            return Ok(());
        }
        self.read_all_returns()
            .map_err(|error| self.line.fail(error))
    }

    #[inline]
    fn read_all_returns(&mut self) -> Result<()> {
        while self.line.read_return(&mut self.incoming)? {
            match self.incoming.split_first() {
                Some((&tag::RELEASE, _)) if self.incoming.len() == size_of::<Release>() => {
                    Step::ReleaseRead.reached();
                    self.unfinished.hear_of_memory();
                    self.loans
                        .release(bytemuck::pod_read_unaligned(&self.incoming))?;
                }
                Some((&tag::MESSAGE, message)) => self.messages.push_back(message.to_vec()),
                Some((&tag::NOTICE, notice)) => {
                    let notice = protocol::decode(notice)?;
                    self.unfinished.hear_of_memory();
                    self.heed(notice)?;
                }
                _ => bail!(
                    Protocol,
                    "the receiver sent {} bytes of no known kind",
                    self.incoming.len()
                ),
            }
            self.incoming.clear();
            self.incoming.shrink_to(2 * protocol::MAX_FRAME);
        }
        Ok(())
    }
}

impl Sleeper for Sender {
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn spins(&self) -> bool {
        self.waiting_for != reason::MUCH_ROOM
    }

    fn set_asleep(&mut self, asleep: bool) {
        let flag = &self.line.page.sender_asleep;
        match (asleep, self.polled.load(Relaxed)) {
            (_, true) => flag.raise(reason::ANY),
            (true, false) => flag.raise(self.waiting_for),
            (false, false) => flag.lower(),
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        Step::SenderSleeping.reached();
        let must_recheck = self.waiting_for == reason::MEMORY || self.line.has_unsent();
        let timeout = sooner(timeout, must_recheck.then_some(RECHECK));
        let mut ready = [false; 2];
        let sources = [self.line.link.source(), self.waiter.bell().source()];
        let woken = os::wait_any(&sources, timeout, |index| ready[index] = true)?;
        if ready[0] {
            self.line.read_link();
        }
        if ready[1] {
            self.waiter.bell().clear();
        }
        Ok(woken)
    }
}
