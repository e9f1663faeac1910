//! Taking batches off a reader lane.

use super::arena::{Lane, ReaderArena};
use crate::arena::{Block, ReleaseQueue};
use crate::batch::limits::MAX_MANIFEST_BYTES;
use crate::batch::manifest::{self, BlockRef};
use crate::broadcast::lane::{ArenaId, Notice, Page, Release, Role, Trailer, reason};
use crate::channel::lane::protocol::Hello;
use crate::channel::lane::{Consumer, SharedPage};
use crate::channel::{Handshake, Wait};
use crate::delivery::Arrival;
use crate::error::{Error, Result, bail, error};
use crate::os::{self, Bell, Link, Origin, Readiness, Received, Segment};
use crate::step::Step;
use crate::wait::Waiter;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

pub struct Connection {
    pub lane: Arc<Lane>,
    pub readiness: Readiness,
    /// A wake-up may have been taken off the link since this was last cleared.
    pub took_wake_ups: bool,
    origin: Origin,
    role: Role,
    owner_bell: Bell,
    release_queue: Arc<ReleaseQueue>,
    inbox: Handshake,
    batches: Consumer,
    /// The frames taken off the ring, and the arenas mapped or unmapped.
    frames: u64,
    notices: u64,
    arenas: BTreeMap<ArenaId, Arc<ReaderArena>>,
    is_admitted: bool,
    link_closed: bool,
    fault: Option<Error>,
}

impl Connection {
    /// Shakes hands with the owner. None if that closes the link instead.
    pub fn open(
        link: Link,
        role: Role,
        release_queue: &Arc<ReleaseQueue>,
        wait: Wait,
        waiter: &Waiter,
    ) -> Result<Option<Self>> {
        let hello = Hello {
            process: os::process_token()?,
            label: String::new(),
        };
        let Some(((), mut inbox)) = Handshake::run(&link, &(hello, role), wait, waiter)? else {
            return Ok(None);
        };
        let page = SharedPage::open(inbox.next_handle()?)?;
        let mut connection = Self {
            readiness: Readiness::new(&link, waiter.bell())?,
            lane: Lane::new(link, page),
            took_wake_ups: false,
            origin: Origin::here(),
            role,
            owner_bell: Bell::from_handle(inbox.next_handle()?),
            release_queue: release_queue.clone(),
            inbox,
            batches: Consumer::default(),
            frames: 0,
            notices: 0,
            arenas: BTreeMap::new(),
            is_admitted: false,
            link_closed: false,
            fault: None,
        };
        // The first wake-up follows the offer of the newest batch. It is only a moment away.
        let moment = Wait::from(std::time::Duration::from_secs(1));
        connection.read_link();
        while !connection.is_admitted && !connection.has_ended() {
            let left = moment.remaining().filter(|left| !left.is_zero());
            let Some(left) = left else { break };
            os::wait_any(&[connection.lane.link.source()], Some(left), |_| {})?;
            connection.read_link();
        }
        Ok(Some(connection))
    }

    pub fn page(&self) -> &Page {
        &self.lane.page
    }

    /// Whether no more batches will be offered.
    pub fn has_ended(&self) -> bool {
        self.link_closed || self.fault.is_some() || self.page().status.owner_done.is_set()
    }

    pub fn has_offer(&self) -> bool {
        match self.role {
            Role::Latest => !self.page().mailbox.is_empty(),
            _ => !self.batches.is_empty(self.page().batch_ring()),
        }
    }

    /// Takes the next batch, if there is one. Fails after the last.
    pub fn take(&mut self, arrival: &mut Arrival) -> Result<bool> {
        // Read first: what the owner offered before it went away must still be seen.
        let has_ended = self.has_ended();
        match self.take_offer(arrival) {
            Err(error) => Err(self.fail(error)),
            Ok(false) if has_ended => {
                let owner = match self.role {
                    Role::Every | Role::Latest => "publisher",
                    Role::Replies(_) => "replier",
                    Role::Getter => "queue's owner",
                };
                Err(match self.page().status.owner_done.is_set() {
                    true => error!(Closed, "the {owner} has closed"),
                    false => error!(PeerDied, "the {owner} has died"),
                })
            }
            outcome => outcome,
        }
    }

    /// Takes no more batches. Those that are held stay so.
    #[cold]
    pub fn fail(&mut self, error: Error) -> Error {
        self.leave();
        self.fault.get_or_insert(error).clone()
    }

    fn leave(&self) {
        self.page().status.reader_done.set();
        Step::Left.reached();
        self.lane.wake_service();
    }

