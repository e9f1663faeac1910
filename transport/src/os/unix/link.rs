//! The lane's link: a Unix socket that never blocks and never raises SIGPIPE.

use super::socket::{MAX_HANDLES, calls, connect_to, receive_with_rights, socket};
use super::socket_path::SocketPath;
use super::{Handle, Peer, Source, failure, own_uid};
use crate::error::{Result, bail, error};
use crate::os::{Received, names};
use nix::errno::Errno;
use nix::poll::{PollFd, poll};
use nix::sys::socket::{self as net, Backlog, ControlMessage, MsgFlags, UnixAddr};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

/// The socket address of a channel, and its path if it has one.
fn address_of(name: &str) -> Result<(UnixAddr, Option<PathBuf>)> {
    names::check("channel", name)?;
    let path = if name.contains('/') {
        PathBuf::from(name)
    } else {
        let own = format!("pinlane-{}-{}", own_uid(), names::shorten(name, 64));
        #[cfg(target_os = "linux")]
        if let Ok(address) = UnixAddr::new_abstract(own.as_bytes()) {
            return Ok((address, None));
        }
        PathBuf::from("/tmp").join(own)
    };
    let address = UnixAddr::new(&path).map_err(|_| {
        let len = path.as_os_str().len();
        error!(
            InvalidInput,
            "socket path {path:?} has {len} bytes; the system allows about 100"
        )
    })?;
    Ok((address, Some(path)))
}

/// The listening end of a channel.
#[derive(Debug)]
pub(crate) struct Listener {
    _path: Option<SocketPath>,
    socket: Handle,
}

impl Listener {
    pub(crate) fn bind(name: &str) -> Result<Self> {
        let (address, path) = address_of(name)?;
        let fail = |errno| match errno {
            Errno::EADDRINUSE => error!(
                AlreadyExists,
                "cannot bind channel {name:?}: the name is in use"
            ),
            _ => failure(format_args!("bind channel {name:?}"), errno),
        };
        let socket = socket().map_err(fail)?;
        let listen = || {
            net::bind(socket.as_fd().as_raw_fd(), &address)?;
            net::listen(&socket, Backlog::MAXCONN)
        };
        let path = match path {
            Some(path) => SocketPath::claim(&path, listen).map(Some),
            None => listen().map(|()| None),
        };
        Ok(Self {
            _path: path.map_err(fail)?,
            socket,
        })
    }

    /// The next waiting connection, whoever made it.
    pub(crate) fn accept(&mut self) -> Result<Option<Link>> {
        match Handle::open(|| calls::accept(&self.socket)) {
            Ok(socket) => Ok(Some(Link { socket })),
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED) => Ok(None),
            Err(errno) => Err(failure("accept a sender", errno)),
        }
    }

    pub(crate) fn source(&self) -> Source<'_> {
        Source(self.socket.as_fd())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A child that is being spawned shares the socket until its exec; this refuses connections now.
        if self.socket.origin().is_here() {
            let _ = net::shutdown(self.socket.as_fd().as_raw_fd(), net::Shutdown::Both);
        }
    }
}

/// One end of a connection. Any thread may use it.
#[derive(Debug)]
pub(crate) struct Link {
    socket: Handle,
}

impl Link {
    /// Connects, or returns `None` while nobody listens or the listener is behind.
    pub(crate) fn connect(name: &str) -> Result<Option<Self>> {
        let (address, _) = address_of(name)?;
        let connected = socket().and_then(|socket| connect_to(&socket, &address).map(|()| socket));
        match connected {
            Ok(socket) => Ok(Some(Self { socket })),
            Err(Errno::ECONNREFUSED | Errno::ENOENT | Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(errno) => Err(failure(format_args!("connect to channel {name:?}"), errno)),
        }
    }

    /// The process at the other end, which must be this user's.
    pub(crate) fn peer(&self) -> Result<Peer> {
        let (uid, pid) = calls::credentials(&self.socket)
            .map_err(|errno| failure("identify the peer", errno))?;
        if uid != own_uid() {
            bail!(
                PermissionDenied,
                "a channel joins processes of one user, but these are users {} and {uid}",
                own_uid()
            );
        }
        Ok(Peer::new(pid))
    }

    /// Sends a short message whole. The kind is `PeerDied` if the other end has closed.
    pub(crate) fn send(&self, bytes: &[u8], handles: &[&Handle]) -> Result<()> {
        let fds: smallvec::SmallVec<[RawFd; MAX_HANDLES]> =
            handles.iter().map(|h| h.as_fd().as_raw_fd()).collect();
        let rights = [ControlMessage::ScmRights(&fds)];
        let control = if fds.is_empty() { &[][..] } else { &rights };
        // nix has no name for the second on macOS.
        let flags = MsgFlags::from_bits_retain(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        let fd = self.socket.as_fd().as_raw_fd();
        match net::sendmsg::<()>(fd, &[IoSlice::new(bytes)], control, flags, None) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::EAGAIN) => bail!(Timeout, "the peer is not reading its link"),
            Err(Errno::EPIPE | Errno::ECONNRESET | Errno::ENOTCONN) => {
                bail!(PeerDied, "the peer has closed its link")
            }
            Err(errno) => Err(failure("write to the link", errno)),
        }
    }

    /// Reads what has arrived. Descriptors are appended to `handles` in the order they were sent,
    /// followed by an error where the kernel had to drop some.
    pub(crate) fn receive(
        &self,
        bytes: &mut [u8],
        handles: &mut VecDeque<Result<Handle>>,
    ) -> Received {
        let read = |fds: &mut Vec<OwnedFd>| receive_with_rights(&self.socket, bytes, fds);
        match Handle::open_many(read, |handle| handles.push_back(Ok(handle))) {
            Ok((0, _)) => Received::Closed,
            Ok((len, truncated)) => {
                if truncated {
                    handles.push_back(Err(failure("receive a descriptor", Errno::EMFILE)));
                }
                Received::Bytes(len)
            }
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ENOMEM) => Received::Nothing,
            Err(_) => Received::Closed,
        }
    }

    /// Ends the connection for both sides, whoever still holds this end.
    pub(crate) fn shut_down(&self) {
        let _ = net::shutdown(self.socket.as_fd().as_raw_fd(), net::Shutdown::Both);
    }

    /// Blocks until the connection has ended, and reads nothing.
    pub(crate) fn wait_for_end(&self) {
        let mut entry = [PollFd::new(self.socket.as_fd(), calls::HANG_UP)];
        while !poll(&mut entry, calls::HANG_UP_TIMEOUT).is_ok_and(|ready| ready > 0) {
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub(crate) fn source(&self) -> Source<'_> {
        Source(self.socket.as_fd())
    }
}
