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

/// What one reply changes in a [`Position`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// Who replied.
    pub worker: usize,
    /// The order that it answered.
    pub number: u64,
    /// If the answer is the end of its stream: its later orders, which are done too.
    pub ended_with: Option<Vec<u64>>,
    /// The dataset's state after the reply.
    pub state: Option<Vec<u8>>,
}

/// Far above any real epoch, and low enough that counting on from it cannot overflow.
const MAX_COUNT: u64 = 1 << 62;

impl Position {
    /// Whether no order is done yet.
    pub fn is_start(&self) -> bool {
        self.delivered == 0 && self.ahead.is_empty()
    }

    /// The first order from `number` on that is not done.
    pub fn first_open(&self, number: u64) -> u64 {
        let mut number = number.max(self.delivered);
        while self.ahead.binary_search(&number).is_ok() {
            number += 1;
        }
        number
    }

    /// Counts a reply. `workers` must have an entry for its worker.
    pub fn advance(&mut self, receipt: &Receipt) {
        let worker = &mut self.workers[receipt.worker];
        match receipt.ended_with {
            Some(_) => worker.ended = true,
            None => worker.batches += 1,
        }
        if receipt.state.is_some() {
            worker.state.clone_from(&receipt.state);
        }
        self.next_worker = (receipt.worker + 1) % self.workers.len();
        self.finish(receipt.number);
        for &number in receipt.ended_with.iter().flatten() {
            self.finish(number);
        }
    }

    fn finish(&mut self, number: u64) {
        if number == self.delivered {
            self.delivered = self.first_open(number + 1);
            let passed = self.ahead.partition_point(|&done| done < self.delivered);
            self.ahead.drain(..passed);
        } else {
            let at = self.ahead.partition_point(|&done| done < number);
            self.ahead.insert(at, number);
        }
    }

    /// The start of another epoch, in which each worker's dataset goes on from its state.
    pub fn carried_over(self) -> Self {
        let keep_state = |worker: WorkerPosition| WorkerPosition {
            state: worker.state,
            ..WorkerPosition::default()
        };
        Self {
            workers: self.workers.into_iter().map(keep_state).collect(),
            ..Self::default()
        }
    }

    /// The same position with an entry for each of `workers` workers, if it [fits](Self::check).
    pub fn for_workers(mut self, workers: usize) -> Result<Self, String> {
        self.check(workers)?;
        self.workers.resize_with(workers, WorkerPosition::default);
        self.next_worker %= workers.max(1);
        Ok(self)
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
