//! Store memory where a removed object cannot be opened, as on macOS: a named POSIX object.
//!
//! Every user holds a shared lock on a file of the same name. Whoever gets the exclusive lock is
//! therefore alone, and removes the object. After a kill of the last user, the next sweep does that.

use crate::error::{Error, Result, bail};
use crate::os::unix::{failure, own_uid};
use nix::fcntl::OFlag;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap, shm_open, shm_unlink};
use nix::sys::stat::{Mode, fstat};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::time::Duration;

/// Not under `TMPDIR`, since processes that differ in that share the objects all the same.
fn directory() -> PathBuf {
    format!("/tmp/pinlane-stores-{}", own_uid()).into()
}

fn is_own_directory(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|status| status.is_dir() && status.uid() == own_uid())
}

/// The objects cannot be listed.
pub(crate) fn store_bytes() -> Option<usize> {
    None
}

/// Removes the stores that have no user, and returns their names.
pub(crate) fn sweep_stores() -> Vec<String> {
    let directory = directory();
    let files = fs::read_dir(&directory).ok();
    let files = files.filter(|_| is_own_directory(&directory));
    let names = files.into_iter().flatten();
    let names = names.filter_map(|file| file.ok()?.file_name().into_string().ok());
    names.filter(|name| remove_if_unused(name)).collect()
}

fn is_linked(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.nlink() > 0)
}

fn remove_if_unused(name: &str) -> bool {
    let path = directory().join(name);
    File::open(&path).is_ok_and(|file| {
        file.try_lock().is_ok() && is_linked(&file) && {
            let _ = shm_unlink(format!("/{name}").as_str());
            fs::remove_file(path).is_ok()
        }
    })
}

/// One user's lock. A forked child shares it, and so counts as a user too.
#[derive(Debug)]
struct Membership {
    name: String,
    lock: Option<File>,
}

impl Membership {
    fn take(name: String) -> Result<Self> {
        let directory = directory();
        let _ = DirBuilder::new().mode(0o700).create(&directory);
        if !is_own_directory(&directory) {
            bail!(
                PermissionDenied,
                "{directory:?} is not a directory of this user's"
            );
        }
        // A sweep may be removing the name.
        for _ in 0..5000 {
            let file = File::options()
                .append(true)
                .create(true)
                .open(directory.join(&name))?;
            match file.try_lock_shared() {
                Ok(()) if is_linked(&file) => {
                    let lock = Some(file);
                    return Ok(Self { name, lock });
                }
                Err(TryLockError::Error(cause)) => return Err(Error::from(cause).context(name)),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        bail!(
            Timeout,
            "another process has been removing {name:?} for 5 seconds"
        )
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.lock = None;
        remove_if_unused(&self.name);
    }
}

#[derive(Debug)]
struct View {
    start: NonNull<libc::c_void>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    fn map(object: &OwnedFd, len: NonZeroUsize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks the address.
        let start = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, object, 0) }
            .map_err(|errno| failure(format_args!("map {len} bytes"), errno))?;
        let len = len.get();
        Ok(Self { start, len })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps it alive. A forked child has its own copy.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

/// The zeroed memory of a store, mapped once for writing and once for reading only.
#[derive(Debug)]
pub(crate) struct StoreMemory {
    writable: View,
    readable: View,
    _membership: Membership,
}

impl StoreMemory {
    /// Joins the memory that has this key, or makes it, at least `len` bytes long.
    pub(crate) fn join(key: u128, len: usize) -> Result<Self> {
        sweep_stores();
        // macOS allows 30 bytes, and all users share the names.
        let hash = (key ^ (key >> 84) ^ u128::from(own_uid())) & ((1 << 84) - 1);
        let membership = Membership::take(format!("pinlane+{hash:021x}"))?;
        let (path, flags) = (
            format!("/{}", membership.name),
            OFlag::O_RDWR | OFlag::O_CREAT,
        );
        let object = shm_open(path.as_str(), flags, Mode::S_IRUSR | Mode::S_IWUSR)
            .map_err(|errno| failure(format_args!("open shared memory {path:?}"), errno))?;
        let status = || fstat(&object).map_err(|errno| failure("inspect a segment", errno));
        if status()?.st_uid != own_uid() {
            bail!(
                PermissionDenied,
                "shared memory {path:?} belongs to another user"
            );
        }
        if status()?.st_size == 0 {
            // macOS sizes an object once, so of two that race the first one decides.
            let _ = nix::unistd::ftruncate(&object, len as libc::off_t);
        }
        let Some(len) = NonZeroUsize::new(status()?.st_size as usize) else {
            bail!(OutOfMemory, "cannot size shared memory to {len} bytes");
        };
        Ok(Self {
            writable: View::map(&object, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?,
            readable: View::map(&object, len, ProtFlags::PROT_READ)?,
            _membership: membership,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.writable.len
    }

    pub(crate) fn writable(&self) -> *mut u8 {
        self.writable.start.as_ptr().cast()
    }

    pub(crate) fn readable(&self) -> *const u8 {
        self.readable.start.as_ptr().cast()
    }

    /// The pages come from swap-backed memory at their first use, which cannot fault.
    pub(crate) fn reserve(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    pub(crate) fn expose(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_lasts_until_its_last_user_leaves() {
        let key = crate::os::names::random().unwrap().into();
        let join = |len| StoreMemory::join(key, len).unwrap();
        // SAFETY: the byte is mapped, and only this thread uses it.
        let last_byte = |memory: &StoreMemory| unsafe { memory.readable().add(65535).read() };
        let (first, second) = (join(1 << 16), join(1 << 20));
        // SAFETY: as above.
        unsafe { first.writable().add(65535).write(7) };
        drop(first);
        assert_eq!((second.len(), last_byte(&join(1 << 16))), (1 << 16, 7));
        drop(second);
        assert_eq!(last_byte(&join(1 << 16)), 0);
    }
}
