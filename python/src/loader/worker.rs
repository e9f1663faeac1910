//! A worker's end of the engine.

use pinlane::{Layout, Sender, SenderOptions, TensorMut, Value};
use pinlane_loader::internal::{self as engine, Work};
use pyo3::{
    prelude::*,
    types::{PyBytes, PyList},
};

use super::lease::Leases;
use crate::{
    collate::{self, Collator},
    error::{ClosedError, Failure, Result},
    guarded::{Deadline, Guarded},
    orders::unpickle_indices,
    outlet::{Outlet, Sends},
    rows::{self, Tables},
};

impl Sends for engine::Worker {
    fn sender(&mut self) -> &mut Sender {
        self.sender()
    }
}

/// An epoch begins, of which this worker's predecessors have made `batches`.
#[pyclass(frozen, get_all, module = "pinlane._native")]
pub struct EpochStart {
    setup: Vec<u8>,
    batches: u64,
    state: Option<Vec<u8>>,
}

/// A batch to make.
#[pyclass(frozen, module = "pinlane._native")]
pub struct Order {
    #[pyo3(get)]
    number: u64,
    indices: Vec<u8>,
}

#[pymethods]
impl Order {
    /// What the sampler gave.
    fn indices<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        unpickle_indices(py, &self.indices)
    }
}

/// [`Work`], free of the worker's lock.
#[derive(IntoPyObject)]
enum Task {
    Epoch(EpochStart),
    Order(Order),
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Worker {
    worker: Guarded<engine::Worker>,
    leases: Leases,
}

impl Worker {
    fn outlet<'py>(&self, py: Python<'py>) -> Outlet<'_, 'py, engine::Worker> {
        Outlet::new(py, &self.worker, Deadline::NEVER)
    }

    fn send(&self, py: Python<'_>, mut value: Value<TensorMut>) -> Result<()> {
        (self.worker).wait(py, Deadline::NEVER, |worker, wait| {
            worker.reply(&mut value, wait)
        })
    }
}

#[pymethods]
impl Worker {
    /// Connects. A worker that has a process of its own ends it within a second of the consumer's.
    #[new]
    fn new(py: Python<'_>, address: &str, has_own_process: bool) -> Result<Self> {
        let worker = py.detach(|| -> pinlane::Result<_> {
            let worker = engine::Worker::connect(address, SenderOptions::new())?;
            if has_own_process {
                worker.start_watchdog()?;
            }
            Ok(worker)
        });
        let worker = worker.map_err(Failure::not_found_as::<ClosedError>)?;
        Ok(Self {
            worker: Guarded::new("worker", worker),
            leases: Leases::default(),
        })
    }

    /// The next thing to do, or `None` to stop.
    fn next(&self, py: Python<'_>) -> Result<Option<Task>> {
        self.worker.wait(py, Deadline::NEVER, |worker, wait| {
            Ok(match worker.next(wait)? {
                Work::Epoch {
                    setup,
                    batches,
                    state,
                    ..
                } => Some(Task::Epoch(EpochStart {
                    setup: setup.into(),
                    batches,
                    state: state.map(Into::into),
                })),
                Work::Order { number, order } => Some(Task::Order(Order {
                    number,
                    indices: order.into(),
                })),
                Work::Stop => None,
            })
        })
    }

    /// Replies with the default collation of `samples`, or returns `False` if that takes torch.
    fn reply_collated(&self, samples: &Bound<'_, PyAny>) -> Result<bool> {
        let py = samples.py();
        match Collator::new(py, self.outlet(py))?.batch(samples)? {
            Some(value) => self.send(py, value).map(|()| true),
            None => Ok(false),
        }
    }

    /// Replies with a `TensorDataset`'s batch, or returns `False` if that takes torch.
    fn reply_rows<'py>(&self, tables: Tables<'py>, indices: &Bound<'py, PyAny>) -> Result<bool> {
        let py = indices.py();
        match rows::gather(&self.outlet(py), tables, indices)? {
            Some(value) => self.send(py, value).map(|()| true),
            None => Ok(false),
        }
    }

    /// Replies with the last item of `holder`, which it takes. If that was the last reference to a
    /// tensor from `stack` or `empty`, the tensor is not copied.
    fn reply(&self, holder: &Bound<'_, PyList>, packer: &Bound<'_, PyAny>) -> Result<()> {
        let mut outlet = self.outlet(holder.py());
        let value = self.leases.take_batch(holder, packer, &mut outlet)?;
        self.send(holder.py(), value)
    }

    /// Answers the order with a description of what went wrong.
    fn fail(&self, report: &Bound<'_, PyBytes>) -> Result<()> {
        let mut value = Value::Bytes(report.as_bytes().into());
        (self.worker).wait(report.py(), Deadline::NEVER, |it, wait| {
            it.fail(&mut value, wait)
        })
    }

    /// Answers the order with the end of this worker's stream.
    fn end(&self, py: Python<'_>) -> Result<()> {
        (self.worker).wait(py, Deadline::NEVER, |worker, wait| worker.end(wait))
    }

    fn attach_state(&self, py: Python<'_>, state: &[u8]) -> Result<()> {
        (self.worker).wait(py, Deadline::NEVER, |worker, wait| {
            worker.attach_state(state, wait)
        })
    }

    /// Stacks samples into a torch tensor in an arena, or returns `None` if that takes torch.
    fn stack<'py>(&self, samples: &Bound<'py, PyAny>) -> Result<Option<Bound<'py, PyAny>>> {
        let py = samples.py();
        let column = collate::items(samples).unwrap_or_default();
        let stacked = Collator::new(py, self.outlet(py))?.stack(&column)?;
        stacked
            .map(|block| self.leases.grant(py, block))
            .transpose()
    }

    /// A torch tensor in an arena, with unspecified contents.
    fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<usize>,
        dtype: &str,
    ) -> Result<Bound<'py, PyAny>> {
        let layout = Layout::new(dtype.parse()?, shape)?;
        self.leases.grant(py, self.outlet(py).reserve(&layout)?)
    }

    /// Hands the arenas back.
    fn close(&self, py: Python<'_>) {
        self.worker.close(py, drop);
    }
}
