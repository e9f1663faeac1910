//! The part of a manifest that concerns the whole batch.

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use smallvec::SmallVec;

use super::{blame_peer, check_size};
use crate::{
    batch::wire::{Put, Reader},
    error::{Result, bail},
};

/// A range of an arena that a batch hands over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BlockRef {
    /// Which of the lane's arenas.
    pub slot: u32,
    /// Where it was made: 0 for the host, else one more than an index into [`Header::devices`].
    pub origin: u32,
    pub offset: u64,
    pub len: u64,
}

/// What the receiver must know before it reads the tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    /// The sender's number for this batch.
    pub ticket: u64,
    /// The UUIDs of the devices on which tensors were made.
    pub devices: Vec<[u8; 16]>,
    pub blocks: SmallVec<[BlockRef; 4]>,
    /// The reason for a fallback; usually empty.
    pub note: String,
}

impl Header {
    #[inline]
    pub(super) fn check_origin(&self, origin: u32) -> Result<()> {
        let devices = self.devices.len();
        if origin as usize > devices {
            bail!(
                Protocol,
                "a manifest refers to device {origin} of {devices}"
            );
        }
        Ok(())
    }
}

/// The flags in a header's summary, below its number of blocks.
const HAS_TICKET: u32 = 1;
const HAS_DETAILS: u32 = 2;
const FLAG_BITS: u32 = 2;

/// Completes a manifest whose tree is in `out`.
#[inline]
pub(crate) fn finish(header: &Header, out: &mut Vec<u8>) -> Result<()> {
    // A number too great for 32 bits fails the check at the end.
    let mut summary = (header.blocks.len() as u32) << FLAG_BITS;
    if !header.devices.is_empty() || !header.note.is_empty() {
        let start = out.len();
        out.put_varint(header.devices.len() as u64);
        header.devices.iter().for_each(|uuid| out.put_pod(uuid));
        out.put_str(&header.note);
        out.put_u32((out.len() - start) as u32);
        summary |= HAS_DETAILS;
    }
    header.blocks.iter().for_each(|block| out.put_pod(block));
    if header.ticket != 0 {
        out.put_u64(header.ticket);
        summary |= HAS_TICKET;
    }
    out.put_u32(summary);
    check_size(out.len())
}

/// Reads the header over `header`, whose room is reused, and returns the tree.
#[inline]
pub(crate) fn split<'a>(mut bytes: &'a [u8], header: &mut Header) -> Result<&'a [u8]> {
    check_size(bytes.len()).map_err(blame_peer)?;
    let summary = u32::from_le(pod_read_unaligned(take_last(&mut bytes, 4)?));
    header.ticket = match summary & HAS_TICKET {
        0 => 0,
        _ => u64::from_le(pod_read_unaligned(take_last(&mut bytes, 8)?)),
    };
    let count = (summary >> FLAG_BITS) as usize;
    let blocks = take_last(&mut bytes, count.saturating_mul(size_of::<BlockRef>()))?;
    header.devices.clear();
    header.note.clear();
    if summary & HAS_DETAILS != 0 {
        bytes = split_details(bytes, header)?;
    }
    header.blocks.clear();
    for block in blocks.chunks_exact(size_of::<BlockRef>()) {
        let block: BlockRef = pod_read_unaligned(block);
        let BlockRef { offset, len, .. } = block;
        header.check_origin(block.origin)?;
        if offset.checked_add(len).is_none() {
            bail!(
                Protocol,
                "a block of {len} bytes at offset {offset} has no end"
            );
        }
        header.blocks.push(block);
    }
    Ok(bytes)
}

#[cold]
fn split_details<'a>(mut bytes: &'a [u8], header: &mut Header) -> Result<&'a [u8]> {
    let len = u32::from_le(pod_read_unaligned(take_last(&mut bytes, 4)?));
    let mut reader = Reader::new(take_last(&mut bytes, len as usize)?);
    for _ in 0..reader.count(size_of::<[u8; 16]>())? {
        header.devices.push(reader.pod()?);
    }
    header.note.push_str(reader.str()?);
    reader.finish().map(|()| bytes)
}

#[inline(always)]
fn take_last<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    let left = bytes.len();
    let Some(start) = left.checked_sub(len) else {
        bail!(
            Protocol,
            "a manifest is too short for its header: {len} bytes wanted, {left} left"
        );
    };
    let last;
    (*bytes, last) = bytes.split_at(start);
    Ok(last)
}
