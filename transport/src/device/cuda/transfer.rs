//! Streams, the order between them, and copies.

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUstream, CUstream_flags};

use super::context::Context;
use super::driver::{CAPTURE_IMPLICIT, Driver, call};
use super::{Event, Gpu};
use crate::device::{Fence, Stream};
use crate::error::{Result, bail, error};

/// A stream of ours, which the legacy stream neither waits for nor holds up.
pub struct OwnedStream {
    context: Arc<Context>,
    stream: Stream,
}

impl OwnedStream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        context.run(|driver| unsafe { call!(driver, cuStreamCreate(&mut raw, flags)) })?;
        // SAFETY: the stream lives as long as `self`, and the crate uses it no longer.
        let stream = unsafe { Stream::from_raw(raw.cast()) };
        Ok(Self {
            context: context.clone(),
            stream,
        })
    }

    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Marks the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Event::after_stream(&self.context, self.stream)
    }

    /// Waits for the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        synchronize(&self.context, self.stream)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let stream = raw(self.stream);
        // SAFETY: the stream is ours; work that is still queued on it runs all the same.
        self.context
            .clean_up(|driver| unsafe { call!(driver, cuStreamDestroy_v2(stream)) });
    }
}

fn raw(stream: Stream) -> CUstream {
    stream.for_driver()
}

/// Whether work given to the stream would go into a graph, or break one.
fn is_capturing(context: &Context, stream: Stream) -> Result<bool> {
    let mut state = 0;
    context.run(|driver| {
        // SAFETY: the pointer is to a local, and a `Stream` is alive by its contract.
        match unsafe { (driver.api.cuStreamIsCapturing)(raw(stream), &mut state) } {
            CAPTURE_IMPLICIT => Ok(true),
            status => driver
                .check("cuStreamIsCapturing", status)
                .map(|()| state != 0),
        }
    })
}

fn synchronize(context: &Arc<Context>, stream: Stream) -> Result<()> {
    // An event sleeps where the stream's own wait spins, but the wait must happen even without one.
    Event::after_stream(context, stream)
        .and_then(|event| event.wait())
        .or_else(|_| {
            // SAFETY: a `Stream` is alive by its contract.
            context.run(|driver| unsafe { call!(driver, cuStreamSynchronize(raw(stream))) })
        })
}

impl Gpu {
    pub fn new_stream(&self) -> Result<OwnedStream> {
        OwnedStream::new(&self.context)
    }

    /// The built-in streams are taken to be this device's.
    fn context_of(&self, stream: Stream) -> Result<Arc<Context>> {
        let mut owner = self.context.raw;
        if !stream.is_built_in() {
            self.context
                // SAFETY: the pointer is to a local, and a `Stream` is alive by its contract.
                .run(|driver| unsafe { call!(driver, cuStreamGetCtx(raw(stream), &mut owner)) })?;
        }
        if owner == self.context.raw {
            return Ok(self.context.clone());
        }
        let found = self
            .active_contexts()?
            .into_iter()
            .find(|context| context.raw == owner);
        found.ok_or_else(|| {
            error!(
                InvalidInput,
                "the stream {:p} is not in a device's primary context",
                raw(stream)
            )
        })
    }

    /// The context of a stream that runs its work instead of capturing it.
    fn context_of_running(&self, stream: Stream) -> Result<Arc<Context>> {
        let context = self.context_of(stream)?;
        if is_capturing(&context, stream)? {
            bail!(
                InvalidInput,
                "the stream {:p} is part of a graph capture: name another",
                raw(stream)
            );
        }
        Ok(context)
    }

    /// Marks the work queued on a stream of any device.
    pub fn record(&self, stream: Stream) -> Result<Event> {
        Event::after_stream(&self.context_of_running(stream)?, stream)
    }

    /// Puts later work on `stream` after `event`. A capturing stream cannot depend on work outside
    /// its graph, so then the host waits instead.
    pub fn wait_event(&self, stream: Stream, event: &Event) -> Result<()> {
        let context = self.context_of(stream)?;
        if is_capturing(&context, stream)? {
            return event.wait();
        }
        // SAFETY: the event is ours, and a `Stream` is alive by its contract.
        context.run(|driver| unsafe { call!(driver, cuStreamWaitEvent(raw(stream), event.raw, 0)) })
    }

    /// Waits for the work queued on `stream`.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        synchronize(&self.context_of_running(stream)?, stream)
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    ///
    /// `len` bytes at `src` stay mapped until the copy has run.
    pub unsafe fn upload(
        &self,
        dst: u64,
        src: *const u8,
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.context.run(|driver| {
            // SAFETY: the caller vouches for the source, and the driver checks the destination.
            unsafe {
                call!(
                    driver,
                    cuMemcpyHtoDAsync_v2(dst, src.cast(), len, raw(stream))
                )
            }
        })
    }

    /// Queues a copy between device addresses.
    pub fn copy_on_device(&self, dst: u64, src: u64, len: usize, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.context_of_running(stream)?.run(|driver| {
            // SAFETY: the driver checks both ranges.
            unsafe { call!(driver, cuMemcpyDtoDAsync_v2(dst, src, len, raw(stream))) }
        })
    }

    /// Copies to the host after the work on `stream`, and waits for it.
    pub fn download(&self, dst: &mut [u8], src: u64, stream: Stream) -> Result<()> {
        let (start, len) = (dst.as_mut_ptr().cast(), dst.len());
        self.copy_and_wait(len, stream, |driver| {
            // SAFETY: `dst` is borrowed until the copy has run, and the driver checks the source.
            unsafe { call!(driver, cuMemcpyDtoHAsync_v2(start, src, len, raw(stream))) }
        })
    }

    /// As [`download`](Self::download), but not ordered after any stream's work.
    pub fn read(&self, dst: &mut [u8], src: u64) -> Result<()> {
        self.download(dst, src, self.own_stream.stream)
    }

    /// Copies to the device and waits for it. It is not ordered after any stream's work.
    pub fn write(&self, dst: u64, src: &[u8]) -> Result<()> {
        let (start, len, stream) = (src.as_ptr().cast(), src.len(), self.own_stream.stream);
        self.copy_and_wait(len, stream, |driver| {
            // SAFETY: `src` is borrowed until the copy has run, and the driver checks the rest.
            unsafe { call!(driver, cuMemcpyHtoDAsync_v2(dst, start, len, raw(stream))) }
        })
    }

    fn copy_and_wait(
        &self,
        len: usize,
        stream: Stream,
        queue: impl FnOnce(&'static Driver) -> Result<()>,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let context = self.context_of_running(stream)?;
        context.run(queue)?;
        synchronize(&context, stream)
    }
}
