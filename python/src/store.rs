//! The store behind `pinlane.torch.Cached`.

use std::{cell::Cell, time::Duration};

use pinlane::{
    Leaf, StoreOptions, Tensor, Value,
    internal::{self, Audit, Heap},
};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    error::Result,
    tree::{self, Source},
};

type Object<'py> = Bound<'py, PyAny>;

thread_local! {
    /// Its buffer serves one miss after another, and so stays in the processor's cache.
    static HEAP: Cell<Heap> = Cell::default();
}

/// Sample `index` in this process's own memory.
fn gather(py: Python<'_>, index: usize, sample: Value<Source>) -> Result<Value<Tensor>> {
    let mut heap = HEAP.take();
    let mut batch = internal::heap_batch(&mut heap);
    let copied = tree::try_map(sample, |source| {
        if !source.is_on_host() {
            return Err(PyValueError::new_err(format!(
                "sample {index} has a tensor on a device, and the cache keeps host memory: \
                 move it to the device in `transform`"
            ))
            .into());
        }
        let mut tensor = batch.reserve(source.layout().clone())?;
        source.copy_to(py, tensor.as_bytes_mut()?)?;
        Ok(tensor)
    })?;
    batch.set(copied);
    let value = internal::finish_heap_batch(batch)?.into_value();
    HEAP.set(heap);
    Ok(value)
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Store {
    store: pinlane::Store,
    audit: Audit,
}

#[pymethods]
impl Store {
    /// `token` is the audit's.
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        identity: &str,
        memory_limit: Option<usize>,
        token: u64,
    ) -> Result<Self> {
        let options = StoreOptions::new().identity(identity);
        let options = memory_limit
            .into_iter()
            .fold(options, StoreOptions::memory_limit);
        let store = py.detach(|| options.open(name))?;
        let audit = Audit::new(store.clone(), token);
        Ok(Self { store, audit })
    }

    /// A copy of the sample at `index` and whether to recheck it, or `None`.
    ///
    /// With `borrow`, the arrays of a sample that is not pickled are views of the store, and a
    /// write to one ends the process.
    fn get<'py>(
        &self,
        index: usize,
        unpacker: &Object<'py>,
        borrow: bool,
    ) -> Result<Option<(Object<'py>, bool)>> {
        let Some(mut value) = self.store.get(index)? else {
            return Ok(None);
        };
        // Unpickling runs the sample's own code, which may write.
        if !borrow || value.as_tagged().is_some() {
            value = value.try_map(pinlane::Store::private_copy)?;
        }
        let sample = tree::to_object(value, unpacker)?;
        Ok(Some((sample, self.audit.wants_recheck())))
    }

    /// A copy of `sample` such as `get` would give. With `keep`, it is offered to the store too.
    fn copy<'py>(
        &self,
        index: usize,
        sample: &Object<'py>,
        packer: &Object<'py>,
        unpacker: &Object<'py>,
        keep: bool,
    ) -> Result<Object<'py>> {
        let value = gather(sample.py(), index, tree::to_value(sample, packer)?)?;
        if keep {
            self.store.insert(index, &value)?;
        }
        tree::to_object(value, unpacker)
    }

    fn has_room(&self) -> bool {
        self.store.has_room()
    }

    fn probes(&self, len: usize) -> Option<Vec<usize>> {
        self.audit.probes(len)
    }

    fn confirm(&self, digest: u64) -> Result<()> {
        Ok(self.audit.confirm(digest)?)
    }

    fn wants_repeat(&self) -> bool {
        self.audit.wants_repeat()
    }

    fn pass_recheck(&self, len: usize, nanoseconds: u64) {
        let took = Duration::from_nanos(nanoseconds);
        self.audit.pass_recheck(len, took);
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (stats, dict) = (self.store.stats(), PyDict::new(py));
        dict.set_item("hits", stats.hits)?;
        dict.set_item("misses", stats.misses)?;
        dict.set_item("entries", stats.entries)?;
        dict.set_item("bytes", stats.bytes)?;
        Ok(dict)
    }
}
