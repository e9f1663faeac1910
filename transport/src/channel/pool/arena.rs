//! An arena of the pool: its memory, and how its blocks are taken over and released.

use super::exported::Exported;
use super::ledger::{Ledger, State};
use super::{Lane, Shared, SlotCache};
use crate::arena::{
    Accelerator, Block, BlockOwner, FreeList, ReleaseQueue, SMALL_ALIGN, Span, prefetch,
    prefetch_for_write,
};
use crate::channel::lane::protocol::{Release, tag};
use crate::channel::lane::reason;
use crate::device::HostRegion;
use crate::error::{Result, bail, error};
use crate::lock;
use crate::os::{Mapping, Segment};
use crate::step::Step;
use slab::Slab;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub(super) enum PoolMemory {
    Host(Arc<Mapping>),
    Device(Exported),
}

pub struct PooledArena {
    /// Unique in this process.
    pub(super) id: u64,
    /// The bytes that blocks may use.
    pub(super) len: usize,
    base: usize,
    pub(super) memory: PoolMemory,
    pinned: OnceLock<Result<Arc<Accelerator>>>,
    ledger: Mutex<Ledger>,
    shared: Arc<Shared>,
}

impl PooledArena {
    pub(super) fn new(
        memory: PoolMemory,
        segment: Option<Segment>,
        shared: &Arc<Shared>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (base, len, charged) = match &memory {
            PoolMemory::Host(mapping) => (
                mapping.as_ptr().expose_provenance(),
                mapping.len(),
                mapping.len(),
            ),
            PoolMemory::Device(exported) => {
                (exported.address(), exported.usable_len(), exported.len())
            }
        };
        shared
            .resources
            .account(matches!(memory, PoolMemory::Device(_)))
            .budget
            .add_arena(charged);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            len,
            base,
            memory,
            pinned: OnceLock::new(),
            ledger: Mutex::new(Ledger {
                state: State::Unlent,
                held: Slab::new(),
                held_bytes: 0,
                uses: 0,
                charged,
                segment: segment.map(Arc::new),
            }),
            shared: shared.clone(),
        })
    }

    #[inline]
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// Takes over a block that a manifest of `lane` names.
    #[inline]
    pub fn accept(
        lane: &Lane,
        slots: &mut SlotCache,
        slot: u32,
        offset: u64,
        len: u64,
    ) -> Result<Block> {
        let not_lent = || {
            error!(
                Protocol,
                "a manifest names slot {slot}, which has no arena on loan"
            )
        };
        let arena = lane.arena_in(slot, slots).ok_or_else(not_lent)?;
        let inside = offset
            .checked_add(len)
            .is_some_and(|end| end <= arena.len as u64);
        if !inside || len == 0 || !(offset | len).is_multiple_of(SMALL_ALIGN as u64) {
            bail!(
                Protocol,
                "a manifest names {len} bytes at offset {offset}, which is no block of an arena of {} bytes",
                arena.len
            );
        }
        if !arena.is_on_device() {
            // The consumer's first read would otherwise wait for the sender's core.
            prefetch(arena.base + offset as usize);
        }
        // So would the release.
        prefetch_for_write(std::ptr::from_ref(lane.page.return_ring().tail).addr());
        let mut ledger = arena.ledger();
        let loan = ledger.loan_to(lane).ok_or_else(not_lent)?;
        loan.received = loan.received.wrapping_add(len);
        let (offset, len) = (offset as usize, len as usize);
        let key = ledger.held.insert((offset, len)) as u64;
        ledger.held_bytes += len;
        ledger.uses += 1;
        drop(ledger);
        arena
            .shared
            .resources
            .account(arena.is_on_device())
            .held
            .fetch_add(len, Relaxed);
        let base = arena.base;
        // SAFETY: the range lies in the arena, and its sender writes it no more until its release.
        Ok(unsafe { Block::new(arena, base, Span { offset, len, key }) })
    }

    /// Fills this process's page tables for a host arena whose pages exist.
    pub(super) fn prefault(&self) {
        if let PoolMemory::Host(mapping) = &self.memory {
            mapping.prefault(0..self.len);
        }
    }

    /// Frees the pages of all but the held blocks, in an arena that has left the pool.
    /// `may_be_written` says that its last sender is not known to have stopped.
    pub(super) fn retire(&self, may_be_written: bool) {
        let mut ledger = self.ledger();
        let free = FreeList::with_held(self.len, &ledger.held_ranges()).filter(|_| !may_be_written);
        ledger.state = if free.is_some() {
            State::Retired
        } else {
            State::Abandoned
        };
        for (offset, len) in free.iter().flat_map(FreeList::ranges) {
            self.discard(&mut ledger, offset, len);
        }
        self.shared
            .changes
            .fetch_add(ledger.is_leaving().into(), SeqCst);
    }

    fn discard(&self, ledger: &mut Ledger, offset: usize, len: usize) {
        // Pinned pages stay whatever we do, and a device would go on reading the old ones.
        if let (PoolMemory::Host(mapping), State::Retired, None) =
            (&self.memory, &ledger.state, self.accelerator())
        {
            // SAFETY: the arena has no writer, and no held block lies in this range.
            let freed = unsafe { mapping.discard(offset..offset + len) };
            ledger.charged -= freed;
            self.shared.resources.host.budget.shrink(freed);
        }
    }

    fn region(&self) -> HostRegion {
        HostRegion::new(std::ptr::with_exposed_provenance_mut(self.base), self.len)
    }
}

