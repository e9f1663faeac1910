//! A single-producer ring of byte frames in shared memory.
//!
//! A frame is one header word (its length, and a mark) and its bytes in whole words. One store of
//! the tail publishes it, so a producer that is killed leaves it whole or invisible. Each end keeps
//! its own position privately and trusts nothing that it reads.

use super::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use std::mem::MaybeUninit;

/// The shared parts. Positions count words and never wrap.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// Up to where the consumer has read.
    pub head: &'a AtomicU64,
    /// Up to where the producer has written.
    pub tail: &'a AtomicU64,
    /// A power of two in number.
    pub words: &'a [AtomicU64],
}

impl Ring<'_> {
    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        &self.words[position as usize & (self.words.len() - 1)]
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.words.len() as u64
    }
}

/// The peer wrote something impossible.
#[derive(Debug)]
pub struct Corrupt {
    pub what: &'static str,
    pub value: u64,
}

const MARK: u64 = 1 << 63;

#[inline]
fn frame_words(len: u64) -> u64 {
    1 + len.div_ceil(8)
}

#[derive(Debug, Default)]
pub struct Producer {
    tail: u64,
    /// The head when last read; reading it each time would pull its cache line over.
    head: u64,
}

impl Producer {
    #[inline]
    pub fn has_room(&mut self, ring: Ring<'_>, len: usize) -> Result<bool, Corrupt> {
        let end = self.tail + frame_words(len as u64);
        if end - self.head > ring.capacity() {
            let head = ring.head.load(Acquire);
            if head < self.head || head > self.tail {
                return Err(Corrupt {
                    what: "its head",
                    value: head,
                });
            }
            self.head = head;
        }
        Ok(end - self.head <= ring.capacity())
    }

    /// Returns false, and writes nothing, if there is no room.
    #[inline(always)]
    pub fn push(&mut self, ring: Ring<'_>, bytes: &[u8], mark: bool) -> Result<bool, Corrupt> {
        if !self.has_room(ring, bytes.len())? {
            return Ok(false);
        }
        let mut tail = self.tail;
        let mut put = |word| {
            ring.word(tail).store(word, Relaxed);
            tail += 1;
        };
        put(bytes.len() as u64 | if mark { MARK } else { 0 });
        let (whole, rest) = bytes.as_chunks();
        whole.iter().for_each(|&word| put(u64::from_le_bytes(word)));
        match (rest.len(), bytes.last_chunk()) {
            (0, _) => {}
            (len, Some(&last)) => put(u64::from_le_bytes(last) >> (64 - 8 * len)),
            (_, None) => put(rest
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte))),
        }
        self.tail = tail;
        ring.tail.store(tail, Release);
        Ok(true)
    }

    /// An address that will be written soon, beyond the cache lines that the consumer is watching.
    #[inline]
    pub fn address_ahead(&self, ring: Ring<'_>) -> usize {
        std::ptr::from_ref(ring.word(self.tail + 32)).addr()
    }
}

#[derive(Debug, Default)]
pub struct Consumer {
    head: u64,
    /// The tail when last read.
    tail: u64,
}

impl Consumer {
    #[inline]
    pub fn is_empty(&self, ring: Ring<'_>) -> bool {
        self.head == self.tail && ring.tail.load(Relaxed) == self.head
    }

    /// The first two cache lines of the next frame.
    #[inline]
    pub fn next_addresses(&self, ring: Ring<'_>) -> [usize; 2] {
        [0, 8].map(|ahead| std::ptr::from_ref(ring.word(self.head + ahead)).addr())
    }

    /// Appends the next frame to `into`, and returns its mark.
    #[inline(always)]
    pub fn pop(&mut self, ring: Ring<'_>, into: &mut Vec<u8>) -> Result<Option<bool>, Corrupt> {
        if self.head == self.tail {
            let tail = ring.tail.load(Acquire);
            if tail == self.head {
                return Ok(None);
            }
            if tail.wrapping_sub(self.head) > ring.capacity() {
                return Err(Corrupt {
                    what: "its tail",
                    value: tail,
                });
            }
            self.tail = tail;
        }
        let header = ring.word(self.head).load(Relaxed);
        let (len, words) = (header & !MARK, frame_words(header & !MARK));
        if words > self.tail - self.head {
            return Err(Corrupt {
                what: "a frame's length",
                value: len,
            });
        }
        let count = words as usize - 1;
        into.reserve(8 * count);
        let room = &mut into.spare_capacity_mut().as_chunks_mut().0[..count];
        for (bytes, at) in room.iter_mut().zip(self.head + 1..) {
            *bytes = ring
                .word(at)
                .load(Relaxed)
                .to_le_bytes()
                .map(MaybeUninit::new);
        }
        // SAFETY: the loop has written `len` bytes, rounded up to whole words.
        unsafe { into.set_len(into.len() + len as usize) };
        self.head += words;
        ring.head.store(self.head, Release);
        Ok(Some(header & MARK != 0))
    }
}
