//! The one validator: reading a peer's tree out of a manifest.

use smallvec::SmallVec;

use super::{HINTED, Header, PERMUTED, Place, Tally, blame_peer, tag};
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
    fn value(&mut self, slot: &mut Value<T>) -> Result<()> {
        match self.reader.u8()? {
            tag::LIST => self.items().map(|items| *slot = Value::List(items)),
            tag::TUPLE => self.items().map(|items| *slot = Value::Tuple(items)),
            tag::MAP => self.map().map(|map| *slot = Value::Map(map)),
            tag::TAGGED => self.tagged(slot),
            tag::TENSOR => self.tensor().map(|tensor| *slot = Value::Tensor(tensor)),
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
        let mut items = Vec::with_capacity(count);
        for index in 0..count {
            items.push(Value::None);
            self.value(&mut items[index])?;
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
            self.value(map.insert(key, Value::None).map_err(blame_peer)?)?;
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
        *slot = match tag {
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
        Ok(())
    }

    fn ragged(&mut self, tag: u8) -> Result<Ragged<T>> {
        let ragged = if tag == tag::NESTED {
            let (rows, cols) = (self.reader.varint_as()?, self.reader.varint_as()?);
            Ragged::nested(rows, cols, self.tensor()?, self.tensor()?)
        } else {
            Ragged::embedding(self.tensor()?, self.tensor()?)
        };
        ragged.map_err(blame_peer)
    }

    #[inline]
    fn tensor(&mut self) -> Result<T> {
        let layout = read_layout(&mut self.reader)?;
        let place = read_place(&mut self.reader, self.header, &layout)?;
        (self.leaf)(layout, place)
    }
}

#[inline(always)]
fn read_layout(reader: &mut Reader<'_>) -> Result<Layout> {
    let [code, rank] = reader.pod::<[u8; 2]>()?;
    let hint = if code & HINTED == 0 { 0 } else { reader.u8()? };
    let code = code & !HINTED;
    let Some(dtype) = DType::from_code(code) else {
        bail!(
            Protocol,
            "a manifest holds a tensor of unknown dtype {code}"
        );
    };
    let (permuted, rank) = (rank & PERMUTED != 0, usize::from(rank & !PERMUTED));
    let mut numbers = SmallVec::<[usize; 16]>::new();
    for _ in 0..if permuted { 2 * rank } else { rank } {
        numbers.push(reader.varint_as()?);
    }
    let (shape, strides) = numbers.split_at(rank);
    let layout = match permuted {
        true => Layout::with_strides(dtype, shape, strides),
        false => Layout::new(dtype, shape),
    };
    layout.map(|it| it.with_hint(hint)).map_err(blame_peer)
}

#[inline]
fn read_place(reader: &mut Reader<'_>, header: &Header, layout: &Layout) -> Result<Place> {
    let len = layout.byte_len() as u64;
    let Some(index) = reader.varint_as::<u32>()?.checked_sub(1) else {
        let origin = reader.varint_as()?;
        header.check_origin(origin)?;
        if len != 0 {
            bail!(Protocol, "a tensor of {layout:?} has no block");
        }
        return Ok(Place::Empty { origin });
    };
    let offset = reader.varint()?;
    let Some(block) = header.blocks.get(index as usize) else {
        bail!(
            Protocol,
            "a tensor lies in block {index} of {}",
            header.blocks.len()
        );
    };
    if len == 0 {
        bail!(Protocol, "an empty tensor of {layout:?} has a block");
    }
    if offset.checked_add(len).is_none_or(|end| end > block.len) {
        bail!(
            Protocol,
            "a tensor of {len} bytes at offset {offset} leaves its block of {} bytes",
            block.len
        );
    }
    if (block.offset | offset) % ALIGNMENT != 0 {
        bail!(
            Protocol,
            "a tensor at offset {offset} of a block at {} is not aligned to {ALIGNMENT} bytes",
            block.offset
        );
    }
    Ok(Place::Block { index, offset })
}