    fn take_offer(&mut self, arrival: &mut Arrival) -> Result<bool> {
        loop {
            let number = self.peek(&mut arrival.manifest)?;
            // Before the batch is taken, so that a queue keeps an item that cannot be mapped.
            if self.page().status.notices.load(Acquire) > self.notices && !self.link_closed {
                self.read_link();
            }
            if let Some(fault) = &self.fault {
                return Err(fault.clone());
            }
            let (Some(number), page) = (number, self.page()) else {
                return Ok(false);
            };
            Step::OfferRead.reached();
            let is_taken = match self.role {
                Role::Latest => page.mailbox.take(number),
                _ => (page
                    .settled
                    .compare_exchange(number - 1, number, SeqCst, Relaxed))
                .is_ok(),
            };
            if is_taken {
                Step::OfferTaken.reached();
                self.wake_owner(reason::TAKEN);
                return self.accept(arrival).map(|()| true);
            }
            // The owner took the offer back, and takes an ask that is under way for answered.
            if page.ask.load(Relaxed) % 2 == 1 {
                self.ask();
            }
        }
    }

    /// Copies the next frame, and returns its number.
    fn peek(&mut self, frame: &mut Vec<u8>) -> Result<Option<u64>> {
        let page = &self.lane.page;
        if self.role == Role::Latest {
            return Ok(page.mailbox.peek(frame));
        }
        frame.clear();
        let found = self.batches.pop(page.batch_ring(), frame)?;
        self.frames += u64::from(found.is_some());
        Ok(found.map(|_| self.frames))
    }

    fn accept(&self, arrival: &mut Arrival) -> Result<()> {
        let frame = &mut arrival.manifest;
        let Some(body_len) = frame.len().checked_sub(size_of::<Trailer>()) else {
            bail!(Protocol, "a frame has {} bytes", frame.len());
        };
        let trailer: Trailer = bytemuck::pod_read_unaligned(&frame[body_len..]);
        frame.truncate(body_len);
        let is_spill = trailer.is_spill != 0;
        if is_spill {
            let named = bytemuck::try_pod_read_unaligned::<BlockRef>(frame).ok();
            let Some(named) = named.filter(|it| it.len <= MAX_MANIFEST_BYTES as u64) else {
                bail!(Protocol, "the place of a long manifest is malformed");
            };
            // Copied, since in shared memory it could change under the validator.
            *frame = (self.block(&named, trailer, 0)?.bytes().unwrap_or_default()).to_vec();
        }
        arrival.tree_len = manifest::split(frame, &mut arrival.header)?.len();
        for (index, named) in (is_spill.into()..).zip(&arrival.header.blocks) {
            arrival.blocks.push(self.block(named, trailer, index)?);
        }
        Ok(())
    }

    fn block(&self, named: &BlockRef, trailer: Trailer, index: u32) -> Result<Block> {
        let Some(arena) = self.arenas.get(&(named.slot, trailer.is_writable != 0)) else {
            bail!(
                Protocol,
                "a manifest names arena {}, which was not passed",
                named.slot
            );
        };
        let key = trailer.key;
        arena.accept(named, Release { key, index })
    }

    fn wake_owner(&self, reasons: u32) {
        if self.page().owner_asleep.claim_wake(reasons) {
            self.owner_bell.ring();
        }
    }

    /// Asks a queue for an item, in place of any earlier ask.
    pub fn ask(&self) {
        let ask = &self.page().ask;
        ask.store(ask.load(Relaxed).wrapping_add(1) | 1, SeqCst);
        Step::ItemAsked.reached();
        self.wake_owner(reason::ASKED);
    }

    /// Whether the queue was empty when it saw the ask that is under way.
    pub fn is_answered(&self) -> bool {
        self.page().empty_at.load(Acquire) == self.page().ask.load(Relaxed)
    }

    pub fn end_ask(&self) {
        self.page().ask.fetch_add(1, SeqCst);
    }

    /// Empties the link: maps and unmaps arenas, and notes its end.
    pub fn read_link(&mut self) {
        self.took_wake_ups = true;
        loop {
            if let Err(error) = self.handle_notices() {
                self.fail(error);
                return;
            }
            match self.inbox.receive(&self.lane.link) {
                Received::Bytes(_) => {}
                Received::Closed => return self.link_closed = true,
                Received::Nothing => return,
            }
        }
    }

    fn handle_notices(&mut self) -> Result<()> {
        while let Some(notice) = self.inbox.frames.next()? {
            self.notices += u64::from(!matches!(notice, Notice::Wake));
            match notice {
                Notice::Wake => self.is_admitted = true,
                Notice::Unmap { arena } => drop(self.arenas.remove(&arena)),
                Notice::Map { arena, len } => {
                    let segment = Segment::from_handle(self.inbox.next_handle()?, len)?;
                    let mapped =
                        ReaderArena::map(&segment, arena.1, &self.lane, &self.release_queue)?;
                    self.arenas.insert(arena, mapped);
                }
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.leave();
        }
    }
}
