//! The account of one sender, from its start until both its process and its lane have ended.

use crate::board::Seat;
use crate::fate::{Blow, Fate};
use crate::system::Change;
use crate::vandal::Target;
use pinlane::{Error, ErrorKind, LaneId};
use std::time::Instant;

#[derive(Debug)]
pub struct Life {
    pub number: u64,
    pub pid: i32,
    pub fate: Fate,
    pub lane: Option<LaneId>,
    pub received: u64,
    /// Since when it is stopped, and how many batches there had been by then.
    pub stopped: Option<(Instant, u64)>,
    pub exit: Option<Change>,
    /// When its lane's end was reported, and with what error.
    pub end: Option<(u64, Option<Error>)>,
    /// When it last showed that it is not hanging, with its count of batches then.
    pub heard: (Instant, u64),
}

impl Life {
    pub fn target(&self) -> Option<Target> {
        match self.fate.blow {
            Blow::Vandalise(target) => Some(target),
            _ => None,
        }
    }

    /// Whether its next batch may be garbage. A vandal can also spoil those that are in flight.
    pub fn is_suspect(&self, seat: &Seat) -> bool {
        self.target().is_some() && seat.leaving.is_set()
    }

    /// A sender that was killed while it connected may or may not have had a lane.
    pub fn is_over(&self, seat: &Seat) -> bool {
        let had_no_lane = self.lane.is_none() && !seat.connected.is_set();
        self.exit.is_some() && (self.end.is_some() || had_no_lane)
    }

    pub fn error_kind(&self) -> Option<ErrorKind> {
        self.end.as_ref()?.1.as_ref().map(Error::kind)
    }

    /// Compares what the receiver saw with the sender's own account.
    pub fn audit(&self, seat: &Seat) {
        let was_killed = self.exit == Some(Change::Killed);
        let may_be_killed = matches!(self.fate.blow, Blow::Timed { .. } | Blow::AtStep { .. });
        let exit_fits = self.exit == Some(Change::Exited(0)) || (was_killed && may_be_killed);
        assert!(exit_fits, "{self:?}");
        if self.is_suspect(seat) || self.end.is_none() {
            return;
        }
        // A kill may come between a send and the count of it.
        let sent = seat.batches.get();
        let is_whole = (sent..=sent + u64::from(was_killed)).contains(&self.received);
        assert!(is_whole, "{sent} batches were sent by {self:?}");
        let abandons = self.fate.blow == Blow::Abandon;
        let is_true = match self.error_kind() {
            None => seat.leaving.is_set() && !abandons,
            Some(kind) => kind == ErrorKind::PeerDied && (was_killed || abandons),
        };
        assert!(is_true, "the end was misreported: {self:?}");
    }
}
