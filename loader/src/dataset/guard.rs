//! Catching the errors and panics of user code.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinlane::{Error, ErrorKind, Result};

use super::DatasetResult;
use crate::error::fault;

/// Runs user code. Its failure becomes an error that can be sent to the consumer.
pub(crate) fn guard<T>(call: impl FnOnce() -> DatasetResult<T>) -> Result<T> {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(panic) => {
            let owned = panic.downcast_ref::<String>().map(String::as_str);
            let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
            return Err(fault!(
                Worker,
                "panicked: {}",
                text.unwrap_or("(no message)")
            ));
        }
    };
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let _ = write!(message, ": {cause}");
    }
    // Any other kind would read as a statement about the loader's own channel.
    let kind = match error.downcast_ref::<Error>().map(Error::kind) {
        Some(kind @ (ErrorKind::OutOfMemory | ErrorKind::ResourceLimit | ErrorKind::Device)) => {
            kind
        }
        _ => ErrorKind::Worker,
    };
    Err(Error::new(kind, message))
}
