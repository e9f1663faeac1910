//! The loader's position, as Python sees it.

use pinlane_loader::internal as loader;
use pyo3::prelude::*;

/// One worker's share of a [`Position`].
#[pyclass(frozen, get_all, from_py_object, module = "pinlane._native")]
#[derive(Clone)]
pub struct WorkerPosition {
    batches: u64,
    ended: bool,
    state: Option<Vec<u8>>,
}

#[pymethods]
impl WorkerPosition {
    #[new]
    fn new(batches: u64, ended: bool, state: Option<&[u8]>) -> Self {
        let state = state.map(Into::into);
        Self {
            batches,
            ended,
            state,
        }
    }
}

/// How much of an epoch is done.
#[pyclass(frozen, module = "pinlane._native")]
pub struct Position(pub loader::Position);

#[pymethods]
impl Position {
    #[new]
    #[pyo3(signature = (delivered = 0, ahead = Vec::new(), next_worker = 0, workers = Vec::new()))]
    fn new(
        delivered: u64,
        ahead: Vec<u64>,
        next_worker: usize,
        workers: Vec<WorkerPosition>,
    ) -> PyResult<Self> {
        let worker = |it: WorkerPosition| loader::WorkerPosition {
            batches: it.batches,
            ended: it.ended,
            state: it.state,
        };
        let position = loader::Position {
            delivered,
            ahead,
            next_worker,
            workers: workers.into_iter().map(worker).collect(),
        };
        let checked = position.check(position.workers.len());
        checked.map_err(pyo3::exceptions::PyValueError::new_err)?;
        Ok(Self(position))
    }

    #[getter]
    fn delivered(&self) -> u64 {
        self.0.delivered
    }

    #[getter]
    fn ahead(&self) -> Vec<u64> {
        self.0.ahead.clone()
    }

    #[getter]
    fn next_worker(&self) -> usize {
        self.0.next_worker
    }

    #[getter]
    fn workers(&self) -> Vec<WorkerPosition> {
        let worker = |it: &loader::WorkerPosition| {
            WorkerPosition::new(it.batches, it.ended, it.state.as_deref())
        };
        self.0.workers.iter().map(worker).collect()
    }

    /// The start of another epoch, in which each worker's dataset goes on from its state.
    fn carried_over(&self) -> Self {
        Self(self.0.clone().carried_over())
    }
}
