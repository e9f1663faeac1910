//! Arenas that stand alone, with no channel.

use crate::error::{ErrorKind, Result, bail};
use crate::os::{self, Mapping, NameLock, Segment, names};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// Named shared memory with no header, which other libraries can open too.
///
/// The name lasts as long as the creator's handle; the memory, as long as any handle. Opening never
/// confers ownership. Since any process may write at any time, safe access is by copy or by atomic.
///
/// ```
/// # let name = &pinlane::unique_name();
/// let made = pinlane::Arena::create(name, 4096)?;
/// made.write(0, b"hello")?;
///
/// let mut seen = [0; 5];
/// pinlane::Arena::open(name)?.read(0, &mut seen)?;
/// assert_eq!(&seen, b"hello");
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Debug)]
pub struct Arena {
    name: String,
    os_name: String,
    /// Safe code reaches this mapping only through aligned atomics of eight bytes.
    mapping: Mapping,
    /// The same memory at another address, for atomics of four bytes. Rust forbids racing atomics
    /// of different sizes at one address; this way they meet only as those of two processes do.
    mapping_for_u32: Mapping,
    _lock: Option<NameLock>,
}

/// Removes the names that this user's killed processes left behind, and returns them.
///
/// Binding a channel and creating an arena do this too. A name in use is never touched.
pub fn clean() -> Result<Vec<String>> {
    Ok([os::sweep()?, os::sweep_stores()].concat())
}

/// POSIX names may be written with or without their slash.
fn bare(name: &str) -> Result<&str> {
    let bare = name.strip_prefix('/').unwrap_or(name);
    names::check("arena", bare)?;
    Ok(bare)
}

impl Arena {
    /// Creates `len` zeroed bytes. Every page is reserved now, so no later access can fault.
    pub fn create(name: &str, len: usize) -> Result<Self> {
        let os_name = names::shorten(bare(name)?, names::MAX_SEGMENT_NAME);
        if len == 0 {
            bail!(InvalidInput, "arena {name:?} cannot have 0 bytes");
        }
        os::sweep()?;
        if let Some((available, source)) = os::available_memory().filter(|&(bytes, _)| bytes < len)
        {
            bail!(
                OutOfMemory,
                "arena {name:?} wants {len} bytes, and {source} has {available} available"
            );
        }
        let (segment, lock) = Segment::create_public(&os_name, len)
            .map_err(|error| error.context(format_args!("creating arena {name:?}")))?;
        Self::over(name, os_name, &segment, Some(lock))
    }

    /// Opens an arena of this user's, or any shared memory that another library made under `name`.
    ///
    /// Pages that nobody has written yet are reserved. If there is no room for them, this fails and
    /// leaves the memory as it was.
    pub fn open(name: &str) -> Result<Self> {
        let bare = bare(name)?;
        let mut os_name = names::shorten(bare, names::MAX_SEGMENT_NAME);
        let mut opened = Segment::open_named(&os_name);
        // Other libraries do not shorten their names.
        if opened
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
            && !names::is_fresh(bare)
            && let Ok(segment) = Segment::open_named(bare)
        {
            (os_name, opened) = (bare.to_owned(), Ok(segment));
        }
        opened
            .and_then(|segment| {
                // Other libraries do not reserve their pages, so a write could raise SIGBUS.
                segment.reserve()?;
                Self::over(name, os_name, &segment, None)
            })
            .map_err(|error| error.context(format_args!("opening arena {name:?}")))
    }

