//! A stand-alone arena.

use std::{
    ffi::c_int,
    sync::{Arc, Mutex, PoisonError},
};

use pinlane::Layout;
use pyo3::{
    exceptions::{PyFileNotFoundError, PyValueError},
    ffi,
    prelude::*,
    types::PyMemoryView,
};

use crate::{
    error::{Failure, Result},
    interop::buffer,
};

/// The exporter behind `Arena.buf`. It keeps the mapping for views that outlive `close`.
#[pyclass(frozen, module = "pinlane._native")]
struct Mapping(Arc<pinlane::Arena>);

#[pymethods]
impl Mapping {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> Result<()> {
        let arena = &slf.get().0;
        let layout = Layout::of::<u8>([arena.len()])?;
        // SAFETY: the object holds the arena, which holds its mapping.
        Ok(unsafe { buffer::export(view, flags, slf.as_any(), arena.as_ptr(), &layout, false) }?)
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: the interpreter releases once what `__getbuffer__` filled.
        unsafe { buffer::release(view) }
    }
}

/// Named shared memory whose pages are reserved. The name lasts as long as its creator's handle.
#[pyclass(frozen, module = "pinlane")]
pub struct Arena {
    /// Locked only under the GIL, and never for long.
    arena: Mutex<Option<Arc<pinlane::Arena>>>,
    /// The name that it was created or opened with.
    #[pyo3(get)]
    name: String,
    /// The name for `multiprocessing.shared_memory.SharedMemory`.
    #[pyo3(get)]
    os_name: String,
    /// The number of bytes.
    #[pyo3(get)]
    nbytes: usize,
}

impl From<pinlane::Arena> for Arena {
    fn from(arena: pinlane::Arena) -> Self {
        Self {
            name: arena.name().into(),
            // Python puts the slash there itself.
            os_name: arena.os_name().trim_start_matches('/').into(),
            nbytes: arena.len(),
            arena: Mutex::new(Some(Arc::new(arena))),
        }
    }
}

#[pymethods]
impl Arena {
    /// Makes an arena of `nbytes` zeros.
    #[staticmethod]
    fn create(py: Python<'_>, name: &str, nbytes: usize) -> Result<Self> {
        Ok(py.detach(|| pinlane::Arena::create(name, nbytes))?.into())
    }

    /// Opens an arena, or a segment that `multiprocessing.shared_memory` made. It does not own it.
    #[staticmethod]
    fn open(py: Python<'_>, name: &str) -> Result<Self> {
        let arena = py.detach(|| pinlane::Arena::open(name));
        arena
            .map(Self::from)
            .map_err(Failure::not_found_as::<PyFileNotFoundError>)
    }

    /// A writable view of all its bytes.
    #[getter]
    fn buf<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let arena = (self.arena.lock().unwrap_or_else(PoisonError::into_inner)).clone();
        let closed = || PyValueError::new_err(format!("arena {:?} is closed", self.name));
        PyMemoryView::from(Bound::new(py, Mapping(arena.ok_or_else(closed)?))?.as_any())
    }

    /// Gives up this handle. The arena closes when the last view of `buf` has gone too.
    fn close(&self) {
        *self.arena.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn __len__(&self) -> usize {
        self.nbytes
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("<pinlane.Arena {:?} of {} bytes>", self.name, self.nbytes)
    }
}
