//! Handing a batch to the user, which alone moves the position that a state saves.
//!
//! A signal handler can raise between any two Python instructions. So all Python work for a batch
//! can be repeated, and the step that cannot is the last thing that a native `__next__` does.

use std::{
    process,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::{self, ThreadId},
};

use pinlane_loader::internal::{self as loader, Meter, Receipt};
use pyo3::{
    exceptions::{PyRuntimeError, PyStopIteration, PyValueError},
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::{
    lock,
    position::Position,
    taken::{Kind, Taken},
};
use crate::{guarded::SLICE, stats};

/// What a loader has delivered, over all its iterators.
#[pyclass(frozen, module = "pinlane._native")]
#[derive(Default)]
pub struct Counters(Arc<Mutex<Meter>>);

#[pymethods]
impl Counters {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = lock(&self.0).stats.clone();
        let dict = PyDict::new(py);
        dict.set_item("routes", stats::routes(py, |it| stats.batches_by(it))?)?;
        dict.set_item("batches", stats.batches)?;
        dict.set_item("bytes", stats.bytes)?;
        dict.set_item("waits", stats.waits)?;
        dict.set_item("wait_seconds", stats.wait.as_secs_f64())?;
        dict.set_item("busy_seconds", stats.busy.as_secs_f64())?;
        dict.set_item("bottleneck", stats.bottleneck().map(|it| it.to_string()))?;
        Ok(dict)
    }
}

#[derive(Default)]
pub(super) struct Delivered {
    /// How many calls of `next()` have had their batch or their error.
    pub turn: u64,
    position: loader::Position,
    /// What the latest delivery adds to `position`. It is kept apart so that a state can leave it out.
    latest: Vec<Receipt>,
    is_finished: bool,
}

impl Delivered {
    fn position(&self) -> loader::Position {
        let mut position = self.position.clone();
        self.latest.iter().for_each(|it| position.advance(it));
        position
    }
}

/// How much of one epoch the user has been given. It refers to neither iterator nor workers.
#[pyclass(frozen, module = "pinlane._native")]
pub struct Progress {
    pub(super) delivered: Mutex<Delivered>,
    pub(super) meter: Arc<Mutex<Meter>>,
}

#[pymethods]
impl Progress {
    #[new]
    fn new(start: &Position, workers: usize, counters: &Counters) -> PyResult<Self> {
        let position = start.0.clone().for_workers(workers.max(1));
        let delivered = Delivered {
            position: position.map_err(PyValueError::new_err)?,
            ..Delivered::default()
        };
        lock(&counters.0).pause();
        Ok(Self {
            delivered: Mutex::new(delivered),
            meter: Arc::clone(&counters.0),
        })
    }

    #[getter]
    fn turn(&self) -> u64 {
        lock(&self.delivered).turn
    }

    /// Whether the user has been told of the epoch's end.
    #[getter]
    fn is_finished(&self) -> bool {
        lock(&self.delivered).is_finished
    }

    /// Every batch below this number was delivered before the latest call.
    fn settled(&self) -> u64 {
        lock(&self.delivered).position.delivered
    }

    #[pyo3(signature = (without_latest = false))]
    pub(super) fn position(&self, without_latest: bool) -> Position {
        let delivered = lock(&self.delivered);
        Position(match without_latest {
            true => delivered.position.clone(),
            false => delivered.position(),
        })
    }

    /// A place for the next batch of a loader without workers, or for its end.
    fn open_turn(&self, is_end: bool) -> Taken {
        lock(&self.meter).note_wait();
        let delivered = lock(&self.delivered);
        let after = delivered.latest.last().map_or(0, |it| it.number + 1);
        let receipt = Receipt {
            number: delivered.position.first_open(after),
            ..Receipt::default()
        };
        let (kind, receipts) = match is_end {
            true => (Kind::End, Vec::new()),
            false => (Kind::Batch(None), vec![receipt]),
        };
        Taken::new(delivered.turn, kind, receipts, None)
    }
}

#[derive(Default)]
struct Callers {
    /// The thread that is inside `next()`.
    inside: Option<ThreadId>,
    waiting: usize,
}

/// The base of the loader's iterators. A subclass has `_progress`, and a repeatable `_prepare()`
/// that returns a `Taken`, its batch, and the exception that takes the batch's place, if any.
#[pyclass(frozen, subclass, module = "pinlane._native")]
pub struct Delivery {
    callers: Mutex<Callers>,
    vacated: Condvar,
    pid: u32,
}

/// The right to be inside `next()`.
struct Inside<'a>(&'a Delivery);

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        let mut callers = lock(&self.0.callers);
        callers.inside = None;
        if callers.waiting > 0 {
            self.0.vacated.notify_one();
        }
    }
}

impl Delivery {
    fn enter(&self, py: Python<'_>) -> PyResult<Inside<'_>> {
        let me = thread::current().id();
        loop {
            let mut callers = lock(&self.callers);
            match callers.inside {
                None => {
                    callers.inside = Some(me);
                    return Ok(Inside(self));
                }
                Some(inside) if inside == me || process::id() != self.pid => {
                    return Err(PyRuntimeError::new_err(
                        "next() was called from inside next() of the same iterator, as from a \
                         signal handler or a process forked there",
                    ));
                }
                Some(_) => callers.waiting += 1,
            }
            drop(callers);
            py.detach(|| {
                let is_occupied = |it: &mut Callers| it.inside.is_some();
                let waited =
                    (self.vacated).wait_timeout_while(lock(&self.callers), SLICE, is_occupied);
                waited.unwrap_or_else(PoisonError::into_inner).0.waiting -= 1;
            });
            py.check_signals()?;
        }
    }
}

#[pymethods]
impl Delivery {
    #[new]
    #[pyo3(signature = (*_args))]
    fn new(_args: &Bound<'_, PyTuple>) -> Self {
        Self {
            callers: Mutex::default(),
            vacated: Condvar::new(),
            pid: process::id(),
        }
    }

    fn __next__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        type Prepared<'py> = (
            Bound<'py, Taken>,
            Bound<'py, PyAny>,
            Option<Bound<'py, PyAny>>,
        );
        let py = this.py();
        let _inside = this.get().enter(py)?;
        let progress = this
            .getattr(intern!(py, "_progress"))?
            .cast_into::<Progress>()?;
        let Progress { delivered, meter } = progress.get();
        let entered = lock(meter).enter();
        let prepared = this.call_method0(intern!(py, "_prepare")).and_then(|it| {
            // A signal that is pending would raise in the caller, before it has stored the batch.
            py.check_signals()?;
            it.extract::<Prepared<'py>>()
        });
        let (taken, batch, error) = prepared.inspect_err(|_| lock(meter).leave(entered, false))?;
        let mut content = taken.get().empty();
        let (mut delivered, mut meter) = (lock(delivered), lock(meter));
        let Delivered {
            position, latest, ..
        } = &mut *delivered;
        latest.iter().for_each(|it| position.advance(it));
        *latest = std::mem::take(&mut content.receipts);
        meter.leave(entered, error.is_none() && taken.get().is_batch());
        if taken.get().is_end() {
            delivered.is_finished = true;
            return Err(PyStopIteration::new_err(()));
        }
        delivered.turn += 1;
        if let (Kind::Batch(Some(travel)), None) = (taken.get().kind(), &error) {
            meter.count(travel.route, travel.bytes);
        }
        error.map_or(Ok(batch), |error| Err(PyErr::from_value(error)))
    }
}
