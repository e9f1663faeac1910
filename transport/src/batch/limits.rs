//! The limits on a batch. The sender refuses to pass them, and the receiver checks them again.

use crate::error::{Result, bail};

/// How many lists, tuples, maps and tagged values may lie inside one another.
pub const MAX_DEPTH: usize = 128;

/// How many axes a tensor may have.
pub const MAX_RANK: usize = 64;

/// The size of a manifest, which holds everything in a batch but the contents of its tensors.
pub const MAX_MANIFEST_BYTES: usize = 1 << 30;

/// How many values a batch may hold, counting containers and the root.
pub const MAX_NODES: usize = 1 << 24;

/// Counts a batch against the limits, so that one that is too large is refused before it is built.
///
/// The sender and the receiver count with it, and so can code that builds values from foreign input.
///
/// ```
/// use pinlane::limits::{MAX_NODES, Tally};
///
/// let mut tally = Tally::new();
/// tally.enter(2)?; // A list of two items,
/// tally.add_bytes("some text".len())?; // of which the first is text,
/// assert!(tally.enter(MAX_NODES).is_err()); // and the second a list that is too long.
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    depth: usize,
    values: usize,
    bytes: usize,
}

impl Tally {
    /// A tally that has counted the root.
    #[inline]
    pub const fn new() -> Self {
        Self {
            depth: 0,
            values: 1,
            bytes: 0,
        }
    }

    /// Steps into a container. Its children count at once, so that too many are refused unvisited.
    #[inline]
    pub fn enter(&mut self, children: usize) -> Result<()> {
        if self.depth >= MAX_DEPTH {
            bail!(
                InvalidInput,
                "a batch is nested deeper than the limit of {MAX_DEPTH} levels, or holds itself"
            );
        }
        self.add_values(children)?;
        self.depth += 1;
        Ok(())
    }

    /// Steps out of a container.
    #[inline]
    pub fn leave(&mut self) {
        self.depth = self.depth.saturating_sub(1);
    }

    /// Counts more children of the current container.
    #[inline]
    pub fn add_values(&mut self, count: usize) -> Result<()> {
        let values = self.values.saturating_add(count);
        if values > MAX_NODES {
            bail!(
                InvalidInput,
                "a batch has at least {values} values, and the limit is {MAX_NODES}"
            );
        }
        self.values = values;
        Ok(())
    }

    /// Counts the bytes of a text, a key, a tag or a bytes value.
    #[inline]
    pub fn add_bytes(&mut self, len: usize) -> Result<()> {
        let bytes = self.bytes.saturating_add(len);
        check_manifest_size(bytes)?;
        self.bytes = bytes;
        Ok(())
    }

    /// The values counted so far.
    #[inline]
    pub fn values(&self) -> usize {
        self.values
    }

    /// The bytes counted so far.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Default for Tally {
    fn default() -> Self {
        Self::new()
    }
}

#[inline]
pub(super) fn check_manifest_size(len: usize) -> Result<()> {
    if len > MAX_MANIFEST_BYTES {
        bail!(
            InvalidInput,
            "a manifest takes at least {len} bytes, and the limit is {MAX_MANIFEST_BYTES}; \
             put large data in tensors"
        );
    }
    Ok(())
}
