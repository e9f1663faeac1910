//! Shared-memory objects: POSIX ones by name, and memfds.

use super::{Handle, Mapping, NameLock, failure, name_lock, own_uid};
use crate::error::{ErrorKind, Result, bail};
use crate::os::names;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::mman::shm_open;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fstat};

/// A shared-memory object of fixed length. Its pages exist only after [`Segment::reserve`].
#[derive(Debug)]
pub(crate) struct Segment {
    handle: Handle,
    len: usize,
}

impl Segment {
    /// Creates an object under a fresh name, which lasts as long as the returned lock.
    pub(crate) fn create_named(len: usize) -> Result<(Self, NameLock)> {
        let lock = NameLock::create()?;
        // A descriptor of its own: a mapping would keep the lock's one, and so the lock, alive.
        let handle = open_by_name(lock.name(), OFlag::O_RDWR)?;
        Ok((Self::sized(handle, len)?, lock))
    }

    /// Creates an object that has no name and that the size of `/dev/shm` does not limit.
    pub(crate) fn create_anonymous(len: usize) -> Result<Self> {
        #[cfg(target_os = "linux")]
        match Handle::open(memfd) {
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
        if !name_lock::CAN_LIST_NAMES {
            let handle = open_by_name(name, OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL)?;
            let lock = NameLock::unlocked(name);
            return Ok((Self::sized(handle, len)?, lock));
        }
        let (segment, mut lock) = Self::create_named(len)?;
        segment.reserve()?;
        lock.add_alias(name)?;
        Ok((segment, lock))
    }

    /// Opens an object of this user's.
    pub(crate) fn open_named(name: &str) -> Result<Self> {
        let handle = open_by_name(name, OFlag::O_RDWR)?;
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
        Ok(Self { handle, len })
    }

    /// Opens an object that was lent by name, and removes the name, so that a kill leaves no pages.
    pub(crate) fn take_named(name: &str, len: usize) -> Result<Self> {
        names::check_lent(name)?;
        let segment = Self::open_named(name)?;
        name_lock::unlink(name);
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
        Ok(Self { handle, len })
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
        Ok(Self { handle, len })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Commits every page, so that a full file system is an error now and not SIGBUS later. After
    /// an error the segment has no page.
    pub(crate) fn reserve(&self) -> Result<()> {
        #[cfg(target_os = "linux")]
        self.take_huge_pages();
        // In steps, since a signal undoes the whole call and could so starve a large one.
        #[cfg(target_os = "linux")]
        for start in (0..self.len).step_by(RESERVE_STEP) {
            let step = RESERVE_STEP.min(self.len - start);
            let reserve = || nix::fcntl::posix_fallocate(&self.handle, start as _, step as _);
            let mut result = reserve();
            while result == Err(Errno::EINTR) {
                result = reserve();
            }
            result.map_err(|errno| {
                use nix::fcntl::{FallocateFlags as Flags, fallocate};
                // At once, or the next try would find its room taken by this one.
                let give_back = Flags::FALLOC_FL_PUNCH_HOLE | Flags::FALLOC_FL_KEEP_SIZE;
                let len = self.len;
                let _ = fallocate(&self.handle, give_back, 0, len as _);
                let free = nix::sys::statvfs::fstatvfs(&self.handle)
                    .map_or(0, |fs| fs.blocks_available() * fs.fragment_size());
                failure(
                    format_args!("reserve {len} bytes of shared memory ({free} are free)"),
                    errno,
                )
            })?;
        }
        Ok(())
    }

    /// As many as the kernel gives. Small pages make up the rest, and report any shortage.
    #[cfg(target_os = "linux")]
    fn take_huge_pages(&self) {
        if let Some(huge) = super::mapping::huge_page_for(self.len)
            && let Ok(mapping) = self.map()
        {
            for start in (0..=self.len - huge).step_by(huge) {
                let is_seeded = nix::fcntl::posix_fallocate(&self.handle, start as _, 1).is_ok();
                if !is_seeded || !mapping.collapse(start..start + huge) {
                    break;
                }
            }
        }
    }

    pub(crate) fn map(&self) -> Result<Mapping> {
        Mapping::new(&self.handle, self.len)
    }
}

#[cfg(target_os = "linux")]
const RESERVE_STEP: usize = 4 << 20;

pub(super) fn open_by_name(name: &str, flags: OFlag) -> Result<Handle> {
    let path = format!("/{name}");
    let mode = Mode::S_IRUSR | Mode::S_IWUSR;
    // Non-blocking, in case the name is somebody's FIFO.
    let flags = flags | name_lock::OPEN_FLAGS;
    let handle = Handle::open(|| shm_open(path.as_str(), flags, mode)).map_err(|errno| {
        let error = failure(format_args!("open shared memory {name:?}"), errno);
        match errno {
            Errno::EROFS => error.with_kind(ErrorKind::PermissionDenied),
            _ => error,
        }
    })?;
    if flags.contains(OFlag::O_CREAT) {
        // The umask may have taken the owner's own rights away.
        let _ = nix::sys::stat::fchmod(&handle, mode);
    }
    Ok(handle)
}

/// By system call number, since glibc has had a wrapper only from 2.27 on.
#[cfg(target_os = "linux")]
fn memfd() -> nix::Result<std::os::fd::OwnedFd> {
    use std::os::fd::FromRawFd;
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string, and the flags are those of this call.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"pinlane".as_ptr(), flags) };
    // SAFETY: on success the result is a new descriptor that nothing else owns.
    Errno::result(fd).map(|fd| unsafe { std::os::fd::OwnedFd::from_raw_fd(fd as _) })
}
