//! The listening side of a handshake, for a receiver and for an owner of reader lanes.

use super::lane::protocol::{self, Failure};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Bell, Link, Listener};
use crate::step::Step;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The pause after the system has refused to accept or to wait.
pub(crate) const BACK_OFF: Duration = Duration::from_millis(20);

/// Accepts the links of this user's processes. Dropping it frees the name.
pub(crate) struct Acceptor {
    listener: Listener,
    /// Given up at the descriptor limit, so that a peer can be accepted and told why it is refused.
    spare_descriptor: Option<Bell>,
    accept_from: Instant,
}

impl Acceptor {
    pub(crate) fn new(listener: Listener) -> Result<Self> {
        Ok(Self {
            listener,
            spare_descriptor: Some(Bell::new()?),
            accept_from: Instant::now(),
        })
    }

    /// What to wait on. None means: ask again after [`BACK_OFF`].
    pub(crate) fn listener(&self) -> Option<&Listener> {
        (Instant::now() >= self.accept_from).then_some(&self.listener)
    }

    pub(crate) fn accept(&mut self) -> Option<Link> {
        let link = self.listener.accept().unwrap_or_else(|error| {
            tracing::warn!(%error, "a peer cannot be accepted");
            if error.kind() != ErrorKind::ResourceLimit || self.spare_descriptor.take().is_none() {
                self.accept_from = Instant::now() + BACK_OFF;
            }
            None
        })?;
        link.peer().inspect_err(|error| refuse(&link, error)).ok()?;
        Step::Accepted.reached();
        Some(link)
    }

    /// Call after closing a link.
    pub(crate) fn restore_spare(&mut self) {
        if self.spare_descriptor.is_none() {
            self.spare_descriptor = Bell::new().ok();
        }
    }
}

pub(crate) fn refuse(link: &Link, error: &Error) {
    tracing::warn!(%error, "a peer is refused");
    let _ = link.send(&greeting::<()>(Err(Failure::from(error))), &[]);
}

/// The answer to a peer's first message.
pub(crate) fn greeting<T: Serialize>(answer: Result<T, Failure>) -> Vec<u8> {
    [protocol::preamble(), protocol::frame(&answer)].concat()
}
