//! What the two ends of a reader lane share: the page and the messages.
//!
//! On the link the reader sends a [`Join`], and after that single bytes that wake the owner's
//! service thread. The owner sends a welcome and then [`Notice`]s. Batches and releases go through
//! the page.

mod mailbox;

use crate::channel::lane::protocol::Hello;
use crate::channel::lane::{AnyBytes, Apart, Flag, Ring, SleepFlag};
use bytemuck::{Pod, Zeroable};
use mailbox::Mailbox;
use serde::{Deserialize, Serialize};
use std::sync::atomic::AtomicU64;

const RING_WORDS: usize = 8192;

/// Which batches a reader wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Every,
    Latest,
    /// The replies to the sender on this lane.
    Replies(u64),
    /// One item of a queue each time that it asks.
    Getter,
}

/// A reader's first message. It is longer than a sender's, so each kind of listener refuses the other.
pub type Join = (Hello, Role);

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Wake,
    /// The next descriptor on the link is this arena's.
    Map {
        arena: ArenaId,
        len: usize,
    },
    Unmap {
        arena: ArenaId,
    },
}

/// An arena's slot in manifests, and whether it is mapped for writing. A reader may have both.
pub type ArenaId = (u32, bool);

/// Follows the manifest in a frame.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Trailer {
    /// What the reader quotes in each [`Release`].
    pub key: u32,
    /// Nobody else can see the batch's blocks.
    pub is_writable: u16,
    /// In place of the manifest, the frame has the block in which the manifest lies.
    pub is_spill: u16,
}

/// A frame on the release ring. A spilled manifest's block has the index 0, before the batch's own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Release {
    pub key: u32,
    pub index: u32,
}

/// Why one side sleeps. The other wakes it only for that.
pub mod reason {
    /// The owner waits for the reader to take a batch.
    pub const TAKEN: u32 = 1;
    /// A queue waits for a getter to ask.
    pub const ASKED: u32 = 2;
    /// The service thread waits for a release.
    pub const RELEASED: u32 = 1;
    /// The reader waits for a batch or for the end.
    pub const OFFERED: u32 = 1;
    /// A getter waits to hear that the queue is empty.
    pub const ANSWERED: u32 = 2;
}

/// What changes seldom.
#[repr(C)]
pub struct Status {
    /// The owner will offer no more.
    pub owner_done: Flag,
    /// The reader will take no more. Its link stays open while it holds blocks.
    pub reader_done: Flag,
    /// How many arenas have been mapped or unmapped on the link.
    pub notices: AtomicU64,
}

/// Changing this layout changes [`VERSION`](crate::channel::lane::protocol::VERSION).
#[repr(C)]
pub struct Page {
    batch_tail: Apart<AtomicU64>,
    batch_head: Apart<AtomicU64>,
    release_tail: Apart<AtomicU64>,
    release_head: Apart<AtomicU64>,
    /// How many of the ring's batches are settled. The reader takes one by adding 1 with a
    /// compare-and-swap, and the owner recalls the rest with a swap, so exactly one side gets each.
    pub settled: Apart<AtomicU64>,
    /// A getter's count, which is odd while it waits for an item.
    pub ask: Apart<AtomicU64>,
    /// The last ask at which the queue was empty.
    pub empty_at: Apart<AtomicU64>,
    pub reader_asleep: Apart<SleepFlag>,
    pub owner_asleep: Apart<SleepFlag>,
    pub service_asleep: Apart<SleepFlag>,
    pub status: Apart<Status>,
    /// Stands in for the batch ring under [`Role::Latest`].
    pub mailbox: Mailbox,
    batch_words: [AtomicU64; RING_WORDS],
    release_words: [AtomicU64; RING_WORDS],
}

// SAFETY: the page consists of integer atomics.
unsafe impl AnyBytes for Page {}

impl Page {
    #[inline]
    pub fn batch_ring(&self) -> Ring<'_> {
        Ring {
            head: &self.batch_head,
            tail: &self.batch_tail,
            words: &self.batch_words,
        }
    }

    #[inline]
    pub fn release_ring(&self) -> Ring<'_> {
        Ring {
            head: &self.release_head,
            tail: &self.release_tail,
            words: &self.release_words,
        }
    }
}
