//! One opened device: its facts, and CUDA's implementation of [`Backend`].

use std::sync::Arc;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUdevice};
use smallvec::{SmallVec, smallvec};

use super::context::Context;
use super::driver::{Driver, call};
use super::event::ContextFence;
use super::transfer::OwnedStream;
use crate::device::facts::format_uuid;
use crate::device::route::{Choice, Plan};
use crate::device::{
    Backend, Capabilities, Device, DeviceInfo, Fence, HostRegion, Platform, Route,
};
use crate::error::{Result, bail};

/// A CUDA device with its primary context retained. No call changes the thread's current context.
/// In a forked child every call fails and every destructor does nothing.
pub struct Gpu {
    pub(super) context: Arc<Context>,
    /// For copies that are ordered after nothing.
    pub(super) own_stream: OwnedStream,
    other_devices: Vec<CUdevice>,
    info: DeviceInfo,
    uuid: [u8; 16],
}

impl Gpu {
    /// `NotFound` or `Unsupported` if there is no such device to be had.
    pub fn open(index: u32) -> Result<Arc<Self>> {
        let driver = Driver::initialised()?;
        let count = driver.device_count()?;
        if index >= count {
            bail!(
                NotFound,
                "there is no cuda:{index}: this process sees {count} CUDA device(s)"
            );
        }
        let open = || -> Result<Self> {
            let info = driver.describe(index, &mut Platform::detect())?;
            let others = (0..count).filter(|&other| other != index);
            let other_devices = others.map(|i| driver.device(i)).collect::<Result<_>>()?;
            let context = Context::retain(driver, driver.device(index)?)?;
            Ok(Self {
                own_stream: OwnedStream::new(&context)?,
                uuid: driver.uuid(context.device)?,
                context,
                other_devices,
                info,
            })
        };
        open()
            .map(Arc::new)
            .map_err(|error| error.context(format_args!("opening cuda:{index}")))
    }

    /// Opens the device that another process named, whatever its number is here.
    pub fn open_uuid(uuid: &[u8; 16]) -> Result<Arc<Self>> {
        let driver = Driver::initialised()?;
        for index in 0..driver.device_count()? {
            if driver.uuid(driver.device(index)?)? == *uuid {
                return Self::open(index);
            }
        }
        bail!(
            NotFound,
            "this process does not see the device {}",
            format_uuid(uuid)
        )
    }

    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    pub fn device(&self) -> Device {
        self.info.device.clone()
    }

    /// The routes to this device. A forced one that cannot work is an error.
    pub fn plan(&self, forced: Option<Route>) -> Result<Plan> {
        Plan::choose(Ok(&self.info), forced)
    }

    /// `Pinned` or `Staged`, and why.
    pub fn host_route(&self) -> Choice {
        Plan::automatic(Ok(&self.info)).host_made
    }

    /// Whether IPC is worth proving, or why not.
    pub fn ipc_support(&self) -> Result<(), String> {
        self.info.ipc_obstacle.clone().map_or(Ok(()), Err)
    }

    /// Waits for all work in every active primary context.
    pub fn drain(&self) -> Result<()> {
        self.active_contexts()?
            .iter()
            .try_for_each(|context| context.synchronize())
    }

    /// Ours first. The others are held only briefly, so that their owners can still destroy them.
    pub(super) fn active_contexts(&self) -> Result<SmallVec<[Arc<Context>; 2]>> {
        self.context.check_origin()?;
        let mut contexts: SmallVec<_> = smallvec![self.context.clone()];
        for &device in &self.other_devices {
            contexts.extend(Context::retain_if_active(self.context.driver, device)?);
        }
        Ok(contexts)
    }
}

impl Backend for Gpu {
    fn name(&self) -> &str {
        "cuda"
    }

    fn probe(&self, _index: u32) -> Result<Capabilities> {
        let (route, reason) = self.host_route();
        Ok(Capabilities::new(route == Route::Pinned, reason))
    }

    fn register(&self, _index: u32, region: HostRegion) -> Result<()> {
        let (start, len) = (region.as_ptr().cast(), region.len());
        self.context.run(|driver| {
            // SAFETY: a region stays mapped until it is unregistered.
            unsafe {
                call!(
                    driver,
                    cuMemHostRegister_v2(start, len, CU_MEMHOSTREGISTER_PORTABLE)
                )
            }
            .map_err(|error| error.context(format_args!("pinning {len} bytes")))
        })
    }

    fn unregister(&self, _index: u32, region: HostRegion) -> Result<()> {
        let start = region.as_ptr().cast();
        // SAFETY: the driver only looks the address up.
        self.context
            .run(|driver| unsafe { call!(driver, cuMemHostUnregister(start)) })
    }

    /// A registration is portable, so work on any device may be reading it.
    fn fence(&self, _index: u32) -> Result<Box<dyn Fence>> {
        Ok(Box::new(ContextFence::after(&self.active_contexts()?)?))
    }
}
