//! An array that the user fills in shared memory, and then sends with no copy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinlane::{Device, Layout, TensorMut};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyAttributeError, PyValueError},
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{error::Result, interop::Torch};

/// Room for one array in shared memory, from `Sender.reserve`. Fill `array`, then send this object.
#[pyclass(frozen, module = "pinlane")]
pub struct Reservation {
    /// Each view has a clone. It is gone once a send has taken it.
    block: Mutex<Option<Arc<TensorMut>>>,
    layout: Layout,
    is_torch: bool,
}

impl Reservation {
    pub fn new(block: TensorMut, is_torch: bool) -> Self {
        Self {
            layout: block.layout().clone(),
            block: Mutex::new(Some(Arc::new(block))),
            is_torch,
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<TensorMut>>> {
        self.block.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the block, unless a view could still write to it.
    pub fn take(&self) -> Option<TensorMut> {
        let mut slot = self.slot();
        match Arc::try_unwrap(slot.take()?) {
            Ok(block) => Some(block),
            Err(viewed) => {
                *slot = Some(viewed);
                None
            }
        }
    }

    /// Undoes [`take`](Self::take), after a send that failed.
    pub fn restore(&self, block: TensorMut) {
        *self.slot() = Some(Arc::new(block));
    }

    /// Marks the reservation as sent. Its views stay valid.
    pub fn finish(&self) {
        self.slot().take();
    }
}

#[pymethods]
impl Reservation {
    /// A writable view of the memory, which starts with arbitrary values.
    #[getter]
    pub fn array<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let Some(block) = self.slot().clone() else {
            let message = "this reservation has been sent: reserve another for the next batch";
            return Err(PyValueError::new_err(message).into());
        };
        // This fails in a forked child, whose writes would reach the parent's batch.
        block.as_bytes()?;
        if self.is_torch {
            return lend_to_torch(py, block);
        }
        let numpy = py.import("numpy")?;
        Ok(match self.layout.is_empty() {
            true => numpy.call_method1("empty", (self.layout.shape(), self.layout.dtype().name())),
            false => numpy.call_method1("asarray", (Lease(block),)),
        }?)
    }

    /// Ends `reservation.array += 1`, which assigns the view that it has changed.
    #[setter]
    fn set_array(&self, value: &Bound<'_, PyAny>) -> Result<()> {
        let own = self.array(value.py())?;
        let place = |view: &Bound<'_, PyAny>| -> PyResult<Py<PyAny>> {
            if !self.is_torch {
                return Ok(view.getattr("__array_interface__")?.unbind());
            }
            let (start, strides) = (view.call_method0("data_ptr")?, view.call_method0("stride")?);
            (
                start,
                strides,
                view.getattr("shape")?,
                view.getattr("dtype")?,
            )
                .into_py_any(view.py())
        };
        if value.get_type().is(own.get_type())
            && (self.layout.is_empty() || place(value)?.bind(own.py()).eq(place(&own)?)?)
        {
            return Ok(());
        }
        let message =
            "a reservation's array cannot be replaced: write `reservation.array[...] = values`";
        Err(PyAttributeError::new_err(message).into())
    }

    fn __repr__(&self) -> String {
        format!("<pinlane.Reservation {:?}>", self.layout)
    }
}

/// A block that user code may write to, as a NumPy array or a torch storage holds it.
#[pyclass(frozen, module = "pinlane._native")]
struct Lease(Arc<TensorMut>);

#[pymethods]
impl Lease {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dtype = (py.import("numpy")?).call_method1("dtype", (self.0.dtype().name(),))?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", dtype.getattr("str")?)?;
        interface.set_item("shape", PyTuple::new(py, self.0.shape())?)?;
        interface.set_item("data", (self.0.as_ptr().expose_provenance(), false))?;
        Ok(interface)
    }
}

/// A writable torch tensor over a host block, which keeps clones of `block` while it lives.
pub fn lend_to_torch(py: Python<'_>, block: Arc<TensorMut>) -> Result<Bound<'_, PyAny>> {
    let anchor = Bound::new(py, Lease(Arc::clone(&block)))?;
    let (torch, owner) = (Torch::get(py)?, Arc::clone(&block));
    let data = block.as_ptr().cast_mut();
    // SAFETY: the owner and the anchor each hold the block, which Rust does not write to while it
    // is shared.
    Ok(unsafe { torch.wrap(data, block.layout(), &Device::CPU, owner, anchor.as_any()) }?)
}
