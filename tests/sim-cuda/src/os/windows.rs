//! The Windows version.

use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::null;
use std::sync::Mutex;

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MEM_COMMIT, MEM_RELEASE, MEM_RESERVE,
    MEMORY_BASIC_INFORMATION, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile, OpenFileMappingW,
    PAGE_EXECUTE_READWRITE, PAGE_NOACCESS, PAGE_READWRITE, PAGE_WRITECOPY, UnmapViewOfFile,
    VirtualAlloc, VirtualFree, VirtualQuery,
};

use super::{Backing, Role};

/// By then the system has killed every other thread, whatever locks it held.
pub const THREADS_SURVIVE_UNTIL_EXIT: bool = false;

pub fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> i32;
    }
    // SAFETY: a library's handlers run before it is unloaded.
    unsafe { atexit(handler) };
}

/// Pages that are unmapped on drop.
pub struct Pages {
    address: usize,
    is_view: bool,
}

impl Pages {
    /// Addresses that fault when they are touched.
    pub fn forbidden(len: usize) -> Result<Self> {
        Self::allocate(len, MEM_RESERVE, PAGE_NOACCESS)
    }

    pub fn private(len: usize) -> Result<Self> {
        Self::allocate(len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)
    }

    pub fn of_file(file: &File, len: usize) -> Result<Self> {
        Self::view(&section(file.as_raw_handle(), len, None)?, len)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    fn allocate(len: usize, kind: u32, protection: u32) -> Result<Self> {
        // SAFETY: the system chooses the address, so nothing is replaced.
        let address = unsafe { VirtualAlloc(null(), len, kind, protection) };
        Self::at(address as usize, false)
    }

    fn view(section: &OwnedHandle, len: usize) -> Result<Self> {
        // SAFETY: as above.
        let view = unsafe { MapViewOfFile(section.as_raw_handle(), FILE_MAP_WRITE, 0, 0, len) };
        Self::at(view.Value as usize, true)
    }

    fn at(address: usize, is_view: bool) -> Result<Self> {
        match address {
            0 => Err(Error::last_os_error()),
            _ => Ok(Self { address, is_view }),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let start = self.address as _;
        // SAFETY: this value owns the pages.
        unsafe {
            match self.is_view {
                true => UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: start }),
                false => VirtualFree(start, 0, MEM_RELEASE),
            }
        };
    }
}

/// Creates a section, or opens the one that has the name.
fn section(file: HANDLE, len: usize, name: Option<Vec<u16>>) -> Result<OwnedHandle> {
    let (high, low) = ((len >> 32) as u32, len as u32);
    let name = name.as_ref().map_or(null(), Vec::as_ptr);
    // SAFETY: the name ends with a NUL, and the result is a new handle.
    unsafe {
        own(CreateFileMappingW(
            file,
            null(),
            PAGE_READWRITE,
            high,
            low,
            name,
        ))
    }
}

fn existing_section(name: &[u16]) -> Result<OwnedHandle> {
    // SAFETY: as above.
    unsafe { own(OpenFileMappingW(FILE_MAP_WRITE, 0, name.as_ptr())) }
}

/// # Safety
/// `raw` must be null, or open with no other owner.
unsafe fn own(raw: HANDLE) -> Result<OwnedHandle> {
    match raw.is_null() {
        true => Err(Error::last_os_error()),
        // SAFETY: the caller vouches for it.
        false => Ok(unsafe { OwnedHandle::from_raw_handle(raw) }),
    }
}

/// What another process needs to open a [`Segment`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SegmentKey {
    pub pid: u32,
    unused: u32,
    nonce: u64,
}

impl SegmentKey {
    /// The name of the memory, or of the mark of a role.
    fn name(self, role: Option<Role>) -> Vec<u16> {
        let (pid, nonce, role) = (self.pid, self.nonce, role.map(|role| role as u8));
        let name = format!("sim-cuda-{pid}-{nonce:x}-{role:?}\0");
        name.encode_utf16().collect()
    }
}

/// Zeroed shared memory, which goes with its last user.
///
/// Each role keeps a tiny named section open as its mark. The name goes with its last holder.
pub struct Segment {
    pub pages: Pages,
    pub key: SegmentKey,
    _section: OwnedHandle,
    mark: Mutex<Option<OwnedHandle>>,
}

impl Segment {
    pub fn create(len: usize, nonce: u64) -> Result<Self> {
        let (pid, unused) = (std::process::id(), 0);
        let key = SegmentKey { pid, unused, nonce };
        let section = section(INVALID_HANDLE_VALUE, len, Some(key.name(None)))?;
        Self::attach(section, key, len, Role::Creator)
    }

    /// Fails once the creator has dropped the segment or ended.
    pub fn open(key: SegmentKey, len: usize) -> Result<Self> {
        let segment = Self::attach(existing_section(&key.name(None))?, key, len, Role::Guest)?;
        match segment.is_held_by(Role::Creator) {
            true => Ok(segment),
            false => Err(ErrorKind::NotFound.into()),
        }
    }

    /// Whether a living process has the segment open in this role.
    pub fn is_held_by(&self, role: Role) -> bool {
        existing_section(&self.key.name(Some(role))).is_ok()
    }

    /// Gives up this process's role now, although the pages stay mapped.
    pub fn withdraw(&self) {
        *self.mark.lock().expect("nothing panics under it") = None;
    }

    fn attach(memory: OwnedHandle, key: SegmentKey, len: usize, role: Role) -> Result<Self> {
        let mark = section(INVALID_HANDLE_VALUE, 1, Some(key.name(Some(role))))?;
        Ok(Self {
            pages: Pages::view(&memory, len)?,
            key,
            _section: memory,
            mark: Mutex::new(Some(mark)),
        })
    }
}

/// `None` unless the whole range is mapped and readable.
pub fn backing(address: usize, len: usize) -> Option<Backing> {
    let (mut next, mut backing) = (address, None);
    while next < address.checked_add(len.max(1))? {
        let mut region = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: the buffer has the stated size, and the memory is not touched.
        unsafe { VirtualQuery(next as _, &mut region, size_of_val(&region)) };
        (region.State == MEM_COMMIT && region.Protect != PAGE_NOACCESS).then_some(())?;
        let backing = backing.get_or_insert(Backing {
            writable: true,
            on_disk: false,
            // Windows does not say which section a view is of, so one at the same place looks the same.
            identity: region.AllocationBase as u64,
        });
        backing.writable &=
            region.Protect & (PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE) != 0;
        next = region.BaseAddress as usize + region.RegionSize;
    }
    backing
}

/// Whether anything is mapped over the whole range.
pub fn is_mapped(address: usize, len: usize) -> bool {
    backing(address, len).is_some()
}

/// There are no forks here.
pub fn set_inherited(_address: usize, _len: usize, _is_inherited: bool) {}
