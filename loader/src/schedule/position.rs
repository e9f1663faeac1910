//! How far an epoch has come.

use serde::{Deserialize, Serialize};

/// The orders of an epoch that are done. The default is the epoch's start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Every order below this number is done.
    pub delivered: u64,
    /// Later orders that are done too, ascending.
    pub ahead: Vec<u64>,
    /// Whose turn it is in a rotation.
    pub next_worker: usize,
    /// Empty, or one entry for each worker.
    pub workers: Vec<WorkerPosition>,
}

/// One worker's share of a [`Position`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerPosition {
    /// Its batches and errors that were delivered in this epoch.
    pub batches: u64,
    /// Whether its stream is over.
    pub ended: bool,
    /// The state that came with its last delivered reply.
    pub state: Option<Vec<u8>>,
}

/// Far above any real epoch, and low enough that counting on from it cannot overflow.
const MAX_COUNT: u64 = 1 << 62;

impl Position {
    /// Whether no order is done yet.
    pub fn is_start(&self) -> bool {
        self.delivered == 0 && self.ahead.is_empty()
    }

    /// Says why a schedule of `workers` workers cannot go on from here.
    pub fn check(&self, workers: usize) -> Result<(), String> {
        if !self.workers.is_empty() && self.workers.len() != workers {
            let saved = self.workers.len();
            return Err(format!(
                "the position is of {saved} workers, not of {workers}"
            ));
        }
        let batches = self.workers.iter().map(|worker| &worker.batches);
        let mut counts = self.ahead.iter().chain(batches).chain([&self.delivered]);
        if let Some(count) = counts.find(|&&count| count > MAX_COUNT) {
            return Err(format!("the position counts {count} batches"));
        }
        let mut before = self.delivered;
        for &number in &self.ahead {
            if number <= before {
                return Err(format!("the position lists batch {number} after {before}"));
            }
            before = number;
        }
        Ok(())
    }
}
