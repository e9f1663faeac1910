//! The driver's entry points, its errors, and the questions that need no context.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUipcMemHandle, CUresult,
    CUstream,
};

use super::library::{SetOnce, entry_points, text_in};
use crate::device::facts::Attributes;
use crate::device::{DeviceInfo, Platform, platform::CUDA_LIBRARY};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::os::Origin;

entry_points! {
    Api
    required {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuDevicePrimaryCtxRelease_v2 or cuDevicePrimaryCtxRelease(CUdevice);
        cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxSynchronize();
        cuThreadExchangeStreamCaptureMode(*mut c_uint);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemFree_v2(CUdeviceptr);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
        cuIpcOpenMemHandle_v2 or cuIpcOpenMemHandle(*mut CUdeviceptr, CUipcMemHandle, c_uint);
        cuIpcCloseMemHandle(CUdeviceptr);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamIsCapturing(CUstream, *mut c_uint);
        cuStreamSynchronize(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuDeviceGetUuid_v2 or cuDeviceGetUuid(*mut [u8; 16], CUdevice);
    }
    optional {
        cuGetErrorName(c_int, *mut *const c_char);
        cuCtxRecordEvent(CUcontext, CUevent);
    }
}

/// Calls an entry point and turns its status into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.api.$name)($($argument),*))
    };
}
pub(super) use call;

/// The first version that has `cuCtxRecordEvent`.
const CONTEXT_FENCE_VERSION: c_int = 12_050;

const FORKED: &str = "CUDA was initialised before this process was forked, and cannot be used in \
    it: start workers with spawn, or make batches on the host and let the receiver upload them";

/// The loaded driver.
pub struct Driver {
    pub(super) api: Api,
    version: c_int,
}

