//! Finding device memory for a batch's uploads: in the pool, by growing it, or by waiting.

use super::Devices;
use super::arrival::{Arrival, Copies};
use crate::arena::Block;
use crate::device::Route;
use crate::error::{Error, ErrorKind, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// What a fast link moves between two polls of a fence.
const LINK_BACKLOG: usize = 32 << 20;

/// How many dropped host bytes, besides four batches, may wait for a fence before a receive does.
const HOST_BACKLOG: usize = 64 << 20;

/// How soon a batch is needed.
#[derive(Clone, Copy)]
pub enum Need {
    Ahead,
    /// Later batches have taken this much device memory, and must not keep this one out.
    Now {
        uploaded_ahead: usize,
    },
}

impl Devices {
    /// None means that the batch has to wait for memory.
    pub(super) fn find_targets(&mut self, arrival: &Arrival, need: Need) -> Result<Option<Copies>> {
        let size: usize = arrival.blocks.iter().map(|block| block.span().len).sum();
        // Otherwise the pool would grow for as long as a fence does not pass.
        if self.resources.host.fenced.load(Relaxed) > HOST_BACKLOG + 4 * size {
            return Ok(None);
        }
        let blocks = arrival.blocks.iter().zip(&arrival.header.blocks);
        let wanted = blocks.map(|(block, named)| {
            let uploader = self.destination(&arrival.header, named.origin)?;
            let is_mapped = self.uploaders[uploader].route == Route::Mapped;
            (!block.owner().is_on_device() && !is_mapped).then_some((uploader, block.span().len))
        });
        let batch_bytes = wanted.clone().flatten().map(|(_, len)| len).sum();
        let mut copies = Vec::with_capacity(arrival.blocks.len());
        for copy in wanted.collect::<smallvec::SmallVec<[_; 4]>>() {
            let Some((uploader, len)) = copy else {
                copies.push(None);
                continue;
            };
            match self.find_target(uploader, len, batch_bytes, need) {
                Ok(Some(target)) => copies.push(Some((uploader, target))),
                Ok(None) => return Ok(None),
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) if matches!(need, Need::Ahead) => return Ok(None),
                Err(shortage) => return self.wait_out(shortage, batch_bytes).map(|()| None),
            }
        }
        Ok(Some(copies))
    }

    fn find_target(
        &self,
        uploader: usize,
        len: usize,
        batch_bytes: usize,
        need: Need,
    ) -> Result<Option<Block>> {
        let pool = &self.uploaders[uploader].pool;
        if let Some(target) = pool.take(len) {
            return Ok(Some(target));
        }
        // A device that is behind with its own work gains nothing from more memory. While it is the
        // uploads that fences wait for, a longer queue keeps the link busy.
        let tolerated = match need {
            _ if self.fences.has_uploads() => 4 * batch_bytes + LINK_BACKLOG,
            Need::Now { .. } => 2 * batch_bytes,
            Need::Ahead => len,
        };
        let account = &self.resources.device;
        let allowance = match need {
            _ if self.fenced_on_devices() >= tolerated => return Ok(None),
            Need::Ahead if account.budget.room() < len => return Ok(None),
            Need::Ahead => 0,
            Need::Now { uploaded_ahead } => {
                // The pool sheds empty lent arenas once the limit is passed.
                let uploads: usize = self.uploaders.iter().map(|each| each.pool.bytes()).sum();
                let lent = account.budget.used().saturating_sub(uploads);
                uploaded_ahead + lent.saturating_sub(account.held_by_consumer())
            }
        };
        let target = pool.grow(len, allowance)?;
        if account.budget.used() > account.budget.limit
            && let Some(bell) = &self.resources.pool_bell
        {
            bell.ring();
        }
        Ok(Some(target))
    }

    fn fenced_on_devices(&self) -> usize {
        self.resources.device.fenced.load(Relaxed)
    }

    /// Passes while a fence, or another thread's release, may yet make room.
    fn wait_out(&mut self, shortage: Error, batch_bytes: usize) -> Result<()> {
        let budget = &self.resources.device.budget;
        if batch_bytes > budget.limit || budget.used() == 0 {
            return Err(shortage);
        }
        if self.fenced_on_devices() > 0 {
            self.stalled = None;
        } else if self.stalled.get_or_insert_with(Instant::now).elapsed() >= self.stall_timeout {
            self.stalled = None;
            let waited = self.stall_timeout;
            return Err(shortage.context(format_args!(
                "no device memory came free in {waited:?}; drop the batches that are no longer needed"
            )));
        }
        Ok(())
    }
}
