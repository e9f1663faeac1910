//! Store memory on Linux: a System V segment that is marked for removal as soon as it is made.
//!
//! The kernel frees such a segment with its last mapping, and until then lets any process of the
//! user attach it. A file in `/dev/shm` would keep its pages after a kill, and a memfd could be had
//! only from a peer that is running.
//!
//! A removed segment has no key, so its name lies in its first bytes, and joiners look for it in
//! the kernel's list. Processes that race to create a name hold an election: each proposes a
//! segment, rejects the other proposals that it finds, and chooses its own unless that was rejected
//! first. Of any two, the later one sees the earlier, so at most one is chosen, and nobody waits.

use crate::error::{Error, Result, error};
use crate::os::unix::{failure, own_uid, page_size};
use crate::os::{STORE_PREFIX, names};
use crate::step::Step;
use nix::errno::Errno;
use std::ops::Range;
use std::ptr::{null_mut, without_provenance};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

const LIST: &str = "/proc/sysvipc/shm";

// A segment is known as a store's by its mode and by the low bits of its size. The bits above
// those, up to GRANULE, come from its name, so that a joiner need not attach every store.
const MODE: libc::c_int = 0o700;
const SIGNATURE: usize = 0xa7d;
const SIGNATURE_SPAN: usize = 1 << 12;
const GRANULE: usize = 2 << 20;

/// The start of a segment.
#[repr(C)]
struct Ballot {
    key: [AtomicU64; 2],
    /// 0 until the key is written, then PROPOSED, then CHOSEN or REJECTED for good.
    state: AtomicU64,
}
const _: () = assert!(size_of::<Ballot>() <= STORE_PREFIX);

const PROPOSED: u64 = 1;
const CHOSEN: u64 = 2;
const REJECTED: u64 = 3;

/// A store's segment in the kernel's list.
struct Listed {
    id: libc::c_int,
    size: usize,
    attachments: u64,
    bytes: usize,
}

/// The stores that this user made.
fn list() -> Result<Vec<Listed>> {
    let text = std::fs::read_to_string(LIST)
        .map_err(|cause| Error::from(cause).context(format_args!("cannot read {LIST}")))?;
    let parse = |line: &str| {
        // key shmid perms size cpid lpid nattch uid gid cuid cgid atime dtime ctime rss swap
        let words: Vec<&str> = line.split_whitespace().collect();
        let number = |column: usize| words.get(column)?.parse::<usize>().ok();
        let mode = libc::c_int::from_str_radix(words.get(2)?, 8).ok()?;
        let listed = Listed {
            id: number(1)?.try_into().ok()?,
            size: number(3)?,
            attachments: number(6)? as u64,
            bytes: number(14)? + number(15)?,
        };
        let is_store = mode & 0o777 == MODE && listed.size % SIGNATURE_SPAN == SIGNATURE;
        (is_store && number(9)? == own_uid() as usize).then_some(listed)
    };
    Ok(text.lines().filter_map(parse).collect())
}

/// The bytes in all of this user's stores.
pub(crate) fn store_bytes() -> Option<usize> {
    Some(list().ok()?.iter().map(|store| store.bytes).sum())
}

/// Removes the empty segments of creators that were killed before they could attach them. A living
/// creator whose segment is taken makes another.
pub(crate) fn sweep_stores() -> Vec<String> {
    let mut stores = list().unwrap_or_default();
    stores.retain(|store| store.attachments == 0 && store.bytes == 0 && remove(store.id));
    let describe = |store: &Listed| format!("System V segment {}", store.id);
    stores.iter().map(describe).collect()
}

fn remove(id: libc::c_int) -> bool {
    // SAFETY: this command reads no buffer, and existing mappings stay valid.
    unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) == 0 }
}

/// What one page table of eight-byte entries maps.
fn huge_page() -> usize {
    page_size() * (page_size() / 8)
}

/// One mapping of a whole segment.
#[derive(Debug)]
struct View {
    start: *mut u8,
    size: usize,
}

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// `None` if the segment has gone since it was listed or made.
    fn attach(id: libc::c_int, size: usize, flags: libc::c_int) -> Result<Option<Self>> {
        // SAFETY: without SHM_REMAP the call refuses an address that is in use.
        let attach = |at| Errno::result(unsafe { libc::shmat(id, without_provenance(at), flags) });
        let start = match attach(free_huge_boundary(size)).or_else(|_| attach(0)) {
            Ok(start) => start.cast(),
            Err(Errno::EINVAL | Errno::EIDRM | Errno::EACCES) => return Ok(None),
            Err(errno) => return Err(failure(format_args!("map {size} bytes"), errno)),
        };
        let view = Self { start, size };
        // SAFETY: all zeros is a valid buffer, which outlives the call.
        let status = unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            libc::shmctl(id, libc::IPC_STAT, &mut status);
            status
        };
        // The number may have passed to another segment.
        if status.shm_segsz != size || status.shm_perm.cuid != own_uid() {
            return Ok(None);
        }
        // A core dump would commit every page.
        let _ = view.advise(0..size, libc::MADV_DONTDUMP);
        Ok(Some(view))
    }

    fn ballot(&self) -> &Ballot {
        // SAFETY: the segment is longer than a ballot and starts on a page; any bytes are atomics.
        unsafe { &*self.start.cast() }
    }

    /// Only for advice that changes no byte.
    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> nix::Result<()> {
        assert!(range.start <= range.end && range.end <= self.size);
        // SAFETY: the range lies inside this mapping.
        let code =
            unsafe { libc::madvise(self.start.add(range.start).cast(), range.len(), advice) };
        Errno::result(code).map(drop)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps it alive. A forked child has its own copy.
        unsafe { libc::shmdt(self.start.cast()) };
    }
}