impl Driver {
    /// Loads the library without initialising it.
    pub fn load() -> Result<&'static Self> {
        static DRIVER: SetOnce<Driver> = SetOnce::new();
        DRIVER.get_or_try(|| {
            let api = Api::load(CUDA_LIBRARY).map_err(|why| {
                error!(NotFound, "no CUDA driver of version 10.2 or later: {why}")
            })?;
            let mut driver = Self { api, version: 0 };
            // SAFETY: the pointer is to a field; this call is allowed before `cuInit`.
            let status = unsafe { (driver.api.cuDriverGetVersion)(&mut driver.version) };
            driver.check_start("cuDriverGetVersion", status)?;
            Ok(driver)
        })
    }

    /// Loads and initialises the driver, after which a forked child cannot use it.
    pub fn initialised() -> Result<&'static Self> {
        static INITIALISER: SetOnce<Origin> = SetOnce::new();
        let driver = Self::load()?;
        let initialiser = INITIALISER.get_or_try(|| {
            // SAFETY: the flags must be zero; repeating the call is harmless.
            let status = unsafe { (driver.api.cuInit)(0) };
            driver
                .check_start("cuInit", status)
                .map(|()| Origin::here())
        })?;
        if !initialiser.is_here() {
            bail!(Unsupported, "{FORKED}");
        }
        Ok(driver)
    }

    /// A driver that does not start is as good as none, so these errors allow a fallback.
    fn check_start(&self, call: &str, status: i32) -> Result<()> {
        self.check(call, status).map_err(|error| {
            let (kind, meaning) = match status {
                NOT_INITIALIZED => (ErrorKind::Unsupported, FORKED),
                STUB_LIBRARY => (
                    ErrorKind::NotFound,
                    "the CUDA library is the toolkit's stub",
                ),
                NO_DEVICE => (ErrorKind::NotFound, "no CUDA device is visible"),
                _ => (ErrorKind::Unsupported, "the CUDA driver did not start"),
            };
            error.with_kind(kind).context(meaning)
        })
    }

    pub(super) fn check(&self, call: &str, status: i32) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(self.failure(call, status)),
        }
    }

    #[cold]
    fn failure(&self, call: &str, status: i32) -> Error {
        let mut name = ptr::null();
        // SAFETY: the pointer is to a local, and on success the driver sets it to a static string.
        let name = unsafe {
            match self.api.cuGetErrorName {
                Some(query) if query(status, &mut name) == 0 && !name.is_null() => {
                    CStr::from_ptr(name).to_string_lossy()
                }
                _ => "an unknown code".into(),
            }
        };
        let kind = match status {
            OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            NOT_SUPPORTED | DEVICE_UNAVAILABLE => ErrorKind::Unsupported,
            _ => ErrorKind::Device,
        };
        let call = call.trim_end_matches("_v2");
        Error::new(kind, format!("{call} returned {status} ({name})"))
    }

    /// The CUDA version, such as `12.8`.
    pub fn version(&self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    pub(super) fn context_recorder(
        &self,
    ) -> Option<unsafe extern "system" fn(CUcontext, CUevent) -> i32> {
        self.api
            .cuCtxRecordEvent
            .filter(|_| self.version >= CONTEXT_FENCE_VERSION)
    }

    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }?;
        Ok(count.try_into().unwrap_or(0))
    }

    /// The driver's handle for an index below [`device_count`](Self::device_count).
    pub(super) fn device(&self, index: u32) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDeviceGet(&mut device, index as c_int)) }?;
        Ok(device)
    }

    pub(super) fn uuid(&self, device: CUdevice) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: a `CUuuid` is 16 bytes.
        unsafe { call!(self, cuDeviceGetUuid_v2(&mut uuid, device)) }?;
        Ok(uuid)
    }

    /// The settled facts of a device, which may also correct the platform.
    pub fn describe(&self, index: u32, platform: &mut Platform) -> Result<DeviceInfo> {
        let device = self.device(index)?;
        let attributes = self.attributes(device)?;
        *platform = attributes.refine(*platform);
        let (mut name, mut memory) = ([0u8; 256], 0);
        // SAFETY: the pointers are to locals, and the length is the buffer's.
        unsafe {
            call!(
                self,
                cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as _, device)
            )?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        Ok(DeviceInfo {
            name: text_in(&name),
            uuid: Some(format_uuid(&self.uuid(device)?)),
            memory: Some(memory as u64),
            ..DeviceInfo::settled(index, *platform, &attributes)
        })
    }

    fn attributes(&self, device: CUdevice) -> Result<Attributes> {
        use CUdevice_attribute::*;
        let get = |attribute: CUdevice_attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe {
                call!(
                    self,
                    cuDeviceGetAttribute(&mut value, attribute as c_uint, device)
                )
            }
            .map(|()| value)
        };
        Ok(Attributes {
            integrated: get(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            registration: get(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)? != 0,
            mapping: get(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY)? != 0,
            unified_addressing: get(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? != 0,
            shareable: get(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? == 0,
            capability: (
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            context_fence: self.context_recorder().is_some(),
        })
    }
}

/// As `nvidia-smi` prints it.
pub(super) fn format_uuid(uuid: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    let groups = [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ];
    format!("GPU-{}", groups.join("-"))
}

const OUT_OF_MEMORY: i32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32;
const NOT_INITIALIZED: i32 = CUresult::CUDA_ERROR_NOT_INITIALIZED as i32;
const STUB_LIBRARY: i32 = CUresult::CUDA_ERROR_STUB_LIBRARY as i32;
/// Another process has the device in exclusive mode. cudarc's enum for 11.4 lacks this code.
const DEVICE_UNAVAILABLE: i32 = 46;
const NO_DEVICE: i32 = CUresult::CUDA_ERROR_NO_DEVICE as i32;
const NOT_SUPPORTED: i32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as i32;
pub(super) const NOT_READY: i32 = CUresult::CUDA_ERROR_NOT_READY as i32;
pub(super) const CAPTURE_IMPLICIT: i32 = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as i32;
