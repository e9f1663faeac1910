//! The owner's end of a reader lane: what the reader has been offered, and what it holds.

use super::packing::{Packed, SharedBlock};
use crate::broadcast::lane::{ArenaId, Notice, Page, Release, Role, Trailer, reason};
use crate::channel::lane::protocol::{self, MAX_FRAME};
use crate::channel::lane::{Consumer, Producer, SharedPage};
use crate::error::{Result, bail};
use crate::os::{Link, MappingWatch, Segment};
use crate::step::Step;
use slab::Slab;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Weak};

/// The blocks of one batch, each until the reader releases it.
struct Holds {
    blocks: SmallVec<[Option<Arc<SharedBlock>>; 2]>,
    left: usize,
}

/// A batch on the page that the reader is not known to have taken.
struct Offer {
    batch: Arc<Packed>,
    /// Of its [`Holds`], if it has blocks.
    key: Option<usize>,
}

pub struct Reader {
    pub id: u64,
    pub role: Role,
    pub link: Arc<Link>,
    pub page: SharedPage<Page>,
    /// It has closed, died or broken the protocol, and is offered nothing more.
    pub has_left: bool,
    /// Watches the reader's mapping of the page.
    watch: MappingWatch,
    batches: Producer,
    releases: Consumer,
    posted: u64,
    offers: VecDeque<Offer>,
    /// A batch whose arenas the link had no room for, and whether it is writable.
    unsent: Option<(Arc<Packed>, bool)>,
    holds: Slab<Holds>,
    mapped: Vec<(ArenaId, Weak<Segment>)>,
    notices: u64,
    frame: Vec<u8>,
}

impl Reader {
    pub fn new(
        id: u64,
        role: Role,
        link: Arc<Link>,
        page: SharedPage<Page>,
        watch: MappingWatch,
    ) -> Self {
        Self {
            id,
            role,
            link,
            page,
            has_left: false,
            watch,
            batches: Producer::default(),
            releases: Consumer::default(),
            posted: 0,
            offers: VecDeque::new(),
            unsent: None,
            holds: Slab::new(),
            mapped: Vec::new(),
            notices: 0,
            frame: Vec::new(),
        }
    }

    /// Whether it still takes batches.
    pub fn is_present(&self) -> bool {
        !self.has_left && !self.page.status.reader_done.is_set()
    }

    /// The batches that it has been offered and has not taken.
    pub fn in_flight(&mut self) -> usize {
        let untaken = match self.role {
            Role::Latest => u64::from(!self.page.mailbox.is_empty()),
            _ => self.posted.saturating_sub(self.page.settled.load(Acquire)),
        };
        while self.offers.len() as u64 > untaken {
            self.offers.pop_front();
        }
        self.offers.len() + usize::from(self.unsent.is_some())
    }

    /// Whether it can be offered a batch, if no more than `limit` may be in flight.
    pub fn has_room(&mut self, limit: usize) -> bool {
        self.role == Role::Latest
            || (self.unsent.is_none()
                && (self.offers.len() < limit || self.in_flight() < limit)
                && (self.batches.has_room(self.page.batch_ring(), MAX_FRAME)).unwrap_or(false))
    }

