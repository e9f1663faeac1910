//! The block allocator: best fit with coalescing, over one arena.

use std::collections::{BTreeMap, BTreeSet};

/// An offset and a length.
type Range = (usize, usize);

/// Up to this many ranges, scanning a vector is faster than keeping two trees.
const FEW: usize = 32;

/// How many tight ranges are tried before one that is long enough for any alignment gap.
const TIGHT_TRIES: usize = 8;

/// The free ranges of an arena. No two of them touch. Alignments are powers of two.
#[derive(Clone, Debug)]
pub(crate) struct FreeList {
    ranges: Ranges,
    len: usize,
    free_bytes: usize,
}

impl FreeList {
    /// An arena of `len` bytes, all free.
    pub(crate) fn new(len: usize) -> Self {
        let mut list = Self::full(len);
        list.free(0, len);
        list
    }

    /// An arena that is free but for `held`. `None` if those ranges overlap or leave it.
    pub(crate) fn with_held(len: usize, held: &[Range]) -> Option<Self> {
        let mut held = held.to_vec();
        held.sort_unstable();
        let (mut list, mut cursor) = (Self::full(len), 0);
        for (offset, held_len) in held {
            let end = offset.checked_add(held_len).filter(|&end| end <= len)?;
            if held_len > 0 {
                list.free(cursor, offset.checked_sub(cursor)?);
                cursor = end;
            }
        }
        list.free(cursor, len - cursor);
        Some(list)
    }

    fn full(len: usize) -> Self {
        Self {
            ranges: Ranges::Few(Vec::new()),
            len,
            free_bytes: 0,
        }
    }

    /// Takes exactly `len` bytes from the shortest range that has them, and returns their offset.
    #[inline]
    pub(crate) fn alloc(&mut self, len: usize, align: usize) -> Option<usize> {
        if len == 0 {
            return Some(0);
        }
        let range @ (offset, range_len) = self.ranges.best_fit(len, align)?;
        let gap = gap_before(offset, align);
        let (start, after) = (offset + gap, range_len - gap - len);
        match after {
            0 => self.ranges.remove(range),
            _ => self.ranges.replace(range, (start + len, after)),
        }
        if gap > 0 {
            self.ranges.insert((offset, gap));
        }
        self.free_bytes -= len;
        Some(start)
    }

    /// Takes the whole of the longest range, if it has `min_len` bytes.
    pub(crate) fn take_run(&mut self, min_len: usize) -> Option<Range> {
        let range = self.ranges.longest().filter(|&(_, len)| len >= min_len)?;
        self.ranges.remove(range);
        self.free_bytes -= range.1;
        Some(range)
    }

    /// Gives bytes back. Returns false, and changes nothing, if any is already free or out of range.
    #[inline]
    pub(crate) fn free(&mut self, offset: usize, len: usize) -> bool {
        let Some(end) = offset.checked_add(len).filter(|&end| end <= self.len) else {
            return false;
        };
        if len == 0 {
            return true;
        }
        let (before, after) = self.ranges.around(offset);
        let end_of = |(offset, len): Range| offset + len;
        if before.is_some_and(|range| end_of(range) > offset)
            || after.is_some_and(|range| range.0 < end)
        {
            return false;
        }
        match (
            before.filter(|&range| end_of(range) == offset),
            after.filter(|range| range.0 == end),
        ) {
            (None, None) => self.ranges.insert((offset, len)),
            (Some(before), None) => self.ranges.replace(before, (before.0, before.1 + len)),
            (None, Some(after)) => self.ranges.replace(after, (offset, len + after.1)),
            (Some(before), Some(after)) => {
                self.ranges.remove(after);
                self.ranges
                    .replace(before, (before.0, before.1 + len + after.1));
            }
        }
        self.free_bytes += len;
        true
    }

    /// Whether every byte is free.
    #[inline]
    pub(crate) fn is_unused(&self) -> bool {
        self.free_bytes == self.len
    }

    #[cfg(test)]
    pub(crate) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// The free ranges, by rising offset.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range> {
        let (few, many) = match &self.ranges {
            Ranges::Few(ranges) => (&ranges[..], None),
            Ranges::Many(trees) => (&[][..], Some(trees.ranges())),
        };
        few.iter().copied().chain(many.into_iter().flatten())
    }
}

