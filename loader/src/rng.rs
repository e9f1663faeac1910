//! Random numbers that every release repeats. Saved states rely on it, so nothing here may change.

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
pub(crate) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// What a generator is for. Generators for different purposes share no numbers.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Sampler = 1,
    Batch = 2,
    StreamStart = 3,
    StreamBatch = 4,
}

/// A SplitMix64 generator, which gives the same numbers on every platform and in every release.
///
/// It is not for secrets. For other distributions, seed a generator of your choice from
/// [`next_u64`](Self::next_u64).
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// A generator that starts from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The generator for one purpose and place, such as an epoch, a rank and a batch number.
    pub(crate) fn derive(seed: u64, purpose: Purpose, place: &[u64]) -> Self {
        let first = Self(seed).fork(purpose as u64);
        place.iter().fold(first, |rng, &word| rng.fork(word))
    }

    /// An independent generator for each `word`.
    pub(crate) fn fork(&self, word: u64) -> Self {
        Self(mix(self.clone().next_u64() ^ word))
    }

    /// 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(STEP);
        mix(self.0)
    }

    /// A number from 0 up to but not including `bound`; 0 if `bound` is 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    /// A number from 0 up to but not including 1.
    pub fn uniform(&mut self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}
