//! POSIX shared-memory objects, by name.

use super::{Handle, failure};
use crate::error::{ErrorKind, Result};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use std::os::fd::OwnedFd;

/// Only Linux shows its shared-memory objects as files, which can be listed, locked and linked.
pub(super) const OBJECTS_ARE_FILES: bool = cfg!(target_os = "linux");
/// Where the files that mark names as ours lie. On Linux the objects lie there too.
pub(super) const DIRECTORY: &str = if OBJECTS_ARE_FILES {
    "/dev/shm"
} else {
    "/tmp"
};
/// Creates an object or a file, unless the name is taken.
pub(super) const CREATE: OFlag = OFlag::O_RDWR.union(OFlag::O_CREAT).union(OFlag::O_EXCL);

const OWNER_ONLY: Mode = Mode::S_IRUSR.union(Mode::S_IWUSR);

pub(super) fn open_object(name: &str, flags: OFlag) -> Result<Handle> {
    if OBJECTS_ARE_FILES && !name.contains('/') {
        return open_file(name, flags);
    }
    let path = format!("/{name}");
    open_with(name, flags, || {
        nix::sys::mman::shm_open(path.as_str(), flags, OWNER_ONLY)
    })
}

pub(super) fn unlink_object(name: &str) -> bool {
    nix::sys::mman::shm_unlink(format!("/{name}").as_str()).is_ok()
}

/// Opens a file in [`DIRECTORY`].
pub(super) fn open_file(name: &str, flags: OFlag) -> Result<Handle> {
    // Anyone may write to the directory, so the name may be a stranger's link or FIFO.
    let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let path = path_of(name);
    open_with(name, flags, || nix::fcntl::open(&path, flags, OWNER_ONLY))
}

pub(super) fn unlink_file(name: &str) -> bool {
    std::fs::remove_file(path_of(name)).is_ok()
}

pub(super) fn path_of(name: &str) -> std::path::PathBuf {
    std::path::Path::new(DIRECTORY).join(name)
}

fn open_with(name: &str, flags: OFlag, open: impl Fn() -> nix::Result<OwnedFd>) -> Result<Handle> {
    let handle = Handle::open(open).map_err(|errno| {
        let error = failure(format_args!("open shared memory {name:?}"), errno);
        match errno {
            Errno::EROFS => error.with_kind(ErrorKind::PermissionDenied),
            _ => error,
        }
    })?;
    if flags.contains(OFlag::O_CREAT) {
        // The umask may have taken the owner's own rights away.
        let _ = nix::sys::stat::fchmod(&handle, OWNER_ONLY);
    }
    Ok(handle)
}

/// Whether `name` in [`DIRECTORY`] is the file that `handle` has open.
pub(super) fn is_same_file(handle: &Handle, name: &str) -> bool {
    use std::os::unix::fs::MetadataExt;
    let named = std::fs::symlink_metadata(path_of(name));
    let open = nix::sys::stat::fstat(handle);
    open.is_ok_and(|open| named.is_ok_and(|named| named.ino() == open.st_ino))
}
