//! The connecting side's handshake, for senders and for readers.

use super::lane::protocol::{self, Failure, FrameReader};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::os::{self, Handle, Link, Received};
use crate::step::Step;
use crate::wait::{Wait, Waiter};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::time::Duration;

/// The time that a receiver gets to answer a caller who would rather not wait at all.
pub(super) const ANSWER_TIME: Duration = Duration::from_millis(100);

/// What has come on a link and has not been used yet.
#[derive(Default)]
pub(crate) struct Handshake {
    pub frames: FrameReader,
    pub handles: VecDeque<Result<Handle>>,
}

impl Handshake {
    /// Sends `hello`, and waits for the welcome. None if the peer closes the link instead.
    pub(crate) fn run<T: DeserializeOwned>(
        link: &Link,
        hello: &impl Serialize,
        wait: Wait,
        waiter: &Waiter,
    ) -> Result<Option<(T, Self)>> {
        link.peer()?;
        Step::Connected.reached();
        match link.send(
            &[protocol::preamble(), protocol::frame(hello)].concat(),
            &[],
        ) {
            // The peer may have left a refusal before it closed.
            Err(error) if error.kind() != ErrorKind::PeerDied => return Err(error),
            _ => {}
        }
        Step::Greeted.reached();
        let wait = Wait::from(wait.remaining().map(|left| left.max(ANSWER_TIME)));
        let mut inbox = Self::default();
        loop {
            if let Some(welcome) = inbox.frames.next::<Result<T, Failure>>()? {
                return Ok(Some((welcome.map_err(Error::from)?, inbox)));
            }
            let left = wait.remaining();
            match inbox.receive(link) {
                Received::Bytes(_) => {}
                Received::Closed => return Ok(None),
                Received::Nothing if left == Some(Duration::ZERO) => {
                    bail!(
                        Timeout,
                        "the receiver did not answer in time; it may be stopped"
                    )
                }
                Received::Nothing => {
                    waiter.check_interrupt(os::wait_any(&[link.source()], left, |_| {})?)?
                }
            }
        }
    }

    /// Reads once from the link.
    pub(crate) fn receive(&mut self, link: &Link) -> Received {
        let mut bytes = [0; 512];
        let outcome = link.receive(&mut bytes, &mut self.handles);
        if let Received::Bytes(len) = outcome {
            self.frames.feed(&bytes[..len]);
        }
        outcome
    }

    pub(crate) fn next_handle(&mut self) -> Result<Handle> {
        next_handle(&mut self.handles)
    }
}

pub(super) fn next_handle(handles: &mut VecDeque<Result<Handle>>) -> Result<Handle> {
    let missing = || Err(error!(Protocol, "the receiver did not send a descriptor"));
    handles.pop_front().unwrap_or_else(missing)
}
