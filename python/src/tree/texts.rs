//! The text of a collated batch, in which each string object travels once, as it would in a pickle.
//!
//! Such a batch is `Tagged(WITH_TEXTS, (texts, batch))`. Each list or tuple of text in it is
//! `Tagged(TEXT_LIST or TEXT_TUPLE, indices)`, with little-endian `u32` indices into `texts`.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
};

use pinlane::Value;
use pyo3::prelude::*;

use super::scalar;

pub(super) const WITH_TEXTS: &str = "python.texts";
pub(super) const TEXT_LIST: &str = "python.text_list";
pub(super) const TEXT_TUPLE: &str = "python.text_tuple";

/// Which sequence a column of text arrives in.
#[derive(Clone, Copy)]
pub enum Sequence {
    List,
    Tuple,
}

/// Collects the text of one batch.
pub struct Texts<'py, T> {
    /// By address. Each entry keeps its object, so that no other can take the address.
    indices: HashMap<usize, (u32, Bound<'py, PyAny>), BuildHasherDefault<AddressHasher>>,
    values: Vec<Value<T>>,
}

impl<'py, T> Texts<'py, T> {
    pub fn new() -> Self {
        Self {
            indices: HashMap::default(),
            values: Vec::new(),
        }
    }

    /// The value for a column. `None` if an item is not a scalar that a tree can hold.
    pub fn column(&mut self, items: &[Bound<'py, PyAny>], sequence: Sequence) -> Option<Value<T>> {
        let mut indices = Vec::with_capacity(items.len() * size_of::<u32>());
        for item in items {
            let index = match self.indices.entry(item.as_ptr().addr()) {
                Entry::Occupied(known) => known.get().0,
                Entry::Vacant(slot) => {
                    let index = u32::try_from(self.values.len()).ok()?;
                    self.values.push(scalar(item)?);
                    slot.insert((index, item.clone())).0
                }
            };
            indices.extend(index.to_le_bytes());
        }
        let tag = match sequence {
            Sequence::List => TEXT_LIST,
            Sequence::Tuple => TEXT_TUPLE,
        };
        Some(Value::Tagged(tag.into(), Value::Bytes(indices).into()))
    }

    /// Adds the text to the batch whose columns refer to it.
    pub fn attach_to(self, batch: Value<T>) -> Value<T> {
        if self.values.is_empty() {
            return batch;
        }
        let pair = Value::Tuple(vec![Value::List(self.values), batch]);
        Value::Tagged(WITH_TEXTS.into(), pair.into())
    }
}

/// One multiplication: the default hasher would cost more than copying a short string.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, address: usize) {
        self.0 = (self.0 ^ address as u64)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
