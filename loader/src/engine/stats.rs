//! Counters that tell whether the workers or the consumer set the pace.

use std::fmt;
use std::time::{Duration, Instant};

use pinlane::Route;

/// A loader's counters since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Batches delivered.
    pub batches: u64,
    /// Bytes of tensors in those batches.
    pub bytes: u64,
    /// How often the next batch was not ready when it was asked for.
    pub waits: u64,
    /// Time spent waiting for those batches.
    pub wait: Duration,
    /// Time that the consumer spent between taking a batch and asking for the next.
    pub busy: Duration,
    /// Workers that were replaced.
    pub respawns: u64,
    /// Epochs whose first batches were [made early](crate::LoaderBuilder::prefetch_epochs) and kept.
    pub right_guesses: u64,
    /// Epochs whose early batches were dropped.
    pub wrong_guesses: u64,
    /// The channel's counters: arenas, pinned bytes and so on. Its batches include those that were
    /// never delivered, and the loader's own messages.
    pub transport: pinlane::Stats,
    routes: Vec<(Route, u64)>,
}

impl Stats {
    /// Batches delivered by `route`.
    pub fn batches_by(&self, route: Route) -> u64 {
        let entry = self.routes.iter().find(|entry| entry.0 == route);
        entry.map_or(0, |entry| entry.1)
    }

    /// Who sets the pace: the workers, if waiting for them took more than a tenth of the
    /// consumer's time. `None` before the first batch.
    pub fn bottleneck(&self) -> Option<Bottleneck> {
        (self.batches > 0).then_some(if self.wait > self.busy / 9 {
            Bottleneck::Workers
        } else {
            Bottleneck::Consumer
        })
    }
}

/// The slower side of a loader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bottleneck {
    /// The consumer waits for batches: more or faster workers would help.
    Workers,
    /// Batches wait for the consumer.
    Consumer,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Workers => "workers",
            Self::Consumer => "consumer",
        })
    }
}

/// Keeps the [`Stats`], however many calls one wait is cut into.
#[derive(Default)]
pub struct Meter {
    /// The counters, apart from those that the engine keeps.
    pub stats: Stats,
    /// When the consumer took the batch that it is working on.
    taken: Option<Instant>,
    /// Whether the batch that is being asked for has been counted as a wait.
    is_late: bool,
}

impl Meter {
    /// The consumer asks for a batch. Returns the time to give to [`leave`](Self::leave).
    pub fn enter(&mut self) -> Instant {
        let now = Instant::now();
        if let Some(taken) = self.taken.take() {
            self.stats.busy += now - taken;
        }
        now
    }

    /// The batch that is being asked for is not ready.
    pub fn note_wait(&mut self) {
        self.stats.waits += u64::from(!std::mem::replace(&mut self.is_late, true));
    }

    /// The call returns, with or without a batch.
    pub fn leave(&mut self, entered: Instant, has_batch: bool) {
        let now = Instant::now();
        if self.is_late {
            self.stats.wait += now - entered;
        }
        if has_batch {
            (self.taken, self.is_late) = (Some(now), false);
            self.stats.batches += 1;
        }
    }

    /// Counts how a delivered batch travelled.
    pub fn count(&mut self, route: Route, bytes: usize) {
        self.stats.bytes += bytes as u64;
        let routes = &mut self.stats.routes;
        match routes.iter_mut().find(|entry| entry.0 == route) {
            Some(entry) => entry.1 += 1,
            None => routes.push((route, 1)),
        }
    }

    /// The time until the next epoch is nobody's.
    pub fn pause(&mut self) {
        self.taken = None;
        self.is_late = false;
    }
}
