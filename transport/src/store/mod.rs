//! The store: an insert-once map from an index to a value tree, in memory that has no owner.
//!
//! A writer claims space with one atomic step, fills it, and publishes it with one more. One that
//! is killed between them wastes its space and blocks nobody. Nothing is moved or evicted, so an
//! entry needs no reference count; under uniform shuffling no eviction policy would hit more often.

mod audit;
mod budget;
mod copy;
mod entry;
mod index;
mod list;
mod space;
#[cfg(test)]
mod tests;

pub use audit::Audit;
pub use list::{ListBuilder, SharedList};

use crate::arena::Tensor;
use crate::batch::{Leaf, Value};
use crate::error::{ErrorKind, Result, bail};
use index::Index;
use space::{Space, agree, hash};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// How to open a [`Store`].
#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    identity: String,
    memory_limit: Option<usize>,
}

impl StoreOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says what the store holds, such as a dataset's path, version and image size. Opening a name
    /// that is in use with another identity fails with [`AlreadyExists`](ErrorKind::AlreadyExists).
    #[must_use]
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.identity = identity.into();
        self
    }

    /// The most bytes to keep. By default all of the user's stores together take at most half of
    /// the memory that the machine or the cgroup would have free without them.
    ///
    /// A store stops short of its limit if memory runs low, and never outgrows the limit of the
    /// process that made it by more than 2 MiB.
    #[must_use]
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Joins the store `name`, or makes it if it has no user.
    pub fn open(&self, name: &str) -> Result<Store> {
        let space = Space::join("store", name, self.memory_limit)?;
        if !agree(&space.header().identity, hash(&self.identity)) {
            bail!(
                AlreadyExists,
                "the name {name:?} is in use for other data than {:?}; give this data its own name",
                self.identity
            );
        }
        let name = name.into();
        Ok(Store { name, space })
    }
}

/// What all users of a [`Store`] have done with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// Reads that found their value.
    pub hits: u64,
    /// Reads that found none.
    pub misses: u64,
    /// The values that are kept.
    pub entries: u64,
    /// The bytes that they and their index take.
    pub bytes: usize,
}

/// A map from indices to values that every process of this user can join by name. Each index is
/// written once. The memory is freed when the last user leaves.
///
/// ```
/// use pinlane::{Store, Tensor, Value};
///
/// # let name = &pinlane::unique_name();
/// let store = Store::open(name)?;
/// store.insert(7, &Value::<Tensor>::from("decoded"))?;
///
/// let joined = Store::open(name)?;
/// assert_eq!(joined.get(7)?.unwrap().as_str(), Some("decoded"));
/// assert!(joined.get(8)?.is_none());
/// # Ok::<(), pinlane::Error>(())
/// ```
///
/// No call waits for another process. A handle works on any thread, and in a forked child too.
#[derive(Clone)]
pub struct Store {
    name: Arc<str>,
    space: Arc<Space>,
}

impl Store {
    /// Indices lie below this.
    pub const MAX_LEN: u64 = index::MAX_LEN;

    /// Joins the store `name`, or makes it. [`StoreOptions`] has the choices.
    pub fn open(name: &str) -> Result<Self> {
        StoreOptions::new().open(name)
    }

    /// The name as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Keeps a copy of `value`, whose tensors must be on the host.
    ///
    /// Returns whether `index` has a value now. An earlier one stays, and once the budget is spent
    /// further values are not kept.
    pub fn insert<T: Leaf>(&self, index: usize, value: &Value<T>) -> Result<bool> {
        match entry::insert(&self.space, Index::MAIN, index, value) {
            Ok(is_new) => {
                self.space
                    .header()
                    .entries
                    .fetch_add(is_new.into(), Relaxed);
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The value at `index`. Its tensors are read-only views of the store, which they keep alive.
    pub fn get(&self, index: usize) -> Result<Option<Value<Tensor>>> {
        let (value, header) = (self.peek(index)?, self.space.header());
        match value {
            Some(_) => header.hits.fetch_add(1, Relaxed),
            None => header.misses.fetch_add(1, Relaxed),
        };
        Ok(value)
    }

    /// As [`get`](Self::get), but counts neither a hit nor a miss.
    pub fn peek(&self, index: usize) -> Result<Option<Value<Tensor>>> {
        entry::get(&self.space, Index::MAIN, index)
    }

    /// False for a second after the budget refused a value, so that a caller can spare itself the
    /// work of preparing the next.
    pub fn has_room(&self) -> bool {
        self.space.has_room()
    }

    /// The counts over all processes.
    pub fn stats(&self) -> StoreStats {
        let header = self.space.header();
        StoreStats {
            hits: header.hits.load(Relaxed),
            misses: header.misses.load(Relaxed),
            entries: header.entries.load(Relaxed),
            bytes: header.used.load(Relaxed) as usize,
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.name).finish()
    }
}
