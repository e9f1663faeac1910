//! Pooled events, and the fences made of them.

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::{CUevent, CUevent_flags};
use smallvec::SmallVec;

use super::context::Context;
use super::driver::{NOT_READY, call};
use crate::Result;
use crate::device::background::BackgroundWait;
use crate::device::runtime::VendorEvent;
use crate::device::{Fence, Stream};

/// Waiting sleeps instead of spinning, and recording reads no clock.
const FLAGS: c_uint = CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint
    | CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;

/// A recorded event. Dropping it does not wait.
pub struct CudaEvent {
    context: Arc<Context>,
    raw: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaEvent {}
// SAFETY: once recorded it is only queried and waited for, which is thread-safe.
unsafe impl Sync for CudaEvent {}

impl CudaEvent {
    /// Marks the work queued on `stream`, which belongs to `context`.
    pub(super) fn after_stream(context: &Arc<Context>, stream: Stream) -> Result<Self> {
        context.run(|driver| {
            let event = Self::unrecorded(context)?;
            // SAFETY: the event is ours, and a `Stream` is alive by its contract.
            unsafe { call!(driver, cuEventRecord(event.raw, stream.for_driver())) }?;
            Ok(event)
        })
    }

    /// Marks the work on every stream. An old driver cannot, so there a thread waits for it.
    fn after_context(context: &Arc<Context>) -> Result<Box<dyn Fence>> {
        let Some(record) = context.driver.context_recorder() else {
            let context = context.clone();
            return Ok(Box::new(BackgroundWait::start(Arc::new(
                move |has_begun| {
                    context.run(|driver| {
                        has_begun.store(true, Ordering::Release);
                        // SAFETY: the call takes no arguments.
                        unsafe { call!(driver, cuCtxSynchronize()) }
                    })
                },
            ))?));
        };
        context.run(|driver| {
            let event = Self::unrecorded(context)?;
            // SAFETY: the context is retained, and the event was made in it.
            driver.check("cuCtxRecordEvent", unsafe {
                record(context.raw, event.raw)
            })?;
            Ok(Box::new(event) as _)
        })
    }

    /// `context` must be current.
    fn unrecorded(context: &Arc<Context>) -> Result<Self> {
        let idle = context.idle_events().and_then(|mut events| events.pop());
        let mut raw = idle.unwrap_or(ptr::null_mut());
        if idle.is_none() {
            // SAFETY: the pointer is to a local.
            unsafe { call!(context.driver, cuEventCreate(&mut raw, FLAGS)) }?;
        }
        Ok(Self {
            context: context.clone(),
            raw,
        })
    }
}

impl Fence for CudaEvent {
    fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        self.context.run(
            |driver| match unsafe { (driver.api.cuEventQuery)(self.raw) } {
                NOT_READY => Ok(false),
                status => driver.check("cuEventQuery", status).map(|()| true),
            },
        )
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        self.context
            .run(|driver| unsafe { call!(driver, cuEventSynchronize(self.raw)) })
    }
}

impl VendorEvent for CudaEvent {
    fn as_raw(&self) -> *mut c_void {
        self.raw.cast()
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // Streams that wait on it keep the old mark, so it can be recorded again at once.
        if let Some(mut events) = self.context.idle_events() {
            events.push(self.raw);
        }
    }
}

/// A mark in all the work of several contexts.
pub struct ContextFence(SmallVec<[Box<dyn Fence>; 1]>);

impl ContextFence {
    pub fn after(contexts: &[Arc<Context>]) -> Result<Self> {
        let fences = contexts.iter().map(CudaEvent::after_context);
        fences.collect::<Result<_>>().map(Self)
    }
}

impl Fence for ContextFence {
    fn has_passed(&self) -> Result<bool> {
        self.0
            .iter()
            .try_fold(true, |passed, fence| Ok(passed && fence.has_passed()?))
    }

    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|fence| fence.wait())
    }
}
