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
struct Shelf {
    buffers: Vec<Box<[u8]>>,
    room: usize,
}

/// Hands out blocks, and keeps the large ones of a batch or two for the next.
///
/// It never waits for its lock, so a release never waits and a fork cannot leave it stuck.
#[derive(Debug, Default)]
pub struct Heap {
    shelf: Arc<Mutex<Shelf>>,
    batch_bytes: usize,
}

struct Buffer {
    bytes: Box<[u8]>,
    shelf: Weak<Mutex<Shelf>>,
}

impl BlockOwner for Buffer {
    fn release(&self, _: Span) {}
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes.len() >= WORTH_KEEPING
            && let Some(shelf) = self.shelf.upgrade()
            && let Ok(mut shelf) = shelf.try_lock()
            && let Some(room) = shelf.room.checked_sub(self.bytes.len())
        {
            shelf.room = room;
            shelf.buffers.push(std::mem::take(&mut self.bytes));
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
        let shelf = Arc::downgrade(&self.shelf);
        let mut buffer = Arc::new(Buffer { bytes, shelf });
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
        let mut shelf = self.shelf.try_lock().ok()?;
        // A kept tensor may hold at most 64 KiB more than its own bytes.
        let fits = |buffer: &[u8]| {
            buffer
                .len()
                .checked_sub(size)
                .is_some_and(|by| by < 63 << 10)
        };
        let found = shelf.buffers.iter().rposition(|buffer| fits(buffer));
        let buffer = found.map(|at| shelf.buffers.swap_remove(at));
        if buffer.is_none() {
            // The sizes have changed, so what waits here may never be wanted again.
            shelf.buffers.clear();
        }
        let kept: usize = shelf.buffers.iter().map(|buffer| buffer.len()).sum();
        shelf.room = self.batch_bytes.saturating_mul(2).saturating_sub(kept);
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
        assert_eq!(heap.shelf.lock().unwrap().buffers.len(), 2);
        let _smaller = batch_of_one(&mut heap, LARGE / 2);
        assert!(heap.shelf.lock().unwrap().buffers.is_empty());
    }
}
