//! Named values in the order of their insertion.

use std::{fmt, hash::BuildHasher, vec};

use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table};
use smol_str::SmolStr;

use super::{Value, limits::Tally};
use crate::error::{Result, bail};

/// Up to this many keys, comparing them all is faster than hashing one.
const SEARCH_LIMIT: usize = 16;

/// A key is a `SmolStr`, so that one of ordinary length costs no allocation.
type Entry<T> = (SmolStr, Value<T>);

/// Values under unique text keys, in the order of their insertion. Equality respects that order.
#[derive(Clone)]
pub struct Map<T> {
    entries: Vec<Entry<T>>,
    index: Option<Box<Index>>,
}

/// The position of every entry, found by the hash of its key.
#[derive(Clone)]
struct Index {
    positions: HashTable<usize>,
    hasher: RandomState,
}

impl Index {
    /// Notes `key` as that of the entry after `entries`. False if one of them has it.
    fn add<T>(&mut self, entries: &[Entry<T>], key: &str) -> bool {
        let hash = |&position: &usize| self.hasher.hash_one(entries[position].0.as_str());
        let matches = |&position: &usize| entries[position].0 == key;
        match self
            .positions
            .entry(self.hasher.hash_one(key), matches, hash)
        {
            hash_table::Entry::Occupied(_) => return false,
            hash_table::Entry::Vacant(free) => free.insert(entries.len()),
        };
        true
    }
}

impl<T> Map<T> {
    /// An empty map. It allocates nothing.
    #[inline]
    pub const fn new() -> Self {
        Self {
            entries: Vec::new(),
            index: None,
        }
    }

    /// An empty map with room for `capacity` entries.
    #[inline]
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            entries: Vec::with_capacity(capacity),
            index: None,
        }
    }

    /// Adds an entry at the end, and returns its value. Fails if the key is already there, or if
    /// the map would hold more values than a batch may.
    #[inline]
    pub fn insert(
        &mut self,
        key: impl AsRef<str>,
        value: impl Into<Value<T>>,
    ) -> Result<&mut Value<T>> {
        Ok(self.insert_none(key.as_ref())?.fill(value.into()))
    }

    /// Adds an entry for the caller to fill, which saves moving a large value twice.
    pub(crate) fn insert_none(&mut self, key: &str) -> Result<&mut Value<T>> {
        let position = self.entries.len();
        let is_new = if position < SEARCH_LIMIT && self.index.is_none() {
            !self.contains_key(key)
        } else {
            Tally::new().add_values(position + 1)?;
            let index = self.index.get_or_insert_with(|| {
                let mut index = Box::new(Index {
                    positions: HashTable::with_capacity(self.entries.capacity()),
                    hasher: RandomState::default(),
                });
                for (known, (key, _)) in self.entries.iter().enumerate() {
                    index.add(&self.entries[..known], key);
                }
                index
            });
            index.add(&self.entries, key)
        };
        if !is_new {
            bail!(InvalidInput, "the key {key:?} appears twice");
        }
        self.entries.reserve(1);
        // Unlike a push, this writes only the tag of the `None`, and not its whole size.
        self.entries.spare_capacity_mut()[0].write((SmolStr::new(key), Value::None));
        // SAFETY: the entry has just been written.
        unsafe { self.entries.set_len(position + 1) };
        Ok(&mut self.entries[position].1)
    }

    /// Drops the entries, and keeps their room.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.entries.clear();
        self.index = None;
    }

    /// Takes an entry out and keeps the order of the others, in time linear in their number.
    pub fn remove(&mut self, key: &str) -> Option<Value<T>> {
        let removed = self.position(key)?;
        if let Some(index) = &mut self.index {
            index.positions.retain(|position| {
                let keep = *position != removed;
                *position -= usize::from(*position > removed);
                keep
            });
        }
        Some(self.entries.remove(removed).1)
    }

    /// The value under `key`.
    #[inline]
    pub fn get(&self, key: &str) -> Option<&Value<T>> {
        self.position(key).map(|position| &self.entries[position].1)
    }

    /// The value under `key`.
    #[inline]
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Value<T>> {
        self.position(key)
            .map(|position| &mut self.entries[position].1)
    }

    /// The entry at `position` in the order of insertion.
    pub fn entry_at(&self, position: usize) -> Option<(&str, &Value<T>)> {
        let (key, value) = self.entries.get(position)?;
        Some((key, value))
    }

    /// Whether there is a value under `key`.
    #[inline]
    pub fn contains_key(&self, key: &str) -> bool {
        self.position(key).is_some()
    }

    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The keys, in order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator {
        self.iter().map(|(key, _)| key)
    }

    /// The entries, in order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value<T>)> + DoubleEndedIterator {
        self.entries
            .iter()
            .map(|(key, value)| (key.as_str(), value))
    }

    /// The entries, in order.
    #[inline]
    pub fn iter_mut(
        &mut self,
    ) -> impl ExactSizeIterator<Item = (&str, &mut Value<T>)> + DoubleEndedIterator {
        self.entries
            .iter_mut()
            .map(|(key, value)| (key.as_str(), value))
    }

    #[inline]
    fn position(&self, key: &str) -> Option<usize> {
        let Some(index) = &self.index else {
            return self.entries.iter().position(|entry| entry.0 == key);
        };
        let matches = |&position: &usize| self.entries[position].0 == key;
        index
            .positions
            .find(index.hasher.hash_one(key), matches)
            .copied()
    }

    /// The same keys over other values.
    pub(super) fn try_map_values<U, E>(
        self,
        mut replace: impl FnMut(Value<T>) -> Result<Value<U>, E>,
    ) -> Result<Map<U>, E> {
        let mut entries = Vec::with_capacity(self.entries.len());
        for (key, value) in self.entries {
            replace(value).map(|value| entries.push((key, value)))?;
        }
        Ok(Map {
            entries,
            index: self.index,
        })
    }
}

impl<T> Default for Map<T> {
    #[inline]
    fn default() -> Self {
        Self::new()
    }
}

impl<T: PartialEq> PartialEq for Map<T> {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl<T: fmt::Debug> fmt::Debug for Map<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// The entries of a [`Map`], taken out in order.
#[derive(Debug)]
pub struct MapIntoIter<T>(vec::IntoIter<Entry<T>>);

impl<T> IntoIterator for Map<T> {
    type Item = (String, Value<T>);
    type IntoIter = MapIntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        MapIntoIter(self.entries.into_iter())
    }
}

impl<T> Iterator for MapIntoIter<T> {
    type Item = (String, Value<T>);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(key, value)| (key.into(), value))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<T> ExactSizeIterator for MapIntoIter<T> {}
