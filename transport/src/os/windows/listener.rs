//! The listening end of a channel.

use super::pipe::{Address, End, Pipe};
use super::user::OwnerOnly;
use super::{Bell, Link, Source, failure};
use crate::error::{Result, error};
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_PIPE_BUSY};

/// Keeps one place on offer, which only this user on this machine can take.
#[derive(Debug)]
pub(crate) struct Listener {
    address: Address,
    owner: OwnerOnly,
    offered: Pipe,
    taken: Bell,
    _claim: Pipe,
}

impl Listener {
    pub(crate) fn bind(name: &str) -> Result<Self> {
        let (address, owner, taken) = (Address::of(name)?, OwnerOnly::new()?, Bell::new()?);
        let fail = |code| match code {
            ERROR_ACCESS_DENIED | ERROR_PIPE_BUSY => error!(
                AlreadyExists,
                "cannot bind channel {name:?}: the name is in use"
            ),
            _ => failure(format_args!("bind channel {name:?}"), code),
        };
        // The first `accept` starts the watch, on the thread that will outlast it.
        taken.ring();
        Ok(Self {
            _claim: address.claim(&owner).map_err(fail)?,
            offered: address.offer(&owner).map_err(fail)?,
            address,
            owner,
            taken,
        })
    }

    /// The next waiting connection, whoever made it.
    pub(crate) fn accept(&mut self) -> Result<Option<Link>> {
        if !self.offered.watch_for_client(&self.taken) {
            return Ok(None);
        }
        // The bell is still rung, so the next call starts the watch on this one.
        let next = self.address.offer(&self.owner);
        let next = next.map_err(|code| failure("accept a sender", code))?;
        Link::over(std::mem::replace(&mut self.offered, next), End::Server)
    }

    pub(crate) fn source(&self) -> Source<'_> {
        self.taken.source()
    }
}
