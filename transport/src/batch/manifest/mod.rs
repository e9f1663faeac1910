//! The manifest: a batch described by block, offset, dtype and shape.
//!
//! ```text
//! manifest = value, header, the header's length (u32)
//! header   = ticket, counted device UUIDs, counted blocks (slot, origin, offset, len), note
//! value    = tag (u8), then what the tag calls for; a container's children follow it
//! tensor   = dtype (u8, plus HINTED), rank (u8, plus PERMUTED), hint (u8) if hinted, shape,
//!            strides if permuted, place
//! place    = 0 and an origin, or 1 + a block's index and an offset
//! ```
//!
//! Numbers are varints unless marked, so that a small batch fits in one cache line. The header comes
//! last because the blocks are known only once the tree has been walked.

mod decode;
mod encode;
mod header;

pub(crate) use decode::decode_tree;
pub(crate) use encode::encode_tree;
pub(crate) use header::{BlockRef, Header, finish, split};

use super::limits::{Tally, check_manifest_size as check_size};
use crate::error::{Error, ErrorKind};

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

/// Added to a tensor's dtype when its layout's hint follows its rank.
const HINTED: u8 = 0x80;

/// What is bad input from a caller is a breach of the protocol from a peer.
#[cold]
fn blame_peer(error: Error) -> Error {
    error.with_kind(ErrorKind::Protocol)
}

#[cfg(test)]
mod tests;
