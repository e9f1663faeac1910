//! Shared-memory tensor transport.

mod error;

pub use error::{Error, ErrorKind, Result};
