//! A store's memory: its header, and the claiming and committing of the bytes behind it.
//!
//! ```text
//! 0              STORE_PREFIX   ROOT         DATA                       committed      len
//! | the platform | Header       | index root | entries and index nodes  | no pages yet |
//! ```
//!
//! All zeros is an empty store, so a joiner never meets one that is half set up.

use super::budget::{SMALL_STEP, Usage, commit_target};
use crate::arena::{BlockOwner, Span};
use crate::error::{ErrorKind, Result, bail, error};
use crate::os::{self, STORE_PREFIX, StoreMemory, names};
use crate::step::Step;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

/// Part of every name, so that releases with different layouts never meet in one store.
const LAYOUT_VERSION: u32 = 1;

pub(super) const ROOT: usize = 4096;
const DATA: usize = 8192;

/// How long a refusal stands before the machine's memory is looked at again.
const RETRY_MILLISECONDS: u64 = 1000;

/// The committed bytes of the stores that this process has open. It stands in for those of all the
/// user's stores where the platform cannot tell them.
static OPEN_BYTES: AtomicUsize = AtomicUsize::new(0);

#[repr(C)]
pub(super) struct Header {
    /// A hash of what the first user said that the store holds; see [`agree`].
    pub identity: AtomicU64,
    /// A hash of the samples that the first audit made.
    pub samples: AtomicU64,
    /// The root of a finished list's index.
    pub list: AtomicU64,
    /// The pages before this offset exist. It only grows.
    committed: AtomicU64,
    /// The bytes from `DATA` on that have been claimed. It only grows.
    pub used: AtomicU64,
    pub entries: AtomicU64,
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    /// A kept sample is next made again once `hits` has reached this, and the system's clock that.
    pub recheck_hits: AtomicU64,
    pub recheck_micros: AtomicU64,
    /// The tokens of the audits that have passed, each at its remainder. One may displace another.
    pub audits: [AtomicU64; 256],
}
const _: () = assert!(STORE_PREFIX + size_of::<Header>() <= ROOT);

/// A hash that fits a word of the header.
pub(super) fn hash(bytes: impl AsRef<[u8]>) -> u64 {
    let wide = names::hash(bytes);
    (wide ^ (wide >> 64)) as u64
}

/// Sets a word of the header unless it is set, and says whether it stands for `hash`.
pub(super) fn agree(word: &AtomicU64, hash: u64) -> bool {
    let hash = hash.max(1);
    let known = word.compare_exchange(0, hash, Relaxed, Relaxed);
    known.err().is_none_or(|known| known == hash)
}

pub(super) struct Space {
    memory: StoreMemory,
    /// The most bytes that this process lets `used` reach.
    limit: usize,
    has_limit: bool,
    /// The part of `committed` that this process has made sure it can reach.
    exposed: AtomicUsize,
    opened: Instant,
    /// In milliseconds since `opened`.
    full_until: AtomicU64,
}

