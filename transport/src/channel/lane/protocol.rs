//! The messages of a lane.
//!
//! On the link each side first sends [`MAGIC`] and [`VERSION`], then frames of a 16-bit length and a
//! postcard body: a [`Hello`] and then [`Request`]s from the sender, one [`Welcome`] from the
//! receiver. After that the receiver only sends single bytes, to wake the sender or to carry a
//! descriptor; what it has to say goes on the return ring, in order with its releases.

use crate::arena::{LARGE_ALIGN, SMALL_ALIGN};
use crate::error::{Error, ErrorKind, Result, bail, error};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const MAGIC: [u8; 8] = *b"pinlane\0";
/// Covers these messages, the page's layout and the manifest.
pub const VERSION: u32 = 2;
const PREAMBLE_LEN: usize = 12;

pub const MAX_LABEL: usize = 1024;
/// The longest frame on a ring. A longer manifest goes in a block, and a longer message in pieces.
pub const MAX_FRAME: usize = 8192;
/// Tensors up to this size come from arenas of their own, and may share a block.
pub const MAX_SMALL_TENSOR: usize = 32 << 10;
/// The most that keeping one small tensor keeps.
pub const MAX_SHARED_BLOCK: usize = 64 << 10;

/// The end of each device arena holds the nonce that proves IPC.
pub const NONCE_ROOM: usize = LARGE_ALIGN;

/// The kinds of arena, which are never mixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    Small,
    Large,
    /// On the device with this UUID.
    Device([u8; 16]),
}

impl Class {
    #[inline]
    pub fn for_host(bytes: usize) -> Self {
        if bytes <= MAX_SMALL_TENSOR {
            Self::Small
        } else {
            Self::Large
        }
    }

    #[inline]
    pub fn align(self) -> usize {
        if self == Self::Small {
            SMALL_ALIGN
        } else {
            LARGE_ALIGN
        }
    }

    /// The length of a block for `bytes`.
    #[inline]
    pub fn round_up(self, bytes: usize) -> usize {
        (bytes + self.align() - 1) & !(self.align() - 1)
    }

    #[inline]
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device(_))
    }
}

/// Blocks from this size on are worth arenas of their own size.
pub const BIG_BLOCK: usize = 4 << 20;

/// Whether an arena made for blocks of `unit` bytes should take one of `bytes`. Smaller blocks would
/// split it, or keep an outlier's arena from ever falling idle.
#[inline]
pub fn suits(unit: usize, bytes: usize) -> bool {
    unit < BIG_BLOCK || bytes > unit / 2
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub process: u64,
    pub label: String,
}

/// An `Ok` comes with the descriptors of the page and of the receiver's bell.
pub type Welcome = std::result::Result<Terms, Failure>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// The number by which the receiver knows the lane.
    pub lane: u64,
    pub in_flight: u64,
    /// Device tensors must not fall back to host transfer.
    pub ipc_forced: bool,
    pub is_same_process: bool,
}

/// An [`Error`] on its way to the peer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    kind: u8,
    message: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self {
            kind: error.kind() as u8,
            message: error.to_string().chars().take(1000).collect(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = ErrorKind::from_code(failure.kind).unwrap_or(ErrorKind::Protocol);
        Self::new(kind, failure.message)
    }
}

/// A sender is short of memory. A new ask replaces its last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub id: u64,
    pub class: Class,
    pub bytes: usize,
    /// What the unfinished batch has already, of the same kind of memory.
    pub holding: usize,
    /// How many batches the lane has sent before this one.
    pub batch: u64,
}

/// How long a sender may allocate from a lent arena, unless it is recalled first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Term {
    Open,
    /// Until it sends the batch that [`Ask::batch`] named.
    Batch(u64),
}

impl Term {
    /// Whether a lane that has sent `posted` batches may use the arena.
    #[inline]
    pub fn covers(self, posted: u64) -> bool {
        self == Self::Open || self == Self::Batch(posted)
    }
}

/// From a sender to the service thread.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Ask(Ask),
    /// The sender no longer waits for its last ask.
    Cancel,
    /// The arena is mapped, and its pages are reserved.
    Acknowledge {
        arena: u64,
    },
    Reject {
        arena: u64,
        cause: Failure,
    },
    /// Move the backlog on to the return ring.
    Flush,
}

