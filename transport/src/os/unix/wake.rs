//! Sleeping and waking.

use super::{Exposed, Handle, failure};
use crate::error::Result;
use crate::os::Woken;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use smallvec::SmallVec;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// Something that [`wait_any`] can wait on.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a>(pub(super) BorrowedFd<'a>);

/// Rounds up, so that a sleep never ends before its deadline and turns into a spin.
fn whole_milliseconds(timeout: Option<Duration>) -> PollTimeout {
    timeout.map_or(PollTimeout::NONE, |timeout| {
        PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
    })
}

fn outcome<T>(result: nix::Result<T>) -> Result<Woken> {
    match result {
        Ok(_) => Ok(Woken::Normally),
        Err(Errno::EINTR) => Ok(Woken::BySignal),
        Err(errno) => Err(failure("wait", errno)),
    }
}

/// Sleeps until a source is readable or closed, and reports the index of each that is.
pub(crate) fn wait_any(
    sources: &[Source<'_>],
    timeout: Option<Duration>,
    mut ready: impl FnMut(usize),
) -> Result<Woken> {
    let mut entries: SmallVec<[PollFd<'_>; 4]> = sources
        .iter()
        .map(|source| PollFd::new(source.0, PollFlags::POLLIN))
        .collect();
    let woken = outcome(poll(&mut entries, whole_milliseconds(timeout)))?;
    for (index, entry) in entries.iter().enumerate() {
        if entry.any().unwrap_or(true) {
            ready(index);
        }
    }
    Ok(woken)
}

/// Wakes a sleeper, in this process or in one that was sent its handle.
#[derive(Debug)]
pub(crate) struct Bell {
    heard: Handle,
    /// The other end, where the bell is a socket pair and not an eventfd.
    rung: Option<Handle>,
}

impl Bell {
    #[cfg(target_os = "linux")]
    pub(crate) fn new() -> Result<Self> {
        use nix::sys::eventfd::{EfdFlags, EventFd};
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let heard = Handle::open(|| EventFd::from_flags(flags).map(Into::into));
        Ok(Self::from_handle(
            heard.map_err(|errno| failure("create an eventfd", errno))?,
        ))
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn new() -> Result<Self> {
        let mut ends = Vec::new();
        let open = |fds: &mut Vec<std::os::fd::OwnedFd>| -> std::io::Result<()> {
            let (heard, rung) = std::os::unix::net::UnixDatagram::pair()?;
            heard.set_nonblocking(true)?;
            rung.set_nonblocking(true)?;
            fds.extend([rung.into(), heard.into()]);
            Ok(())
        };
        Handle::open_many(open, |end| ends.push(end))?;
        Ok(Self {
            heard: ends.remove(1),
            rung: ends.pop(),
        })
    }

    /// A bell that the peer listens to.
    pub(crate) fn from_handle(heard: Handle) -> Self {
        Self { heard, rung: None }
    }

    /// What a peer needs to ring this bell.
    pub(crate) fn handle(&self) -> &Handle {
        self.rung.as_ref().unwrap_or(&self.heard)
    }

    /// Never blocks, and is safe inside a signal handler.
    pub(crate) fn ring(&self) {
        if self.heard.origin().is_here() {
            let _ = nix::unistd::write(self.handle(), &1_u64.to_ne_bytes());
        }
    }

    /// Makes the bell's source unready again.
    pub(crate) fn clear(&self) {
        while nix::unistd::read(&self.heard, &mut [0; 8]).is_ok() && self.rung.is_some() {}
    }

    pub(crate) fn source(&self) -> Source<'_> {
        Source(self.heard.as_fd())
    }
}

/// Many bells behind one descriptor, which is readable from a ring until the next wait.
#[derive(Debug)]
pub(crate) struct BellSet {
    queue: Handle,
}

impl BellSet {
    pub(crate) fn new() -> Result<Self> {
        let queue =
            Handle::open(queue::create).map_err(|errno| failure("create a poller", errno))?;
        Ok(Self { queue })
    }

    pub(crate) fn add(&self, bell: &Bell) -> Result<()> {
        self.add_source(bell.source())
    }

    pub(super) fn add_source(&self, source: Source<'_>) -> Result<()> {
        queue::change(&self.queue, source, true).map_err(|errno| failure("watch a lane", errno))
    }

    /// Closing the bell would not do this, since the peer has it open too.
    pub(crate) fn remove(&self, bell: &Bell) {
        let _ = queue::change(&self.queue, bell.source(), false);
    }

    /// Sleeps until a bell has rung since the last wait.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Result<Woken> {
        let mut result = queue::wait(&self.queue, timeout);
        while result == Ok(queue::BATCH) {
            result = queue::wait(&self.queue, Some(Duration::ZERO));
        }
        outcome(result)
    }

    pub(crate) fn expose(&self) -> Exposed<'_> {
        self.queue.expose()
    }
}

