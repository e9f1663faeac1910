//! A block as the tensors in it share it.

use super::Block;
use super::release_queue::PendingRelease;
use crate::device::{Event, Stream};
use crate::lock;
use crate::os::{ForkMark, UserHold};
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

    #[inline(always)]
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

    /// Passes the block on to the release queue, if its owner has one.
    #[cold]
    fn enqueue(&mut self, forks: Option<ForkMark>) {
        let queue = self.block().owner().release_queue().cloned();
        let Some((queue, block)) = queue.zip(self.block.take()) else {
            return;
        };
        let named = self.named.get_mut().unwrap_or_else(PoisonError::into_inner);
        let streams = named.iter().map(|&(_, stream)| stream).collect();
        named.sort_unstable_by_key(|&(offset, _)| offset);
        named.dedup_by_key(|&mut (offset, _)| offset);
        let pending = PendingRelease {
            block,
            streams,
            all_named: named.len() == *self.tensors.get_mut(),
            upload: self.upload.take(),
        };
        queue.admit(pending, forks);
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if let (Some(block), Some(user)) = (&self.block, self.user.take())
            && block.origin().is_here()
        {
            let forks = user.end();
            if forks.is_some() || block.owner().accelerator().is_some() {
                self.enqueue(forks);
            }
        }
    }
}
