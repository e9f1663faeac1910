//! How far a store may grow. These are pure functions of the machine's figures.

/// Pages are committed in multiples of this, which is a multiple of every page size.
pub(super) const SMALL_STEP: usize = 256 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// The figures before a step of growth, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    /// What the machine or the cgroup has free.
    pub available: usize,
    pub this_store: usize,
    /// Includes this store.
    pub all_stores: usize,
}

impl Usage {
    /// Whether `step` more bytes may be committed.
    ///
    /// By default the stores leave as much free as they take together. A store with a limit of its
    /// own leaves an eighth of its size, so that a limit set too high does not get a process killed.
    pub(super) fn allows(self, step: usize, has_limit: bool) -> bool {
        let must_stay_free = match has_limit {
            true => (self.this_store + step) / 8,
            false => self.all_stores + step,
        };
        self.available.saturating_sub(step) >= must_stay_free
    }
}

/// How far to commit so that `end` bytes fit: about 3% ahead, in huge pages once those waste little.
pub(super) fn commit_target(end: usize) -> usize {
    let step = match end >= 16 * HUGE_PAGE {
        true => HUGE_PAGE,
        false => SMALL_STEP,
    };
    (end + (end / 32).min(8 * HUGE_PAGE)).next_multiple_of(step)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Grows the stores one after the other on a machine with `free` bytes, as far as they may.
    fn fill(stores: usize, free: usize, has_limit: bool) -> Vec<usize> {
        let mut sizes = vec![0; stores];
        for store in 0..stores {
            loop {
                let (this_store, all_stores) = (sizes[store], sizes.iter().sum());
                let usage = Usage {
                    available: free - all_stores,
                    this_store,
                    all_stores,
                };
                let step = commit_target(this_store + 1) - this_store;
                if !usage.allows(step, has_limit) {
                    break;
                }
                sizes[store] += step;
            }
        }
        sizes
    }

    #[test]
    fn any_number_of_stores_take_half_of_the_free_memory_together() {
        for (stores, free) in [(1, 64 << 20), (3, 1 << 30), (8, 300 << 30)] {
            let taken: usize = fill(stores, free, false).iter().sum();
            assert!((free / 100 * 46..=free / 2).contains(&taken), "{taken}");
        }
    }

    #[test]
    fn a_limit_beyond_the_free_memory_still_leaves_some() {
        assert!((850 << 20..=900 << 20).contains(&fill(1, 1000 << 20, true)[0]));
    }

    #[test]
    fn under_a_tenth_is_committed_ahead() {
        for end in (4 << 20..200 << 20).step_by(100_003) {
            assert!((end..end + end / 10).contains(&commit_target(end)), "{end}");
        }
    }
}
