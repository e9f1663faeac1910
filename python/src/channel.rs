//! The two ends of a channel. `pinlane._channel` adds pickling and the documentation.

use std::time::Duration;

use pinlane::{Event, Layout, ReceiverOptions, SenderOptions};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::PyDict,
};

use crate::{
    error::Result,
    fence::named_stream,
    guarded::{Deadline, Guarded},
    outgoing::Outgoing,
    outlet::{Outlet, Sends},
    reservation::Reservation,
    stats,
    tree::{self, ArrayType},
};

/// Stands for `inf`: a century, which a clock can still be advanced by.
const LONGEST_SECONDS: f64 = 3.2e9;

/// The options of a receiver or a loader, by name. `None` leaves the library's default.
pub fn receiver_options(given: &Bound<'_, PyDict>) -> Result<ReceiverOptions> {
    let mut options = ReceiverOptions::new().interrupt_on_signal(true);
    for (name, value) in given.iter().filter(|(_, value)| !value.is_none()) {
        let expected = |what: &str| match value.repr() {
            Ok(repr) => PyTypeError::new_err(format!("{name} must be {what}, not {repr}")),
            Err(error) => error,
        };
        let text = || value.extract::<String>().map_err(|_| expected("a string"));
        let seconds = || -> PyResult<Duration> {
            match (value.extract::<f64>()).map_err(|_| expected("a number of seconds"))? {
                seconds @ 0.0.. => Ok(Duration::from_secs_f64(seconds.min(LONGEST_SECONDS))),
                seconds => Err(PyValueError::new_err(format!(
                    "{name} must be None or at least 0, not {seconds}"
                ))),
            }
        };
        options = match name.extract::<String>()?.as_str() {
            "in_flight" => options.in_flight(value.extract()?),
            "expected_lanes" => options.expected_lanes(value.extract()?),
            "memory_limit" => options.memory_limit(value.extract()?),
            "device_memory_limit" => options.device_memory_limit(value.extract()?),
            "idle_timeout" => options.idle_timeout(seconds()?),
            "stall_timeout" => options.stall_timeout(seconds()?),
            "pin_memory" => options.pin_memory(value.is_truthy()?),
            "backing" => options.backing(text()?.parse()?),
            "route" => options.route(text()?.parse()?),
            "pin_device" => options.pin_device(text()?.parse()?),
            "device" => options.device(text()?.parse()?),
            name => return Err(PyTypeError::new_err(format!("no option is called {name}")).into()),
        };
    }
    Ok(options)
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Receiver(Guarded<pinlane::Receiver>);

#[pymethods]
impl Receiver {
    #[new]
    fn new(py: Python<'_>, name: &str, options: &Bound<'_, PyDict>) -> Result<Self> {
        let options = receiver_options(options)?;
        let receiver = py.detach(|| options.bind(name))?;
        Ok(Self(Guarded::new("Receiver", receiver)))
    }

    fn recv<'py>(
        &self,
        timeout: Option<f64>,
        unpacker: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, deadline) = (unpacker.py(), Deadline::after(timeout)?);
        let batch = (self.0).wait(py, deadline, |receiver, wait| receiver.recv_within(wait))?;
        tree::to_object(batch.into_value(), unpacker)
    }

    /// As `recv`, with the batch's lane.
    fn recv_from<'py>(
        &self,
        timeout: Option<f64>,
        unpacker: &Bound<'py, PyAny>,
    ) -> Result<(Bound<'py, PyAny>, u64)> {
        let (py, deadline) = (unpacker.py(), Deadline::after(timeout)?);
        let batch = (self.0).wait(py, deadline, |receiver, wait| receiver.recv_within(wait))?;
        let lane = batch.lane().get();
        Ok((tree::to_object(batch.into_value(), unpacker)?, lane))
    }

    /// A lane with its next batch, or with `None` once it has ended, in good order or not.
    fn next_event<'py>(
        &self,
        timeout: Option<f64>,
        unpacker: &Bound<'py, PyAny>,
    ) -> Result<(u64, Option<Bound<'py, PyAny>>)> {
        let (py, deadline) = (unpacker.py(), Deadline::after(timeout)?);
        loop {
            match (self.0).wait(py, deadline, |receiver, wait| receiver.next_event(wait))? {
                Event::Batch(batch) => {
                    let lane = batch.lane().get();
                    return Ok((lane, Some(tree::to_object(batch.into_value(), unpacker)?)));
                }
                Event::Ended(lane) | Event::Lost(lane, _) => return Ok((lane.get(), None)),
                _ => {}
            }
        }
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let (stats, reason) = self.0.with(py, |it| Ok((it.stats(), it.route_reason())))?;
        let dict = stats::of_receiver(py, &stats)?;
        dict.set_item("route_reason", reason)?;
        Ok(dict)
    }

    fn set_fence_stream(&self, py: Python<'_>, stream: usize) -> Result<()> {
        self.0.with(py, |receiver| {
            receiver.set_fence_stream(Some(named_stream(stream)));
            Ok(())
        })
    }

    fn fileno(&self, py: Python<'_>) -> Result<i64> {
        self.0.with(py, |receiver| Ok(receiver.raw_descriptor()))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Sender(pub Guarded<pinlane::Sender>);

impl Sender {
    fn advance(&self, py: Python<'_>, outgoing: &mut Outgoing, deadline: Deadline) -> Result<()> {
        outgoing.advance(py, &self.0, deadline, |value| {
            (self.0).wait(py, deadline, |sender, wait| sender.send_within(value, wait))
        })
    }
}

#[pymethods]
impl Sender {
    #[new]
    fn new(py: Python<'_>, name: &str, timeout: Option<f64>, reconnect: bool) -> Result<Self> {
        let options = (SenderOptions::new().interrupt_on_signal(true)).reconnect(reconnect);
        let connect = |wait| options.clone().timeout(wait).connect(name);
        let sender = Deadline::after(timeout)?.run(py, connect)??;
        Ok(Self(Guarded::new("Sender", sender)))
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

    fn reserve(
        &self,
        py: Python<'_>,
        shape: Vec<usize>,
        dtype: &str,
        is_torch: bool,
        timeout: Option<f64>,
    ) -> Result<Reservation> {
        reserve(py, &self.0, shape, dtype, is_torch, timeout)
    }

    fn fileno(&self, py: Python<'_>) -> Result<i64> {
        self.0.with(py, |sender| Ok(sender.raw_descriptor()))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}

/// Room for an array that the user fills, in the memory of any handle that sends.
pub fn reserve(
    py: Python<'_>,
    handle: &Guarded<impl Sends>,
    shape: Vec<usize>,
    dtype: &str,
    is_torch: bool,
    timeout: Option<f64>,
) -> Result<Reservation> {
    let sent_as = if is_torch {
        ArrayType::Torch
    } else {
        ArrayType::Numpy
    };
    let layout = sent_as.mark(Layout::new(dtype.parse()?, shape)?);
    let block = Outlet::new(py, handle, Deadline::after(timeout)?).reserve(&layout)?;
    Ok(Reservation::new(block, is_torch))
}
