//! Blocks that user code in a worker sees as torch tensors before they are sent.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use pinlane::{Device, Layout, Leaf, TensorMut};
use pyo3::prelude::*;

use crate::{error::Result, interop::Torch};

/// A leased block, as its storage holds it.
#[pyclass(frozen, module = "pinlane._native")]
struct Lease(#[expect(dead_code, reason = "held for its destructor")] Arc<TensorMut>);

/// The blocks that are leased, by address.
#[derive(Default)]
pub struct Leases(Mutex<HashMap<usize, Weak<TensorMut>>>);

impl Leases {
    /// Hands a host block to user code.
    pub fn grant<'py>(&self, py: Python<'py>, mut block: TensorMut) -> Result<Bound<'py, PyAny>> {
        let data = block.as_mut_ptr();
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
        let anchor = Bound::new(py, Lease(Arc::clone(&block)))?;
        let (torch, owner) = (Torch::get(py)?, Arc::clone(&block));
        // SAFETY: the owner and the anchor each hold the block, which Rust does not touch while
        // it is shared.
        Ok(unsafe { torch.wrap(data, block.layout(), &Device::CPU, owner, anchor.as_any()) }?)
    }

    /// The leased block that is exactly these bytes.
    pub fn find(&self, bytes: &[u8]) -> Option<Arc<TensorMut>> {
        let leases = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let block = leases.get(&(bytes.as_ptr() as usize))?.upgrade()?;
        (block.layout().byte_len() == bytes.len()).then_some(block)
    }
}

/// A tensor of a batch that is about to be sent.
pub enum Staged {
    Copied(TensorMut),
    /// It goes as it lies, under this layout, unless user code keeps it.
    Leased(Arc<TensorMut>, Layout),
}

impl Leaf for Staged {
    fn layout(&self) -> &Layout {
        match self {
            Self::Copied(tensor) => tensor.layout(),
            Self::Leased(_, layout) => layout,
        }
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Copied(tensor) => tensor.host_bytes(),
            Self::Leased(block, _) => block.host_bytes(),
        }
    }
}

impl Staged {
    /// A block that nobody else can reach. Call it once the batch's Python objects are gone.
    pub fn settle(self, reserve: impl FnOnce(&Layout) -> Result<TensorMut>) -> Result<TensorMut> {
        match self {
            Self::Copied(tensor) => Ok(tensor),
            Self::Leased(block, layout) => match Arc::try_unwrap(block) {
                Ok(mut block) => {
                    block.set_layout(layout)?;
                    Ok(block)
                }
                Err(kept) => {
                    let mut copy = reserve(&layout)?;
                    copy.write_at(0, kept.as_bytes()?)?;
                    Ok(copy)
                }
            },
        }
    }
}
