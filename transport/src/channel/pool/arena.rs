//! An arena of the pool: its memory, who has it on loan, and which blocks the consumer holds.

use super::exported::Exported;
use super::{Lane, Seats, Shared};
use crate::arena::{Accelerator, Block, BlockOwner, FreeList, Gate, SMALL_ALIGN, Span, prefetch};
use crate::channel::lane::protocol::{Release, tag};
use crate::channel::lane::reason;
use crate::device::HostRegion;
use crate::error::{Result, bail, error};
use crate::lock;
use crate::os::{Mapping, page_size};
use crate::step::Step;
use slab::Slab;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub(super) enum Memory {
    Host(Arc<Mapping>),
    Device(Exported),
}

pub struct PooledArena {
    /// Unique in this process.
    pub(super) id: u64,
    /// The bytes that blocks may use.
    pub(super) len: usize,
    base: usize,
    pub(super) memory: Memory,
    pinned: OnceLock<Result<Arc<Accelerator>>>,
    ledger: Mutex<Ledger>,
    shared: Arc<Shared>,
}

pub(super) struct Ledger {
    pub loan: Option<Loan>,
    /// The offset and length of each block that has been received and not released.
    pub held: Slab<(usize, usize)>,
    pub held_bytes: usize,
    /// Blocks received, ever.
    pub uses: u64,
    /// What the budget has down for this arena.
    charged: usize,
    pages: Pages,
}

pub(super) struct Loan {
    pub lane: Arc<Lane>,
    pub slot: usize,
    /// The bytes received under this loan.
    pub received: u64,
}

/// When a host arena's pages go back to the system.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pages {
    AtTheEnd,
    /// It will not be lent again, so each block's go with its release.
    AtEachRelease,
    /// A sender may still be writing, so they go only with the last mapping.
    Never,
}

