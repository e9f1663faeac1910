//! Blocks that wait for a device before they are released.

use super::Resources;
use crate::arena::{
    Accelerator, Block, Cleanup, Hold, PendingRelease, release_when_idle, take_deferred,
};
use crate::device::{Event, Fence, Stream};
use crate::error::Result;
use crate::{lock, os};
use std::collections::VecDeque;
use std::mem::{forget, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Blocks that user code has dropped, and the fences that they wait for.
struct Fenced {
    fences: Vec<Box<dyn Fence>>,
    blocks: Vec<Block>,
    /// Whether a thread is waiting for the device on their behalf.
    has_thread: bool,
}

/// A host block that an upload is reading.
struct Uploading {
    event: Arc<Event>,
    hold: Arc<Hold>,
}

pub(super) struct Fences {
    resources: Arc<Resources>,
    origin: os::Origin,
    /// Dropped blocks whose fence could not be issued yet.
    unfenced: Vec<PendingRelease>,
    fenced: VecDeque<Fenced>,
    uploading: VecDeque<Uploading>,
}

/// Tells the pool that a block has begun or ceased to wait for a device.
fn count(resources: &Resources, block: &Block, is_waiting: bool) {
    let bytes = &resources.account(block.owner().is_on_device()).fenced;
    match is_waiting {
        true => bytes.fetch_add(block.span().len, Relaxed),
        false => bytes.fetch_sub(block.span().len, Relaxed),
    };
}

impl Fences {
    pub(super) fn new(resources: Arc<Resources>) -> Self {
        Self {
            resources,
            origin: os::Origin::here(),
            unfenced: Vec::new(),
            fenced: VecDeque::new(),
            uploading: VecDeque::new(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.unfenced.is_empty() && self.fenced.is_empty() && self.uploading.is_empty()
    }

    /// Whether the upload of a delivered batch was still under way at the last look.
    pub(super) fn has_uploads(&self) -> bool {
        !self.uploading.is_empty()
    }

    /// Whether a thread is waiting for the device, in place of a fence.
    pub(super) fn has_thread(&self) -> bool {
        self.fenced.back().is_some_and(|last| last.has_thread)
    }

    pub(super) fn keep_until(&mut self, event: Arc<Event>, hold: Arc<Hold>) {
        count(&self.resources, hold.block(), true);
        self.uploading.push_back(Uploading { event, hold });
    }

    /// Fences what has been dropped, and releases what has passed its fence.
    pub(super) fn advance(&mut self) -> Result<()> {
        self.collect_dropped();
        // One waiting thread is enough: later blocks share the next.
        if !self.unfenced.is_empty() && !self.has_thread() {
            let cleanup = *lock(&self.resources.release_queue.cleanup);
            if !cleanup.caller_fences {
                self.adopt_deferred(cleanup.fence_stream);
            }
            self.issue(cleanup)?;
        }
        while let Some(first) = self.uploading.front()
            && first.event.has_passed()?
        {
            count(&self.resources, first.hold.block(), false);
            self.uploading.pop_front();
        }
        while let Some(first) = self.fenced.front_mut() {
            while let Some(fence) = first.fences.last() {
                if !fence.has_passed()? {
                    return Ok(());
                }
                first.fences.pop();
            }
            for block in &first.blocks {
                count(&self.resources, block, false);
            }
            self.fenced.pop_front();
        }
        Ok(())
    }

    fn collect_dropped(&mut self) {
        let known = self.unfenced.len();
        if self.resources.release_queue.needs_fence() {
            self.resources
                .release_queue
                .take_unfenced(&mut self.unfenced);
        }
        for dropped in &self.unfenced[known..] {
            count(&self.resources, &dropped.block, true);
        }
    }

    /// Adds the blocks of closed receivers that the coming fence covers too.
    fn adopt_deferred(&mut self, fence_stream: Option<Stream>) {
        let is_on_gpu = |it: &PendingRelease| {
            it.block
                .owner()
                .accelerator()
                .is_some_and(|with| with.gpu().is_some())
        };
        if self
            .unfenced
            .iter()
            .any(|it| !it.all_named && is_on_gpu(it))
        {
            for dropped in take_deferred(fence_stream) {
                count(&self.resources, &dropped.block, true);
                self.unfenced.push(dropped);
            }
        }
    }

    /// Issues one fence for each device and stream that the unfenced blocks need.
    fn issue(&mut self, cleanup: Cleanup) -> Result<()> {
        let fence_stream = cleanup.fence_stream;
        let mut needed: Vec<(&Accelerator, Option<Stream>)> = Vec::new();
        for dropped in self.unfenced.iter().filter(|_| !cleanup.caller_fences) {
            let Some(accelerator) = dropped.block.owner().accelerator() else {
                continue;
            };
            let named = dropped.streams.iter().copied().map(Some);
            for stream in named.chain((!dropped.all_named).then_some(fence_stream)) {
                if !(needed.iter()).any(|(it, its)| it.is_same(accelerator) && *its == stream) {
                    needed.push((accelerator, stream));
                }
            }
        }
        let has_thread = needed.iter().any(|(accelerator, stream)| {
            stream.is_none()
                && accelerator
                    .gpu()
                    .is_some_and(|gpu| gpu.fences_with_a_thread())
        });
        let fences = needed.iter().map(|(it, stream)| it.fence(*stream));
        let mut fences = (fences.collect::<Result<Vec<_>>>())
            .map_err(|error| error.context("fencing dropped tensors"))?;
        let mut blocks = Vec::with_capacity(self.unfenced.len());
        for dropped in self.unfenced.drain(..) {
            // A named stream need not have waited for the upload.
            if let Some(upload) = dropped.upload
                && (dropped.all_named || fence_stream.is_some() || cleanup.caller_fences)
            {
                fences.push(Box::new(upload));
            }
            blocks.push(dropped.block);
        }
        self.fenced.push_back(Fenced {
            fences,
            blocks,
            has_thread,
        });
        Ok(())
    }

    /// For a forked child, where no back end's code may run.
    pub(super) fn forget(&mut self) {
        forget((
            take(&mut self.unfenced),
            take(&mut self.fenced),
            take(&mut self.uploading),
        ));
    }
}

impl Drop for Fences {
    /// The close: releases each block once the device is done with it.
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return self.forget();
        }
        self.resources.release_queue.close();
        self.resources
            .release_queue
            .take_unfenced(&mut self.unfenced);
        for Uploading { event, hold } in self.uploading.drain(..) {
            let accelerator = hold.block().owner().accelerator();
            if event.wait().is_err() && !accelerator.is_none_or(|it| it.drain()) {
                forget(hold);
            }
        }
        let cleanup = *lock(&self.resources.release_queue.cleanup);
        let spares_device =
            cleanup.defer && cleanup.fence_stream.is_none() && !cleanup.caller_fences;
        if spares_device || self.issue(cleanup).is_err() {
            self.unfenced.drain(..).for_each(|it| cleanup.release(it));
        }
        let has_passed = |fence: &dyn Fence| fence.has_passed().unwrap_or(false);
        for Fenced { fences, blocks, .. } in self.fenced.drain(..) {
            if spares_device && !fences.iter().all(|fence| has_passed(&**fence)) {
                // These fences cover the whole device, whose other work may never end.
                blocks
                    .into_iter()
                    .for_each(|it| cleanup.release(PendingRelease::unnamed(it)));
            } else if fences.iter().any(|fence| fence.wait().is_err()) {
                blocks.into_iter().for_each(release_when_idle);
            }
        }
    }
}
