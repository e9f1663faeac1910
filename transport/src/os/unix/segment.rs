//! Shared-memory objects: POSIX ones by name, and memfds.

use super::shm::{self, OBJECTS_ARE_FILES};
use super::{Handle, Mapping, NameLock, failure, own_uid, sweep};
use crate::error::{Result, bail};
use crate::os::names;
use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use std::time::Duration;

/// A shared-memory object of fixed length. Its pages exist only after [`Segment::reserve`].
#[derive(Debug)]
pub(crate) struct Segment {
    handle: Handle,
    len: usize,
    /// Whether it was opened by a name that any program may have made, and may be writing to.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    is_foreign: bool,
}

impl Segment {
    /// Creates an object under a fresh name, which lasts as long as the returned lock.
    pub(crate) fn create_named(len: usize) -> Result<(Self, NameLock)> {
        let (handle, lock) = NameLock::create_fresh()?;
        Ok((Self::sized(handle, len)?, lock))
    }

    /// Creates an object that has no name and that the size of `/dev/shm` does not limit.
    pub(crate) fn create_anonymous(len: usize) -> Result<Self> {
        #[cfg(target_os = "linux")]
        use nix::errno::Errno;
        #[cfg(target_os = "linux")]
        match Handle::open(|| super::memfd::create(c"pinlane")) {
            Ok(handle) => {
                use nix::fcntl::{FcntlArg, SealFlag, fcntl};
                let segment = Self::sized(handle, len)?;
                // A peer that shrank the object would make our reads fault.
                let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
                let _ = fcntl(&segment.handle, FcntlArg::F_ADD_SEALS(seals));
                return Ok(segment);
            }
            Err(Errno::ENOSYS | Errno::EINVAL | Errno::EPERM) => {}
            Err(errno) => return Err(failure("create a memfd", errno)),
        }
        Self::create_named(len).map(|(segment, _lock)| segment)
    }

    /// Creates and reserves an object under a name of the user's. Others never see it half made.
    pub(crate) fn create_public(name: &str, len: usize) -> Result<(Self, NameLock)> {
        if !OBJECTS_ARE_FILES {
            let (handle, lock) = NameLock::create_noted(name)?;
            return Ok((Self::sized(handle, len)?, lock));
        }
        let (segment, mut lock) = Self::create_named(len)?;
        segment.reserve()?;
        // Another process may be sweeping the stale holder of this name right now.
        for _ in 0..20 {
            if lock.try_link(name)? {
                return Ok((segment, lock));
            }
            if sweep()?.is_empty() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        bail!(AlreadyExists, "the name {name:?} is in use")
    }

    /// Opens an object of this user's.
    pub(crate) fn open_named(name: &str) -> Result<Self> {
        let handle = shm::open_object(name, OFlag::O_RDWR)?;
        let status = fstat(&handle).map_err(|errno| failure("inspect a segment", errno))?;
        if status.st_uid != own_uid() {
            bail!(
                PermissionDenied,
                "segment {name:?} belongs to user {}, and this is user {}",
                status.st_uid,
                own_uid()
            );
        }
        let len = usize::try_from(status.st_size).unwrap_or(0);
        Ok(Self {
            handle,
            len,
            is_foreign: true,
        })
    }

    /// Opens an object that was lent by name, and removes the name, so that a kill leaves no pages.
    pub(crate) fn take_named(name: &str, len: usize) -> Result<Self> {
        names::check_lent(name)?;
        let segment = Self::open_named(name)?;
        shm::unlink_object(name);
        Self::from_handle(segment.handle, len)
    }

    /// Wraps a descriptor from the peer, which says that it has `len` bytes.
    pub(crate) fn from_handle(handle: Handle, len: usize) -> Result<Self> {
        let status = fstat(&handle).map_err(|errno| failure("inspect a segment", errno))?;
        if !usize::try_from(status.st_size).is_ok_and(|size| size >= len) {
            bail!(
                Protocol,
                "a segment has {} bytes, but the peer says {len}",
                status.st_size
            );
        }
        Ok(Self {
            handle,
            len,
            is_foreign: false,
        })
    }

    fn sized(handle: Handle, len: usize) -> Result<Self> {
        // Passing this limit would raise SIGXFSZ.
        let limit = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        let size = libc::off_t::try_from(len)
            .ok()
            .filter(|_| len as u64 <= limit);
        let Some(size) = size else {
            bail!(
                OutOfMemory,
                "a segment of {len} bytes passes the file size limit of {limit} bytes (`ulimit -f`)"
            );
        };
        nix::unistd::ftruncate(&handle, size)
            .map_err(|errno| failure(format_args!("size a segment to {len} bytes"), errno))?;
        Ok(Self {
            handle,
            len,
            is_foreign: false,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Commits every page, so that a full file system is an error now and not SIGBUS later. No byte
    /// changes, even after an error, and a new segment then has no page.
    pub(crate) fn reserve(&self) -> Result<()> {
        #[cfg(target_os = "linux")]
        match self.is_foreign {
            true => super::reserve::foreign(&self.handle, self.len)?,
            false => super::reserve::own(&self.handle, self.len)?,
        }
        Ok(())
    }

    /// A mapping that a forked child shares with its parent.
    pub(crate) fn map(&self) -> Result<Mapping> {
        Mapping::new(&self.handle, self.len)
    }

    /// A mapping for blocks that user code receives. A forked child's writes to it stay the
    /// child's own, and a [`UserHold`](super::UserHold) learns how long that child may read it.
    pub(crate) fn map_private_in_forks(&self) -> Result<Mapping> {
        self.map()?.private_in_forks(&self.handle)
    }
}
