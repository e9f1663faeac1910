//! Reading a lane's batch ring.

use crate::arena::{Block, prefetch};
use crate::batch::limits::MAX_MANIFEST_BYTES;
use crate::batch::manifest;
use crate::channel::lane::protocol::Spill;
use crate::channel::lane::{Consumer, much_room_at, reason};
use crate::channel::pool::{Lane, PooledArena, SlotCache};
use crate::channel::{Event, LaneId};
use crate::delivery::Arrival;
use crate::error::{Error, Result, bail, error};
use crate::step::Step;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// A lane as the application's thread sees it.
pub(super) struct Inbound {
    pub lane: Arc<Lane>,
    /// Batches read early, so that their upload could start.
    pub ahead: VecDeque<Box<Arrival>>,
    consumer: Consumer,
    slots: SlotCache,
    /// Where the last block ended. A sender puts small blocks one after the other.
    block_end: usize,
    /// The deliveries until a sender that waits for much room is woken.
    until_wake: usize,
    /// Nothing more is read from the ring.
    is_broken: bool,
}

impl Inbound {
    pub(super) fn new(lane: Arc<Lane>) -> Self {
        Self {
            lane,
            ahead: VecDeque::new(),
            consumer: Consumer::default(),
            slots: SlotCache::default(),
            block_end: 0,
            until_wake: 1,
            is_broken: false,
        }
    }

    pub(super) fn id(&self) -> LaneId {
        LaneId(self.lane.id)
    }

    #[inline]
    pub(super) fn ring_has_batch(&self) -> bool {
        !self.is_broken && !self.consumer.is_empty(self.lane.page.batch_ring())
    }

    /// Starts to load the next batch. While the receiver spins, its manifest and its first bytes
    /// then cross between the cores together with the ring's tail, and not one after the other.
    #[inline]
    pub(super) fn prefetch(&self) {
        let [first, second] = self.consumer.next_addresses(self.lane.page.batch_ring());
        [first, second, self.block_end]
            .into_iter()
            .for_each(prefetch);
    }

    #[inline]
    pub(super) fn has_batch(&self) -> bool {
        !self.ahead.is_empty() || self.ring_has_batch()
    }

    /// Whether nothing more will come.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        // In this order: a batch posted before the link ended is on the ring by now.
        (self.is_broken || self.lane.link_ended.load(SeqCst))
            && self.ahead.is_empty()
            && !self.ring_has_batch()
    }

    /// The next batch on the ring, in `spare` if there is one.
    #[inline]
    pub(super) fn read(&mut self, spare: &mut Option<Box<Arrival>>) -> Option<Box<Arrival>> {
        if !self.ring_has_batch() {
            return None;
        }
        let mut arrival = spare.take().unwrap_or_default();
        match self.read_into(&mut arrival) {
            Ok(found) => found.then_some(arrival),
            Err(error) => {
                self.fail(error);
                None
            }
        }
    }

    #[inline]
    fn read_into(&mut self, arrival: &mut Arrival) -> Result<bool> {
        let bytes = &mut arrival.manifest;
        bytes.clear();
        let Some(is_spill) = self.consumer.pop(self.lane.page.batch_ring(), bytes)? else {
            return Ok(false);
        };
        Step::ManifestRead.reached();
        if is_spill {
            *bytes = self.read_spill(bytes)?;
        }
        arrival.tree_len = manifest::split(bytes, &mut arrival.header)?.len();
        for block in &arrival.header.blocks {
            let block = PooledArena::accept(
                &self.lane,
                &mut self.slots,
                block.slot,
                block.offset,
                block.len,
            )?;
            self.block_end = block.address() + block.span().len;
            arrival.blocks.push(block);
        }
        Ok(true)
    }

    /// Copies a long manifest out of shared memory, where it could change under the validator.
    #[cold]
    fn read_spill(&mut self, frame: &[u8]) -> Result<Vec<u8>> {
        let Ok(spill) = bytemuck::try_pod_read_unaligned::<Spill>(frame) else {
            bail!(
                Protocol,
                "the place of a manifest is given in {} bytes",
                frame.len()
            );
        };
        let block: Block = PooledArena::accept(
            &self.lane,
            &mut self.slots,
            spill.slot,
            spill.offset,
            spill.len,
        )?;
        let len = spill.manifest_len as usize;
        let bytes = block.bytes().and_then(|bytes| bytes.get(..len));
        match bytes.filter(|_| len <= MAX_MANIFEST_BYTES) {
            Some(bytes) => Ok(bytes.to_vec()),
            None => bail!(Protocol, "a manifest of {len} bytes does not fit its block"),
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.is_broken = true;
        self.lane.fail(error);
    }

    /// Counts a batch as received, which makes room for another in flight.
    #[inline]
    pub(super) fn count_delivery(&mut self, in_flight: usize, lanes: usize) {
        let lane = &self.lane;
        let delivered = lane.delivered.load(Relaxed) + 1;
        lane.delivered.store(delivered, Release);
        lane.page.delivered.batches.store(delivered, Release);
        Step::Delivered.reached();
        self.until_wake -= 1;
        if self.until_wake > 0 {
            return lane.wake_sender(reason::ROOM_IN_FLIGHT);
        }
        // A wake-up costs as much as dozens of batches. One lane must keep half of its queue for the
        // time that its sender takes to wake, and several lanes share that reserve.
        self.until_wake = (in_flight - in_flight / (2 * lanes))
            .min(much_room_at(in_flight))
            .max(1);
        lane.wake_sender(reason::ROOM_IN_FLIGHT | reason::MUCH_ROOM);
    }

    /// Takes over and releases what is on the ring, so that the arenas can be shown to be empty.
    pub(super) fn discard_ring(&mut self) {
        // Bounded, in case the sender goes on posting.
        for _ in 0..1 << 13 {
            if self.read(&mut None).is_none() {
                break;
            }
        }
    }

    /// How the lane ended.
    pub(super) fn last_event(&self) -> Event {
        let lane = &self.lane;
        match lane.fault() {
            Some(fault) => Event::Lost(self.id(), fault.clone().context(lane)),
            None if lane.page.status.sender_done.is_set() => Event::Ended(self.id()),
            None => Event::Lost(self.id(), error!(PeerDied, "the sender on {lane} died")),
        }
    }
}
