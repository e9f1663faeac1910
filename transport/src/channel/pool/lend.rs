//! Answering asks: creating arenas, lending them, and refusing.

use super::arena::PoolMemory;
use super::entry::{ArenaEntry, AskState, LaneState, LastChange, Pages, Slot};
use super::exported::Exported;
use super::policy::Refusal;
use super::{Lane, Pool, PooledArena};
use crate::arena::BlockOwner;
use crate::channel::Backing;
use crate::channel::lane::SLOTS;
use crate::channel::lane::protocol::{Ask, Class, Lend, Notice, Source, Term};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::os::{self, Segment};
use crate::step::Step;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::time::Instant;

/// What the machine or the cgroup can supply, less a margin for others, and which of the two it is.
pub(super) fn free_memory() -> Option<(usize, &'static str)> {
    os::available_memory().map(|(bytes, source)| (bytes.saturating_sub(16 << 20), source))
}

impl Pool {
    /// Meets a lane's ask with a new arena. One on a device comes later, from the helper.
    pub(super) fn create(&mut self, lane: usize, len: usize, term: Term) {
        let entry = &mut self.lanes[lane];
        tracing::debug!(lane = %entry.lane, len, "growing the pool");
        let (shared, same_process) = (self.shared.clone(), entry.lane.is_same_process);
        let Some(pending) = entry.pending() else {
            return;
        };
        let ask = pending.ask;
        if let Class::Device(uuid) = ask.class {
            let (done, arena) = mpsc::channel();
            pending.state = AskState::Allocating { arena, term };
            let create = move || Exported::create(&shared.resources, uuid, len, same_process);
            return self.helper.run(move || drop(done.send(create())));
        }
        let by_name = !entry.needs_descriptors;
        match self.create_on_host(len, by_name, &ask) {
            Ok(arena) => self.lend(arena, lane, term),
            Err(error) => self.fail(lane, &error.context("the receiver cannot add an arena")),
        }
    }

    fn create_on_host(&mut self, len: usize, by_name: bool, ask: &Ask) -> Result<usize> {
        let named = || Segment::create_named(len).map(|(segment, name)| (segment, Some(name)));
        let anonymous = || Segment::create_anonymous(len).map(|segment| (segment, None));
        // A memfd, which has no name, will take nothing from `/dev/shm`.
        let unreserved =
            (self.arenas.iter()).filter(|it| matches!(it.pages, Pages::Unreserved(Some(_))));
        let promised: usize = unreserved.map(|it| it.arena.len).sum();
        let (segment, name) = match self.options.backing {
            Backing::Shm => named(),
            Backing::Auto if by_name && os::shm_has_room(promised + len) => {
                named().or_else(|_| anonymous())
            }
            _ => anonymous(),
        }?;
        Step::ArenaCreated.reached();
        let memory = PoolMemory::Host(Arc::new(segment.map_private_in_forks()?));
        let pages = Pages::Unreserved(name.filter(|_| by_name));
        Ok(self.add(
            PooledArena::new(memory, Some(segment), &self.shared),
            pages,
            ask,
        ))
    }

    /// Lends the device arenas that the helper has allocated.
    pub(super) fn collect_device_arenas(&mut self) {
        for lane in 0..self.lanes.len() {
            let Some(pending) = self.lanes[lane].pending() else {
                continue;
            };
            let AskState::Allocating { arena, term } = &pending.state else {
                continue;
            };
            let (ask, term) = (pending.ask, *term);
            match arena.try_recv() {
                Ok(Ok(exported)) => {
                    let arena = PooledArena::new(PoolMemory::Device(exported), None, &self.shared);
                    let arena = self.add(arena, Pages::Reserved, &ask);
                    self.lend(arena, lane, term);
                }
                Ok(Err(error)) if error.kind() == ErrorKind::OutOfMemory => {
                    pending.device_full = Some((Instant::now(), error));
                    pending.state = AskState::New;
                }
                Ok(Err(error)) => self.fail(lane, &error),
                Err(TryRecvError::Empty) => {}
                Err(_) => self.fail(lane, &error!(Device, "the thread that allocates has ended")),
            }
        }
    }

    fn add(&mut self, arena: Arc<PooledArena>, pages: Pages, ask: &Ask) -> usize {
        self.arenas.push(ArenaEntry {
            arena,
            class: ask.class,
            unit: ask.bytes,
            pages,
            slots: Vec::new(),
            uses: LastChange::new(0),
            used_at_batch: 0,
        });
        self.arenas.len() - 1
    }

    /// Meets a lane's ask with an arena that is on loan to nobody.
    pub(super) fn lend(&mut self, arena: usize, lane: usize, term: Term) {
        let (entry, borrower) = (&mut self.arenas[arena], &mut self.lanes[lane]);
        let Some(ask) = borrower.pending().map(|pending| pending.ask.id) else {
            return;
        };
        let (slot, source) = match entry.share_with(&borrower.lane) {
            Ok(shared) => shared,
            Err(error) => return self.fail(lane, &error),
        };
        borrower.loans = borrower.loans.checked_add(1).unwrap_or(1);
        let mut ledger = entry.arena.ledger();
        ledger.lend(&borrower.lane, slot, borrower.loans, term);
        Step::LoanOpened.reached();
        // Under the ledger's lock, so that the release of each held block comes after this list.
        borrower.lane.notify(&Notice::Lend(Lend {
            ask,
            arena: entry.arena.id,
            slot,
            number: borrower.loans,
            term,
            class: entry.class,
            len: entry.arena.len,
            unit: entry.unit,
            source,
            held: ledger.held_ranges(),
        }));
        drop(ledger);
        self.set_state(lane, LaneState::Open);
    }

