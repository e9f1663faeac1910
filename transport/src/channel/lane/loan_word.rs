//! The word through which a receiver takes an arena back without its sender's help.
//!
//! The sender adds each block that it allocates to the count, and takes off those that it drops
//! unsent. The receiver sums the blocks that reach it. When the two agree, the sender is writing
//! nothing, and one compare-and-swap ends the loan before it can start to.

use super::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Release},
};

/// Low 16 bits: the loan's number, or zero for none. The rest: bytes in units of 64, wrapping.
#[derive(Default)]
#[repr(transparent)]
pub struct LoanWord(AtomicU64);

const NUMBER: u64 = 0xffff;

#[inline]
fn count(bytes: u64) -> u64 {
    (bytes / 64) << 16
}

impl LoanWord {
    /// Receiver: starts a loan. The sender learns `number`, which is not zero, from a message.
    pub fn open(&self, number: u16) {
        self.0.store(number.into(), Release);
    }

    /// Sender: false if the loan has ended, and then the arena must not be written.
    #[inline]
    pub fn claim(&self, number: u16, bytes: usize) -> bool {
        let add = |word: u64| {
            (word & NUMBER == number.into()).then(|| word.wrapping_add(count(bytes as u64)))
        };
        self.0.fetch_update(AcqRel, Acquire, add).is_ok()
    }

    /// Sender: gives up a claim whose block was never sent.
    #[inline]
    pub fn unclaim(&self, bytes: usize) {
        self.0.fetch_sub(count(bytes as u64), Release);
    }

    /// Receiver: the bytes that the sender is writing or has in flight.
    pub fn outstanding(&self, received: u64) -> u64 {
        (self.0.load(Acquire).wrapping_sub(count(received)) >> 16) * 64
    }

    /// Receiver: ends the loan if nothing is outstanding.
    pub fn recall(&self, received: u64) -> bool {
        let end = |word: u64| (word & !NUMBER == count(received)).then_some(word & !NUMBER);
        self.0.fetch_update(AcqRel, Acquire, end).is_ok()
    }

    /// Receiver: allows no new claim. Those that exist may still be written.
    pub fn revoke(&self) {
        self.0.fetch_and(!NUMBER, AcqRel);
    }
}
