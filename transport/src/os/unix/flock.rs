//! The kernel's lock on a whole file, which a kill releases.

use std::os::fd::{AsFd, AsRawFd};

/// Locks a file, unless it is locked through another `open` of it. The lock ends when the last
/// descriptor of this `open` is closed and, on Linux, its last mapping is gone.
pub(super) fn try_lock(file: impl AsFd) -> bool {
    // SAFETY: the descriptor is open. nix's wrapper would unlock on drop, even in a forked child.
    unsafe { libc::flock(file.as_fd().as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) == 0 }
}