    pub(super) fn acknowledge(&mut self, lane: &Lane, arena: u64) {
        let Some(entry) = self.arenas.iter_mut().find(|it| it.arena.id == arena) else {
            return;
        };
        let Some(slot) = entry.slots.iter_mut().find(|slot| slot.lane.id == lane.id) else {
            return;
        };
        slot.is_mapped = true;
        if let Some(loan) = entry.arena.ledger().loan_to(lane) {
            loan.offered_at = None;
        }
        if let Pages::Unreserved(_) = std::mem::replace(&mut entry.pages, Pages::Reserved) {
            let arena = Arc::downgrade(&entry.arena);
            // So that the consumer takes no page fault, wherever it reads.
            self.helper
                .run(move || arena.upgrade().iter().for_each(|it| it.prefault()));
        }
    }

    /// The sender could not take up an arena. If that was offered by name, it asks again.
    pub(super) fn reject(&mut self, lane: usize, arena: u64, cause: &Error) {
        let Some(index) = self.arenas.iter().position(|it| it.arena.id == arena) else {
            return;
        };
        let (entry, borrower) = (&self.arenas[index], &mut self.lanes[lane]);
        tracing::debug!(lane = %borrower.lane, %cause, "an arena was rejected");
        borrower.needs_descriptors |= matches!(entry.pages, Pages::Unreserved(Some(_)));
        let mut ledger = entry.arena.ledger();
        let is_back = ledger.loan_to(&borrower.lane).is_some() && ledger.recall();
        // The sender makes its device tensors in its own memory from now on.
        if is_back && entry.class.is_device() && ledger.held.is_empty() {
            drop(ledger);
            self.retire(index, false);
        }
    }

    /// Ends an ask that the system has made impossible.
    fn fail(&mut self, lane: usize, cause: &Error) {
        self.send_refusal(lane, cause);
        self.set_state(lane, LaneState::Open);
    }

    fn send_refusal(&mut self, lane: usize, cause: &Error) {
        let entry = &mut self.lanes[lane];
        tracing::debug!(lane = %entry.lane, %cause, "refusing an ask");
        if let Some(ask) = entry.pending().map(|pending| pending.ask.id) {
            entry.lane.notify(&Notice::Refuse {
                ask,
                cause: cause.into(),
            });
        }
    }

    /// Refuses an ask for lack of memory, with the bytes wanted, held and available.
    pub(super) fn refuse(&mut self, lane: usize, why: Refusal) {
        let Some(pending) = self.lanes[lane].pending() else {
            return;
        };
        let (ask, waited) = (pending.ask, self.options.delivery.stall_timeout);
        let why = match (why, &pending.device_full) {
            (Refusal::TooLarge, None) => {
                "the batch would not fit even if nothing were held; send smaller batches, or allow more memory".into()
            }
            (Refusal::TooLarge, Some((_, error))) => error.to_string(),
            (Refusal::Stalled, Some((_, error))) => {
                format!("none came free in {waited:?}; {error}")
            }
            (Refusal::Stalled, None) => format!(
                "none came free in {waited:?}; drop the batches that are no longer needed, or copy what you keep"
            ),
        };
        pending.state = AskState::Refused;
        let account = self.shared.resources.account(ask.class.is_device());
        let (budget, held) = (&account.budget, account.held_by_consumer());
        let by_limit = (budget.limit != usize::MAX).then(|| {
            let available = budget
                .limit
                .saturating_sub(held.saturating_add(ask.holding));
            (
                available,
                format!("a {} of {} bytes", budget.name, budget.limit),
            )
        });
        let by_system = free_memory().filter(|_| !ask.class.is_device());
        let bounds = by_limit
            .into_iter()
            .chain(by_system.map(|(bytes, it)| (bytes, it.into())));
        let (available, source) = bounds.min().unwrap_or_else(|| (0, "the device".into()));
        let Ask { bytes, holding, .. } = ask;
        let besides = match holding {
            0 => String::new(),
            _ => format!(" (the batch has {holding} already)"),
        };
        let cause = error!(
            OutOfMemory,
            "{bytes} bytes are wanted{besides}, the consumer holds {held}, \
             and {source} leaves {available} available: {why}"
        );
        self.send_refusal(lane, &cause);
    }
}

impl ArenaEntry {
    /// Gives the arena a slot on `lane`, and says how the sender gets at its memory.
    fn share_with(&mut self, lane: &Arc<Lane>) -> Result<(usize, Source)> {
        let slot = match self.slots.iter().find(|slot| slot.lane.id == lane.id) {
            Some(slot) if slot.is_mapped => return Ok((slot.number, Source::Mapped)),
            Some(slot) => slot.number,
            None => {
                let Some(number) = lane.assign_slot(&self.arena) else {
                    bail!(
                        ResourceLimit,
                        "{lane} has mapped the limit of {SLOTS} arenas"
                    );
                };
                self.slots.push(Slot {
                    lane: lane.clone(),
                    number,
                    is_mapped: false,
                });
                number
            }
        };
        let source = match (&self.arena.memory, &self.pages) {
            (PoolMemory::Device(exported), _) => exported.source_for(self.arena.id, lane, slot)?,
            (_, Pages::Unreserved(Some(name))) => Source::Name(name.name().to_owned()),
            (_, pages) => {
                let segment = self.arena.segment();
                let handles = Vec::from_iter(segment.iter().map(|it| it.handle()));
                lane.link.send(&[0], &handles)?;
                Source::Descriptor {
                    reserved: matches!(pages, Pages::Reserved),
                }
            }
        };
        Ok((slot, source))
    }
}
