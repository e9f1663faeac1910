//! Statuses, messages, timeouts and the version.

#![allow(dead_code, reason = "some constants are only for the header")]

use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use pinlane::Wait;

use crate::boundary::{last_error, release, remember};

/// Raised by each release that adds to this header. Nothing is ever changed or taken away.
pub const PINLANE_ABI_VERSION: u32 = 2;

/// False if zero, and otherwise true.
pub type pinlane_bool = i32;

/// PINLANE_OK, or the kind of failure. A later release may add kinds.
pub type pinlane_status = i32;
/// Success.
pub const PINLANE_OK: pinlane_status = 0;
/// An argument or option is wrong.
pub const PINLANE_INVALID_INPUT: pinlane_status = 1;
/// A file or a saved state is malformed.
pub const PINLANE_INVALID_DATA: pinlane_status = 2;
/// The time ran out. Nothing is lost, and the call can be repeated.
pub const PINLANE_TIMEOUT: pinlane_status = 3;
/// The wait was interrupted. Nothing is lost, and the call can be repeated.
pub const PINLANE_INTERRUPTED: pinlane_status = 4;
/// The other side closed in good order, or the stream is over.
pub const PINLANE_CLOSED: pinlane_status = 5;
/// The other side went away without closing.
pub const PINLANE_PEER_DIED: pinlane_status = 6;
/// The other side sent something that the protocol does not allow.
pub const PINLANE_PROTOCOL: pinlane_status = 7;
/// The machine, the cgroup or a memory limit cannot supply the bytes.
pub const PINLANE_OUT_OF_MEMORY: pinlane_status = 8;
/// No such name, field, lane or file.
pub const PINLANE_NOT_FOUND: pinlane_status = 9;
/// The name is in use.
pub const PINLANE_ALREADY_EXISTS: pinlane_status = 10;
/// The name or peer belongs to another user.
pub const PINLANE_PERMISSION_DENIED: pinlane_status = 11;
/// The process has run out of descriptors or threads.
pub const PINLANE_RESOURCE_LIMIT: pinlane_status = 12;
/// This platform, device or release cannot do what was asked.
pub const PINLANE_UNSUPPORTED: pinlane_status = 13;
/// A device's driver reported a failure.
pub const PINLANE_DEVICE: pinlane_status = 14;
/// The handle was made by another process and inherited through a fork.
pub const PINLANE_FORKED: pinlane_status = 15;
/// A worker's own code failed.
pub const PINLANE_WORKER: pinlane_status = 16;
/// Any other failure of the operating system.
pub const PINLANE_IO: pinlane_status = 17;
/// A bug in pinlane. Free the handle that the call was given.
pub const PINLANE_PANIC: pinlane_status = -1;

/// The timeout of a call that must not wait. A negative timeout means the same.
pub const PINLANE_NEVER: i64 = 0;
/// The timeout of a call that waits until it succeeds, is interrupted, or loses its peer.
pub const PINLANE_FOREVER: i64 = 9223372036854775807;
/// Timeouts count nanoseconds.
#[allow(clippy::unnecessary_cast, reason = "it makes C multiply in 64 bits")]
pub const PINLANE_SECOND: i64 = 1000000000 as i64;
/// Timeouts count nanoseconds.
#[allow(clippy::unnecessary_cast, reason = "it makes C multiply in 64 bits")]
pub const PINLANE_MILLISECOND: i64 = 1000000 as i64;

#[inline]
pub(crate) fn wait(timeout_ns: i64) -> Wait {
    match timeout_ns {
        PINLANE_FOREVER => Wait::Forever,
        ..=PINLANE_NEVER => Wait::Never,
        _ => Duration::from_nanos(timeout_ns as u64).into(),
    }
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The library's release, such as "1.2.3".
///
/// Ownership: the text is static. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The PINLANE_ABI_VERSION of the library. It serves any header up to that number.
///
/// Ownership: none. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_abi_version() -> u32 {
    PINLANE_ABI_VERSION
}

/// Why this thread's last failed call failed. It is empty before the first, and never NULL.
///
/// Ownership: borrowed, until the thread's next failure. Threads: any; each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_last_error() -> *const c_char {
    last_error()
}

/// Sets this thread's message and returns `status`, for a callback to return in turn. A callback
/// that passes on the status of a failed pinlane call need not do this.
///
/// Ownership: `message` is copied; it may be NULL, and need not be UTF-8. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_set_error(
    status: pinlane_status,
    message: *const c_char,
) -> pinlane_status {
    let message = match message.is_null() {
        true => c"(no message)",
        // SAFETY: the header asks for a C string.
        false => unsafe { CStr::from_ptr(message) },
    };
    // It may be the very message that is about to be replaced.
    let copy = message.to_string_lossy().into_owned();
    remember(status, &copy)
}

/// Frees owned text.
///
/// Ownership: takes `text`, which may be NULL, and whose length must be unchanged. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_string_free(text: *mut c_char) {
    // SAFETY: the header asks for text from `give_text`.
    release((!text.is_null()).then(|| unsafe { CString::from_raw(text) }));
}

#[cfg(test)]
mod tests {
    use super::*;
    use pinlane::ErrorKind;

    #[test]
    fn the_header_names_every_error_kind_by_its_number() {
        let header = include_str!("../include/pinlane.h").replace('_', "");
        for kind in (0..=u8::MAX).filter_map(ErrorKind::from_code) {
            let name = format!("{kind:?}").to_uppercase();
            let line = format!("#define PINLANE{name} {}\n", kind as u8);
            assert!(header.contains(&line), "{line}");
        }
    }

    #[test]
    fn a_deadline_that_has_passed_does_not_wait_forever() {
        assert_eq!(wait(-1), Wait::Never);
        assert_eq!(wait(i64::MIN), Wait::Never);
        assert_eq!(wait(i64::MAX), Wait::Forever);
    }
}
