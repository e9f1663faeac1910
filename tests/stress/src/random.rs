//! Seeded choices.

pub use pinlane_loader::Rng;

/// A generator of its own for each pair.
pub fn derive(seed: u64, word: u64) -> Rng {
    Rng::new(Rng::new(Rng::new(seed).next_u64() ^ word).next_u64())
}

/// More ways to draw from a generator.
pub trait Draw {
    /// True once in `count` times.
    fn one_in(&mut self, count: u64) -> bool;
    /// Below `len`.
    fn index(&mut self, len: usize) -> usize;
    /// Up to `most`, with each number of digits as likely as any other.
    fn any_scale(&mut self, most: u64) -> u64;
}

impl Draw for Rng {
    fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    fn index(&mut self, len: usize) -> usize {
        self.below(len as u64) as usize
    }

    fn any_scale(&mut self, most: u64) -> u64 {
        let halvings = self.below(u64::from(most.max(1).ilog2()) + 1);
        self.below((most >> halvings) + 1)
    }
}
