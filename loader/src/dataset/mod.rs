//! What a loader loads from.

mod cached;
mod collate;
mod context;
mod files;
mod guard;
mod source;

use pinlane::BatchMut;

pub use cached::Cached;
pub use collate::Collate;
pub use context::Context;
pub use files::{FileDataset, FileField};
pub(crate) use guard::guard;
pub use source::Source;

/// What user code returns. `?` takes any error, and its message reaches the consumer.
pub type DatasetResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) const NO_RESTORE: &str = "`state` is implemented, but `restore` is not";

/// Samples that can be read by index. Each worker has its own instance.
pub trait Dataset {
    /// How many samples there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes the samples at `indices` into `batch`.
    ///
    /// An error or a panic reaches the consumer in this batch's place, and the epoch goes on.
    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        context: &mut Context,
    ) -> DatasetResult;

    /// What this instance has to remember from one batch to the next. Most datasets have nothing.
    ///
    /// One that has must return `Some` from the start. It is asked after each batch, batches go to
    /// the workers in turn, and a saved state then needs the same number of workers. An error takes
    /// that batch's place.
    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Goes back to what [`state`](Self::state) returned.
    fn restore(&mut self, _state: &[u8]) -> DatasetResult {
        Err(NO_RESTORE.into())
    }
}

/// Samples that are read in sequence and have no known count. Each worker has its own instance.
///
/// The loader never shards a stream: choose this instance's part in [`start`](Self::start).
pub trait StreamDataset {
    /// Goes to the start of this instance's part of an epoch.
    ///
    /// Here [`Context::rng`] is the same on every worker and rank, so that all can agree on a
    /// shuffled list of files and each take its [`part`](Context::part). Carry nothing over from
    /// the last epoch: a replacement or a resumed worker has only `context`.
    ///
    /// An error reaches the consumer once, and ends this instance's epoch.
    fn start(&mut self, context: &mut Context) -> DatasetResult;

    /// Writes the next [`Context::batch_size`] samples, or those that are left, into `batch`.
    /// Returns how many it wrote; 0 ends this instance's epoch.
    ///
    /// An error or a panic reaches the consumer in this batch's place, and the stream goes on.
    fn fill(&mut self, batch: &mut BatchMut<'_>, context: &mut Context) -> DatasetResult<usize>;

    /// Where this instance stands in its epoch. It is asked after each batch, and an error takes
    /// that batch's place.
    ///
    /// Without it a stream cannot be resumed mid-epoch, and its workers cannot be replaced. A
    /// stream that has a state must return `Some` even before it is started.
    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Goes to where [`state`](Self::state) was taken. It is called after [`start`](Self::start).
    fn restore(&mut self, _state: &[u8]) -> DatasetResult {
        Err(NO_RESTORE.into())
    }
}

impl<D: Dataset + ?Sized> Dataset for Box<D> {
    fn len(&self) -> usize {
        D::len(self)
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        context: &mut Context,
    ) -> DatasetResult {
        D::fill(self, indices, batch, context)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        D::state(self)
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        D::restore(self, state)
    }
}

impl<D: StreamDataset + ?Sized> StreamDataset for Box<D> {
    fn start(&mut self, context: &mut Context) -> DatasetResult {
        D::start(self, context)
    }

    fn fill(&mut self, batch: &mut BatchMut<'_>, context: &mut Context) -> DatasetResult<usize> {
        D::fill(self, batch, context)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        D::state(self)
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        D::restore(self, state)
    }
}
