//! Tells a parent when a forked child, and every process forked from it, has exited or called exec.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io::{PipeReader, PipeWriter};
use std::os::fd::AsFd;

/// The parent's side.
pub(super) enum ChildWatch {
    /// A file that the child keeps locked through a mapping, even if it closes every descriptor.
    #[cfg(target_os = "linux")]
    Lock(std::os::fd::OwnedFd),
    /// A pipe whose other end the child has open.
    Pipe(PipeReader),
    /// No descriptor was left, so the child counts as alive for good.
    Blind,
}

/// What the child must inherit and keep. The parent drops its copy after the fork.
#[expect(dead_code, reason = "the fields act by existing")]
pub(super) enum ChildToken {
    #[cfg(target_os = "linux")]
    Lock(locked::Page),
    Pipe(PipeWriter),
}

impl ChildWatch {
    /// Call this just before the fork.
    pub(super) fn new() -> (Self, Option<ChildToken>) {
        #[cfg(target_os = "linux")]
        if let Some((file, page)) = locked::file() {
            return (Self::Lock(file), Some(ChildToken::Lock(page)));
        }
        match std::io::pipe() {
            Ok((reader, writer)) => (Self::Pipe(reader), Some(ChildToken::Pipe(writer))),
            Err(_) => (Self::Blind, None),
        }
    }

    pub(super) fn is_alive(&self) -> bool {
        match self {
            #[cfg(target_os = "linux")]
            Self::Lock(file) => !crate::os::unix::flock::try_lock(file),
            Self::Pipe(pipe) => {
                let mut entry = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
                let _ = poll(&mut entry, PollTimeout::ZERO);
                let events = entry[0].revents();
                !events.is_some_and(|events| events.contains(PollFlags::POLLHUP))
            }
            Self::Blind => true,
        }
    }
}

#[cfg(target_os = "linux")]
mod locked {
    pub(super) use super::super::private_view::Page;
    use crate::os::unix::{flock::try_lock, memfd, page::page_size};
    use nix::sys::mman::MapFlags;
    use std::fs::File;
    use std::os::fd::{AsRawFd, OwnedFd};

    /// An open file, and a mapping that alone keeps that file locked.
    pub(super) fn file() -> Option<(OwnedFd, Page)> {
        let held = File::from(memfd::create(c"fork-watch").ok()?);
        held.set_len(page_size() as u64).ok()?;
        // A duplicate of the descriptor would share its lock, so the file is opened again.
        let probe = File::open(format!("/proc/self/fd/{}", held.as_raw_fd())).ok()?;
        let page = Page::map(&held, MapFlags::MAP_SHARED).ok()?;
        let was_locked = try_lock(held);
        // A kernel that only imitates Linux may have ended the lock with the descriptor.
        (was_locked && !try_lock(&probe)).then(|| (probe.into(), page))
    }
}
