//! Shared mappings.

use super::{Handle, Origin, failure};
use crate::error::{Result, bail};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;

pub(crate) fn page_size() -> usize {
    // SAFETY: sysconf only reads a setting.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// A whole segment, mapped for reading and writing.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(handle: &Handle, len: usize) -> Result<Self> {
        let Some(size) = NonZeroUsize::new(len) else {
            bail!(InvalidData, "cannot map a segment of 0 bytes");
        };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe { mmap(None, size, access, MapFlags::MAP_SHARED, handle, 0) }
            .map_err(|errno| failure(format_args!("map {len} bytes"), errno))?;
        Ok(Self {
            start: start.cast(),
            len,
            origin: handle.origin(),
        })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Fills the page tables of a reserved range in one call, which is cheaper than a fault a page.
    /// Kernels before 5.14 refuse, and the first touch does it there.
    pub(crate) fn prefault(&self, _range: Range<usize>) {
        #[cfg(target_os = "linux")]
        {
            let start = _range.start - _range.start % page_size();
            // SAFETY: populating changes no byte.
            unsafe { self.advise(start.._range.end, libc::MADV_POPULATE_WRITE) };
        }
    }

    /// Frees the whole pages inside `range`, also for forked children that still map them.
    /// Unlike truncation this cannot make another process fault.
    ///
    /// # Safety
    /// Nothing may be using those bytes: they turn to zeros.
    pub(crate) unsafe fn discard(&self, _range: Range<usize>) {
        #[cfg(target_os = "linux")]
        {
            let page = page_size();
            let pages = _range.start.next_multiple_of(page).._range.end - _range.end % page;
            // SAFETY: the caller vouches that the bytes are unused.
            unsafe { self.advise(pages, libc::MADV_REMOVE) };
        }
    }

    /// # Safety
    /// The advice must not break a view of the range.
    #[cfg(target_os = "linux")]
    unsafe fn advise(&self, range: Range<usize>, advice: libc::c_int) {
        if range.start < range.end && range.end <= self.len {
            // SAFETY: the range lies inside this mapping; the caller vouches for the advice.
            unsafe { libc::madvise(self.as_ptr().add(range.start).cast(), range.len(), advice) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: every view of the mapping keeps it alive, so none is left.
            let _ = unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}
