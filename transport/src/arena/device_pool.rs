//! Device memory that stays inside one process: the targets of uploads, and the tensors that a
//! sender will download.

use super::{Accelerator, Block, BlockOwner, Budget, FreeList, Gate, LARGE_ALIGN, Span};
use crate::device::{DeviceMemory, Gpu};
use crate::error::{ErrorKind, Result, bail};
use crate::lock;
use crate::os::Origin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The driver backs smaller allocations with shared pages, so device arenas are multiples of this.
pub(crate) const DEVICE_GRANULE: usize = 2 << 20;
/// An empty arena is freed when the pool has served blocks from others for this long.
const PASSED_OVER: Duration = Duration::from_secs(30);

struct DeviceArena {
    memory: DeviceMemory,
    free: Mutex<FreeList>,
    accelerator: Arc<Accelerator>,
    budget: Arc<Budget>,
    gate: Option<Arc<Gate>>,
    origin: Origin,
}

impl BlockOwner for DeviceArena {
    fn release(&self, span: Span) {
        lock(&self.free).free(span.offset, span.len);
    }

    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        Some(&self.accelerator)
    }

    fn is_on_device(&self) -> bool {
        true
    }

    fn gate(&self) -> Option<&Arc<Gate>> {
        self.gate.as_ref()
    }
}

impl Drop for DeviceArena {
    fn drop(&mut self) {
        // Blocks released after the close have had no fence.
        if self.origin.is_here() && self.gate.as_ref().is_some_and(|gate| gate.is_closed()) {
            self.accelerator.drain();
        }
        self.budget.remove_arena(self.memory.len());
    }
}

pub(crate) struct DevicePool {
    gpu: Arc<Gpu>,
    accelerator: Arc<Accelerator>,
    budget: Arc<Budget>,
    gate: Option<Arc<Gate>>,
    /// Smallest first, each with the time of its last block.
    arenas: Vec<(Arc<DeviceArena>, Instant)>,
}

impl DevicePool {
    pub(crate) fn new(gpu: Arc<Gpu>, budget: Arc<Budget>, gate: Option<Arc<Gate>>) -> Self {
        Self {
            accelerator: Accelerator::cuda(gpu.clone()),
            gpu,
            budget,
            gate,
            arenas: Vec::new(),
        }
    }

    /// A block from the arenas that there are.
    pub(crate) fn take(&mut self, len: usize) -> Option<Block> {
        let (len, now) = (len.next_multiple_of(LARGE_ALIGN), Instant::now());
        let block = self.arenas.iter_mut().find_map(|(arena, used)| {
            let offset = lock(&arena.free).alloc(len, LARGE_ALIGN)?;
            *used = now;
            let (base, span) = (
                arena.memory.address() as usize,
                Span {
                    offset,
                    len,
                    key: 0,
                },
            );
            // SAFETY: the free list has just given this range of the arena to us alone.
            Some(unsafe { Block::new(arena.clone(), base, span) })
        })?;
        self.free_empty(|used| now - used > PASSED_OVER);
        Some(block)
    }

    /// A block from a new arena, which may pass the limit by `allowance`.
    pub(crate) fn grow(&mut self, len: usize, allowance: usize) -> Result<Block> {
        let least = len.next_multiple_of(DEVICE_GRANULE);
        let generous = least.max((self.budget.used() / 6).next_multiple_of(DEVICE_GRANULE));
        let first = (generous <= self.budget.room()).then(|| self.gpu.alloc(generous));
        let memory = match first {
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            Some(Ok(memory)) => memory,
            _ => {
                self.free_empty(|_| true);
                let (budget, used) = (&self.budget, self.budget.used());
                if used + least > budget.limit.saturating_add(allowance) {
                    bail!(
                        OutOfMemory,
                        "{least} bytes of {} memory are wanted, {used} are held, and {} of {} bytes leaves {} available",
                        self.gpu.device(),
                        budget.name,
                        budget.limit,
                        budget.room()
                    );
                }
                self.gpu.alloc(least)?
            }
        };
        self.budget.add_arena(memory.len());
        let arena = Arc::new(DeviceArena {
            free: Mutex::new(FreeList::new(memory.len())),
            memory,
            accelerator: self.accelerator.clone(),
            budget: self.budget.clone(),
            gate: self.gate.clone(),
            origin: Origin::here(),
        });
        self.arenas.push((arena, Instant::now()));
        self.arenas.sort_by_key(|(arena, _)| arena.memory.len());
        self.take(len)
            .ok_or_else(|| crate::error::error!(Device, "a new arena has no room for {len} bytes"))
    }

    fn free_empty(&mut self, is_due: impl Fn(Instant) -> bool) {
        self.arenas
            .retain(|(arena, used)| !(is_due(*used) && lock(&arena.free).is_unused()));
    }
}
