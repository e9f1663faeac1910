//! Hooks for the stress tests: the protocol's steps, and the parsers of a peer's bytes.

pub use crate::step::{Step, on_step};

use crate::batch::manifest::{self, Place};
use crate::batch::{Layout, Leaf, Value};
use crate::channel::lane::protocol::{
    self, Ask, Class, FrameReader, Hello, Lend, Notice, Request, Source, Term, Terms, Welcome,
};
use crate::error::{Error, Result, error};

/// Reads a manifest. `leaf` gets each tensor's layout and, unless it is empty, its offset and the
/// length of its block.
pub fn parse_manifest<T: Leaf>(
    bytes: &[u8],
    mut leaf: impl FnMut(Layout, Option<(u64, u64)>) -> T,
) -> Result<Value<T>> {
    let (mut header, mut root) = (manifest::Header::default(), Value::None);
    let tree = manifest::split(bytes, &mut header)?;
    manifest::decode_tree(&header, tree, &mut root, |layout, place| {
        let place = match place {
            Place::Empty { .. } => None,
            Place::Block { index, offset } => Some((offset, header.blocks[index as usize].len)),
        };
        Ok(leaf(layout, place))
    })?;
    Ok(root)
}

/// Reads what a sender writes to a link, `piece` bytes at a time, and describes each message.
pub fn parse_from_sender(bytes: &[u8], piece: usize) -> Result<Vec<String>> {
    let (mut reader, mut messages) = (FrameReader::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        reader.feed(piece);
        if messages.is_empty() {
            messages.extend(reader.next::<Hello>()?.map(|hello| format!("{hello:?}")));
        }
        while !messages.is_empty()
            && let Some(request) = reader.next::<Request>()?
        {
            messages.push(format!("{request:?}"));
        }
    }
    Ok(messages)
}

/// Reads a receiver's answer to the hello. Returns whether it is all there.
pub fn parse_welcome(bytes: &[u8]) -> Result<bool> {
    let mut reader = FrameReader::default();
    reader.feed(bytes);
    Ok(reader
        .next::<Welcome>()?
        .map(|welcome| welcome.map_err(Error::from))
        .is_some())
}

/// Reads a notice of the return ring.
pub fn parse_notice(bytes: &[u8]) -> Result<()> {
    protocol::decode::<Notice>(bytes).map(drop)
}

/// One request of each kind, as it goes on the link.
pub fn sample_requests() -> Vec<Vec<u8>> {
    let ask = |class| {
        Request::Ask(Ask {
            id: 1,
            class,
            bytes: 1 << 16,
            holding: 0,
            batch: 0,
        })
    };
    let cause = (&error!(OutOfMemory, "full")).into();
    let requests = [
        ask(Class::Large),
        ask(Class::Device([7; 16])),
        Request::Cancel,
        Request::Acknowledge { arena: 1 },
        Request::Reject { arena: 2, cause },
        Request::Flush,
    ];
    requests.iter().map(protocol::frame).collect()
}

/// Good input for each of [`parse_from_sender`], [`parse_welcome`] and [`parse_notice`].
pub fn sample_handshake() -> [Vec<u8>; 3] {
    let hello = Hello {
        process: 1,
        label: "label".into(),
    };
    let welcome: Welcome = Ok(Terms {
        lane: 1,
        in_flight: 4,
        ipc_forced: false,
        is_same_process: false,
    });
    let lend = Notice::Lend(Lend {
        ask: 1,
        arena: 1,
        slot: 0,
        number: 1,
        class: Class::Small,
        len: 4096,
        unit: 64,
        source: Source::Name("name".into()),
        held: vec![(0, 64)],
        term: Term::Batch(0),
    });
    let requests = sample_requests().concat();
    [
        [protocol::preamble(), protocol::frame(&hello), requests].concat(),
        [protocol::preamble(), protocol::frame(&welcome)].concat(),
        protocol::encode(&lend, Vec::new()),
    ]
}
