//! The part of a manifest that concerns the whole batch.

use bytemuck::{Pod, Zeroable};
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

/// Completes a manifest whose tree is in `out`.
#[inline]
pub(crate) fn finish(header: &Header, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    out.put_varint(header.ticket);
    out.put_varint(header.devices.len() as u64);
    header.devices.iter().for_each(|uuid| out.put_pod(uuid));
    out.put_varint(header.blocks.len() as u64);
    header.blocks.iter().for_each(|block| out.put_pod(block));
    out.put_str(&header.note);
    // A length too great for 32 bits fails the check below.
    out.put_u32((out.len() - start) as u32);
    check_size(out.len())
}

/// Reads the header over `header`, whose room is reused, and returns the tree.
#[inline]
pub(crate) fn split<'a>(bytes: &'a [u8], header: &mut Header) -> Result<&'a [u8]> {
    check_size(bytes.len()).map_err(blame_peer)?;
    let parts = bytes.split_last_chunk().and_then(|(body, len)| {
        let tree_len = body.len().checked_sub(u32::from_le_bytes(*len) as usize)?;
        Some(body.split_at(tree_len))
    });
    let Some((tree, trailer)) = parts else {
        bail!(
            Protocol,
            "a manifest of {} bytes is too short for its header",
            bytes.len()
        );
    };

    let mut reader = Reader::new(trailer);
    header.ticket = reader.varint()?;
    header.devices.clear();
    header.blocks.clear();
    for _ in 0..reader.count(size_of::<[u8; 16]>())? {
        header.devices.push(reader.pod()?);
    }
    for _ in 0..reader.count(size_of::<BlockRef>())? {
        let block @ BlockRef {
            origin,
            offset,
            len,
            ..
        } = reader.pod()?;
        header.check_origin(origin)?;
        if offset.checked_add(len).is_none() {
            bail!(
                Protocol,
                "a block of {len} bytes at offset {offset} has no end"
            );
        }
        header.blocks.push(block);
    }
    header.note.clear();
    match reader.str()? {
        "" => {}
        note => header.note.push_str(note),
    }
    reader.finish()?;
    Ok(tree)
}
