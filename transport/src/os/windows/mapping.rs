//! Views of sections, and how much memory there is.

use super::{Handle, Outcome, check, failure, last_error};
use crate::error::{Result, bail};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use windows_sys::Win32::System::Memory::{
    FILE_MAP_WRITE, MEM_COMMIT, MEM_RESET, MEMORY_BASIC_INFORMATION, MEMORY_MAPPED_VIEW_ADDRESS,
    MapViewOfFile, PAGE_READONLY, PAGE_READWRITE, UnmapViewOfFile, VirtualAlloc, VirtualProtect,
    VirtualQuery, VirtualUnlock,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

/// The same on every processor that Windows runs on.
pub(crate) fn page_size() -> usize {
    4096
}

/// The bytes that can still be committed, and who sets that bound.
pub(crate) fn available_memory() -> Option<(usize, &'static str)> {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ..Default::default()
    };
    // SAFETY: the struct states its own size.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).ok()?;
    // Wine answers with zeros while another thread is making the first call.
    let available = (status.ullTotalPageFile > 0).then_some(status.ullAvailPageFile)?;
    Some((available.try_into().ok()?, "the machine"))
}

/// A whole segment, mapped for reading and writing. It keeps the pages, but not their name.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(section: &Handle, len: usize) -> Result<Self> {
        if len == 0 {
            bail!(InvalidData, "cannot map a segment of 0 bytes");
        }
        Self::view(section, len).map_err(|code| failure(format_args!("map {len} bytes"), code))
    }

    /// A length of zero maps all of the section.
    fn view(section: &Handle, len: usize) -> Outcome<Self> {
        // SAFETY: the system picks the address, so nothing that exists is replaced.
        let view = unsafe { MapViewOfFile(section.raw(), FILE_MAP_WRITE, 0, 0, len) };
        let start = view.Value.cast::<u8>();
        if start.is_null() {
            return Err(last_error());
        }
        Ok(Self { start, len })
    }

    /// The bytes at the start of a section that can be touched, which are always whole pages.
    pub(super) fn measure(section: &Handle) -> Result<usize> {
        let whole = Self::view(section, 0).map_err(|code| failure("inspect a segment", code))?;
        let mut region = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: the buffer has the stated size.
        unsafe { VirtualQuery(whole.start.cast(), &mut region, size_of_val(&region)) };
        Ok(match region.State {
            MEM_COMMIT => region.RegionSize,
            _ => 0,
        })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Allows or forbids writes through this view.
    pub(crate) fn set_writable(&self, on: bool) -> Result<()> {
        let (access, mut former) = (if on { PAGE_READWRITE } else { PAGE_READONLY }, 0);
        // SAFETY: the range is this view, and it stays readable.
        check(unsafe { VirtualProtect(self.start.cast(), self.len, access, &mut former) })
            .map_err(|code| failure("protect a mapping", code))
    }

    /// Fills the page tables of a range. Only a touch of each page does that here.
    pub(crate) fn prefault(&self, range: Range<usize>) {
        for offset in (range.start..range.end.min(self.len)).step_by(page_size()) {
            // SAFETY: the byte is mapped, and whatever is read is thrown away.
            let byte = unsafe { AtomicU8::from_ptr(self.start.add(offset)) };
            std::hint::black_box(byte.load(Relaxed));
        }
    }

    /// There are no forks here.
    pub(crate) fn keep_in_forks(&self) {}

    /// Lets the system take the whole pages inside `range` without saving them. They count against
    /// the commit limit until the section's last view is gone. Returns the bytes given up.
    ///
    /// # Safety
    /// Nothing may be using those bytes: their values are lost.
    pub(crate) unsafe fn discard(&self, range: Range<usize>) -> usize {
        let page = page_size();
        let pages = range.start.next_multiple_of(page)..range.end - range.end % page;
        if pages.is_empty() || pages.end > self.len {
            return 0;
        }
        // SAFETY: the pages lie inside this mapping, and the caller vouches that they are unused.
        unsafe {
            let start = self.start.add(pages.start).cast();
            if VirtualAlloc(start, pages.len(), MEM_RESET, PAGE_READWRITE).is_null() {
                return 0;
            }
            // Unlocking pages that are not locked takes them out of the working set.
            VirtualUnlock(start, pages.len());
        }
        pages.len()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let view = MEMORY_MAPPED_VIEW_ADDRESS {
            Value: self.start.cast(),
        };
        // SAFETY: every view of the mapping keeps it alive, so none is left.
        unsafe { UnmapViewOfFile(view) };
    }
}
