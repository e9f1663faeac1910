//! One open device of any vendor: its routes, streams, events and copies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::background;
use super::route::{Choice, Plan};
use super::runtime::{Runtime, Transfer};
use super::{Device, Event, Fence, HostRegion, Route, Stream, VENDORS};
use crate::error::{Result, bail, error};
use crate::os::Origin;

/// An open device. In a forked child every call fails and every destructor does nothing.
pub struct Gpu {
    pub(super) runtime: Arc<dyn Runtime>,
    /// For copies that are ordered after nothing.
    own_stream: OwnedStream,
    frees_in_background: AtomicBool,
}

/// A stream of ours, which the default stream neither waits for nor holds up.
pub struct OwnedStream {
    runtime: Arc<dyn Runtime>,
    stream: Stream,
    origin: Origin,
}

impl Gpu {
    /// Whether a built-in back end has devices of this kind.
    pub fn is_supported(device: &Device) -> bool {
        VENDORS.iter().any(|vendor| vendor.kind() == device.kind())
    }

    /// `NotFound` or `Unsupported` if the device cannot be had.
    pub fn open(device: &Device) -> Result<Arc<Self>> {
        let Some(vendor) = VENDORS.iter().find(|vendor| vendor.kind() == device.kind()) else {
            let kinds = VENDORS
                .map(|vendor| vendor.kind().to_uppercase())
                .join(", ");
            bail!(
                Unsupported,
                "tensors can lie on the host or on {kinds} devices, not on {device}"
            );
        };
        Self::new(vendor.open(device.index())?)
    }

    /// Opens the device that another process named, whatever its number is here.
    pub fn open_uuid(uuid: &[u8; 16]) -> Result<Arc<Self>> {
        let mut absence = error!(NotFound, "no back end is built in");
        for vendor in VENDORS {
            match vendor.index_of(uuid) {
                Ok(index) => return Self::new(vendor.open(index)?),
                Err(error) => absence = error,
            }
        }
        Err(absence)
    }

    fn new(runtime: Box<dyn Runtime>) -> Result<Arc<Self>> {
        let runtime = Arc::from(runtime);
        Ok(Arc::new(Self {
            own_stream: OwnedStream::new(&runtime)?,
            frees_in_background: false.into(),
            runtime,
        }))
    }

    pub fn uuid(&self) -> [u8; 16] {
        self.runtime.uuid()
    }

    pub fn device(&self) -> Device {
        self.runtime.info().device.clone()
    }

    /// The routes to this device. A forced one that cannot work is an error.
    pub fn plan(&self, forced: Option<Route>) -> Result<Plan> {
        Plan::choose(Ok(self.runtime.info()), forced)
    }

    /// `Pinned` or `Staged`, and why.
    pub fn host_route(&self) -> Choice {
        Plan::automatic(Ok(self.runtime.info())).host_made
    }

    /// Whether IPC is worth proving, or why not.
    pub fn ipc_support(&self) -> Result<(), String> {
        let obstacle = &self.runtime.info().ipc_obstacle;
        obstacle.clone().map_or(Ok(()), Err)
    }

    /// Whether [`fence_all`](Self::fence_all) costs a thread, as the driver has no such fence.
    pub fn fences_with_a_thread(&self) -> bool {
        self.runtime.info().context_fence == Some(false)
    }

    /// Freeing and unregistering may wait for the whole device. This moves them to other threads.
    pub fn set_frees_in_background(&self, on: bool) {
        self.frees_in_background.store(on, Relaxed);
    }

    /// Runs a call that frees or unregisters memory.
    pub fn tear_down(self: &Arc<Self>, call: impl FnOnce(&Self) + Send + 'static) {
        let gpu = self.clone();
        match self.frees_in_background.load(Relaxed) && self.own_stream.origin.is_here() {
            true => background::tear_down(move || call(&gpu)),
            false => call(self),
        }
    }

    pub fn register(&self, region: HostRegion) -> Result<()> {
        let explain =
            |error: crate::Error| error.context(format!("pinning {} bytes", region.len()));
        self.runtime.register(region).map_err(explain)
    }

    pub fn unregister(&self, region: HostRegion) -> Result<()> {
        self.runtime.unregister(region)
    }

    /// The address at which kernels see a byte of a registered region.
    pub fn mapped_address(&self, host: usize) -> Result<usize> {
        let host = std::ptr::with_exposed_provenance_mut(host);
        Ok(self.runtime.mapped_address(host)? as usize)
    }

    /// Marks all work on every device in use, since any of them can read a registered region.
    /// This invalidates a graph capture.
    pub fn fence_all(&self) -> Result<Box<dyn Fence>> {
        self.runtime.fence_all()
    }

