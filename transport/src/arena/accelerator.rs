//! One device of one back end.

use crate::device::{Backend, Fence, Gpu, Stream};
use crate::error::Result;
use std::sync::Arc;

pub(crate) struct Accelerator {
    pub backend: Arc<dyn Backend>,
    pub index: u32,
    /// Present for CUDA, which can also allocate, copy and fence a single stream.
    pub gpu: Option<Arc<Gpu>>,
}

impl Accelerator {
    pub(crate) fn cuda(gpu: Arc<Gpu>) -> Arc<Self> {
        Arc::new(Self {
            backend: gpu.clone(),
            index: gpu.device().index(),
            gpu: Some(gpu),
        })
    }

    /// A fence after the work of one stream, or after all work.
    pub(crate) fn fence(&self, stream: Option<Stream>) -> Result<Box<dyn Fence>> {
        match (&self.gpu, stream) {
            (Some(gpu), Some(stream)) => Ok(Box::new(gpu.record(stream)?)),
            _ => self.backend.fence(self.index),
        }
    }

    /// Waits for all work, before memory is taken away from under it. If this fails, the memory
    /// must stay.
    #[must_use]
    pub(crate) fn drain(&self) -> bool {
        let fenced = self.fence(None).and_then(|fence| fence.wait());
        let drained = fenced.or_else(|error| self.gpu.as_ref().ok_or(error)?.drain());
        let note = |error: &_| tracing::debug!(%error, "the device could not be drained");
        drained.inspect_err(note).is_ok()
    }
}
