//! Calls a dataset: with the right context, and with its errors and panics caught.

use std::marker::PhantomData;

use pinlane::{BatchMut, Error, Map, Result, Value};

use super::protocol::{Description, INTRODUCTION, Setup, decode_indices};
use crate::dataset::{Context, Source, guard};
use crate::error::{ensure, fault};
use crate::rng::{Purpose, Rng};

/// How many batches of a stream may fail in a row before the rest of it is given up.
const MAX_FAILURES: u32 = 100;

/// What the next order will be answered with.
enum Phase {
    Introduction,
    Epoch(Setup),
    /// The epoch could not be started. A stream says so once, since it would never end otherwise.
    Broken {
        error: Error,
        is_stream: bool,
    },
    Over,
}

/// What came of an order.
pub(crate) struct Outcome {
    /// Whether the batch was filled; if not, the stream is over.
    pub is_filled: Result<bool>,
    /// The dataset's state afterwards.
    pub state: Option<Vec<u8>>,
}

pub(crate) struct Runner<D, Kind> {
    dataset: D,
    worker: usize,
    phase: Phase,
    epoch: u64,
    /// Orders of this epoch that this worker and its predecessors have answered.
    answered: u64,
    /// How many of the latest of them failed.
    failures: u32,
    number: u64,
    indices: Vec<usize>,
    kind: PhantomData<fn() -> Kind>,
}

impl<Kind, D: Source<Kind>> Runner<D, Kind> {
    pub fn new(dataset: D, worker: usize) -> Self {
        Self {
            dataset,
            worker,
            phase: Phase::Introduction,
            epoch: 0,
            answered: 0,
            failures: 0,
            number: 0,
            indices: Vec::new(),
            kind: PhantomData,
        }
    }

    /// Gets ready for an epoch. A failure is kept for its orders.
    pub fn begin(&mut self, epoch: u64, setup: &[u8], answered: u64, state: Option<&[u8]>) {
        (self.epoch, self.answered, self.failures) = (epoch, answered, 0);
        self.phase = match Setup::decode(setup) {
            _ if setup == INTRODUCTION => Phase::Introduction,
            Ok(setup) => match self.start(&setup, state) {
                Ok(()) => Phase::Epoch(setup),
                Err(error) => Phase::Broken {
                    error: match state {
                        // Not `Worker`, which a loop may skip as one bad batch.
                        Some(_) => fault!(
                            InvalidData,
                            "cannot take up epoch {epoch} from the dataset's state: {error}"
                        ),
                        None => error.context(format_args!("cannot start epoch {epoch}")),
                    },
                    is_stream: setup.dataset.is_stream(),
                },
            },
            Err(error) => Phase::Broken {
                error,
                is_stream: true,
            },
        };
    }

    fn start(&mut self, setup: &Setup, state: Option<&[u8]>) -> Result<()> {
        let expected = setup.dataset;
        // A stream whose `state` failed where it last stood may well start again.
        let actual = self.describe().unwrap_or(expected);
        ensure!(
            actual == expected,
            Worker,
            "the loader started with {expected}, but this worker now has {actual}"
        );
        let rng = Rng::derive(setup.seed, Purpose::StreamStart, &[self.epoch]);
        let mut context = self.context(setup, rng, self.answered);
        guard(|| self.dataset.start_epoch(&mut context))?;
        state.map_or(Ok(()), |state| guard(|| self.dataset.restore_state(state)))
    }

    fn describe(&self) -> Result<Description> {
        guard(|| {
            Ok(Description {
                len: self.dataset.sample_count(),
                is_stateful: self.dataset.save_state()?.is_some(),
            })
        })
    }

    fn context(&self, setup: &Setup, rng: Rng, batch_number: u64) -> Context {
        Context {
            rng,
            epoch: self.epoch,
            batch_number,
            batch_size: setup.batching.batch_size,
            shard: setup.batching.shard,
            worker: self.worker,
            workers: setup.workers,
        }
    }

    /// Notes the order that [`answer`](Self::answer) is for.
    pub fn accept(&mut self, number: u64, order: &[u8]) {
        self.number = number;
        self.indices.clear();
        self.indices.extend(decode_indices(order));
    }

    pub fn answer(&mut self, batch: &mut BatchMut<'_>) -> Outcome {
        let (mut is_filled, has_state) = match &self.phase {
            Phase::Introduction => {
                let description = self.describe();
                (
                    description.map(|it| batch.set(it.encode())).map(|()| true),
                    true,
                )
            }
            &Phase::Epoch(setup) => (self.fill(&setup, batch), setup.dataset.is_stateful),
            Phase::Broken { error, is_stream } => {
                let error = error.clone();
                if *is_stream {
                    self.phase = Phase::Over;
                }
                (Err(error), false)
            }
            Phase::Over => (Ok(false), false),
        };
        self.answered += 1;
        let mut state = None;
        if has_state {
            match guard(|| self.dataset.save_state()) {
                Ok(saved) => state = saved,
                // A stream that has ended needs none, and must not go on.
                Err(_) if matches!(is_filled, Ok(false)) => {}
                Err(error) => is_filled = is_filled.and(Err(error)),
            }
        }
        let is_filled = self.unless_hopeless(is_filled);
        Outcome { is_filled, state }
    }

    /// Ends a stream that only fails, on which a loop that skips errors would spin for ever.
    fn unless_hopeless(&mut self, is_filled: Result<bool>) -> Result<bool> {
        let is_stream = matches!(&self.phase, Phase::Epoch(setup) if setup.dataset.is_stream());
        self.failures = if is_stream && is_filled.is_err() {
            self.failures + 1
        } else {
            0
        };
        match is_filled {
            Err(error) if self.failures == MAX_FAILURES => {
                self.phase = Phase::Over;
                Err(fault!(
                    InvalidData,
                    "the stream has failed {MAX_FAILURES} times in a row, so the rest of this \
                     worker's part is given up: {error}"
                ))
            }
            is_filled => is_filled,
        }
    }

    fn fill(&mut self, setup: &Setup, batch: &mut BatchMut<'_>) -> Result<bool> {
        let (seed, batching) = (setup.seed, setup.batching);
        let (epoch, rank) = (self.epoch, batching.shard.rank() as u64);
        let mut context = if setup.dataset.is_stream() {
            let place = [epoch, rank, self.worker as u64, self.answered];
            let rng = Rng::derive(seed, Purpose::StreamBatch, &place);
            self.context(setup, rng, self.answered)
        } else {
            let rng = Rng::derive(seed, Purpose::Batch, &[epoch, rank, self.number]);
            self.context(setup, rng, self.number)
        };
        loop {
            let count = guard(|| self.dataset.fill_batch(&self.indices, batch, &mut context))?;
            if count == 0 || count >= batching.batch_size || !batching.drop_last {
                return Ok(count > 0);
            }
            batch.set(Value::Map(Map::new()));
        }
    }
}
