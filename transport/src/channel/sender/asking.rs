//! Asking for arenas, and taking them up.

use super::Sender;
use super::descriptor::Operation;
use super::import::{Import, ImportMark};
use super::loans::{Mapped, MappedMemory};
use crate::arena::{Block, SMALL_ALIGN};
use crate::channel::lane::SLOTS;
use crate::channel::lane::protocol::{Ask, Class, Lend, Notice, Request, Source};
use crate::error::{Error, Result, bail, error};
use crate::os::{Handle, Segment};
use crate::step::Step;
use crate::wait::Wait;
use std::sync::Arc;

/// What the receiver has said so far to an ask that it has not met.
pub(super) enum Answer {
    Nothing,
    Queued,
    Refused(Error),
}

impl Sender {
    /// A host block from the arenas on loan, if no earlier call has left anything to see to. The
    /// releases are read after each send, where they delay no batch.
    #[inline]
    pub(super) fn allocate_at_once(&mut self, bytes: usize) -> Option<Block> {
        let is_plain = self.asking.is_none() && !self.descriptor.has_pending();
        if !(is_plain && self.origin.is_here() && self.connection.is_open()) {
            return None;
        }
        let class = Class::for_host(bytes);
        (self.loans).allocate(class, class.round_up(bytes), self.connection.posted)
    }

    /// A block of at least `bytes`, from the arenas on loan or from one more.
    pub(super) fn allocate(&mut self, class: Class, bytes: usize, wait: Wait) -> Result<Block> {
        let len = class.round_up(bytes);
        let block = self.wait_for(Operation::Memory(class, len), wait, |sender| {
            sender.connection.check_open()?;
            let posted = sender.connection.posted;
            let Some(block) = sender.loans.allocate(class, len, posted) else {
                return sender.ask(class, len).map(|()| None);
            };
            // An ask for a larger block of this batch stands, since its caller may come back.
            if let Some((ask, _)) = &sender.asking
                && (ask.batch != posted || (ask.class == class && ask.bytes <= len))
            {
                sender.withdraw_ask();
            }
            Ok(Some(block))
        })?;
        block.ok_or_else(|| match self.asking {
            Some((_, Answer::Nothing)) | None => error!(
                Timeout,
                "the receiver did not answer in time when asked for {bytes} bytes; it may be stopped"
            ),
            _ => error!(Timeout, "no room for {bytes} bytes came free in time"),
        })
    }

    /// Asks for a block, unless that very ask is under way. Fails if it has been refused.
    #[cold]
    fn ask(&mut self, class: Class, bytes: usize) -> Result<()> {
        let (holding, batch) = (self.loans.unsent(class.is_device()), self.connection.posted);
        let mut ask = Ask {
            id: self.asks,
            class,
            bytes,
            holding,
            batch,
        };
        match &self.asking {
            Some((last, Answer::Refused(cause))) if *last == ask => {
                let cause = cause.clone();
                self.withdraw_ask();
                return Err(cause);
            }
            Some((last, _)) if *last == ask => return Ok(()),
            _ => {}
        }
        self.acknowledge();
        self.asks += 1;
        ask.id = self.asks;
        self.connection.request(&Request::Ask(ask));
        Step::Asked.reached();
        self.asking = Some((ask, Answer::Nothing));
        Ok(())
    }

    pub(super) fn withdraw_ask(&mut self) {
        if self.asking.take().is_some() {
            self.connection.request(&Request::Cancel);
        }
    }

    #[cold]
    pub(super) fn handle_notice(&mut self, notice: Notice) -> Result<()> {
        match notice {
            Notice::Forget { slot } => self.loans.forget(slot),
            Notice::Queued { ask } => self.answer(ask, Some(Answer::Queued)),
            Notice::Refuse { ask, cause } => self.answer(ask, Some(Answer::Refused(cause.into()))),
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
                    self.connection.request(&Request::Reject { arena, cause });
                }
                let is_final = !matches!(lend.source, Source::Name(_));
                self.answer(lend.ask, cause.filter(|_| is_final).map(Answer::Refused));
            }
        }
        Ok(())
    }

    /// No answer means that the ask is over.
    fn answer(&mut self, id: u64, answer: Option<Answer>) {
        if let Some((ask, _)) = self.asking.take_if(|(ask, _)| ask.id == id) {
            self.descriptor.has_memory_news |= !matches!(answer, Some(Answer::Queued));
            self.asking = answer.map(|answer| (ask, answer));
        }
    }

    fn take_up(&mut self, lend: &Lend) -> Result<()> {
        let handle =
            matches!(lend.source, Source::Descriptor { .. }).then(|| self.connection.take_handle());
        let known = self.loans.prepare_slot(lend);
        let page = self.connection.page.clone();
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
        let on_host = |segment: Segment, reserved: bool| -> Result<MappedMemory> {
            Step::ArenaOpened.reached();
            let mapping = segment.map()?;
            if !reserved {
                segment.reserve()?;
            }
            mapping.prefault(0..mapping.len());
            Ok(MappedMemory::Host(mapping))
        };
        let memory = match (&lend.source, handle, mark) {
            (Source::Name(name), _, None) => on_host(Segment::take_named(name, lend.len)?, false)?,
            (Source::Descriptor { reserved }, Some(handle), None) => {
                on_host(Segment::from_handle(handle?, lend.len)?, *reserved)?
            }
            (_, _, Some(mark)) => {
                MappedMemory::Device(Import::open(self.devices.find(lend.class)?, lend, mark)?)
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
            self.connection.request(&Request::Acknowledge { arena });
            Step::Acknowledged.reached();
            self.connection.page.loans[slot].unclaim(SMALL_ALIGN);
        }
    }
}
