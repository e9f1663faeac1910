//! Fences for a binding that decides by itself when a block is free.

use std::sync::Arc;

use super::{Device, Fence, Gpu, Stream, background};
use crate::error::{Result, bail};
use crate::os::Origin;

/// An open device that issues fences, with no receiver.
pub struct Fencer(Arc<Gpu>, Origin);

/// While it lives, this thread's driver calls do not invalidate another thread's graph capture.
pub struct RelaxedCapture(Option<Box<dyn FnOnce()>>);

impl Fencer {
    /// Opens the device, which creates its primary context.
    pub fn open(device: &Device) -> Result<Self> {
        Ok(Self(Gpu::open(device)?, Origin::here()))
    }

    /// Whether the driver can fence a whole context, as CUDA can from 12.5.
    pub fn has_context_fence(&self) -> bool {
        !self.0.fences_with_a_thread()
    }

    /// Marks the work on `stream`, or else on every device in use, which invalidates a capture.
    pub fn record(&self, stream: Option<Stream>) -> Result<Box<dyn Fence>> {
        match stream {
            Some(stream) => Ok(Box::new(self.0.record(stream)?)),
            None if self.has_context_fence() => self.0.fence_all(),
            None => bail!(Unsupported, "the driver has no fence for a whole context"),
        }
    }

    /// Relaxes this thread's capture mode.
    pub fn relax_capture(&self) -> Result<RelaxedCapture> {
        Ok(RelaxedCapture(Some(self.0.runtime.relax_capture()?)))
    }

    /// Whether any memory of this process is still being freed in the background.
    pub fn is_tearing_down(&self) -> bool {
        self.1.is_here() && background::is_tearing_down()
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        if let Some(restore) = self.0.take() {
            restore();
        }
    }
}
