//! Writing a tree into a manifest.

use std::marker::PhantomData;

use super::{PERMUTED, Place, Tally, TensorHead, check_size, tag};
use crate::{
    batch::{Leaf, Map, Ragged, RaggedKind, Value, wire::Put},
    error::Result,
};

/// Appends `value` to `out`, asking `place` where each tensor lies.
///
/// Refuses whatever the receiver would, so that a mistake is reported to the side that made it.
#[inline]
pub(crate) fn encode_tree<T: Leaf>(
    value: &Value<T>,
    out: &mut Vec<u8>,
    place: impl FnMut(&T) -> Result<Place>,
) -> Result<()> {
    Encoder {
        out,
        place,
        tally: Tally::new(),
        leaf: PhantomData,
    }
    .value(value)
}

struct Encoder<'a, T, F> {
    out: &'a mut Vec<u8>,
    place: F,
    tally: Tally,
    leaf: PhantomData<fn(&T)>,
}

impl<T: Leaf, F: FnMut(&T) -> Result<Place>> Encoder<'_, T, F> {
    #[inline]
    fn value(&mut self, value: &Value<T>) -> Result<()> {
        let Value::Tensor(tensor) = value else {
            return self.other(value);
        };
        self.out.put_u8(tag::TENSOR);
        self.tensor(tensor)
    }

    /// Apart from [`value`](Self::value), so that a tensor does not pay for this large frame.
    #[inline(never)]
    fn other(&mut self, value: &Value<T>) -> Result<()> {
        self.out.put_u8(tag_of(value));
        match value {
            Value::None | Value::Bool(_) => {}
            // Zigzag: the sign goes in the lowest bit, so that small negative numbers are short.
            Value::Int(int) => self.out.put_varint(((int << 1) ^ (int >> 63)) as u64),
            Value::Float(float) => self.out.put_u64(float.to_bits()),
            Value::Str(text) => return self.bytes(text.as_bytes()),
            Value::Bytes(bytes) => return self.bytes(bytes),
            Value::List(items) | Value::Tuple(items) => return self.items(items),
            Value::Map(map) => return self.map(map),
            Value::Tagged(name, inner) => {
                self.tally.enter(1)?;
                self.bytes(name.as_bytes())?;
                self.value(inner)?;
                self.tally.leave();
            }
            Value::Tensor(tensor) => return self.tensor(tensor),
            Value::Ragged(ragged) => return self.ragged(ragged),
        }
        Ok(())
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        check_size(self.out.len().saturating_add(bytes.len()))?;
        self.out.put_bytes(bytes);
        Ok(())
    }

    fn items(&mut self, items: &[Value<T>]) -> Result<()> {
        self.tally.enter(items.len())?;
        self.out.put_varint(items.len() as u64);
        for item in items {
            self.value(item)?;
        }
        self.tally.leave();
        Ok(())
    }

    fn map(&mut self, map: &Map<T>) -> Result<()> {
        self.tally.enter(map.len())?;
        self.out.put_varint(map.len() as u64);
        for (key, value) in map.iter() {
            self.bytes(key.as_bytes())?;
            self.value(value)?;
        }
        self.tally.leave();
        Ok(())
    }

    fn ragged(&mut self, ragged: &Ragged<T>) -> Result<()> {
        ragged.validate()?;
        if ragged.kind() == RaggedKind::Nested {
            self.out.put_varint(ragged.rows() as u64);
            self.out.put_varint(ragged.cols() as u64);
        }
        self.tensor(ragged.values())?;
        self.tensor(ragged.offsets())
    }

    fn tensor(&mut self, tensor: &T) -> Result<()> {
        let layout = tensor.layout();
        let (flag, strides) = match layout.is_contiguous() {
            true => (0, &[][..]),
            false => (PERMUTED, layout.strides()),
        };
        let (block, detail) = match (self.place)(tensor)? {
            Place::Empty { origin } => (0, origin.into()),
            Place::Block { index, offset } => (index + 1, offset),
        };
        let shape = layout.shape();
        self.out.put_pod(&TensorHead {
            dtype: layout.dtype() as u8,
            rank: shape.len() as u8 | flag,
            hint: layout.hint(),
            block,
            detail,
        });
        for numbers in [shape, strides] {
            numbers.iter().for_each(|&it| self.out.put_u64(it as u64));
        }
        check_size(self.out.len())
    }
}

#[inline]
fn tag_of<T>(value: &Value<T>) -> u8 {
    match value {
        Value::None => tag::NONE,
        Value::Bool(false) => tag::FALSE,
        Value::Bool(true) => tag::TRUE,
        Value::Int(_) => tag::INT,
        Value::Float(_) => tag::FLOAT,
        Value::Str(_) => tag::STR,
        Value::Bytes(_) => tag::BYTES,
        Value::List(_) => tag::LIST,
        Value::Tuple(_) => tag::TUPLE,
        Value::Map(_) => tag::MAP,
        Value::Tagged(..) => tag::TAGGED,
        Value::Tensor(_) => tag::TENSOR,
        Value::Ragged(ragged) => match ragged.kind() {
            RaggedKind::Nested => tag::NESTED,
            RaggedKind::Embedding => tag::EMBEDDING,
        },
    }
}
