//! Calls from pinlane into C.

use std::ffi::c_void;
use std::process;

use pinlane::{Error, ErrorKind, Result};

use super::guard::{EXPLAINED, explanation};
use crate::status::{PINLANE_OK, pinlane_status};

/// Calls a callback. Its failure gets the message that it left on this thread, if it left one.
pub(crate) fn call_back(name: &str, callback: impl FnOnce() -> pinlane_status) -> Result<()> {
    EXPLAINED.set(PINLANE_OK);
    let status = callback();
    if status == PINLANE_OK {
        return Ok(());
    }
    let kind = u8::try_from(status).ok().and_then(ErrorKind::from_code);
    let message = explanation(status)
        .unwrap_or_else(|| format!("the callback `{name}` returned status {status}"));
    Err(Error::new(kind.unwrap_or(ErrorKind::Worker), message))
}

/// A pointer of the caller's, and the callback that releases it.
pub(crate) struct UserData {
    pointer: *mut c_void,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
    process: u32,
}

// SAFETY: the header says of each callback on which threads it gets the pointer.
unsafe impl Send for UserData {}
// SAFETY: as for `Send`.
unsafe impl Sync for UserData {}

impl UserData {
    /// # Safety
    /// It must be right to call `release` with `pointer`, once, on any thread.
    pub unsafe fn new(
        pointer: *mut c_void,
        release: Option<unsafe extern "C" fn(*mut c_void)>,
    ) -> Self {
        Self {
            pointer,
            release,
            process: process::id(),
        }
    }

    pub fn get(&self) -> *mut c_void {
        self.pointer
    }
}

impl Drop for UserData {
    fn drop(&mut self) {
        // In a forked child a destructor does nothing.
        if let Some(release) = self.release.filter(|_| self.process == process::id()) {
            // SAFETY: `new` was promised this one call.
            unsafe { release(self.pointer) }
        }
    }
}
