//! What a dataset may know about the batch that it is making.

use crate::rng::Rng;
use crate::sampling::Shard;

/// Where a batch stands in the run, and its random numbers.
#[derive(Clone, Debug)]
pub struct Context {
    pub(crate) rng: Rng,
    pub(crate) epoch: u64,
    pub(crate) batch_number: u64,
    pub(crate) batch_size: usize,
    pub(crate) shard: Shard,
    pub(crate) worker: usize,
    pub(crate) workers: usize,
}

impl Context {
    /// This batch's generator. For a [`Dataset`](crate::Dataset) it follows from the seed, epoch,
    /// rank and batch number, and so does not depend on which worker makes the batch.
    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// The epoch's number.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The batch's number in this rank's epoch; for a stream, in this worker's.
    pub fn batch_number(&self) -> u64 {
        self.batch_number
    }

    /// How many samples a full batch has.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// The loader's rank and world size.
    pub fn shard(&self) -> Shard {
        self.shard
    }

    /// Which of the loader's workers this is, from 0.
    pub fn worker(&self) -> usize {
        self.worker
    }

    /// How many workers the loader has; 1 if it has none.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// This worker's number among those of all ranks, and their count. A stream that takes the
    /// items `i` with `i % count == number` is read exactly once.
    pub fn part(&self) -> (usize, usize) {
        let first = self.shard.rank().saturating_mul(self.workers);
        let count = self.shard.world_size().saturating_mul(self.workers);
        (first.saturating_add(self.worker), count)
    }
}
