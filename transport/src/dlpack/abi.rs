//! The structs of `dlpack.h`.

use std::ffi::c_void;

use crate::{
    Device,
    error::{Result, bail},
};

/// The version of a managed tensor's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLPackVersion {
    /// Changes when the layout does.
    pub major: u32,
    /// Changes when codes are added.
    pub minor: u32,
}

impl DLPackVersion {
    /// The version that pinlane writes.
    pub const CURRENT: Self = Self { major: 1, minor: 1 };
}

/// Where a tensor's memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLDevice {
    /// A `DLDeviceType`, kept as a number because a producer may give any.
    pub device_type: i32,
    /// The device's index.
    pub device_id: i32,
}

impl DLDevice {
    const CPU: i32 = 1;
    const CUDA: i32 = 2;
    const CUDA_HOST: i32 = 3;
    const ROCM_HOST: i32 = 11;

    /// DLPack's name for a tensor's device. Pinned memory is plain host memory here, because torch
    /// refuses `kDLCUDAHost`.
    #[inline]
    pub fn of(device: &Device) -> Self {
        let (device_type, device_id) = match device.is_cuda() {
            true => (Self::CUDA, device.index() as i32),
            false => (Self::CPU, 0),
        };
        Self {
            device_type,
            device_id,
        }
    }

    /// The same device as pinlane names it. Pinned memory counts as the host.
    #[inline]
    pub fn to_device(self) -> Result<Device> {
        match (self.device_type, u32::try_from(self.device_id)) {
            (Self::CPU | Self::CUDA_HOST | Self::ROCM_HOST, _) => Ok(Device::CPU),
            (Self::CUDA, Ok(index)) => Ok(Device::cuda(index)),
            (kind, _) => bail!(
                Unsupported,
                "DLPack device type {kind}, index {}, is neither the host nor a CUDA device",
                self.device_id
            ),
        }
    }
}

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLDataType {
    /// A `DLDataTypeCode`.
    pub code: u8,
    /// The bits in one lane.
    pub bits: u8,
    /// 1, except for vector types.
    pub lanes: u16,
}

/// A tensor that owns nothing.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DLTensor {
    /// The memory; null if the tensor is empty.
    pub data: *mut c_void,
    /// Where the memory lies.
    pub device: DLDevice,
    /// The number of axes.
    pub ndim: i32,
    /// The type of the elements.
    pub dtype: DLDataType,
    /// `ndim` sizes.
    pub shape: *mut i64,
    /// `ndim` steps, counted in elements; null means C order.
    pub strides: *mut i64,
    /// Bytes from `data` to the first element.
    pub byte_offset: u64,
}

/// A tensor with its deleter, as DLPack had it before version 1.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor {
    /// The tensor.
    pub dl_tensor: DLTensor,
    /// Private to the producer.
    pub manager_ctx: *mut c_void,
    /// Called once, when the consumer is done.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

/// A tensor with its deleter, a version and flags.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned {
    /// The layout of everything after `deleter`.
    pub version: DLPackVersion,
    /// Private to the producer.
    pub manager_ctx: *mut c_void,
    /// Called once, when the consumer is done.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    /// [`READ_ONLY`](Self::READ_ONLY) and [`IS_COPIED`](Self::IS_COPIED).
    pub flags: u64,
    /// The tensor.
    pub dl_tensor: DLTensor,
}

impl DLManagedTensorVersioned {
    /// The consumer must not write.
    pub const READ_ONLY: u64 = 1;
    /// The consumer has a copy of its own.
    pub const IS_COPIED: u64 = 2;
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(
    size_of::<DLTensor>() == 48
        && size_of::<DLManagedTensor>() == 64
        && size_of::<DLManagedTensorVersioned>() == 80
);
