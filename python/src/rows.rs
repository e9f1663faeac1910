//! The batch of a `TensorDataset`, gathered from its tensors with no Python object for each sample.
//!
//! Whatever torch would refuse or treat specially is declined with `None`, and is then left to torch.

use pinlane::{DType, Layout, TensorMut, Value};
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyFrozenSet, PyInt, PyList, PyRange, PyTuple},
};
use smallvec::SmallVec;

use crate::{
    error::Result,
    interop::{Array, Torch, buffer},
    outlet::{Outlet, Sends},
    tree::ArrayType,
};

type Object<'py> = Bound<'py, PyAny>;

/// torch copies a row of more elements than this with several threads, where it has them.
const SERIAL_ELEMENTS: usize = 32768;

/// What `pinlane.torch._rows.tables_of` returns.
#[derive(FromPyObject)]
pub struct Tables<'py>(Bound<'py, PyTuple>, Bound<'py, PyList>);

/// One tensor of the dataset, with the layout of its part of the batch.
struct Column<'py> {
    tensor: Object<'py>,
    layout: Layout,
}

/// The rows that a batch takes from each of a dataset's tensors.
pub struct Rows<'py> {
    torch: &'static Torch,
    columns: SmallVec<[Column<'py>; 4]>,
    /// Each is inside every tensor.
    rows: Vec<usize>,
}

impl<'py> Rows<'py> {
    pub fn select(Tables(tensors, subsets): Tables<'py>, indices: &Object<'py>) -> Option<Self> {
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

    fn copy(&self, column: &Column<'py>, target: &mut [u8]) -> Result<()> {
        self.torch.read(&column.tensor, |view| {
            Ok(view.strided()?.copy_rows_to(&self.rows, target)?)
        })
    }

    /// The batch in a worker's arenas.
    pub fn in_arena<S: Sends>(&self, outlet: &Outlet<'_, 'py, S>) -> Result<Value<TensorMut>> {
        let mut batch = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            let mut block = outlet.reserve(&ArrayType::Torch.mark(column.layout.clone()))?;
            self.copy(column, block.as_bytes_mut()?)?;
            batch.push(Value::Tensor(block));
        }
        Ok(Value::List(batch))
    }

    /// Whether `torch.stack` would be no faster, and would give C order.
    fn suits_torchs_memory(&self, column: &Column<'py>) -> Result<bool> {
        let layout = &column.layout;
        // Images and volumes keep their channels last, even where there is only one.
        let may_be_channels_last = matches!(layout.shape().len(), 4 | 5) && {
            let strides: Vec<usize> = column.tensor.call_method0("stride")?.extract()?;
            strides.get(1..) != layout.strides().get(1..)
        };
        Ok(!may_be_channels_last && layout.len() / self.rows.len() <= SERIAL_ELEMENTS)
    }
}

/// The batch in torch's own memory, or `None` if that takes torch.
#[pyfunction]
pub fn gather_rows<'py>(
    tables: Tables<'py>,
    indices: &Object<'py>,
) -> Result<Option<Vec<Object<'py>>>> {
    let Some(rows) = Rows::select(tables, indices) else {
        return Ok(None);
    };
    let mut batch = Vec::with_capacity(rows.columns.len());
    for column in &rows.columns {
        if !rows.suits_torchs_memory(column)? {
            return Ok(None);
        }
        let fill = |target: &mut [u8]| rows.copy(column, target);
        batch.push(rows.torch.make_like(&column.tensor, &column.layout, fill)?);
    }
    Ok(Some(batch))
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
