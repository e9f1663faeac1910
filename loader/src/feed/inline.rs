//! No workers: the calling thread makes each batch when it is asked for.

use pinlane::internal::{Heap, finish_heap_batch, heap_batch};
use pinlane::{Error, ErrorKind, Receiver, Result, Wait};

use super::report::Doing;
use super::{Fed, Feed};
use crate::dataset::Source;
use crate::engine::{Dispatch, Meter, Plan, Position, Stats};
use crate::schedule::{Order, Schedule};
use crate::worker::{Description, Runner};

pub(crate) struct Inline<D, Kind> {
    runner: Runner<D, Kind>,
    schedule: Schedule,
    dataset: Option<Description>,
    heap: Heap,
    meter: Meter,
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
            meter: Meter::default(),
        }
    }

    fn make(&mut self) -> Result<Fed> {
        let Some(Order { number, bytes }) = self.schedule.orders(0).front() else {
            return Ok(Fed::Idle);
        };
        self.runner.accept(*number, bytes);
        let mut batch = heap_batch(&mut self.heap);
        let outcome = self.runner.answer(&mut batch);
        if let Ok(false) = outcome.is_filled {
            self.schedule.end(0, outcome.state);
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
        self.schedule.deliver(0, 0, outcome.state);
        made.map(Fed::Batch)
    }
}

impl<Kind, D: Source<Kind> + Send> Feed for Inline<D, Kind> {
    fn settle(&mut self, dataset: Description, _: Dispatch) {
        self.dataset = Some(dataset);
        self.meter = Meter::default();
    }

    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        let begun = self.schedule.begin(from);
        begun.map_err(|why| Error::new(ErrorKind::InvalidData, why))?;
        self.meter.pause();
        let at = self.schedule.worker_position(0);
        self.runner
            .begin(epoch, setup, at.batches, at.state.as_deref());
        Ok(())
    }

    fn wanted(&self) -> Option<u64> {
        self.schedule
            .has_room()
            .then(|| self.schedule.next_number())
    }

    fn submit(&mut self, order: &[u8]) {
        self.schedule.submit(order, |_| 0);
    }

    fn next(&mut self, _: Wait) -> Result<Fed> {
        let entered = self.meter.enter(self.schedule.outstanding() == 0);
        let fed = self.make();
        match &fed {
            Ok(Fed::Batch(batch)) => self.meter.leave(entered, Some(batch)),
            _ => self.meter.leave(entered, None),
        }
        fed
    }

    fn position(&self) -> Position {
        self.schedule.position()
    }

    fn stats(&self) -> Stats {
        self.meter.stats.clone()
    }

    fn receiver(&self) -> Option<&Receiver> {
        None
    }

    fn receiver_mut(&mut self) -> Option<&mut Receiver> {
        None
    }
}
