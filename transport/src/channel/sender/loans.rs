//! The arenas that a sender has on loan, and its private allocator over them.

use super::import::Import;
use crate::arena::{Accelerator, Block, BlockOwner, FreeList, Span, prefetch_for_write};
use crate::channel::lane::protocol::{Class, Lend, Release, Term, suits};
use crate::channel::lane::{SLOTS, SharedPage};
use crate::error::{Result, bail};
use crate::lock;
use crate::os::Mapping;
use crate::step::Step;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// An arena as this process has it mapped or opened. It is kept between loans.
pub(super) struct Mapped {
    pub arena: u64,
    pub len: usize,
    pub memory: MappedMemory,
}

pub(super) enum MappedMemory {
    Host(Mapping),
    Device(Import),
}

/// One loan, as its blocks see it.
struct LoanHandle {
    mapped: Arc<Mapped>,
    page: Arc<SharedPage>,
    slot: usize,
    number: u16,
    /// Blocks dropped unsent, perhaps on another thread.
    dropped: Mutex<Vec<Span>>,
    any_dropped: Arc<AtomicBool>,
}

impl BlockOwner for LoanHandle {
    fn release(&self, span: Span) {
        // Listed first, since the unclaim lets the receiver end the loan.
        lock(&self.dropped).push(span);
        self.any_dropped.store(true, Ordering::Release);
        self.page.loans[self.slot].unclaim(span.len);
    }

    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        match &self.mapped.memory {
            MappedMemory::Host(_) => None,
            MappedMemory::Device(import) => Some(&import.accelerator),
        }
    }

    fn is_on_device(&self) -> bool {
        matches!(self.mapped.memory, MappedMemory::Device(_))
    }
}

struct Loan {
    handle: Arc<LoanHandle>,
    base: usize,
    class: Class,
    unit: usize,
    term: Term,
    free: FreeList,
    /// A range taken out of `free`, from which small blocks are cut one after the other.
    run: (usize, usize),
    /// The bytes of blocks that are allocated and neither sent nor dropped.
    unsent: usize,
}

impl Loan {
    #[inline]
    fn allocate(&mut self, len: usize) -> Option<usize> {
        if self.class != Class::Small {
            return self.free.alloc(len, self.class.align());
        }
        if self.run.1 < len {
            let (offset, rest) = std::mem::take(&mut self.run);
            if rest > 0 {
                self.free.free(offset, rest);
            }
            self.run = self.free.take_run(len)?;
        }
        let (offset, rest) = self.run;
        self.run = (offset + len, rest - len);
        // The receiver has read the next block before, so a write to it would wait for that core.
        prefetch_for_write(self.base + offset + len);
        Some(offset)
    }
}

pub(super) struct Loans {
    /// Tells this sender's blocks from any other's. The slot is added to it.
    first_key: u64,
    mapped: Vec<Option<Arc<Mapped>>>,
    loans: Vec<Option<Loan>>,
    /// The slots on loan, smallest arena first.
    order: Vec<usize>,
    any_dropped: Arc<AtomicBool>,
}

