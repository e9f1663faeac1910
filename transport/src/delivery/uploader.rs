//! Copies from host arenas to one device.

use super::Resources;
use crate::arena::{Accelerator, Block, DevicePool};
use crate::device::{Event, Gpu, OwnedStream, PinnedBuffer, Route};
use crate::error::Result;
use std::sync::Arc;

/// With three, one is filled while one is copied and one is queued.
const STAGING_BUFFERS: usize = 3;
/// The sizes to try, since the driver's budget for pinned memory may be small.
const STAGING_SIZES: [usize; 3] = [4 << 20, 512 << 10, 64 << 10];

struct Stage {
    buffer: PinnedBuffer,
    filled: usize,
    /// The end of the copies out of it, once it has been left for the next.
    emptied: Option<Arc<Event>>,
}

pub(super) struct Uploader {
    pub gpu: Arc<Gpu>,
    pub accelerator: Arc<Accelerator>,
    pub pool: Arc<DevicePool>,
    /// `Pinned`, `Staged` or `Mapped`.
    pub route: Route,
    side: OwnedStream,
    /// Made at the first use, and the first is the one being filled. None may be available.
    stages: Option<Vec<Stage>>,
}

impl Uploader {
    pub(super) fn new(gpu: Arc<Gpu>, route: Route, resources: &Resources) -> Result<Self> {
        Ok(Self {
            side: gpu.new_stream()?,
            pool: resources.add_upload_pool(gpu.clone()),
            accelerator: Accelerator::of(&gpu),
            gpu,
            route,
            stages: None,
        })
    }

    /// Queues a copy on the side stream. A pinned `source` must be kept until [`mark`](Self::mark) passes.
    pub(super) fn copy(&mut self, target: &Block, source: &Block, is_pinned: bool) -> Result<()> {
        let (mut address, mut bytes) =
            (target.address() as u64, source.bytes().unwrap_or_default());
        let (gpu, side) = (&self.gpu, &self.side);
        if is_pinned {
            // SAFETY: the caller keeps both blocks until the copy has run.
            return unsafe { side.upload(address, bytes) };
        }
        let stages = self.stages.get_or_insert_with(|| allocate_stages(gpu));
        while !bytes.is_empty() {
            let Some(stage) = stages.first_mut() else {
                return gpu.write(address, bytes);
            };
            if let Some(emptied) = &stage.emptied {
                emptied.wait()?;
                (stage.emptied, stage.filled) = (None, 0);
            }
            let room = &mut stage.buffer.as_mut_slice()[stage.filled..];
            if room.is_empty() {
                stage.emptied = Some(self.side.record()?);
                stages.rotate_left(1);
                continue;
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(room.len()));
            room[..piece.len()].copy_from_slice(piece);
            stage.filled += piece.len();
            // SAFETY: this part of the buffer is not written again until `emptied` has passed.
            unsafe { side.upload(address, &room[..piece.len()])? };
            (address, bytes) = (address + piece.len() as u64, rest);
        }
        Ok(())
    }

    /// An event after the copies queued so far.
    pub(super) fn mark(&self) -> Result<Arc<Event>> {
        self.side.record()
    }

    /// Waits for the copies queued so far.
    pub(super) fn finish(&mut self) {
        if let Err(error) = self.side.synchronize() {
            tracing::debug!(%error, "the side stream could not be drained");
            // Copies may still be reading them.
            std::mem::forget(self.stages.take());
        }
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.finish();
    }
}

fn allocate_stages(gpu: &Arc<Gpu>) -> Vec<Stage> {
    let stage = |size| -> Result<Stage> {
        Ok(Stage {
            buffer: gpu.alloc_host(size)?,
            filled: 0,
            emptied: None,
        })
    };
    let all_of = |&size| {
        (0..STAGING_BUFFERS)
            .map(|_| stage(size))
            .collect::<Result<_>>()
            .ok()
    };
    STAGING_SIZES.iter().find_map(all_of).unwrap_or_default()
}
