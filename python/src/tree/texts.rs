//! The text of a collated batch, in which each string object travels once, as it would in a pickle.
//!
//! Such a batch is `Tagged(WITH_TEXTS, (texts, batch))`. All numbers are little-endian `u32`.
//! `texts` is one run of bytes: for each text, twice its length, plus one if it is `bytes` and not
//! `str`, and then its content. In the batch, a list or a tuple of text is
//! `Tagged(TEXT_LIST or TEXT_TUPLE, indices)`, and a list of equally long tuples of text is
//! `Tagged(TEXT_TABLE, (their length, indices))`.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
};

use pinlane::Value;
use pyo3::{
    prelude::*,
    types::{PyBytes, PyList, PyString, PyTuple},
};

use super::{from_python::text_bytes, to_python::malformed};
use crate::error::Result;

type Object<'py> = Bound<'py, PyAny>;
type Index = [u8; 4];

pub(super) const WITH_TEXTS: &str = "python.texts";
pub(super) const TEXT_LIST: &str = "python.text_list";
pub(super) const TEXT_TUPLE: &str = "python.text_tuple";
pub(super) const TEXT_TABLE: &str = "python.text_table";

/// Which sequence a column of text arrives in.
#[derive(Clone, Copy)]
pub enum Sequence {
    List,
    Tuple,
}

/// Collects the text of one batch. Each method gives `None` if an item is not text.
#[derive(Default)]
pub struct Texts<'py> {
    /// By address. Each entry keeps its object, so that no other can take the address.
    indices: HashMap<usize, (Index, Object<'py>), BuildHasherDefault<AddressHasher>>,
    /// The address and the index of the latest text, which is often the next one too.
    latest: (usize, Index),
    packed: Vec<u8>,
}

impl<'py> Texts<'py> {
    #[inline]
    fn index(&mut self, item: &Object<'py>) -> Option<Index> {
        let address = item.as_ptr().addr();
        if self.latest.0 != address {
            self.latest = (address, self.find_or_add(item)?);
        }
        Some(self.latest.1)
    }

    fn find_or_add(&mut self, item: &Object<'py>) -> Option<Index> {
        let index = u32::try_from(self.indices.len()).ok()?.to_le_bytes();
        match self.indices.entry(item.as_ptr().addr()) {
            Entry::Occupied(known) => Some(known.get().0),
            Entry::Vacant(slot) => {
                let content = text_bytes(item)?;
                let head = 2 * content.len() + usize::from(item.is_exact_instance_of::<PyBytes>());
                self.packed.extend(u32::try_from(head).ok()?.to_le_bytes());
                self.packed.extend_from_slice(content);
                Some(slot.insert((index, item.clone())).0)
            }
        }
    }

    /// The value for one field of every sample.
    pub fn column<T>(&mut self, items: &[Object<'py>], sequence: Sequence) -> Option<Value<T>> {
        self.indices.reserve(items.len());
        let indices: Option<Vec<_>> = items.iter().map(|item| self.index(item)).collect();
        let tag = match sequence {
            Sequence::List => TEXT_LIST,
            Sequence::Tuple => TEXT_TUPLE,
        };
        let indices = Value::Bytes(indices?.into_flattened());
        Some(Value::Tagged(tag.into(), indices.into()))
    }

    /// The value for `rows`, each a list or a tuple of `width` texts, transposed as torch does.
    pub fn table<T>(&mut self, rows: &[Object<'py>], width: usize) -> Option<Value<T>> {
        let mut indices = vec![Index::default(); rows.len().checked_mul(width)?];
        for (at, row) in rows.iter().enumerate() {
            let row = match row.cast_exact::<PyList>() {
                Ok(list) => list.to_tuple(),
                Err(_) => row.cast_exact::<PyTuple>().ok()?.clone(),
            };
            if row.len() != width {
                return None;
            }
            let slots = indices[at..].iter_mut().step_by(rows.len());
            for (slot, item) in slots.zip(row.iter_borrowed()) {
                *slot = self.index(&item)?;
            }
            if at == 0 && self.indices.len() >= width {
                // Where a row repeats nothing, the others seldom do.
                self.indices.reserve(indices.len());
            }
        }
        let len = Value::Int(i64::try_from(rows.len()).ok()?);
        let pair = Value::Tuple(vec![len, Value::Bytes(indices.into_flattened())]);
        Some(Value::Tagged(TEXT_TABLE.into(), pair.into()))
    }

    /// Adds the text to the batch whose columns refer to it.
    pub fn attach_to<T>(self, batch: Value<T>) -> Value<T> {
        if self.packed.is_empty() {
            return batch;
        }
        let pair = Value::Tuple(vec![Value::Bytes(self.packed), batch]);
        Value::Tagged(WITH_TEXTS.into(), pair.into())
    }
}

/// The objects of a batch's `texts`.
pub(super) fn unpack<'py>(py: Python<'py>, mut packed: &[u8]) -> Result<Vec<Object<'py>>> {
    let mut texts = Vec::new();
    while let Some((&head, rest)) = packed.split_first_chunk() {
        let head = u32::from_le_bytes(head) as usize;
        let (content, rest) =
            (rest.split_at_checked(head / 2)).ok_or_else(|| malformed(WITH_TEXTS))?;
        texts.push(match head % 2 {
            0 => PyString::from_bytes(py, content)?.into_any(),
            _ => PyBytes::new(py, content).into_any(),
        });
        packed = rest;
    }
    match packed {
        [] => Ok(texts),
        _ => Err(malformed(WITH_TEXTS)),
    }
}

/// The list, tuple or table that is under `tag`, of a batch with these `texts`.
pub(super) fn build<'py, T>(
    py: Python<'py>,
    texts: &[Object<'py>],
    tag: &str,
    inner: &Value<T>,
) -> Result<Object<'py>> {
    let (len, bytes) = match inner {
        Value::Bytes(bytes) if tag != TEXT_TABLE => (0, bytes),
        Value::Tuple(pair) => match &pair[..] {
            [Value::Int(len @ 1..), Value::Bytes(bytes)] => (*len, bytes),
            _ => return Err(malformed(tag)),
        },
        _ => return Err(malformed(tag)),
    };
    let position = |index: &Index| u32::from_le_bytes(*index) as usize;
    let (indices, _) = bytes.as_chunks();
    if indices.iter().any(|index| position(index) >= texts.len()) {
        return Err(malformed(tag));
    }
    let text = |index| &texts[position(index)];
    Ok(match tag {
        TEXT_LIST => PyList::new(py, indices.iter().map(text))?.into_any(),
        TEXT_TUPLE => PyTuple::new(py, indices.iter().map(text))?.into_any(),
        _ => {
            let columns = indices.chunks(usize::try_from(len).unwrap_or(usize::MAX));
            let columns = columns.map(|column| PyTuple::new(py, column.iter().map(text)));
            PyList::new(py, columns.collect::<PyResult<Vec<_>>>()?)?.into_any()
        }
    })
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