impl Ledger {
    /// The bytes that the sender is writing or has in flight.
    pub(super) fn outstanding(&self) -> u64 {
        let loan = self.loan.as_ref();
        loan.map_or(0, |loan| {
            loan.lane.page.loans[loan.slot].outstanding(loan.received)
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.outstanding() == 0
    }

    /// Ends the loan, if there is one, unless the sender has something outstanding.
    pub(super) fn recall(&mut self) -> bool {
        self.loan
            .take_if(|loan| loan.lane.page.loans[loan.slot].recall(loan.received));
        self.loan.is_none()
    }

    pub(super) fn held_ranges(&self) -> Vec<(usize, usize)> {
        self.held.iter().map(|(_, &range)| range).collect()
    }
}

impl PooledArena {
    pub(super) fn new(memory: Memory, shared: &Arc<Shared>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (base, len, charged) = match &memory {
            Memory::Host(mapping) => (
                mapping.as_ptr().expose_provenance(),
                mapping.len(),
                mapping.len(),
            ),
            Memory::Device(exported) => (exported.address(), exported.usable_len(), exported.len()),
        };
        shared
            .account(matches!(memory, Memory::Device(_)))
            .budget
            .add_arena(charged);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            len,
            base,
            memory,
            pinned: OnceLock::new(),
            ledger: Mutex::new(Ledger {
                loan: None,
                held: Slab::new(),
                held_bytes: 0,
                uses: 0,
                charged,
                pages: Pages::AtTheEnd,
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
        seats: &mut Seats,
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
        let arena = lane.arena_in(slot, seats).ok_or_else(not_lent)?;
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
        let mut ledger = arena.ledger();
        let loan = ledger.loan.as_mut().filter(|loan| loan.lane.id == lane.id);
        let loan = loan.ok_or_else(not_lent)?;
        loan.received = loan.received.wrapping_add(len);
        let (offset, len) = (offset as usize, len as usize);
        let key = ledger.held.insert((offset, len)) as u64;
        ledger.held_bytes += len;
        ledger.uses += 1;
        drop(ledger);
        arena
            .shared
            .account(arena.is_on_device())
            .held
            .fetch_add(len, Relaxed);
        let base = arena.base;
        // SAFETY: the range lies in the arena, and its sender writes it no more until its release.
        Ok(unsafe { Block::new(arena, base, Span { offset, len, key }) })
    }

    /// Takes the arena out of use for good, and frees the pages of all but the held blocks.
    /// `may_be_written` says that its last sender is not known to have stopped.
    pub(super) fn retire(&self, may_be_written: bool) {
        let mut ledger = self.ledger();
        ledger.loan = None;
        let free = FreeList::with_held(self.len, &ledger.held_ranges());
        match free {
            // Pinned pages stay whatever we do, and a device would go on reading the old ones.
            Some(_) if !may_be_written && self.accelerator().is_some() => {}
            Some(free) if !may_be_written => {
                ledger.pages = Pages::AtEachRelease;
                for (offset, len) in free.ranges() {
                    self.discard(&mut ledger, offset, len);
                }
            }
            _ => ledger.pages = Pages::Never,
        }
    }

    fn discard(&self, ledger: &mut Ledger, offset: usize, len: usize) {
        if let Memory::Host(mapping) = &self.memory {
            // SAFETY: the arena is on loan to nobody, and no held block lies in this range.
            unsafe { mapping.discard(offset..offset + len) };
            let page = page_size();
            let freed = ((offset + len) / page).saturating_sub(offset.div_ceil(page)) * page;
            ledger.charged -= freed;
            self.shared.host.budget.shrink(freed);
        }
    }

    fn region(&self) -> HostRegion {
        HostRegion::new(std::ptr::with_exposed_provenance_mut(self.base), self.len)
    }

    fn unpin(&self, with: &Accelerator, mapping: &Arc<Mapping>) {
        self.shared.pinned_bytes.fetch_sub(self.len, Relaxed);
        with.unregister(self.region(), mapping.clone());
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
            .account(self.is_on_device())
            .held
            .fetch_sub(span.len, Relaxed);
        Step::Releasing.reached();
        // Under pressure the pool decides who gets an empty arena, or its last user would keep it.
        if ledger.held.is_empty() && shared.under_pressure.load(Relaxed) {
            ledger.recall();
        }
        if let Some(loan) = &ledger.loan {
            let release = Release {
                tag: [tag::RELEASE; 4],
                slot: loan.slot as u32,
                offset: span.offset as u64,
                len: span.len as u64,
            };
            // Under the ledger's lock, so that it reaches the sender before any later loan.
            loan.lane.post(bytemuck::bytes_of(&release), reason::MEMORY);
        } else if ledger.pages == Pages::AtEachRelease && self.accelerator().is_none() {
            self.discard(&mut ledger, span.offset, span.len);
        }
        drop(ledger);
        shared.nudge();
    }

    #[inline]
    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        match &self.memory {
            Memory::Host(_) => self.pinned.get()?.as_ref().ok(),
            Memory::Device(exported) => Some(&exported.accelerator),
        }
    }

    #[inline]
    fn is_on_device(&self) -> bool {
        matches!(self.memory, Memory::Device(_))
    }

    fn gate(&self) -> Option<&Arc<Gate>> {
        Some(&self.shared.gate)
    }

    fn pin(&self, with: &Arc<Accelerator>) -> Result<()> {
        let register = || {
            with.register(self.region())?;
            if let Memory::Host(mapping) = &self.memory {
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
        let accelerator = self.accelerator();
        let ledger = self.ledger();
        match &self.memory {
            Memory::Host(mapping) => {
                if let Some(accelerator) = accelerator {
                    self.unpin(accelerator, mapping);
                }
                // What is still down as held is being read by a forked child.
                let unused = FreeList::with_held(self.len, &ledger.held_ranges());
                for (offset, len) in unused.iter().flat_map(FreeList::ranges) {
                    if ledger.pages != Pages::Never {
                        // SAFETY: the arena has no writer, and no view of this range is left.
                        unsafe { mapping.discard(offset..offset + len) };
                    }
                }
            }
            Memory::Device(exported) => exported.bury_if_imported(),
        }
        self.shared
            .account(self.is_on_device())
            .budget
            .remove_arena(ledger.charged);
        self.shared.nudge();
    }
}
