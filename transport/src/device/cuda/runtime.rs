//! One open CUDA device.

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUdevice,
    CUipcMem_flags, CUipcMemHandle, CUstream, CUstream_flags,
};
use smallvec::{SmallVec, smallvec};

use super::context::{Context, RELAXED};
use super::driver::{CAPTURE_IMPLICIT, Driver, call};
use super::event::{ContextFence, CudaEvent};
use crate::device::runtime::{Runtime, Transfer};
use crate::device::{DeviceInfo, Event, Fence, HostRegion, Platform, Stream};
use crate::error::{Result, error};

/// A device with its primary context retained.
pub struct CudaRuntime {
    context: Arc<Context>,
    other_devices: Vec<CUdevice>,
    info: DeviceInfo,
    uuid: [u8; 16],
}

/// Calls an entry point with a context current. Needs an `unsafe` block.
macro_rules! call_in {
    ($context:expr, $($call:tt)*) => {
        $context.run(|driver| call!(driver, $($call)*))
    };
}

impl CudaRuntime {
    pub fn open(driver: &'static Driver, index: u32, count: u32) -> Result<Self> {
        let device = driver.device(index)?;
        let others = (0..count).filter(|&other| other != index);
        Ok(Self {
            info: driver.describe(index, &mut Platform::detect())?,
            other_devices: others.map(|i| driver.device(i)).collect::<Result<_>>()?,
            uuid: driver.uuid(device)?,
            context: Context::retain(driver, device)?,
        })
    }

    /// Ours first. The others are held only briefly, so that their owners can still destroy them.
    fn active_contexts(&self) -> Result<SmallVec<[Arc<Context>; 2]>> {
        self.context.check_origin()?;
        let mut contexts: SmallVec<_> = smallvec![self.context.clone()];
        for &device in &self.other_devices {
            contexts.extend(Context::retain_if_active(self.context.driver, device)?);
        }
        Ok(contexts)
    }

    /// The built-in streams are taken to be this device's.
    fn context_of(&self, stream: Stream) -> Result<Arc<Context>> {
        let mut owner = self.context.raw;
        if !stream.is_built_in() {
            // SAFETY: the pointer is to a local, and a `Stream` is alive by its contract.
            unsafe { call_in!(self.context, cuStreamGetCtx(raw(stream), &mut owner)) }?;
        }
        if owner == self.context.raw {
            return Ok(self.context.clone());
        }
        let mut contexts = self.active_contexts()?.into_iter();
        contexts.find(|it| it.raw == owner).ok_or_else(|| {
            error!(
                InvalidInput,
                "the stream {:p} is not in a device's primary context",
                raw(stream)
            )
        })
    }
}

fn raw(stream: Stream) -> CUstream {
    stream.for_driver()
}

