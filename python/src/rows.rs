//! The batch of a `TensorDataset`, gathered from its tensors with no Python object for each sample.
//!
//! Whatever torch would refuse or treat specially is declined with `None`, and is then left to torch.

use pinlane::{DType, Layout, Value};
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyFrozenSet, PyInt, PyList, PyRange, PyTuple},
};
use smallvec::SmallVec;

use crate::{
    error::Result,
    interop::{Array, Torch, buffer},
    target::{Target, TorchMemory},
};

type Object<'py> = Bound<'py, PyAny>;

/// What `pinlane.torch._rows.tables_of` returns.
#[derive(FromPyObject)]
pub struct Tables<'py>(Bound<'py, PyTuple>, Bound<'py, PyList>);

/// One tensor of the dataset, with the layout of its part of the batch.
struct Column<'py> {
    tensor: Object<'py>,
    layout: Layout,
}

/// The rows that a batch takes from each of a dataset's tensors.
struct Rows<'py> {
    torch: &'static Torch,
    columns: SmallVec<[Column<'py>; 4]>,
    /// Each is inside every tensor.
    rows: Vec<usize>,
}

impl<'py> Rows<'py> {
    fn select(Tables(tensors, subsets): Tables<'py>, indices: &Object<'py>) -> Option<Self> {
        let torch = Torch::get(indices.py()).ok()?;
        let indices = indices.cast_exact::<PyList>().ok()?;
        let mut places = Vec::with_capacity(indices.len());
        for index in indices {
            places.push(integer(&index)?);
        }
        for subset in subsets {
            look_up(torch, &subset, &mut places)?;
        }
        let (mut columns, mut len) = (SmallVec::new(), None);
        for tensor in tensors {
            let layout = plain_layout(torch, &tensor).filter(|it| !it.is_empty())?;
            let mut shape = SmallVec::<[usize; 8]>::from_slice(layout.shape());
            let own_len = std::mem::replace(shape.first_mut()?, places.len());
            if *len.get_or_insert(own_len) != own_len {
                return None;
            }
            let layout = Layout::new(layout.dtype(), shape).ok()?;
            columns.push(Column { tensor, layout });
        }
        let len = len.filter(|_| !places.is_empty())?;
        let rows = places.into_iter().map(|place| position(place, len));
        Some(Self {
            torch,
            columns,
            rows: rows.collect::<Option<_>>()?,
        })
    }
}

impl Column<'_> {
    fn has_rows_in_c_order(&self) -> bool {
        let strides =
            (self.tensor.call_method0("stride")).and_then(|it| it.extract::<Vec<usize>>());
        strides.is_ok_and(|it| it.get(1..) == self.layout.strides().get(1..))
    }
}

/// The batch of `indices`, which is a list of tensors.
pub fn gather<'py, T: Target<'py>>(
    target: &T,
    tables: Tables<'py>,
    indices: &Object<'py>,
) -> Result<Option<Value<T::Leaf>>> {
    let suits =
        |it: &Column<'_>| target.suits(&it.layout.shape()[1..], || it.has_rows_in_c_order());
    let Some(rows) = Rows::select(tables, indices).filter(|it| it.columns.iter().all(suits)) else {
        return Ok(None);
    };
    let made = rows.columns.into_iter().map(|column| {
        let leaf = target.make(column.layout, |bytes| {
            rows.torch.read(&column.tensor, |view| {
                view.strided()?.copy_rows_to(&rows.rows, bytes)?;
                Ok(Some(()))
            })
        });
        Ok(leaf?.map(Value::Tensor))
    });
    Ok(made.collect::<Result<Option<_>>>()?.map(Value::List))
}

/// The batch in torch's own memory, or `None` if that takes torch.
#[pyfunction]
pub fn gather_rows<'py>(tables: Tables<'py>, indices: &Object<'py>) -> Result<Option<Object<'py>>> {
    let target = TorchMemory(indices.py());
    let batch = gather(&target, tables, indices)?;
    Ok(batch.map(|it| target.finish(it)).transpose()?)
}

/// The layout of a host tensor that is no more than its elements.
fn plain_layout(torch: &Torch, tensor: &Object<'_>) -> Option<Layout> {
    if !torch.is_tensor(tensor) {
        return None;
    }
    let on_host = torch.read(tensor, |view| {
        Ok(view.device().is_cpu().then(|| view.layout().clone()))
    });
    let layout = on_host.ok()??;
    let tensors = std::slice::from_ref(tensor);
    let has_flags = torch.any_has_flags(tensor.py(), tensors, layout.dtype());
    (!has_flags.ok()?).then_some(layout)
}

/// An index that selects one row. A `bool`, for one, adds an axis instead.
fn integer(index: &Object<'_>) -> Option<i64> {
    static TYPES: PyOnceLock<Py<PyFrozenSet>> = PyOnceLock::new();
    let is_numpys = || {
        let types = TYPES.import(index.py(), "pinlane.torch._rows", "NUMPY_INDICES");
        types?.contains(index.get_type())
    };
    (index.is_exact_instance_of::<PyInt>() || is_numpys().ok()?).then(|| index.extract().ok())?
}

/// Where an index, which may count from the end, lies in `len` items.
fn position(index: i64, len: usize) -> Option<usize> {
    let index = isize::try_from(index).ok()?;
    let start = if index < 0 { len } else { 0 };
    start.checked_add_signed(index).filter(|&at| at < len)
}

/// Replaces each of `places` by the entry there of a `Subset`'s indices.
fn look_up(torch: &Torch, subset: &Object<'_>, places: &mut [i64]) -> Option<()> {
    let mut replace = |len, entry: &dyn Fn(usize) -> Option<i64>| {
        places.iter_mut().try_for_each(|place| {
            *place = entry(position(*place, len)?)?;
            Some(())
        })
    };
    if let Ok(list) = subset.cast_exact::<PyList>() {
        return replace(list.len(), &|at| integer(&list.get_item(at).ok()?));
    }
    if subset.is_exact_instance_of::<PyTuple>() || subset.is_exact_instance_of::<PyRange>() {
        return replace(subset.len().ok()?, &|at| {
            integer(&subset.get_item(at).ok()?)
        });
    }
    let mut from_array = |array: Array<'_>| {
        let (bytes, layout) = (array.as_bytes()?, array.layout());
        match (layout.dtype(), layout.shape()) {
            (DType::I64, &[len]) => {
                replace(len, &|at| Some(i64::from_ne_bytes(bytes.as_chunks().0[at])))
            }
            (DType::I32, &[len]) => replace(len, &|at| {
                Some(i32::from_ne_bytes(bytes.as_chunks().0[at]).into())
            }),
            _ => None,
        }
    };
    if plain_layout(torch, subset).is_some() {
        return (torch.read(subset, |it| Ok(from_array(Array::Dlpack(it))))).ok()?;
    }
    // `tables_of` lets no exporter but NumPy's own array through.
    buffer::read(subset, |it| Ok(from_array(Array::Buffer(it)))).ok()??
}
