//! Shared mappings.

use super::page::{huge_page_for, page_size};
use super::{Handle, Origin, failure, fork};
use crate::error::{Result, bail};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;

/// Takes `len` bytes of address space that start on a huge page, if they should and can.
fn aligned_place(len: usize) -> Option<NonNull<libc::c_void>> {
    let huge = huge_page_for(len)?;
    let len = len.checked_next_multiple_of(page_size())?;
    let size = NonZeroUsize::new(len.checked_add(huge)?)?;
    // SAFETY: the kernel picks the address, and what is unmapped lies inside what it gave.
    unsafe {
        let wide = mmap_anonymous(None, size, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE).ok()?;
        let lead = wide.addr().get().wrapping_neg() % huge;
        let start = wide.byte_add(lead);
        if lead > 0 {
            let _ = munmap(wide, lead);
        }
        let _ = munmap(start.byte_add(len), huge - lead);
        Some(start)
    }
}

/// A whole segment, mapped for reading and writing.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
    is_private_in_forks: bool,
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
        let place = aligned_place(len);
        let (address, flags) = match place {
            Some(place) => (
                Some(place.addr()),
                MapFlags::MAP_SHARED | MapFlags::MAP_FIXED,
            ),
            None => (None, MapFlags::MAP_SHARED),
        };
        // SAFETY: either the kernel picks the address, or only our own placeholder is replaced. After
        // a failure the placeholder may be gone and its range reused, so it is left alone.
        let start = unsafe { mmap(address, size, access, flags, handle, 0) }
            .map_err(|errno| failure(format_args!("map {len} bytes"), errno))?;
        Ok(Self {
            start: start.cast(),
            len,
            origin: handle.origin(),
            is_private_in_forks: false,
        })
    }

    /// `handle` must be the one that was mapped.
    pub(super) fn private_in_forks(mut self, handle: &Handle) -> Result<Self> {
        // SAFETY: this is the mapping of that file, and the destructor takes it off the list.
        unsafe { fork::add_private_mapping(handle, self.as_ptr(), self.len) }
            .map_err(|errno| failure(format_args!("map {} bytes", self.len), errno))?;
        self.is_private_in_forks = true;
        Ok(self)
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Allows or forbids writes through this mapping.
    pub(crate) fn set_writable(&self, on: bool) -> Result<()> {
        let mut access = ProtFlags::PROT_READ;
        access.set(ProtFlags::PROT_WRITE, on);
        // SAFETY: the range is this mapping, and it stays readable.
        unsafe { mprotect(self.start.cast(), self.len, access) }
            .map_err(|errno| failure("protect a mapping", errno))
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

    /// Keeps the mapping in forked children. A driver that pins memory may have switched that off.
    pub(crate) fn keep_in_forks(&self) {
        // SAFETY: this is the state in which the mapping was made.
        #[cfg(target_os = "linux")]
        unsafe {
            self.advise(0..self.len, libc::MADV_DOFORK)
        };
    }

    /// Puts one huge page behind `range`, some page of which must exist. False if the kernel refuses,
    /// as those before 6.1 do.
    #[cfg(target_os = "linux")]
    pub(super) fn collapse(&self, range: Range<usize>) -> bool {
        const MADV_COLLAPSE: libc::c_int = 25;
        // SAFETY: collapsing changes no byte.
        unsafe { self.advise(range, MADV_COLLAPSE) }
    }

    /// Frees the whole pages inside `range`, also for forked children that still map them. Unlike
    /// truncation this cannot make another process fault.
    ///
    /// Returns the bytes freed. That is zero where the kernel refuses, as gVisor and macOS do; the
    /// pages then stay until the segment's last mapping and descriptor are gone.
    ///
    /// # Safety
    /// Nothing may be using those bytes: they turn to zeros.
    pub(crate) unsafe fn discard(&self, _range: Range<usize>) -> usize {
        #[cfg(target_os = "linux")]
        {
            let page = page_size();
            let pages = _range.start.next_multiple_of(page).._range.end - _range.end % page;
            // SAFETY: the caller vouches that the bytes are unused.
            if unsafe { self.advise(pages.clone(), libc::MADV_REMOVE) } {
                return pages.len();
            }
        }
        0
    }

    /// # Safety
    /// The advice must not break a view of the range.
    #[cfg(target_os = "linux")]
    unsafe fn advise(&self, range: Range<usize>, advice: libc::c_int) -> bool {
        if range.is_empty() || range.end > self.len {
            return false;
        }
        // SAFETY: the range lies inside this mapping; the caller vouches for the advice.
        unsafe { libc::madvise(self.as_ptr().add(range.start).cast(), range.len(), advice) == 0 }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.origin.is_here() {
            if self.is_private_in_forks {
                fork::remove_private_mapping(self.as_ptr());
            }
            // SAFETY: every view of the mapping keeps it alive, so none is left.
            let _ = unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}
