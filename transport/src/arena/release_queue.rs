//! Where a block waits between its last view and its release.
//!
//! A dropped tensor is not yet a free block: a forked child may still have a view of it, and a
//! device may still have work queued on it.

use super::{Block, Cleanup};
use crate::device::{Event, Stream};
use crate::lock;
use crate::os::{Bell, ForkMark};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// A block whose views are gone, and what is known of the device work on it.
pub(crate) struct PendingRelease {
    pub block: Block,
    /// The streams that user code named.
    pub streams: Vec<Stream>,
    /// Whether those cover every tensor in the block.
    pub all_named: bool,
    /// The upload that fills the block, which those streams need not have waited for.
    pub upload: Option<Arc<Event>>,
}

#[derive(Default)]
struct Waiting {
    for_fence: Vec<PendingRelease>,
    for_children: HashMap<ForkMark, Vec<PendingRelease>>,
}

pub(crate) struct ReleaseQueue {
    pub cleanup: Mutex<Cleanup>,
    waiting: Mutex<Waiting>,
    needs_fence: AtomicBool,
    closed: AtomicBool,
    receiver_asleep: AtomicBool,
    receiver_bell: Arc<Bell>,
}

impl ReleaseQueue {
    pub(crate) fn new(receiver_bell: Arc<Bell>) -> Self {
        Self {
            cleanup: Mutex::default(),
            waiting: Mutex::default(),
            needs_fence: false.into(),
            closed: false.into(),
            receiver_asleep: false.into(),
            receiver_bell,
        }
    }

    /// Keeps a block until the children of `forks` are gone and, if a device knows it, for a fence.
    pub(super) fn admit(&self, dropped: PendingRelease, forks: Option<ForkMark>) {
        let forks = forks.filter(|forks| forks.has_living_child());
        let cleanup = *lock(&self.cleanup);
        if forks.is_none() && cleanup.is_unused(&dropped) {
            return;
        }
        let mut waiting = lock(&self.waiting);
        match (forks, self.is_closed()) {
            (Some(forks), false) => waiting.for_children.entry(forks).or_default().push(dropped),
            (None, false) if dropped.block.owner().accelerator().is_some() => {
                waiting.for_fence.push(dropped);
                drop(waiting);
                // Only a receive may issue the fence, so one that sleeps must wake.
                if !self.needs_fence.swap(true, SeqCst) && self.receiver_asleep.load(SeqCst) {
                    self.receiver_bell.ring();
                }
            }
            (forks, _) => {
                drop(waiting);
                if forks.is_some() {
                    dropped.block.give_up();
                } else if dropped.block.owner().accelerator().is_some() {
                    cleanup.release(dropped);
                }
            }
        }
    }

    /// Moves on the blocks whose forked children have gone. Returns whether any are left.
    pub(crate) fn review_forks(&self) -> bool {
        let marks: Vec<ForkMark> = lock(&self.waiting).for_children.keys().copied().collect();
        let mut left = false;
        for mark in marks {
            if mark.has_living_child() {
                left = true;
                continue;
            }
            let freed = lock(&self.waiting).for_children.remove(&mark);
            for dropped in freed.into_iter().flatten() {
                self.admit(dropped, None);
            }
        }
        left
    }

    #[inline]
    pub(crate) fn needs_fence(&self) -> bool {
        self.needs_fence.load(SeqCst)
    }

    /// Moves the blocks that need a fence to the end of `into`.
    pub(crate) fn take_unfenced(&self, into: &mut Vec<PendingRelease>) {
        self.needs_fence.store(false, SeqCst);
        into.append(&mut lock(&self.waiting).for_fence);
    }

    pub(crate) fn set_receiver_asleep(&self, asleep: bool) {
        self.receiver_asleep.store(asleep, SeqCst);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// No sender may be able to reuse a block any more. What waits for a fence is left to the receiver.
    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
        let for_children = std::mem::take(&mut lock(&self.waiting).for_children);
        for (forks, blocks) in for_children {
            for dropped in blocks {
                self.admit(dropped, Some(forks));
            }
        }
    }
}
