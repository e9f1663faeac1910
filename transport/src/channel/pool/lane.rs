//! The receiver's end of a lane, which any of its threads may use.

use super::PooledArena;
use crate::arena::{BlockOwner, prefetch_for_write};
use crate::channel::lane::protocol::{self, Hello, MAX_FRAME, Notice, tag};
use crate::channel::lane::{Producer, SLOTS, SharedPage, reason};
use crate::error::{Error, Result};
use crate::lock;
use crate::os::{self, Bell, Link, Peer, Segment};
use crate::step::Step;
use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

pub struct Lane {
    pub id: u64,
    pub label: String,
    pub peer: Peer,
    pub is_same_process: bool,
    pub link: Arc<Link>,
    /// The sender rings this to wake the receiver.
    pub bell: Bell,
    pub page: Arc<SharedPage>,
    /// The batches handed to the consumer. The page has a copy, which the peer could change.
    pub delivered: AtomicU64,
    /// The service thread has seen the end of the link, so the ring will get no more.
    pub link_ended: AtomicBool,
    /// The consumer will take no more from the ring, so the arenas can be taken back.
    pub finished: AtomicBool,
    fault: OnceLock<Error>,
    outbox: Mutex<Outbox>,
    slots: Mutex<Vec<Option<Weak<PooledArena>>>>,
    slot_changes: AtomicU64,
}

/// A reader's copy of a lane's slots, which spares it a lock for each block.
#[derive(Default)]
pub struct SlotCache {
    slots: Vec<Option<Weak<PooledArena>>>,
    changes: u64,
}

/// Feeds the return ring, and keeps what it has no room for.
#[derive(Default)]
struct Outbox {
    producer: Producer,
    backlog: VecDeque<Vec<u8>>,
    /// How much of the first message in the backlog is on the ring.
    written: usize,
}

impl Lane {
    pub fn new(id: u64, link: Arc<Link>, hello: Hello) -> Result<(Arc<Self>, Segment)> {
        let (page, segment) = SharedPage::create()?;
        let lane = Self {
            id,
            label: hello.label,
            peer: link.peer()?,
            is_same_process: hello.process == os::process_token()?,
            link,
            bell: Bell::new()?,
            page: Arc::new(page),
            delivered: 0.into(),
            link_ended: false.into(),
            finished: false.into(),
            fault: OnceLock::new(),
            outbox: Mutex::default(),
            slots: Mutex::default(),
            slot_changes: 0.into(),
        };
        Ok((Arc::new(lane), segment))
    }

    /// Sends a message on the return ring, now or when it has room. This never waits for the peer.
    #[inline]
    pub fn post(&self, message: &[u8], wake_for: u32) {
        let mut outbox = lock(&self.outbox);
        let fits = outbox.backlog.is_empty() && message.len() <= MAX_FRAME;
        if !(fits
            && matches!(
                outbox
                    .producer
                    .push(self.page.return_ring(), message, false),
                Ok(true)
            ))
        {
            if self.link_ended.load(Ordering::Relaxed) {
                return;
            }
            outbox.backlog.push_back(message.to_vec());
            self.feed(&mut outbox);
        }
        let ahead = outbox.producer.address_ahead(self.page.return_ring());
        drop(outbox);
        Step::Returned.reached();
        self.wake_sender(wake_for);
        prefetch_for_write(ahead);
    }

    pub fn notify(&self, notice: &Notice) {
        // That an ask has to wait matters only to the message of a timeout.
        let wake_for = if matches!(notice, Notice::Queued { .. }) {
            0
        } else {
            reason::ANY
        };
        self.post(&protocol::encode(notice, vec![tag::NOTICE]), wake_for);
    }

    /// Moves the backlog on, after the sender has made room.
    pub fn flush(&self) {
        self.feed(&mut lock(&self.outbox));
        self.wake_sender(reason::ANY);
    }

    #[cold]
    fn feed(&self, outbox: &mut Outbox) {
        while let Some(message) = outbox.backlog.front() {
            let rest = &message[outbox.written..];
            let (piece, continues) = (&rest[..rest.len().min(MAX_FRAME)], rest.len() > MAX_FRAME);
            match outbox
                .producer
                .push(self.page.return_ring(), piece, continues)
            {
                Ok(true) if continues => outbox.written += MAX_FRAME,
                Ok(true) => {
                    outbox.backlog.pop_front();
                    outbox.written = 0;
                }
                Ok(false) => return self.page.status.backlog.set(),
                Err(corrupt) => return self.fail(corrupt.into()),
            }
        }
    }

    #[inline]
    pub fn wake_sender(&self, reasons: u32) {
        if self.page.sender_asleep.claim_wake(reasons) {
            // A full link has wake-ups enough, and a closed one is the service thread's business.
            let _ = self.link.send(&[0], &[]);
        }
    }

    /// Ends the lane in good order.
    pub fn close(&self) {
        self.page.status.receiver_done.set();
        self.link.shut_down();
    }

    /// Ends a lane whose sender broke the protocol.
    #[cold]
    pub fn fail(&self, error: Error) {
        tracing::warn!(lane = %self, %error, "closing a lane");
        self.fault.get_or_init(|| error);
        self.close();
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// The batches in flight, by the sender's word.
    #[inline]
    pub fn waiting(&self) -> u64 {
        let posted = self.page.posted.batches.load(Ordering::Acquire);
        posted.saturating_sub(self.delivered.load(Ordering::Acquire))
    }

    /// Whether the sender is sure to write no more to any arena.
    pub fn has_no_writer(&self) -> bool {
        (self.page.status.handed_back.is_set() && self.fault().is_none()) || self.peer.is_gone()
    }

    #[inline]
    pub(super) fn arena_in(&self, slot: u32, cache: &mut SlotCache) -> Option<Arc<PooledArena>> {
        let changes = self.slot_changes.load(Ordering::Acquire);
        if cache.changes != changes {
            cache.changes = changes;
            cache.slots.clone_from(&lock(&self.slots));
        }
        cache.slots.get(slot as usize)?.as_ref()?.upgrade()
    }

    /// Gives an arena a free slot.
    pub(super) fn assign_slot(&self, arena: &Arc<PooledArena>) -> Option<usize> {
        let (mut slots, on_device) = (lock(&self.slots), arena.is_on_device());
        // A new device arena would overwrite the mark of one that the sender has yet to close.
        let is_marked = |slot: usize| self.page.imports[slot].load(Ordering::SeqCst) != 0;
        let is_free = |&slot: &usize| slots[slot].is_none() && !(on_device && is_marked(slot));
        let slot = (0..slots.len()).find(is_free).unwrap_or(slots.len());
        if slot == SLOTS {
            return None;
        }
        if slot == slots.len() {
            slots.push(None);
        }
        slots[slot] = Some(Arc::downgrade(arena));
        self.slot_changes.fetch_add(1, Ordering::Release);
        Some(slot)
    }

    pub(super) fn free_slot(&self, slot: usize) {
        lock(&self.slots)[slot] = None;
        self.slot_changes.fetch_add(1, Ordering::Release);
        self.notify(&Notice::Forget { slot });
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lane {}", self.id)?;
        if !self.label.is_empty() {
            write!(f, " {:?}", self.label)?;
        }
        self.peer
            .pid()
            .map_or(Ok(()), |pid| write!(f, " (pid {pid})"))
    }
}