    /// Waits for all work on every device in use. This invalidates a graph capture.
    pub fn drain(&self) -> Result<()> {
        self.runtime.synchronize_all()
    }

    pub fn new_stream(&self) -> Result<OwnedStream> {
        OwnedStream::new(&self.runtime)
    }

    fn check_not_capturing(&self, stream: Stream) -> Result<()> {
        if self.runtime.is_capturing(stream)? {
            bail!(
                InvalidInput,
                "the stream {:p} is part of a graph capture: name another",
                stream.as_raw()
            );
        }
        Ok(())
    }

    /// Marks the work queued on a stream of any device.
    pub fn record(&self, stream: Stream) -> Result<Arc<Event>> {
        self.check_not_capturing(stream)?;
        self.runtime.record(stream)
    }

    /// Puts later work on `stream` after `event`. A capturing stream cannot depend on work outside
    /// its graph, so then the host waits instead.
    pub fn wait_event(&self, stream: Stream, event: &Arc<Event>) -> Result<()> {
        match self.runtime.is_capturing(stream)? {
            true => event.wait(),
            false => self.runtime.wait_event(stream, &**event),
        }
    }

    /// Waits for the work queued on `stream`.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.check_not_capturing(stream)?;
        synchronize(&*self.runtime, stream)
    }

    /// Queues a copy between device addresses.
    pub fn copy_on_device(&self, dst: u64, src: u64, len: usize, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.check_not_capturing(stream)?;
        // SAFETY: the copy has no side on the host.
        unsafe { self.runtime.copy(Transfer::OnDevice(dst, src), len, stream) }
    }

    /// Copies to the host after the work on `stream`, and waits for it.
    pub fn download(&self, dst: &mut [u8], src: u64, stream: Stream) -> Result<()> {
        let transfer = Transfer::Download(dst.as_mut_ptr(), src);
        // SAFETY: `dst` is borrowed for the whole call.
        unsafe { self.copy_and_wait(transfer, dst.len(), stream) }
    }

    /// As [`download`](Self::download), but not ordered after any stream's work.
    pub fn read(&self, dst: &mut [u8], src: u64) -> Result<()> {
        self.download(dst, src, self.own_stream.stream)
    }

    /// Copies to the device and waits for it. It is not ordered after any stream's work.
    pub fn write(&self, dst: u64, src: &[u8]) -> Result<()> {
        let transfer = Transfer::Upload(dst, src.as_ptr());
        // SAFETY: `src` is borrowed for the whole call.
        unsafe { self.copy_and_wait(transfer, src.len(), self.own_stream.stream) }
    }

    /// # Safety
    /// The host's side of the copy is valid for `len` bytes.
    unsafe fn copy_and_wait(&self, transfer: Transfer, len: usize, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.check_not_capturing(stream)?;
        // SAFETY: the copy has run before this returns.
        unsafe { self.runtime.copy(transfer, len, stream) }?;
        synchronize(&*self.runtime, stream)
    }
}

/// An event sleeps where the stream's own wait spins, but the wait must happen even without one.
fn synchronize(runtime: &dyn Runtime, stream: Stream) -> Result<()> {
    let slept = runtime.record(stream).and_then(|event| event.wait());
    slept.or_else(|_| runtime.synchronize(stream))
}

/// Runs a destructor's driver call, except in a forked child. Returns whether it succeeded.
pub(super) fn clean_up(origin: Origin, call: impl FnOnce() -> Result<()>) -> bool {
    let note = |error: &_| tracing::debug!(%error, "a device resource was not freed");
    origin.is_here() && call().inspect_err(note).is_ok()
}

impl OwnedStream {
    fn new(runtime: &Arc<dyn Runtime>) -> Result<Self> {
        Ok(Self {
            stream: runtime.create_stream()?,
            runtime: runtime.clone(),
            origin: Origin::here(),
        })
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `src` stays mapped and unchanged until the copy has run.
    pub unsafe fn upload(&self, dst: u64, src: &[u8]) -> Result<()> {
        let transfer = Transfer::Upload(dst, src.as_ptr());
        match src.len() {
            0 => Ok(()),
            // SAFETY: the caller vouches for the source.
            len => unsafe { self.runtime.copy(transfer, len, self.stream) },
        }
    }

    /// Marks the work queued so far.
    pub fn record(&self) -> Result<Arc<Event>> {
        self.runtime.record(self.stream)
    }

    /// Waits for the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        synchronize(&*self.runtime, self.stream)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours; work that is still queued on it runs all the same.
        clean_up(self.origin, || unsafe {
            self.runtime.destroy_stream(self.stream)
        });
    }
}
