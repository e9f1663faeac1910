//! Blocks that wait for a device before they are released.

use crate::arena::{Accelerator, Block, Dropped, Hold};
use crate::channel::pool::Shared;
use crate::device::{Event, Fence, Stream};
use crate::error::Result;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Blocks that user code has dropped, and the fences that they wait for.
struct Released {
    fences: Vec<Box<dyn Fence>>,
    blocks: Vec<Block>,
}

/// A host block that an upload is reading.
struct Uploading {
    event: Arc<Event>,
    hold: Arc<Hold>,
}

#[derive(Default)]
pub(super) struct Fences {
    /// Kept here if a fence could not be issued, for the next receive.
    unfenced: Vec<Dropped>,
    released: VecDeque<Released>,
    uploading: VecDeque<Uploading>,
}

fn count(shared: &Shared, block: &Block, is_waiting: bool) {
    let bytes = &shared.fenced[usize::from(block.owner().is_on_device())];
    match is_waiting {
        true => bytes.fetch_add(block.span().len, Relaxed),
        false => bytes.fetch_sub(block.span().len, Relaxed),
    };
}

impl Fences {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.unfenced.is_empty() && self.released.is_empty() && self.uploading.is_empty()
    }

    /// Whether the upload of a delivered batch was still under way at the last look.
    pub(super) fn has_uploads(&self) -> bool {
        !self.uploading.is_empty()
    }

    pub(super) fn keep_until(&mut self, event: Arc<Event>, hold: Arc<Hold>, shared: &Shared) {
        count(shared, hold.block(), true);
        self.uploading.push_back(Uploading { event, hold });
    }

    /// Fences what has been dropped, and releases what has passed its fence.
    pub(super) fn advance(
        &mut self,
        shared: &Shared,
        default_stream: Option<Stream>,
    ) -> Result<()> {
        if shared.gate.needs_fence() {
            shared.gate.take_unfenced(&mut self.unfenced);
        }
        if !self.unfenced.is_empty() {
            let mut fences = self.issue(default_stream)?;
            let mut blocks = Vec::with_capacity(self.unfenced.len());
            for dropped in self.unfenced.drain(..) {
                if let Some(upload) = dropped.upload
                    && (dropped.all_named || default_stream.is_some())
                {
                    fences.push(Box::new(upload));
                }
                blocks.push(dropped.block);
            }
            blocks.iter().for_each(|block| count(shared, block, true));
            self.released.push_back(Released { fences, blocks });
        }
        while let Some(first) = self.uploading.front()
            && first.event.has_passed()?
        {
            count(shared, first.hold.block(), false);
            self.uploading.pop_front();
        }
        while let Some(first) = self.released.front_mut() {
            while let Some(fence) = first.fences.last() {
                if !fence.has_passed()? {
                    return Ok(());
                }
                first.fences.pop();
            }
            first
                .blocks
                .iter()
                .for_each(|block| count(shared, block, false));
            self.released.pop_front();
        }
        Ok(())
    }

    /// One fence for each device and stream that the unfenced blocks need.
    fn issue(&self, default_stream: Option<Stream>) -> Result<Vec<Box<dyn Fence>>> {
        let mut needed: Vec<(&Arc<Accelerator>, Option<Stream>)> = Vec::new();
        for dropped in &self.unfenced {
            let Some(accelerator) = dropped.block.owner().accelerator() else {
                continue;
            };
            let named = dropped.streams.iter().copied().map(Some);
            for stream in named.chain((!dropped.all_named).then_some(default_stream)) {
                let is_it = |&(other, its): &(&Arc<Accelerator>, Option<Stream>)| {
                    Arc::ptr_eq(&other.backend, &accelerator.backend) && its == stream
                };
                if !needed.iter().any(is_it) {
                    needed.push((accelerator, stream));
                }
            }
        }
        let fences = needed
            .into_iter()
            .map(|(accelerator, stream)| accelerator.fence(stream));
        fences
            .collect::<Result<_>>()
            .map_err(|error| error.context("fencing dropped tensors"))
    }
}
