//! The end that reads a publisher's batches, or a server's replies.

use pinlane::{SubscriberOptions, Tensor, Value, internal::Heap};
use pyo3::{
    prelude::*,
    types::{PyDict, PyList},
};

use crate::{
    channel::{Sender, receiver_options},
    error::Result,
    fence::named_stream,
    guarded::{Deadline, Guarded},
    read_only::Copies,
    stats,
    tree::{self, ArrayType},
};

struct Reader {
    subscriber: pinlane::Subscriber,
    /// The reused memory of private copies.
    heap: Heap,
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Subscriber {
    reader: Guarded<Reader>,
    /// Whether the user has promised not to write to torch's tensors.
    is_read_only: bool,
}

impl Subscriber {
    fn over(subscriber: pinlane::Subscriber, is_read_only: bool) -> Self {
        let heap = Heap::default();
        Self {
            reader: Guarded::new("Subscriber", Reader { subscriber, heap }),
            is_read_only,
        }
    }

    fn next(&self, py: Python<'_>, timeout: Option<f64>, copies: Copies) -> Result<Value<Tensor>> {
        (self.reader).wait(py, Deadline::after(timeout)?, |reader, wait| {
            let mut value = reader.subscriber.recv_within(wait)?.into_value();
            copies.make(&mut value, &mut reader.heap)?;
            Ok(value)
        })
    }
}

#[pymethods]
impl Subscriber {
    #[new]
    fn new(
        name: &str,
        timeout: Option<f64>,
        latest: bool,
        reconnect: bool,
        is_read_only: bool,
        delivery: &Bound<'_, PyDict>,
    ) -> Result<Self> {
        let options = (SubscriberOptions::new().interrupt_on_signal(true))
            .latest(latest)
            .reconnect(reconnect)
            .delivery(receiver_options(delivery)?);
        let connect = |wait| options.clone().timeout(wait).connect(name);
        let subscriber = Deadline::after(timeout)?.run(delivery.py(), connect)??;
        Ok(Self::over(subscriber, is_read_only))
    }

    #[staticmethod]
    fn of_replies(py: Python<'_>, sender: &Sender, timeout: Option<f64>) -> Result<Self> {
        let options = SubscriberOptions::new().interrupt_on_signal(true);
        let subscriber = (sender.0).wait(py, Deadline::after(timeout)?, |sender, wait| {
            options.clone().timeout(wait).connect_replies(sender)
        })?;
        Ok(Self::over(subscriber, false))
    }

    fn recv<'py>(
        &self,
        timeout: Option<f64>,
        unpacker: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let copies = Copies {
            for_torch: !self.is_read_only,
            others: false,
            arrays: ArrayType::wanted_by(unpacker)?,
        };
        tree::to_object(self.next(unpacker.py(), timeout, copies)?, unpacker)
    }

    /// Appends a loader's batch to `arrivals`, with whether it is still packed. No interrupt can
    /// come between taking the batch and storing it.
    fn recv_into(
        &self,
        arrivals: &Bound<'_, PyList>,
        timeout: Option<f64>,
        copy_for_torch: bool,
        copy_others: bool,
    ) -> Result<()> {
        let copies = Copies {
            for_torch: copy_for_torch,
            others: copy_others,
            arrays: None,
        };
        let py = arrivals.py();
        Ok(arrivals.append(tree::to_batch(py, self.next(py, timeout, copies)?)?)?)
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let read = |it: &mut Reader| Ok((it.subscriber.stats(), it.subscriber.route_reason()));
        let (stats, reason) = self.reader.with(py, read)?;
        let dict = stats::of_receiver(py, &stats)?;
        dict.set_item("route_reason", reason)?;
        Ok(dict)
    }

    fn set_fence_stream(&self, py: Python<'_>, stream: usize) -> Result<()> {
        self.reader.with(py, |it| {
            it.subscriber.set_fence_stream(Some(named_stream(stream)));
            Ok(())
        })
    }

    fn fileno(&self, py: Python<'_>) -> Result<i64> {
        (self.reader).with(py, |it| Ok(it.subscriber.raw_descriptor()))
    }

    fn close(&self, py: Python<'_>) {
        self.reader.close(py, drop);
    }
}
