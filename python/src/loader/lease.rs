//! Blocks that user code in a worker sees as torch tensors before they are sent.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use pinlane::{Layout, Leaf, TensorMut, Value};
use pyo3::{prelude::*, types::PyList};

use crate::{
    error::Result,
    outlet::{Outlet, Sends},
    reservation::lend_to_torch,
    tree::{self, Source},
};

/// The blocks that are leased, by address.
#[derive(Default)]
pub struct Leases(Mutex<HashMap<usize, Weak<TensorMut>>>);

impl Leases {
    /// Hands a host block to user code.
    pub fn grant<'py>(&self, py: Python<'py>, block: TensorMut) -> Result<Bound<'py, PyAny>> {
        let data = block.as_ptr();
        let block = Arc::new(block);
        if !block.layout().is_empty() {
            let mut leases = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if leases.len() == leases.capacity() {
                leases.retain(|_, lease| lease.strong_count() > 0);
                let live = leases.len();
                leases.reserve(live);
            }
            leases.insert(data as usize, Arc::downgrade(&block));
        }
        lend_to_torch(py, block)
    }

    /// The leased block that is exactly these bytes.
    fn find(&self, bytes: &[u8]) -> Option<Arc<TensorMut>> {
        let leases = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let block = leases.get(&(bytes.as_ptr() as usize))?.upgrade()?;
        (block.layout().byte_len() == bytes.len()).then_some(block)
    }

    /// Takes the last item of `holder` and returns it as a tree to send. A leased tensor is not
    /// copied if the item held the last reference to it.
    pub fn take_batch<S: Sends>(
        &self,
        holder: &Bound<'_, PyList>,
        packer: &Bound<'_, PyAny>,
        outlet: &mut Outlet<'_, '_, S>,
    ) -> Result<Value<TensorMut>> {
        let sources = tree::to_value(&holder.call_method0("pop")?, packer)?;
        // The first pass drops the batch's Python objects, so the second can tell who else has a block.
        let staged = tree::try_map(sources, |source| self.stage(&source, outlet))?;
        tree::try_map(staged, |staged| match staged {
            Staged::Copied(tensor) => Ok(tensor),
            Staged::Leased(block, layout) => match Arc::try_unwrap(block) {
                Ok(mut block) => {
                    block.set_layout(layout)?;
                    Ok(block)
                }
                Err(kept) => {
                    let mut copy = outlet.reserve(&layout)?;
                    copy.write_at(0, kept.as_bytes()?)?;
                    Ok(copy)
                }
            },
        })
    }

    fn stage<S: Sends>(&self, source: &Source, outlet: &mut Outlet<'_, '_, S>) -> Result<Staged> {
        let leased = source.read(outlet.py, |array| {
            Ok(array.as_bytes().and_then(|bytes| self.find(bytes)))
        })?;
        Ok(match leased {
            Some(block) => Staged::Leased(block, source.layout().clone()),
            None => Staged::Copied(outlet.copy(source)?),
        })
    }
}

/// A tensor of a batch that is about to be sent.
enum Staged {
    Copied(TensorMut),
    /// The block is sent where it lies, under this layout, unless user code keeps it.
    Leased(Arc<TensorMut>, Layout),
}
