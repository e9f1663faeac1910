//! Timing every batch as a whole, which in Python would slow the smallest ones by several percent.

use std::{mem, sync::Mutex, time::Instant};

use pyo3::prelude::*;

use super::lock;

#[derive(Default)]
struct State {
    started: Option<Instant>,
    /// The seconds of work that must pass before a batch is due to be timed in parts.
    gap: f64,
    batches: u64,
    seconds: f64,
    last_seconds: f64,
}

impl State {
    fn stop(&mut self) -> Option<f64> {
        let seconds = self.started.take()?.elapsed().as_secs_f64();
        self.gap -= seconds;
        Some(seconds)
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Stopwatch(Mutex<State>);

#[pymethods]
impl Stopwatch {
    /// `head_start` seconds of work count as done.
    #[new]
    fn new(head_start: f64) -> Self {
        Self(Mutex::new(State {
            gap: -head_start,
            ..State::default()
        }))
    }

    /// Begins a batch, and says whether it is due.
    fn start(&self) -> bool {
        let mut state = lock(&self.0);
        state.started = Some(Instant::now());
        state.gap <= 0.0
    }

    /// Counts the batch, unless `take` has ended it.
    fn stop(&self) {
        let mut state = lock(&self.0);
        if let Some(seconds) = state.stop() {
            state.batches += 1;
            state.seconds += seconds;
            state.last_seconds = seconds;
        }
    }

    /// Ends a batch that was timed in parts, and puts the next such batch off by `gap` seconds.
    /// Returns the batches counted since the last call, their seconds, and the last one's seconds.
    fn take(&self, gap: f64) -> (u64, f64, f64) {
        let mut state = lock(&self.0);
        state.stop();
        let counted = mem::take(&mut *state);
        state.gap = counted.gap + gap;
        (counted.batches, counted.seconds, counted.last_seconds)
    }
}
