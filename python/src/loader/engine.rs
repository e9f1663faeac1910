//! The consumer's end of the engine.

use pinlane::{Device, ErrorKind, Route};
use pinlane_loader::engine::{self, Dispatch, Pending, Plan, Position, Step, WorkerPosition};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};

use crate::{
    channel::receiver_options,
    error::Result,
    guarded::{Deadline, Guarded},
    stats, tree,
};

/// Workers, prefetch, whether work goes to whoever is free, and whether it is delivered in order.
type PlanTuple = (usize, usize, bool, bool);

/// `delivered`, `ahead`, `next_worker`, and each worker's `(batches, ended, state)`.
type PositionTuple = (u64, Vec<u64>, usize, Vec<(u64, bool, Option<Vec<u8>>)>);

fn plan((workers, prefetch, free, in_order): PlanTuple) -> Plan {
    Plan {
        workers,
        prefetch,
        dispatch: if free {
            Dispatch::Free
        } else {
            Dispatch::Rotation
        },
        in_order,
    }
}

fn orders(pending: Vec<Pending>) -> Vec<(usize, u64, Vec<u8>)> {
    let describe = |it: Pending| (it.worker, it.number, it.order);
    pending.into_iter().map(describe).collect()
}

/// `None` in place of a timeout.
fn in_time<T>(outcome: pinlane::Result<T>) -> pinlane::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Interrupted) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// What `Engine.next` returns, in the order of `pinlane.torch._messages`.
#[derive(Clone, Copy)]
enum Code {
    Collated,
    Packed,
    Failed,
    Ended,
    Died,
    Idle,
    Waiting,
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Engine(Guarded<engine::Engine>);

impl Engine {
    /// Awaits a reply that is still being made, so that fences pass and its memory comes first.
    pub(super) fn take_turn(&self) -> pinlane::Result<()> {
        self.0
            .enter(|it| in_time(it.next(pinlane::Wait::Never)).map(drop))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, options: &Bound<'_, PyDict>, first: PlanTuple) -> Result<Self> {
        let options = receiver_options(options)?;
        let engine = py.detach(|| engine::Engine::bind(options, plan(first)))?;
        Ok(Self(Guarded::new("loader", engine)))
    }

    /// Waits for one slice of time at most. Returns a step, its value, and whether a batch is in
    /// host memory that is not pinned.
    fn next<'py>(&self, py: Python<'py>) -> Result<(u8, Bound<'py, PyAny>, bool)> {
        let step = (self.0).wait(py, Deadline::NEVER, |it, wait| in_time(it.next(wait)))?;
        let mut pageable = false;
        let (code, value) = match step {
            Some(Step::Batch(reply)) => {
                pageable = matches!(reply.batch.route(), Route::Shared | Route::Staged);
                match tree::to_batch(py, reply.batch.into_value())? {
                    (packed, true) => (Code::Packed, packed),
                    (batch, false) => (Code::Collated, batch),
                }
            }
            Some(Step::Failed(reply)) => {
                let report = reply.batch.value().as_bytes();
                (Code::Failed, report.into_bound_py_any(py)?)
            }
            Some(Step::Ended(worker)) => (Code::Ended, worker.into_bound_py_any(py)?),
            Some(Step::Died(death)) => {
                let facts = (
                    death.worker,
                    death.tries,
                    orders(death.lost),
                    death.cause.to_string(),
                );
                (Code::Died, facts.into_bound_py_any(py)?)
            }
            Some(Step::Idle) => (Code::Idle, py.None().into_bound(py)),
            None => (Code::Waiting, py.None().into_bound(py)),
        };
        Ok((code as u8, value, pageable))
    }

    fn submit(&self, py: Python<'_>, order: &[u8]) -> Result<bool> {
        self.0.with(py, |engine| Ok(engine.submit(order)))
    }

