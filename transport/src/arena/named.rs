//! Arenas that stand alone, with no channel.

use crate::error::{ErrorKind, Result, bail};
use crate::os::{self, Mapping, NameLock, Segment, names};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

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
    mapping: Mapping,
    _lock: Option<NameLock>,
}

/// Removes the names that this user's killed processes left behind, and returns them.
///
/// Binding a channel and creating an arena do this too. A name in use is never touched.
pub fn clean() -> Result<Vec<String>> {
    os::sweep()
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
                // Nor do they reserve their pages.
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
        let (head, words, tail) = self.cells(offset, into.len())?;
        let (first, rest) = into.split_at_mut(head.len());
        let (middle, last) = rest.as_chunks_mut();
        for (byte, cell) in first.iter_mut().chain(last).zip(head.iter().chain(tail)) {
            *byte = cell.load(Relaxed);
        }
        for (bytes, word) in middle.iter_mut().zip(words) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        Ok(())
    }

    /// Copies bytes in, starting at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let (head, words, tail) = self.cells(offset, from.len())?;
        let (first, rest) = from.split_at(head.len());
        let (middle, last) = rest.as_chunks();
        for (byte, cell) in first.iter().chain(last).zip(head.iter().chain(tail)) {
            cell.store(*byte, Relaxed);
        }
        for (bytes, word) in middle.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        Ok(())
    }

    /// The four bytes at `offset`, which must be a multiple of four.
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        let start = self.locate(offset, 4, 4)?;
        // SAFETY: the place is aligned and stays mapped as long as `self`.
        Ok(unsafe { AtomicU32::from_ptr(start.cast()) })
    }

    /// The eight bytes at `offset`, which must be a multiple of eight.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        let start = self.locate(offset, 8, 8)?;
        // SAFETY: as in `atomic_u32`.
        Ok(unsafe { AtomicU64::from_ptr(start.cast()) })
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

    /// A range as atomics: single bytes at its ends, and whole words between.
    fn cells(&self, offset: usize, len: usize) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
        let start = self.locate(offset, len, 1)?;
        // SAFETY: the range stays mapped as long as `self`, and any bytes are valid atomics.
        Ok(unsafe { std::slice::from_raw_parts(start.cast::<AtomicU8>(), len).align_to() })
    }

    fn locate(&self, offset: usize, len: usize, align: usize) -> Result<*mut u8> {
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
        Ok(self.as_ptr().wrapping_add(offset))
    }
}
