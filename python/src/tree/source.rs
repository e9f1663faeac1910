//! An array of Python's that is about to be copied.

use pinlane::{Layout, Leaf};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use super::ArrayType;
use crate::{
    error::Result,
    interop::{Array, Torch, buffer, capsule::Capsule},
    reservation::Reservation,
};

/// An array that offers the buffer protocol or DLPack, with the layout of its copy.
pub struct Source {
    object: Py<PyAny>,
    protocol: Protocol,
    layout: Layout,
    is_on_host: bool,
}

enum Protocol {
    Buffer,
    Torch(&'static Torch),
    /// The object is a DLPack capsule.
    Capsule,
    Reservation,
}

impl Source {
    pub(super) fn new(array: &Bound<'_, PyAny>, sent_as: ArrayType) -> Result<Self> {
        let py = array.py();
        let source = |object: &Bound<'_, PyAny>, protocol, array: Array<'_>| {
            Ok(Self {
                object: object.clone().unbind(),
                protocol,
                layout: sent_as.mark(array.layout().clone()),
                is_on_host: array.is_on_host(),
            })
        };
        if let Some(found) = buffer::read(array, |it| {
            source(array, Protocol::Buffer, Array::Buffer(it))
        })? {
            return Ok(found);
        }
        if let Ok(reservation) = array.cast_exact::<Reservation>() {
            return Ok(Self {
                object: array.clone().unbind(),
                protocol: Protocol::Reservation,
                layout: reservation.get().layout().clone(),
                is_on_host: true,
            });
        }
        if let Some(torch) = Torch::if_imported(py)?.filter(|torch| torch.is_tensor(array)) {
            return torch.read(array, |it| {
                source(array, Protocol::Torch(torch), Array::Dlpack(it))
            });
        }
        if !array.hasattr(intern!(py, "__dlpack__"))? {
            let message = format!("{} is no array of a known dtype", array.get_type());
            return Err(PyTypeError::new_err(message).into());
        }
        let capsule = Capsule::of(array)?;
        source(
            &capsule.0,
            Protocol::Capsule,
            Array::Dlpack(capsule.view()?),
        )
    }

    /// The object that keeps the array's memory alive.
    pub fn owner(&self) -> &Py<PyAny> {
        &self.object
    }

    pub fn is_on_host(&self) -> bool {
        self.is_on_host
    }

    /// The reservation, if the array is one.
    pub fn reservation<'a>(&'a self, py: Python<'a>) -> Option<&'a Reservation> {
        Some(self.object.bind(py).cast_exact::<Reservation>().ok()?.get())
    }

    /// torch, if the array is a torch tensor.
    pub fn torch(&self) -> Option<&'static Torch> {
        match self.protocol {
            Protocol::Torch(torch) => Some(torch),
            _ => None,
        }
    }

    /// Lends the array's memory to `visit`, which must not let Python code run.
    pub fn read<R>(
        &self,
        py: Python<'_>,
        visit: impl FnOnce(&Array<'_>) -> Result<R>,
    ) -> Result<R> {
        if let Some(reservation) = self.reservation(py) {
            return Self::new(&reservation.array(py)?, ArrayType::Pinlane)?.read(py, visit);
        }
        // Other threads may have run since the layout was read.
        let changed = || {
            let message = format!("an array of {:?} changed while it was sent", self.layout);
            PyValueError::new_err(message).into()
        };
        let visit = |array: Array<'_>| match *array.layout() == self.layout {
            true => visit(&array),
            false => Err(changed()),
        };
        let object = self.object.bind(py);
        match self.protocol {
            Protocol::Buffer | Protocol::Reservation => {
                buffer::read(object, |it| visit(Array::Buffer(it)))?.ok_or_else(changed)
            }
            Protocol::Torch(torch) => torch.read(object, |it| visit(Array::Dlpack(it))),
            Protocol::Capsule => visit(Array::Dlpack(Capsule(object.clone()).view()?)),
        }
    }

    /// Writes a host array's elements in C order. `target` has the layout's length.
    pub fn copy_to(&self, py: Python<'_>, target: &mut [u8]) -> Result<()> {
        self.read(py, |array| {
            Ok(array.copy_to(target, self.layout.byte_len())?)
        })
    }
}

impl Leaf for Source {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The bytes can be had only through [`Source::read`], so offsets are checked in their copy.
    fn host_bytes(&self) -> Option<&[u8]> {
        None
    }
}
