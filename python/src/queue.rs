//! The parts of `pinlane.Queue`: what its maker keeps, and the two ends that any process opens.

use pinlane::{Sender, internal};
use pyo3::prelude::*;

use crate::{
    error::{ClosedError, Failure, Result},
    guarded::{Deadline, Guarded},
    outgoing::Outgoing,
    outlet::Sends,
    tree,
};

impl Sends for internal::Putter {
    fn sender(&mut self) -> &mut Sender {
        self.memory()
    }
}

/// Opens an end. A queue that is not found has ended with its maker.
fn open<T: Send>(
    py: Python<'_>,
    mut connect: impl FnMut() -> pinlane::Result<T> + Send,
) -> Result<Guarded<T>> {
    let end = Deadline::NEVER.run(py, |_| connect())?;
    let end = end.map_err(Failure::not_found_as::<ClosedError>)?;
    Ok(Guarded::new("Queue", end))
}

/// The queue lasts as long as this object.
#[pyclass(frozen, module = "pinlane._native")]
pub struct Queue {
    #[pyo3(get)]
    name: String,
    _queue: Guarded<internal::Queue>,
}

#[pymethods]
impl Queue {
    #[new]
    fn new(py: Python<'_>, maxsize: usize) -> Result<Self> {
        let name = pinlane::unique_name();
        let queue = py.detach(|| internal::Queue::create(&name, maxsize))?;
        let _queue = Guarded::new("Queue", queue);
        Ok(Self { name, _queue })
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Putter(Guarded<internal::Putter>);

#[pymethods]
impl Putter {
    #[new]
    fn new(py: Python<'_>, name: &str) -> Result<Self> {
        open(py, || internal::Putter::connect(name, true)).map(Self)
    }

    /// `timeout` is for room in the queue, and not for memory.
    fn put(
        &self,
        object: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        packer: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (py, deadline) = (object.py(), Deadline::after(timeout)?);
        Outgoing::new(object, packer)?.advance(py, &self.0, Deadline::NEVER, |value| {
            self.0.wait(py, deadline, |it, wait| it.put(value, wait))
        })
    }

    fn size(&self, py: Python<'_>) -> Result<usize> {
        self.0.wait(py, Deadline::NEVER, |it, _| it.size())
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Getter(Guarded<pinlane::Subscriber>);

#[pymethods]
impl Getter {
    #[new]
    fn new(py: Python<'_>, name: &str) -> Result<Self> {
        open(py, || internal::queue_getter(name, true)).map(Self)
    }

    fn get<'py>(
        &self,
        timeout: Option<f64>,
        unpacker: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, deadline) = (unpacker.py(), Deadline::after(timeout)?);
        let item = self.0.wait(py, deadline, |it, wait| it.recv_within(wait))?;
        tree::to_object(item.into_value(), unpacker)
    }
}