#[cfg(target_os = "linux")]
mod queue {
    use super::*;
    use std::os::fd::{AsRawFd, OwnedFd};

    pub(super) const BATCH: usize = 64;

    pub(super) fn create() -> nix::Result<OwnedFd> {
        use nix::sys::epoll::{Epoll, EpollCreateFlags};
        Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(|epoll| epoll.0)
    }

    pub(super) fn change(queue: &Handle, source: Source<'_>, add: bool) -> nix::Result<()> {
        // Edge-triggered, so that a wake-up needs no read to clear it.
        let events = (libc::EPOLLIN | libc::EPOLLET) as u32;
        let mut event = libc::epoll_event { events, u64: 0 };
        let action = [libc::EPOLL_CTL_DEL, libc::EPOLL_CTL_ADD][usize::from(add)];
        let (queue, source) = (queue.as_fd().as_raw_fd(), source.0.as_raw_fd());
        // SAFETY: both descriptors are open, and the event outlives the call.
        Errno::result(unsafe { libc::epoll_ctl(queue, action, source, &raw mut event) }).map(drop)
    }

    pub(super) fn wait(queue: &Handle, timeout: Option<Duration>) -> nix::Result<usize> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; BATCH];
        let (queue, timeout) = (queue.as_fd().as_raw_fd(), whole_milliseconds(timeout));
        // SAFETY: the buffer has room for `BATCH` events.
        let count =
            unsafe { libc::epoll_wait(queue, events.as_mut_ptr(), BATCH as _, timeout.into()) };
        Errno::result(count).map(|count| count as usize)
    }
}

#[cfg(not(target_os = "linux"))]
mod queue {
    use super::*;
    use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
    use std::ptr::{null, null_mut};

    pub(super) const BATCH: usize = 64;

    pub(super) fn create() -> nix::Result<OwnedFd> {
        // SAFETY: on success the result is a new descriptor that nothing else owns.
        unsafe { Errno::result(libc::kqueue()).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }

    pub(super) fn change(queue: &Handle, source: Source<'_>, add: bool) -> nix::Result<()> {
        // SAFETY: all zeros is a valid event.
        let mut event: libc::kevent = unsafe { std::mem::zeroed() };
        event.ident = source.0.as_raw_fd() as _;
        event.filter = libc::EVFILT_READ;
        event.flags = [libc::EV_DELETE, libc::EV_ADD][usize::from(add)];
        let queue = queue.as_fd().as_raw_fd();
        // SAFETY: one change is passed, and no event is asked for.
        Errno::result(unsafe { libc::kevent(queue, &event, 1, null_mut(), 0, null()) }).map(drop)
    }

    pub(super) fn wait(queue: &Handle, timeout: Option<Duration>) -> nix::Result<usize> {
        let timeout =
            timeout.map(|t| nix::sys::time::TimeSpec::from(t.min(Duration::from_secs(3600))));
        let timeout = timeout.as_ref().map_or(null(), |t| t.as_ref() as *const _);
        // SAFETY: all zeros is a valid event.
        let mut events: [libc::kevent; BATCH] = unsafe { std::mem::zeroed() };
        let queue = queue.as_fd().as_raw_fd();
        // SAFETY: the buffer has room for `BATCH` events.
        let count =
            unsafe { libc::kevent(queue, null(), 0, events.as_mut_ptr(), BATCH as _, timeout) };
        let count = Errno::result(count)? as usize;
        for event in &events[..count] {
            // SAFETY: the buffer has 8 bytes; at worst the descriptor has just been closed.
            unsafe {
                libc::recv(
                    event.ident as _,
                    [0_u64].as_mut_ptr().cast(),
                    8,
                    libc::MSG_DONTWAIT,
                )
            };
        }
        Ok(count)
    }
}