/// An address on a huge page at which `size` bytes were free just now, or 0.
fn free_huge_boundary(size: usize) -> usize {
    let wide = size.saturating_add(huge_page());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel picks the address, and only that mapping is removed.
    unsafe {
        match libc::mmap(null_mut(), wide, libc::PROT_NONE, flags, -1, 0) {
            libc::MAP_FAILED => 0,
            start => {
                libc::munmap(start, wide);
                start.addr().next_multiple_of(huge_page())
            }
        }
    }
}

/// The zeroed memory of a store, mapped once for writing and once for reading only.
#[derive(Debug)]
pub(crate) struct StoreMemory {
    id: libc::c_int,
    writable: View,
    readable: View,
}

impl StoreMemory {
    /// Joins the memory that has this key, or makes it, at least `len` bytes long.
    pub(crate) fn join(key: u128, len: usize) -> Result<Self> {
        let key = [key as u64, (key >> 64) as u64];
        let low_bits = (key[0] as usize % GRANULE) & !(SIGNATURE_SPAN - 1) | SIGNATURE;
        sweep_stores();
        if let Some(chosen) = Self::find(key, low_bits, None)? {
            return Ok(chosen);
        }
        for round in 1..=200 {
            if let Some(own) = Self::create(len.next_multiple_of(GRANULE) + low_bits)? {
                let ballot = own.writable.ballot();
                ballot.key[0].store(key[0], SeqCst);
                ballot.key[1].store(key[1], SeqCst);
                ballot.state.store(PROPOSED, SeqCst);
                Step::StoreProposed.reached();
                if let Some(chosen) = Self::find(key, low_bits, Some(own.id))? {
                    return Ok(chosen);
                }
                let choose = ballot
                    .state
                    .compare_exchange(PROPOSED, CHOSEN, SeqCst, SeqCst);
                if choose.is_ok() {
                    return Ok(own);
                }
            }
            // Rivals that keep rejecting each other must fall out of step.
            std::thread::sleep(Duration::from_micros(names::random()? % (500 * round)));
            if let Some(chosen) = Self::find(key, low_bits, None)? {
                return Ok(chosen);
            }
        }
        Err(error!(Io, "cannot attach a new System V segment"))
    }

    /// The chosen segment of this key. A process that has made a `proposal` rejects the others.
    fn find(key: [u64; 2], low_bits: usize, proposal: Option<i32>) -> Result<Option<Self>> {
        for Listed { id, size, .. } in list()? {
            if size % GRANULE != low_bits || Some(id) == proposal {
                continue;
            }
            let Some(found) = Self::attach(id, size)? else {
                continue;
            };
            let Ballot { key: theirs, state } = found.writable.ballot();
            if state.load(SeqCst) == 0 || theirs.each_ref().map(|word| word.load(SeqCst)) != key {
                continue;
            }
            if proposal.is_some() {
                let _ = state.compare_exchange(PROPOSED, REJECTED, SeqCst, SeqCst);
            }
            if state.load(SeqCst) == CHOSEN {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// `None` if a sweep took the segment.
    fn create(size: usize) -> Result<Option<Self>> {
        // SAFETY: the call takes integers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, size, MODE | libc::SHM_NORESERVE) };
        let id = Errno::result(id).map_err(|errno| match errno {
            Errno::EINVAL | Errno::ENOSPC => error!(
                OutOfMemory,
                "a System V segment of {size} bytes passes kernel.shmmax, shmall or shmmni"
            ),
            _ => failure(format_args!("create a segment of {size} bytes"), errno),
        })?;
        Step::StoreCreated.reached();
        let made = Self::attach(id, size);
        remove(id);
        made
    }

    fn attach(id: libc::c_int, size: usize) -> Result<Option<Self>> {
        let Some(writable) = View::attach(id, size, 0)? else {
            return Ok(None);
        };
        let readable = View::attach(id, size, libc::SHM_RDONLY)?;
        Ok(readable.map(|readable| Self {
            id,
            writable,
            readable,
        }))
    }

    pub(crate) fn len(&self) -> usize {
        self.writable.size - self.writable.size % GRANULE
    }

    pub(crate) fn writable(&self) -> *mut u8 {
        self.writable.start
    }

    pub(crate) fn readable(&self) -> *const u8 {
        self.readable.start
    }

    /// Commits whole pages, in huge ones where the kernel has them. Others may be writing there.
    pub(crate) fn reserve(&self, range: Range<usize>) -> Result<()> {
        const MADV_COLLAPSE: libc::c_int = 25;
        let populate = |range| self.writable.advise(range, libc::MADV_POPULATE_WRITE);
        let huge = huge_page();
        // Also a huge page that this range completes: in a System V mapping a reader faults once
        // for every small page, since the kernel does not map its neighbours with it.
        for start in (range.start - range.start % huge..range.end).step_by(huge) {
            // A huge page needs one small page to start from.
            if start + huge > range.end
                || populate(start..start + page_size()).is_err()
                || self
                    .writable
                    .advise(start..start + huge, MADV_COLLAPSE)
                    .is_err()
            {
                break;
            }
        }
        match populate(range.clone()) {
            Err(Errno::ENOMEM | Errno::EFAULT) => {
                Err(error!(OutOfMemory, "cannot commit {} bytes", range.len()))
            }
            // Before 5.14 the first write commits a page. No file system can be full here.
            _ => Ok(()),
        }
    }

    /// Pages that another process has committed need no further step.
    pub(crate) fn expose(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }
}
