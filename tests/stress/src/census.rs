//! What a run uses, and what it leaves behind.

use std::time::Duration;
use test_support::linux;

pub struct Census {
    descriptors: usize,
    threads: usize,
}

impl Census {
    pub fn take() -> Self {
        Self {
            descriptors: linux::descriptors(),
            threads: linux::threads(),
        }
    }

    /// Every descendant has been waited for by now, and a memfd's pages go with its last user.
    pub fn assert_nothing_left(self, own_shm: bool) {
        assert_eq!(crate::system::next_change(), None, "a process is left");
        // This lets go of the pipes that watch forked children, now that those are gone.
        crate::system::fork(|| {});
        crate::system::next_change();
        test_support::eventually(|| linux::threads() == self.threads);
        assert_eq!(
            linux::descriptors(),
            self.descriptors,
            "descriptors are left"
        );
        assert_eq!(linux::mappings(), [""; 0], "mappings are left");
        if !own_shm {
            return println!("left behind: no process, descriptor or mapping; /dev/shm is SKIPPED");
        }
        assert_eq!(linux::shm_bytes(), 0, "shared pages are left");
        assert_eq!(linux::shm_names(), [""; 0], "names are left");
        println!("left behind: no process, descriptor, mapping, name or shared page");
    }
}

/// The receiver's use of memory over a run.
#[derive(Default)]
pub struct Trend(Vec<[usize; 4]>);

impl Trend {
    /// Each with how much it may rise, beyond a quarter, and still be noise.
    const COLUMNS: [(&str, usize); 4] = [
        ("private KiB", 1024),
        ("arena KiB", 8192),
        ("descriptors", 8),
        // Two for each arena: its own, and the page that a forked child stretches over it.
        ("mappings", 16),
    ];

    pub fn sample(&mut self, arena_bytes: usize) {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:"));
        let private = line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok());
        let (descriptors, mappings) = (linux::descriptors(), linux::mappings().len());
        self.0
            .push([private.unwrap(), arena_bytes >> 10, descriptors, mappings]);
    }

    /// Compares the second quarter of the run, when it is warm, with the last.
    pub fn assert_flat(&self) {
        let quarter = self.0.len() / 4;
        assert!(quarter > 0, "the run is too short to show a trend");
        for (column, (name, noise)) in Self::COLUMNS.into_iter().enumerate() {
            let mean = |index: usize| {
                let samples = self.0[index * quarter..][..quarter].iter();
                samples.map(|sample| sample[column]).sum::<usize>() / quarter
            };
            let means = [0, 1, 2, 3].map(mean);
            println!("{name}, mean of each quarter: {means:?}");
            assert!(means[3] <= means[1] + means[1] / 4 + noise, "{name} grew");
        }
    }
}

/// The times from deaths to their effect.
pub struct Delays(Vec<Duration>);

impl Default for Delays {
    /// With its memory in use from the start, so that it does not show in the [`Trend`].
    fn default() -> Self {
        let mut delays = std::hint::black_box(vec![Duration::MAX; 1 << 14]);
        delays.clear();
        Self(delays)
    }
}

impl Delays {
    pub fn add(&mut self, struck_at: u64, noticed_at: u64) {
        self.0
            .push(Duration::from_nanos(noticed_at.saturating_sub(struck_at)));
    }

    pub fn report(mut self, what: &str, within_ms: Option<u64>) {
        self.0.sort_unstable();
        let Some(&worst) = self.0.last() else {
            return assert_eq!(within_ms, None, "no death was timed");
        };
        let count = self.0.len();
        let (median, p99) = (self.0[count / 2], self.0[count * 99 / 100]);
        println!("{what}: median {median:.1?}, 99% {p99:.1?}, worst {worst:.1?} of {count}");
        let limit = within_ms.map_or(Duration::MAX, Duration::from_millis);
        assert!(worst <= limit, "that is longer than {limit:?}");
    }
}
