//! Getting foreign arrays into a sender's arenas.

use pinlane::{Device, Layout, Sender, Stream, TensorMut};
use pyo3::{exceptions::PyTypeError, intern, prelude::*};

use crate::{
    error::Result,
    guarded::{Deadline, Guarded},
    interop::{Array, Torch, buffer, capsule::Capsule},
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
    /// What keeps device memory alive while a copy reads it: until the batch is sent.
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

    /// Copies an array that speaks the buffer protocol or DLPack.
    pub fn copy(&mut self, object: &Bound<'py, PyAny>) -> Result<TensorMut> {
        if let Some(copy) = buffer::read(object, |buffer| self.copy_host(&Array::Buffer(buffer)))? {
            return Ok(copy);
        }
        if !object.hasattr(intern!(self.py, "__dlpack__"))? {
            let message = format!("{} is no array of a known dtype", object.get_type());
            return Err(PyTypeError::new_err(message).into());
        }
        let capsule = Capsule::of(object)?;
        let array = Array::Dlpack(capsule.view()?);
        let copy = match array.on_device()? {
            Some(source) => self.copy_device(source, Stream::default()),
            None => return self.copy_host(&array),
        };
        drop(array);
        self.sources.push(capsule.into_inner());
        copy
    }

    /// Like `copy` for a plain torch tensor with no flags, and faster.
    pub fn copy_torch(&mut self, torch: &Torch, tensor: &Bound<'py, PyAny>) -> Result<TensorMut> {
        let (layout, on_device) = torch.read(tensor, |view| {
            let array = Array::Dlpack(view);
            Ok((array.layout().clone(), array.on_device()?))
        })?;
        if let Some(source) = on_device {
            self.sources.push(tensor.clone());
            let stream = torch.current_stream(self.py, &source.0)?;
            return self.copy_device(source, stream);
        }
        // Reserving lets other threads run, so the tensor is described again.
        let mut copy = self.reserve(&layout)?;
        let copied = torch.read(tensor, |view| {
            let is_same = *view.layout() == layout;
            Ok(is_same && Array::Dlpack(view).copy_into(&mut copy, 0).map(|()| true)?)
        })?;
        if copied { Ok(copy) } else { self.copy(tensor) }
    }

    fn copy_host(&self, array: &Array<'_>) -> Result<TensorMut> {
        let mut copy = self.reserve(array.layout())?;
        array.copy_into(&mut copy, 0)?;
        Ok(copy)
    }

    fn copy_device(&self, source: (Device, usize, Layout), stream: Stream) -> Result<TensorMut> {
        let (device, address, layout) = source;
        self.handle.wait(self.py, self.deadline, |handle, wait| {
            let (sender, data) = (handle.sender(), address as *const _);
            // SAFETY: the producer described this memory, and `sources` keeps it until the send.
            unsafe { sender.copy_from_device(&device, data, layout.clone(), stream, wait) }
        })
    }
}