/// The bytes from `offset` to the next multiple of `align`.
#[inline]
fn gap_before(offset: usize, align: usize) -> usize {
    debug_assert!(align.is_power_of_two());
    offset.wrapping_neg() & (align - 1)
}

/// A set of disjoint ranges, in the form that suits their number.
#[derive(Clone, Debug)]
enum Ranges {
    /// Sorted by offset.
    Few(Vec<Range>),
    Many(Trees),
}

impl Ranges {
    /// The shortest range that can hold `len` aligned bytes; the lowest among equals.
    #[inline]
    fn best_fit(&self, len: usize, align: usize) -> Option<Range> {
        let fits = |range: &Range| range.1 >= len && range.1 - len >= gap_before(range.0, align);
        match self {
            Self::Few(ranges) => ranges
                .iter()
                .copied()
                .filter(fits)
                .min_by_key(|range| range.1),
            // Only when nothing roomy is left are all the tight, misaligned ranges looked at.
            Self::Many(trees) => (trees.at_least(len).take(TIGHT_TRIES).find(fits))
                .or_else(|| trees.at_least(len.saturating_add(align - 1)).next())
                .or_else(|| trees.at_least(len).find(fits)),
        }
    }

    fn longest(&self) -> Option<Range> {
        match self {
            Self::Few(ranges) => ranges.iter().copied().max_by_key(|range| range.1),
            Self::Many(trees) => trees.at_least(0).next_back(),
        }
    }

    /// The last range that starts below `offset`, and the first that does not.
    #[inline]
    fn around(&self, offset: usize) -> (Option<Range>, Option<Range>) {
        match self {
            Self::Few(ranges) => {
                let (below, above) = ranges.split_at(position(ranges, offset));
                (below.last().copied(), above.first().copied())
            }
            Self::Many(Trees { by_offset, .. }) => (
                by_offset.range(..offset).next_back().map(copied),
                by_offset.range(offset..).next().map(copied),
            ),
        }
    }

    #[inline]
    fn insert(&mut self, range: Range) {
        match self {
            Self::Few(ranges) if ranges.len() < FEW => {
                ranges.insert(position(ranges, range.0), range)
            }
            Self::Few(ranges) => {
                let mut trees = Trees::default();
                ranges
                    .iter()
                    .chain([&range])
                    .for_each(|&range| trees.insert(range));
                *self = Self::Many(trees);
            }
            Self::Many(trees) => trees.insert(range),
        }
    }

    #[inline]
    fn remove(&mut self, range: Range) {
        match self {
            Self::Few(ranges) => drop(ranges.remove(position(ranges, range.0))),
            Self::Many(trees) => {
                trees.remove(range);
                // Far below the limit, so that a count that wavers does not keep changing the form.
                if trees.by_offset.len() <= FEW / 4 {
                    *self = Self::Few(trees.ranges().collect());
                }
            }
        }
    }

    /// Puts `new` for `old`. No other range may lie between them.
    #[inline]
    fn replace(&mut self, old: Range, new: Range) {
        match self {
            Self::Few(ranges) => {
                let position = position(ranges, old.0);
                ranges[position] = new;
            }
            Self::Many(trees) => {
                trees.remove(old);
                trees.insert(new);
            }
        }
    }
}

#[inline]
fn position(sorted: &[Range], offset: usize) -> usize {
    sorted.partition_point(|range| range.0 < offset)
}

fn copied((&offset, &len): (&usize, &usize)) -> Range {
    (offset, len)
}

/// The same ranges in two orders.
#[derive(Clone, Debug, Default)]
struct Trees {
    by_offset: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Trees {
    fn ranges(&self) -> impl Iterator<Item = Range> {
        self.by_offset.iter().map(copied)
    }

    /// The ranges of `len` bytes or more, the shortest first.
    fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Range> {
        self.by_len
            .range((len, 0)..)
            .map(|&(len, offset)| (offset, len))
    }

    fn insert(&mut self, (offset, len): Range) {
        self.by_offset.insert(offset, len);
        self.by_len.insert((len, offset));
    }

    fn remove(&mut self, (offset, len): Range) {
        self.by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
    }
}

#[cfg(test)]
mod tests;
