//! The library's errors as Python's exceptions.

use pinlane::ErrorKind;
use pyo3::{PyTypeInfo, create_exception, exceptions::*, prelude::*};

create_exception!(
    pinlane,
    Error,
    PyRuntimeError,
    "A failure that no built-in exception describes."
);
create_exception!(
    pinlane,
    ClosedError,
    PyEOFError,
    "The other side closed in good order, or the stream is over."
);
create_exception!(
    pinlane,
    PeerDiedError,
    PyConnectionError,
    "The other side went away without closing."
);

/// Lets `?` take errors from both sides.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    /// What is not found may be a name, a peer or a device, so the caller says what to raise.
    pub fn not_found_as<E: PyTypeInfo>(error: pinlane::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self(PyErr::new::<E, _>(error.to_string())),
            _ => error.into(),
        }
    }
}

impl From<pinlane::Error> for Failure {
    #[cold]
    fn from(error: pinlane::Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::InvalidData => PyValueError::new_err(message),
            ErrorKind::Timeout => PyTimeoutError::new_err(message),
            ErrorKind::Closed => ClosedError::new_err(message),
            ErrorKind::PeerDied => PeerDiedError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            ErrorKind::AlreadyExists => PyFileExistsError::new_err(message),
            ErrorKind::PermissionDenied => PyPermissionError::new_err(message),
            ErrorKind::ResourceLimit | ErrorKind::Io => PyOSError::new_err(message),
            _ => Error::new_err(message),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<pyo3::CastError<'_, '_>> for Failure {
    fn from(error: pyo3::CastError<'_, '_>) -> Self {
        Self(error.into())
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}
