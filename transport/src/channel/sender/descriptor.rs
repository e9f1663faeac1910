//! Keeps the sender's descriptor readable while a call that gave up is worth repeating.
//!
//! All wake-ups come over the link, so one call may take those meant for another.

use super::Sender;
use crate::channel::lane::protocol::{Class, Request};
use crate::channel::lane::reason;

/// A call that is passed over this often has been dropped, and must not keep an event loop spinning.
const REMINDERS: u32 = 16;
/// Calls for memory differ by their size, so the oldest are forgotten.
const MOST_CALLS: usize = 16;

/// What a sender can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Room,
    Memory(Class, usize),
    Message,
}

impl Call {
    #[inline]
    pub(super) fn reason(self) -> u32 {
        match self {
            Self::Room => reason::ROOM_IN_FLIGHT,
            Self::Memory(..) => reason::MEMORY,
            Self::Message => reason::MESSAGE,
        }
    }
}

struct Pending {
    call: Call,
    /// A release or a notice has come since it gave up.
    has_news: bool,
    reminders: u32,
}

/// The calls that an event loop is waiting to repeat.
#[derive(Default)]
pub(super) struct Unfinished(Vec<Pending>);

impl Unfinished {
    pub(super) fn add(&mut self, call: Call) {
        self.remove(call);
        if self.0.len() == MOST_CALLS
            && let Some(oldest) = self
                .0
                .iter()
                .position(|it| it.call.reason() == reason::MEMORY)
        {
            self.0.remove(oldest);
        }
        self.0.push(Pending {
            call,
            has_news: false,
            reminders: 0,
        });
    }

    #[inline]
    pub(super) fn remove(&mut self, call: Call) {
        if !self.0.is_empty() {
            self.0.retain(|it| it.call != call);
        }
    }

    pub(super) fn has(&self, call: Call) -> bool {
        self.0.iter().any(|it| it.call == call)
    }

    #[inline]
    pub(super) fn hear_of_memory(&mut self) {
        self.0.iter_mut().for_each(|it| it.has_news = true);
    }

    /// Whether a call is worth repeating.
    fn remind(&mut self, has_room: bool, has_message: bool) -> bool {
        let mut any = false;
        self.0.retain_mut(|it| {
            let is_due = match it.call {
                Call::Room => has_room,
                Call::Memory(..) => it.has_news,
                Call::Message => has_message,
            };
            any |= is_due;
            it.reminders += u32::from(is_due);
            it.reminders < REMINDERS
        });
        any
    }
}

impl Sender {
    /// Call before returning to user code, wherever the link may have been read.
    #[inline]
    pub(super) fn update_descriptor(&mut self) {
        if self.line.took_wake_ups && !self.unfinished.0.is_empty() {
            self.replace_wake_ups();
        }
    }

    #[cold]
    fn replace_wake_ups(&mut self) {
        self.line.page.sender_asleep.raise(reason::ANY);
        self.read_and_acknowledge();
        self.line.took_wake_ups = false;
        let has_room = matches!(self.line.has_room(), Ok(true));
        if self.unfinished.remind(has_room, !self.messages.is_empty()) {
            // Only the other end can make the link readable, and it answers this with a wake-up.
            self.line.request(&Request::Flush);
        }
    }
}
