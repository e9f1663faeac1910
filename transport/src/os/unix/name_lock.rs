//! Names that their creator keeps alive, and that the sweep can remove after a kill.
//!
//! Whatever we name has an entry: a file with a name from [`names::fresh`], which its creator keeps
//! locked. On Linux a shared-memory object is its own entry, and a user's name for it is a hard
//! link, which proves it ours without a header in the data. Any other name is written inside an
//! entry of its own, called a note.

use super::flock::try_lock;
use super::shm::{self, CREATE, DIRECTORY, OBJECTS_ARE_FILES};
use super::{Handle, failure};
use crate::error::{Error, Result, bail};
use crate::os::names;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Ends the name of a note that holds a socket's path.
pub(super) const SOCKET_NOTE: &str = ".sock";
/// Ends the name of a note that holds a shared-memory object's name.
pub(super) const OBJECT_NOTE: &str = ".shm";

/// Keeps a name alive, and removes it when dropped.
#[derive(Debug)]
pub(crate) struct NameLock {
    entry: String,
    locked: Handle,
    object: Option<ObjectName>,
}

/// The name of a shared-memory object, where that is not the entry's name.
#[derive(Debug)]
enum ObjectName {
    Linked(String),
    Noted(String),
}

impl NameLock {
    /// Creates and opens an empty object under a fresh name.
    pub(super) fn create_fresh() -> Result<(Handle, Self)> {
        if !OBJECTS_ARE_FILES {
            return Self::create_noted(&names::fresh()?);
        }
        let lock = Self::create_entry("")?;
        // The object is opened again, since a mapping of the locked descriptor would keep the lock.
        Ok((shm::open_object(&lock.entry, OFlag::O_RDWR)?, lock))
    }

    /// Creates and opens an empty object under `name`, on a system where it cannot be an entry.
    pub(super) fn create_noted(name: &str) -> Result<(Handle, Self)> {
        // The note comes first, so that no kill leaves the object unmarked. It must therefore not
        // be written for a name that is somebody else's.
        if shm::open_object(name, OFlag::O_RDONLY).is_ok() {
            bail!(AlreadyExists, "the name {name:?} is in use");
        }
        let mut lock = Self::create_note(OBJECT_NOTE, name.as_bytes())?;
        let object = shm::open_object(name, CREATE)?;
        lock.object = Some(ObjectName::Noted(name.to_owned()));
        Ok((object, lock))
    }

    /// Lets the sweep find a socket's path after a kill.
    pub(super) fn note_socket(path: &Path) -> Option<Self> {
        Self::create_note(SOCKET_NOTE, path.as_os_str().as_bytes()).ok()
    }

    fn create_note(suffix: &str, text: &[u8]) -> Result<Self> {
        let note = Self::create_entry(suffix)?;
        nix::unistd::write(&note.locked, text)
            .map_err(|errno| failure(format_args!("write a note in {DIRECTORY}"), errno))?;
        Ok(note)
    }

    fn create_entry(suffix: &str) -> Result<Self> {
        // A sweep may remove the entry between its creation and its lock; then another is tried.
        for _ in 0..100 {
            let entry = names::fresh()? + suffix;
            let created = Self {
                locked: shm::open_file(&entry, CREATE)?,
                entry,
                object: None,
            };
            if lock_entry(&created.locked) {
                return Ok(created);
            }
        }
        bail!(Io, "cannot lock a new name in {DIRECTORY}")
    }

    /// Gives an object that is its own entry the user's name too. False if the name is taken.
    pub(super) fn try_link(&mut self, name: &str) -> Result<bool> {
        match std::fs::hard_link(shm::path_of(&self.entry), shm::path_of(name)) {
            Ok(()) => {
                self.object = Some(ObjectName::Linked(name.to_owned()));
                Ok(true)
            }
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(Error::from(error).context(name)),
        }
    }

    /// The name under which another process opens the object.
    pub(crate) fn name(&self) -> &str {
        match &self.object {
            Some(ObjectName::Linked(name) | ObjectName::Noted(name)) => name,
            None => &self.entry,
        }
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        if !self.locked.origin().is_here() {
            return;
        }
        match &self.object {
            // Another library may have removed the link, and the name may be someone else's by now.
            Some(ObjectName::Linked(name)) if !shm::is_same_file(&self.locked, name) => {}
            Some(_) => _ = shm::unlink_object(self.name()),
            None => {}
        }
        shm::unlink_file(&self.entry);
    }
}

/// Locks an entry. False if another process has it locked, or has removed it since it was opened.
pub(super) fn lock_entry(entry: &Handle) -> bool {
    try_lock(entry) && fstat(entry).is_ok_and(|status| status.st_nlink > 0)
}

#[cfg(test)]
impl NameLock {
    /// Leaves what a kill of the creator would.
    pub(super) fn abandon(mut self) {
        use std::os::fd::{AsFd, AsRawFd};
        // SAFETY: the descriptor is open.
        unsafe { libc::flock(self.locked.as_fd().as_raw_fd(), libc::LOCK_UN) };
        // The leak sanitizer would report the names.
        (self.entry, self.object) = (String::new(), None);
        std::mem::forget(self);
    }
}
