//! Getting foreign arrays into a sender's arenas.

use pinlane::{Layout, Leaf, Sender, Stream, TensorMut};
use pyo3::prelude::*;

use crate::{
    error::Result,
    guarded::{Deadline, Guarded},
    tree::Source,
};

/// A handle that sends.
pub trait Sends: Send {
    fn sender(&mut self) -> &mut Sender;
}

impl Sends for Sender {
    fn sender(&mut self) -> &mut Sender {
        self
    }
}

/// A sender, while it is being given one batch.
pub struct Outlet<'a, 'py, S> {
    pub py: Python<'py>,
    handle: &'a Guarded<S>,
    deadline: Deadline,
    /// The owners of device memory that queued copies read, kept until the batch is sent.
    sources: Vec<Bound<'py, PyAny>>,
}

impl<'a, 'py, S: Sends> Outlet<'a, 'py, S> {
    pub fn new(py: Python<'py>, handle: &'a Guarded<S>, deadline: Deadline) -> Self {
        Self {
            py,
            handle,
            deadline,
            sources: Vec::new(),
        }
    }

    pub fn reserve(&self, layout: &Layout) -> Result<TensorMut> {
        self.handle.wait(self.py, self.deadline, |handle, wait| {
            handle.sender().reserve(layout.clone(), wait)
        })
    }

    /// Copies an array into the sender's arenas. The copy has the source's hint.
    pub fn copy(&mut self, source: &Source) -> Result<TensorMut> {
        if !source.is_on_host() {
            return self.copy_from_device(source);
        }
        let mut copy = self.reserve(source.layout())?;
        source.copy_to(self.py, copy.as_bytes_mut()?)?;
        Ok(copy)
    }

    fn copy_from_device(&mut self, source: &Source) -> Result<TensorMut> {
        let (device, address, layout) = source.read(self.py, |it| Ok(it.on_device()?))?;
        let layout = layout.with_hint(source.layout().hint());
        // A capsule's producer has made the default stream wait for the array.
        let stream = match source.torch() {
            Some(torch) => torch.current_stream(self.py, &device)?,
            None => Stream::default(),
        };
        self.sources.push(source.owner().bind(self.py).clone());
        self.handle.wait(self.py, self.deadline, |handle, wait| {
            let (sender, data) = (handle.sender(), address as *const _);
            // SAFETY: the producer described this memory, and `sources` keeps it until the send.
            unsafe { sender.copy_from_device(&device, data, layout.clone(), stream, wait) }
        })
    }
}
