//! Blocks of ordinary memory, for batches that never leave their process.

use super::{Block, BlockOwner, LARGE_ALIGN, Span};
use crate::error::{Result, bail, error};
use crate::os;
use std::sync::{Arc, Mutex, Weak};

/// The allocator keeps smaller buffers by itself. Larger ones it maps afresh each time, and faulting
/// their pages in costs several times as much as filling them.
const WORTH_KEEPING: usize = 128 << 10;
/// From this size, asking how much memory is left costs little beside filling the buffer.
const WORTH_CHECKING: usize = 16 << 20;

/// Released buffers, and how many bytes of them may wait here.
#[derive(Debug, Default)]
struct Cache {
    buffers: Vec<Box<[u8]>>,
    room: usize,
}

/// Hands out blocks, and keeps the large ones of a batch or two for the next.
///
/// The cache is only ever tried and never waited for, so a release cannot block, and a fork
/// cannot leave the cache locked against the child.
#[derive(Debug, Default)]
pub struct Heap {
    cache: Arc<Mutex<Cache>>,
    batch_bytes: usize,
}

struct Buffer {
    bytes: Box<[u8]>,
    cache: Weak<Mutex<Cache>>,
}

impl BlockOwner for Buffer {
    fn release(&self, _: Span) {}
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes.len() >= WORTH_KEEPING
            && let Some(cache) = self.cache.upgrade()
            && let Ok(mut cache) = cache.try_lock()
            && let Some(room) = cache.room.checked_sub(self.bytes.len())
        {
            cache.room = room;
            cache.buffers.push(std::mem::take(&mut self.bytes));
        }
    }
}

/// The allocator only promises pages, and the kernel kills a process that writes more than there are.
fn fresh(size: usize) -> Result<Box<[u8]>> {
    if size >= WORTH_CHECKING
        && let Some((available, source)) = os::available_memory()
        && available < size
    {
        bail!(
            OutOfMemory,
            "{size} bytes are wanted, and {source} leaves {available} available"
        );
    }
    bytemuck::try_zeroed_slice_box(size)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {size} bytes"))
}

impl Heap {
    pub(crate) fn begin_batch(&mut self) {
        self.batch_bytes = 0;
    }

    /// A block whose contents are arbitrary.
    pub(crate) fn allocate(&mut self, len: usize) -> Result<Block> {
        let size = len.saturating_add(LARGE_ALIGN);
        let bytes = self.reuse(size).map_or_else(|| fresh(size), Ok)?;
        let cache = Arc::downgrade(&self.cache);
        let mut buffer = Arc::new(Buffer { bytes, cache });
        let address = |buffer: &mut Buffer| buffer.bytes.as_mut_ptr().expose_provenance();
        let base = Arc::get_mut(&mut buffer).map_or(0, address);
        let span = Span {
            offset: base.next_multiple_of(LARGE_ALIGN) - base,
            len,
            key: 0,
        };
        // SAFETY: the allocation has room for the alignment, and only this block refers to it.
        Ok(unsafe { Block::new(buffer, base, span) })
    }

    fn reuse(&mut self, size: usize) -> Option<Box<[u8]>> {
        if size < WORTH_KEEPING {
            return None;
        }
        self.batch_bytes = self.batch_bytes.saturating_add(size);
        let mut cache = self.cache.try_lock().ok()?;
        // A kept tensor may hold at most 64 KiB more than its own bytes.
        let fits = |buffer: &[u8]| {
            buffer
                .len()
                .checked_sub(size)
                .is_some_and(|by| by < 63 << 10)
        };
        let found = cache.buffers.iter().rposition(|buffer| fits(buffer));
        let buffer = found.map(|at| cache.buffers.swap_remove(at));
        if buffer.is_none() {
            // The sizes have changed, so the cached buffers may never be wanted again.
            cache.buffers.clear();
        }
        let kept: usize = cache.buffers.iter().map(|buffer| buffer.len()).sum();
        cache.room = self.batch_bytes.saturating_mul(2).saturating_sub(kept);
        buffer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 1 << 20;

    fn batch_of_one(heap: &mut Heap, len: usize) -> Block {
        heap.begin_batch();
        heap.allocate(len).unwrap()
    }

    #[test]
    fn a_released_block_is_used_again_and_a_held_one_is_not() {
        let mut heap = Heap::default();
        let mut first = batch_of_one(&mut heap, LARGE);
        first.bytes_mut().unwrap().fill(7);
        assert_eq!(batch_of_one(&mut heap, LARGE).bytes().unwrap()[0], 0);
        drop(first);
        assert_eq!(batch_of_one(&mut heap, LARGE - 100).bytes().unwrap()[0], 7);
    }

    #[test]
    fn at_most_two_batches_are_kept_and_only_while_sizes_repeat() {
        let mut heap = Heap::default();
        let held: Vec<Block> = (0..10).map(|_| batch_of_one(&mut heap, LARGE)).collect();
        drop(held);
        assert_eq!(heap.cache.lock().unwrap().buffers.len(), 2);
        let _smaller = batch_of_one(&mut heap, LARGE / 2);
        assert!(heap.cache.lock().unwrap().buffers.is_empty());
    }
}
