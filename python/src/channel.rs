//! The two ends of a channel. `pinlane._channel` adds pickling and the documentation.

use std::time::Duration;

use pinlane::{Layout, ReceiverOptions, SenderOptions};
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
    outlet::Outlet,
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
        let text = || value.extract::<String>();
        let seconds = || -> PyResult<Duration> {
            match value.extract::<f64>()? {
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
pub struct Sender(Guarded<pinlane::Sender>);

#[pymethods]
impl Sender {
    #[new]
    fn new(py: Python<'_>, name: &str, timeout: Option<f64>) -> Result<Self> {
        let options = SenderOptions::new().interrupt_on_signal(true);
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
        Outgoing::new(object, packer)?.advance(object.py(), &self.0, deadline)
    }

    /// Goes on with a send. `TimeoutError` says that it has to wait.
    fn try_send(&self, py: Python<'_>, outgoing: &mut Outgoing) -> Result<()> {
        outgoing.advance(py, &self.0, Deadline::after(Some(0.0))?)
    }

    fn reserve(
        &self,
        py: Python<'_>,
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
        let block = Outlet::new(py, &self.0, Deadline::after(timeout)?).reserve(&layout)?;
        Ok(Reservation::new(block, is_torch))
    }

    fn fileno(&self, py: Python<'_>) -> Result<i64> {
        self.0.with(py, |sender| Ok(sender.raw_descriptor()))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py, drop);
    }
}
