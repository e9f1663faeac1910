//! A batch between the ring and the consumer.

use super::Resources;
use crate::arena::{Block, DEVICE_GRANULE, Hold, release_when_idle};
use crate::batch::manifest::Header;
use crate::device::{Event, Route};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A batch whose blocks the receiver has taken over, and whose tree it has not read yet.
///
/// It is boxed and reused, since moving or rebuilding it would cost as much as the rest of a receive.
#[derive(Default)]
pub struct Arrival {
    /// First, so that it ends before the blocks that it reads are released.
    pub(super) transfer: Option<Box<Transfer>>,
    pub manifest: Vec<u8>,
    pub tree_len: usize,
    pub header: Header,
    /// One for each of the header's.
    pub blocks: Vec<Block>,
    /// The same blocks, while the tree is read.
    pub(super) holds: Vec<Option<Arc<Hold>>>,
    is_read_ahead: bool,
}

/// The device work that has been started for a batch.
pub(super) struct Transfer {
    pub route: Route,
    /// The uploader of each device that has copies, and their end on its side stream.
    pub events: SmallVec<[(usize, Arc<Event>); 1]>,
    pub copies: Copies,
    /// On the route `mapped`, where the device sees each block.
    pub addresses: Vec<usize>,
}

/// For each block of a batch that is uploaded, its uploader and where it goes.
pub(super) type Copies = Vec<Option<(usize, Block)>>;

impl Drop for Transfer {
    fn drop(&mut self) {
        // Only a batch that is discarded still has its events.
        if self.events.iter().any(|(_, event)| event.wait().is_err()) {
            let targets = self.copies.drain(..).flatten();
            targets.for_each(|(_, target)| release_when_idle(target));
        }
    }
}

impl Arrival {
    pub fn ticket(&self) -> u64 {
        self.header.ticket
    }

    pub fn is_started(&self) -> bool {
        self.transfer.is_some()
    }

    /// The device memory that its upload has taken, in whole arenas.
    pub fn uploaded_bytes(&self) -> usize {
        let copies = self
            .transfer
            .iter()
            .flat_map(|transfer| transfer.copies.iter().flatten());
        copies
            .map(|(_, target)| target.span().len)
            .sum::<usize>()
            .next_multiple_of(DEVICE_GRANULE)
    }

    /// Keeps the pool from counting a batch that waits here among the consumer's holdings.
    #[inline]
    pub fn set_read_ahead(&mut self, on: bool, resources: &Resources) {
        if std::mem::replace(&mut self.is_read_ahead, on) == on {
            return;
        }
        for block in &self.blocks {
            let count = &resources.account(block.owner().is_on_device()).read_ahead;
            match on {
                true => count.fetch_add(block.span().len, Relaxed),
                false => count.fetch_sub(block.span().len, Relaxed),
            };
        }
    }
}