impl BlockOwner for PooledArena {
    #[inline]
    fn release(&self, span: Span) {
        let shared = &self.shared;
        let mut ledger = self.ledger();
        ledger.held.try_remove(span.key as usize);
        ledger.held_bytes -= span.len;
        shared
            .resources
            .account(self.is_on_device())
            .held
            .fetch_sub(span.len, Relaxed);
        Step::Releasing.reached();
        // Under pressure the pool decides who gets an empty arena, or its last user would keep it.
        if ledger.held.is_empty() && shared.under_pressure.load(Relaxed) {
            ledger.recall();
        }
        if let State::Lent(loan) = &ledger.state {
            let release = Release {
                tag: [tag::RELEASE; 4],
                slot: loan.slot as u32,
                offset: span.offset as u64,
                len: span.len as u64,
            };
            // Under the ledger's lock, so that it reaches the sender before any later loan.
            loan.lane.post(bytemuck::bytes_of(&release), reason::MEMORY);
        } else {
            self.discard(&mut ledger, span.offset, span.len);
            shared.changes.fetch_add(ledger.is_leaving().into(), SeqCst);
        }
        drop(ledger);
        shared.nudge();
    }

    #[inline]
    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        match &self.memory {
            PoolMemory::Host(_) => self.pinned.get()?.as_ref().ok(),
            PoolMemory::Device(exported) => Some(&exported.accelerator),
        }
    }

    #[inline]
    fn is_on_device(&self) -> bool {
        matches!(self.memory, PoolMemory::Device(_))
    }

    fn segment(&self) -> Option<Arc<Segment>> {
        self.ledger().segment.clone()
    }

    fn release_queue(&self) -> Option<&Arc<ReleaseQueue>> {
        Some(&self.shared.resources.release_queue)
    }

    fn pin(&self, with: &Arc<Accelerator>) -> Result<()> {
        let register = || {
            with.register(self.region())?;
            if let PoolMemory::Host(mapping) = &self.memory {
                mapping.keep_in_forks();
            }
            self.shared.pinned_bytes.fetch_add(self.len, Relaxed);
            Ok(with.clone())
        };
        self.pinned
            .get_or_init(register)
            .as_ref()
            .map(drop)
            .map_err(Clone::clone)
    }
}

impl Drop for PooledArena {
    /// In the order unregister, free the pages, unmap. Every block has had its fence.
    fn drop(&mut self) {
        let ledger = self.ledger();
        if let PoolMemory::Host(mapping) = &self.memory {
            if let Some(accelerator) = self.accelerator() {
                self.shared.pinned_bytes.fetch_sub(self.len, Relaxed);
                accelerator.unregister(self.region(), mapping.clone());
            }
            // A block that is still held now is being read by another process.
            let unused = FreeList::with_held(self.len, &ledger.held_ranges())
                .filter(|_| !matches!(ledger.state, State::Abandoned));
            for (offset, len) in unused.iter().flat_map(FreeList::ranges) {
                // SAFETY: the arena has no writer, and no view of this range is left.
                unsafe { mapping.discard(offset..offset + len) };
            }
        }
        self.shared
            .resources
            .account(self.is_on_device())
            .budget
            .remove_arena(ledger.charged);
        self.shared
            .changes
            .fetch_sub(ledger.is_leaving().into(), SeqCst);
        self.shared.nudge();
    }
}
