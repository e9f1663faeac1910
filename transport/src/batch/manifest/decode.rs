//! The one validator: reading a peer's tree out of a manifest.

use super::{Header, PERMUTED, Place, Tally, TensorHead, blame_peer, tag};
use crate::{
    batch::{DType, Layout, Leaf, Map, Ragged, Value, wire::Reader},
    error::{Result, bail},
};

/// Every block, and every tensor in it, starts at a multiple of this.
const ALIGNMENT: u64 = 64;

/// Builds the tree in `tree` at `root`, asking `leaf` for each tensor. An error may leave a part of it.
///
/// `leaf` sees only aligned places that lie inside their block, and [`Place::Empty`] exactly for
/// layouts without bytes. Its errors keep their kind; all others are protocol errors.
#[inline]
pub(crate) fn decode_tree<T: Leaf>(
    header: &Header,
    tree: &[u8],
    root: &mut Value<T>,
    leaf: impl FnMut(Layout, Place) -> Result<T>,
) -> Result<()> {
    let mut decoder = Decoder {
        header,
        reader: Reader::new(tree),
        tree_len: tree.len(),
        leaf,
        tally: Tally::new(),
    };
    if !root.is_none() {
        *root = Value::None;
    }
    decoder.value(root)?;
    decoder.reader.finish()
}

struct Decoder<'a, F> {
    header: &'a Header,
    reader: Reader<'a>,
    tree_len: usize,
    leaf: F,
    tally: Tally,
}

