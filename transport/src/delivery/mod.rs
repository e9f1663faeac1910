//! How a receiver or a subscriber turns the blocks that it has taken over into a [`Batch`]: pinning
//! arenas, uploading, making the tensors, and fencing releases.
//!
//! All of it happens inside a receive, on the application's thread.

mod arrival;
mod batch;
mod fences;
mod options;
mod resources;
mod targets;
mod transfer;
mod uploader;
mod views;

pub use batch::{Batch, LaneId};

pub(crate) use arrival::Arrival;
pub(crate) use options::DeliveryOptions;
pub(crate) use resources::{IpcPolicy, Resources};
pub(crate) use targets::Need;

use crate::arena::{Accelerator, Cleanup};
use crate::device::{Backend, Device, Gpu, Route, Stream};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::lock;
use fences::Fences;
use std::sync::Arc;
use std::time::{Duration, Instant};
use uploader::Uploader;

/// Fences wake nobody, so a waiting receive polls them. It polls often during an upload, or while
/// a thread stands in for a fence, since the next batch may be waiting for that memory.
const UPLOAD_POLL: Duration = Duration::from_micros(100);
const FENCE_POLL: Duration = Duration::from_millis(1);
/// How often a receive that has no device memory tries again.
const STALL_POLL: Duration = Duration::from_millis(50);

/// Where tensors are delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// Each where its sender made it.
    AsMade,
    Host,
    /// Through this uploader.
    Device(usize),
}

pub(crate) struct Devices {
    pub stream: Stream,
    resources: Arc<Resources>,
    forced: Option<Route>,
    backends: Vec<Arc<dyn Backend>>,
    /// What registers the arenas of tensors that stay on the host.
    pinner: Option<Arc<Accelerator>>,
    target: Target,
    /// Before `fences`, so that the side streams are drained before their sources are released.
    uploaders: Vec<Uploader>,
    /// The devices of senders that this process cannot use.
    unreachable: Vec<[u8; 16]>,
    fences: Fences,
    stall_timeout: Duration,
    /// Since when the consumer's own holdings have left no device memory for the next batch.
    stalled: Option<Instant>,
    reason: String,
    /// The first cause of each kind of [`Fallback`].
    fallbacks: [Option<String>; 3],
}

impl Devices {
    pub(crate) fn new(options: &DeliveryOptions, resources: Arc<Resources>) -> Result<Self> {
        let forced = Route::forced(options.route)?;
        let mut devices = Self {
            stream: Stream::default(),
            fences: Fences::new(resources.clone()),
            resources,
            forced,
            backends: options.backends.0.clone(),
            pinner: None,
            target: Target::AsMade,
            uploaders: Vec::new(),
            unreachable: Vec::new(),
            stall_timeout: options.stall_timeout,
            stalled: None,
            reason: "neither pinning nor a device was asked for".into(),
            fallbacks: Default::default(),
        };
        if let Some(route) = forced {
            devices.reason = format!("the route {route} is forced");
            if route != Route::Ipc {
                *lock(&devices.resources.ipc_policy) = IpcPolicy::Refused(devices.reason.clone());
            }
        }
        let upload_device = options.device.clone().filter(|device| !device.is_cpu());
        let pin_device = options
            .pin_device
            .clone()
            .or(upload_device.clone())
            .unwrap_or(Device::cuda(0));
        match (&options.device, forced) {
            (Some(device), _) => devices.deliver_on(device)?,
            (None, Some(Route::Shared)) => devices.deliver_on(&Device::CPU)?,
            (None, Some(Route::Staged | Route::Mapped)) => devices.deliver_on(&pin_device)?,
            (None, Some(Route::Ipc)) => drop(devices.open_gpu(&pin_device)?),
            (None, _) => {}
        }
        if upload_device.is_none() && (options.pin_memory || forced == Some(Route::Pinned)) {
            devices.pin_for(&pin_device)?;
        } else if let (Some(named), None, None) = (&options.pin_device, &upload_device, forced) {
            tracing::warn!(device = %named, "a pin device is named, but pinning is off");
            devices.reason = format!("the pin device {named} is named, but pinning is off");
        }
        Ok(devices)
    }

    /// Opens a device, and checks that a forced route can work on it.
    fn open_gpu(&self, device: &Device) -> Result<Arc<Gpu>> {
        let opened = (self.resources).gpu(|gpu| gpu.device() == *device, || Gpu::open(device));
        let gpu = opened.map_err(|error| self.blame_forced(error))?;
        gpu.plan(self.forced)?;
        Ok(gpu)
    }

    fn blame_forced(&self, error: Error) -> Error {
        match self.forced {
            Some(route) => error!(
                Unsupported,
                "the route {route} is forced, but cannot work: {error}"
            ),
            None => error,
        }
    }

