//! Pinned and device blocks that are dropped when no receive is left to fence them.
//!
//! Only a wait for the whole device proves such a block unused, and that invalidates a graph
//! capture. So where captures are expected, the block stays in a list of the process until some
//! receiver issues a fence that covers it.

use super::{Block, PendingRelease};
use crate::device::Stream;
use crate::lock;
use crate::os::Origin;
use std::sync::{Mutex, OnceLock};

/// Set only by a process that uses a GPU, whose forked children cannot.
static DEFERRED: OnceLock<(Origin, Mutex<Vec<PendingRelease>>)> = OnceLock::new();

/// What the consumer has said about its use of the device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cleanup {
    /// The only stream that uses dropped tensors.
    pub fence_stream: Option<Stream>,
    /// Whether deferral was asked for without a fence stream.
    pub defer: bool,
    /// Whether the consumer drops a tensor only once the device is done with it.
    pub caller_fences: bool,
}

impl PendingRelease {
    /// A block that any stream may be using.
    pub(crate) fn unnamed(block: Block) -> Self {
        Self {
            block,
            streams: Vec::new(),
            all_named: false,
            upload: None,
        }
    }
}

impl Cleanup {
    /// Whether a block that a device knows may be released as it is.
    pub(crate) fn is_unused(self, dropped: &PendingRelease) -> bool {
        self.caller_fences && dropped.upload.is_none()
    }

    /// Releases a block after a wait for the device, or defers it.
    pub(crate) fn release(self, mut dropped: PendingRelease) {
        if self.caller_fences && dropped.upload.as_ref().is_none_or(|it| it.wait().is_ok()) {
            return;
        }
        let accelerator = dropped.block.owner().accelerator();
        let can_capture = accelerator.is_some_and(|it| it.gpu().is_some());
        if !can_capture || (!self.defer && self.fence_stream.is_none()) {
            return release_when_idle(dropped.block);
        }
        if let (false, Some(stream)) = (dropped.all_named, self.fence_stream) {
            dropped.streams.push(stream);
            dropped.all_named = true;
        }
        lock(
            &DEFERRED
                .get_or_init(|| (Origin::here(), Mutex::default()))
                .1,
        )
        .push(dropped);
    }
}

/// Waits for the block's device. If that fails, work may still use the block, so it is leaked.
pub(crate) fn release_when_idle(block: Block) {
    if !block.owner().accelerator().is_none_or(|it| it.drain()) {
        std::mem::forget(block);
    }
}

/// Takes the deferred blocks that a fence on `stream`, or else on the whole device, will cover.
pub(crate) fn take_deferred(stream: Option<Stream>) -> Vec<PendingRelease> {
    let Some((_, list)) = DEFERRED.get().filter(|(origin, _)| origin.is_here()) else {
        return Vec::new();
    };
    let is_covered = |it: &mut PendingRelease| {
        stream.is_none_or(|stream| it.all_named && it.streams.iter().all(|&its| its == stream))
    };
    let mut taken: Vec<_> = lock(list).extract_if(.., is_covered).collect();
    for dropped in &mut taken {
        // The streams that it named may have been destroyed since.
        (dropped.streams, dropped.all_named) = (Vec::new(), false);
    }
    taken
}

/// Waits for the device, and frees what closed receivers
/// [have deferred](crate::Receiver::set_deferred_cleanup). Do not call it during a graph capture.
pub fn release_deferred() {
    for dropped in take_deferred(None) {
        release_when_idle(dropped.block);
    }
}
