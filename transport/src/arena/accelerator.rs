//! The device that holds an arena or has it pinned.

use crate::device::{Backend, Capabilities, Fence, Gpu, HostRegion, Route, Stream};
use crate::error::Result;
use std::sync::Arc;

pub(crate) enum Accelerator {
    /// A device of a built-in back end, which can also allocate, copy and fence a single stream.
    Gpu(Arc<Gpu>),
    /// A device of the user's back end, by its index.
    Custom(Arc<dyn Backend>, u32),
}

impl Accelerator {
    pub(crate) fn of(gpu: &Arc<Gpu>) -> Arc<Self> {
        Arc::new(Self::Gpu(gpu.clone()))
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Custom(..) => None,
        }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Gpu(one), Self::Gpu(other)) => one.uuid() == other.uuid(),
            _ => std::ptr::eq(self, other),
        }
    }

    pub(crate) fn probe(&self) -> Result<Capabilities> {
        match self {
            Self::Gpu(gpu) => {
                let (route, reason) = gpu.host_route();
                Ok(Capabilities::new(route == Route::Pinned, reason))
            }
            Self::Custom(backend, index) => backend.probe(*index),
        }
    }

    pub(crate) fn register(&self, region: HostRegion) -> Result<()> {
        match self {
            Self::Gpu(gpu) => gpu.register(region),
            Self::Custom(backend, index) => backend.register(*index, region),
        }
    }

    /// Unregisters a region, and then lets go of what keeps it mapped.
    pub(crate) fn unregister(&self, region: HostRegion, mapping: impl Send + 'static) {
        let finish = |outcome: Result<()>| match outcome {
            Ok(()) => drop(mapping),
            Err(error) => {
                tracing::debug!(%error, "an arena stays registered");
                // The driver would take a later mapping at this address for the old pages.
                std::mem::forget(mapping);
            }
        };
        match self {
            Self::Gpu(gpu) => gpu.tear_down(move |gpu| finish(gpu.unregister(region))),
            Self::Custom(backend, index) => finish(backend.unregister(*index, region)),
        }
    }

    /// A fence after the work of one stream, or after all work.
    pub(crate) fn fence(&self, stream: Option<Stream>) -> Result<Box<dyn Fence>> {
        match (self, stream) {
            (Self::Gpu(gpu), Some(stream)) => Ok(Box::new(gpu.record(stream)?)),
            (Self::Gpu(gpu), None) => gpu.fence_all(),
            (Self::Custom(backend, index), _) => backend.fence(*index),
        }
    }

    /// Waits for all work, before memory is taken away from under it. If this fails, the memory
    /// must stay.
    #[must_use]
    pub(crate) fn drain(&self) -> bool {
        let fenced = self.fence(None).and_then(|fence| fence.wait());
        let drained = fenced.or_else(|error| self.gpu().ok_or(error)?.drain());
        let note = |error: &_| tracing::debug!(%error, "the device could not be drained");
        drained.inspect_err(note).is_ok()
    }
}
