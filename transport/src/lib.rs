//! Shared-memory tensor transport.

mod error;
mod os;

pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use os::process;
