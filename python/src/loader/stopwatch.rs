//! Timing the parts of every batch, which in Python would slow the smallest by several percent.

use std::{mem, sync::Mutex, time::Instant};

use pyo3::prelude::*;

use super::lock;

const DATASET: usize = 0;
const COLLATE: usize = 1;
const SEND: usize = 2;

/// The seconds in each part.
type Parts = [f64; 3];

#[derive(Default)]
struct State {
    /// The part that is running, and since when.
    running: Option<(usize, Instant)>,
    latest: Parts,
    /// The batches since the last `take`.
    batches: u64,
    sums: Parts,
    /// The seconds of work that must pass before a batch is to be sampled.
    gap: f64,
}

impl State {
    fn switch_to(&mut self, part: usize) {
        let now = Instant::now();
        if let Some((before, since)) = self.running.replace((part, now)) {
            let seconds = (now - since).as_secs_f64();
            self.latest[before] += seconds;
            self.sums[before] += seconds;
        }
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Stopwatch {
    state: Mutex<State>,
    interval: f64,
    slow: f64,
}

#[pymethods]
impl Stopwatch {
    /// It asks to be read after `interval` seconds of work, and after a batch that takes `slow`.
    /// For sampling, `head_start` seconds count as done.
    #[new]
    fn new(interval: f64, slow: f64, head_start: f64) -> Self {
        let state = Mutex::new(State {
            gap: -head_start,
            ..State::default()
        });
        Self {
            state,
            interval,
            slow,
        }
    }

    /// Begins a batch, and says whether to sample it.
    fn start(&self) -> bool {
        let mut state = lock(&self.state);
        state.running = Some((DATASET, Instant::now()));
        state.latest = Parts::default();
        state.gap <= 0.0
    }

    fn fetched(&self) {
        lock(&self.state).switch_to(COLLATE);
    }

    /// Not called where collating and sending are one step, which then counts as collating.
    fn collated(&self) {
        lock(&self.state).switch_to(SEND);
    }

    /// Ends the batch, and says whether to `take` the figures now.
    fn stop(&self) -> bool {
        let mut state = lock(&self.state);
        // The dataset's failure, or a stream's end, is work but no batch.
        state.batches += u64::from(matches!(state.running, Some((COLLATE | SEND, _))));
        state.switch_to(DATASET);
        state.running = None;
        let (is_sampled, took) = (state.gap <= 0.0, state.latest.iter().sum::<f64>());
        state.gap -= took;
        is_sampled || took >= self.slow || state.sums.iter().sum::<f64>() >= self.interval
    }

    /// The batches since the last call, their parts, and the parts of the latest.
    fn take(&self) -> (u64, Parts, Parts) {
        let mut state = lock(&self.state);
        let batches = mem::take(&mut state.batches);
        (batches, mem::take(&mut state.sums), state.latest)
    }

    /// Puts the next sampled batch off by this many seconds of work.
    fn put_off(&self, seconds: f64) {
        lock(&self.state).gap += seconds;
    }
}
