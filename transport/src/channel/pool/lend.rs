//! Creating arenas and lending them.

use super::arena::{Loan, Memory};
use super::exported::Exported;
use super::reclaim::Activity;
use super::{Entry, Lane, Pool, PooledArena, Seat, Waiting};
use crate::channel::Backing;
use crate::channel::lane::SLOTS;
use crate::channel::lane::protocol::{Ask, Class, Lend, Notice, Source};
use crate::error::{Error, Result, bail};
use crate::os::{self, NameLock, Segment};
use crate::step::Step;
use std::sync::{Arc, mpsc};
use std::time::Instant;

impl Pool {
    /// Adds an arena of `len` bytes. One on a device comes later, through `waiting`.
    pub(super) fn create(
        &mut self,
        borrower: usize,
        waiting: &mut Waiting,
        len: usize,
    ) -> Result<Option<usize>> {
        let lane = &self.borrowers[borrower].lane;
        tracing::debug!(%lane, len, class = ?waiting.ask.class, "growing the pool");
        if let Class::Device(uuid) = waiting.ask.class {
            // One at a time, since the budget counts an arena only once it is there.
            if self
                .borrowers
                .iter()
                .flat_map(|b| &b.waiting)
                .any(|w| w.allocation.is_some())
            {
                return Ok(None);
            }
            let (shared, same_process) = (self.shared.clone(), lane.is_same_process);
            let (done, allocation) = mpsc::channel();
            waiting.allocation = Some(allocation);
            self.helper
                .run(move || drop(done.send(Exported::create(&shared, uuid, len, same_process))));
            return Ok(None);
        }
        let (segment, name) = self
            .create_segment(borrower, len)
            .map_err(|error| error.context("the receiver cannot add an arena"))?;
        Step::ArenaCreated.reached();
        let index = self.add(
            Memory::Host(Arc::new(segment.map_private_in_forks()?)),
            &waiting.ask,
        );
        let entry = &mut self.entries[index];
        (entry.segment, entry.is_shm, entry.reserved) = (Some(segment), name.is_some(), false);
        entry.name = name.filter(|_| !self.borrowers[borrower].needs_descriptors);
        Ok(Some(index))
    }

    fn create_segment(&self, borrower: usize, len: usize) -> Result<(Segment, Option<NameLock>)> {
        let named = || Segment::create_named(len).map(|(segment, name)| (segment, Some(name)));
        let anonymous = || Ok((Segment::create_anonymous(len)?, None));
        let borrower = &self.borrowers[borrower];
        let unreserved = self
            .entries
            .iter()
            .filter(|entry| entry.is_shm && !entry.reserved);
        let promised: usize = unreserved.map(|entry| entry.arena.len).sum();
        match self.backing {
            Backing::Shm => named(),
            Backing::Auto if !borrower.needs_descriptors && os::shm_has_room(promised + len) => {
                named().or_else(|_| anonymous())
            }
            _ => anonymous(),
        }
    }

    pub(super) fn add_device_arena(&mut self, exported: Exported, ask: &Ask) -> usize {
        self.add(Memory::Device(exported), ask)
    }

    fn add(&mut self, memory: Memory, ask: &Ask) -> usize {
        self.entries.push(Entry {
            arena: PooledArena::new(memory, &self.shared),
            class: ask.class,
            unit: ask.bytes,
            segment: None,
            name: None,
            is_shm: false,
            reserved: true,
            seats: Vec::new(),
            offered_at: None,
            activity: Activity::starting_now(0, &self.shared),
        });
        self.entries.len() - 1
    }

