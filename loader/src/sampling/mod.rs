//! Which samples make up which batch.

mod permutation;
mod shard;
#[cfg(test)]
mod tests;
mod weights;

use pinlane::Result;
use serde::{Deserialize, Serialize};

use crate::dataset::{DatasetResult, NO_RESTORE, guard};
use crate::error::{ensure, fault};
use crate::rng::{Purpose, Rng, mix};
use permutation::Permutation;
pub use shard::Shard;
pub(crate) use weights::Weights;

/// An order of this many indices takes 1 GiB.
const MAX_BATCH_SAMPLES: usize = 1 << 27;

/// Chooses an epoch's samples and their order. A closure with the arguments of
/// [`indices`](Self::indices) is a sampler.
pub trait Sampler: Send {
    /// The indices of `epoch`, for all ranks together, out of a dataset of `len` samples.
    ///
    /// A resumed loader asks again, so the answer must follow from the arguments and the
    /// [`state`](Self::state). `rng` depends on the seed and the epoch, and not on the rank.
    fn indices(&mut self, len: usize, epoch: u64, rng: &mut Rng) -> DatasetResult<Vec<usize>>;

    /// What the sampler carries from one epoch to the next, if anything.
    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Goes back to what [`state`](Self::state) returned.
    fn restore(&mut self, _state: &[u8]) -> DatasetResult {
        Err(NO_RESTORE.into())
    }
}

impl<F> Sampler for F
where
    F: FnMut(usize, u64, &mut Rng) -> Vec<usize> + Send,
{
    fn indices(&mut self, len: usize, epoch: u64, rng: &mut Rng) -> DatasetResult<Vec<usize>> {
        Ok(self(len, epoch, rng))
    }
}

impl Sampler for Box<dyn Sampler> {
    fn indices(&mut self, len: usize, epoch: u64, rng: &mut Rng) -> DatasetResult<Vec<usize>> {
        (**self).indices(len, epoch, rng)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        (**self).state()
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        (**self).restore(state)
    }
}

/// The sampler that a loader was given.
pub(crate) enum Sampling {
    Sequential,
    Shuffle,
    Weighted { weights: Weights, draws: usize },
    Custom(Box<dyn Sampler>),
}

impl Sampling {
    /// Tells this sampler from others, in a saved state and in messages.
    pub fn name(&self) -> String {
        match self {
            Self::Sequential => "sequential".into(),
            Self::Shuffle => "shuffle".into(),
            Self::Weighted { weights, draws } => {
                format!("{draws} draws by weights {:016x}", weights.fingerprint())
            }
            Self::Custom(_) => "custom".into(),
        }
    }

    /// Whether it can serve a dataset of this length, or a stream.
    pub fn check(&self, len: Option<usize>) -> Result<()> {
        match (self, len) {
            (Self::Sequential, _) | (Self::Shuffle | Self::Custom(_), Some(_)) => {}
            (Self::Weighted { weights, .. }, Some(len)) => {
                let count = weights.len();
                ensure!(
                    count == len,
                    InvalidInput,
                    "{count} weights for {len} samples"
                );
            }
            (_, None) => {
                let why = "a stream has no indices to shuffle or sample: do it in its `start`";
                return Err(fault!(InvalidInput, "{why}"));
            }
        }
        Ok(())
    }

    /// How many indices an epoch has, if that is known without asking the user.
    pub fn count(&self, len: usize) -> Option<usize> {
        match self {
            Self::Sequential | Self::Shuffle => Some(len),
            Self::Weighted { draws, .. } => Some(*draws),
            Self::Custom(_) => None,
        }
    }

