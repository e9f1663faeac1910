//! A caller's stream, by its raw handle.

use std::{ffi::c_void, ptr};

/// A CUDA stream that the caller owns. The default is the device's legacy stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    ///
    /// The handle is null, one of CUDA's two built-in streams, or a stream that stays alive for as
    /// long as anything it was given to may use it.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// The handle.
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// Whether this is the legacy or per-thread stream of whichever context is current.
    pub(crate) fn is_built_in(self) -> bool {
        self.0 <= 2
    }
}
