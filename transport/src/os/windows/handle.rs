//! Handles to kernel objects. No child process inherits one.

use super::{Outcome, check, last_error};
use std::os::windows::io::{AsHandle, AsRawHandle, BorrowedHandle, FromRawHandle, OwnedHandle};
use std::ptr::null_mut;
use std::sync::Arc;
use windows_sys::Win32::Foundation::{
    DUPLICATE_CLOSE_SOURCE, DUPLICATE_SAME_ACCESS, DuplicateHandle, HANDLE, INVALID_HANDLE_VALUE,
    WAIT_OBJECT_0,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, WaitForSingleObject};

/// An open handle, which is closed with its last clone.
#[derive(Clone, Debug)]
pub(crate) struct Handle(Arc<OwnedHandle>);

impl Handle {
    /// Takes what a call has just returned, or that call's error.
    ///
    /// # Safety
    /// `raw` must be null, invalid, or an open handle that nothing else owns.
    pub(super) unsafe fn own(raw: HANDLE) -> Outcome<Self> {
        if raw.is_null() || raw == INVALID_HANDLE_VALUE {
            return Err(last_error());
        }
        // SAFETY: the caller vouches for it.
        Ok(Self(Arc::new(unsafe { OwnedHandle::from_raw_handle(raw) })))
    }

    pub(super) fn raw(&self) -> HANDLE {
        self.0.as_raw_handle()
    }

    /// Whether the event is set, or the process has ended.
    pub(super) fn is_signalled(&self) -> bool {
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(self.raw(), 0) == WAIT_OBJECT_0 }
    }

    /// Opens the same object in `process`, and returns its number there.
    pub(super) fn copy_into(&self, process: &Self) -> Outcome<u64> {
        let (mut copy, access) = (null_mut(), DUPLICATE_SAME_ACCESS);
        // SAFETY: the handles are open, and `copy` outlives the call.
        check(unsafe {
            let here = GetCurrentProcess();
            DuplicateHandle(here, self.raw(), process.raw(), &mut copy, 0, 0, access)
        })?;
        Ok(copy as u64)
    }

    /// Undoes [`Self::copy_into`].
    ///
    /// # Safety
    /// `process` must not have learnt of `number`.
    pub(super) unsafe fn close_in(process: &Self, number: u64) {
        let (none, close) = (null_mut(), DUPLICATE_CLOSE_SOURCE);
        // SAFETY: nothing uses the handle that this closes.
        unsafe { DuplicateHandle(process.raw(), number as _, none, null_mut(), 0, 0, close) };
    }

    pub(super) fn expose(&self) -> Exposed<'_> {
        Exposed(self.0.as_handle())
    }
}

/// What an event loop can wait on: a manual-reset event.
pub(crate) struct Exposed<'a>(pub(crate) BorrowedHandle<'a>);

impl Exposed<'_> {
    pub(crate) fn raw(&self) -> i64 {
        self.0.as_raw_handle() as i64
    }
}

/// Gives a type that has a `pollable()` method the platform's traits for event loops.
macro_rules! impl_pollable {
    ($type:ty) => {
        impl std::os::windows::io::AsHandle for $type {
            fn as_handle(&self) -> std::os::windows::io::BorrowedHandle<'_> {
                self.pollable().0
            }
        }

        impl std::os::windows::io::AsRawHandle for $type {
            fn as_raw_handle(&self) -> std::os::windows::io::RawHandle {
                self.pollable().0.as_raw_handle()
            }
        }
    };
}
pub(crate) use impl_pollable;
