//! A shuffle that takes no memory and no time to start or resume, however long the dataset is.

use crate::rng::{Rng, mix};

/// Halves of fewer bits would mix unevenly.
const MIN_BITS: u32 = 8;

/// A Feistel network of eight rounds over the smallest power of two that holds `len`, applied again
/// until the result is below `len`.
pub(super) struct Permutation {
    len: u64,
    keys: [[u64; 2]; 4],
    low_bits: u32,
    high_bits: u32,
}

impl Permutation {
    pub fn new(len: usize, mut rng: Rng) -> Self {
        let len = len as u64;
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(MIN_BITS);
        Self {
            len,
            keys: std::array::from_fn(|_| [rng.next_u64(), rng.next_u64()]),
            low_bits: bits / 2,
            high_bits: bits - bits / 2,
        }
    }

    /// The index at `position`, which must be below the length.
    pub fn at(&self, position: usize) -> usize {
        let mut value = position as u64;
        loop {
            let (mut high, mut low) = (value >> self.low_bits, value % (1 << self.low_bits));
            for [first, second] in self.keys {
                high ^= mix(low ^ first) >> (u64::BITS - self.high_bits);
                low ^= mix(high ^ second) >> (u64::BITS - self.low_bits);
            }
            value = high << self.low_bits | low;
            if value < self.len {
                return value as usize;
            }
        }
    }
}