    /// Offers a batch, after [`has_room`](Self::has_room). This never waits.
    pub fn offer(&mut self, batch: Arc<Packed>, is_writable: bool) {
        self.unsent = Some((batch, is_writable));
        self.flush();
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Posts the batch that is waiting, if the link has room for its arenas.
    pub fn flush(&mut self) {
        let Some((batch, is_writable)) = self.unsent.take() else {
            return;
        };
        match (batch.blocks.iter()).all(|block| self.announce(block, is_writable)) {
            true => self.post(batch, is_writable),
            false => self.unsent = Some((batch, is_writable)),
        }
    }

    /// Passes a block's arena, unless the reader has it. False if the link has no room.
    fn announce(&mut self, block: &SharedBlock, is_writable: bool) -> bool {
        let (arena, segment) = ((block.slot, is_writable), &block.segment);
        if self.mapped.iter().any(|(known, _)| *known == arena) {
            return true;
        }
        let len = segment.len();
        let frame = protocol::frame(&Notice::Map { arena, len });
        let is_sent = self.link.send(&frame, &[segment.handle()]).is_ok();
        if is_sent {
            Step::ArenaPassed.reached();
            self.mapped.push((arena, Arc::downgrade(segment)));
            self.count_notice();
        }
        is_sent
    }

    fn count_notice(&mut self) {
        self.notices += 1;
        self.page.status.notices.store(self.notices, SeqCst);
    }

    fn post(&mut self, batch: Arc<Packed>, is_writable: bool) {
        let key = (!batch.blocks.is_empty()).then(|| {
            self.holds.insert(Holds {
                blocks: batch.blocks.iter().cloned().map(Some).collect(),
                left: batch.blocks.len(),
            })
        });
        let trailer = Trailer {
            key: key.unwrap_or(0) as u32,
            is_writable: is_writable.into(),
            is_spill: batch.is_spill.into(),
        };
        self.frame.clear();
        self.frame.extend_from_slice(&batch.body);
        self.frame.extend_from_slice(bytemuck::bytes_of(&trailer));
        self.posted += 1;
        Step::Offering.reached();
        if self.role == Role::Latest {
            let was_untaken = self.page.mailbox.replace(self.posted, &self.frame);
            self.take_back(was_untaken.into());
        } else {
            // There was room, and a producer that has seen room does not look again.
            let _ = (self.batches).push(self.page.batch_ring(), &self.frame, false);
        }
        self.offers.push_back(Offer { batch, key });
        Step::Offered.reached();
        self.wake(reason::OFFERED);
    }

    pub fn wake(&self, reasons: u32) {
        if self.page.reader_asleep.claim_wake(reasons) {
            // A full link has wake-ups enough, and a closed one is the service thread's business.
            let _ = self.link.send(&protocol::frame(&Notice::Wake), &[]);
        }
    }

    /// Takes back every batch that the reader has not taken.
    pub fn recall(&mut self) -> Vec<Arc<Packed>> {
        let untaken = match self.role {
            Role::Latest => self.page.mailbox.recall().into(),
            _ => (self.posted).saturating_sub(self.page.settled.swap(self.posted, SeqCst)),
        };
        let mut batches = self.take_back(untaken);
        batches.extend(self.unsent.take().map(|(batch, _)| batch));
        batches
    }

    /// Forgets all offers, and drops the holds of the last `untaken`.
    fn take_back(&mut self, untaken: u64) -> Vec<Arc<Packed>> {
        let taken = (self.offers.len() as u64).saturating_sub(untaken) as usize;
        let offers = self.offers.drain(..).skip(taken);
        let drop_holds = |offer: Offer| {
            offer.key.and_then(|key| self.holds.try_remove(key));
            offer.batch
        };
        offers.map(drop_holds).collect()
    }

    /// Drops the holds that the reader has released. A reader that sends nonsense is cut off.
    pub fn collect_releases(&mut self) {
        if self.releases.is_empty(self.page.release_ring()) {
            return;
        }
        if let Err(error) = self.read_releases() {
            tracing::warn!(%error, "closing a reader's lane");
            self.link.shut_down();
        }
        // An offer holds all of its blocks.
        self.in_flight();
    }

    fn read_releases(&mut self) -> Result<()> {
        loop {
            self.frame.clear();
            if (self
                .releases
                .pop(self.page.release_ring(), &mut self.frame)?)
            .is_none()
            {
                return Ok(());
            }
            let Ok(Release { key, index }) = bytemuck::try_pod_read_unaligned(&self.frame) else {
                bail!(Protocol, "a release has {} bytes", self.frame.len());
            };
            let is_held = |holds: &&mut Holds| {
                (holds.blocks.get(index as usize)).is_some_and(Option::is_some)
            };
            let Some(holds) = self.holds.get_mut(key as usize).filter(is_held) else {
                bail!(Protocol, "block {index} of batch {key} is not held");
            };
            Step::HoldDropping.reached();
            holds.blocks[index as usize] = None;
            holds.left -= 1;
            if holds.left == 0 {
                self.holds.remove(key as usize);
            }
        }
    }

    pub fn holds_blocks(&self) -> bool {
        !self.holds.is_empty() || self.has_unsent()
    }

    /// After the link's end: whether a child that the reader forked may still view its blocks.
    pub fn is_survived(&mut self) -> bool {
        self.collect_releases();
        self.holds_blocks() && self.watch.is_mapped()
    }

    /// Tells the reader of arenas that have left their pool. Returns whether it has any others.
    pub fn unmap_retired(&mut self) -> bool {
        while let Some(index) = (self.mapped.iter()).position(|(_, it)| it.strong_count() == 0) {
            let arena = self.mapped[index].0;
            let frame = protocol::frame(&Notice::Unmap { arena });
            if !self.has_left && self.link.send(&frame, &[]).is_err() {
                break;
            }
            self.mapped.swap_remove(index);
            self.count_notice();
        }
        !self.mapped.is_empty()
    }
}
