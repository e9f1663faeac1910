//! A value tree as a Python object.

use std::borrow::Borrow;

use pinlane::{RaggedKind, Value};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyImportError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyDict, PyList, PyTuple},
};
use smallvec::SmallVec;

use super::{
    ArrayType, DICT, PICKLE, is_reserved, ragged_type, tagged_type,
    texts::{self, TEXT_LIST, TEXT_TABLE, TEXT_TUPLE, WITH_TEXTS},
};
use crate::{
    error::{Failure, Result},
    interop::{Torch, buffer},
    tensor::{Tensor, to_torch},
};

type Object<'py> = Bound<'py, PyAny>;
type Received = Value<pinlane::Tensor>;

/// Builds the object, with arrays that are views of the tree's tensors. `unpacker` is a
/// `_packing.Unpacker`.
pub fn to_object<'py>(value: Received, unpacker: &Object<'py>) -> Result<Object<'py>> {
    let py = unpacker.py();
    let builder = Builder {
        py,
        arrays: ArrayType::wanted_by(unpacker)?,
        unpacker: Some(unpacker),
        texts: &[],
    };
    builder.object(&value)
}

/// Builds a loader's batch, and says whether it is still packed, for `_packing.unpack` to finish.
pub fn to_batch<'py>(py: Python<'py>, value: impl Borrow<Received>) -> Result<(Object<'py>, bool)> {
    let builder = Builder {
        py,
        arrays: None,
        unpacker: None,
        texts: &[],
    };
    Ok(match value.borrow() {
        Value::Tagged(tag, packed) if tag == PICKLE => (builder.packed(packed)?, true),
        value => (builder.object(value)?, false),
    })
}

#[derive(Clone, Copy)]
struct Builder<'a, 'py> {
    py: Python<'py>,
    /// The library for all arrays. `None` gives each the type that it was sent as.
    arrays: Option<ArrayType>,
    unpacker: Option<&'a Object<'py>>,
    /// The strings that a collated batch's columns refer to.
    texts: &'a [Object<'py>],
}

impl<'py> Builder<'_, 'py> {
    fn object(self, value: &Received) -> Result<Object<'py>> {
        let py = self.py;
        let all = |items: &[_]| -> Result<SmallVec<[_; 8]>> {
            items.iter().map(|item| self.object(item)).collect()
        };
        Ok(match value {
            Value::None => py.None().into_bound(py),
            Value::Bool(value) => value.into_bound_py_any(py)?,
            Value::Int(value) => value.into_bound_py_any(py)?,
            Value::Float(value) => value.into_bound_py_any(py)?,
            Value::Str(text) => text.into_bound_py_any(py)?,
            Value::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
            Value::List(items) => PyList::new(py, all(items)?)?.into_any(),
            Value::Tuple(items) => PyTuple::new(py, all(items)?)?.into_any(),
            Value::Map(map) => {
                let dict = PyDict::new(py);
                for (key, item) in map.iter() {
                    dict.set_item(key, self.object(item)?)?;
                }
                dict.into_any()
            }
            Value::Tagged(tag, inner) => self.tagged(tag, inner)?,
            Value::Tensor(tensor) => self.array(tensor)?,
            Value::Ragged(ragged) => {
                let kind = match ragged.kind() {
                    RaggedKind::Nested => "nested",
                    _ => "embedding",
                };
                let (rows, cols) = (ragged.rows(), ragged.cols());
                let (values, offsets) = (ragged.values(), ragged.offsets());
                let (values, offsets) = (self.array(values)?, self.array(offsets)?);
                ragged_type(py)?.call1((kind, rows, cols, values, offsets))?
            }
            other => {
                let message = format!("Python has no form for a {} value", other.kind_name());
                return Err(PyValueError::new_err(message).into());
            }
        })
    }

    /// Builds the parts of a packed object, whose arrays are raw `pinlane.Tensor`s.
    fn packed(self, parts: &Received) -> Result<Object<'py>> {
        let arrays = Some(ArrayType::Pinlane);
        Self { arrays, ..self }.object(parts)
    }

    fn as_sent(self) -> Self {
        Self {
            arrays: None,
            ..self
        }
    }

    fn tagged(self, tag: &str, inner: &Received) -> Result<Object<'py>> {
        let inner = match tag {
            DICT => return self.dict(inner),
            WITH_TEXTS => return self.with_texts(inner),
            TEXT_LIST | TEXT_TUPLE | TEXT_TABLE => {
                return texts::build(self.py, self.texts, tag, inner);
            }
            PICKLE | "python.ndarray" => self.packed(inner)?,
            // The parts of a sparse or quantized tensor are torch's, whatever `arrays` says.
            _ if tag.starts_with("python.torch.") => self.as_sent().object(inner)?,
            _ => self.object(inner)?,
        };
        Ok(match self.unpacker.filter(|_| is_reserved(tag)) {
            Some(unpacker) => unpacker.call_method1(intern!(self.py, "rebuild"), (tag, inner))?,
            None => tagged_type(self.py)?.call1((tag, inner))?,
        })
    }

    fn dict(self, inner: &Received) -> Result<Object<'py>> {
        let Some([Value::List(keys), Value::List(values)]) = pair(inner) else {
            return Err(malformed(DICT));
        };
        if keys.len() != values.len() {
            return Err(malformed(DICT));
        }
        let dict = PyDict::new(self.py);
        for (key, value) in keys.iter().zip(values) {
            // A NumPy scalar that is a key must stay a scalar, to be found again.
            dict.set_item(self.as_sent().object(key)?, self.object(value)?)?;
        }
        Ok(dict.into_any())
    }

    fn with_texts(self, inner: &Received) -> Result<Object<'py>> {
        let Some([Value::Bytes(texts), batch]) = pair(inner) else {
            return Err(malformed(WITH_TEXTS));
        };
        let texts = &texts::unpack(self.py, texts)?;
        Builder { texts, ..self }.object(batch)
    }

    /// An array that the library is not installed for, or cannot hold, stays a `pinlane.Tensor`.
    fn array(self, tensor: &pinlane::Tensor) -> Result<Object<'py>> {
        let sent_as = ArrayType::of(tensor.layout());
        let wanted = (self.arrays).filter(|&library| library != sent_as.library());
        let wanted = wanted.unwrap_or(sent_as);
        let tensor = Bound::new(self.py, Tensor(tensor.clone()))?;
        let converted = match wanted.library() {
            ArrayType::Pinlane => None,
            ArrayType::Numpy => as_numpy(&tensor, wanted)?,
            _ => as_torch(&tensor, wanted)?,
        };
        Ok(converted.unwrap_or_else(|| tensor.into_any()))
    }
}

