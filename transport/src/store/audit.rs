//! When a cache checks its dataset. The loaders of all languages follow these rules.

use super::Store;
use super::entry;
use super::space::{agree, hash};
use crate::batch::{Leaf, Value};
use crate::error::{Result, bail};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// How many samples stand for a dataset.
const PROBES: usize = 8;
/// The first samples are all made twice: a coin flip then goes unnoticed once in 65,536 runs.
const EARLY_ENTRIES: u64 = 16;
/// So is one in this many of the rest, for rarer randomness.
const LATER_PERIOD: u64 = 128;
/// A kept sample is made again about twice in an epoch, within these numbers of hits.
const RECHECK_HITS: (u64, u64) = (16, 1024);
/// A recheck that is not quick is followed by a pause of this many times its length.
const RECHECK_PAUSE: u32 = 100;
const QUICK_RECHECK: Duration = Duration::from_millis(1);

/// One dataset's right to use a store.
#[derive(Clone, Debug)]
pub struct Audit {
    store: Store,
    token: u64,
}

impl Audit {
    /// `token` is a random number that the copies of one dataset share, so that a new worker need
    /// not repeat what an earlier one has checked.
    pub fn new(store: Store, token: u64) -> Self {
        let token = token.max(1);
        Self { store, token }
    }

    fn mark(&self) -> &AtomicU64 {
        let marks = &self.store.space.header().audits;
        &marks[self.token as usize % marks.len()]
    }

    /// The samples to make and [`confirm`](Self::confirm) before a dataset of `len` uses the store.
    /// `None` once that has been done.
    pub fn probes(&self, len: usize) -> Option<Vec<usize>> {
        let count = PROBES.min(len);
        let spread = |probe| probe * (len - 1) / (count - 1).max(1);
        (self.mark().load(Relaxed) != self.token).then(|| (0..count).map(spread).collect())
    }

    /// Fails if an earlier user's probes had another hash.
    pub fn confirm(&self, digest: u64) -> Result<()> {
        if !agree(&self.store.space.header().samples, digest) {
            bail!(
                AlreadyExists,
                "the name {:?} is in use for a dataset with other samples; give this one its own name",
                self.store.name
            );
        }
        self.mark().store(self.token, Relaxed);
        Ok(())
    }

    /// A hash of all that a store would keep of `value`.
    pub fn digest<T: Leaf>(value: &Value<T>) -> Result<u64> {
        let (mut parts, _) = entry::describe(value)?;
        value.for_each_tensor(|tensor| {
            parts.extend(hash(tensor.host_bytes().unwrap_or_default()).to_le_bytes());
        });
        Ok(hash(parts))
    }

    /// Whether the next sample must be made twice, and be the same both times, before it is kept.
    pub fn wants_repeat(&self) -> bool {
        let entries = self.store.stats().entries;
        entries < EARLY_ENTRIES || entries.is_multiple_of(LATER_PERIOD)
    }

    /// Whether the sample of the latest hit must be made again, and be the same as the kept one.
    ///
    /// Only this shows a dataset that has changed since, or that follows the epoch or a worker's
    /// seed. It stays true, in all processes, until one calls [`pass_recheck`](Self::pass_recheck).
    #[inline]
    pub fn wants_recheck(&self) -> bool {
        let header = self.store.space.header();
        header.hits.load(Relaxed) >= header.recheck_hits.load(Relaxed)
            && micros_in(Duration::ZERO) >= header.recheck_micros.load(Relaxed)
    }

    /// Puts the next recheck off, after one that `took` so long on a dataset of `len` samples.
    pub fn pass_recheck(&self, len: usize, took: Duration) {
        let header = self.store.space.header();
        // An odd period moves on through the indices of a dataset that is read in order.
        let period = (len as u64 / 2).clamp(RECHECK_HITS.0, RECHECK_HITS.1) | 1;
        let hits = header.hits.load(Relaxed).saturating_add(period);
        header.recheck_hits.store(hits, Relaxed);
        let pause = (took.saturating_sub(QUICK_RECHECK)).saturating_mul(RECHECK_PAUSE);
        header.recheck_micros.store(micros_in(pause), Relaxed);
    }
}

/// What the system's clock will read after `pause`. Unlike an `Instant`, processes can share it.
fn micros_in(pause: Duration) -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().saturating_add(pause).as_micros() as u64
}
