//! Fences that Python records itself, because only it knows when torch is capturing a graph.

use std::{
    ffi::c_void,
    sync::{Mutex, PoisonError},
};

use pinlane::{Stream, internal};
use pyo3::prelude::*;

use crate::error::Result;

/// The stream with this handle, which Python code has named.
pub fn named_stream(handle: usize) -> Stream {
    // SAFETY: the documentation of `fence_stream` asks for a live stream.
    unsafe { Stream::from_raw(handle as *mut c_void) }
}

/// An open device.
#[pyclass(frozen, module = "pinlane._native")]
pub struct Fencer(internal::Fencer);

#[pymethods]
impl Fencer {
    #[new]
    fn new(py: Python<'_>, device: &str) -> Result<Self> {
        let device = device.parse()?;
        Ok(Self(py.detach(|| internal::Fencer::open(&device))?))
    }

    fn has_context_fence(&self) -> bool {
        self.0.has_context_fence()
    }

    /// Marks the work on one stream, or else all work, which invalidates any graph capture.
    fn record(&self, stream: Option<usize>) -> Result<Fence> {
        Ok(Fence(Mutex::new(self.0.record(stream.map(named_stream))?)))
    }

    /// Calls `action` in the capture mode that lets this thread allocate and wait during a capture.
    fn run_relaxed<'py>(&self, action: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let _relaxed = self.0.relax_capture()?;
        Ok(action.call0()?)
    }
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Fence(Mutex<Box<dyn pinlane::Fence>>);

#[pymethods]
impl Fence {
    fn has_passed(&self) -> Result<bool> {
        let fence = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(fence.has_passed()?)
    }
}