    pub fn state(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Custom(sampler) => sampler
                .state()
                .map_err(|error| fault!(InvalidInput, "the sampler gave no state: {error}")),
            _ => Ok(None),
        }
    }

    pub fn restore(&mut self, state: Option<&[u8]>) -> Result<()> {
        match (self, state) {
            (Self::Custom(sampler), Some(state)) => sampler
                .restore(state)
                .map_err(|error| fault!(InvalidData, "the sampler refused its state: {error}")),
            _ => Ok(()),
        }
    }

    /// Draws an epoch ahead of its time, and puts the sampler back. `None` if the sampler fails.
    pub fn peek(&mut self, len: usize, seed: u64, epoch: u64) -> Result<Option<Sequence>> {
        let Ok(state) = self.state() else {
            return Ok(None);
        };
        let sequence = guard(|| Ok(self.draw(len, seed, epoch)?));
        self.restore(state.as_deref())?;
        Ok(sequence.ok())
    }

    /// Refuses a sampler that a [`peek`](Self::peek) changes.
    pub fn check_peeking(&mut self, len: usize, seed: u64) -> Result<()> {
        let mut checksum = || match self.peek(len, seed, 0) {
            Ok(sequence) => Ok(sequence.and_then(|it| it.checksum)),
            Err(error) => Err(fault!(
                InvalidInput,
                "prefetch_epochs must put the sampler back after asking it, but {error}"
            )),
        };
        ensure!(
            checksum()? == checksum()?,
            InvalidInput,
            "prefetch_epochs asks the sampler twice for each epoch, and it gave different indices; \
             they must follow from its arguments and its `state`"
        );
        Ok(())
    }

    pub fn draw(&mut self, len: usize, seed: u64, epoch: u64) -> Result<Sequence> {
        let mut rng = Rng::derive(seed, Purpose::Sampler, &[epoch]);
        let (count, indices) = match self {
            Self::Sequential => (len, Indices::Sequential),
            Self::Shuffle => (len, Indices::Shuffled(Permutation::new(len, rng))),
            Self::Weighted { weights, draws } => (*draws, Indices::Drawn(weights.clone(), rng)),
            Self::Custom(sampler) => {
                let failed = |error| fault!(InvalidInput, "the sampler failed: {error}");
                let list = sampler.indices(len, epoch, &mut rng).map_err(failed)?;
                if let Some(index) = list.iter().find(|&&index| index >= len) {
                    return Err(fault!(
                        InvalidInput,
                        "the sampler gave index {index}, but the dataset has {len} samples"
                    ));
                }
                (list.len(), Indices::Listed(list))
            }
        };
        let checksum = match &indices {
            Indices::Listed(list) => Some(list.iter().fold(1, |sum, &it| mix(sum ^ it as u64))),
            _ => None,
        };
        Ok(Sequence {
            count,
            checksum,
            indices,
        })
    }
}

/// An epoch's indices for all ranks. Any position can be looked up, so a resume skips nothing.
pub(crate) struct Sequence {
    pub count: usize,
    /// Of a custom sampler's indices, so that a resume can tell whether it has repeated them.
    pub checksum: Option<u64>,
    indices: Indices,
}

enum Indices {
    Sequential,
    Shuffled(Permutation),
    Drawn(Weights, Rng),
    Listed(Vec<usize>),
}

impl Sequence {
    fn at(&self, position: usize) -> usize {
        match &self.indices {
            Indices::Sequential => position,
            Indices::Shuffled(permutation) => permutation.at(position),
            Indices::Drawn(weights, rng) => weights.draw(rng.fork(position as u64)),
            Indices::Listed(list) => list[position],
        }
    }
}

/// How a [`Sequence`] is dealt to the ranks and cut into batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Batching {
    pub batch_size: usize,
    pub drop_last: bool,
    pub shard: Shard,
    pub pad_shards: bool,
}

impl Batching {
    /// How many of `count` indices go to this rank.
    fn share(&self, count: usize) -> usize {
        let (rank, world_size) = (self.shard.rank(), self.shard.world_size());
        if self.drop_last {
            count / world_size / self.batch_size * self.batch_size
        } else if self.pad_shards {
            count.div_ceil(world_size)
        } else {
            count.saturating_sub(rank).div_ceil(world_size)
        }
    }

    /// Refuses batches whose indices alone would exhaust the machine.
    pub fn check(&self, count: usize) -> Result<()> {
        let samples = self.batch_size.min(self.share(count));
        ensure!(
            samples <= MAX_BATCH_SAMPLES,
            InvalidInput,
            "a batch would have {samples} samples, and the limit is {MAX_BATCH_SAMPLES}"
        );
        Ok(())
    }

    /// Refuses an option that a stream would ignore.
    pub fn check_stream(&self) -> Result<()> {
        ensure!(
            !self.pad_shards,
            InvalidInput,
            "pad_shards cannot even out a stream, which shards itself and has no length"
        );
        Ok(())
    }

    pub fn batches(&self, count: usize) -> u64 {
        self.share(count).div_ceil(self.batch_size) as u64
    }

    /// The indices of batch `number`, which must be below [`batches`](Self::batches).
    pub fn indices(&self, sequence: &Sequence, number: u64) -> impl Iterator<Item = usize> {
        let (rank, world_size) = (self.shard.rank(), self.shard.world_size());
        let places = number as usize * self.batch_size..self.share(sequence.count);
        places.take(self.batch_size).map(move |place| {
            let position = (place * world_size).wrapping_add(rank);
            // Only padding lies past the end, and it starts the sequence again.
            sequence.at(match position < sequence.count {
                true => position,
                false => position % sequence.count,
            })
        })
    }
}
