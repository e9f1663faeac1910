//! torch's `default_collate` for exact types, from the samples straight into the batch's memory.
//!
//! Whatever torch would promote, refuse or treat specially is declined with `None`, and is then
//! left to torch.

use std::ops::Range;

use pinlane::{DType, Element, Layout, Map, Value, copy_bytes, limits::MAX_DEPTH};
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PyString, PyTuple},
};
use smallvec::SmallVec;

use crate::{
    error::Result,
    interop::{Array, Torch, buffer},
    target::{Target, TorchMemory},
    tree::{self, Sequence, Texts},
};

type Object<'py> = Bound<'py, PyAny>;

/// On a torch without DLPack's exchange API, this many samples of this size are stacked by torch
/// itself, since describing each one would take several times as long as copying it.
const MANY_SAMPLES: usize = 8;
const SMALL_SAMPLE_BYTES: Range<usize> = 1..64 << 10;

/// Gives up on the native path.
macro_rules! or_decline {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}

/// The items of an exact list or tuple.
pub fn items<'py>(object: &Object<'py>) -> Option<Vec<Object<'py>>> {
    match object.cast_exact::<PyTuple>() {
        Ok(tuple) => Some(tuple.iter().collect()),
        Err(_) => Some(object.cast_exact::<PyList>().ok()?.iter().collect()),
    }
}

/// Item `index` of an exact list or tuple of `len` items.
fn item<'py>(object: &Object<'py>, index: usize, len: usize) -> Option<Object<'py>> {
    if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        return (tuple.len() == len).then(|| tuple.get_item(index).ok())?;
    }
    let list = object.cast_exact::<PyList>().ok()?;
    (list.len() == len).then(|| list.get_item(index).ok())?
}

fn is_text(object: &Object<'_>) -> bool {
    object.is_exact_instance_of::<PyString>() || object.is_exact_instance_of::<PyBytes>()
}

/// The batch in torch's own memory, or `None` if that takes torch.
#[pyfunction]
pub fn collate<'py>(samples: &Object<'py>) -> Result<Option<Object<'py>>> {
    let collator = Collator::new(samples.py(), TorchMemory(samples.py()))?;
    let batch = collator.batch(samples)?;
    Ok(batch.map(|it| collator.target.finish(it)).transpose()?)
}

pub struct Collator<'py, T> {
    py: Python<'py>,
    target: T,
    torch: &'static Torch,
    /// NumPy's array type, and those of its scalar types that torch stacks unchanged.
    numpy_types: &'py Bound<'py, PyFrozenSet>,
}

