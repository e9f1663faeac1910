//! Linux's files in memory, which have no name.

use nix::errno::Errno;
use std::ffi::CStr;
use std::os::fd::{FromRawFd, OwnedFd};

/// Creates an empty file, which `/proc` shows as `label`.
pub(super) fn create(label: &CStr) -> nix::Result<OwnedFd> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the label is a C string, and the flags are those of this call. It is made by number,
    // since glibc has had a wrapper only from 2.27 on.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, label.as_ptr(), flags) };
    // SAFETY: on success the result is a new descriptor that nothing else owns.
    Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as _) })
}
