//! A caller's stream, by its raw handle.

use std::{ffi::c_void, ptr};

const PER_THREAD: usize = 2;

/// A CUDA stream that the caller owns. The default is the device's legacy stream, which also stands
/// in for the per-thread stream.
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

    /// The handle to give the driver. The per-thread one would mean another stream on the thread
    /// that fences or sends, whereas the legacy stream is ordered with that of every thread.
    pub(super) fn for_driver<T>(self) -> *mut T {
        match self.0 {
            PER_THREAD => ptr::null_mut(),
            _ => self.as_raw().cast(),
        }
    }

    /// Whether this is the legacy or per-thread stream of whichever context is current.
    pub(super) fn is_built_in(self) -> bool {
        self.0 <= PER_THREAD
    }
}
