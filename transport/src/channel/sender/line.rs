//! The sender's end of a lane: the link and the two rings.

use super::options::next_handle;
use crate::channel::lane::protocol::{self, MAX_FRAME, Request, Terms};
use crate::channel::lane::{Consumer, Producer, SharedPage, reason};
use crate::error::{Error, ErrorKind, Result, error};
use crate::os::{Bell, Handle, Link, Received};
use crate::step::Step;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

pub(super) struct Line {
    pub link: Arc<Link>,
    pub page: Arc<SharedPage>,
    pub terms: Terms,
    /// The link has been read since this was last cleared.
    pub took_wake_ups: bool,
    receiver_bell: Bell,
    batches: Producer,
    returns: Consumer,
    posted: u64,
    /// The receiver's count when last read.
    delivered: u64,
    handles: VecDeque<Result<Handle>>,
    /// Requests for which the link had no room, because the receiver is stopped.
    unsent: VecDeque<Vec<u8>>,
    link_closed: bool,
    fault: Option<Error>,
}

impl Line {
    pub(super) fn new(link: Link, page: SharedPage, receiver_bell: Bell, terms: Terms) -> Self {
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
            fault: None,
        }
    }

    /// Fails if the lane is known to have ended. This makes no system call.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match self.is_broken() || self.link_closed || self.page.status.receiver_done.is_set() {
            true => Err(self.end()),
            false => Ok(()),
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
        self.posted.saturating_sub(self.delivered) <= self.terms.in_flight / 8 * 7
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
        let mut bytes = [0; 256];
        match self.link.receive(&mut bytes, &mut self.handles) {
            Received::Closed => self.link_closed = true,
            Received::Bytes(_) => self.took_wake_ups = true,
            Received::Nothing => {}
        }
    }

    /// The descriptor that a loan refers to. It was sent before the loan was.
    pub(super) fn take_handle(&mut self) -> Result<Handle> {
        let mut bytes = [0; 256];
        while self.handles.is_empty()
            && let Received::Bytes(_) = self.link.receive(&mut bytes, &mut self.handles)
        {
            // A wake-up may have lain before the descriptor. It lowered the flag, and is gone now.
            self.took_wake_ups = true;
            self.page.sender_asleep.raise(reason::ANY);
        }
        next_handle(&mut self.handles)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os;

    #[test]
    fn taking_a_descriptor_leaves_no_sleeper_without_a_wake_up() {
        let (receiver, link) = os::tests::pair();
        let (page, segment) = SharedPage::create().unwrap();
        let terms = Terms {
            in_flight: 1,
            ipc_forced: false,
        };
        let mut line = Line::new(link, page, Bell::new().unwrap(), terms);
        line.page.sender_asleep.raise(reason::MESSAGE);
        assert!(line.page.sender_asleep.claim_wake(reason::ANY));
        receiver.send(&[0], &[]).unwrap();
        receiver.send(&[0], &[segment.handle()]).unwrap();

        line.take_handle().unwrap();
        assert!(line.page.sender_asleep.claim_wake(reason::MESSAGE));
    }
}