// Values are written into their slot instead of being returned: they are large, and this saves
// both moves and stack at each level.
impl<T: Leaf, F: FnMut(Layout, Place) -> Result<T>> Decoder<'_, F> {
    #[inline]
    fn value(&mut self, slot: &mut Value<T>) -> Result<()> {
        match self.reader.u8()? {
            tag::TENSOR => self.tensor(slot),
            tag => self.other(tag, slot),
        }
    }

    #[inline(never)]
    fn other(&mut self, tag: u8, slot: &mut Value<T>) -> Result<()> {
        match tag {
            tag::LIST => self.items().map(|it| _ = slot.fill(Value::List(it))),
            tag::TUPLE => self.items().map(|it| _ = slot.fill(Value::Tuple(it))),
            tag::MAP => self.map().map(|it| _ = slot.fill(Value::Map(it))),
            tag::TAGGED => self.tagged(slot),
            tag => self.childless(tag, slot),
        }
    }

    /// Each value takes a byte at least, which bounds the room that all containers together reserve.
    #[inline]
    fn enter(&mut self, children: usize) -> Result<()> {
        self.tally.enter(children).map_err(blame_peer)?;
        let (nodes, len) = (self.tally.values(), self.tree_len);
        if nodes > len {
            bail!(
                Protocol,
                "a manifest announces {nodes} values in {len} bytes"
            );
        }
        Ok(())
    }

    fn items(&mut self) -> Result<Vec<Value<T>>> {
        let count = self.reader.varint_as()?;
        self.enter(count)?;
        let mut items = Vec::from_iter((0..count).map(|_| Value::None));
        for item in &mut items {
            self.value(item)?;
        }
        self.tally.leave();
        Ok(items)
    }

    fn map(&mut self) -> Result<Map<T>> {
        let count = self.reader.varint_as()?;
        self.enter(count)?;
        let mut map = Map::with_capacity(count);
        for _ in 0..count {
            let key = self.reader.str()?;
            self.value(map.insert_none(key).map_err(blame_peer)?)?;
        }
        self.tally.leave();
        Ok(map)
    }

    fn tagged(&mut self, slot: &mut Value<T>) -> Result<()> {
        self.enter(1)?;
        let name = self.reader.str()?;
        let mut inner = Box::default();
        self.value(&mut inner)?;
        *slot = Value::Tagged(name.to_owned(), inner);
        self.tally.leave();
        Ok(())
    }

    fn childless(&mut self, tag: u8, slot: &mut Value<T>) -> Result<()> {
        let value = match tag {
            tag::NONE => Value::None,
            tag::FALSE => Value::Bool(false),
            tag::TRUE => Value::Bool(true),
            tag::INT => {
                let zigzag = self.reader.varint()?;
                Value::Int((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
            }
            tag::FLOAT => Value::Float(f64::from_bits(self.reader.u64()?)),
            tag::STR => Value::Str(self.reader.str()?.to_owned()),
            tag::BYTES => Value::Bytes(self.reader.bytes()?.to_vec()),
            tag::NESTED | tag::EMBEDDING => self.ragged(tag)?.into(),
            _ => bail!(Protocol, "a manifest holds a value of unknown kind {tag}"),
        };
        slot.fill(value);
        Ok(())
    }

    fn ragged(&mut self, tag: u8) -> Result<Ragged<T>> {
        let ragged = if tag == tag::NESTED {
            let (rows, cols) = (self.reader.varint_as()?, self.reader.varint_as()?);
            Ragged::nested(rows, cols, self.part()?, self.part()?)
        } else {
            Ragged::embedding(self.part()?, self.part()?)
        };
        ragged.map_err(blame_peer)
    }

    /// The values or the offsets of a ragged tensor.
    fn part(&mut self) -> Result<T> {
        let mut slot = Value::None;
        self.tensor(&mut slot)?;
        match slot {
            Value::Tensor(tensor) => Ok(tensor),
            _ => unreachable!("`tensor` has filled the slot"),
        }
    }

    #[inline(never)]
    fn tensor(&mut self, slot: &mut Value<T>) -> Result<()> {
        let head = self.reader.pod()?;
        let layout = read_layout(&mut self.reader, head).map_err(blame_peer)?;
        let place = check_place(self.header, head, layout.byte_len() as u64)?;
        slot.fill(Value::Tensor((self.leaf)(layout, place)?));
        Ok(())
    }
}

#[inline(always)]
fn read_layout(reader: &mut Reader<'_>, head: TensorHead) -> Result<Layout> {
    let code = head.dtype;
    let Some(dtype) = DType::from_code(code) else {
        bail!(
            Protocol,
            "a manifest holds a tensor of unknown dtype {code}"
        );
    };
    let rank = usize::from(head.rank & !PERMUTED);
    let shape = reader.take(8 * rank)?.as_chunks().0;
    let layout = match head.rank & PERMUTED {
        0 => Layout::in_c_order(dtype, rank, |axis| size(&shape[axis]))?,
        _ => permuted(dtype, shape, reader.take(8 * rank)?.as_chunks().0)?,
    };
    Ok(layout.with_hint(head.hint))
}

#[cold]
fn permuted(dtype: DType, shape: &[[u8; 8]], strides: &[[u8; 8]]) -> Result<Layout> {
    let [shape, strides] = [shape, strides].map(|it| Vec::from_iter(it.iter().map(size)));
    Layout::with_strides(dtype, shape, &strides)
}

/// A number that is too large for this machine becomes one that no layout accepts.
#[inline]
fn size(bytes: &[u8; 8]) -> usize {
    usize::try_from(u64::from_le_bytes(*bytes)).unwrap_or(usize::MAX)
}

/// Where a tensor of `len` bytes lies.
#[inline(always)]
fn check_place(header: &Header, head: TensorHead, len: u64) -> Result<Place> {
    let Some(index) = head.block.checked_sub(1) else {
        let origin = u32::try_from(head.detail).unwrap_or(u32::MAX);
        header.check_origin(origin)?;
        if len != 0 {
            bail!(Protocol, "a tensor of {len} bytes has no block");
        }
        return Ok(Place::Empty { origin });
    };
    let offset = head.detail;
    let Some(block) = header.blocks.get(index as usize) else {
        bail!(
            Protocol,
            "a tensor lies in block {index} of {}",
            header.blocks.len()
        );
    };
    if len == 0 {
        bail!(Protocol, "an empty tensor has a block");
    }
    if offset.checked_add(len).is_none_or(|end| end > block.len) {
        bail!(
            Protocol,
            "a tensor of {len} bytes at offset {offset} leaves its block of {} bytes",
            block.len
        );
    }
    if !(block.offset | offset).is_multiple_of(ALIGNMENT) {
        bail!(
            Protocol,
            "a tensor at offset {offset} of a block at {} is not aligned to {ALIGNMENT} bytes",
            block.offset
        );
    }
    Ok(Place::Block { index, offset })
}
