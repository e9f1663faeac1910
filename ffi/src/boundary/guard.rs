//! Turns errors and panics into a status and this thread's message.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinlane::{Error, Result};

use super::pointer::c_string;
use crate::status::{PINLANE_OK, PINLANE_PANIC, pinlane_status};

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
    /// The status that `MESSAGE` explains.
    pub(super) static EXPLAINED: Cell<pinlane_status> = const { Cell::new(PINLANE_OK) };
}

/// Runs the body of a fallible function. Success touches nothing, so it is safe in a signal handler.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> pinlane_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => PINLANE_OK,
        Ok(Err(error)) => failed(error),
        Err(panic) => panicked(panic),
    }
}

/// Drops what a free function was given.
#[inline]
pub(crate) fn release<T>(handle: T) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

#[cold]
fn failed(error: Error) -> pinlane_status {
    remember(error.kind() as pinlane_status, &error.to_string())
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> pinlane_status {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
    let message = format!("a bug in pinlane: {}", text.unwrap_or("(no message)"));
    remember(PINLANE_PANIC, &message)
}

/// Sets this thread's message, unless the thread is ending, and returns `status`.
pub(crate) fn remember(status: pinlane_status, message: &str) -> pinlane_status {
    if MESSAGE.try_with(|it| it.replace(c_string(message))).is_ok() {
        EXPLAINED.set(status);
    }
    status
}

pub(crate) fn last_error() -> *const c_char {
    let message = MESSAGE.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"".as_ptr())
}

/// This thread's message, if it was set together with `status`.
pub(super) fn explanation(status: pinlane_status) -> Option<String> {
    let message = MESSAGE.try_with(|message| message.borrow().to_string_lossy().into_owned());
    message.ok().filter(|_| EXPLAINED.get() == status)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boundary::fault;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(guard(|| panic!("index {}", 7)), PINLANE_PANIC);
        assert_eq!(
            explanation(PINLANE_PANIC).unwrap(),
            "a bug in pinlane: index 7"
        );
    }

    #[test]
    fn a_panic_does_not_leave_a_free_function() {
        struct Faulty;
        impl Drop for Faulty {
            fn drop(&mut self) {
                panic!("in a destructor");
            }
        }
        release(Box::new(Faulty));
        assert!(explanation(PINLANE_PANIC).unwrap().ends_with("destructor"));
    }

    #[test]
    fn a_nul_does_not_cut_a_message_short() {
        let status = guard(|| Err(fault!(NotFound, "a\0b")));
        assert_eq!(explanation(status).unwrap(), "a\u{fffd}b");
    }
}