/// The first byte of a message on the return ring.
pub mod tag {
    /// Starts a [`Release`](super::Release).
    pub const RELEASE: u8 = 0;
    /// The rest is the application's.
    pub const MESSAGE: u8 = 1;
    /// The rest is a [`Notice`](super::Notice).
    pub const NOTICE: u8 = 2;
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Release {
    pub tag: [u8; 4],
    pub slot: u32,
    pub offset: u64,
    pub len: u64,
}

impl Release {
    /// Takes in `next`, if that block starts where this one ends.
    #[inline]
    pub fn join(&mut self, next: &Self) -> bool {
        let is_adjacent =
            (self.slot, self.offset.wrapping_add(self.len)) == (next.slot, next.offset);
        if is_adjacent {
            self.len = self.len.saturating_add(next.len);
        }
        is_adjacent
    }
}

/// A marked frame on the batch ring: the manifest lies in this block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Spill {
    pub slot: u32,
    pub manifest_len: u32,
    pub offset: u64,
    pub len: u64,
}

/// From the service thread to a sender.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Lend(Lend),
    /// The ask has to wait for room.
    Queued {
        ask: u64,
    },
    /// A loan for the same ask may follow, if room comes after all.
    Refuse {
        ask: u64,
        cause: Failure,
    },
    /// The arena in this slot is gone for good: unmap or close it.
    Forget {
        slot: usize,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Lend {
    pub ask: u64,
    pub arena: u64,
    pub slot: usize,
    /// See [`LoanWord`](super::loan_word::LoanWord).
    pub number: u16,
    pub term: Term,
    pub class: Class,
    pub len: usize,
    /// See [`suits`].
    pub unit: usize,
    pub source: Source,
    /// The blocks that the consumer still holds, as offset and length.
    pub held: Vec<(usize, usize)>,
}

/// How the sender gets at a lent arena.
#[derive(Debug, Serialize, Deserialize)]
pub enum Source {
    /// It has it in this slot already.
    Mapped,
    /// A new arena, whose name it must remove and whose pages it must reserve. If it cannot, its
    /// next ask gets a descriptor.
    Name(String),
    /// The next descriptor on the link.
    Descriptor { reserved: bool },
    /// The sender must read `nonce` at the offset `len`, since some drivers fail in silence.
    Ipc { handle: [[u8; 32]; 2], nonce: u64 },
    /// A device arena of the sender's own process.
    SameProcess,
}

pub fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Appends the body of a message to `out`.
pub fn encode(message: &impl Serialize, out: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(message, out).expect("these types always serialise")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Ok(message),
        Ok((_, rest)) => bail!(Protocol, "a message has {} bytes too many", rest.len()),
        Err(cause) => bail!(
            Protocol,
            "a message of {} bytes is malformed: {cause}",
            bytes.len()
        ),
    }
}

/// A message as it goes on the link. Labels and failures are short enough for its length.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = encode(message, vec![0; 2]);
    let len = (frame.len() - 2) as u16;
    frame[..2].copy_from_slice(&len.to_le_bytes());
    frame
}

/// Cuts the bytes from a link into messages.
#[derive(Debug, Default)]
pub struct FrameReader {
    bytes: Vec<u8>,
    greeted: bool,
}

impl FrameReader {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// The next message, once all of it is there.
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.greeted {
            let Some(preamble) = self.bytes.first_chunk::<PREAMBLE_LEN>() else {
                return Ok(None);
            };
            check_preamble(preamble)?;
            self.bytes.drain(..PREAMBLE_LEN);
            self.greeted = true;
        }
        let Some((&len, rest)) = self.bytes.split_first_chunk() else {
            return Ok(None);
        };
        let Some(body) = rest.get(..u16::from_le_bytes(len).into()) else {
            return Ok(None);
        };
        let (message, end) = (decode(body)?, 2 + body.len());
        self.bytes.drain(..end);
        Ok(Some(message))
    }

    /// The peer's first message. One that speaks this protocol and sends another is the wrong kind
    /// of peer, and gets `refusal`.
    pub fn first<T: DeserializeOwned>(&mut self, refusal: &str) -> Result<Option<T>> {
        self.next().map_err(|error| match self.greeted {
            true => error!(Protocol, "{refusal}"),
            false => error,
        })
    }
}

fn check_preamble(preamble: &[u8; PREAMBLE_LEN]) -> Result<()> {
    let [magic @ .., a, b, c, d] = *preamble;
    if magic != MAGIC {
        bail!(
            Protocol,
            "the peer is not pinlane: it began with \"{}\"",
            magic.escape_ascii()
        );
    }
    match u32::from_le_bytes([a, b, c, d]) {
        VERSION => Ok(()),
        theirs => Err(error!(
            Protocol,
            "the peer speaks protocol version {theirs}, and this side version {VERSION}"
        )),
    }
}
