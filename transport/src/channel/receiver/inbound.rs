//! Reading a lane's batch ring.

use crate::arena::Block;
use crate::batch::limits::MAX_MANIFEST_BYTES;
use crate::batch::manifest;
use crate::channel::lane::protocol::Spill;
use crate::channel::lane::{Consumer, reason};
use crate::channel::pool::{Lane, PooledArena};
use crate::channel::upload::Arrival;
use crate::channel::{Event, LaneId};
use crate::error::{Error, Result, bail, error};
use crate::step::Step;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// A lane as the application's thread sees it.
pub(super) struct Inbound {
    pub lane: Arc<Lane>,
    /// Batches read early, so that their upload could start.
    pub ahead: VecDeque<Arrival>,
    consumer: Consumer,
    /// Nothing more is read from the ring.
    is_broken: bool,
}

impl Inbound {
    pub(super) fn new(lane: Arc<Lane>) -> Self {
        Self {
            lane,
            ahead: VecDeque::new(),
            consumer: Consumer::default(),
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

    /// Whether nothing more will come.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        // In this order: a batch posted before the link ended is on the ring by now.
        (self.is_broken || self.lane.link_ended.load(SeqCst))
            && self.ahead.is_empty()
            && !self.ring_has_batch()
    }

    /// The next batch on the ring, with its manifest in `buffer`'s allocation.
    #[inline]
    pub(super) fn read(&mut self, buffer: &mut Vec<u8>) -> Option<Arrival> {
        if !self.ring_has_batch() {
            return None;
        }
        self.try_read(std::mem::take(buffer))
            .unwrap_or_else(|error| {
                self.fail(error);
                None
            })
    }

    #[inline]
    fn try_read(&mut self, mut bytes: Vec<u8>) -> Result<Option<Arrival>> {
        bytes.clear();
        let Some(is_spill) = self.consumer.pop(self.lane.page.batch_ring(), &mut bytes)? else {
            return Ok(None);
        };
        Step::ManifestRead.reached();
        if is_spill {
            bytes = self.read_spill(&bytes)?;
        }
        let (header, tree) = manifest::split(&bytes)?;
        let tree_len = tree.len();
        let mut blocks = smallvec::SmallVec::with_capacity(header.blocks.len());
        for block in &header.blocks {
            blocks.push(PooledArena::accept(
                &self.lane,
                block.slot,
                block.offset,
                block.len,
            )?);
        }
        Ok(Some(Arrival::new(bytes, tree_len, header, blocks)))
    }

    /// Copies a long manifest out of shared memory, where it could change under the validator.
    #[cold]
    fn read_spill(&self, frame: &[u8]) -> Result<Vec<u8>> {
        let Ok(spill) = bytemuck::try_pod_read_unaligned::<Spill>(frame) else {
            bail!(
                Protocol,
                "the place of a manifest is given in {} bytes",
                frame.len()
            );
        };
        let block: Block = PooledArena::accept(&self.lane, spill.slot, spill.offset, spill.len)?;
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
    pub(super) fn count_delivery(&self) {
        let lane = &self.lane;
        let delivered = lane.delivered.load(Relaxed) + 1;
        lane.delivered.store(delivered, Relaxed);
        lane.page.delivered.batches.store(delivered, Release);
        Step::Delivered.reached();
        lane.wake_sender(reason::ROOM_IN_FLIGHT);
    }

    /// Takes over and releases what is on the ring, so that the arenas can be shown to be empty.
    pub(super) fn discard_ring(&mut self) {
        // Bounded, in case the sender goes on posting.
        for _ in 0..1 << 13 {
            if self.read(&mut Vec::new()).is_none() {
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
