//! Names in `/dev/shm`, and the sweep of those whose creator is gone.
//!
//! Whatever we name has an entry from [`names::fresh`] that its creator keeps locked. A user's own
//! name is a hard link to that entry, which proves it ours without a header in the data. A socket
//! path is noted inside an entry of its own.

use super::segment::open_by_name;
use super::{Handle, Origin, failure, own_uid, socket_path};
use crate::error::{ErrorKind, Result, bail};
use crate::os::names;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Only Linux shows its shared-memory objects as files.
pub(super) const CAN_LIST_NAMES: bool = cfg!(target_os = "linux");
pub(super) const OPEN_FLAGS: OFlag = if CAN_LIST_NAMES {
    OFlag::O_NONBLOCK
} else {
    OFlag::empty()
};
pub(super) const DIRECTORY: &str = "/dev/shm";
/// Ends the name of an entry that notes a socket path.
const SOCKET_NOTE: &str = ".sock";

/// Keeps a name alive, and removes it when dropped.
#[derive(Debug)]
pub(crate) struct NameLock {
    name: String,
    alias: Option<String>,
    lock: Option<Handle>,
    origin: Origin,
}

impl NameLock {
    /// Creates an empty object under a fresh name.
    pub(super) fn create() -> Result<Self> {
        Self::create_with_suffix("")
    }

    fn create_with_suffix(suffix: &str) -> Result<Self> {
        // A sweep may take the name between its creation and its lock; then another is tried.
        for _ in 0..100 {
            let name = names::fresh()? + suffix;
            let handle = open_by_name(&name, OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL)?;
            let kept = !CAN_LIST_NAMES
                || try_lock(&handle) && fstat(&handle).is_ok_and(|status| status.st_nlink > 0);
            let mut created = Self::unlocked(&name);
            created.lock = Some(handle);
            if kept {
                return Ok(created);
            }
        }
        bail!(Io, "cannot lock a new name in {DIRECTORY}")
    }

    pub(super) fn unlocked(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            alias: None,
            lock: None,
            origin: Origin::here(),
        }
    }

    /// Lets the sweep find a socket path after a kill.
    pub(super) fn note_socket(path: &Path) -> Option<Self> {
        let note = Self::create_with_suffix(SOCKET_NOTE).ok()?;
        nix::unistd::write(note.lock.as_ref()?, path.as_os_str().as_bytes()).ok()?;
        Some(note)
    }

    /// Gives the object the user's name too.
    pub(super) fn add_alias(&mut self, alias: &str) -> Result<()> {
        // Another process may be sweeping the stale holder of this name right now.
        for _ in 0..20 {
            match std::fs::hard_link(path_of(&self.name), path_of(alias)) {
                Ok(()) => {
                    self.alias = Some(alias.to_owned());
                    return Ok(());
                }
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                    if sweep()?.is_empty() {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                }
                Err(error) => return Err(crate::Error::from(error).context(alias)),
            }
        }
        bail!(AlreadyExists, "the name {alias:?} is in use")
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        // Another library may have removed the alias, and the name may be someone else's by now.
        if let (Some(alias), Some(lock)) = (&self.alias, &self.lock)
            && is_same_file(lock, alias)
        {
            unlink(alias);
        }
        unlink(&self.name);
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

pub(super) fn unlink(name: &str) -> bool {
    nix::sys::mman::shm_unlink(format!("/{name}").as_str()).is_ok()
}

/// Takes the kernel's lock on a file unless another descriptor has it. Closing releases it.
pub(super) fn try_lock(handle: &Handle) -> bool {
    // SAFETY: the descriptor is open. nix's wrapper would unlock on drop, even in a forked child.
    unsafe { libc::flock(handle.as_fd().as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) == 0 }
}

fn is_same_file(handle: &Handle, name: &str) -> bool {
    let named = std::fs::symlink_metadata(path_of(name));
    fstat(handle).is_ok_and(|open| named.is_ok_and(|named| named.ino() == open.st_ino))
}

fn list_names() -> Result<Vec<String>> {
    match std::fs::read_dir(DIRECTORY) {
        Ok(entries) => Ok(entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => {
            let errno = nix::errno::Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO));
            Err(failure(format_args!("list {DIRECTORY}"), errno))
        }
    }
}

/// Removes this user's names that no living process holds, and returns them.
pub(crate) fn sweep() -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for name in list_names()? {
        let note = name.strip_suffix(SOCKET_NOTE);
        if !names::is_fresh(note.unwrap_or(&name)) {
            continue;
        }
        let handle = match open_by_name(&name, OFlag::O_RDONLY) {
            Ok(handle) => handle,
            Err(error) if error.kind() == ErrorKind::ResourceLimit => return Err(error),
            Err(_) => continue,
        };
        let Ok(status) = fstat(&handle) else { continue };
        if status.st_uid != own_uid() || !try_lock(&handle) {
            continue;
        }
        if note.is_some() {
            let mut path = [0; libc::PATH_MAX as usize];
            let len = nix::unistd::read(&handle, &mut path).unwrap_or(0);
            let path = Path::new(OsStr::from_bytes(&path[..len]));
            if socket_path::remove_if_stale(path) {
                removed.push(path.display().to_string());
            }
        }
        // The alias goes first, since without our entry nothing would mark it as ours.
        if fstat(&handle).is_ok_and(|status| status.st_nlink > 1) {
            let mut aliases = list_names()?;
            aliases.retain(|other| *other != name && is_same_file(&handle, other) && unlink(other));
            removed.append(&mut aliases);
        }
        if unlink(&name) {
            removed.push(name);
        }
    }
    Ok(removed)
}