impl<'py, T: Target<'py>> Collator<'py, T> {
    pub fn new(py: Python<'py>, target: T) -> Result<Self> {
        static NUMPY_TYPES: PyOnceLock<Py<PyFrozenSet>> = PyOnceLock::new();
        Ok(Self {
            torch: Torch::get(py)?,
            numpy_types: NUMPY_TYPES.import(py, "pinlane.torch._collate", "NUMPY_TYPES")?,
            py,
            target,
        })
    }

    /// Collates a list of samples.
    pub fn batch(&self, samples: &Object<'py>) -> Result<Option<Value<T::Leaf>>> {
        let samples: Vec<_> = or_decline!(samples.cast_exact::<PyList>().ok())
            .iter()
            .collect();
        // Looking at one sample first saves copying the images of a batch that torch must redo.
        match samples.first() {
            Some(first) if self.is_plain(first, 0) => {
                let mut texts = Texts::default();
                let batch = self.column(&samples, Sequence::List, &mut texts)?;
                Ok(batch.map(|batch| texts.attach_to(batch)))
            }
            _ => Ok(None),
        }
    }

    fn is_numpy(&self, object: &Object<'py>) -> bool {
        self.numpy_types
            .contains(object.get_type())
            .unwrap_or(false)
    }

    fn is_plain(&self, sample: &Object<'py>, depth: usize) -> bool {
        // The batch's text takes a few levels more than its samples do.
        let inner = |item: &Object<'py>| depth + 5 < MAX_DEPTH && self.is_plain(item, depth + 1);
        if self.torch.is_tensor(sample) {
            let is_quick = self.torch.describes_quickly();
            T::TAKES_ANY_ARRAY || is_quick && self.suits_target(sample, true)
        } else if sample.is_exact_instance_of::<PyInt>()
            || sample.is_exact_instance_of::<PyFloat>()
            || sample.is_exact_instance_of::<PyBool>()
            || is_text(sample)
        {
            true
        } else if let Some(items) = items(sample) {
            items.iter().all(inner)
        } else if let Some(entries) = tree::entries(sample) {
            entries.iter().all(|(_, item)| inner(item))
        } else {
            self.is_numpy(sample) && (T::TAKES_ANY_ARRAY || self.suits_target(sample, false))
        }
    }

    fn suits_target(&self, sample: &Object<'py>, is_torch: bool) -> bool {
        // The order of the other samples is not known yet.
        let suits = |it: &Array<'_>| Some(self.target.suits(it.layout().shape(), || false));
        self.read(sample, is_torch, suits) == Some(true)
    }

    /// Collates the same field of every sample. torch leaves text in the sequence that it gathered
    /// the field in, which `sequence` names.
    fn column(
        &self,
        column: &[Object<'py>],
        sequence: Sequence,
        texts: &mut Texts<'py>,
    ) -> Result<Option<Value<T::Leaf>>> {
        let first = &column[0];
        let first_items = items(first).unwrap_or_default();
        if !first_items.is_empty() && first_items.iter().all(is_text) {
            return Ok(self.target.text_table(column, first_items.len(), texts));
        }
        let mut fields = Vec::new();
        let mut gather = |field: &dyn Fn(&Object<'py>) -> Option<Object<'py>>, sequence| {
            fields.clear();
            fields.reserve(column.len());
            for sample in column {
                fields.push(or_decline!(field(sample)));
            }
            self.column(&fields, sequence, texts)
        };
        if let Some(entries) = tree::entries(first).filter(|entries| !entries.is_empty()) {
            let mut map = Map::with_capacity(entries.len());
            for (key, _) in &entries {
                let field =
                    |of: &Object<'py>| of.cast_exact::<PyDict>().ok()?.get_item(key).ok()?;
                map.insert(key.to_str()?, or_decline!(gather(&field, Sequence::List)?))?;
            }
            Ok(Some(map.into()))
        } else if let len @ 1.. = first_items.len() {
            let mut list = Vec::with_capacity(len);
            for index in 0..len {
                list.push(or_decline!(gather(
                    &|of| item(of, index, len),
                    Sequence::Tuple
                )?));
            }
            Ok(Some(Value::List(list)))
        } else if is_text(first) {
            Ok(self.target.text(column, sequence, texts))
        } else {
            Ok(self.stack(column)?.map(Value::Tensor))
        }
    }

    /// Stacks numbers or arrays, all of one type, along a new first axis.
    pub fn stack(&self, column: &[Object<'py>]) -> Result<Option<T::Leaf>> {
        let first = or_decline!(column.first());
        if (column.iter()).any(|sample| sample.get_type_ptr() != first.get_type_ptr()) {
            Ok(None)
        } else if self.torch.is_tensor(first) {
            self.arrays(column, true)
        } else if first.is_exact_instance_of::<PyInt>() {
            self.numbers(column, |number| number.extract::<i64>().ok())
        } else if first.is_exact_instance_of::<PyFloat>() {
            self.numbers(column, |number| number.extract::<f64>().ok())
        } else if first.is_exact_instance_of::<PyBool>() {
            self.numbers(column, |flag| {
                flag.extract::<bool>().ok().map(pinlane::Bool::from)
            })
        } else if self.is_numpy(first) {
            self.arrays(column, false)
        } else {
            Ok(None)
        }
    }

    fn numbers<E: Element>(
        &self,
        column: &[Object<'py>],
        convert: impl Fn(&Object<'py>) -> Option<E>,
    ) -> Result<Option<T::Leaf>> {
        self.target.make(Layout::of::<E>([column.len()])?, |bytes| {
            for (slot, number) in bytes.chunks_exact_mut(size_of::<E>()).zip(column) {
                slot.copy_from_slice(bytemuck::bytes_of(&or_decline!(convert(number))));
            }
            Ok(Some(()))
        })
    }

    /// Lends a host sample to `visit`. torch will raise its own error for one that is declined.
    #[inline]
    fn read<R>(
        &self,
        sample: &Object<'py>,
        is_torch: bool,
        visit: impl FnOnce(&Array<'_>) -> Option<R>,
    ) -> Option<R> {
        let visit = |array: Array<'_>| Ok(array.is_on_host().then(|| visit(&array)).flatten());
        match is_torch {
            true => self
                .torch
                .read(sample, |view| visit(Array::Dlpack(view)))
                .ok()?,
            false => buffer::read(sample, |buffer| match buffer.suits_torch() {
                true => visit(Array::Buffer(buffer)),
                false => Ok(None),
            })
            .ok()??,
        }
    }

    fn arrays(&self, column: &[Object<'py>], is_torch: bool) -> Result<Option<T::Leaf>> {
        let row = or_decline!(self.read(&column[0], is_torch, |it| Some(it.layout().clone())));
        let dtype: DType = row.dtype();
        let shape = [column.len()]
            .into_iter()
            .chain(row.shape().iter().copied());
        let layout = or_decline!(Layout::new(dtype, shape.collect::<SmallVec<[_; 8]>>()).ok());
        if is_torch
            && !self.torch.describes_quickly()
            && column.len() >= MANY_SAMPLES
            && SMALL_SAMPLE_BYTES.contains(&row.byte_len())
        {
            return self.target.stack(column, layout);
        }
        if is_torch && self.torch.any_has_flags(self.py, column, dtype)? {
            return Ok(None);
        }
        self.target.make(layout, |bytes| {
            let (size, total) = (row.byte_len(), bytes.len());
            for (index, sample) in column.iter().enumerate() {
                let part = &mut bytes[index * size..][..size];
                let write = |bytes: &[u8]| copy_bytes(part, bytes, total);
                if is_torch && self.torch.read_like(sample, &row, write).is_some() {
                    continue;
                }
                or_decline!(self.read(sample, is_torch, |array| {
                    (*array.layout() == row).then(|| array.copy_to(part, total))
                }))?;
            }
            Ok(Some(()))
        })
    }
}
