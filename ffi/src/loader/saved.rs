//! The `state` and `restore` callbacks, which datasets and samplers share.

use std::ffi::c_void;
use std::ptr;

use pinlane::Result;
use pinlane_loader::DatasetResult;

use crate::boundary::{address, call_back, fault, slice};
use crate::status::pinlane_status;

/// Sets `*data` and `*len` to what `instance` has to remember. The bytes stay its own, and are copied
/// before its next callback. A dataset's failure here takes the place of the batch before it.
pub type pinlane_state_fn = Option<
    unsafe extern "C" fn(
        instance: *mut c_void,
        data: *mut *const c_void,
        len: *mut usize,
    ) -> pinlane_status,
>;

/// Takes `instance` back to bytes that its state callback gave. They may come from a file, so check
/// `len`. They are not aligned, and last for this call only.
pub type pinlane_restore_fn = Option<
    unsafe extern "C" fn(instance: *mut c_void, data: *const c_void, len: usize) -> pinlane_status,
>;

/// Both callbacks or neither.
#[derive(Clone, Copy)]
pub(super) struct Saved(pinlane_state_fn, pinlane_restore_fn);

impl Saved {
    pub fn new(state: pinlane_state_fn, restore: pinlane_restore_fn) -> Result<Self> {
        match state.is_some() == restore.is_some() {
            true => Ok(Self(state, restore)),
            false => Err(fault!(
                InvalidInput,
                "set both `state` and `restore`, or neither"
            )),
        }
    }

    /// # Safety
    /// `instance` is the one that the callbacks expect.
    pub unsafe fn state(self, instance: *mut c_void) -> DatasetResult<Option<Vec<u8>>> {
        let Some(state) = self.0 else {
            return Ok(None);
        };
        let (mut data, mut len) = (ptr::null(), 0);
        // SAFETY: the header asks that the callback point at `len` bytes.
        unsafe {
            call_back("state", || state(instance, &mut data, &mut len))?;
            Ok(Some(slice("data", data.cast(), len)?.to_vec()))
        }
    }

    /// # Safety
    /// As for [`state`](Self::state).
    pub unsafe fn restore(self, instance: *mut c_void, state: &[u8]) -> DatasetResult {
        let restore = self
            .1
            .ok_or("there is a saved state, but no `restore` callback")?;
        // SAFETY: the caller's promise, and the bytes outlive the call.
        Ok(call_back("restore", || unsafe {
            restore(instance, address(state), state.len())
        })?)
    }
}
