//! Starting a batch's way to the device.

use super::arrival::{Arrival, Transfer};
use super::uploader::Uploader;
use super::{Devices, Fallback, Need, Target};
use crate::arena::{Accelerator, Block};
use crate::batch::manifest::Header;
use crate::device::{Gpu, Route};
use crate::error::Result;
use smallvec::SmallVec;
use std::sync::Arc;

impl Devices {
    #[inline]
    pub(crate) fn has_work_for(&self, arrival: &Arrival) -> bool {
        self.pinner.is_some() || self.uploads() || !arrival.header.devices.is_empty()
    }

    /// Does all that can fail for the device's sake. False means that a fence must pass first.
    /// `uploaded_ahead` is the device memory that later batches have taken.
    pub(crate) fn make_ready(
        &mut self,
        arrival: &mut Arrival,
        uploaded_ahead: usize,
    ) -> Result<bool> {
        if !arrival.is_started() && !self.start(arrival, Need::Now { uploaded_ahead })? {
            return Ok(false);
        }
        self.stalled = None;
        for (uploader, event) in arrival
            .transfer
            .iter()
            .flat_map(|transfer| &transfer.events)
        {
            self.uploaders[*uploader]
                .gpu
                .wait_event(self.stream, event)?;
        }
        Ok(true)
    }

    /// Pins the batch's arenas and queues its uploads. False means that it has to wait for memory.
    pub(crate) fn start(&mut self, arrival: &mut Arrival, need: Need) -> Result<bool> {
        for uuid in &arrival.header.devices {
            self.meet_device(uuid)?;
        }
        let Some(copies) = self.find_targets(arrival, need)? else {
            return Ok(false);
        };
        let mut transfer = Box::new(Transfer {
            route: self.usual_route(),
            events: SmallVec::new(),
            copies,
            addresses: Vec::new(),
        });
        if let (Route::Mapped, Target::Device(index)) = (transfer.route, self.target) {
            let Uploader {
                gpu, accelerator, ..
            } = &self.uploaders[index];
            for block in &arrival.blocks {
                let pinned = block.owner().pin(accelerator);
                pinned.map_err(|error| self.blame_forced(error))?;
                transfer
                    .addresses
                    .push(gpu.mapped_address(block.address())?);
            }
        } else if let Err(error) = self.queue_copies(&arrival.blocks, &mut transfer) {
            // The blocks must not be released under the copies that were queued.
            self.uploaders.iter_mut().for_each(Uploader::finish);
            return Err(error);
        }
        arrival.transfer = Some(transfer);
        Ok(true)
    }

    /// Prepares to put a sender's device tensors back on their device.
    fn meet_device(&mut self, uuid: &[u8; 16]) -> Result<()> {
        let is_known = self.uploader_of(uuid).is_some() || self.unreachable.contains(uuid);
        if self.target != Target::AsMade || is_known {
            return Ok(());
        }
        match self
            .resources
            .gpu(|gpu| gpu.uuid() == *uuid, || Gpu::open_uuid(uuid))
        {
            Ok(gpu) => self.add_uploader(gpu).map(drop),
            Err(error) => {
                self.note_fallback(Fallback::Device, || {
                    format!("a sender's device tensors stay on the host: {error}")
                });
                // A peer could name any number of them.
                self.unreachable.truncate(63);
                self.unreachable.push(*uuid);
                Ok(())
            }
        }
    }

    /// The uploader for tensors made at `origin`; none if they are delivered on the host.
    #[inline]
    pub(super) fn destination(&self, header: &Header, origin: u32) -> Option<usize> {
        match self.target {
            Target::Device(uploader) => Some(uploader),
            Target::Host => None,
            Target::AsMade => {
                self.uploader_of(header.devices.get(origin.checked_sub(1)? as usize)?)
            }
        }
    }

    fn queue_copies(&mut self, blocks: &[Block], transfer: &mut Transfer) -> Result<()> {
        let (mut used, mut routes) = (SmallVec::<[usize; 1]>::new(), SmallVec::<[Route; 4]>::new());
        for (block, copy) in blocks.iter().zip(&transfer.copies) {
            let route = match copy {
                _ if block.owner().is_on_device() => Route::Ipc,
                None if self.pin(block, self.pinner.clone())? => Route::Pinned,
                None => Route::Shared,
                Some((index, target)) => {
                    let uploader = &self.uploaders[*index];
                    let with =
                        (uploader.route == Route::Pinned).then(|| uploader.accelerator.clone());
                    // Another back end's registration is of no use to this device.
                    let is_pinned = self.pin(block, with)?
                        && block
                            .owner()
                            .accelerator()
                            .is_some_and(|with| with.gpu().is_some());
                    self.uploaders[*index].copy(target, block, is_pinned)?;
                    if !used.contains(index) {
                        used.push(*index);
                    }
                    if is_pinned {
                        Route::Pinned
                    } else {
                        Route::Staged
                    }
                }
            };
            if !routes.contains(&route) {
                routes.push(route);
            }
        }
        for index in used {
            transfer.events.push((index, self.uploaders[index].mark()?));
        }
        // A batch is named after its device-made tensors, or else after its worst way.
        let by_rank = [Route::Ipc, Route::Staged, Route::Shared, Route::Pinned];
        transfer.route = by_rank
            .into_iter()
            .find(|route| routes.contains(route))
            .unwrap_or(transfer.route);
        Ok(())
    }

    /// Whether the block's arena is pinned, after trying once.
    fn pin(&mut self, block: &Block, with: Option<Arc<Accelerator>>) -> Result<bool> {
        match with.map(|with| block.owner().pin(&with)) {
            None => Ok(false),
            Some(Ok(())) => Ok(true),
            Some(Err(error)) if self.forced == Some(Route::Pinned) => Err(self.blame_forced(error)),
            Some(Err(error)) => {
                self.note_fallback(Fallback::Registration, || {
                    format!("an arena is not pinned: {error}")
                });
                Ok(false)
            }
        }
    }

    /// The route of a batch that meets no fallback, or has no bytes to move.
    fn usual_route(&self) -> Route {
        match self.target {
            Target::Device(index) => self.uploaders[index].route,
            _ if self.pinner.is_some() => Route::Pinned,
            _ => Route::Shared,
        }
    }
}