    /// Lends an arena that is on loan to nobody.
    pub(super) fn lend(&mut self, entry: usize, borrower: usize, ask: &Ask) -> Result<()> {
        let (entry, borrower) = (&mut self.entries[entry], &mut self.borrowers[borrower]);
        let (lane, arena) = (&borrower.lane, &entry.arena);
        let known = entry.seats.iter().find(|seat| seat.lane.id == lane.id);
        let (slot, mapped) = match known {
            Some(seat) => (seat.slot, seat.mapped),
            None => {
                let Some(slot) = lane.seat(arena, entry.class.is_device()) else {
                    bail!(
                        ResourceLimit,
                        "{lane} has mapped the limit of {SLOTS} arenas"
                    );
                };
                let lane = lane.clone();
                entry.seats.push(Seat {
                    lane,
                    slot,
                    mapped: false,
                });
                (slot, false)
            }
        };
        let source = match (&arena.memory, &entry.name, &entry.segment) {
            _ if mapped => Source::Mapped,
            (Memory::Device(exported), ..) => exported.source_for(arena.id, lane, slot)?,
            (_, Some(name), _) => Source::Name(name.name().to_owned()),
            (_, _, segment) => {
                lane.link
                    .send(&[0], &Vec::from_iter(segment.iter().map(Segment::handle)))?;
                Source::Descriptor {
                    reserved: entry.reserved,
                }
            }
        };
        borrower.loans = borrower.loans.checked_add(1).unwrap_or(1);
        entry.offered_at = Some(Instant::now());

        let mut ledger = arena.ledger();
        lane.page.loans[slot].open(borrower.loans);
        ledger.loan = Some(Loan {
            lane: lane.clone(),
            slot,
            received: 0,
        });
        Step::LoanOpened.reached();
        // Under the ledger's lock, so that the release of each held block comes after this list.
        lane.notify(&Notice::Lend(Lend {
            ask: ask.id,
            arena: arena.id,
            slot,
            number: borrower.loans,
            class: entry.class,
            len: arena.len,
            unit: entry.unit,
            has_fallback: entry.name.is_some(),
            source,
            held: ledger.held_ranges(),
        }));
        Ok(())
    }

    fn offered_to(&mut self, lane: &Lane, arena: u64) -> Option<(&mut Entry, usize)> {
        let entry = self
            .entries
            .iter_mut()
            .find(|entry| entry.arena.id == arena)?;
        let seat = entry
            .seats
            .iter()
            .position(|seat| seat.lane.id == lane.id)?;
        // A late answer says nothing of the offer that another lane has had since.
        if entry
            .arena
            .ledger()
            .loan
            .as_ref()
            .is_none_or(|loan| loan.lane.id == lane.id)
        {
            entry.offered_at = None;
        }
        Some((entry, seat))
    }

    pub(super) fn acknowledge(&mut self, lane: &Lane, arena: u64) {
        let Some((entry, seat)) = self.offered_to(lane, arena) else {
            return;
        };
        entry.seats[seat].mapped = true;
        entry.name = None;
        if !std::mem::replace(&mut entry.reserved, true)
            && let Memory::Host(mapping) = &entry.arena.memory
        {
            let arena = Arc::downgrade(&entry.arena);
            let len = mapping.len();
            // So that the consumer takes no page fault, wherever it reads.
            self.helper.run(move || {
                if let Some(Memory::Host(mapping)) =
                    arena.upgrade().as_ref().map(|arena| &arena.memory)
                {
                    mapping.prefault(0..len);
                }
            });
        }
    }

    /// The sender could not take up an arena. It asks again if there is a fallback.
    pub(super) fn reject(&mut self, borrower: usize, arena: u64, cause: &Error) {
        let lane = self.borrowers[borrower].lane.clone();
        let Some((entry, _)) = self.offered_to(&lane, arena) else {
            return;
        };
        let mut ledger = entry.arena.ledger();
        if ledger
            .loan
            .as_ref()
            .is_some_and(|loan| loan.lane.id == lane.id)
        {
            ledger.recall();
        }
        drop(ledger);
        let was_named = entry.name.take().is_some();
        self.borrowers[borrower].needs_descriptors |= was_named;
        tracing::debug!(%lane, %cause, "an arena was rejected");
        self.free_where(|entry| {
            entry.arena.id == arena && (!entry.reserved || entry.class.is_device())
        });
    }
}
