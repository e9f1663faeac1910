//! The value tree to and from Python's objects.

use pinlane::{Leaf, Map, Ragged, RaggedKind, Value, limits::MAX_DEPTH};
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyValueError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType},
};

use crate::error::Result;

fn ragged_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    TYPE.import(py, "pinlane._values", "Ragged")
}

fn tagged_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    TYPE.import(py, "pinlane._values", "Tagged")
}

/// What becomes of the parts of a tree that are not plain Python.
pub trait Builder<'py> {
    fn tensor(&mut self, tensor: pinlane::Tensor) -> Result<Bound<'py, PyAny>>;

    /// Gets a `Tagged`.
    fn tagged(&mut self, tagged: Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        Ok(tagged)
    }
}

pub fn to_object<'py>(
    py: Python<'py>,
    value: Value<pinlane::Tensor>,
    builder: &mut impl Builder<'py>,
) -> Result<Bound<'py, PyAny>> {
    let mut all = |items: Vec<_>| -> Result<Vec<_>> {
        let objects = items.into_iter().map(|item| to_object(py, item, builder));
        objects.collect()
    };
    Ok(match value {
        Value::None => py.None().into_bound(py),
        Value::Bool(value) => value.into_bound_py_any(py)?,
        Value::Int(value) => value.into_bound_py_any(py)?,
        Value::Float(value) => value.into_bound_py_any(py)?,
        Value::Str(text) => text.into_bound_py_any(py)?,
        Value::Bytes(bytes) => PyBytes::new(py, &bytes).into_any(),
        Value::List(items) => PyList::new(py, all(items)?)?.into_any(),
        Value::Tuple(items) => PyTuple::new(py, all(items)?)?.into_any(),
        Value::Map(map) => {
            let dict = PyDict::new(py);
            for (key, item) in map {
                dict.set_item(&*key, to_object(py, item, builder)?)?;
            }
            dict.into_any()
        }
        Value::Tagged(tag, inner) => {
            let tagged = tagged_type(py)?.call1((tag, to_object(py, *inner, builder)?))?;
            builder.tagged(tagged)?
        }
        Value::Tensor(tensor) => builder.tensor(tensor)?,
        Value::Ragged(ragged) => {
            let kind = match ragged.kind() {
                RaggedKind::Nested => "nested",
                _ => "embedding",
            };
            let (rows, cols) = (ragged.rows(), ragged.cols());
            let (values, offsets) = ragged.into_parts();
            let (values, offsets) = (builder.tensor(values)?, builder.tensor(offsets)?);
            ragged_type(py)?.call1((kind, rows, cols, values, offsets))?
        }
        other => {
            let message = format!("Python has no form for a {} value", other.kind_name());
            return Err(PyValueError::new_err(message).into());
        }
    })
}

/// What to send for an object that is not plain Python.
pub enum Special<'py, T> {
    Tensor(T),
    /// Another object, in its place.
    Replaced(Bound<'py, PyAny>),
}

/// Walks exact built-in types, `Ragged` and `Tagged`, and asks `special` about anything else.
pub fn from_object<'py, T: Leaf>(
    object: &Bound<'py, PyAny>,
    depth: usize,
    special: &mut impl FnMut(&Bound<'py, PyAny>) -> Result<Special<'py, T>>,
) -> Result<Value<T>> {
    if depth > MAX_DEPTH {
        let message = format!("the value is more than {MAX_DEPTH} levels deep, or holds itself");
        return Err(PyValueError::new_err(message).into());
    }
    if let Some(scalar) = scalar(object) {
        return Ok(scalar);
    }
    let py = object.py();
    let mut inner = |item: Bound<'py, PyAny>| from_object(&item, depth + 1, special);
    if let Ok(list) = object.cast_exact::<PyList>() {
        return Ok(Value::List(list.iter().map(inner).collect::<Result<_>>()?));
    }
    if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        return Ok(Value::Tuple(
            tuple.iter().map(inner).collect::<Result<_>>()?,
        ));
    }
    if let Some(entries) = entries(object) {
        let mut map = Map::with_capacity(entries.len());
        for (key, item) in entries {
            map.insert(key.to_str()?, inner(item)?)?;
        }
        return Ok(map.into());
    }
    if object.is_exact_instance(tagged_type(py)?) {
        let value = inner(object.getattr("value")?)?;
        return Ok(Value::Tagged(
            object.getattr("tag")?.extract()?,
            value.into(),
        ));
    }
    if object.is_exact_instance(ragged_type(py)?) {
        let mut part = |name| match inner(object.getattr(name)?)? {
            Value::Tensor(tensor) => Result::Ok(tensor),
            _ => Err(PyValueError::new_err(format!("Ragged.{name} must be an array")).into()),
        };
        return ragged(object, part("values")?, part("offsets")?);
    }
    match special(object)? {
        Special::Tensor(tensor) => Ok(Value::Tensor(tensor)),
        Special::Replaced(other) => from_object(&other, depth + 1, special),
    }
}

/// The value of a built-in scalar that the tree holds exactly.
pub fn scalar<T>(object: &Bound<'_, PyAny>) -> Option<Value<T>> {
    if let Ok(text) = object.cast_exact::<PyString>() {
        text.to_str().ok().map(Value::from)
    } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
        Some(Value::Bytes(bytes.as_bytes().to_vec()))
    } else if object.is_exact_instance_of::<PyInt>() {
        object.extract().ok().map(Value::Int)
    } else if let Ok(number) = object.cast_exact::<PyFloat>() {
        Some(Value::Float(number.value()))
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Some(Value::Bool(flag.is_true()))
    } else {
        object.is_none().then_some(Value::None)
    }
}

/// The entries of an exact `dict` whose keys the tree can hold.
pub fn entries<'py>(
    object: &Bound<'py, PyAny>,
) -> Option<Vec<(Bound<'py, PyString>, Bound<'py, PyAny>)>> {
    let entry = |(key, item): (Bound<'py, PyAny>, _)| {
        let key = key.cast_into_exact::<PyString>().ok()?;
        key.to_str().is_ok().then_some((key, item))
    };
    object
        .cast_exact::<PyDict>()
        .ok()?
        .iter()
        .map(entry)
        .collect()
}

fn ragged<T: Leaf>(object: &Bound<'_, PyAny>, values: T, offsets: T) -> Result<Value<T>> {
    let kind: String = object.getattr("kind")?.extract()?;
    let rows = object.getattr("rows")?.extract()?;
    let cols = object.getattr("cols")?.extract()?;
    let refuse = |message| Err(PyValueError::new_err(message).into());
    let ragged = match kind.as_str() {
        "nested" => Ragged::nested(rows, cols, values, offsets)?,
        "embedding" => Ragged::embedding(values, offsets)?,
        _ => {
            return refuse(format!(
                "Ragged.kind must be 'nested' or 'embedding', not {kind:?}"
            ));
        }
    };
    let found = (ragged.rows(), ragged.cols());
    if found != (rows, cols) {
        return refuse(format!(
            "a Ragged of {:?} has the arrays of {found:?}",
            (rows, cols)
        ));
    }
    Ok(ragged.into())
}
