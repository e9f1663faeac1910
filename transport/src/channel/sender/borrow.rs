//! Asking for arenas, and taking them up.

use super::Sender;
use super::descriptor::Call;
use super::import::{Import, ImportMark};
use super::loans::{Mapped, Memory};
use crate::arena::{Block, SMALL_ALIGN};
use crate::channel::lane::SLOTS;
use crate::channel::lane::protocol::{Ask, Class, Lend, Notice, Request, Source};
use crate::channel::wait::Wait;
use crate::error::{Error, Result, bail, error};
use crate::os::{Handle, Segment};
use crate::step::Step;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A refusal that nobody came back for within this time may no longer be true.
const REFUSAL_LIFE: Duration = Duration::from_secs(1);

/// An ask that the receiver has not met yet.
pub(super) struct Asking {
    ask: Ask,
    refusal: Option<Error>,
    last_tried: Instant,
}

impl Asking {
    fn call(&self) -> Call {
        Call::Memory(self.ask.class, self.ask.bytes)
    }
}

impl Sender {
    /// A block of at least `bytes`, from the arenas on loan or from one more.
    #[inline]
    pub(super) fn allocate(&mut self, class: Class, bytes: usize, wait: Wait) -> Result<Block> {
        let len = bytes.next_multiple_of(class.align());
        self.origin.check()?;
        self.line.check_open()?;
        // The releases are read after each send, where they delay no batch.
        if self.asking.is_none()
            && let Some(block) = self.loans.allocate(class, len)
        {
            self.unfinished.remove(Call::Memory(class, len));
            return Ok(block);
        }
        self.allocate_slowly(class, bytes, len, wait)
    }

    #[inline(never)]
    fn allocate_slowly(
        &mut self,
        class: Class,
        bytes: usize,
        len: usize,
        wait: Wait,
    ) -> Result<Block> {
        let call = Call::Memory(class, len);
        // Forgets an ask that was given up. An event loop sleeps until its answer comes, however long.
        if let Some(asking) = &self.asking
            && asking.call() != call
            && asking.last_tried.elapsed() > REFUSAL_LIFE
            && !self.unfinished.has(asking.call())
        {
            self.asking = None;
        }
        let block = self.wait_for(call, wait, |sender| {
            sender.line.check_open()?;
            match sender.loans.allocate(class, len) {
                Some(block) => {
                    let is_spent = |asking: &mut Asking| {
                        let is_anothers =
                            asking.call() != call && sender.unfinished.has(asking.call());
                        asking.ask.class == class && !is_anothers
                    };
                    if sender.asking.take_if(is_spent).is_some() {
                        sender.line.request(&Request::Cancel);
                    }
                    Ok(Some(block))
                }
                None => sender.ask(class, len, wait).map(|()| None),
            }
        })?;
        block.ok_or_else(|| error!(Timeout, "no room for {bytes} bytes came free in time"))
    }

    #[cold]
    fn ask(&mut self, class: Class, bytes: usize, wait: Wait) -> Result<()> {
        let holding = self.loans.unsent(class.is_device());
        let same = |asking: &&mut Asking| {
            asking.call() == Call::Memory(class, bytes) && asking.ask.holding == holding
        };
        // Such a caller may never be here when a refusal comes.
        let is_brief = wait.remaining().is_some_and(|left| left < REFUSAL_LIFE);
        let mut was_refused = false;
        if let Some(asking) = self.asking.as_mut().filter(same) {
            // One that has been checked again stands, or a slow caller would never hear of it.
            let is_checked = asking.ask.has_waited && is_brief;
            let is_fresh = is_checked || asking.last_tried.elapsed() <= REFUSAL_LIFE;
            asking.last_tried = Instant::now();
            match asking.refusal.take() {
                None => return Ok(()),
                Some(refusal) if is_fresh => {
                    self.asking = None;
                    return Err(refusal);
                }
                Some(_) => was_refused = true,
            }
        }
        self.acknowledge();
        self.asks += 1;
        let ask = Ask {
            id: self.asks,
            class,
            bytes,
            holding,
            has_waited: was_refused && is_brief,
        };
        self.line.request(&Request::Ask(ask));
        Step::Asked.reached();
        self.asking = Some(Asking {
            ask,
            refusal: None,
            last_tried: Instant::now(),
        });
        Ok(())
    }

