//! The system calls on Unix sockets, where Linux and plain POSIX differ or nix falls short.

use super::Handle;
use nix::errno::Errno;
use nix::poll::{PollFlags, PollTimeout};
use nix::sys::socket::{self as net, AddressFamily, SockType, UnixAddr, sockopt};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

/// The most descriptors that one message carries.
pub(super) const MAX_HANDLES: usize = 4;

#[cfg(target_os = "linux")]
pub(super) mod calls {
    use super::*;
    use nix::sys::socket::SockFlag;

    const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
    pub(in crate::os) const RECEIVE: libc::c_int = libc::MSG_CMSG_CLOEXEC;
    pub(in crate::os) const HANG_UP: PollFlags = PollFlags::from_bits_retain(libc::POLLRDHUP);
    pub(in crate::os) const HANG_UP_TIMEOUT: PollTimeout = PollTimeout::NONE;

    pub(in crate::os) fn socket() -> nix::Result<OwnedFd> {
        net::socket(AddressFamily::Unix, SockType::Stream, FLAGS, None)
    }

    pub(in crate::os) fn accept(listener: &Handle) -> nix::Result<OwnedFd> {
        net::accept4(listener, FLAGS)
    }

    pub(in crate::os) fn credentials(socket: &Handle) -> nix::Result<(u32, i32)> {
        net::getsockopt(socket, sockopt::PeerCredentials).map(|peer| (peer.uid(), peer.pid()))
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) mod calls {
    use super::*;
    use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};

    pub(in crate::os) const RECEIVE: libc::c_int = 0;
    pub(in crate::os) const HANG_UP: PollFlags = PollFlags::POLLHUP;
    /// macOS reports one event for a `poll`, so after any message a blocked call misses the hang-up.
    /// A new call does see it, so the waiter asks again and again.
    pub(in crate::os) const HANG_UP_TIMEOUT: PollTimeout = PollTimeout::ZERO;

    fn configured(fd: OwnedFd) -> nix::Result<OwnedFd> {
        fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(fd)
    }

    pub(in crate::os) fn socket() -> nix::Result<OwnedFd> {
        let flags = net::SockFlag::empty();
        net::socket(AddressFamily::Unix, SockType::Stream, flags, None).and_then(configured)
    }

    pub(in crate::os) fn accept(listener: &Handle) -> nix::Result<OwnedFd> {
        net::accept(listener).and_then(configured)
    }

    pub(in crate::os) fn credentials(socket: &Handle) -> nix::Result<(u32, i32)> {
        let uid = net::getsockopt(socket, sockopt::LocalPeerCred)?.uid();
        Ok((uid, net::getsockopt(socket, sockopt::LocalPeerPid)?))
    }
}

pub(super) fn socket() -> nix::Result<Handle> {
    Handle::open(calls::socket)
}

pub(super) fn connect_to(socket: &Handle, address: &UnixAddr) -> nix::Result<()> {
    net::connect(socket.as_fd().as_raw_fd(), address)
}

/// Returns the bytes read and whether descriptors were dropped. nix's `recvmsg` would leak those
/// that did arrive in that case.
pub(super) fn receive_with_rights(
    socket: &Handle,
    bytes: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> nix::Result<(usize, bool)> {
    let mut control = [0_u64; 2 + MAX_HANDLES / 2];
    let mut buffer = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    // SAFETY: all zeros is an empty message header.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = &raw mut buffer;
    message.msg_iovlen = 1;
    message.msg_control = control.as_mut_ptr().cast();
    message.msg_controllen = size_of_val(&control) as _;
    let (fd, flags) = (
        socket.as_fd().as_raw_fd(),
        libc::MSG_DONTWAIT | calls::RECEIVE,
    );
    // SAFETY: the header points at buffers that outlive the call.
    let len = Errno::result(unsafe { libc::recvmsg(fd, &raw mut message, flags) })?;
    // SAFETY: the kernel wrote a well-formed control message, and its descriptors are new and ours.
    unsafe {
        let header = libc::CMSG_FIRSTHDR(&raw const message);
        if !header.is_null() && (*header).cmsg_type == libc::SCM_RIGHTS {
            let data = libc::CMSG_DATA(header).cast::<RawFd>();
            let data_len = (*header).cmsg_len as usize - libc::CMSG_LEN(0) as usize;
            for index in 0..(data_len / size_of::<RawFd>()).min(MAX_HANDLES) {
                fds.push(OwnedFd::from_raw_fd(data.add(index).read_unaligned()));
            }
        }
    }
    Ok((len as usize, message.msg_flags & libc::MSG_CTRUNC != 0))
}