    fn has_room(&self, py: Python<'_>) -> Result<bool> {
        self.0.with(py, |engine| Ok(engine.has_room()))
    }

    fn begin_epoch(
        &self,
        py: Python<'_>,
        epoch: u64,
        setup: &[u8],
        start: PositionTuple,
    ) -> Result<()> {
        let (delivered, ahead, next_worker, workers) = start;
        let worker = |(batches, ended, state)| WorkerPosition {
            batches,
            ended,
            state,
        };
        let from = Position {
            delivered,
            ahead,
            next_worker,
            workers: workers.into_iter().map(worker).collect(),
        };
        self.0
            .with(py, |engine| engine.begin_epoch(epoch, setup, from))
    }

    fn position(&self, py: Python<'_>) -> Result<PositionTuple> {
        let at = self.0.with(py, |engine| Ok(engine.position()))?;
        let workers = at
            .workers
            .into_iter()
            .map(|it| (it.batches, it.ended, it.state));
        Ok((at.delivered, at.ahead, at.next_worker, workers.collect()))
    }

    fn awaited(&self, py: Python<'_>) -> Result<Vec<(usize, u64, Vec<u8>)>> {
        self.0.with(py, |engine| Ok(orders(engine.awaited())))
    }

    fn restart(&self, py: Python<'_>, next: PlanTuple) -> Result<()> {
        self.0.with(py, |engine| engine.restart(plan(next)))
    }

    fn address(&self, py: Python<'_>, worker: usize) -> Result<String> {
        self.0.with(py, |engine| Ok(engine.address(worker)))
    }

    /// Lets in the workers that have connected, and says whether this one has.
    fn has_joined(&self, py: Python<'_>, worker: usize) -> Result<bool> {
        self.0.with(py, |engine| {
            engine.poll().map(|()| engine.has_joined(worker))
        })
    }

    fn notice_exit(&self, py: Python<'_>, worker: usize) -> Result<()> {
        self.0.with(py, |engine| engine.notice_exit(worker))
    }

    fn replace(&self, py: Python<'_>, worker: usize) -> Result<()> {
        self.0.with(py, |engine| {
            engine.replace(worker);
            Ok(())
        })
    }

    fn dismiss(&self, py: Python<'_>) -> Result<()> {
        self.0.with(py, |engine| {
            engine.dismiss();
            Ok(())
        })
    }

    /// Waits for one slice of time at most, and says whether the dismissed workers have all left.
    fn drain(&self, py: Python<'_>) -> Result<bool> {
        let drained = (self.0).wait(py, Deadline::NEVER, |it, wait| in_time(it.drain(wait)))?;
        Ok(drained.is_some())
    }

    fn set_pinning(&self, py: Python<'_>, device: &str) -> Result<()> {
        let device: Device = device.parse()?;
        self.0
            .with(py, |engine| engine.receiver_mut().set_pinning(device))
    }

    fn set_device(&self, py: Python<'_>, device: &str) -> Result<()> {
        let device: Device = device.parse()?;
        self.0
            .with(py, |engine| engine.receiver_mut().set_device(device))
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let (stats, reason) =
            (self.0).with(py, |it| Ok((it.stats(), it.receiver().route_reason())))?;
        let dict = stats::of_receiver(py, &stats.transport)?;
        dict.set_item(
            "routes",
            stats::routes(py, |route| stats.batches_by(route))?,
        )?;
        dict.set_item("route_reason", reason)?;
        dict.set_item("batches", stats.batches)?;
        dict.set_item("bytes", stats.bytes)?;
        dict.set_item("waits", stats.waits)?;
        dict.set_item("wait_seconds", stats.wait.as_secs_f64())?;
        dict.set_item("busy_seconds", stats.busy.as_secs_f64())?;
        dict.set_item("respawns", stats.respawns)?;
        dict.set_item(
            "bottleneck",
            stats.bottleneck().map(|side| side.to_string()),
        )?;
        Ok(dict)
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}
