//! A Python object as a value tree.

use pinlane::{Map, Ragged, Value, limits::Tally};
use pyo3::{
    exceptions::PyValueError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType},
};
use smallvec::SmallVec;

use super::{ArrayType, DICT, Source, is_reserved, ragged_type, tagged_type};
use crate::error::{Failure, Result};

type Object<'py> = Bound<'py, PyAny>;

/// A tree of up to this many values and bytes is built without being measured first.
const SMALL_VALUES: usize = 4096;
const SMALL_BYTES: usize = 1 << 20;
/// For an exact packer, pickle takes over from this many values on, since it is then the faster.
const EXACT_VALUES: usize = 128;
/// For an exact packer, pickle also takes over if text of this length is repeated.
const LONG_TEXT: usize = 256;

/// Describes `object` as a tree, and copies none of its arrays. `packer` is a `_packing.Packer`.
pub fn to_value(object: &Object<'_>, packer: &Object<'_>) -> Result<Value<Source>> {
    let py = object.py();
    let is_exact = packer.getattr(intern!(py, "exact"))?.is_truthy()?;
    let mut walk = Walk {
        root: object,
        packer,
        mode: if is_exact {
            Mode::Exact
        } else {
            Mode::Portable
        },
        tally: Tally::new(),
        is_measured: false,
        seen: SmallVec::new(),
    };
    let outcome = match walk.value(object) {
        Err(Stop::Inexact) => {
            walk.tally = Tally::new();
            walk.pickled(object)
        }
        outcome => outcome,
    };
    outcome.map_err(|stop| match stop {
        Stop::Failed(failure) => failure,
        Stop::Inexact => unreachable!("only an exact walk stops so, and `pickled` is not one"),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// As much as possible stays readable from Rust and C. Each other object is pickled alone.
    Portable,
    /// The tree must bring the object back with all its types and sharing, or it is pickled whole.
    Exact,
    /// Inside what `Packer.pack` returned, where any unknown object is a ready array.
    Packed,
}

/// Why a walk ended early.
enum Stop {
    Inexact,
    Failed(Failure),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

type Walked<T = Value<Source>> = std::result::Result<T, Stop>;

struct Walk<'a, 'py> {
    root: &'a Object<'py>,
    packer: &'a Object<'py>,
    mode: Mode,
    tally: Tally,
    is_measured: bool,
    /// In an exact walk, the addresses of the mutable objects, storages and long texts so far.
    seen: SmallVec<[usize; 16]>,
}

impl<'py> Walk<'_, 'py> {
    fn value(&mut self, object: &Object<'py>) -> Walked {
        if let Some(text) = text_bytes(object) {
            if text.len() >= LONG_TEXT {
                self.require_unshared(object.as_ptr().addr())?;
            }
            self.tally.add_bytes(text.len())?;
            self.check_size()?;
        }
        if let Some(scalar) = scalar(object) {
            Ok(scalar)
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            self.require_unshared(object.as_ptr().addr())?;
            self.items(list.iter()).map(Value::List)
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.items(tuple.iter()).map(Value::Tuple)
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.require_unshared(object.as_ptr().addr())?;
            self.dict(dict)
        } else {
            self.other(object)
        }
    }

    /// A tree holds each value once, so it cannot bring back one object in two places.
    fn require_unshared(&mut self, address: usize) -> Walked<()> {
        if self.mode == Mode::Exact {
            if self.seen.contains(&address) {
                return Err(Stop::Inexact);
            }
            self.seen.push(address);
        }
        Ok(())
    }

    /// Measures the whole object once its tree is no longer small, before more of it is built.
    fn check_size(&mut self) -> Walked<()> {
        let is_small = self.tally.values() <= SMALL_VALUES && self.tally.bytes() <= SMALL_BYTES;
        if self.mode == Mode::Portable && !is_small && !self.is_measured {
            self.is_measured = true;
            measure(self.root, &mut Tally::new())?;
        }
        Ok(())
    }

    /// Runs `build` inside a container of `children` values.
    fn inside<R>(
        &mut self,
        children: usize,
        build: impl FnOnce(&mut Self) -> Walked<R>,
    ) -> Walked<R> {
        if self.mode == Mode::Exact && self.tally.values() + children > EXACT_VALUES {
            return Err(Stop::Inexact);
        }
        self.tally.enter(children)?;
        self.check_size()?;
        let built = build(self)?;
        self.tally.leave();
        Ok(built)
    }

    fn items(
        &mut self,
        items: impl ExactSizeIterator<Item = Object<'py>>,
    ) -> Walked<Vec<Value<Source>>> {
        self.inside(items.len(), |walk| {
            let mut values = Vec::with_capacity(items.len());
            for item in items {
                values.push(walk.value(&item)?);
            }
            Ok(values)
        })
    }

    fn dict(&mut self, dict: &Bound<'py, PyDict>) -> Walked {
        let Some(entries) = entries(dict) else {
            let pair = PyTuple::new(dict.py(), [dict.keys(), dict.values()])?;
            return self.tagged(DICT.into(), &pair);
        };
        self.inside(entries.len(), |walk| {
            let mut map = Map::with_capacity(entries.len());
            for (key, item) in entries {
                let key = key.to_str()?;
                walk.tally.add_bytes(key.len())?;
                map.insert(key, walk.value(&item)?)?;
            }
            Ok(map.into())
        })
    }

    fn tagged(&mut self, tag: String, inner: &Object<'py>) -> Walked {
        self.tally.add_bytes(tag.len())?;
        let inner = self.inside(1, |walk| walk.value(inner))?;
        Ok(Value::Tagged(tag, inner.into()))
    }

    /// Anything but a built-in scalar or container.
    fn other(&mut self, object: &Object<'py>) -> Walked {
        let py = object.py();
        if self.mode == Mode::Packed {
            return Ok(Value::Tensor(Source::new(object, ArrayType::Pinlane)?));
        }
        if self.mode == Mode::Portable && object.is_exact_instance(tagged_type(py)?) {
            let (tag, inner) = parts_of_tagged(object)?;
            if is_reserved(&tag) {
                let message = format!("the tag {tag:?} is reserved for Python's own types");
                return Err(PyValueError::new_err(message).into());
            }
            return self.tagged(tag, &inner);
        }
        if self.mode == Mode::Portable && object.is_exact_instance(ragged_type(py)?) {
            return self.ragged(object);
        }
        let adapted = (self.packer).call_method1(intern!(py, "adapt"), (object,))?;
        if let Ok(array) = adapted.cast_exact::<PyTuple>() {
            let (array, sent_as, address): (Object<'_>, Bound<'_, PyString>, usize) =
                array.extract()?;
            if address != 0 {
                self.require_unshared(address)?;
            }
            let sent_as = ArrayType::named(sent_as.to_str()?)?;
            Ok(Value::Tensor(Source::new(&array, sent_as)?))
        } else if !adapted.is_none() {
            let (tag, inner) = parts_of_tagged(&adapted)?;
            self.tagged(tag, &inner)
        } else if self.mode == Mode::Exact {
            Err(Stop::Inexact)
        } else {
            self.pickled(object)
        }
    }

    fn pickled(&mut self, object: &Object<'py>) -> Walked {
        let packed = (self.packer).call_method1(intern!(object.py(), "pack"), (object,))?;
        let (tag, inner) = parts_of_tagged(&packed)?;
        let outer = std::mem::replace(&mut self.mode, Mode::Packed);
        let value = self.tagged(tag, &inner);
        self.mode = outer;
        value
    }

    fn ragged(&mut self, object: &Object<'py>) -> Walked {
        let refuse = |message: String| Stop::from(PyValueError::new_err(message));
        let mut part = |name| {
            let array = object.getattr(name)?;
            // A Ragged inside a Ragged would recurse without being counted.
            let is_ragged = array.is_exact_instance(&object.get_type());
            match (!is_ragged).then(|| self.value(&array)).transpose()? {
                Some(Value::Tensor(source)) => Ok(source),
                _ => Err(refuse(format!("Ragged.{name} must be an array"))),
            }
        };
        let (values, offsets) = (part("values")?, part("offsets")?);
        let kind: String = object.getattr("kind")?.extract()?;
        let rows = object.getattr("rows")?.extract()?;
        let cols = object.getattr("cols")?.extract()?;
        let ragged = match kind.as_str() {
            "nested" => Ragged::nested(rows, cols, values, offsets)?,
            "embedding" => Ragged::embedding(values, offsets)?,
            _ => {
                let message = format!("Ragged.kind must be 'nested' or 'embedding', not {kind:?}");
                return Err(refuse(message));
            }
        };
        let (stated, found) = ((rows, cols), (ragged.rows(), ragged.cols()));
        if found != stated {
            let message = format!("a Ragged of {stated:?} has the arrays of {found:?}");
            return Err(refuse(message));
        }
        Ok(ragged.into())
    }
}

fn parts_of_tagged<'py>(tagged: &Object<'py>) -> PyResult<(String, Object<'py>)> {
    let py = tagged.py();
    let tag = tagged.getattr(intern!(py, "tag"))?.extract()?;
    Ok((tag, tagged.getattr(intern!(py, "value"))?))
}

/// Counts what a portable tree of `object` takes at least, and builds nothing. A list that repeats
/// its rows is small in Python, but not as a tree.
fn measure<'py>(object: &Object<'py>, tally: &mut Tally) -> Result<()> {
    static ORDERED_DICT: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    let mut all = |items: &mut dyn ExactSizeIterator<Item = Object<'py>>| -> Result<()> {
        tally.enter(items.len())?;
        for item in items {
            measure(&item, tally)?;
        }
        tally.leave();
        Ok(())
    };
    if object.is_exact_instance_of::<PyInt>() || object.is_exact_instance_of::<PyFloat>() {
        Ok(())
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        all(&mut list.iter())
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        all(&mut tuple.iter())
    } else if let Some(text) = text_bytes(object) {
        Ok(tally.add_bytes(text.len())?)
    } else if object.is_exact_instance_of::<PyDict>()
        || object.is_exact_instance(ORDERED_DICT.import(py, "collections", "OrderedDict")?)
    {
        let dict = object.cast::<PyDict>()?;
        all(&mut dict.values().iter())?;
        dict.keys().iter().try_for_each(|key| measure(&key, tally))
    } else if object.is_exact_instance(tagged_type(py)?) {
        all(&mut [parts_of_tagged(object)?.1].into_iter())
    } else {
        Ok(())
    }
}

/// The bytes of an exact `bytes`, or of an exact `str` that UTF-8 can hold.
pub(super) fn text_bytes<'a>(object: &'a Object<'_>) -> Option<&'a [u8]> {
    match object.cast_exact::<PyString>() {
        Ok(text) => text.to_str().ok().map(str::as_bytes),
        Err(_) => Some(object.cast_exact::<PyBytes>().ok()?.as_bytes()),
    }
}

/// The value of a built-in scalar that the tree holds exactly.
fn scalar<T>(object: &Bound<'_, PyAny>) -> Option<Value<T>> {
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
