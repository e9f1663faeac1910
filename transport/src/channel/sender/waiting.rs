//! How a sender waits, and reads its return ring meanwhile.

use super::Sender;
use super::connection::RECHECK;
use super::descriptor::Operation;
use crate::channel::lane::protocol::{self, Release, tag};
use crate::channel::lane::reason;
use crate::error::{Result, bail};
use crate::os::{self, Woken};
use crate::step::Step;
use crate::wait::{Sleeper, Wait, Waiter, keep_trying, sooner};
use std::time::Duration;

/// From this many batches in flight on, a sender waits for room for several, but only for a nap.
const DEEP_QUEUE: u64 = 16;
const NAP: Duration = Duration::from_millis(1);

impl Sender {
    /// Repeats `attempt` whenever the receiver has done something that may let `operation` go on.
    #[inline]
    pub(super) fn wait_for<T>(
        &mut self,
        operation: Operation,
        wait: Wait,
        attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.origin.check()?;
        let outcome = self.repeat(operation.reason(), wait, attempt);
        if matches!(outcome, Ok(None)) || operation == Operation::Message {
            self.descriptor.wait_for(operation);
        } else {
            self.descriptor.finish(operation);
        }
        let has_more = operation == Operation::Message && !self.messages.is_empty();
        self.update_descriptor(has_more || matches!(outcome, Ok(None)));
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
            let open = sender.connection.check_open();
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
        self.connection.look_for_death();
        step(self)
    }

    /// With a deep queue, sleeps until the receiver has taken many batches, or for a moment. Waking
    /// for each, or watching its count, would slow the receiver down.
    pub(super) fn wait_for_much_room(&mut self, wait: Wait) -> Result<()> {
        if self.connection.terms.in_flight >= DEEP_QUEUE && wait != Wait::Never {
            let nap = sooner(wait.remaining(), Some(NAP));
            let napped = self.repeat(reason::MUCH_ROOM, nap.into(), |sender| {
                Ok(sender.connection.has_much_room().then_some(()))
            });
            self.update_descriptor(false);
            napped?;
        }
        Ok(())
    }

    /// Call before returning to user code, wherever a wake-up may have been taken or a call has
    /// given up. It leaves the descriptor readable, or sure to become so when there is cause.
    #[inline]
    pub(super) fn update_descriptor(&mut self, must_rearm: bool) {
        if self.descriptor.is_polled() && (must_rearm || self.connection.took_wake_ups) {
            self.rearm_descriptor();
        }
    }

    #[cold]
    fn rearm_descriptor(&mut self) {
        self.waiter.bell().clear();
        self.connection.read_link();
        // The flag goes up before the last look, so the receiver sees the flag or we see its work.
        self.connection
            .page
            .sender_asleep
            .raise(self.descriptor.reasons());
        self.read_and_acknowledge();
        self.connection.took_wake_ups = false;
        let has_room = !matches!(self.connection.has_room(), Ok(false));
        if self.descriptor.is_due(has_room, !self.messages.is_empty()) {
            self.descriptor.readiness.raise(&self.connection.link);
        }
    }

    /// Reads the return ring outside a wait. A fault that it shows is kept for the next call.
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
        if self.connection.is_broken() {
            return Ok(());
        }
        self.read_all_returns()
            .map_err(|error| self.connection.fail(error))
    }

    #[inline]
    fn read_all_returns(&mut self) -> Result<()> {
        // Blocks mostly come back in order, and a run of them is freed as cheaply as one.
        let mut run: Option<Release> = None;
        while self.connection.read_return(&mut self.incoming)? {
            match self.incoming.split_first() {
                Some((&tag::RELEASE, _)) if self.incoming.len() == size_of::<Release>() => {
                    Step::ReleaseRead.reached();
                    let next: Release = bytemuck::pod_read_unaligned(&self.incoming);
                    if !run.as_mut().is_some_and(|run| run.join(&next)) {
                        self.release(run.replace(next))?;
                    }
                }
                Some((&tag::MESSAGE, message)) => self.messages.push_back(message.to_vec()),
                Some((&tag::NOTICE, notice)) => {
                    let notice = protocol::decode(notice)?;
                    self.release(run.take())?;
                    self.handle_notice(notice)?;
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
        self.release(run)
    }

    fn release(&mut self, release: Option<Release>) -> Result<()> {
        self.descriptor.has_memory_news |= release.is_some();
        release.map_or(Ok(()), |release| self.loans.release(release))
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
        let flag = &self.connection.page.sender_asleep;
        if asleep {
            flag.raise(self.waiting_for);
        } else if !self.descriptor.is_polled() {
            flag.lower();
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        Step::SenderSleeping.reached();
        let must_recheck = self.waiting_for == reason::MEMORY || self.connection.has_unsent();
        let timeout = sooner(timeout, must_recheck.then_some(RECHECK));
        let mut ready = [false; 2];
        let sources = [self.connection.link.source(), self.waiter.bell().source()];
        let woken = os::wait_any(&sources, timeout, |index| ready[index] = true)?;
        if ready[0] {
            self.connection.read_link();
        }
        if ready[1] {
            self.waiter.bell().clear();
            self.connection.took_wake_ups = true;
        }
        Ok(woken)
    }
}
