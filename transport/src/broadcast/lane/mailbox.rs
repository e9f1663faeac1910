//! One frame in shared memory, which each newer frame replaces.
//!
//! The owner writes the slot that is not on offer, and then swaps in the new frame's number. The
//! reader copies the frame, and then swaps that number for zero. If that succeeds, nobody wrote the
//! slot meanwhile. Neither side waits for the other, and a kill leaves a whole frame on offer.

use crate::channel::lane::protocol::MAX_FRAME;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

#[repr(C)]
struct Slot {
    len: AtomicU64,
    words: [AtomicU64; MAX_FRAME / 8],
}

#[repr(C)]
pub struct Mailbox {
    /// The number of the frame on offer, or zero.
    offered: AtomicU64,
    slots: [Slot; 2],
}

impl Mailbox {
    /// Offers a frame. Numbers count up from 1. True if the frame before it was never taken.
    pub fn replace(&self, number: u64, frame: &[u8]) -> bool {
        let slot = &self.slots[number as usize % 2];
        slot.len.store(frame.len() as u64, Relaxed);
        for (word, chunk) in slot.words.iter().zip(frame.chunks(8)) {
            let mut bytes = [0; 8];
            bytes[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        self.offered.swap(number, AcqRel) != 0
    }

    /// Takes the offer back. True if there was one.
    pub fn recall(&self) -> bool {
        self.offered.swap(0, AcqRel) != 0
    }

    pub fn is_empty(&self) -> bool {
        self.offered.load(Acquire) == 0
    }

    /// Copies the frame on offer, and returns its number. The copy is whole only if
    /// [`take`](Self::take) then succeeds.
    pub fn peek(&self, into: &mut Vec<u8>) -> Option<u64> {
        let number = Some(self.offered.load(Acquire)).filter(|&number| number != 0)?;
        let slot = &self.slots[number as usize % 2];
        let len = slot.len.load(Relaxed).min(MAX_FRAME as u64) as usize;
        let words = slot.words[..len.div_ceil(8)].iter();
        into.clear();
        into.extend(words.flat_map(|word| word.load(Relaxed).to_le_bytes()));
        into.truncate(len);
        Some(number)
    }

    pub fn take(&self, number: u64) -> bool {
        (self.offered.compare_exchange(number, 0, AcqRel, Relaxed)).is_ok()
    }
}