fn pair(value: &Received) -> Option<&[Received; 2]> {
    match value {
        Value::Tuple(items) => items[..].try_into().ok(),
        _ => None,
    }
}

pub(super) fn malformed(tag: &str) -> Failure {
    PyValueError::new_err(format!(
        "the value under the reserved tag {tag:?} is malformed"
    ))
    .into()
}

/// `None` in place of the failure to import a library.
fn if_installed<T>(py: Python<'_>, imported: PyResult<T>) -> PyResult<Option<T>> {
    match imported {
        Err(error) if error.is_instance_of::<PyImportError>(py) => Ok(None),
        imported => imported.map(Some),
    }
}

fn as_numpy<'py>(tensor: &Bound<'py, Tensor>, wanted: ArrayType) -> Result<Option<Object<'py>>> {
    static ASARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, inner) = (tensor.py(), &tensor.get().0);
    let asarray = if_installed(py, ASARRAY.import(py, "numpy", "asarray"))?;
    let Some(asarray) = asarray.filter(|_| buffer::has_format(inner.dtype())) else {
        return Ok(None);
    };
    Ok(match (wanted, inner.device().is_cpu()) {
        (ArrayType::Numpy, true) => Some(asarray.call1((tensor,))?),
        (ArrayType::Numpy, false) => None,
        (_, true) => Some(asarray.call1((tensor,))?.get_item(())?),
        (_, false) => {
            let number = tensor.get().item(py)?;
            Some((asarray.call1((number, inner.dtype().name()))?).get_item(())?)
        }
    })
}

fn as_torch<'py>(tensor: &Bound<'py, Tensor>, wanted: ArrayType) -> Result<Option<Object<'py>>> {
    let (py, inner) = (tensor.py(), &tensor.get().0);
    let Some(torch) = if_installed(py, Torch::get(py))? else {
        return Ok(None);
    };
    if !torch.can_hold(py, inner.dtype(), &inner.device())? {
        return Ok(None);
    }
    let plain = to_torch(tensor)?;
    Ok(Some(match wanted {
        ArrayType::TorchWithGrad => plain.call_method0(intern!(py, "requires_grad_"))?,
        ArrayType::Parameter | ArrayType::FrozenParameter => {
            let parameter = py.import("torch.nn")?.getattr("Parameter")?;
            parameter.call1((plain, wanted == ArrayType::Parameter))?
        }
        _ => plain,
    }))
}
