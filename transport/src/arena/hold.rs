//! A block as the tensors in it share it.

use super::Block;
use super::release_queue::PendingRelease;
use crate::device::{Event, Stream};
use crate::lock;
use crate::os::UserHold;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// Releases its block with the last view, by way of the release queue where that is needed.
pub(crate) struct Hold {
    /// Absent only during the drop.
    block: Option<Block>,
    /// Absent if user code never sees the block.
    user: Option<UserHold>,
    /// The upload that fills the block.
    pub(super) upload: Option<Arc<Event>>,
    tensors: AtomicUsize,
    /// The streams that user code has named, each with the offset of its tensor.
    named: Mutex<Vec<(usize, Stream)>>,
}

impl Hold {
    /// A hold on a block that goes to user code.
    #[inline]
    pub(crate) fn for_user(block: Block, upload: Option<Arc<Event>>) -> Arc<Self> {
        Self::new(block, Some(UserHold::begin()), upload)
    }

    pub(crate) fn internal(block: Block) -> Arc<Self> {
        Self::new(block, None, None)
    }

    #[inline]
    fn new(block: Block, user: Option<UserHold>, upload: Option<Arc<Event>>) -> Arc<Self> {
        Arc::new(Self {
            block: Some(block),
            user,
            upload,
            tensors: 0.into(),
            named: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn block(&self) -> &Block {
        self.block.as_ref().expect("only the drop takes the block")
    }

    /// Counts a tensor. All are made by one thread, before any is handed out.
    #[inline]
    pub(super) fn count_tensor(&self) {
        self.tensors.store(self.tensors.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn name_stream(&self, offset: usize, stream: Stream) {
        if self.block().origin().is_here() {
            let mut named = lock(&self.named);
            if !named.contains(&(offset, stream)) {
                named.push((offset, stream));
            }
        }
    }

    #[cold]
    fn describe(&mut self, block: Block) -> PendingRelease {
        let named = self.named.get_mut().unwrap_or_else(PoisonError::into_inner);
        let streams = named.iter().map(|&(_, stream)| stream).collect();
        named.sort_unstable_by_key(|&(offset, _)| offset);
        named.dedup_by_key(|&mut (offset, _)| offset);
        PendingRelease {
            block,
            streams,
            all_named: named.len() == *self.tensors.get_mut(),
            upload: self.upload.take(),
        }
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        let (Some(block), Some(user)) = (self.block.take(), self.user.take()) else {
            return;
        };
        if !block.origin().is_here() {
            return;
        }
        let forks = user.end();
        let owner = block.owner();
        if (forks.is_some() || owner.accelerator().is_some())
            && let Some(release_queue) = owner.release_queue().cloned()
        {
            release_queue.admit(self.describe(block), forks);
        }
    }
}
