//! A retained primary context, and the scope in which it is current.

use std::ffi::c_uint;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice, CUevent, CUstreamCaptureMode};

use super::driver::{Driver, call};
use crate::Result;
use crate::os::Origin;

pub const RELAXED: c_uint = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;

/// One reference to a device's primary context, the one that the CUDA runtime uses too.
pub struct Context {
    pub driver: &'static Driver,
    pub device: CUdevice,
    pub raw: CUcontext,
    origin: Origin,
    /// Locked only after `origin` was checked, so a forked child never meets it held.
    idle_events: Mutex<Vec<CUevent>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver is thread-safe, and the pool is behind a lock.
unsafe impl Sync for Context {}

impl Context {
    /// Creates the context unless it is active already.
    pub fn retain(driver: &'static Driver, device: CUdevice) -> Result<Arc<Self>> {
        // The driver may refuse this on a thread that has no context.
        let _relaxed = RelaxedCapture::begin(driver);
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        Ok(Arc::new(Self {
            driver,
            device,
            raw,
            origin: Origin::here(),
            idle_events: Mutex::default(),
        }))
    }

    /// Never creates a context.
    pub fn retain_if_active(
        driver: &'static Driver,
        device: CUdevice,
    ) -> Result<Option<Arc<Self>>> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(
                driver,
                cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)
            )
        }?;
        (active != 0)
            .then(|| Self::retain(driver, device))
            .transpose()
    }

    /// Fails in a forked child, where the driver must not be called.
    pub fn check_origin(&self) -> Result<()> {
        self.origin.check()
    }

    /// Runs `work` with this context current, and leaves the thread as it was.
    pub fn run<T>(&self, work: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        let _pushed = self.push()?;
        let _relaxed = RelaxedCapture::begin(self.driver)?;
        work(self.driver)
    }

    fn push(&self) -> Result<Pushed> {
        self.check_origin()?;
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw)) }?;
        Ok(Pushed(self.driver))
    }

    /// Sets this thread's capture mode, and returns the former one.
    pub fn exchange_capture_mode(&self, mut mode: c_uint) -> Result<c_uint> {
        let _pushed = self.push()?;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(mode)
    }

    /// The pool of events; `None` in a forked child.
    pub fn idle_events(&self) -> Option<MutexGuard<'_, Vec<CUevent>>> {
        let lock = || {
            self.idle_events
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        self.origin.is_here().then(lock)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let Some(events) = self.idle_events() else {
            return;
        };
        for &event in events.iter() {
            // SAFETY: the event was made in this context, and nothing else refers to it.
            _ = self.run(|driver| unsafe { call!(driver, cuEventDestroy_v2(event)) });
        }
        let _relaxed = RelaxedCapture::begin(self.driver);
        // SAFETY: it matches the retain that made `self`.
        unsafe { (self.driver.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

struct Pushed(&'static Driver);

impl Drop for Pushed {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the top of this thread's stack is ours.
        unsafe { (self.0.api.cuCtxPopCurrent_v2)(&mut popped) };
    }
}

/// While it lives, this thread's calls do not break a graph capture that is under way.
struct RelaxedCapture {
    driver: &'static Driver,
    former_mode: c_uint,
}

impl RelaxedCapture {
    fn begin(driver: &'static Driver) -> Result<Self> {
        let mut mode = RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self {
            driver,
            former_mode: mode,
        })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        unsafe { (self.driver.api.cuThreadExchangeStreamCaptureMode)(&mut self.former_mode) };
    }
}
