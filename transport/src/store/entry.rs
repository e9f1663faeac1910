//! Writing a value into a store, and reading it back through the manifest's validator.
//!
//! ```text
//! entry = the tensors as one block, the manifest's length (u64), the manifest
//! ```
//!
//! The index points at the length. The block ends there, so the manifest holds no address.

use super::index::Index;
use super::space::Space;
use crate::arena::{Block, Hold, SMALL_ALIGN, Span, Tensor, copy_bytes};
use crate::batch::manifest::{self, BlockRef, Header, Place};
use crate::batch::{Leaf, Value};
use crate::device::Device;
use crate::error::{Result, bail, error};
use crate::step::Step;
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

const LENGTH_BYTES: usize = size_of::<u64>();

/// Returns false if `key` had an entry already, or another writer won the race for it.
pub(super) fn insert<T: Leaf>(
    space: &Space,
    index: Index,
    key: usize,
    value: &Value<T>,
) -> Result<bool> {
    let slot = index.slot(space, key)?;
    if slot.load(Acquire) != 0 {
        return Ok(false);
    }
    let (manifest, block_len) = describe(value)?;
    let len = block_len.saturating_add(LENGTH_BYTES + manifest.len());
    let align = if block_len > 0 { SMALL_ALIGN } else { 1 };
    let start = space.append(len, align, |room| {
        let (block, rest) = room.split_at_mut(block_len);
        let mut offset = 0;
        value.for_each_tensor(|tensor| {
            let bytes = tensor.host_bytes().unwrap_or_default();
            copy_bytes(&mut block[offset..][..bytes.len()], bytes, bytes.len());
            offset += bytes.len().next_multiple_of(SMALL_ALIGN);
        });
        rest[..LENGTH_BYTES].copy_from_slice(&(manifest.len() as u64).to_le_bytes());
        rest[LENGTH_BYTES..].copy_from_slice(&manifest);
    })?;
    Step::StoreWritten.reached();
    let published = slot.compare_exchange(0, (start + block_len) as u64, Release, Acquire);
    Step::StorePublished.reached();
    Ok(published.is_ok())
}

/// The manifest of `value`, and the length of its block.
pub(super) fn describe<T: Leaf>(value: &Value<T>) -> Result<(Vec<u8>, usize)> {
    let (mut bytes, mut block_len) = (Vec::with_capacity(256), 0_usize);
    manifest::encode_tree(value, &mut bytes, |tensor| {
        let (layout, offset) = (tensor.layout(), block_len as u64);
        if tensor.host_bytes().map(<[u8]>::len) != Some(layout.byte_len()) {
            bail!(
                InvalidInput,
                "a store keeps host memory, and a tensor of {layout:?} is not there"
            );
        }
        block_len += layout.byte_len().next_multiple_of(SMALL_ALIGN);
        Ok(match layout.is_empty() {
            true => Place::Empty { origin: 0 },
            false => Place::Block { index: 0, offset },
        })
    })?;
    let mut header = Header::default();
    header.blocks.extend((block_len > 0).then(|| BlockRef {
        len: block_len as u64,
        ..BlockRef::default()
    }));
    manifest::finish(&header, &mut bytes)?;
    Ok((bytes, block_len))
}

#[inline]
pub(super) fn get(space: &Arc<Space>, index: Index, key: usize) -> Result<Option<Value<Tensor>>> {
    let Some(offset) = index.find(space, key)? else {
        return Ok(None);
    };
    let len = bytemuck::pod_read_unaligned(space.bytes(offset, LENGTH_BYTES)?);
    let shared = space.bytes(offset + LENGTH_BYTES, u64::from_le(len) as usize)?;
    let copy = SmallVec::<[u8; 512]>::from_slice(shared);
    let mut header = Header::default();
    let tree = manifest::split(&copy, &mut header)?;
    let hold = match header.blocks[..] {
        [] => None,
        [block] => Some(hold_block(space, offset, block.len as usize)?),
        _ => bail!(Protocol, "an entry has {} blocks", header.blocks.len()),
    };
    let mut value = Value::None;
    manifest::decode_tree(&header, tree, &mut value, |layout, place| {
        Ok(match (place, &hold) {
            (Place::Block { offset, .. }, Some(hold)) => {
                Tensor::in_block(layout, hold.clone(), offset as usize)
            }
            _ => Tensor::empty(layout, Device::CPU, false),
        })
    })?;
    Ok(Some(value))
}

/// Holds the `len` bytes before `end`.
fn hold_block(space: &Arc<Space>, end: usize, len: usize) -> Result<Arc<Hold>> {
    let start = end.checked_sub(len);
    let start = (start.filter(|start| start.is_multiple_of(SMALL_ALIGN))).ok_or_else(|| {
        error!(
            Protocol,
            "a block of {len} bytes cannot end at offset {end}"
        )
    })?;
    let base = space.bytes(start, len)?.as_ptr().expose_provenance();
    let span = Span {
        offset: 0,
        len,
        key: 0,
    };
    // SAFETY: the bytes lie in the space, which the block keeps, and an entry never changes.
    Ok(Hold::internal(unsafe {
        Block::new(space.clone(), base, span)
    }))
}
