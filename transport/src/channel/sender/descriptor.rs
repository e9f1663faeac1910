//! The descriptor that an event loop waits on, and the operation that it reports.

use crate::channel::lane::protocol::Class;
use crate::channel::lane::reason;
use crate::error::Result;
use crate::os::{Bell, Exposed, Link, Origin, Readiness};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a sender can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Room,
    Memory(Class, usize),
    Message,
}

impl Operation {
    #[inline]
    pub(super) fn reason(self) -> u32 {
        match self {
            Self::Room => reason::ROOM_IN_FLIGHT,
            Self::Memory(..) => reason::MEMORY,
            Self::Message => reason::MESSAGE,
        }
    }
}

pub(super) struct Descriptor {
    pub readiness: Readiness,
    /// A release or an answer has come since the pending operation gave up.
    pub has_memory_news: bool,
    /// The last call for room or memory that gave up.
    pending: Option<Operation>,
    reports_messages: bool,
    /// Whether user code has the descriptor. Until then it is not kept up to date.
    is_polled: AtomicBool,
}

impl Descriptor {
    pub(super) fn new(link: &Link, bell: &Arc<Bell>) -> Result<Self> {
        Ok(Self {
            readiness: Readiness::new(link, bell)?,
            has_memory_news: false,
            pending: None,
            reports_messages: false,
            is_polled: false.into(),
        })
    }

    pub(super) fn expose<'a>(&'a self, link: &'a Link, origin: Origin) -> Exposed<'a> {
        // A call may have given up already. Repeating it brings the descriptor up to date.
        if !self.is_polled.swap(true, Relaxed) && origin.is_here() {
            self.readiness.raise(link);
        }
        self.readiness.expose(link)
    }

    #[inline]
    pub(super) fn is_polled(&self) -> bool {
        self.is_polled.load(Relaxed)
    }

    pub(super) fn wait_for(&mut self, operation: Operation) {
        match operation {
            Operation::Message => self.reports_messages = true,
            _ => (self.pending, self.has_memory_news) = (Some(operation), false),
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, operation: Operation) {
        self.pending.take_if(|pending| *pending == operation);
    }

    #[inline]
    pub(super) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    #[inline]
    pub(super) fn forget(&mut self) {
        self.pending = None;
    }

    /// What the receiver should wake this sender for.
    pub(super) fn reasons(&self) -> u32 {
        reason::MESSAGE | self.pending.map_or(0, Operation::reason)
    }

    /// Whether the descriptor should be readable.
    pub(super) fn is_due(&self, has_room: bool, has_message: bool) -> bool {
        let is_worth_repeating = |pending| match pending {
            Operation::Room => has_room,
            _ => self.has_memory_news,
        };
        self.pending.is_some_and(is_worth_repeating) || (self.reports_messages && has_message)
    }
}