    fn over(
        name: &str,
        os_name: String,
        segment: &Segment,
        lock: Option<NameLock>,
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            os_name,
            mapping: segment.map()?,
            mapping_for_u32: segment.map()?,
            _lock: lock,
        })
    }

    /// The name as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name under which other libraries find the arena: the given one without its slash, or a
    /// hash if that is longer than 30 bytes or not plain ASCII.
    pub fn os_name(&self) -> &str {
        &self.os_name
    }

    /// The size in bytes, which is never zero.
    #[expect(clippy::len_without_is_empty, reason = "an arena is never empty")]
    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    /// The first byte, aligned to a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    /// Copies bytes out, starting at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (head, words) = self.words(offset, into.len())?;
        let load = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
        let (first, rest) = into.split_at_mut(head.map_or(0, |head| head.len));
        if let Some(head) = head {
            first.copy_from_slice(&load(head.word)[head.start..][..head.len]);
        }
        let (middle, last) = rest.as_chunks_mut();
        for (bytes, word) in middle.iter_mut().zip(words) {
            *bytes = load(word);
        }
        if let Some(word) = words.get(middle.len()) {
            last.copy_from_slice(&load(word)[..last.len()]);
        }
        Ok(())
    }

    /// Copies bytes in, starting at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let (head, words) = self.words(offset, from.len())?;
        let (first, rest) = from.split_at(head.map_or(0, |head| head.len));
        if let Some(head) = head {
            write_part(head.word, head.start, first);
        }
        let (middle, last) = rest.as_chunks();
        for (bytes, word) in middle.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        if let Some(word) = words.get(middle.len()) {
            write_part(word, 0, last);
        }
        Ok(())
    }

    /// The four bytes at `offset`, which must be a multiple of four.
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        self.check_range(offset, 4, 4)?;
        // SAFETY: the place is aligned, stays mapped as long as `self`, and is only ever accessed
        // with this size.
        Ok(unsafe { AtomicU32::from_ptr(self.mapping_for_u32.as_ptr().add(offset).cast()) })
    }

    /// The eight bytes at `offset`, which must be a multiple of eight.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        self.check_range(offset, WORD, WORD)?;
        Ok(&self.all_words()[offset / WORD])
    }

    /// All the bytes.
    ///
    /// # Safety
    /// Nothing, in any process, may write to the arena while the slice lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the range is mapped, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    /// All the bytes, for writing.
    ///
    /// # Safety
    /// Nothing else, in any process, may read or write the arena while the slice lives.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    /// The last word may reach past the arena's end, but not past its last page.
    fn all_words(&self) -> &[AtomicU64] {
        // SAFETY: whole pages stay mapped as long as `self`, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len().div_ceil(WORD)) }
    }

    /// The words of a range: the one in whose middle it starts, if any, and the others.
    fn words(&self, offset: usize, len: usize) -> Result<(Option<Head<'_>>, &[AtomicU64])> {
        self.check_range(offset, len, 1)?;
        let (all, start) = (self.all_words(), offset % WORD);
        let head = (start > 0).then(|| Head {
            word: &all[offset / WORD],
            start,
            len: len.min(WORD - start),
        });
        Ok((
            head,
            &all[offset.div_ceil(WORD)..(offset + len).div_ceil(WORD)],
        ))
    }

    fn check_range(&self, offset: usize, len: usize, align: usize) -> Result<()> {
        let (name, size) = (&self.name, self.len());
        if offset > size || len > size - offset {
            bail!(
                InvalidInput,
                "{len} bytes at offset {offset} lie outside arena {name:?} of {size} bytes"
            );
        }
        if !offset.is_multiple_of(align) {
            bail!(
                InvalidInput,
                "an atomic of {len} bytes cannot lie at offset {offset}, which is no multiple of {align}"
            );
        }
        Ok(())
    }
}

const WORD: usize = size_of::<u64>();

/// The bytes of a range that come before its first word boundary.
#[derive(Clone, Copy)]
struct Head<'a> {
    word: &'a AtomicU64,
    start: usize,
    len: usize,
}

/// Replaces some bytes of a word, and loses no concurrent write to the others.
fn write_part(word: &AtomicU64, start: usize, part: &[u8]) {
    let mut seen = word.load(Relaxed);
    loop {
        let mut bytes = seen.to_ne_bytes();
        bytes[start..][..part.len()].copy_from_slice(part);
        match word.compare_exchange_weak(seen, u64::from_ne_bytes(bytes), Relaxed, Relaxed) {
            Ok(_) => return,
            Err(now) => seen = now,
        }
    }
}
