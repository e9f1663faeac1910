//! No workers: the calling thread makes each batch when it is asked for.

use pinlane::internal::{Heap, finish_heap_batch, heap_batch};
use pinlane::{Error, ErrorKind, Result, Wait};

use super::report::Doing;
use super::{Fed, Feed};
use crate::dataset::Source;
use crate::schedule::{Dispatch, Order, Plan, Position, Schedule};
use crate::worker::{Description, Runner};

pub(crate) struct Inline<D, Kind> {
    runner: Runner<D, Kind>,
    schedule: Schedule,
    dataset: Option<Description>,
    heap: Heap,
}

impl<Kind, D: Source<Kind>> Inline<D, Kind> {
    pub fn new(dataset: D) -> Self {
        Self {
            runner: Runner::new(dataset, 0),
            schedule: Schedule::new(Plan {
                workers: 1,
                prefetch: 1,
                dispatch: Dispatch::Rotation,
                in_order: true,
            }),
            dataset: None,
            heap: Heap::default(),
        }
    }
}

impl<Kind, D: Source<Kind> + Send> Feed for Inline<D, Kind> {
    fn settle(&mut self, dataset: Description, _: Dispatch) {
        self.dataset = Some(dataset);
    }

    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        let begun = self.schedule.begin(from);
        begun.map_err(|why| Error::new(ErrorKind::InvalidData, why))?;
        let at = &self.schedule.position().workers[0];
        self.runner
            .begin(epoch, setup, at.batches, at.state.as_deref());
        Ok(())
    }

    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn submit(&mut self, order: &[u8]) {
        self.schedule.submit(order, |_| 0);
    }

    fn is_ready(&self) -> bool {
        self.schedule.orders(0).is_empty()
    }

    fn next(&mut self, _: Wait) -> Result<Fed> {
        let Some(Order { number, bytes, .. }) = self.schedule.orders(0).front() else {
            return Ok(Fed::Idle);
        };
        self.runner.accept(*number, bytes);
        let mut batch = heap_batch(&mut self.heap);
        let outcome = self.runner.answer(&mut batch);
        if let Ok(false) = outcome.is_filled {
            self.schedule.take(0, None, outcome.state);
            return Ok(Fed::Ended);
        }
        let made = outcome.is_filled.and_then(|_| finish_heap_batch(batch));
        let made = made.map_err(|error| {
            let doing = Doing {
                dataset: self.dataset,
                number: *number,
                order: bytes,
            };
            doing.failure("the dataset", &error)
        });
        self.schedule.take(0, Some(0), outcome.state);
        made.map(Fed::Batch)
    }
}
