//! Python's objects to and from the value tree. Neither direction knows where the tree goes.
//!
//! Built-in containers and scalars are handled here. Every other object is left to the `Packer` or
//! the `Unpacker` of `pinlane._packing`, which the caller passes in.

mod array_type;
mod from_python;
mod source;
mod texts;
mod to_python;

pub use array_type::ArrayType;
pub use from_python::{entries, to_value};
pub use source::Source;
pub use texts::{Sequence, Texts};
pub use to_python::{to_batch, to_object};

use pinlane::{Error, ErrorKind, Value};
use pyo3::{prelude::*, sync::PyOnceLock, types::PyType};

use crate::error::Result;

/// The tag of a pickled object.
pub const PICKLE: &str = "pickle";
/// The tag of a dict whose keys are not all text: a list of keys and a list of values.
pub const DICT: &str = "python.dict";

/// Whether a tag is one that `pinlane._packing` writes and reads.
fn is_reserved(tag: &str) -> bool {
    tag == PICKLE || tag.starts_with("python.")
}

fn ragged_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    TYPE.import(py, "pinlane._values", "Ragged")
}

fn tagged_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    TYPE.import(py, "pinlane._values", "Tagged")
}

/// [`Value::try_map`], for a function that may raise a Python exception.
pub fn try_map<T, U>(value: Value<T>, mut replace: impl FnMut(T) -> Result<U>) -> Result<Value<U>> {
    let mut failure = None;
    let mapped = value.try_map(|tensor| {
        replace(tensor).map_err(|cause| {
            failure = Some(cause);
            Error::new(ErrorKind::Interrupted, "")
        })
    });
    failure.map_or_else(|| Ok(mapped?), Err)
}
