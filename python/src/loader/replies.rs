//! One epoch's replies, from the engine to their delivery. Any thread may take them ahead.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use pinlane_loader::internal::{Engine, Receipt, Reply, Step};
use pyo3::{prelude::*, sync::PyOnceLock};

use super::{
    Position, Progress,
    engine::perform,
    lock,
    shared::{Caller, Shared},
    taken::{Kind, Taken, Travel},
};
use crate::{
    error::{ClosedError, Result},
    orders::pickle_order,
};

#[derive(Default)]
struct Queue {
    /// In turn. Those in front may have been delivered.
    taken: VecDeque<Taken>,
    next_turn: u64,
    /// Ends of streams, which count in the position together with the next outcome.
    ends: Vec<Receipt>,
    /// How often the sampler had no batch. Each time uses up a place in the window, as in torch.
    refusals: usize,
    /// The epoch is being wound up, or is over: nothing more is ordered or taken ahead.
    is_closed: bool,
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Replies {
    shared: Arc<Shared>,
    progress: Py<Progress>,
    stream_order: Option<Vec<u8>>,
    queue: Mutex<Queue>,
}

impl Replies {
    pub(super) fn new(
        shared: Arc<Shared>,
        progress: Py<Progress>,
        stream_order: Option<&[u8]>,
    ) -> Self {
        Self {
            shared,
            progress,
            stream_order: stream_order.map(Into::into),
            queue: Mutex::default(),
        }
    }

    /// The queue, without what has been delivered.
    fn queue(&self) -> std::sync::MutexGuard<'_, Queue> {
        let turn = lock(&self.progress.get().delivered).turn;
        let mut queue = lock(&self.queue);
        while queue.taken.front().is_some_and(|it| it.turn() < turn) {
            queue.taken.pop_front();
        }
        queue
    }

    /// The first undelivered outcome from `turn` on.
    fn find(&self, turn: u64) -> Option<Taken> {
        self.queue()
            .taken
            .iter()
            .find(|it| it.turn() >= turn)
            .cloned()
    }

    /// Queues a reply, or with `None` the epoch's end.
    fn push(&self, engine: &mut Engine, reply: Option<(Reply, Receipt)>) {
        let mut queue = self.queue();
        let (reply, receipt) = reply.unzip();
        queue.ends.extend(receipt);
        let (kind, value) = match reply {
            None => (Kind::End, None),
            Some(Reply::Batch(batch)) => {
                let kind = Kind::Batch(Some(Travel {
                    route: batch.route(),
                    bytes: batch.byte_len(),
                    was_downloaded: batch.was_downloaded(),
                }));
                (kind, Some(batch.into_value()))
            }
            Some(Reply::Failed(report)) => {
                let report = report.value().as_bytes().unwrap_or_default();
                (Kind::Failure(report.into()), None)
            }
            Some(Reply::Ended) => {
                drop(queue);
                self.wanted(engine, 0);
                return;
            }
        };
        let taken = Taken::new(
            queue.next_turn,
            kind,
            std::mem::take(&mut queue.ends),
            value,
        );
        queue.taken.push_back(taken);
        queue.next_turn += 1;
    }

    /// The number of the order that there is room for, once `leaving` of the queued batches have
    /// been delivered. A stream's orders are all alike, so they are simply submitted.
    fn wanted(&self, engine: &mut Engine, leaving: usize) -> Option<u64> {
        let queue = self.queue();
        let reserved = queue.taken.len().saturating_sub(leaving) + queue.refusals;
        if queue.is_closed {
            return None;
        }
        drop(queue);
        while let (Some(order), Some(_)) = (&self.stream_order, engine.wanted(reserved)) {
            engine.submit(order);
        }
        engine.wanted(reserved)
    }
}

