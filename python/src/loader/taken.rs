//! A batch that has been taken from the workers and not yet delivered.

use std::sync::{Arc, Mutex};

use pinlane::{Route, Value};
use pinlane_loader::internal::Receipt;
use pyo3::prelude::*;

use super::lock;
use crate::{error::Result, tree};

#[derive(Clone, Copy)]
pub(super) struct Travel {
    pub route: Route,
    pub bytes: usize,
    /// Whether the worker copied it off its device.
    pub was_downloaded: bool,
}

pub(super) enum Kind {
    /// With how it travelled, if it came through a channel.
    Batch(Option<Travel>),
    /// A worker's report of an exception.
    Failure(Vec<u8>),
    End,
}

#[derive(Default)]
pub(super) struct Content {
    /// The batch, until it has become a Python object.
    value: Option<Arc<Value<pinlane::Tensor>>>,
    batch: Option<Py<PyAny>>,
    placed: Option<Py<PyAny>>,
    pub receipts: Vec<Receipt>,
}

struct Turn {
    turn: u64,
    number: u64,
    kind: Kind,
    is_packed: bool,
    content: Mutex<Content>,
}

/// The outcome of one call of `next()`, from its taking until its delivery, which empties it.
#[pyclass(frozen, module = "pinlane._native")]
#[derive(Clone)]
pub struct Taken(Arc<Turn>);

impl Taken {
    pub(super) fn new(
        turn: u64,
        kind: Kind,
        receipts: Vec<Receipt>,
        value: Option<Value<pinlane::Tensor>>,
    ) -> Self {
        Self(Arc::new(Turn {
            turn,
            number: receipts.last().map_or(0, |it| it.number),
            kind,
            is_packed: matches!(&value, Some(Value::Tagged(tag, _)) if tag == tree::PICKLE),
            content: Mutex::new(Content {
                value: value.map(Arc::new),
                receipts,
                ..Content::default()
            }),
        }))
    }

    pub(super) fn kind(&self) -> &Kind {
        &self.0.kind
    }

    /// Lets go of the batch, so that only the user holds it.
    pub(super) fn empty(&self) -> Content {
        std::mem::take(&mut *lock(&self.0.content))
    }

    /// Whether it is a batch in pageable host memory, and not a pickle.
    pub(super) fn is_plain(&self) -> bool {
        self.is_batch() && !self.0.is_packed && self.pageable() && !self.on_device()
    }

    fn channel_route(&self) -> Option<Route> {
        match self.0.kind {
            Kind::Batch(Some(travel)) => Some(travel.route),
            _ => None,
        }
    }
}

#[pymethods]
impl Taken {
    #[getter]
    pub(super) fn turn(&self) -> u64 {
        self.0.turn
    }

    /// The batch's number in the epoch.
    #[getter]
    fn number(&self) -> u64 {
        self.0.number
    }

    #[getter]
    pub(super) fn is_batch(&self) -> bool {
        matches!(self.0.kind, Kind::Batch(_))
    }

    #[getter]
    pub(super) fn is_end(&self) -> bool {
        matches!(self.0.kind, Kind::End)
    }

    #[getter]
    fn failure(&self) -> Option<&[u8]> {
        match &self.0.kind {
            Kind::Failure(report) => Some(report),
            _ => None,
        }
    }

    #[getter]
    fn is_packed(&self) -> bool {
        self.0.is_packed
    }

    #[getter]
    fn route(&self) -> Option<&'static str> {
        self.channel_route().map(Route::name)
    }

    #[getter]
    fn pageable(&self) -> bool {
        matches!(
            self.channel_route(),
            None | Some(Route::Shared | Route::Staged)
        )
    }

    #[getter]
    fn on_device(&self) -> bool {
        matches!(self.0.kind, Kind::Batch(Some(it)) if it.route == Route::Ipc || it.was_downloaded)
    }

    #[getter]
    fn batch(&self, py: Python<'_>) -> Result<Option<Py<PyAny>>> {
        // The value stays, since making the object may run Python code, and so be interrupted.
        let value = lock(&self.0.content).value.clone();
        let batch = match value {
            None => {
                return Ok(lock(&self.0.content)
                    .batch
                    .as_ref()
                    .map(|it| it.clone_ref(py)));
            }
            Some(value) => tree::to_batch(py, value)?.0,
        };
        let mut content = lock(&self.0.content);
        if content.value.take().is_some() {
            content.batch = Some(batch.clone().unbind());
        }
        drop(content);
        Ok(Some(batch.unbind()))
    }

    #[setter]
    fn set_batch(&self, mut batch: Option<Py<PyAny>>) {
        // The old object is dropped after the lock, since that may run Python code.
        let mut content = lock(&self.0.content);
        content.value = None;
        std::mem::swap(&mut content.batch, &mut batch);
    }

    #[getter]
    fn placed(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        let content = lock(&self.0.content);
        content.placed.as_ref().map(|it| it.clone_ref(py))
    }

    #[setter]
    fn set_placed(&self, mut placed: Option<Py<PyAny>>) {
        std::mem::swap(&mut lock(&self.0.content).placed, &mut placed);
    }
}
