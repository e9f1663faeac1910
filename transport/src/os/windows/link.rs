//! The lane's link: a named pipe, over which the receiver also hands out handles.
//!
//! A sender's message is its bytes. A receiver's starts with a count of handles and their 64-bit
//! numbers in the sender's process. The first handle that a link carries is its `ended` event.

use super::pipe::{Address, End, Pipe};
use super::{Bell, Exposed, Handle, Peer, Source, failure, wait_any};
use crate::error::{ErrorKind, Result, bail, error};
use crate::lock;
use crate::os::Received;
use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use windows_sys::Win32::Foundation::{
    ERROR_BROKEN_PIPE, ERROR_FILE_NOT_FOUND, ERROR_NO_DATA, ERROR_PIPE_BUSY,
    ERROR_PIPE_NOT_CONNECTED,
};

/// How long one call to `connect` waits for its turn among other senders. It is short, since the
/// caller checks its deadline only between calls.
const TURN: Duration = Duration::from_millis(50);

/// One end of a connection. Any thread may use it.
#[derive(Debug)]
pub(crate) struct Link {
    end: End,
    peer: Result<Peer>,
    state: Mutex<State>,
    /// Rung while there is something to read, and from the end on.
    readable: Bell,
    /// Rung when either side shuts down. A pipe tells that only to one who reads it to the end.
    ended: OnceLock<Bell>,
}

#[derive(Debug)]
struct State {
    /// The pipe, until the connection has ended.
    pipe: Option<Pipe>,
    /// Rings when a read or write of the pipe completes.
    done: Bell,
    /// What the last reader had no room for.
    unread: VecDeque<u8>,
}

impl Link {
    /// Connects, or returns `None` while nobody listens. The kind is `Timeout` if the listener is
    /// behind.
    pub(crate) fn connect(name: &str) -> Result<Option<Self>> {
        let (address, started) = (Address::of(name)?, Instant::now());
        loop {
            match address.connect() {
                Ok(pipe) => return Self::over(pipe, End::Client),
                Err(ERROR_PIPE_BUSY) if address.is_claimed() => address.wait_for_offer(),
                Err(ERROR_PIPE_BUSY | ERROR_FILE_NOT_FOUND | ERROR_PIPE_NOT_CONNECTED) => {
                    return Ok(None);
                }
                Err(code) => {
                    return Err(failure(format_args!("connect to channel {name:?}"), code));
                }
            }
            if started.elapsed() > TURN {
                bail!(
                    Timeout,
                    "the receiver of channel {name:?} did not answer in time"
                );
            }
        }
    }

    /// Wraps a connected pipe. Returns `None` if the other end's process has gone already.
    pub(super) fn over(mut pipe: Pipe, end: End) -> Result<Option<Self>> {
        let Ok(pid) = pipe.peer_pid(end) else {
            return Ok(None);
        };
        let peer = match Peer::open(pid) {
            Err(error) if error.kind() == ErrorKind::PeerDied => return Ok(None),
            peer => peer,
        };
        let readable = Bell::new()?;
        pipe.watch_for_message(&readable);
        Ok(Some(Self {
            end,
            peer,
            state: Mutex::new(State {
                pipe: Some(pipe),
                done: Bell::new()?,
                unread: VecDeque::new(),
            }),
            readable,
            ended: OnceLock::new(),
        }))
    }

    /// The process at the other end, which must be this user's.
    pub(crate) fn peer(&self) -> Result<Peer> {
        self.peer.clone()
    }

    /// Sends a short message whole. The kind is `PeerDied` if the other end has closed.
    pub(crate) fn send(&self, bytes: &[u8], handles: &[&Handle]) -> Result<()> {
        let mut state = lock(&self.state);
        match (self.end, handles) {
            (End::Client, _) => state.write(bytes),
            (End::Server, []) => state.write(&[&[0], bytes].concat()),
            (End::Server, _) => self.send_handles(&mut state, bytes, handles),
        }
    }

    fn send_handles(&self, state: &mut State, bytes: &[u8], handles: &[&Handle]) -> Result<()> {
        let process = self.peer()?.process;
        let ended = match self.ended.get() {
            // The sender has emptied the pipe for the last time, and would never close them.
            Some(ended) if ended.handle().is_signalled() => return Err(closed()),
            Some(_) => None,
            None => Some(Bell::new()?),
        };
        let mut numbers = Vec::new();
        let mut all = ended
            .iter()
            .map(Bell::handle)
            .chain(handles.iter().copied());
        let sent = all
            .try_for_each(|handle| handle.copy_into(&process).map(|n| numbers.push(n)))
            .map_err(|code| match process.is_signalled() {
                true => closed(),
                false => failure("pass a handle to the sender (is it alone elevated?)", code),
            })
            .and_then(|()| {
                let header = [&[numbers.len() as u8], bytemuck::cast_slice(&numbers)].concat();
                state.write(&[&header, bytes].concat())
            });
        if sent.is_err() {
            for number in numbers {
                // SAFETY: the message that would have told the peer was not sent.
                unsafe { Handle::close_in(&process, number) };
            }
        } else if let Some(ended) = ended {
            self.ended.get_or_init(|| ended);
        }
        sent
    }