#[pymethods]
impl Replies {
    /// Fills the window, counting the next batch as delivered. `draw(number)` gives a batch's
    /// indices, or `ENDED` if the sampler has ended. `write` pickles those that are not a plain list.
    fn order(&self, draw: &Bound<'_, PyAny>, write: &Bound<'_, PyAny>) -> Result<()> {
        static ENDED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = draw.py();
        let ended = ENDED.import(py, "pinlane.torch._draws", "ENDED")?;
        let mut wanted = self
            .shared
            .at_once(py, |engine| Ok(self.wanted(engine, 1)))?;
        while let Some(number) = wanted {
            let indices = draw.call1((number,))?;
            let order = (!indices.is(ended))
                .then(|| pickle_order(&indices, write))
                .transpose()?;
            wanted = self.shared.at_once(py, |engine| {
                match order {
                    Some(order) => engine.submit(&order),
                    None => lock(&self.queue).refusals += 1,
                }
                Ok(self.wanted(engine, 1))
            })?;
        }
        Ok(())
    }

    /// `take` and then `order`, if the outcome is a batch that needs neither unpickling nor a device.
    fn take_plain(
        &self,
        workers: &Bound<'_, PyAny>,
        draw: &Bound<'_, PyAny>,
        write: &Bound<'_, PyAny>,
    ) -> Result<Option<Taken>> {
        let taken = self.take(workers, 0)?.filter(Taken::is_plain);
        if taken.is_some() {
            self.order(draw, write)?;
        }
        Ok(taken)
    }

    /// The first undelivered outcome from `turn` on, or `None` after a slice of time. Meanwhile it
    /// supervises `workers`, and raises through them if one has died.
    #[pyo3(signature = (workers, turn = 0))]
    fn take(&self, workers: &Bound<'_, PyAny>, turn: u64) -> Result<Option<Taken>> {
        let step = |engine: &mut Engine, wait| {
            // A look-ahead may have taken it while this thread waited for the engine.
            while self.find(turn).is_none() {
                if !engine.is_ready() && !lock(&self.queue).is_closed {
                    lock(&self.progress.get().meter).note_wait();
                }
                match engine.next(wait)? {
                    Step::Reply(reply, receipt) => self.push(engine, Some((reply, receipt))),
                    Step::Idle => self.push(engine, None),
                    step => return Ok(Some(step)),
                }
            }
            Ok(None)
        };
        loop {
            if let Some(taken) = self.find(turn) {
                return Ok(Some(taken));
            }
            match self.shared.wait(workers.py(), Caller::Consumer, step)? {
                None => return Ok(None),
                Some(Some(Step::Perform(worker, task))) => {
                    perform(&self.shared, workers, worker, task)?;
                    // Tasks can follow each other for long, and the caller has a timeout to keep.
                    return Ok(None);
                }
                Some(Some(Step::Died(death))) => {
                    let verdict = death.verdict.explain("state_dict and load_state_dict");
                    let (number, order) = death.lost.map(|it| (it.number, it.order)).unzip();
                    workers.call_method1("raise_death", (death.summary, number, order, verdict))?;
                }
                Some(_) => {}
            }
        }
    }

    /// As `take`, for a thread that works ahead. It supervises nobody and never meets the end.
    fn look_ahead(&self, py: Python<'_>, turn: u64) -> Result<Option<Taken>> {
        let is_closed = || lock(&self.queue).is_closed;
        if !is_closed() && self.find(turn).is_none() {
            self.shared.wait(py, Caller::LookAhead, |engine, wait| {
                while !is_closed() && self.find(turn).is_none() {
                    if let Some(reply) = engine.take(wait)? {
                        self.push(engine, Some(reply));
                    }
                }
                Ok(())
            })?;
        }
        match is_closed() {
            true => Err(ClosedError::new_err("the epoch is over").into()),
            false => Ok(self.find(turn)),
        }
    }

    /// Orders nothing more, and ends any look-ahead. Returns the position of all that was taken.
    fn close(&self, py: Python<'_>) -> Result<Position> {
        self.shared.with(py, |engine| {
            lock(&self.queue).is_closed = true;
            Ok(Position(engine.position().clone()))
        })
    }
}
