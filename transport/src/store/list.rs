//! A list that one process builds and all read.
//!
//! Each builder fills an index of its own, and publishes its root when the list is complete. So the
//! items of a builder that died are never seen, and those of two builders never mix.

use super::entry;
use super::index::{Index, NODE_BYTES};
use super::space::Space;
use crate::arena::Tensor;
use crate::batch::{Leaf, Value};
use crate::error::{ErrorKind, Result};
use crate::os::{Listener, names};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A list's length is not known beforehand, and its address space has to be.
const MAX_BYTES: u64 = 64 << 30;

/// A list in shared memory, which any process of this user can join by name.
#[derive(Clone)]
pub struct SharedList {
    space: Arc<Space>,
    index: Index,
    len: usize,
}

impl SharedList {
    /// How many items it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The item at `position`, or `None` past the end.
    #[inline]
    pub fn get(&self, position: usize) -> Result<Option<Value<Tensor>>> {
        match position < self.len {
            true => entry::get(&self.space, self.index, position),
            false => Ok(None),
        }
    }

    /// The shared bytes that it takes.
    pub fn byte_len(&self) -> usize {
        self.space.header().used.load(Relaxed) as usize
    }
}

/// A process's part in making a [`SharedList`]: it builds the list, or sees another do so.
pub struct ListBuilder {
    name: String,
    space: Arc<Space>,
    /// The items so far.
    draft: Option<SharedList>,
    /// A name that only one process can bind, and that the system frees when that process ends.
    turn: Option<Listener>,
}

impl ListBuilder {
    /// Joins the list `name`, whether it is finished, being built, or not begun.
    pub fn open(name: &str) -> Result<Self> {
        let limit = MAX_BYTES.try_into().unwrap_or(usize::MAX);
        Ok(Self {
            name: name.to_owned(),
            space: Space::join("list", name, Some(limit))?,
            draft: None,
            turn: None,
        })
    }

    /// The list, if some process has finished it.
    pub fn finished(&self) -> Result<Option<SharedList>> {
        let root = self.space.header().list.load(Acquire) as usize;
        if root == 0 {
            return Ok(None);
        }
        let len = self.space.word(root.saturating_add(NODE_BYTES))?;
        Ok(Some(SharedList {
            space: self.space.clone(),
            index: Index(root),
            len: len.load(Relaxed) as usize,
        }))
    }

    /// Takes the turn to build, unless the list is finished or a living process is building it.
    pub fn try_take_turn(&mut self) -> Result<bool> {
        match Listener::bind(&format!("list-{:032x}", names::hash(&self.name))) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            bound => self.turn = Some(bound?),
        }
        if self.finished()?.is_some() {
            self.turn = None;
        }
        Ok(self.turn.is_some())
    }

    fn draft(&mut self) -> Result<&mut SharedList> {
        let draft = match self.draft.take() {
            Some(draft) => draft,
            None => SharedList {
                space: self.space.clone(),
                // The list's length follows its root.
                index: Index(self.space.claim(NODE_BYTES + 8, 8)?),
                len: 0,
            },
        };
        Ok(self.draft.insert(draft))
    }

    /// Adds an item at the end.
    pub fn push<T: Leaf>(&mut self, item: &Value<T>) -> Result<()> {
        let draft = self.draft()?;
        let position = draft.len;
        entry::insert(&draft.space, draft.index, position, item)
            .map_err(|error| error.context(format_args!("adding item {position} to a list")))?;
        draft.len += 1;
        Ok(())
    }

    /// Publishes the items, unless another process has published its own, and ends the turn.
    pub fn finish(&mut self) -> Result<()> {
        let &mut SharedList { index, len, .. } = self.draft()?;
        let header = self.space.header();
        (self.space.word(index.0 + NODE_BYTES)?).store(len as u64, Relaxed);
        let _ = (header.list).compare_exchange(0, index.0 as u64, Release, Relaxed);
        self.end_turn();
        Ok(())
    }

    /// Lets another process build the list, and forgets the items that were not published.
    pub fn end_turn(&mut self) {
        (self.draft, self.turn) = (None, None);
    }
}
