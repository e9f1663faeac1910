//! The Linux version.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{Error, ErrorKind, Result};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{mem, ptr};

use super::{Backing, Role};

pub const THREADS_SURVIVE_UNTIL_EXIT: bool = true;

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays valid.
    unsafe { libc::atexit(handler) };
}

/// Pages that are unmapped on drop.
pub struct Pages {
    address: usize,
    len: usize,
}

impl Pages {
    /// Addresses that fault when they are touched.
    pub fn forbidden(len: usize) -> Result<Self> {
        Self::map(
            len,
            libc::PROT_NONE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            -1,
        )
    }

    pub fn private(len: usize) -> Result<Self> {
        Self::map(
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
        )
    }

    pub fn of_file(file: &File, len: usize) -> Result<Self> {
        Self::map(
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
        )
    }

    pub fn address(&self) -> usize {
        self.address
    }

    fn map(len: usize, protection: i32, flags: i32, descriptor: i32) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(Error::last_os_error()),
            address => Ok(Self {
                address: address as usize,
                len,
            }),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping.
        unsafe { libc::munmap(self.address as _, self.len) };
    }
}

/// What another process needs to open a [`Segment`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SegmentKey {
    pub pid: u32,
    descriptor: u32,
    nonce: u64,
}

/// Zeroed shared memory without a name in any file system, which goes with its last user.
///
/// Each role holds a record lock on a byte of its own. Those end with their process, even before it
/// is reaped, and a forked child does not inherit them.
pub struct Segment {
    pub pages: Pages,
    pub key: SegmentKey,
    file: File,
}

impl Segment {
    pub fn create(len: usize, nonce: u64) -> Result<Self> {
        let name = CString::new(format!("sim-cuda-{nonce:x}"))?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(len as u64)?;
        let key = SegmentKey {
            pid: std::process::id(),
            descriptor: descriptor as u32,
            nonce,
        };
        Self::attach(file, key, len, Role::Creator)
    }

    /// Fails once the creator has dropped the segment or ended.
    pub fn open(key: SegmentKey, len: usize) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", key.pid, key.descriptor);
        if fs::read_link(&path)? != Path::new(&format!("/memfd:sim-cuda-{:x} (deleted)", key.nonce))
        {
            return Err(ErrorKind::NotFound.into());
        }
        Self::attach(
            File::options().read(true).write(true).open(path)?,
            key,
            len,
            Role::Guest,
        )
    }

    /// Whether another living process has the segment open in this role.
    pub fn is_held_by(&self, role: Role) -> bool {
        lock(&self.file, libc::F_GETLK, libc::F_WRLCK, role)
            .is_ok_and(|found| found != libc::F_UNLCK)
    }

    /// Gives up the creator's role now, although the pages stay mapped.
    pub fn withdraw(&self) {
        let _ = lock(&self.file, libc::F_SETLK, libc::F_UNLCK, Role::Creator);
    }

    fn attach(file: File, key: SegmentKey, len: usize, role: Role) -> Result<Self> {
        lock(&file, libc::F_SETLK, libc::F_RDLCK, role)?;
        Ok(Self {
            pages: Pages::of_file(&file, len)?,
            key,
            file,
        })
    }
}

fn lock(file: &File, command: i32, kind: i32, role: Role) -> Result<i32> {
    // SAFETY: the struct holds only integers.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, role as _, 1);
    // SAFETY: both commands take a pointer to such a struct.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(Error::last_os_error()),
    }
}

/// `None` unless the whole range is mapped and readable. Slow.
pub fn backing(address: usize, len: usize) -> Option<Backing> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let mut backing = Backing {
        writable: true,
        on_disk: false,
        identity: 0,
    };
    let mut next = address;
    for line in String::from_utf8_lossy(&maps).lines() {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (start, end) = (
            usize::from_str_radix(start, 16).ok()?,
            usize::from_str_radix(end, 16).ok()?,
        );
        if !(start..end).contains(&next) {
            continue;
        }
        let (access, inode) = (fields.next()?, fields.nth(2)?);
        access.starts_with('r').then_some(())?;
        if next == address {
            backing.identity = inode.parse().ok()?;
        }
        backing.writable &= access.contains('w');
        backing.on_disk |= access.ends_with('s') && is_on_disk(fields.next().unwrap_or("").trim());
        next = end;
        if next >= address.checked_add(len)? {
            return Some(backing);
        }
    }
    None
}

fn is_on_disk(path: &str) -> bool {
    if ["/memfd:", "/SYSV", "/dev/", "["]
        .iter()
        .any(|prefix| path.starts_with(prefix))
    {
        return false;
    }
    // The directory, because the file's name may be gone.
    let Some(Ok(directory)) = Path::new(path)
        .parent()
        .map(|path| CString::new(path.as_os_str().as_bytes()))
    else {
        return false;
    };
    // SAFETY: the struct holds only integers, and the path is a C string.
    unsafe {
        let mut facts: libc::statfs = mem::zeroed();
        libc::statfs(directory.as_ptr(), &raw mut facts) == 0
            && facts.f_type != libc::TMPFS_MAGIC as _
    }
}

/// Whether anything is mapped over the whole range. Quick.
pub fn is_mapped(address: usize, len: usize) -> bool {
    // SAFETY: neither call touches the memory; this kind of msync only checks the range.
    unsafe {
        let slack = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::msync((address - slack) as _, len + slack, libc::MS_ASYNC) == 0
    }
}

/// Whether forked children get the range. One that is not whole pages is left alone.
pub fn set_inherited(address: usize, len: usize, is_inherited: bool) {
    let advice = match is_inherited {
        true => libc::MADV_DOFORK,
        false => libc::MADV_DONTFORK,
    };
    // SAFETY: neither call changes anything that this process can see.
    unsafe {
        if len.is_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize) {
            libc::madvise(address as _, len, advice);
        }
    }
}
