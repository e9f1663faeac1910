//! The sender's end of a lane: the link and the two rings.

use crate::arena::prefetch_for_write;
use crate::channel::handshake::{Handshake, next_handle};
use crate::channel::lane::protocol::{self, Hello, MAX_FRAME, Request, Terms};
use crate::channel::lane::{Consumer, Producer, SharedPage, much_room_at, reason};
use crate::error::{Error, ErrorKind, Result, error};
use crate::os::{self, Bell, Handle, Link, Received};
use crate::step::Step;
use crate::wait::{Wait, Waiter};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

/// How often a sender looks for what wakes nobody: the receiver's death while it is not waiting, a
/// tensor dropped on another thread, and room on the link.
pub(super) const RECHECK: Duration = Duration::from_millis(25);

pub(super) struct Connection {
    pub link: Arc<Link>,
    pub page: Arc<SharedPage>,
    pub terms: Terms,
    /// Wake-ups may have been taken off the link or the bell since this was last cleared.
    pub took_wake_ups: bool,
    receiver_bell: Bell,
    batches: Producer,
    returns: Consumer,
    pub posted: u64,
    /// The receiver's count when last read.
    delivered: u64,
    handles: VecDeque<Result<Handle>>,
    /// Requests for which the link had no room, because the receiver is stopped.
    unsent: VecDeque<Vec<u8>>,
    link_closed: bool,
    /// When to look next whether the receiver lives, and its count of batches at the last look.
    next_look: (Duration, u64),
    fault: Option<Error>,
}

impl Connection {
    /// Shakes hands with the receiver. None if that closes the link instead.
    pub(super) fn open(
        link: Link,
        label: &str,
        wait: Wait,
        waiter: &Waiter,
    ) -> Result<Option<Self>> {
        let hello = Hello {
            process: os::process_token()?,
            label: label.to_owned(),
        };
        let Some((terms, mut inbox)) = Handshake::run(&link, &hello, wait, waiter)? else {
            return Ok(None);
        };
        let page = SharedPage::open(inbox.next_handle()?)?;
        let bell = Bell::from_handle(inbox.next_handle()?);
        Ok(Some(Self::new(link, page, bell, terms)))
    }

    fn new(link: Link, page: SharedPage, receiver_bell: Bell, terms: Terms) -> Self {
        Self {
            link: Arc::new(link),
            page: Arc::new(page),
            terms,
            took_wake_ups: false,
            receiver_bell,
            batches: Producer::default(),
            returns: Consumer::default(),
            posted: 0,
            delivered: 0,
            handles: VecDeque::new(),
            unsent: VecDeque::new(),
            link_closed: false,
            next_look: (os::coarse_time() + RECHECK, 0),
            fault: None,
        }
    }

