//! The ends that send to subscribers. `pinlane._broadcast` adds pickling and the documentation.

use pinlane::{LaneId, Leaf, PublisherOptions, Sender, internal};
use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyMemoryView},
};

use crate::{
    channel,
    error::{ClosedError, Failure, Result},
    guarded::{Deadline, Guarded},
    outgoing::Outgoing,
    outlet::{Outlet, Sends},
    reservation::Reservation,
    stats,
    tensor::Tensor,
    tree::{self, Source},
};

impl Sends for pinlane::Publisher {
    fn sender(&mut self) -> &mut Sender {
        internal::publisher_memory(self)
    }
}

impl Sends for pinlane::Replier {
    fn sender(&mut self) -> &mut Sender {
        internal::replier_memory(self)
    }
}

/// `None` leaves the library's default.
fn options(
    in_flight: Option<usize>,
    memory_limit: Option<usize>,
    backing: &str,
) -> Result<PublisherOptions> {
    let options = (PublisherOptions::new().interrupt_on_signal(true)).backing(backing.parse()?);
    let options = (in_flight.into_iter()).fold(options, PublisherOptions::in_flight);
    Ok((memory_limit.into_iter()).fold(options, PublisherOptions::memory_limit))
}

/// The received tensor that an array views in whole, marked with the array's type.
fn received(py: Python<'_>, source: &Source) -> Result<Option<pinlane::Tensor>> {
    if !source.is_on_host() {
        return Ok(None);
    }
    let mut owner = source.owner().bind(py).clone();
    if source.torch().is_some() {
        let storage = owner.call_method0(intern!(py, "untyped_storage"))?;
        owner = (storage.getattr_opt(intern!(py, "_pinlane_block"))?).unwrap_or(storage);
    }
    while !owner.is_exact_instance_of::<Tensor>() {
        let base = match owner.is_exact_instance_of::<PyMemoryView>() {
            true => intern!(py, "obj"),
            false => intern!(py, "base"),
        };
        match owner.getattr_opt(base)? {
            Some(base) => owner = base,
            None => return Ok(None),
        }
    }
    let tensor = &owner.cast_exact::<Tensor>()?.get().0;
    let start = source.read(py, |array| Ok(array.as_bytes().map(<[u8]>::as_ptr)))?;
    let is_whole = start == Some(tensor.as_ptr()) && tensor.layout() == source.layout();
    Ok(is_whole.then(|| internal::with_hint(tensor.clone(), source.layout().hint())))
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Publisher(Guarded<pinlane::Publisher>);

impl Publisher {
    fn advance(&self, py: Python<'_>, outgoing: &mut Outgoing, deadline: Deadline) -> Result<()> {
        outgoing.advance(py, &self.0, deadline, |value| {
            (self.0).wait(py, deadline, |it, wait| it.send_within(value, wait))
        })
    }
}

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        in_flight: Option<usize>,
        memory_limit: Option<usize>,
        backing: &str,
        keep_latest: bool,
    ) -> Result<Self> {
        let options = options(in_flight, memory_limit, backing)?;
        let publisher = py.detach(|| options.keep_latest(keep_latest).bind(name))?;
        Ok(Self(Guarded::new("Publisher", publisher)))
    }

    fn send(
        &self,
        object: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        packer: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let deadline = Deadline::after(timeout)?;
        self.advance(object.py(), &mut Outgoing::new(object, packer)?, deadline)
    }

    /// Goes on with a send. `TimeoutError` says that it has to wait.
    fn try_send(&self, py: Python<'_>, outgoing: &mut Outgoing) -> Result<()> {
        self.advance(py, outgoing, Deadline::after(Some(0.0))?)
    }

    /// As `send`, but the arrays that this process has received are not copied.
    fn forward(
        &self,
        object: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        packer: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (py, deadline) = (object.py(), Deadline::after(timeout)?);
        let value = tree::to_value(object, packer)?;
        (self.0).wait(py, deadline, |it, wait| it.wait_for_room(wait))?;
        let mut outlet = Outlet::new(py, &self.0, deadline);
        let value = tree::try_map(value, |source| match received(py, &source)? {
            Some(tensor) => Ok(tensor),
            None => {
                let copy = outlet.copy(&source)?;
                (self.0).with(py, |it| it.freeze(copy, pinlane::Wait::Forever))
            }
        })?;
        (self.0).wait(py, deadline, |it, wait| it.forward(&value, wait))
    }

    fn reserve(
        &self,
        py: Python<'_>,
        shape: Vec<usize>,
        dtype: &str,
        is_torch: bool,
        timeout: Option<f64>,
    ) -> Result<Reservation> {
        channel::reserve(py, &self.0, shape, dtype, is_torch, timeout)
    }

    fn subscribers(&self, py: Python<'_>) -> Result<usize> {
        self.0.with(py, |it| Ok(it.subscribers()))
    }

    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        timeout: Option<f64>,
    ) -> Result<()> {
        let deadline = Deadline::after(timeout)?;
        (self.0).wait(py, deadline, |it, wait| {
            it.wait_for_subscribers(count, wait)
        })
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.0.with(py, |it| Ok(it.stats()))?;
        Ok(stats::of_receiver(py, &stats)?)
    }

    fn fileno(&self, py: Python<'_>) -> Result<i64> {
        self.0.with(py, |it| Ok(it.raw_descriptor()))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Replier(Guarded<pinlane::Replier>);

#[pymethods]
impl Replier {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        in_flight: Option<usize>,
        memory_limit: Option<usize>,
        backing: &str,
    ) -> Result<Self> {
        let options = options(in_flight, memory_limit, backing)?;
        let replier = py.detach(|| options.bind_replier(name))?;
        Ok(Self(Guarded::new("Replier", replier)))
    }

    /// Goes on with a reply. After a `TimeoutError` it can be called again.
    fn send(
        &self,
        py: Python<'_>,
        lane: u64,
        outgoing: &mut Outgoing,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (lane, deadline) = (LaneId::from_raw(lane), Deadline::after(timeout)?);
        outgoing.advance(py, &self.0, deadline, |value| {
            let send = |wait| self.0.enter(|it| it.send_within(lane, value, wait));
            (deadline.run(py, send)?).map_err(Failure::not_found_as::<ClosedError>)
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}