    /// Reads what has arrived. Handles are appended to `handles` in the order they were sent.
    pub(crate) fn receive(
        &self,
        bytes: &mut [u8],
        handles: &mut VecDeque<Result<Handle>>,
    ) -> Received {
        let state = &mut *lock(&self.state);
        while state.unread.len() < bytes.len() && self.read_message(state, handles) {}
        let len = state.unread.len().min(bytes.len());
        for (place, byte) in bytes.iter_mut().zip(state.unread.drain(..len)) {
            *place = byte;
        }
        match &mut state.pipe {
            Some(pipe) if state.unread.is_empty() => pipe.watch_for_message(&self.readable),
            Some(_) => {}
            None => self.readable.ring(),
        }
        match (len, &state.pipe) {
            (0, None) => Received::Closed,
            (0, Some(_)) => Received::Nothing,
            _ => Received::Bytes(len),
        }
    }

    /// Moves one message out of the pipe, if it has one.
    fn read_message(&self, state: &mut State, handles: &mut VecDeque<Result<Handle>>) -> bool {
        let message = state.pipe.as_mut().map(|pipe| pipe.read(&state.done));
        let body = match &message {
            Some(Ok(message)) if message.is_empty() => return false,
            Some(Ok(message)) if self.end == End::Server => Some(&message[..]),
            Some(Ok(message)) => self.take_handles(message, handles),
            _ => None,
        };
        match body {
            Some(body) => state.unread.extend(body),
            None => state.pipe = None,
        }
        body.is_some()
    }

    /// Returns the rest of a receiver's message, or none if it is malformed or a stranger's.
    fn take_handles<'a>(
        &self,
        message: &'a [u8],
        handles: &mut VecDeque<Result<Handle>>,
    ) -> Option<&'a [u8]> {
        let (&count, rest) = message.split_first().filter(|_| self.peer.is_ok())?;
        let (numbers, body) = rest.split_at_checked(8 * usize::from(count))?;
        for &number in numbers.as_chunks().0 {
            // SAFETY: the receiver opened it here for this link. It is this user's, and so could
            // reach into this process whatever we checked.
            let handle = unsafe { Handle::own(u64::from_ne_bytes(number) as _) }.ok()?;
            match self.ended.get() {
                Some(_) => handles.push_back(Ok(handle)),
                None => _ = self.ended.set(Bell::from_handle(handle)),
            }
        }
        Some(body)
    }

    /// Ends the connection for both sides. The peer can still read what was sent.
    pub(crate) fn shut_down(&self) {
        let state = &mut *lock(&self.state);
        if let Some(ended) = self.ended.get() {
            ended.ring();
        }
        // Handles that were sent are open in this process already, and only reading closes them.
        while self.end == End::Client && self.read_message(state, &mut VecDeque::new()) {
            state.unread.clear();
        }
        state.pipe = None;
        self.readable.ring();
    }

    /// Blocks until the connection has ended, and reads nothing. Only for after the handshake.
    pub(crate) fn wait_for_end(&self) {
        if let (Ok(peer), Some(ended)) = (&self.peer, self.ended.get()) {
            let _ = wait_any(&[Source(&peer.process), ended.source()], None, |_| {});
        }
    }

    pub(crate) fn source(&self) -> Source<'_> {
        self.readable.source()
    }

    /// Signals the link's event until the next [`receive`](Self::receive).
    pub(super) fn make_readable(&self) {
        // A read that is under way must not share its event with another cause.
        lock(&self.state).pipe.iter_mut().for_each(Pipe::end_watch);
        self.readable.ring();
    }

    pub(super) fn expose(&self) -> Exposed<'_> {
        self.readable.handle().expose()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl State {
    fn write(&mut self, message: &[u8]) -> Result<()> {
        let pipe = self.pipe.as_mut().ok_or_else(closed)?;
        match pipe.write(message, &self.done) {
            Ok(true) => Ok(()),
            Ok(false) => bail!(Timeout, "the peer is not reading its link"),
            Err(ERROR_NO_DATA | ERROR_BROKEN_PIPE | ERROR_PIPE_NOT_CONNECTED) => Err(closed()),
            Err(code) => Err(failure("write to the link", code)),
        }
    }
}

fn closed() -> crate::Error {
    error!(PeerDied, "the peer has closed its link")
}
