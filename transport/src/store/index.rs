//! Where each entry lies: a radix tree of offsets, in which a word changes once, from zero.
//!
//! Its nodes are claimed as entries are. So it needs no length beforehand, and counts in the budget.

use super::space::{ROOT, Space};
use crate::error::{Result, bail};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

const BITS: u32 = 9;
const LEVELS: u32 = 4;
pub(super) const NODE_BYTES: usize = 8 << BITS;
pub(super) const MAX_LEN: u64 = 1 << (BITS * LEVELS);

/// The offset of a tree's root.
#[derive(Clone, Copy, Debug)]
pub(super) struct Index(pub usize);

/// The word of `node`, which is `level` steps above the leaves, on the way to `key`.
#[inline]
fn word(space: &Space, node: usize, key: usize, level: u32) -> Result<&AtomicU64> {
    let position = (key >> (BITS * level)) % (1 << BITS);
    space.word(node.saturating_add(8 * position))
}

#[inline]
fn check(key: usize) -> Result<()> {
    if key as u64 >= MAX_LEN {
        bail!(
            InvalidInput,
            "index {key} is not below the limit of {MAX_LEN}"
        );
    }
    Ok(())
}

impl Index {
    pub(super) const MAIN: Self = Self(ROOT);

    /// The offset of the entry for `key`.
    #[inline]
    pub(super) fn find(self, space: &Space, key: usize) -> Result<Option<usize>> {
        check(key)?;
        let mut offset = self.0;
        for level in (0..LEVELS).rev() {
            offset = word(space, offset, key, level)?.load(Acquire) as usize;
            if offset == 0 {
                return Ok(None);
            }
        }
        Ok(Some(offset))
    }

    /// The word that holds the offset of the entry for `key`, with any nodes above it added.
    pub(super) fn slot(self, space: &Space, key: usize) -> Result<&AtomicU64> {
        check(key)?;
        let mut node = self.0;
        for level in (1..LEVELS).rev() {
            let link = word(space, node, key, level)?;
            if link.load(Acquire) == 0 {
                // The loser of a race wastes its node.
                let fresh = space.claim(NODE_BYTES, 8)? as u64;
                let _ = link.compare_exchange(0, fresh, AcqRel, Acquire);
            }
            node = link.load(Acquire) as usize;
        }
        word(space, node, key, 0)
    }
}