    /// Fails if the lane is known to have ended. This makes no system call.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.is_open().then_some(()).ok_or_else(|| self.end())
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        !(self.is_broken() || self.link_closed || self.page.status.receiver_done.is_set())
    }

    /// Makes sure that [`check_open`](Self::check_open) knows of any death that is older than three
    /// times [`RECHECK`].
    #[inline]
    pub(super) fn look_for_death(&mut self) {
        let now = os::coarse_time();
        if now >= self.next_look.0 {
            self.look_now(now);
        }
    }

    #[cold]
    fn look_now(&mut self, now: Duration) {
        let delivered = self.page.delivered.batches.load(Acquire);
        let (due, before) = std::mem::replace(&mut self.next_look, (now + RECHECK, delivered));
        // A receiver that has just taken a batch lives, so a steady stream makes no system call.
        let has_just_moved = delivered != before && now - due < RECHECK;
        if !has_just_moved && !self.terms.is_same_process {
            self.read_link();
        }
    }

    #[cold]
    fn end(&self) -> Error {
        match &self.fault {
            Some(fault) => fault.clone(),
            None if self.page.status.receiver_done.is_set() => {
                error!(Closed, "the receiver has closed this lane")
            }
            None => error!(PeerDied, "the receiver has died"),
        }
    }

    /// Ends the lane for good, after the receiver broke the protocol.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        self.link.shut_down();
        self.fault.get_or_insert(error).clone()
    }

    #[inline]
    pub(super) fn is_broken(&self) -> bool {
        self.fault.is_some()
    }

    /// Whether one more batch may be in flight, and the ring can take its manifest.
    #[inline]
    pub(super) fn has_room(&mut self) -> Result<bool> {
        self.check_open()?;
        if self.posted.saturating_sub(self.delivered) >= self.terms.in_flight {
            self.delivered = self.page.delivered.batches.load(Acquire);
        }
        Ok(
            self.posted.saturating_sub(self.delivered) < self.terms.in_flight
                && self.batches.has_room(self.page.batch_ring(), MAX_FRAME)?,
        )
    }

    /// Whether an eighth of the batches that may be in flight are not.
    pub(super) fn has_much_room(&mut self) -> bool {
        self.delivered = self.page.delivered.batches.load(Acquire);
        self.posted.saturating_sub(self.delivered)
            <= much_room_at(self.terms.in_flight as usize) as u64
    }

    /// Publishes a batch, after [`has_room`](Self::has_room).
    #[inline]
    pub(super) fn post(&mut self, frame: &[u8], is_spill: bool) -> Result<()> {
        Step::BatchWritten.reached();
        if !self.batches.push(self.page.batch_ring(), frame, is_spill)? {
            return Err(error!(
                Protocol,
                "the lane's ring has lost the room that it had"
            ));
        }
        Step::BatchPublished.reached();
        self.posted += 1;
        self.page.posted.batches.store(self.posted, Release);
        if self.page.receiver_asleep.claim_wake(reason::ANY) {
            self.receiver_bell.ring();
        }
        prefetch_for_write(self.batches.address_ahead(self.page.batch_ring()));
        Ok(())
    }

    /// Adds to `message` what the return ring has of it. True once it is whole.
    #[inline]
    pub(super) fn read_return(&mut self, message: &mut Vec<u8>) -> Result<bool> {
        while let Some(continues) = self.returns.pop(self.page.return_ring(), message)? {
            if !continues {
                return Ok(true);
            }
        }
        if self.page.status.backlog.take() {
            self.request(&Request::Flush);
        } else if self.has_unsent() {
            self.flush_requests();
        }
        Ok(false)
    }

    pub(super) fn request(&mut self, request: &Request) {
        self.unsent.push_back(protocol::frame(request));
        self.flush_requests();
    }

    fn flush_requests(&mut self) {
        while let Some(frame) = self.unsent.front() {
            match self.link.send(frame, &[]) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::PeerDied => self.link_closed = true,
                Err(_) => return,
            }
            self.unsent.pop_front();
        }
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Empties the link of wake-ups, keeps its descriptors, and notes its end.
    pub(super) fn read_link(&mut self) {
        self.took_wake_ups = true;
        let mut bytes = [0; 256];
        loop {
            match self.link.receive(&mut bytes, &mut self.handles) {
                Received::Bytes(_) => {}
                Received::Closed => return self.link_closed = true,
                Received::Nothing => return,
            }
        }
    }

    /// The descriptor that a loan refers to. It was sent before the loan was.
    pub(super) fn take_handle(&mut self) -> Result<Handle> {
        if self.handles.is_empty() {
            self.read_link();
            // A wake-up may have lain before the descriptor. It lowered the flag, and is gone now.
            self.page.sender_asleep.raise(reason::ANY);
        }
        next_handle(&mut self.handles)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taking_a_descriptor_leaves_no_sleeper_without_a_wake_up() {
        let (receiver, link) = os::tests::pair();
        let (page, segment) = SharedPage::create().unwrap();
        let terms = Terms {
            lane: 1,
            in_flight: 1,
            ipc_forced: false,
            is_same_process: true,
        };
        let mut connection = Connection::new(link, page, Bell::new().unwrap(), terms);
        connection.page.sender_asleep.raise(reason::MESSAGE);
        assert!(connection.page.sender_asleep.claim_wake(reason::ANY));
        receiver.send(&[0], &[]).unwrap();
        receiver.send(&[0], &[segment.handle()]).unwrap();

        connection.take_handle().unwrap();
        assert!(connection.page.sender_asleep.claim_wake(reason::MESSAGE));
    }
}
