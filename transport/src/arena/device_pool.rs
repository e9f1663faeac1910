//! Device memory that stays inside one process: the targets of uploads, and the tensors that a
//! sender will download.

use super::{Accelerator, Block, BlockOwner, Budget, FreeList, LARGE_ALIGN, ReleaseQueue, Span};
use crate::device::{DeviceMemory, Gpu};
use crate::error::{ErrorKind, Result, bail};
use crate::lock;
use crate::os;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The driver backs smaller allocations with shared pages, so device arenas are multiples of this.
pub(crate) const DEVICE_GRANULE: usize = 2 << 20;
/// An empty arena is freed when the pool has served blocks from others for this long.
const PASSED_OVER: Duration = Duration::from_secs(30);

pub(crate) struct DeviceArena {
    memory: DeviceMemory,
    free: Mutex<FreeList>,
    accelerator: Arc<Accelerator>,
    budget: Arc<Budget>,
    release_queue: Option<Arc<ReleaseQueue>>,
}

impl DeviceArena {
    fn take(self: &Arc<Self>, len: usize) -> Option<Block> {
        let offset = lock(&self.free).alloc(len, LARGE_ALIGN)?;
        let (base, key) = (self.memory.address() as usize, 0);
        // SAFETY: the free list has just given this range of the arena to us alone.
        Some(unsafe { Block::new(self.clone(), base, Span { offset, len, key }) })
    }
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

    fn release_queue(&self) -> Option<&Arc<ReleaseQueue>> {
        self.release_queue.as_ref()
    }
}

impl Drop for DeviceArena {
    fn drop(&mut self) {
        self.budget.remove_arena(self.memory.len());
    }
}

/// One thread takes blocks; another may take the idle arenas away.
pub(crate) struct DevicePool {
    gpu: Arc<Gpu>,
    accelerator: Arc<Accelerator>,
    budget: Arc<Budget>,
    release_queue: Option<Arc<ReleaseQueue>>,
    /// Smallest first, each with the time of its last block. Never locked during a driver call.
    arenas: Mutex<Vec<(Arc<DeviceArena>, Instant)>>,
}

impl DevicePool {
    pub(crate) fn new(
        gpu: Arc<Gpu>,
        budget: Arc<Budget>,
        release_queue: Option<Arc<ReleaseQueue>>,
    ) -> Self {
        Self {
            accelerator: Accelerator::of(&gpu),
            gpu,
            budget,
            release_queue,
            arenas: Mutex::default(),
        }
    }

    /// The size of all its arenas.
    pub(crate) fn bytes(&self) -> usize {
        lock(&self.arenas)
            .iter()
            .map(|(arena, _)| arena.memory.len())
            .sum()
    }

    /// A block from the arenas that there are.
    pub(crate) fn take(&self, len: usize) -> Option<Block> {
        let len = len.next_multiple_of(LARGE_ALIGN);
        let block = lock(&self.arenas)
            .iter_mut()
            .find_map(|(arena, used)| arena.take(len).inspect(|_| *used = Instant::now()))?;
        let passed_over = self.remove_empty(PASSED_OVER);
        if !passed_over.is_empty() {
            // Freeing may wait for the whole device.
            _ = os::spawn_quiet("pinlane-free", || drop(passed_over));
        }
        Some(block)
    }

    /// A block from a new arena, which may pass the limit by `allowance`.
    pub(crate) fn grow(&self, len: usize, allowance: usize) -> Result<Block> {
        let memory = self.allocate(len, allowance)?;
        let size = memory.len();
        self.budget.add_arena(size);
        let arena = Arc::new(DeviceArena {
            free: Mutex::new(FreeList::new(size)),
            memory,
            accelerator: self.accelerator.clone(),
            budget: self.budget.clone(),
            release_queue: self.release_queue.clone(),
        });
        let Some(block) = arena.take(len.next_multiple_of(LARGE_ALIGN)) else {
            bail!(Device, "a new arena has no room for {len} bytes");
        };
        let mut arenas = lock(&self.arenas);
        let place = arenas.partition_point(|(other, _)| other.memory.len() <= size);
        arenas.insert(place, (arena, Instant::now()));
        Ok(block)
    }

    /// A sixth of what there is, or else the least that will do, in place of the empty arenas.
    fn allocate(&self, len: usize, allowance: usize) -> Result<DeviceMemory> {
        let budget = &self.budget;
        let Some(least) = len.checked_next_multiple_of(DEVICE_GRANULE) else {
            bail!(OutOfMemory, "no device has {len} bytes");
        };
        let generous = least.max((budget.used() / 6).next_multiple_of(DEVICE_GRANULE));
        if generous <= budget.room() {
            match self.gpu.alloc(generous) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                outcome => return outcome,
            }
        }
        drop(self.remove_empty(Duration::ZERO));
        let used = budget.used();
        if used.saturating_add(least) > budget.limit.saturating_add(allowance) {
            bail!(
                OutOfMemory,
                "{least} bytes of {} memory are wanted, {used} are held, and a {} of {} bytes leaves {} available",
                self.gpu.device(),
                budget.name,
                budget.limit,
                budget.room()
            );
        }
        self.gpu
            .alloc(least)
            .map_err(|error| error.context(format_args!("with {used} bytes held")))
    }

    /// Takes out the empty arenas that have given no block for `idle`. Dropping them is slow.
    pub(crate) fn remove_empty(&self, idle: Duration) -> Vec<Arc<DeviceArena>> {
        let now = Instant::now();
        let is_due = |(arena, used): &mut (Arc<DeviceArena>, Instant)| {
            now.saturating_duration_since(*used) >= idle && lock(&arena.free).is_unused()
        };
        lock(&self.arenas)
            .extract_if(.., is_due)
            .map(|(arena, _)| arena)
            .collect()
    }
}