    #[cold]
    pub(super) fn heed(&mut self, notice: Notice) -> Result<()> {
        match notice {
            Notice::Forget { slot } => self.loans.forget(slot),
            Notice::Refuse { ask, cause } => self.answer(ask, Some(cause.into())),
            Notice::Lend(lend) if lend.slot >= SLOTS || lend.len % SMALL_ALIGN != 0 => {
                bail!(
                    Protocol,
                    "the receiver lent {} bytes in slot {}",
                    lend.len,
                    lend.slot
                )
            }
            Notice::Lend(lend) => {
                let cause = self.take_up(&lend).err();
                if let Some(cause) = &cause {
                    tracing::debug!(%cause, lend.len, "rejecting an arena");
                    let (arena, cause) = (lend.arena, cause.into());
                    self.line.request(&Request::Reject { arena, cause });
                }
                self.answer(lend.ask, cause.filter(|_| !lend.has_fallback));
            }
        }
        Ok(())
    }

    fn answer(&mut self, ask: u64, refusal: Option<Error>) {
        if let Some(asking) = self.asking.as_mut().filter(|asking| asking.ask.id == ask) {
            asking.refusal = refusal;
            self.asking.take_if(|asking| asking.refusal.is_none());
        }
    }

    fn take_up(&mut self, lend: &Lend) -> Result<()> {
        let handle =
            matches!(lend.source, Source::Descriptor { .. }).then(|| self.line.take_handle());
        let known = self.loans.prepare_slot(lend);
        let page = self.line.page.clone();
        // Marked before the claim: once the claim can succeed, the receiver must see the mark.
        let mark =
            (lend.class.is_device() && known.is_none()).then(|| ImportMark::set(&page, lend));
        // This claim keeps the arena from being recalled before the block that we asked for is in it.
        if !page.loans[lend.slot].claim(lend.number, SMALL_ALIGN) {
            return Ok(());
        }
        Step::LoanClaimed.reached();
        let mapped = known.map_or_else(|| self.open(lend, handle, mark).map(Arc::new), Ok);
        let begun = mapped.and_then(|mapped| self.loans.begin(lend, mapped, &page));
        Step::ArenaMapped.reached();
        match begun {
            Ok(()) => self.unacknowledged.push((lend.slot, lend.arena)),
            Err(_) => page.loans[lend.slot].unclaim(SMALL_ALIGN),
        }
        begun
    }

    fn open(
        &mut self,
        lend: &Lend,
        handle: Option<Result<Handle>>,
        mark: Option<ImportMark>,
    ) -> Result<Mapped> {
        let on_host = |segment: Segment, reserved: bool| -> Result<Memory> {
            Step::ArenaOpened.reached();
            let mapping = segment.map()?;
            if !reserved {
                segment.reserve()?;
            }
            mapping.prefault(0..mapping.len());
            Ok(Memory::Host(mapping))
        };
        let memory = match (&lend.source, handle, mark) {
            (Source::Name(name), _, None) => on_host(Segment::take_named(name, lend.len)?, false)?,
            (Source::Descriptor { reserved }, Some(handle), None) => {
                on_host(Segment::from_handle(handle?, lend.len)?, *reserved)?
            }
            (_, _, Some(mark)) => {
                Memory::Device(Import::open(self.devices.find(lend.class)?, lend, mark)?)
            }
            _ => bail!(
                Protocol,
                "the receiver lent an arena that this sender has not got"
            ),
        };
        Ok(Mapped {
            arena: lend.arena,
            len: lend.len,
            memory,
        })
    }

    /// Confirms the arenas just taken up, which lets the receiver recall them when they are empty.
    #[cold]
    pub(super) fn acknowledge(&mut self) {
        for (slot, arena) in std::mem::take(&mut self.unacknowledged) {
            self.line.request(&Request::Acknowledge { arena });
            Step::Acknowledged.reached();
            self.line.page.loans[slot].unclaim(SMALL_ALIGN);
        }
    }
}
