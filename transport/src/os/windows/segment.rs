//! Sections of the page file. A name goes with the section's last handle and the pages with its
//! last view, so a kill leaves nothing to sweep.

use super::user::OwnerOnly;
use super::{Handle, Mapping, failure, last_error, wide};
use crate::error::{Result, bail};
use crate::os::names;
use std::ptr::null;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use windows_sys::Win32::Foundation::{
    ERROR_ALREADY_EXISTS, ERROR_INVALID_HANDLE, INVALID_HANDLE_VALUE,
};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_READ, FILE_MAP_WRITE, OpenFileMappingW, PAGE_READWRITE, SEC_COMMIT,
};

/// Named sections have no limit of their own.
pub(crate) fn shm_has_room(_bytes: usize) -> bool {
    true
}

/// No name outlives its processes.
pub(crate) fn sweep() -> Result<Vec<String>> {
    Ok(Vec::new())
}

/// Keeps a name alive.
#[derive(Debug)]
pub(crate) struct NameLock {
    name: String,
    _section: Handle,
    _length_note: Option<Handle>,
}

impl NameLock {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }
}

/// A section of fixed length, committed whole from the start.
#[derive(Debug)]
pub(crate) struct Segment {
    handle: Handle,
    len: usize,
}

impl Segment {
    /// Creates a section under a fresh name, which lasts as long as it or the returned lock.
    pub(crate) fn create_named(len: usize) -> Result<(Self, NameLock)> {
        Self::create_locked(names::fresh()?, len, None)
    }

    pub(crate) fn create_anonymous(len: usize) -> Result<Self> {
        Self::create(None, len)
    }

    /// Creates a section under a name of the user's. The system rounds its length up to whole pages,
    /// so a second section, made first, notes the true one.
    pub(crate) fn create_public(name: &str, len: usize) -> Result<(Self, NameLock)> {
        let note = Self::create(Some(&note_name(name)), size_of::<u64>())?;
        noted_len(&note.map()?).store(len as u64, SeqCst);
        Self::create_locked(name.to_owned(), len, Some(note.handle))
    }

    fn create_locked(name: String, len: usize, note: Option<Handle>) -> Result<(Self, NameLock)> {
        let segment = Self::create(Some(&name), len)?;
        let lock = NameLock {
            name,
            _section: segment.handle.clone(),
            _length_note: note,
        };
        Ok((segment, lock))
    }

    fn create(name: Option<&str>, len: usize) -> Result<Self> {
        let (owner, name) = (OwnerOnly::new()?, name.map(wide));
        let (high, low) = ((len as u64 >> 32) as u32, len as u32);
        // SAFETY: what the pointers point at outlives the call, and the result is a new handle.
        let (made, code) = unsafe {
            let raw = CreateFileMappingW(
                INVALID_HANDLE_VALUE,
                &owner.attributes(),
                PAGE_READWRITE | SEC_COMMIT,
                high,
                low,
                name.as_ref().map_or(null(), Vec::as_ptr),
            );
            let code = last_error();
            (Handle::own(raw), code)
        };
        match (made, code) {
            // The second says that an object of another kind has the name.
            (Ok(_), ERROR_ALREADY_EXISTS) | (Err(_), ERROR_INVALID_HANDLE) => {
                bail!(AlreadyExists, "the name is in use")
            }
            (Ok(handle), _) => Ok(Self { handle, len }),
            (Err(_), code) => Err(failure(
                format_args!("reserve {len} bytes of shared memory"),
                code,
            )),
        }
    }

    /// Opens a section of this logon session.
    pub(crate) fn open_named(name: &str) -> Result<Self> {
        let handle = open_by_name(name)?;
        let pages = Mapping::measure(&handle)?;
        let note = open_by_name(&note_name(name)).and_then(|note| Mapping::new(&note, 8));
        let len = match note.map(|note| noted_len(&note).load(SeqCst) as usize) {
            Ok(len) if (1..pages).contains(&len) => len,
            _ => pages,
        };
        Ok(Self { handle, len })
    }

    /// Opens a section that was lent by name.
    pub(crate) fn take_named(name: &str, len: usize) -> Result<Self> {
        names::check_lent(name)?;
        Self::from_handle(open_by_name(name)?, len)
    }

    /// Wraps a handle from the peer, which says that it has `len` bytes.
    pub(crate) fn from_handle(handle: Handle, len: usize) -> Result<Self> {
        match Mapping::measure(&handle)? {
            size if size >= len => Ok(Self { handle, len }),
            size => bail!(
                Protocol,
                "a segment has {size} bytes, but the peer says {len}"
            ),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Creating the section has committed its pages.
    pub(crate) fn reserve(&self) -> Result<()> {
        Ok(())
    }

    pub(crate) fn map(&self) -> Result<Mapping> {
        Mapping::new(&self.handle, self.len)
    }

    /// Windows has no forks, so any mapping will do.
    pub(crate) fn map_private_in_forks(&self) -> Result<Mapping> {
        self.map()
    }
}

fn note_name(name: &str) -> String {
    format!("{}length.{name}", names::OWN_PREFIX)
}

fn noted_len(note: &Mapping) -> &AtomicU64 {
    // SAFETY: a mapping starts at a page, and has at least that one.
    unsafe { AtomicU64::from_ptr(note.as_ptr().cast()) }
}

fn open_by_name(name: &str) -> Result<Handle> {
    let (access, path) = (FILE_MAP_READ | FILE_MAP_WRITE, wide(name));
    // SAFETY: the name ends with a NUL, and the result is a new handle.
    unsafe { Handle::own(OpenFileMappingW(access, 0, path.as_ptr())) }
        .map_err(|code| failure(format_args!("open shared memory {name:?}"), code))
}