impl Runtime for CudaRuntime {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    fn alloc(&self, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_in!(self.context, cuMemAlloc_v2(&mut address, len)) }?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { call_in!(self.context, cuMemFree_v2(address)) }
    }

    fn memory_info(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call_in!(self.context, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    fn alloc_host(&self, len: usize) -> Result<*mut u8> {
        let (mut start, flags) = (ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: the pointer is to a local.
        unsafe { call_in!(self.context, cuMemHostAlloc(&mut start, len, flags)) }?;
        Ok(start.cast())
    }

    unsafe fn free_host(&self, start: *mut u8) -> Result<()> {
        // SAFETY: the caller vouches for the pointer.
        unsafe { call_in!(self.context, cuMemFreeHost(start.cast())) }
    }

    fn register(&self, region: HostRegion) -> Result<()> {
        let (start, len) = (region.as_ptr().cast(), region.len());
        let mut flags = CU_MEMHOSTREGISTER_PORTABLE;
        if self.info.mapping == Some(true) {
            flags |= CU_MEMHOSTREGISTER_DEVICEMAP;
        }
        // SAFETY: a region stays mapped until it is unregistered.
        unsafe { call_in!(self.context, cuMemHostRegister_v2(start, len, flags)) }
    }

    fn unregister(&self, region: HostRegion) -> Result<()> {
        // SAFETY: the driver only looks the address up.
        unsafe { call_in!(self.context, cuMemHostUnregister(region.as_ptr().cast())) }
    }

    fn mapped_address(&self, host: *mut u8) -> Result<u64> {
        let (mut address, host) = (0, host.cast());
        // SAFETY: the first pointer is to a local, and the driver only looks the second up.
        unsafe {
            call_in!(
                self.context,
                cuMemHostGetDevicePointer_v2(&mut address, host, 0)
            )
        }?;
        Ok(address)
    }

    fn export(&self, address: u64) -> Result<[u8; 64]> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local, and the driver checks the address.
        unsafe { call_in!(self.context, cuIpcGetMemHandle(&mut handle, address)) }?;
        Ok(bytemuck::cast(handle.reserved))
    }

    fn import(&self, handle: &[u8; 64]) -> Result<u64> {
        let handle = CUipcMemHandle {
            reserved: bytemuck::cast(*handle),
        };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the driver validates the handle.
        unsafe {
            call_in!(
                self.context,
                cuIpcOpenMemHandle_v2(&mut address, handle, flags)
            )
        }?;
        Ok(address)
    }

    unsafe fn close_import(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { call_in!(self.context, cuIpcCloseMemHandle(address)) }
    }

    fn create_stream(&self) -> Result<Stream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the stream lives until `destroy_stream`.
        unsafe {
            call_in!(self.context, cuStreamCreate(&mut handle, flags))?;
            Ok(Stream::from_raw(handle.cast()))
        }
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call_in!(self.context, cuStreamDestroy_v2(raw(stream))) }
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut state = 0;
        self.context_of(stream)?.run(|driver| {
            // SAFETY: the pointer is to a local, and a `Stream` is alive by its contract.
            match unsafe { (driver.api.cuStreamIsCapturing)(raw(stream), &mut state) } {
                CAPTURE_IMPLICIT => Ok(true),
                status => (driver.check("cuStreamIsCapturing", status)).map(|()| state != 0),
            }
        })
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: a `Stream` is alive by its contract.
        unsafe { call_in!(self.context_of(stream)?, cuStreamSynchronize(raw(stream))) }
    }

    unsafe fn copy(&self, transfer: Transfer, len: usize, stream: Stream) -> Result<()> {
        let (context, stream) = (self.context_of(stream)?, raw(stream));
        // SAFETY: the caller vouches for the host's side, and the driver checks the device's.
        unsafe {
            match transfer {
                Transfer::Upload(dst, src) => {
                    call_in!(context, cuMemcpyHtoDAsync_v2(dst, src.cast(), len, stream))
                }
                Transfer::Download(dst, src) => {
                    call_in!(context, cuMemcpyDtoHAsync_v2(dst.cast(), src, len, stream))
                }
                Transfer::OnDevice(dst, src) => {
                    call_in!(context, cuMemcpyDtoDAsync_v2(dst, src, len, stream))
                }
            }
        }
    }

    fn record(&self, stream: Stream) -> Result<Arc<Event>> {
        let event = CudaEvent::after_stream(&self.context_of(stream)?, stream)?;
        Ok(Arc::new(event))
    }

    fn wait_event(&self, stream: Stream, event: &Event) -> Result<()> {
        let (context, event) = (self.context_of(stream)?, event.as_raw().cast());
        // SAFETY: the event is alive, and so is a `Stream` by its contract.
        unsafe { call_in!(context, cuStreamWaitEvent(raw(stream), event, 0)) }
    }

    fn fence_all(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(ContextFence::after(&self.active_contexts()?)?))
    }

    fn relax_capture(&self) -> Result<Box<dyn FnOnce()>> {
        let context = self.context.clone();
        let former = context.exchange_capture_mode(RELAXED)?;
        Ok(Box::new(move || _ = context.exchange_capture_mode(former)))
    }

    fn synchronize_all(&self) -> Result<()> {
        let contexts = self.active_contexts()?;
        // SAFETY: the call takes no arguments.
        (contexts.iter()).try_for_each(|it| unsafe { call_in!(it, cuCtxSynchronize()) })
    }
}
