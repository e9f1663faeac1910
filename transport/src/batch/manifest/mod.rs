//! The manifest: a batch described by block, offset, dtype and shape.
//!
//! ```text
//! manifest = value, header
//! header   = details if any, `BlockRef`s, ticket (u64) if not 0, summary (u32)
//! summary  = four times the number of blocks, plus a flag for the details and one for the ticket
//! details  = counted device UUIDs, note, the length of both (u32)
//! value    = tag (u8), then what the tag calls for; a container's children follow it
//! tensor   = a `TensorHead`, the shape, and the strides if permuted (each a u64)
//! ```
//!
//! Other numbers are varints. Tensors and blocks have fixed widths, since most batches consist of
//! little else and these are read with one bounds check each. The header comes last because the
//! blocks are known only once the tree has been walked, and is read from its end.

mod decode;
mod encode;
mod header;

pub(crate) use decode::decode_tree;
pub(crate) use encode::encode_tree;
pub(crate) use header::{BlockRef, Header, finish, split};

use super::limits::{Tally, check_manifest_size as check_size};
use crate::error::{Error, ErrorKind};
use bytemuck::{Pod, Zeroable};

/// Where a tensor's bytes lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Nowhere, as it has none. `origin` is as in [`BlockRef`].
    Empty { origin: u32 },
    /// `offset` bytes into the block at `index` of [`Header::blocks`].
    Block { index: u32, offset: u64 },
}

/// The first byte of each kind of value.
mod tag {
    pub const NONE: u8 = 0;
    pub const FALSE: u8 = 1;
    pub const TRUE: u8 = 2;
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const STR: u8 = 5;
    pub const BYTES: u8 = 6;
    pub const LIST: u8 = 7;
    pub const TUPLE: u8 = 8;
    pub const MAP: u8 = 9;
    pub const TAGGED: u8 = 10;
    pub const TENSOR: u8 = 11;
    pub const NESTED: u8 = 12;
    pub const EMBEDDING: u8 = 13;
}

/// Added to a tensor's rank when its strides follow its shape.
const PERMUTED: u8 = 0x80;

/// What comes before a tensor's shape.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct TensorHead {
    dtype: u8,
    /// Plus [`PERMUTED`].
    rank: u8,
    hint: u8,
    /// One more than the index of its block, or 0 if it has no bytes.
    block: u32,
    /// Its offset in the block, or else its origin.
    detail: u64,
}

/// What is bad input from a caller is a breach of the protocol from a peer.
#[cold]
fn blame_peer(error: Error) -> Error {
    error.with_kind(ErrorKind::Protocol)
}

#[cfg(test)]
mod tests;