impl Space {
    /// Each `kind` has its own names.
    pub(super) fn join(kind: &str, name: &str, limit: Option<usize>) -> Result<Arc<Self>> {
        names::check(kind, name)?;
        let key = names::hash(format!("{kind} {LAYOUT_VERSION} {name}"));
        let wanted = limit.unwrap_or_else(|| available_memory(0).0 / 2);
        let mut wanted = wanted.min(os::largest_store());
        let memory = loop {
            match StoreMemory::join(key, (DATA + wanted).next_multiple_of(SMALL_STEP)) {
                // The system may limit segments, address space or overcommitment.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && wanted > SMALL_STEP => {
                    wanted /= 4;
                }
                joined => break joined,
            }
        };
        let with_header = |memory: StoreMemory| match memory.len() >= SMALL_STEP {
            true => memory.expose(0..DATA).map(|()| memory),
            false => Err(error!(Protocol, "it has only {} bytes", memory.len())),
        };
        let memory = (memory.and_then(with_header))
            .map_err(|error| error.context(format_args!("opening {kind} {name:?}")))?;
        OPEN_BYTES.fetch_add(DATA, Relaxed);
        Ok(Arc::new(Self {
            limit: limit.unwrap_or(usize::MAX).min(memory.len() - DATA),
            has_limit: limit.is_some(),
            memory,
            exposed: DATA.into(),
            opened: Instant::now(),
            full_until: 0.into(),
        }))
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: `join` exposed these bytes, they are aligned, and any bytes are valid atomics.
        unsafe { &*self.memory.writable().add(STORE_PREFIX).cast() }
    }

    /// Claims `len` zeroed bytes for good, and returns their offset. Their pages exist.
    pub(super) fn claim(&self, len: usize, align: usize) -> Result<usize> {
        let counter = &self.header().used;
        loop {
            let used = counter.load(Relaxed);
            let start = (used as usize).min(self.limit).next_multiple_of(align);
            let end = start.saturating_add(len);
            if end > self.limit {
                // One outsized value does not mean that the store is full.
                if len <= start / 8 {
                    self.note_refusal();
                }
                let limit = self.limit;
                bail!(
                    OutOfMemory,
                    "{len} bytes are wanted, {used} are held, and the limit is {limit}"
                );
            }
            self.commit(DATA + end)?;
            if (counter.compare_exchange_weak(used, end as u64, Relaxed, Relaxed)).is_ok() {
                return Ok(DATA + start);
            }
        }
    }

    /// Makes the pages before `end` exist. Writers that race commit the same pages.
    fn commit(&self, end: usize) -> Result<()> {
        let committed = self.header().committed.load(Acquire) as usize;
        if end <= committed {
            return Ok(());
        }
        if !self.has_room() {
            bail!(OutOfMemory, "the store was refused memory a moment ago");
        }
        let most = (DATA + self.limit).next_multiple_of(SMALL_STEP);
        let target = commit_target(end).min(most).min(self.memory.len());
        let (available, source) = available_memory(committed);
        let usage = Usage {
            available,
            this_store: committed,
            all_stores: (os::store_bytes().unwrap_or(OPEN_BYTES.load(Relaxed))).max(committed),
        };
        let step = target - committed;
        let reserved = match usage.allows(step, self.has_limit) {
            true => self.memory.reserve(committed..target),
            false => Err(error!(
                OutOfMemory,
                "{step} bytes are wanted, {committed} are held, and {source} has {available} available"
            )),
        };
        reserved.inspect_err(|_| self.note_refusal())?;
        Step::StoreReserved.reached();
        self.header().committed.fetch_max(target as u64, Release);
        Ok(())
    }

    fn note_refusal(&self) {
        let now = self.opened.elapsed().as_millis() as u64;
        self.full_until.store(now + RETRY_MILLISECONDS, Relaxed);
    }

    pub(super) fn has_room(&self) -> bool {
        self.opened.elapsed().as_millis() as u64 >= self.full_until.load(Relaxed)
    }

    /// Fails unless this process can reach the `len` bytes at `offset`, which a peer may have named.
    #[inline]
    fn check(&self, offset: usize, len: usize) -> Result<()> {
        match offset >= ROOT && offset.saturating_add(len) <= self.exposed.load(Acquire) {
            true => Ok(()),
            false => self.expose(offset, len),
        }
    }

    #[cold]
    fn expose(&self, offset: usize, len: usize) -> Result<()> {
        let committed = (self.header().committed.load(Acquire) as usize).min(self.memory.len());
        if offset < ROOT || offset.saturating_add(len) > committed {
            bail!(
                Protocol,
                "a store of {committed} bytes refers to {len} bytes at offset {offset}"
            );
        }
        let exposed = self.exposed.load(Acquire);
        if exposed < committed {
            self.memory.expose(exposed..committed)?;
            let before = self.exposed.fetch_max(committed, AcqRel);
            OPEN_BYTES.fetch_add(committed.saturating_sub(before), Relaxed);
        }
        Ok(())
    }

    /// The word at `offset`, which processes may race for.
    #[inline]
    pub(super) fn word(&self, offset: usize) -> Result<&AtomicU64> {
        if !offset.is_multiple_of(8) {
            bail!(Protocol, "a store refers to a word at odd offset {offset}");
        }
        self.check(offset, 8)?;
        // SAFETY: the word is aligned and can be reached for as long as `self` lives.
        Ok(unsafe { AtomicU64::from_ptr(self.memory.writable().add(offset).cast()) })
    }

    /// Bytes of a published entry, in the read-only mapping.
    #[inline]
    pub(super) fn bytes(&self, offset: usize, len: usize) -> Result<&[u8]> {
        self.check(offset, len)?;
        // SAFETY: the bytes can be reached as long as `self` lives, and an entry never changes.
        Ok(unsafe { std::slice::from_raw_parts(self.memory.readable().add(offset), len) })
    }

    /// Claims `len` bytes, lets `fill` write them, and returns their offset.
    pub(super) fn append(
        &self,
        len: usize,
        align: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<usize> {
        let offset = self.claim(len, align)?;
        self.check(offset, len)?;
        Step::StoreClaimed.reached();
        // SAFETY: the bytes can be reached, and only this call knows of them until it returns.
        fill(unsafe { std::slice::from_raw_parts_mut(self.memory.writable().add(offset), len) });
        Ok(offset)
    }
}

/// Where the platform cannot tell, all of the machine's memory that the store does not hold.
fn available_memory(held: usize) -> (usize, &'static str) {
    os::available_memory().unwrap_or((os::largest_store().saturating_sub(held), "the machine"))
}

impl BlockOwner for Space {
    fn release(&self, _: Span) {}

    fn is_read_only(&self) -> bool {
        true
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        OPEN_BYTES.fetch_sub(*self.exposed.get_mut(), Relaxed);
    }
}
