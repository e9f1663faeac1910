//! The native part of `pinlane.SharedList`, whose items are pickles.

use pinlane::{Tensor, Value, internal};
use pyo3::{
    exceptions::{PyIndexError, PyValueError},
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyList, PySlice},
};

use crate::error::Result;

#[pyclass(module = "pinlane._native")]
pub struct ListBuilder(internal::ListBuilder);

#[pymethods]
impl ListBuilder {
    #[new]
    fn new(py: Python<'_>, name: &str) -> Result<Self> {
        Ok(Self(py.detach(|| internal::ListBuilder::open(name))?))
    }

    fn is_finished(&self) -> Result<bool> {
        Ok(self.0.finished()?.is_some())
    }

    fn try_take_turn(&mut self) -> Result<bool> {
        Ok(self.0.try_take_turn()?)
    }

    fn push(&mut self, pickled: &[u8]) -> Result<()> {
        Ok(self.0.push(&Value::<Tensor>::Bytes(pickled.into()))?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.0.finish()?)
    }

    fn end_turn(&mut self) {
        self.0.end_turn();
    }
}

/// A read runs no Python code but the item's own, which would cost as much as a small pickle does.
#[pyclass(frozen, subclass, sequence, module = "pinlane._native")]
pub struct PickleList(internal::SharedList);

impl PickleList {
    fn item<'py>(&self, py: Python<'py>, index: isize) -> Result<Bound<'py, PyAny>> {
        static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let len = self.0.len();
        let position = match index < 0 {
            true => len.wrapping_add_signed(index),
            false => index as usize,
        };
        let item = self.0.get(position)?;
        let Some(pickled) = item.as_ref().and_then(Value::as_bytes) else {
            let message = format!("index {index} is out of range for a SharedList of {len} items");
            return Err(PyIndexError::new_err(message).into());
        };
        let loads = LOADS.import(py, "pickle", "loads")?;
        Ok(loads.call1((PyBytes::new(py, pickled),))?)
    }
}

#[pymethods]
impl PickleList {
    #[new]
    fn new(builder: &ListBuilder) -> Result<Self> {
        let list = builder.0.finished()?.map(Self);
        Ok(list.ok_or_else(|| PyValueError::new_err("the list is not finished"))?)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__<'py>(&self, index: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let py = index.py();
        let Ok(slice) = index.cast_exact::<PySlice>() else {
            return self.item(py, index.extract()?);
        };
        let range = slice.indices(self.0.len() as isize)?;
        let items = PyList::empty(py);
        for count in 0..range.slicelength as isize {
            items.append(self.item(py, range.start + count * range.step)?)?;
        }
        Ok(items.into_any())
    }

    /// The shared memory that the list takes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.byte_len()
    }
}
