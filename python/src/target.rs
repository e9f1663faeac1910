//! Where a collated batch is written: into a worker's arenas, or into torch's own memory.

use std::sync::Arc;

use pinlane::{Layout, TensorMut, Value};
use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};

use crate::{
    error::Result,
    interop::Torch,
    outlet::{Outlet, Sends},
    reservation::lend_to_torch,
    tree::{ArrayType, Sequence, Texts},
};

type Object<'py> = Bound<'py, PyAny>;

/// torch copies a row of more elements than this with several threads, where it has them.
const SERIAL_ELEMENTS: usize = 32768;

/// A method that gives `None` leaves the batch to torch.
pub trait Target<'py> {
    /// A finished part of the batch.
    type Leaf;

    /// Whether every array is welcome, so that [`suits`](Self::suits) need not be asked.
    const TAKES_ANY_ARRAY: bool;

    /// Whether to stack samples of this shape. `is_in_c_order` checks even their axes of size one.
    fn suits(&self, shape: &[usize], is_in_c_order: impl FnOnce() -> bool) -> bool;

    /// A tensor whose bytes `fill` writes. It must not let Python code run.
    fn make(
        &self,
        layout: Layout,
        fill: impl FnOnce(&mut [u8]) -> Result<Option<()>>,
    ) -> Result<Option<Self::Leaf>>;

    /// Has torch stack tensors.
    fn stack(&self, column: &[Object<'py>], layout: Layout) -> Result<Option<Self::Leaf>>;

    /// One field of every sample, of which the first is text.
    fn text(
        &self,
        column: &[Object<'py>],
        sequence: Sequence,
        texts: &mut Texts<'py>,
    ) -> Option<Value<Self::Leaf>>;

    /// Samples that are each `width` texts.
    fn text_table(
        &self,
        rows: &[Object<'py>],
        width: usize,
        texts: &mut Texts<'py>,
    ) -> Option<Value<Self::Leaf>>;
}

impl<'py, S: Sends> Target<'py> for Outlet<'_, 'py, S> {
    type Leaf = TensorMut;

    const TAKES_ANY_ARRAY: bool = true;

    fn suits(&self, _: &[usize], _: impl FnOnce() -> bool) -> bool {
        true
    }

    fn make(
        &self,
        layout: Layout,
        fill: impl FnOnce(&mut [u8]) -> Result<Option<()>>,
    ) -> Result<Option<TensorMut>> {
        let mut block = self.reserve(&ArrayType::Torch.mark(layout))?;
        Ok(fill(block.as_bytes_mut()?)?.map(|()| block))
    }

    fn stack(&self, column: &[Object<'py>], layout: Layout) -> Result<Option<TensorMut>> {
        let block = Arc::new(self.reserve(&ArrayType::Torch.mark(layout))?);
        let out = lend_to_torch(self.py, Arc::clone(&block))?;
        let is_stacked = Torch::get(self.py)?.stack_into(column, out)?;
        Ok(Arc::into_inner(block).filter(|_| is_stacked))
    }

    fn text(
        &self,
        column: &[Object<'py>],
        sequence: Sequence,
        texts: &mut Texts<'py>,
    ) -> Option<Value<TensorMut>> {
        texts.column(column, sequence)
    }

    fn text_table(
        &self,
        rows: &[Object<'py>],
        width: usize,
        texts: &mut Texts<'py>,
    ) -> Option<Value<TensorMut>> {
        texts.table(rows, width)
    }
}

/// For a loader without workers, whose batches are ordinary tensors that the user may resize.
pub struct TorchMemory<'py>(pub Python<'py>);

impl<'py> TorchMemory<'py> {
    /// The batch that a tree of leaves stands for.
    pub fn finish(&self, batch: Value<Object<'py>>) -> PyResult<Object<'py>> {
        Ok(match batch {
            Value::Tensor(leaf) => leaf,
            Value::List(items) => {
                let list = PyList::empty(self.0);
                for item in items {
                    list.append(self.finish(item)?)?;
                }
                list.into_any()
            }
            Value::Map(map) => {
                let dict = PyDict::new(self.0);
                for (key, item) in map {
                    dict.set_item(&*key, self.finish(item)?)?;
                }
                dict.into_any()
            }
            _ => unreachable!("collation makes only lists and maps"),
        })
    }
}

impl<'py> Target<'py> for TorchMemory<'py> {
    type Leaf = Object<'py>;

    const TAKES_ANY_ARRAY: bool = false;

    /// Only if `torch.stack` would be no faster, and would give C order too.
    fn suits(&self, shape: &[usize], is_in_c_order: impl FnOnce() -> bool) -> bool {
        // Stacked images and volumes keep their channels last, even where there is only one.
        (1..=SERIAL_ELEMENTS).contains(&shape.iter().product())
            && (!matches!(shape.len(), 3 | 4) || is_in_c_order())
    }

    fn make(
        &self,
        layout: Layout,
        fill: impl FnOnce(&mut [u8]) -> Result<Option<()>>,
    ) -> Result<Option<Object<'py>>> {
        let (tensor, filled) = Torch::get(self.0)?.make(self.0, &layout, fill)?;
        Ok(filled.map(|()| tensor))
    }

    fn stack(&self, _: &[Object<'py>], _: Layout) -> Result<Option<Object<'py>>> {
        Ok(None)
    }

    fn text(
        &self,
        column: &[Object<'py>],
        sequence: Sequence,
        _: &mut Texts<'py>,
    ) -> Option<Value<Object<'py>>> {
        Some(Value::Tensor(match sequence {
            Sequence::List => PyList::new(self.0, column).ok()?.into_any(),
            Sequence::Tuple => PyTuple::new(self.0, column).ok()?.into_any(),
        }))
    }

    /// torch transposes them just as fast.
    fn text_table(
        &self,
        _: &[Object<'py>],
        _: usize,
        _: &mut Texts<'py>,
    ) -> Option<Value<Object<'py>>> {
        None
    }
}
