//! Keeps the sender's descriptor readable while a call that gave up is worth repeating.
//!
//! All wake-ups come over the link, so a call of one kind may take those meant for another.

use super::Sender;
use crate::channel::lane::protocol::Request;
use crate::channel::lane::reason;

/// The kinds of call that an event loop is waiting to repeat, as sets of [`reason`]s.
#[derive(Default)]
pub(super) struct Unfinished {
    waiting: u32,
    /// Those for which something has come on the return ring.
    due: u32,
}

impl Unfinished {
    pub(super) fn give_up(&mut self, reason: u32) {
        self.waiting |= reason;
        self.due &= !reason;
    }

    #[inline]
    pub(super) fn finish(&mut self, reason: u32) {
        self.waiting &= !reason;
        self.due &= !reason;
    }

    #[inline]
    pub(super) fn hear(&mut self, reason: u32) {
        self.due |= self.waiting & reason;
    }
}

impl Sender {
    /// Call before returning to user code, wherever the link may have been read.
    #[inline]
    pub(super) fn update_descriptor(&mut self) {
        if self.unfinished.waiting != 0 && self.line.took_wake_ups {
            self.replace_wake_ups();
        }
    }

    #[cold]
    fn replace_wake_ups(&mut self) {
        self.line.page.sender_asleep.raise(reason::ANY);
        self.read_and_acknowledge();
        self.line.took_wake_ups = false;
        let wants_room = self.unfinished.waiting & reason::ROOM_IN_FLIGHT != 0;
        if self.unfinished.due != 0 || (wants_room && matches!(self.line.has_room(), Ok(true))) {
            // Only the other end can make the link readable, and it answers this with a wake-up.
            self.line.request(&Request::Flush);
        }
    }
}
