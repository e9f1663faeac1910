//! Blocks, which release themselves to whoever owns their arena.

use super::{Accelerator, ReleaseQueue};
use crate::error::Result;
use crate::os::{Origin, Segment};
use std::ptr;
use std::sync::Arc;

/// Every block starts at a multiple of this, and is a multiple of it long.
pub(crate) const SMALL_ALIGN: usize = 64;
/// The same for large blocks and for all device blocks.
pub(crate) const LARGE_ALIGN: usize = 256;

/// Where a block lies in its arena.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub offset: usize,
    pub len: usize,
    /// Whatever the owner needs to know the block again.
    pub key: u64,
}

/// An arena, as its blocks see it. It keeps their memory mapped.
pub(crate) trait BlockOwner: Send + Sync {
    /// Takes a block back. This never fails and never waits for a peer.
    fn release(&self, span: Span);

    /// The device that holds this memory or has it pinned.
    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        None
    }

    fn is_on_device(&self) -> bool {
        false
    }

    /// Whether other readers may see the same pages.
    fn is_read_only(&self) -> bool {
        false
    }

    /// The shared memory in which a block's [`Span`] lies, while it can be passed to a peer.
    fn segment(&self) -> Option<Arc<Segment>> {
        None
    }

    /// Where blocks wait that a device or a forked child may still use.
    fn release_queue(&self) -> Option<&Arc<ReleaseQueue>> {
        None
    }

    /// Registers a host arena, once. A refusal is final for the arena, and is returned each time.
    fn pin(&self, _with: &Arc<Accelerator>) -> Result<()> {
        crate::error::bail!(Unsupported, "this memory cannot be pinned")
    }
}

/// A range of an arena. Dropping it releases it, except in a forked child.
pub(crate) struct Block {
    owner: Arc<dyn BlockOwner>,
    address: usize,
    span: Span,
    origin: Origin,
}

impl Block {
    /// # Safety
    /// `span` must lie in memory that starts at `base` and lasts as long as `owner`, and that
    /// nothing else in this process writes until the block is released.
    #[inline]
    pub(crate) unsafe fn new(owner: Arc<dyn BlockOwner>, base: usize, span: Span) -> Self {
        Self {
            owner,
            address: base + span.offset,
            span,
            origin: Origin::here(),
        }
    }

    /// On the host or on a device.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub(crate) fn owner(&self) -> &dyn BlockOwner {
        &*self.owner
    }

    #[inline]
    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    /// The bytes, unless they are on a device.
    #[inline]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        let start = ptr::with_exposed_provenance(self.address);
        // SAFETY: the owner keeps the range mapped, and nothing writes it while it is borrowed.
        (!self.owner.is_on_device())
            .then(|| unsafe { &*ptr::slice_from_raw_parts(start, self.span.len) })
    }

    /// For the side that allocated the block; the receiver only ever shares it.
    #[inline]
    pub(super) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as in `bytes`, and an allocator gives each range to one block.
        (!self.owner.is_on_device())
            .then(|| unsafe { &mut *ptr::slice_from_raw_parts_mut(start, self.span.len) })
    }

    /// Lets go without a release, because someone else has the block now.
    #[inline]
    pub(crate) fn give_up(mut self) {
        self.span.len = 0;
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // The owner's destructor must not run in a child either.
            std::mem::forget(self.owner.clone());
        } else if self.span.len > 0 {
            self.owner.release(self.span);
        }
    }
}