impl Loans {
    pub(super) fn new() -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(SLOTS as u64);
        Self {
            first_key: NEXT_KEY.fetch_add(SLOTS as u64, Ordering::Relaxed),
            mapped: Vec::new(),
            loans: Vec::new(),
            order: Vec::new(),
            any_dropped: Arc::default(),
        }
    }

    /// A block of `len` bytes, a multiple of the class's alignment, if there is room on loan for the
    /// batch that follows the `posted` ones.
    #[inline(always)]
    pub(super) fn allocate(&mut self, class: Class, len: usize, posted: u64) -> Option<Block> {
        if self.any_dropped.load(Ordering::Relaxed) {
            self.collect_dropped();
        }
        let mut position = 0;
        while let Some(&slot) = self.order.get(position) {
            position += 1;
            let loan = self.loans[slot].as_mut()?;
            if loan.class != class || !suits(loan.unit, len) || !loan.term.covers(posted) {
                continue;
            }
            let Some(offset) = loan.allocate(len) else {
                continue;
            };
            Step::BlockFound.reached();
            if !loan.handle.page.loans[slot].claim(loan.handle.number, len) {
                // A revoked loan may have blocks that are being written, which must stay counted.
                if loan.unsent == 0 {
                    self.end(slot);
                    position -= 1;
                }
                continue;
            }
            loan.unsent += len;
            let key = self.first_key + slot as u64;
            // SAFETY: the free list gave us this range, and the claim keeps the arena ours.
            return Some(unsafe {
                Block::new(loan.handle.clone(), loan.base, Span { offset, len, key })
            });
        }
        None
    }

    #[cold]
    fn collect_dropped(&mut self) {
        if self.any_dropped.swap(false, Ordering::Acquire) {
            for loan in self.loans.iter_mut().flatten() {
                for span in lock(&loan.handle.dropped).drain(..) {
                    loan.free.free(span.offset, span.len);
                    loan.unsent -= span.len;
                }
            }
        }
    }

    /// The slot of a block that this sender allocated.
    #[inline]
    pub(super) fn slot_of(&self, block: &Block) -> Option<usize> {
        let slot = block.span().key.wrapping_sub(self.first_key);
        (slot < SLOTS as u64 && block.origin().is_here()).then_some(slot as usize)
    }

    /// Leaves a block to the receiver, whose release will bring it back.
    #[inline]
    pub(super) fn hand_over(&mut self, block: Block) {
        if let Some(loan) = self
            .slot_of(&block)
            .and_then(|slot| self.loans[slot].as_mut())
        {
            loan.unsent = loan.unsent.saturating_sub(block.span().len);
        }
        block.give_up();
    }

    /// The bytes that unsent tensors take, on devices or on the host.
    pub(super) fn unsent(&mut self, on_device: bool) -> usize {
        self.collect_dropped();
        let loans = self.loans.iter().flatten();
        loans
            .filter(|loan| loan.class.is_device() == on_device)
            .map(|loan| loan.unsent)
            .sum()
    }

    #[inline]
    pub(super) fn release(&mut self, release: Release) -> Result<()> {
        let Release {
            slot, offset, len, ..
        } = release;
        // A loan that has ended, or that was never taken up, may still have releases on the way.
        if let Some(Some(loan)) = self.loans.get_mut(slot as usize)
            && !loan.free.free(offset as usize, len as usize)
        {
            bail!(
                Protocol,
                "the receiver released {len} bytes at offset {offset}, which it did not hold"
            );
        }
        Ok(())
    }

    /// The arena of a loan, if it is mapped already. Whatever else the slot had is let go.
    pub(super) fn prepare_slot(&mut self, lend: &Lend) -> Option<Arc<Mapped>> {
        if self.loans.len() <= lend.slot {
            self.loans.resize_with(lend.slot + 1, || None);
            self.mapped.resize(lend.slot + 1, None);
        }
        self.end(lend.slot);
        self.mapped[lend.slot]
            .take_if(|mapped| (mapped.arena, mapped.len) != (lend.arena, lend.len));
        self.mapped[lend.slot].clone()
    }

    /// Starts a loan, after [`prepare_slot`](Self::prepare_slot).
    pub(super) fn begin(
        &mut self,
        lend: &Lend,
        mapped: Arc<Mapped>,
        page: &Arc<SharedPage>,
    ) -> Result<()> {
        let aligned = |&(offset, len): &(usize, usize)| (offset | len) % Class::Small.align() == 0;
        let free =
            FreeList::with_held(mapped.len, &lend.held).filter(|_| lend.held.iter().all(aligned));
        let (base, on_device) = match &mapped.memory {
            MappedMemory::Host(mapping) => (mapping.as_ptr().expose_provenance(), false),
            MappedMemory::Device(import) => (import.address(), true),
        };
        let Some(free) = free.filter(|_| on_device == lend.class.is_device()) else {
            bail!(
                Protocol,
                "the receiver lent an arena of {} bytes on impossible terms",
                lend.len
            );
        };
        self.mapped[lend.slot] = Some(mapped.clone());
        let handle = Arc::new(LoanHandle {
            mapped,
            page: page.clone(),
            slot: lend.slot,
            number: lend.number,
            dropped: Mutex::default(),
            any_dropped: self.any_dropped.clone(),
        });
        self.loans[lend.slot] = Some(Loan {
            handle,
            base,
            class: lend.class,
            unit: lend.unit,
            term: lend.term,
            free,
            run: (0, 0),
            unsent: 0,
        });
        self.order.push(lend.slot);
        let mapped = &self.mapped;
        self.order
            .sort_by_key(|&slot| mapped[slot].as_ref().map(|mapped| mapped.len));
        Ok(())
    }

    #[cold]
    fn end(&mut self, slot: usize) {
        self.loans[slot] = None;
        self.order.retain(|&other| other != slot);
    }

    pub(super) fn forget(&mut self, slot: usize) {
        if slot < self.loans.len() {
            self.end(slot);
            self.mapped[slot] = None;
        }
    }
}
