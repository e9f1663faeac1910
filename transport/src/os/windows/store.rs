//! The memory of a store: a named section that is reserved whole, and committed as it fills. The
//! system frees it with its last handle and view.

use super::user::OwnerOnly;
use super::{Handle, failure, last_error, wide};
use crate::error::Result;
use crate::os::names;
use std::ops::Range;
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_READ, FILE_MAP_WRITE, MEM_COMMIT,
    MEMORY_BASIC_INFORMATION, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile, PAGE_PROTECTION_FLAGS,
    PAGE_READONLY, PAGE_READWRITE, SEC_RESERVE, UnmapViewOfFile, VirtualAlloc, VirtualQuery,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

/// The sections cannot be listed.
pub(crate) fn store_bytes() -> Option<usize> {
    None
}

/// No section outlives its processes.
pub(crate) fn sweep_stores() -> Vec<String> {
    Vec::new()
}

/// The most that a store can hold.
pub(crate) fn largest_store() -> usize {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ..Default::default()
    };
    // SAFETY: the struct states its own size.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    // Wine answers with zeros while another thread is making the first call.
    usize::try_from(status.ullTotalPhys).map_or(usize::MAX, |bytes| bytes.max(1 << 30))
}

/// One mapping of a whole section.
#[derive(Debug)]
struct View(*mut u8);

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    fn map(section: &Handle, access: FILE_MAP) -> Result<Self> {
        // SAFETY: the system picks the address.
        let start = unsafe { MapViewOfFile(section.raw(), access, 0, 0, 0) }.Value;
        if start.is_null() {
            return Err(failure("map a store", last_error()));
        }
        Ok(Self(start.cast()))
    }

    /// Adds up the view's committed and reserved regions.
    fn measure(&self) -> usize {
        let mut len = 0;
        loop {
            let mut region = MEMORY_BASIC_INFORMATION::default();
            let address = self.0.wrapping_add(len).cast();
            // SAFETY: the buffer has the stated size, and any address may be asked about.
            unsafe { VirtualQuery(address, &mut region, size_of_val(&region)) };
            if region.AllocationBase != self.0.cast() {
                return len;
            }
            len += region.RegionSize;
        }
    }

    fn commit(&self, range: Range<usize>, access: PAGE_PROTECTION_FLAGS) -> Result<()> {
        let (start, len) = (self.0.wrapping_add(range.start).cast(), range.len());
        // SAFETY: committing changes no byte, and fails for a range that leaves the view.
        if unsafe { VirtualAlloc(start, len, MEM_COMMIT, access) }.is_null() {
            return Err(failure(format_args!("commit {len} bytes"), last_error()));
        }
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let view = MEMORY_MAPPED_VIEW_ADDRESS {
            Value: self.0.cast(),
        };
        // SAFETY: whatever points into the mapping keeps it alive.
        unsafe { UnmapViewOfFile(view) };
    }
}

/// The zeroed memory of a store, mapped once for writing and once for reading only.
#[derive(Debug)]
pub(crate) struct StoreMemory {
    writable: View,
    readable: View,
    len: usize,
    /// Keeps the name.
    _section: Handle,
}

impl StoreMemory {
    /// Joins the memory that has this key, or makes it, at least `len` bytes long.
    pub(crate) fn join(key: u128, len: usize) -> Result<Self> {
        let owner = OwnerOnly::new()?;
        let name = wide(&format!("{}store.{key:032x}", names::OWN_PREFIX));
        // SAFETY: what the pointers point at outlives the call, and the result is a new handle.
        let section = unsafe {
            Handle::own(CreateFileMappingW(
                INVALID_HANDLE_VALUE,
                &owner.attributes(),
                PAGE_READWRITE | SEC_RESERVE,
                (len as u64 >> 32) as u32,
                len as u32,
                name.as_ptr(),
            ))
        }
        .map_err(|code| failure(format_args!("create a section of {len} bytes"), code))?;
        let writable = View::map(&section, FILE_MAP_WRITE)?;
        Ok(Self {
            len: writable.measure(),
            writable,
            readable: View::map(&section, FILE_MAP_READ)?,
            _section: section,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn writable(&self) -> *mut u8 {
        self.writable.0
    }

    pub(crate) fn readable(&self) -> *const u8 {
        self.readable.0
    }

    /// Commits whole pages. Others may be writing there.
    pub(crate) fn reserve(&self, range: Range<usize>) -> Result<()> {
        self.writable.commit(range, PAGE_READWRITE)
    }

    /// Opens committed pages to both views. Windows has done that already, but Wine has not.
    pub(crate) fn expose(&self, range: Range<usize>) -> Result<()> {
        self.reserve(range.clone())?;
        // Windows may refuse the call on a view that cannot write.
        let _ = self.readable.commit(range, PAGE_READONLY);
        Ok(())
    }
}