    /// Pins the arenas of host tensors from now on, if the device is there and can.
    pub(crate) fn pin_for(&mut self, device: &Device) -> Result<()> {
        if matches!(
            self.forced,
            Some(Route::Shared | Route::Staged | Route::Mapped)
        ) {
            return Ok(());
        }
        let offered = self
            .backends
            .iter()
            .find(|backend| backend.name() == device.kind());
        let opened = match offered {
            Some(backend) => Ok(Arc::new(Accelerator::Custom(
                backend.clone(),
                device.index(),
            ))),
            None if Gpu::is_supported(device) => {
                self.open_gpu(device).map(|gpu| Accelerator::of(&gpu))
            }
            None => bail!(InvalidInput, "there is no back end that pins for {device}"),
        };
        let usable = opened.and_then(|accelerator| {
            let found = accelerator.probe()?;
            match found.can_register() {
                true => Ok((accelerator, found.reason().to_owned())),
                false => Err(Error::new(ErrorKind::Unsupported, found.reason())),
            }
        });
        match usable {
            Ok((accelerator, reason)) => (self.pinner, self.reason) = (Some(accelerator), reason),
            Err(error) if self.forced.is_some() => return Err(error),
            Err(error) => {
                tracing::info!(%error, "arenas are not pinned");
                self.reason = error.to_string();
            }
        }
        Ok(())
    }

    /// Delivers every tensor on `device` from now on.
    pub(crate) fn deliver_on(&mut self, device: &Device) -> Result<()> {
        if let (Some(route @ (Route::Staged | Route::Ipc | Route::Mapped)), true)
        | (Some(route @ Route::Shared), false) = (self.forced, device.is_cpu())
        {
            bail!(
                Unsupported,
                "the route {route} is forced, but cannot deliver tensors on {device}"
            );
        }
        let why = format!("the receiver takes its tensors on {device}");
        let policy = if device.is_cpu() {
            self.target = Target::Host;
            IpcPolicy::Refused(why)
        } else {
            let gpu = (self.open_gpu(device)).map_err(|error| {
                error.context(format_args!("cannot deliver on the device {device}"))
            })?;
            self.reason = gpu.plan(self.forced)?.host_made.1;
            let policy = IpcPolicy::Only(gpu.uuid(), why);
            self.target = Target::Device(self.add_uploader(gpu)?);
            policy
        };
        if matches!(self.forced, None | Some(Route::Ipc)) {
            *lock(&self.resources.ipc_policy) = policy;
        }
        Ok(())
    }

    /// As [`deliver_on`](Self::deliver_on) with the route `mapped` forced. A failure changes nothing.
    pub(crate) fn map_on(&mut self, device: &Device) -> Result<()> {
        let former = self.forced.replace(Route::Mapped);
        self.deliver_on(device)
            .inspect_err(|_| self.forced = former)?;
        *lock(&self.resources.ipc_policy) = IpcPolicy::Refused(self.reason.clone());
        Ok(())
    }

    fn add_uploader(&mut self, gpu: Arc<Gpu>) -> Result<usize> {
        let route = gpu.plan(self.forced)?.host_made.0;
        if let Some(known) = self.uploader_of(&gpu.uuid()) {
            self.uploaders[known].route = route;
            return Ok(known);
        }
        self.uploaders
            .push(Uploader::new(gpu, route, &self.resources)?);
        Ok(self.uploaders.len() - 1)
    }

    fn uploader_of(&self, uuid: &[u8; 16]) -> Option<usize> {
        self.uploaders.iter().position(|it| it.gpu.uuid() == *uuid)
    }

    pub(crate) fn configure(&mut self, change: impl FnOnce(&mut Cleanup)) {
        change(&mut lock(&self.resources.release_queue.cleanup));
    }

    pub(crate) fn is_ipc_forced(&self) -> bool {
        self.forced == Some(Route::Ipc)
    }

    #[inline]
    pub(crate) fn uploads(&self) -> bool {
        !self.uploaders.is_empty()
    }

    /// How long a receive may sleep.
    pub(crate) fn next_look(&self) -> Option<Duration> {
        if self.fences.has_uploads() || self.fences.has_thread() {
            Some(UPLOAD_POLL)
        } else if !self.fences.is_empty() {
            Some(FENCE_POLL)
        } else {
            self.stalled.map(|_| STALL_POLL)
        }
    }

    /// For a forked child, where no back end's code may run.
    pub(crate) fn forget(&mut self) {
        use std::mem::{forget, take};
        self.fences.forget();
        forget(take(&mut self.uploaders));
        forget((take(&mut self.backends), self.pinner.take()));
    }

    #[inline]
    pub(crate) fn advance_fences(&mut self) -> Result<()> {
        if !self.fences.is_empty() || self.resources.release_queue.needs_fence() {
            self.fences.advance()?;
        }
        Ok(())
    }

    pub(crate) fn reason(&self) -> String {
        let parts: Vec<&str> = [&self.reason]
            .into_iter()
            .chain(self.fallbacks.iter().flatten())
            .map(String::as_str)
            .collect();
        parts.join("; ")
    }

    fn note_fallback(&mut self, kind: Fallback, cause: impl FnOnce() -> String) {
        self.fallbacks[kind as usize].get_or_insert_with(|| {
            let cause = cause();
            tracing::info!(cause, "falling back");
            cause
        });
    }
}

#[derive(Clone, Copy)]
enum Fallback {
    Registration,
    Download,
    Device,
}
